"""That a rule's zero stands for a slope which no step shows, as that of a very low ripple."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.decide import CLEAR, Rank
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import noise, pointer
from jaxcheck._verify.measure.finding import Reason
from jaxcheck._verify.problem import gradient_size


def unconfirmed(inquiry: Inquiry) -> Iterator[Trial]:
    """JAX's own rules may be wrong too, so their slope only leaves the leaf in doubt."""
    problem, finding, leaf = inquiry.problem, inquiry.finding, inquiry.finding.leaf
    is_zero = gradient_size(problem, leaf).peak == 0
    if not (problem.doubts_rules and inquiry.rows(Rank.PASS, among=is_zero).size):
        return
    if slope := pointer.rule_free_size(problem, leaf):
        cancelled = noise.alike(problem) / np.minimum(problem.scales[leaf], 1)
        is_steep = slope.peak > CLEAR * np.fmax(finding.outcome.error_bar, cancelled)
        unsure = finding.concluding(Rank.INCONCLUSIVE, Reason.UNSEEN_SLOPE)
        yield Trial(np.arange(len(problem)), unsure, is_zero & is_steep & slope.is_finite)
