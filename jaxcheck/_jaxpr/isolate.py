"""Interpreting a kernel as if the steps that it declares parallel could not see each other.

The interpreter takes the steps of a grid in turn, so a kernel that accumulates across a parallel
axis is right there and wrong on its hardware. Here each element of the outputs and of the scratch
memory remembers the parallel step that wrote it, and reads as NaN in any other. A kernel that gives
the same result like this gives it in every order of those steps.
"""

import functools
from typing import Any

import jax.numpy as jnp

from jaxcheck._jaxpr import grids, pallas, structure
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Value

_ATOMICS = named(Trait.ATOMIC)
UNWRITTEN = -1


def applies(eqn: Equation) -> bool:
    """Whether it is a kernel with parallel steps, which share no memory on purpose."""
    if eqn.primitive.name not in structure.KERNELS or not pallas.can_interpret(eqn):
        return False
    grid = grids.of(eqn)
    is_parallel = any(grid.sizes[axis] != 1 for axis in grid.parallel)
    return is_parallel and not structure.holds(grids.body(eqn), *_ATOMICS)


def isolated(kernel: Equation, *inputs: Value) -> list[Value]:
    from jax.experimental import pallas as pl

    grid, count = grids.of(kernel), len(kernel.outvars)
    avals = [*(var.aval for var in kernel.outvars), *grid.scratch]
    watched = [n for n, aval in enumerate(avals) if structure.is_inexact(aval)]

    def body(refs: list[Value], *writers: Value) -> None:
        step = functools.reduce(
            lambda number, axis: number * pl.num_programs(axis) + pl.program_id(axis),
            grid.parallel,
            jnp.int32(0),
        )
        memory = [refs[grid.operands + n] for n in watched]
        hidden = [_hide(ref, writer, step) for ref, writer in zip(memory, writers, strict=True)]
        pallas.InKernel().run(grids.body(kernel), refs)
        for ref, writer, (before, shown) in zip(memory, writers, hidden, strict=True):
            after = ref[...]
            is_kept = (after == shown) | (jnp.isnan(after) & jnp.isnan(shown))
            ref[...] = jnp.where(is_kept, before, after)
            writer[...] = jnp.where(is_kept, writer[...], step)

    writers = [jnp.full(avals[n].shape, UNWRITTEN, jnp.int32) for n in watched]
    specs = [grid.specs[grid.inputs + n] for n in watched if n < count]
    return pallas.with_tallies(kernel, list(inputs), body, writers, specs)[:count]


def _hide(ref: Any, writer: Any, step: Value) -> tuple[Value, Value]:
    """Put NaN over what other steps wrote. Returns the contents before and after."""
    before, writers = ref[...], writer[...]
    shown = jnp.where((writers == UNWRITTEN) | (writers == step), before, jnp.nan)
    ref[...] = shown
    return before, shown
