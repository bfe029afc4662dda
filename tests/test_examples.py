"""The examples, and the code in the README, the docs and the docstrings, do what they say."""

import doctest
import importlib
import pathlib
import re

import numpy as np
import pytest

import jaxcheck
from examples import (
    audit,
    audit_findings,
    blockwise_attention,
    find_a_nan,
    gaussian_process,
    pallas_norm,
    tensor_parallel,
    transformer,
)
from tests.helpers import library

ROOT = pathlib.Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("example", "verdicts", "culprit"),
    [
        (transformer, ["pass", "wrong"], "hasty_swish"),
        (blockwise_attention, ["pass", "wrong"], "blockwise_attention"),
        (find_a_nan, ["nonfinite", "pass"], "sqrt in norm"),
        (pallas_norm, ["pass", "wrong"], "rms_norm"),
        (tensor_parallel, ["pass", "wrong"], "gather_weights"),
    ],
    ids=["transformer", "attention", "nan", "pallas", "psum"],
)
def test_examples(example, verdicts, culprit):
    reports = example.main()
    assert [report.verdict for report in reports] == verdicts
    causes = (found for report in reports for found in report.culprits)
    assert [found.name for found in causes if found.kind != "divergence"] == [culprit]


@pytest.mark.slow
def test_the_flax_step(capsys):
    library("flax.linen")
    reports = importlib.import_module("examples.flax_step").main()
    assert [report.verdict for report in reports] == ["pass", "wrong", "nonfinite"]
    assert reports[1].notes[0] == "Every leaf is 4.000 times the true gradient."
    assert "Row 17 of batch" in reports[2].notes[1] and "Step 30" in capsys.readouterr().out


@pytest.mark.slow
def test_the_scientific_example():
    reports = gaussian_process.main()
    assert [report.verdict for report in reports] == ["wrong", "pass", "imprecise", "pass"]
    assert "constraints={'covariance': 'symmetric'}" in reports[0].notes[0]
    assert reports[2].culprits[0].name == "while_loop in magnetisation"


@pytest.mark.slow
def test_the_audit(capsys):
    assert list(audit.main(["nn.softplus", "special.xlogy"]).values()) == ["ok", "nonfinite"]
    assert "| jax.nn.softplus | ok |" in capsys.readouterr().out


def test_the_slopes_that_confirm_the_audit():
    """From calculus: a limit that is zero, one that is finite, and one that is not."""
    wanted = {"i0(t)": 0, "boxcox(0.7, t)": np.log(0.7) ** 2 / 2, "rel_entr(t, 1.6)": -np.inf}
    pairs = audit_findings.main([row for row in audit_findings.FINDINGS if row[0] in wanted])
    assert [truth for _, truth in pairs] == pytest.approx(list(wanted.values()))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name",
    [
        "check",
        "Checker",
        "numerical_grad",
        "sweep",
        "hunt",
        "check_step",
        "catch_nan",
        "check_leaks",
        "watch",
    ],
)
def test_docstrings(name):
    (test,) = [t for t in doctest.DocTestFinder().find(getattr(jaxcheck, name)) if t.examples]
    assert doctest.DocTestRunner().run(test).failed == 0


def test_the_tutorial_prints_what_it_shows(capsys):
    def without_figures(text):
        return re.sub(r"(?<![:\d])-?\d[\d.]*(e[-+]\d+)?", "#", text).split()

    page, scope, source = TUTORIAL.read_text("utf-8"), {}, ""
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    for block, output in zip(PYTHON_BLOCK.findall(page), shown, strict=True):
        exec(compile("\n" * source.count("\n") + block, "tutorial.py", "exec"), scope)
        source += block + "\n\n"
        assert without_figures(capsys.readouterr().out) == without_figures(output)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8") and page != TUTORIAL],
    ids=lambda page: page.name,
)
def test_the_code_in_the_manual_runs(page):
    scope = {}
    for block in PYTHON_BLOCK.findall(page.read_text("utf-8")):
        if "import nnx" in block:
            library("flax.nnx")
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(block, scope)
    assert set(scope) > {"__builtins__"}


def test_the_links_in_the_manual_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, (page.name, anchor)
