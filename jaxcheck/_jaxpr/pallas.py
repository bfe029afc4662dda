"""Widening the body of an interpreted Pallas kernel."""

from collections.abc import Callable, Sequence

import jax

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Equation, Value


def widen_kernel(
    eqn: Equation, inputs: list[Value], body: Callable[..., object], extras: Sequence[Value] = ()
) -> list[Value]:
    """Issue the kernel again over the same grid, with wide outputs.

    Args:
        body: Is given the kernel's refs, and then the values of `extras`, which a kernel may not
            close over.
    """
    from jax.experimental import pallas  # Slow to import, and loaded by now if it is needed.

    grid = eqn.params["grid_mapping"]
    is_plain = not (grid.num_index_operands or grid.num_dynamic_grid_bounds or grid.vmapped_dims)
    if eqn.params["interpret"] is not True or not is_plain or grid.num_scratch_operands:
        raise NotImplementedError("only plain interpreted kernels can be widened")

    def kernel(*refs: Value) -> None:
        given, added = grid.num_inputs, grid.num_inputs + len(extras)
        body([*refs[:given], *refs[added:]], *(ref[...] for ref in refs[given:added]))

    specs = [block.to_block_spec() for block in grid.block_mappings]
    shapes = [
        jax.ShapeDtypeStruct(var.aval.shape, structure.wide_dtype(var.aval.dtype))
        for var in eqn.outvars
    ]
    call = pallas.pallas_call(
        kernel,
        shapes,
        grid=grid.grid,
        in_specs=[*specs[: grid.num_inputs], *(pallas.BlockSpec() for _ in extras)],
        out_specs=specs[grid.num_inputs :],
        input_output_aliases=dict(eqn.params["input_output_aliases"]),
        interpret=True,
    )
    return list(call(*inputs, *extras))
