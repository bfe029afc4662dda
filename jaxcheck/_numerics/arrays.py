"""Sizes of arrays that may hold NaN, inf or numbers near overflow.

Points lie along the first axis. Every function but `largest` reduces the last axis alone, and so
gives one number for each point.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
Indices: TypeAlias = NDArray[np.int64]
Arrays: TypeAlias = list[NDArray[Any]]
# A vector with one entry for each point, or a scalar that holds for all.
PerPoint: TypeAlias = Any

FEW_VALUES, MANY_VALUES = 32, 4096
SAFE_NORM = 1e100
# Activations saturate within this range. Beyond it, an input is large.
ORDINARY_SIZE = 10


class Table:
    """For a dataclass of arrays that share their leading axes, and so are indexed together."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, x.name)[rows] for x in dataclasses.fields(self)))

    def __setitem__(self, rows: Any, other: Self) -> None:
        for field in dataclasses.fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)


def namespace(array: Any) -> Any:
    """NumPy, or `jax.numpy` for a traced array."""
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else np


def filled(shape: Sequence[int], value: Any) -> Any:
    """A new array of this shape, which is traced if the value is."""
    return namespace(value).full(shape, value)


def first_that_holds(cases: Mapping[Any, Flags], default: int) -> Indices:
    """For each element, the first key whose flag is set. `jnp.select` would add a reduction."""
    found: Any = int(default)
    for key, holds in reversed(list(cases.items())):
        found = namespace(holds).where(holds, int(key), found)
    chosen: Indices = found
    return chosen


def power_of_two(sizes: Floats) -> Floats:
    return np.asarray(np.exp2(np.round(np.log2(sizes))))


def finite(values: Any) -> Floats:
    """The values, with zero for NaN and inf."""
    return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))


def unbounded(errors: Floats) -> Floats:
    """Errors with inf for NaN: what could not be measured may be of any size."""
    xp = namespace(errors)
    bounds: Floats = xp.where(xp.isnan(errors), np.inf, errors)
    return bounds


def largest(values: Any) -> float:
    """The largest finite magnitude, or zero."""
    return float(peak(np.ravel(values)))


def peak(values: Any) -> PerPoint:
    """The largest finite magnitude, or zero."""
    xp = namespace(values)
    if xp is np and values.shape[-1] > MANY_VALUES and not np.iscomplexobj(values):
        bound = np.maximum(values.max(axis=-1), -values.min(axis=-1))  # With no copy.
        if np.isfinite(bound).all():
            return bound
    return xp.max(xp.abs(values), axis=-1, where=xp.isfinite(values), initial=0.0)


def norm(values: Floats) -> PerPoint:
    """The Euclidean norm, without overflow."""
    plain = np.sqrt(np.vecdot(values, values))
    if np.all((plain > 1 / SAFE_NORM) & (plain < SAFE_NORM)):
        return plain
    scale = peak(values)
    scaled = values / np.where(scale > 0, scale, 1)[..., None]
    return scale * np.sqrt(np.vecdot(scaled, scaled))


def typical(values: Floats) -> PerPoint:
    """The median magnitude of the nonzero values, or 1."""
    xp = namespace(values)
    for sample in (values[..., :: stride(values.shape[-1])], values):
        is_telling = xp.isfinite(sample) & (sample != 0)
        count = is_telling.sum(axis=-1, keepdims=True)
        if xp is np and count.all():
            break
    sizes = xp.where(is_telling, xp.abs(sample), math.inf)
    if xp is not np and sizes.shape[-1] <= FEW_VALUES:  # XLA's sort is slow for so few.
        below = (sizes[..., None, :] < sizes[..., None]).sum(-1)
        fitting = (xp.where(below <= n // 2, sizes, 0) for n in (count - 1, count))
        low, high = (x.max(-1, keepdims=True) for x in fitting)
    else:
        sizes = xp.sort(sizes, axis=-1)
        low, high = (xp.take_along_axis(sizes, n // 2, -1) for n in (count - 1, count))
    return xp.where(count > 0, low / 2 + high / 2, 1.0)[..., 0][()]


def stride(count: int) -> int:
    """For a sample of this many values. It is odd, or that of a matrix might lie in few columns."""
    return count // MANY_VALUES | 1


def spread_of(runs: Iterator[Sequence[Floats]]) -> list[Floats]:
    """How far each element strays over some runs, of which only a few are held at once."""
    first = list(itertools.islice(runs, 3))
    # About a median, since one run may sit on a special value with a wrong slope.
    centres = [
        np.clip(a, np.minimum(b, c), np.maximum(b, c)) for a, b, c in zip(*first, strict=True)
    ]
    spreads = list(map(np.zeros_like, centres))
    for run in itertools.chain((first.pop() for _ in range(3)), runs):
        for spread, values, centre in zip(spreads, run, centres, strict=True):
            np.maximum(spread, np.abs(values - centre), out=spread)
    return [np.nan_to_num(spread, copy=False, nan=0, posinf=0) for spread in spreads]


def reach(values: Any) -> Floats:
    """How far each element may be expected to move, so that small slopes at large ones count."""
    xp = namespace(values)
    found: Floats = xp.asarray(xp.fmax(xp.abs(values) / ORDINARY_SIZE, 1.0))
    return found


def foremost(among: Flags, scores: Floats, count: int) -> Flags:
    """At each point, the `count` elements with the highest scores, among those flagged."""
    if among.sum(-1).max() <= count:
        return among
    order = np.argpartition(np.where(among, -np.nan_to_num(scores), np.inf), count, axis=-1)
    chosen = np.zeros_like(among)
    np.put_along_axis(chosen, order[..., :count], True, axis=-1)
    return chosen & among


def relative_errors(analytic: Any, numeric: Any, noise: Any) -> Floats:
    """Against the larger of the two. Two numbers that are both noise do not differ by 100%."""
    xp = namespace(analytic)
    sizes = xp.maximum(xp.abs(analytic), xp.abs(numeric))
    errors: Floats = xp.where(sizes <= noise, 0, xp.abs(analytic - numeric) / sizes)
    return errors
