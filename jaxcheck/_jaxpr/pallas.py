"""Issuing a Pallas kernel again: widened, or interpreted where its hardware is absent."""

import contextvars
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcheck._jaxpr import compat, grids, hardware, rewrite, structure
from jaxcheck._jaxpr.grids import Grid
from jaxcheck._jaxpr.precision import wide_aval
from jaxcheck._jaxpr.replay import DeepReplay
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# The grid of the kernel that is being traced, and the step's position along each of its axes.
_grid: contextvars.ContextVar[tuple[Grid, list[Value]]] = contextvars.ContextVar("jaxcheck_grid")


class InKernel(DeepReplay):
    """Replays the body of a kernel that is being issued again, in its own dtypes."""

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if eqn.primitive.name == "run_scoped":
            return in_scope(eqn, inputs, functools.partial(self.run, eqn.params["jaxpr"]))
        return query_grid(eqn) or super().primitive(eqn, inputs)


def widen_kernel(
    eqn: Equation, inputs: list[Value], body: Callable[..., object], extras: Sequence[Value] = ()
) -> list[Value]:
    """Interpret the kernel over the same grid, with wide outputs and scratch memory.

    Args:
        body: Is given the kernel's refs, and then the values of `extras`, which a kernel may not
            close over.
    """
    given = grids.of(eqn).operands
    added = given + len(extras)

    def kernel(*refs: Value) -> None:
        body([*refs[:given], *refs[added:]], *(ref[...] for ref in refs[given:added]))

    return _reissued(eqn, kernel, [*inputs, *extras], [None] * len(extras), is_wide=True)


def with_tallies(
    eqn: Equation,
    inputs: list[Value],
    body: Callable[..., object],
    tallies: Sequence[Value] = (),
    specs: Sequence[Any] = (),
) -> list[Value]:
    """Interpret the kernel in its own dtypes. Its body can update `tallies`, which come out last.

    Args:
        body: Is given the kernel's refs, and then one for each tally.
        specs: The blocks of the first tallies. The others are seen whole.
    """
    given, count = grids.of(eqn).operands, len(tallies)
    last = given + count + len(eqn.outvars)

    def kernel(*refs: Value) -> None:
        own = [*refs[:given], *refs[given + count : last], *refs[last + count :]]
        body(own, *refs[last : last + count])

    specs = [*specs, *[None] * (count - len(specs))]
    return _reissued(eqn, kernel, [*inputs, *tallies], specs, tallies=tallies)


def _reissued(
    eqn: Equation,
    kernel: Callable[..., None],
    inputs: list[Value],
    added: Sequence[Any],
    *,
    is_wide: bool = False,
    tallies: Sequence[Value] = (),
) -> list[Value]:
    """Interpret another kernel over the same grid.

    Args:
        added: For each input that the original lacks, its blocks, or None if it is seen whole.
        tallies: The same inputs, if they are outputs too.
    """
    from jax.experimental import pallas  # Slow to import, and loaded by now if it is needed.
    from jax.experimental.pallas import tpu

    if not can_interpret(eqn):
        raise NotImplementedError("the plain interpreter may not know every operation")
    grid, remaining = grids.of(eqn), iter(inputs)
    sizes = [n if isinstance(n, int) else next(remaining) for n in grid.sizes]

    def on_grid(*refs: Value) -> None:
        # The interpreter cannot answer `program_id` inside `run_scoped`, so it is asked here.
        token = _grid.set((grid, [pallas.program_id(axis) for axis in grid.own]))
        try:
            kernel(*refs)
        finally:
            _grid.reset(token)

    added = [spec or pallas.BlockSpec() for spec in added]
    layout = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=grid.prefetched,
        grid=tuple(sizes),
        in_specs=grid.specs[: grid.inputs] + added,
        out_specs=grid.specs[grid.inputs :] + added[: len(tallies)],
        scratch_shapes=_scratch(grid.scratch, is_wide),
    )
    avals = [wide_aval(x.aval) if is_wide else x.aval for x in eqn.outvars]
    aliases = {grid.operands + n: len(avals) + n for n in range(len(tallies))}
    call = pallas.pallas_call(
        on_grid,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*avals, *tallies)],
        grid_spec=layout,
        input_output_aliases=grid.aliases | aliases,
        interpret=True,
    )
    return list(call(*remaining))


def block_sizes(kernel: Equation) -> set[int]:
    avals = structure.input_avals(grids.body(kernel))
    return {size for aval in avals for size in aval.shape if isinstance(size, int)}


def in_scope(
    eqn: Equation, inputs: list[Value], body: Callable[..., Any], *, is_wide: bool = False
) -> list[Value]:
    """`run_scoped` again, whose body is given the inputs and then its own memory."""
    from jax.experimental import pallas

    memory = _scratch(structure.input_avals(eqn.params["jaxpr"])[len(inputs) :], is_wide)
    return list(pallas.run_scoped(lambda *refs: body([*inputs, *refs]), *memory))


def query_grid(eqn: Equation) -> list[Value]:
    """The answer, if the equation asks about the grid of the kernel that is being issued again."""
    if (current := _grid.get(None)) is None:
        return []
    (grid, position), name = current, eqn.primitive.name
    if name == "axis_index" and eqn.params["axis_name"] in grid.names:
        return [position[grid.names.index(eqn.params["axis_name"])]]
    if name == "num_programs":
        return structure.bind(eqn, [], axis=grid.own[eqn.params["axis"]])
    return [position[eqn.params["axis"]]] if name == "program_id" else []


@dataclasses.dataclass(frozen=True)
class _Scratch:
    aval: Any

    def get_ref_aval(self) -> Any:
        return self.aval


def _scratch(avals: Sequence[Any], is_wide: bool) -> list[Any]:
    wide = (x.update(inner_aval=wide_aval(x.inner_aval)) for x in avals)
    return list(map(_Scratch, wide if is_wide else avals))


def can_interpret(kernel: Equation) -> bool:
    """Whether Pallas's plain interpreter can run it, one step of the grid after another."""
    if len(structure.bodies(kernel)) > 1 or any(map(structure.is_ref, structure.avals(kernel))):
        return False
    eqns = structure.walk(grids.body(kernel))
    is_plain = (structure.is_builtin(x) and x.primitive.name not in structure.KERNELS for x in eqns)
    return kernel.params["interpret"] is True or all(is_plain)


def interpreted(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Nesting]]:
    """The jaxpr with each kernel interpreted that this device cannot compile, and those kernels."""
    found = []

    def interpret(nesting: Nesting) -> Equation | None:
        eqn = nesting[-1]
        if eqn.primitive.name not in structure.KERNELS:
            return None
        if eqn.params["interpret"] or can_compile(eqn, hardware.current_device().platform):
            return eqn
        found.append(nesting)
        if not can_interpret(eqn):
            is_for_gpu = "mosaic_gpu" in grids.backends(eqn)
            mode = (is_for_gpu and compat.gpu_interpreter()) or True
            params = eqn.params | {"interpret": mode}
            _, effects = eqn.primitive.abstract_eval(*(x.aval for x in eqn.invars), **params)
            return eqn.replace(params=params, effects=eqn.effects | effects)
        if grids.of(eqn).names or eqn.primitive.name == "mpmd_map":
            # The plain interpreter knows no axis by name, so the kernel is issued without them.
            return rewrite.calling(nesting, functools.partial(_unnamed, eqn), "jaxcheck_kernel")
        return eqn.replace(params=eqn.params | {"interpret": True})

    is_in_use = "jax.experimental.pallas" in sys.modules
    return rewrite.rewritten(jaxpr, interpret) if is_in_use else jaxpr, found


def _unnamed(kernel: Equation, *inputs: Value) -> list[Value]:
    return with_tallies(kernel, list(inputs), functools.partial(InKernel().run, grids.body(kernel)))


def can_compile(kernel: Equation, platform: str) -> bool:
    """Whether the platform has a compiler for Pallas, and the kernel asks for no other one."""
    backends = grids.backends(kernel)
    if platform == "tpu":
        return backends <= {"mosaic"}
    is_lowered = bool(backends) or compat.compiles_plain_kernels_for_gpus()
    return platform == "gpu" and "mosaic" not in backends and is_lowered
