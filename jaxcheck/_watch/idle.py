"""Rewrites that keep a check cheap on the steps that skip it.

A step pays for a branch that it does not take. It reserves the branch's memory, it copies what the
branch might read too late, and on CPU it makes allocations for each reduction in the branch.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.replay import DeepReplay, Replay
from jaxcheck._jaxpr.structure import Equation, Value

_COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


class _Unroll(DeepReplay):
    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        combine = _COMBINERS.get(eqn.primitive.name)
        if combine is None or len(eqn.params["axes"]) != 1:
            return super().primitive(eqn, inputs)
        (array,), (axis,) = inputs, eqn.params["axes"]
        slices = (lax.index_in_dim(array, n, axis, False) for n in range(array.shape[axis]))
        return [functools.reduce(combine, slices)]


def unrolled(function: Callable[..., Any], *args: Value) -> Any:
    """Call a function, with its reductions as elementwise operations. Their axes must be short."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), _Unroll().run(jaxpr, args))


def afresh(body: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A loop's body that computes everything again in each round.

    XLA would move what is the same in every round, such as a float64 copy of the parameters, out
    of the loop, and keep it. The barrier ties what the body closes over to the loop's state.
    """

    def tied(state: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(state)
        inputs = dict(enumerate([*structure.constants(jaxpr), *jax.tree.leaves(state)]))
        # In a shard_map, one array that varies between devices would make all the others vary.
        shared = {n: x for n, x in inputs.items() if not jax.typeof(x).manual_axis_type.varying}
        outputs = Replay().run(jaxpr, list((inputs | lax.optimization_barrier(shared)).values()))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return tied


def after(error: Value, updates: Any) -> Any:
    """The same updates, which XLA must now apply after the check that gave this error.

    Otherwise it copies donated parameters on every step, in case the check has yet to read them.
    It drops a barrier too early for that, but it cannot know that an error is never negative.
    """

    def delayed(update: Any) -> Any:
        is_traced = isinstance(update, jax.core.Tracer) and structure.is_inexact(update)
        return jnp.where(error < 0, 0, update) if is_traced else update

    return jax.tree.map(delayed, updates)
