"""Weights that leave a leaf only a part of its outputs, so that the part is judged on its own."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr import paths
from jaxcheck._numerics.arrays import Floats, power_of_two
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.problem import Problem, remembered

# Beyond this many parts, neighbours are taken together.
MOST_PARTS = 32
# The most that one element's weight is raised or lowered.
MOST_WEIGHT = 2.0**80
# An output or an axis of up to this many elements may list quantities, such as the terms of a loss.
FEW_ELEMENTS = 32


class Span(NamedTuple):
    """Some elements of outputs that are laid end to end: the first `width` of each `period`."""

    start: int
    stop: int
    width: int = 1
    period: int = 1

    @property
    def is_single(self) -> bool:
        return self.stop - self.start == 1


@remembered
def parts(problem: Problem, outputs: frozenset[int]) -> list[Problem]:
    """Weights for each output alone, and for each of the arrays that an output only stacks."""
    program = problem.program
    if not cotangents.is_random(problem):
        return []
    edges = edges_of(problem, outputs)
    if isinstance(program, TracedProgram):
        starts = zip(sorted(outputs), edges, strict=False)
        edges += [first + x for n, first in starts for x in paths.seams(program.trace.function, n)]
    edges = sorted(set(edges))
    if len(edges) < 3:
        return []
    edges = [*edges[: -1 : math.ceil((len(edges) - 1) / MOST_PARTS)], edges[-1]]
    return [alone(problem, outputs, Span(*ends)) for ends in itertools.pairwise(edges)]


@remembered
def quantities(problem: Problem, outputs: frozenset[int]) -> list[Span]:
    """Each element of a small output, and each slice along a short axis of a larger one."""
    spans, ends = [], itertools.pairwise(edges_of(problem, outputs))
    for n, (first, end) in zip(sorted(outputs), ends, strict=True):
        for outer, size, inner in _short_axes(problem.cotangent[n].shape[1:]):
            starts = range(first, first + size * inner, inner)
            spans += [
                Span(x, x + inner) if outer == 1 else Span(x, end, inner, size * inner)
                for x in starts
            ]
    return spans


def peaks(problem: Problem, outputs: frozenset[int], columns: Floats) -> Floats:
    """The largest in each of those, from a column for each element."""
    arrays = np.split(columns, edges_of(problem, outputs)[1:-1], -1)
    found = (
        array.reshape(len(array), *sizes).max((1, 3))
        for n, array in zip(sorted(outputs), arrays, strict=True)
        for sizes in _short_axes(problem.cotangent[n].shape[1:])
    )
    return np.hstack(list(found))


def _short_axes(shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """The length of each, between the numbers of elements on the axes before and after it."""
    if math.prod(shape) <= FEW_ELEMENTS:
        return [(1, math.prod(shape), 1)]
    axes = (n for n, size in enumerate(shape) if 1 < size <= FEW_ELEMENTS)
    return [(math.prod(shape[:n]), shape[n], math.prod(shape[n + 1 :])) for n in axes]


def edges_of(problem: Problem, outputs: frozenset[int]) -> list[int]:
    """Where each of these outputs starts when they are laid end to end, and where the last ends."""
    return [0, *itertools.accumulate(problem.cotangent[n][0].size for n in sorted(outputs))]


@remembered
def alone(problem: Problem, outputs: frozenset[int], span: Span) -> Problem:
    """Weights for these elements only."""
    places = np.arange(edges_of(problem, outputs)[-1]) - span.start
    is_in = (places >= 0) & (places < span.stop - span.start) & (places % span.period < span.width)
    part = scaled(problem, outputs, np.tile(1.0 * is_in, (len(problem), 1)))
    if not span.is_single:
        return part
    # A power of two rounds as the 1 of the user's own gradient of that element does.
    return part.weighted(np.sign(w) * power_of_two(np.abs(w)) for w in part.cotangent)


def scaled(problem: Problem, outputs: frozenset[int], factors: Floats) -> Problem:
    """Powers of two keep the weights exact in their own dtypes.

    Other outputs get none, since they would drown these in a move of all the leaves.
    """
    powers = np.clip(power_of_two(factors), 1 / MOST_WEIGHT, MOST_WEIGHT)
    factors = np.where(factors == 0, 0, powers)
    columns = np.split(factors, edges_of(problem, outputs)[1:-1], -1)
    each = dict(zip(sorted(outputs), columns, strict=True))
    weights = (
        w * each[n].reshape(w.shape) if n in each else 0 * w
        for n, w in enumerate(problem.cotangent)
    )
    return dataclasses.replace(problem.weighted(weights), is_evened=True)
