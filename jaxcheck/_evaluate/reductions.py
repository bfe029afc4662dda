"""A few numbers from a leaf's coordinates, computed wherever those are.

Each result has a first axis over the points. On the devices every function is elementwise up to
its sums, so a sharded leaf is never gathered.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._evaluate.compiling import guarded
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics import arrays
from jaxcheck._numerics.arrays import SAFE_NORM, Flags, Floats, Indices, PerPoint
from jaxcheck._numerics.draws import hashed_weights

# An operation, and the array to reduce with it.
Term = tuple[Any, Value]

_NEUTRAL = {lax.add: 0.0, lax.max: -np.inf, lax.min: np.inf}
_ON_HOST: dict[Any, Any] = {lax.add: np.sum, lax.max: np.max, lax.min: np.min}


class Size(NamedTuple):
    """Of some coordinates: their norm, their largest finite magnitude, and if all are finite."""

    norm: PerPoint
    peak: PerPoint
    is_finite: Flags

    def or_else(self, other: "Size", among: Flags) -> "Size":
        """This size, but the other at some points."""
        return Size(
            *(np.where(among, theirs, ours) for ours, theirs in zip(self, other, strict=True))
        )


class Outliers(NamedTuple):
    """Where two gradients of a leaf differ by more than is allowed.

    Attributes:
        indices: The worst in absolute and in relative terms, the first two and the last two.
            With fewer outliers than that, some are repeated.
    """

    number: Indices
    indices: Indices


def size(
    first: Coordinates, leaf: int, second: Coordinates | None = None, factor: float = 1
) -> Size:
    """The size of a leaf of `first`, less `factor` times that of `second` if there is one."""
    if first.is_resident(leaf) and (second or first).is_resident(leaf):
        pair = first.stored[leaf], (second or first).stored[leaf]
        squares, peak = _run(_size, *pair, float(factor if second else 0))[:, None]
        if np.isfinite(squares) and (peak == 0 or 1 / SAFE_NORM < peak < SAFE_NORM):
            return Size(np.sqrt(squares), peak, np.ones(1, bool))
    values = first[leaf] - factor * second[leaf] if second else first[leaf]
    return Size(arrays.norm(values), arrays.peak(values), np.asarray(np.isfinite(values).all(-1)))


def typical(values: Coordinates, leaf: int) -> PerPoint:
    """The median magnitude of the nonzero coordinates, or 1."""
    if not values.is_resident(leaf):
        return arrays.typical(values[leaf])
    count = values.stored[leaf].size
    sample = picked(values, leaf, np.arange(0, count, arrays.stride(count))[None])
    return arrays.typical(sample if sample.any() else size(values, leaf).peak[:, None])


def picked(values: Coordinates, leaf: int, indices: Indices) -> Floats:
    if not values.is_resident(leaf):
        return np.take_along_axis(values[leaf], indices, -1)
    array = values.stored[leaf]
    return _run(_picked, array, np.unravel_index(indices, array.shape))


def projected(gradients: Coordinates, leaf: int, keys: Any) -> Floats:
    """The slopes that a gradient claims along the direction of each key."""
    if gradients.is_resident(leaf):
        return _run(_projected, gradients.stored[leaf], keys)[None]
    places = np.arange(gradients[leaf].shape[1], dtype=np.uint32)
    return np.asarray(gradients[leaf] @ hashed_weights(keys[:, None], places).T)


def outliers(
    first: Coordinates, second: Coordinates, leaf: int, floor: PerPoint, rtol: float
) -> Outliers:
    """Where a gap exceeds `rtol` of the element of `first` and the `floor` together."""

    def scan(terms: Callable[..., list[Term]], *known: Floats) -> Floats:
        if first.is_resident(leaf) and second.is_resident(leaf):
            pair, scalars = (first.stored[leaf], second.stored[leaf]), np.ravel([floor, *known])
            return _run(functools.partial(_scanned, terms), *pair, rtol, *scalars)[:, None]
        places, columns = np.arange(first[leaf].shape[1]), (x[:, None] for x in (floor, *known))
        found = terms(
            _Gaps.of(np, places, first[leaf], second[leaf], rtol, next(columns)), *columns
        )
        return np.array([_ON_HOST[how](x, axis=-1) for how, x in found])

    number, widest, steepest, low, high = scan(_extremes)
    # Computed a second time, a gap may round otherwise.
    places = scan(_places, widest * (1 - rtol), steepest * (1 - rtol), low, high)
    indices = np.stack([*places, low, high], -1)
    indices = np.where(np.isfinite(indices), indices, arrays.finite(indices[:, :1]))
    return Outliers(number.astype(np.int64), indices.astype(np.int64))


def nudged(values: Coordinates, leaf: int, key: Any, share: float, scale: float) -> Value:
    """A resident leaf, moved at random by about this share of each element, or of `scale` at 0."""
    with jax.enable_x64(True):
        return guarded(_nudged)(values.widened(leaf), key, share, scale)


def positions(like: Value, dtype: Any) -> Value:
    """The flat index of each element of an array, sharded as that is."""
    shape = like.shape
    strides = np.cumprod([1, *shape[:0:-1]])[::-1].astype(dtype)
    terms = (lax.broadcasted_iota(dtype, shape, n) * strides[n] for n in range(len(shape)))
    return functools.reduce(operator.add, terms, jnp.zeros_like(like, dtype))


def speeds(key: Value, like: Value) -> Value:
    """The direction of a key, drawn on the devices."""
    return hashed_weights(key, positions(like, np.uint32))


def _run(function: Callable[..., Value], *inputs: Any) -> Floats:
    with jax.enable_x64(True):
        return to_host(guarded(function)(*inputs))


def _reduce(*terms: Term) -> list[Value]:
    """Several reductions in one pass. Taken one at a time, XLA on CPU stores each operand."""
    hows, operands = zip(*terms, strict=True)
    starts = [np.float64(_NEUTRAL[how]) for how in hows]
    if jax.typeof(operands[0]).sharding.mesh.explicit_axes:  # `lax.reduce` refuses these.
        return [_ON_HOST[how](x) for how, x in terms]

    def combine(ours: list[Value], theirs: list[Value]) -> list[Value]:
        return [how(a, b) for how, a, b in zip(hows, ours, theirs, strict=True)]

    return list(lax.reduce(list(operands), starts, combine, range(operands[0].ndim)))


@jax.jit
def _size(first: Value, second: Value, factor: Value) -> Value:
    values = first.astype(float) - factor * second.astype(float)
    return jnp.stack(_reduce((lax.add, values * values), (lax.max, abs(values))))


@jax.jit
def _picked(array: Value, index: tuple[Value, ...]) -> Value:
    mesh = jax.typeof(array).sharding.mesh
    whole = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return array.at[index].get(out_sharding=whole).astype(float)


@jax.jit
def _projected(gradient: Value, keys: Value) -> Value:
    return jnp.stack(_reduce(*((lax.add, gradient * speeds(key, gradient)) for key in keys)))


@jax.jit
def _nudged(array: Value, key: Value, share: Value, scale: Value) -> Value:
    sizes = jnp.where(jnp.isfinite(array) & (array != 0), abs(array), scale)
    return array + share * speeds(key, array) * sizes


class _Gaps(NamedTuple):
    """Of each outlier, in NumPy or JAX. The other elements have no gap, and no place."""

    xp: Any
    absolute: Value
    relative: Value
    places: Value

    @classmethod
    def of(
        cls, xp: Any, places: Value, first: Value, second: Value, rtol: Value, floor: Value
    ) -> "_Gaps":
        gaps, sizes = abs(first - second), abs(first) + floor
        gaps = xp.where(xp.isfinite(gaps) & (gaps > rtol * sizes), gaps, 0)
        return cls(xp, gaps, xp.where(gaps > 0, gaps / (sizes + gaps), 0), places)

    def first(self, among: Value) -> Term:
        return lax.min, self.xp.where((self.absolute > 0) & among, self.places, np.inf)

    def last(self, among: Value) -> Term:
        return lax.max, self.xp.where((self.absolute > 0) & among, self.places, -np.inf)


def _extremes(gaps: _Gaps) -> list[Term]:
    number = lax.add, (gaps.absolute > 0).astype(float)
    largest = (lax.max, gaps.absolute), (lax.max, gaps.relative)
    return [number, *largest, gaps.first(True), gaps.last(True)]


def _places(gaps: _Gaps, widest: Value, steepest: Value, low: Value, high: Value) -> list[Term]:
    worst = gaps.first(gaps.absolute >= widest), gaps.first(gaps.relative >= steepest)
    return [*worst, gaps.first(gaps.places > low), gaps.last(gaps.places < high)]


@functools.partial(jax.jit, static_argnums=0)
def _scanned(
    terms: Any, first: Value, second: Value, rtol: Value, floor: Value, *known: Value
) -> Value:
    gaps = _Gaps.of(jnp, positions(first, np.float64), first, second, rtol, floor)
    return jnp.stack(_reduce(*terms(gaps, *known)))
