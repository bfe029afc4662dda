"""What every plot needs: a figure outside pyplot, literal text, and axes that take any number."""

import functools
import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager, patheffects, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path
from numpy.typing import ArrayLike, NDArray

from jaxcheck._render import text
from jaxcheck._render.text import printable

# matplotlib takes a range below about 1e-287 for zero, and overflows near the other end.
MOST_EXPONENT = 280
# Beyond this many markers, a vector file is smaller with a bitmap of them.
MOST_VECTOR_MARKERS = 2000
# In inches. The width of a character is a first guess at how many fit a line.
MARGIN, LINE_HEIGHT, CHARACTER_WIDTH = 0.12, 0.2, 0.072
# Of one paragraph of the caption; the printed report has the rest.
MOST_LINES = 4
# Sizes are fixed, since the layout is: a style with large fonts would leave the panels no room.
SMALL, NORMAL, LARGE = 8.5, 9.5, 10.5
GREY = "#808080"


class Picture(Figure):
    """A figure that a notebook can show even if pyplot has never been used in it."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def new(width: float, height: float, verdict: str, headline: str, caption: Sequence[str]) -> Figure:
    """A figure with words at the top, and `height` inches below them for panels."""
    texts = [_drawable(printable(text)) for text in (headline, *caption)]
    families = list(dict.fromkeys(family for _, needed in texts for family in needed))
    room = width - 4 * MARGIN  # With some to spare, since hinting widens text.
    title = _wrapped(texts[0][0], families, LARGE, room)
    lines = [line for text, _ in texts[1:] for line in _wrapped(text, families, NORMAL, room)]
    header = 2.5 * MARGIN + LINE_HEIGHT * (len(title) + len(lines))
    total = height + header
    figure = Picture(figsize=(width, total))
    FigureCanvasAgg(figure)
    figure.set_layout_engine("constrained", rect=(0, 0, 1, height / total), w_pad=0.1, h_pad=0.06)
    # Names are not TeX, whatever dollar signs and underscores they hold.
    literal: dict[str, Any] = {"parse_math": False, "usetex": False, "va": "top"}
    literal |= {"family": families, "linespacing": 1.4}
    left, top = MARGIN / width, 1 - MARGIN / total
    colour = text.COLOURS[verdict]
    figure.text(left, top, "\n".join(title), color=colour, size=LARGE, **literal)
    top -= (LINE_HEIGHT * len(title) + MARGIN / 2) / total
    figure.text(left, top, "\n".join(lines), size=NORMAL, **literal)
    return figure


def _wrapped(text: str, families: list[str], size: float, inches: float) -> list[str]:
    """matplotlib can wrap text too, but it then reads dollar signs as TeX."""
    font = font_manager.FontProperties(family=families, size=size)
    columns = int(inches / CHARACTER_WIDTH)
    while True:
        lines = textwrap.wrap(text, columns, max_lines=MOST_LINES, placeholder=" ...")
        sizes = (text_to_path.get_text_width_height_descent(line, font, False) for line in lines)
        if all(points <= 72 * inches for points, _, _ in sizes):
            return lines
        columns = int(0.9 * columns)


def _drawable(text: str) -> tuple[str, list[str]]:
    """The text, with escapes for characters that no font has, and the font families for it."""
    families = list(mpl.rcParams["font.family"])
    usual = font_manager.findfont(font_manager.FontProperties())
    for char in dict.fromkeys(text):
        if _has(usual, char):
            continue
        if family := _family_with(char):
            families.append(family)
        else:
            text = text.replace(char, ascii(char)[1:-1])
    return text, families


def _has(file: str, char: str) -> bool:
    try:
        return bool(font_manager.get_font(file).get_char_index(ord(char)))
    except (OSError, RuntimeError):  # The list of fonts is cached, and may name a removed one.
        return False


@functools.cache
def _family_with(char: str) -> str | None:
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        # The Last Resort font draws a box for every character.
        is_box = "lastresort" in font.name.lower().replace(" ", "")
        if (font.style, font.weight, is_box) == ("normal", 400, False) and _has(font.fname, char):
            # A family may have several files, of which matplotlib will use just this one.
            chosen = font_manager.findfont(font_manager.FontProperties(family=[font.name]))
            if _has(chosen, char):
                return font.name
    return None


def label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, size=LARGE, usetex=False, pad=13)  # Above an axis's power of ten.
    axes.set_xlabel(x, size=NORMAL, usetex=False)
    axes.set_ylabel(y, size=NORMAL, usetex=False)
    axes.tick_params(labelsize=SMALL)
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_offset_text().set_fontsize(SMALL)


def legend(axes: Axes) -> None:
    """Below the panel, where it hides no data."""
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.8,
        ncols=2,
        fontsize=SMALL,
        frameon=False,
        columnspacing=0.8,
        handlelength=1.4,
        handletextpad=0.4,
    )


def ring(axes: Axes, x: ArrayLike, y: ArrayLike, name: str) -> None:
    ink, paper = mpl.rcParams["text.color"], axes.get_facecolor()
    (line,) = axes.plot(x, y, "o", ms=11, mfc="none", mec=ink, label=name, clip_on=False, zorder=4)
    line.set_path_effects([patheffects.withStroke(linewidth=2.5, foreground=paper)])


def whole_numbers(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:.0f}"))


def log_limits(values: ArrayLike) -> tuple[float, float]:
    """Powers of ten that enclose the positive values, with room to spare."""
    array: NDArray[np.float64] = np.asarray(values, float)
    exponents = np.log10(array[np.isfinite(array) & (array > 0)])
    if not exponents.size:
        return 1e-16, 1.0
    low, high = math.floor(exponents.min() - 0.3), math.ceil(exponents.max() + 0.3)
    low = min(max(low, -MOST_EXPONENT), MOST_EXPONENT - 1)
    return 10.0**low, 10.0 ** min(max(high, low + 1), MOST_EXPONENT)


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Ticks within the limits only: matplotlib's own go beyond them, and may overflow."""
    first, last = math.ceil(math.log10(low) - 1e-9), math.floor(math.log10(high) + 1e-9)
    stride = max(math.ceil((last - first) / 6), 1)
    axis.set_major_locator(ticker.FixedLocator([10.0**n for n in range(last, first - 1, -stride)]))
    axis.set_minor_locator(ticker.NullLocator())


def log_axis(axes: Axes, which: str, values: ArrayLike) -> tuple[float, float]:
    """Give the axis `"x"` or `"y"` a log scale that holds the values, and return its limits."""
    limits = log_limits(values)
    axes.set(**{f"{which}lim": limits})
    axes.set(**{f"{which}scale": "log"})
    log_ticks(axes.xaxis if which == "x" else axes.yaxis, *limits)
    return limits
