"""The cheap check: one central difference, through all leaves at once, vouches for a gradient.

The gradient on trial is autodiff's, widened. It has no rounding to speak of, so the tolerance is
tight enough for a small fault in one leaf to show among all the others. Once vouched for, it
stands in for the truth in every element. A mismatch accuses nobody: it calls for the full check.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import widened
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._watch import directions
from jaxcheck._watch.loss import Arrays, Loss, dots, norms, shifted

# Each leaf changes the loss by this share: too little to cross many kinks, and 5e6 roundings.
CHANGE = 1e-9
# The mismatch allowed, as a share of one leaf's change. It is 45 roundings of the loss, and a
# fault of 1% in one leaf hides under it for about one random direction in 1,000.
TOLERANCE = 1e-5
# A leaf with hardly any gradient moves no further than this share of its reach.
LONGEST_STEP = 1e-4
# If that leaves it less than this share of the change, a fault in it could hide.
LEAST_SHARE = 1e-2
# A gradient below this share of the loss is float64's own rounding: a true zero. It is believed
# if a slope of BLIND_SHARE of the steepest leaf's would have shown.
ZERO, BLIND_SHARE = 1e-13, 1e-6
# Kinks bend the loss about as much as they move its slope, but several may partly cancel.
KINK_BENDS = 100
# At a kink the formula is tried at other points, this far away relative to each leaf.
NEARBY = 1e-3
# A loss whose terms cancel is noisier than its size says. So the second try stretches the steps
# until the first mismatch would fit CLEARANCE times into the tolerance: a fault grows with them,
# and noise does not. The third is short again, in case the trouble was a kink.
TRIES, CLEARANCE, MOST_STRETCH = 3, 30, 1e4


class QuickCheck(NamedTuple):
    """The loss, the gradient on trial, and for each leaf whether the differences bear it out."""

    value: Value
    gradient: Arrays
    vouched: Value


class _Attempt(NamedTuple):
    """`excess` is the mismatch over what is allowed. `is_kinked` is said of the point itself."""

    number: Value
    excess: Value
    is_kinked: Value
    quick: QuickCheck


def quick_check(loss: Loss, received: Arrays, key: Value, rtol: float) -> QuickCheck:
    """Try the point, and after a mismatch try again: nearby, if it is on a kink.

    The tries are loops, even the first, so that the loss is compiled as few times as may be.
    """

    def evaluate(point: Arrays) -> tuple[Value, Arrays]:
        if loss.is_differentiable:
            return loss.wide(point)
        return loss.value(point, [jnp.zeros_like(x) for x in point]), list(map(widened, received))

    nobody = jnp.zeros(len(received), bool)
    if loss.wide_unit > DOUBLE_EPSILON:  # A narrow operation would swallow steps this short.
        return QuickCheck(*evaluate(loss.point), nobody)
    distance = NEARBY * jnp.where(loss.magnitude > 0, loss.magnitude, 1)

    def attempt(last: _Attempt) -> _Attempt:
        number = last.number + 1
        move = directions.draw(directions.fold(key, 2 * number), loss.point)
        move = directions.scaled(jnp.where(last.is_kinked, distance, 0), move)
        point = shifted(loss.point, move)
        value, gradient = evaluate(point)
        stretch = jnp.where(number == 1, jnp.fmin(CLEARANCE * last.excess, MOST_STRETCH), 1)
        fresh, tolerance = directions.fold(key, 2 * number + 1), min(TOLERANCE, rtol)
        vouched, excess, is_kinked = _vouch(
            loss, point, value, gradient, fresh, tolerance, stretch, is_last=number == TRIES - 1
        )
        value, gradient, is_kinked = jax.tree.map(
            lambda new, old: jnp.where(number == 0, new, old),
            (value, gradient, is_kinked & loss.is_differentiable),
            (last.quick.value, last.quick.gradient, last.is_kinked),
        )
        return _Attempt(number, excess, is_kinked, QuickCheck(value, gradient, vouched))

    nothing = QuickCheck(np.float64(0), [widened(jnp.zeros_like(x)) for x in loss.point], nobody)
    return lax.while_loop(
        lambda last: ~(last.excess < 1) & (last.number < TRIES - 1),
        attempt,
        _Attempt(np.int32(-1), np.float64(np.inf), np.False_, nothing),
    ).quick


def _vouch(
    loss: Loss,
    point: Arrays,
    value: Value,
    gradient: Arrays,
    key: Value,
    tolerance: float,
    stretch: Value,
    *,
    is_last: Value,
) -> tuple[Value, Value, Value]:
    """Try all leaves together, and if the last such try fails, each alone."""
    count, sizes, reach = len(point), norms(gradient), directions.reach(loss.magnitude)
    scale = directions.loss_scale(value, sizes, loss.magnitude)
    change = CHANGE * stretch * scale
    allowed = tolerance * change
    # Steps in inverse proportion to the gradient give a small bias the weight of a large matrix.
    steps = jnp.fmin(change / sizes, LONGEST_STEP * reach)
    steepest = directions.largest(sizes * reach)
    is_zero = (sizes * reach <= ZERO * scale) & (allowed < BLIND_SHARE * steepest * LONGEST_STEP)
    is_seen = (steps * sizes > LEAST_SHARE * change) | is_zero
    direction = directions.draw(key, point)
    predicted = steps * dots(gradient, direction)

    def probe(state: tuple[Value, ...]) -> tuple[Value, ...]:
        leaf, vouched, _, _ = state
        chosen = (leaf < 0) | (jnp.arange(count) == leaf)
        own = jnp.where(chosen, steps, 0)
        up, down = lax.map(
            lambda sign: loss.value(point, directions.scaled(sign * own, direction)),
            np.array([1.0, -1.0]),
        )
        mismatch = jnp.abs((up - down) / 2 - jnp.sum(jnp.where(chosen, predicted, 0)))
        agrees, is_kinked = mismatch < allowed, mismatch < KINK_BENDS * abs(up + down - 2 * value)
        following = jnp.where((leaf < 0) & (agrees | ~is_last), count, leaf + 1)
        return following, vouched | (chosen & agrees & is_seen), mismatch / allowed, is_kinked

    start: tuple[Value, ...] = (np.int32(-1), jnp.zeros(count, bool), np.float64(0), np.False_)
    _, vouched, excess, is_kinked = lax.while_loop(lambda state: state[0] < count, probe, start)
    return vouched, excess, is_kinked
