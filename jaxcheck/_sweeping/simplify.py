"""Making a failing point as plain as it can be while it still fails."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxcheck._jaxpr.structure import float_info
from jaxcheck._ladder import Flags
from jaxcheck._leaves import Floats, Leaf
from jaxcheck._sweeping.candidates import Values

MOST_ROUNDS, TRIES_PER_ROUND = 12, 64
# Only so many values are changed one at a time; a larger leaf is changed in this many runs.
MOST_RUNS = 16
DIGITS = 1, 2, 4
LONGEST_LITERAL = 64


def simplified(
    leaves: Sequence[Leaf],
    start: Values,
    example: Sequence[Floats],
    still_fail: Callable[[list[Values]], Flags],
) -> Values:
    """Take the plainest change that still fails, round after round. Each round is one batch."""
    best = start
    for _ in range(MOST_ROUNDS):
        limit = complexity(leaves, best, example)
        tries = [
            x for x in _changed(leaves, best, example) if complexity(leaves, x, example) < limit
        ]
        tries = sorted(tries, key=lambda x: complexity(leaves, x, example))[:TRIES_PER_ROUND]
        if not tries or not (fails := still_fail(tries)).any():
            break
        best = tries[int(np.argmax(fails))]
    return best


def complexity(leaves: Sequence[Leaf], point: Values, example: Sequence[Floats]) -> float:
    """Roughly how much there is to read. A large leaf that is the example's need not be shown."""
    total = 0.0
    for leaf, values, given in zip(leaves, point, example, strict=True):
        if values.size > LONGEST_LITERAL:
            changed = values != given
            if not (values == values[0]).all():
                total += float(np.sum(changed))
                values = values[changed][:LONGEST_LITERAL]
        distinct = np.unique(values[np.isfinite(values)])
        digits = sum(
            to_digits(distinct, n).astype(float_info(leaf.dtype).dtype) != distinct for n in DIGITS
        )
        decades = np.abs(np.log10(np.abs(distinct), where=distinct != 0, out=0 * distinct))
        total += float(
            np.sum(0.5 + (distinct != 0) + 2 * digits + decades / 2 + (distinct < 0) / 8)
        )
        total += min(int(np.count_nonzero(values)), LONGEST_LITERAL) / LONGEST_LITERAL
    return total


def to_digits(values: Floats, digits: int) -> Floats:
    unit = 10 ** (np.floor(np.log10(np.abs(values))) - digits + 1)
    rounded: Floats = np.where(
        np.isfinite(values) & (values != 0), np.round(values / unit) * unit, values
    )
    return rounded


def _changed(leaves: Sequence[Leaf], point: Values, example: Sequence[Floats]) -> Iterator[Values]:
    for digits in DIGITS:
        yield [leaf.rounded(to_digits(x, digits)) for leaf, x in zip(leaves, point, strict=True)]
    yield [
        x if np.array_equal(x, y) else np.zeros_like(x) for x, y in zip(point, example, strict=True)
    ]
    for n, leaf in enumerate(leaves):
        for values in _plainer(point[n], example[n]):
            yield [*point[:n], leaf.rounded(values), *point[n + 1 :]]


def _plainer(values: Floats, given: Floats) -> Iterator[Floats]:
    sizes = np.abs(values)
    yield given
    for value in (0.0, 1.0, values[np.argmax(sizes)], values[np.argmin(sizes)]):
        yield np.full(values.size, value)
    # Towards 1, by a decade and by half the decades.
    decades = np.round(
        np.log10(sizes, where=(sizes > 0) & np.isfinite(sizes), out=np.zeros(sizes.size))
    )
    others: list[Any] = [to_digits(values, digits) for digits in DIGITS]
    others += [
        np.sign(values) * 10**power
        for power in (decades, np.trunc(decades / 2), decades - np.sign(decades))
    ]
    yield from others
    if values.size > LONGEST_LITERAL:
        others, places = [given], np.flatnonzero(values != given)
    else:
        others, places = (
            [np.zeros(values.size), np.ones(values.size), *others],
            np.arange(values.size),
        )
    for parts in (2, MOST_RUNS):
        for run, other in itertools.product(np.array_split(places, parts), others):
            if (values[run] != other[run]).any():
                changed = values.copy()
                changed[run] = other[run]
                yield changed
