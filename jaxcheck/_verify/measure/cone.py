"""A move along which f has a slope beyond a hair, to both sides, that its gradient lacks.

A window under a tie shows to one side only along each coordinate. Beyond it f is a cone of pieces,
and the shortest way from the gradient to their hull leaves the window on both sides. Each move
finds two more pieces (Gilbert, 1966). Moves have a row for each point, with the leaves side by side.
"""

from typing import NamedTuple

import numpy as np

from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Flags, Floats, finite, peak
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.ties import shortest_way
from jaxcheck._verify.measure import hull, kinks, sides
from jaxcheck._verify.measure.directions import coordinates
from jaxcheck._verify.problem import Problem, attempted, remembered, shifted, weighted_value

MOST_MOVES = 8


class Rays(NamedTuple):
    """The function along a move and its opposite.

    Attributes:
        pieces: For each side, the gradient that it leads back to at the point, less the point's.
        gains: How much steeper each is along the move than the gradient says, over what was
            expected. NaN unless f follows both pieces from the point on, with no kink or jump on the way.
    """

    pieces: Floats
    gains: Floats

    @property
    def is_even(self) -> Flags:
        """Whether both sides gain, and so alike that they could not be those of a corner."""
        return np.asarray(self.gains.min(-1) > 2 * windows.STEADY * self.gains.mean(-1))


@remembered
def lacking(problem: Problem) -> Floats:
    """What the gradient lacks of the nearest mixture of the pieces, or zero."""
    leaves, here = range(len(problem.scales)), problem.wide.gradients
    up, down = (kinks.defined(side)[1] for side in sides.beyond(problem))
    peaks = np.stack([peak(np.fmax(abs(up[n]), abs(here[n]))) for n in leaves], -1)
    least = windows.LEAST_TAKEN * np.repeat(peaks, [x.shape[1] for x in here], -1)
    # Curvature cancels in the mean of two opposite sides.
    pieces = finite((np.hstack(up) + np.hstack(down)) / 2 - np.hstack(list(here)))[:, None]
    found, rows, hairs = np.zeros(least.shape), np.arange(len(problem)), _hairs(problem)
    for _ in range(MOST_MOVES):
        pieces = pieces * (np.abs(pieces) > least[rows, None] / CLEAR)
        ways = np.array(list(map(shortest_way, pieces * hairs[rows, None]))) / hairs[rows]
        if not (is_open := (np.abs(ways) > least[rows]).any(-1)).any():
            break
        rows, ways, pieces = rows[is_open], ways[is_open], pieces[is_open]
        both = rays(problem.take(rows), ways)
        # The way is nearly the shortest if neither side gains much less than it promises.
        found[rows] = ways * (both.gains.min(-1, keepdims=True) > 1 - windows.STEADY)
        if not (is_open := both.gains.min(-1) <= 1 - windows.STEADY).any():
            break
        rows, pieces = rows[is_open], np.concatenate([pieces, both.pieces], 1)[is_open]
    return found


def move_for(problem: Problem, lack: Floats) -> Floats:
    """The move that shows it best, in which the fastest coordinate goes two hairs."""
    hairs = _hairs(problem)
    speeds = finite(lack * hairs / peak(lack * hairs)[:, None])
    # A coordinate that stood still could keep a tie, and with it f, inside the window.
    return 2 * hairs * np.where(speeds == 0, 1 / CLEAR, speeds)


def rays(problem: Problem, lack: Floats) -> Rays:
    move, here = move_for(problem, lack), np.hstack(list(problem.wide.gradients))
    expected, pieces = np.vecdot(lack, move), []
    is_straight = expected > 0
    for side in (move, -move):
        (rise, near), (further, far) = (_after(problem, count * side) for count in (1, 2))
        piece = 2 * near - far
        # Between two gradients of one piece, f rises by their mean.
        for change, mean in ((rise, (piece + near) / 2), (further - rise, (near + far) / 2)):
            is_straight &= np.abs(change - np.vecdot(mean, side)) < expected / CLEAR**2
        pieces.append(finite(piece - here))
    gains = np.vecdot(pieces, move) / np.where(is_straight, expected, np.nan)
    return Rays(np.stack(pieces, 1), gains.T)


def _after(problem: Problem, move: Floats) -> tuple[Floats, Floats]:
    """The change in f, and its gradient there."""
    moved = shifted(
        problem, [move[:, hull.columns(problem, n)] for n in range(len(problem.scales))]
    )
    outputs = (attempted(moved) or problem.wide).outputs
    change = weighted_value(problem, list(map(np.subtract, outputs, problem.wide.outputs)))
    return change, np.hstack(kinks.defined(moved)[1])


def _hairs(problem: Problem) -> Floats:
    scales = [coordinates(problem, n).scales for n in range(len(problem.scales))]
    return windows.hair(np.hstack(scales))
