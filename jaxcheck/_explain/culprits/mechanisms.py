"""How a rule that fails alone goes wrong, as far as experiments on it can show."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate.lone_rules import RuleCall
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import describe, messages, patterns
from jaxcheck._explain.culprits.rule_calls import RuleChecker, position_of
from jaxcheck._jaxpr import solvers
from jaxcheck._jaxpr.alone import Alone
from jaxcheck._jaxpr.replay import run_deeply
from jaxcheck._numerics.arrays import largest
from jaxcheck._report import Verdict
from jaxcheck._verify.driver import Examination, judge
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.measure.cotangents import SECOND_WEIGHT
from jaxcheck._verify.measure.finding import Finding, Reason

# Above the noise of an iterative solve in the rule, which need not scale exactly.
NONLINEAR = 1e-3
# This many counted loops in a rule are tried with these multiples of their rounds.
MOST_LOOPS, MORE_ROUNDS = 2, (16, 256)


def over_devices(checker: RuleChecker, call: RuleCall, result: Examination) -> str:
    """A sentence, in lower case, on a psum that the rule lacks or has too many of; or nothing."""
    finding = result.with_verdict(Verdict.WRONG)[0]
    return _miscounted(finding, checker.alone(call)) or _unsummed(checker, call, finding)


def in_general(call: RuleCall, result: Examination) -> str:
    """The same for any other fault."""
    findings = result.with_verdict(Verdict.WRONG)
    words = _misuse(findings[0], call.used or call.floats) or _pattern(findings[0], findings)
    return f"{words} {_cut_short(findings[0])}".strip()


def _cut_short(finding: Finding) -> str:
    """Whether an adjoint solve with a fixed number of rounds would be right with more."""
    problem, program = finding.problem, finding.problem.program
    if not isinstance(program, TracedProgram):
        return ""
    loops = solvers.counted_adjoints(program.trace.pullback, len(program.outputs))
    for (*_, loop), factor in itertools.product(itertools.islice(loops, MOST_LOOPS), MORE_ROUNDS):
        rounds = loop.params["length"]
        longer = solvers.lengthened(program.trace.pullback, loop, factor * rounds)
        run = program.tried(
            functools.partial(run_deeply, longer), problem.points, problem.cotangent
        )
        if run is not None and describe.closes_gap(finding, run.gradients):
            return (
                f"Its adjoint solve did not converge: the loop takes {rounds:,} "
                f"round{'s' * (rounds != 1)}, and with {factor * rounds:,} the gradient is right."
            )
    return ""


def _miscounted(finding: Finding, alone: Alone) -> str:
    """Whether one sum over devices, added or taken away, would make the gradient right."""
    problem, leaf, names = finding.problem, finding.leaf, list(alone.axes)
    gradients, name = problem.wide.gradients, problem.program.leaves[leaf].name
    for axes in dict.fromkeys([*((axis,) for axis in names), tuple(names)]):
        if (count := math.prod(alone.axes[axis] for axis in axes)) == 1:
            continue
        over = f"over {_named(axes)}"
        if describe.closes_gap(finding, gradients, factor=1 / count) and alone.sums_backward():
            return (
                f"the gradient of {name} is {count} times the true one, as many as the devices "
                f"that it sums over. There is one psum {over} too many."
            )
        if describe.closes_gap(finding, gradients, factor=count) and alone.sums_backward():
            return f"the gradient of {name} is the mean {over} where a psum is needed."
        along = tuple(1 + names.index(axis) for axis in axes)
        summed = (np.broadcast_to(w.sum(along, keepdims=True), w.shape) for w in problem.cotangent)
        if describe.closes_gap(finding, problem.weighted(summed).wide.gradients):
            return (
                f"a psum {over} is missing. The gradient of {name} is right once the cotangent "
                "is summed over those devices."
            )
        own = list(alone.varying[position_of(finding)])
        if set(axes) <= set(own) and (whole := describe.elements(finding)):
            total = whole.numeric.sum(tuple(map(own.index, axes)), keepdims=True)
            if patterns.fits(whole.analytic, total, whole.numeric, count * whole.allowed):
                return (
                    f"there is one psum {over} too many. Each device has its own part of {name}, "
                    "but gets the sum of all their gradients."
                )
    return ""


def _unsummed(checker: RuleChecker, call: RuleCall, finding: Finding) -> str:
    """Without `check_vma`, JAX itself sums the gradient of an input that devices share."""
    alone, name = checker.alone(call), finding.problem.program.leaves[finding.leaf].name
    shared = [axis for axis in alone.axes if axis not in alone.varying[position_of(finding)]]
    if not (shared and alone.is_typed and call.rule.is_primitive):
        return ""
    untyped = checker.check(call, dataclasses.replace(alone, is_typed=False))
    if untyped is None or not untyped.ok:
        return ""
    return (
        f"a psum over {_named(shared)} is missing. The devices share {name}, and its gradient is "
        "right once theirs are summed."
    )


def _named(axes: Sequence[Any]) -> str:
    return " and ".join(map(repr, axes))


def _pattern(finding: Finding, others: list[Finding]) -> str:
    name = finding.problem.program.leaves[finding.leaf].name
    return f"the gradient of {name} {describe.pattern(finding, others)}"


def _misuse(finding: Finding, positions: Sequence[int]) -> str:
    """How the rule misuses its branches or its cotangent, if it does."""
    if finding.reason == Reason.OTHER_BRANCH:
        return "in your dtypes its backward pass takes another branch than its forward pass took."
    if finding.reason == Reason.TIE:
        return messages.along_tie(finding)
    problem, leaf = finding.problem, finding.leaf
    gradient = problem.wide.gradients[leaf]

    def keeping(kept: Any) -> Any:
        cotangent = [weights * (n in kept) for n, weights in enumerate(problem.cotangent)]
        return problem.weighted(cotangent)

    if not gradient.any():
        return ""
    if np.array_equal(keeping(()).wide.gradients[leaf], gradient):
        return "it ignores its cotangent, so it is right only when that is 1."
    second = cotangents.second(problem).wide.gradients[leaf] / SECOND_WEIGHT
    if largest(second - gradient) > NONLINEAR * largest(gradient):
        return "it is not linear in its cotangent."
    if problem.program.leaves[leaf].is_complex and any(map(np.iscomplexobj, problem.cotangent)):
        # A complex cotangent mixes with a conjugated derivative, and hides the pattern.
        real = [weights.real.astype(weights.dtype) for weights in problem.cotangent]
        again = judge(problem.weighted(real), leaf, [])
        if again.verdict == Verdict.WRONG:
            return _pattern(again, [])
        if again.verdict.ok:
            return "it is right only for real cotangents, as if it conjugated them."
    outputs = range(len(problem.cotangent))
    for n in outputs if len(outputs) > 1 else ():
        has_no_effect = not keeping({n}).wide.gradients[leaf].any()
        if has_no_effect and judge(keeping(set(outputs) - {n}), leaf, []).verdict.ok:
            return f"it ignores the cotangent of its output {positions[n]}."
    return ""
