"""Which rows of a batch make a step's result not finite, found by putting others in their place."""

import collections
import math
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np

from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Indices
from jaxcheck._render import text

# The rows that are tried as a harmless one, and the most that are named.
MOST_FILLERS, MOST_ROWS = 4, 8


def note(
    is_finite: Callable[..., Value],
    inputs: Sequence[Value],
    names: list[str],
    state: Collection[int],
) -> str:
    """A sentence on the rows, or nothing if no harmless row is found."""
    shape, batch = _batch(inputs, state)
    if (count := math.prod(shape)) < 2:
        return ""
    rows = {n: to_host(inputs[n]).reshape(count, -1) for n in batch}

    def works_without(replaced: Indices, filler: int) -> bool:
        order = np.arange(count)
        order[replaced] = filler
        given = {n: _like(inputs[n], x[order]) for n, x in rows.items()}
        return bool(is_finite(*(dict(enumerate(inputs)) | given).values()))

    everything = np.arange(count)
    fillers = np.unique(np.linspace(0, count - 1, MOST_FILLERS).astype(int)).tolist()
    filler = next((n for n in fillers if works_without(everything, n)), None)
    found = np.zeros(0, int)
    # Each round finds the first row at which, with the rows before it, the step fails.
    while filler is not None and not works_without(found, filler):
        if found.size == MOST_ROWS:
            return f"{_rows(found, shape, [names[n] for n in batch])} cause it, and so do others."
        low, high = found.max(initial=-1) + 1, count
        while high - low > 1:
            middle = (low + high) // 2
            is_harmless = works_without(np.union1d(found, everything[middle:]), filler)
            low, high = (middle, high) if is_harmless else (low, middle)
        found = np.append(found, low)
    if not found.size:
        return ""
    verb, pronoun = ("causes", "it") if found.size == 1 else ("cause", "them")
    return (
        f"{_rows(found, shape, [names[n] for n in batch])} {verb} it. With another row of the "
        f"batch in place of {pronoun}, the result is finite."
    )


def _batch(inputs: Sequence[Value], state: Collection[int]) -> tuple[tuple[int, ...], list[int]]:
    """The leading axes over the rows, and the inputs that have them.

    Under `pmap` the state has an axis over the devices, and the rows have two.
    """
    firsts = {inputs[n].shape[:1] for n in state}
    is_mapped = len(firsts) == 1 and len(state) > 1
    others = [n for n, x in enumerate(inputs) if n not in state and not structure.is_key(x)]
    for depth in (2, 1) if is_mapped else (1,):
        sizes = collections.Counter[tuple[int, ...]]()
        for n in others:
            if inputs[n].ndim >= depth and (depth == 1 or inputs[n].shape[:1] in firsts):
                sizes[inputs[n].shape[:depth]] += inputs[n].size
        for shape, _ in sizes.most_common(1):
            return shape, [n for n in others if inputs[n].shape[:depth] == shape]
    return (), []


def _like(array: Value, values: Value) -> Value:
    values = values.reshape(array.shape)
    return jax.device_put(values, array.sharding) if getattr(array, "committed", False) else values


def _rows(found: Indices, shape: tuple[int, ...], names: list[str]) -> str:
    indices = (tuple(map(int, np.unravel_index(n, shape))) for n in found)
    listed = ", ".join(text.subscript(x) if x[1:] else str(x[0]) for x in indices)
    return f"Row{'s' * (found.size > 1)} {listed} of {text.listed(names, 3)}"
