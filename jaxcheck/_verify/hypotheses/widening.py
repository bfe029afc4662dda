"""That widening broke the gradient, which in the user's own dtypes fits the differences."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.arrays import peak
from jaxcheck._numerics.decide import CLEAR, Rank
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import formula
from jaxcheck._verify.measure.finding import Reason


def breaks(inquiry: Inquiry) -> Iterator[Trial]:
    problem, finding, now = inquiry.problem, inquiry.finding, inquiry.finding.comparison
    # A point that we made up is in float64, so it has no native gradient to appeal to.
    if now is None or not problem.excuses_kinks:
        return
    allowed = formula.limit(problem, finding.leaf) * now.slopes.scale
    if (is_gross := peak(np.where(now.wrong, now.gaps, 0)) > CLEAR * allowed).any():
        native = now.directions.along(problem.native.gradients[finding.leaf])
        fits = (np.abs(native - now.slopes.value) <= allowed[:, None]).all(-1) & (allowed > 0)
        unsure = finding.concluding(Rank.INCONCLUSIVE, Reason.BROKEN_BY_WIDENING)
        yield Trial(np.arange(len(problem)), unsure, is_gross & fits)
