"""Choosing a kernel for each set of perturbations, and running it in chunks that fit in memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate import devices, progress
from jaxcheck._evaluate.compiling import OutOfMemory, ReplayError, compile_guarded
from jaxcheck._evaluate.kernels import (
    Incremental,
    Inputs,
    Joined,
    Kernel,
    Stacked,
    all_values,
)
from jaxcheck._evaluate.program import Moves, as_wide, first
from jaxcheck._evaluate.single import Single
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import costs, hardware, incremental
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._numerics.arrays import Arrays, Floats

# A block of lanes should outlast its dispatch and stay in cache.
BLOCK_SECONDS = 0.004
FEWEST_LANES, MOST_LANES = 24, 128
# With many leaves a block costs much whatever its size, so one holds a whole sequence of steps.
FEWEST_LANES_FOR_MANY_LEAVES = 34
# A chunk of blocks should outlast its transfers, and end in time for Ctrl-C.
CHUNK_SECONDS, MOST_BLOCKS = 0.2, 64
# Directions need only a few evaluations at a time, and spare lanes cost as much as used ones.
FEWEST_LANES_FOR_DIRECTIONS, FEW_EVALUATIONS = 6, 100
# Beyond this time and memory, one evaluation keeps a device busy and lanes gain nothing.
LARGE_SECONDS, LARGE_BYTES = 1e-3, 2**20
# However fast the device is, a model beyond this size is not copied for each lane.
MOST_BATCHED_COORDINATES = 2**21
# Each leaf that is cut from one vector is one more piece of code to compile.
MOST_JOINED_LEAVES = 32
# For less work than this, compiling the moves would take longer than making them on the host.
STACKED_SECONDS = 0.003

# A leaf gets a kernel of its own once that saves more time than it costs. With a limit on
# their number, the time spent compiling does not grow with the number of leaves.
MOST_INCREMENTAL_LEAVES = 16
# A lane copies each coordinate, moves it and reads it.
PASSES_PER_COORDINATE = 3
COMPILE_SECONDS, COMPILE_SECONDS_PER_EQUATION = 0.1, 0.006
INCREMENTAL_SHARE = 0.4

IN_TURN = "Perturbations ran one at a time, without vmap."
SMALLER_BATCHES = "The device ran out of memory, so the batches were made smaller."


class Batches:
    """The compiled kernels of one widened function.

    Args:
        function: Maps the held arrays and then the checked ones to the outputs.
        cost_of: The cost of the part of the function that a mask of leaves reaches.
        sequential: Whether to do without `vmap`.
        needs_lanes: Whether the function reads lane 0, which only `vmap` provides.
        is_sharded: Whether the leaves lie across the devices already, and must stay so.
        is_stepwise: Whether the function would take too long to compile whole.
        points: How many points are expected to share the cost of compiling.
        forced_seconds: The run time to compile for, if not the expected one.
    """

    def __init__(
        self,
        function: Jaxpr,
        leaves: list[Leaf],
        cost_of: Callable[[int], costs.Cost],
        backend: costs.Backend,
        *,
        max_memory: int | None,
        sequential: bool,
        needs_lanes: bool,
        is_sharded: bool,
        is_stepwise: bool,
        points: int,
        forced_seconds: float | None,
    ) -> None:
        self.function, self.leaves = function, leaves
        self.sequential, self.needs_lanes = sequential, needs_lanes
        self.spread = devices.Spread() if is_sharded else devices.current().spread
        self._is_sharded, self._is_stepwise = is_sharded, is_stepwise
        self._forced_seconds = forced_seconds
        self.notes = [IN_TURN] if sequential else []
        self._cost_of, self._max_memory, self._points = cost_of, max_memory, points
        self._kernels: dict[int | None, Kernel] = {}
        cost, coordinates = cost_of(-1), sum(leaf.coordinates for leaf in leaves)
        self.backend, self._passes = backend, PASSES_PER_COORDINATE * coordinates
        self.seconds = cost.seconds + self._passes * backend.element
        self.bytes = cost.bytes + 16 * coordinates
        self.is_large = self.seconds > LARGE_SECONDS and self.bytes > LARGE_BYTES
        self.is_large |= coordinates > MOST_BATCHED_COORDINATES
        # The lanes of a batch share the time that it takes to start each operation.
        self.latency = cost.launches * backend.launch / (1 if self.is_large else MOST_LANES)

    @functools.cached_property
    def memory(self) -> int:
        return self._max_memory or self.spread.memory()

    @functools.cached_property
    def _all_values(self) -> Callable[..., list[Value]]:
        function = functools.partial(all_values, self.function, self.leaves)
        return compile_guarded(function, self._points * self.seconds)

    def incremental_leaves(self, evaluations: Sequence[int]) -> list[int]:
        """The leaves for which a kernel of their own is most worth compiling."""
        savings = {}
        for n, count in enumerate(evaluations):
            seconds = self._points * count / self.spread.count
            if count > FEW_EVALUATIONS and seconds * self.seconds > COMPILE_SECONDS:
                cost = self._cost_of(1 << n)
                saved = seconds * (self.seconds - INCREMENTAL_SHARE * cost.seconds)
                savings[n] = saved - COMPILE_SECONDS - COMPILE_SECONDS_PER_EQUATION * cost.equations
        best = sorted((n for n in savings if savings[n] > 0), key=lambda n: -savings[n])
        is_possible = best and not self._is_sharded and incremental.applies_to(self.function)
        return best[:MOST_INCREMENTAL_LEAVES] if is_possible else []

    def kernel(self, leaf: int | None, evaluations: Sequence[int]) -> Kernel:
        """The kernel of one leaf, or for None the one that serves all."""
        if leaf not in self._kernels:
            work = self._points * self.seconds * sum(evaluations)
            seconds = self._forced_seconds or work
            common = self.function, self.leaves, self.spread, self.sequential, seconds
            kernel: Kernel
            if leaf is not None:
                cost = self._cost_of(1 << leaf)
                seconds = INCREMENTAL_SHARE * cost.seconds + self.backend.element
                lanes = self._lanes(seconds, cost.bytes + 8, FEWEST_LANES, self.backend)
                blocks = int(np.clip(CHUNK_SECONDS / (seconds * lanes), 1, MOST_BLOCKS))
                kernel = Incremental(*common, lanes, blocks, leaf=leaf, all_values=self._all_values)
            elif self.is_large or self._is_sharded:
                kernel = Single(*common, needs_lanes=self.needs_lanes)
            else:
                is_few = max(evaluations) <= FEW_EVALUATIONS
                fewest = FEWEST_LANES_FOR_DIRECTIONS if is_few else FEWEST_LANES
                if has_many := len(self.leaves) > MOST_JOINED_LEAVES:
                    fewest = FEWEST_LANES_FOR_MANY_LEAVES
                if has_many or (
                    work * self.backend.width < STACKED_SECONDS and not self.spread.devices
                ):
                    # The host makes these lanes, and an accelerator does not speed that up.
                    seconds = max(self.seconds, self._passes * costs.HOST.element)
                    lanes = self._lanes(seconds, self.bytes, fewest, costs.HOST)
                    kernel = Stacked(*common, lanes, is_stepwise=self._is_stepwise)
                else:
                    lanes = self._lanes(self.seconds, self.bytes, fewest, self.backend)
                    kernel = Joined(*common, lanes)
            self._kernels[leaf] = kernel
        return self._kernels[leaf]

    def recover(self, leaf: int | None, error: ReplayError) -> None:
        """After a kernel failed, make the next one ask for less; or raise, if none can."""
        kernel = self._kernels[leaf]
        if isinstance(error, OutOfMemory):
            if kernel.lanes == 1:
                raise error
            self._kernels[leaf] = dataclasses.replace(kernel, lanes=kernel.lanes // 2)
            self.notes.append(SMALLER_BATCHES)
            return
        if self.spread.devices:  # As when the function has a mesh of its own.
            self.spread = devices.Spread()
            self.notes.append(f"Perturbations could not be spread over the devices ({error}).")
        elif not (self.sequential or self.needs_lanes):
            self.sequential = True
            self.notes.append(f"vmap failed ({error}), so perturbations ran one at a time.")
        else:
            raise error
        self._kernels = {}

    def _lanes(self, seconds: float, lane_bytes: int, fewest: int, on: costs.Backend) -> int:
        """How many perturbations a block holds, beside the unperturbed point in lane 0."""
        most = min(MOST_LANES * on.width, CHUNK_SECONDS / seconds)
        lanes = min(max(BLOCK_SECONDS / seconds, fewest), most)
        if self._max_memory and self._max_memory < 2 * lane_bytes:
            self.notes.append(
                f"max_memory is below the {2 * lane_bytes:,} bytes that the smallest batch "
                "may need, so perturbations ran one at a time."
            )
        return max(1, int(min(lanes, self.memory // lane_bytes - 1)))


class BatchedProbe:
    """A `Probe` that keeps the point on the devices between chunks."""

    def __init__(
        self,
        batches: Batches,
        held: list[Value],
        values: Coordinates,
        cotangent: Arrays,
        evaluations: Sequence[int],
        is_streamed: bool,
    ) -> None:
        self._batches, self._evaluations = batches, evaluations
        weights = first(cotangent)
        self._inputs = Inputs(batches.spread, held, batches.leaves, values, weights, is_streamed)
        # An incremental kernel keeps every intermediate value.
        self._incremental = [] if is_streamed else batches.incremental_leaves(evaluations)
        self.bases: Arrays = []

    def changes(
        self, leaf: int, direction: Any, moves: Moves, *, plainly: bool = False
    ) -> tuple[Floats, Floats]:
        _, starts, stops, steps = moves
        if plainly or direction is not None or leaf not in self._incremental:
            return self._run(None, leaf, direction, moves[1:])
        is_first = np.diff(starts, prepend=-1) != 0
        if 2 * is_first.sum() >= len(steps):
            return self._run(leaf, leaf, None, moves[1:])
        # An incremental run may round otherwise than the whole one. One central difference
        # cancels that, but a sequence would take it for a jump, so a step of 0 measures it.
        still = starts[is_first], stops[is_first], np.zeros(is_first.sum())
        joined = [np.concatenate(pair) for pair in zip(moves[1:], still, strict=True)]
        changes, sizes = self._run(leaf, leaf, None, joined)
        offsets = changes[len(steps) :][np.cumsum(is_first) - 1]
        return changes[: len(steps)] - offsets, sizes[: len(steps)]

    def _run(
        self, owner: int | None, leaf: int, direction: Any, moves: Sequence[Any]
    ) -> tuple[Floats, Floats]:
        steps = moves[2]
        results, done = np.empty((2, len(steps))), 0
        while done < len(steps):
            kernel = self._batches.kernel(owner, self._evaluations)
            if self._inputs.spread != kernel.spread:
                self._inputs = dataclasses.replace(self._inputs, spread=kernel.spread)
            size = kernel.spread.count * kernel.blocks * kernel.lanes
            try:
                with hardware.widely():
                    run = kernel.along(self._inputs, leaf, direction)
                    while done < len(steps):
                        chunk = [part[done : done + size] for part in moves]
                        results[:, done : done + size] = self._chunk(kernel, run, chunk)
                        done += size
            except ReplayError as error:
                self._batches.recover(owner, error)
        return results[0], results[1]

    def _chunk(self, kernel: Kernel, run: Callable[..., Any], moves: list[Any]) -> Floats:
        count, shares = len(moves[0]), kernel.spread.count
        # Dealt out in turn, so that the devices share a short chunk evenly.
        padded = np.arange(shares * kernel.blocks * kernel.lanes).reshape(-1, shares).T.ravel()
        spare = padded.size - count
        change, size, bases = run(
            tuple(np.append(x, np.zeros(spare, x.dtype))[padded] for x in moves)
        )
        self.bases = self.bases or as_wide([to_host(y)[:1] for y in bases])
        progress.advance(count)
        results = np.stack([to_host(change), to_host(size)])
        return results.reshape(2, shares, -1).transpose(0, 2, 1).reshape(2, -1)[:, :count]
