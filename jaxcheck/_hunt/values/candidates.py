"""The points that a hunt tries: where faults in gradients are known to hide."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxcheck._evaluate.program import first
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.precision import float_info
from jaxcheck._numerics.arrays import Floats, typical

PLAIN_VALUES = 0.0, 1.0, -1.0
# Switches between formulas sit at small round numbers, and exp overflows at 11, 88 and 710.
OTHER_VALUES = 100.0, 0.5, 2.0, 1000.0, 10.0, 20.0, 1e-3, 1e-5, 3.0, 6.0, 1e-10, 1e5, 1e10
# Beyond these, even a square leaves float32.
EXTREME_VALUES = 1e-20, 1e20, 1e-30, 1e30
FACTORS = -1.0, 100.0, 1e-3, 1e4, 1e-8, 1e8, 1e-20, 1e20
# The share of the budget that is left to random draws, however many special points there are.
RANDOM_SHARE = 0.25

Change = Callable[[Leaf, Floats], Floats]
Values = list[Floats]


def candidates(call: Arguments, budget: int, rng: np.random.Generator) -> Iterator[Values]:
    """The example, special points with the plainest first, and random ones. All differ."""
    leaves, example = call.leaves, first(call.point().values)
    special = _distinct(call, itertools.chain([example], _special(leaves, example)), set())
    seen: set[int] = set()
    most = math.ceil((1 - RANDOM_SHARE) * budget)
    yield from _unseen(itertools.islice(special, most), seen)
    # A scalar in half precision has few values to give, so the draws must end.
    drawn = (_random(leaves, example, rng) for _ in range(2 * budget))
    yield from itertools.islice(_distinct(call, drawn, seen), budget - len(seen))


def distinct(call: Arguments, points: Sequence[Values], known: Sequence[Values]) -> list[Values]:
    """The points as the leaves can hold them, without repeats and without those `known`."""
    return list(_distinct(call, iter(points), set(map(_key, known))))


def _key(point: Values) -> int:
    return hash(tuple(x.tobytes() for x in point))


def _distinct(call: Arguments, points: Iterator[Values], seen: set[int]) -> Iterator[Values]:
    return _unseen((call.placed(list(map(_held, call.leaves, x))) for x in points), seen)


def _unseen(points: Iterator[Values], seen: set[int]) -> Iterator[Values]:
    for values in points:
        if (key := _key(values)) not in seen:
            seen.add(key)
            yield values


def _held(leaf: Leaf, values: Floats) -> Floats:
    """Values that the dtype holds. Subnormal numbers are left out: some devices flush them."""
    info, sizes = float_info(leaf.dtype), np.abs(values)
    within = np.clip(sizes, float(info.tiny), float(info.max) / 2)
    is_usual = (sizes == 0) | ~np.isfinite(sizes)
    return np.where(is_usual, values + 0.0, np.copysign(within, values))


def _special(leaves: Sequence[Leaf], example: Sequence[Floats]) -> Iterator[Values]:
    for change in _changes():
        changed = list(map(change, leaves, example))
        yield changed
        for n in range(len(leaves)):
            yield [*example[:n], changed[n], *example[n + 1 :]]
        if change is _tied:  # Equal arguments, such as a prediction that meets its target.
            for a, b in itertools.combinations(range(len(leaves)), 2):
                if leaves[a].shape == leaves[b].shape and example[a].size == example[b].size:
                    yield [*example[:a], example[b], *example[a + 1 :]]


def _changes() -> Iterator[Change]:
    yield from map(_filled, PLAIN_VALUES)
    yield from (_one_element(value, 0) for value in PLAIN_VALUES)
    yield from (_tied, _identity, _repeated_eigenvalue, _zero_row, _one_hot, _tied_at_the_top)
    for size in OTHER_VALUES + EXTREME_VALUES:
        yield from (_one_element(-size, -1), _one_element(size, -1), _filled(-size), _filled(size))
        if size == OTHER_VALUES[len(FACTORS) // 2]:
            yield from map(_scaled, FACTORS)


def _filled(value: float) -> Change:
    return lambda leaf, values: leaf.flatten(np.full(leaf.shape, value))


def _scaled(factor: float) -> Change:
    return lambda leaf, values: factor * values


def _one_element(value: float, position: int) -> Change:
    def change(leaf: Leaf, values: Floats) -> Floats:
        array = leaf.unflatten(values.copy())
        array.flat[position] = value
        return leaf.flatten(array)

    return change


def _tied(leaf: Leaf, values: Floats) -> Floats:
    return leaf.flatten(np.full(leaf.shape, leaf.unflatten(values).flat[0]))


def _tied_at_the_top(leaf: Leaf, values: Floats) -> Floats:
    return np.clip(values, None, float(np.sort(values)[-2:][0]))


def _zero_row(leaf: Leaf, values: Floats) -> Floats:
    row = leaf.coordinates // math.prod(leaf.shape[:-1])
    return np.where(np.arange(values.size) < row, 0.0, values)


def _one_hot(leaf: Leaf, values: Floats) -> Floats:
    row = leaf.coordinates // math.prod(leaf.shape[:-1])
    return np.where(np.arange(values.size) % row, 0.0, 1.0)


def _identity(leaf: Leaf, values: Floats) -> Floats:
    if len(leaf.shape) < 2:
        return values
    return leaf.flatten(np.broadcast_to(np.eye(leaf.shape[-2], leaf.shape[-1]), leaf.shape))


def _repeated_eigenvalue(leaf: Leaf, values: Floats) -> Floats:
    """A diagonal of 2, 2, 3, 4 and so on: one repeated pair beside others that are simple."""
    if len(leaf.shape) < 2:
        return values
    diagonal = np.maximum(np.arange(leaf.shape[-1]) + 1, 2)
    matrix = np.eye(leaf.shape[-2], leaf.shape[-1]) * diagonal
    return leaf.flatten(np.broadcast_to(matrix, leaf.shape))


def _random(leaves: Sequence[Leaf], example: Sequence[Floats], rng: np.random.Generator) -> Values:
    """Each leaf stays, or is drawn in one of several ways."""
    point = []
    for values in example:
        size, noise = values.size, rng.standard_normal(values.size)
        match rng.integers(int(len(leaves) == 1), 7):
            case 1:
                values = typical(values) * noise
            case 2:  # Keeps the signs, and so often the domain.
                values = values * np.exp(noise)
            case 3:
                values = noise * 10 ** rng.uniform(-3, 3)
            case 4:  # Mixed magnitudes.
                values = values * 10 ** rng.uniform(-8, 8, size)
            case 5:
                values = np.round(2 * noise)
            case 6:
                values = np.where(noise > 0.5, rng.choice(PLAIN_VALUES, size), values)
        point.append(values)
    return point
