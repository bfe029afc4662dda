"""From the evidence to an outcome for each leaf, measuring the user's rounding if it matters."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr.structure import Value, epsilon
from jaxcheck._numerics.budget import FULL_PRECISION, limits
from jaxcheck._watch import directions
from jaxcheck._watch.full_check import Evidence, gather
from jaxcheck._watch.loss import Arrays, Loss, as_slopes, distances, norms
from jaxcheck._watch.quick_check import QuickCheck, quick_check

# Of a leaf's norm: above the 1e-3 that TF32 matmuls lose, and well below a fault of 1%.
RTOL = 3e-3
# The share of a float32 gradient that measured rounding may cost in a pass. It is half that of
# `check`, since here the native gradient is all there is, and a fault of 1% must not pass.
LIMIT_FULL = 0.005
# The received gradient may be summed in another order than ours, and so have other errors. It
# passes within ALIKE times our rounding error, and is not accused within SAFETY times the worst.
ALIKE, SAFETY = 2.0, 3.0
# One sample of rounding can be small by luck, and misses a relu that falls on the other side.
# So up to this many more are taken, in opposite pairs, this many epsilons away from the point.
JITTERS, JITTER_FULL, JITTER_HALF = 8, 16, 1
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
    is_loss_finite: Value


class _Rounding(NamedTuple):
    """Distances of native gradients: from the wide one, here and at worst, and among themselves."""

    here: Value
    worst: Value
    spread: Value


def judge(loss: Loss, updates: Arrays, key: Value, options: Options) -> Judgement:
    received = as_slopes(updates)
    units = np.array([epsilon(x.dtype) for x in updates])
    rtol = np.maximum(RTOL, units) if options.rtol is None else np.full(len(units), options.rtol)
    keys = directions.fold(key, np.arange(3))
    quick = quick_check(loss, received, keys[0], float(rtol.min()) or RTOL)
    evidence = gather(loss, received, quick, keys[1])
    length, is_loss_finite = norms(received), jnp.isfinite(quick.value)
    is_finite = jnp.isfinite(length) & is_loss_finite
    magnitude = loss.magnitude
    allowed = (options.atol or 0.0) + rtol * evidence.size
    limit = _limit(loss.native_unit) if options.rtol is None else options.rtol

    def outcomes(rounding: _Rounding) -> Value:
        found = _outcomes(loss, evidence, rounding, quick, magnitude, allowed, limit)
        return jnp.where(is_finite, found, int(Outcome.NONFINITE))

    guess = _guess_rounding(loss, evidence, quick.value, magnitude)
    rounding = _Rounding(jnp.zeros_like(guess), guess, guess)
    if loss.is_differentiable:

        def is_open(state: tuple[Value, _Rounding, Arrays]) -> Value:
            found = outcomes(state[1])
            is_doubted = (found > int(Outcome.FLAT)) & (found < int(Outcome.NONFINITE))
            return is_doubted.any() & (state[0] <= JITTERS)

        def sample(state: tuple[Value, _Rounding, Arrays]) -> tuple[Value, _Rounding, Arrays]:
            number, so_far, _ = state
            native = loss.native(_jittered(loss, number, keys[2]))
            error = distances(native, quick.gradient)
            error = jnp.where(jnp.isfinite(error), error, guess)
            here = jnp.where(number == 0, error, so_far.here)
            spread = jnp.where(number == 0, 0, distances(native, state[2]))
            rounding = _Rounding(here, *jnp.fmax(jnp.stack(so_far[1:]), jnp.stack([error, spread])))
            return number + 1, rounding, native

        nothing = _Rounding(*[jnp.zeros_like(guess)] * 3)
        _, rounding, _ = lax.while_loop(is_open, sample, (np.int32(0), nothing, received))

    found = outcomes(rounding)
    # A true zero has no size of its own, so it borrows that of the steepest leaf.
    larger = jnp.maximum(evidence.size, length)
    is_zero = (found == int(Outcome.PASS)) & ~(evidence.gap <= limit * larger)
    larger = jnp.where(is_zero, jnp.maximum(larger, _steepest(evidence, magnitude)), larger)
    gap = jnp.where(found == int(Outcome.UNCERTAIN), jnp.fmin(evidence.high, larger), evidence.gap)
    errors = jnp.where(is_finite, jnp.where(larger > 0, gap / larger, 0), jnp.inf)
    is_autodiff = distances(received, quick.gradient) <= rtol * length + ALIKE * rounding.here
    is_proportional = jnp.isclose(jnp.abs(evidence.factor) * evidence.size, length, rtol, 0)
    return Judgement(
        outcomes=found,
        errors=errors,
        factors=jnp.where(is_proportional, evidence.factor, jnp.where(length == 0, 0, jnp.nan)),
        is_autodiff=is_autodiff & loss.is_differentiable,
        is_loss_finite=is_loss_finite,
    )


def _outcomes(
    loss: Loss,
    evidence: Evidence,
    rounding: _Rounding,
    quick: QuickCheck,
    magnitude: Value,
    allowed: Value,
    limit: float,
) -> Value:
    low, high, size = evidence.low, evidence.high, evidence.size
    steepest = _steepest(evidence, magnitude)
    is_explained = low <= allowed + SAFETY * rounding.worst
    agrees = (high <= allowed) & (quick.vouched | (allowed > 0))
    agrees |= (high <= allowed + ALIKE * rounding.here) & (high < limit * size)

    # A tiny gradient that the native dtype still resolves is no zero, and is judged like any other.
    claimed = norms(quick.gradient) if loss.is_differentiable else 0
    is_zero = jnp.fmax(size, claimed) <= jnp.minimum(NEGLIGIBLE * steepest, rounding.worst)
    agrees |= is_zero & is_explained & (high < limit * steepest)
    is_dust = is_zero & (high < _jitter(loss.native_unit) * steepest)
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


def _steepest(evidence: Evidence, magnitude: Value) -> Value:
    """The gradient with which each leaf would matter as much as the steepest does."""
    reach = directions.reach(magnitude)
    return directions.largest(evidence.size * reach) / reach


def _guess_rounding(loss: Loss, evidence: Evidence, value: Value, magnitude: Value) -> Value:
    """Without autodiff: a rounding `d` moves the slope along `v` by `v H d <= sqrt(vHv dHd)`."""
    energy = jnp.sum(evidence.curvature * magnitude**2) + jnp.abs(value)
    return _jitter(loss.native_unit) * jnp.sqrt(evidence.curvature * energy)


def _jittered(loss: Loss, number: Value, key: Value) -> Arrays:
    """The point itself for number 0, and then pairs of points on opposite sides of it."""
    share = _jitter(loss.native_unit) * jnp.where(number % 2, 1.0, -1.0) * (number > 0)
    direction = directions.draw(directions.fold(key, (number + 1) // 2), loss.point)
    return [x * (1 + share * v) for x, v in zip(loss.point, direction, strict=True)]


def _jitter(unit: float) -> float:
    return unit * (JITTER_FULL if limits(unit) is FULL_PRECISION else JITTER_HALF)


def _limit(unit: float) -> float:
    return LIMIT_FULL if limits(unit) is FULL_PRECISION else limits(unit).native
