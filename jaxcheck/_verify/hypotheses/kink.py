"""That a gradient on a kink is wrong all the same: beside the kink, or along it."""

from collections.abc import Generator, Iterator

import numpy as np

from jaxcheck._evaluate.program import Branches
from jaxcheck._numerics.arrays import Flags, Indices, finite, norm, peak, relative_errors
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._verify import exceptions
from jaxcheck._verify.exceptions import Distance
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import formula, hidden_kink, hull, kinks, tie_moves
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import Problem


def beside(inquiry: Inquiry) -> Iterator[Trial]:
    """The gradients around a kink excuse the one on it only if they are right themselves."""
    problem, leaf, on_kink = inquiry.problem, inquiry.finding.leaf, _on_kink(inquiry)
    if not on_kink.size:
        return
    unjudged = inquiry.finding.concluding(Rank.INCONCLUSIVE, Reason.KINK_UNJUDGED)
    part = problem.take(on_kink)
    is_right = yield from _at_neighbours(inquiry, on_kink, kinks.neighbours(part, leaf))
    if is_ok(inquiry.finding.ranks[on_kink]).any():
        yield from _at_neighbours(inquiry, on_kink, kinks.tied_neighbours(part, leaf))
    yield Trial(np.arange(len(problem)), unjudged, ~is_right)


def near(inquiry: Inquiry) -> Iterator[Trial]:
    """The same for a kink a few roundings away. Where no solver runs, `other_branch` does it."""
    problem, finding, leaf = inquiry.problem, inquiry.finding, inquiry.finding.leaf
    path = problem.program.paths[leaf]
    if not (path.has_rule and path.solver and problem.excuses_kinks):
        return
    is_far = (finding.ranks == Rank.PASS) & ~exceptions.by_sizes(problem, problem, finding)[1]
    if is_far.any():
        is_far &= ~exceptions.near_kink(Distance.of(problem, problem, finding, is_far)).is_beyond
    if (rows := np.flatnonzero(is_far)).size:
        share = exceptions.nudges_of(problem)[leaf]
        yield from _at_neighbours(inquiry, rows, kinks.neighbours(problem.take(rows), leaf, share))


def _at_neighbours(
    inquiry: Inquiry, on_kink: Indices, neighbours: Iterator[tuple[Indices, Problem]]
) -> Generator[Trial, None, Flags]:
    """The faults beside these rows. Its result is where all the neighbours were judged right."""
    is_seen, is_unsure = np.zeros((2, len(inquiry.problem)), bool)
    for among, neighbour in neighbours:
        other, rows = inquiry.judge(neighbour), on_kink[among]
        is_seen[rows], is_unsure[rows] = True, is_unsure[rows] | ~is_ok(other.ranks)
        is_wrong = other.ranks == Rank.WRONG
        yield Trial(rows, other.concluding(Rank.WRONG, Reason.BESIDE_KINK), is_wrong)
    return is_seen & ~is_unsure


def along(inquiry: Inquiry) -> Iterator[Trial]:
    """Each element may suit some piece, and their sum none. A move that keeps the tie shows it."""
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    if not (rows := _on_kink(inquiry)).size:
        return
    part, has_rule = problem.take(rows), problem.program.paths[leaf].has_rule
    for move, claimed, slope in tie_moves.contradictions(part, has_rule=has_rule):
        finding = inquiry.finding
        if len(problem) > 1:
            finding = Finding.unmeasured(part, leaf, Rank.WRONG, Reason.TIE)
        finding = finding.concluding(Rank.WRONG, Reason.TIE, along_tie=(claimed[0], slope[0]))
        error = relative_errors(claimed, slope, 0)
        yield Trial(rows, finding.having(error=error), hull.involves(problem, leaf, move))


def in_sort(inquiry: Inquiry) -> Iterator[Trial]:
    """Tied values have more orders than the points around can meet, and it may be right for one.

    That is no pass: values that move together may never come in that order.
    """
    problem, finding, leaf = inquiry.problem, inquiry.finding, inquiry.finding.leaf
    path, is_plain = problem.program.paths[leaf], finding.reason in (Reason.NONE, Reason.TIE)
    # With a lead, it is not the gradient that JAX gives for that order.
    if not (path.has_ranks and path.can_hold and is_plain) or finding.lead:
        return
    if not (rows := inquiry.rows(Rank.WRONG, among=kinks.may_tie(problem, leaf))).size:
        return
    held = formula.alone(problem.take(rows).under(branches=Branches.WIDE), leaf)
    if not (is_right := np.isin(np.arange(len(problem)), rows[held.ranks == Rank.PASS])).any():
        return
    # The gradients around must differ from each other about as much as from this one.
    (centre, radius), gradient = kinks.spread(problem, leaf), problem.wide.gradients[leaf]
    least = np.fmax(peak(gradient - centre) / CLEAR, kinks.JUMP * kinks.NEAR * peak(gradient))
    unsure = finding.concluding(Rank.INCONCLUSIVE, Reason.UNMET_ORDER)
    yield Trial(np.arange(len(problem)), unsure, is_right & (peak(finite(radius)) > least))


def _on_kink(inquiry: Inquiry) -> Indices:
    problem, leaf, ranks = inquiry.problem, inquiry.finding.leaf, inquiry.finding.ranks
    if (is_hidden := ranks == Rank.PASS).any():
        is_hidden &= hidden_kink.is_found(problem, leaf)
    return np.flatnonzero((ranks == Rank.NONSMOOTH) | is_hidden)


def mixture(inquiry: Inquiry) -> Iterator[Trial]:
    """It may fit along all such moves, and yet lie outside the convex hull of the pieces."""
    problem, finding, rows = inquiry.problem, inquiry.finding, inquiry.rows(Rank.NONSMOOTH)
    # At a jump the point may have a piece of its own.
    has_jump = finding.comparison is None or np.isinf(finding.comparison.slopes.kink).any()
    if not has_jump:
        way = np.zeros((len(problem), sum(x.coordinates for x in problem.program.leaves)))
        way[rows] = hull.from_wide(problem.take(rows)).to_all
        unsure = finding.concluding(Rank.INCONCLUSIVE, Reason.NO_MIXTURE).having(excess=norm(way))
        yield Trial(np.arange(len(problem)), unsure, hull.involves(problem, finding.leaf, way))


def in_rule(inquiry: Inquiry) -> Iterator[Trial]:
    """A long chain of ties leaves no move to be found, but a rule's own inputs are simply equal."""
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    for rows in inquiry.rows(Rank.NONSMOOTH)[:, None]:
        if tie_moves.reaches_faulty_rule(point := problem.take(rows), leaf):
            yield Trial(
                rows, Finding.unmeasured(point, leaf, Rank.INCONCLUSIVE, Reason.FAULTY_AT_TIE)
            )
