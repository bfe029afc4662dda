"""Random directions through the leaves, and the scales by which to step along them."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.draws import hashed, hashed_weights
from jaxcheck._watch.loss import sharded_like
from jaxcheck._watch.sums import Arrays


def fold(key: Value, number: Value) -> Value:
    """A new key, or an array of them. A hash, since `jax.random` can cost more than the loss."""
    return hashed(key, jnp.asarray(number).astype(np.uint32))


def draw(key: Value, like: Arrays) -> Arrays:
    """Entries of either sign and of size 0.5 to 1.5, so that no element is left out by luck."""
    keys = fold(key, np.arange(len(like)))
    drawn = [hashed_weights(keys[n], _positions(keys[n], x.shape)) for n, x in enumerate(like)]
    return sharded_like(drawn, like)


def _positions(key: Value, shape: tuple[int, ...]) -> Value:
    """Consecutive numbers. They depend on the key, or XLA would compute them once and keep them."""
    positions = key
    for axis, length in enumerate(shape):
        positions = positions * np.uint32(length) + lax.broadcasted_iota(np.uint32, shape, axis)
    return positions


def scaled(factors: Value, direction: Arrays) -> Arrays:
    return [factors[n] * x for n, x in enumerate(direction)]


def reach(magnitude: Value) -> Value:
    """How far a leaf might move. Its own size says nothing if it is near zero, like a bias."""
    return jnp.maximum(magnitude, 1)


def loss_scale(value: Value, sizes: Value, magnitude: Value) -> Value:
    """What the rounding of the loss is proportional to: its value, or its terms if they cancel."""
    return jnp.maximum(jnp.abs(value), largest(sizes * magnitude))


def largest(values: Value) -> Value:
    """The largest finite value, so that a leaf that is not finite spoils no other."""
    return jnp.max(jnp.where(jnp.isfinite(values), values, 0))
