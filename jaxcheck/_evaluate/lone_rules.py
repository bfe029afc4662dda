"""Each custom rule as a function of its own, with the inputs that it sees in the user's run."""

import dataclasses
import functools
from collections.abc import Hashable

from jaxcheck._evaluate.compiled import Compiled
from jaxcheck._evaluate.session import Session
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import analysis, capture, rewrite, rules, source, structure
from jaxcheck._jaxpr.alone import Alone
from jaxcheck._jaxpr.structure import Equation, Nesting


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


class LoneRules:
    """The rules of one program at one point. Equal rules are compiled only once."""

    def __init__(self, program: TracedProgram, point: Points, options: Options) -> None:
        self._program, self._point = program, point
        options = dataclasses.replace(options, kwargs=None, has_aux=False, cotangent="random")
        self._options = dataclasses.replace(
            options, stop_gradient="report", surrogates=(), constraints=None
        )
        self._programs: dict[Hashable, Compiled] = program.compiled.kept("rules", dict)
        self.calls = rule_calls(program.trace)

    @functools.cached_property
    def inputs(self) -> dict[Equation, capture.Seen]:
        inputs, function = self._program.observed_inputs(self._point), self._program.trace.function
        nestings = [call.nesting for call in self.calls]
        make = functools.partial(capture.Recorder, function, nestings)
        seen = self._program.compiled.kept("rules' inputs", make)(inputs)
        return {call.eqn: found for call, found in zip(self.calls, seen, strict=True)}

    def alone(self, call: RuleCall) -> Alone:
        return Alone.of(call.nesting, call.used or call.floats, self.inputs[call.eqn].inputs)

    def session(self, call: RuleCall, alone: Alone) -> Session | None:
        """None if the rule has no float input, or no output."""
        avals = structure.rule_arguments(call.eqn)
        floats = [n for n, aval in avals.items() if structure.is_inexact(aval) and aval.size]
        floats = [n for n in floats if alone.firsts[n] == n]
        # A rule owes nothing to an input that is never differentiated, such as a label.
        active = [n for n in floats if call.sources[n]] or floats
        if not (active and alone.outputs):
            return None
        options = dataclasses.replace(self._options, wrt=active)
        return Session(alone.__call__, options, shared=self._programs)
