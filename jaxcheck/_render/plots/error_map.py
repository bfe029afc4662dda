"""A map of where in a leaf the error lies."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from numpy.typing import NDArray

from jaxcheck._render import text
from jaxcheck._render.plots import canvas

if TYPE_CHECKING:
    from jaxcheck._report import LeafReport, Mismatch

# Cells along a side. Each then has a few pixels, so that one faulty element cannot vanish.
MOST_CELLS = 64
# The colours span at least this ratio, so that noise near the tolerance stays pale.
LEAST_RANGE = 100.0
# With no tolerance to go by, errors below this share of the largest slope are rounding.
ROUNDING = 1e-16
QUIET = "#e8eaed"


def why_not(leaf: LeafReport) -> str | None:
    """None if there is a map to draw; otherwise the reason, if it needs saying."""
    if leaf.size <= 1:
        return ""
    if (leaf.analytic is not None and leaf.numeric is not None) or _faulty(leaf):
        return None
    if leaf.method == "directions" and leaf.verdict != "nonfinite":
        return "There is no map, since the leaf was checked along directions, not by coordinates."
    return ""


def draw(axes: Axes, leaf: LeafReport) -> None:
    """The last axis runs across, and all the others down."""
    rows, columns = leaf.size // leaf.shape[-1], leaf.shape[-1]
    if leaf.analytic is not None and leaf.numeric is not None:
        errors = np.abs(leaf.analytic - leaf.numeric).reshape(rows, columns)
        title = _every_element(axes, leaf, errors)
    else:
        title = _found_elements(axes, leaf)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    axes.grid(False)
    canvas.whole_numbers(axes.xaxis)
    canvas.whole_numbers(axes.yaxis)
    last = len(leaf.shape) - 1
    down = ("", "axis 0")[last] if last < 2 else f"axes 0 to {last - 1}, flattened"
    canvas.label(axes, title, f"axis {last}" if last else "index", down)
    if not last:
        axes.set_yticks([])
    canvas.legend(axes)


def _every_element(axes: Axes, leaf: LeafReport, errors: NDArray[np.float64]) -> str:
    is_finite = np.isfinite(errors)
    cells, (height, width) = _pooled(np.where(is_finite, errors, np.inf))
    low, high = _colour_range(leaf, float(errors.max(where=is_finite, initial=0)))
    # The palest colours are left out, since they would not stand out from the quiet cells.
    colours = ListedColormap(mpl.colormaps["YlOrRd"](np.linspace(0.15, 0.9, 256))).with_extremes(
        under=QUIET, bad=text.COLOURS["nonfinite"]
    )
    down, across = (
        np.linspace(0, length, count + 1) - 0.5
        for length, count in zip(errors.shape, cells.shape, strict=True)
    )
    shown = np.ma.masked_array(np.clip(cells, low / 2, high), np.isinf(cells))
    mesh = axes.pcolormesh(across, down, shown, cmap=colours, norm=LogNorm(low, high))
    mesh.set_rasterized(True)
    bar = axes.figure.colorbar(mesh, ax=axes, extend="min", pad=0.02, ticks=[low, high])
    canvas.log_ticks(bar.ax.yaxis, low, high)
    bar.ax.tick_params(labelsize=canvas.SMALL)
    words = "absolute error" + (", largest in each cell" if height * width > 1 else "")
    bar.set_label(words, size=canvas.NORMAL)
    axes.plot([], [], "s", color=QUIET, mec=canvas.GREY, mew=0.5, label=f"below {low:.0e}")
    if not is_finite.all():
        axes.plot([], [], "s", color=text.COLOURS["nonfinite"], label="NaN or inf")
    if not leaf.ok and leaf.worst:
        index = _index(leaf, leaf.worst[0])
        row, column = _place(leaf, index)
        canvas.ring(axes, column, row, f"worst, {text.subscript(index)}")
    return "Where the error lies"


def _pooled(errors: NDArray[np.float64]) -> tuple[NDArray[np.float64], list[int]]:
    """The largest error in each cell, and the most elements along each side of a cell."""
    sides = []
    for axis, length in enumerate(errors.shape):
        count = min(length, MOST_CELLS)
        errors = np.maximum.reduceat(errors, np.arange(count) * length // count, axis)
        sides.append(math.ceil(length / count))
    return errors, sides


def _colour_range(leaf: LeafReport, largest: float) -> tuple[float, float]:
    """From the tolerance up to the largest error, or for a sound leaf, to its largest slope."""
    assert leaf.numeric is not None
    scale = float(np.abs(leaf.numeric).max(where=np.isfinite(leaf.numeric), initial=0))
    bounds = [mismatch.tolerance + mismatch.error_bar for mismatch in leaf.worst]
    usable = [bound for bound in bounds if 0 < bound < math.inf]
    low = min(usable, default=ROUNDING * (max(scale, largest) or 1))
    if leaf.ok and math.isfinite(leaf.resolution):
        low = max(low, leaf.resolution * scale)
    elif not leaf.ok and largest:
        low = min(low, largest / 2)
    limit = 10.0**canvas.MOST_EXPONENT
    low = min(max(low, 1 / limit), limit / LEAST_RANGE)
    return low, min(max(largest, LEAST_RANGE * low, scale if leaf.ok else 0), limit)


def _found_elements(axes: Axes, leaf: LeafReport) -> str:
    """A report keeps only a few elements of such a leaf, so the rest of the map is unknown."""
    rows, columns = zip(*(_place(leaf, _index(leaf, one)) for one in _faulty(leaf)), strict=True)
    words = "NaN or inf" if leaf.verdict == "nonfinite" else "found by bisection"
    colour = text.COLOURS[leaf.verdict]
    words += "; there may be more"
    axes.plot(columns, rows, "X", color=colour, ms=8, clip_on=False, zorder=3, label=words)
    return f"Where the error lies: {text.count(len(rows), 'element')}"


def _faulty(leaf: LeafReport) -> list[Mismatch]:
    if leaf.ok:
        return []
    # Written so that a NaN counts.
    return [m for m in leaf.worst if not np.abs(m.analytic - m.numeric) < m.tolerance + m.error_bar]


def _index(leaf: LeafReport, mismatch: Mismatch) -> tuple[int, ...]:
    """Within the leaf: the index of a Jacobian's entry begins with the output's."""
    return mismatch.index[-len(leaf.shape) :]


def _place(leaf: LeafReport, index: tuple[int, ...]) -> tuple[int, int]:
    return divmod(int(np.ravel_multi_index(index, leaf.shape)), leaf.shape[-1])
