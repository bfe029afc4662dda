"""What every hypothesis is given, and what it hands back."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._numerics.arrays import Flags, Indices
from jaxcheck._numerics.decide import Rank
from jaxcheck._verify.measure.finding import Finding
from jaxcheck._verify.problem import Problem


class Trial(NamedTuple):
    """A finding that is put forward for some of the points.

    Attributes:
        is_within_cap: For each of those, whether the hypothesis can explain that much.
    """

    rows: Indices
    finding: Finding
    is_within_cap: Any = True


@dataclasses.dataclass
class Inquiry:
    """One hypothesis at work on one leaf.

    Attributes:
        finding: What stands so far. Only the driver changes it.
        judge: Judges a stand-in for the problem, with the hypotheses that come earlier.
    """

    problem: Problem
    finding: Finding
    judge: Callable[[Problem], Finding]
    notes: list[str]

    def rows(self, *ranks: Rank, among: Flags | bool = True) -> Indices:
        """The points that now have one of these verdicts."""
        return np.flatnonzero(np.isin(self.finding.ranks, ranks) & among)


Trials = Callable[[Inquiry], Iterator[Trial]]


class Hypothesis(NamedTuple):
    """Its experiments, and for each verdict that it applies to, those it may turn that into."""

    trials: Trials
    turns: Mapping[Rank, Collection[Rank]]
