"""That a gap is the error of a solver, and no fault of a rule.

An implicit rule is the derivative of the exact solution, not of the loop that stopped near it. So a
gradient that does not plainly fit the function is judged again with the solvers run to convergence.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxcheck._evaluate import hidden_solvers
from jaxcheck._evaluate.compiling import OutOfMemory, ReplayError
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr.converge import FAR
from jaxcheck._jaxpr.solvers import Kind
from jaxcheck._numerics.arrays import Flags, Indices, PerPoint, norm, peak, reach
from jaxcheck._numerics.budget import FULL_PRECISION
from jaxcheck._numerics.decide import CLEAR, Rank
from jaxcheck._render import text
from jaxcheck._verify import plan
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import convergence, formula
from jaxcheck._verify.measure.directions import planned
from jaxcheck._verify.measure.finding import Finding, Reason, joined
from jaxcheck._verify.measure.model_error import SOLVER_RTOL
from jaxcheck._verify.measure.refine import refined
from jaxcheck._verify.problem import Problem, gradient_size, remembered

# A solver's error, and its slope's, are usually within this many of its last rounds' changes; and
# those of one that converges slowly, within this many.
USUAL_JUMPS, MOST_JUMPS = 10, 100
# An adjoint whose error cannot be measured leaves a gap of up to this share unjudged.
UNMEASURED = FULL_PRECISION.native


def unconverged(inquiry: Inquiry) -> Iterator[Trial]:
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    if not (problem.program.solvers and (rows := np.flatnonzero(_is_in_doubt(inquiry))).size):
        return
    # Adjoints that solve an equation of their own have an error of their own.
    repeats = {n for n, x in convergence.on_way(problem, leaf, *Kind).items() if x.is_repeat}
    is_unmeasured, most = np.full(len(problem), bool(repeats)), UNMEASURED
    try:
        if limit := convergence.limit(problem.take(rows), leaf, formula.limit(problem, leaf)):
            is_unmeasured[rows] &= ~(limit.is_reached & repeats.issubset(limit.chosen))
            yield from _at_limit(inquiry, rows, limit)
    except OutOfMemory:
        raise
    except ReplayError as error:
        inquiry.notes.append(f"jaxcheck could not run the solvers in f any further ({error}).")
        is_unmeasured[:], most = True, np.inf
    if inquiry.rows(Rank.WRONG, among=is_unmeasured).size:
        unsure = inquiry.finding.concluding(Rank.INCONCLUSIVE, Reason.UNMEASURED_SOLVER)
        is_unmeasured &= (inquiry.finding.ranks == Rank.WRONG) & ~(_share(problem, unsure) > most)
        yield Trial(np.arange(len(problem)), unsure, is_unmeasured)


def _is_blurred(inquiry: Inquiry) -> Flags:
    """Long steps change the number of rounds, so even a pass may rest on blurred differences."""
    outcome, steepest = (
        inquiry.finding.outcome,
        gradient_size(inquiry.problem, inquiry.finding.leaf),
    )
    return np.asarray(~(outcome.error_bar <= SOLVER_RTOL * steepest.peak) & ~outcome.is_zero)


def _is_in_doubt(inquiry: Inquiry) -> Flags:
    problem, finding = inquiry.problem, inquiry.finding
    has_failed = np.isin(finding.ranks, (Rank.WRONG, Rank.INCONCLUSIVE, Rank.NONSMOOTH))
    # A solution that is stopped on purpose costs nothing once it is optimal (the envelope theorem).
    # An adaptive solver's stopped steps would vanish too, but the user's run does not take so many.
    if not convergence.on_way(problem, finding.leaf, Kind.ADAPTIVE):
        has_failed |= finding.ranks == Rank.STOPPED
    return np.asarray(has_failed | (_is_blurred(inquiry) & (finding.ranks == Rank.PASS)))


def _at_limit(inquiry: Inquiry, rows: Indices, limit: convergence.Limit) -> Iterator[Trial]:
    """The finding for the converged function, and how far that is from the one as written."""
    part, leaf, before = inquiry.problem.take(rows), inquiry.finding.leaf, inquiry.finding
    # The slope may not have converged though the value has, as where a loop starts at its solution.
    is_wrong = (before.ranks == Rank.WRONG)[rows]
    stand_in = limit.problem if limit.has_moved.any() else limit.finer
    if not (stand_in and (is_open := limit.is_reached & (limit.has_moved | is_wrong)).any()):
        return
    # A loop that stops far from its limit, or runs out of rounds, is judged as it is written.
    efforts = stand_in.variant.controls.efforts
    moved, drift = convergence.drift(part, leaf, efforts)
    capped = convergence.drift(part, leaf, convergence.unfinished(part, efforts, adjoints=False))
    # The limit is a share of the largest slope, and must not hide a smaller element that is off.
    share = formula.limit(part, leaf)
    error = before.outcome.error[rows]
    if before.elements is not None and len(inquiry.problem) == 1:  # A direction dilutes it.
        error = np.fmax(error, peak(formula.errors_of(before.elements) * before.elements.wrong))
    most = np.where(error > share, share / CLEAR, share)
    is_open &= (moved < FAR) & (capped.of_function <= most)
    # If the value stood still, more effort must have moved the slope by a good part of the gap.
    gap = np.fmin(_share(inquiry.problem, before), before.outcome.error)[rows]
    is_open &= limit.has_moved | (gap < np.fmax(CLEAR * drift, SOLVER_RTOL))
    # So is a loop whose gradient was in doubt only for a kink that more effort leaves in place.
    is_kinked = ((before.ranks == Rank.NONSMOOTH) & ~_is_blurred(inquiry))[rows]
    if (is_open & is_kinked).any():
        written, solved = (refined(x, planned(part, leaf)).on_kink for x in (part, stand_in))
        is_open &= ~is_kinked | (written & ~solved).any(-1)
    if not is_open.any():
        return
    other = inquiry.judge(stand_in)
    # A bisection that has settled is still a staircase to the shortest steps.
    if (unsure := np.flatnonzero(other.ranks == Rank.INCONCLUSIVE)).size and limit.finer:
        other = joined(other, unsure, inquiry.judge(limit.finer.take(unsure)))
    yield Trial(
        rows, dataclasses.replace(other.having(drift=drift), converged=stand_in.variant), is_open
    )
    if inquiry.finding is not before:
        loops = convergence.on_way(part, leaf, *Kind).items()
        places = list(dict.fromkeys(str(loop.place) for n, loop in loops if efforts[n]))
        inquiry.notes.append(
            f"The gradient was judged against the converged solution of the loop at "
            f"{text.listed(places, 3)}. What its tolerance costs counts as native error."
        )


def hidden(inquiry: Inquiry) -> Iterator[Trial]:
    """A solver in a callback cannot be run on, but its results jump where its rounds change."""
    problem, rows = inquiry.problem, inquiry.rows(Rank.WRONG, Rank.INCONCLUSIVE)
    if not (callbacks := convergence.on_way(problem, inquiry.finding.leaf, Kind.HIDDEN)):
        return
    part = problem.take(rows)
    jump, number = max((_jumps(part)[n], n) for n in callbacks)
    if (
        not jump
        or not (is_small := _share(problem, inquiry.finding)[rows] <= MOST_JUMPS * jump).any()
    ):
        return
    inquiry.notes.append(
        f"The results of the callback at {callbacks[number].place} move in jumps of {jump:.0e} of "
        "their size, as those of a solver with a tolerance do. "
        f"{USUAL_JUMPS * jump:.0e} of the largest slope was allowed for that."
    )
    other = inquiry.judge(dataclasses.replace(part, inexactness=USUAL_JUMPS * jump))
    yield Trial(rows, other, is_small)
    is_open = np.isin(other.ranks, (Rank.WRONG, Rank.INCONCLUSIVE)) & is_small
    yield Trial(rows, other.concluding(Rank.INCONCLUSIVE, Reason.UNMEASURED_SOLVER), is_open)


@remembered
def _jumps(problem: Problem) -> dict[int, float]:
    """For each callback, measured from its inputs at the first of the points."""
    program, first = problem.program, problem.take(np.zeros(1, int))
    assert isinstance(program, TracedProgram)
    inputs = program.observed_inputs(first.points, first.cotangent)
    return hidden_solvers.jumps(program.trace, program.solvers, inputs)


def _share(problem: Problem, finding: Finding) -> PerPoint:
    """The largest gap over the largest slope, both weighted by the reach of their elements."""
    gradient, values = problem.wide.gradients[finding.leaf], problem.points.values[finding.leaf]
    size = peak if plan.methods_of(problem)[finding.leaf] == "coordinates" else norm
    return finding.outcome.gap / size(gradient * reach(values))
