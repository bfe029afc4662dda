"""The function's value in the user's runs and in ours, which must be the same function."""

import numpy as np

from jaxcheck._evaluate.program import Pullback, all_finite, flattened
from jaxcheck._jaxpr.precision import coarsest, epsilon
from jaxcheck._jaxpr.replay import MOST_ITERATIONS
from jaxcheck._numerics.arrays import Arrays, Flags, finite, peak
from jaxcheck._numerics.budget import limits
from jaxcheck._verify.measure import differences, gaps, model_error, noise
from jaxcheck._verify.problem import Problem, remembered, variation

# Two runs of one function agree to this share of its size, unless its terms cancel.
VALUE_RTOL = 2e-6
# The compiler is at fault if a run without it is this many times better than the limit.
PLAIN_MARGIN = 30
# Limits on a loop's rounds are tried from the first of these up, by factors of the second. A moved
# point gets the limit after the first one that the point itself stays within.
FEWEST_ROUNDS, ROUNDS_GROWTH = 16, 8


def rounds_allowed(problem: Problem) -> int:
    """After a long step a loop may never end, so allow it little more than the points need."""
    rounds = FEWEST_ROUNDS
    while problem.program.has_loops and rounds * ROUNDS_GROWTH < MOST_ITERATIONS:
        outputs = differences.plain_outputs(problem.under(rounds=rounds))
        rounds *= ROUNDS_GROWTH
        if not differ(problem, outputs).any():
            return rounds
    return MOST_ITERATIONS


def is_lost_by_vmap(problem: Problem) -> bool:
    """Whether the function has another value under vmap, and its own without."""
    program = problem.program
    # A large model and a closed kernel take their moves one at a time anyway.
    if not program.is_traced or program.is_large or program.sites:
        return False

    def changed(run: Problem) -> int:
        return int(differ(run, differences.plain_outputs(run)).sum())

    return bool((count := changed(problem)) and changed(problem.under(sequential=True)) < count)


@remembered
def uncompiled(problem: Problem) -> Pullback | None:
    return problem.program.uncompiled(problem.points, problem.cotangent)


@remembered
def is_miscompiled(problem: Problem) -> bool:
    """Whether the value is finite but far off under `jit`, and right without the compiler."""
    outputs, unit = gaps.native(problem).outputs, max(path.unit for path in problem.program.paths)
    share = max(limits(unit).native, problem.options.rtol or 0)
    compiled = filter(None, (outputs, problem.program.compiled_alone(problem.points)))
    coarser = unit / max(epsilon(path.reference) for path in problem.program.paths)
    if len(problem) > 1 or not all_finite(outputs).all():
        return False
    if not any(differ(problem, y, share, coarser).any() for y in compiled):
        return False
    run = uncompiled(problem)
    return run is not None and not differ(problem, run.outputs, share / PLAIN_MARGIN).any()


def differ(problem: Problem, outputs: Arrays, share: float = 0.0, coarser: float = 1.0) -> Flags:
    """For each output, whether it is further from the wide one than `share`, or two runs may be.

    Args:
        coarser: How many times more coarsely than the wide run these outputs were rounded.
    """
    program, differs = problem.program, []
    constants = max((epsilon(dtype) for dtype, _ in program.constants), default=0)
    shares = np.full(len(outputs), max(share, VALUE_RTOL))
    for path in set(program.paths):
        narrow = epsilon(coarsest([path.reference, path.formula]))
        own = max(min(constants, epsilon(path.native)), narrow * limits(narrow).opaque)
        own = max(noise.VALUE_ROUNDINGS * own, model_error.SOLVER_RTOL * bool(path.solver))
        shares[sorted(path.outputs)] = np.maximum(shares[sorted(path.outputs)], own)
    triples = zip(*map(flattened, (outputs, problem.wide.outputs, problem.cotangent)), strict=True)
    for n, (y, z, weights) in enumerate(triples):
        # An output that nearly cancels is no more exact than its terms.
        terms = variation(problem, frozenset({n})) / peak(weights)
        apart, allowed = np.abs(y - z), shares[n] * np.fmax(peak(z), terms)[:, None]
        # At a minimum the slope says nothing of the size of the terms, so measure the noise.
        if coarser and (finite(apart) > allowed).any():
            allowed = allowed + coarser * noise.between_runs(problem, n).reshape(z.shape)
        differs.append(~((apart <= allowed) | (y == z) | (np.isnan(y) & np.isnan(z))).all(-1))
    return np.array(differs)
