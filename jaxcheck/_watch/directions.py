"""Random directions through the leaves, and the scales by which to step along them."""

import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr.structure import Value
from jaxcheck._watch.loss import Arrays

# Odd multipliers that mix well: the golden ratio, and the two of MurmurHash3's finaliser.
_GOLDEN, _FIRST, _SECOND = np.uint32(0x9E3779B9), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def fold(key: Value, number: Value) -> Value:
    """A new key, or an array of them. A hash, since `jax.random` can cost more than the loss."""
    bits = key + _GOLDEN * (jnp.asarray(number).astype(np.uint32) + 1)
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND
    return bits ^ (bits >> 16)


def draw(key: Value, like: Arrays) -> Arrays:
    """Entries of either sign and of size 0.5 to 1.5, so that no element is left out by luck."""
    keys = fold(key, np.arange(len(like)))
    direction = []
    for n, leaf in enumerate(like):
        bits = fold(keys[n], jnp.arange(leaf.size, dtype=np.uint32).reshape(leaf.shape))
        uniform = bits.astype(np.int32).astype(np.float64) / 2**31
        direction.append(uniform + jnp.where(uniform < 0, -0.5, 0.5))
    return direction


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
