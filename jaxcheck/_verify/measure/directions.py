"""The directions along which slopes are measured: single coordinates, or random vectors."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Joint
from jaxcheck._evaluate.reductions import picked, projected
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._numerics.arrays import MANY_VALUES, Floats, Indices, PerPoint, finite, norm
from jaxcheck._numerics.budget import RANDOM_WALK
from jaxcheck._numerics.draws import Purpose, hashed_weights, random_direction
from jaxcheck._verify import plan
from jaxcheck._verify.problem import Problem, remembered


@dataclasses.dataclass(frozen=True)
class Directions:
    """Directions in one leaf. The arrays share a shape: a row for each point, or any selection.

    Attributes:
        vectors: The speed of each coordinate, for each `number`. Empty for single coordinates.
            In the first pass each is a `Joint`, and `leaf` is one of its leaves.
        points: The point through which each goes.
        starts: With `stops`, the range of coordinates that move.
        scales: How far it takes to change a coordinate by its own size.
    """

    leaf: int
    vectors: Sequence[Any]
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

    @property
    def leaves(self) -> Iterable[int]:
        is_joint = isinstance(self.vectors, tuple) and isinstance(
            next(iter(self.vectors), 0), Joint
        )
        return self.vectors[0].parts if is_joint else [self.leaf]

    def along(self, gradient: Floats) -> Floats:
        """The slopes that a gradient claims."""
        if not self.vectors:
            return np.asarray(gradient[self.points, self.starts])
        return self._each(lambda vector: gradient @ vector)

    def read(self, values: Coordinates, leaf: int | None = None) -> Floats:
        """The same for a leaf, by default their own, which stays where it is if it can."""
        leaf = self.leaf if leaf is None else leaf
        if values.is_resident(leaf) and isinstance(self.vectors, _Drawn):
            return np.asarray(projected(values, leaf, self.vectors.keys)[0, self.numbers])
        if values.is_resident(leaf) and not self.vectors and self.starts.size < MANY_VALUES:
            return picked(values, leaf, self.starts.reshape(1, -1)).reshape(self.starts.shape)
        return self.along(values[leaf])

    def bound(self, errors: Floats) -> Floats:
        """How far errors of these sizes in the elements, of random signs, may move the slopes."""
        if not self.vectors:
            return self.along(errors)
        return RANDOM_WALK * self._each(lambda vector: norm(errors * vector))

    def _each(self, reduce: Callable[[Floats], PerPoint]) -> Floats:
        return np.asarray(np.stack(list(map(reduce, self.vectors)), -1)[self.points, self.numbers])


@dataclasses.dataclass(frozen=True, eq=False)
class _Drawn(Sequence[Floats]):
    """Vectors that are drawn from their keys whenever one is needed on the host."""

    keys: Any
    size: int

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, number: Any) -> Any:
        return hashed_weights(self.keys[number], np.arange(self.size, dtype=np.uint32))


def coordinates(problem: Problem, leaf: int, indices: Indices | None = None) -> Directions:
    """These coordinates of a leaf, the same at every point or a row for each; or all of them."""
    values, count = problem.points.values, problem.program.leaves[leaf].coordinates
    starts = np.atleast_2d(np.arange(count) if indices is None else indices)
    sizes = np.abs(finite(values[leaf] if indices is None else picked(values, leaf, starts)))
    return _grid(leaf, (), 0, starts, starts + 1, np.maximum(sizes, problem.scales[leaf][:, None]))


def along_vectors(problem: Problem, leaf: int, vectors: Sequence[Floats]) -> Directions:
    numbers, scales = np.arange(len(vectors)), problem.scales[leaf][:, None]
    return _grid(leaf, tuple(vectors), numbers, 0, vectors[0].size, scales)


def all_alike(problem: Problem, leaf: int) -> Directions:
    """The one move that keeps every tie within a leaf."""
    return along_vectors(problem, leaf, [np.ones(problem.program.leaves[leaf].coordinates)])


def at_random(problem: Problem, leaf: int, *, relative: bool = False) -> Directions:
    """Vectors that move all coordinates alike, or at one point, `relative` to their sizes."""
    rng, values = problem.rng(Purpose.DIRECTION, leaf), problem.points.values[leaf][0]
    count = plan.direction_count(problem.program)
    vectors = [random_direction(rng, values.size) for _ in range(count)]
    if relative:
        sizes = np.where(finite(values) != 0, np.abs(values) / problem.scales[leaf], 1)
        vectors = [vector * sizes for vector in vectors]
    return along_vectors(problem, leaf, vectors)


@remembered
def joint_keys(problem: Problem, leaf: int) -> Any:
    return plan.joint_keys(problem.program, problem.options, leaf)


def joint(problem: Problem, weights: Mapping[int, float]) -> Directions:
    """At one point, a list of directions through these leaves together."""
    vectors = tuple(
        Joint({n: (weight, joint_keys(problem, n)[number]) for n, weight in weights.items()})
        for number in range(plan.joint_count(problem.program))
    )
    return _grid(min(weights), vectors, np.arange(len(vectors)), 0, 1, np.ones((1, 1)))[0]


def as_in_joint(problem: Problem, leaf: int) -> Directions:
    """One leaf's parts of those directions."""
    drawn = _Drawn(joint_keys(problem, leaf), problem.program.leaves[leaf].coordinates)
    return _grid(leaf, drawn, np.arange(len(drawn)), 0, drawn.size, problem.scales[leaf][:, None])


def planned(problem: Problem, leaf: int) -> Directions:
    """Every coordinate of the leaf, or a few random vectors if that would cost too much."""
    by_coordinate = plan.methods_of(problem)[leaf] == "coordinates"
    return coordinates(problem, leaf) if by_coordinate else at_random(problem, leaf)


def _grid(leaf: int, vectors: Sequence[Any], *arrays: Any) -> Directions:
    points = np.arange(len(arrays[-1]))[:, None]
    return Directions(leaf, vectors, *np.broadcast_arrays(points, *arrays))
