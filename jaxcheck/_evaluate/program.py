"""What the engine needs from a function, however it is evaluated."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate.derivative import Derivative
from jaxcheck._evaluate.devices import to_host
from jaxcheck._inputs.arguments import Point
from jaxcheck._inputs.trees import Floats, Leaf
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import PerPoint

Arrays: TypeAlias = list[NDArray[Any]]
Indices: TypeAlias = NDArray[np.int64]
# The starts, the stops and the steps.
Moves: TypeAlias = tuple[Indices, Indices, Floats]
FLOAT64 = np.dtype(np.float64)


class ReplayError(Exception):
    """A traced function could not be compiled or run, so it must be evaluated eagerly."""


class OutOfMemory(ReplayError):
    """The same, for want of memory, so that a smaller batch may succeed."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """The coarsest dtype that limits each of the three gradients.

    Attributes:
        native: Of the gradient as the user computes it.
        formula: Of operations in the gradient that could not be widened.
        literals: Of rounded constants that the function and its gradient do not share.
        reference: For each leaf, of operations in the function that could not be widened.
        rule_literals: Of rounded constants in functions that have a custom rule.
        has_series: Whether values come from series that are only as exact as `native`.
        iterative: Leaves whose effect is only as exact as a solver's stopping test.
        matmuls: Of float32 matmuls, which a GPU or TPU rounds further unless told not to.
    """

    native: np.dtype[Any]
    formula: np.dtype[Any]
    literals: np.dtype[Any]
    reference: tuple[np.dtype[Any], ...]
    rule_literals: np.dtype[Any] = FLOAT64
    has_series: bool = False
    iterative: frozenset[int] = frozenset()
    matmuls: np.dtype[Any] = FLOAT64

    @property
    def native_unit(self) -> float:
        """The largest relative error of one operation in the user's own run."""
        return max(epsilon(self.native), epsilon(self.matmuls))


def coarsest(dtypes: Any) -> np.dtype[Any]:
    """The real dtype with the least precision among these; float64 if there are none."""
    dtype = np.dtype(max([FLOAT64, *dtypes], key=epsilon))
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


@dataclasses.dataclass(frozen=True)
class Pullback:
    """The outputs at a point, and the gradient of their weighted sum as flat coordinates."""

    outputs: Arrays
    gradients: list[Floats]


class Probe(Protocol):
    """Evaluates the function around one point.

    Attributes:
        bases: The outputs at the point itself, once a plain run has given them.
    """

    bases: Arrays

    def changes(
        self, leaf: int, direction: Floats | None, moves: Moves, *, plainly: bool = False
    ) -> tuple[Floats, Floats]:
        """Move the coordinates `start:stop` of a leaf by `step * direction`, once for each move.

        Args:
            plainly: Whether to run the whole function, with no shortcut.

        Returns:
            How much the weighted sum of the outputs changed, and the weighted size of the
            outputs that changed at all, which sets the rounding error of the first.
        """


class Program(abc.ABC):
    """A function and its gradient, ready to be evaluated at any point.

    Attributes:
        seconds: A rough, repeatable estimate of the time of one evaluation.
        is_large: Whether one evaluation is enough to keep the device busy.
        is_elementwise: Whether each element of a leaf is known to move one element of an output.
        unused: Leaves on which no output can depend.
        rule_free: Leaves whose gradient is known to come from JAX's own rules alone.
    """

    derivative: Derivative
    leaves: list[Leaf]
    outputs: list[Leaf]
    precision: Precision
    seconds: float
    notes: list[str]
    is_traced: bool = False
    is_large: bool = False
    is_elementwise: bool = False
    unused: frozenset[int] = frozenset()
    rule_free: frozenset[int] = frozenset()

    @abc.abstractmethod
    def native(self, point: Point, cotangent: Arrays) -> Pullback:
        """The gradient that the user would train with."""

    @abc.abstractmethod
    def wide(self, point: Point, cotangent: Arrays) -> Pullback:
        """The same formula, with as little rounding as possible."""

    @abc.abstractmethod
    def probe(self, point: Point, cotangent: Arrays, evaluations: Sequence[int]) -> Probe:
        """Prepare for about this many evaluations in each leaf."""

    def plain(self, point: Point, cotangent: Arrays) -> Pullback:
        """The native gradient, with as little help from the compiler as possible."""
        return self.native(point, cotangent)

    def compiled_alone(self, point: Point) -> Arrays | None:
        """The outputs as `jax.jit(f)` gives them, where there is reason to doubt those."""
        return None

    def dithered_gradients(
        self, point: Point, cotangent: Arrays, *, constants: bool = True
    ) -> Iterator[Pullback]:
        """The wide gradient under other roundings of its results, and perhaps of its constants."""
        return iter(())

    def dithered_outputs(self, point: Point) -> list[Arrays]:
        """The wide outputs under several different roundings, if those can be had."""
        return []

    def more_cautious(self) -> "Program | None":
        """A slower or blunter way to evaluate the same function, if there is one."""
        return None


def weighted_sum(cotangent: Arrays, outputs: Arrays, points: tuple[int, ...] = ()) -> PerPoint:
    """JAX pairs a cotangent with an output without conjugating either."""
    pairs = zip(cotangent, outputs, strict=True)
    return sum(np.reshape(c * y, (*points, -1)).sum(-1).real for c, y in pairs)


def weighted_size(cotangent: Arrays, outputs: Arrays, points: tuple[int, ...] = ()) -> PerPoint:
    return weighted_sum(list(map(np.abs, cotangent)), list(map(np.abs, outputs)), points)


def as_wide(arrays: Sequence[Any]) -> Arrays:
    """Copies on the host: a float64 JAX array decays to float32 outside `enable_x64`."""
    return [to_host(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64) for x in arrays]
