"""Where a check runs: the native gradient, the wide reference, and the batches of either."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxcheck._errors import UsageError
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import hardware, memory
from jaxcheck._jaxpr.precision import is_x64
from jaxcheck._jaxpr.structure import Value

SHARE_OF_FREE_MEMORY = 0.25
_AXIS = "jaxcheck"


@dataclasses.dataclass(frozen=True)
class Spread:
    """The devices that share a batch, each taking a part of its leading axis.

    With none, arrays go to the default device and functions run as they are.
    """

    devices: tuple[Any, ...] = ()

    @property
    def count(self) -> int:
        return len(self.devices) or 1

    def each(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Run `function(common, part)` on each device. Its results are joined along axis 0."""
        if not self.devices:
            return function
        specs = jax.P(), jax.P(_AXIS)
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=specs, out_specs=specs[1], check_vma=False
        )

    def common(self, tree: Any) -> Any:
        """Give every device the whole of each array."""
        return self._put(tree) if self.devices else put(tree)

    def split(self, tree: Any) -> Any:
        """Give every device its part of each array."""
        return self._put(tree, _AXIS) if self.devices else tree

    def repeated(self, array: Any) -> Value:
        """An array whose part on each device is `array[None]`; with no devices, the array."""
        if not self.devices:
            return put(array)
        return self.split(np.broadcast_to(array, (self.count, *array.shape)))

    def agree(self, tree: Any) -> Any:
        """The first process's values of some host arrays, so that all take the same decisions."""
        if len({device.process_index for device in self.devices}) < 2:
            return tree
        with jax.enable_x64(True):
            return multihost_utils.broadcast_one_to_all(tree)

    def memory(self) -> int:
        """The bytes that a batch may take on each device."""
        on_host = sum(
            device.platform == "cpu" and device.process_index == jax.process_index()
            for device in self.devices
        )
        return int(self.agree(np.array(SHARE_OF_FREE_MEMORY * memory.to_spare() / (on_host or 1))))

    @functools.cached_property
    def _mesh(self) -> Any:
        return jax.sharding.Mesh(np.array(self.devices), (_AXIS,))

    def _put(self, tree: Any, *axes: str) -> Any:
        sharding = jax.NamedSharding(self._mesh, jax.P(*axes))

        def place(array: Any) -> Value:
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                data = place(jax.random.key_data(array))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
            array = to_host(array)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(place, tree)


class Precision(enum.Enum):
    """Where and in what the differences are to be taken."""

    FLOAT64 = "on the device if it has float64, and else on the host"
    FLOAT32 = "on the device"
    OF_DEVICE = "on the device, in the widest that it has"


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of one check.

    Attributes:
        native: Where the user's own gradient runs, if that is not the default device.
        has_recourse: Whether the differences are in float32 for want of float64, which the host
            has for whatever stays open.
    """

    spread: Spread = dataclasses.field(default_factory=Spread)
    native: Any = None
    precision: Precision = Precision.FLOAT64
    has_recourse: bool = False

    @property
    def notes(self) -> list[str]:
        if self.native is not None:
            return [f"{self.native} has no usable float64, so the differences ran on the host."]
        if self.precision == Precision.FLOAT32 and is_x64():
            return ["With x64 enabled, f may hold float64, so widen='float32' was not applied."]
        return []


_placement: contextvars.ContextVar[Placement] = contextvars.ContextVar("jaxcheck_placement")


@contextlib.contextmanager
def placing(devices: Sequence[Any], precision: Precision) -> Iterator[None]:
    """Run a check on these devices, or on the default one. It becomes that of the reference."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    first, host = local[0] if local else hardware.users_device(), hardware.host()
    has_float64, widest = hardware.has_float64(first), "float64"
    placement = Placement(Spread(tuple(devices) if devices[1:] else ()), precision=precision)
    reference = first if local or hardware.is_standing_in() else None
    is_single = precision == Precision.FLOAT32 or (
        precision == Precision.OF_DEVICE and not has_float64
    )
    if is_single and not is_x64():
        has_recourse = precision == Precision.OF_DEVICE and host is not None
        placement = dataclasses.replace(placement, has_recourse=has_recourse)
        widest = "float32"
    elif not has_float64:
        if host is None:
            raise UsageError(
                f"{first} has no usable float64, and JAX has no CPU on which to take the "
                "differences. Add cpu to JAX_PLATFORMS."
            )
        placement, reference = Placement(native=first, precision=precision), host
    token = _placement.set(placement)
    try:
        with (
            _default(reference),
            hardware.standing_in_for(placement.native),
            hardware.widening_to(widest),
        ):
            yield
    finally:
        _placement.reset(token)


def on_host() -> contextlib.AbstractContextManager[Any]:
    """Have the host take the differences in float64 for a while, if the device cannot."""
    return placing((), Precision.FLOAT64)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """For a diagnosis that replays a jaxpr in float64, whatever the differences were taken in."""
    is_wide = hardware.widest() == np.float64
    with contextlib.nullcontext() if is_wide else on_host(), jax.enable_x64(True):
        yield


def on_mesh_of(args: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Set the arguments' explicit mesh, which their copies on the host would not bring along."""
    if not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    arrays = (x for x in jax.tree.leaves(args) if not isinstance(x, jax.core.Tracer))
    shardings = (x.sharding for x in arrays if isinstance(x, jax.Array))
    meshes = {x.mesh for x in shardings if isinstance(x, jax.NamedSharding)}
    mesh = meshes.pop() if len(meshes) == 1 else None
    if isinstance(mesh, jax.sharding.Mesh) and mesh.explicit_axes:
        return jax.set_mesh(mesh)
    return contextlib.nullcontext()


def current() -> Placement:
    return _placement.get(Placement())


def natively() -> contextlib.AbstractContextManager[Any]:
    """Make the user's own device the default for a while."""
    return _default(current().native)


def put(tree: Any) -> Any:
    """Copy the host's arrays to the default device. The others stay where they are."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)


def _default(device: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device is None else jax.default_device(device)
