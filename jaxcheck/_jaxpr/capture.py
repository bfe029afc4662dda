"""Finding the custom rules in a jaxpr, and recording the inputs that each one sees."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

import jax

from jaxcheck._jaxpr import compat, structure
from jaxcheck._jaxpr.replay import DeepReplay, placed
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value

MOST_CALLS_KEPT = 4096


def rules(jaxpr: Jaxpr, enclosing: tuple[Equation, ...] = ()) -> Iterator[tuple[Equation, ...]]:
    """Each custom rule at any depth, after the equations that enclose it."""
    for eqn in structure.opened(jaxpr).eqns:
        if eqn.primitive.name in structure.RULES:
            yield (*enclosing, eqn)
        for body in structure.bodies(eqn):
            yield from rules(body, (*enclosing, eqn))


@dataclasses.dataclass
class Seen:
    """The inputs of the first calls of a rule, and the number of all its calls."""

    inputs: list[Sequence[Value]] = dataclasses.field(default_factory=list)
    count: int = 0


def inputs_seen(
    jaxpr: Jaxpr, inputs: Sequence[Value], wanted: Collection[Equation]
) -> dict[Equation, Seen]:
    """Run the jaxpr in its own dtypes, and record the calls of each wanted rule."""
    capture = _Capture(wanted)
    options = compat.safe_compiler_options()
    run = jax.jit(lambda *args: capture.run(jaxpr, placed(jaxpr, args)), compiler_options=options)
    jax.block_until_ready(run(*inputs))
    jax.effects_barrier()
    return capture.calls


class _Capture(DeepReplay):
    def __init__(self, wanted: Collection[Equation]) -> None:
        self.calls = {eqn: Seen() for eqn in wanted}

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if eqn in self.calls:
            jax.debug.callback(functools.partial(self._record, eqn), *inputs)
        return super().equation(eqn, inputs)

    def _record(self, eqn: Equation, *inputs: Value) -> None:
        seen = self.calls[eqn]
        seen.count += 1
        if seen.count <= MOST_CALLS_KEPT:
            seen.inputs.append(inputs)
