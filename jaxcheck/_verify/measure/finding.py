"""What was learned about one leaf: a verdict at each point, and the evidence for it."""

import copy
import dataclasses
import enum
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Variant
from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics.arrays import Flags, Floats, Indices, Table
from jaxcheck._report import VERDICTS, Verdict
from jaxcheck._verify.kernels.alone import KernelFinding
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.pointer import Lead
from jaxcheck._verify.problem import Problem


class Reason(enum.Enum):
    """What there is to say beyond the verdict. The words are in `_explain`."""

    NONE = enum.auto()
    VALUE_NOT_FINITE = enum.auto()
    GRADIENT_NOT_FINITE = enum.auto()
    FINITE_BY_ROUNDING = enum.auto()
    ERRATIC = enum.auto()
    CUT_OFF = enum.auto()
    BESIDE_KINK = enum.auto()
    KINK_UNJUDGED = enum.auto()
    NO_MIXTURE = enum.auto()
    UNMET_ORDER = enum.auto()
    FAULTY_AT_TIE = enum.auto()
    UNUSUAL_SHARES = enum.auto()
    OTHER_BRANCH = enum.auto()
    NOT_LINEAR = enum.auto()
    MISCOMPILED = enum.auto()
    NATIVE_ERROR = enum.auto()
    LOOSE_SOLVER = enum.auto()
    UNCONVERGED_ADJOINT = enum.auto()
    UNMEASURED_SOLVER = enum.auto()
    FLAT_WINDOW = enum.auto()
    HIDDEN_WINDOW = enum.auto()
    FINE_TEETH = enum.auto()
    TIE = enum.auto()
    BROKEN_BY_WIDENING = enum.auto()
    CHECKPOINT = enum.auto()
    ILL_CONDITIONED = enum.auto()
    ANOTHER_FUNCTION = enum.auto()
    RIVAL = enum.auto()
    REPLICAS = enum.auto()
    STATE = enum.auto()
    KERNEL = enum.auto()
    NOT_SEPARABLE = enum.auto()
    RACE = enum.auto()
    PARALLEL_STEPS = enum.auto()
    UNSEEN_SLOPE = enum.auto()
    UNCONFIRMED = enum.auto()
    NOISY = enum.auto()
    NO_ROOM = enum.auto()


class Excuse(enum.Enum):
    """The exceptions that the gate may make."""

    TIE, NEAR_KINK, CANCELLING = range(3)


@dataclasses.dataclass(frozen=True)
class Outcome(Table):
    """Each array has an entry for each point.

    Attributes:
        is_zero: Whether the gradient vanishes, so that relative errors mean nothing.
        is_faint: Whether such a gradient is only too small to measure, and has digits of its own.
        is_denied: Whether it is a rule's zero, where JAX's own rules find a slope.
        is_sharp: Whether it has a slope, and differences as precise as float64's must be.
        agrees: Whether every gap is within its budget.
        is_blurred: Whether it failed by no more than kinks that the steps crossed could cause.
        error_bar: The largest of the differences.
        variation: The largest change of the function that the steps saw.
        gap: The largest absolute error, times the `reach` of its element.
        error: The largest relative error.
        excess: The share of the gradient that rounding costs, where that is too much.
        native_error: The norm of the native gradient's error, over that of the wide gradient.
        drift: Where solvers were run on, how far that moved f and its slope, as a share; else NaN.
    """

    ranks: Indices
    is_zero: Flags
    is_faint: Flags
    is_denied: Flags
    is_sharp: Flags
    agrees: Flags
    is_blurred: Flags
    error_bar: Floats
    variation: Floats
    gap: Floats
    error: Floats
    excess: Floats
    native_error: Floats
    drift: Floats

    @classmethod
    def of(cls, ranks: Indices, **known: Any) -> "Outcome":
        defaults = {field.name: np.nan for field in dataclasses.fields(cls)[1:]}
        flags = {name: False for name in defaults if name.startswith("is_") or name == "agrees"}
        fields = defaults | flags | known
        return cls(ranks, **{name: np.full(ranks.shape, x) for name, x in fields.items()})


@dataclasses.dataclass(frozen=True)
class Finding:
    """With many points, only `outcome`, `stops` and `converged` speak for them all.

    Attributes:
        problem: Where it was learned; for a fault beside a kink, a nearby point.
        elements: Single coordinates that were examined: all of them, or those that a search found.
        stops: The calls of `stop_gradient` that were frozen to reach the verdict.
        lead: What the pointer found, if anything.
        resolution: That of the first pass, if the leaf was judged there.
        converged: How the solvers were run on, at the points that have a `drift`.
        along_tie: The slope that the gradient claims along a move that keeps a tie, and f's own.
        guards: Those that were found to open a narrow window.
        excuses: The exceptions that the gate made.
        kernels: What was found of the closed kernels on the leaf's way, each alone.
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
    converged: Variant | None = None
    along_tie: tuple[float, float] | None = None
    guards: tuple[Place, ...] = ()
    excuses: frozenset[Excuse] = frozenset()
    kernels: tuple[KernelFinding, ...] = ()

    @classmethod
    def unmeasured(cls, problem: Problem, leaf: int, rank: Any, reason: Reason) -> "Finding":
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
        is_run = self.reason in (Reason.MISCOMPILED, Reason.CHECKPOINT, Reason.ILL_CONDITIONED)
        return is_run or self.reason == Reason.NATIVE_ERROR or self.blames_solver

    @property
    def blames_solver(self) -> bool:
        return self.reason in (Reason.LOOSE_SOLVER, Reason.UNCONVERGED_ADJOINT)

    def having(self, **changes: Any) -> "Finding":
        return dataclasses.replace(self, outcome=dataclasses.replace(self.outcome, **changes))

    def concluding(self, ranks: Any, reason: Reason, **changes: Any) -> "Finding":
        """Another conclusion from the same measurements."""
        outcome = dataclasses.replace(self.outcome, ranks=np.full(self.ranks.shape, ranks))
        return dataclasses.replace(self, outcome=outcome, reason=reason, **changes)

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


def joined(whole: Finding, rows: Indices, part: Finding, among: Any = slice(None)) -> Finding:
    """One finding for all the points: that of `part`, which is for these rows, at some of them."""
    if len(rows := rows[among]) in (0, len(whole.ranks)):
        return part if len(rows) else whole
    outcome = copy.deepcopy(whole.outcome)
    outcome[rows] = part.outcome[among]
    stops, converged = whole.stops | part.stops, part.converged or whole.converged
    return dataclasses.replace(whole, outcome=outcome, stops=stops, converged=converged)
