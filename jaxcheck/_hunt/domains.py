"""The values that an array of indices, counts or flags may take, as far as the example shows."""

import dataclasses
import enum
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._jaxpr.uses import Use

Array = NDArray[Any]
# Shorter arrays are too often sorted, or a permutation, by chance.
SHORTEST_TELLING = 3
# An index into a longer axis takes only this many of its values, with both ends.
MOST_VALUES = 2**12


class Kind(enum.Enum):
    MASK = "a mask"
    ONE_HOT = "one-hot rows"
    INDICES = "indices"
    PERMUTATION = "a permutation"
    COUNTS = "counts"
    OFFSETS = "offsets"


@dataclasses.dataclass(frozen=True)
class Domain:
    """What an array is, and what is valid for it.

    Attributes:
        values: For indices, those that may occur, in order. The first and last are the ends.
        special: Further values, for which the function tests.
        total: What counts add up to, or where offsets end.
    """

    kind: Kind
    values: tuple[int, ...] = (0, 1)
    special: tuple[int, ...] = ()
    total: int = 0
    is_sorted: bool = False
    is_unique: bool = False

    def __str__(self) -> str:
        if self.kind in (Kind.COUNTS, Kind.OFFSETS):
            return f"{self.kind.value} with a total of {self.total}"
        if self.kind != Kind.INDICES:
            return str(self.kind.value)
        kept = "sorted " * self.is_sorted + "distinct " * self.is_unique
        return f"{kept}integers from {self.values[0]} to {self.values[-1]}"

    def variations(self, example: Array) -> Iterator[Array]:
        """Where faults hide, the likeliest first."""
        match self.kind:
            case Kind.MASK:
                arrays = _masks(example.astype(bool))
            case Kind.ONE_HOT:
                width = example.shape[-1]
                labels = Domain(Kind.INDICES, tuple(range(width))).variations(example.argmax(-1))
                arrays = (np.eye(width)[x] for x in labels)
            case Kind.PERMUTATION:
                arrays = iter([np.sort(example), np.sort(example)[::-1], np.roll(example, 1)])
            case Kind.COUNTS:
                arrays = _counts(example)
            case Kind.OFFSETS:
                arrays = map(_offsets, _counts(np.diff(example)))
            case Kind.INDICES:
                arrays = filter(self._is_valid, map(self._in_order, self._indices(example)))
        return (np.asarray(x).astype(example.dtype) for x in arrays)

    def drawn(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array | None:
        """A random array, if there is a valid one of this shape."""
        match self.kind:
            case Kind.MASK:
                return np.asarray(rng.random(shape) < 0.7)
            case Kind.ONE_HOT:
                return np.eye(shape[-1])[rng.integers(0, shape[-1], shape[:-1])]
            case Kind.PERMUTATION:
                return rng.permutation(shape[0])
            case Kind.COUNTS | Kind.OFFSETS:
                if not (groups := shape[0] - (self.kind == Kind.OFFSETS)):
                    return None
                # Groups are empty only where they must be, since that is a variation of its own.
                least = int(self.total >= groups)
                counts = least + rng.multinomial(self.total - least * groups, [1 / groups] * groups)
                return counts if self.kind == Kind.COUNTS else _offsets(counts)
        if self.is_unique and np.prod(shape) > len(self.values):
            return None
        return self._in_order(np.asarray(rng.choice(self.values, shape, not self.is_unique)))

    def _indices(self, example: Array) -> Iterator[Array]:
        flat, ends = example.ravel(), (self.values[-1], self.values[0])
        yield _with(example, -1, flat[0])
        for value in (*ends, *self.special):
            yield _with(example, -1, value)
            yield np.full_like(example, value)
            yield _with(example, 0, value)
        yield np.flip(example)
        yield np.full_like(example, flat[0])
        yield np.resize(ends, example.shape)
        yield np.sort(flat).reshape(example.shape)

    def _in_order(self, array: Array) -> Array:
        return np.sort(array) if self.is_sorted else array

    def _is_valid(self, array: Array) -> bool:
        return not self.is_unique or np.unique(array).size == array.size


def domain_of(example: Array, use: Use, sizes: Collection[int]) -> Domain | None:
    """None if the array is no index, count or mask. `sizes` are those of the inputs' axes."""
    distinct = np.unique(example)
    is_binary, is_integer = bool(np.isin(distinct, (0, 1)).all()), example.dtype.kind in "iu"
    if not example.size or not (is_binary or is_integer):
        return None
    is_list = is_integer and example.ndim == 1 and distinct[0] >= 0
    if is_list and (use.total or (use.is_summed and not is_binary and not use.limit)):
        return Domain(Kind.COUNTS, total=int(example.sum()))
    if is_binary and not use.limit:
        is_one_hot = example.ndim > 1 and example.shape[-1] > 1 and (example.sum(-1) == 1).all()
        return Domain(Kind.ONE_HOT if is_one_hot and example.dtype != bool else Kind.MASK)
    is_telling = example.ndim > 0 and example.shape[-1] >= SHORTEST_TELLING
    is_sorted = is_telling and bool((example[..., 1:] >= example[..., :-1]).all())
    last = int(distinct[-1])
    spans_axis = distinct[0] == 0 and (use.limit or last + 1) == last + 1
    if is_list and is_sorted and spans_axis and last in sizes and last >= distinct.size:
        return Domain(Kind.OFFSETS, total=last)
    is_shuffled = is_telling and not is_sorted and distinct.size == example.size == last + 1
    if is_list and is_shuffled and spans_axis and use.is_looked_up:
        return Domain(Kind.PERMUTATION)
    values, special = _values(distinct, use)
    is_grouped = is_sorted and 1 < distinct.size < example.shape[-1] > SHORTEST_TELLING
    is_sorted = example.ndim > 0 and (use.is_sorted or is_grouped)
    return Domain(Kind.INDICES, values, special, is_sorted=is_sorted, is_unique=use.is_unique)


def resized(domain: Domain, use: Use, changes: dict[int, int]) -> Domain:
    """The domain in a call of other shapes. `changes` maps old sizes of axes to new ones."""
    if domain.kind in (Kind.COUNTS, Kind.OFFSETS):
        total = changes.get(domain.total, domain.total)
        return dataclasses.replace(domain, total=min(total, use.total or total))
    if domain.kind != Kind.INDICES:
        return domain
    if use.limit:
        return dataclasses.replace(domain, values=_below(use.limit))
    # The integers may point into any axis that could hold them.
    limits = [new for old, new in changes.items() if old > domain.values[-1] >= new]
    values = tuple(x for x in domain.values if x < min(limits, default=np.inf))
    return dataclasses.replace(domain, values=values or (0,))


def _values(distinct: Array, use: Use) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shown, info = distinct.tolist(), np.iinfo(distinct.dtype)
    values = _below(min(use.limit, info.max + 1)) if use.limit else tuple(shown)
    outside = [x for x in shown if not values[0] <= x <= values[-1]]
    tested = [x for x in sorted(use.tested) if info.min <= x <= info.max]
    return values, tuple(dict.fromkeys([*tested, *outside[:1], *outside[-1:]]))


def _below(limit: int) -> tuple[int, ...]:
    return tuple(np.linspace(0, limit - 1, min(limit, MOST_VALUES)).round().astype(int).tolist())


def _with(array: Array, position: int, value: Any) -> Array:
    changed = array.copy()
    changed.flat[position] = value
    return changed


def _masks(example: Array) -> Iterator[Array]:
    yield from (_with(example, n, not example.flat[n]) for n in (-1, 0))
    yield from (np.ones_like(example), np.zeros_like(example))
    for axis in range(example.ndim if example.ndim > 1 else 0):
        for value in (False, True):
            changed = example.copy()
            np.moveaxis(changed, axis, 0)[-1 if value else 0] = value
            yield changed
    yield _with(np.zeros_like(example), -1, True)
    yield _with(example, example.size // 2, not example.flat[example.size // 2])


def _counts(example: Array) -> Iterator[Array]:
    count = len(example)
    for n in dict.fromkeys([count // 2, 0, count - 1]):
        changed = example.copy()
        changed[n] = 0
        changed[(n + 1) % count] += example[n]
        yield changed
    for n in (0, -1):
        yield _with(np.zeros_like(example), n, example.sum())
    yield example[::-1]


def _offsets(counts: Array) -> Array:
    return np.cumsum([0, *counts])
