"""Recording the inputs that some equations see when a jaxpr runs."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._jaxpr import compat, hardware, meshes, structure
from jaxcheck._jaxpr.replay import DeepReplay, placed
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value
from jaxcheck._jaxpr.widen import Widen, widened

MOST_CALLS_KEPT = 4096


@dataclasses.dataclass
class Seen:
    """The inputs of the first calls of an equation, and the number of all its calls.

    Inside `shard_map`, each input has one leading axis for each manual axis of the mesh.
    """

    inputs: list[Sequence[Value]]
    count: int


def inputs_seen(
    jaxpr: Jaxpr, inputs: Sequence[Value], wanted: Collection[Nesting]
) -> dict[Equation, Seen]:
    """Run the jaxpr in its own dtypes, and record the calls of each wanted equation."""
    return dict(zip((x[-1] for x in wanted), Recorder(jaxpr, wanted)(inputs), strict=True))


class Recorder:
    """The same, compiled once for many runs. If it `is_wide`, it runs widened."""

    def __init__(self, jaxpr: Jaxpr, wanted: Collection[Nesting], *, is_wide: bool = False) -> None:
        self._wanted, self._is_wide, self._lock = list(wanted), is_wide, threading.Lock()
        self._capture = capture = (_WideCapture if is_wide else _Capture)(wanted)

        def run(*args: Value) -> None:
            capture.run(jaxpr, placed(jaxpr, list(map(widened, args)) if is_wide else args))

        options = compat.safe_compiler_options() | compat.observing_compiler_options(len(wanted))
        self._run = jax.jit(run, compiler_options=options, keep_unused=True)

    def __call__(self, inputs: Sequence[Value]) -> list[Seen]:
        with self._lock, hardware.widely() if self._is_wide else contextlib.nullcontext():
            self._run(*inputs)
            jax.effects_barrier()
            return [self._capture.taken(nesting[-1]) for nesting in self._wanted]


class _Capture(DeepReplay):
    def __init__(self, wanted: Collection[Nesting]) -> None:
        super().__init__()
        self._axes = {nesting[-1]: meshes.manual_axes(nesting) for nesting in wanted}
        self._calls: dict[Equation, list[Sequence[Value]]] = collections.defaultdict(list)
        self._counts: collections.Counter[Equation] = collections.Counter()

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if (axes := self._axes.get(eqn)) is not None:
            # Gathered, so that one record holds what all the devices saw in the same call.
            # Keys travel as their data, since neither a gather nor a callback on a mesh takes them.
            plain = (
                jax.random.key_data(x) if structure.is_key(atom.aval) else self._kept(x)
                for x, atom in zip(inputs, eqn.invars, strict=True)
            )
            gathered = [_from_all_devices(x, list(axes)) for x in plain]
            record = functools.partial(
                jax.debug.callback, functools.partial(self._record, eqn), *gathered
            )
            if axes:
                jax.lax.cond(jax.lax.axis_index(tuple(axes)) == 0, record, lambda: None)
            else:
                record()
        return super().equation(eqn, inputs)

    def _kept(self, value: Value) -> Value:
        return value

    def taken(self, eqn: Equation) -> Seen:
        """The calls since they were last taken."""
        avals = [atom.aval for atom in eqn.invars]
        calls, count = self._calls.pop(eqn, []), self._counts.pop(eqn, 0)
        return Seen([list(map(_uncommitted, inputs, avals)) for inputs in calls], count)

    def _record(self, eqn: Equation, *inputs: Value) -> None:
        """It must not read the arrays: waiting for one inside a callback can hang every device."""
        self._counts[eqn] += 1
        if self._counts[eqn] <= MOST_CALLS_KEPT:
            self._calls[eqn].append(inputs)


class _WideCapture(_Capture, Widen):
    def _kept(self, value: Value) -> Value:
        # A callback may run on a thread that has x64 off.
        if not structure.is_inexact(value):
            return value
        return jax.lax.bitcast_convert_type(value.astype(float), np.uint16)

    def taken(self, eqn: Equation) -> Seen:
        def restored(value: Value, atom: Any) -> Value:
            is_bits = structure.is_inexact(atom.aval)
            if not is_bits:
                return value
            return np.ascontiguousarray(value).view(hardware.widest())[..., 0].astype(float)

        seen = super().taken(eqn)
        return Seen([list(map(restored, x, eqn.invars)) for x in seen.inputs], seen.count)


def _uncommitted(value: Value, aval: Any) -> Value:
    """A callback's arrays are bound to one device, and could not be used on a mesh."""
    array: Value = np.asarray(value)
    return jax.random.wrap_key_data(array, dtype=aval.dtype) if structure.is_key(aval) else array


def _from_all_devices(value: Value, axes: list[str]) -> Value:
    if not axes and not (sharding := jax.typeof(value).sharding).mesh.empty:
        # XLA would gather it for the callback all the same, but print a warning.
        whole = sharding.update(spec=jax.sharding.PartitionSpec())
        if sharding.mesh.explicit_axes:
            value = jax.sharding.reshard(value, whole)
        return jax.lax.with_sharding_constraint(value, whole) if sharding.mesh.auto_axes else value
    for axis in reversed(axes):
        value = jax.lax.all_gather(value, axis)
    return value
