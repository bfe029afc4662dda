"""That a guard takes over within a hair of the point, as `where(allclose(x, 1), limit, ...)` does.

Inside one, short steps agree with a gradient that has lost a term. But nobody means a function to
change its slope over so small a window: the slope that counts is the one on both sides of it.
"""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Branches
from jaxcheck._numerics import richardson
from jaxcheck._numerics.arrays import Flags, Floats, finite, foremost, peak, unbounded
from jaxcheck._numerics.budget import PROOF, ErrorBudget
from jaxcheck._numerics.decide import CLEAR, Rank
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._numerics.richardson import StepSequence
from jaxcheck._numerics.slopes import Depth, Slopes
from jaxcheck._numerics.steps import NARROW_RATIO
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import differences, formula, kinks, noise, pointer
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions, coordinates
from jaxcheck._verify.measure.finding import Reason
from jaxcheck._verify.measure.refine import tolerance
from jaxcheck._verify.problem import Problem, remembered, shifted

# A hair is this share of a coordinate. A guard at zero has an absolute width, of up to this.
HAIR, LEAST_HAIR = 4e-3, 5e-4
# The steps that seek the window's edges, as powers of their ratio times a hair.
RUNGS = np.arange(-44, 6)
# Slopes outside the window are steady if they differ by this share of what it takes.
STEADY = 0.25
# The jump that a window leaves in f is at most this share of its value.
JUMP = 1e-3
# Up to this many coordinates of a leaf get steps that clear a window.
MOST_SUSPECTS = 144


def guard(inquiry: Inquiry) -> Iterator[Trial]:
    problem, finding, whole = inquiry.problem, inquiry.finding, inquiry.finding.comparison
    leaf, path = finding.leaf, problem.program.paths[finding.leaf]
    if problem.options.step is not None or whole is None or not (path.has_guards or path.is_opaque):
        return
    if whole.by_coordinate:
        is_open = (path.can_hold | (whole.slopes.value == 0)) & ~whole.on_kink
        if path.can_hold and is_open.shape[1] > MOST_SUSPECTS:
            is_open &= _pointed_at(problem)[leaf]
        is_open = foremost(is_open, whole.gaps, MOST_SUSPECTS)
        if is_open.any():
            is_open[is_open] = _is_suspect(problem, whole[is_open])
    else:
        is_open = _pointed_at(problem)[leaf] if path.has_guards else np.zeros(1, bool)
    if not is_open.any():
        return
    found, is_window, is_slight = _around(problem, coordinates(problem, leaf)[is_open])
    # Where curvature explains what the window takes, the slope on either side of its edge is right.
    is_window &= ~is_slight | (whole.mismatched[is_open] if whole.by_coordinate else False)
    points = found.directions.points
    if whole.by_coordinate and is_window.any():
        part = found[is_window]
        places = part.directions.points, part.directions.starts
        other = formula.decided(problem, _merged(whole, places, part.slopes, part.budget))
        is_flat = (found.wrong & ~whole.mismatched[is_open])[is_window].any()
        other = other.concluding(other.ranks, Reason.FLAT_WINDOW if is_flat else Reason.NONE)
        rows = np.arange(len(problem))
        yield Trial(rows, other, np.isin(rows, points[is_window]))
    for row in () if whole.by_coordinate else np.unique(points[is_window & found.wrong]):
        elements, rows = found[None, is_window & (points == row)], np.array([row])
        other = dataclasses.replace(finding, outcome=finding.outcome[rows], elements=elements)
        gaps = elements.gaps * elements.wrong
        other = other.having(gap=peak(gaps), error=peak(gaps / np.abs(elements.slopes.value)))
        yield Trial(rows, other.concluding(Rank.WRONG, Reason.FLAT_WINDOW))


def staircase(inquiry: Inquiry) -> Iterator[Trial]:
    """That f is all such windows, as a bisection is, so that the slope of its outline counts.

    Whole parts and remainders make their teeth on purpose.
    """
    problem, now = inquiry.problem, inquiry.finding.comparison
    path = problem.program.paths[inquiry.finding.leaf]
    if now is None or not path.has_branches or path.has_teeth or not now.has_outline.any():
        return
    part = now[now.has_outline]
    slopes = Slopes.of(part.slopes.rival, part.slopes.rival_error, depth=Depth.SEQUENCE)
    slopes.step, slopes.sequence, slopes.row = (
        HAIR * part.directions.scales,
        part.slopes.sequence,
        part.slopes.row,
    )
    budget = ErrorBudget.of(
        PROOF * slopes.error,
        tolerance=_allowed(problem, part.directions, slopes.value),
        is_measured=True,
    )
    other = formula.decided(problem, _merged(now, now.has_outline, slopes, budget))
    yield Trial(np.arange(len(problem)), other, now.has_outline.any(-1))


def _allowed(problem: Problem, directions: Directions, slopes: Floats) -> Floats:
    """A guard or a rule that gives the slope around has it from constants that were rounded."""
    rounding = noise.VALUE_ROUNDINGS * problem.program.paths[directions.leaf].unit * np.abs(slopes)
    return np.asarray(tolerance(problem, directions, slopes) + rounding)


def _hair(scales: Floats) -> Floats:
    return np.maximum(HAIR * scales, LEAST_HAIR)


def _is_suspect(problem: Problem, inside: Comparison) -> Flags:
    """Whether two steps that would clear a window agree with each other, and not with the slope."""
    scales = inside.directions.scales[:, None]
    hairs = np.hstack([_hair(scales), np.where(HAIR * scales < LEAST_HAIR, HAIR * scales, np.nan)])
    lengths = np.hstack([hairs, NARROW_RATIO * hairs])
    up, down, _ = differences.measure(problem, inside.directions, lengths)
    short, long = np.split((up - down) / (2 * lengths), 2, -1)
    taken = np.abs(short - inside.slopes.value[:, None])
    least = (
        np.abs(long - short) / STEADY
        + (inside.budget.differences + inside.budget.tolerance)[:, None]
    )
    return np.asarray((taken > least).any(-1))


@remembered
def _pointed_at(problem: Problem) -> list[Flags]:
    """In large leaves: where JAX's own gradients on either side agree, but not with this one."""
    rng, moves = problem.rng(Purpose.NEARBY), []
    for values, scale in zip(problem.points.values, problem.scales, strict=True):
        sizes = np.maximum(np.abs(finite(values)), scale[:, None])
        moves.append(2 * _hair(sizes) * random_weights(rng, values.shape[-1]))
    runs = [shifted(problem, moves, 1), problem, shifted(problem, moves, -1)]
    found = []
    for n in range(len(moves)):
        up, here, down = (pointer.rule_free_gradient(run, n) for run in runs)
        taken = np.abs(here - (up + down) / 2)
        # Near a stationary point, curvature parts the two sides by more than their slope.
        is_flat = (here == 0) & (up != 0) & (down != 0)
        is_clear = taken > JUMP * np.abs(here)
        found.append(
            foremost(is_clear & ((np.abs(up - down) < taken) | is_flat), taken, MOST_SUSPECTS)
        )
    return found


def _around(problem: Problem, directions: Directions) -> tuple[Comparison, Flags, Flags]:
    """For a list of coordinates: the slopes beyond the edges of the point's own piece, whether that
    piece is a window, and whether it takes no more than curvature does across it."""
    leaf, unit = directions.leaf, differences.unit_of(problem, directions.leaf)
    lengths = np.outer(_hair(directions.scales), NARROW_RATIO**RUNGS)
    up, down, sizes = differences.measure(problem, directions, lengths, plainly=True)
    rounding, own = unit * sizes, _on_own_piece(problem, directions, lengths)
    has_left = (np.abs([up, down] - own) > CLEAR * CLEAR * rounding).all(0) | (RUNGS > 0)
    is_outside = np.logical_and.accumulate(has_left[:, ::-1], -1)[:, ::-1]
    edge = is_outside.argmax(-1)[:, None]
    inside = richardson.read(_central(lengths, own[0], own[1], rounding))
    lengths = np.where(is_outside, lengths, np.nan)
    outside = richardson.read(sequence := _central(lengths, up, down, rounding))
    slope, taken = outside.slope, np.abs(inside.slope - outside.slope)
    allowed = _allowed(problem, directions, slope)
    is_window = (RUNGS[edge[:, 0]] <= 0) & (
        taken > allowed + PROOF * (inside.error + outside.error)
    )

    def at_edge(values: Floats, count: int = 1) -> Floats:
        return np.take_along_axis(values, edge + np.arange(count), -1)

    def at_best(values: Floats) -> Floats:
        """Noise may spoil the short steps. Two in a row do not agree by chance."""
        return np.asarray(unbounded(np.maximum(abs(values[:, 1:]), abs(values[:, :-1]))).min(-1))

    right, left = (np.diff(x) / np.diff(lengths) for x in (up, -down))
    # A guard that rounds off a corner leaves two slopes.
    bends = right - left
    is_window &= at_best(bends[:, :-1] - np.diff(bends) / (NARROW_RATIO - 1)) <= STEADY * taken
    # A dead zone or a ramp leaves one slope, but moves the two sides apart.
    offsets = at_edge((up - down)[:, :-1] / 2 - lengths[:, :-1] * (right + left) / 2, 3)
    width, offset = at_edge(lengths)[:, 0], np.abs(offsets[:, 0])
    is_window &= ~((np.ptp(offsets, axis=-1) < STEADY * offset) & (CLEAR * offset > taken * width))
    # On a bump the point stands apart from both sides.
    height = at_edge(np.abs(up + down) / 2 - JUMP * sizes)[:, 0]
    is_window &= height <= (2 * taken + at_edge(np.abs(bends))[:, 0]) * width
    is_window &= np.abs(slope) > CLEAR * outside.error
    for n in np.flatnonzero(is_window):  # On a staircase the next piece is as flat as this one.
        beyond = _slope_at(problem, directions[[n]], max(2 * width[n], kinks.NEAR))
        is_window[n] = abs(beyond - slope[n]) <= taken[n] / 2 + 2 * at_best(bends)[n]
    known = {"step": NARROW_RATIO * width, "sequence": sequence, "row": np.arange(len(slope))}
    slopes = Slopes.of(slope, outside.error, depth=Depth.SEQUENCE, **known)
    budget = ErrorBudget.of(PROOF * slopes.error, tolerance=allowed, is_measured=True)
    found = Comparison(directions, directions.along(problem.wide.gradients[leaf]), slopes, budget)
    return found, is_window, taken <= at_best(bends)


def _on_own_piece(problem: Problem, directions: Directions, lengths: Floats) -> Floats:
    """The changes up and down if no guard flipped. Of those that we cannot see, flat ones count."""
    if not problem.program.paths[directions.leaf].can_hold:
        return np.zeros((2, *lengths.shape))
    held = problem.under(branches=Branches.WIDE)
    return np.array(differences.measure(held, directions, lengths)[:2])


def _central(lengths: Floats, up: Floats, down: Floats, rounding: Floats) -> StepSequence:
    """A sequence that owes nothing to the value at the point itself."""
    arrays = lengths, (up - down) / 2, (down - up) / 2, rounding
    return StepSequence(*(x[:, ::-1] for x in arrays))


def _slope_at(problem: Problem, direction: Directions, distance: float) -> float:
    """The slope of the piece that lies this far along one coordinate."""
    part = problem.take(direction.points)
    values = [x.copy() for x in part.points.values]
    values[direction.leaf][0, direction.starts] += distance
    moved, direction = (
        part.moved(values),
        dataclasses.replace(direction, points=0 * direction.points),
    )
    if problem.program.paths[direction.leaf].can_hold:
        moved = moved.under(branches=Branches.WIDE)
    return float(differences.by_one_step(moved, direction, np.array([distance / 8])).value[0])


def _merged(whole: Comparison, places: Any, slopes: Slopes, budget: ErrorBudget) -> Comparison:
    all_slopes, all_budget = copy.deepcopy((whole.slopes, whole.budget[...]))
    all_slopes[places], all_budget[places] = slopes, budget
    return dataclasses.replace(whole, slopes=all_slopes, budget=all_budget)
