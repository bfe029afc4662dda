"""The kernel for a model that fills a device by itself, or lies across several."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.compiling import guarded
from jaxcheck._evaluate.kernels import Chunk, Inputs, Kernel, Results, Runner
from jaxcheck._evaluate.moves import host_speeds, moved, shape_of, unflatten, weigh
from jaxcheck._evaluate.program import Joint
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import run_widened
from jaxcheck._numerics.arrays import Floats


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
        flats = inputs.values[leaf] + np.outer(steps, host_speeds(self.leaves[leaf], weight, key))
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
