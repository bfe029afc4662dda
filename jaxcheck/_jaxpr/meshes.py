"""The mesh on which an equation runs, inside `shard_map` or `pmap`."""

from collections.abc import Callable
from typing import Any

import jax

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value


def shard_maps(nesting: Nesting) -> list[Equation]:
    return [eqn for eqn in nesting[:-1] if eqn.primitive.name == "shard_map"]


def manual_axes(nesting: Nesting) -> dict[Any, int]:
    """The size of each axis of a mesh over which the last equation runs once on every device."""
    maps = [eqn.params for eqn in shard_maps(nesting)]
    names = {name for params in maps for name in params["newly_manual_axes"]}
    return {name: size for x in maps for name, size in x["mesh"].shape.items() if name in names}


def sizes(jaxpr: Jaxpr, *arrays: Value) -> dict[Any, int]:
    """The number of devices along each axis of the meshes that a jaxpr or some arrays are on."""
    found = [eqn.params["mesh"] for eqn in structure.walk(jaxpr) if "out_specs" in eqn.params]
    found += [jax.typeof(x).sharding.mesh for x in arrays]
    return {name: size for mesh in found for name, size in mesh.shape.items() if size > 1}


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of a mesh along which, by its type, a value may differ between devices."""
    return frozenset(aval.mat.varying)


def resharded(value: Value, sharding: jax.NamedSharding) -> Value:
    """Where axes are explicit, a sharding is part of a value's type and must be matched."""
    return jax.sharding.reshard(value, sharding) if sharding.mesh.explicit_axes else value


def in_device_memory(value: Value) -> Value:
    """No operation takes an array that is offloaded to the host."""
    is_offloaded = jax.typeof(value).memory_space == jax.memory.Space.Host
    return jax.device_put(value, jax.memory.Space.Device) if is_offloaded else value


def readable(value: Value) -> Value:
    """The same, and summed if each device has a term, as of a `reduced` parameter's gradient."""
    if not isinstance(value, jax.Array):
        return value
    if (sharding := jax.typeof(value).sharding).spec.unreduced:
        value = resharded(value, sharding.update(spec=jax.P(*sharding.spec.partitions)))
    return in_device_memory(value)


def traced_in_place(nesting: Nesting, function: Callable[..., Any]) -> Jaxpr:
    """A function of the last equation's inputs, traced on the mesh that it runs on."""
    eqn, traced = nesting[-1], []

    def trace() -> None:
        with eqn.ctx.manager:
            traced.append(jax.make_jaxpr(function)(*(x.aval for x in eqn.invars)))

    for outer in reversed(shard_maps(nesting)):
        keys = {"mesh": "mesh", "axis_names": "newly_manual_axes", "check_vma": "check_vma"}
        settings = {name: outer.params[key] for name, key in keys.items()}
        trace = jax.shard_map(trace, in_specs=(), out_specs=None, **settings)
    jax.make_jaxpr(trace)()
    return traced[0]
