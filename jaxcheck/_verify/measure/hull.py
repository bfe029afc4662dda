"""Whether a gradient is a mixture of those around its point, and not only within their range."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite, norm, peak
from jaxcheck._numerics.budget import FULL_PRECISION
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.ties import MOST_COORDINATES, SMOOTH, Ties
from jaxcheck._verify.measure import formula, kinks, noise
from jaxcheck._verify.problem import Problem, remembered, shifted

# Pieces are sought in up to this many batches of points, unless this share of them finds a new one.
MOST_BATCHES, MANY_PIECES = 8, 0.5


class Way(NamedTuple):
    """To the hull of the pieces that were found, and the same where those are all, or else zero."""

    to_found: Floats
    to_all: Floats


def columns(problem: Problem, leaf: int) -> slice:
    """Those of one leaf, in the gradients of all leaves side by side."""
    edges = np.cumsum([0, *(x.coordinates for x in problem.program.leaves)])
    return slice(edges[leaf], edges[leaf + 1])


def by_leaf(problem: Problem, move: Floats) -> list[Floats]:
    return [move[:, columns(problem, n)] for n in range(len(problem.scales))]


def moved(problem: Problem, move: Floats) -> Problem:
    """The problem after a move of all leaves side by side."""
    return shifted(problem, by_leaf(problem, move))


@remembered
def ties(problem: Problem, share: float) -> Ties:
    sizes = [x.coordinates for x in problem.program.leaves]
    gradient, values = (np.hstack(list(x)) for x in (problem.wide.gradients, problem.points.values))
    scales = np.repeat(np.stack(problem.scales, -1), sizes, -1)
    found = Ties(values, gradient, scales, _most_kinked(problem))
    for batch in 0, *kinks.further_batches(problem):
        # A move seems to keep the tie for as long as no piece that it parts from has been met.
        if batch and not any(move.any() for move, _ in found.moves()):
            break
        for nearby in _around(problem, share, batch):
            found.add(nearby)
    return found


def _most_kinked(problem: Problem) -> Indices:
    """All the coordinates, or as many as can be kept of those whose gradient jumps the most."""
    if (count := sum(x.coordinates for x in problem.program.leaves)) <= MOST_COORDINATES:
        return np.tile(np.arange(count), (len(problem), 1))
    radii = [finite(kinks.spread(problem, n).radius) for n in range(len(problem.scales))]
    pairs = zip(radii, problem.wide.gradients, strict=True)
    # Each leaf is ranked on its own scale, since a tie may join a steep one to a faint one.
    shares = finite(np.hstack([x / np.fmax(peak(x), SMOOTH * peak(g))[:, None] for x, g in pairs]))
    return np.argpartition(shares, -MOST_COORDINATES)[:, -MOST_COORDINATES:]


@remembered
def from_wide(problem: Problem) -> Way:
    """The way to the hull from the wide gradients of all the leaves."""
    start = ties(problem, kinks.NEAR).gradient
    return _way(problem, kinks.NEAR, start, slice(None), FULL_PRECISION.native)


def excludes_native(problem: Problem, leaf: int, share: float) -> Flags:
    """Whether a leaf's native gradient is outside the hull of the pieces within this share.

    Each leaf may suit some piece, and all together none. But a steep one dwarfs the others, so the
    leaf is tried alone too.
    """
    start, least = problem.native.gradients[leaf], formula.limit(problem, leaf)
    is_outside = _way(problem, share, start, columns(problem, leaf), least).to_all.any(-1)
    if len(problem.scales) > 1 and not is_outside.all():
        is_outside |= involves(problem, leaf, _from_native(problem, share))
    return np.asarray(is_outside)


@remembered
def _from_native(problem: Problem, share: float) -> Floats:
    least = max(formula.limit(problem, n) for n in range(len(problem.scales)))
    start = np.hstack(list(problem.native.gradients))
    return _way(problem, share, start, slice(None), least).to_all


def involves(problem: Problem, leaf: int, move: Floats) -> Flags:
    """Whether a fair part of a move of all leaves is in this one."""
    return np.asarray(norm(move[:, columns(problem, leaf)]) > norm(move) / CLEAR)


def _way(problem: Problem, share: float, start: Floats, part: slice, least: float) -> Way:
    further: list[Floats] = []
    for batch in range(1, MOST_BATCHES + 1):
        ways, unseen = ties(problem, share).beyond_hull(start, part, least, further)
        if batch == MOST_BATCHES or not ((unseen > 0) & (unseen < MANY_PIECES)).any():
            break
        further += map(
            ties(problem, share).change, _around(problem, share, kinks.FURTHER_BATCHES + batch)
        )
    return Way(ways, np.where(unseen[:, None] == 0, ways, 0))


def _around(problem: Problem, share: float, batch: int) -> Iterator[Floats]:
    least = (noise.least_nudge(problem, n) for n in range(len(problem.scales)))
    return map(np.hstack, kinks.around(problem, max(share, *least), batch))
