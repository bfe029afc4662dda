"""What a sweep keeps of each point."""

import dataclasses

import numpy as np

from jaxcheck._jaxpr.precision import float_info
from jaxcheck._numerics.arrays import Flags, Floats, Indices, Table, peak
from jaxcheck._numerics.decide import Rank
from jaxcheck._numerics.steps import first_share
from jaxcheck._verify import recourse
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure import differences
from jaxcheck._verify.measure.directions import planned
from jaxcheck._verify.problem import Problem


@dataclasses.dataclass
class Outcomes(Table):
    """Each array has a row for each point.

    Attributes:
        ranks: Of the verdicts, with a column for each leaf.
        gaps: The largest absolute error of each leaf, times the `reach` of its element.
        errors: The largest relative error of each leaf.
        overflows: Whether the true gradient of each leaf is too large for its dtype.
        is_defined: Whether the function's value is finite.
        is_unusual: Whether the compiler may be to blame, which only a plain run can tell.
        is_open: Whether float32 left it to the host's float64.
        is_settled: Whether the point has been judged.
    """

    ranks: Indices
    gaps: Floats
    errors: Floats
    overflows: Flags
    is_defined: Flags
    is_unusual: Flags
    is_open: Flags
    is_settled: Flags

    @classmethod
    def unsettled(cls, points: int, leaves: int) -> "Outcomes":
        return cls(
            ranks=np.full((points, leaves), Rank.PASS),
            gaps=np.full((points, leaves), np.nan),
            errors=np.full((points, leaves), np.nan),
            overflows=np.zeros((points, leaves), bool),
            is_defined=np.ones(points, bool),
            is_unusual=np.zeros(points, bool),
            is_open=np.zeros(points, bool),
            is_settled=np.zeros(points, bool),
        )

    def including(self, examination: Examination, order: int) -> "Outcomes":
        """Each leaf's gravest result, with that of one more derivative at the same points."""
        findings, overflows = examination.findings, self.overflows.copy()
        for finding in findings:
            is_bad = (finding.ranks == Rank.NONFINITE) & examination.is_defined
            if (rows := np.flatnonzero(is_bad)).size:
                part = examination.problem.take(rows)
                overflows[rows, finding.leaf] |= overflows_of(part, finding.leaf)
        is_unusual = (examination.ranks == Rank.IMPRECISE).any(1) | examination.is_erratic
        return Outcomes(
            np.minimum(self.ranks, examination.ranks),
            np.fmax(self.gaps, np.stack([finding.outcome.gap for finding in findings], -1)),
            np.fmax(self.errors, np.stack([finding.outcome.error for finding in findings], -1)),
            overflows,
            self.is_defined & (examination.is_defined | (order > 1)),
            self.is_unusual | is_unusual | examination.is_changed.any(0),
            self.is_open | recourse.is_taken(examination) & examination.is_open,
            np.ones_like(self.is_settled),
        )


def overflows_of(problem: Problem, leaf: int) -> Flags:
    """Whether the true gradient is too large for the leaf's dtype."""
    # A weight below 1 is our own choice, and would bring such a gradient within range.
    problem = problem.weighted(np.where(np.abs(w) < 1, np.sign(w), w) for w in problem.cotangent)
    most = float(float_info(problem.program.leaves[leaf].dtype).max)
    # In float64 nothing is wider, and only the differences can show that a slope is that large.
    directions = planned(problem, leaf)
    everything = directions[directions.starts >= 0]
    lengths = first_share(differences.unit_of(problem, leaf)) * everything.scales
    slopes = differences.by_one_step(problem, everything, lengths).value.reshape(len(problem), -1)
    return np.asarray((peak(problem.wide.gradients[leaf]) > most) | (np.abs(slopes) > most).any(-1))
