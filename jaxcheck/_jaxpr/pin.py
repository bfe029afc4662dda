"""A replay in which some guards choose as they do at the point, while all else is live.

Run it under `vmap`, with the point in lane 0.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxcheck._jaxpr.converge import Converge
from jaxcheck._jaxpr.guards import CORNERS, Guard
from jaxcheck._jaxpr.structure import Equation, Nesting, Value
from jaxcheck._jaxpr.widen import first_lane


class Pin(Converge):
    """The vector of controls ends with a flag for each guard, which is set to pin that one."""

    def __init__(self, guards: Sequence[Guard], vector: Value, *rest: Any, enabled: bool) -> None:
        super().__init__(vector, *rest, enabled=enabled)
        self._guards = {guard.nesting: n for n, guard in enumerate(guards)}
        self._flags, self._nesting = vector[-len(guards) :] > 0, Nesting()

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        # Calls of one jitted function share their equations, so only the way there parts them.
        enclosing, self._nesting = self._nesting, (*self._nesting, eqn)
        outputs = super().equation(eqn, inputs)
        self._nesting = enclosing
        return outputs

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if (number := self._guards.get(self._nesting)) is None:
            return super().primitive(eqn, inputs)
        (live,) = super().primitive(eqn, inputs)
        pinned = first_lane(live)
        if eqn.primitive.name in CORNERS:
            was_chosen = [first_lane(jnp.asarray(x)) == pinned for x in inputs]
            pinned = jnp.select(was_chosen, inputs, live)
        return [jnp.where(self._flags[number], pinned, live)]
