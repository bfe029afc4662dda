"""Notes on gradients that are right, and of no use in training."""

import collections
import itertools
from collections.abc import Hashable

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import stride
from jaxcheck._numerics.draws import Purpose
from jaxcheck._render import text
from jaxcheck._verify import plan
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure import noise
from jaxcheck._verify.problem import Problem, attempted, gradient_size, nudged, variation

# Shares by which all leaves move. That is enough to wake a layer that starts at zero.
NEARBY = 0.03, 0.3
# Arrays with fewer different values than this, such as zeros, may be equal by design.
FEWEST_VALUES = 8


def notes(examination: Examination, arguments: Arguments) -> list[str]:
    """For a loss of several leaves. Other functions are often constant on purpose."""
    problem, leaves = examination.problem, examination.problem.program.leaves
    is_loss = [y.coordinates for y in problem.program.outputs] == [1]
    if not (is_loss and len(leaves) > 1 and examination.is_defined.all()):
        return []
    found = []
    if dead := _dead(problem, [x.leaf for x in examination.findings if x.verdict.ok]):
        found.append(
            f"The gradient of {text.listed([leaves[n].name for n in dead], 3)} is zero or only "
            "rounding, here and at nearby points, so training can learn nothing from it."
        )
    if pairs := _copies(problem, arguments):
        listed = text.listed([f"{leaves[a].name} and {leaves[b].name}" for a, b in pairs], 2)
        found.append(
            f"These hold the same values, but are separate leaves with a gradient each: {listed}. "
            "To tie them, keep one leaf and use it twice."
        )
    return found


def _dead(problem: Problem, leaves: list[int]) -> list[int]:
    def vanishing(run: Problem, among: list[int]) -> list[int]:
        steepest = variation(run, frozenset({0}))[0]
        effects = {n: gradient_size(run, n).peak[0] * run.scales[n][0] for n in among}
        return [n for n in among if effects[n] <= noise.UNRESOLVED * steepest < np.inf]

    dead = vanishing(problem, [n for n in leaves if problem.program.paths[n].outputs])
    for share in NEARBY[plan.is_costly(problem.program) :]:
        if dead:
            beside = nudged(problem, share, Purpose.NEARBY)
            dead = vanishing(beside, dead) if attempted(beside) else []
    return dead


def _copies(problem: Problem, arguments: Arguments) -> list[tuple[int, int]]:
    """Pairs of leaves of one argument that are equal, or that are so once one is transposed."""
    values, arrays = problem.points.values, arguments.arrays[0]
    by_shape: dict[Hashable, list[int]] = collections.defaultdict(list)
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for n, leaf in enumerate(problem.program.leaves):
        argument = arguments.tree.items[arguments.checked[n]].path[0]
        by_shape[argument, *sorted(leaf.shape)] += [n] * (leaf.coordinates >= FEWEST_VALUES)
    for key, members in by_shape.items():
        for n in members if len(members) > 1 else ():
            count = problem.program.leaves[n].coordinates
            sample = reductions.picked(values, n, np.arange(0, count, stride(count))[None])
            if np.unique(sample).size >= FEWEST_VALUES:
                size = reductions.size(values, n)
                groups[key, size.peak[0], np.float32(size.norm[0])].append(n)
    return [
        (a, b)
        for members in groups.values()
        for a, b in itertools.pairwise(members)
        if _are_copies(to_host(arrays[a]), to_host(arrays[b]))
    ]


def _are_copies(first: Value, second: Value) -> bool:
    return np.array_equal(first, second) or np.array_equal(first, second.T)
