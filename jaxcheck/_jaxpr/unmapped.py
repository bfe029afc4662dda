"""`shard_map` as a `vmap` over its devices, so that the operations inside can be run one by one."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import meshes, source, structure
from jaxcheck._jaxpr.memo import per_equation
from jaxcheck._jaxpr.replay import DeepReplay
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value


@per_equation
def unmapped(eqn: Equation) -> Jaxpr | None:
    """A jaxpr with the same results and no mesh or custom rules, if one can be traced."""
    axes = meshes.manual_axes((eqn, eqn))

    def body(*inputs: Value) -> list[Value]:
        return _OffMesh().run(eqn.params["jaxpr"], inputs)

    for name in reversed(axes):
        body = jax.vmap(body, axis_name=name)

    def whole(*inputs: Value) -> list[Value]:
        parts = body(*map(functools.partial(_split, axes), inputs, eqn.params["in_specs"]))
        return list(map(functools.partial(_joined, axes), parts, eqn.params["out_specs"]))

    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars)
            return jax.make_jaxpr(whole)(*shapes)
    except Exception:  # Not every collective has a meaning under vmap.
        return None


class _OffMesh(DeepReplay):
    _is_untyped = True

    def context(self, eqn: Equation) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def constant(self, value: Value, aval: Any) -> Value:
        """A literal carries the mesh in its type, and would pass it on."""
        return value if isinstance(value, jax.Array) else np.array(value, aval.dtype)

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        unsharded = dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
        return structure.bind(eqn, inputs, **unsharded)

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if (
            eqn.primitive.name != "jit"
            or not source.origin(structure.opened(eqn.params["jaxpr"])).package
        ):
            return super().equation(eqn, inputs)

        # A library's function stays a call, since only that knows the user's line.
        body = functools.partial(self.run, eqn.params["jaxpr"])
        return source.as_library_call(eqn.params["name"], body, inputs)


def _labels(axes: Mapping[Any, int], rank: int, spec: Any) -> list[list[Any]]:
    """For each dimension of an array, the mesh axes that divide it."""
    entries = itertools.islice(itertools.chain(spec, itertools.repeat(None)), rank)
    return [[x for x in jax.tree.leaves(entry) if x in axes] for entry in entries]


def _split(axes: Mapping[Any, int], array: Value, spec: Any) -> Value:
    """Every device's part, with a leading axis for each axis of the mesh."""
    labels = _labels(axes, array.ndim, spec)
    shared = [name for name in axes if not any(name in names for names in labels)]
    array = jnp.broadcast_to(array, (*(axes[name] for name in shared), *array.shape))
    order, shape = list(shared), [axes[name] for name in shared]
    for size, names in zip(array.shape[len(shared) :], labels, strict=True):
        order += [*names, None]
        shape += [*(axes[name] for name in names), size // math.prod(axes[x] for x in names)]
    return jnp.moveaxis(array.reshape(shape), list(map(order.index, axes)), range(len(axes)))


def _joined(axes: Mapping[Any, int], parts: Value, spec: Any) -> Value:
    local = parts.shape[len(axes) :]
    labels = _labels(axes, len(local), spec)
    own = [name for name in axes if any(name in names for names in labels)]
    parts = parts[tuple(slice(None) if name in own else 0 for name in axes)]
    order = [m for n, names in enumerate(labels) for m in (*map(own.index, names), len(own) + n)]
    pairs = zip(local, labels, strict=True)
    return parts.transpose(order).reshape(
        [n * math.prod(axes[x] for x in names) for n, names in pairs]
    )
