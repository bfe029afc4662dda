"""One leaf's gradient beside the measured slopes and their error budget."""

import dataclasses
import functools

import numpy as np

from jaxcheck._numerics.arrays import Flags, Floats, Indices, Table
from jaxcheck._numerics.budget import ErrorBudget
from jaxcheck._numerics.decide import faults, mismatches
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._verify.measure.directions import Directions

# About the share of a coordinate's scale that the treads of a staircase may have, and be unmeant.
FINE_TREADS = 3e-3


@dataclasses.dataclass(frozen=True)
class Comparison(Table):
    """Directions lie along the last axis. Index it to take the points' axis away."""

    directions: Directions
    analytic: Floats
    slopes: Slopes
    budget: ErrorBudget

    @property
    def by_coordinate(self) -> bool:
        return not self.directions.vectors

    @functools.cached_property
    def gaps(self) -> Floats:
        return abs(self.analytic - self.slopes.value)

    @functools.cached_property
    def mismatched(self) -> Flags:
        return mismatches(self.analytic, self.slopes, self.budget)

    @functools.cached_property
    def wrong(self) -> Flags:
        return faults(self.analytic, self.slopes, self.budget)

    @property
    def on_kink(self) -> Flags:
        return self.budget.kink > 0

    @property
    def has_outline(self) -> Flags:
        """Whether long steps give another slope than short ones, as precisely as on a smooth f."""
        slopes = self.slopes
        apart = np.fmax(*(np.abs(slopes.rival - x) for x in (slopes.value, slopes.own_piece)))
        return np.asarray(slopes.rival_error < FINE_TREADS * apart)

    def worst_first(self) -> Indices:
        """At one point, the directions from the one that best shows a fault."""
        gaps = np.nan_to_num(self.gaps)
        return np.lexsort((-gaps, self.on_kink, ~self.mismatched, ~self.wrong))
