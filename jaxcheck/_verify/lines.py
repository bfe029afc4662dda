"""Lines through a point, along which slopes are measured."""

import dataclasses
from typing import Any

from jaxcheck._evaluate.program import Indices
from jaxcheck._inputs.trees import Floats


@dataclasses.dataclass(frozen=True)
class Lines:
    """Lines that each move the coordinates `start:stop` of one leaf.

    Attributes:
        direction: The speed of each coordinate, or None if each line is a single coordinate.
        scales: How far along each line it takes to change a coordinate by its own size.
        points: In a stack of points, the one through which each line goes.
    """

    leaf: int
    direction: Floats | None
    starts: Indices
    stops: Indices
    scales: Floats
    points: Indices | None = None

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> "Lines":
        parts = self.starts[rows], self.stops[rows], self.scales[rows]
        points = None if self.points is None else self.points[rows]
        return Lines(self.leaf, self.direction, *parts, points)

    @property
    def owners(self) -> tuple[Indices, ...]:
        """An index that takes, from what is known of each point, the entry for each line."""
        return () if self.points is None else (self.points,)
