"""Pointing at the elements that a hand-written rule may have got wrong.

The widened function has lost its custom rules, so JAX's own rules give it a second gradient. That
one can be wrong too, as at the zero of a safe norm. It says where to look, and differences judge.
"""

import dataclasses

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches, Variant
from jaxcheck._evaluate.reductions import Size
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._jaxpr.structure import FLOAT64, epsilon
from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FORMULA_RTOL, RANDOM_WALK
from jaxcheck._verify import differences, directions, model_error, noise, plan
from jaxcheck._verify.problem import Problem, remembered, size

# An element is a sum of terms, each of which may be off by the tolerance.
RTOL = RANDOM_WALK * FORMULA_RTOL


@dataclasses.dataclass(frozen=True)
class Lead:
    """Where a leaf's wide gradient differs from the rule-free one. Each array has a row per point.

    Attributes:
        number: How many elements differ.
        indices: A few of them, the worst first.
        claimed: The wide gradient at those, and then along each direction of the first pass.
        expected: The same of the rule-free gradient, and `size`, the size of all of it.
        model_error: How far rounded constants can part the two.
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
    found = _compared(problem, leaves := _worth_pointing_at(problem))
    in_rules = frozenset().union(*(path.constants for path in problem.program.paths))
    # Only a constant in a function with a rule is in the rule-free gradient as well.
    for keys in (in_rules, set(problem.program.constants) - in_rules) if found else ():
        for variant in model_error.moving(problem, keys):
            run = problem.program.wide(problem.points, problem.cotangent, variant.of_gradient)
            changes = {n: _read(problem, run.gradients, n, x.indices) for n, x in found.items()}
            del run  # Before the next is taken.
            other = _rule_free(problem, variant, leaves) if keys is in_rules else None
            for n, lead in found.items():
                change = changes[n] - lead.claimed
                change -= _read(problem, other, n, lead.indices) - lead.expected if other else 0
                lead.model_error[...] += noise.NOISE_MARGIN * finite(np.abs(change))
            del other
    return found


def _worth_pointing_at(problem: Problem) -> list[int]:
    program, methods = problem.program, plan.methods_of(problem)
    is_coarse = any(epsilon(dtype) > FORMULA_RTOL for dtype, _ in program.constants)
    return [
        n
        for n, path in enumerate(program.paths)
        if methods[n] == "directions" and problem.variant.branches == Branches.LIVE
        if path.has_rule or is_coarse or any(mask >> n & 1 for mask in program.stops.values())
        if path.reference == path.formula == FLOAT64 and not (path.solver or path.is_opaque)
    ]


def _rule_free(problem: Problem, variant: Variant, leaves: list[int]) -> Coordinates | None:
    run = problem.program.rule_free(problem.points, problem.cotangent, variant, leaves)
    return run.gradients if run else None


def _compared(problem: Problem, leaves: list[int]) -> dict[int, Lead]:
    wide, found = problem.wide.gradients, {}
    if not leaves or (other := _rule_free(problem, problem.variant, leaves)) is None:
        return {}
    for n in leaves:
        whole, count = reductions.size(other, n), problem.program.leaves[n].coordinates
        usual = np.where(whole.is_finite, whole.norm, whole.peak) / np.sqrt(count)
        swallowed = DOUBLE_EPSILON * size(problem, problem.program.paths[n].outputs)
        floor = usual + swallowed / (differences.REACH * problem.scales[n] * RTOL)
        if not (reductions.size(other, n, wide).peak > RTOL * floor).any():
            continue
        number, indices = reductions.outliers(other, wide, n, floor, RTOL)
        if number.any():
            claimed, expected = (_read(problem, x, n, indices) for x in (wide, other))
            found[n] = Lead(number, indices, claimed, expected, whole, np.zeros_like(claimed))
    return found


def _read(problem: Problem, gradients: Coordinates, leaf: int, indices: Indices) -> Floats:
    along = reductions.projected(gradients, leaf, directions.joint_keys(problem, leaf))
    return np.hstack([reductions.picked(gradients, leaf, indices), along])
