"""Which outputs of a step are its state, and which of all its outputs must be finite."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Jaxpr
from jaxcheck._jaxpr.training import guard


class Named(NamedTuple):
    """An array or its type, and the keys that lead to it within its argument or the result."""

    keys: tuple[str, ...]
    array: Any


def carried(inputs: Sequence[Named], outputs: Sequence[Named]) -> dict[int, int]:
    """For each output that replaces an input, that input: one of its type, under the same keys."""
    by_ending = collections.defaultdict(list)
    for n, (keys, array) in enumerate(outputs):
        for start in range(len(keys) + 1):
            by_ending[keys[start:], array.shape, array.dtype].append(n)
    pairs: dict[int, int] = {}
    for n in sorted(range(len(inputs)), key=lambda n: -len(inputs[n].keys)):
        keys, array = inputs[n]
        # A scalar by itself may be a learning rate, and the output of its type the loss.
        if keys or array.shape or not structure.is_inexact(array):
            free = (m for m in by_ending[keys, array.shape, array.dtype] if m not in pairs)
            pairs |= dict(zip(free, [n], strict=False))
    return pairs


def watched(
    inputs: Sequence[Named], outputs: Sequence[Named], step: Jaxpr | None
) -> dict[int, bool]:
    """The outputs that must be finite, each with whether it may hold inf as its input does.

    A step that tests for NaN itself, and skips its update, may well log an infinite norm.
    """
    pairs = carried(inputs, outputs)
    state = [n for n in pairs if structure.is_inexact(outputs[n].array)]
    is_handled = step is not None and guard.handles_nan(step, state)
    floats = [n for n, output in enumerate(outputs) if structure.is_inexact(output.array)]
    return {
        n: n in pairs and bool(jnp.isinf(inputs[pairs[n]].array).any())
        for n in (state if is_handled else floats)
    }
