"""Facts read from a jaxpr without running it: what depends on what."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr


class Dependence:
    """Which inputs can reach each operation, as bit masks with one bit for each checked leaf.

    Args:
        marks: Further bits, which an equation adds to all that it produces. In a `Flow`, one of its
            output variables may have its own.
    """

    def __init__(
        self, jaxpr: Jaxpr, masks: Sequence[int], marks: Mapping[Any, int] | None = None
    ) -> None:
        self._marks = marks or {}
        self._inputs: dict[int, list[int]] = {}
        self._tests: dict[int, int] = {}
        self.outputs = [] if jaxpr is None else self._propagate(jaxpr, masks)

    @classmethod
    def of_loop(cls, loop: Equation, marks: Mapping[Any, int]) -> "Dependence":
        """Where the marks lead within one while loop."""
        dependence = cls(None, [], marks)
        dependence._through(loop, [0] * len(loop.invars))
        return dependence

    def of_test(self, loop: Equation) -> int:
        """What can change the number of rounds of a while loop."""
        return self._tests.get(id(loop), 0)

    def of_inputs(self, eqn: Equation) -> list[int]:
        return self._inputs.get(id(eqn), [0] * len(eqn.invars))

    def of(self, eqn: Equation) -> int:
        return union(self.of_inputs(eqn))

    def reached(self, eqn: Equation) -> list[Any]:
        """The types of the equation's outputs, and of the inputs that any leaf reaches."""
        inputs = itertools.compress(eqn.invars, self.of_inputs(eqn))
        return [var.aval for var in (*inputs, *eqn.outvars)]

    def _propagate(self, jaxpr: Jaxpr, masks: Sequence[int]) -> list[int]:
        body = structure.opened(jaxpr)
        variables = [*body.constvars, *body.invars]
        known = dict(zip(variables[len(variables) - len(masks) :], masks, strict=True))

        def read(atom: Any) -> int:
            return 0 if structure.is_literal(atom) else known.get(atom, 0)

        for eqn in body.eqns:
            inputs = list(map(read, eqn.invars))
            self._inputs[id(eqn)] = _either(self.of_inputs(eqn), inputs)
            known.update(zip(eqn.outvars, self._results(eqn, inputs), strict=True))
            for atom in eqn.invars:
                if structure.is_ref(atom.aval):  # It may have been written to.
                    known[atom] = union(inputs)
        return list(map(read, body.outvars))

    def _results(self, eqn: Equation, inputs: list[int]) -> list[int]:
        mark = self._marks.get(eqn, 0)
        return [mask | mark for mask in self._through(eqn, inputs)]

    def _through(self, eqn: Equation, inputs: list[int]) -> list[int]:
        name = eqn.primitive.name
        if call := structure.as_call(eqn):
            return self._propagate(call.jaxpr, call.select(inputs))
        if name == "scan":
            return self._settle(eqn.params["jaxpr"], inputs, *structure.scan_layout(eqn))
        if name == "while":
            for_condition, for_body, carry = structure.split_while(eqn, inputs)
            body = eqn.params["body_jaxpr"]
            carry = self._settle(body, for_body + carry, len(for_body), len(carry))
            (test,) = self._propagate(eqn.params["cond_jaxpr"], for_condition + carry)
            self._tests[id(eqn)] = self.of_test(eqn) | test
            return carry
        if name == "cond":
            branches = (self._propagate(branch, inputs[1:]) for branch in eqn.params["branches"])
            return functools.reduce(_either, branches)
        if name == "shard_map":
            return self._propagate(eqn.params["jaxpr"], inputs)
        mask = union(inputs)
        for body in structure.bodies(eqn):
            self._propagate(body, [union(inputs)] * len(structure.opened(body).invars))
            mask |= union(self._marks.get(inner, 0) for inner in structure.walk(body))
        return [mask] * len(eqn.outvars)

    def _settle(self, body: Jaxpr, inputs: list[int], constants: int, carries: int) -> list[int]:
        """Feed a loop's carry back until nothing new reaches it."""
        while True:
            outputs = self._propagate(body, inputs)
            before = inputs[constants : constants + carries]
            after = _either(before, outputs[:carries])
            if after == before:
                return after + outputs[carries:]
            inputs = [*inputs[:constants], *after, *inputs[constants + carries :]]


class ControlDependence(Dependence):
    """Dependence that also passes from the test of a branch or a loop to its results."""

    def _through(self, eqn: Equation, inputs: list[int]) -> list[int]:
        outputs = super()._through(eqn, inputs)
        test = inputs[0] if eqn.primitive.name == "cond" else self.of_test(eqn)
        return [mask | test for mask in outputs]


class FloatDependence(Dependence):
    """Dependence along floats alone: a rounding does not pass through a comparison or an index."""

    def _results(self, eqn: Equation, inputs: list[int]) -> list[int]:
        pairs = zip(super()._results(eqn, inputs), eqn.outvars, strict=True)
        return [mask if structure.is_inexact(var.aval) else 0 for mask, var in pairs]


class RoundingDependence(FloatDependence):
    """The same, but a loop may follow its inputs by comparisons alone, as a bisection does."""

    def _through(self, eqn: Equation, inputs: list[int]) -> list[int]:
        outputs = super()._through(eqn, inputs)
        if eqn.primitive.name not in ("scan", "while"):
            return outputs
        return _either(outputs, Dependence(None, [])._through(eqn, inputs))


class Flow(FloatDependence):
    """Dependence along the paths that carry a derivative, and avoid the equations in `cut`."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        masks: Sequence[int],
        marks: Mapping[Any, int] | None = None,
        cut: Collection[Equation] = (),
    ) -> None:
        self._cut, self._rule_depth = cut, 0
        super().__init__(jaxpr, masks, marks)

    def _results(self, eqn: Equation, inputs: list[int]) -> list[int]:
        pairs = zip(super()._results(eqn, inputs), eqn.outvars, strict=True)
        return [mask | self._marks.get(var, 0) for mask, var in pairs]

    def _through(self, eqn: Equation, inputs: list[int]) -> list[int]:
        # Inside a rule a stopped value may get its derivative back, as in an implicit solve.
        if eqn in self._cut or (eqn.primitive.name == "stop_gradient" and not self._rule_depth):
            return [0] * len(eqn.outvars)
        is_rule = structure.has_rule(eqn)
        self._rule_depth += is_rule
        outputs = super()._through(eqn, inputs)
        self._rule_depth -= is_rule
        is_outermost = is_rule and not self._rule_depth
        return [mask | union(inputs) for mask in outputs] if is_outermost else outputs


def flows_through(
    function: Jaxpr, masks: Sequence[int], eqns: Collection[Equation]
) -> dict[Equation, tuple[list[int], list[int]]]:
    """The leaves whose derivative flows into each input, and the outputs that pass one on."""
    leaves = sum(map(bool, masks))
    outputs = (var for eqn in eqns for var in structure.float_outputs(eqn).values())
    marks = {var: 1 << (leaves + n) for n, var in enumerate(outputs)}
    flow = Flow(function, masks, marks)
    reached = union(flow.outputs)
    return {
        eqn: (
            [mask % (1 << leaves) for mask in flow.of_inputs(eqn)],
            [n for n, var in structure.float_outputs(eqn).items() if reached & marks[var]],
        )
        for eqn in eqns
    }


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _either(first: list[int], second: list[int]) -> list[int]:
    return [a | b for a, b in zip(first, second, strict=True)]
