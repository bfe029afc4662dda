"""The one decision: does a gradient agree with the differences, within the error budget?

Arrays have a row for each point, and a column for each element or direction of one leaf. They
are NumPy's, or traced ones when `watch` decides inside a compiled step, so no code here may branch
on their values.
"""

import dataclasses
import enum
import math
from typing import Any

from jaxcheck._numerics.arrays import (
    Flags,
    Floats,
    Indices,
    PerPoint,
    first_that_holds,
    namespace,
    peak,
)
from jaxcheck._numerics.budget import FULL_PRECISION, PROOF, ErrorBudget
from jaxcheck._numerics.slopes import Slopes

# Differences must resolve this share of a leaf's largest slope for agreement to mean anything.
UNCERTAINTY_WIDE, UNCERTAINTY_NARROW = 0.01, 0.05
# A slope or a gap this many times its error bar is clearly measured.
CLEAR = 10


class Rank(enum.IntEnum):
    """The verdicts as numbers, gravest first, so that arrays can hold them."""

    NONFINITE, WRONG, STOPPED, IMPRECISE, INCONCLUSIVE, NONSMOOTH, PASS = range(7)


def is_ok(ranks: Any) -> Any:
    return ranks >= Rank.NONSMOOTH


@dataclasses.dataclass(frozen=True)
class Standard:
    """What agreement must amount to.

    Attributes:
        uncertainty: The largest error bar, as a share of the leaf's largest slope.
        limit: The largest gap that the budget may excuse, as the same share.
        absolute: An error bar that is small enough whatever the slopes.
        negligible: The same for a gradient that vanishes, and so has no scale of its own.
        excuses_kinks: If not, a kink only widens the error bar.
    """

    uncertainty: float = UNCERTAINTY_WIDE
    limit: float = FULL_PRECISION.native
    absolute: float = 0.0
    negligible: PerPoint = -1.0
    excuses_kinks: bool = True


@dataclasses.dataclass(frozen=True)
class Decision:
    """For each point: the rank of its verdict, and how it was reached.

    Attributes:
        is_uncertain: Whether the two agree, but within error bars too large for the slopes.
        is_zero: Whether the gradient was accepted as zero, so that relative errors mean nothing.
        excused: The largest gap that the budget excused, as a share of the largest slope.
    """

    ranks: Indices
    is_uncertain: Flags
    is_zero: Flags
    excused: Floats


def mismatches(analytic: Floats, slopes: Slopes, budget: ErrorBudget) -> Flags:
    """The elements outside their budget."""
    return abs(analytic - slopes.value) > budget.total


def faults(analytic: Floats, slopes: Slopes, budget: ErrorBudget) -> Flags:
    """The mismatches that nothing unmeasured or unseen could explain."""
    is_beyond = abs(analytic - slopes.value) > budget.total + budget.unresolved
    fits_rival = abs(analytic - slopes.rival) <= budget.of_gradient + slopes.rival_error
    return is_beyond & budget.is_measured & ~fits_rival


def decide(analytic: Floats, slopes: Slopes, budget: ErrorBudget, standard: Standard) -> Decision:
    """A gap beyond the budget is wrong. One within it passes if the uncertainty is small."""
    xp = namespace(analytic)
    agrees = ~mismatches(analytic, slopes, budget).any(-1) & xp.isfinite(analytic).all(-1)
    errors = xp.where(xp.isnan(slopes.value), math.inf, slopes.error + budget.function_noise)
    is_excused = (budget.kink > 0) & standard.excuses_kinks
    bars = xp.where(is_excused, 0.0, errors + budget.kink)
    # XLA's max can drop a NaN, and an error bar that is not known would then pass as small.
    error = xp.where(xp.isnan(bars).any(-1), math.nan, bars.max(-1, initial=0.0))
    scale = slopes.scale
    is_resolved = (scale > 0) & (error <= standard.uncertainty * scale + standard.absolute)
    is_uncertain = agrees & ~(is_resolved | is_excused.all(-1))
    is_null = is_uncertain & (error <= xp.maximum(standard.negligible, standard.absolute or -1))
    is_zero = is_null & ~(xp.abs(slopes.value) > PROOF * errors + budget.kink).any(-1)

    # The budget excuses a gap as no fault of the formula, but a large one is still no pass.
    gaps = xp.abs(analytic - slopes.value) - budget.differences - budget.function_noise
    gaps = xp.maximum(gaps - budget.kink - budget.tolerance, 0)
    by_noise = peak(xp.maximum(gaps - budget.model_error, 0))
    for_zero = xp.maximum(CLEAR * peak(errors), standard.limit * standard.negligible)
    allowed = xp.where(scale > 0, standard.limit * scale, for_zero)
    is_accepted = agrees & (~is_uncertain | is_null)
    cases = {
        Rank.WRONG: faults(analytic, slopes, budget).any(-1),
        Rank.IMPRECISE: is_accepted & (by_noise > allowed),
        Rank.INCONCLUSIVE: ~is_accepted | ((peak(gaps) > allowed) & (scale > 0) & ~is_zero),
        Rank.NONSMOOTH: is_excused.any(-1),
    }
    ranks = first_that_holds(cases, Rank.PASS)
    excused = xp.where(scale > 0, peak(gaps) / xp.where(scale > 0, scale, 1), math.inf)
    return Decision(ranks, is_uncertain & ~is_null, is_zero, excused)
