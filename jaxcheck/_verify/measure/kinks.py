"""The gradients around a point at which the function has no derivative.

On a kink a gradient must lie within their spread. One coordinate's one-sided slopes would be too
strict a test: for a relu layer with zero weights, 0 is the gradient of a piece that no coordinate
leads into.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._evaluate.program import Branches, all_finite
from jaxcheck._inputs.trees import Leaf
from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite, foremost, peak, unbounded
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FORMULA_RTOL, PROOF
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.draws import Purpose
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._verify.measure import differences, noise
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import Problem, attempted, nudged, remembered, shifted, shifts

# Shares of each coordinate. The first is so near that a smooth term hardly varies. The second is
# clear of a kink and of noise that grows towards it, yet in the same regime.
NEAR, CLEAR_OF_KINK = 1e-6, 1e-3
# Narrow differences need this many roundings of room beside a kink, up to this share.
ROOM, FARTHEST = 3e4, 0.2
# Opposite pairs of points. The spread that so few have missed is estimated as this many times
# what the extremes exceed the standard deviation by, which is nothing for a simple corner.
PAIRS, UNSEEN_SPREAD = 16, 5
# Leaves move by amounts this far apart, so that each is sometimes the one that picks the piece.
# Where those points miss the gradient, up to this many more batches do the same with elements.
DECADES, FURTHER_BATCHES = 2, 3
# A gradient jumps if a nudge changes it by this many times the nudge, relative to its size.
JUMP = 1e3
# A large model is looked into for a tie of up to this many equal elements.
MOST_TIES = 32
SHORT_STEPS = 1e-8, 1e-11


class Spread(NamedTuple):
    """For each element, the interval that the gradients around the point fill."""

    centre: Floats
    radius: Floats


def spread(problem: Problem, leaf: int, share: float = NEAR) -> Spread:
    return _spreads(problem, max(share, noise.least_nudge(problem, leaf)))[leaf]


def around(problem: Problem, share: float, batch: int = 0) -> Iterator[list[Floats]]:
    """The gradients at points around, NaN outside the function's domain."""
    rng, leaves = problem.rng(Purpose.SPREAD, batch), range(len(problem.scales))
    # Narrower arithmetic would swallow the shortest moves, and so keep a part of the tie.
    has_room = all(noise.least_nudge(problem, n) < noise.UNRESOLVED for n in leaves)
    decades = 2 * DECADES if batch > 1 and has_room else DECADES
    for pair in range(PAIRS):
        moves = [
            move * 10 ** rng.uniform(-decades, 0, move.shape[-1] if batch else None)
            for move in shifts(problem, share, rng)
        ]
        moves = moves if pair % 4 else _inward(problem, moves)
        if pair == PAIRS - 1 and not batch:
            moves = _by_position(problem, share, rng)
        for sign in (1, -1):
            yield defined(shifted(problem, moves, sign))[1]


def _by_position(problem: Problem, share: float, rng: np.random.Generator) -> list[Floats]:
    """A sort breaks ties by position. Among many, no random move would meet that piece.

    They rise unevenly and through all leaves: a move that kept a tie would let the gradient on it
    vouch for itself.
    """
    counts = [x.coordinates for x in problem.program.leaves]
    ramp = np.cumsum(rng.uniform(0.5, 1.5, sum(counts)))
    parts = np.split(share * (1 + ramp / ramp[-1]) / 2, np.cumsum(counts)[:-1])
    return list(map(np.multiply, parts, _sizes(problem)))


@remembered
def _spreads(problem: Problem, share: float) -> list[Spread]:
    bases = problem.wide.gradients
    # The lowest, the highest, the number, the sum and the sum of squares, about the base.
    tallies = [[np.full_like(g, x) for x in (np.nan, np.nan, 0, 0, 0)] for g in bases]
    for gradients in around(problem, share):
        for (low, high, *sums), gradient, base in zip(tallies, gradients, bases, strict=True):
            change = gradient - base
            np.fmin(low, change, out=low)
            np.fmax(high, change, out=high)
            for power, total in enumerate(sums):
                total += np.where(np.isfinite(change), change**power, 0)
    spreads = []
    for (low, high, count, total, squares), base in zip(tallies, bases, strict=True):
        deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        radius = (high - low) / 2 + UNSEEN_SPREAD * np.maximum((high - low) / 2 - deviation, 0)
        # If no nearby gradient is finite, the spread is unbounded, and `kink.beside` objects.
        centre = base + np.nan_to_num((low + high) / 2)
        spreads.append(Spread(centre, unbounded(radius)))
    for batch in further_batches(problem):
        if not any(map(_misses, spreads, bases)):
            break
        for gradients in around(problem, share, batch):
            spreads = list(map(_including, spreads, gradients))
    return spreads


def further_batches(problem: Problem) -> range:
    """Where tied operands have unlike factors, like moves of their elements miss some pieces."""
    return range(1, 1 + FURTHER_BATCHES * (not problem.program.is_large))


def _misses(near: Spread, gradient: Floats) -> bool:
    excess = np.abs(gradient - near.centre) - near.radius
    return bool((excess > JUMP * NEAR * np.abs(gradient)).any())


def _including(near: Spread, gradient: Floats) -> Spread:
    beyond = np.fmax(np.abs(gradient - near.centre) - near.radius, 0) / 2
    return Spread(near.centre + np.copysign(beyond, gradient - near.centre), near.radius + beyond)


def excuse(problem: Problem, directions: Directions, slopes: Slopes) -> Floats:
    """How far from the measured slopes a gradient may lie, for a list of kinked directions.

    A cusp or a jump has no slope, so there `slopes` is given the centre of the spread.
    """
    near = spread(problem, directions.leaf)
    centre, radius = directions.along(near.centre), directions.bound(near.radius)
    is_jump = np.isinf(slopes.kink)
    if not directions.vectors:
        far = directions.along(spread(problem, directions.leaf, CLEAR_OF_KINK).radius)
        radius = np.where(is_jump, radius, np.minimum(radius, far))
    slopes.value[is_jump], slopes.error[is_jump] = centre[is_jump], 0
    allowed = radius + np.fmin(np.abs(centre - slopes.value), radius)
    gaps = np.abs(directions.along(problem.wide.gradients[directions.leaf]) - slopes.value)
    if (is_open := is_jump & (gaps > allowed)).any():
        is_open[is_open] = ~_is_rounded_limit(problem, directions[is_open])
    if is_open.any():
        # A guard gives the point a piece of its own, whose slope no neighbour has.
        own = _to_own_piece(problem, directions[is_open], centre[is_open])
        allowed[is_open] = np.fmax(allowed[is_open], own)
    return np.maximum(allowed, np.finfo(float).tiny)


def _is_rounded_limit(problem: Problem, directions: Directions) -> Flags:
    """Whether the jump is only the rounding of a constant that was patched in as the limit."""
    up, down, sizes = differences.measure(
        problem, directions, np.outer(directions.scales, SHORT_STEPS)
    )
    unit = problem.program.paths[directions.leaf].unit
    return np.asarray((np.maximum(np.abs(up), np.abs(down)) <= unit * sizes).any(-1))


def _to_own_piece(problem: Problem, directions: Directions, centre: Floats) -> Floats:
    if not problem.program.paths[directions.leaf].can_hold:
        return np.full(len(directions), np.inf)
    own = differences.by_sequence(problem.under(branches=Branches.WIDE), directions)
    return unbounded(np.abs(own.value - centre) + PROOF * own.error + own.kink)


def crossed(problem: Problem, grid: Directions, lengths: Floats, among: Flags) -> Floats:
    """How far the kinks that steps of these lengths cross may put the slopes off.

    Those nearest to the point shift every usable step alike, so the steps agree all the same.
    """
    found, leaf, here = np.zeros(lengths.shape), grid.leaf, problem.wide.gradients[grid.leaf]
    # A kink takes up to half its jump, by where in the step it lies. Many take less on average.
    share = 12**-0.5 if grid.vectors else 1 / 2
    for n in np.flatnonzero(among.any(0)).tolist():
        way = grid.vectors[n] if grid.vectors else np.arange(here.shape[1]) == grid.starts[:, [n]]
        moves: list[Any] = [0.0] * len(problem.scales)
        moves[leaf] = np.where(among, lengths, 0)[:, [n]] * way
        up, down = (defined(shifted(problem, moves, sign))[1][leaf] - here for sign in (1, -1))
        # A kink changes one side. Curvature changes the two oppositely, a fault at the point alike.
        jumps = finite(np.minimum(np.abs(up + down), CLEAR * np.abs(up - down)))
        found[:, n] = grid.bound(share * jumps)[:, n]
    return found


def outliers(problem: Problem, leaf: int, count: int) -> Indices:
    """At one point, the elements furthest outside the spread of the gradients around it."""
    gradient, near = problem.wide.gradients[leaf], spread(problem, leaf)
    excess = np.abs(gradient - near.centre) - near.radius
    return np.flatnonzero(foremost(excess > FORMULA_RTOL * peak(gradient), excess, count))


def may_jump(problem: Problem, leaf: int) -> bool:
    """Whether `jumps` could find any, at a cost that is worth it."""
    path, is_live = problem.program.paths[leaf], problem.variant.branches == Branches.LIVE
    is_large = problem.program.is_large or problem.points.values.is_sharded
    return (path.has_branches or path.is_opaque) and is_live and not is_large


def jumps(problem: Problem, leaf: int) -> Flags:
    """The elements whose gradient changes abruptly right at the point. It points, never judges."""
    return _jumps(problem, max(noise.BESIDE, noise.least_nudge(problem, leaf)))[leaf]


@remembered
def _jumps(problem: Problem, nudge: float) -> list[Flags]:
    moves, bases = shifts(problem, nudge, problem.rng(Purpose.NEARBY)), problem.wide.gradients
    found = [np.zeros(base.shape, bool) for base in bases]
    for sign in (1, -1):
        _, gradients = defined(shifted(problem, moves, sign))
        for flags, moved, base in zip(found, gradients, bases, strict=True):
            flags |= np.abs(moved - base) > JUMP * nudge * peak(base)[:, None]
    return found


def tied(problem: Problem, grid: Directions, slopes: Floats, among: Flags) -> Flags:
    """The coordinates whose gap is that of a kink which none of them shows alone, as on a median.

    The gradients around jump to the coordinate's own slope, as much near the point as further out,
    and are calm beside the kink.
    """
    leaf, path = grid.leaf, problem.program.paths[grid.leaf]
    gaps = among * np.abs((claimed := grid.read(problem.wide.gradients)) - slopes)
    is_open = (gaps > JUMP * NEAR * np.abs(claimed)) & (path.has_branches or path.is_opaque)
    if is_open.any():
        is_open &= may_tie(problem, leaf)[:, None]
    if problem.program.is_large and is_open.any():
        values = problem.points.values[leaf]
        is_open &= 1 < (values == grid.along(values).flat[finite(gaps).argmax()]).sum() <= MOST_TIES
    if not is_open.any():
        return np.asarray(is_open)
    centre, near = map(grid.along, spread(problem, leaf))
    is_open &= (CLEAR * near > gaps) & (CLEAR * (np.abs(slopes - centre) - near) < gaps)
    if is_open.any():
        far = grid.along(spread(problem, leaf, CLEAR_OF_KINK).radius)
        beside = nudged(problem, CLEAR_OF_KINK, Purpose.NEARBY)
        rough = grid.along(noise.of_gradient(beside, leaf))
        is_open &= (np.abs(far - near) < near / 2) & (CLEAR * rough < near)
    return np.asarray(is_open)


def neighbours(problem: Problem, leaf: int, least: float = 0) -> Iterator[tuple[Indices, Problem]]:
    """Rows and their neighbours: two for each point, or one at the edge of the domain.

    Args:
        least: The share of each coordinate that they lie away, or more if a kink needs that.
    """
    seen, unit = np.zeros(len(problem), int), differences.unit_of(problem, leaf)
    for number in range(3):
        if (seen < 2).any():
            is_defined, beside = _beside(problem, unit, number, least)
            if (rows := np.flatnonzero(is_defined & (seen < 2))).size:
                seen[rows] += 1
                yield rows, beside.take(rows)


def tied_neighbours(problem: Problem, leaf: int) -> Iterator[tuple[Indices, Problem]]:
    """Rows with ties, and neighbours to which all the tied elements move the same way.

    The first keeps the ties but leaves other kinks, as `max(abs(x))` has at 0. The others are on
    the sides that a maximum or a minimum hides from a random move.
    """
    has_tie = _has_equals(problem, leaf)
    if not (has_tie.any() and problem.program.paths[leaf].has_rule):
        return
    moves = [CLEAR_OF_KINK * x for x in _sizes(problem)]
    tied, unit = shifted(problem, _inward(problem, moves)), differences.unit_of(problem, leaf)
    for is_defined, beside in (
        (defined(tied)[0], tied),
        *(_beside(problem, unit, n) for n in (2, 3)),
    ):
        if (rows := np.flatnonzero(has_tie & is_defined)).size:
            yield rows, beside.take(rows)


@remembered
def _beside(problem: Problem, unit: float, number: int, least: float = 0) -> tuple[Flags, Problem]:
    share = min(max(CLEAR_OF_KINK, ROOM * unit, least), FARTHEST)
    moves = shifts(problem, share, problem.rng(Purpose.NEARBY))
    beside = shifted(problem, _inward(problem, moves) if number >= 2 else moves, (-1) ** number)
    if unit > DOUBLE_EPSILON:
        beside = beside.moved(map(Leaf.rounded, problem.program.leaves, beside.points.values))
    beside = dataclasses.replace(beside, excuses_kinks=False)
    return defined(beside)[0], beside


def may_tie(problem: Problem, leaf: int) -> Flags:
    """A point that was moved off a kink has no tie left, unless its coordinates are equal."""
    return np.ones(len(problem), bool) if problem.excuses_kinks else _has_equals(problem, leaf)


def _has_equals(problem: Problem, leaf: int) -> Flags:
    return np.asarray((np.diff(np.sort(np.abs(problem.points.values[leaf]))) == 0).any(-1))


def _sizes(problem: Problem) -> list[Floats]:
    pairs = zip(problem.points.values, problem.scales, strict=True)
    return [np.where(x == 0, scale[:, None], np.abs(x)) for x, scale in pairs]


def _inward(problem: Problem, moves: Sequence[Floats]) -> list[Floats]:
    """Where a kink is at 0 or 1, the function is often defined only on the side between them."""
    pairs = zip(problem.points.values, moves, strict=True)
    return [np.where(x == 0, 1, -np.sign(x)) * np.abs(move) for x, move in pairs]


def defined(problem: Problem) -> tuple[Flags, list[Floats]]:
    """Which made-up points are in the function's domain, and their gradients; NaN for the rest."""
    if (run := attempted(problem)) is None:
        return np.zeros(len(problem), bool), [x * np.nan for x in problem.points.values]
    is_defined = all_finite(run.outputs)
    gradients = [np.where(is_defined[:, None] & np.isfinite(g), g, np.nan) for g in run.gradients]
    return is_defined & all_finite(gradients), gradients
