"""Following sets of facts through a jaxpr, without running it."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

from jaxcheck._jaxpr import grids, structure
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

Facts = frozenset[Any]
NOTHING: Facts = frozenset()

LAYOUTS = named(Trait.COPIES)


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
            case name if name in structure.KERNELS:
                run(grids.body(eqn), _of_refs(eqn, inputs))
                return [NOTHING] * len(eqn.outvars)
        return [self.primitive(nesting, inputs)] * len(eqn.outvars)


def _of_refs(kernel: Equation, inputs: list[Facts]) -> list[Facts]:
    given = inputs[len(inputs) - grids.of(kernel).operands :]
    refs = structure.opened(grids.body(kernel)).invars
    return given + [NOTHING] * (len(refs) - len(given))
