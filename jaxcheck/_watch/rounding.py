"""What the user's own arithmetic does to the gradient, measured only while it matters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import widened
from jaxcheck._numerics.budget import HALF_EPSILON, limits
from jaxcheck._watch import directions
from jaxcheck._watch.full_check import Evidence
from jaxcheck._watch.idle import afresh
from jaxcheck._watch.loss import Loss
from jaxcheck._watch.quick_check import QuickCheck
from jaxcheck._watch.sums import Arrays, products, squared_gaps, sums

# One sample of rounding can be small by luck, and misses a relu that falls on the other side.
# So up to this many more are taken, in opposite pairs, a `jitter` away from the point.
JITTERS = 8
# A gradient with this cosine to the true one, and this many times shorter, was not lost but scaled.
ALIGNED, SHRUNK = 0.99, 4
# A loss scale brings the typical element this far below 1, and must itself fit into float16.
HEADROOM, LARGEST_SCALE = 16, 2.0**15


class Rounding(NamedTuple):
    """For each leaf, distances that involve autodiff's gradient in the user's dtypes.

    Attributes:
        here: From the wide gradient, at the point.
        along: From the received gradient, at the point, in the direction of the wide one.
        across: The same in all other directions. It is zero if the two were rounded alike.
        worst: From the wide gradient, the largest of all samples.
        worst_along: The same in the direction of the wide gradient.
        spread: From one sample to the next, the largest.
    """

    here: Value
    along: Value
    across: Value
    worst: Value
    worst_along: Value
    spread: Value


def measure_rounding(
    loss: Loss,
    received: Arrays,
    quick: QuickCheck,
    evidence: Evidence,
    key: Value,
    is_open: Callable[[Rounding], Value],
) -> Rounding:
    """Take samples for as long as `is_open` says that they leave a doubt."""
    guess = _guess(loss, evidence, quick.value)
    nothing = Rounding(*[jnp.zeros_like(guess)] * len(Rounding._fields))
    if not loss.is_differentiable:
        return nothing._replace(worst=guess, spread=guess)
    size, scale = quick.size, _loss_scale(loss, quick)

    def sample(state: tuple[Value, Rounding, Arrays]) -> tuple[Value, Rounding, Arrays]:
        number, so_far, previous = state
        native = loss.native(_jittered(loss, number, key), scale)
        totals = sums(
            lambda: squared_gaps(native, quick.gradient),
            lambda: squared_gaps(native, previous),
            lambda: products(native, quick.gradient),
        )
        (error, apart), shadow = jnp.sqrt(totals[:2]), totals[2] / size
        error = jnp.where(jnp.isfinite(error), error, guess)
        along = jnp.where(size > 0, jnp.abs(quick.overlap / size - shadow), 0)
        across = jnp.sqrt(jnp.maximum(apart**2 - along**2, 0))
        first = jnp.where(number == 0, jnp.stack([error, along, across]), jnp.stack(so_far[:3]))
        latest = jnp.stack([error, jnp.abs(shadow - size), jnp.where(number == 0, 0, apart)])
        return number + 1, Rounding(*first, *jnp.fmax(jnp.stack(so_far[3:]), latest)), native

    def samples() -> Rounding:
        # The received gradient comes before the first sample, which is thus compared with it.
        start = [x.astype(like.dtype) for x, like in zip(received, loss.point, strict=True)]
        return lax.while_loop(
            lambda state: is_open(state[1]) & (state[0] <= JITTERS),
            afresh(sample),
            (np.int32(0), nothing, start),
        )[1]

    # Outside a branch, the loop's copies of the gradients would be made early, and at every check.
    rounding: Rounding = lax.cond(is_open(nothing), samples, lambda: nothing)
    return rounding


def _loss_scale(loss: Loss, quick: QuickCheck) -> Value:
    """The scale at which to measure: 1, unless the received gradient was plainly taken at another.

    Unscaled, a small gradient in float16 is lost, which would excuse any other. But one that was
    lost does not keep its direction.
    """
    if loss.native_unit != HALF_EPSILON:
        return 1.0
    length, size = jnp.linalg.norm(quick.length), jnp.linalg.norm(quick.size)
    is_scaled = (quick.overlap.sum() > ALIGNED * length * size) & (length < size / SHRUNK)
    typical = size / math.sqrt(sum(x.size for x in loss.point))
    scale = jnp.clip(jnp.exp2(jnp.round(-jnp.log2(typical))) / HEADROOM, 1, LARGEST_SCALE)
    return jnp.where(is_scaled, scale, 1.0)


def jitter(unit: float) -> float:
    """The roundings allowed to the received gradient, whose computation we cannot see into."""
    return unit * limits(unit).opaque


def _guess(loss: Loss, evidence: Evidence, value: Value) -> Value:
    """Without autodiff: a rounding `d` moves the slope along `v` by `v H d <= sqrt(vHv dHd)`."""
    energy = jnp.sum(evidence.curvature * loss.magnitude**2) + jnp.abs(value)
    return jitter(loss.native_unit) * jnp.sqrt(evidence.curvature * energy)


def _jittered(loss: Loss, number: Value, key: Value) -> Arrays:
    """The point itself for number 0, and then pairs of points on opposite sides of it."""
    share = jitter(loss.native_unit) * jnp.where(number % 2, 1.0, -1.0) * (number > 0)
    direction = directions.draw(directions.fold(key, (number + 1) // 2), loss.point)
    return [widened(x) * (1 + share * v) for x, v in zip(loss.point, direction, strict=True)]
