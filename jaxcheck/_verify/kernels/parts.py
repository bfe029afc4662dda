"""Judging a function in parts, where closed half-precision kernels would drown its differences.

The function around the kernels is judged in float64, as any other is, and each kernel alone.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate import closed, reductions
from jaxcheck._evaluate.compiling import OutOfMemory, ReplayError
from jaxcheck._evaluate.lone_kernel import LoneKernel
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr.cut import Site
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._numerics.draws import Purpose
from jaxcheck._verify.kernels import alone
from jaxcheck._verify.kernels.alone import KernelFinding
from jaxcheck._verify.measure import cotangents, formula
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import Problem, gradient_size, remembered


class Parts(NamedTuple):
    """`around` is the problem itself if it has no such kernel, or if there is an `obstacle`."""

    around: Problem
    sites: Sequence[Site] = ()
    kernels: tuple[KernelFinding, ...] = ()
    obstacle: str = ""


@remembered
def split(problem: Problem) -> Parts:
    program = problem.program
    if not (isinstance(program, TracedProgram) and program.sites):
        return Parts(problem)
    if type(program) is not TracedProgram:
        return Parts(problem, program.sites, obstacle="it was run in a batch of points")
    # The linear maps hold for one cotangent only. A gradient that the user supplies would not go
    # through them when the cotangent is reweighted.
    is_reweighted = cotangents.is_random(problem) and sum(y.size for y in problem.cotangent) > 1
    if is_reweighted and not program.derivative.is_autodiff:
        return Parts(
            problem, program.sites, obstacle="the derivative is your own, of several outputs"
        )
    try:
        calls = closed.recorded(program, problem.points, problem.cotangent)
        around = closed.around(program, problem.points, calls, problem.options)
        found: list[KernelFinding] = []
        for n, (site, own) in enumerate(zip(program.sites, calls, strict=True)):
            kernel = program.compiled.kept(site, functools.partial(LoneKernel, site, own))
            found += alone.judged(kernel, site, own, problem.rng(Purpose.KERNEL, n))
    except OutOfMemory:
        raise
    except ReplayError as error:
        return Parts(problem, program.sites, obstacle=str(error))
    return Parts(
        dataclasses.replace(problem, program=around, known={}), program.sites, tuple(found)
    )


def whole(problem: Problem, finding: Finding) -> Finding:
    """The finding for a leaf, from that for the function around the kernels."""
    around, leaf = split(problem).around, finding.leaf
    if around is problem:
        return finding
    own = tuple(x for x in split(problem).kernels if x.site.sources[x.number] >> leaf & 1)
    finding = _with_own_solvers(problem, dataclasses.replace(finding, kernels=own))
    worst = min(own, key=lambda x: x.rank, default=None)
    if worst and worst.rank != Rank.PASS:
        # A gradient that does not come from the rule cannot be blamed for it, nor judged by it.
        rank = worst.rank if problem.program.derivative.uses_rules else Rank.INCONCLUSIVE
        if rank < finding.ranks[0] or rank == Rank.INCONCLUSIVE != worst.rank:
            found = Finding.unmeasured(problem, leaf, rank, Reason.KERNEL)
            return dataclasses.replace(found.having(error=np.array([worst.share])), kernels=own)
    if is_ok(finding.ranks[0]) and not _has_same_gradient(problem, around, finding):
        return Finding.unmeasured(problem, leaf, Rank.INCONCLUSIVE, Reason.NOT_SEPARABLE)
    return finding


def _has_same_gradient(problem: Problem, around: Problem, finding: Finding) -> bool:
    """The maps have earned their place only if the gradient through them is the user's."""
    leaf = finding.leaf
    gap = reductions.size(around.wide.gradients, leaf, problem.wide.gradients).norm
    allowed = formula.limit(problem, leaf) * gradient_size(problem, leaf).norm
    return bool(gap[0] <= allowed[0] or finding.outcome.is_zero[0])


def _with_own_solvers(problem: Problem, finding: Finding) -> Finding:
    """The gate runs the function's own solvers on, which are numbered otherwise."""
    if finding.converged is None:
        return finding
    pairs = zip(finding.problem.program.solvers, finding.converged.controls.efforts, strict=True)
    by_loop = {(x.place, x.kind, x.is_adjoint): effort for x, effort in pairs}
    efforts = (by_loop.get((x.place, x.kind, x.is_adjoint), 0) for x in problem.program.solvers)
    converged = finding.converged.having(efforts=tuple(np.fromiter(efforts, float)))
    return dataclasses.replace(finding, converged=converged)
