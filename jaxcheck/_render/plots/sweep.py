"""A sweep as a figure: the verdict and the error at each point."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from jaxcheck._render import text
from jaxcheck._render.plots import canvas

if TYPE_CHECKING:
    from jaxcheck._sweep_report import Sweep

# In inches.
WIDTH, ERRORS_HEIGHT, ROW_HEIGHT, LABELS_HEIGHT = 9.0, 2.6, 0.24, 0.9
# With more points than this, markers shrink so as not to hide each other.
MOST_LARGE_MARKERS = 300
# Shapes too tell verdicts apart, for those who cannot tell the colours.
MARKERS = {
    "nonfinite": "P",
    "wrong": "X",
    "leaks": ">",
    "stopped": "s",
    "unused": "v",
    "imprecise": "D",
    "inconclusive": "p",
    "nonsmooth": "^",
    "pass": "o",
}


def draw(sweep: Sweep) -> Figure:
    verdicts = np.array(sweep.verdicts)
    groups = {
        str(verdict): points
        for verdict in type(sweep.verdict)
        if (points := np.flatnonzero(verdicts == verdict)).size
    }
    caption = text.sweep_tally(sweep) + "."
    if missing := int(np.isnan(sweep.max_errors).sum()):
        caption += f" No error was measured at {text.count(missing, 'point')}."
    heights = [ROW_HEIGHT * (len(groups) + 0.4)] + [ERRORS_HEIGHT] * (missing < len(sweep))
    headline = text.sweep_headline(sweep)
    figure = canvas.new(WIDTH, sum(heights) + LABELS_HEIGHT, sweep.verdict, headline, [caption])
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    _verdicts(panels[0], sweep, groups)
    if missing < len(sweep):
        _errors(panels[1], sweep, groups)
    room = max(0.5, 0.015 * len(sweep))
    panels[-1].set_xlim(-room, len(sweep) - 1 + room)
    panels[-1].set_xlabel("point", size=canvas.NORMAL)
    canvas.whole_numbers(panels[-1].xaxis)
    if not sweep.ok:
        figure.legend(
            *panels[0].get_legend_handles_labels(),
            loc="lower right",
            fontsize=canvas.SMALL,
            frameon=False,
        )
    return figure


def _verdicts(axes: Axes, sweep: Sweep, groups: dict[str, NDArray[np.intp]]) -> None:
    """A row for each verdict, which is also the key to the colours below."""
    for row, (verdict, points) in enumerate(groups.items()):
        axes.plot(points, np.full(points.size, row), **_style(verdict, points.size))
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.3, -0.7)
    canvas.label(axes, "", "", "")
    if not sweep.ok:
        worst = sweep._worst_index
        row = list(groups).index(sweep.verdicts[worst])
        canvas.ring(axes, worst, row, f"the worst, point {worst}")


def _errors(axes: Axes, sweep: Sweep, groups: dict[str, NDArray[np.intp]]) -> None:
    low, high = canvas.log_axis(axes, "y", sweep.max_errors)
    errors = np.clip(sweep.max_errors, low, high)
    for verdict, points in reversed(groups.items()):  # The gravest is drawn last, on top.
        axes.plot(points, errors[points], clip_on=False, **_style(verdict, points.size))
    if not sweep.ok and np.isfinite(errors[sweep._worst_index]):
        canvas.ring(axes, sweep._worst_index, errors[sweep._worst_index], "")
    zeros = "\n(0 is on the lower edge)" if (sweep.max_errors == 0).any() else ""
    canvas.label(axes, "", "", "max rel error" + zeros)
    axes.grid(True, axis="y", color=canvas.GREY, alpha=0.2)


def _style(verdict: str, count: int) -> dict[str, Any]:
    return {
        "linestyle": "none",
        "marker": MARKERS[verdict],
        "markersize": 6 if count <= MOST_LARGE_MARKERS else 2.5,
        "markeredgewidth": 0,
        "color": text.COLOURS[verdict],
        "rasterized": count > canvas.MOST_VECTOR_MARKERS,
    }
