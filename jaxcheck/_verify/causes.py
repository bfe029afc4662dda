"""Experiments that show why a gradient with the right formula is too far from the true one."""

import jax
import numpy as np

from jaxcheck._evaluate import reductions, tracing
from jaxcheck._evaluate.program import Pullback
from jaxcheck._evaluate.replays import Replayed
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr import compat, structure
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.replay import Bounded
from jaxcheck._numerics.arrays import Indices, largest
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FULL_PRECISION, limits
from jaxcheck._numerics.decide import Rank
from jaxcheck._verify import exceptions
from jaxcheck._verify.exceptions import Distance
from jaxcheck._verify.measure import convergence, formula, gaps, noise, values
from jaxcheck._verify.measure.finding import Reason
from jaxcheck._verify.measure.values import PLAIN_MARGIN
from jaxcheck._verify.problem import Problem, gradient_size, remembered

# A checkpoint is the cause if the error is this many times smaller without it. That is tried for
# errors of this many roundings or more.
CHECKPOINT_GAIN, CHECKPOINT_ROUNDINGS = 4, 4


def of(distance: Distance) -> tuple[Indices | Rank, Reason]:
    """The verdicts, and the reason for the gravest."""
    run, leaf = distance.run, distance.finding.leaf
    if run.variant.converges:
        efforts, as_is = run.variant.controls.efforts, run.under(converges=False, efforts=())
        cost, rounding = convergence.cost(as_is, efforts).gaps[leaf], gaps.native(as_is).gaps[leaf]
        allowed = formula.limit(run, leaf) * gradient_size(run, leaf).peak
        if ((cost.norm > rounding.norm) | (cost.peak > allowed)).any():
            # A loose tolerance is imprecise, but an adjoint that ran out of rounds is wrong.
            unfinished = convergence.cost(
                as_is, convergence.unfinished(as_is, efforts, adjoints=True)
            )
            gave_up = unfinished.gaps[leaf].peak > allowed
            reason = Reason.UNCONVERGED_ADJOINT if gave_up.any() else Reason.LOOSE_SOLVER
            return np.where(gave_up, Rank.WRONG, Rank.IMPRECISE), reason
    if len(run) == 1 and is_recomputed_otherwise(run, leaf):
        return Rank.WRONG, Reason.CHECKPOINT
    if (uncompiled := values.uncompiled(run)) is not None:
        errors = np.abs(uncompiled.gradients[leaf] - run.wide.gradients[leaf])
        if not distance.exceeds(PLAIN_MARGIN * errors).any():
            return Rank.IMPRECISE if _is_rounding(distance) else Rank.WRONG, Reason.MISCOMPILED
    if run.options.native_rtol is not None:
        return Rank.IMPRECISE, Reason.NATIVE_ERROR
    is_bad = distance.exceeds(np.abs(distance.errors) - exceptions.conditioning(run, leaf))
    reason = Reason.NATIVE_ERROR if is_bad.any() else Reason.ILL_CONDITIONED
    return np.where(is_bad, Rank.IMPRECISE, Rank.INCONCLUSIVE), reason


def _is_rounding(distance: Distance) -> bool:
    """The compiler may round otherwise than a plain run, which is then right only by luck."""
    run, leaf = distance.run, distance.finding.leaf
    unit = max(run.program.paths[leaf].unit, epsilon(run.program.paths[leaf].native))
    terms = largest(noise.of_gradient(run, leaf)) / DOUBLE_EPSILON + largest(distance.sizes)
    return largest(distance.errors) <= PLAIN_MARGIN * unit * terms


def is_recomputed_otherwise(problem: Problem, leaf: int) -> bool:
    """At one point: whether most of the error goes when checkpoints save their values.

    A backward pass that takes other branches than its forward pass is not rounding, so this counts
    below the limit too.
    """
    unit, error = problem.program.unit, gaps.native(problem).gaps[leaf].norm[0]
    least = max(CHECKPOINT_ROUNDINGS * unit, problem.options.native_rtol or 0)
    is_possible = problem.program.has_branches and not (
        problem.is_plain or limits(unit) is FULL_PRECISION
    )
    if not is_possible or not error > least * gradient_size(problem, leaf).norm[0]:
        return False
    if (saved := _without_checkpoints(problem)) is None:
        return False
    return bool(
        CHECKPOINT_GAIN * reductions.size(saved.gradients, leaf, problem.wide.gradients).norm[0]
        < error
    )


@remembered
def _without_checkpoints(problem: Problem) -> Pullback | None:
    program = problem.program
    if not isinstance(program, TracedProgram) or not program.trace.is_replayed:
        return None
    if not any(map(compat.is_checkpoint, structure.walk(program.trace.function))):
        return None
    trace = program.trace

    def saving() -> Replayed:
        pullback = tracing.changed_pullback(trace, compat.saving_everything)
        return jax.jit(lambda *inputs: Bounded().run(pullback, inputs))

    return program.compiled_otherwise(
        program.compiled.kept("saving", saving), problem.points, problem.cotangent
    )
