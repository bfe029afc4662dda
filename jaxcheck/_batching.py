"""Evaluating many perturbations at once, with jit and vmap, in chunks that fit in memory."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck import _progress
from jaxcheck._errors import one_line
from jaxcheck._jaxpr import analysis, structure
from jaxcheck._jaxpr.structure import Value
from jaxcheck._leaves import Floats, Leaf
from jaxcheck._program import Arrays, Indices, ReplayError, as_wide

# A chunk should outlast its dispatch, stay in cache, and end soon enough for Ctrl-C.
CHUNK_SECONDS = 0.004
LONGEST_CHUNK_SECONDS = 0.5
FEWEST_LANES, MOST_LANES = 24, 128
# Directions need only a few evaluations at a time, and spare lanes cost as much as used ones.
FEWEST_LANES_FOR_DIRECTIONS, FEW_EVALUATIONS = 6, 100
ACCELERATOR_SPEEDUP = 32
SHARE_OF_FREE_MEMORY = 0.25
ASSUMED_FREE_MEMORY = 4 * 2**30

# A leaf gets a compiled function of its own once that saves more time than it costs.
SECONDS_PER_BATCHED_COORDINATE = 3e-9
COMPILE_SECONDS, COMPILE_SECONDS_PER_EQUATION = 0.15, 0.005
SHARE_SAVED_ALONE = 0.4
WORTH_OPTIMISING_SECONDS = 0.01


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a failure to trace, compile or run a replay recognisable as such."""

    def run(*args: Any) -> Any:
        try:
            return jax.block_until_ready(function(*args))
        except Exception as error:
            raise ReplayError(one_line(error)) from error

    return run


def compile_guarded(function: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    """Compile safely a function that is expected to run for `seconds` in all."""
    options = structure.safe_compiler_options()
    if seconds < WORTH_OPTIMISING_SECONDS:
        options = options | structure.quick_compiler_options()
    return guarded(jax.jit(function, compiler_options=options))


class Batches:
    """The compiled batches of one widened function.

    Small leaves share one, over their concatenated coordinates. A leaf with many evaluations
    ahead has its own, where the other weights and everything upstream are not batched.

    Args:
        function: Maps the held arrays and then the checked ones to the outputs.
        sequential: Whether to loop over a chunk with `lax.map`, in place of `vmap`.
        needs_lanes: Whether the function reads lane 0, which only `vmap` provides.
    """

    def __init__(
        self,
        function: Callable[..., list[Value]],
        leaves: list[Leaf],
        cost: analysis.Cost,
        *,
        max_memory: int | None,
        sequential: bool,
        needs_lanes: bool,
    ) -> None:
        self.leaves = leaves
        self.sequential = sequential
        self.seconds = cost.seconds
        self.notes = ["Perturbations ran one at a time, without vmap."] if sequential else []
        self._function = function
        self._cost = cost
        self._max_memory = max_memory
        self._needs_lanes = needs_lanes
        self._compiled: dict[tuple[tuple[int, ...], bool], Callable[..., Any]] = {}
        self._lanes: dict[tuple[int, ...], int] = {}
        self._work: dict[tuple[int, ...], float] = {}

    def around(
        self,
        held: list[Value],
        values: Sequence[Floats],
        cotangent: Arrays,
        evaluations: Sequence[int],
    ) -> "BatchedProbe":
        groups = self._groups(evaluations)
        lanes = {
            group: self._plan(group, max(evaluations[n] for n in group)) for group in set(groups)
        }
        return BatchedProbe(self, groups, lanes, held, values, cotangent)

    def _plan(self, group: tuple[int, ...], evaluations: int) -> int:
        """How many perturbations a chunk holds, beside the unperturbed point in lane 0."""
        if group not in self._lanes:
            coordinates = sum(self.leaves[n].coordinates for n in group)
            seconds = self._cost.seconds + coordinates * SECONDS_PER_BATCHED_COORDINATE
            self._work[group] = seconds * evaluations * len(group)
            fewest = FEWEST_LANES if evaluations > FEW_EVALUATIONS else FEWEST_LANES_FOR_DIRECTIONS
            lanes = min(max(CHUNK_SECONDS / seconds, fewest), MOST_LANES)
            lanes = min(lanes, LONGEST_CHUNK_SECONDS / seconds)
            if structure.current_device().platform != "cpu":
                lanes *= ACCELERATOR_SPEEDUP
            lane_bytes = self._cost.bytes + 16 * coordinates
            budget = self._max_memory or SHARE_OF_FREE_MEMORY * _free_memory()
            if budget < 2 * lane_bytes and self._max_memory:
                self.notes.append(
                    f"max_memory is below the {2 * lane_bytes:,} bytes that the smallest batch "
                    "may need, so perturbations ran one at a time."
                )
            self._lanes[group] = max(1, int(min(lanes, budget // lane_bytes - 1)))
        return self._lanes[group]

    def run(self, group: tuple[int, ...], *inputs: Any) -> Any:
        key = group, self.sequential
        if key not in self._compiled:
            self._compiled[key] = compile_guarded(
                functools.partial(self._chunk, *key), self._work[group]
            )
        try:
            return self._compiled[key](*inputs)
        except ReplayError as error:
            if key[1] or self._needs_lanes:
                raise
            reason = str(error)
        self.sequential = True
        self.notes.append(f"vmap failed ({reason}), so perturbations ran one at a time.")
        return self.run(group, *inputs)

    def _groups(self, evaluations: Sequence[int]) -> list[tuple[int, ...]]:
        """For each leaf, the leaves that are batched with it."""
        sizes = [leaf.coordinates for leaf in self.leaves]
        compiling = COMPILE_SECONDS + COMPILE_SECONDS_PER_EQUATION * self._cost.equations
        shared, remaining = set(range(len(sizes))), sum(sizes)
        for n in sorted(shared, key=lambda n: -sizes[n]):
            others = sum(evaluations[m] for m in shared) - evaluations[n]
            copies = evaluations[n] * (remaining - sizes[n]) + others * sizes[n]
            saved = copies * SECONDS_PER_BATCHED_COORDINATE
            if saved + SHARE_SAVED_ALONE * evaluations[n] * self._cost.seconds > compiling:
                shared.remove(n)
                remaining -= sizes[n]
        together = tuple(sorted(shared))
        return [together if n in shared else (n,) for n in range(len(sizes))]

    def _chunk(
        self,
        group: tuple[int, ...],
        sequential: bool,
        context: tuple[list[Value], dict[int, Value], Value, list[Value]],
        direction: Value,
        moves: tuple[Value, Value, Value],
    ) -> tuple[Value, Value, list[Value]]:
        held, others, origin, cotangent = context
        bounds = np.cumsum([0, *(self.leaves[n].coordinates for n in group)])

        def evaluate(move: tuple[Value, Value, Value]) -> list[Value]:
            start, stop, step = move
            positions = jnp.arange(origin.size, dtype=start.dtype)
            is_moved = (start <= positions) & (positions < stop)
            moved = jnp.where(is_moved, origin + step * direction, origin)
            spans = zip(group, itertools.pairwise(bounds), strict=True)
            flats = others | {n: moved[first:last] for n, (first, last) in spans}
            checked = [_unflatten(leaf, flats[n]) for n, leaf in enumerate(self.leaves)]
            return self._function(*held, *checked)

        outputs = jax.lax.map(evaluate, moves) if sequential else jax.vmap(evaluate)(moves)
        # Or XLA would compute the outputs again inside each sum.
        outputs = jax.lax.optimization_barrier(outputs)
        change = size = jnp.zeros(len(moves[0]) - 1)
        for weights, lanes in zip(cotangent, outputs, strict=True):
            # Subtracting before summing lets the outputs that did not move cancel exactly.
            gaps, axes = lanes[1:] - lanes[0], tuple(range(1, lanes.ndim))
            change += jnp.sum(jnp.real(weights * gaps), axes)
            size += jnp.sum(jnp.where(gaps != 0, jnp.abs(weights * lanes[0]), 0), axes)
        return change, size, [lanes[0] for lanes in outputs]


class BatchedProbe:
    """A `Probe` that keeps the point on the device between chunks."""

    def __init__(
        self,
        batches: Batches,
        groups: list[tuple[int, ...]],
        lanes: dict[tuple[int, ...], int],
        held: list[Value],
        values: Sequence[Floats],
        cotangent: Arrays,
    ) -> None:
        self._batches = batches
        self._groups = groups
        self._lanes = lanes
        self._values = values
        self.bases: dict[Any, Arrays] = {}
        self._latest: tuple[tuple[int, ...], Any, Value] | None = None
        with jax.enable_x64(True):
            self._held, self._cotangent = jax.device_put((held, cotangent))
            self._on_device = jax.device_put(list(values)) if len(set(groups)) > 1 else []

    def changes(
        self, leaf: int, direction: Floats | None, starts: Indices, stops: Indices, steps: Floats
    ) -> tuple[Floats, Floats]:
        group = self._groups[leaf]
        offset = sum(self._values[n].size for n in group[: group.index(leaf)])
        lanes = self._lanes[group]
        changes, sizes = np.empty(len(steps)), np.empty(len(steps))
        with jax.enable_x64(True):
            context, along = self._context(group)
            if direction is not None:
                along = jax.device_put(
                    np.pad(direction, (offset, along.size - offset - direction.size))
                )
            for first in range(0, len(steps), lanes):
                chunk = slice(first, first + lanes)
                moves = _padded(
                    (starts[chunk] + offset, stops[chunk] + offset, steps[chunk]), lanes
                )
                change, size, base = self._batches.run(group, context, along, moves)
                if group not in self.bases:
                    self.bases[group] = as_wide(base)
                count = len(steps[chunk])
                changes[chunk], sizes[chunk] = np.asarray(change)[:count], np.asarray(size)[:count]
                _progress.advance(count)
        return changes, sizes

    def _context(self, group: tuple[int, ...]) -> tuple[Any, Value]:
        """The inputs that all of a group's chunks share, and the direction of all ones."""
        if self._latest is None or self._latest[0] != group:
            others = {n: x for n, x in enumerate(self._on_device) if n not in group}
            origin = np.concatenate([self._values[n] for n in group])
            context = self._held, others, jax.device_put(origin), self._cotangent
            self._latest = group, context, jax.device_put(np.ones(origin.size))
        return self._latest[1:]


def _padded(moves: tuple[Indices, Indices, Floats], lanes: int) -> tuple[Any, ...]:
    """Put the unmoved point in lane 0, and in the spare lanes of a last, short chunk."""
    padded = tuple(np.zeros(lanes + 1, part.dtype) for part in moves)
    for target, part in zip(padded, moves, strict=True):
        target[1 : len(part) + 1] = part
    return padded


def _unflatten(leaf: Leaf, flat: Value) -> Value:
    array = jax.lax.complex(flat[0::2], flat[1::2]) if leaf.is_complex else flat
    return array.reshape(leaf.shape)


def _free_memory() -> int:
    if stats := structure.current_device().memory_stats():
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    try:
        # Half of all memory, since what is "free" leaves out the page cache and varies by run.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError, OSError):
        return ASSUMED_FREE_MEMORY
