"""Checking each custom rule alone, as it is really called."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate.compiled import Compiled
from jaxcheck._evaluate.compiling import ReplayError
from jaxcheck._evaluate.session import Session
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._evaluate.vmapped import VmappedProgram
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.batch import Batch, stacked
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import analysis, capture, rewrite, rules, source, structure
from jaxcheck._jaxpr.alone import Alone
from jaxcheck._jaxpr.structure import Equation, Nesting, Value
from jaxcheck._numerics.decide import Rank
from jaxcheck._report import Verdict
from jaxcheck._verify import plan
from jaxcheck._verify.driver import Examination, examine, examine_call
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.measure.finding import Finding

# More calls of one rule than this are checked as a batch, if that takes no longer than this.
# Otherwise this many are sampled, beside those with extreme inputs.
MOST_CALLS, ALL_CALLS_SECONDS = 64, 20.0


@dataclasses.dataclass(frozen=True)
class RuleCall:
    """One place where a custom rule is used.

    Attributes:
        sources: For each input, a mask of the checked leaves whose derivative flows into it.
        used: The positions of the outputs from which a derivative flows to the function's own.
    """

    nesting: Nesting
    sources: list[int]
    used: list[int]

    @property
    def eqn(self) -> Equation:
        return self.nesting[-1]

    @functools.cached_property
    def rule(self) -> rules.Rule:
        return rules.rule(self.eqn)

    @property
    def name(self) -> str:
        return self.rule.name

    @property
    def caller(self) -> source.Place:
        return source.entry(self.nesting)[0]

    @property
    def is_nested(self) -> bool:
        """Whether it is inside the function of another rule."""
        return any(map(structure.has_rule, self.nesting[:-1]))

    @property
    def floats(self) -> list[int]:
        """The positions of all the outputs that can have a cotangent."""
        return list(structure.float_outputs(self.eqn))


def rule_calls(trace: Trace) -> list[RuleCall]:
    """All but the declared surrogates. Outer ones come before those inside them."""
    nestings = {x[-1]: x for x in rules.calls(trace.function) if not rewrite.is_inserted(x)}
    flows = analysis.flows_through(trace.function, trace.masks, nestings)
    return [RuleCall(nesting, *flows[eqn]) for eqn, nesting in nestings.items()]


class RuleChecker:
    """Checks the rules of one program at one point. Equal rules are compiled only once."""

    def __init__(self, program: TracedProgram, point: Points, options: Options) -> None:
        self._program, self._point = program, point
        options = dataclasses.replace(options, kwargs=None, has_aux=False, cotangent="random")
        self._options = dataclasses.replace(
            options, stop_gradient="report", surrogates=(), constraints=None
        )
        self._programs: dict[Hashable, Compiled] = program.compiled.kept("rules", dict)
        self.calls = rule_calls(program.trace)

    @functools.cached_property
    def _inputs(self) -> dict[Equation, capture.Seen]:
        inputs, function = self._program.observed_inputs(self._point), self._program.trace.function
        nestings = [call.nesting for call in self.calls]
        make = functools.partial(capture.Recorder, function, nestings)
        seen = self._program.compiled.kept("rules' inputs", make)(inputs)
        return {call.eqn: found for call, found in zip(self.calls, seen, strict=True)}

    def alone(self, call: RuleCall) -> Alone:
        return Alone.of(call.nesting, call.used or call.floats, self._inputs[call.eqn].inputs)

    def check(self, call: RuleCall, alone: Alone | None = None) -> Examination | None:
        """The gravest result among the rule's calls, or None if it never ran on a float."""
        avals, alone = structure.rule_arguments(call.eqn), alone or self.alone(call)
        floats = [n for n, aval in avals.items() if structure.is_inexact(aval) and aval.size]
        floats = [n for n in floats if alone.firsts[n] == n]
        # A rule owes nothing to an input that is never differentiated, such as a label.
        active = [n for n in floats if call.sources[n]] or floats
        if not (active and alone.outputs):
            return None
        options = dataclasses.replace(self._options, wrt=active)
        session = Session(alone.__call__, options, shared=self._programs)
        seen, results = self._inputs[call.eqn], []
        chosen = list(map(alone.arguments, seen.inputs))
        checked = len(chosen)
        if checked > MOST_CALLS and (worst := _worst_of_batch(session, chosen)) is not None:
            chosen = [worst]
        elif checked > MOST_CALLS:
            chosen = _sample(chosen, active)
            checked = len(chosen)
        for inputs in chosen:
            results.append(_examined(session, call, inputs))
            if not results[-1].ok and (kept := self._sets_kept(session, call, inputs)):
                within = Session(alone.__call__, dataclasses.replace(options, constraints=kept))
                results[-1] = _examined(within, call, inputs)
            if is_faulty(results[-1]):
                _require_own_inputs(alone, results[-1])
                return results[-1]
        result = min(results, key=lambda result: result.ranks.min(), default=None)
        if result is not None and checked < seen.count:
            result.notes.append(
                f"Only {checked:,} of the {seen.count:,} calls of {call.name} were checked."
            )
        return result

    def _sets_kept(
        self, session: Session, call: RuleCall, inputs: Sequence[Value]
    ) -> dict[int, Any]:
        """A rule owes nothing off the set of a leaf, where that leaf alone makes its input."""
        arguments, kept = session.arguments(inputs), {}
        for n, position in enumerate(arguments.checked):
            for leaf, kind in self._program.trace.constraints.items():
                if call.sources[position] == 1 << leaf and arguments.is_on(n, kind):
                    kept[position] = kind
        return kept


def _examined(session: Session, call: RuleCall, inputs: Sequence[Value]) -> Examination:
    arguments = session.arguments(inputs)
    _rename(arguments, call)
    return examine_call(session, arguments)


def _require_own_inputs(alone: Alone, result: Examination) -> None:
    """A root is no function of its equation's inputs alone, if the solver has one of its own."""
    for finding in result.with_verdict(Verdict.WRONG) if rules.is_root(alone.eqn) else ():
        position = position_of(finding)
        is_own = alone.firsts.count(position) == 1
        if is_own and not finding.problem.wide.gradients[finding.leaf].any():
            raise ValueError("its solver depends on a value that its equation does not")


def position_of(finding: Finding) -> int:
    """Which input of the rule's equation a finding is about."""
    return int(finding.problem.program.leaves[finding.leaf].path[1:-1])


def is_faulty(examination: Examination) -> bool:
    return bool((examination.ranks == Rank.WRONG).any())


def _worst_of_batch(session: Session, calls: list[Sequence[Value]]) -> Sequence[Value] | None:
    """The call with the gravest verdict, or None if they cannot all be checked together."""
    example = session.arguments(calls[0])
    program = session.traced(example)
    if isinstance(program, str) or program.is_large or program.trace.holds_fixed or program.sites:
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
        dataclasses.replace(leaf, name=rules.input_name(call.eqn, position))
        for leaf, position in zip(arguments.leaves, arguments.checked, strict=True)
    ]
