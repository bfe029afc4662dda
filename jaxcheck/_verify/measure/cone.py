"""A slope that f has just beyond the point, to both sides of one move, and its gradient lacks.

A window under a tie shows to one side only along each coordinate. Beyond it f is a cone of pieces,
and the shortest way from the gradient to their hull leaves the window on both sides. Each move
finds two more pieces (Gilbert, 1966). Arrays have a row for each point, and all leaves in it.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Flags, Floats, finite, foremost, norm, peak
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.richardson import FAR_ABOVE_ROUNDING
from jaxcheck._numerics.ties import shortest_way
from jaxcheck._numerics.windows import STEADY
from jaxcheck._verify.measure import differences, hull, kinks, noise, sides
from jaxcheck._verify.measure.directions import coordinates
from jaxcheck._verify.problem import Problem, attempted, remembered, weighted_value

# Shares of a hair. Each is tried only if the one before met a kink or a jump on its way.
SHARES = 0.25 ** np.arange(6)
MOST_MOVES = 8
# A move is halved this many times in search of a dead zone.
HALVINGS = 32


@remembered
def lacking(problem: Problem) -> tuple[Floats, Floats]:
    """What the gradient lacks of the nearest mixture of the pieces, and the move that shows it."""
    lack, move = np.zeros((2, *_hairs(problem).shape))
    rows = np.arange(len(problem))
    for share in SHARES:
        lack[rows], move[rows], is_broken = _search(problem.take(rows), share)
        if not (rows := rows[is_broken]).size:
            break
    for is_other in (_is_plain_kink, _has_dead_zone):
        if (rows := np.flatnonzero(lack.any(-1))).size:
            lack[rows[is_other(problem.take(rows), lack[rows], move[rows])]] = 0
    return lack, move


def _search(problem: Problem, share: float) -> tuple[Floats, Floats, Flags]:
    """The same at one distance, and where f is no cone that far."""
    here, hairs = problem.wide.gradients, share * _hairs(problem)
    up, down = (kinks.defined(sides.hairs_away(problem, n * share))[1] for n in (2, -2))
    peaks = np.stack([peak(np.fmax(abs(x), abs(y))) for x, y in zip(here, up, strict=True)], -1)
    sizes = [x.shape[1] for x in here]
    moves = np.repeat(sides.movers(problem), sizes)
    least = np.where(moves, windows.LEAST_TAKEN * np.repeat(peaks, sizes, -1), np.inf)
    # Curvature cancels in the mean of two opposite sides.
    pieces = finite((np.hstack(up) + np.hstack(down)) / 2 - _gradient(problem))[:, None]
    (lack, move), rows = np.zeros((2, *hairs.shape)), np.arange(len(problem))
    is_broken = np.zeros(len(problem), bool)
    slowest = moves * hairs.shape[1] ** -0.5 / CLEAR
    for number in range(MOST_MOVES):
        pieces = pieces * (np.abs(pieces) > least[rows, None] / CLEAR)
        ways = np.array(list(map(shortest_way, pieces * hairs[rows, None])))
        if not (is_open := (np.abs(ways) > (least * hairs)[rows]).any(-1)).any():
            break
        rows, ways, pieces = rows[is_open], ways[is_open], pieces[is_open]
        # A coordinate that is slow or stands still could keep f inside the window, whose own
        # gradient would then count as a piece. So at first, all that lack anything move as fast.
        aim = ways if number else np.sign(ways)
        speeds = np.where(aim == 0, slowest, aim / norm(aim)[:, None])
        move[rows], ways = speeds * hairs[rows], ways / hairs[rows]
        found, gains = _pieces(problem.take(rows), move[rows], ways)
        is_lacking = (gains[:, None] > 1 - STEADY) & (np.abs(ways) > least[rows])
        lack[rows], is_broken[rows] = ways * is_lacking, np.isnan(gains)
        if not (is_open := gains <= 1 - STEADY).any():
            break
        rows, pieces = rows[is_open], np.concatenate([pieces, found], 1)[is_open]
    return lack, move, is_broken


def _pieces(problem: Problem, move: Floats, way: Floats) -> tuple[Floats, Floats]:
    """The gradients that the two sides lead back to at the point, less the point's own.

    Returns:
        Those, and the share of the way by which both are steeper along the move. It is NaN unless
        f follows them, and they meet at the point.
    """
    here, expected, pieces, readings = _gradient(problem), np.vecdot(way, move), [], []
    for side in (move, -move):
        (rise, near), (further, far) = (_after(problem, count * side) for count in (1, 2))
        piece = 2 * near - far
        pieces.append(finite(piece - here))
        # Between two gradients of one piece, f rises by their mean.
        height = rise - np.vecdot(piece + near, side) / 2
        break_between = further - rise - np.vecdot(near + far, side) / 2
        readings.append([height, abs(break_between), abs(np.vecdot(far - near, side))])
    heights, breaks, bends = np.swapaxes(readings, 0, 1) / expected
    # Off a window's middle, f is level with neither side, but by less than it lacks over the move.
    # A lack that curvature explains may be the slope of that middle. Nearer, it counts for more.
    is_corner = np.ptp(np.vecdot(pieces, move), 0) > STEADY * expected
    is_tied = is_corner | _is_tied(problem, move, way)
    highest = np.where((bends.max(0) < 1) & is_tied, 1, 1 / CLEAR**2)
    is_cone = (bends.max(0) < CLEAR) & (np.abs(heights).max(0) < highest) & (expected > 0)
    is_cone &= np.maximum(breaks.max(0), np.ptp(heights, 0)) < 1 / CLEAR**2
    return np.stack(pieces, 1), np.where(is_cone, np.vecdot(pieces, move).min(0) / expected, np.nan)


def _is_tied(problem: Problem, move: Floats, way: Floats) -> Flags:
    """Whether the foremost coordinate, moved alone, misses its share of the way on some side.

    If it does not, its own steps have told a window from a smooth hole.
    """
    alone = move * foremost(np.ones(move.shape, bool), way * move, 1)
    found = [_after(problem, x)[1] - _gradient(problem) for x in (alone, -alone)]
    return np.asarray(np.vecdot(found, alone).min(0) < (1 - STEADY) * np.vecdot(way, alone))


def _is_plain_kink(problem: Problem, lack: Floats, move: Floats) -> Flags:
    """Whether both sides are as steep from the very start, as they can be on a median."""
    start = move * noise.finest(problem) / peak(move * windows.HAIR / _hairs(problem))[:, None]
    first = np.stack([_after(problem, x * start)[1] - _gradient(problem) for x in (1, -1)], 1)
    later = np.vecdot(_pieces(problem, move, lack)[0] - first, move[:, None])
    return np.asarray(later.max(-1) < np.vecdot(lack, move) / CLEAR)


def _has_dead_zone(problem: Problem, lack: Floats, move: Floats) -> Flags:
    """Whether the lines through the two sides miss each other, alike for several short steps."""
    shares = 0.5 ** np.arange(HALVINGS)
    across = [differences.across(problem, hull.by_leaf(problem, x * move)) for x in shares]
    offsets = sliding_window_view(np.subtract(across[:-1], np.multiply(2, across[1:])), 3, 0)
    # It has cost about its own width of the slope that is lacking.
    least = np.outer(shares[:-3], np.vecdot(lack, move)) / CLEAR**2
    least += FAR_ABOVE_ROUNDING * differences.rounding_of_all(problem)
    return np.asarray((offsets.min(-1) > np.maximum(least, np.ptp(offsets, -1) / STEADY)).any(0))


def _after(problem: Problem, move: Floats) -> tuple[Floats, Floats]:
    """The change in f, and its gradient there."""
    moved = hull.moved(problem, move)
    outputs = (attempted(moved) or problem.wide).outputs
    change = weighted_value(problem, list(map(np.subtract, outputs, problem.wide.outputs)))
    is_finite = np.isfinite(np.hstack(list(problem.wide.gradients)))
    return change, np.where(is_finite, np.hstack(kinks.defined(moved)[1]), 0)


def _gradient(problem: Problem) -> Floats:
    """A leaf whose gradient is not finite has its verdict, and must not spoil the others'."""
    return finite(np.hstack(list(problem.wide.gradients)))


def _hairs(problem: Problem) -> Floats:
    scales = np.hstack([coordinates(problem, n).scales for n in range(len(problem.scales))])
    if not problem.keeps_signs:
        return problem.hair(scales)
    sizes = np.abs(finite(np.hstack(list(problem.points.values))))
    return problem.hair_share * windows.HAIR * np.where(sizes > 0, sizes, scales)
