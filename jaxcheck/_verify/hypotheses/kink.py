"""That a gradient on a kink is wrong all the same: beside the kink, or along it."""

import copy
from collections.abc import Iterator

import numpy as np

from jaxcheck._evaluate.program import weighted_sizes
from jaxcheck._numerics.arrays import Flags, Floats, norm, peak, relative_errors
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.ties import MOST_COORDINATES, Ties
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import differences, kinks, noise
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import Problem, remembered, shifted, weighted_value

# Pieces are sought in up to this many batches of points, unless this share of them finds a new one.
MOST_BATCHES, MANY_PIECES = 8, 0.5


def beside(inquiry: Inquiry) -> Iterator[Trial]:
    """The gradients around a kink excuse the one on it only if they are right themselves."""
    problem, leaf, on_kink = inquiry.problem, inquiry.finding.leaf, inquiry.rows(Rank.NONSMOOTH)
    unjudged = inquiry.finding.concluding(Rank.INCONCLUSIVE, Reason.KINK_UNJUDGED)
    is_seen, is_unsure = np.zeros((2, len(problem)), bool)
    for near, neighbours in kinks.neighbours(problem.take(on_kink), leaf):
        other, rows = inquiry.judge(neighbours), on_kink[near]
        is_seen[rows], is_unsure[rows] = True, is_unsure[rows] | ~is_ok(other.ranks)
        is_wrong = other.ranks == Rank.WRONG
        yield Trial(rows, other.concluding(Rank.WRONG, Reason.BESIDE_KINK), is_wrong)
    near, tied = kinks.tied_neighbours(problem.take(on_kink), leaf)
    if near.size and inquiry.rows(Rank.NONSMOOTH).size:
        other = inquiry.judge(tied)
        is_wrong = other.ranks == Rank.WRONG
        yield Trial(on_kink[near], other.concluding(Rank.WRONG, Reason.BESIDE_KINK), is_wrong)
    yield Trial(np.arange(len(problem)), unjudged, is_unsure | ~is_seen)


def along(inquiry: Inquiry) -> Iterator[Trial]:
    """Each element may suit some piece, and their sum none. A move that keeps the tie shows it."""
    problem, leaf, rows = inquiry.problem, inquiry.finding.leaf, inquiry.rows(Rank.NONSMOOTH)
    if not (_is_small(problem) or problem.program.paths[leaf].has_rule):
        return
    part = problem.take(rows)
    for move, claimed, slope in _contradictions(part):
        finding = inquiry.finding
        if len(problem) > 1:
            finding = Finding.unmeasured(part, leaf, Rank.WRONG, Reason.TIE)
        finding = finding.concluding(Rank.WRONG, Reason.TIE, along_tie=(claimed[0], slope[0]))
        error = relative_errors(claimed, slope, 0)
        yield Trial(rows, finding.having(error=error), _is_involved(problem, leaf, move))


def mixture(inquiry: Inquiry) -> Iterator[Trial]:
    """It may fit along all such moves, and yet lie outside the convex hull of the pieces."""
    problem, finding, rows = inquiry.problem, inquiry.finding, inquiry.rows(Rank.NONSMOOTH)
    # At a jump the point may have a piece of its own.
    has_jump = finding.comparison is None or np.isinf(finding.comparison.slopes.kink).any()
    if _is_small(problem) and not has_jump:
        is_outside = _is_involved(problem, finding.leaf, _beyond_hull(problem.take(rows)))
        unsure = finding.concluding(Rank.INCONCLUSIVE, Reason.NO_MIXTURE)
        everything = np.arange(len(problem))
        yield Trial(everything, unsure, np.isin(everything, rows[is_outside]))


def _is_small(problem: Problem) -> bool:
    return sum(x.coordinates for x in problem.program.leaves) <= MOST_COORDINATES


def _is_involved(problem: Problem, leaf: int, move: Floats) -> Flags:
    edges = np.cumsum([0, *(x.coordinates for x in problem.program.leaves)])
    return np.asarray(norm(move[:, edges[leaf] : edges[leaf + 1]]) > norm(move) / CLEAR)


@remembered
def _beyond_hull(problem: Problem) -> Floats:
    """The way to the hull where the pieces are so few that all can be found, and else zero."""
    ties = copy.deepcopy(_ties(problem))
    for batch in range(1, MOST_BATCHES + 1):
        ways, unseen = ties.beyond_hull()
        if batch == MOST_BATCHES or not ((unseen > 0) & (unseen < MANY_PIECES)).any():
            break
        _look_around(problem, ties, batch)
    return np.where(unseen[:, None] == 0, ways, 0)


@remembered
def _ties(problem: Problem) -> Ties:
    sizes = [x.coordinates for x in problem.program.leaves]
    gradient, values = (np.hstack(list(x)) for x in (problem.wide.gradients, problem.points.values))
    ties = Ties(values, gradient, np.repeat(np.stack(problem.scales, -1), sizes, -1))
    _look_around(problem, ties, 0)
    return ties


def _look_around(problem: Problem, ties: Ties, batch: int) -> None:
    least = (noise.least_nudge(problem, n) for n in range(len(problem.scales)))
    for around in kinks.around(problem, max(kinks.NEAR, *least), batch):
        ties.add(np.hstack(around))


@remembered
def _contradictions(problem: Problem) -> list[tuple[Floats, Floats, Floats]]:
    """Moves along which f is smooth, with the slopes claimed and found; zero where those agree."""
    sizes, leaves = [x.coordinates for x in problem.program.leaves], range(len(problem.scales))
    ties, found = _ties(problem), []
    gradient, scales = ties.gradient, ties.scales
    step = max(kinks.NEAR, *(differences.unit_of(problem, n) ** 0.5 for n in leaves))
    here = differences.plain_outputs(problem)
    # The nearby gradients may be wrong too, so they only choose moves for the differences to test.
    for move, lack in (pair for pair in ties.moves() if pair[0].any()):
        speeds = np.split(move * scales, np.cumsum(sizes)[:-1], -1)
        sides = [differences.plain_outputs(shifted(problem, speeds, x)) for x in (step, -step)]
        up, down = (weighted_value(problem, list(map(np.subtract, y, here))) for y in sides)
        claimed, fastest = np.vecdot(gradient, move * scales), peak(move * scales)
        # Moved points cannot keep stopped values frozen, so then they show only smoothness.
        off = np.abs(up / step - claimed - lack) * (not problem.variant.frozen)
        moved = [y * (y != z) for y, z in zip(here, sides[0], strict=True)]
        own, whole = (weighted_sizes(problem.cotangent, y).sum(0) for y in (moved, here))
        rounding = DOUBLE_EPSILON * np.where(own > 0, own, whole)
        is_shown = CLEAR * (off + (np.abs(up + down) + rounding) / step) < np.abs(lack)
        found.append((move * is_shown[:, None], claimed / fastest, (claimed + lack) / fastest))
    return found
