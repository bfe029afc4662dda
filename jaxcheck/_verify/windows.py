"""Guards that take over within a hair of the point, such as `where(allclose(x, 1), limit, ...)`.

Inside one, short steps agree with a gradient that has lost a term. But nobody means a function to
change its slope over so small a window: the slope that counts is the one on both sides of it.
"""

import copy
import dataclasses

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
from jaxcheck._verify import differences, kinks, noise
from jaxcheck._verify.comparison import Comparison
from jaxcheck._verify.directions import Directions, coordinates
from jaxcheck._verify.finding import Finding, Outcome, Reason
from jaxcheck._verify.problem import Problem, remembered, shifted

# Steps of this share of a coordinate clear the widest window that counts as a hair. A guard at zero
# has an absolute width, so a coordinate counts as no smaller than this.
CLEAR_OF_WINDOW, LEAST_SIZE = 4e-3, 1e-3
STEPS = 6
# The window must take this share of an element's slope, and this share of the leaf's largest.
LEAST_OF_ELEMENT, LEAST_OF_LEAF = 0.1, 1e-3
# Slopes outside the window are steady if they differ by this share of what it takes.
STEADY = 0.25
MOST_SUSPECTS = 4


def judge_windows(problem: Problem, finding: Finding) -> Finding:
    leaf, path = finding.leaf, problem.program.paths[finding.leaf]
    is_open = (finding.ranks >= Rank.INCONCLUSIVE) & path.has_guards
    if not problem.program.is_traced:  # Its guards cannot be seen, so only flat ones are sought.
        is_open &= (problem.wide.gradients[leaf] == 0).any(-1)
    if not is_open.any() or problem.options.step is not None:
        return finding
    suspects = _suspects(problem)[leaf]
    for row in np.flatnonzero(is_open & suspects.any(-1)):
        rows = np.array([row])
        if found := _confirmed(problem.take(rows), leaf, np.flatnonzero(suspects[row])):
            finding = finding.adopting(rows, _as_wrong(problem.take(rows), finding, found))
    return finding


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
        is_suspect = (taken > least) & (np.abs(up - down) < taken)
        found.append(foremost(is_suspect, taken, MOST_SUSPECTS))
    return found


def _confirmed(problem: Problem, leaf: int, indices: Indices) -> Comparison | None:
    """At one point, the suspects that are in a window, beside the slopes outside it."""
    directions, options = coordinates(problem, leaf, indices)[0], problem.options
    claimed = directions.along(problem.wide.gradients[leaf])
    shortest = CLEAR_OF_WINDOW * np.maximum(directions.scales, LEAST_SIZE)
    lengths = np.outer(shortest, NARROW_RATIO ** np.arange(STEPS)[::-1])
    up, down, sizes = differences.measure(problem, directions, lengths, plainly=True)
    sequence = StepSequence(lengths, up, down, differences.unit_of(problem, leaf) * sizes)
    reading = richardson.read(sequence)
    taken = np.abs(claimed - reading.slope)
    tolerance = (options.atol or 0) + max(options.rtol or 0, LEAST_OF_ELEMENT) * abs(reading.slope)
    # The slopes to the right, to the left, and across, which a jump in the window would change.
    right, left = (np.diff(x)[:, -1] / np.diff(lengths)[:, -1] for x in (up, -down))
    around = np.array([right, left, (up - down)[:, -1] / (2 * shortest)])
    is_window = taken > tolerance + PROOF * reading.error
    is_window &= (np.abs(around - reading.slope) <= STEADY * taken).all(0)
    for n in np.flatnonzero(is_window):
        # On a staircase or in a table, the gradients outside are as erratic as the one here.
        outside = _gradients_at(
            problem, directions[[n]], np.outer(lengths[n, -2:], [1, -1]).ravel()
        )
        is_window[n] = (np.abs(outside - reading.slope[n]) <= STEADY * taken[n]).all()
    if not (
        is_window.any() and (is_window := is_window & _is_guard(problem, directions, taken)).any()
    ):
        return None
    rows = np.flatnonzero(is_window)[None]
    known = {"step": shortest[rows], "sequence": sequence, "row": rows, "depth": Depth.SEQUENCE}
    slopes = Slopes.of(reading.slope[rows], reading.error[rows], **known)
    budget = ErrorBudget.of(PROOF * slopes.error, is_measured=True)
    return Comparison(directions[rows], claimed[rows], slopes, budget)


def _gradients_at(problem: Problem, direction: Directions, distances: Floats) -> Floats:
    found, (index,) = [], direction.starts
    for distance in distances:
        values = [x.copy() for x in problem.points.values]
        values[direction.leaf][0, index] += distance
        found.append(kinks.defined(problem.moved(values))[1][direction.leaf][0, index])
    return np.array(found)


def _is_guard(problem: Problem, directions: Directions, taken: Floats) -> Flags:
    """Whether a branch makes the window, and not a narrow feature of a smooth function."""
    claimed = directions.along(problem.wide.gradients[directions.leaf])
    if not problem.program.paths[directions.leaf].can_hold:
        inside = differences.by_one_step(problem, directions, noise.BESIDE * directions.scales)
        return np.asarray((claimed == 0) & (inside.value == 0))
    lengths = CLEAR_OF_WINDOW * np.maximum(directions.scales, LEAST_SIZE)
    own = differences.by_one_step(problem.under(branches=Branches.WIDE), directions, lengths)
    return np.asarray(np.abs(own.value - claimed) <= STEADY * taken)


def _as_wrong(problem: Problem, before: Finding, found: Comparison) -> Finding:
    whole, leaf = before.comparison if len(before.ranks) == 1 else None, before.leaf
    if whole is not None and whole.by_coordinate:
        (slopes, budget), places = (
            copy.deepcopy((whole.slopes, whole.budget[...])),
            found.directions,
        )
        slopes[places.points, places.starts] = found.slopes
        budget[places.points, places.starts] = found.budget
        found = whole = dataclasses.replace(whole, slopes=slopes, budget=budget)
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
