"""The directions along which slopes are measured: single coordinates, or random vectors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Floats, Indices, PerPoint, finite, norm
from jaxcheck._numerics.budget import RANDOM_WALK
from jaxcheck._numerics.draws import Purpose, random_direction
from jaxcheck._verify import plan
from jaxcheck._verify.problem import Problem


@dataclasses.dataclass(frozen=True)
class Directions:
    """Directions in one leaf. The arrays share a shape: a row for each point, or any selection.

    Attributes:
        vectors: The speed of each coordinate, for each `number`. Empty for single coordinates.
        points: The point through which each goes.
        starts: With `stops`, the range of coordinates that move.
        scales: How far it takes to change a coordinate by its own size.
    """

    leaf: int
    vectors: tuple[Floats, ...]
    points: Indices
    numbers: Indices
    starts: Indices
    stops: Indices
    scales: Floats

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> "Directions":
        arrays = self.points, self.numbers, self.starts, self.stops, self.scales
        return Directions(self.leaf, self.vectors, *(array[rows] for array in arrays))

    def along(self, gradient: Floats) -> Floats:
        """The slopes that a gradient claims."""
        if not self.vectors:
            return np.asarray(gradient[self.points, self.starts])
        return self._each(lambda vector: gradient @ vector)

    def bound(self, errors: Floats) -> Floats:
        """How far errors of these sizes in the elements, of random signs, may move the slopes."""
        if not self.vectors:
            return self.along(errors)
        return RANDOM_WALK * self._each(lambda vector: norm(errors * vector))

    def _each(self, reduce: Callable[[Floats], PerPoint]) -> Floats:
        return np.asarray(np.stack(list(map(reduce, self.vectors)), -1)[self.points, self.numbers])


def coordinates(problem: Problem, leaf: int, indices: Indices | None = None) -> Directions:
    """These coordinates of a leaf, or all of them."""
    values = problem.points.values[leaf]
    starts = np.arange(values.shape[1]) if indices is None else indices
    sizes = np.abs(finite(values[:, starts]))
    return _grid(leaf, (), 0, starts, starts + 1, np.maximum(sizes, problem.scales[leaf][:, None]))


def along_vectors(problem: Problem, leaf: int, vectors: Sequence[Floats]) -> Directions:
    numbers, scales = np.arange(len(vectors)), problem.scales[leaf][:, None]
    return _grid(leaf, tuple(vectors), numbers, 0, vectors[0].size, scales)


def at_random(problem: Problem, leaf: int, *, relative: bool = False) -> Directions:
    """Vectors that move all coordinates alike, or at one point, `relative` to their sizes."""
    rng, values = problem.rng(Purpose.DIRECTION, leaf), problem.points.values[leaf][0]
    count = plan.direction_count(problem.program)
    vectors = [random_direction(rng, values.size) for _ in range(count)]
    if relative:
        sizes = np.where(finite(values) != 0, np.abs(values) / problem.scales[leaf], 1)
        vectors = [vector * sizes for vector in vectors]
    return along_vectors(problem, leaf, vectors)


def planned(problem: Problem, leaf: int) -> Directions:
    """Every coordinate of the leaf, or a few random vectors if that would cost too much."""
    by_coordinate = plan.methods_of(problem)[leaf] == "coordinates"
    return coordinates(problem, leaf) if by_coordinate else at_random(problem, leaf)


def _grid(leaf: int, vectors: tuple[Floats, ...], *arrays: Any) -> Directions:
    points = np.arange(len(arrays[-1]))[:, None]
    return Directions(leaf, vectors, *np.broadcast_arrays(points, *arrays))
