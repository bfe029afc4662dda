"""Whether the arrays that a function closes over are still those that it was checked with."""

from collections.abc import Hashable
from typing import Any

import jax

from jaxcheck._evaluate.tracing import Trace
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.fingerprint import contents


class Closures:
    """The arrays of a trace, if there is one. They may be a whole model, so none is copied."""

    def __init__(self, trace: Trace | None) -> None:
        self._arrays = [*trace.closure, *structure.constants(trace.pullback)] if trace else []
        self._states = list(map(_state, self._arrays))

    @property
    def have_changed(self) -> bool:
        return self._states != list(map(_state, self._arrays))


def _state(array: Any) -> Hashable:
    if isinstance(array, jax.Ref):
        return hash(contents(array[...]))
    # A JAX array cannot be written to, but it can be donated.
    return array.is_deleted() if isinstance(array, jax.Array) else hash(contents(array))
