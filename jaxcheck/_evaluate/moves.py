"""Moving a leaf, and weighing what that did to the outputs. The kernels share these."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import shifts
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Floats
from jaxcheck._numerics.draws import hashed_weights


def host_speeds(leaf: Leaf, weight: float, key: Any) -> Floats:
    return np.asarray(weight * hashed_weights(key, np.arange(leaf.coordinates, dtype=np.uint32)))


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    """Of a leaf's coordinates on the devices. Flattening a sharded leaf might gather it."""
    return (leaf.coordinates,) if leaf.is_complex else leaf.shape


def moved(origin: Value, speeds: Value, start: Value, stop: Value, step: Value) -> Value:
    positions = shifts.positions(origin, start.dtype)
    return jnp.where((start <= positions) & (positions < stop), origin + step * speeds, origin)


def unflatten(leaf: Leaf, flat: Value) -> Value:
    array = jax.lax.complex(flat[..., 0::2], flat[..., 1::2]) if leaf.is_complex else flat
    return array.reshape(leaf.shape)


def split(leaves: list[Leaf], flat: Value) -> list[Value]:
    """The leaves whose coordinates are joined in one vector."""
    spans = itertools.pairwise(np.cumsum([0, *(leaf.coordinates for leaf in leaves)]))
    return [unflatten(leaf, flat[a:b]) for leaf, (a, b) in zip(leaves, spans, strict=True)]


def weigh(
    cotangent: Sequence[Value], outputs: Sequence[Value], bases: Sequence[Value]
) -> tuple[Value, Value]:
    """The change of the weighted outputs, and the weighted size of those that changed."""
    change = size = jnp.zeros(())
    for weights, output, base in zip(cotangent, outputs, bases, strict=True):
        # Subtracting before summing lets the outputs that did not move cancel exactly.
        gaps = output - base
        change += jnp.sum(jnp.real(weights * gaps))
        size += jnp.sum(jnp.where(gaps != 0, jnp.abs(weights * base), 0))
    return change, size


def weigh_on_host(weights: Floats, outputs: Floats, bases: Floats) -> tuple[Floats, Floats]:
    gaps = outputs - bases
    return (weights * gaps).real.sum(-1), np.where(gaps != 0, np.abs(weights * bases), 0).sum(-1)


def weigh_lanes(cotangent: Sequence[Value], outputs: Sequence[Value]) -> tuple[Value, Value]:
    """`weigh` for each lane after the first, against the first."""
    bases = [lanes[0] for lanes in outputs]
    return jax.vmap(lambda ys: weigh(cotangent, ys, bases))([lanes[1:] for lanes in outputs])
