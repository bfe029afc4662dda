"""What was learned about one leaf: a verdict at each point, and the evidence for it."""

import copy
import dataclasses
import enum
from typing import Any

import numpy as np

from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics.arrays import Flags, Floats, Indices, Table
from jaxcheck._numerics.decide import Rank
from jaxcheck._report import VERDICTS, Verdict
from jaxcheck._verify.comparison import Comparison
from jaxcheck._verify.pointer import Lead
from jaxcheck._verify.problem import Problem


class Reason(enum.Enum):
    """What there is to say beyond the verdict. The words are in `_explain`."""

    NONE = enum.auto()
    VALUE_NOT_FINITE = enum.auto()
    GRADIENT_NOT_FINITE = enum.auto()
    FINITE_BY_ROUNDING = enum.auto()
    ERRATIC = enum.auto()
    BESIDE_KINK = enum.auto()
    KINK_UNJUDGED = enum.auto()
    OTHER_BRANCH = enum.auto()
    NOT_LINEAR = enum.auto()
    MISCOMPILED = enum.auto()
    NATIVE_ERROR = enum.auto()
    LOOSE_SOLVER = enum.auto()
    UNCONVERGED_ADJOINT = enum.auto()
    UNMEASURED_SOLVER = enum.auto()
    FLAT_WINDOW = enum.auto()


@dataclasses.dataclass(frozen=True)
class Outcome(Table):
    """Each array has an entry for each point.

    Attributes:
        is_zero: Whether the gradient vanishes, so that relative errors mean nothing.
        agrees: Whether every gap is within its budget.
        error_bar: The largest of the differences.
        variation: The largest change of the function that the steps saw.
        gap: The largest absolute error, times the `reach` of its element.
        error: The largest relative error.
        excess: The share of the gradient that rounding costs, where that is too much.
        native_error: The norm of the native gradient's error, over that of the wide gradient.
    """

    ranks: Indices
    is_zero: Flags
    agrees: Flags
    error_bar: Floats
    variation: Floats
    gap: Floats
    error: Floats
    excess: Floats
    native_error: Floats

    @classmethod
    def of(cls, ranks: Indices, **known: Any) -> "Outcome":
        defaults = {field.name: np.nan for field in dataclasses.fields(cls)[1:]}
        fields = defaults | {"is_zero": False, "agrees": False} | known
        return cls(ranks, **{name: np.full(ranks.shape, x) for name, x in fields.items()})


@dataclasses.dataclass(frozen=True)
class Finding:
    """With many points, only `outcome` and `stops` speak for them all.

    Attributes:
        problem: Where it was learned; for a fault beside a kink, a nearby point.
        elements: Single coordinates that were examined: all of them, or those that a search found.
        stops: The calls of `stop_gradient` that were frozen to reach the verdict.
        lead: What the pointer found, if anything.
        resolution: That of the first pass, if the leaf was judged there.
    """

    leaf: int
    problem: Problem
    outcome: Outcome
    comparison: Comparison | None = None
    elements: Comparison | None = None
    reason: Reason = Reason.NONE
    stops: frozenset[Place] = frozenset()
    lead: Lead | None = None
    resolution: float | None = None

    @classmethod
    def unmeasured(cls, problem: Problem, leaf: int, rank: Rank, reason: Reason) -> "Finding":
        return cls(leaf, problem, Outcome.of(np.full(len(problem), rank)), reason=reason)

    @property
    def ranks(self) -> Indices:
        return self.outcome.ranks

    @property
    def verdict(self) -> Verdict:
        return VERDICTS[int(self.ranks.min())]

    @property
    def shows_native(self) -> bool:
        """Whether the verdict is about the native gradient, not the wide one."""
        return self.reason in (Reason.MISCOMPILED, Reason.NATIVE_ERROR) or self.blames_solver

    @property
    def blames_solver(self) -> bool:
        return self.reason in (Reason.LOOSE_SOLVER, Reason.UNCONVERGED_ADJOINT)

    def having(self, **changes: Any) -> "Finding":
        return dataclasses.replace(self, outcome=dataclasses.replace(self.outcome, **changes))

    def ruled(self, among: Any, rank: Rank, reason: Reason | None = None) -> "Finding":
        """Give this verdict to some points, as flags or as rows."""
        ranks = self.ranks.copy()
        ranks[among] = rank
        reason = reason if reason and ranks[among].size else self.reason
        return dataclasses.replace(self.having(ranks=ranks), reason=reason)

    def adopting(self, rows: Indices, other: "Finding", among: Any = slice(None)) -> "Finding":
        """Take the finding of `other`, which is for these rows, at some of them."""
        if len(rows := rows[among]) in (0, len(self.ranks)):
            return other if len(rows) else self
        outcome = copy.deepcopy(self.outcome)
        outcome[rows] = other.outcome[among]
        return dataclasses.replace(self, outcome=outcome, stops=self.stops | other.stops)

    @property
    def evidence(self) -> Comparison:
        """The comparison that best shows a mismatch: of elements, if any was found wrong."""
        has_element = self.elements is not None and self.elements.wrong.any()
        comparison = self.elements if has_element else self.comparison
        assert comparison is not None
        return comparison

    def worst(self) -> Comparison:
        """At one point, the one direction that best shows a mismatch, as a list of one."""
        now = self.evidence[0]
        return now[now.worst_first()[:1]]
