"""Whether a gradient is a mixture of those around its point, and not only within their range."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxcheck._numerics.arrays import Floats, Indices, finite, peak
from jaxcheck._numerics.budget import FULL_PRECISION
from jaxcheck._numerics.ties import MOST_COORDINATES, SMOOTH, Ties
from jaxcheck._verify.measure import kinks, noise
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


def from_native(problem: Problem, leaf: int, share: float, least: float) -> Floats:
    """The same from one leaf's native gradient, to the pieces within this share of the point."""
    start = problem.native.gradients[leaf]
    return _way(problem, share, start, columns(problem, leaf), least).to_all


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
