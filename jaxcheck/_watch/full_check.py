"""The costly check: the received gradient of a suspect leaf against sequences of differences."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import widened
from jaxcheck._numerics import richardson
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._watch import directions
from jaxcheck._watch.idle import afresh, unrolled
from jaxcheck._watch.loss import Loss
from jaxcheck._watch.quick_check import QuickCheck
from jaxcheck._watch.sums import Arrays, products, sums

# The first direction is the received gradient, and measures a wrong factor exactly. The others are
# random, and the root mean square of what they miss estimates the norm of any other fault.
DIRECTIONS, STEPS = 4, 8
# The share of the loss that the longest step changes, and the ratio of one step to the next:
# down to the quick check's step in float64, and far less deep where an operation stays narrow.
WIDE_SEQUENCE, NARROW_SEQUENCE = (1e-3, 8.0), (3e-2, 3.0)
LONGEST_STEP = 0.1  # Of a leaf's reach.
# Three random directions show less than a third of a fault's norm one time in 20, and less than a
# tenth one time in 700. So this margin passes a fault of thrice the tolerance that seldom.
LUCK = 3.0
# Kinks on both sides of the point can cancel in an error bar, and not in the slope.
KINK_ERROR_BARS = 10


class Evidence(NamedTuple):
    """For each leaf, how the received gradient compares with the true one, in norms.

    Attributes:
        gap: The distance between the two. `low` and `high` allow for the error bars.
        along: The least that its part along the received gradient can be; 0 if not measured.
        size: The norm of the true gradient.
        factor: The received gradient over the true one, along the former.
        curvature: A bound on the second derivative along a random direction; 0 if not measured.
    """

    gap: Value
    low: Value
    high: Value
    along: Value
    size: Value
    factor: Value
    curvature: Value


def gather(loss: Loss, received: Arrays, quick: QuickCheck, key: Value) -> Evidence:
    """Compare with autodiff's gradient where it is vouched for, and else with step sequences."""
    gap, factor = quick.gap, quick.length**2 / quick.overlap
    unmeasured = jnp.zeros_like(gap)
    direct = jnp.stack([gap, gap, gap, unmeasured, quick.size, factor, unmeasured])
    suspects = ~quick.vouched & jnp.isfinite(quick.length) & jnp.isfinite(quick.value)

    def measure() -> Value:
        return jnp.where(suspects, _measure(loss, received, quick, suspects, key), direct)

    return Evidence(*lax.cond(suspects.any(), measure, lambda: direct))


def _measure(loss: Loss, received: Arrays, quick: QuickCheck, suspects: Value, key: Value) -> Value:
    count, length = len(received), quick.length
    magnitude = loss.magnitude
    sizes = jnp.where(quick.size > 0, quick.size, length)
    scale = directions.loss_scale(quick.value, sizes, magnitude)
    change, ratio = WIDE_SEQUENCE if loss.wide_unit <= DOUBLE_EPSILON else NARROW_SEQUENCE
    longest = jnp.fmin(change * scale / sizes, LONGEST_STEP * directions.reach(magnitude))
    steps = longest[:, None] / ratio ** np.arange(STEPS)

    def along(index: Value) -> Value:
        leaf, number = jnp.divmod(index, DIRECTIONS)
        follows = (number == 0) & (length[leaf] > 0)

        def direction() -> Arrays:  # Drawn again wherever it is used, so that it is not stored.
            random = directions.draw(directions.fold(key, number), received)
            return [
                jnp.where(leaf == n, jnp.where(follows, widened(own) / length[n], drawn), 0)
                for n, (own, drawn) in enumerate(zip(received, random, strict=True))
            ]

        offsets = jnp.concatenate([jnp.zeros(1), steps[leaf], -steps[leaf]])
        values = lax.map(
            afresh(lambda t: loss.value(loss.point, [t * v for v in direction()])), offsets
        )
        claimed = sums(lambda: products(received, direction()))[0, leaf]
        return jnp.append(claimed, values[1:] - values[0])

    rows = lax.map(
        lambda index: lax.cond(
            suspects[index // DIRECTIONS], along, lambda _: jnp.zeros(1 + 2 * STEPS), index
        ),
        jnp.arange(count * DIRECTIONS),
    )
    read = functools.partial(_read, may_cross_kinks=loss.may_cross_kinks)
    return jnp.stack(unrolled(read, steps, rows, loss.wide_unit * scale, quick.size))


def _read(
    steps: Value, rows: Value, rounding: Value, expected: Value, *, may_cross_kinks: bool
) -> Evidence:
    """Each row holds the slope that the received gradient claims, and the changes of the loss."""
    steps = jnp.repeat(steps, DIRECTIONS, axis=0)
    claimed, up, down = rows[:, 0], rows[:, 1 : 1 + STEPS], rows[:, 1 + STEPS :]
    # A loss that is a small difference of large terms, like a cross entropy near zero, moves in
    # quanta far above its own rounding. Steps that it does not feel give them away.
    changes = jnp.abs(rows[:, 1:])
    is_unfelt = changes == 0
    quantum = jnp.nanmin(jnp.where(is_unfelt, jnp.nan, changes), axis=1, keepdims=True)
    rounding = jnp.fmax(rounding, quantum * is_unfelt.any(axis=1, keepdims=True))
    is_lost = is_unfelt.all(axis=1) & jnp.repeat(expected > 0, DIRECTIONS)
    reading = richardson.read(
        richardson.StepSequence(steps, up, down, rounding * jnp.ones_like(steps))
    )
    slope = jnp.nan_to_num(reading.slope)
    bar = reading.error + jnp.nan_to_num(reading.kink, posinf=0)
    miss = jnp.abs(claimed - slope)
    # Where long steps side with the gradient, the short ones may only be seeing a staircase.
    has_rival = jnp.abs(claimed - reading.rival) < miss
    error = jnp.where(has_rival, jnp.maximum(miss, bar), bar)
    error = jnp.where(jnp.isnan(reading.slope) | is_lost, jnp.inf, error).reshape(-1, DIRECTIONS)
    is_kinked = reading.kink.reshape(-1, DIRECTIONS).any(axis=1, keepdims=True)
    error = jnp.where(is_kinked, KINK_ERROR_BARS * error.max(axis=1, keepdims=True), error).ravel()
    # Among many kinks the error bar can be too short. A gap counts only if every step shows it.
    nearest = jnp.nanmin(jnp.abs(claimed[:, None] - (up - down) / (2 * steps)), axis=1)
    bends = jnp.nanmin((jnp.abs(up + down) + rounding) / steps**2, axis=1)
    least = jnp.maximum(miss - error, 0)
    least = jnp.fmin(least, nearest) if may_cross_kinks else least
    return Evidence(
        gap=_split_norm(claimed - slope, claimed),
        low=_norm(least),
        high=_norm(miss + error, LUCK),
        along=least[::DIRECTIONS],
        size=_split_norm(slope, claimed),
        factor=(claimed / slope)[::DIRECTIONS],
        curvature=jnp.nan_to_num(_norm(bends)),
    )


def _norm(slopes: Value, margin: float = 1.0) -> Value:
    """The norm of each leaf's vector, estimated from its slopes along the directions."""
    rows = slopes.reshape(-1, DIRECTIONS)
    random = jnp.sqrt(jnp.mean(rows[:, 1:] ** 2, axis=1))
    return jnp.maximum(jnp.abs(rows[:, 0]), margin * random)


def _split_norm(slopes: Value, claimed: Value) -> Value:
    """The same, but exact in the part that is parallel to a received gradient other than zero."""
    rows, claims = slopes.reshape(-1, DIRECTIONS), claimed.reshape(-1, DIRECTIONS)
    across = rows - claims * rows[:, :1] / claims[:, :1]
    return jnp.where(claims[:, 0] > 0, jnp.hypot(rows[:, 0], _norm(across)), _norm(slopes))
