"""That widening broke the gradient, which in the user's own dtypes fits the differences."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.arrays import peak
from jaxcheck._numerics.decide import CLEAR, Rank
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import formula
from jaxcheck._verify.measure.finding import Reason
from jaxcheck._verify.problem import users_runs


def breaks(inquiry: Inquiry) -> Iterator[Trial]:
    problem, finding, now = inquiry.problem, inquiry.finding, inquiry.finding.comparison
    # A point that we made up is in float64, so it has no native gradient to appeal to.
    if now is None or not problem.excuses_kinks:
        return
    gap = peak(np.where(now.wrong | (finding.ranks == Rank.IMPRECISE)[:, None], now.gaps, 0))
    # A zero slope has no size, so the user's error is measured beside that of the wide gradient.
    sizes = np.where(finding.ranks == Rank.IMPRECISE, gap, gap / CLEAR)
    sizes = np.where(now.slopes.scale > 0, now.slopes.scale, sizes)
    allowed = formula.limit(problem, finding.leaf) * sizes
    if (is_gross := gap > CLEAR * allowed).any():
        own = np.array([now.directions.read(x.native.gradients) for x in users_runs(problem)])
        fits = (np.abs(own - now.slopes.value) <= allowed[:, None]).all((0, -1)) & (allowed > 0)
        unsure = finding.concluding(Rank.INCONCLUSIVE, Reason.BROKEN_BY_WIDENING)
        yield Trial(np.arange(len(problem)), unsure, is_gross & fits)
