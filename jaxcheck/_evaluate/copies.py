"""Comparing the copies that several devices hold of one array, which JAX takes to be equal."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr.structure import Value


class Copies(NamedTuple):
    """An array whose copies along an axis of the mesh are up to this share of their norm apart."""

    array: Value
    axis: Any
    share: float

    def stacked(self) -> Any:
        """Every device's copy on the host, if each has the whole and this process sees them all."""
        if not (self.array.is_fully_replicated and self.array.is_fully_addressable):
            return None
        return np.stack([np.asarray(shard.data) for shard in self.array.addressable_shards])


def compared(array: Value, mesh: Any) -> Copies:
    """The axis along which neighbours that hold the same part differ most."""
    shards = {shard.device: shard for shard in array.addressable_shards}
    found = [Copies(array, None, 0.0)]
    if not isinstance(mesh, jax.sharding.Mesh):  # An abstract mesh has no devices of its own.
        ordered = getattr(getattr(array.sharding, "mesh", None), "devices", list(shards))
        if np.size(ordered) != mesh.size:
            return found[0]
        mesh = jax.sharding.Mesh(np.reshape(ordered, mesh.axis_sizes), mesh.axis_names)
    for number, axis in enumerate(mesh.axis_names):
        devices = np.moveaxis(mesh.devices, number, 0)
        for a, b in zip(devices[:-1].flat, devices[1:].flat, strict=True):
            if a in shards and b in shards and shards[a].index == shards[b].index:
                found.append(Copies(array, axis, _apart(shards[a].data, shards[b].data)))
    return max(found, key=lambda copies: copies.share)


def _apart(first: Value, second: Value) -> float:
    with jax.set_mesh(None):
        return float(_share(first, jax.device_put(second, first.sharding)))


@jax.jit
def _share(first: Value, second: Value) -> Value:
    first, second = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (first, second))
    peak = jnp.maximum(abs(first).max(), abs(second).max())
    norms = [jnp.linalg.norm((x / peak).ravel()) for x in (first - second, first, second)]
    share = norms[0] / jnp.maximum(*norms[1:])
    return jnp.where(jnp.array_equal(first, second, True), 0, jnp.nan_to_num(share, nan=jnp.inf))
