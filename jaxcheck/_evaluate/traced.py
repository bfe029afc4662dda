"""The usual way to evaluate a function at one point: replay its jaxpr, widened and compiled."""

import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.batching import BatchedProbe
from jaxcheck._evaluate.compiled import Compiled
from jaxcheck._evaluate.compiling import ReplayError, guarded
from jaxcheck._evaluate.program import Branches, Probe, Program, Pullback, Variant, as_wide, first
from jaxcheck._evaluate.replays import Replayed
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.disturb import Controls
from jaxcheck._jaxpr.replay import DeepReplay
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.stop_gradient import stop_places
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Arrays


class TracedProgram(Program):
    """Feeds points to what was compiled, and brings the results to the host.

    Args:
        closure: The arrays that the function closes over, which may differ from the trace's.
        freezable: The calls of `stop_gradient` that may count as deliberate; by default, all.
    """

    is_traced = True

    def __init__(
        self, compiled: Compiled, closure: list[Value], freezable: Collection[Place] | None = None
    ) -> None:
        self.compiled, self.trace, self.closure = compiled, compiled.trace, closure
        trace, replays = self.trace, compiled.replays
        self.derivative, self.leaves, self.outputs = trace.derivative, trace.leaves, trace.outputs
        self.paths, self.constants = replays.paths, replays.constants
        self.seconds = compiled.seconds
        if not trace.derivative.is_autodiff:
            self.paths = [dataclasses.replace(path, has_rule=True) for path in self.paths]
        self.is_large = compiled.batches(Variant()).is_large
        self.has_loops = any(path.solver for path in self.paths)
        places = stop_places(trace.function, trace.dependence)
        self.stops = {p: mask for p, mask in places.items() if freezable is None or p in freezable}
        self._placement = devices.current()

    @property
    def notes(self) -> list[str]:
        return self.trace.notes + self._placement.notes + self.compiled.notes

    def native(self, points: Points, cotangent: Arrays) -> Pullback:
        with devices.natively():
            return self._run(self.compiled.native, self.native_inputs(points, cotangent))

    def wide(self, points: Points, cotangent: Arrays, variant: Variant) -> Pullback:
        replays = self.compiled.replays
        if replays.is_wide_native and variant == Variant():
            return self._natively_wide(points, cotangent)
        key = "wide", variant.compiled
        return self._widely(key, replays.wide(variant), points, cotangent, variant.controls)

    def randomly_rounded(self, points: Points, cotangent: Arrays, phase: float) -> Pullback:
        replay = self.compiled.replays.randomly_rounded(with_gradients=bool(cotangent))
        return self._widely(bool(cotangent), replay, points, cotangent, Controls(phase=phase))

    def plain(self, points: Points, cotangent: Arrays) -> Pullback | None:
        replay = guarded(lambda *inputs: DeepReplay().run(self.trace.pullback, inputs))
        # Some operations run only under jit.
        with devices.natively(), contextlib.suppress(ReplayError):
            return self._run(replay, self.native_inputs(points, cotangent))
        return None

    def compiled_alone(self, points: Points) -> Arrays | None:
        with devices.natively():
            alone = self.compiled.alone
            return self._run(alone, self.native_inputs(points)).outputs if alone else None

    def probe(
        self, points: Points, cotangent: Arrays, variant: Variant, evaluations: Sequence[int]
    ) -> Probe:
        is_live = variant.branches == Branches.LIVE
        held = self.held(points) if is_live else self.wide_inputs(points)
        inputs = [variant.controls.packed(len(self.constants)), *held]
        batches = self.compiled.batches(variant)
        return BatchedProbe(batches, inputs, points.values, cotangent, evaluations)

    def held(self, points: Points) -> list[Value]:
        """The inputs of the jaxprs that come before the checked ones."""
        closure = [x[...] if isinstance(x, jax.Ref) else x for x in self.closure]
        arrays = closure if self.trace.holds_fixed else [*closure, *points.fixed]
        return list(map(_on_chosen_device, arrays, self.trace.avals))

    def native_inputs(self, points: Points, cotangent: Sequence[Any] = ()) -> list[Value]:
        return [*self.held(points), *first(self.narrowed(points, cotangent))]

    def narrowed(self, points: Points, cotangent: Sequence[Any]) -> Arrays:
        checked = [leaf.cast(x) for leaf, x in zip(self.leaves, points.values, strict=True)]
        return checked + [c.astype(y.dtype) for y, c in zip(self.outputs, cotangent, strict=False)]

    def wide_inputs(self, points: Points) -> list[Value]:
        return [*self.held(points), *map(Leaf.unflatten, self.leaves, first(points.values))]

    def as_pullback(self, results: Arrays) -> Pullback:
        count = len(self.outputs)
        gradients = list(map(Leaf.flatten_gradient, self.leaves, results[count:]))
        return Pullback(*self._placement.spread.agree((as_wide(results[:count]), gradients)))

    def _natively_wide(self, points: Points, cotangent: Arrays) -> Pullback:
        return self._run(self.compiled.own_wide, self.native_inputs(points, cotangent))

    def _widely(
        self, key: Hashable, replay: Replayed, points: Points, cotangent: Arrays, controls: Controls
    ) -> Pullback:
        inputs = *self.wide_inputs(points), *first(cotangent)
        with jax.enable_x64(True):
            function = self.compiled.wide(key, replay)
            return self._run(function, [controls.packed(len(self.constants)), *inputs])

    def _run(self, function: Replayed, inputs: Sequence[Value]) -> Pullback:
        return self.as_pullback([to_host(x)[None] for x in function(*inputs)])


def _on_chosen_device(array: Any, aval: Any) -> Value:
    if not isinstance(array, jax.Array):
        return np.asarray(array, aval.dtype)
    if not array.is_fully_addressable:
        return to_host(array)
    # An array that is committed to a device would pull the whole computation there.
    device = structure.chosen_device()
    one, *others = array.devices()
    if device is None or (others and one.platform == device.platform):
        return array
    return jax.device_put(array, device)
