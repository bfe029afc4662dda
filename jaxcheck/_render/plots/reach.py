"""The figure of `check_leaks`: which positions depend on which, beside what is allowed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jaxcheck._render.plots import canvas

if TYPE_CHECKING:
    from jaxcheck._report import Reach


def draw(figure: Figure, reach: Reach) -> None:
    rows, columns = reach.shape
    style: dict[str, Any] = {"extent": (-0.5, columns - 0.5, rows - 0.5, -0.5), "aspect": "auto"}
    style["interpolation"] = "nearest"
    measured, allowed = (figure.add_subplot(1, 2, n) for n in (1, 2))
    limits = LogNorm(*canvas.log_limits(reach.moved))
    image = measured.imshow(np.ma.masked_equal(reach.moved, 0), norm=limits, **style)
    bar = figure.colorbar(image, ax=measured)
    bar.ax.tick_params(labelsize=canvas.SMALL)
    allowed.imshow(reach.allowed, cmap="Greens", vmin=0, vmax=1.6, **style)
    for axes, title in (measured, "Change of the output (blank if none)"), (allowed, "Allowed"):
        canvas.label(axes, title, "position moved in the input", "position in the output")
        canvas.whole_numbers(axes.xaxis)
        canvas.whole_numbers(axes.yaxis)
        if reach.leak:
            canvas.ring(axes, reach.leak[1], reach.leak[0], "leak")
