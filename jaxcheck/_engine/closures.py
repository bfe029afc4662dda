"""Whether the arrays that a function closes over are still those that it was checked with."""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate.tracing import Trace
from jaxcheck._jaxpr import structure


class Closures:
    """The arrays of some traces. They are not copied, since they may be a whole model."""

    def __init__(self, traces: Iterable[Trace]) -> None:
        held = ((*trace.closure, *structure.constants(trace.pullback)) for trace in traces)
        self._arrays = {id(x): x for arrays in held for x in arrays}.values()
        self._states = list(map(_state, self._arrays))

    @property
    def have_changed(self) -> bool:
        return self._states != list(map(_state, self._arrays))


def _state(array: Any) -> bytes | bool:
    if isinstance(array, jax.Ref):
        array = np.asarray(array[...])
    if isinstance(array, jax.Array):  # It can only be donated.
        return array.is_deleted()
    return hashlib.blake2b(np.ravel(array).view(np.uint8).data).digest()
