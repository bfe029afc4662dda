"""Judging a gradient by steps that are long enough to show through half-precision rounding.

Each direction has one step up and one down, at which the gradient is taken too. Simpson's rule then
integrates the gradient along the step. What that rule adds to the gradient at the point is the
bend, which counts twice over as uncertainty, so a verdict is always about the point itself.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._numerics.arrays import Floats

# The logarithm of the ratio of two estimates of one noise, from n directions each, has a standard
# deviation of about 1 / sqrt(n). The error bar allows this many of those.
DEVIATIONS = 4.5
# A kernel's inner rounding seldom makes its noise this many times that of its outputs alone.
INNER_ROUNDINGS = 8
# A gradient may be off as a whole by the rounding of one constant, to bfloat16 at the coarsest.
COARSEST_CONSTANT = 2.0**-7


class Steps(NamedTuple):
    """Each array has a row for each direction, and columns for its steps up and down.

    Attributes:
        change: Of the weighted sum of the outputs.
        claimed: The change that the gradient at the point predicts.
        claimed_there: The same for the gradient at the end of the step.
        doubt: How much of the first claim may be the gradient's own rounding.
        touched: How many output elements with a weight changed.
        moved: The sum of the squares of their changes.
        variance: What the rounding of those elements alone adds to the change.
        idle: The sum of the weighted spacings of the other elements, in their dtype.
        hidden: How much of the claim the coarsest of those alone could have absorbed.
        spacing: The mean square of the spacings of all of them.
    """

    change: Any
    claimed: Any
    claimed_there: Any
    doubt: Any
    touched: Any
    moved: Any
    variance: Any
    idle: Any
    hidden: Any
    spacing: Any


@dataclasses.dataclass(frozen=True)
class Reading:
    """Root mean squares over the directions, as shares of the slope.

    Attributes:
        gap: Between the gradient and the differences.
        bar: The largest gap that a right gradient may show.
        ratio: The gradient over the differences, by least squares.
        is_long: Whether a shorter step may have a smaller bar.
        is_flat: Whether the gradient is zero, and no output changed.
        scale: The change that the gap and the bar are shares of.
    """

    gap: float
    bar: float
    ratio: float
    is_long: bool
    is_flat: bool = False
    scale: float = 0.0

    @property
    def is_wrong(self) -> bool:
        return self.gap > self.bar


def read(steps: Steps, unit: float, factor: float = 1.0, planned: int = 0) -> Reading:
    """Compare the differences with the gradient, divided by `factor`.

    Args:
        planned: For a trial of a step, the number of directions whose error bar is wanted.
    """
    if not np.isfinite(steps).all():
        return Reading(math.nan, math.inf, math.nan, is_long=True)
    claims = steps.claimed / factor, steps.claimed_there / factor
    measured, here, there = (x[:, 0] - x[:, 1] for x in (steps.change, *claims))
    if not (scale := max(_rms(here), _rms(measured))):
        is_flat = not (steps.touched.any() or there.any())
        return Reading(0.0, 0.0 if is_flat else math.inf, 1.0, not is_flat, is_flat)
    bend = (there - here) / 3
    # The sum of both changes has the same rounding as their difference, and none of the slope.
    curvature = (steps.change - sum(claims) / 2).sum(1)
    scatter, least = np.std(curvature, ddof=1), np.sqrt(steps.variance.sum(1).mean())
    noise = max(scatter, least) * math.exp(DEVIATIONS / math.sqrt(planned or len(measured)))
    # Changes of less than a rounding may all be lost, as a small term is in a sum.
    is_absorbed = steps.moved.sum() <= 2 * steps.touched.sum() * steps.spacing.mean()
    lost = steps.idle.sum(1).mean() / 2 if is_absorbed else _rms(steps.hidden.sum(1))
    doubt = 2 * _rms(steps.doubt.sum(1)) / abs(factor)
    bar = math.hypot(2 * _rms(bend), noise, doubt) + lost
    bar += min(unit, COARSEST_CONSTANT) / 2 * _rms(here)
    ratio = (here + bend) @ measured / (measured @ measured) if measured.any() else math.inf
    # A wrong gradient leaves curvature in the scatter, which a shorter step takes out.
    is_long = 2 * _rms(bend) > noise + lost or scatter > INNER_ROUNDINGS * least
    gap = _rms(here + bend - measured)
    return Reading(gap / scale, bar / scale, float(ratio), bool(is_long), scale=scale)


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
