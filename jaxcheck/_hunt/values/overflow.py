"""Points just short of an overflow, where a gradient is often lost before the value is."""

from collections.abc import Sequence

import numpy as np

from jaxcheck._engine.outcomes import overflows_of
from jaxcheck._evaluate.program import Variant, all_finite, first
from jaxcheck._hunt.values.candidates import Values
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._jaxpr.precision import epsilon, float_info
from jaxcheck._numerics.arrays import Arrays, Floats
from jaxcheck._numerics.budget import limits
from jaxcheck._numerics.crossings import MOST_NARROWINGS, SECTIONS, between
from jaxcheck._verify.problem import Problem

# How far a point lies before the overflow, as a share of its size.
DISTANCES = 1e-4, 1e-3, 1e-2, 1e-1, 0.5
# Each line leads to another overflow, or to the same one by other coordinates.
MOST_LINES = 16
EVALUATIONS_PER_LINE = MOST_NARROWINGS * SECTIONS
# exp magnifies the rounding of a large argument, to as much as this many times the usual limit.
ROUNDING_LIMITS = 2


class Overflows:
    """Searches the lines from the example to points at which the function is not finite.

    It works on the joined coordinates of all leaves.

    Args:
        problem: The function at the example, where it is finite.
    """

    def __init__(self, example: Arguments, problem: Problem) -> None:
        self._example, self._problem = example, problem
        self._given = np.concatenate(first(problem.points.values))
        sizes = [leaf.coordinates for leaf in example.leaves]
        self._edges = np.cumsum(sizes)[:-1]
        self._units = np.repeat([epsilon(leaf.dtype) for leaf in example.leaves], sizes)
        self._least = np.repeat([float(float_info(x.dtype).tiny) for x in example.leaves], sizes)

    def points_before(self, undefined: Sequence[Values], evaluations: int) -> list[Values]:
        """The nearest to each overflow first. The search takes about this many evaluations."""
        tiers: list[list[Floats]] = [[] for _ in DISTANCES]
        headings: set[bytes] = set()
        for far in map(np.concatenate, undefined):
            if evaluations <= 0 or len(headings) == MOST_LINES:
                break
            if (heading := np.sign(far - self._given).tobytes()) in headings:
                continue
            evaluations -= 2
            if self._overflows(far):
                evaluations -= EVALUATIONS_PER_LINE
                headings.add(heading)
                edge = between(self._margins, self._rounded, self._given, far)
                for tier, distance in zip(tiers, DISTANCES, strict=True):
                    point = edge.beside(max(distance, self._units.max()))[1]
                    if np.isfinite(point).all() and not self._is_too_steep(point):
                        tier.append(point)
        return [np.split(point, self._edges) for tier in tiers for point in tier]

    def _overflows(self, point: Floats) -> bool:
        """Whether the point is past an overflow, and not on a pole or outside the domain."""
        # One rounding away from a pole, the value is finite again.
        rounding = np.maximum(self._units * np.abs(point), self._least)
        beside = self._points(point + np.sign(self._given - point) * rounding)
        if not (outputs := self._native(beside)) or all_finite(outputs)[0]:
            return False
        # An overflow inside the function may come out as NaN, but then float64 gives a number.
        return any(np.isinf(y).any() for y in outputs) or self._is_finite_if_wide(beside)

    def _is_too_steep(self, point: Floats) -> bool:
        """Whether the true gradient is too large for its dtype, or rounding may take it there."""
        room = 1 + ROUNDING_LIMITS * limits(self._units.max()).native
        weights = (room * np.where(np.abs(w) < 1, np.sign(w), w) for w in self._problem.cotangent)
        problem = self._problem.moved(self._points(point).values).weighted(weights)
        try:
            return any(overflows_of(problem, n)[0] for n in range(len(self._example.leaves)))
        except Exception:  # The function refuses the point, which the hunt will note.
            return False

    def _margins(self, points: Floats) -> Floats:
        return np.array([1.0 if self._fits(point) else -1.0 for point in points])

    def _fits(self, point: Floats) -> bool:
        """Whether the outputs fit their dtypes, even when multiplied by the cotangent.

        Otherwise a weight above 1, which is our own choice, could make a sound gradient overflow.
        """
        outputs, problem = self._native(self._points(point)), self._problem
        return bool(outputs) and all(
            (np.abs(y) * np.maximum(np.abs(weights), 1) <= float(float_info(leaf.dtype).max)).all()
            for y, weights, leaf in zip(
                outputs, problem.cotangent, problem.program.outputs, strict=True
            )
        )

    def _native(self, point: Points) -> Arrays:
        """The outputs in the user's dtypes, or none if the function refuses the point."""
        try:
            return self._problem.program.native(point, self._problem.cotangent).outputs
        except Exception:
            return []

    def _is_finite_if_wide(self, point: Points) -> bool:
        try:
            run = self._problem.program.wide(point, self._problem.cotangent, Variant())
        except Exception:
            return False
        return bool(all_finite(run.outputs)[0])

    def _points(self, point: Floats) -> Points:
        return self._problem.points.at(self._example.placed(np.split(point[None], self._edges, -1)))

    def _rounded(self, points: Floats) -> Floats:
        pairs = zip(self._example.leaves, np.split(points, self._edges, -1), strict=True)
        return np.concatenate([leaf.rounded(x) for leaf, x in pairs], -1)
