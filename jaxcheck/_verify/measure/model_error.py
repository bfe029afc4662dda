"""The gap that a right formula shows because the function is itself an approximation.

A constant was rounded, a series was cut short, or a solver stopped at its tolerance. Where the
cause can be disturbed, the gap is measured again without it, and the change is the error.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator

import numpy as np

from jaxcheck._evaluate.program import Branches, Pullback, Variant
from jaxcheck._jaxpr import literals, structure
from jaxcheck._jaxpr.paths import Loop
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.structure import Equation
from jaxcheck._numerics.arrays import Floats, finite, peak
from jaxcheck._numerics.budget import FULL_PRECISION, SINGLE_EPSILON, limits
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.draws import Purpose
from jaxcheck._verify import plan
from jaxcheck._verify.measure import differences, noise
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import Problem, remembered, size

# More constants than this are moved together, with random signs, and not one at a time.
MOST_CONSTANTS = 16
# The sum of the changes over all `PHASES` then exceeds their true effect at this amplitude.
RANDOM_AMPLITUDE = 0.5
# Assumed for a solver that may not run on, as a share of the leaf's largest slope.
SOLVER_RTOL = 1e-4
# How far the slopes at a tie may lie from their middle, in mean distances of the pieces from it.
TIE_SPREAD = 8
# A series acts like this many roundings of its input.
INPUT_ROUNDINGS = 2


def assumed(problem: Problem, directions: Directions) -> Floats:
    """The part that cannot be measured, for a grid of directions."""
    path = problem.program.paths[directions.leaf]
    unit, error = epsilon(path.forward), np.zeros(directions.starts.shape)
    # The rounded constants of a series or an eager function cannot be seen, so assume them.
    if path.has_series or not problem.program.is_traced:
        roundings = limits(unit).series if problem.program.is_traced else limits(unit).opaque
        error += directions.bound(
            roundings * unit * np.abs(problem.wide.gradients[directions.leaf])
        )
    # Your run's branches may be held one rounding beyond where they apply, so allow that much.
    return error + _of_largest(
        problem, directions, unit * (problem.variant.branches == Branches.NATIVE)
    )


def of_solver(problem: Problem, directions: Directions) -> Floats:
    """The same for a solver that has not been run on."""
    is_opaque = problem.program.paths[directions.leaf].solver == Loop.OPAQUE
    share = SOLVER_RTOL * (is_opaque and not problem.variant.converges)
    return _of_largest(problem, directions, max(share, problem.inexactness))


def _of_largest(problem: Problem, directions: Directions, share: float) -> Floats:
    if not share:
        return np.zeros(directions.starts.shape)
    gradient = problem.wide.gradients[directions.leaf]
    # Along a vector, exact zeros earn nothing, or those of a large embedding would excuse anything.
    return directions.bound(
        share * peak(gradient)[:, None] * ((gradient != 0) | (not directions.vectors))
    )


def is_solver(eqn: Equation) -> bool:
    """Whether it is a loop or a callback, or has a rule that may run one."""
    return eqn.primitive.name == "while" or structure.is_opaque(eqn) or structure.has_rule(eqn)


def is_measurable(problem: Problem) -> bool:
    """Whether there is anything to disturb."""
    has_ties = problem.variant.branches == Branches.NATIVE
    return bool(problem.program.constants or problem.other_efforts or has_ties)


def measured(problem: Problem, directions: Directions, lengths: Floats, excess: Floats) -> Floats:
    """The rest, for a list of directions, with a single step of these lengths along each.

    Args:
        excess: How far each gap lies beyond the other terms of its budget.
    """
    leaf, program, error = directions.leaf, problem.program, np.zeros(len(directions))
    path, gradient = program.paths[leaf], problem.wide.gradients[leaf]
    plain = functools.cache(lambda: differences.by_one_step(problem, directions, lengths).value)

    def slope_less_plain(variant: Variant) -> Floats:
        disturbed = dataclasses.replace(problem, variant=variant)
        return np.asarray(differences.by_one_step(disturbed, directions, lengths).value - plain())

    @functools.cache
    def change_of_slope(variant: Variant) -> Floats:
        change, shares = slope_less_plain(variant), variant.controls.constants
        if not (path.has_branches and any(shares) and change.any()):
            return change
        # Rounding acts in proportion. A constant that must be exact, as the 2 of a bisection's
        # midpoint must, breaks the function whichever way it is moved.
        opposite = slope_less_plain(variant.having(constants=tuple(-float(x) for x in shares)))
        return np.where(2 * np.abs(change + opposite) < np.abs(change), change, 0)

    def change_of_gap(variant: Variant, *, is_in_function: bool) -> Floats:
        change = directions.along(_pullback(problem, variant).gradients[leaf] - gradient)
        if is_in_function or change.any():
            change -= change_of_slope(variant)
        return finite(np.abs(change))

    in_rules = frozenset().union(*(other.constants for other in program.paths))
    if in_rules and not plan.keeps_gradients(problem):
        # Add the two effects as if they never cancelled, which saves a run for each leaf.
        error += directions.bound(_of_gradient_alone(problem, frozenset())[leaf])
        error += sum(finite(np.abs(change_of_slope(x))) for x in moving(problem, in_rules))
    if not (error.any() and (excess > CLEAR * error).all()):
        error[:] = 0
        for variant in moving(problem, in_rules):
            error += change_of_gap(variant, is_in_function=bool(path.constants))
        if not in_rules.issuperset(program.constants):
            error += directions.bound(_of_gradient_alone(problem, in_rules)[leaf])
    # The solvers' remaining error is how far the gap moves between the last two efforts.
    if problem.other_efforts:
        variant = problem.variant.having(efforts=problem.other_efforts)
        error += change_of_gap(variant, is_in_function=True)
    if problem.variant.branches == Branches.NATIVE and problem.excuses_kinks:
        # Values that rounding made equal are a kink of the user's run, where either slope is right.
        # Two ties in one element cancel in half of the ways to break them, so many are tried.
        ways = (problem.variant.having(ties=ties) for ties in (1.0, -1.0, *noise.PHASES))
        error += TIE_SPREAD * np.mean([change_of_gap(x, is_in_function=True) for x in ways], 0)
        # So are pieces that lie within float32's rounding of the inputs, which no code can part.
        live, nudge = problem.under(branches=Branches.LIVE), FULL_PRECISION.inputs * SINGLE_EPSILON
        error += noise.roughness_along(live, directions, nudge)
    return noise.NOISE_MARGIN * error


def of_series(problem: Problem, directions: Directions) -> Floats:
    """What a series does beyond its assumed share, where terms cancel or are cut off."""
    leaf, path = directions.leaf, problem.program.paths[directions.leaf]
    unit, error = epsilon(path.forward), np.zeros(directions.starts.shape)
    if path.has_series and limits(unit) is FULL_PRECISION:
        error += directions.bound(noise.roughness(problem, leaf, INPUT_ROUNDINGS * unit))
    if path.has_series and not path.has_rule:
        # A series stops at terms too small for its dtype, and so loses their slopes too.
        swallowed = limits(unit).series * unit * size(problem, path.outputs)[directions.points]
        error += swallowed / (differences.REACH * np.maximum(directions.scales, 1))
    return error


def moving(problem: Problem, keys: Collection[literals.Key]) -> Iterator[Variant]:
    """Variants that move these constants by as much as rounding can have moved them."""
    constants = problem.program.constants
    is_chosen = np.array([key in keys for key in constants], bool)
    is_alone = is_chosen & np.array(list(map(literals.is_scalar, constants)), bool)
    is_alone &= is_alone.sum() <= MOST_CONSTANTS
    for number in np.flatnonzero(is_alone):
        yield problem.variant.having(constants=tuple(np.arange(len(constants)) == number))
    rng = problem.rng(Purpose.CONSTANTS)
    # An array that only a rule has was computed beforehand, and so took more than one rounding.
    in_rules = frozenset().union(*(path.constants for path in problem.program.paths))
    roundings = [
        1 if key in in_rules or literals.is_scalar(key) else limits(epsilon(key[0])).opaque
        for key in constants
    ]
    for phase in noise.PHASES if (together := is_chosen & ~is_alone).any() else ():
        signs = rng.choice([-RANDOM_AMPLITUDE, RANDOM_AMPLITUDE], len(constants))
        yield problem.variant.having(constants=tuple(signs * together * roundings), phase=phase)


@remembered
def _of_gradient_alone(problem: Problem, in_rules: frozenset[literals.Key]) -> list[Floats]:
    """The effect of the constants that the function lacks, and so no differences need measure."""
    totals = [np.zeros_like(gradient) for gradient in problem.wide.gradients]
    for variant in moving(problem, set(problem.program.constants) - in_rules):
        run = problem.program.wide(problem.points, problem.cotangent, variant.of_gradient)
        for total, moved, base in zip(totals, run.gradients, problem.wide.gradients, strict=True):
            total += np.nan_to_num(np.abs(moved - base), copy=False, posinf=0)
    return totals


def _pullback(problem: Problem, variant: Variant) -> Pullback:
    return plan.in_passing(dataclasses.replace(problem, variant=variant)).wide
