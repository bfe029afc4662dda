"""Four ways to evaluate a widened function at many perturbed points.

Each takes moves as arrays of starts, stops and steps, with one row for each device, and gives the
change of the weighted outputs, the size of those that moved, and the outputs at the point itself.
Call them under `jax.enable_x64`.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.compiling import compile_guarded, guarded
from jaxcheck._evaluate.devices import Spread
from jaxcheck._evaluate.program import Joint, first
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import incremental
from jaxcheck._jaxpr.incremental import cut
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.widen import run_widened, widened
from jaxcheck._numerics.arrays import Arrays, Floats
from jaxcheck._numerics.draws import hashed_weights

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
    # At the point itself, for the kernels that keep them: the outputs, and all that leads to them.
    intermediates: list[Value] = dataclasses.field(default_factory=list, init=False)
    outputs: list[Value] = dataclasses.field(default_factory=list, init=False)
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
        # Or XLA would compute the outputs again inside each sum.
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
                speeds[edges[n] : edges[n + 1]] = _host_speeds(self.leaves[n], *part)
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


class Stacked(Kernel):
    """Compiles nothing but the vmapped function, and moves and weighs on the host."""

    def along(self, inputs: Inputs, leaf: int, direction: Any) -> Runner:
        stacks = list(inputs.stacked(self.spread.count * (self.lanes + 1)))
        speeds = {leaf: 1.0 if direction is None else direction}
        if is_joint := isinstance(direction, Joint):
            speeds = {n: _host_speeds(self.leaves[n], *x) for n, x in direction.parts.items()}

        def run(moves: Chunk) -> Results:
            starts, stops, steps = (x.reshape(-1, 1) for x in _after_the_point(moves, self.lanes))
            for n, vector in speeds.items():
                origin, positions = inputs.values[n], np.arange(self.leaves[n].coordinates)
                is_moved = is_joint | ((starts <= positions) & (positions < stops))
                flats = np.where(is_moved, origin + steps * vector, origin)
                stacks[n] = self.spread.split(flats.reshape(stacks[n].shape))
            outputs = self._compiled(inputs.constants[0], stacks)
            blocks = [to_host(y).reshape(self.spread.count, self.lanes + 1, -1) for y in outputs]
            weights = np.concatenate([np.ravel(c) for c in inputs.cotangent])
            joined = np.concatenate(blocks, -1)
            return *_weigh_on_host(weights, joined[:, 1:], joined[:, :1]), outputs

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


@dataclasses.dataclass(eq=False)
class Single(Kernel):
    """For a large model, which fills a device by itself: one move at a time, copying one leaf.

    Attributes:
        needs_lanes: Whether the function reads the unmoved point from lane 0 of a `vmap`.
    """

    needs_lanes: bool = False

    def __post_init__(self) -> None:
        def move(speeds: Value, part: Any) -> Value:
            return moved(part[0], speeds, *(array[0] for array in part[1]))

        self._move = _overwriting(self.spread.each(move))

    def along(self, inputs: Inputs, leaf: int, direction: Any) -> Runner:
        origins, bases = inputs.repeated, inputs.outputs
        if not bases:
            zeros = [self.spread.repeated(np.zeros_like(weights)) for weights in inputs.cotangent]
            bases += self._evaluated(inputs, origins, zeros)[2]
        flats = list(origins)
        if not isinstance(direction, Joint):
            shape = shape_of(self.leaves[leaf])
            speeds = self.spread.common(
                np.ones(()) if direction is None else direction.reshape(shape)
            )
        for n in direction.parts if isinstance(direction, Joint) else [leaf]:
            if inputs.values.is_resident(n) or not isinstance(direction, Joint):
                flats[n] = jnp.copy(origins[n])

        def run(moves: Chunk) -> Results:
            if isinstance(direction, Joint):
                for n, part in direction.parts.items():
                    flats[n] = self._move_whole(inputs, n, flats[n], moves[2], *part)
            else:
                part = origins[leaf], self.spread.split(moves)
                flats[leaf] = self._move(flats[leaf], speeds, part)
            change, size, _ = self._evaluated(inputs, flats, bases)
            return change, size, [y if self.spread.devices else y[None] for y in bases]

        return run

    def _move_whole(
        self, inputs: Inputs, leaf: int, last: Value, steps: Floats, weight: float, key: Any
    ) -> Value:
        if inputs.values.is_resident(leaf):
            return _move_resident(last, inputs.repeated[leaf], key, weight * steps[0])
        flats = inputs.values[leaf] + np.outer(steps, _host_speeds(self.leaves[leaf], weight, key))
        return self.spread.split(flats.reshape(last.shape))

    def _evaluated(self, inputs: Inputs, flats: list[Value], bases: list[Value]) -> Results:
        origins = inputs.repeated if self.needs_lanes else []
        return self._compiled(inputs.constants, (flats, origins, bases))

    def _on_device(self, common: Any, part: Any) -> Results:
        (held, cotangent), (flats, origins, bases) = common, part

        def evaluate(flats: list[Value]) -> list[Value]:
            return run_widened(self.function, *held, *map(unflatten, self.leaves, flats))

        if self.needs_lanes:
            pairs = [jnp.stack(pair) for pair in zip(origins, flats, strict=True)]
            outputs = [lanes[1] for lanes in jax.vmap(evaluate)(pairs)]
        else:
            outputs = list(map(jnp.asarray, evaluate(flats)))
        outputs = jax.lax.optimization_barrier(
            [y[None] if self.spread.devices else y for y in outputs]
        )
        change, size = weigh(cotangent, outputs, bases)
        return change[None], size[None], outputs


def _overwriting(move: Callable[..., Value]) -> Callable[..., Value]:
    """Writing over the last moved leaf, given first, saves the page faults of a new one."""
    return guarded(jax.jit(lambda _, *rest: move(*rest), donate_argnums=0, keep_unused=True))


@_overwriting
def _move_resident(origin: Value, key: Value, step: Value) -> Value:
    return origin + step * reductions.speeds(key, origin.shape)


def _host_speeds(leaf: Leaf, weight: float, key: Any) -> Floats:
    return np.asarray(weight * hashed_weights(key, np.arange(leaf.coordinates, dtype=np.uint32)))


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    """Of a leaf's coordinates on the devices. Flattening a sharded leaf might gather it."""
    return (leaf.coordinates,) if leaf.is_complex else leaf.shape


def moved(origin: Value, speeds: Value, start: Value, stop: Value, step: Value) -> Value:
    positions = reductions.positions(origin.shape, start.dtype)
    return jnp.where((start <= positions) & (positions < stop), origin + step * speeds, origin)


def unflatten(leaf: Leaf, flat: Value) -> Value:
    array = jax.lax.complex(flat[..., 0::2], flat[..., 1::2]) if leaf.is_complex else flat
    return array.reshape(leaf.shape)


def split(leaves: list[Leaf], flat: Value) -> list[Value]:
    """The leaves whose coordinates are joined in one vector."""
    spans = itertools.pairwise(np.cumsum([0, *(leaf.coordinates for leaf in leaves)]))
    return [unflatten(leaf, flat[a:b]) for leaf, (a, b) in zip(leaves, spans, strict=True)]


def weigh(
    cotangent: Sequence[Value], outputs: Sequence[Value], bases: Sequence[Value]
) -> tuple[Value, Value]:
    """The change of the weighted outputs, and the weighted size of those that changed."""
    change = size = jnp.zeros(())
    for weights, output, base in zip(cotangent, outputs, bases, strict=True):
        # Subtracting before summing lets the outputs that did not move cancel exactly.
        gaps = output - base
        change += jnp.sum(jnp.real(weights * gaps))
        size += jnp.sum(jnp.where(gaps != 0, jnp.abs(weights * base), 0))
    return change, size


def _weigh_on_host(weights: Floats, outputs: Floats, bases: Floats) -> tuple[Floats, Floats]:
    gaps = outputs - bases
    return (weights * gaps).real.sum(-1), np.where(gaps != 0, np.abs(weights * bases), 0).sum(-1)


def weigh_lanes(cotangent: Sequence[Value], outputs: Sequence[Value]) -> tuple[Value, Value]:
    """`weigh` for each lane after the first, against the first."""
    bases = [lanes[0] for lanes in outputs]
    return jax.vmap(lambda ys: weigh(cotangent, ys, bases))([lanes[1:] for lanes in outputs])
