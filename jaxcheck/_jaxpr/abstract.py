"""Following sets of facts through a jaxpr, without running it."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

from jaxcheck._jaxpr import pallas, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

Facts = frozenset[Any]
NOTHING: Facts = frozenset()

# Their results hold the values of their first input, in other places or types.
_LAYOUTS = """
    broadcast_in_dim convert_element_type copy dynamic_slice gather get masked_load name pvary
    reshape reshard rev sharding_constraint slice split squeeze stop_gradient tile transpose unstack
"""
LAYOUTS = frozenset(_LAYOUTS.split())


def joined(values: Sequence[Facts]) -> Facts:
    return NOTHING.union(*values)


class Abstract(abc.ABC):
    """Goes once through each call, loop body, branch and kernel."""

    def run(self, jaxpr: Jaxpr, args: Sequence[Facts], enclosing: Nesting = ()) -> list[Facts]:
        """The facts of the outputs. If `args` are too few, they are those of the last inputs."""
        body = structure.opened(jaxpr)
        constants = map(self.constant, structure.constants(jaxpr))
        known = dict(zip(body.constvars, constants, strict=False))
        known |= dict(zip([*body.constvars, *body.invars][::-1], args[::-1], strict=False))

        def read(atom: Any) -> Facts:
            is_literal = structure.is_literal(atom)
            return self.constant(atom.val) if is_literal else known.get(atom, NOTHING)

        for eqn in body.eqns:
            outputs = self._equation((*enclosing, eqn), list(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, body.outvars))

    def constant(self, value: Value) -> Facts:
        return NOTHING

    @abc.abstractmethod
    def primitive(self, nesting: Nesting, inputs: list[Facts]) -> Facts:
        """What holds of each output of the last equation."""

    def cond(self, nesting: Nesting, inputs: list[Facts]) -> list[Facts]:
        outputs = (self.run(x, inputs[1:], nesting) for x in nesting[-1].params["branches"])
        return list(map(joined, zip(*outputs, strict=True)))

    def _equation(self, nesting: Nesting, inputs: list[Facts]) -> list[Facts]:
        eqn, run = nesting[-1], functools.partial(self.run, enclosing=nesting)
        if call := structure.as_call(eqn):
            return run(call.jaxpr, call.select(inputs))
        match eqn.primitive.name:
            case "cond":
                return self.cond(nesting, inputs)
            case "scan" | "shard_map":
                return run(eqn.params["jaxpr"], inputs)
            case "while":
                _, for_body, carry = structure.split_while(eqn, inputs)
                return run(eqn.params["body_jaxpr"], for_body + carry)
            case "pallas_call":
                run(eqn.params["jaxpr"], _of_refs(eqn, inputs))
                return [NOTHING] * len(eqn.outvars)
        return [self.primitive(nesting, inputs)] * len(eqn.outvars)


def _of_refs(kernel: Equation, inputs: list[Facts]) -> list[Facts]:
    given = inputs[len(inputs) - pallas.operand_count(kernel) :]
    refs = structure.opened(kernel.params["jaxpr"]).invars
    return given + [NOTHING] * (len(refs) - len(given))
