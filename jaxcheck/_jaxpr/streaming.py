"""Running a jaxpr without holding its large inputs or outputs whole.

An input is made afresh for each equation that reads it, and an output is reduced where it is
produced. For layers that are stacked under a scan, both happen inside, one layer at a time.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value

_REARRANGING = named(Trait.COPIES) | {"convert_element_type", "sharding_constraint"}


@dataclasses.dataclass(frozen=True)
class Stream:
    """What is computed from a block of an array, with that block.

    As an input, it is `function(block, offset)`. An output `y` becomes the result of
    `function(y, block, offset)`, with another leading axis for each scan that this happened in.

    Attributes:
        rank: How many of the last axes a block must keep.
        offset: The flat position of the block in the whole array.
    """

    function: Callable[..., Any]
    block: Value
    rank: int = 0
    offset: Value = 0

    def layer(self, block: Value, number: Value) -> "Stream":
        return dataclasses.replace(self, block=block, offset=self.offset + number * block.size)

    @property
    def has_layers(self) -> bool:
        return bool(self.block.ndim > self.rank)


def run(jaxpr: Jaxpr, inputs: Sequence[Any], sinks: Mapping[int, Stream]) -> list[Any]:
    """Any input may be a `Stream`, and the outputs at the places of `sinks` go into those."""
    body, read = structure.opened(jaxpr), Replay().read
    values = dict(zip(body.constvars, structure.constants(jaxpr), strict=False))
    values.update(zip([*body.constvars, *body.invars][len(values) :], inputs, strict=True))
    atoms = [*(atom for eqn in body.eqns for atom in eqn.invars), *body.outvars]
    uses = collections.Counter(x for x in atoms if not structure.is_literal(x))
    places = {n: x for n in sinks if not structure.is_literal(x := body.outvars[n])}
    pending = {var: sinks[n] for n, var in places.items() if uses[var] == 1}
    sunk = set()
    for eqn in body.eqns:
        own = {n: pending[var] for n, var in enumerate(eqn.outvars) if var in pending}
        with eqn.ctx.manager:
            outputs = _equation(eqn, [read(values, atom) for atom in eqn.invars], own)
        values.update(zip(eqn.outvars, outputs, strict=True))
        sunk |= {eqn.outvars[n] for n in own}
    outputs = _made([read(values, atom) for atom in body.outvars])
    return _sunk(outputs, {n: x for n, x in sinks.items() if places.get(n) not in sunk})


def _equation(eqn: Equation, inputs: list[Any], sinks: Mapping[int, Stream]) -> list[Any]:
    name, has_streams = eqn.primitive.name, any(isinstance(x, Stream) for x in inputs)
    if name == "scan" and (has_streams or sinks):
        return _scan(eqn, inputs, sinks)
    if name in _REARRANGING and has_streams and len(inputs) == 1 and not sinks:
        # Otherwise a transposed weight would be kept from the forward pass to the backward one.
        function = functools.partial(_rearranged, eqn, inputs[0].function)
        return [dataclasses.replace(inputs[0], function=function, rank=inputs[0].block.ndim)]
    return _sunk(structure.bind(eqn, _made(inputs)), sinks)


def _rearranged(eqn: Equation, function: Callable[..., Value], *args: Value) -> Value:
    return structure.bind(eqn, [function(*args)])[0]


def _scan(eqn: Equation, inputs: list[Any], sinks: Mapping[int, Stream]) -> list[Any]:
    constants, carries = structure.scan_layout(eqn)
    first, length = constants + carries, eqn.params["length"]
    sources = {
        n: x for n, x in enumerate(inputs) if n >= first and isinstance(x, Stream) and x.has_layers
    }
    inner = {n: x for n, x in sinks.items() if n >= carries and x.has_layers}
    given = _made([x.block if n in sources else x for n, x in enumerate(inputs)])

    def step(carry: list[Value], layers: Any) -> tuple[list[Value], list[Any]]:
        number, rows, blocks = layers
        args = [*given[:constants], *carry, *rows]
        args = [sources[n].layer(x, number) if n in sources else x for n, x in enumerate(args)]
        own = {n: x.layer(blocks[n], number) for n, x in inner.items()}
        outputs = run(eqn.params["jaxpr"], args, own)
        return outputs[:carries], outputs[carries:]

    layers = np.arange(length), given[first:], {n: x.block for n, x in inner.items()}
    carry, rows = lax.scan(step, given[constants:first], layers, reverse=eqn.params["reverse"])
    return _sunk([*carry, *rows], {n: x for n, x in sinks.items() if n not in inner})


def _made(values: list[Any]) -> list[Value]:
    """The inputs of one equation. XLA must not make them early, or once for all their uses."""
    if not any(isinstance(x, Stream) for x in values):
        return values
    totals = [x.sum() for x in values if isinstance(x, jax.Array) and structure.is_inexact(x)]
    # XLA on CPU schedules across a barrier, so this zero has to wait for the other operands.
    late = sum(jnp.isnan(x) & (x == x) for x in totals[:1])
    return [
        x.function(*lax.optimization_barrier((x.block, jnp.asarray(x.offset + late))))
        if isinstance(x, Stream)
        else x
        for x in values
    ]


def _sunk(values: list[Value], sinks: Mapping[int, Stream]) -> list[Any]:
    taken = {n: x.function(values[n], x.block, jnp.asarray(x.offset)) for n, x in sinks.items()}
    return list((dict(enumerate(values)) | taken).values())
