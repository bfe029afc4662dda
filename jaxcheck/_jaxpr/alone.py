"""One equation as a function of its own, on the mesh that it runs on."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxcheck._jaxpr import meshes, rules, structure
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

_SUMS = named(Trait.SUMS_DEVICES)


@dataclasses.dataclass(frozen=True)
class Alone:
    """Inside `shard_map`, its arrays have a leading axis for each mesh axis that they vary over.

    Every output has them all, so that each device can be given a cotangent of its own.

    Attributes:
        outputs: The positions of those that it returns. The others get symbolic zeros.
        varying: For each input, the axes of the mesh along which it differs between devices.
        is_typed: Whether JAX tracks those, as it does under `check_vma`.
    """

    nesting: Nesting
    outputs: Sequence[int]
    varying: Sequence[Sequence[Any]]
    is_typed: bool

    @classmethod
    def of(cls, nesting: Nesting, outputs: Sequence[int], calls: list[Sequence[Value]]) -> "Alone":
        """From the inputs that were captured for the equation."""
        axes, maps = list(meshes.manual_axes(nesting)), meshes.shard_maps(nesting)
        is_typed = bool(maps) and maps[-1].params["check_vma"]

        def varies(position: int, axis: int) -> bool:
            if is_typed:
                return axes[axis] in meshes.varying_axes(nesting[-1].invars[position].aval)
            return any(_differs_along(inputs[position], axis) for inputs in calls)

        positions = range(len(nesting[-1].invars))
        varying = [[name for m, name in enumerate(axes) if varies(n, m)] for n in positions]
        return cls(nesting, outputs, varying, is_typed)

    @property
    def eqn(self) -> Equation:
        return self.nesting[-1]

    @functools.cached_property
    def axes(self) -> dict[Any, int]:
        return meshes.manual_axes(self.nesting)

    @functools.cached_property
    def firsts(self) -> list[int]:
        """For each input, the one that it moves with: itself, or an earlier copy.

        `custom_root` is handed a value once for each of its functions that closes over it, and
        its rule is right only for the copies together.
        """
        atoms, is_root = list(map(id, self.eqn.invars)), rules.is_root(self.eqn)
        return [atoms.index(atom) if is_root else n for n, atom in enumerate(atoms)]

    def arguments(self, captured: Sequence[Value]) -> Sequence[Value]:
        """The captured inputs of one call, with one copy of what the devices share."""
        indices = (tuple(slice(None) if a in own else 0 for a in self.axes) for own in self.varying)
        return [x[index] if index else x for x, index in zip(captured, indices, strict=True)]

    def __call__(self, *inputs: Value) -> list[Value]:
        if not self.axes:
            shardings = (atom.aval.sharding for atom in self.eqn.invars)
            return self._apply(list(map(meshes.resharded, inputs, shardings)))
        mesh, specs = (
            meshes.shard_maps(self.nesting)[0].params["mesh"],
            [PartitionSpec(*x) for x in self.varying],
        )
        mapped = jax.shard_map(
            self._on_device,
            mesh=mesh,
            in_specs=tuple(specs),
            out_specs=PartitionSpec(*self.axes),
            axis_names=frozenset(self.axes),
            check_vma=self.is_typed,
        )
        return list(
            mapped(*map(meshes.resharded, inputs, (_explicit(mesh, spec) for spec in specs)))
        )

    def sums_backward(self) -> bool:
        """Whether the equation's own backward pass sums over devices."""
        eqns = (x for x in structure.nestings(self._pullback) if x[-1].primitive.name in _SUMS)
        return any("transpose(" in _transformations(nesting) for nesting in eqns)

    def uses_autodiff(self) -> bool:
        """Whether its rule differentiates anything, and so can run the rules of what it calls."""
        return any(
            _transformations(x).count("jvp(") > 1 for x in structure.nestings(self._pullback)
        )

    @functools.cached_property
    def _pullback(self) -> Jaxpr:
        floats = [
            n for n, x in structure.rule_arguments(self.eqn).items() if structure.is_inexact(x)
        ]

        def pull_back(*inputs: Value) -> Any:
            def moving(*arrays: Value) -> list[Value]:
                given = dict(enumerate(inputs)) | dict(zip(floats, arrays, strict=True))
                return list(filter(structure.is_inexact, self._apply(list(given.values()))))

            outputs, backward = jax.vjp(moving, *(inputs[n] for n in floats))
            return backward(outputs)

        return meshes.traced_in_place(self.nesting, pull_back)

    def _apply(self, inputs: list[Value]) -> list[Value]:
        apply = functools.partial(structure.bind, self.eqn)
        inputs = [inputs[n] for n in self.firsts]
        with self.eqn.ctx.manager:
            outputs = (jax.checkpoint(apply) if rules.recomputation(self.nesting) else apply)(
                inputs
            )
        return [outputs[n] for n in self.outputs]

    def _on_device(self, *inputs: Value) -> list[Value]:
        pairs = zip(inputs, self.varying, strict=True)
        outputs = self._apply([x.reshape(x.shape[len(own) :]) for x, own in pairs])
        return [self._stacked(y) for y in outputs]

    def _stacked(self, output: Value) -> Value:
        shared = [x for x in self.axes if x not in meshes.varying_axes(jax.typeof(output))]
        if self.is_typed and shared:
            output = jax.lax.pcast(output, tuple(shared), to="varying")
        return output[(None,) * len(self.axes)]


def _differs_along(array: Value, axis: int) -> bool:
    array = jax.random.key_data(array) if structure.is_key(array) else array
    parts = np.moveaxis(np.asarray(array), axis, 0)
    return len({part.tobytes() for part in parts}) > 1


def _explicit(mesh: Any, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(
        mesh, PartitionSpec(*(x if x in mesh.explicit_axes else None for x in spec))
    )


def _transformations(nesting: Nesting) -> str:
    return "/".join(str(eqn.source_info.name_stack) for eqn in nesting)
