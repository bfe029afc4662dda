"""That a rule's zero stands for a slope which no step shows, as that of a very low ripple."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.decide import Rank
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure.finding import Reason


def unconfirmed(inquiry: Inquiry) -> Iterator[Trial]:
    """JAX's own rules may be wrong too, so their slope only leaves the leaf in doubt."""
    unsure = inquiry.finding.concluding(Rank.INCONCLUSIVE, Reason.UNSEEN_SLOPE)
    yield Trial(np.arange(len(inquiry.problem)), unsure, unsure.outcome.is_denied)
