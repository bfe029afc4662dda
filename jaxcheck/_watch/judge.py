"""From the evidence to an outcome for each leaf."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr.structure import Value, epsilon
from jaxcheck._numerics.budget import FULL_PRECISION, RANDOM_WALK, limits
from jaxcheck._watch import directions
from jaxcheck._watch.full_check import Evidence, gather
from jaxcheck._watch.loss import Loss, as_slopes, split
from jaxcheck._watch.quick_check import QuickCheck, quick_check
from jaxcheck._watch.rounding import Rounding, jitter, measure_rounding
from jaxcheck._watch.sums import Arrays, squared_gaps, sums

# Of a leaf's norm: above the 1e-3 that TF32 matmuls lose, and well below a fault of 1%.
RTOL = 3e-3
# The share of a float32 gradient that measured rounding may cost in a pass. It is half that of
# `check`, since here the native gradient is all there is, and a fault of 1% must not pass.
LIMIT_FULL = 0.005
# The received gradient may be summed in another order than ours, and so have other errors. It
# passes within ALIKE times our rounding error, and is not accused within SAFETY times the worst.
ALIKE, SAFETY = 2.0, 3.0
# A slope below this share of the steepest leaf's, which rounding swamps, is a true zero.
NEGLIGIBLE = 1e-9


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
    """For each leaf: an `Outcome`, the relative error, and clues for a warning."""

    outcomes: Value
    errors: Value
    factors: Value
    is_autodiff: Value
    has_autodiff: Value
    is_conjugate: Value
    is_loss_finite: Value


def judge(loss: Loss, updates: Arrays, key: Value, options: Options) -> Judgement:
    received = list(map(split, updates))  # optax is given the conjugate of JAX's gradient.
    units = np.array([epsilon(x.dtype) for x in updates])
    rtol = np.maximum(RTOL, units) if options.rtol is None else np.full(len(units), options.rtol)
    keys = directions.fold(key, np.arange(3))
    quick = quick_check(loss, received, keys[0], float(rtol.min()) or RTOL)
    evidence = gather(loss, received, quick, keys[1])
    length, is_loss_finite = quick.length, jnp.isfinite(quick.value)
    is_finite = jnp.isfinite(length) & is_loss_finite
    magnitude = loss.magnitude
    allowed = (options.atol or 0.0) + rtol * evidence.size
    limit = _limit(loss.native_unit) if options.rtol is None else options.rtol

    def outcomes(rounding: Rounding) -> Value:
        found = _outcomes(loss, evidence, rounding, quick, magnitude, allowed, limit)
        return jnp.where(is_finite, found, int(Outcome.NONFINITE))

    def is_open(rounding: Rounding) -> Value:
        found = outcomes(rounding)
        return ((found > int(Outcome.FLAT)) & (found < int(Outcome.NONFINITE))).any()

    rounding = measure_rounding(loss, received, quick, evidence, keys[2], is_open)
    found = outcomes(rounding)
    # A true zero has no size of its own, so it borrows that of the steepest leaf.
    larger = jnp.maximum(evidence.size, length)
    is_zero = (found == int(Outcome.PASS)) & ~(evidence.gap <= limit * larger)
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
        is_autodiff=is_autodiff,
        has_autodiff=np.bool_(loss.is_differentiable),
        is_conjugate=is_conjugate & quick.vouched,
        is_loss_finite=is_loss_finite,
    )


def _outcomes(
    loss: Loss,
    evidence: Evidence,
    rounding: Rounding,
    quick: QuickCheck,
    magnitude: Value,
    allowed: Value,
    limit: float,
) -> Value:
    low, high, size = evidence.low, evidence.high, evidence.size
    steepest = _steepest(evidence, magnitude)
    is_explained = low <= allowed + SAFETY * rounding.worst
    agrees = (high <= allowed) & (quick.vouched | (allowed > 0))
    is_rounded = (high <= allowed + ALIKE * rounding.here) & (high < limit * size)
    # Rounding points every way, so a wrong factor shows along the gradient long before the norm.
    others = np.array([x.size - 1 for x in loss.point])
    by_chance = jnp.where(others > 0, RANDOM_WALK * rounding.across / jnp.sqrt(others), jnp.inf)
    room = allowed + loss.native_unit * size / 2
    agrees |= is_rounded & ~(quick.vouched & (rounding.along > room + by_chance))
    is_scaled = rounding.along > room + SAFETY * (rounding.across + rounding.worst_along)
    is_explained &= ~(is_scaled & quick.vouched & (others > 0))

    # A tiny gradient that the native dtype still resolves is no zero, and is judged like any other.
    claimed = quick.size if loss.is_differentiable else 0
    is_zero = jnp.fmax(size, claimed) <= jnp.minimum(NEGLIGIBLE * steepest, rounding.worst)
    agrees |= is_zero & is_explained & (high < limit * steepest)
    is_dust = is_zero & (high < jitter(loss.native_unit) * steepest)
    is_stationary = (steepest == 0) & (claimed == 0) & (evidence.gap == 0)

    cases = {
        Outcome.PASS: agrees,
        Outcome.DUST: is_dust,
        Outcome.WRONG: ~is_explained,
        Outcome.FLAT: (high <= allowed + SAFETY * rounding.spread) | is_stationary,
        Outcome.IMPRECISE: low > allowed,
    }
    found = jnp.full(size.shape, int(Outcome.UNCERTAIN))
    for outcome, holds in reversed(cases.items()):  # The first that holds wins.
        found = jnp.where(holds, int(outcome), found)
    return found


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


def _limit(unit: float) -> float:
    return LIMIT_FULL if limits(unit) is FULL_PRECISION else limits(unit).native
