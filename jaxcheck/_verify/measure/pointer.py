"""Pointing at the elements that a hand-written rule may have got wrong.

The widened function has lost its custom rules, so JAX's own rules give it a second gradient. That
one can be wrong too, as at the zero of a safe norm. It says where to look, and differences judge.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches, Variant, all_finite
from jaxcheck._evaluate.reductions import Size
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._jaxpr import hardware
from jaxcheck._jaxpr.analysis import union
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite, unbounded
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FORMULA_RTOL, RANDOM_WALK
from jaxcheck._numerics.draws import Purpose
from jaxcheck._verify import plan
from jaxcheck._verify.measure import differences, directions, kinks, model_error, noise
from jaxcheck._verify.problem import Problem, attempted, nudged, remembered, size

# What to keep of one leaf of a gradient, so that the rest can be let go.
Keep = Callable[[Coordinates, int], Value]

# An element is a sum of terms, each of which may be off by the tolerance.
RTOL, RTOL_IN_FLOAT32 = RANDOM_WALK * FORMULA_RTOL, RANDOM_WALK * noise.ALIKE_IN_FLOAT32


@dataclasses.dataclass(frozen=True)
class Lead:
    """Where a leaf's wide gradient differs from the rule-free one. Each array has a row per point.

    Attributes:
        number: How many elements differ.
        indices: A few of them, the worst first.
        claimed: The wide gradient at those, and then along each direction of the first pass.
        expected: The same of the rule-free gradient, and `size`, the size of all of it.
        model_error: How far rounded constants can part the two, or rounding in float32.
    """

    number: Indices
    indices: Indices
    claimed: Floats
    expected: Floats
    size: Size
    model_error: Floats

    @property
    def elements(self) -> slice:
        return slice(self.indices.shape[1])

    @property
    def directions(self) -> slice:
        return slice(self.indices.shape[1], None)

    @property
    def gaps(self) -> Floats:
        return np.abs(self.claimed - self.expected)[:, self.elements]

    @property
    def is_suspect(self) -> Flags:
        return (self.gaps > self.model_error[:, self.elements]) & (self.number > 0)[:, None]


@remembered
def leads(problem: Problem) -> dict[int, Lead]:
    """A lead for each leaf in which the two gradients differ."""
    leaves = _worth_pointing_at(problem)
    if not leaves or (other := _rule_free(problem, problem.variant, leaves)) is None:
        return {}
    found = _with_errors(problem, leaves, _leads(problem, leaves, other, other))
    # Coarse constants part the two in every element, so a small fault stands out only beyond their
    # effect there. That takes whole gradients, which a large model is spared if a fault is plain.
    is_spared = bool(problem.points.reading)
    unsure = [n for n, x in found.items() if not (is_spared and x.is_suspect.any())]
    if unsure and _has_coarse_constants(problem) and not (is_spared and problem.program.in_float32):
        nearest = _nearest(problem, leaves, unsure, other)
        found |= _with_errors(problem, leaves, _leads(problem, unsure, other, nearest))
    return found


def _with_errors(problem: Problem, leaves: list[int], found: dict[int, Lead]) -> dict[int, Lead]:
    def read(gradients: Coordinates, leaf: int) -> Floats:
        return _read(problem, gradients, leaf, found[leaf].indices)

    for leaf, ours, theirs in _disturbed(problem, leaves, list(found), read, read):
        lead = found[leaf]
        change = ours - lead.claimed - (0 if theirs is None else theirs - lead.expected)
        lead.model_error[...] += noise.NOISE_MARGIN * finite(np.abs(change))
    for leaf, lead in found.items() if problem.program.in_float32 else ():
        lead.model_error[...] += finite(
            noise.of_readings(problem, functools.partial(read, leaf=leaf))
        )
    return found


@remembered
def jumps(problem: Problem) -> dict[int, Floats]:
    """How far the rule-free gradient moves at each lead's elements, when all ties are broken."""
    beside = nudged(problem, noise.UNRESOLVED, Purpose.NUDGE)
    moved = _rule_free(beside, problem.variant, _worth_pointing_at(problem))
    return {
        n: unbounded(np.abs(reductions.picked(moved, n, x.indices) - x.expected[:, x.elements]))
        if moved
        else np.full(x.indices.shape, np.inf)
        for n, x in leads(problem).items()
    }


def _worth_pointing_at(problem: Problem) -> list[int]:
    program, methods = problem.program, plan.methods_of(problem)
    is_coarse, stopped = _has_coarse_constants(problem), union(program.stops.values())
    return [
        n
        for n, path in enumerate(program.paths)
        # In float32, the two gradients tell apart what the differences of one element cannot.
        if methods[n] == "directions" or (program.in_float32 and path.has_rule)
        if problem.variant.branches == Branches.LIVE
        if (path.has_rule and problem.doubts_rules) or is_coarse or stopped >> n & 1
        if problem.is_widened(n) and not (path.solver or path.is_opaque)
    ]


def _has_coarse_constants(problem: Problem) -> bool:
    return any(epsilon(dtype) > FORMULA_RTOL for dtype, _ in problem.program.constants)


@remembered
def rule_free(problem: Problem, *leaves: int) -> Coordinates | None:
    """JAX's own gradient of the widened function in these leaves, if it has one."""
    return _rule_free(problem, problem.variant, list(leaves))


def rule_free_size(problem: Problem, leaf: int) -> Size | None:
    """Its size in one leaf, or None if that is unknown or the same as the wide gradient's."""
    if leaf in (pointed := _worth_pointing_at(problem)):
        return lead.size if (lead := leads(problem).get(leaf)) else None
    # The other leaves share one compilation.
    paths = enumerate(problem.program.paths)
    rest = [n for n, x in paths if x.has_rule and not (x.is_opaque or x.solver or n in pointed)]
    found = rule_free(problem, *rest) if leaf in rest else None
    return reductions.size(found, leaf) if found else None


def rule_free_gradient(problem: Problem, leaf: int) -> Coordinates | None:
    """Gradients that owe nothing to a rule in this leaf, if those can be had; else the wide ones.

    They are NaN, or None, at made-up points that are outside the function's domain.
    """
    if leaf in (leaves := _worth_pointing_at(problem)) and (found := rule_free(problem, *leaves)):
        return found
    return _defined(problem)


@remembered
def _defined(problem: Problem) -> Coordinates | None:
    if len(problem) > 1:
        return Coordinates(kinks.defined(problem)[1])
    run = attempted(problem)
    return run.gradients if run and all_finite(run.outputs)[0] else None


def _rule_free(problem: Problem, variant: Variant, leaves: list[int]) -> Coordinates | None:
    run = problem.program.rule_free(problem.points, problem.cotangent, variant, leaves)
    return run.gradients if run else None


def _leads(
    problem: Problem, leaves: list[int], rule_free: Coordinates, nearest: Coordinates
) -> dict[int, Lead]:
    """The elements in which the wide gradient differs from the `nearest` that would be right."""
    wide, sizes = problem.wide.gradients, {n: reductions.size(rule_free, n) for n in leaves}
    floors, found, rtol = {}, {}, RTOL_IN_FLOAT32 if problem.program.in_float32 else RTOL
    for n, whole in sizes.items():
        usual = np.where(whole.is_finite, whole.norm, whole.peak)
        usual = usual / np.sqrt(problem.program.leaves[n].coordinates)
        swallowed = DOUBLE_EPSILON * size(problem, problem.program.paths[n].outputs)
        floor = usual + swallowed / (differences.REACH * problem.scales[n] * rtol)
        if (reductions.bound(nearest, n, wide).peak > rtol * floor).any():
            floors[n] = floor
    for n, (number, indices) in reductions.outliers(nearest, wide, floors, rtol).items():
        if number.any():
            claimed, expected = (_read(problem, x, n, indices) for x in (wide, rule_free))
            found[n] = Lead(number, indices, claimed, expected, sizes[n], np.zeros_like(claimed))
    return found


def _read(problem: Problem, gradients: Coordinates, leaf: int, indices: Indices) -> Floats:
    along = reductions.projected(gradients, leaf, directions.joint_keys(problem, leaf))
    return np.hstack([reductions.picked(gradients, leaf, indices), along])


def _disturbed(
    problem: Problem, leaves: list[int], among: list[int], of_wide: Keep, of_rule_free: Keep
) -> Iterator[tuple[int, Value, Value]]:
    """For each move of the constants, and each leaf `among`, what is kept of the two gradients.

    Only a constant in a function with a rule can move the rule-free one, which is otherwise None.
    """

    def kept(gradients: Coordinates | None, keep: Keep) -> list[Value]:
        return [keep(gradients, n) if gradients else None for n in among]

    program, at = problem.program, (problem.points, problem.cotangent)
    in_rules = frozenset().union(*(path.constants for path in program.paths))
    for keys in (in_rules, set(program.constants) - in_rules) if among else ():
        for variant in model_error.moving(problem, keys):
            ours = kept(program.wide(*at, variant.of_gradient).gradients, of_wide)
            moved = _rule_free(problem, variant, leaves) if keys is in_rules else None
            theirs, moved = kept(moved, of_rule_free), None
            yield from zip(among, ours, theirs, strict=True)
            del ours, theirs


def _nearest(
    problem: Problem, leaves: list[int], among: list[int], rule_free: Coordinates
) -> Coordinates:
    """The rule-free gradient, moved towards the wide one as far as constants can move it."""
    wide, totals = problem.wide.gradients, dict.fromkeys(among, np.float32(0))

    def change_from(base: Coordinates) -> Keep:
        return lambda moved, n: (moved.array(n) - base.array(n)).astype(np.float32)

    changes = _disturbed(problem, leaves, among, change_from(wide), change_from(rule_free))
    with hardware.widely():
        for n, ours, theirs in changes:
            totals[n] += noise.NOISE_MARGIN * abs(ours if theirs is None else ours - theirs)
        nearest = list(rule_free.stored)
        for n in among:
            total, own = totals.pop(n), rule_free.array(n)
            nearest[n] = wide.array(n).clip(own - total, own + total)
    return Coordinates(nearest)
