"""The function whose leaks are sought, as one of `x` alone, with its positions along axis 0."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.compiling import ReplayError, compile_guarded
from jaxcheck._evaluate.program import as_wide
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments, copied
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr import analysis, costs, hardware, pallas, structure
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.random_rounding import RandomRounding
from jaxcheck._jaxpr.replay import placed
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen, widened
from jaxcheck._numerics.arrays import Arrays
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._verify.measure.noise import PHASES

# A search runs the function about this often.
EVALUATIONS = 100


class Subject:
    """It is replayed in float64, or if that cannot be done, called as it is.

    Attributes:
        jaxpr: Maps its constants, `x` and the other arrays to the outputs.
    """

    def __init__(
        self, f: Callable[..., Any], arguments: Arguments, axis: int, out_axis: int
    ) -> None:
        self._f, self._arguments, self.axis, self.out_axis = f, arguments, axis, out_axis
        items = arguments.tree.items
        self._places = [n for n, item in enumerate(items) if item.is_array]
        self._x, *self.rest = (items[n].value for n in self._places)
        self.dtype = jax.dtypes.canonicalize_dtype(self._x.dtype)
        self.x = np.moveaxis(trees.to_host(self._x, self.dtype), axis, 0)
        self.jaxpr: Jaxpr | None = None
        self.is_replayed = False
        try:
            traced = jax.make_jaxpr(self._flat)(self._x, *self.rest)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return
        self.jaxpr = pallas.interpreted(traced)[0]
        self.rest = jax.device_put([*structure.constants(traced), *self.rest])
        self._count = len(structure.constants(traced))
        self.is_replayed = not any(map(structure.is_ref, structure.input_avals(traced)))
        try:
            self(self.x)
        except ReplayError:
            self.is_replayed = False
        if not self.is_replayed:
            self.jaxpr, self.rest = None, [items[n].value for n in self._places[1:]]

    def __call__(self, x: Any) -> Arrays:
        """The outputs, in float64 if that can be had."""
        if not self.is_replayed:
            return self._laid_out(self._flat(*copied([self._like_x(x), *self.rest])))
        with jax.enable_x64(True):
            return self._laid_out(self._wide(*self.inputs(x)))

    def noise(self, base: Arrays) -> Arrays:
        """How far rounding moves each element of the replayed outputs."""
        with jax.enable_x64(True):
            runs = [
                self._laid_out(self._shaken(phase, *self.inputs(self.x))) for phase in PHASES[:3]
            ]
        return [np.abs(np.array(ys) - y).max(0) for y, *ys in zip(base, *runs, strict=True)]

    def pushed(self, tangent: Any) -> Arrays | None:
        """The outputs' slopes along a move of `x`, if JAX can give them."""
        if not (self.is_replayed and self.dtype.kind != "c" and structure.is_inexact(self.x)):
            return None
        try:
            with jax.enable_x64(True):
                move = np.moveaxis(tangent, 0, self.axis)
                return self._laid_out(self._slopes(move, *self.inputs(self.x)))
        except ReplayError:  # It cannot differentiate a callback.
            return None

    @property
    def unit(self) -> float:
        if self.is_replayed:
            return DOUBLE_EPSILON
        dtypes = [self.dtype, *(y.dtype for y in self.outputs), hardware.default_matmul_dtype()]
        return max(epsilon(x) for x in dtypes if jnp.issubdtype(x, jnp.inexact))

    def inputs(self, x: Any) -> list[Value]:
        """Those of the jaxpr, with its constants first."""
        return [*self.rest[: self._count], self._like_x(x), *self.rest[self._count :]]

    def _like_x(self, x: Any) -> Value:
        array = np.moveaxis(x, 0, self.axis).astype(self.dtype)
        return jax.device_put(array, self._x.sharding) if isinstance(self._x, jax.Array) else array

    def _laid_out(self, outputs: Sequence[Value]) -> Arrays:
        return [np.moveaxis(y, self.out_axis, 0) for y in as_wide(outputs)]

    def _flat(self, *arrays: Value) -> list[Value]:
        args, kwargs = self._arguments.with_items(dict(zip(self._places, arrays, strict=True)))
        items = [x for x in trees.flatten(self._f(*args, **kwargs)).items if x.is_array]
        self.outputs: list[Leaf] = [x.as_leaf(trees.name_of("output", x.path)) for x in items]
        for y in self.outputs:
            if not -len(y.shape) <= self.out_axis < len(y.shape):
                raise UsageError(
                    f"{y.name} has shape {y.shape}, and so no axis {self.out_axis}. Return only "
                    "arrays that have positions, and name their axis with out_axis."
                )
        if len({y.shape[self.out_axis] for y in self.outputs}) != 1:
            raise UsageError("f must return arrays that all have the same number of positions.")
        return [item.value for item in items]

    def _run(self, replay: Widen, *inputs: Value) -> list[Value]:
        return replay.run(self.jaxpr, placed(self.jaxpr, list(map(widened, inputs))))

    @functools.cached_property
    def _seconds(self) -> float:
        everything = analysis.Dependence(self.jaxpr, [1] * (1 + len(self.rest)))
        return EVALUATIONS * costs.cost(self.jaxpr, everything, costs.backend()).seconds

    @functools.cached_property
    def _wide(self) -> Callable[..., list[Value]]:
        return compile_guarded(lambda *inputs: self._run(Widen(), *inputs), self._seconds)

    @functools.cached_property
    def _shaken(self) -> Callable[..., list[Value]]:
        return compile_guarded(
            lambda phase, *inputs: self._run(RandomRounding(phase, self.jaxpr, {}), *inputs), 0
        )

    @functools.cached_property
    def _slopes(self) -> Callable[..., list[Value]]:
        def slopes(move: Value, *inputs: Value) -> list[Value]:
            before, x, after = inputs[: self._count], inputs[self._count], inputs[self._count + 1 :]
            values, found = jax.jvp(
                lambda x: self._run(Widen(), *before, x, *after), [widened(x)], [move]
            )
            return [
                t if structure.is_inexact(y) else jnp.zeros(y.shape)
                for y, t in zip(values, found, strict=True)
            ]

        return compile_guarded(slopes, self._seconds)
