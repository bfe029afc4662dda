"""Making a failing point as plain as it can be while it still fails."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxcheck._engine.snippet import LONGEST_LITERAL
from jaxcheck._hunt.values.candidates import Values
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.precision import float_info
from jaxcheck._numerics.arrays import Flags, Floats, finite

MOST_ROUNDS = 12
# Only so many values are changed one at a time; a larger leaf is changed in this many runs.
MOST_RUNS = 16
DIGITS = 1, 2, 4


def simplified(
    leaves: Sequence[Leaf],
    start: Values,
    example: Sequence[Floats],
    still_fail: Callable[[list[Values]], Flags],
    most_tries: int,
) -> Values:
    """Take the plainest change that still fails, round after round. Each round is one batch."""
    best, cost = start, functools.partial(_complexity, leaves, example)
    for _ in range(MOST_ROUNDS):
        limit = cost(best)
        plainest = heapq.nsmallest(most_tries, _changed(leaves, best, example), key=cost)
        tries = [point for point in plainest if cost(point) < limit]
        if not tries or not (fails := still_fail(tries)).any():
            break
        best = tries[int(np.argmax(fails))]
    return best


def _complexity(leaves: Sequence[Leaf], example: Sequence[Floats], point: Values) -> float:
    """Roughly how much there is to read. A leaf that is the example's has no part in it."""
    total = 0.0
    for leaf, values, given in zip(leaves, point, example, strict=True):
        if np.array_equal(values, given):
            continue
        if values.size > LONGEST_LITERAL:
            changed = values != given
            if not (values == values[0]).all():
                total += float(np.sum(changed))
                values = values[changed][:LONGEST_LITERAL]
        distinct = np.unique(values[np.isfinite(values)])
        digits = sum(
            _to_digits(distinct, n).astype(float_info(leaf.dtype).dtype) != distinct for n in DIGITS
        )
        decades = np.abs(np.log10(np.abs(distinct), where=distinct != 0, out=0 * distinct))
        costs = 0.5 + (distinct != 0) + 2 * digits + decades / 2 + (distinct < 0) / 8
        total += float(costs.sum())
        total += min(int(np.count_nonzero(values)), LONGEST_LITERAL) / LONGEST_LITERAL
    return total


def _to_digits(values: Floats, digits: int) -> Floats:
    unit = 10 ** (np.floor(np.log10(np.abs(values))) - digits + 1)
    return np.where(finite(values) != 0, np.round(values / unit) * unit, values)


def _changed(leaves: Sequence[Leaf], point: Values, example: Sequence[Floats]) -> Iterator[Values]:
    """One leaf made plainer; or, in a model with many, all restored but one or a half."""
    changed = [n for n, x in enumerate(point) if not np.array_equal(x, example[n])]
    for kept in (changed[::2], changed[1::2], *([n] for n in changed)):
        yield [point[n] if n in kept else given for n, given in enumerate(example)]
    for n in changed:
        for values in _plainer(point[n], example[n]):
            yield [*point[:n], leaves[n].rounded(values), *point[n + 1 :]]


def _plainer(values: Floats, given: Floats) -> Iterator[Floats]:
    sizes = np.abs(values)
    yield given
    for value in (0.0, 1.0, values[np.argmax(sizes)], values[np.argmin(sizes)]):
        yield np.full(values.size, value)
    # Towards 1, by a decade and by half the decades.
    decades = np.round(finite(np.log10(sizes)))
    others: list[Any] = [_to_digits(values, digits) for digits in DIGITS]
    others += [
        np.sign(values) * 10**power
        for power in (decades, np.trunc(decades / 2), decades - np.sign(decades))
    ]
    yield from others
    if values.size > LONGEST_LITERAL:
        others, places = [given], np.flatnonzero(values != given)
    else:
        others = [np.zeros(values.size), np.ones(values.size), *others]
        places = np.arange(values.size)
    for parts in (2, MOST_RUNS):
        for run, other in itertools.product(np.array_split(places, parts), others):
            if (values[run] != other[run]).any():
                changed = values.copy()
                changed[run] = other[run]
                yield changed
