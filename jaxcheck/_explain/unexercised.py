"""The user's rules that a check did not test, since no cotangent reached them."""

import collections
import functools
import threading
from collections.abc import Collection

import jax
import numpy as np

from jaxcheck._errors import one_line
from jaxcheck._evaluate import devices
from jaxcheck._evaluate.compiling import compile_guarded
from jaxcheck._evaluate.derivative import Reverse
from jaxcheck._evaluate.lone_rules import RuleCall, rule_calls
from jaxcheck._evaluate.replays import Replayed
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._jaxpr import analysis, compat, pallas, taps
from jaxcheck._jaxpr.replay import Replay, placed
from jaxcheck._jaxpr.rules import Rule
from jaxcheck._jaxpr.structure import Equation, Value
from jaxcheck._render import text
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.problem import Problem, gradient_size

MOST_NAMED = 8


def notes(examination: Examination) -> list[str]:
    problem, program = examination.problem, examination.problem.program
    if not (isinstance(program, TracedProgram) and isinstance(program.derivative, Reverse)):
        return []
    if not (any(path.has_rule for path in program.paths) and examination.is_defined.all()):
        return []
    listener = program.compiled.kept(_Listener, lambda: _Listener(program.trace, program.seconds))
    try:
        silent = listener.silent(problem)
    except Exception as error:
        return [f"jaxcheck could not tell whether every rule got a cotangent ({one_line(error)})."]
    named = [f"{rule.name} ({rule.derivative})" for rule in silent]
    note = (
        "Unexercised here, since its cotangent is zero: the rule of "
        f"{text.listed(named, MOST_NAMED)}. check_rules gives each rule a cotangent of its own."
    )
    return [note] if named else []


class _Listener:
    """Knows the rules of one trace, and keeps what was compiled to listen to them."""

    def __init__(self, trace: Trace, seconds: float) -> None:
        self._trace, self._seconds, self._lock = trace, seconds, threading.Lock()
        self._heard: list[tuple[Equation, Value]] = []
        self._calls: dict[Rule, list[RuleCall]] = collections.defaultdict(list)
        for call in rule_calls(trace):
            # The cotangent of a rule inside another is the outer rule's own affair.
            if not call.is_nested and any(call.sources) and call.rule.is_users:
                self._calls[call.rule].append(call)
        self._dependants = {rule: self._only_through(x) for rule, x in self._calls.items()}

    def silent(self, problem: Problem) -> list[Rule]:
        # A gradient that has no other way shows for free that a cotangent came.
        doubtful = [
            rule
            for rule, leaves in self._dependants.items()
            if not any(gradient_size(problem, n).peak.any() for n in leaves)
        ]
        if not doubtful:
            return []
        assert isinstance(problem.program, TracedProgram)
        with self._lock, devices.natively():
            self._heard.clear()
            self._run(*problem.program.observed_inputs(problem.points, problem.cotangent))
            jax.effects_barrier()
            reached = {eqn for eqn, value in self._heard if np.asarray(value).any()}
        return [x for x in doubtful if reached.isdisjoint(c.eqn for c in self._calls[x])]

    def _only_through(self, calls: Collection[RuleCall]) -> list[int]:
        """The leaves whose whole gradient passes through these calls."""
        trace, cut = self._trace, {call.eqn for call in calls}
        others = analysis.union(analysis.Flow(trace.function, trace.masks, cut=cut).outputs)
        reaching = analysis.union(mask for call in calls for mask in call.sources) & ~others
        return [n for n in range(len(trace.leaves)) if reaching >> n & 1]

    @functools.cached_property
    def _run(self) -> Replayed:
        trace, wanted = self._trace, {call.eqn for x in self._calls.values() for call in x}
        function, count = taps.tapped(trace.function, wanted, self._heard), len(trace.avals)
        held = count - len(trace.leaves)

        def pull_back(*inputs: Value) -> None:
            def moving(*checked: Value) -> list[Value]:
                return Replay().run(function, [*inputs[:held], *checked])

            jax.vjp(moving, *inputs[held:count])[1](list(inputs[count:]))

        jaxpr = pallas.interpreted(jax.make_jaxpr(pull_back)(*trace.pullback.in_avals))[0]
        return compile_guarded(
            lambda *inputs: Replay().run(jaxpr, placed(jaxpr, inputs)),
            self._seconds,
            compat.observing_compiler_options(len(wanted)),
        )
