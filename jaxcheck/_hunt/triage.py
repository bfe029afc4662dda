"""Which failures at made-up points are the gradient's fault, and which are only the point's."""

from collections.abc import Callable

import numpy as np

from jaxcheck._engine.outcomes import Outcomes
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.batch import Calls
from jaxcheck._numerics.arrays import Flags, largest, peak, reach
from jaxcheck._numerics.decide import Rank
from jaxcheck._verify.problem import Problem

# Beyond this, even float64 has no fractions: an oscillation looks flat, and x + 1 is x.
NO_FRACTIONS = 2.0**50


class Triage:
    """Judges outcomes against the gradient at the user's own, ordinary point.

    Args:
        loses_fractions: Whether a value inside the function has none at each point, or None.
    """

    def __init__(self, example: Problem, loses_fractions: Callable[[Points], Flags | None]) -> None:
        self._loses_fractions = loses_fractions
        self._example, self._leaves = example, example.program.leaves
        # As `tanh` saturates, rounding takes all of a gradient that no longer matters. An error
        # counts only if it would also take half the digits of the gradient at the example.
        pairs = zip(example.wide.gradients, example.points.values, strict=True)
        effects = np.array([largest(gradient * reach(x)) for gradient, x in pairs])
        self._negligible = np.sqrt([path.unit for path in example.program.paths]) * effects

    def excuse(self, calls: Calls, outcomes: Outcomes) -> None:
        """Make inconclusive the failures that say nothing against the gradient."""
        ranks = outcomes.ranks
        is_coarse = np.max(list(map(peak, calls.points.values)), axis=0) > NO_FRACTIONS
        rows = np.flatnonzero((ranks == Rank.WRONG).any(1) & (calls.example.leaves == self._leaves))
        if rows.size and (inside := self._loses_fractions(calls.points[rows])) is not None:
            is_coarse[rows] |= inside
        is_excused = (
            ((ranks == Rank.IMPRECISE) & (outcomes.gaps <= self._negligible))
            | ((ranks == Rank.NONFINITE) & outcomes.overflows)
            | ((ranks == Rank.WRONG) & is_coarse[:, None])
        )
        ranks[is_excused & ~self._is_given(calls)[:, None]] = Rank.INCONCLUSIVE

    def _is_given(self, calls: Calls) -> Flags:
        if any(calls.points.mapped) or calls.example.leaves != self._leaves:
            return np.zeros(len(calls), bool)
        pairs = zip(calls.points.values, self._example.points.values, strict=True)
        return np.asarray(np.all([(values == given).all(1) for values, given in pairs], axis=0))
