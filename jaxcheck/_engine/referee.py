"""What settles a comparison of two implementations: the differences of each, and the ruling."""

import dataclasses
import functools

from jaxcheck._explain import messages
from jaxcheck._numerics.arrays import PerPoint
from jaxcheck._report import LeafReport, Verdict
from jaxcheck._verify.driver import Examination, examine
from jaxcheck._verify.measure.finding import Finding
from jaxcheck._verify.problem import Problem, variation

# A result that cancels to zero is left with this share of the size of its terms, in float64.
CANCELLED = 1e-13


class Checks:
    """Each side against its own differences. That is costly, so it is done only when asked."""

    def __init__(self, ours: Problem, theirs: Problem, *, have_same_values: bool) -> None:
        self._ours, self._theirs = ours, theirs
        self.is_foreign = not theirs.program.derivative.is_autodiff
        # Differences of a foreign model take hours, and add nothing if the values already differ.
        self.can_check_theirs = have_same_values or not self.is_foreign

    @functools.cached_property
    def own(self) -> Examination:
        return examine(self._ours)

    @functools.cached_property
    def other(self) -> Examination:
        return examine(self._theirs)


def terms(problem: Problem, n: int) -> PerPoint:
    return variation(problem, problem.program.paths[n].outputs) / problem.scales[n]


def ruled(report: LeafReport, verdict: Verdict, words: str) -> LeafReport:
    return dataclasses.replace(report, verdict=verdict, explanation=words)


def words(finding: Finding) -> str:
    return messages.explanation(finding, [], along_directions=False)
