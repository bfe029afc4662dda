"""What rounding does to the function and to its gradient, measured by running them disturbed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import all_finite, weighted_sizes, weighted_sums
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._jaxpr.precision import FLOAT64, epsilon
from jaxcheck._jaxpr.structure import Equation
from jaxcheck._numerics.arrays import Flags, Floats, PerPoint, finite, spread_of, unbounded
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._numerics.steps import FEWEST_ULPS
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import (
    Problem,
    attempted,
    nudged,
    remembered,
    shifted,
    size,
    unless_refused,
    variation,
    weighted_value,
)

# Unrelated angles, each of which gives another pattern of disturbances.
PHASES = tuple(np.sqrt([2.0, 3.0, 5.0, 7.0, 13.0, 17.0, 23.0, 29.0]))
# A quantity is as noisy as the spread of a few disturbed runs, and perhaps this much more; and
# surely less noisy than this many times what a single run shows.
NOISE_MARGIN, ONE_RUN_MARGIN = 1.5, 1e3
# A large model gets only this many runs, and a number may be the worst of its millions.
FEW_RUNS, FEW_RUNS_MARGIN = 3, 10
# Two runs that order their operations differently agree to this many roundings.
VALUE_ROUNDINGS = 4
# Shares of a coordinate: a move that leaves a special point but changes no smooth gradient, and
# the finest detail that the shortest steps can resolve.
BESIDE, UNRESOLVED = 1e-9, 1e-12
# Two float32 runs of one formula agree to this share, as two in float64 do to `UNRESOLVED`.
ALIKE_IN_FLOAT32 = 1e-5
# Noise of more roundings than this is measured again for up to this many elements.
LOUD, MOST_ELEMENTS = 1e6, 16
# The same number of roundings for every sequence in float32, which has no such room to spare.
UNUSUAL = 100
# A share of a coordinate that is sure to change what it reaches.
FELT = 1e-4


def alike(problem: Problem) -> float:
    """The share to which two wide runs of one formula agree."""
    return ALIKE_IN_FLOAT32 if problem.program.in_float32 else UNRESOLVED


def finest(problem: Problem) -> float:
    """The share of a coordinate below which no step resolves any detail."""
    return max(UNRESOLVED, FEWEST_ULPS * epsilon(problem.program.widest))


@remembered
def rounded_runs(problem: Problem) -> list[Coordinates]:
    """Wide gradients that were rounded otherwise, which in float32 is sure to matter."""
    run = functools.partial(problem.program.randomly_rounded, problem.points, problem.cotangent)
    return [
        run(phase).gradients for phase in PHASES[: FEW_RUNS if problem.points.reading else None]
    ]


def of_readings(problem: Problem, read: Callable[[Coordinates], Floats]) -> Floats:
    """How far float32 may move some numbers that are read from the wide gradient."""
    runs = [read(gradients) for gradients in rounded_runs(problem)]
    return FEW_RUNS_MARGIN * unbounded(np.abs(runs - read(problem.wide.gradients)).max(0))


def in_float32(problem: Problem, directions: Directions) -> Floats:
    """For a list of directions, the noise of their outputs, looked into only if it is unusual."""
    outputs, points = problem.program.paths[directions.leaf].outputs, directions.points
    # Of the terms of an eager function, nothing is known but how far they vary.
    of_terms = epsilon(problem.program.widest) * variation(problem, outputs)[points]
    if not problem.program.is_traced:
        return np.asarray(of_terms)
    found = _of_values(problem, finest(problem))[0][sorted(outputs)].sum(0)[points]
    usual = of_terms + epsilon(problem.program.widest) * size(problem, outputs)[points]
    return of_function(problem, directions) if (found > UNUSUAL * usual).any() else found


def of_function(problem: Problem, directions: Directions, nudge: float = BESIDE) -> Floats:
    """For a list of directions, how far rounding in a traced function can move what they move."""
    outputs, points = problem.program.paths[directions.leaf].outputs, directions.points
    # A nudge below one rounding would leave the inputs as they are.
    nudge = max(nudge, finest(problem))
    found = _of_values(problem, nudge)[0][sorted(outputs)].sum(0)[points]
    # Loud noise may come from a term that the coordinate does not reach, such as a masked row.
    is_loud = found > LOUD * DOUBLE_EPSILON * size(problem, outputs)[points]
    is_loud |= (
        problem.program.paths[directions.leaf].is_elementwise
        and problem.program.leaves[directions.leaf].coordinates > 1
    )
    starts = np.unique(directions.starts[is_loud & (not directions.vectors)])
    for start in starts[:: len(starts) // MOST_ELEMENTS + 1]:
        own = directions.starts == start
        found[own] = np.minimum(found, _of_element(problem, directions.leaf, start, nudge)[points])[
            own
        ]
    return np.asarray(found)


@remembered
def _of_element(problem: Problem, leaf: int, index: int, nudge: float) -> PerPoint:
    # At a corner, f may follow the coordinate to one side only.
    shares = (nudge, -nudge)[: 1 + problem.program.paths[leaf].has_branches]
    noises = [of_move(problem, _moved(problem, leaf, index, share)) for share in shares]
    return unbounded(np.fmax.reduce(noises))


def of_move(problem: Problem, moved: Points) -> PerPoint:
    """The noise in the weighted value of a traced function, from the terms that a move changes."""
    run = functools.partial(problem.program.locally_rounded, problem.points, moved)
    plain, *others = (weighted_value(problem, run(phase)) for phase in (0, *PHASES))
    return np.asarray(np.abs(np.array(others) - plain).max(0))


@remembered
def reaches(problem: Problem, leaf: int, index: int, is_cause: Callable[[Equation], bool]) -> Flags:
    """Whether a move of one coordinate comes to the outputs through such an equation."""
    return ~all_finite(
        problem.program.marked(problem.points, _moved(problem, leaf, index, FELT), is_cause)
    )


def _moved(problem: Problem, leaf: int, index: int, share: float) -> Points:
    values = [x.copy() for x in problem.points.values]
    values[leaf][:, index] += share * np.maximum(
        np.abs(values[leaf][:, index]), problem.scales[leaf]
    )
    return problem.points.at(values)


def between_runs(problem: Problem, output: int) -> Floats:
    """How far two wide runs may differ in each element of an output, as where its terms cancel."""
    if not problem.program.is_traced:
        return np.zeros(problem.wide.outputs[output].shape)
    return VALUE_ROUNDINGS * _of_values(problem, BESIDE)[1][output]


def of_value(problem: Problem, outputs: Collection[int] = ()) -> PerPoint:
    """The same for the weighted sum of these outputs, or of all."""
    elements = [between_runs(problem, n) for n in range(len(problem.cotangent))]
    sizes = weighted_sizes(problem.cotangent, elements)
    return np.asarray((sizes[sorted(outputs)] if outputs else sizes).sum(0))


@remembered
def _of_values(problem: Problem, nudge: float) -> tuple[Floats, list[Floats]]:
    """The noise in the weighted sum of each output, and in its elements."""
    # Just beside the point, which may be on a jump, or take a branch that computes nothing.
    points = nudged(problem, nudge, Purpose.NEARBY).points
    plain = problem.program.randomly_rounded(points, [], 0).outputs
    largest, elements = np.zeros((len(plain), len(problem))), [np.zeros(y.shape) for y in plain]
    for phase in PHASES:
        run = problem.program.randomly_rounded(points, [], phase).outputs
        gaps = [y - z for y, z in zip(run, plain, strict=True)]
        largest = np.maximum(largest, np.abs(weighted_sums(problem.cotangent, gaps)))
        elements = [np.maximum(x, finite(np.abs(y))) for x, y in zip(elements, gaps, strict=True)]
    # Where one rounding can make the value NaN, rounding has swallowed all that there was.
    is_defined = np.isfinite(weighted_sums(problem.cotangent, plain))
    return np.where(is_defined, unbounded(largest), 0), elements


def of_gradient(problem: Problem, leaf: int) -> Floats:
    """How far rounding can move each element of a leaf's wide gradient."""
    if problem.program.is_traced:
        return NOISE_MARGIN * _randomly_rounded(problem)[leaf]
    return roughness(problem, leaf, least_nudge(problem, leaf))


def bound_on_gradient(problem: Problem, leaf: int) -> Floats:
    """A bound on the same that needs no compilation: float64 errs less than a narrower run."""
    errors = problem.native.gradients[leaf] - problem.wide.gradients[leaf]
    return bound_beside(problem, leaf, finite(np.abs(errors)))


def bound_beside(problem: Problem, leaf: int, native_errors: Floats) -> Floats:
    path = problem.program.paths[leaf]
    if path.native == FLOAT64 or path.formula != FLOAT64:
        return np.full((len(problem), 1), np.inf)
    # Terms of ordinary size may have cancelled in both runs alike.
    cancelled = UNRESOLVED * np.maximum(1, size(problem, path.outputs) / problem.scales[leaf])
    return np.asarray(cancelled[:, None] + native_errors)


@remembered
def _randomly_rounded(problem: Problem) -> list[Floats]:
    run = functools.partial(problem.program.randomly_rounded, problem.points, problem.cotangent)
    return spread_of(run(phase).gradients for phase in PHASES)


@remembered
def nearby(problem: Problem, draw: int) -> Problem:
    """The problem at one of several points that are off this one's ties."""
    return nudged(problem, FELT, Purpose.NEARBY, draw=draw)


@remembered
def terms(problem: Problem) -> list[PerPoint]:
    """For each leaf, how far the terms of its gradient would move f if they did not cancel.

    A loss in the forward pass may swell them at one point, so the least of a few counts.
    """
    others = (nearby(problem, n) for n in range(FEW_RUNS))
    found = (unless_refused(functools.partial(_terms, x)) for x in others)
    return list(finite(np.fmin.reduce([_terms(problem), *(x for x in found if x is not None)])))


def _terms(problem: Problem) -> Floats:
    """They show in the rounding of the backward pass alone."""
    program, phases = problem.program, PHASES[:FEW_RUNS]
    if program.is_traced:
        run = functools.partial(program.rounded_backward, problem.points, problem.cotangent)
        plain, runs = run(0), ((run(x), 1.0) for x in phases)
    else:
        plain = problem.wide
        runs = ((problem.weighted(x * w for w in problem.cotangent).wide, x) for x in phases)
    leaves = range(len(program.paths))
    gaps = [
        [reductions.size(x.gradients, n, plain.gradients, factor).peak for n in leaves]
        for x, factor in runs
    ]
    units = np.array([[epsilon(path.formula)] for path in program.paths])
    return np.asarray(np.max(gaps, 0) * problem.scales / units)


def least_nudge(problem: Problem, leaf: int) -> float:
    """A relative move of the inputs that is sure to change how the gradient rounds."""
    return FEWEST_ULPS * epsilon(problem.program.paths[leaf].formula)


def roughness(problem: Problem, leaf: int, nudge: float) -> Floats:
    """How far the gradient varies among nudged points. This one may be a special case."""
    return NOISE_MARGIN * _roughness(problem, nudge)[leaf]


def roughness_along(problem: Problem, directions: Directions, nudge: float) -> Floats:
    """The same for a list of directions. Along a move that keeps a tie, its pieces agree."""
    if not directions.vectors or problem.program.is_large:
        return directions.bound(roughness(problem, directions.leaf, nudge))
    runs = _nudged_gradients(problem, (nudge,) * len(problem.scales))
    return NOISE_MARGIN * spread_of([directions.along(x[directions.leaf])] for x in runs)[0]


@remembered
def bound_on_roughness(problem: Problem) -> list[PerPoint]:
    """For each leaf, far more than the norm of its roughness at the finest detail, from one run."""
    run = nudged(problem, finest(problem), Purpose.NUDGE).wide
    gaps = (
        reductions.bound(run.gradients, n, problem.wide.gradients)
        for n in range(len(run.gradients))
    )
    return [ONE_RUN_MARGIN * unbounded(gap.norm) for gap in gaps]


@remembered
def _roughness(problem: Problem, nudge: float) -> list[Floats]:
    return spread_of(_nudged_gradients(problem, (nudge,) * len(problem.program.leaves)))


@remembered
def sensitivity(problem: Problem, nudges: tuple[float, ...], of_data: float = 0) -> list[Floats]:
    """How far each wide gradient falls and rises when the leaves and the data are nudged."""
    moves = [np.zeros((2, *gradient.shape)) for gradient in problem.wide.gradients]
    for run in _nudged_gradients(problem, nudges, of_data):
        for (fall, rise), moved, base in zip(moves, run, problem.wide.gradients, strict=True):
            np.fmax(fall, base - moved, out=fall)
            np.fmax(rise, moved - base, out=rise)
    return moves


def _nudged_gradients(
    problem: Problem, nudges: Sequence[float], of_data: float = 0
) -> Iterator[Sequence[Floats]]:
    rng, values = problem.rng(Purpose.NUDGE), problem.points.values
    for seed in range(len(PHASES) // 2):
        pairs = zip(values, nudges, strict=True)
        moves = [finite(x * nudge * random_weights(rng, x.shape[-1])) for x, nudge in pairs]
        for sign in (1, -1):
            moved, jitter = (
                shifted(problem, moves, sign),
                (sign * of_data, seed) if of_data else None,
            )
            moved = dataclasses.replace(
                moved, points=dataclasses.replace(moved.points, jitter=jitter)
            )
            yield (attempted(moved) or problem.wide).gradients
