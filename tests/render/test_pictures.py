import dataclasses
import html.parser
import io
import pickle
import sys

import jax
import jax.numpy as jnp
import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxcheck
from jaxcheck import Verdict, check, compare_gradients
from jaxcheck._sweep_report import Sweep
from tests.helpers import array, distorted, randn, scaled, wave

pytestmark = pytest.mark.filterwarnings("error")

NAMES = ["$x^$ and $y_$", "<script>alert(1)</script>", '_w" onclick="x', "a\nb\x1b[2J", "重み"]


class Page(html.parser.HTMLParser):
    """The tags, attributes and text of a fragment, whose tags must nest."""

    def __init__(self, result):
        super().__init__()
        self.tags, self.attributes, self.text, self._open = set(), [], "", []
        self.feed(result._repr_html_())
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data


def require_inert(page):
    assert not page.tags & {"script", "style", "link", "img", "iframe", "a"}
    assert {name for name, _ in page.attributes} <= {"style", "title", "class"}
    assert not any("url(" in value for name, value in page.attributes if name == "style")


def drawn(result, *args):
    figure = result.plot(*args)
    assert isinstance(figure, Figure)
    figure.savefig(io.BytesIO(), format="png", dpi=50)
    return figure


def words(figure):
    return " ".join(" ".join(text.get_text() for text in figure.texts).split())


def panel(figure, title):
    (axes,) = (axes for axes in figure.axes if axes.get_title().startswith(title))
    return axes


def points(axes, label):
    (line,) = (line for line in axes.lines if line.get_label().startswith(label))
    return line.get_xydata()


def sweep_of(verdicts, errors, worst_index, worst, **fields):
    errors, reports = np.array(errors, float), {worst_index: worst}
    return Sweep(tuple(verdicts), errors, (), (), 0, worst_index, None, _reports=reports, **fields)


def faulty_at(index):
    return distorted(wave, lambda gradient, x: gradient.at[index].multiply(2.0))


def relabelled(report, verdict):
    leaves = tuple(dataclasses.replace(leaf, verdict=verdict) for leaf in report.leaves)
    return dataclasses.replace(report, leaves=leaves)


@pytest.fixture(scope="module")
def failure():
    op = faulty_at((2, 1))
    return check(lambda k, q: jnp.sum(op(q) + k), randn(4, 3), randn(4, 3))


def test_the_panels_show_the_fault(failure):
    figure, slopes = drawn(failure), np.cos(np.asarray(randn(4, 3), float))
    assert "Leaf q" in words(figure) and "Cause: the custom_vjp rule" in words(figure)

    steps = panel(figure, "Error by step, at [2, 1]")
    assert (steps.get_xscale(), steps.get_yscale()) == ("log", "log")
    assert np.median(points(steps, "error")[:, 1]) == pytest.approx(abs(slopes[2, 1]), rel=1e-5)

    expected = np.stack([slopes.ravel()] * 2, axis=1)
    expected[7, 1] *= 2
    np.testing.assert_allclose(points(panel(figure, "Gradient"), "12 elements"), expected, 1e-5)

    (mesh,) = panel(figure, "Where").collections
    assert np.argwhere(mesh.get_array() >= mesh.norm.vmin).tolist() == [[2, 1]]
    assert points(panel(figure, "Where"), "worst").tolist() == [[1, 2]]


def test_a_sound_leaf_dips_below_the_tolerance_and_has_a_quiet_map():
    figure = drawn(check(jnp.tanh, randn(30)))
    steps, (mesh,) = panel(figure, "Error"), panel(figure, "Where").collections
    errors = points(steps, "error")[:, 1]
    assert np.nanmin(errors) < points(steps, "tolerance")[0, 1] < errors[0]
    assert (mesh.get_array() < mesh.norm.vmin).all()


def test_one_element_in_a_million_stays_visible():
    numeric = np.random.default_rng(0).standard_normal((1000, 1001))
    analytic = numeric.copy()
    analytic[999, 1000] += 1
    figure = drawn(compare_gradients(analytic, numeric))
    (mesh,) = panel(figure, "Where").collections
    assert np.argwhere(mesh.get_array() >= mesh.norm.vmin).tolist() == [[63, 63]]
    dots = points(panel(figure, "Value"), "4,000 of 1,001,000")
    assert np.ptp(dots, axis=1).max() == pytest.approx(1)


def test_a_leaf_checked_along_directions_maps_what_bisection_found():
    figure = drawn(check(faulty_at((20, 7)), randn(30, 40), method="directions"))
    assert points(panel(figure, "Where"), "found by bisection").tolist() == [[7, 20]]
    assert len(points(panel(figure, "Gradient"), "4 random directions")) == 4


def test_a_jacobian_entry_is_placed_by_its_input():
    figure = drawn(jaxcheck.check_jacobian(lambda x: faulty_at(2)(x)[::-1], randn(3)))
    assert points(panel(figure, "Where"), "worst").tolist() == [[2, 0]]


KINDS = {
    "scalar": ("wrong", lambda: check(scaled(wave, 1.01), 1.0)),
    "4-D": ("wrong", lambda: check(faulty_at((1, 2)), randn(2, 3, 2, 2))),
    "complex": ("wrong", lambda: check(scaled(wave, 1j), randn(3) + 1j)),
    "zero": ("pass", lambda: check(lambda x: 0 * x, randn(2, 2))),
    "kink": ("nonsmooth", lambda: check(jax.nn.relu, array(0, 1, -1))),
    "stopped": ("stopped", lambda: check(jax.lax.stop_gradient, randn(2))),
    "inf": ("nonfinite", lambda: check(jnp.sqrt, array(0, 1))),
    "nan scalar": ("nonfinite", lambda: check(jnp.log, -1.0)),
    "one step": ("pass", lambda: check(wave, randn(2), step=1e-4)),
    "second order": ("pass", lambda: check(wave, randn(2), order=2)),
    "no leaves": ("inconclusive", lambda: jaxcheck.Report(())),
    "all nan": ("nonfinite", lambda: compare_gradients(np.full((2, 2), np.nan), np.ones((2, 2)))),
    "vast": ("wrong", lambda: compare_gradients(np.array([1.7e308, 1]), np.array([-1.7e308, 0]))),
    "tiny": ("wrong", lambda: compare_gradients(np.array([5e-324, 0]), np.zeros(2))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_report(kind):
    verdict, make = KINDS[kind]
    report = make()
    assert words(drawn(report)).startswith(f"{verdict}: ")
    assert Page(report).text.startswith(verdict)
    require_inert(Page(report))


@pytest.mark.parametrize("verdict", [Verdict.IMPRECISE, Verdict.INCONCLUSIVE])
def test_the_other_verdicts(failure, verdict):
    report = relabelled(failure, verdict)
    assert words(drawn(report)).startswith(verdict) and Page(report).text.startswith(verdict)


def test_a_ladder_may_span_all_of_float64(failure):
    leaf = failure.leaves[1]
    steps, differences = np.array([1e300, 1, 1e-9, 1e-320]), np.array([np.inf, 1e308, 0, 1e-320])
    curve = dataclasses.replace(leaf._curve, steps=steps, differences=differences, analytic=0.0)
    figure = drawn(jaxcheck.Report((dataclasses.replace(leaf, _curve=curve),)))
    assert points(panel(figure, "Error"), "exactly 0")[:, 0].tolist() == [1e-9]


@pytest.mark.slow
def test_hundreds_of_leaves():
    numeric = {f"w{n}": np.ones(2) for n in range(700)}
    report = compare_gradients(numeric | {"w650": np.zeros(2)}, numeric)
    assert "Leaf gradient/w650" in words(drawn(report))
    text = Page(report).text
    assert text.index("gradient/w650") < text.index("699 other leaves pass")
    assert "199 other leaves pass" in text


def test_a_leaf_is_chosen_by_name_or_path(failure):
    assert "Leaf k" in words(failure.plot("k")) and "Leaf k" in words(failure.plot(leaf="[0]"))
    with pytest.raises(jaxcheck.UsageError, match=r"no leaf 'qq'. Did you mean 'q'\?"):
        failure.plot("qq")
    with pytest.raises(jaxcheck.UsageError, match="name or path of a leaf, not int"):
        failure.plot(0)


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text(name):
    report = compare_gradients({name: 1.0}, {name: 2.0})
    literal = name.replace("\n", r"\n").replace("\x1b", r"\x1b")
    assert literal in str(report) and literal in Page(report).text
    require_inert(Page(report))
    # Where no installed font has a character, the plot spells out its escape.
    shown = words(drawn(report))
    assert literal in shown or ascii(name)[1:-1] in shown


def test_a_long_name_stays_inside_the_figure():
    figure = compare_gradients({"W" * 300: 1.0}, {"W" * 300: 2.0}).plot()
    assert all(text.get_window_extent().x1 < figure.bbox.x1 for text in figure.texts)


def test_another_font_supplies_a_missing_character():
    name = "\N{SCRIPT SMALL G}"  # matplotlib ships it in STIX, and not in DejaVu Sans.
    assert name in words(drawn(compare_gradients({name: 1.0}, {name: 2.0})))


def test_wide_characters_keep_the_columns_straight():
    lines = str(compare_gradients({"重み": 1, "abcd": 1}, {"重み": 1, "abcd": 1})).splitlines()
    assert lines[3].replace("abcd", "重み") == lines[4]


def test_html_holds_the_whole_text_and_escapes_all_of_it(failure):
    culprit = dataclasses.replace(failure.culprits[0], explanation="in <lambda>")
    page = Page(dataclasses.replace(failure, culprits=(culprit,) * 5, notes=("<b>&amp;",)))
    assert page.text.count("in <lambda>") == 5 and "Note: <b>&amp;" in page.text
    assert f"q {failure.leaves[1].explanation}" in page.text and "q[2, 1]: gradient" in page.text
    assert "mathjax_ignore" in dict(page.attributes)["class"]


def test_plotting_leaves_matplotlib_and_the_report_as_they_were(failure):
    def state():
        settings = mpl.rcParams.copy()  # Reading "backend" from it would choose one.
        return (
            list(dict.items(settings)),
            pyplot.get_fignums(),
            pickle.dumps(failure.leaves[1].analytic),
        )

    before = state()
    drawn(failure)
    drawn(sweep_of([Verdict.PASS], [0], 0, failure))
    assert state() == before


def test_a_notebook_can_show_the_figure_without_pyplot(failure):
    assert failure.plot()._repr_png_().startswith(b"\x89PNG")


def test_without_matplotlib(failure, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for result in (failure, sweep_of([Verdict.WRONG], [1], 0, failure)):
        with pytest.raises(ImportError, match="pip install matplotlib"):
            result.plot()
        assert Page(result).text.startswith("wrong")


def test_one_failure_in_ten_thousand_points(failure):
    verdicts, errors = [Verdict.PASS] * 10_000, np.full(10_000, 1e-9)
    verdicts[4321], errors[4321] = Verdict.WRONG, 0.5
    verdicts[17], errors[17], errors[18] = Verdict.NONSMOOTH, np.nan, 0
    sweep = sweep_of(verdicts, errors, 4321, failure, _snippet="x = 1\nassert x < 2")
    figure = drawn(sweep)
    top, bottom = figure.axes
    assert [label.get_text() for label in top.get_yticklabels()] == ["wrong", "nonsmooth", "pass"]
    assert [line.get_xdata().tolist() for line in top.lines[:2]] == [[4321], [17]]
    assert [[4321, 0.5]] in [line.get_xydata().tolist() for line in bottom.lines]
    assert "No error was measured at 1 point" in words(figure)

    page = Page(sweep)
    require_inert(page)
    assert sum(value.endswith(": wrong") for _, value in page.attributes) == 1
    assert "At point 4321" in page.text and "x = 1\nassert x < 2" in page.text
    assert len(sweep._repr_html_()) < 30_000


@pytest.mark.parametrize(
    ("verdicts", "errors"),
    [
        ([Verdict.PASS], [0]),
        ([Verdict.NONFINITE], [np.nan]),
        (list(Verdict), [np.nan, np.inf, 1, 1, np.nan, 0.1, np.nan, 0, 1e-320]),
    ],
)
def test_small_sweeps(failure, verdicts, errors):
    sweep = sweep_of(verdicts, errors, 0, relabelled(failure, verdicts[0]))
    assert words(drawn(sweep)).startswith(verdicts[0]) and Page(sweep).text.startswith(verdicts[0])
