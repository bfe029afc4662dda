"""Telling the error of a solver from a faulty rule.

An implicit rule is the derivative of the exact solution, not of the loop that stopped near it. So a
gradient that does not plainly fit the function is judged again with the solvers run to convergence.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxcheck._evaluate import hidden_solvers
from jaxcheck._evaluate.compiling import OutOfMemory, ReplayError
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr.solvers import Kind
from jaxcheck._numerics.arrays import Flags, Indices, PerPoint, norm, peak, reach
from jaxcheck._numerics.budget import FULL_PRECISION
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._render import text
from jaxcheck._verify import convergence, gaps, native, plan
from jaxcheck._verify.finding import Finding, Reason
from jaxcheck._verify.model_error import SOLVER_RTOL
from jaxcheck._verify.problem import Problem, gradient_size, remembered

# A solver's error, and its slope's, are usually within this many of its last rounds' changes; and
# those of one that converges slowly, within this many.
USUAL_JUMPS, MOST_JUMPS = 10, 100
# An adjoint whose error cannot be measured leaves a gap of up to this share unjudged.
UNMEASURED = FULL_PRECISION.native


# Judges the leaf's formula, and then its native gradient, in a variant of the problem.
Judge = Callable[[Problem], Finding]


def judge_with_solvers(problem: Problem, judge: Judge, notes: list[str]) -> Finding:
    finding = judge(problem)
    if not problem.program.solvers:
        return finding
    is_measured = np.zeros(len(problem), bool)
    if (rows := np.flatnonzero(_is_in_doubt(problem, finding))).size:
        try:
            finding, is_measured[rows] = _when_converged(problem, rows, finding, judge, notes)
        except OutOfMemory:
            raise
        except ReplayError as error:
            notes.append(f"jaxcheck could not run the solvers in f any further ({error}).")
            loops = convergence.on_way(problem, finding.leaf, Kind.ITERATIVE, Kind.ADAPTIVE)
            is_unknown = (finding.ranks == Rank.WRONG) & bool(loops)
            return finding.ruled(is_unknown, Rank.INCONCLUSIVE, Reason.UNMEASURED_SOLVER)
    finding = _with_hidden(problem, finding, judge, notes)
    is_open = (finding.ranks == Rank.WRONG) & ~is_measured
    if is_open.any() and _repeats(problem, finding.leaf):
        is_open &= _share(problem, finding) <= UNMEASURED
        return finding.ruled(is_open, Rank.INCONCLUSIVE, Reason.UNMEASURED_SOLVER)
    return finding


def _repeats(problem: Problem, leaf: int) -> set[int]:
    """Adjoints that solve an equation of their own, and so have an error of their own."""
    return {n for n, solver in convergence.on_way(problem, leaf, *Kind).items() if solver.is_repeat}


def _is_in_doubt(problem: Problem, finding: Finding) -> Flags:
    """Long steps change the number of rounds, so even a pass may rest on blurred differences."""
    steepest = gradient_size(problem, finding.leaf).peak
    is_blurred = ~(finding.outcome.error_bar <= SOLVER_RTOL * steepest) & ~finding.outcome.is_zero
    has_failed = np.isin(finding.ranks, (Rank.WRONG, Rank.INCONCLUSIVE, Rank.NONSMOOTH))
    # A solution that is stopped on purpose costs nothing once it is optimal (the envelope theorem).
    # An adaptive solver's stopped steps would vanish too, but the user's run does not take so many.
    if not convergence.on_way(problem, finding.leaf, Kind.ADAPTIVE):
        has_failed |= finding.ranks == Rank.STOPPED
    return np.asarray(has_failed | (is_blurred & (finding.ranks == Rank.PASS)))


def _when_converged(
    problem: Problem, rows: Indices, finding: Finding, judge: Judge, notes: list[str]
) -> tuple[Finding, Flags]:
    """The finding, and for each of the rows whether the solvers' error was measured there."""
    part, leaf = problem.take(rows), finding.leaf
    if (limit := convergence.limit(part, leaf)) is None:
        return finding, np.zeros(len(rows), bool)
    is_measured = limit.is_reached & _repeats(part, leaf).issubset(limit.chosen)
    if not limit.has_moved.any():
        return finding, is_measured
    other = judge(limit.problem)
    # A bisection that has settled is still a staircase to the shortest steps.
    if (unsure := np.flatnonzero(other.ranks == Rank.INCONCLUSIVE)).size and limit.finer:
        again = judge(limit.finer.take(unsure))
        other = other.adopting(unsure, again, again.ranks != Rank.INCONCLUSIVE)
    if (is_spoiled := other.ranks == Rank.IMPRECISE).any():
        cost = convergence.cost(part, limit.efforts).gaps[leaf]
        rounding = gaps.native(part).gaps[leaf].norm
        allowed = native.limit(part, leaf) * gradient_size(limit.problem, leaf).peak
        is_loose = is_spoiled & ((cost.norm > rounding) | (cost.peak > allowed))
        other = other.ruled(is_loose, Rank.IMPRECISE, Reason.LOOSE_SOLVER)
        # One that met its tolerance did as it was asked. One that gave up solved nothing.
        unfinished = convergence.cost(part, convergence.unfinished_adjoints(part, limit.efforts))
        is_unfinished = is_loose & (unfinished.gaps[leaf].peak > allowed)
        other = other.ruled(is_unfinished, Rank.WRONG, Reason.UNCONVERGED_ADJOINT)
    is_better = (other.ranks != Rank.INCONCLUSIVE) | ~is_ok(finding.ranks[rows])
    is_right = is_ok(other.ranks) | (other.ranks == Rank.IMPRECISE)
    is_better &= is_right | (finding.ranks[rows] != Rank.STOPPED)
    if (is_adopted := limit.is_reached & limit.has_moved & is_better).any():
        loops = convergence.on_way(part, leaf, *Kind).items()
        places = list(dict.fromkeys(str(loop.place) for n, loop in loops if limit.efforts[n]))
        notes.append(
            f"The gradient was judged against the converged solution of the loop at "
            f"{text.listed(places, 3)}. What its tolerance costs counts as native error."
        )
    return finding.adopting(rows, other, is_adopted), is_measured


def _with_hidden(problem: Problem, finding: Finding, judge: Judge, notes: list[str]) -> Finding:
    """A solver in a callback cannot be run on, but its results jump where its rounds change."""
    rows = np.flatnonzero(np.isin(finding.ranks, (Rank.WRONG, Rank.INCONCLUSIVE)))
    if not (rows.size and (hidden := convergence.on_way(problem, finding.leaf, Kind.HIDDEN))):
        return finding
    part = problem.take(rows)
    jump, number = max((_jumps(part)[n], n) for n in hidden)
    if not (_share(problem, finding)[rows] <= MOST_JUMPS * jump).any():
        return finding
    notes.append(
        f"The results of the callback at {hidden[number].place} move in jumps of {jump:.0e} of "
        "their size, as those of a solver with a tolerance do. "
        f"{USUAL_JUMPS * jump:.0e} of the largest slope was allowed for that."
    )
    other = judge(dataclasses.replace(part, solver_error=USUAL_JUMPS * jump))
    is_open = np.isin(other.ranks, (Rank.WRONG, Rank.INCONCLUSIVE))
    is_open &= _share(part, other) <= MOST_JUMPS * jump
    return finding.adopting(rows, other.ruled(is_open, Rank.INCONCLUSIVE, Reason.UNMEASURED_SOLVER))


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
