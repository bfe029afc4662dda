"""An opened step as a graph of its values, which can be followed backwards."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Equation, Jaxpr
from jaxcheck._jaxpr.training import roles

_COPY_NAMES = """
    broadcast_in_dim convert_element_type copy device_put pvary reshape reshard
    sharding_constraint squeeze stop_gradient
"""
_COPIES = frozenset(_COPY_NAMES.split())


@dataclasses.dataclass(eq=False)
class Node:
    """A value of the step.

    Attributes:
        eqn: The equation that made it. An input or a constant has none.
        var: Its variable, unless that is inside a call or a loop and so cannot be exposed.
        spec: How it is divided among devices, where it enters or leaves a `shard_map`.
        is_inside: Whether it is one device's value, inside a `shard_map`.
        origin: The input that it is a copy of.
        is_optimiser: Whether an optax transformation made it. `follows_optimiser` is also true of
            all that depends on such a value, and `follows_backward` likewise.
    """

    aval: Any
    parents: Sequence["Node"] = ()
    eqn: Equation | None = None
    var: Any = None
    spec: Any = None
    is_inside: bool = False
    origin: int | None = None
    is_optimiser: bool = False
    follows_optimiser: bool = False
    follows_backward: bool = False

    @property
    def size(self) -> int:
        return math.prod(getattr(self.aval, "shape", ()))


class Graph(Replay):
    """Its `nodes` are all the values but the constants, each after its parents."""

    def __init__(self, step: Jaxpr) -> None:
        variables = structure.opened(step).invars
        self.nodes = [Node(var.aval, origin=n) for n, var in enumerate(variables)]
        self._is_optimiser, self._is_inside, self._is_exposed = False, False, True
        self.run(step, list(self.nodes))

    def constant(self, value: Any, aval: Any) -> Node:
        return Node(aval)

    def equation(self, eqn: Equation, inputs: list[Node]) -> list[Node]:
        outer = self._is_optimiser, self._is_inside, self._is_exposed
        is_optimiser = self._is_optimiser or (self._is_exposed and roles.is_optimiser(eqn))
        is_mapped = eqn.primitive.name == "shard_map"
        self._is_optimiser, self._is_inside = is_optimiser, self._is_inside or is_mapped
        self._is_exposed &= is_mapped and not outer[1]
        parents = self._inner(eqn, inputs)
        self._is_optimiser, self._is_inside, self._is_exposed = outer

        is_copy = parents is not None or eqn.primitive.name in _COPIES
        specs = eqn.params["out_specs"] if is_mapped else [None] * len(eqn.outvars)
        triples = zip(eqn.outvars, parents or [inputs] * len(specs), specs, strict=True)
        nodes = [self._node(eqn, *triple, is_copy=is_copy) for triple in triples]
        for node in nodes:
            node.is_optimiser = is_optimiser
            node.follows_optimiser |= is_optimiser
        return nodes

    def _inner(self, eqn: Equation, inputs: list[Node]) -> list[list[Node]] | None:
        """The values inside the equation that become each of its outputs, if it has a body."""
        name, params = eqn.primitive.name, eqn.params
        if name == "shard_map":
            triples = zip(
                structure.opened(params["jaxpr"]).invars, inputs, params["in_specs"], strict=True
            )
            blocks = [self._node(eqn, var, [x], spec, is_copy=True) for var, x, spec in triples]
            for block in blocks:
                block.var = None
            return [[y] for y in self.run(params["jaxpr"], blocks)]
        if call := structure.as_call(eqn):
            return [[y] for y in self.run(call.jaxpr, call.select(inputs))]
        if name == "cond":
            results = (self.run(branch, inputs[1:]) for branch in params["branches"])
            return list(map(list, zip(*results, strict=True)))
        if name == "scan" and self._is_optimiser:  # One round shows which leaf leads to which.
            return [[y] for y in self.run(params["jaxpr"], inputs)]
        return None

    def _node(
        self, eqn: Equation, var: Any, parents: list[Node], spec: Any, *, is_copy: bool
    ) -> Node:
        node = Node(var.aval, parents, eqn, var if self._is_exposed else None, spec)
        node.is_inside = self._is_inside
        node.follows_optimiser = any(x.follows_optimiser for x in parents)
        node.follows_backward = any(x.follows_backward for x in parents) or _has_backward(eqn)
        if is_copy and len(parents) == 1 and (spec is not None or parents[0].size == node.size):
            node.origin = parents[0].origin
        self.nodes.append(node)
        return node


def _has_backward(eqn: Equation) -> bool:
    """For a loop, whose values have no nodes, whether any part of it is a backward pass."""
    bodies = structure.bodies(eqn) if eqn.primitive.name in ("scan", "while") else []
    return roles.is_backward(eqn) or any(any(roles.outermost(x, roles.is_backward)) for x in bodies)
