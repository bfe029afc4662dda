"""The grid of a Pallas kernel, in one form for `pallas_call` and for kernels on a mesh of cores."""

import dataclasses
from typing import Any

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr


@dataclasses.dataclass(frozen=True)
class Grid:
    """The kernel's refs are its prefetched scalars, inputs, outputs and scratch, in that order.

    Attributes:
        sizes: Of each axis. One that is no `int` is given as a leading input of the equation.
        own: The axes that the kernel's author knows of. `vmap` added the others.
        names: Those of the own axes, if they have any.
        parallel: The own axes whose steps are declared to run at the same time, or in any order.
        specs: The blocks of the inputs and then of the outputs.
        aliases: The output that starts as each of some operands.
    """

    sizes: tuple[Any, ...]
    own: list[int]
    names: tuple[Any, ...]
    parallel: list[int]
    prefetched: int
    inputs: int
    specs: list[Any]
    scratch: list[Any]
    aliases: dict[int, int]

    @property
    def operands(self) -> int:
        return self.prefetched + self.inputs


def of(kernel: Equation) -> Grid:
    from jax.experimental import pallas  # Slow to import, and loaded by now.

    aliases = dict(kernel.params["input_output_aliases"])
    if kernel.primitive.name == "mpmd_map":
        shape, count = kernel.params["meshes"][0].shape, len(structure.avals(kernel))
        sizes, axes = tuple(shape.values()), list(range(len(shape)))
        specs, scratch = [pallas.BlockSpec()] * count, structure.input_avals(body(kernel))[count:]
        return Grid(sizes, axes, tuple(shape), axes, 0, len(kernel.invars), specs, scratch, aliases)
    grid = kernel.params["grid_mapping"]
    own = [n for n in range(len(grid.grid)) if n not in grid.vmapped_dims]
    return Grid(
        tuple(grid.grid),
        own,
        tuple(grid.grid_names or ()),
        _parallel(kernel, own),
        grid.num_index_operands,
        grid.num_inputs,
        [block.to_block_spec() for block in grid.block_mappings],
        list(grid.scratch_avals),
        aliases,
    )


def body(kernel: Equation) -> Jaxpr:
    return structure.bodies(kernel)[0]


def backends(kernel: Equation) -> set[str]:
    """Those that the kernel's settings and memory belong to. A portable kernel has none."""
    spaces = (getattr(x, "memory_space", None) for x in structure.input_avals(body(kernel)))
    settings = kernel.params["compiler_params"], *kernel.params.get("meshes", ()), *spaces
    modules = {part for x in settings for part in type(x).__module__.split(".")}
    return modules & {"mosaic", "mosaic_gpu", "triton"}


def _parallel(kernel: Equation, own: list[int]) -> list[int]:
    declared = getattr(kernel.params["compiler_params"], "dimension_semantics", None)
    if declared is None:  # A GPU runs its blocks side by side, and a TPU in turn.
        return own if backends(kernel) - {"mosaic"} else []
    pairs = zip(own, declared, strict=False)
    return [axis for axis, semantics in pairs if "parallel" in str(semantics).lower()]
