"""Which steps to take, and what a single one says. Arrays have a row for each direction."""

from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Floats, namespace, peak
from jaxcheck._numerics.richardson import KINK_ERROR_BARS, SAFETY
from jaxcheck._numerics.slopes import Slopes

# Ratios between steps. Not powers of two, which fall into step with periodic functions and with
# rounding. A narrow dtype leaves a short range of useful steps, so they lie closer together.
WIDE_RATIO, NARROW_RATIO = 3.7, 1.9
# The usual range of steps, as shares of a coordinate's scale.
LONGEST_STEP, SHORTEST_STEP = 0.31, 1e-10
# The full range goes down to a few units in the last place, or this far when the coordinate is 0.
SHORTEST_STEP_FROM_ZERO, FEWEST_ULPS = 1e-30, 4
MOST_STEPS = 160
# Curvature parts the one-sided slopes by up to this many times the step's share of the scale.
USUAL_CURVATURE = 300


def first_share(unit: float) -> float:
    """The share of a scale that balances rounding against truncation."""
    return float(unit ** (1 / 3) / 2)


def sequence(
    scales: Floats, sizes: Floats, unit: float, *, ratio: float, longest: float, full: bool
) -> Floats:
    """Steps that fall by `ratio` from `longest` times the scale. NaN pads the shorter rows.

    Args:
        sizes: Of the coordinates that move.
        unit: The epsilon of the arithmetic.
        full: Whether to take every step that the arithmetic allows, not just the usual range.
    """
    first, resolution = longest * scales, FEWEST_ULPS * unit
    last = max(SHORTEST_STEP, min(resolution, unit**0.5 / 8)) * scales
    if full:
        # Neither |x| nor 1 is always the scale: compare log(x) and exp(x + 0.3) at 1e-30.
        first = longest * np.maximum(scales, 1)
        from_zero = SHORTEST_STEP_FROM_ZERO * scales
        last = np.minimum(last, np.where(sizes > 0, resolution * sizes, from_zero))
    spans = np.log(first) - np.log(np.maximum(last, np.finfo(float).tiny / unit))
    ratios = np.maximum(ratio, np.exp(spans / MOST_STEPS))[:, None]
    counts = np.maximum(spans[:, None] // np.log(ratios), 1) + 1
    numbers = np.arange(int(counts.max()))
    steps = np.exp(np.log(first)[:, None] - numbers * np.log(ratios))
    return np.where(numbers < counts, steps, np.nan)


def representable(steps: Floats, sizes: Floats, dtype: np.dtype[Any]) -> Floats:
    """The steps that will really be taken, once `x + step` has been rounded."""
    start = sizes[:, None]
    taken: Floats = (start + steps).astype(dtype).astype(float) - start.astype(dtype).astype(float)
    taken[:, 1:][taken[:, 1:] >= taken[:, :-1]] = np.nan
    return np.where(np.isfinite(taken) & (taken > 0), taken, np.nan)


def by_one_step(
    up: Floats, down: Floats, sizes: Floats, lengths: Floats, scales: Floats, unit: float
) -> Slopes:
    """From the changes of f up and down, and the size of the outputs that changed.

    The error bar allows only for rounding. Truncation shows as a mismatch, which earns a sequence.
    """
    xp, value = namespace(up), (up - down) / (2 * lengths)
    error = SAFETY * unit * (sizes + xp.abs(value) * scales)
    error = xp.where(xp.isfinite(value), error / lengths, np.inf)
    return Slopes.of(value, error, kink=xp.nan_to_num(xp.abs(up + down) / lengths), step=lengths)


def suspected_kinks(slopes: Slopes, share: Floats | float) -> Floats:
    """After one step, the gaps between one-sided slopes that curvature does not usually explain."""
    curvature = USUAL_CURVATURE * share * peak(slopes.value)[..., None]
    is_suspect = slopes.kink > curvature + KINK_ERROR_BARS * slopes.error
    kinks: Floats = namespace(is_suspect).where(is_suspect, slopes.kink, 0.0)
    return kinks
