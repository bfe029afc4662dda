"""The examples, and the code in the README and in docstrings, do what they say."""

import doctest
import pathlib
import re

import pytest

import jaxcheck
from examples import blockwise_attention, find_a_nan, transformer


@pytest.mark.parametrize(
    ("example", "verdicts", "culprit"),
    [
        (transformer, ["pass", "wrong"], "hasty_swish"),
        (blockwise_attention, ["pass", "wrong"], "blockwise_attention"),
        (find_a_nan, ["nonfinite", "pass"], "sqrt in norm"),
    ],
    ids=["transformer", "attention", "nan"],
)
def test_examples(example, verdicts, culprit):
    reports = example.main()
    assert [report.verdict for report in reports] == verdicts
    assert [found.name for report in reports for found in report.culprits] == [culprit]


@pytest.mark.parametrize("name", ["check", "Checker", "numerical_grad"])
def test_docstrings(name):
    (test,) = [t for t in doctest.DocTestFinder().find(getattr(jaxcheck, name)) if t.examples]
    assert doctest.DocTestRunner().run(test).failed == 0


def test_the_readme_code():
    text = (pathlib.Path(__file__).parents[1] / "README.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), scope)
    assert scope["report"].verdict == "pass"
