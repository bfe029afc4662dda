"""Checking each custom rule alone, on the inputs that it really sees."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate.compiled import Compiled
from jaxcheck._evaluate.compiling import ReplayError
from jaxcheck._evaluate.session import Session
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._evaluate.vmapped import VmappedProgram
from jaxcheck._explain import describe
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.batch import Batch, stacked
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import analysis, capture, source, structure
from jaxcheck._jaxpr.structure import Equation, Value
from jaxcheck._numerics.arrays import largest
from jaxcheck._numerics.decide import Rank
from jaxcheck._report import Culprit, Verdict
from jaxcheck._verify import cotangents, plan
from jaxcheck._verify.cotangents import SECOND_WEIGHT
from jaxcheck._verify.finding import Finding, Reason
from jaxcheck._verify.formula import judge_formula
from jaxcheck._verify.run import Examination, examine, examine_call

# More calls of one rule than this are checked as a batch, if that takes no longer than this.
# Otherwise this many are sampled, beside those with extreme inputs.
MOST_CALLS, ALL_CALLS_SECONDS = 64, 20.0
# Above the noise of an iterative solve in the rule, which need not scale exactly.
NONLINEAR = 1e-3


@dataclasses.dataclass(frozen=True)
class RuleCall:
    """One place where a custom rule is used.

    Attributes:
        sources: For each input, a mask of the checked leaves whose derivative flows into it.
        matters: Whether a derivative flows from it to the function's output.
    """

    nesting: tuple[Equation, ...]
    sources: list[int]
    matters: bool

    @property
    def eqn(self) -> Equation:
        return self.nesting[-1]

    @functools.cached_property
    def rule(self) -> source.Rule:
        return source.rule(self.eqn)

    @property
    def name(self) -> str:
        return self.rule.function.function

    @property
    def caller(self) -> source.Place:
        return source.entry(self.nesting)[0]

    @property
    def is_users(self) -> bool:
        return not (self.rule.function.package and self.rule.derivative.package)


class RuleChecker:
    """Checks the rules of one program at one point. Equal rules are compiled only once."""

    def __init__(self, program: TracedProgram, point: Points, options: Options) -> None:
        self._program, self._trace, self._point = program, program.trace, point
        options = dataclasses.replace(options, kwargs=None, has_aux=False, cotangent="random")
        self._options = dataclasses.replace(options, stop_gradient="report")
        self._programs: dict[Hashable, Compiled] = {}
        nestings = {nesting[-1]: nesting for nesting in capture.rules(self._trace.function)}
        leaves = len(program.leaves)
        marks = {eqn: 1 << (leaves + n) for n, eqn in enumerate(nestings)}
        flow = analysis.Flow(self._trace.function, self._trace.masks, marks)
        reached = analysis.union(flow.outputs)
        self.calls = []
        for eqn, nesting in nestings.items():
            sources = [mask % (1 << leaves) for mask in flow.of_inputs(eqn)]
            self.calls.append(RuleCall(nesting, sources, bool(reached & marks[eqn])))

    @functools.cached_property
    def _inputs(self) -> dict[Equation, capture.Seen]:
        inputs = self._program.observed_inputs(self._point)
        return capture.inputs_seen(self._trace.function, inputs, [call.eqn for call in self.calls])

    def check(self, call: RuleCall) -> Examination | None:
        """The gravest result among the rule's calls, or None if it never ran on a float."""
        avals = structure.rule_arguments(call.eqn)
        floats = [n for n, aval in avals.items() if structure.is_inexact(aval) and aval.size]
        # A rule owes nothing to an input that is never differentiated, such as a label.
        active = [n for n in floats if call.sources[n]] or floats
        if not active:
            return None

        def alone(*inputs: Value) -> list[Value]:
            return structure.bind(call.eqn, inputs)

        options = dataclasses.replace(self._options, wrt=active)
        session = Session(alone, options, shared=self._programs)
        seen, results = self._inputs[call.eqn], []
        chosen, checked = seen.inputs, len(seen.inputs)
        if checked > MOST_CALLS and (worst := _worst_of_batch(session, seen.inputs)) is not None:
            chosen = [worst]
        elif checked > MOST_CALLS:
            chosen = _sample(seen.inputs, active)
            checked = len(chosen)
        for inputs in chosen:
            arguments = session.arguments(inputs)
            _rename(arguments, call)
            results.append(examine_call(session, arguments))
            if is_faulty(results[-1]):
                return results[-1]
        result = min(results, key=lambda result: result.ranks.min(), default=None)
        if result is not None and checked < seen.count:
            result.notes.append(
                f"Only {checked:,} of the {seen.count:,} calls of {call.name} were checked."
            )
        return result


def is_faulty(examination: Examination) -> bool:
    return bool((examination.ranks == Rank.WRONG).any())


def _worst_of_batch(session: Session, calls: list[Sequence[Value]]) -> Sequence[Value] | None:
    """The call with the gravest verdict, or None if they cannot all be checked together."""
    example = session.arguments(calls[0])
    program = session.traced(example)
    if isinstance(program, str) or program.is_large or program.trace.holds_fixed:
        return None
    seconds = plan.seconds_per_point(program, session.options)
    if seconds * len(calls) > ALL_CALLS_SECONDS:
        return None
    columns = [stacked(column) for column in zip(*calls, strict=True)]
    points = Batch(columns, 0, example.names).calls(example).points
    vmapped = VmappedProgram(program, plan.batch_size(program, session.options, len(calls)))
    try:
        problems = (
            cotangents.problem_for(vmapped, points[start : start + vmapped.count], session.options)
            for start in range(0, len(calls), vmapped.count)
        )
        ranks = np.concatenate([examine(problem).ranks.min(1) for problem in problems])
    except ReplayError:
        return None
    return calls[np.argmin(np.where(ranks == Rank.WRONG, -1, ranks))]


def _sample(calls: list[Sequence[Value]], active: list[int]) -> list[Sequence[Value]]:
    chosen = set(np.linspace(0, len(calls) - 1, MOST_CALLS).astype(int))
    for n in active:
        values = np.stack([np.asarray(inputs[n]).real.astype(float).ravel() for inputs in calls])
        chosen |= {values.min(1).argmin(), values.max(1).argmax(), np.abs(values).min(1).argmin()}
    return [calls[n] for n in sorted(chosen)]


def _rename(arguments: Arguments, call: RuleCall) -> None:
    """Give the flat inputs the names of the decorated function's parameters."""
    arguments.leaves = [
        dataclasses.replace(leaf, name=_input_name(call, position))
        for leaf, position in zip(arguments.leaves, arguments.checked, strict=True)
    ]


def _input_name(call: RuleCall, position: int) -> str:
    positions, names = list(structure.rule_arguments(call.eqn)), call.rule.arguments
    number = positions.index(position)
    name = names[number - len(positions)] if len(positions) <= len(names) else ""
    return name if name and not name.startswith("args[") else f"argument {number}"


def blame(examination: Examination) -> list[Culprit]:
    """The innermost rules that fail alone, among those that the wrong leaves pass through."""
    findings = examination.with_verdict(Verdict.WRONG)
    problem = findings[0].problem if findings else examination.problem
    assert isinstance(problem.program, TracedProgram)
    wrong = analysis.union(1 << finding.leaf for finding in findings)
    wrong = -1 if examination.is_changed.any() else wrong
    checker = RuleChecker(problem.program, problem.points, problem.options)
    suspects = [
        call for call in checker.calls if call.matters and analysis.union(call.sources) & wrong
    ]
    # Libraries' rules are many and mostly sound, so they are tried only if the user's all are.
    for is_users in (True, False):
        calls = [call for call in suspects if call.is_users == is_users]
        if faulty := _innermost_faulty(checker, calls, examination.notes):
            faulty.sort(key=lambda pair: _unexplained(wrong, *pair))
            return [culprit(call, result) for call, result in faulty]
    return []


def _innermost_faulty(
    checker: RuleChecker, calls: list[RuleCall], notes: list[str]
) -> list[tuple[RuleCall, Examination]]:
    faulty: list[tuple[RuleCall, Examination]] = []
    sound: set[Equation] = set()
    for call in calls:
        # A sound rule replaces the derivatives of everything inside it.
        if sound.intersection(call.nesting) or any(call.rule == other.rule for other, _ in faulty):
            continue
        try:
            result = checker.check(call)
        except Exception as error:
            if call.is_users:
                reason = type(error).__name__
                notes.append(f"jaxcheck could not check the rule of {call.name} alone ({reason}).")
            continue
        if result is not None and is_faulty(result):
            faulty = [pair for pair in faulty if pair[0].eqn not in call.nesting] + [(call, result)]
        elif result is not None and result.ok:
            notes += result.notes if call.is_users else []
            sound.add(call.eqn)
    return faulty


def _unexplained(wrong: int, call: RuleCall, result: Examination) -> tuple[int, int]:
    """How many wrong leaves the rule cannot explain, and how many right ones it should hurt."""
    leaves = result.problem.program.leaves
    positions = [int(leaves[x.leaf].path[1:-1]) for x in result.with_verdict(Verdict.WRONG)]
    hurt = analysis.union(call.sources[n] for n in positions)
    return (wrong & ~hurt).bit_count(), (hurt & ~wrong).bit_count()


def culprit(call: RuleCall, result: Examination) -> Culprit:
    rule, findings = call.rule, result.with_verdict(Verdict.WRONG)
    place = rule.forward if result.is_changed.any() else rule.derivative
    label = "fwd rule" if result.is_changed.any() and rule.kind == "custom_vjp" else "rule"
    named = f"{place.function} " if place.function else ""
    text = f"the {rule.kind} {label} {named}({place}) of {call.name}"
    text += f", called at {call.caller}. " if call.caller.file else ". "
    if result.is_changed.any():
        text += f"The value that it returns differs from that of {call.name} itself."
    else:
        fault = _mechanism(findings[0]) or _pattern(findings[0], findings)
        text += f"It fails alone on the inputs that it sees there: {fault}"
    return Culprit("rule", call.name, place.file, place.line, text)


def _pattern(finding: Finding, others: list[Finding]) -> str:
    name = finding.problem.program.leaves[finding.leaf].name
    return f"the gradient of {name} {describe.pattern(finding, others)}"


def _mechanism(finding: Finding) -> str:
    """How the rule misuses its branches or its cotangent, if it does."""
    if finding.reason == Reason.OTHER_BRANCH:
        return "in your dtypes its backward pass takes another branch than its forward pass took."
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
        again = judge_formula(problem.weighted(real), leaf)
        if again.verdict == Verdict.WRONG:
            return _pattern(again, [])
        if again.verdict.ok:
            return "it is right only for real cotangents, as if it conjugated them."
    outputs = range(len(problem.cotangent))
    for n in outputs if len(outputs) > 1 else ():
        has_no_effect = not keeping({n}).wide.gradients[leaf].any()
        if has_no_effect and judge_formula(keeping(set(outputs) - {n}), leaf).verdict.ok:
            return f"it ignores the cotangent of its output {n}."
    return ""
