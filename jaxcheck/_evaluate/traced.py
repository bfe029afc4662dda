"""The usual way to evaluate a function at one point: replay its jaxpr, widened and compiled."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate import devices, digests, shifts
from jaxcheck._evaluate.batching import BatchedProbe
from jaxcheck._evaluate.compiled import Compiled, Layout, WideKey
from jaxcheck._evaluate.compiling import ReplayError, guarded
from jaxcheck._evaluate.copies import Copies, compared
from jaxcheck._evaluate.program import (
    Branches,
    Probe,
    Program,
    Pullback,
    Variant,
    all_finite,
    as_wide,
    first,
)
from jaxcheck._evaluate.replays import Replayed
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.coordinates import Coordinates, Reading, is_sharded
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import guards, hardware, meshes
from jaxcheck._jaxpr.disturb import Controls
from jaxcheck._jaxpr.memory import NoRoom
from jaxcheck._jaxpr.replay import may_not_end, placed, run_deeply
from jaxcheck._jaxpr.source import ANCHOR, Place
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value, is_inexact, walk
from jaxcheck._jaxpr.widen import Widen, widened
from jaxcheck._numerics.arrays import Arrays, Flags
from jaxcheck._numerics.draws import random_weights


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
        self.paths, self.constants, self.solvers = replays.paths, replays.constants, replays.solvers
        batches, self.sites = compiled.batches(Variant()), replays.sites
        self.is_large, self.seconds = batches.is_large, compiled.seconds + batches.latency
        self.has_rules = any(path.has_rule for path in self.paths)
        if not trace.derivative.is_autodiff:
            self.paths = [dataclasses.replace(path, has_rule=True) for path in self.paths]
        self.has_branches, self.widest = replays.has_branches, replays.widest
        self.has_plain, self.unit = compiled.has_plain, replays.unit
        self.has_loops = any(path.solver for path in self.paths)
        places = {place: mask for place, mask in trace.stops.items() if place != ANCHOR}
        self.stops = {p: mask for p, mask in places.items() if freezable is None or p in freezable}
        self._placement = devices.current()

    @property
    def guards(self) -> Sequence[guards.Guard]:
        return self.compiled.replays.guards

    @property
    def notes(self) -> list[str]:
        return self.trace.notes + self._placement.notes + self.compiled.notes

    def point(self, arguments: Arguments, *, keeps_shards: bool, reading: Reading | None) -> Points:
        checked, placement = arguments.arrays[0], self._placement
        reals = {n: x for n, x in enumerate(checked) if not self.leaves[n].is_complex}
        if any(map(is_sharded, checked)):
            chosen = {n: x for n, x in reals.items() if is_sharded(x) and keeps_shards}
        else:
            is_worthwhile = self.is_large and not placement.spread.devices
            chosen = {
                n: x
                for n, x in reals.items()
                if np.size(x) >= shifts.FEWEST_RESIDENT and is_worthwhile
            }
        # The leaves' device has no float64, so they must go to the host.
        if placement.native is not None:
            chosen = {}
        avals = self.trace.avals[-len(checked) :]
        placed = {n: devices.put(_on_chosen_device(x, avals[n])) for n, x in chosen.items()}
        point = arguments.point({n: meshes.in_device_memory(x) for n, x in placed.items()})
        is_streamed = chosen and not self.compiled.replays.is_wide_native
        return dataclasses.replace(point, reading=reading if is_streamed else None)

    def native(self, points: Points, cotangent: Arrays) -> Pullback:
        with devices.natively():
            function = self.compiled.native(_layout(points))
            run = self._run(function, self.jit_inputs(points, cotangent), points)
        if points.reading:
            points.reading.compare_with(run.gradients)
        return run

    def wide(self, points: Points, cotangent: Arrays, variant: Variant) -> Pullback:
        replays = self.compiled.replays
        if points.jitter and variant == Variant() and replays.jittered:
            controls = Controls(data=points.jitter[0], phase=(2 + points.jitter[1]) ** 0.5)
            return self._widely("jittered", replays.jittered, points, cotangent, controls)
        if replays.is_wide_native and variant == Variant():
            return self._natively_wide(points, cotangent)
        key = WideKey(variant.compiled)
        return self._widely(key, replays.wide(variant), points, cotangent, variant.controls)

    def rule_free(
        self, points: Points, cotangent: Arrays, variant: Variant, leaves: Sequence[int]
    ) -> Pullback | None:
        key = "rule free", variant.compiled, (is_lean := bool(points.reading)), *leaves
        if key not in self.compiled.failed:
            try:
                replay = self.compiled.replays.rule_free(variant, leaves, is_lean=is_lean)
                return self._widely(key, replay, points, cotangent, variant.controls, leaves)
            except (ReplayError, NoRoom):  # JAX cannot reverse a while loop, for one.
                self.compiled.failed.add(key)
        return None

    def randomly_rounded(self, points: Points, cotangent: Arrays, phase: float) -> Pullback:
        replay = self.compiled.replays.randomly_rounded(with_gradients=bool(cotangent))
        controls, leaves = Controls(phase=phase), None if cotangent else ()
        return self._widely(bool(cotangent), replay, points, cotangent, controls, leaves)

    def rounded_backward(self, points: Points, cotangent: Arrays, phase: float) -> Pullback:
        replay = self.compiled.replays.randomly_rounded(with_gradients=True, only_backward=True)
        return self._widely("backward", replay, points, cotangent, Controls(phase=phase))

    def locally_rounded(self, points: Points, moved: Points, phase: float) -> Arrays:
        if self._lacks_vmap:
            return self.randomly_rounded(moved, [], phase).outputs
        return self._beside(points, moved, None, Controls(phase=phase))

    def marked(
        self, points: Points, moved: Points, is_chosen: Callable[[Equation], bool]
    ) -> Arrays:
        if self._lacks_vmap:
            return [np.full((len(points), *x.shape), np.nan) for x in self.outputs]
        return self._beside(points, moved, is_chosen, Controls())

    def plain(self, points: Points, cotangent: Arrays) -> Pullback:
        with devices.natively():
            function = self.compiled.plain(_layout(points))
            return self._run(function, self.jit_inputs(points, cotangent), points)

    def copies(self, points: Points, cotangent: Arrays) -> list[Copies]:
        # Autodiff sums over the devices itself, and so does the type check of a `shard_map`.
        maps = (x.params for x in walk(self.trace.pullback) if x.primitive.name == "shard_map")
        meshes = (params["mesh"] for params in maps if not params["check_vma"])
        if self.derivative.is_autodiff or (mesh := next(meshes, None)) is None:
            return []
        with devices.natively():
            results = self.compiled.native(_layout(points))(*self.jit_inputs(points, cotangent))
        return [compared(x, mesh) for x in results[len(self.outputs) :]]

    def is_cut_off(self, points: Points, cotangent: Arrays) -> Flags:
        if not may_not_end(self.trace.pullback):
            return super().is_cut_off(points, cotangent)
        run = self._natively("cut off", self.compiled.replays.cut_off, points, cotangent)
        return ~all_finite(run.outputs)

    def uncompiled(self, points: Points, cotangent: Arrays) -> Pullback | None:
        return self.tried(functools.partial(run_deeply, self.trace.pullback), points, cotangent)

    def tried(self, pullback: Replayed, points: Points, cotangent: Arrays) -> Pullback | None:
        """An experiment: the run of something else that takes the pullback's inputs, if it runs."""
        with devices.natively(), contextlib.suppress(ReplayError):
            inputs = self.native_inputs(points, cotangent)
            return self._run(guarded(pullback), inputs, points.at(points.values))
        return None

    def compiled_otherwise(
        self, jitted: Replayed, points: Points, cotangent: Arrays
    ) -> Pullback | None:
        """The same for a jitted one, which donates nothing, so that resident leaves can stay."""
        with devices.natively(), contextlib.suppress(ReplayError):
            return self._run(guarded(jitted), self.jit_inputs(points, cotangent), points)
        return None

    def widely(self, pullback: Jaxpr, points: Points, cotangent: Arrays) -> Pullback:
        """Another experiment: the wide run of a changed copy of the pullback."""

        def replay(_: Value, *inputs: Value) -> list[Value]:
            return Widen().run(pullback, placed(pullback, list(map(widened, inputs))))

        return self._widely(pullback, replay, points, cotangent, Controls())

    def compiled_alone(self, points: Points) -> Arrays | None:
        with devices.natively():
            alone = self.compiled.alone
            return self._run(alone, self.jit_inputs(points), points, ()).outputs if alone else None

    def may_be_in_window(
        self, points: Points, sides: Sequence[Points], *, aligned: bool = False
    ) -> bool:
        if (replay := self.compiled.replays.choices) is None:
            return True
        function = self.compiled.streamed("choices", replay, ())
        with hardware.widely():
            runs = [function({}, *self.wide_inputs(x, is_streamed=True)) for x in (points, *sides)]
        flips = jax.jit(guards.flips_both_ways, static_argnums=3)
        return bool(to_host(guarded(flips)(*runs, aligned)))

    def probe(
        self, points: Points, cotangent: Arrays, variant: Variant, evaluations: Sequence[int]
    ) -> Probe:
        is_live = variant.branches == Branches.LIVE
        is_streamed = bool(points.reading) and points.values.is_as_given
        held = self.held(points) if is_live else self.wide_inputs(points, is_streamed=is_streamed)
        inputs = [self.compiled.replays.packed(variant.controls, variant.pinned), *held]
        batches = self.compiled.batches(variant, is_sharded=points.values.is_sharded)
        return BatchedProbe(batches, inputs, points.values, cotangent, evaluations, is_streamed)

    def held(self, points: Points) -> list[Value]:
        """The inputs of the jaxprs that come before the checked ones."""
        closure = [x[...] if isinstance(x, jax.Ref) else x for x in self.closure]
        arrays = closure if self.trace.holds_fixed else [*closure, *points.fixed]
        if points.jitter:
            share, rng = points.jitter[0], np.random.default_rng(points.jitter[1])
            arrays = [_jittered(x, share, rng) if is_inexact(x) else x for x in arrays]
        return list(map(_on_chosen_device, arrays, self.trace.avals))

    def native_inputs(self, points: Points, cotangent: Sequence[Any] = ()) -> list[Value]:
        """The inputs of the jaxprs, for this process alone, with copies of the checked ones."""
        held = [x if _is_local(x) else to_host(x) for x in self.held(points)]
        return [*held, *first(self.narrowed(points, cotangent))]

    def observed_inputs(self, points: Points, cotangent: Sequence[Any] = ()) -> list[Value]:
        """The same for a compiled run with callbacks, which every process must see."""
        inputs = self.jit_inputs(points, cotangent)
        return inputs if all(map(_is_local, inputs)) else self.native_inputs(points, cotangent)

    def jit_inputs(self, points: Points, cotangent: Sequence[Any] = ()) -> list[Value]:
        """The same for a run that cannot donate them, so that resident leaves need no copy."""
        values = points.values
        checked = [
            values.array(n) if values.is_resident(n) else leaf.cast(values[n])[0]
            for n, leaf in enumerate(self.leaves)
        ]
        checked = [x.astype(leaf.dtype) for leaf, x in zip(self.leaves, checked, strict=True)]
        return [*self.held(points), *checked, *first(self._narrowed_cotangent(cotangent))]

    def narrowed(self, points: Points, cotangent: Sequence[Any]) -> Arrays:
        return [*map(Leaf.cast, self.leaves, points.values), *self._narrowed_cotangent(cotangent)]

    def wide_inputs(self, points: Points, *, is_streamed: bool = False) -> list[Any]:
        """For a run that `is_streamed`, resident leaves are left as they are."""
        values = points.values
        resident = values.stored.__getitem__ if is_streamed else values.widened
        checked = (
            resident(n) if values.is_resident(n) else leaf.unflatten(values[n][0])
            for n, leaf in enumerate(self.leaves)
        )
        return [*self.held(points), *checked]

    def as_pullback(
        self, results: Sequence[Value], leaves: Sequence[int] | None = None
    ) -> Pullback:
        """From the outputs and the gradients of some leaves, or all. JAX arrays stay resident."""
        count, gradients = len(self.outputs), dict.fromkeys(range(len(self.leaves)), np.zeros(0))
        gradients |= dict(
            zip(gradients if leaves is None else leaves, results[count:], strict=True)
        )
        flats = {
            n: self.leaves[n].flatten_gradient(x)
            for n, x in gradients.items()
            if isinstance(x, np.ndarray) and x.size
        }
        outputs, flats = self._placement.spread.agree((as_wide(results[:count]), flats))
        return Pullback(outputs, Coordinates((gradients | flats).values()))

    def _narrowed_cotangent(self, cotangent: Sequence[Any]) -> Arrays:
        return [c.astype(y.dtype) for y, c in zip(self.outputs, cotangent, strict=False)]

    @property
    def _lacks_vmap(self) -> bool:
        """Then no move can be followed, and each is taken to reach everything."""
        return self.compiled.batches(Variant()).sequential

    def _beside(self, points: Points, moved: Points, is_chosen: Any, controls: Controls) -> Arrays:
        leaves = list(map(Leaf.unflatten, self.leaves, moved.values))
        replay = self.compiled.replays.beside(is_chosen)
        return self._widely(("beside", is_chosen), replay, points, leaves, controls, ()).outputs

    def _natively(self, key: str, replay: Replayed, points: Points, cotangent: Arrays) -> Pullback:
        with devices.natively():
            function = self.compiled.wide(key, replay, _layout(points))
            return self._run(function, self.jit_inputs(points, cotangent), points)

    def _natively_wide(self, points: Points, cotangent: Arrays) -> Pullback:
        function = self.compiled.own_wide(_layout(points))
        return self._run(function, self.jit_inputs(points, cotangent), points)

    def _widely(
        self,
        key: Hashable,
        replay: Replayed,
        points: Points,
        cotangent: Arrays,
        controls: Controls,
        leaves: Sequence[int] | None = None,
    ) -> Pullback:
        vector, layout = self.compiled.replays.packed(controls), _layout(points, leaves)

        def stored() -> Pullback:
            inputs = vector, *self.wide_inputs(points), *first(cotangent)
            with hardware.widely():
                return self._run(self.compiled.wide(key, replay, layout), inputs, points, leaves)

        if not points.reading:
            return stored()
        chosen = range(len(self.leaves)) if leaves is None else leaves
        places = {
            n: place
            for place, n in enumerate(chosen, -len(chosen))
            if points.values.is_resident(n) and digests.row_rank(self.leaves[n].shape)
        }
        rest = tuple(None if n in places else x for n, x in zip(chosen, layout, strict=True))

        def digest(requests: Mapping[int, digests.Request]) -> list[Any]:
            inputs = vector, *self.wide_inputs(points, is_streamed=True), *first(cotangent)
            with hardware.widely():
                return self.compiled.streamed(key, replay, rest)(requests, *inputs)

        run = digests.Run(digest, lambda: stored().gradients, places, points)
        return self._fetched(run.read(), points, leaves)

    def _run(
        self,
        function: Replayed,
        inputs: Sequence[Value],
        points: Points,
        leaves: Sequence[int] | None = None,
    ) -> Pullback:
        return self._fetched(function(*inputs), points, leaves)

    def _fetched(
        self, results: Sequence[Any], points: Points, leaves: Sequence[int] | None
    ) -> Pullback:
        stays = [None] * len(self.outputs) + list(_layout(points, leaves))
        pairs = zip(results, stays, strict=True)
        return self.as_pullback([x if kept else to_host(x)[None] for x, kept in pairs], leaves)


def _layout(points: Points, leaves: Sequence[int] | None = None) -> Layout:
    chosen = range(len(points.values)) if leaves is None else leaves
    return tuple(getattr(points.values.like(n), "sharding", None) for n in chosen)


def _jittered(array: Any, share: float, rng: np.random.Generator) -> Value:
    values = to_host(array)
    factors = 1 + share * random_weights(rng, values.size).reshape(values.shape)
    return (values * factors).astype(values.dtype)


def _is_local(array: Any) -> bool:
    return getattr(array, "is_fully_addressable", True)


def _on_chosen_device(array: Any, aval: Any) -> Value:
    if not isinstance(array, jax.Array):
        return np.asarray(array, aval.dtype)
    if not (array.is_fully_addressable or is_sharded(array)):
        return to_host(array)
    # An array that is committed to a device would pull the whole computation there.
    device = hardware.chosen_device()
    one, *others = array.devices()
    if device is None or (others and one.platform == device.platform):
        return array
    return jax.device_put(array, device) if array.is_fully_addressable else to_host(array)
