"""A widened replay whose loops and rounded constants can be disturbed without a new compilation."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxcheck._jaxpr import literals, pallas, source, structure
from jaxcheck._jaxpr.replay import MOST_ITERATIONS, spoiled
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen

# A loop that is run on takes as many rounds again, and these few more.
FURTHER_ROUNDS = 4
_GOLDEN_RATIO = 0.618034


class Controls(NamedTuple):
    """The settings of one run. Traced, they are the entries of one float64 vector.

    Attributes:
        rounds: The most that a loop may take before it gives NaN.
        run_on: Whether loops that stop at a tolerance go on past it.
        phase: Selects a pattern of random signs. At 0 there is none.
        ties: The same for the way in which held branches break ties.
        constants: For each unshared constant, the share of its rounding error to move it by.
    """

    rounds: Any = MOST_ITERATIONS
    run_on: Any = False
    phase: Any = 0.0
    ties: Any = 0.0
    constants: Any = ()

    def packed(self, constants: int) -> NDArray[np.float64]:
        return np.array([*self[:-1], *(self.constants or [0] * constants)], float)

    @classmethod
    def unpacked(cls, vector: Value) -> "Controls":
        count = len(cls._fields) - 1
        return cls._make([*(vector[n] for n in range(count)), vector[count:]])


def angles(number: int, shape: Sequence[int]) -> Value:
    """Numbers that differ for each element, and for each `number`, in no regular way."""
    return number + _GOLDEN_RATIO * jnp.arange(math.prod(shape), dtype=float).reshape(shape)


class Disturb(Widen):
    """With the default controls it computes what `Widen` does.

    Args:
        vector: The packed `Controls`, usually traced.
        unshared: The constants that their last entries move.
    """

    def __init__(
        self,
        vector: Value,
        unshared: Sequence[literals.Key],
        frozen: Collection[source.Place] = (),
        *,
        enabled: bool = True,
    ) -> None:
        super().__init__(frozen, enabled=enabled)
        self._vector, self._unshared = vector, unshared
        self._numbers = {key: n for n, key in enumerate(unshared)}
        self.controls = Controls.unpacked(vector)

    def constant(self, value: Value, aval: Any) -> Value:
        wide = super().constant(value, aval)
        if not self._numbers or not literals.is_narrow(aval):
            return wide
        if (number := self._numbers.get(literals.key_of(value, aval))) is None:
            return wide
        error = literals.rounding_error(np.asarray(value, aval.dtype), aval.dtype)
        shift = self.controls.constants[number] * error
        if aval.size > 1:
            shift *= jnp.sign(jnp.sin(self.controls.phase * angles(number + 1, aval.shape)))
        return wide + shift

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if eqn.primitive.name in literals.THRESHOLDS:
            inputs = [
                Widen.constant(self, atom.val, atom.aval) if structure.is_literal(atom) else value
                for atom, value in zip(eqn.invars, inputs, strict=True)
            ]
        return super().primitive(eqn, inputs)

    def most_rounds(self) -> Value:
        return jnp.minimum(self.controls.rounds, super().most_rounds())

    def loop(
        self,
        eqn: Equation,
        proceed: Callable[[Any], Value],
        step: Callable[[Any], Any],
        carry: list[Value],
    ) -> list[Value]:
        if not structure.can_run_on(eqn):
            return super().loop(eqn, proceed, step, carry)
        limit, runs_on = self.most_rounds(), self.controls.run_on > 0

        def goes_on(state: Any) -> Value:
            count, needed, is_needed, _ = state
            is_further = runs_on & (count < 2 * needed + FURTHER_ROUNDS)
            return jnp.where(is_needed, count < limit, is_further)

        def advance(state: Any) -> Any:
            count, needed, is_needed, old = state
            new = step(old)
            # At its exact solution a method may divide zero by zero.
            is_kept = is_needed | (_nonfinite(new) <= _nonfinite(old))
            new = jax.tree.map(functools.partial(jnp.where, is_kept), new, old)
            return count + 1, needed + is_needed, is_needed & proceed(new), new

        start = np.int32(0), np.int32(0), proceed(carry), carry
        _, _, is_unfinished, carry = lax.while_loop(goes_on, advance, start)
        return spoiled(is_unfinished, carry)

    def _kernel(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        def body(refs: list[Value], vector: Value) -> None:
            inner = Disturb(vector, self._unshared, self._frozen, enabled=self._enabled)
            inner.narrow = self.narrow
            inner.run(eqn.params["jaxpr"], refs)

        return pallas.widen_kernel(eqn, inputs, body, [self._vector])

    def _retrace(self, jaxpr: Jaxpr) -> Jaxpr:
        return Widen(enabled=self._enabled)._retrace(jaxpr)  # A reducer may close over nothing.


def _nonfinite(carry: list[Value]) -> Value:
    floats = filter(structure.is_inexact, jax.tree.leaves(carry))
    return sum(jnp.sum(~jnp.isfinite(x)) for x in floats)
