"""Widened replays that follow what one move of the inputs reaches.

Run them under `vmap`, with the point in lane 0 and the moved point in lane 1.
"""

import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp

from jaxcheck._jaxpr import axes, structure
from jaxcheck._jaxpr.hold import is_branch
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.random_rounding import RandomRounding
from jaxcheck._jaxpr.structure import Equation, Value
from jaxcheck._jaxpr.widen import Widen, first_lane

_SUMS = named(Trait.SUM)


class LocalRounding(RandomRounding):
    """Rounds at random only the values that the move reaches, or is swallowed by."""

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        shaken = super().primitive(eqn, inputs)
        if eqn.effects or structure.is_opaque(eqn):
            return shaken
        # A function may swallow a move whole, as exp does near 0, and no later one would show it.
        if eqn.primitive.name in axes.ELEMENTWISE and len(inputs) == 1 and not is_branch(eqn):
            shaken = self._shaken(shaken, shaken)
        moved = {n: _has_moved(x) for n, x in enumerate(inputs) if structure.is_inexact(x)}
        feeds: list[Value] = []
        if eqn.primitive.name in axes.ELEMENTWISE:
            feeds = list(moved.values())
        elif eqn.primitive.name in structure.MATMULS:
            feeds = [self._has_term(eqn, inputs, {n: flags}) for n, flags in moved.items()]
        elif eqn.primitive.name in _SUMS and moved:
            feeds = [self._has_term(eqn, inputs, moved)]
        is_fed: Value = functools.reduce(operator.or_, feeds, False)
        return [
            jnp.where(is_fed | _has_moved(y), z, y) if structure.is_inexact(y) else y
            for y, z in zip(self._unshaken(eqn, inputs), shaken, strict=True)
        ]

    def _has_term(self, eqn: Equation, inputs: list[Value], moved: dict[int, Value]) -> Value:
        """Where a sum has a term that moved, and in which no other factor is zero."""
        flags = [
            moved.get(n, x != 0).astype(x.dtype) if structure.is_inexact(x) else x
            for n, x in enumerate(inputs)
        ]
        return self._unshaken(eqn, flags)[0] != 0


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
