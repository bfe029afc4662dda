"""The parts of a function with closed kernels: the function around them, and each kernel alone."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import hidden_rounding
from jaxcheck._evaluate.compiled import Compiled
from jaxcheck._evaluate.compiling import ReplayError, guarded
from jaxcheck._evaluate.program import first
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._evaluate.tracing import pullback_of
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import capture, cut, meshes, structure
from jaxcheck._jaxpr.cut import Calls, Site
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Arrays


def recorded(program: TracedProgram, points: Points, cotangent: Arrays) -> list[Calls]:
    """What each site sees in the wide gradient. Inside `shard_map`, the devices' axes come second.

    Raises:
        ReplayError: If that cannot be had.
    """
    trace, sites, kept = program.trace, program.sites, program.compiled.kept

    def recorder() -> tuple[capture.Recorder, dict[int, Any]]:
        pullback = pullback_of(trace, functools.partial(cut.recording, trace.function, sites))
        nestings = cut.recorders(pullback)
        return capture.Recorder(pullback, nestings.values(), is_wide=True), nestings

    record, nestings = kept("recorder", guarded(recorder))
    given = [*program.observed_inputs(points), *first(cotangent)]
    seen = dict(zip(nestings, guarded(record)(given), strict=True))
    found = []
    for n, site in enumerate(sites):
        if n not in nestings:
            raise ReplayError("no cotangent reaches it")
        eqn, devices = nestings[n][-1], tuple(meshes.manual_axes(site.nesting).values())
        if (calls := seen[n]).count > len(calls.inputs):
            raise ReplayError(f"it is called over {capture.MOST_CALLS_KEPT:,} times")
        # A branch that is not taken still needs a map.
        blank = [jnp.zeros((*devices, *x.aval.shape), x.aval.dtype) for x in eqn.invars]
        columns = map(_stacked, zip(*(calls.inputs or [blank]), strict=True))
        counts = map(len, (site.eqn.invars, site.eqn.outvars, site.used, site.moving))
        found.append(Calls(*(list(itertools.islice(columns, count)) for count in counts)))
    return found


def around(
    program: TracedProgram, points: Points, calls: Sequence[Calls], options: Options
) -> TracedProgram:
    """The program with a linear map in place of each kernel. The maps are part of its closure."""
    trace, sites, kept = program.trace, program.sites, program.compiled.kept
    maps = [cut.map_of(site, _over_devices(site, x)) for site, x in zip(sites, calls, strict=True)]
    arrays, tree = jax.tree.flatten(maps)
    closure, avals = [*arrays, *program.closure], list(map(jax.typeof, arrays))

    def function(*inputs: Value) -> list[Value]:
        maps = jax.tree.unflatten(tree, inputs[: len(avals)])
        return cut.with_maps(trace.function, sites, maps, *inputs[len(avals) :])

    def own_gradient(*inputs: Value) -> list[Value]:
        return Replay().run(trace.pullback, inputs[len(avals) :])

    def compiled() -> Compiled:
        if trace.derivative.is_autodiff:
            pullback = pullback_of(trace, function, avals)
        else:
            pullback = jax.make_jaxpr(own_gradient)(*avals, *trace.pullback.in_avals)
        inputs = [*avals, *trace.avals]
        jaxprs = {"function": jax.make_jaxpr(function)(*inputs), "pullback": pullback}
        changed = dataclasses.replace(trace, **jaxprs, closure=closure, avals=inputs, is_cut=True)
        given = [*arrays, *program.native_inputs(points)]
        return Compiled(hidden_rounding.measured_at(changed, given), options)

    return TracedProgram(kept(("around", *avals), guarded(compiled)), closure, program.stops)


def _stacked(arrays: Sequence[Value]) -> Value:
    if structure.is_key(arrays[0]):
        return jnp.stack(arrays)
    return np.stack(arrays, dtype=float if structure.is_inexact(arrays[0]) else None)


def _over_devices(site: Site, calls: Calls) -> Calls:
    """What each device saw, as a call of its own."""
    leading = 1 + len(meshes.manual_axes(site.nesting))
    count = math.prod(calls.inputs[0].shape[:leading])
    flat: Calls = jax.tree.map(lambda x: x.reshape(count, *x.shape[leading:]), calls)
    return flat
