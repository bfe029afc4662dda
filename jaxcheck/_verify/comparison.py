"""One leaf's gradient beside the measured slopes."""

import dataclasses

import numpy as np

from jaxcheck._evaluate.program import Indices
from jaxcheck._inputs.trees import Floats
from jaxcheck._numerics.arrays import PerPoint, norm, peak
from jaxcheck._numerics.richardson import Flags
from jaxcheck._verify.differences import Recipe, Slopes
from jaxcheck._verify.lines import Lines
from jaxcheck._verify.problem import Site

# Errors of independent sign add up along a direction like a random walk, to within this factor.
RANDOM_WALK = 3
# An error bar is itself an estimate. A gap of this many is proof, and of this many, gross.
PROOF, GROSS_ERROR_BARS = 3, 100


@dataclasses.dataclass
class Survey:
    """A gradient and the measured slopes, on the same lines. They lie along the last axis.

    Attributes:
        recipe: A step that suits the directions. None if there is no time to look any closer.
    """

    lines: list[Lines]
    analytic: Floats
    slopes: Slopes
    tolerance: Floats
    slack: Floats
    recipe: Recipe | None = None

    @classmethod
    def of(cls, site: Site, lines: list[Lines], slopes: Slopes) -> "Survey":
        analytic = _along(lines, site.wide.gradients[lines[0].leaf])
        return cls(lines, analytic, slopes, np.zeros_like(analytic), np.zeros_like(analytic))

    @property
    def leaf(self) -> int:
        return self.lines[0].leaf

    @property
    def gaps(self) -> Floats:
        return np.abs(self.analytic - self.slopes.value)

    @property
    def allowed(self) -> Floats:
        return np.maximum(self.tolerance, self.slack) + self.slopes.error

    @property
    def mismatched(self) -> Flags:
        return (self.gaps > self.allowed) & ~self.slopes.kink

    @property
    def gross(self) -> Flags:
        """Mismatches that no likely flaw in the error bar would explain."""
        return self.mismatched & (self.gaps > self.allowed + GROSS_ERROR_BARS * self.slopes.error)

    @property
    def doubtful(self) -> Flags:
        """Lines where the gradient may be right after all, whatever the best estimate says."""
        margin = self.tolerance + self.slopes.rival_error
        fits_rival = np.abs(self.analytic - self.slopes.rival) <= margin
        return fits_rival | (self.gaps <= self.allowed + self.slopes.doubt)

    @property
    def wrong(self) -> Flags:
        return self.mismatched & ~self.doubtful

    @property
    def scale(self) -> PerPoint:
        """The largest slope that stands clear of its error bar."""
        value, error = self.slopes.value, self.slopes.error
        return peak(np.where(np.abs(value) > error, value, 0))

    @property
    def by_coordinate(self) -> bool:
        return self.lines[0].direction is None

    def along(self, gradient: Floats) -> Floats:
        """The slopes that a gradient claims for these lines."""
        return _along(self.lines, gradient)

    def spread(self, errors: Floats) -> Floats:
        """How far errors of these sizes and of random signs may add up along each direction."""
        return np.stack([RANDOM_WALK * norm(errors * d) for d in _directions(self.lines)], -1)

    def project(self, bounds: Floats) -> Floats:
        """Turn bounds on the error of each coordinate into bounds along the lines."""
        return self.along(bounds) if self.by_coordinate else self.spread(bounds)

    def line(self, row: int) -> Lines:
        return self.lines[row] if len(self.lines) > 1 else self.lines[0][[row]]

    def worst_first(self, among: Flags | None = None) -> Indices:
        rows = np.arange(len(self.analytic)) if among is None else np.flatnonzero(among)
        gaps, mismatched = np.nan_to_num(self.gaps[rows]), self.mismatched[rows]
        return rows[np.lexsort((-gaps, self.slopes.kink[rows], ~mismatched))]


def _along(lines: list[Lines], gradient: Floats) -> Floats:
    if lines[0].direction is None:
        return np.asarray(gradient[..., lines[0].starts])
    return np.stack([gradient @ direction for direction in _directions(lines)], -1)


def _directions(lines: list[Lines]) -> list[Floats]:
    return [line.direction for line in lines if line.direction is not None]
