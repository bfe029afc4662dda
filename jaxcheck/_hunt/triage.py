"""Which failures at made-up points are the gradient's fault, and which are only the point's."""

import numpy as np

from jaxcheck._engine.outcomes import Outcomes
from jaxcheck._inputs.batch import Calls
from jaxcheck._numerics.arrays import Flags, largest, peak, reach
from jaxcheck._numerics.decide import Rank
from jaxcheck._render import text
from jaxcheck._verify.problem import Problem

# Beyond this, even float64 has no fractions: an oscillation looks flat, and x + 1 is x.
NO_FRACTIONS = 2.0**50


class Triage:
    """Judges outcomes against the gradient at the user's own, ordinary point."""

    def __init__(self, example: Problem) -> None:
        self._example = example
        # As `tanh` saturates, rounding takes all of a gradient that no longer matters. An error
        # counts only if it would also take half the digits of the gradient at the example.
        pairs = zip(example.wide.gradients, example.points.values, strict=True)
        effects = np.array([largest(gradient * reach(x)) for gradient, x in pairs])
        self._negligible = np.sqrt([path.unit for path in example.program.paths]) * effects

    def excuse(self, calls: Calls, outcomes: Outcomes) -> None:
        """Make inconclusive the failures that say nothing against the gradient."""
        ranks = outcomes.ranks
        is_coarse = np.max(list(map(peak, calls.points.values)), axis=0) > NO_FRACTIONS
        is_excused = (
            ((ranks == Rank.IMPRECISE) & (outcomes.gaps <= self._negligible))
            | ((ranks == Rank.NONFINITE) & outcomes.overflows)
            | ((ranks == Rank.WRONG) & is_coarse[:, None])
        )
        pairs = zip(calls.points.values, self._example.points.values, strict=True)
        is_given = np.all([(values == given).all(1) for values, given in pairs], axis=0)
        ranks[is_excused & ~is_given[:, None]] = Rank.INCONCLUSIVE

    def kept(self, outcomes: Outcomes) -> tuple[Flags, list[str]]:
        """Which points count, and a note on the rest."""
        is_uncertain = outcomes.is_defined & (outcomes.ranks.min(1) == Rank.INCONCLUSIVE)
        reasons = {
            "f is not finite": ~outcomes.is_defined[1:],
            "the gradient is too large for its dtype, or too faint to judge": is_uncertain[1:],
        }
        counts = [f"{rows.sum():,} where {why}" for why, rows in reasons.items() if rows.any()]
        note = f"Tried {text.count(len(is_uncertain), 'point')}, and left out {'; '.join(counts)}."
        return outcomes.is_defined & ~is_uncertain, [note] if counts else []
