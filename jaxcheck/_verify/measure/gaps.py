"""How far the other gradients of a problem lie from its wide one, in a few numbers for each leaf.

Most questions about a leaf are settled by these, so its elements need not come to the host. In a
large model, a gradient that was taken only for them is let go at once.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches, Pullback
from jaxcheck._evaluate.reductions import Size
from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics.arrays import Arrays
from jaxcheck._verify import plan
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.measure.noise import PHASES
from jaxcheck._verify.problem import Problem, remembered


class Run(NamedTuple):
    """The outputs of another run, and for each leaf the gap between two gradients."""

    outputs: Arrays
    gaps: list[Size]


@remembered
def native(problem: Problem) -> Run:
    """The native gradient less the wide one."""
    run = plan.in_passing(problem).native
    return _between(run, problem.wide, reductions.size)


@remembered
def second(problem: Problem) -> Run:
    """The wide gradient for the second cotangent, less what linearity demands."""
    wide = problem.wide
    run = plan.in_passing(cotangents.second(problem)).wide
    return _between(run, wide, factor=cotangents.SECOND_WEIGHT)


@remembered
def of_branches(problem: Problem, frozen: frozenset[Place]) -> Run:
    """The wide gradient on the branches of the native run, less the wide one."""
    own = plan.in_passing(problem.under(branches=Branches.NATIVE, frozen=frozen))
    return _between(own.wide, problem.wide)


@remembered
def of_rounding(problem: Problem) -> Run:
    """The wide gradient when it is rounded otherwise, less the wide one."""
    run = problem.program.randomly_rounded(problem.points, problem.cotangent, PHASES[0])
    return _between(run, problem.wide)


def _between(
    run: Pullback, other: Pullback, size: Callable[..., Size] = reductions.bound, factor: float = 1
) -> Run:
    gaps = [size(run.gradients, n, other.gradients, factor) for n in range(len(run.gradients))]
    return Run(run.outputs, gaps)
