"""How far the other gradients of a problem lie from its wide one, in a few numbers for each leaf.

Most questions about a leaf are settled by these, so its elements need not come to the host. In a
large model, a gradient that was taken only for them is let go at once.
"""

from typing import NamedTuple

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches
from jaxcheck._evaluate.reductions import Size
from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics.arrays import Arrays
from jaxcheck._verify import cotangents, plan
from jaxcheck._verify.problem import Problem, remembered


class Second(NamedTuple):
    """The run with the second cotangent, and for each leaf its gap from what linearity demands."""

    outputs: Arrays
    gaps: list[Size]


class OwnBranches(NamedTuple):
    """The wide run on the branches of the native one, and each leaf's gap from those two."""

    outputs: Arrays
    from_wide: list[Size]
    from_native: list[Size]


@remembered
def native(problem: Problem, leaf: int) -> Size:
    return reductions.size(problem.native.gradients, leaf, problem.wide.gradients)


@remembered
def second(problem: Problem) -> Second:
    wide, run = problem.wide.gradients, plan.in_passing(cotangents.second(problem)).wide
    weight = cotangents.SECOND_WEIGHT
    gaps = [reductions.size(run.gradients, n, wide, weight) for n in range(len(wide))]
    return Second(run.outputs, gaps)


@remembered
def own_branches(problem: Problem, frozen: frozenset[Place]) -> OwnBranches:
    run = plan.in_passing(problem.under(branches=Branches.NATIVE, frozen=frozen)).wide
    gaps = (
        [reductions.size(other.gradients, n, run.gradients) for n in range(len(run.gradients))]
        for other in (problem.wide, problem.native)
    )
    return OwnBranches(run.outputs, *gaps)
