"""The kernel for a model that fills a device by itself, or lies across several."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import shifts
from jaxcheck._evaluate.compiling import guarded
from jaxcheck._evaluate.kernels import Chunk, Inputs, Kernel, Results, Runner
from jaxcheck._evaluate.moves import host_speeds, moved, shape_of, unflatten, weigh
from jaxcheck._evaluate.program import Joint
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import streaming
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import run_widened
from jaxcheck._numerics.arrays import Floats

# Gives all the leaves, after one move for each device.
Mover = Callable[[Chunk], list[Value]]

_STILL = (np.zeros(1),) * 3


@dataclasses.dataclass(eq=False)
class Single(Kernel):
    """Takes one move at a time, and copies only the leaves that move.

    Attributes:
        needs_lanes: Whether the function reads the unmoved point from lane 0 of a `vmap`.
    """

    needs_lanes: bool = False

    def __post_init__(self) -> None:
        def move(speeds: Value, part: Any) -> Value:
            return moved(part[0], speeds, *(array[0] for array in part[1]))

        self._move = _overwriting(self.spread.each(move))

    def along(self, inputs: Inputs, leaf: int, direction: Any) -> Runner:
        is_streamed = inputs.is_streamed and not self.needs_lanes
        # A vector through a resident leaf is as large as a wide copy of it.
        is_streamed &= not (isinstance(direction, np.ndarray) and inputs.values.is_resident(leaf))
        if is_streamed:
            move = self._in_passing(inputs, leaf, direction)
        elif isinstance(direction, Joint):
            move = self._jointly(inputs, direction)
        else:
            move = self._alone(inputs, leaf, direction)
        # The two programs may round differently, so each is compared with its own outputs.
        if not (bases := inputs.outputs.setdefault(is_streamed, [])):
            zeros = [self.spread.repeated(np.zeros_like(weights)) for weights in inputs.cotangent]
            still = self._in_passing(inputs, leaf, Joint({}))(_STILL) if is_streamed else None
            outputs = self._evaluated(inputs, still or inputs.repeated, zeros)[2]
            # Placed otherwise than the zeros were, they would need a second compilation.
            bases += map(to_host, outputs) if inputs.values.is_sharded else outputs

        def run(moves: Chunk) -> Results:
            change, size, _ = self._evaluated(inputs, move(moves), bases)
            return change, size, [y if self.spread.devices else y[None] for y in bases]

        return run

    def _in_passing(self, inputs: Inputs, leaf: int, direction: Any) -> Mover:
        """Leaves the resident leaves as they are, to be moved where they are used."""
        values, is_joint = inputs.values, isinstance(direction, Joint)
        parts = direction.parts if is_joint else {leaf: (1.0, None)}

        def one(n: int, start: int, stop: int, step: float) -> Value:
            (weight, key), count = parts.get(n, (0.0, None)), self.leaves[n].coordinates
            start, stop = (0, 0) if n not in parts else (0, count) if is_joint else (start, stop)
            if values.is_resident(n):
                return shifts.Stepped.of(values.array(n), weight * step, start, stop, key)
            row = values[n][0].copy()
            if n in parts:
                speeds = host_speeds(self.leaves[n], weight, key) if is_joint else direction
                row[start:stop] += (
                    step if speeds is None else step * speeds[start:stop].astype(float)
                )
            return row.reshape(shape_of(self.leaves[n]))

        return lambda moves: [one(n, *(x.item() for x in moves)) for n in range(len(values))]

    def _alone(self, inputs: Inputs, leaf: int, direction: Floats | None) -> Mover:
        shape, flats = shape_of(self.leaves[leaf]), [*inputs.repeated]
        origin = flats[leaf]
        speeds = self.spread.common(np.ones(()) if direction is None else direction.reshape(shape))
        flats[leaf] = jnp.copy(origin)

        def move(moves: Chunk) -> list[Value]:
            flats[leaf] = self._move(flats[leaf], speeds, (origin, self.spread.split(moves)))
            return flats

        return move

    def _jointly(self, inputs: Inputs, joint: Joint) -> Mover:
        values, origins, flats = inputs.values, inputs.repeated, [*inputs.repeated]
        for n in filter(values.is_resident, joint.parts):
            flats[n] = jnp.copy(origins[n])

        def move(moves: Chunk) -> list[Value]:
            steps = moves[2]
            for n, (weight, key) in joint.parts.items():
                if values.is_resident(n):
                    flats[n] = _move_resident(flats[n], origins[n], key, weight * steps[0])
                else:
                    rows = values[n] + np.outer(steps, host_speeds(self.leaves[n], weight, key))
                    flats[n] = self.spread.split(rows.reshape(origins[n].shape))
            return flats

        return move

    def _evaluated(self, inputs: Inputs, flats: list[Value], bases: list[Value]) -> Results:
        origins = inputs.repeated if self.needs_lanes else []
        return self._compiled(inputs.constants, (flats, origins, bases))

    def _on_device(self, common: Any, part: Any) -> Results:
        (held, cotangent), (flats, origins, bases) = common, part

        def evaluate(flats: list[Value]) -> list[Value]:
            return run_widened(self.function, *held, *map(unflatten, self.leaves, flats))

        if any(isinstance(x, shifts.Shifted) for x in flats):
            leaves = zip(self.leaves, flats, strict=True)
            given = [*held, *(unflatten(leaf, x) if leaf.is_complex else x for leaf, x in leaves)]
            outputs = streaming.run(self.function, shifts.sources(self.function, given), {})
            outputs = list(map(jnp.asarray, outputs))
        elif self.needs_lanes:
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
    return origin + step * shifts.speeds(key, origin)
