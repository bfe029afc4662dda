"""From the evidence to an outcome for each leaf, by the decision and limits of `check`."""

import dataclasses
import enum
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import first_that_holds
from jaxcheck._numerics.budget import DOUBLE_EPSILON, RANDOM_WALK, ErrorBudget, limits
from jaxcheck._numerics.decide import UNCERTAINTY_NARROW, UNCERTAINTY_WIDE, Rank, Standard, decide
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._watch import directions
from jaxcheck._watch.full_check import Evidence, gather
from jaxcheck._watch.idle import unrolled
from jaxcheck._watch.loss import Loss, as_slopes, split
from jaxcheck._watch.quick_check import QuickCheck, quick_check
from jaxcheck._watch.rounding import Rounding, jitter, measure_rounding
from jaxcheck._watch.sums import Arrays, squared_gaps, sums

# The received gradient may be summed in another order than ours, and so have other errors. It
# passes within ALIKE times our rounding error, and is not accused within SAFETY times the worst.
ALIKE, SAFETY = 2.0, 3.0
# A slope below this share of the steepest leaf's, which rounding swamps, is a true zero.
NEGLIGIBLE = {"float64": 1e-9, "float32": 1e-5}


class Outcome(enum.IntEnum):
    """What became of a leaf, gravest last. Those between PASS and WRONG are inconclusive."""

    PASS = 0
    FLAT = 1  # The gradient is so near zero that rounding the parameters would change it.
    DUST = 2  # The true gradient is zero, and the received one is as small as a rounding error.
    IMPRECISE = 3  # Rounding in the user's dtype takes too much of it.
    UNCERTAIN = 4  # The error bars of the differences are too large.
    WRONG = 5
    NONFINITE = 6


class Judgement(NamedTuple):
    """For each leaf: an `Outcome`, the relative error, and clues for a warning.

    Attributes:
        marks: Rows for the norm and the sum of the true gradient, and of the received one.
    """

    outcomes: Value
    errors: Value
    factors: Value
    is_zero: Value
    marks: Value
    is_autodiff: Value
    has_autodiff: Value
    is_conjugate: Value
    is_loss_finite: Value


def judge(loss: Loss, updates: Arrays, key: Value, options: Options) -> Judgement:
    received = list(map(split, updates))  # optax is given the conjugate of JAX's gradient.
    units = [epsilon(x.dtype) for x in updates]
    assumed = np.array([max(limits(unit).assumed, unit) for unit in units])
    rtol = assumed if options.rtol is None else np.full(len(units), options.rtol)
    keys = directions.fold(key, np.arange(3))
    quick = quick_check(loss, received, keys[0], float(rtol.min() or assumed.min()))
    evidence = gather(loss, received, quick, keys[1])
    length, is_loss_finite = quick.length, jnp.isfinite(quick.value)
    is_finite = jnp.isfinite(length) & is_loss_finite
    magnitude = loss.magnitude
    allowed = (options.atol or 0.0) + rtol * evidence.size
    standard = _standard(loss, float(rtol.max()), options)

    def outcomes(rounding: Rounding) -> Value:
        found = _outcomes(loss, evidence, rounding, quick, allowed, standard)
        return jnp.where(is_finite, found, int(Outcome.NONFINITE))

    def is_open(rounding: Rounding) -> Value:
        found = outcomes(rounding)
        return ((found > int(Outcome.FLAT)) & (found < int(Outcome.NONFINITE))).any()

    rounding = measure_rounding(loss, received, quick, evidence, keys[2], is_open)
    found = outcomes(rounding)
    # A true zero has no size of its own, so it borrows that of the steepest leaf.
    larger = jnp.maximum(evidence.size, length)
    is_zero = (found == int(Outcome.PASS)) & ~(evidence.gap <= standard.limit * larger)
    larger = jnp.where(is_zero, jnp.maximum(larger, _steepest(evidence, magnitude)), larger)
    gap = jnp.where(found == int(Outcome.UNCERTAIN), jnp.fmin(evidence.high, larger), evidence.gap)
    errors = jnp.where(is_finite, jnp.where(larger > 0, gap / larger, 0), jnp.inf)
    is_autodiff = rounding.across <= rtol * length + ALIKE * rounding.here
    is_autodiff &= rounding.along <= rtol * length + ALIKE * rounding.worst_along
    is_conjugate = _is_conjugate(updates, quick.gradient, allowed + SAFETY * rounding.worst)
    is_proportional = jnp.isclose(jnp.abs(evidence.factor) * evidence.size, length, rtol, 0)
    return Judgement(
        outcomes=found,
        errors=errors,
        factors=jnp.where(is_proportional, evidence.factor, jnp.where(length == 0, 0, jnp.nan)),
        is_zero=is_zero | (larger == 0) | (found == int(Outcome.DUST)),
        marks=jnp.stack([quick.size, quick.totals[0], length, quick.totals[1]]),
        is_autodiff=is_autodiff,
        has_autodiff=np.bool_(loss.is_differentiable),
        is_conjugate=is_conjugate & quick.vouched,
        is_loss_finite=is_loss_finite,
    )


def _standard(loss: Loss, rtol: float, options: Options) -> Standard:
    usual = UNCERTAINTY_WIDE if loss.wide_unit <= DOUBLE_EPSILON else UNCERTAINTY_NARROW
    # The user's rtol is a bound on the error, which measured rounding does not widen.
    limit = max(limits(loss.native_unit).native, rtol) if options.rtol is None else rtol
    return Standard(max(usual, options.rtol or 0), limit, options.atol or 0.0)


def _outcomes(
    loss: Loss,
    evidence: Evidence,
    rounding: Rounding,
    quick: QuickCheck,
    allowed: Value,
    standard: Standard,
) -> Value:
    """The verdict of `decide` on each leaf, or the reason why it neither passed nor failed."""
    low, high, size = evidence.low, evidence.high, evidence.size
    steepest = _steepest(evidence, loss.magnitude)
    # A tiny gradient that the native dtype still resolves is no zero, and is judged like any other.
    claimed = quick.size if loss.is_differentiable else 0
    is_zero = jnp.fmax(size, claimed) <= jnp.minimum(
        NEGLIGIBLE[loss.widest.name] * steepest, rounding.worst
    )
    is_dust = is_zero & (high < jitter(loss.native_unit) * steepest)
    is_stationary = (steepest == 0) & (claimed == 0) & (evidence.gap == 0)

    gaps, usual, utmost = _gaps(loss, evidence, rounding, quick, allowed)
    # A true zero is all rounding, so it is allowed the utmost, and the steepest leaf's scale.
    usual = jnp.where(is_zero[:, None], utmost, usual)
    unresolved = jnp.where(is_dust[:, None], jnp.inf, jnp.fmax(utmost - usual, 0))
    scale = jnp.where(is_zero, steepest, size)
    decided = functools.partial(_ranks, standard)
    ranks = unrolled(decided, scale, (high - low) / 2, gaps, usual, unresolved)
    cases = {
        Outcome.PASS: ranks == int(Rank.PASS),
        Outcome.WRONG: ranks == int(Rank.WRONG),
        Outcome.DUST: is_dust,
        Outcome.FLAT: (high <= allowed + SAFETY * rounding.spread) | is_stationary,
        Outcome.IMPRECISE: low > allowed,
    }
    return first_that_holds(cases, Outcome.UNCERTAIN)


def _gaps(
    loss: Loss, evidence: Evidence, rounding: Rounding, quick: QuickCheck, allowed: Value
) -> tuple[Value, Value, Value]:
    """Three gaps for each leaf, what rounding usually adds to each, and the utmost that it can.

    The first is the least that the norm of the error can be, so it may show a fault. The second is
    the most, so it can only withhold a pass. The third is the part along the gradient: rounding
    points every way, so a wrong factor shows there long before it does in the norm.
    """
    usual, utmost = allowed + ALIKE * rounding.here, allowed + SAFETY * rounding.worst
    others = np.array([x.size - 1 for x in loss.point])
    has_direction = loss.is_differentiable & (others > 0) & (evidence.high > allowed)
    room = allowed + loss.native_unit * evidence.size / 2
    by_chance = RANDOM_WALK * rounding.across / np.sqrt(np.maximum(others, 1))
    at_worst = SAFETY * (rounding.across + rounding.worst_along)
    # If autodiff was not borne out, the gap is from the differences, and still holds the rounding.
    own = rounding.worst_along + rounding.here**2 / jnp.where(evidence.size > 0, evidence.size, 1)
    along = jnp.where(quick.vouched, rounding.along, jnp.maximum(evidence.along - own, 0))
    gaps = evidence.low, evidence.high, jnp.where(has_direction, along, 0)
    return (
        jnp.stack(gaps, -1),
        jnp.stack([usual, usual, room + by_chance], -1),
        jnp.stack([utmost, jnp.full_like(utmost, jnp.inf), room + at_worst], -1),
    )


def _ranks(
    standard: Standard, scale: Value, error: Value, gaps: Value, noise: Value, unresolved: Value
) -> Value:
    """To `decide`, each leaf is a point, and each gap lies between a claim and the true norm."""
    zeros = np.zeros(gaps.shape)
    true, error = scale[:, None] + zeros, error[:, None] + zeros
    slopes = dataclasses.replace(Slopes.of(zeros), value=true, error=error)
    # The gaps allow for the error bars already, so the budget has no term for the differences.
    budget = ErrorBudget.of(zeros, tolerance=standard.absolute, is_measured=True)
    budget = dataclasses.replace(budget, gradient_noise=noise, unresolved=unresolved)
    return decide(true + gaps, slopes, budget, standard).ranks


def _is_conjugate(updates: Arrays, gradient: Arrays, allowed: Value) -> Value:
    """The complex leaves whose received gradient would be right if it were conjugated."""
    is_complex = np.array(list(map(jnp.iscomplexobj, updates)))
    if not is_complex.any():
        return is_complex
    gaps = jnp.sqrt(sums(lambda: squared_gaps(as_slopes(updates), gradient))[0])
    return is_complex & (gaps <= allowed)


def _steepest(evidence: Evidence, magnitude: Value) -> Value:
    """The gradient with which each leaf would matter as much as the steepest does."""
    reach = directions.reach(magnitude)
    return directions.largest(evidence.size * reach) / reach
