"""From a mismatch along a direction to the coordinates that cause it."""

import dataclasses

import numpy as np

from jaxcheck._numerics.arrays import Indices
from jaxcheck._verify import plan
from jaxcheck._verify.measure import differences
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import Problem

# Each round splits the few most suspect ranges into this many parts.
PARTS, RANGES_KEPT = 4, 2
COORDINATES_KEPT = 4
# A range with less than this share of the largest gap is not followed.
NEGLIGIBLE = 1e-3


def suspects(problem: Problem, direction: Directions, length: float) -> Indices:
    """At one point, the coordinates that account for most of the gap along one direction."""
    terms = problem.wide.gradients[direction.leaf][0] * direction.vectors[direction.numbers[0]]
    ranges, kept = [(0, terms.size)], 1 if plan.is_costly(problem.program) else None
    while True:
        edges = [np.unique(np.linspace(a, b, PARTS + 1).astype(int)) for a, b in ranges]
        starts = np.concatenate([edge[:-1] for edge in edges])
        stops = np.concatenate([edge[1:] for edge in edges])
        parts = dataclasses.replace(direction[np.zeros_like(starts)], starts=starts, stops=stops)
        analytic = np.array([terms[a:b].sum() for a, b in zip(starts, stops, strict=True)])
        slopes = differences.by_one_step(problem, parts, np.full(len(parts), length))
        gaps = np.nan_to_num(np.abs(analytic - slopes.value))
        order = np.argsort(-gaps, kind="stable")
        order = order[gaps[order] >= NEGLIGIBLE * gaps.max()][:kept]
        if (stops - starts == 1).all():
            found: Indices = np.sort(starts[order[:COORDINATES_KEPT]])
            return found
        ranges = [(starts[row], stops[row]) for row in order[:RANGES_KEPT]]
