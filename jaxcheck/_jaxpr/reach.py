"""Widened replays that follow what one move of the inputs reaches.

Run them under `vmap`, with the point in lane 0 and the moved point in lane 1.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from jaxcheck._jaxpr import axes, structure
from jaxcheck._jaxpr.hold import is_branch
from jaxcheck._jaxpr.random_rounding import RandomRounding
from jaxcheck._jaxpr.structure import Equation, Value
from jaxcheck._jaxpr.widen import Widen, first_lane

_SUMS = "reduce_sum", "cumsum", "reduce_window_sum"
_SUMS_OF_PRODUCTS = "dot_general", "conv_general_dilated"


class LocalRounding(RandomRounding):
    """Rounds at random only the values that the move reaches, or is swallowed by."""

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        shaken = super().primitive(eqn, inputs)
        if eqn.effects or structure.is_opaque(eqn):
            return shaken
        # A function may swallow a move whole, as exp does near 0, and no later one would show it.
        if eqn.primitive.name in axes.ELEMENTWISE and len(inputs) == 1 and not is_branch(eqn):
            shaken = self._shaken(shaken, shaken)
        moved = [_has_moved(x) for x in inputs if structure.is_inexact(x)]
        is_fed: Value = False
        if eqn.primitive.name in axes.ELEMENTWISE:
            is_fed = functools.reduce(jnp.logical_or, moved, is_fed)
        elif eqn.primitive.name in _SUMS and moved:
            is_fed = self._terms(eqn, moved[0])
        elif eqn.primitive.name in _SUMS_OF_PRODUCTS and len(moved) == 2:
            is_fed = self._terms(eqn, moved[0], inputs[1]) | self._terms(eqn, inputs[0], moved[1])
        return [
            jnp.where(is_fed | _has_moved(y), z, y) if structure.is_inexact(y) else y
            for y, z in zip(Widen.primitive(self, eqn, inputs), shaken, strict=True)
        ]

    def _terms(self, eqn: Equation, *factors: Value) -> Value:
        """Where a sum has a term in which no factor is zero."""
        pairs = zip(factors, eqn.invars, strict=True)
        return Widen.primitive(self, eqn, [(x != 0).astype(y.aval.dtype) for x, y in pairs])[0] != 0


class Marking(Widen):
    """Gives NaN wherever the move changes a result of one of the chosen equations."""

    def __init__(self, is_chosen: Callable[[Equation], bool], *, enabled: bool) -> None:
        super().__init__(enabled=enabled)
        self._is_chosen = is_chosen

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        outputs = super().equation(eqn, inputs)
        if not self._is_chosen(eqn):
            return outputs
        return [
            jnp.where(_has_moved(y), jnp.nan, y) if structure.is_inexact(y) else y for y in outputs
        ]


def _has_moved(value: Value) -> Value:
    return value != first_lane(jnp.asarray(value))
