"""Listening to the cotangents that reach some equations."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jaxcheck._jaxpr import rewrite, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# To reduce a smaller cotangent on the device would take longer to compile than to fetch it.
FEWEST_REDUCED = 256


def tapped(
    jaxpr: Jaxpr, wanted: Collection[Equation], heard: list[tuple[Equation, Value]]
) -> Jaxpr:
    """A jaxpr whose backward pass adds to `heard` arrays that are zero if a cotangent is."""

    def record(eqn: Equation, value: Value) -> None:
        heard.append((eqn, value))  # Reading it inside the callback could hang.

    def with_taps(eqn: Equation, *inputs: Value) -> Sequence[Value]:
        def backward(_: None, cotangent: Value) -> tuple[Value]:
            is_small = cotangent.size < FEWEST_REDUCED and jax.typeof(cotangent).sharding.mesh.empty
            value = cotangent if is_small else jnp.any(cotangent != 0)
            jax.debug.callback(functools.partial(record, eqn), value)
            return (cotangent,)

        tap = jax.custom_vjp(lambda value: value)
        tap.defvjp(lambda value: (value, None), backward)
        return [tap(y) if structure.is_inexact(y) else y for y in structure.bind(eqn, inputs)]

    def change(nesting: Nesting) -> Equation | None:
        if nesting[-1] not in wanted:
            return None
        return rewrite.calling(nesting, functools.partial(with_taps, nesting[-1]), "tapped")

    return rewrite.rewritten(jaxpr, change)
