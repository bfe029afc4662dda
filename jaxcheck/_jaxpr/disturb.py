"""A widened replay whose rounded constants can be disturbed without a new compilation."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxcheck._jaxpr import grids, literals, pallas, source, structure
from jaxcheck._jaxpr.replay import MOST_ITERATIONS
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen

_GOLDEN_RATIO = 0.618034


class Controls(NamedTuple):
    """The settings of one run. Traced, they are the entries of one float64 vector.

    Attributes:
        rounds: The most that a loop may take before it gives NaN.
        phase: Selects a pattern of random signs. At 0 there is none.
        ties: The same for the way in which held branches break ties.
        data: The share by which `Jitter` moves arrays.
        constants: For each unshared constant, the share of its rounding error to move it by.
        efforts: For each solver, how far past its tolerance `Converge` takes it.
    """

    rounds: Any = MOST_ITERATIONS
    phase: Any = 0.0
    ties: Any = 0.0
    data: Any = 0.0
    constants: Any = ()
    efforts: Any = ()

    def packed(self, constants: int, solvers: int) -> NDArray[np.float64]:
        lists = self.constants or [0] * constants, self.efforts or [0] * solvers
        return np.array([*self[:-2], *lists[0], *lists[1]], float)

    @classmethod
    def unpacked(cls, vector: Value, constants: int) -> "Controls":
        count = len(cls._fields) - 2
        scalars, end = (vector[n] for n in range(count)), count + constants
        return cls._make([*scalars, vector[count:end], vector[end:]])


def angles(number: int, shape: Sequence[int]) -> Value:
    """Numbers that differ for each element, and for each `number`, in no regular way."""
    return number + _GOLDEN_RATIO * jnp.arange(math.prod(shape), dtype=float).reshape(shape)


class Jitter(Widen):
    """Moves the arrays that are built in, as the data that a jitted function closes over is."""

    def __init__(self, controls: Controls, *, enabled: bool) -> None:
        super().__init__(enabled=enabled)
        self._controls = controls

    def constant(self, value: Value, aval: Any) -> Value:
        wide = super().constant(value, aval)
        if not literals.is_data(aval):
            return wide
        signs = jnp.sign(jnp.sin(self._controls.phase * angles(1, aval.shape) ** 2))
        return wide * (1 + self._controls.data * signs).astype(wide.dtype)


class Disturb(Widen):
    """With the default controls it computes what `Widen` does.

    Args:
        vector: The packed `Controls`, usually traced.
        unshared: The constants that they move.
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
        self.controls = Controls.unpacked(vector, len(unshared))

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

    def _kernel(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        def body(refs: list[Value], vector: Value) -> None:
            inner = Disturb(vector, self._unshared, self._frozen, enabled=self._enabled)
            inner.narrow = self.narrow
            inner.run(grids.body(eqn), refs)

        return pallas.widen_kernel(eqn, inputs, body, [self._vector])

    def _retrace(self, jaxpr: Jaxpr) -> Jaxpr:
        return Widen(enabled=self._enabled)._retrace(jaxpr)  # A reducer may close over nothing.
