"""Three ways to evaluate a widened function at a batch of perturbed points.

Each takes moves as arrays of starts, stops and steps, with one row for each device, and gives the
change of the weighted outputs, the size of those that moved, and the outputs at the point itself.
Call them under `hardware.widely`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate.compiling import compile_guarded, guarded
from jaxcheck._evaluate.devices import Spread
from jaxcheck._evaluate.moves import (
    host_speeds,
    moved,
    shape_of,
    split,
    unflatten,
    weigh,
    weigh_lanes,
    weigh_on_host,
)
from jaxcheck._evaluate.program import Joint, first
from jaxcheck._evaluate.stepwise import stepwise
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import incremental
from jaxcheck._jaxpr.incremental import cut
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.widen import run_widened, widened
from jaxcheck._numerics.arrays import Arrays

Chunk = tuple[Value, Value, Value]  # Starts, stops and steps, on the host or traced.
Results = tuple[Value, Value, list[Value]]
Runner = Callable[[Chunk], Results]


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """A point and a cotangent, which are copied to the devices once in each form needed."""

    spread: Spread
    held: list[Value]
    leaves: list[Leaf]
    values: Coordinates
    cotangent: Arrays
    is_streamed: bool = False
    # At the point itself, for the kernels that keep them: the outputs, and all that leads to them.
    intermediates: list[Value] = dataclasses.field(default_factory=list, init=False)
    outputs: dict[bool, list[Value]] = dataclasses.field(default_factory=dict, init=False)
    _stacks: dict[int, list[Value]] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def constants(self) -> Any:
        return self.spread.common((self.held, self.cotangent))

    @functools.cached_property
    def joined(self) -> Value:
        return self.spread.common(np.concatenate(first(self.values)))

    @functools.cached_property
    def separate(self) -> Any:
        return self.spread.common(list(map(self._shaped, range(len(self.leaves)))))

    @functools.cached_property
    def repeated(self) -> list[Value]:
        return [self.spread.repeated(self._shaped(n)) for n in range(len(self.leaves))]

    def stacked(self, rows: int) -> list[Value]:
        if rows not in self._stacks:
            pairs = zip(self.leaves, self.values, strict=True)
            stacks = [np.repeat(x, rows, 0).reshape(rows, *shape_of(leaf)) for leaf, x in pairs]
            self._stacks[rows] = jax.device_put(self.spread.split(stacks))
        return self._stacks[rows]

    def _shaped(self, leaf: int) -> Value:
        if self.values.is_resident(leaf):
            return self.values.widened(leaf)
        return self.values[leaf].reshape(shape_of(self.leaves[leaf]))


@dataclasses.dataclass(eq=False)
class Kernel(abc.ABC):
    """A compiled function that takes `blocks * lanes` moves on each device.

    Attributes:
        sequential: Whether to loop over the lanes with `lax.map`, in place of `vmap`.
        seconds: How long it is expected to run in all.
    """

    function: Jaxpr
    leaves: list[Leaf]
    spread: Spread
    sequential: bool
    seconds: float
    lanes: int = 1
    blocks: int = 1

    @abc.abstractmethod
    def along(self, inputs: Inputs, leaf: int, direction: Any) -> Runner:
        """A function that makes one chunk of moves in a leaf."""

    @abc.abstractmethod
    def _on_device(self, common: Any, part: Any) -> Results: ...

    @functools.cached_property
    def _compiled(self) -> Callable[..., Results]:
        return compile_guarded(self.spread.each(self._on_device), self.seconds)

    def _over_lanes(self, function: Callable[[Chunk], Any], moves: Chunk) -> Any:
        results = jax.lax.map(function, moves) if self.sequential else jax.vmap(function)(moves)
        # Without the barrier, XLA would compute the outputs again inside each sum.
        return jax.lax.optimization_barrier(results)

    def _blocks(self, moves: Chunk) -> Any:
        return self.spread.split(_after_the_point(moves, self.lanes))


def _after_the_point(moves: Chunk, lanes: int) -> Any:
    """Cut the moves into blocks that each have the unmoved point in lane 0."""
    blocks = (part.reshape(-1, lanes) for part in moves)
    return tuple(np.hstack([np.zeros_like(part[:, :1]), part]) for part in blocks)


class Joined(Kernel):
    """Batches all the leaves as one vector, so that one compilation serves every move."""

    def along(self, inputs: Inputs, leaf: int, direction: Any) -> Runner:
        edges = np.cumsum([0, *(x.coordinates for x in self.leaves)])
        offset, speeds = edges[leaf], np.ones(edges[-1])
        if is_joint := isinstance(direction, Joint):
            offset, speeds = 0, np.zeros(edges[-1])
            for n, part in direction.parts.items():
                speeds[edges[n] : edges[n + 1]] = host_speeds(self.leaves[n], *part)
        elif direction is not None:
            speeds[offset : offset + direction.size] = direction
        common = *inputs.constants, inputs.joined, self.spread.common(speeds)

        def run(moves: Chunk) -> Results:
            stops = np.full_like(moves[1], edges[-1]) if is_joint else moves[1] + offset
            return self._compiled(common, self._blocks((moves[0] + offset, stops, moves[2])))

        return run

    def _on_device(self, common: Any, part: Any) -> Results:
        held, cotangent, origin, speeds = common

        def evaluate(move: Chunk) -> list[Value]:
            checked = split(self.leaves, moved(origin, speeds, *move))
            return run_widened(self.function, *held, *checked)

        outputs = self._over_lanes(evaluate, tuple(array[0] for array in part))
        return *weigh_lanes(cotangent, outputs), [lanes[:1] for lanes in outputs]


@dataclasses.dataclass(eq=False)
class Stacked(Kernel):
    """Compiles nothing but the vmapped function, and moves and weighs on the host."""

    is_stepwise: bool = False

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        if self.is_stepwise and not self.spread.devices:
            return guarded(stepwise(self._on_device))
        return compile_guarded(self.spread.each(self._on_device), self.seconds)

    def along(self, inputs: Inputs, leaf: int, direction: Any) -> Runner:
        stacks = list(inputs.stacked(self.spread.count * (self.lanes + 1)))
        speeds = {leaf: 1.0 if direction is None else direction}
        if is_joint := isinstance(direction, Joint):
            speeds = {n: host_speeds(self.leaves[n], *x) for n, x in direction.parts.items()}

        def run(moves: Chunk) -> Results:
            starts, stops, steps = (x.reshape(-1, 1) for x in _after_the_point(moves, self.lanes))
            for n, vector in speeds.items():
                origin, positions = inputs.values[n], np.arange(self.leaves[n].coordinates)
                is_moved = is_joint | ((starts <= positions) & (positions < stops))
                flats = np.where(is_moved, origin + steps * vector, origin)
                stacks[n] = self.spread.split(flats.reshape(stacks[n].shape))
            if not is_joint:  # A NumPy array in a new place would miss jit's cache for each leaf.
                stacks[leaf] = jax.device_put(stacks[leaf])
            outputs = self._compiled(inputs.constants[0], stacks)
            blocks = [to_host(y).reshape(self.spread.count, self.lanes + 1, -1) for y in outputs]
            weights = np.concatenate([np.ravel(c) for c in inputs.cotangent])
            joined = np.concatenate(blocks, -1)
            return *weigh_on_host(weights, joined[:, 1:], joined[:, :1]), outputs

        return run

    def _on_device(self, common: Any, part: Any) -> Any:
        def evaluate(flats: Any) -> list[Value]:
            return run_widened(self.function, *common, *map(unflatten, self.leaves, flats))

        return self._over_lanes(evaluate, part)


@dataclasses.dataclass(eq=False, kw_only=True)
class Incremental(Kernel):
    """Moves single coordinates of one leaf, and computes only what each can reach."""

    leaf: int
    all_values: Callable[..., list[Value]]

    def along(self, inputs: Inputs, leaf: int, direction: Any) -> Runner:
        held, cotangent = inputs.constants
        if not inputs.intermediates:
            inputs.intermediates.extend(self.all_values(held, inputs.separate))
        common = held, cotangent, inputs.separate, inputs.intermediates
        return lambda moves: self._compiled(common, self._blocks(moves))

    def _on_device(self, common: Any, part: Any) -> Results:
        held, cotangent, flats, intermediates = common
        inputs, position = _arguments(self.leaves, held, flats), len(held) + self.leaf

        def evaluate(move: Chunk) -> list[tuple[Value, Value, Value | None]]:
            start, _, step = move
            if self.leaves[self.leaf].is_complex:
                start, step = start // 2, step * jnp.where(start % 2, 1j, 1)
            change = incremental.element(inputs[position], start, step)
            outputs = incremental.rerun(self.function, inputs, intermediates, position, change)
            return [
                (cut(w, y.index), y.part, cut(y.base, y.index) if y.index else None)
                for w, y in zip(cotangent, outputs, strict=True)
            ]

        def run_block(block: Value, results: Value) -> Value:
            triples = self._over_lanes(evaluate, tuple(array[block] for array in part))
            weights, outputs, _ = zip(*triples, strict=True)
            # Lane 0 rounds as the others do, but has other elements where only a part is known.
            bases = [jnp.broadcast_to(y[0], y.shape) if z is None else z for _, y, z in triples]
            return results.at[:, block].set(jnp.stack(jax.vmap(weigh)(weights, outputs, bases)))

        # Blocks of padding, at the end, move nothing and are not run.
        used = jnp.sum(jnp.any(part[1] > 0, axis=1))
        results = jax.lax.fori_loop(0, used, run_block, jnp.zeros((2, *part[0].shape)))
        return results[0, :, 1:], results[1, :, 1:], []


def all_values(function: Jaxpr, leaves: list[Leaf], held: list[Value], flats: list[Value]) -> Any:
    """What every `Incremental` kernel of a function starts from."""
    return incremental.all_values(function, _arguments(leaves, held, flats))


def _arguments(leaves: list[Leaf], held: list[Value], flats: list[Value]) -> list[Value]:
    return [*map(widened, held), *map(unflatten, leaves, flats)]
