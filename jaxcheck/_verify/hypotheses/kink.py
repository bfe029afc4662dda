"""That a gradient on a kink is wrong all the same: beside the kink, or along it."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.arrays import Floats, finite, norm, peak
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import differences, kinks, noise
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import Problem, remembered, shifted, weighted_value

# Up to this many coordinates, every move is considered; beyond, only those of equal coordinates.
MOST_COORDINATES = 4096
# A share of the gradients' size: smooth terms vary by less among the points around.
SMOOTH = 1e-4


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
    gradient, values = (np.hstack(list(x)) for x in (problem.wide.gradients, problem.points.values))
    scales = np.hstack(
        [
            x * 0 + scale[:, None]
            for x, scale in zip(problem.wide.gradients, problem.scales, strict=True)
        ]
    )
    edges, found = np.cumsum([x.coordinates for x in problem.program.leaves])[:-1], []
    share = max(
        kinks.NEAR, *(differences.unit_of(problem, n) ** 0.5 for n in range(len(edges) + 1))
    )
    for move, expected in _moves(problem, gradient, values, scales):
        if not move.any():
            continue
        here, speeds = weighted_value(problem, differences.plain_outputs(problem)), move * scales
        right, left = (
            (weighted_value(moved, differences.plain_outputs(moved)) - here) / step
            for step in (share, -share)
            for moved in [shifted(problem, np.split(speeds, edges, -1), step)]
        )
        claimed = np.vecdot(gradient, speeds)
        slope = claimed + expected
        # Unmoved values cannot be frozen here, so then the differences show only smoothness.
        off = np.abs(right - left) + np.abs(right - slope) * (not problem.variant.frozen)
        is_shown, fastest = CLEAR * off < np.abs(expected), peak(speeds)
        found.append((move * is_shown[:, None], claimed / fastest, slope / fastest))
    return found


def _moves(
    problem: Problem, gradient: Floats, values: Floats, scales: Floats
) -> Iterator[tuple[Floats, Floats]]:
    """Moves along which the gradients around agree with each other, and by how much not with this.

    They are in units of each leaf's scale. The gradients only point; differences judge.
    """
    share = max(kinks.NEAR, *(noise.least_nudge(problem, n) for n in range(len(problem.scales))))
    groups = np.array([np.unique(row, return_inverse=True)[1] for row in values])
    groups += values.shape[1] * np.arange(len(problem))[:, None]
    low, high = np.full((2, values.size), np.nan)
    samples, size = [], norm(gradient * scales)
    for gradients in kinks.around(problem, share):
        change = np.hstack(gradients) - gradient
        sums = np.bincount(groups.ravel(), change.ravel(), values.size)
        low, high, size = (
            np.fmin(low, sums),
            np.fmax(high, sums),
            np.fmax(size, norm(change * scales)),
        )
        samples += [change * scales] * (values.shape[1] <= MOST_COORDINATES)
    # Equal coordinates stay tied if they all move alike.
    gaps = finite(np.where(np.abs(low) > CLEAR * (high - low), low, 0))[groups]
    worst = np.argmax(np.abs(gaps * scales), -1)[:, None]
    gap, scale, group = (np.take_along_axis(x, worst, -1) for x in (gaps, scales, groups))
    is_real = np.abs(gap * scale) > CLEAR * SMOOTH * size[:, None]
    yield (groups == group) * is_real * scale / scales, (gap * scale)[:, 0]
    if samples:
        changes = np.stack(samples, 1)
        is_known = np.isfinite(changes).all(-1, keepdims=True)
        mean = finite(np.sum(changes, 1, where=is_known) / is_known.sum(1))
        _, spreads, axes = np.linalg.svd(np.where(is_known, changes - mean[:, None], 0), False)
        axes *= (spreads > SMOOTH * size[:, None])[..., None]
        rest = mean - np.einsum("pkn,pk->pn", axes, np.einsum("pkn,pn->pk", axes, mean))
        is_real = norm(rest) > CLEAR * SMOOTH * size
        yield np.where(is_real[:, None], rest / norm(rest)[:, None], 0), norm(rest)
