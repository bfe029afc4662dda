"""The weights that turn a function's outputs into one number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.program import Program, flattened
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._numerics.arrays import Arrays, Floats, finite, norm, power_of_two
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._verify import plan
from jaxcheck._verify.problem import Problem, remembered

# A power of two keeps a linear rule exact to the last bit, and the sign shows one that clips its
# cotangent or takes its absolute value.
SECOND_WEIGHT = -0.5
# A gradient has cancelled by chance if it is below this share of its mean under other signs.
UNLUCKY, SIGN_DRAWS = 0.25, 6
# That befalls so small a leaf often enough to be worth those gradients of a large model.
FEW_COORDINATES = 32


def problem_for(program: Program, points: Points, options: Options) -> Problem:
    """The points with the cotangent that the options ask for."""
    problem = Problem(program, points, [], options)
    outputs, wanted = program.outputs, options.cotangent

    def having(weights: Sequence[Any]) -> Problem:
        shapes = [(len(points), *y.shape) for y in outputs]
        return problem.weighted(map(_rounded, outputs, map(np.broadcast_to, weights, shapes)))

    if not isinstance(wanted, str):
        return having(_given(wanted, outputs))
    # A scalar loss gets the 1 of `jax.grad`, whatever other leaves give other outputs.
    shared = {n for path in program.paths if len(path.outputs) > 1 for n in path.outputs}
    is_loss = [y.coordinates == 1 and n not in shared for n, y in enumerate(outputs)]
    if wanted == "ones" or all(is_loss):
        return having([1.0] * len(outputs))
    rng = problem.rng(Purpose.COTANGENT)
    weights = [y.unflatten(random_weights(rng, y.coordinates)) for y in outputs]
    weights = [np.ones_like(w) if alone else w for w, alone in zip(weights, is_loss, strict=True)]
    return having(weights)


def is_random(problem: Problem) -> bool:
    return isinstance(problem.options.cotangent, str) and problem.options.cotangent == "random"


def moves_several(problem: Problem, leaf: int) -> bool:
    """Whether the leaf moves more than one element, and their weights are ours to choose."""
    outputs = (problem.program.outputs[n] for n in problem.program.paths[leaf].outputs)
    return is_random(problem) and sum(y.coordinates for y in outputs) > 1


@remembered
def second(problem: Problem) -> Problem:
    """The problem with a multiple of its cotangent, which shows a rule that is not linear."""
    return problem.weighted((SECOND_WEIGHT * w for w in problem.cotangent), SECOND_WEIGHT)


@remembered
def positive(problem: Problem) -> Problem | None:
    """The problem with weights of one sign, since mixed ones hide a sum that saturates.

    They are powers of two, which round as the 1 of the user's own sum does.
    """
    if not is_random(problem):
        return None
    weights = [
        np.where(w.real < 0, -w, w) if np.iscomplexobj(w) else power_of_two(np.abs(w))
        for w in problem.cotangent
    ]
    is_same = all(map(np.array_equal, weights, problem.cotangent))
    return None if is_same else problem.weighted(weights)


def uncancelled(problem: Problem, leaf: int) -> Floats:
    """The wide gradient's usual magnitudes where our random signs have made it cancel, else 0."""
    # The sign of a single weight changes nothing.
    has_signs = np.count_nonzero(np.hstack(flattened(problem.cotangent))[0]) > 1
    is_affordable = plan.keeps_gradients(problem) and not problem.program.is_large
    is_affordable |= problem.program.leaves[leaf].coordinates <= FEW_COORDINATES
    if not (has_signs and is_affordable and moves_several(problem, leaf)):
        return np.zeros((len(problem), 1))
    others = finite(np.array([x.wide.gradients[leaf] for x in _with_other_signs(problem)]))
    own, usual = problem.wide.gradients[leaf], np.abs(others).mean(0)
    return np.where((norm(own) < UNLUCKY * norm(usual))[:, None], usual, 0)


@remembered
def _with_other_signs(problem: Problem) -> list[Problem]:
    rng = problem.rng(Purpose.COTANGENT, 1)
    return [
        problem.weighted(w * rng.choice([-1, 1], w.shape[1:]) for w in problem.cotangent)
        for _ in range(SIGN_DRAWS)
    ]


def _rounded(output: Leaf, weights: Any) -> Any:
    """Wide weights that the output's own dtype holds exactly."""
    return output.unflatten(output.flatten(np.asarray(weights).astype(output.dtype)))


def _given(cotangent: Any, outputs: list[Leaf]) -> Arrays:
    items = [x for x in trees.flatten(cotangent).items if x.is_array or np.isscalar(x.value)]
    by_path = {item.as_leaf("").path: item.value for item in items}
    if len(outputs) == 1 and outputs[0].path == "" and isinstance(cotangent, list):
        by_path = {"": np.asarray(cotangent)}
    weights = []
    for output in outputs:
        value = by_path.get(output.path)
        if value is None or np.shape(value) != output.shape:
            found = "nothing" if value is None else f"shape {np.shape(value)}"
            raise UsageError(
                f"cotangent must match the output of f, but for {output.name}, of shape "
                f"{output.shape}, it has {found}. Pass a pytree like the output, or 'random'."
            )
        if np.iscomplexobj(value) and not output.is_complex:
            raise UsageError(f"cotangent is complex where {output.name} is real. Make it real.")
        weights.append(_rounded(output, value))
    if not all(np.isfinite(w).all() for w in weights) or not any(w.any() for w in weights):
        raise UsageError(
            "cotangent must be finite and not all zero, or the check would test nothing. "
            "Pass other weights, or 'random'."
        )
    return weights
