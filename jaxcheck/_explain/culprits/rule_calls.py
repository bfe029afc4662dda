"""Checking each custom rule alone, as it is really called."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate.compiling import ReplayError
from jaxcheck._evaluate.lone_rules import LoneRules, RuleCall
from jaxcheck._evaluate.session import Session
from jaxcheck._evaluate.vmapped import VmappedProgram
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.batch import Batch, stacked
from jaxcheck._jaxpr import rules
from jaxcheck._jaxpr.alone import Alone
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.decide import Rank
from jaxcheck._report import Verdict
from jaxcheck._verify import plan
from jaxcheck._verify.driver import Examination, examine, examine_call
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.measure.finding import Finding

# More calls of one rule than this are checked as a batch, if that takes no longer than this.
# Otherwise this many are sampled, beside those with extreme inputs.
MOST_CALLS, ALL_CALLS_SECONDS = 64, 20.0


class RuleChecker(LoneRules):
    """Gives each rule of one program a whole check."""

    def check(self, call: RuleCall, alone: Alone | None = None) -> Examination | None:
        """The gravest result among the rule's calls, or None if it never ran on a float."""
        alone = alone or self.alone(call)
        if (session := self.session(call, alone)) is None:
            return None
        seen, results = self.inputs[call.eqn], []
        chosen = list(map(alone.arguments, seen.inputs))
        checked = len(chosen)
        if checked > MOST_CALLS and (worst := _worst_of_batch(session, chosen)) is not None:
            chosen = [worst]
        elif checked > MOST_CALLS:
            chosen = _sample(chosen, session.arguments(chosen[0]).checked)
            checked = len(chosen)
        for inputs in chosen:
            results.append(_examined(session, call, inputs))
            if not results[-1].ok and (kept := self._sets_kept(session, call, inputs)):
                options = dataclasses.replace(session.options, constraints=kept)
                within = Session(alone.__call__, options)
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


def _sample(calls: list[Sequence[Value]], active: Sequence[int]) -> list[Sequence[Value]]:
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
