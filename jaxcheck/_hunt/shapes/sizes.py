"""Choosing the shapes that are worth a compilation each."""

import itertools
import math
from collections.abc import Callable, Iterator

from jaxcheck._hunt.shapes.axes import Group, Shapes, Tracer
from jaxcheck._jaxpr import pallas, structure
from jaxcheck._jaxpr.structure import Jaxpr

# Blocks of a kernel are seldom longer than this. One more than two of them is a prime.
USUAL_BLOCK = 128
# The arguments may grow to this many times their size, or to this many elements.
MOST_GROWTH, ALWAYS_SMALL = 4, 2**13
# So many groups are each tried at a size of 1, and so many blocks on either side.
MOST_ONES, MOST_BLOCKS = 4, 2
# Python code that branches on a size is sought at these.
SURVEYED = 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 127, 128, 129
MOST_SURVEYED_EQUATIONS = 8000
# A failing shape is shrunk by at most this many more checks.
MOST_SHRINKS = 14

Sizes = dict[Group, int]


class Planner:
    """Several groups change in each shape, so that few shapes give each group all its sizes.

    Attributes:
        refused: The shapes that f did not take.
    """

    def __init__(self, tracer: Tracer, groups: list[Group], pullback: Jaxpr) -> None:
        self._tracer, self._groups, self._pullback = tracer, groups, pullback
        self._room = max(MOST_GROWTH * _elements(tracer.given), ALWAYS_SMALL)
        self.refused: set[tuple[tuple[int, ...], ...]] = set()

    def plan(self) -> Iterator[Sizes]:
        """The more telling first."""
        wanted = {group: self._sizes(group) for group in self._groups}
        waiting: dict[Group, int] = {}
        # A size of 1 can make the gradient zero, and so would hide what other groups show.
        alone = ({group: 1} for group in self._groups if group.size > 1)
        ones = itertools.islice(filter(self.is_possible, alone), MOST_ONES)
        for turn in itertools.count():
            for group in self._groups:
                if group not in waiting and (size := next(wanted[group], None)):
                    waiting[group] = size
            if not waiting:
                break
            order = list(waiting)
            yield self._together(waiting, order[turn % len(order) :] + order[: turn % len(order)])
            yield from itertools.islice(ones, 1)
        yield from ones

    def is_possible(self, sizes: Sizes, *, counts: bool = True) -> bool:
        shapes = self._tracer.shapes(sizes)
        if _elements(shapes) > self._room or not all(map(math.prod, shapes.values())):
            return False
        if not (is_accepted := self._tracer.accepts(sizes)) and counts:
            self.refused.add(tuple(shapes.values()))
        return is_accepted

    def _together(self, waiting: dict[Group, int], order: list[Group]) -> Sizes:
        """Take as many of the waiting sizes as go together. No two are equal."""
        sizes: Sizes = {}
        for group in order:
            size = waiting[group]
            clashes = (
                size == n or group.places <= x.places or x.places <= group.places
                for x, n in sizes.items()
            )
            if not sizes or (not any(clashes) and self.is_possible(sizes | {group: size})):
                sizes[group] = waiting.pop(group)
        return sizes

    def _sizes(self, group: Group) -> Iterator[int]:
        size, blocks = group.size, self._blocks(group)
        longest = max(USUAL_BLOCK, *blocks)
        choices = [
            [n for n in range(size + 1, 2 * size + 4) if _is_prime(n) and n > 2][:1],
            [2, size // 2],
            # Past two blocks, with a ragged end: the longest that there is room for.
            [*(2 * longest // 2**n + 1 for n in range(5)), 4 * size],
            [3, size // 4],
            [2 * max(blocks), 2 * size],
            *([block + n] for block in blocks for n in (-1, 1)),
            *([n] for n in self._novel(group)),
            [2 * longest // 2**n for n in range(5)],
            [3 * size],
        ]
        seen = {0, 1, size}
        for sizes in choices:
            fresh = (n for n in sizes if n not in seen and self.is_possible({group: n}))
            for n in itertools.islice(fresh, 1):
                seen.add(n)
                yield n

    def _blocks(self, group: Group) -> list[int]:
        """Lengths into which the gradient's program cuts the axis, or else its own length."""
        eqns, size = list(structure.walk(self._pullback)), group.size
        kernels = (x for x in eqns if x.primitive.name in structure.KERNELS)
        inner = {n for x in eqns for var in x.outvars for n in getattr(var.aval, "shape", ())}
        inner -= {n for shape in self._tracer.given.values() for n in shape}
        lengths = inner.union(*map(pallas.block_sizes, kernels))
        blocks = sorted((n for n in lengths if n > 3 and size % n == 0), reverse=True)
        return blocks[:MOST_BLOCKS] or [size]

    def _novel(self, group: Group) -> Iterator[int]:
        """The least sizes at which the gradient has other operations than at the example's."""
        equations = sum(1 for _ in structure.walk(self._pullback))
        count = MOST_SURVEYED_EQUATIONS // (equations * len(self._groups))
        seen = {None, self._tracer.outline(self._tracer.given)}
        for size in SURVEYED[:: math.ceil(len(SURVEYED) / max(count, 1))] if count else ():
            shapes = self._tracer.shapes({group: size})
            if _elements(shapes) <= self._room and (x := self._tracer.outline(shapes)) not in seen:
                seen.add(x)
                yield size


def smallest(sizes: Sizes, still_fails: Callable[[Sizes], bool | None]) -> Sizes:
    """Lower each size in turn. `still_fails` gives None, at no cost, for a refused shape."""
    tries = itertools.count(1)

    def lowered(group: Group, candidates: range) -> int | None:
        """The first of the candidates that f takes, negated if it passes."""
        for n in candidates:
            if (fails := still_fails(sizes | {group: n})) is not None:
                return n if fails else -n
        return None

    for group in sorted(sizes, key=sizes.__getitem__, reverse=True):
        passes, rounds = 0, itertools.count()
        while passes + 1 < sizes[group] and next(tries) <= MOST_SHRINKS:
            # Try the smallest few sizes first, since most faults show there, and then bisect.
            start = passes + 1 if next(rounds) < 3 else (passes + sizes[group]) // 2
            found = lowered(group, range(start, sizes[group])[:USUAL_BLOCK])
            if (
                found := found or lowered(group, range(start - 1, passes, -1)[:USUAL_BLOCK])
            ) is None:
                break
            sizes, passes = (sizes | {group: found}, passes) if found > 0 else (sizes, -found)
    return sizes


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _is_prime(number: int) -> bool:
    return all(number % n for n in range(2, math.isqrt(number) + 1))
