"""Weights that leave a leaf only a part of its outputs, so that the part is judged on its own."""

import dataclasses
import itertools
import math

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


@remembered
def parts(problem: Problem, outputs: frozenset[int]) -> list[Problem]:
    """Weights for each output alone, and for each of the arrays that an output only stacks."""
    program = problem.program
    if not cotangents.is_random(problem):
        return []
    sizes = np.diff(edges_of(problem, outputs)).tolist()
    if isinstance(program, TracedProgram):
        sizes = [x for n in sorted(outputs) for x in paths.stacked_parts(program.trace.function, n)]
    edges = np.unique(np.cumsum([0, *sizes])).tolist()
    if len(edges) < 3:
        return []
    edges = [*edges[: -1 : math.ceil((len(edges) - 1) / MOST_PARTS)], edges[-1]]
    return [span(problem, outputs, *ends) for ends in itertools.pairwise(edges)]


def edges_of(problem: Problem, outputs: frozenset[int]) -> list[int]:
    """Where each of these outputs starts when they are laid end to end, and where the last ends."""
    return [0, *itertools.accumulate(problem.cotangent[n][0].size for n in sorted(outputs))]


@remembered
def span(problem: Problem, outputs: frozenset[int], start: int, stop: int) -> Problem:
    """Weights for some elements of these outputs, laid end to end."""
    columns = np.arange(edges_of(problem, outputs)[-1])
    factors = np.tile(1.0 * (start <= columns) * (columns < stop), (len(problem), 1))
    alone = scaled(problem, outputs, factors)
    if stop - start > 1:
        return alone
    # A power of two rounds as the 1 of the user's own gradient of that element does.
    return alone.weighted(np.sign(w) * power_of_two(np.abs(w)) for w in alone.cotangent)


def scaled(problem: Problem, outputs: frozenset[int], factors: Floats) -> Problem:
    """Powers of two keep the weights exact in their own dtypes."""
    powers = np.clip(power_of_two(factors), 1 / MOST_WEIGHT, MOST_WEIGHT)
    factors = np.where(factors == 0, 0, powers)
    columns = np.split(factors, edges_of(problem, outputs)[1:-1], -1)
    each = dict(zip(sorted(outputs), columns, strict=True))
    weights = (
        w * each[n].reshape(w.shape) if n in each else w for n, w in enumerate(problem.cotangent)
    )
    return dataclasses.replace(problem.weighted(weights), is_evened=True)
