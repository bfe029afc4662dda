"""That a guard takes over within a hair of the point, as `where(allclose(x, 1), limit, ...)` does.

Inside one, short steps agree with a gradient that has lost a term. But nobody means a function to
change its slope over so small a window: the slope that counts is the one on both sides of it.
"""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches
from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite, foremost, namespace, peak
from jaxcheck._numerics.budget import PROOF, ErrorBudget
from jaxcheck._numerics.decide import Rank
from jaxcheck._numerics.draws import Purpose
from jaxcheck._numerics.slopes import Depth, Slopes
from jaxcheck._numerics.steps import NARROW_RATIO, first_share
from jaxcheck._numerics.windows import HAIR, STEPS_BEYOND, Window
from jaxcheck._verify import plan
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import differences, formula, kinks, noise, pointer
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions, along_vectors, coordinates
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.measure.refine import tolerance
from jaxcheck._verify.problem import Problem, gradient_size, nudged, remembered, shifted

# The steps that seek the window's edges, as powers of their ratio times a hair.
RUNGS = np.arange(-44, STEPS_BEYOND + 1)
# In a large leaf, gradients point to an element only if it loses this share of its slope.
LEAST_TAKEN = 1e-3
# Up to this many coordinates of a leaf get steps that clear a window.
MOST_SUSPECTS = 144
# Where evaluations are costly, a suspect first gets this many, and at least so many suspects do.
FIRST_EVALUATIONS, FEWEST_SUSPECTS = 8, 16


def guard(inquiry: Inquiry) -> Iterator[Trial]:
    problem, finding, whole = inquiry.problem, inquiry.finding, inquiry.finding.comparison
    leaf, path = finding.leaf, problem.program.paths[finding.leaf]
    if problem.options.step is not None or whole is None or not (path.has_guards or path.is_opaque):
        return
    suspects: Directions | None
    if whole.by_coordinate:
        # A guard that keeps the sign, as one of a divisor does, jumps in the middle of its window.
        is_jump = np.isinf(whole.slopes.kink)
        # A guard that is hidden from us, as in a callback, is suspected only where f is flat.
        is_seen = path.can_hold or (path.has_branches and path.has_guards)
        is_open = is_jump | (
            (is_seen | (whole.slopes.value == 0)) & (path.can_hold | ~whole.on_kink)
        )
        if path.can_hold and is_open.shape[1] > MOST_SUSPECTS:
            is_pointed = np.zeros_like(is_open)
            is_pointed[_pointed_at(problem, leaf)[:2]] = True
            is_open &= is_pointed
        is_open = foremost(is_open, whole.gaps, MOST_SUSPECTS)
        if is_open.any():
            inside = whole[is_open]
            # Where short steps find f flat, the error bar may only be the distance to long ones.
            allowed = inside.budget.differences * (inside.slopes.value != 0)
            allowed += inside.budget.tolerance
            is_open[is_open] = _is_suspect(problem, inside.directions, inside.slopes.value, allowed)
        suspects, here = whole.directions[is_open], whole.slopes[is_open]
    else:
        suspects, here = _in_large_leaf(problem, leaf) if path.has_guards else None, None
    if not suspects:
        return
    found, is_window, is_slight = _around(problem, suspects, here)
    # Where curvature explains what the window takes, the slope on either side of its edge is right.
    is_window &= ~is_slight | (whole.mismatched[is_open] if whole.by_coordinate else False)
    points = found.directions.points
    if whole.by_coordinate and is_window.any():
        part = found[is_window]
        places = part.directions.points, part.directions.starts
        other = formula.decided(problem, _merged(whole, places, part))
        is_flat = (found.wrong & ~whole.mismatched[is_open])[is_window].any()
        other = other.concluding(other.ranks, Reason.FLAT_WINDOW if is_flat else Reason.NONE)
        rows = np.arange(len(problem))
        yield Trial(rows, other, np.isin(rows, points[is_window]))
    for row in () if whole.by_coordinate else np.unique(points[is_window & found.wrong]):
        elements = found[None, is_window & (points == row)]
        yield _flat_window(finding, row, elements, elements)


def along_tie(inquiry: Inquiry) -> Iterator[Trial]:
    """Alone, a tied element meets a corner. Only a move of all alike shows their window."""
    problem, program, leaf = inquiry.problem, inquiry.problem.program, inquiry.finding.leaf
    has_rivals = len(program.leaves) > 1 and program.paths[leaf].can_hold and not program.is_large
    if not (has_rivals or program.leaves[leaf].coordinates > 1) or not (moves := _alike(inquiry)):
        return
    found, is_window, is_slight = _around(problem, moves, None)
    for n in np.flatnonzero(is_window & ~is_slight & found.wrong):
        now, slopes = found[None, [n]], (found.analytic[n], found.slopes.value[n])
        finding = dataclasses.replace(inquiry.finding, comparison=now, along_tie=slopes)
        yield _flat_window(finding, moves.points[n], now, None)
    # Another leaf hides the window until it is moved away. That it ties here is then only likely.
    for side in (2, -2) if has_rivals and not is_window.all() else ():
        hairs = [windows.hair(x)[:, None] * (n != leaf) for n, x in enumerate(problem.scales)]
        found, is_window, is_slight = _around(shifted(problem, hairs, side), moves, None)
        rows, unsure = np.arange(len(problem)), inquiry.finding
        is_hidden = np.isin(rows, moves.points[is_window & ~is_slight & found.wrong])
        yield Trial(rows, unsure.concluding(Rank.INCONCLUSIVE, Reason.HIDDEN_WINDOW), is_hidden)


def _alike(inquiry: Inquiry) -> Directions | None:
    """A list of moves of the whole leaf alike, at the points where they may leave a window."""
    problem, leaf, whole = inquiry.problem, inquiry.finding.leaf, inquiry.finding.comparison
    is_possible = problem.program.paths[leaf].has_guards and not plan.is_costly(problem.program)
    if problem.options.step is not None or whole is None or not is_possible:
        return None
    # Many kinks in a large leaf could look like a window, and so could noise where nothing is held.
    is_seen = whole.by_coordinate and problem.program.paths[leaf].can_hold
    is_open = is_seen or gradient_size(problem, leaf).peak == 0
    if not (rows := inquiry.rows(Rank.PASS, Rank.NONSMOOTH, among=is_open)).size:
        return None
    ones = np.ones(problem.program.leaves[leaf].coordinates)
    moves = along_vectors(problem, leaf, [ones])[rows, 0]
    lengths = first_share(differences.unit_of(problem, leaf)) * moves.scales
    here = differences.by_one_step(problem, moves, lengths)
    return moves[_is_suspect(problem, moves, here.value, PROOF * here.error)]


def _flat_window(finding: Finding, row: int, now: Comparison, elements: Comparison | None) -> Trial:
    """The fault at one point, in which the gradient lacks the slope on both sides of a window."""
    rows, gaps = np.array([row]), now.gaps * now.wrong
    other = dataclasses.replace(finding, outcome=finding.outcome[rows], elements=elements)
    error = peak(gaps / np.abs(now.slopes.value))
    other = other.having(gap=peak(gaps), error=error, is_zero=np.zeros(1, bool))
    return Trial(rows, other.concluding(Rank.WRONG, Reason.FLAT_WINDOW))


def staircase(inquiry: Inquiry) -> Iterator[Trial]:
    """That f is all such windows, as a bisection is, so that the slope of its outline counts.

    Whole parts and remainders make their teeth on purpose.
    """
    problem, now = inquiry.problem, inquiry.finding.comparison
    path = problem.program.paths[inquiry.finding.leaf]
    if now is None or not path.has_branches or path.has_teeth or not now.has_outline.any():
        return
    is_stair, part = now.has_outline.copy(), now[now.has_outline]
    step = HAIR * part.directions.scales
    # A fine smooth ripple has an outline too. Holding the branches flattens only a staircase.
    if path.can_hold:
        held = differences.by_one_step(problem.under(branches=Branches.WIDE), part.directions, step)
        inner = np.where(np.isnan(part.slopes.own_piece), part.slopes.value, part.slopes.own_piece)
        is_flattened = np.abs(held.value - inner) < np.abs(held.value - part.slopes.rival)
        # Treads that come from rounding have no branches, but their slope is exactly zero.
        is_flattened |= part.slopes.value == 0
        is_stair[now.has_outline], part, step = is_flattened, part[is_flattened], step[is_flattened]
    if is_stair.any():
        known = {"sequence": part.slopes.sequence, "row": part.slopes.row}
        slopes = Slopes.of(part.slopes.rival, part.slopes.rival_error, step=step, **known)
        other = _merged(now, is_stair, _beside(problem, part.directions, slopes))
        yield Trial(np.arange(len(problem)), formula.decided(problem, other), is_stair.any(-1))


def _beside(problem: Problem, directions: Directions, slopes: Slopes) -> Comparison:
    """The gradient beside the slopes around, which a guard or a rule has from rounded constants."""
    slopes.depth[:] = Depth.SEQUENCE
    unit = problem.program.paths[directions.leaf].unit
    allowed = tolerance(problem, directions, slopes.value)
    allowed += noise.VALUE_ROUNDINGS * unit * np.abs(slopes.value)
    budget = ErrorBudget.of(PROOF * slopes.error, tolerance=allowed, is_measured=True)
    claimed = directions.read(problem.wide.gradients)
    return Comparison(directions, claimed, slopes, budget)


def _is_suspect(problem: Problem, directions: Directions, slopes: Floats, allowed: Floats) -> Flags:
    lengths = windows.clearing_steps(directions.scales)
    up, down, _ = differences.measure(problem, directions, lengths)
    return np.asarray(windows.is_suspect((up - down) / (2 * lengths), slopes, allowed))


def _in_large_leaf(problem: Problem, leaf: int) -> Directions | None:
    """A list of the coordinates that gradients point to, and that a few steps do not clear."""
    points, indices, scores = _pointed_at(problem, leaf)
    if plan.is_costly(problem.program) and indices.size:
        is_chosen = scores >= _least_score(problem)
        points, indices = points[is_chosen], indices[is_chosen]
    if not indices.size:
        return None
    if len(problem) > 1:
        return coordinates(problem, leaf)[points, indices]
    suspects = coordinates(problem, leaf, indices)[0]
    if not plan.is_costly(problem.program):
        return suspects
    gradients = pointer.rule_free_gradient(problem, leaf)
    assert gradients is not None
    slopes = suspects.read(gradients)
    return suspects[_is_suspect(problem, suspects, slopes, LEAST_TAKEN / 2 * np.abs(slopes))]


@remembered
def _least_score(problem: Problem) -> float:
    """Where evaluations are costly, all leaves share the time for suspects."""
    guarded = (n for n, path in enumerate(problem.program.paths) if path.has_guards)
    scores = np.sort(np.concatenate([_pointed_at(problem, n)[2] for n in guarded]))
    count = int(plan.SEARCH_SECONDS / (FIRST_EVALUATIONS * problem.program.seconds))
    return float(scores[-max(count, FEWEST_SUSPECTS) :][0])


@remembered
def _sides(problem: Problem) -> list[Problem]:
    """The problem beyond any window on either side, unless it is known to be in none."""
    least = [windows.hair(scale) / HAIR for scale in problem.scales]
    here, *sides = (nudged(problem, x * 2 * HAIR, Purpose.NEARBY, least) for x in (0, 1, -1))
    is_screened = problem.points.reading and not problem.variant.converges
    if is_screened and not problem.program.may_be_in_window(here.points, [x.points for x in sides]):
        return []
    return sides


@remembered
def _pointed_at(problem: Problem, leaf: int) -> tuple[Indices, Indices, Floats]:
    """Where JAX's own gradients on either side agree, but not with this one.

    Returns:
        The points, the coordinates, and by how much f would change for what they have lost.
    """
    runs = [problem, *sides] if (sides := _sides(problem)) else []
    gradients = list(filter(None, (pointer.rule_free_gradient(run, leaf) for run in runs)))
    if len(gradients) < 3:
        return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)
    if problem.points.values.is_resident(leaf):
        indices, taken = reductions.foremost(_taken, gradients, leaf, MOST_SUSPECTS)
        return 0 * indices, indices, taken * problem.scales[leaf]
    taken = _taken(*(x[leaf] for x in gradients))
    points, indices = np.nonzero(foremost(taken > 0, taken, MOST_SUSPECTS))
    return points, indices, taken[points, indices] * problem.scales[leaf][points]


def _taken(here: Any, up: Any, down: Any) -> Any:
    """What each element seems to have lost to a window, or 0. In NumPy or JAX."""
    taken, xp = abs(here - (up + down) / 2), namespace(here)
    # Near a stationary point, curvature parts the two sides by more than their slope.
    is_flat = (here == 0) & (up != 0) & (down != 0)
    is_clear = (taken > LEAST_TAKEN * abs(here)) & xp.isfinite(taken)
    return xp.where(is_clear & ((abs(up - down) < taken) | is_flat), taken, 0)


def _around(
    problem: Problem, directions: Directions, here: Slopes | None
) -> tuple[Comparison, Flags, Flags]:
    """For a list of coordinates, the slopes beyond the edges of the point's own piece.

    Args:
        here: Their slopes at the point, if those were measured.

    Returns:
        Those, whether the piece is a window, and whether curvature explains what it takes.
    """
    lengths = np.outer(windows.hair(directions.scales), NARROW_RATIO**RUNGS)
    up, down, sizes = differences.measure(problem, directions, lengths, plainly=True)
    own = np.zeros((3, *lengths.shape))
    if problem.program.paths[directions.leaf].can_hold:
        own[:] = differences.measure(problem.under(branches=Branches.WIDE), directions, lengths)
    unit = differences.unit_of(problem, directions.leaf)
    window = Window(lengths, up, down, own[:2], sizes, unit, finite(own[2][:, RUNGS == 0]))
    lost = np.zeros(len(up))
    if here is not None:  # Holding flattens a bisection, and a callback cannot be held at all.
        lost = finite(here.value - window.inside.slope)
        lost *= (here.kink == 0) & (np.abs(lost) > PROOF * (here.error + window.inside.error))
        window = dataclasses.replace(window.tilted(lost), is_on_kink=here.kink > 0)
    outside, taken, width, bend = window.outside, window.taken, window.width, window.bend
    known = {"step": NARROW_RATIO * width, "sequence": window.sequence, "row": np.arange(len(up))}
    found = _beside(problem, directions, Slopes.of(outside.slope, outside.error, **known))
    is_window = window.is_hole & (taken > found.budget.total + PROOF * window.inside.error)
    for n in np.flatnonzero(is_window):  # On a staircase the next piece is as flat as this one.
        beyond = _slopes_beyond(problem, directions[[n]], width[n], window.own_width[n], lost[n])
        is_window[n] = any(abs(x - outside.slope[n]) <= taken[n] / 2 + 2 * bend[n] for x in beyond)
    return found, is_window, window.is_slight


def _slopes_beyond(
    problem: Problem, direction: Directions, width: float, own_width: float, lost: float
) -> Iterator[float]:
    """That of the next piece; and as it may be a tread of a far finer staircase, that of f."""
    part = problem.take(direction.points)
    distance = max(2 * width, kinks.NEAR * direction.scales[0])
    values = [x.copy() for x in part.points.values]
    speed = direction.vectors[direction.numbers[0]] if direction.vectors else 1
    values[direction.leaf][0, direction.starts[0] : direction.stops[0]] += distance * speed
    moved = part.moved(values)
    direction = dataclasses.replace(direction, points=0 * direction.points)
    runs = [(moved, distance / 8, 0.0)]
    if problem.program.paths[direction.leaf].can_hold:
        held = moved.under(branches=Branches.WIDE)
        runs = [(held, distance / 8, lost), (moved, own_width / 16, 0.0)]
    for run, length, rest in runs:
        yield rest + float(differences.by_one_step(run, direction, np.array([length])).value[0])


def _merged(whole: Comparison, places: Any, part: Comparison) -> Comparison:
    slopes, budget = copy.deepcopy((whole.slopes, whole.budget[...]))
    slopes[places], budget[places] = part.slopes, part.budget
    return dataclasses.replace(whole, slopes=slopes, budget=budget)
