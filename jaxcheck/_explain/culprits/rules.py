"""Which of the custom rules is behind a wrong gradient."""

import functools

from jaxcheck._evaluate import tracing
from jaxcheck._evaluate.lone_rules import RuleCall
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import kernel_words, messages
from jaxcheck._explain.culprits import mechanisms
from jaxcheck._explain.culprits.rule_calls import RuleChecker, is_faulty, position_of
from jaxcheck._jaxpr import analysis, rewrite, rules, structure
from jaxcheck._jaxpr.hold import is_branch
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Equation, Nesting
from jaxcheck._report import Culprit, Verdict
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure.finding import Reason

_ALONE = "It fails alone on the inputs that it sees there: "
# A gap that moves by less than this share owes nothing to the rule.
UNCHANGED, MOST_LEAVES = 1e-3, 8


def blame(examination: Examination) -> list[Culprit]:
    """The rules that fail alone, among those that the wrong leaves' gradients pass through."""
    findings = examination.with_verdict(Verdict.WRONG)
    findings += [x for x in examination.findings if x.reason == Reason.FAULTY_AT_TIE]
    problem = findings[0].problem if findings else examination.problem
    assert isinstance(problem.program, TracedProgram)
    wrong = analysis.union(1 << finding.leaf for finding in findings)
    wrong = -1 if examination.is_changed.any() else wrong
    checker = RuleChecker(problem.program, problem.points, problem.options)
    suspects = [
        call for call in checker.calls if call.used and analysis.union(call.sources) & wrong
    ]
    search = _Search(checker, examination.notes)
    # Libraries' rules are many and mostly sound, so they are tried only if the user's all are.
    for is_users in (True, False):
        if faulty := search.faulty([call for call in suspects if call.rule.is_users == is_users]):
            faulty = [pair for pair in faulty if _matters(pair[0], examination, len(faulty))]
        if faulty:
            faulty.sort(key=lambda pair: _unexplained(wrong, *pair))
            return [culprit(checker, call, result) for call, result in faulty]
    return []


def _matters(call: RuleCall, examination: Examination, count: int) -> bool:
    """Whether the gap shrinks with autodiff in the rule's place, where that can be tried.

    Args:
        count: How many rules fail alone.
    """
    reached = analysis.union(call.sources)
    findings = [x for x in examination.with_verdict(Verdict.WRONG) if reached >> x.leaf & 1]
    # No experiment is needed if the pointer has implicated the only rule, and a tie has no single
    # direction to try one along.
    is_moot = any(x.reason == Reason.TIE or (x.lead and count == 1) for x in findings)
    if is_moot or examination.is_changed.any() or call.is_nested:
        return True
    # Autodiff may be just as wrong where it meets a branch, as in a bisection.
    if not (body := structure.as_call(call.eqn)) or any(map(is_branch, structure.walk(body.jaxpr))):
        return True
    program = examination.problem.program
    assert isinstance(program, TracedProgram)

    def autodiff(nesting: Nesting) -> Equation | None:
        if nesting[-1] is not call.eqn and not (
            structure.is_custom(nesting[-1]) and rules.rule(nesting[-1]) == call.rule
        ):
            return None
        inner = structure.as_call(nesting[-1])
        assert inner is not None
        return rewrite.calling(
            nesting, lambda *x: Replay().run(inner.jaxpr, inner.select(x)), "autodiff"
        )

    try:
        make = functools.partial(tracing.changed_pullback, program.trace, autodiff)
        swapped = program.compiled.kept(("autodiff", call.eqn), make)
        for finding in findings[:MOST_LEAVES]:
            problem, worst = finding.problem, finding.worst()
            run = program.widely(swapped, problem.points, problem.cotangent)
            gap = abs(worst.directions.read(run.gradients) - worst.slopes.value)
            if not abs(gap[0] - worst.gaps[0]) < UNCHANGED * worst.gaps[0]:
                return True
    except Exception:  # JAX cannot reverse a while loop or a callback.
        return True
    return False


class _Search:
    def __init__(self, checker: RuleChecker, notes: list[str]) -> None:
        self._checker, self._notes = checker, notes
        self._calls = {call.eqn: call for call in checker.calls}
        self._result = functools.cache(self._check)

    def faulty(self, calls: list[RuleCall]) -> list[tuple[RuleCall, Examination]]:
        """Of an outer rule and an inner one that it runs, the inner."""
        found: list[tuple[RuleCall, Examination]] = []
        for call in calls:
            outer = [self._calls[eqn] for eqn in call.nesting[:-1] if eqn in self._calls]
            is_known = any(call.rule == other.rule for other, _ in found)
            # Only a faulty rule is worth checking the libraries' rules around it.
            early = [x for x in outer if x.rule.is_users or not call.rule.is_users]
            if is_known or any(map(self._overrides, early)):
                continue
            result = self._result(call.eqn)
            if result is not None and is_faulty(result) and not any(map(self._overrides, outer)):
                found = [pair for pair in found if pair[0].eqn not in call.nesting]
                found.append((call, result))
        return found

    def _overrides(self, outer: RuleCall) -> bool:
        """Whether the rules inside this one can do no harm."""
        if (result := self._result(outer.eqn)) is None:
            return False
        if result.ok or not outer.rule.is_users:
            return result.ok
        return not self._checker.alone(outer).uses_autodiff()

    def _check(self, eqn: Equation) -> Examination | None:
        call = self._calls[eqn]
        try:
            result = self._checker.check(call)
        except Exception as error:
            notes = [
                f"jaxcheck could not check the rule of {call.name} alone ({type(error).__name__})."
            ]
            result = None
        else:
            notes = result.notes if result is not None and result.ok else []
        self._notes += notes if call.rule.is_users else []
        return result


def _unexplained(wrong: int, call: RuleCall, result: Examination) -> tuple[int, int]:
    """How many wrong leaves the rule cannot explain, and how many right ones it should hurt."""
    positions = map(position_of, result.with_verdict(Verdict.WRONG))
    hurt = analysis.union(call.sources[n] for n in positions)
    return (wrong & ~hurt).bit_count(), (hurt & ~wrong).bit_count()


def culprit(checker: RuleChecker, call: RuleCall, result: Examination) -> Culprit:
    rule, is_changed = call.rule, result.is_changed.any()
    place = rule.forward if is_changed else rule.derivative
    label = "fwd rule" if is_changed and rule.kind == "custom_vjp" else "rule"
    text = kernel_words.rule(rule, label, place)
    text += f", called at {call.caller}. " if call.caller.file else ". "
    if rem := rules.recomputation(call.nesting):
        text += f"Under its checkpoint, {rem.function} ({rem}) recomputes its residuals. "
    if is_changed:
        text += f"The value that it returns differs from that of {call.name} itself."
    elif (first := result.with_verdict(Verdict.WRONG)[0]).reason == Reason.KERNEL:
        text += _ALONE + kernel_words.fault(min(first.kernels, key=lambda x: x.rank))
    elif first.comparison is None:
        words = messages.explanation(first, [], along_directions=False)
        text += f"{_ALONE}its gradient {words}"
    elif words := mechanisms.over_devices(checker, call, result):
        text += _ALONE + words
    else:
        text += _ALONE + mechanisms.in_general(call, result)
        if rule.is_users or not rule.is_primitive:
            text += f" If it is meant to differ, declare it: check(..., surrogates={[call.name]})."
    return Culprit("rule", call.name, place.file, place.line, text)
