"""The cheap check: one central difference, through all leaves at once, vouches for a gradient.

The gradient on trial is autodiff's, widened. It has no rounding to speak of, so the tolerance is
tight enough for a small fault in one leaf to show among all the others. Once vouched for, it
stands in for the truth in every element. A mismatch accuses nobody: it calls for the full check.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import widened
from jaxcheck._numerics.draws import hashed_weights
from jaxcheck._watch import directions
from jaxcheck._watch.idle import afresh
from jaxcheck._watch.loss import Loss, shifted
from jaxcheck._watch.sums import Arrays, products, squared_gaps, squares, sums

# Kinks bend the loss about as much as they move its slope, but several may partly cancel.
KINK_BENDS = 100
# At a kink the formula is tried at other points, this far away relative to each leaf.
NEARBY = 1e-3
# A loss whose terms cancel is noisier than its size says. So the second try stretches the steps
# until the first mismatch would fit CLEARANCE times into the tolerance: a fault grows with them,
# and noise does not. The third is short again, in case the trouble was a kink.
CLEARANCE, MOST_STRETCH = 30, 1e4


class _Steps(NamedTuple):
    """How to step in one dtype.

    Attributes:
        change: The share of the loss by which a move in a random direction changes it, per leaf.
        tolerance: The mismatch allowed, as a share of that change.
        aligned: How many times that change a move along the leaf's own gradient adds.
        longest: A leaf with hardly any gradient moves no further than this share of its reach.
        least_share: If that leaves it less than this share of the change, a fault in it could hide.
        zero: A gradient below this share of the loss is the dtype's own rounding: a true zero.
        blind_share: That is believed if this share of the steepest leaf's slope would have shown.
        tries: Through all the leaves together. Each is one more chance for faults to cancel.
    """

    change: float
    tolerance: float
    aligned: float
    longest: float
    least_share: float
    zero: float
    blind_share: float
    tries: int


_STEPS = {
    # The change is too little to cross many kinks, and the tolerance is 45 roundings of the loss.
    # A fault of 1% in one leaf hides under that for about one random direction in 1,000.
    "float64": _Steps(1e-9, 1e-5, 0, 1e-4, 1e-2, 1e-13, 1e-6, 3),
    # The tolerance is 10 roundings. The move along the gradient is short, yet shows a factor of 1%.
    "float32": _Steps(3e-5, 0.04, 20, 1e-2, 0.8, 1e-6, 1e-2, 1),
}


class QuickCheck(NamedTuple):
    """The loss and the gradient on trial. The other fields have an entry for each leaf.

    Attributes:
        vouched: Whether the differences bear the gradient out.
        size: The norm of the gradient.
        length: The norm of the received gradient.
        gap: The distance between the two.
        overlap: Their inner product.
        totals: The sums of the elements of each, as two rows.
    """

    value: Value
    gradient: Arrays
    vouched: Value
    size: Value
    length: Value
    gap: Value
    overlap: Value
    totals: Value


class _Attempt(NamedTuple):
    """`excess` is the mismatch over what is allowed. `is_kinked` is said of the point itself."""

    number: Value
    excess: Value
    is_kinked: Value
    vouched: Value


class _Round(NamedTuple):
    """The latest attempt, and the latest value and gradient, which may be away from the point."""

    attempt: _Attempt
    is_away: Value
    value: Value
    gradient: Arrays


def quick_check(loss: Loss, received: Arrays, key: Value, rtol: float) -> QuickCheck:
    def evaluate(point: Arrays) -> tuple[Value, Arrays]:
        if loss.is_differentiable:
            return loss.wide(point)
        return loss.value(point, [jnp.zeros_like(x) for x in point]), list(map(widened, received))

    if loss.wide_unit > epsilon(loss.widest):  # A narrow operation would swallow steps this short.
        (value, gradient), vouched = evaluate(loss.point), jnp.zeros(len(received), bool)
    else:
        steps = _STEPS[loss.widest.name]
        tolerance = min(steps.tolerance, rtol * max(steps.aligned, 1))
        value, gradient, vouched = _try(loss, evaluate, key, steps._replace(tolerance=tolerance))
    totals = sums(
        lambda: squares(gradient),
        lambda: squares(received),
        lambda: squared_gaps(received, gradient),
        lambda: products(received, gradient),
        lambda: gradient,
        lambda: list(map(widened, received)),
    )
    size, length, gap = jnp.sqrt(totals[:3])
    return QuickCheck(value, gradient, vouched, size, length, gap, totals[3], totals[4:])


def _try(
    loss: Loss, evaluate: Callable[[Arrays], tuple[Value, Arrays]], key: Value, steps: _Steps
) -> tuple[Value, Arrays, Value]:
    """Try the point, and after a mismatch try again: nearby, if it is on a kink.

    The tries are loops, even the first, so that the loss is compiled as few times as may be. After
    tries nearby, one more round takes the gradient at the point again. To keep the first would
    claim the memory of one more copy.
    """
    distance = NEARBY * jnp.where(loss.magnitude > 0, loss.magnitude, 1)

    def is_open(last: _Attempt) -> Value:
        return ~(last.excess < 1) & (last.number < steps.tries - 1)

    def one_round(state: _Round) -> _Round:
        last, number = state.attempt, state.attempt.number + 1
        is_away = is_open(last) & last.is_kinked

        def point() -> Arrays:
            move = directions.draw(directions.fold(key, 2 * number), loss.point)
            return shifted(loss.point, directions.scaled(jnp.where(is_away, distance, 0), move))

        value, gradient = evaluate(point())

        def attempt() -> _Attempt:
            stretch = jnp.where(number == 1, jnp.fmin(CLEARANCE * last.excess, MOST_STRETCH), 1)
            fresh = directions.fold(key, 2 * number + 1)
            vouched, excess, is_kinked = _vouch(
                loss,
                point,
                value,
                gradient,
                fresh,
                steps,
                stretch,
                is_last=number == steps.tries - 1,
            )
            is_kinked = jnp.where(number == 0, is_kinked & loss.is_differentiable, last.is_kinked)
            return _Attempt(number, excess, is_kinked, vouched)

        return _Round(lax.cond(is_open(last), attempt, lambda: last), is_away, value, gradient)

    untried = _Attempt(np.int32(-1), np.float64(np.inf), np.False_, jnp.zeros(len(distance), bool))
    zeros = [widened(jnp.zeros_like(x)) for x in loss.point]
    final = lax.while_loop(
        lambda state: is_open(state.attempt) | state.is_away,
        afresh(one_round),
        _Round(untried, np.False_, np.float64(0), zeros),
    )
    return final.value, final.gradient, final.attempt.vouched


def _vouch(
    loss: Loss,
    point: Callable[[], Arrays],
    value: Value,
    gradient: Arrays,
    key: Value,
    usual: _Steps,
    stretch: Value,
    *,
    is_last: Value,
) -> tuple[Value, Value, Value]:
    """Try all leaves together, and if the last such try fails, each alone.

    The point and the direction are drawn again wherever they are used, so that neither is stored.
    """

    def random() -> Arrays:
        return directions.draw(key, gradient)

    squared, slopes = sums(lambda: squares(gradient), lambda: products(gradient, random()))
    count, sizes, reach = len(gradient), jnp.sqrt(squared), directions.reach(loss.magnitude)
    scale = directions.loss_scale(value, sizes, loss.magnitude)
    change = usual.change * stretch * scale
    allowed = usual.tolerance * change
    # Steps in inverse proportion to the gradient give a small bias the weight of a large matrix.
    steps = jnp.fmin(change / sizes, usual.longest * reach)
    least_seen = usual.blind_share * directions.largest(sizes * reach) * usual.longest
    is_zero = (sizes * reach <= usual.zero * scale) & (allowed < least_seen)
    is_seen = (steps * sizes > usual.least_share * change) | is_zero
    # A small leaf has no room for a move along its gradient that is longer than the random one.
    most = np.minimum(usual.aligned, np.sqrt([x.size for x in gradient]))
    # A wrong factor moves the leaves behind it the same way, so these weights have one sign.
    most = most * abs(
        hashed_weights(directions.fold(key, count), np.arange(count, dtype=np.uint32))
    )
    along = jnp.where(is_zero | (sizes == 0), 0, most / sizes)
    predicted = steps * (slopes + along * squared if usual.aligned else slopes)

    def direction() -> Arrays:
        return shifted(random(), directions.scaled(along, gradient)) if usual.aligned else random()

    def probe(state: tuple[Value, ...]) -> tuple[Value, ...]:
        leaf, vouched, _, _ = state
        chosen = (leaf < 0) | (jnp.arange(count) == leaf)
        own = jnp.where(chosen, steps, 0)
        up, down = lax.map(
            afresh(lambda sign: loss.value(point(), directions.scaled(sign * own, direction()))),
            np.array([1.0, -1.0]),
        )
        mismatch = jnp.abs((up - down) / 2 - jnp.sum(jnp.where(chosen, predicted, 0)))
        agrees, is_kinked = mismatch < allowed, mismatch < KINK_BENDS * abs(up + down - 2 * value)
        following = jnp.where((leaf < 0) & (agrees | ~is_last), count, leaf + 1)
        return following, vouched | (chosen & agrees & is_seen), mismatch / allowed, is_kinked

    start: tuple[Value, ...] = (np.int32(-1), jnp.zeros(count, bool), np.float64(0), np.False_)
    _, vouched, excess, is_kinked = lax.while_loop(lambda state: state[0] < count, probe, start)
    return vouched, excess, is_kinked
