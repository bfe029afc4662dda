"""A traced program at many points: `vmap` over the points, and over moves within each."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import batching, devices
from jaxcheck._evaluate.compiling import OutOfMemory, PointError, ReplayError, compile_guarded
from jaxcheck._evaluate.moves import moved, split, weigh_lanes
from jaxcheck._evaluate.program import Branches, Moves, Probe, Pullback, Variant
from jaxcheck._evaluate.replays import Replayed
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import compat, hardware
from jaxcheck._jaxpr.disturb import Controls
from jaxcheck._jaxpr.structure import Value, holds
from jaxcheck._jaxpr.widen import run_widened
from jaxcheck._numerics.arrays import Arrays, Floats, Indices

# Moves that share one point's inputs and its unmoved lane. A usual sequence takes two such rows.
LANES = 17
# A gradient takes the time and memory of about this many evaluations.
GRADIENT_LANES = 4


class VmappedProgram(TracedProgram):
    """Runs the replays of a program at a batch of points.

    Args:
        count: How many points are expected at a time.
    """

    def __init__(self, single: TracedProgram, count: int) -> None:
        super().__init__(single.compiled, single.closure, single.stops)
        self.single, self.count, self._replays = single, count, single.compiled.replays
        self._batches = single.compiled.batches(Variant())
        self._spread = self._batches.spread
        self._notes: list[str] = []
        self._sequential: set[Hashable] = set()
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._rows: dict[Hashable, int] = {}
        self._traced: set[Hashable] = set()
        self.is_on_host = self._placement.native is not None
        self._convolves = holds(self.trace.pullback, "conv_general_dilated")

    @property
    def notes(self) -> list[str]:
        return self.trace.notes + self._notes

    def native(self, points: Points, cotangent: Arrays) -> Pullback:
        return self._natively("native", self._replays.native, points, cotangent)

    def plain(self, points: Points, cotangent: Arrays) -> Pullback:
        return self._natively("plain", self._replays.plain, points, cotangent)

    def uncompiled(self, points: Points, cotangent: Arrays) -> None:
        return None

    def compiled_alone(self, points: Points) -> None:
        return None

    def probe(
        self, points: Points, cotangent: Arrays, variant: Variant, evaluations: Sequence[int]
    ) -> Probe:
        return VmappedProbe(self, points, cotangent, variant)

    def changes(
        self, probe: "VmappedProbe", speeds: Floats, rows: Indices, moves: Sequence[Any]
    ) -> Arrays:
        """For each row of `LANES` moves: the changes, their sizes, and the unmoved outputs.

        Args:
            speeds: The direction, over the joined coordinates of all leaves.
            rows: The point of each row.
            moves: The starts, the stops and the steps.
        """
        variant = probe.variant.compiled
        function = self._replays.function(variant)

        def row(speeds: Value, *inputs: Value) -> list[Value]:
            *held, origin, weights, moves = inputs
            held += [] if variant.branches == Branches.LIVE else split(self.leaves, origin)

            def evaluate(move: Sequence[Value]) -> list[Value]:
                flat = moved(origin, speeds, *move)
                return run_widened(function, *held, *split(self.leaves, flat))

            lanes = [jnp.pad(part, (1, 0)) for part in moves]
            outputs = jax.lax.optimization_barrier(self._over(variant, evaluate)(lanes))
            return [*weigh_lanes(weights, outputs), *(y[0] for y in outputs)]

        inputs = [np.concatenate(probe.points.values, -1), probe.cotangent]
        common = speeds, self._replays.packed(probe.variant.controls, probe.variant.pinned)
        with hardware.widely():
            return self._map(variant, row, probe.points, inputs, *common, rows=rows, moves=[moves])

    def beside_users_runs(
        self,
        function: Callable[..., list[Value]],
        lanes: int,
        points: Points,
        weightings: list[Arrays],
    ) -> Arrays:
        """Run a wide function at each point, on gradients that do not leave the devices.

        Args:
            function: Takes the held arrays, then a list of the leaves, and then the results of the
                user's runs, as a list for each weighting.
            lanes: About how many evaluations it makes.
            weightings: Cotangents that all the points share.
        """
        runs = {"native": self._replays.native, "plain": self._replays.plain}
        shared, varying = self._held(points)
        leaves, on_devices = self.narrowed(points, ()), self._spread.common(([], shared))
        size = self._spread.count * self._plan(GRADIENT_LANES, of_memory=lanes)
        weights = [
            self._spread.split(devices.put([np.repeat(w[None], size, 0) for w in cotangent]))
            for cotangent in map(self._narrowed_cotangent, weightings)
        ]
        chunks = []
        for start in range(0, len(points), size):
            rows = np.minimum(start + np.arange(size), len(points) - 1)
            fixed, checked = self._spread.split(_taken((varying, leaves), rows))
            results = [
                [
                    self._compile(key, runs[key])(on_devices, (fixed, [*checked, *cotangent], ()))
                    for key in list(runs)[: 1 + self.has_plain]
                ]
                for cotangent in weights
            ]
            with hardware.widely():
                part = fixed, [checked, results], ()
                chunks.append(
                    list(map(to_host, self._compile("screen", function)(on_devices, part)))
                )
        return [np.concatenate(parts)[: len(points)] for parts in zip(*chunks, strict=True)]

    def _natively(self, key: str, replay: Replayed, points: Points, cotangent: Arrays) -> Pullback:
        inputs = self.narrowed(points, cotangent)
        with devices.natively():
            results = self._map(key, replay, points, inputs)
        return self.as_pullback(results)

    def _natively_wide(self, points: Points, cotangent: Arrays) -> Pullback:
        if not self.is_on_host:
            return (self.plain if self.has_plain else self.native)(points, cotangent)
        return self._widely("own", self._replays.wide(Variant()), points, cotangent, Controls())

    def _widely(
        self,
        key: Hashable,
        replay: Replayed,
        points: Points,
        cotangent: Arrays,
        controls: Controls,
        leaves: Sequence[int] | None = None,
    ) -> Pullback:
        inputs = [*map(Leaf.unflatten, self.leaves, points.values), *cotangent]
        with hardware.widely():
            results = self._map(key, replay, points, inputs, self._replays.packed(controls))
        return self.as_pullback(results, leaves)

    def _map(
        self,
        key: Hashable,
        function: Callable[..., list[Value]],
        points: Points,
        inputs: list[Any],
        *common: Any,
        rows: Indices | None = None,
        moves: Sequence[Any] = (),
    ) -> Arrays:
        """Run `function(*common, *held, *inputs, *moves)` for each row, in chunks of one size."""
        rows = np.arange(len(points)) if rows is None else rows
        held, mapped = self._held(points)
        varying, shared = (mapped, inputs), (list(map(np.asarray, common)), held)
        if key not in self._rows:
            self._rows[key] = self._plan(LANES + 1 if moves else GRADIENT_LANES)
        chunks: list[Arrays] = []
        done, on_devices = 0, self._spread.common(shared)
        while done < len(rows):
            size = self._rows[key] * self._spread.count
            padded = np.minimum(done + np.arange(size), len(rows) - 1)
            part = *_taken(varying, rows[padded]), _taken(moves, padded)
            try:
                results = self._compile(key, function)(on_devices, self._spread.split(part))
            except ReplayError as error:
                self._recover(key, error)
                on_devices = self._spread.common(shared)
                continue
            chunks.append([to_host(y)[: len(rows) - done] for y in results])
            done += size
        return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]

    def _held(self, points: Points) -> tuple[list[Value], list[Value]]:
        """The arrays that all points share, with None in place of the others; and those others."""
        is_mapped = [False] * len(self.closure) + list(points.mapped)
        held = list(zip(self.held(points), is_mapped, strict=False))
        return [None if varies else x for x, varies in held], [x for x, varies in held if varies]

    def _plan(self, lanes: int, of_memory: int = 0) -> int:
        """How many rows each device takes at a time, if each takes the time of so many lanes."""
        batches = self._batches
        by_time = batching.BLOCK_SECONDS / (lanes * batches.seconds)
        needed = math.ceil(self.count * (2 if lanes > LANES else 1) / self._spread.count)
        by_memory = batches.memory / (max(lanes, of_memory) * batches.bytes)
        most = max(1, int(min(max(by_time, 2), by_memory)))
        # Even batches, so that the last one is not mostly padding.
        return math.ceil(needed / math.ceil(needed / most))

    def _compile(self, key: Hashable, function: Callable[..., list[Value]]) -> Callable[..., Any]:
        def on_device(shared: Any, part: Any) -> list[Value]:
            def one(row: Any) -> list[Value]:
                varying = iter(row[0])
                held = [next(varying) if x is None else x for x in shared[1]]
                return function(*shared[0], *held, *row[1], *row[2])

            # With a filter for each point, XLA's convolution takes time in their number squared.
            over = jax.lax.map(one, part) if self._convolves else self._over(key, one)(part)
            return list(over)

        def batch(*inputs: Any) -> Any:
            results = self._spread.each(on_device)(*inputs)
            self._traced.add(key)
            return results

        if key not in self._compiled:
            seconds = self.count * LANES * self._batches.seconds
            is_wide = key != "native" and not isinstance(key, Variant)
            is_fenced = key == "plain" or (is_wide and self._replays.has_equality)
            fenced = compat.fenced_compiler_options() if is_fenced else None
            self._compiled[key] = compile_guarded(batch, seconds, fenced)
        return self._compiled[key]

    def _over(self, key: Hashable, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if key in self._sequential:
            return functools.partial(jax.lax.map, function)
        return jax.vmap(function)

    def _recover(self, key: Hashable, error: ReplayError) -> None:
        if isinstance(error, OutOfMemory) and self._rows[key] > 1:
            self._rows[key] //= 2
            self._notes.append(batching.SMALLER_BATCHES)
            return
        if key in self._traced:
            raise PointError(str(error)) from error
        if self._spread.devices:
            self._spread = devices.Spread()
            self._notes.append(f"The points could not be spread over the devices ({error}).")
            self._compiled, self._traced = {}, set()
        elif not (
            key in self._sequential or (isinstance(key, Variant) and self._replays.needs_lanes(key))
        ):
            self._sequential.add(key)
            del self._compiled[key]
            self._notes.append(f"vmap failed ({error}), so the points ran under lax.map.")
        else:
            raise error


@dataclasses.dataclass
class VmappedProbe:
    """A `Probe` that packs the moves of each point into rows."""

    program: VmappedProgram
    points: Points
    cotangent: Arrays
    variant: Variant
    bases: Arrays = dataclasses.field(default_factory=list)

    def changes(
        self, leaf: int, direction: Floats | None, moves: Moves, *, plainly: bool = False
    ) -> tuple[Floats, Floats]:
        edges = np.cumsum([0, *(x.coordinates for x in self.program.leaves)])
        speeds = np.ones(edges[-1])
        if direction is not None:
            speeds[edges[leaf] : edges[leaf + 1]] = direction
        counts = np.bincount(moves.points, minlength=len(self.points))
        rows = -(-counts // LANES)
        first_rows, first_moves = np.cumsum(rows) - rows, np.cumsum(counts) - counts
        places = np.arange(counts.sum()) + (LANES * first_rows - first_moves)[moves.points]

        def packed(part: Any, dtype: Any) -> Any:
            lanes = np.zeros(rows.sum() * LANES, dtype)
            lanes[places] = part
            return lanes.reshape(-1, LANES)

        ranges = (packed(part + edges[leaf], np.int32) for part in (moves.starts, moves.stops))
        owners = np.repeat(np.arange(len(rows)), rows)
        lanes = [*ranges, packed(moves.steps, float)]
        change, size, *bases = self.program.changes(self, speeds, owners, lanes)
        if not self.bases and rows.all():
            self.bases = [y[first_rows] for y in bases]
        return change.ravel()[places], size.ravel()[places]


def _taken(tree: Any, rows: Indices) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)
