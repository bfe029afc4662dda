"""That the cotangent hid a fault: one that another multiple of it shows, or a faint output's."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.arrays import Flags
from jaxcheck._numerics.decide import Rank
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import cotangents, faint, gaps, noise
from jaxcheck._verify.measure.finding import Reason
from jaxcheck._verify.problem import Problem, gradient_size

LINEAR_RTOL = 1e-9


def not_linear(inquiry: Inquiry) -> Iterator[Trial]:
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    if not cotangents.is_random(problem):
        return
    rows = np.flatnonzero((inquiry.finding.ranks != Rank.WRONG) & ~_is_linear(problem, leaf))
    if rows.size:
        other = inquiry.judge(cotangents.second(problem).take(rows))
        is_wrong = other.ranks == Rank.WRONG
        yield Trial(rows, other.concluding(Rank.WRONG, Reason.NOT_LINEAR), is_wrong)


def drowned(inquiry: Inquiry) -> Iterator[Trial]:
    """An output element that others drown was not measured, so it is given an equal say."""
    is_drowned, evened = faint.evened(inquiry.problem, inquiry.finding.leaf)
    if (rows := inquiry.rows(Rank.PASS, Rank.NONSMOOTH, Rank.INCONCLUSIVE, among=is_drowned)).size:
        yield Trial(rows, inquiry.judge(evened.take(rows)))


def _is_linear(problem: Problem, leaf: int) -> Flags:
    # A GPU may take a sum in another order each time.
    gap, steepest = gaps.second(problem).gaps[leaf], gradient_size(problem, leaf).peak
    is_close = gap.peak <= noise.UNRESOLVED * abs(cotangents.SECOND_WEIGHT) * steepest
    if (is_close & gap.is_finite).all():
        return np.asarray(is_close)
    gradient = problem.wide.gradients[leaf]
    again = cotangents.second(problem).wide.gradients[leaf] / cotangents.SECOND_WEIGHT
    allowed = LINEAR_RTOL * np.abs(gradient) + noise.UNRESOLVED * steepest[:, None]
    return np.asarray(((again == gradient) | (np.abs(again - gradient) <= allowed)).all(-1))
