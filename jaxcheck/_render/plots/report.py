"""A report as a figure: three views of one leaf."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from jaxcheck._errors import UsageError, suggest
from jaxcheck._render import text
from jaxcheck._render.plots import canvas, error_map, reach

if TYPE_CHECKING:
    from jaxcheck._report import LeafReport, Report

# In inches. The least width leaves room for the caption.
PANEL_WIDTH, PANEL_HEIGHT, LEAST_WIDTH = 3.9, 3.7, 7.8
# More dots than this only hide each other.
MOST_DOTS = 4000
# Beyond this power of ten, slopes are drawn in units of their size, lest a linear axis overflow.
MOST_PLAIN_EXPONENT = 30
MOST_LISTED_NAMES = 8


def draw(report: Report, name: str | None) -> Figure:
    leaf = _choose(report, name)
    headline = text.headline(report)
    if leaf is None:
        return canvas.new(LEAST_WIDTH, 0, report.verdict, headline, ["No leaf was checked."])
    if leaf._reach is not None:
        caption = _caption(report, leaf)
        figure = canvas.new(LEAST_WIDTH, PANEL_HEIGHT, report.verdict, headline, caption)
        reach.draw(figure, leaf._reach)
        return figure
    with np.errstate(all="ignore"):
        views = (
            (_steps, _why_no_steps(leaf)),
            (_agreement, None if _pairs(leaf)[0].size else ""),
            (error_map.draw, error_map.why_not(leaf)),
        )
        panels = [panel for panel, excuse in views if excuse is None]
        caption = [*_caption(report, leaf), " ".join(excuse for _, excuse in views if excuse)]
        width = max(PANEL_WIDTH * len(panels), LEAST_WIDTH)
        figure = canvas.new(width, PANEL_HEIGHT * bool(panels), report.verdict, headline, caption)
        for position, panel in enumerate(panels):
            panel(figure.add_subplot(1, len(panels), position + 1), leaf)
    return figure


def _choose(report: Report, name: str | None) -> LeafReport | None:
    ranked = text.worst_first(report.leaves)
    if name is None:
        return ranked[0] if ranked else None
    if not isinstance(name, str):
        raise UsageError(f"leaf must be the name or path of a leaf, not {type(name).__name__}.")
    for leaf in ranked:
        if name in (leaf.name, leaf.path):
            return leaf
    names = [leaf.name for leaf in report.leaves]
    listed = text.listed(list(map(repr, names)), MOST_LISTED_NAMES) or "none"
    raise UsageError(f"There is no leaf {name!r}.{suggest(name, names)} This report has {listed}.")


def _caption(report: Report, leaf: LeafReport) -> list[str]:
    name, shape, verdict, *numbers = text.cells(leaf)
    figures = zip(text.COLUMNS[3:], numbers, strict=True)
    facts = "".join(f", {words} {figure}" for words, figure in figures if figure != "-")
    causes = [] if leaf.ok else [f"Cause: {one.explanation}" for one in report.culprits[:1]]
    return [f"Leaf {name}, shape {shape}: {verdict}{facts}", *text.sentences(leaf)[:1], *causes]


def _why_no_steps(leaf: LeafReport) -> str | None:
    if leaf._curve and np.isfinite(leaf._curve.differences - leaf._curve.analytic).any():
        return None
    if leaf.method == "values":
        return "Two arrays were compared, so there are no steps to draw."
    if leaf.verdict == "nonfinite":
        return "No differences were taken."
    return "There is no range of steps to draw for this leaf."


def _steps(axes: Axes, leaf: LeafReport) -> None:
    """A right gradient gives a V, from rounding down and truncation up; a wrong one, a plateau."""
    curve = leaf._curve
    assert curve is not None
    errors = np.abs(curve.differences - curve.analytic)
    steps, errors = np.abs(curve.steps)[np.isfinite(errors)], errors[np.isfinite(errors)]
    steps = np.clip(steps, *canvas.log_axis(axes, "x", steps))
    low, high = canvas.log_axis(axes, "y", [*errors, curve.tolerance])
    colour, is_exact = text.COLOURS[leaf.verdict], errors == 0
    heights = np.where(is_exact, np.nan, np.clip(errors, low, high))
    if not is_exact.all():
        axes.plot(steps, heights, "o-", color=colour, ms=4, lw=1.3, label="error")
    if is_exact.any():
        floor = np.full(is_exact.sum(), low)
        axes.plot(steps[is_exact], floor, "v", color=colour, ms=5, clip_on=False, label="exactly 0")
    if low <= curve.tolerance <= high:
        axes.axhline(curve.tolerance, color=canvas.GREY, ls="--", lw=1, label="tolerance")
        axes.axhspan(low, curve.tolerance, color=canvas.GREY, alpha=0.12, lw=0)
    title = "Error by step"
    # At a higher order, an index is into the derived function's argument, not into the leaf.
    if curve.index is None or (leaf.method == "directions" and not leaf.worst):
        title += ", along a direction"
    elif curve.index:
        title += f", at {text.subscript(curve.index)}"
    canvas.label(axes, title, "step", "|gradient - differences|")
    canvas.legend(axes)


def _pairs(leaf: LeafReport) -> tuple[NDArray[Any], NDArray[Any], str]:
    """The finite pairs of analytic and numeric slopes that are known, and what each is of."""
    if leaf.analytic is not None and leaf.numeric is not None:
        analytic, numeric, noun = np.ravel(leaf.analytic), np.ravel(leaf.numeric), "element"
    elif leaf._samples is not None:
        analytic, numeric, noun = leaf._samples.analytic, leaf._samples.numeric, "random direction"
    else:
        analytic = np.array([mismatch.analytic for mismatch in leaf.worst])
        numeric, noun = np.array([mismatch.numeric for mismatch in leaf.worst]), "element"
    is_finite = np.isfinite(analytic) & np.isfinite(numeric)
    return analytic[is_finite], numeric[is_finite], noun


def _agreement(axes: Axes, leaf: LeafReport) -> None:
    analytic, numeric, noun = _pairs(leaf)
    total, gaps = analytic.size, np.abs(analytic - numeric)
    kept = _thinned(gaps)
    dots = np.stack([numeric[kept], analytic[kept]])
    size = max(np.abs(dots.real).max(), np.abs(dots.imag).max())
    exponent = max(math.floor(math.log10(size)), -canvas.MOST_EXPONENT) if size else 0
    unit = ""
    if abs(exponent) > MOST_PLAIN_EXPONENT:
        dots, unit = dots / 10.0**exponent, f" / 1e{exponent}"

    name = text.count(total, noun)
    if kept.size < total:
        name = f"{kept.size:,} of {total:,}"
    series = [(dots.real, "o", name)]
    if np.iscomplexobj(dots):
        series = [(dots.real, "o", "real"), (dots.imag, "x", "imaginary")]
    style: dict[str, Any] = {"ms": 5, "alpha": 0.8} if total < 100 else {"ms": 2.5, "alpha": 0.6}
    style |= {
        "color": text.COLOURS[leaf.verdict],
        "rasterized": total > canvas.MOST_VECTOR_MARKERS,
    }
    for (x, y), marker, words in series:
        axes.plot(x, y, marker, label=words, **style)
    if not leaf.ok and gaps.any():
        worst = int(np.argmax(gaps[kept]))
        parts = (points[:, worst] for points, _, _ in series)
        x, y = max(parts, key=lambda pair: abs(pair[0] - pair[1]))
        # With its size, since a fault of a percent is lost in the width of the diagonal.
        canvas.ring(axes, x, y, f"largest gap, {gaps.max():.1e}")

    # One range for both axes, from zero, so that agreement is the diagonal and a factor a slope.
    everything = np.concatenate([points.ravel() for points, _, _ in series] + [np.zeros(1)])
    room = 0.08 * float(np.ptp(everything)) or 1.0
    limits = float(everything.min() - room), float(everything.max() + room)
    axes.plot(limits, limits, color=canvas.GREY, lw=1, zorder=1, label="equal")
    axes.set(xlim=limits, ylim=limits)
    axes.locator_params(nbins=5)
    axes.ticklabel_format(scilimits=(-3, 4))
    y, x = ("value", "expected") if leaf.method == "values" else ("gradient", "differences")
    canvas.label(axes, f"{y.capitalize()} against {x}", x + unit, y + unit)
    canvas.legend(axes)


def _thinned(gaps: NDArray[np.float64]) -> NDArray[np.intp]:
    """The positions to draw: those with the largest gaps, and an even spread of all."""
    if gaps.size <= MOST_DOTS:
        return np.arange(gaps.size)
    half = MOST_DOTS // 2
    order = np.argpartition(gaps, -half)
    rest = np.sort(order[:-half])
    return np.concatenate([rest[np.linspace(0, rest.size - 1, half).astype(int)], order[-half:]])
