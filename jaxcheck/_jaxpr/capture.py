"""Finding the custom rules in a jaxpr, and recording the inputs that each one sees."""

import functools
from collections.abc import Collection, Iterator, Sequence

import jax

from jaxcheck._jaxpr import structure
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


def inputs_seen(
    jaxpr: Jaxpr, inputs: Sequence[Value], wanted: Collection[Equation]
) -> dict[Equation, list[Sequence[Value]]]:
    """Run the jaxpr in its own dtypes, and return the inputs of every call of each wanted rule."""
    capture = _Capture(wanted)
    options = structure.safe_compiler_options()
    run = jax.jit(lambda *args: capture.run(jaxpr, placed(jaxpr, args)), compiler_options=options)
    jax.block_until_ready(run(*inputs))
    jax.effects_barrier()
    return capture.calls


class _Capture(DeepReplay):
    def __init__(self, wanted: Collection[Equation]) -> None:
        self.calls: dict[Equation, list[Sequence[Value]]] = {eqn: [] for eqn in wanted}

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if eqn in self.calls:
            jax.debug.callback(functools.partial(self._record, eqn), *inputs)
        return super().equation(eqn, inputs)

    def _record(self, eqn: Equation, *inputs: Value) -> None:
        if len(self.calls[eqn]) < MOST_CALLS_KEPT:
            self.calls[eqn].append(inputs)
