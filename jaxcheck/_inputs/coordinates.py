"""One array for each leaf, which comes to the host only if it has to."""

import abc
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import hardware, memory
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Floats, Indices


class Unstored(abc.ABC):
    """A resident leaf in float64 that is computed only when it is needed whole.

    Attributes:
        like: The user's own leaf, which has its shape and its sharding.
    """

    like: Value

    @abc.abstractmethod
    def whole(self) -> Value: ...


class Coordinates(Sequence[Floats]):
    """Indexed by a leaf, it gives flat float64 coordinates with a first axis over the points.

    At a single point a real leaf may be resident: a JAX array in its own shape and dtype, on its
    own devices, or `Unstored`. Indexing copies that leaf to the host, which
    `_evaluate.reductions` avoids.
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
            # What needs one leaf on the host soon needs them all.
            memory.require_to_gather(sum(self.like(n).size for n in range(len(self))))
            array = self._widened[leaf] if leaf in self._widened else self.array(leaf)
            self._fetched[leaf] = to_host(array, np.float64).reshape(1, -1)
        return self._fetched[leaf]

    @property
    def points(self) -> int:
        return 1 if self.is_resident(0) else len(self.stored[0])

    @functools.cached_property
    def is_sharded(self) -> bool:
        return any(is_sharded(self.like(n)) for n in range(len(self)))

    @property
    def is_as_given(self) -> bool:
        return not any(isinstance(x, Unstored) for x in self.stored)

    def is_resident(self, leaf: int) -> bool:
        return not isinstance(self.stored[leaf], np.ndarray)

    def like(self, leaf: int) -> Value:
        """An array with the leaf's shape and sharding."""
        return x.like if isinstance(x := self.stored[leaf], Unstored) else x

    def array(self, leaf: int) -> Value:
        """The leaf, where it is."""
        return x.whole() if isinstance(x := self.stored[leaf], Unstored) else x

    def widened(self, leaf: int) -> Value:
        """A resident leaf in the widest dtype, on its devices."""
        if leaf not in self._widened:
            with hardware.widely():
                self._widened[leaf] = self.array(leaf).astype(float)
        return self._widened[leaf]


@dataclasses.dataclass(eq=False)
class Reading:
    """What is kept of each wide gradient of a model that is too large to store them.

    Attributes:
        keys: For each leaf, those of the directions along which its slopes are kept.
        rows: The rows of some leaves that are kept whole.
        other: Gives the native gradient from which the distance is kept, for as long as it lives.
    """

    keys: Sequence[Any]
    rows: dict[int, Indices] = dataclasses.field(default_factory=dict)
    other: Callable[[], Coordinates | None] = lambda: None

    def compare_with(self, gradients: Coordinates) -> None:
        self.other = weakref.ref(gradients)


def is_sharded(array: Any) -> bool:
    """Whether no one device holds the whole of it."""
    return isinstance(array, jax.Array) and not array.is_fully_replicated
