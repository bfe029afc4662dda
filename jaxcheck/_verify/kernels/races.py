"""Whether the gradient depends on the order in which the blocks of a kernel happen to run."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Pullback
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr import isolate, rewrite, structure
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.replay import Bounded
from jaxcheck._jaxpr.structure import Equation, Nesting
from jaxcheck._numerics.budget import FULL_PRECISION, limits
from jaxcheck._numerics.decide import Rank
from jaxcheck._numerics.draws import Purpose
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import Problem, nudged, remembered

# The gradient is taken this many more times, since a race need not show in every run.
REPEATS = 3
# Atomic additions in another order may move a sum by this many roundings.
REORDERED_FULL, REORDERED_HALF = 1000, 8
# A move by this share of each coordinate leaves a minimum behind.
FAR = 0.1


def found(problem: Problem, leaf: int) -> Finding | None:
    """A kernel is the same at every point, so the first one speaks for all."""
    if not problem.program.paths[leaf].is_opaque:
        return None
    first = _first_point(problem)
    path = first.program.paths[leaf]
    allowed = reordering(max(epsilon(path.native), path.unit))
    for reason, run in _other_runs(first):
        own = reductions.size(first.native.gradients, leaf)
        gap = reductions.size(run.gradients, leaf, first.native.gradients)
        apart = gap.norm[0] if gap.is_finite[0] else np.inf
        if (
            own.is_finite[0]
            and apart > allowed * own.norm[0]
            and apart > allowed * _terms(first, leaf)
        ):
            share = np.full(len(problem), apart / own.norm[0])
            return Finding.unmeasured(problem, leaf, Rank.WRONG, reason).having(error=share)
    return None


def _terms(problem: Problem, leaf: int) -> float:
    """Where a gradient's terms cancel, their size shows in the gradient some way off."""
    size = reductions.size(_some_way_off(problem).gradients, leaf)
    return float(size.norm[0]) if size.is_finite[0] else 0.0


@remembered
def _some_way_off(problem: Problem) -> Pullback:
    return nudged(problem, FAR, Purpose.NUDGE).native


def reordering(unit: float) -> float:
    """The share of a result that another order of summing may cost."""
    return unit * (REORDERED_FULL if limits(unit) is FULL_PRECISION else REORDERED_HALF)


def runs_natively(eqn: Equation) -> bool:
    """Whether it is a kernel that something other than our own interpreter runs."""
    is_kernel = eqn.primitive.name in structure.KERNELS
    return eqn.params["interpret"] is not True if is_kernel else structure.is_closed(eqn)


@remembered
def _first_point(problem: Problem) -> Problem:
    if (single := getattr(problem.program, "single", None)) is None:
        return problem
    return dataclasses.replace(problem.take(np.zeros(1, int)), program=single, known={})


@remembered
def _other_runs(problem: Problem) -> list[tuple[Reason, Pullback]]:
    program = problem.program
    return list(_runs(program, problem)) if isinstance(program, TracedProgram) else []


def _runs(program: TracedProgram, problem: Problem) -> Iterator[tuple[Reason, Pullback]]:
    eqns = list(structure.walk(program.trace.pullback))
    for _ in range(REPEATS * any(map(runs_natively, eqns))):
        yield Reason.RACE, program.native(problem.points, problem.cotangent)
    if not any(map(isolate.applies, eqns)):
        return

    def isolated(*inputs: structure.Value) -> list[structure.Value]:
        return Bounded().run(rewrite.rewritten(program.trace.pullback, _isolating), inputs)

    run = program.compiled.kept("isolated", lambda: jax.jit(isolated))
    if (result := program.compiled_otherwise(run, problem.points, problem.cotangent)) is not None:
        yield Reason.PARALLEL_STEPS, result


def _isolating(nesting: Nesting) -> Equation | None:
    if not isolate.applies(eqn := nesting[-1]):
        return None
    return rewrite.calling(nesting, functools.partial(isolate.isolated, eqn), "jaxcheck_isolated")
