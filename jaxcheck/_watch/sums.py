"""Sums over each leaf, in the widest dtype.

They are taken one after another, to save memory. They are matrix products where they can be,
since a reduction costs time even on the steps that skip the check: see `idle`.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import widened
from jaxcheck._watch.idle import afresh

Arrays: TypeAlias = list[Value]

# Padding an array to this many elements takes microseconds, and only on steps that are checked.
SMALL = 4096


def sums(*terms: Callable[[], Arrays]) -> Value:
    """A row for each function, with the sum of each array that it returns.

    They are called inside a loop, so that the arrays of only one row exist at a time.
    """

    def row(number: Value) -> Value:
        choices = zip(*(term() for term in terms), strict=True)
        return _totals([lax.select_n(number, *arrays) for arrays in choices])

    return lax.map(afresh(row), np.arange(len(terms), dtype=np.int32))


def products(first: Arrays, second: Arrays) -> Arrays:
    return [widened(a) * widened(b) for a, b in zip(first, second, strict=True)]


def squares(arrays: Arrays) -> Arrays:
    return products(arrays, arrays)


def squared_gaps(first: Arrays, second: Arrays) -> Arrays:
    return squares([widened(a) - widened(b) for a, b in zip(first, second, strict=True)])


def _totals(arrays: Arrays) -> Value:
    """The sum of each array. Small ones are padded and summed together."""
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in arrays):
        return jnp.stack([jnp.sum(x) for x in arrays])
    rows = [_shrunk(x).ravel() for x in arrays]
    width = max(row.size for row in rows)
    padded = [lax.pad(row, 0.0, [(0, width - row.size, 0)]) for row in rows]
    return _along_last_axis(jnp.stack(padded))


def _shrunk(array: Value) -> Value:
    while array.size > SMALL:
        array = _along_last_axis(array)
    return array


def _along_last_axis(array: Value) -> Value:
    return jnp.dot(array, jnp.ones(array.shape[-1]), precision=lax.Precision.HIGHEST)
