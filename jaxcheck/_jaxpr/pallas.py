"""Widening the body of an interpreted Pallas kernel."""

from collections.abc import Callable, Sequence

import jax

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value


def widen_kernel(
    eqn: Equation, inputs: list[Value], run: Callable[[Jaxpr, Sequence[Value]], list[Value]]
) -> list[Value]:
    """Issue the kernel again over the same grid, with `run` as its body and wide outputs."""
    from jax.experimental import pallas  # Slow to import, and loaded by now if it is needed.

    grid = eqn.params["grid_mapping"]
    is_plain = not (grid.num_index_operands or grid.num_dynamic_grid_bounds or grid.vmapped_dims)
    if eqn.params["interpret"] is not True or not is_plain or grid.num_scratch_operands:
        raise NotImplementedError("only plain interpreted kernels can be widened")

    def kernel(*refs: Value) -> None:
        run(eqn.params["jaxpr"], refs)

    specs = [block.to_block_spec() for block in grid.block_mappings]
    shapes = [
        jax.ShapeDtypeStruct(var.aval.shape, structure.wide_dtype(var.aval.dtype))
        for var in eqn.outvars
    ]
    call = pallas.pallas_call(
        kernel,
        shapes,
        grid=grid.grid,
        in_specs=specs[: grid.num_inputs],
        out_specs=specs[grid.num_inputs :],
        input_output_aliases=dict(eqn.params["input_output_aliases"]),
        interpret=True,
    )
    return list(call(*inputs))
