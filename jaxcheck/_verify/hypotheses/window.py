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
from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Flags, Floats, Indices, foremost, peak
from jaxcheck._numerics.budget import PROOF
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._numerics.steps import first_share
from jaxcheck._numerics.windows import HAIR, LEAST_TAKEN
from jaxcheck._verify import plan
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial, Trials
from jaxcheck._verify.measure import cone, differences, formula, guards, hull, pointer, sides
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions, all_alike, along_vectors
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.measure.sides import MOST_SUSPECTS
from jaxcheck._verify.problem import Problem, gradient_size, remembered

# Where evaluations are costly, a suspect first gets this many, and at least so many suspects do.
FIRST_EVALUATIONS, FEWEST_SUSPECTS = 8, 16


def in_any_units(trials: Trials) -> Trials:
    """The same search, and then again within a hair in the leaf's own units, if that is less.

    A further search can only take a pass away.
    """

    def both(inquiry: Inquiry) -> Iterator[Trial]:
        yield from trials(inquiry)
        problem, leaf = inquiry.problem, inquiry.finding.leaf
        path, is_open = problem.program.paths[leaf], is_ok(inquiry.finding.ranks).any()
        may_open = path.has_special_case or guards.may_open(problem, leaf)
        for own in sides.in_own_units(problem, leaf) if may_open and is_open else ():
            for rows, found, among in trials(dataclasses.replace(inquiry, problem=own)):
                is_refused = is_ok(inquiry.finding.ranks[rows]) & ~is_ok(found.ranks)
                yield Trial(rows, found, among & is_refused)

    return both


@in_any_units
def guard(inquiry: Inquiry) -> Iterator[Trial]:
    problem, finding, whole = inquiry.problem, inquiry.finding, inquiry.finding.comparison
    leaf, path = finding.leaf, problem.program.paths[finding.leaf]
    if problem.options.step is not None or whole is None or not path.may_guard:
        return
    if whole.by_coordinate:
        yield from _among_coordinates(inquiry, whole)
    elif suspects := _in_large_leaf(problem, leaf):
        around = guards.around(problem, suspects, _own_slopes(problem, suspects))
        yield from _noted(inquiry, around)
        points = around.comparison.directions.points
        for row in np.unique(points[around.is_lost]):
            elements = around.comparison[None, around.is_lost & (points == row)]
            yield _flat_window(finding, row, elements, elements)
        yield _hidden_window(inquiry, around, around.is_blurred)


def _among_coordinates(inquiry: Inquiry, whole: Comparison) -> Iterator[Trial]:
    problem, rows = inquiry.problem, np.arange(len(inquiry.problem))
    is_open, is_unlike = _suspects(problem, whole)
    if not is_open.any():
        return
    around = guards.around(problem, whole.directions[is_open], whole.slopes.value[is_open])
    yield from _noted(inquiry, around)
    # Where curvature explains what the window takes, the slope on either side of its edge is right.
    found, is_off = around.comparison, whole.mismatched[is_open]
    is_doubted = whole.has_outline & (inquiry.finding.ranks == Rank.INCONCLUSIVE)[:, None]
    is_window = around.is_clear | (around.is_window & (is_off | is_doubted[is_open]))
    is_window &= is_unlike[is_open] & (found.wrong | ~around.is_blurred)
    if is_window.any():
        part = found[is_window]
        places = part.directions.points, part.directions.starts
        other = formula.decided(problem, _merged(whole, places, part))
        is_flat = (found.wrong & ~is_off)[is_window].any()
        other = other.concluding(other.ranks, Reason.FLAT_WINDOW if is_flat else Reason.NONE)
        yield Trial(rows, other, np.isin(rows, part.directions.points))
    yield _hidden_window(inquiry, around, around.is_blurred)


def _noted(inquiry: Inquiry, around: guards.Around) -> Iterator[Trial]:
    if places := guards.places(inquiry.problem, around.groups):
        rows = np.arange(len(inquiry.problem))
        yield Trial(rows, dataclasses.replace(inquiry.finding, guards=places))


def _suspects(problem: Problem, whole: Comparison) -> tuple[Flags, Flags]:
    """The coordinates that may be in a window, and those where long steps find another slope."""
    leaf, path = whole.directions.leaf, problem.program.paths[whole.directions.leaf]
    is_open = np.full(whole.gaps.shape, not path.can_hold or whole.gaps.shape[1] <= MOST_SUSPECTS)
    if not is_open.any():
        is_open[sides.pointed_at(problem, leaf, 1)[:2]] = True
    is_unlike = np.zeros_like(is_open)
    if is_open.any():
        inside = whole[is_open]
        # Where short steps find f flat, the error bar may only be the distance to long ones.
        allowed = inside.budget.differences * (inside.slopes.value != 0) + inside.budget.tolerance
        is_unlike[is_open] = _is_suspect(problem, inside.directions, inside.slopes.value, allowed)
        # On a kink, both slopes may be from outside a window whose edge is hidden.
        is_apart = inside.on_kink & (inside.gaps > inside.slopes.kink / 2 + allowed)
        is_open[is_open] = is_unlike[is_open] | is_apart
    return foremost(is_open, whole.gaps, MOST_SUSPECTS), is_unlike


@in_any_units
def along_tie(inquiry: Inquiry) -> Iterator[Trial]:
    """Alone, a tied element meets a corner. Only a move of all alike shows their window."""
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    if problem.program.leaves[leaf].coordinates > 1 and (moves := _alike(inquiry)):
        yield from _along(inquiry, guards.around(problem, moves))


@in_any_units
def under_tie(inquiry: Inquiry) -> Iterator[Trial]:
    """Any other tie hides its window from all moves but a few, which gradients beyond it choose."""
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    if problem.options.step or not guards.may_open(problem, leaf):
        return
    if not (inquiry.rows(Rank.NONSMOOTH).size or _is_worth_gathering(problem)):
        return
    lack, move = cone.lacking(sides.with_partners(problem, leaf))
    own = hull.columns(problem, leaf)
    rows = inquiry.rows(Rank.PASS, Rank.NONSMOOTH, among=peak(lack[:, own]) > 0)
    # Only a move within one leaf can be followed to the window's edges, for proof.
    if (alone := rows[~np.delete(lack[rows], own, -1).any(-1)][:MOST_SUSPECTS]).size:
        vectors = move[alone, own] / peak(move[alone, own])[:, None]
        moves = along_vectors(problem, leaf, list(vectors))[alone, np.arange(alone.size)]
        yield from _along(inquiry, around := guards.around(problem, moves))
        rows = np.setdiff1d(rows, alone[around.is_clear])
    yield hidden(inquiry, rows, guards.only_place(problem, leaf))


def _is_worth_gathering(problem: Problem) -> bool:
    """A search for ties brings a large model to the host, so it needs a guard's two edges."""
    return not problem.program.is_large or (
        bool(sides.beyond(problem, 1)) and sides.flips_both_ways(problem, 1)
    )


def _along(inquiry: Inquiry, around: guards.Around) -> Iterator[Trial]:
    for n in np.flatnonzero(around.is_lost):
        now = around.comparison[None, [n]]
        slopes = now.analytic.item(), now.slopes.value.item()
        finding = dataclasses.replace(inquiry.finding, comparison=now, along_tie=slopes)
        yield _flat_window(finding, now.directions.points.item(), now, None)
    yield _hidden_window(inquiry, around, around.is_blurred)


def _hidden_window(inquiry: Inquiry, around: guards.Around, among: Flags) -> Trial:
    places = guards.places(inquiry.problem, around.groups)
    return hidden(inquiry, around.comparison.directions.points[among], places)


def hidden(inquiry: Inquiry, points: Indices, places: tuple[Place, ...]) -> Trial:
    rows = np.arange(len(inquiry.problem))
    unsure = inquiry.finding.concluding(Rank.INCONCLUSIVE, Reason.HIDDEN_WINDOW, guards=places)
    return Trial(rows, unsure, np.isin(rows, points) & is_ok(inquiry.finding.ranks))


def _alike(inquiry: Inquiry) -> Directions | None:
    """A list of moves of the whole leaf alike, at the points where they may leave a window."""
    problem, leaf, whole = inquiry.problem, inquiry.finding.leaf, inquiry.finding.comparison
    if problem.options.step or whole is None or not problem.program.paths[leaf].has_guards:
        return None
    # Many kinks in a large leaf could look like a window, and so could noise where nothing is held.
    is_seen = whole.by_coordinate and problem.program.paths[leaf].can_hold
    is_open = is_seen or gradient_size(problem, leaf).peak == 0
    rows = inquiry.rows(Rank.PASS, Rank.NONSMOOTH, among=is_open)
    if not rows.size or (plan.is_costly(problem.program) and not _is_worth_gathering(problem)):
        return None
    moves = all_alike(problem, leaf)[rows, 0]
    lengths = first_share(differences.unit_of(problem, leaf)) * moves.scales
    # One step may clear the window too, so it gives only the error bar.
    error = differences.by_one_step(problem, moves, lengths).error
    return moves[_is_suspect(problem, moves, moves.read(problem.wide.gradients), PROOF * error)]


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
    inner = np.where(np.isnan(part.slopes.own_piece), part.slopes.value, part.slopes.own_piece)
    # Its outline must show within the size of the coordinate, and not only far from the point.
    live = differences.by_one_step(problem, part.directions, CLEAR * step)
    is_fine = CLEAR * np.abs(live.value - part.slopes.rival) < np.abs(live.value - inner)
    # A fine smooth ripple has such an outline too. Holding the branches flattens only a staircase.
    if path.can_hold:
        held = differences.by_one_step(problem.under(branches=Branches.WIDE), part.directions, step)
        is_fine &= np.abs(held.value - inner) < np.abs(held.value - part.slopes.rival)
    # Treads that come from rounding have no branches, but their slope is exactly zero.
    is_fine |= part.slopes.value == 0
    is_stair[now.has_outline], part, step = is_fine, part[is_fine], step[is_fine]
    if is_stair.any():
        known = {"sequence": part.slopes.sequence, "row": part.slopes.row}
        slopes = Slopes.of(part.slopes.rival, part.slopes.rival_error, step=step, **known)
        # A dead zone is really flat, however narrow it is.
        is_dead = guards.is_dead_zone(problem, part.directions, inner[is_fine])
        slopes[is_dead] = part.slopes[is_dead]
        slopes.rival[is_dead], slopes.rival_error[is_dead] = np.nan, np.inf
        other = _merged(now, is_stair, guards.beside(problem, part.directions, slopes))
        yield Trial(np.arange(len(problem)), formula.decided(problem, other), is_stair.any(-1))


def _is_suspect(problem: Problem, directions: Directions, slopes: Floats, allowed: Floats) -> Flags:
    lengths = problem.hair_share * windows.clearing_steps(directions.scales)
    up, down, _ = differences.measure(problem, directions, lengths)
    return np.asarray(windows.is_suspect((up - down) / (2 * lengths), slopes, allowed))


def _in_large_leaf(problem: Problem, leaf: int) -> Directions | None:
    """A list of the coordinates that gradients point to, and that a few steps do not clear."""
    points, indices, scores = sides.pointed_at(problem, leaf, 1)
    if plan.is_costly(problem.program) and indices.size:
        is_chosen = scores >= _least_score(problem)
        points, indices = points[is_chosen], indices[is_chosen]
    if not indices.size:
        return None
    suspects = sides.listed(problem, leaf, points, indices)
    if len(problem) > 1:
        return suspects
    slopes = _own_slopes(problem, suspects)
    return suspects[_is_suspect(problem, suspects, slopes, LEAST_TAKEN / 2 * np.abs(slopes))]


def _own_slopes(problem: Problem, suspects: Directions) -> Floats:
    """What gradients say of the point's own piece. Differences must then bear that out."""
    gradients = pointer.rule_free_gradient(problem, suspects.leaf)
    assert gradients is not None
    return suspects.read(gradients)


@remembered
def _least_score(problem: Problem) -> float:
    """Where evaluations are costly, all leaves share the time for suspects."""
    guarded = (n for n, path in enumerate(problem.program.paths) if path.may_guard)
    scores = np.sort(np.concatenate([sides.pointed_at(problem, n, 1)[2] for n in guarded]))
    count = int(plan.SEARCH_SECONDS / (FIRST_EVALUATIONS * problem.program.seconds))
    return float(scores[-max(count, FEWEST_SUSPECTS) :][0])


def _merged(whole: Comparison, places: Any, part: Comparison) -> Comparison:
    slopes, budget = copy.deepcopy((whole.slopes, whole.budget[...]))
    slopes[places], budget[places] = part.slopes, part.budget
    return dataclasses.replace(whole, slopes=slopes, budget=budget)
