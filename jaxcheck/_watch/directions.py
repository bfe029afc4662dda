"""Random directions through the leaves, and the scales by which to step along them."""

import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.draws import hashed, hashed_weights
from jaxcheck._watch.loss import Arrays


def fold(key: Value, number: Value) -> Value:
    """A new key, or an array of them. A hash, since `jax.random` can cost more than the loss."""
    return hashed(key, jnp.asarray(number).astype(np.uint32))


def draw(key: Value, like: Arrays) -> Arrays:
    """Entries of either sign and of size 0.5 to 1.5, so that no element is left out by luck."""
    keys = fold(key, np.arange(len(like)))
    positions = (jnp.arange(leaf.size, dtype=np.uint32).reshape(leaf.shape) for leaf in like)
    return [hashed_weights(keys[n], places) for n, places in enumerate(positions)]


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
