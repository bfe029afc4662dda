"""Running a long, repetitive jaxpr one operation at a time, with each kind compiled once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate.compiling import options_for
from jaxcheck._jaxpr import compat, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value

Step = Callable[[Sequence[Value]], list[Value]]


class Stepwise:
    """Several times faster than binding each primitive, and with our compiler options."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._body, self._constants = structure.opened(jaxpr), structure.constants(jaxpr)
        kinds: dict[Hashable, Step] = {}
        self._steps = []
        for eqn in self._body.eqns:
            if (kind := (eqn.primitive, eqn.ctx, *eqn.params.items())) not in kinds:
                kinds[kind] = _compiled(eqn)
            holds_refs = any(map(structure.is_ref, structure.avals(eqn)))
            self._steps.append(
                functools.partial(structure.bind, eqn) if holds_refs else kinds[kind]
            )

    def __call__(self, *inputs: Value) -> list[Value]:
        body = self._body
        values = dict(
            zip([*body.constvars, *body.invars], [*self._constants, *inputs], strict=True)
        )

        def read(atom: Any) -> Value:
            is_literal = structure.is_literal(atom)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

        for eqn, step in zip(body.eqns, self._steps, strict=True):
            values.update(zip(eqn.outvars, step(list(map(read, eqn.invars))), strict=True))
        return list(map(read, body.outvars))


def stepwise(function: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
    """The function, traced at its first call. Later calls must have arguments of the same types."""
    traced: list[Stepwise] = []

    def run(*inputs: Any) -> list[Value]:
        if not traced:
            traced.append(Stepwise(jax.make_jaxpr(function)(*inputs)))
        return traced[0](*jax.tree.leaves(inputs))

    return run


def _compiled(eqn: Equation) -> Step:
    def step(inputs: Sequence[Value]) -> list[Value]:
        with eqn.ctx.manager:
            return structure.bind(eqn, inputs)

    return jax.jit(step, compiler_options=compat.safe_compiler_options() | options_for(0))
