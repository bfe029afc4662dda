"""That the cotangent hid a fault: one that another multiple of it shows, or a faint output's.

Or that what came back is no function of the cotangent that a gradient could be.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.arrays import Flags
from jaxcheck._numerics.decide import Rank, is_ok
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
    """An element of the output that others hide was not measured, so it is given an equal say."""
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    if not faint.may_drown(problem, leaf):
        return
    is_drowned, evened = faint.evened(problem, leaf)
    yield from _reweighted(inquiry, evened, is_drowned, False)
    # One element's kink excuses another's fault, and no nudge shows what a guard has taken.
    is_masked = is_drowned & problem.program.paths[leaf].has_guards
    is_masked |= (inquiry.finding.ranks == Rank.NONSMOOTH) | bool(inquiry.finding.guards)
    elements = faint.elements(problem, leaf, are_all_wanted=any(is_masked))
    for alone, is_faint, usual, _ in (x for x in elements if x.is_single):
        # A nudge may misjudge how much an element responds, so the faintest are judged alone too.
        is_lone = is_faint & (usual == 0)
        is_open = (is_masked | is_lone) & (inquiry.finding.ranks >= Rank.INCONCLUSIVE)
        yield from _reweighted(inquiry, alone, is_lone & problem.is_widened(leaf), is_open)


def _reweighted(
    inquiry: Inquiry, weighted: Problem, is_faint: Flags, is_masked: Flags | bool
) -> Iterator[Trial]:
    """Any objection counts for a faint element, and for one that is only masked, a fault."""
    rows = inquiry.rows(Rank.PASS, Rank.NONSMOOTH, Rank.INCONCLUSIVE, among=is_faint | is_masked)
    if not rows.size:
        return
    own, other = inquiry.finding, inquiry.judge(weighted.take(rows))
    yield Trial(
        rows, other, np.where(is_faint[rows], ~is_ok(other.ranks), other.ranks == Rank.WRONG)
    )
    # The rule may be right for the solution of a loop that stops too soon for a faint element.
    # The gate must then see how far that solution is from the function as written.
    if (has_drifted := is_faint[rows] & is_ok(other.ranks) & ~np.isnan(other.outcome.drift)).any():
        solved = dataclasses.replace(
            own, outcome=own.outcome[rows], converged=own.converged or other.converged
        )
        drift = np.fmax(solved.outcome.drift, other.outcome.drift)
        yield Trial(rows, solved.having(drift=drift), has_drifted & is_ok(solved.ranks))


def state(inquiry: Inquiry) -> Iterator[Trial]:
    """That a rule returns new state in place of a gradient, such as a cotangent's norm.

    Cap: f has no slope in the leaf, and what is returned is not linear in the cotangent.
    """
    problem, finding, now = inquiry.problem, inquiry.finding, inquiry.finding.comparison
    if now is None or not problem.program.derivative.is_autodiff:
        return
    is_flat = (np.abs(now.slopes.value) <= now.budget.total).all(-1) & ~now.on_kink.any(-1)
    if is_flat.any():
        unsure = finding.concluding(Rank.INCONCLUSIVE, Reason.STATE)
        yield Trial(np.arange(len(problem)), unsure, is_flat & ~_is_linear(problem, finding.leaf))


def _is_linear(problem: Problem, leaf: int) -> Flags:
    # The two runs need not agree exactly, since a GPU may sum in another order each time.
    gap, steepest = gaps.second(problem).gaps[leaf], gradient_size(problem, leaf).peak
    is_close = gap.peak <= noise.alike(problem) * abs(cotangents.SECOND_WEIGHT) * steepest
    if (is_close & gap.is_finite).all():
        return np.asarray(is_close)
    gradient = problem.wide.gradients[leaf]
    again = cotangents.second(problem).wide.gradients[leaf] / cotangents.SECOND_WEIGHT
    allowed = LINEAR_RTOL * np.abs(gradient) + noise.alike(problem) * steepest[:, None]
    return np.asarray(((again == gradient) | (np.abs(again - gradient) <= allowed)).all(-1))
