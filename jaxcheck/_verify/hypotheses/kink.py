"""That a gradient on a kink is wrong all the same: beside the kink, or along it."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.arrays import Floats, norm, peak
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.ties import MOST_COORDINATES, Ties
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import differences, kinks, noise
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import Problem, remembered, shifted, weighted_value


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
    yield Trial(np.arange(len(problem)), unjudged, is_unsure | ~is_seen)


def along(inquiry: Inquiry) -> Iterator[Trial]:
    """Each element may suit some piece, and their sum none. A move that keeps the tie shows it."""
    problem, leaf, rows = inquiry.problem, inquiry.finding.leaf, inquiry.rows(Rank.NONSMOOTH)
    edges = np.cumsum([0, *(x.coordinates for x in problem.program.leaves)])
    if edges[-1] > MOST_COORDINATES and not problem.program.paths[leaf].has_rule:
        return
    part = problem.take(rows)
    for move, claimed, slope in _contradictions(part):
        is_involved = norm(move[:, edges[leaf] : edges[leaf + 1]]) > norm(move) / CLEAR
        finding = inquiry.finding
        if len(problem) > 1:
            finding = Finding.unmeasured(part, leaf, Rank.WRONG, Reason.TIE)
        finding = finding.concluding(Rank.WRONG, Reason.TIE, along_tie=(claimed[0], slope[0]))
        yield Trial(rows, finding, is_involved)


@remembered
def _contradictions(problem: Problem) -> list[tuple[Floats, Floats, Floats]]:
    """Moves along which f is smooth, with the slopes claimed and found; zero where those agree."""
    sizes, leaves = [x.coordinates for x in problem.program.leaves], range(len(problem.scales))
    gradient, values = (np.hstack(list(x)) for x in (problem.wide.gradients, problem.points.values))
    scales = np.repeat(np.stack(problem.scales, -1), sizes, -1)
    ties, found = Ties(values, gradient, scales), []
    for around in kinks.around(
        problem, max(kinks.NEAR, *(noise.least_nudge(problem, n) for n in leaves))
    ):
        ties.add(np.hstack(around))
    step = max(kinks.NEAR, *(differences.unit_of(problem, n) ** 0.5 for n in leaves))
    # The gradients around only point, and differences judge.
    for move, lack in (pair for pair in ties.moves() if pair[0].any()):
        speeds = np.split(move * scales, np.cumsum(sizes)[:-1], -1)
        points = shifted(problem, speeds, step), problem, shifted(problem, speeds, -step)
        up, here, down = (weighted_value(x, differences.plain_outputs(x)) for x in points)
        claimed, fastest = np.vecdot(gradient, move * scales), peak(move * scales)
        # Moved points cannot keep stopped values frozen, so then they show only smoothness.
        off = np.abs((up - here) / step - claimed - lack) * (not problem.variant.frozen)
        is_shown = CLEAR * (off + np.abs(up - 2 * here + down) / step) < np.abs(lack)
        found.append((move * is_shown[:, None], claimed / fastest, (claimed + lack) / fastest))
    return found
