"""One array for each leaf, which comes to the host only if it has to."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Floats


class Coordinates(Sequence[Floats]):
    """Indexed by a leaf, it gives flat float64 coordinates with a first axis over the points.

    At a single point a real leaf may be resident: a JAX array in its own shape and dtype, on its
    own devices. Indexing copies that leaf to the host, which `_evaluate.reductions` avoids.
    """

    def __init__(self, stored: Iterable[Any]) -> None:
        self.stored = tuple(stored)
        self._widened: dict[int, Value] = {}
        self._fetched: dict[int, Floats] = {}

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[Floats]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, leaf: int) -> Floats:  # type: ignore[override]
        if not self.is_resident(leaf):
            return np.asarray(self.stored[leaf])
        if leaf not in self._fetched:
            array = self._widened.get(leaf, self.stored[leaf])
            self._fetched[leaf] = to_host(array, np.float64).reshape(1, -1)
        return self._fetched[leaf]

    @property
    def points(self) -> int:
        return 1 if self.is_resident(0) else len(self.stored[0])

    @property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.stored))

    def is_resident(self, leaf: int) -> bool:
        return not isinstance(self.stored[leaf], np.ndarray)

    def widened(self, leaf: int) -> Value:
        """A resident leaf in float64, on its devices."""
        if leaf not in self._widened:
            with jax.enable_x64(True):
                self._widened[leaf] = self.stored[leaf].astype(np.float64)
        return self._widened[leaf]


def is_sharded(array: Any) -> bool:
    """Whether no one device holds the whole of it."""
    return isinstance(array, jax.Array) and not array.is_fully_replicated
