"""Whether a gradient is a mixture of those around its point, and not only within their range."""

import copy

import numpy as np

from jaxcheck._numerics.arrays import Floats
from jaxcheck._numerics.ties import Ties
from jaxcheck._verify.measure import kinks, noise
from jaxcheck._verify.problem import Problem, remembered

# Pieces are sought in up to this many batches of points, unless this share of them finds a new one.
MOST_BATCHES, MANY_PIECES = 8, 0.5


def columns(problem: Problem, leaf: int) -> slice:
    """Those of one leaf, in the gradients of all leaves side by side."""
    edges = np.cumsum([0, *(x.coordinates for x in problem.program.leaves)])
    return slice(edges[leaf], edges[leaf + 1])


@remembered
def ties(problem: Problem, share: float) -> Ties:
    sizes = [x.coordinates for x in problem.program.leaves]
    gradient, values = (np.hstack(list(x)) for x in (problem.wide.gradients, problem.points.values))
    found = Ties(values, gradient, np.repeat(np.stack(problem.scales, -1), sizes, -1))
    _look_around(problem, found, share, 0)
    return found


@remembered
def way(problem: Problem, least: float, share: float = kinks.NEAR, leaf: int = -1) -> Floats:
    """The way to the hull where the pieces are so few that all can be found, and else zero.

    Args:
        least: A way that is shorter than this share of the gradients counts as none.
        share: How far the points around may lie.
        leaf: The one whose native gradient it starts from; by default, all the wide ones.
    """
    found = copy.deepcopy(ties(problem, share))
    part = slice(None) if leaf < 0 else columns(problem, leaf)
    start = found.gradient if leaf < 0 else problem.native.gradients[leaf]
    for batch in range(1, MOST_BATCHES + 1):
        ways, unseen = found.beyond_hull(start, part, least)
        if batch == MOST_BATCHES or not ((unseen > 0) & (unseen < MANY_PIECES)).any():
            break
        _look_around(problem, found, share, batch)
    return np.where(unseen[:, None] == 0, ways, 0)


def _look_around(problem: Problem, found: Ties, share: float, batch: int) -> None:
    least = (noise.least_nudge(problem, n) for n in range(len(problem.scales)))
    for around in kinks.around(problem, max(share, *least), batch):
        found.add(np.hstack(around))
