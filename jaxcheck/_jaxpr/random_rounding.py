"""A widened replay that rounds differently each time, to measure what rounding can do."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import literals, structure
from jaxcheck._jaxpr.structure import Equation, Value
from jaxcheck._jaxpr.widen import Widen

# Operations whose result may dwarf, and so absorb, a small change of an input.
_ABSORBING = frozenset({"exp", "cos", "cosh", "dot_general", "reduce_sum"})
_CANCELLING = frozenset({"add", "add_any", "sub", "one_minus_square"})
_GOLDEN_RATIO = 0.618034


class RandomRounding(Widen):
    """Moves results, and the `unshared` constants, by about one rounding error each.

    Args:
        phase: A traced scalar that selects the pattern of movements.
    """

    def __init__(self, phase: Value, unshared: Collection[literals.Key], *, enabled: bool) -> None:
        super().__init__(enabled=enabled)
        self._phase = phase
        self._unshared = {key: n for n, key in enumerate(sorted(unshared, key=lambda k: k[1]), 1)}
        self._count = len(self._unshared)

    def constant(self, value: Value, aval: Any) -> Value:
        wide = super().constant(value, aval)
        if not self._unshared or not literals.is_narrow(aval):
            return wide
        number = self._unshared.get(literals.key_of(value, aval))
        return self._moved(wide, aval.dtype, number) if number else wide

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name in literals.THRESHOLDS:
            inputs = [
                Widen.constant(self, atom.val, atom.aval) if structure.is_literal(atom) else value
                for atom, value in zip(eqn.invars, inputs, strict=True)
            ]
        if name in _CANCELLING:
            # What is left of a cancellation is the rounding of its terms, as in 1 - tanh(x) ** 2.
            inputs = [*self._shaken(inputs[:1], inputs[:1]), *inputs[1:]]
        if structure.bodies(eqn):  # A kernel or a reducer may not close over the phase.
            plain = Widen(enabled=self._enabled)
            outputs = plain.primitive(eqn, inputs)
            self.narrow |= plain.narrow
        else:
            outputs = super().primitive(eqn, inputs)
        if name == "igammac":  # For small inputs XLA takes it as 1 - igamma.
            return [y + 1 - self._shaken([jnp.ones_like(y)], outputs)[0] for y in outputs]
        if id(eqn) in self.narrow and name != "bitcast_convert_type":
            return self._shaken(outputs, [var.aval for var in eqn.outvars])
        return self._shaken(outputs, outputs) if name in _ABSORBING else outputs

    def _narrowly(
        self, eqn: Equation, inputs: list[Value], apply: Callable[[list[Value]], Sequence[Value]]
    ) -> list[Value]:
        if eqn.primitive.name in structure.CALLBACKS or not structure.is_builtin(eqn):
            inputs = self._shaken(inputs, [atom.aval for atom in eqn.invars])
        return super()._narrowly(eqn, inputs, apply)

    def _shaken(self, values: list[Value], types: Sequence[Any]) -> list[Value]:
        shaken = []
        for value, typed in zip(values, types, strict=True):
            self._count += 1
            is_float = structure.is_inexact(value)
            shaken.append(self._moved(value, typed.dtype, self._count) if is_float else value)
        return shaken

    def _moved(self, value: Value, dtype: Any, number: int) -> Value:
        positions = jnp.arange(np.size(value), dtype=float).reshape(np.shape(value))
        wobble = jnp.sin(self._phase * (number + _GOLDEN_RATIO * positions))
        return value * (1 + structure.epsilon(dtype) * wobble)
