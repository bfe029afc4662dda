"""Listening to the cotangents that reach some equations."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jaxcheck._jaxpr import rewrite, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value


def tapped(
    jaxpr: Jaxpr, wanted: Collection[Equation], heard: list[tuple[Equation, Value]]
) -> Jaxpr:
    """A jaxpr whose backward pass adds to `heard` whether each wanted cotangent is nonzero."""

    def record(eqn: Equation, is_nonzero: Value) -> None:
        heard.append((eqn, is_nonzero))  # Reading it inside the callback could hang.

    def with_taps(eqn: Equation, *inputs: Value) -> Sequence[Value]:
        def backward(_: None, cotangent: Value) -> tuple[Value]:
            jax.debug.callback(functools.partial(record, eqn), jnp.any(cotangent != 0))
            return (cotangent,)

        tap = jax.custom_vjp(lambda value: value)
        tap.defvjp(lambda value: (value, None), backward)
        return [tap(y) if structure.is_inexact(y) else y for y in structure.bind(eqn, inputs)]

    def change(nesting: Nesting) -> Equation | None:
        if nesting[-1] not in wanted:
            return None
        return rewrite.calling(nesting, functools.partial(with_taps, nesting[-1]), "tapped")

    return rewrite.rewritten(jaxpr, change)
