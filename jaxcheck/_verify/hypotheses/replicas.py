"""That the gradient which was measured is one device's, and the others hold another."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._evaluate.copies import Copies
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._numerics.budget import limits
from jaxcheck._numerics.decide import Rank
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure.finding import Reason
from jaxcheck._verify.problem import Problem, remembered


def disagree(inquiry: Inquiry) -> Iterator[Trial]:
    finding = inquiry.finding
    # The copies of a true zero are each device's own rounding.
    if not finding.outcome.is_zero.any() and finding.leaf in differing(inquiry.problem):
        yield Trial(np.zeros(1, int), finding.concluding(Rank.WRONG, Reason.REPLICAS))


@remembered
def differing(problem: Problem) -> dict[int, Copies]:
    """The leaves whose copies are further apart than another order of summing could put them."""
    found = problem.program.copies(problem.points, problem.cotangent) if len(problem) == 1 else []
    units = (epsilon(copies.array.dtype) for copies in found)
    return {
        n: copies
        for n, (copies, unit) in enumerate(zip(found, units, strict=True))
        if copies.share > limits(unit).opaque * unit
    }
