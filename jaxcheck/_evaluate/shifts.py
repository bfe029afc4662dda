"""Resident leaves that are widened and moved only where they are used."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._evaluate.compiling import guarded
from jaxcheck._inputs.coordinates import Unstored
from jaxcheck._jaxpr import hardware, meshes, structure
from jaxcheck._jaxpr.streaming import Stream
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.widen import widened
from jaxcheck._numerics.draws import hashed_weights

# A smaller leaf is not worth the functions that must be compiled for each resident shape.
FEWEST_RESIDENT = 2**15


def positions(like: Value, dtype: Any, offset: Value = 0) -> Value:
    """The flat index of each element of an array, sharded as that is."""
    shape, start = like.shape, jnp.zeros_like(like, dtype) + jnp.asarray(offset).astype(dtype)
    strides = np.cumprod([1, *shape[:0:-1]])[::-1].astype(dtype)
    terms = (lax.broadcasted_iota(dtype, shape, n) * strides[n] for n in range(len(shape)))
    return functools.reduce(operator.add, terms, start)


@jax.jit
def speeds(key: Value, like: Value, offset: Value = 0) -> Value:
    """The direction of a key, drawn on the devices."""
    return hashed_weights(key.astype(np.uint32), positions(like, np.uint32, offset))


@dataclasses.dataclass(frozen=True, eq=False)
class Shifted(Unstored):
    """A leaf in its own dtype, and how to move it. The settings are two vectors, to send less."""

    like: Value
    floats: Value
    integers: Value

    def moved(self, block: Value, offset: Value) -> Value:
        raise NotImplementedError

    def whole(self) -> Value:
        with hardware.widely():
            return guarded(_whole)(self)


@jax.jit
def _whole(leaf: Shifted) -> Value:
    return leaf.moved(leaf.like, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stepped(Shifted):
    """One step: along the direction of a key, or else of the coordinates `start:stop`."""

    @classmethod
    def of(cls, like: Value, step: float, start: int, stop: int, key: Any = None) -> "Stepped":
        dtype = np.uint32 if like.size < 2**32 else np.int64
        return cls(like, np.array([step, key is None]), np.array([start, stop, key or 0], dtype))

    def moved(self, block: Value, offset: Value) -> Value:
        (step, is_straight), (start, stop, key) = self.floats, self.integers
        places, origin = positions(block, start.dtype, offset), widened(block)
        is_moved = (is_straight == 0) | ((start <= places) & (places < stop))
        moves = step * jnp.where(is_straight, 1, speeds(key, block, offset))
        return jnp.where(is_moved, origin + moves, origin)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Nudged(Shifted):
    """A random move by about a share of each element, which counts as at least `least`."""

    @classmethod
    def of(cls, like: Value, key: Any, share: float, least: float, at_zero: float) -> "Nudged":
        return cls(like, np.array([share, least, at_zero], float), np.uint32(key))

    def moved(self, block: Value, offset: Value) -> Value:
        (share, least, at_zero), key, origin = self.floats, self.integers, widened(block)
        has_size = jnp.isfinite(origin) & (origin != 0)
        sizes = jnp.where(has_size, jnp.maximum(abs(origin), least), at_zero)
        return origin + share * speeds(key, block, offset) * sizes


def sources(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Traced inputs for a widened jaxpr, of which the large ones are streamed."""

    def source(x: Any, aval: Any) -> Any:
        array, moved = (x.like, x.moved) if isinstance(x, Shifted) else (x, _unmoved)
        array = meshes.resharded(array, aval.sharding)
        is_large = structure.is_inexact(array) and array.size >= FEWEST_RESIDENT
        is_made = isinstance(x, Shifted) or array.dtype != aval.dtype
        return Stream(moved, array) if is_large and is_made else moved(array, 0)

    return list(map(source, inputs, structure.input_avals(jaxpr)[-len(inputs) :]))


def _unmoved(block: Value, offset: Value) -> Value:
    """No offset is -1, even once it has wrapped round, but asking makes the result wait for it."""
    return widened(block) if isinstance(offset, int) else widened(block) - (offset == -1)
