"""Issuing a Pallas kernel again: widened, or interpreted where its hardware is absent."""

import contextvars
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcheck._jaxpr import hardware, rewrite, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

GRID_QUERIES = frozenset({"program_id", "num_programs"})
# The axes of the grid being traced that the kernel's author knows of. `vmap` added the others.
_own_axes: contextvars.ContextVar[list[int]] = contextvars.ContextVar("jaxcheck_grid_axes")


def widen_kernel(
    eqn: Equation, inputs: list[Value], body: Callable[..., object], extras: Sequence[Value] = ()
) -> list[Value]:
    """Interpret the kernel over the same grid, with wide outputs and scratch memory.

    Args:
        body: Is given the kernel's refs, and then the values of `extras`, which a kernel may not
            close over.
    """
    given = operand_count(eqn)
    added = given + len(extras)

    def kernel(*refs: Value) -> None:
        body([*refs[:given], *refs[added:]], *(ref[...] for ref in refs[given:added]))

    wide = (structure.wide_aval(x.aval) for x in eqn.outvars)
    outputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in wide]
    scratch = _wide_scratch(eqn.params["grid_mapping"].scratch_avals)
    return _reissued(eqn, kernel, inputs, extras, outputs, scratch, {})


def with_tally(
    eqn: Equation, inputs: list[Value], body: Callable[[list[Value], Value], object], tally: Value
) -> list[Value]:
    """Interpret the kernel in its own dtypes. Its body can update `tally`, which comes out last."""
    given, count = operand_count(eqn), len(eqn.outvars)
    last = given + 1 + count

    def kernel(*refs: Value) -> None:
        body([*refs[:given], *refs[given + 1 : last], *refs[last + 1 :]], refs[last])

    avals = [*(x.aval for x in eqn.outvars), tally]
    outputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    scratch = list(map(_Scratch, eqn.params["grid_mapping"].scratch_avals))
    aliases = {given: count}
    return _reissued(eqn, kernel, inputs, [tally], outputs, scratch, aliases)


def _reissued(
    eqn: Equation,
    kernel: Callable[..., None],
    inputs: list[Value],
    extras: Sequence[Value],
    outputs: list[Any],
    scratch: list[Any],
    aliases: dict[int, int],
) -> list[Value]:
    """Interpret another kernel over the same grid. Added inputs and outputs are seen whole."""
    from jax.experimental import pallas  # Slow to import, and loaded by now if it is needed.
    from jax.experimental.pallas import tpu

    if not can_interpret(eqn):
        raise NotImplementedError("the plain interpreter may not know every operation")
    grid, remaining = eqn.params["grid_mapping"], iter(inputs)
    sizes = [n if isinstance(n, int) else next(remaining) for n in grid.grid]

    def on_own_axes(*refs: Value) -> None:
        token = _own_axes.set([n for n in range(len(sizes)) if n not in grid.vmapped_dims])
        try:
            kernel(*refs)
        finally:
            _own_axes.reset(token)

    specs, whole = [block.to_block_spec() for block in grid.block_mappings], pallas.BlockSpec()
    layout = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=grid.num_index_operands,
        grid=tuple(sizes),
        in_specs=specs[: grid.num_inputs] + [whole] * len(extras),
        out_specs=specs[grid.num_inputs :] + [whole] * (len(outputs) - len(eqn.outvars)),
        scratch_shapes=scratch,
    )
    call = pallas.pallas_call(
        on_own_axes,
        outputs,
        grid_spec=layout,
        input_output_aliases=dict(eqn.params["input_output_aliases"]) | aliases,
        interpret=True,
    )
    return list(call(*remaining, *extras))


def operand_count(kernel: Equation) -> int:
    """How many of its inputs the kernel sees. Those before them are sizes of its grid."""
    grid = kernel.params["grid_mapping"]
    return int(grid.num_index_operands + grid.num_inputs)


def block_sizes(kernel: Equation) -> set[int]:
    avals = structure.input_avals(kernel.params["jaxpr"])
    return {size for aval in avals for size in aval.shape if isinstance(size, int)}


def widen_scope(eqn: Equation, inputs: list[Value], body: Callable[..., Any]) -> list[Value]:
    """The same for `run_scoped`, whose body is given the inputs and then its own wide memory."""
    from jax.experimental import pallas

    memory = _wide_scratch(structure.input_avals(eqn.params["jaxpr"])[len(inputs) :])
    return list(pallas.run_scoped(lambda *refs: body([*inputs, *refs]), *memory))


def query_grid(eqn: Equation) -> list[Value]:
    return structure.bind(eqn, [], axis=_own_axes.get()[eqn.params["axis"]])


@dataclasses.dataclass(frozen=True)
class _Scratch:
    aval: Any

    def get_ref_aval(self) -> Any:
        return self.aval


def _wide_scratch(avals: Sequence[Any]) -> list[Any]:
    return [_Scratch(x.update(inner_aval=structure.wide_aval(x.inner_aval))) for x in avals]


def can_interpret(kernel: Equation) -> bool:
    eqns = structure.walk(kernel.params["jaxpr"])
    return kernel.params["interpret"] is True or all(map(structure.is_builtin, eqns))


def interpreted(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Nesting]]:
    """The jaxpr with each kernel interpreted that this device cannot compile, and those kernels."""
    found = []

    def interpret(nesting: Nesting) -> Equation | None:
        eqn = nesting[-1]
        if eqn.primitive.name != "pallas_call" or eqn.params["interpret"]:
            return None
        if can_compile(eqn, hardware.current_device().platform):
            return None
        found.append(nesting)
        return eqn.replace(params=eqn.params | {"interpret": True})

    is_in_use = "jax.experimental.pallas" in sys.modules
    return rewrite.rewritten(jaxpr, interpret) if is_in_use else jaxpr, found


def can_compile(kernel: Equation, platform: str) -> bool:
    """Whether the platform has a compiler for Pallas, and the kernel asks for no other one."""
    spaces = (aval.memory_space for aval in structure.input_avals(kernel.params["jaxpr"]))
    settings = kernel.params["compiler_params"], *spaces
    modules = {part for x in settings for part in type(x).__module__.split(".")}
    others = {"gpu": {"mosaic"}, "tpu": {"triton", "mosaic_gpu"}}
    return platform in others and not modules & others[platform]
