"""Keeping a leaf on its set.

The function under test becomes `f(retract(x))`. Every move of `x` is then a move within the set,
and the gradient keeps only its part along the set.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError, one_line
from jaxcheck._inputs import projections
from jaxcheck._inputs.sets import SETS, Set
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import rewrite
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.snap import snapped
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Flags, Floats, finite, peak

# The name of a set, or a function that maps a nearby array onto one.
Kind = str | Callable[[Any], Any]

# A float64 point may have been computed in float32, or typed with a few digits.
LEAST_SLACK = 1e-6


class Constraint:
    """The set of one leaf.

    Args:
        example: The leaf's value in the call, on which a user's projection is first tried.
        canonical: If not, the function is NumPy code, which works in float64 in any case.
    """

    def __init__(self, kind: Kind, leaf: Leaf, example: Any, *, canonical: bool) -> None:
        self.kind, self._leaf, self._canonical = kind, leaf, canonical
        self._dtype = np.promote_types(leaf.dtype, np.float32)
        self._example = to_host(example, leaf.dtype).astype(self._dtype)
        self.set = SETS[kind] if isinstance(kind, str) else self._of_function(kind)
        shape, is_complex = leaf.shape, leaf.is_complex
        if len(shape) < self.set.axes or (self.set.is_square and shape[-1] != shape[-2]):
            raise UsageError(
                f"{leaf.name} has shape {shape}, so it cannot be {self.set.adjective}."
            )
        if self.set.is_real and is_complex:
            raise UsageError(f"{leaf.name} is complex, so it cannot be {self.set.adjective}.")

    def __call__(self, value: Value) -> Value:
        """The nearby array on the set."""
        with self._setting():
            result = self._retraction(value)
            # A function that runs eagerly need not see a point beyond the edge.
            with contextlib.suppress(jax.errors.ConcretizationTypeError):
                if jnp.isnan(result).any():
                    raise ValueError(f"{self._leaf.name} is not {self.set.adjective}")
        return result if self._canonical else np.array(result)

    def pull_back(self, value: Value, gradient: Value) -> Value:
        """The part of a gradient that lies along the set."""
        with self._setting():
            result, pull_back = jax.vjp(self._retraction, jnp.asarray(value))
            (along,) = pull_back(jnp.asarray(gradient, result.dtype))
        return along if self._canonical else np.array(along)

    def holds(self, points: Floats) -> Flags:
        return np.asarray(self._distances(points) <= self._slack * peak(points))

    def require(self, points: Floats) -> None:
        """Raises `UsageError` unless the leaf is on its set at every point."""
        if (is_on := self.holds(points)).all():
            return
        row = int(np.argmin(is_on))
        where = f" at point {row}" if len(points) > 1 else ""
        distance = self._distances(points[[row]])[0]
        moved = f": putting it there moves it by {distance:.1e}" if np.isfinite(distance) else ""
        raise UsageError(
            f"Contrary to constraints, {self._leaf.name} is not {self.set.adjective}{where}{moved}."
        )

    def placed(self, points: Floats) -> Floats:
        """Made-up points, put on the set. One that cannot be becomes the example."""
        leaf, given = self._leaf, self._leaf.flatten(self._example)
        prepared = [self.set.prepare(x) for x in leaf.unflatten(finite(points))]
        placed = leaf.rounded(self._retracted(leaf.flatten(np.stack(prepared))))
        is_placed = self.holds(placed) & ~(points == given).all(-1)
        return np.where(is_placed[:, None], placed, given)

    @property
    def _slack(self) -> float:
        return max(LEAST_SLACK, math.sqrt(epsilon(self._leaf.dtype)) / 4)

    def _distances(self, points: Floats) -> Floats:
        return np.asarray(np.abs(self._retracted(points) - points).max(-1))

    def _retracted(self, points: Floats) -> Floats:
        with self._setting():
            arrays = self._leaf.unflatten(points).astype(self._dtype)
            return self._leaf.flatten(np.asarray(_each(self.set.retract, arrays)))

    def _of_function(self, project: Callable[[Any], Any]) -> Set:
        name = self._leaf.name
        with self._setting():
            try:
                traced = projections.traceable(project, self._example)
                shape = np.shape(project(jnp.asarray(self._example)))
            except Exception as error:
                raise UsageError(f"The constraint on {name} raised {one_line(error)}") from error
        if shape != self._leaf.shape:
            raise UsageError(
                f"The constraint on {name} returned shape {shape}, not {self._leaf.shape}. "
                "It must map the array to a nearby one on the set."
            )
        adjective = f"on the set of {getattr(project, '__name__', 'its projection')}"
        return Set(adjective, lambda x: jnp.asarray(traced(x), x.dtype), rounds=True)

    @functools.cached_property
    def _retraction(self) -> Callable[[Value], Value]:
        retract = self.set.retract
        if callable(self.kind):
            with jax.ensure_compile_time_eval():
                example = jnp.asarray(self._example)
                retract = projections.differentiable(retract, example, self._leaf.name)

        def retraction(x: Value) -> Value:
            # Half precision would lose the gradient's part along the set, and has no Cholesky.
            if x.dtype.itemsize < 4:
                result = retract(x.astype(np.float32)).astype(x.dtype)
            else:
                result = retract(x)
            return snapped(x, result) if self.set.rounds else result

        retraction.__name__ = rewrite.CONSTRAINT
        return jax.jit(retraction)

    def _setting(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._canonical else jax.enable_x64(True)


@functools.partial(jax.jit, static_argnums=0)
def _each(retract: Callable[[Value], Value], arrays: Value) -> Value:
    return jax.lax.map(retract, arrays)
