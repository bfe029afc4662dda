"""A few numbers from a leaf's coordinates, computed wherever those are.

Each result has a first axis over the points. On the devices every function is elementwise up to
its sums, so a sharded leaf is never gathered.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._evaluate.compiling import guarded
from jaxcheck._evaluate.digests import ON_HOST, Digested, Term, gathered, reduced, row_rank
from jaxcheck._evaluate.shifts import positions, speeds
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import hardware
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics import arrays
from jaxcheck._numerics.arrays import SAFE_NORM, Flags, Floats, Indices, PerPoint
from jaxcheck._numerics.draws import SLOWEST, hashed_weights


class Size(NamedTuple):
    """Of some coordinates: their norm, their largest finite magnitude, and if all are finite."""

    norm: PerPoint
    peak: PerPoint
    is_finite: Flags

    def or_else(self, other: "Size", among: Flags) -> "Size":
        """This size, but the other at some points."""
        where = arrays.namespace(among).where
        return Size(*(where(among, theirs, ours) for ours, theirs in zip(self, other, strict=True)))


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
        squares, peak = _resident_size(first, leaf, second, factor)[:, None]
        is_in_range = 1 / SAFE_NORM < peak < SAFE_NORM and 2 * squares >= peak**2
        if np.isfinite(squares) and (peak == 0 or is_in_range):
            return Size(np.sqrt(squares), peak, np.ones(1, bool))
        if np.isnan(squares) or np.isinf(peak):
            if not (second or _digested(first, leaf)):
                peak = _run(_not_finite, first.array(leaf))[2:]
            return Size(squares, arrays.finite(peak), np.zeros(1, bool))
    values = first[leaf] - factor * second[leaf] if second else first[leaf]
    return Size(arrays.norm(values), arrays.peak(values), np.asarray(np.isfinite(values).all(-1)))


def _resident_size(
    first: Coordinates, leaf: int, second: Coordinates | None, factor: float
) -> Floats:
    ours, theirs = _digested(first, leaf), second and _digested(second, leaf)
    if ours and not second:
        return ours.digest.own
    is_native = theirs and first.stored[leaf] is first.like(leaf)
    if theirs and is_native and factor == 1 and first.like(leaf).dtype == theirs.like.dtype:
        return theirs.gap_to(first)
    pair = first.array(leaf), (second or first).array(leaf)
    return _run(_size, *pair, float(factor if second else 0))


def not_finite(values: Coordinates, leaf: int, most: int) -> tuple[int, bool, Indices]:
    """At one point: how many coordinates are not finite, if any is NaN, and where a few are."""
    if not values.is_resident(leaf):
        places = np.flatnonzero(~np.isfinite(values[leaf]))
        return places.size, bool(np.isnan(values[leaf]).any()), places[:most]
    count, has_nan, _ = _run(_not_finite, values.array(leaf))
    return int(count), bool(has_nan), np.sort(foremost(_is_not_finite, [values], leaf, most)[0])


def bound(first: Coordinates, leaf: int, second: Coordinates, factor: float = 1) -> Size:
    """As `size`. If neither is stored, the norm is an estimate and the peak that of a whole row."""
    if (ours := _digested(first, leaf)) and (theirs := _digested(second, leaf)):
        gaps = ours.digest.sums - factor * theirs.digest.sums
        if np.isfinite(gaps).all():
            norm, peak = arrays.norm(gaps).max(keepdims=True), arrays.peak(gaps.reshape(1, -1))
            return Size(norm, peak / SLOWEST, np.ones(1, bool))
        if not np.isfinite(theirs.digest.sums).all():
            return Size(np.full(1, np.nan), np.zeros(1), np.zeros(1, bool))
    return size(first, leaf, second, factor)


def effect(values: Coordinates, leaf: int, first: Coordinates, second: Coordinates) -> PerPoint:
    """The sum of each coordinate's magnitude times the gap between two gradients there."""
    if all(x.is_resident(leaf) for x in (values, first, second)):
        return _run(_effect, *(x.array(leaf) for x in (values, first, second)))[None]
    return np.asarray(np.vecdot(abs(arrays.finite(values[leaf])), abs(first[leaf] - second[leaf])))


def typical(values: Coordinates, leaf: int) -> PerPoint:
    """The median magnitude of the nonzero coordinates, or 1."""
    if not values.is_resident(leaf):
        return arrays.typical(values[leaf])
    count = values.like(leaf).size
    sample = picked(values, leaf, np.arange(0, count, arrays.stride(count))[None])
    return arrays.typical(sample if sample.any() else size(values, leaf).peak[:, None])


def picked(values: Coordinates, leaf: int, indices: Indices) -> Floats:
    if not values.is_resident(leaf):
        return np.take_along_axis(values[leaf], indices, -1)
    if (ours := _digested(values, leaf)) and (found := ours.picked(indices)) is not None:
        return found
    array = values.array(leaf)
    return _run(_picked, array, np.unravel_index(indices, array.shape))


def projected(gradients: Coordinates, leaf: int, keys: Any) -> Floats:
    """The slopes that a gradient claims along the direction of each key."""
    if (ours := _digested(gradients, leaf)) and np.array_equal(keys, ours.run.reading.keys[leaf]):
        return np.asarray(ours.digest.sums.sum(-1)[None])
    if gradients.is_resident(leaf):
        return _run(_projected, gradients.array(leaf), keys)[None]
    places = np.arange(gradients[leaf].shape[1], dtype=np.uint32)
    return np.asarray(gradients[leaf] @ hashed_weights(keys[:, None], places).T)


def outliers(
    first: Coordinates, second: Coordinates, floors: Mapping[int, PerPoint], rtol: float
) -> dict[int, Outliers]:
    """In some leaves, where a gap exceeds `rtol` of the element of `first` and a floor together."""
    rows = {}
    for n, floor in floors.items():  # One more run of each gradient then serves all the leaves.
        if (ours := _digested(first, n)) and (theirs := _digested(second, n)):
            a, b, terms = ours.digest.sums[:1], theirs.digest.sums[:1], np.sqrt(ours.row_length)
            if np.isfinite([a, b]).all():
                rows[n] = _on_host(a, b, terms * floor, SLOWEST * rtol / terms)
                ours.run.reading.rows[n] = np.unique(rows[n].indices)
    return {
        n: _in_rows(first, second, n, floor, rtol, rows[n])
        if n in rows
        else _outliers(first, second, n, floor, rtol)
        for n, floor in floors.items()
    }


def _in_rows(
    first: Coordinates, second: Coordinates, leaf: int, floor: PerPoint, rtol: float, rows: Outliers
) -> Outliers:
    """The outliers in a few of the rows that differ. The number in the others is a low estimate."""
    if not rows.number[0]:
        return rows
    chosen, length = np.unique(rows.indices), first.stored[leaf].row_length
    places = (length * chosen[:, None] + np.arange(length)).ravel()
    ours, theirs = (picked(x, leaf, places[None]) for x in (first, second))
    found = _on_host(ours, theirs, floor, rtol)
    each = np.ceil(0.75 * found.number / len(chosen)).astype(np.int64)
    number = found.number + each * (rows.number - len(chosen))
    return Outliers(number, places[found.indices])


def _on_host(first: Floats, second: Floats, floor: PerPoint, rtol: float) -> Outliers:
    return _outliers(Coordinates([first]), Coordinates([second]), 0, floor, rtol)


def _outliers(
    first: Coordinates, second: Coordinates, leaf: int, floor: PerPoint, rtol: float
) -> Outliers:
    def scan(terms: Callable[..., list[Term]], *known: Floats) -> Floats:
        if first.is_resident(leaf) and second.is_resident(leaf):
            pair, scalars = (first.array(leaf), second.array(leaf)), np.ravel([floor, *known])
            return _run(functools.partial(_scanned, terms), *pair, rtol, *scalars)[:, None]
        places, columns = np.arange(first[leaf].shape[1]), (x[:, None] for x in (floor, *known))
        found = terms(
            _Gaps.of(np, places, first[leaf], second[leaf], rtol, next(columns)), *columns
        )
        return np.array([ON_HOST[how](x, axis=-1) for how, x in found])

    number, widest, steepest, low, high = scan(_extremes)
    # Computed a second time, a gap may round otherwise.
    places = scan(_places, widest * (1 - rtol), steepest * (1 - rtol), low, high)
    indices = np.stack([*places, low, high], -1)
    indices = np.where(np.isfinite(indices), indices, arrays.finite(indices[:, :1]))
    # In float32, a place beyond 2 ** 24 is rounded.
    last = first.like(leaf).size // len(indices) - 1
    return Outliers(number.astype(np.int64), np.minimum(indices.astype(np.int64), last))


def foremost(
    score: Callable[..., Value], gradients: Sequence[Coordinates], leaf: int, count: int
) -> tuple[Indices, Floats]:
    """In a resident leaf, up to `count` elements with the highest positive scores, and those.

    Each row gives one at most.
    """
    arrays = [x.array(leaf) for x in gradients]
    scores, places = _run(functools.partial(_best_of_rows, score), *arrays).reshape(2, -1)
    best = np.argsort(-scores)[: min(count, np.count_nonzero(scores > 0))]
    return places[best].astype(np.int64), scores[best]


def _digested(values: Coordinates, leaf: int) -> Digested | None:
    """The leaf, if it is a gradient that has not been stored."""
    return x if isinstance(x := values.stored[leaf], Digested) and not x.run.stored else None


def _run(function: Callable[..., Value], *inputs: Any) -> Floats:
    fetch = functools.partial(to_host, dtype=np.float64)
    with hardware.widely():
        return np.asarray(jax.tree.map(fetch, guarded(function)(*inputs)))


@jax.jit
def _size(first: Value, second: Value, factor: Value) -> Value:
    values = first.astype(float) - factor * second.astype(float)
    return jnp.stack(reduced((lax.add, values * values), (lax.max, abs(values))))


@jax.jit
def _effect(values: Value, first: Value, second: Value) -> Value:
    return abs(jnp.nan_to_num(values, posinf=0, neginf=0) * (first - second)).sum()


def _is_not_finite(array: Value) -> Value:
    return (~jnp.isfinite(array)).astype(float)


@jax.jit
def _not_finite(array: Value) -> Value:
    """The number of such elements, whether any is NaN, and the largest magnitude of the others."""
    others = jnp.where(jnp.isfinite(array), abs(array), 0).astype(float)
    has_nan = lax.max, jnp.isnan(array).astype(float)
    return jnp.stack(reduced((lax.add, _is_not_finite(array)), has_nan, (lax.max, others)))


@jax.jit
def _picked(array: Value, index: tuple[Value, ...]) -> Value:
    return gathered(array, index).astype(float)


@jax.jit
def _projected(gradient: Value, keys: Value) -> Value:
    return jnp.stack(reduced(*((lax.add, gradient * speeds(key, gradient)) for key in keys)))


@functools.partial(jax.jit, static_argnums=0)
def _best_of_rows(score: Any, *gradients: Value) -> Value:
    scores = score(*gradients)
    axes = tuple(range(scores.ndim - row_rank(scores.shape), scores.ndim))
    best, places = scores.max(axes, keepdims=True), positions(scores, np.uint32)
    return best, jnp.where(scores == best, places, 0).max(axes, keepdims=True)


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
    gaps = _Gaps.of(jnp, positions(first, float), first, second, rtol, floor)
    return jnp.stack(reduced(*terms(gaps, *known)))
