"""A traced program at a stack of points: `vmap` over the points, and over moves within each."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import batching, devices, kernels
from jaxcheck._evaluate.compiling import compile_guarded
from jaxcheck._evaluate.points import take
from jaxcheck._evaluate.program import (
    Arrays,
    Indices,
    OutOfMemory,
    Probe,
    Program,
    Pullback,
    ReplayError,
    as_wide,
)
from jaxcheck._evaluate.traced import DITHER_PHASES, TracedProgram
from jaxcheck._inputs.arguments import Point
from jaxcheck._inputs.trees import Floats
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import run_widened
from jaxcheck._verify import directions
from jaxcheck._verify.lines import Lines
from jaxcheck._verify.problem import Site

# Moves that share one point's inputs and its unmoved lane. A usual ladder takes two such rows.
LANES = 17
# A gradient takes the time and memory of about this many evaluations.
GRADIENT_LANES = 4


class PointError(ReplayError):
    """A batch was traced but raised when it ran, perhaps for just one of its points."""


class StackedProgram(Program):
    """Takes and gives what a `TracedProgram` does, with a first axis over points.

    Args:
        mapped: Which of the fixed arrays have that axis too.
        count: How many points are expected at a time.
    """

    is_traced = True

    def __init__(self, single: TracedProgram, mapped: Sequence[bool], count: int) -> None:
        self.single, self.mapped, self.count = single, mapped, count
        self.derivative = single.derivative
        self.leaves, self.outputs = single.leaves, single.outputs
        self.precision, self.seconds = single.precision, single.seconds
        self.unused, self.rule_free = single.unused, single.rule_free
        self.is_elementwise, self.notes = single.is_elementwise, []
        self._spread = single.batches.spread
        self._sequential: set[str] = set()
        self._varies = [False] * len(single.trace.closure) + list(mapped)
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._rows: dict[str, int] = {}
        self._traced: set[str] = set()
        self._variants: dict[frozenset[Place], StackedProgram] = {}

    def native(self, point: Point, cotangent: Arrays) -> Pullback:
        checked = [leaf.cast(x) for leaf, x in zip(self.leaves, point.values, strict=True)]
        weights = [c.astype(y.dtype) for y, c in zip(self.outputs, cotangent, strict=True)]
        with devices.natively():
            results = self._map("native", self.single.trace_native, point, checked + weights)
        return self.single.as_pullback(results)

    def wide(self, point: Point, cotangent: Arrays) -> Pullback:
        if self.single.wide_pullback is None and devices.current().native is None:
            return self.native(point, cotangent)
        results = self._widely("wide", self.single.trace_wide, point, cotangent)
        return self.single.as_pullback(results)

    def dithered_gradients(
        self, point: Point, cotangent: Arrays, *, constants: bool = True
    ) -> Iterator[Pullback]:
        function = self.single.trace_dithered_pullback
        for phase in DITHER_PHASES:
            yield self.single.as_pullback(self._widely("noise", function, point, cotangent, phase))

    def dithered_outputs(self, point: Point) -> list[Arrays]:
        function = self.single.trace_dithered_function
        return [as_wide(self._widely("dither", function, point, [], p)) for p in DITHER_PHASES]

    def probe(self, point: Point, cotangent: Arrays, evaluations: Sequence[int]) -> Probe:
        raise TypeError("A stack is measured through `changes`.")

    def frozen(self, places: frozenset[Place]) -> "StackedProgram":
        if places not in self._variants:
            frozen = self.single.frozen(places)
            self._variants[places] = StackedProgram(frozen, self.mapped, self.count)
        return self._variants[places]

    def changes(
        self, point: Point, cotangent: Arrays, speeds: Floats, rows: Indices, moves: Sequence[Any]
    ) -> tuple[Floats, Floats, Arrays]:
        """For each row of `LANES` moves: the changes, their sizes, and the unmoved outputs.

        Args:
            speeds: A table of directions over the joined coordinates of all leaves.
            rows: The point of each row.
            moves: For each move, its line in `speeds`, its start, its stop and its step.
        """
        function, joined = self.single.batches.function, np.concatenate(point.values, -1)

        def row(speeds: Value, *inputs: Value) -> list[Value]:
            *held, origin, weights, moves = inputs

            def evaluate(move: Sequence[Value]) -> list[Value]:
                along = speeds[move[0]] if len(speeds) > 1 else 1.0
                flat = kernels.moved(origin, along, *move[1:])
                return run_widened(function, *held, *kernels.split(self.leaves, flat))

            lanes = [jnp.pad(part, (1, 0)) for part in moves]
            outputs = jax.lax.optimization_barrier(self._over("changes", evaluate)(lanes))
            return [*kernels.weigh_lanes(weights, outputs), *(y[0] for y in outputs)]

        with jax.enable_x64(True):
            change, size, *bases = self._map(
                "changes", row, point, [joined, cotangent], speeds, rows=rows, moves=[list(moves)]
            )
        return change, size, bases

    def _widely(
        self, name: str, function: Any, point: Point, cotangent: Arrays, *common: Any
    ) -> Arrays:
        checked = [leaf.unflatten(x) for leaf, x in zip(self.leaves, point.values, strict=True)]
        with jax.enable_x64(True):
            return self._map(name, function, point, checked + cotangent, *common)

    def _map(
        self,
        name: str,
        function: Callable[..., list[Value]],
        point: Point,
        inputs: list[Any],
        *common: Any,
        rows: Indices | None = None,
        moves: Sequence[Any] = (),
    ) -> Arrays:
        """Run `function(*common, *held, *inputs, *moves)` for each row, in chunks of one size."""
        rows = np.arange(len(point.values[0])) if rows is None else rows
        held = list(zip(self.single.trace.held(point), self._varies, strict=True))
        varying = [x for x, varies in held if varies], inputs
        shared = list(map(np.asarray, common)), [None if varies else x for x, varies in held]
        if name not in self._rows:
            self._rows[name] = self._plan(LANES + 1 if moves else GRADIENT_LANES)
        chunks: list[Arrays] = []
        done, on_devices = 0, self._spread.common(shared)
        while done < len(rows):
            size = self._rows[name] * self._spread.count
            padded = np.minimum(done + np.arange(size), len(rows) - 1)
            part = *_taken(varying, rows[padded]), _taken(moves, padded)
            try:
                results = self._compile(name, function)(on_devices, self._spread.split(part))
            except ReplayError as error:
                self._recover(name, error)
                on_devices = self._spread.common(shared)
                continue
            chunks.append([devices.to_host(y)[: len(rows) - done] for y in results])
            done += size
        return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]

    def _plan(self, lanes: int) -> int:
        """How many rows each device takes at a time."""
        batches = self.single.batches
        by_time = batching.BLOCK_SECONDS * batches.speedup / (lanes * batches.seconds)
        needed = math.ceil(self.count * (2 if lanes > LANES else 1) / self._spread.count)
        return max(1, int(min(max(by_time, 2), batches.memory / (lanes * batches.bytes), needed)))

    def _compile(self, name: str, function: Callable[..., list[Value]]) -> Callable[..., Any]:
        def on_device(shared: Any, part: Any) -> list[Value]:
            def one(row: Any) -> list[Value]:
                varying = iter(row[0])
                held = [next(varying) if x is None else x for x in shared[1]]
                return function(*shared[0], *held, *row[1], *row[2])

            return list(self._over(name, one)(part))

        def batch(*inputs: Any) -> Any:
            results = self._spread.each(on_device)(*inputs)
            self._traced.add(name)
            return results

        if name not in self._compiled:
            seconds = self.count * LANES * self.single.batches.seconds
            self._compiled[name] = compile_guarded(batch, seconds)
        return self._compiled[name]

    def _over(self, name: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if name in self._sequential:
            return functools.partial(jax.lax.map, function)
        return jax.vmap(function)

    def _recover(self, name: str, error: ReplayError) -> None:
        if isinstance(error, OutOfMemory) and self._rows[name] > 1:
            self._rows[name] //= 2
            self.notes.append(batching.SMALLER_BATCHES)
            return
        if name in self._traced:
            raise PointError(str(error)) from error
        if self._spread.devices:
            self._spread = devices.Spread()
            self.notes.append(f"The points could not be spread over the devices ({error}).")
            self._compiled, self._traced = {}, set()
        elif not (name in self._sequential or (name == "changes" and self.single.frozen_places)):
            self._sequential.add(name)
            del self._compiled[name]
            self.notes.append(f"vmap failed ({error}), so the points ran under lax.map.")
        else:
            raise error


@dataclasses.dataclass(frozen=True, eq=False)
class Stack(Site):
    """A `Site` for many points."""

    program: StackedProgram

    @functools.cached_property
    def directions(self) -> list[list[Floats]]:
        """For each leaf, the directions along which it is checked; none if by coordinates."""
        methods = enumerate(self.methods)
        return [directions.drawn(self, n) if m == "directions" else [] for n, m in methods]

    def take(self, rows: Indices) -> "Stack":
        """Some of the points, with the gradients that are known already."""
        point = take(self.point, self.program.mapped, rows)
        stack = dataclasses.replace(self, point=point, cotangent=_taken(self.cotangent, rows))
        vars(stack)["directions"] = self.directions
        for name in {"wide", "native"} & set(vars(self)):
            run = getattr(self, name)
            vars(stack)[name] = Pullback(*_taken((run.outputs, run.gradients), rows))
        return stack

    def measure(
        self, lines: Lines, steps: Floats, *, plainly: bool = False
    ) -> tuple[Floats, Floats, Floats]:
        assert lines.points is not None
        return self.both_ways(lines.points, self.places(lines)[..., None], steps)[:3]

    def places(self, lines: Lines) -> Indices:
        """Each line's entry in the table of speeds, and its range among all the coordinates."""
        known = [None, *self.directions[lines.leaf]]
        entry = next(n for n, direction in enumerate(known) if direction is lines.direction)
        offset = sum(leaf.coordinates for leaf in self.program.leaves[: lines.leaf])
        return np.stack([np.full(len(lines), entry), lines.starts + offset, lines.stops + offset])

    def both_ways(
        self, points: Indices, places: Indices, steps: Floats
    ) -> tuple[Floats, Floats, Floats, Arrays]:
        """Like `measure`, for a row of steps at each of `points`; and the outputs at those."""
        count, width = steps.shape
        rows = -(-2 * width // LANES)

        def packed(up: Any, down: Any, dtype: Any) -> Any:
            lanes = np.zeros((count, rows * LANES), dtype)
            lanes[:, :width], lanes[:, width : 2 * width] = up, down
            return lanes.reshape(-1, LANES)

        is_taken = ~np.isnan(steps)
        steps = np.where(is_taken, steps, 0)
        moves = [packed(part, part, np.int32) for part in places]
        moves.append(packed(steps, -steps, float))
        change, size, bases = self.program.changes(
            self.point, self.cotangent, self._speeds, np.repeat(points, rows), moves
        )
        change, size = change.reshape(count, -1), size.reshape(count, -1)
        size = np.fmax(size[:, :width], size[:, width : 2 * width])
        parts = change[:, :width], change[:, width : 2 * width], size
        up, down, size = (np.where(is_taken, part, np.nan) for part in parts)
        return up, down, size, [y[::rows] for y in bases]

    @functools.cached_property
    def _speeds(self) -> Floats:
        count = 1 + max(map(len, self.directions))
        pairs = zip(self.program.leaves, self.directions, strict=True)
        return np.hstack(
            [
                np.stack([np.ones(leaf.coordinates)] * (count - len(directions)) + directions)
                for leaf, directions in pairs
            ]
        )


def _taken(tree: Any, rows: Indices) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)
