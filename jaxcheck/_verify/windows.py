"""Guards that take over within a hair of the point, such as `where(allclose(x, 1), limit, ...)`.

Inside one, short steps agree with a gradient that has lost a term. But nobody means a function to
change its slope over so small a window: the slope that counts is the one on both sides of it.
"""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np

from jaxcheck._evaluate.program import Branches
from jaxcheck._numerics import richardson
from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite, foremost, peak, reach
from jaxcheck._numerics.budget import PROOF, ErrorBudget
from jaxcheck._numerics.decide import Rank
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._numerics.richardson import StepSequence
from jaxcheck._numerics.slopes import Depth, Slopes
from jaxcheck._numerics.steps import NARROW_RATIO
from jaxcheck._verify import differences, kinks, noise, plan
from jaxcheck._verify.comparison import Comparison
from jaxcheck._verify.directions import Directions, coordinates
from jaxcheck._verify.finding import Finding, Outcome, Reason
from jaxcheck._verify.problem import Problem, remembered, shifted
from jaxcheck._verify.refine import refined, tolerance

# Steps of this share of a coordinate clear the widest window that counts as a hair. A guard at zero
# has an absolute width, so a coordinate counts as no smaller than this.
CLEAR_OF_WINDOW, LEAST_SIZE = 4e-3, 1e-3
STEPS = 6
# The window must take this share of an element's slope, and this share of the leaf's largest.
LEAST_OF_ELEMENT, LEAST_OF_LEAF = 0.1, 1e-3
# Slopes outside the window are steady if they differ by this share of what it takes.
STEADY = 0.25
# The jump that a window leaves in f is at most this share of its value.
HAIR = 1e-3
MOST_SUSPECTS = 4


# Gives the finding for a comparison of every coordinate.
Decide = Callable[[Problem, Comparison], Finding]


def judge_windows(problem: Problem, finding: Finding, decide: Decide) -> Finding:
    leaf, path = finding.leaf, problem.program.paths[finding.leaf]
    if problem.options.step is not None:
        return finding
    for rows in _bridged(problem, finding)[:, None]:
        if merged := _across(problem.take(rows), leaf):
            finding = finding.adopting(rows, decide(problem.take(rows), merged))
    is_open = (finding.ranks >= Rank.INCONCLUSIVE) & path.has_guards
    if not problem.program.is_traced:  # Its guards cannot be seen, so only flat ones are sought.
        is_open &= (problem.wide.gradients[leaf] == 0).any(-1)
    if not is_open.any():
        return finding
    suspects = _suspects(problem)[leaf]
    for rows in np.flatnonzero(is_open & suspects.any(-1))[:, None]:
        part = problem.take(rows)
        directions = coordinates(part, leaf, np.flatnonzero(suspects[rows[0]]))[0]
        inside = directions.along(part.wide.gradients[leaf])
        if found := _confirmed(part, directions, inside, _gradient):
            finding = finding.adopting(rows, _as_wrong(part, finding, found))
    return finding


def _bridged(problem: Problem, finding: Finding) -> Indices:
    """The points at which a rule fails grossly, but fits steps that would clear a window."""
    leaf, path, outcome = finding.leaf, problem.program.paths[finding.leaf], finding.outcome
    is_gross = (finding.ranks == Rank.WRONG) & (outcome.error >= LEAST_OF_ELEMENT)
    is_possible = path.has_guards and path.has_rule and path.can_hold
    rows = np.flatnonzero((is_gross | (finding.ranks == Rank.INCONCLUSIVE)) & is_possible)
    if not rows.size or plan.methods_of(problem)[leaf] != "coordinates":
        return rows[:0]
    part = problem.take(rows)
    grid, gradient = coordinates(part, leaf), part.wide.gradients[leaf]
    directions = grid[grid.starts >= 0]
    across = differences.by_one_step(part, directions, _clearing(directions)).value
    gaps = np.abs(across.reshape(gradient.shape) - gradient) * reach(part.points.values[leaf])
    return np.extract(gaps.max(-1) <= STEADY * outcome.gap[rows], rows)


def _across(problem: Problem, leaf: int) -> Comparison | None:
    """At one point, every coordinate, with the slope around its window for each that has one."""
    whole = refined(problem, coordinates(problem, leaf))
    off = whole[0][(whole.gaps > LEAST_OF_ELEMENT * np.abs(whole.analytic))[0]]
    found = off.gaps.size and _confirmed(problem, off.directions, off.slopes.value, _slope)
    return _merged(whole, found) if found else None


@remembered
def _suspects(problem: Problem) -> list[Flags]:
    """The elements whose gradients on either side agree with each other, but not with this one."""
    rng, moves = problem.rng(Purpose.NEARBY), []
    for values, scale in zip(problem.points.values, problem.scales, strict=True):
        sizes = np.maximum(np.abs(finite(values)), np.maximum(scale, LEAST_SIZE)[:, None])
        moves.append(CLEAR_OF_WINDOW * sizes * random_weights(rng, values.shape[-1]))
    ups, downs = (kinks.defined(shifted(problem, moves, sign))[1] for sign in (1, -1))
    found = []
    for up, down, here in zip(ups, downs, problem.wide.gradients, strict=True):
        taken = np.abs(here - (mean := (up + down) / 2))
        least = np.maximum(LEAST_OF_ELEMENT * np.abs(mean), LEAST_OF_LEAF * peak(mean)[:, None])
        # Near a stationary point, curvature parts the two sides by more than their slope.
        is_flat = (here == 0) & (up != 0) & (down != 0)
        is_suspect = (taken > least) & ((np.abs(up - down) < taken) | is_flat)
        found.append(foremost(is_suspect, taken, MOST_SUSPECTS))
    return found


def _confirmed(
    problem: Problem,
    directions: Directions,
    inside: Floats,
    local_slope: Callable[[Problem, Directions], Floats],
) -> Comparison | None:
    """At one point, the coordinates that are in a window, beside the slopes outside it."""
    leaf, options, shortest = directions.leaf, problem.options, _clearing(directions)
    lengths = np.outer(shortest, NARROW_RATIO ** np.arange(STEPS)[::-1])
    up, down, sizes = differences.measure(problem, directions, lengths, plainly=True)
    sequence = StepSequence(lengths, up, down, differences.unit_of(problem, leaf) * sizes)
    reading = richardson.read(sequence)
    taken = np.abs(inside - reading.slope)
    least = (options.atol or 0) + max(options.rtol or 0, LEAST_OF_ELEMENT) * abs(reading.slope)
    curvature = _curvature(lengths, up + down)
    up, down = (x - curvature[:, None] * lengths**2 / 2 for x in (up, down))
    # The slopes to the right, to the left, and across, which a jump in the window would change.
    right, left = (np.diff(x)[:, -1] / np.diff(lengths)[:, -1] for x in (up, -down))
    around = np.array([right, left, (up - down)[:, -1] / (2 * shortest)])
    is_window = taken > least + PROOF * reading.error
    # A steep ramp between two levels is no window: across it, f moves by more than a hair.
    steady = STEADY * np.abs(reading.slope) + HAIR * sizes[:, -1] / (2 * shortest)
    is_window &= (np.abs(around - reading.slope) <= np.minimum(STEADY * taken, steady)).all(0)
    # Nor is a bump, on which the point stands apart from both sides.
    chords = np.array([up[:, -1], -down[:, -1]]) / shortest
    is_window &= (np.abs(chords - reading.slope) <= taken + steady).all(0)
    # A guard such as sinc's has the right slope for a point in its own window. So the window must
    # end before half way to where the curvature would bring f to that slope.
    half_way = np.clip(np.nan_to_num((inside - reading.slope) / curvature / 2), -shortest, shortest)
    for n in np.flatnonzero(is_window):
        # On a staircase or in a table, the slopes outside are as erratic as the one here.
        one, distances = directions[[n]], [*np.outer(lengths[n, -2:], [1, -1]).flat, half_way[n]]
        outside = (local_slope(_moved(problem, one, x), one) - curvature[n] * x for x in distances)
        is_window[n] = all(abs(x - reading.slope[n]) <= STEADY * taken[n] for x in outside)
    if is_window.any():
        is_window &= _is_guard(problem, directions, inside, taken)
    if not is_window.any():
        return None
    rows = np.flatnonzero(is_window)[None]
    known = {"step": shortest[rows], "sequence": sequence, "row": rows, "depth": Depth.SEQUENCE}
    slopes = Slopes.of(reading.slope[rows], reading.error[rows], **known)
    allowed = tolerance(problem, directions[rows], slopes.value)
    budget = ErrorBudget.of(PROOF * slopes.error, tolerance=allowed, is_measured=True)
    claimed = directions.along(problem.wide.gradients[leaf])
    return Comparison(directions[rows], claimed[rows], slopes, budget)


def _curvature(lengths: Floats, sums: Floats) -> Floats:
    """From `up + down` at three steps, so that neither a jump nor a kink in the window counts."""
    lengths, sums = lengths[:, -3:], sums[:, -3:]
    slopes = np.diff(sums) / np.diff(lengths)
    return finite((slopes[:, 1] - slopes[:, 0]) / (lengths[:, 2] - lengths[:, 0]))


def _clearing(directions: Directions) -> Floats:
    return CLEAR_OF_WINDOW * np.maximum(directions.scales, LEAST_SIZE)


def _moved(problem: Problem, direction: Directions, distance: float) -> Problem:
    values = [x.copy() for x in problem.points.values]
    values[direction.leaf][0, direction.starts] += distance
    return problem.moved(values)


def _gradient(problem: Problem, directions: Directions) -> Floats:
    return directions.along(kinks.defined(problem)[1][directions.leaf])


def _slope(problem: Problem, directions: Directions) -> Floats:
    return differences.by_one_step(problem, directions, noise.BESIDE * directions.scales).value


def _is_guard(problem: Problem, directions: Directions, inside: Floats, taken: Floats) -> Flags:
    """Whether a branch makes the window, and not a narrow feature of a smooth function."""
    if not problem.program.paths[directions.leaf].can_hold:
        return np.asarray((inside == 0) & (_slope(problem, directions) == 0))
    held = problem.under(branches=Branches.WIDE)
    own = differences.by_one_step(held, directions, _clearing(directions))
    return np.asarray(np.abs(own.value - inside) <= STEADY * taken)


def _merged(whole: Comparison, part: Comparison) -> Comparison:
    slopes, budget = copy.deepcopy((whole.slopes, whole.budget[...]))
    places = part.directions.points, part.directions.starts
    slopes[places], budget[places] = part.slopes, part.budget
    return dataclasses.replace(whole, slopes=slopes, budget=budget)


def _as_wrong(problem: Problem, before: Finding, found: Comparison) -> Finding:
    whole, leaf = before.comparison if len(before.ranks) == 1 else None, before.leaf
    if whole is not None and whole.by_coordinate:
        found = whole = _merged(whole, found)
    gaps = np.where(found.wrong, found.gaps, 0)
    outcome = Outcome.of(
        np.array([Rank.WRONG]),
        error_bar=peak(found.slopes.error),
        gap=peak(gaps * reach(found.directions.along(problem.points.values[leaf]))),
        error=peak(gaps / np.maximum(np.abs(found.analytic), np.abs(found.slopes.value))),
    )
    return Finding(
        leaf, problem, outcome, found if whole is None else whole, found, Reason.FLAT_WINDOW
    )
