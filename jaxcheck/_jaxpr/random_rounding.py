"""A widened replay that rounds differently each time, to measure what rounding can do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.analysis import RoundingDependence
from jaxcheck._jaxpr.disturb import angles
from jaxcheck._jaxpr.precision import coarsest, epsilon, rounding_of
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen
from jaxcheck._numerics.budget import limits

_ABSORBING, _CANCELLING = named(Trait.ABSORBS), named(Trait.CANCELS)
# XLA's tanh is a ratio of polynomials, which stays this many roundings short of 1.
TANH_ROUNDINGS = 4


class RandomRounding(Widen):
    """Moves results by about one rounding error each, as Monte Carlo arithmetic does.

    Args:
        phase: A scalar, usually traced, that selects the pattern of movements. At 0 there are none.
        jaxpr: The one to be run. What it computes from integers alone is left exact, since it is
            the same at every point, and may be a count or an index that is held in floats.
        hidden: The dtypes that measurement has shown inside closed operations.
        exact: What it computes from this many of its first inputs alone is left exact too.
    """

    def __init__(
        self,
        phase: Value,
        jaxpr: Jaxpr,
        hidden: Mapping[Equation, Any],
        exact: int = 0,
        *,
        enabled: bool = True,
    ) -> None:
        super().__init__(enabled=enabled)
        avals = enumerate(structure.input_avals(jaxpr))
        floats = [int(n >= exact and structure.is_inexact(aval)) for n, aval in avals]
        self._dependence = RoundingDependence(jaxpr, floats)
        self._phase, self._hidden = phase, hidden
        self._count = 0

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if not self._dependence.of(eqn) and not structure.bodies(eqn):
            return super().primitive(eqn, inputs)
        if name in _CANCELLING:
            # What is left of a cancellation is the rounding of its terms, as in 1 - tanh(x) ** 2.
            inputs = [*self._shaken(inputs[:1], inputs[:1]), *inputs[1:]]
        is_plain = structure.bodies(eqn)
        outputs = self._unshaken(eqn, inputs) if is_plain else super().primitive(eqn, inputs)
        if name == "igammac":  # For small inputs XLA takes it as 1 - igamma.
            return [y + 1 - self._shaken([jnp.ones_like(y)], outputs)[0] for y in outputs]
        if id(eqn) in self.narrow and name != "bitcast_convert_type":
            return self._shaken(outputs, [var.aval for var in eqn.outvars], self._roundings(eqn))
        if name == "tanh":
            return self._shaken(outputs, outputs, TANH_ROUNDINGS)
        return self._shaken(outputs, outputs) if name in _ABSORBING else outputs

    def _unshaken(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        """By another replay, since a kernel or a reducer may not close over the phase."""
        plain = Widen(enabled=self._enabled)
        outputs = plain.primitive(eqn, inputs)
        self.narrow |= plain.narrow
        return outputs

    def _narrowly(
        self, eqn: Equation, inputs: list[Value], apply: Callable[[list[Value]], Sequence[Value]]
    ) -> list[Value]:
        if structure.is_opaque(eqn):
            inputs = self._shaken(inputs, [atom.aval for atom in eqn.invars])
        return super()._narrowly(eqn, inputs, apply)

    def _shaken(
        self, values: list[Value], types: Sequence[Any], roundings: float = 1
    ) -> list[Value]:
        def shake(value: Value, typed: Any) -> Value:
            self._count += 1
            pattern = jnp.sin(self._phase * angles(self._count, np.shape(value)))
            return value * (1 + roundings * epsilon(typed.dtype) * pattern)

        pairs = zip(values, types, strict=True)
        return [shake(x, typed) if structure.is_inexact(x) else x for x, typed in pairs]

    def _roundings(self, eqn: Equation) -> float:
        """What a narrow operation may lose, in roundings of its results."""
        if not structure.is_opaque(eqn):
            return 1
        unit = epsilon(rounding_of(eqn, self._hidden))
        typed = coarsest(x.dtype for x in structure.avals(eqn) if structure.is_inexact(x))
        return limits(unit).opaque * unit / epsilon(typed)
