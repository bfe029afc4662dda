"""Results: frozen dataclasses of plain Python and NumPy values."""

import dataclasses
import enum
import importlib
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from jaxcheck._render import html, text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


class Verdict(enum.StrEnum):
    """What a check found. Its members compare equal to their names in lower case.

    Gravest first, they are `nonfinite`, `wrong`, `leaks`, `stopped`, `unused`, `imprecise`,
    `inconclusive`, `nonsmooth` and `pass`. Only the last two are `ok`.
    """

    NONFINITE = "nonfinite"
    WRONG = "wrong"
    LEAKS = "leaks"
    STOPPED = "stopped"
    UNUSED = "unused"
    IMPRECISE = "imprecise"
    INCONCLUSIVE = "inconclusive"
    NONSMOOTH = "nonsmooth"
    PASS = "pass"

    @property
    def ok(self) -> bool:
        return self in (Verdict.NONSMOOTH, Verdict.PASS)


# Those that differences can give, in the order of `Rank`.
VERDICTS = tuple(x for x in Verdict if x not in (Verdict.LEAKS, Verdict.UNUSED))


def rank(verdict: Verdict) -> int:
    """A key that sorts the gravest verdict first."""
    return list(Verdict).index(verdict)


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    """The gravest of `verdicts`. With none, nothing was tested, which is never a pass."""
    return min(verdicts, key=rank, default=Verdict.INCONCLUSIVE)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """One element of a gradient beside its numerical estimate.

    Attributes:
        index: Its place in the leaf. In a Jacobian, the output's index comes first.
        analytic: The gradient there.
        numeric: The differences there.
        error_bar: The uncertainty of the differences.
        tolerance: The gap that was allowed beyond that.
    """

    index: tuple[int, ...]
    analytic: float | complex
    numeric: float | complex
    error_bar: float
    tolerance: float


@dataclasses.dataclass(frozen=True)
class Culprit:
    """A likely cause of a failure, and its place in the source.

    Attributes:
        kind: `"rule"`, `"operation"`, `"stop_gradient"`, `"compiler"` or `"divergence"`.
        name: That of the function or the operation.
        file: The source file, if it is known.
        line: The line in that file.
        explanation: What was found, in words.
    """

    kind: Literal["rule", "operation", "stop_gradient", "compiler", "divergence"]
    name: str
    file: str | None
    line: int | None
    explanation: str


@dataclasses.dataclass(frozen=True, eq=False)
class StepCurve:
    """Central differences over a sequence of steps, longest first, beside the gradient's slope.

    Attributes:
        index: The element that was moved, or None for a random direction.
    """

    index: tuple[int, ...] | None
    steps: NDArray[np.float64]
    differences: NDArray[np.float64]
    analytic: float
    tolerance: float


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """The slopes along random directions, for a leaf that was not checked by coordinates."""

    analytic: NDArray[np.float64]
    numeric: NDArray[np.float64]


@dataclasses.dataclass(frozen=True, eq=False)
class Reach:
    """Which positions of an output move with which of an input, by blocks of positions.

    Attributes:
        shape: The numbers of positions in the output and in the input.
        moved: For each pair of blocks, the largest change as a share of the output's size.
        allowed: For each pair, the share of its positions that may depend on each other.
        leak: A pair of positions that depend on each other and may not.
    """

    shape: tuple[int, int]
    moved: NDArray[np.float64]
    allowed: NDArray[np.float64]
    leak: tuple[int, int] | None


@dataclasses.dataclass(frozen=True, eq=False)
class LeafReport:
    """The result for one array of the arguments.

    Attributes:
        path: `jax.tree_util.keystr` of the leaf within the tuple of arguments.
        name: The same for people, such as `params/dense/w`.
        verdict: What was found. `ok` tells whether the gradient can be trusted.
        shape: That of the leaf, whose number of elements is `size`.
        dtype: The name of the leaf's dtype.
        method: `"coordinates"`, `"directions"`, or `"values"` if no differences were taken.
        max_abs_error: The largest gap between the gradient and the differences. A leaf that was
            cleared together with others is charged with the whole gap of its group.
        mean_abs_error: The mean of those gaps.
        max_rel_error: The largest gap relative to its own element, which may be near zero. The
            printed `error` is relative to the leaf's largest slope, as `resolution` is.
        mean_rel_error: The mean of those relative gaps.
        resolution: The smallest fault in one element, relative to the leaf's largest slope, that
            this check would have caught. It is `inf` for a zero gradient.
        native_error: What rounding in your dtypes, and a solver's tolerance, cost: the norm of
            your gradient less the widened one, over the norm of the latter. It is NaN for a
            gradient that vanishes or is not finite, and where nothing was widened.
        worst: The elements that disagree most, worst first.
        explanation: What is the matter with its gradient, in words. Empty if the leaf passes.
        analytic: The gradient if every coordinate was checked, and otherwise None. It is the
            widened one, except when the verdict is about rounding or the compiler.
        numeric: The differences, likewise.
    """

    path: str
    name: str
    verdict: Verdict
    shape: tuple[int, ...]
    dtype: str
    method: str
    max_abs_error: float
    mean_abs_error: float
    max_rel_error: float
    mean_rel_error: float
    resolution: float
    worst: tuple[Mismatch, ...] = ()
    explanation: str = ""
    analytic: NDArray[Any] | None = dataclasses.field(default=None, repr=False)
    numeric: NDArray[Any] | None = dataclasses.field(default=None, repr=False)
    native_error: float = math.nan
    # Whether `explanation` speaks of the leaf's gradient, and not of its own values.
    _is_gradient: bool = dataclasses.field(default=True, repr=False)
    # The printed error, if it is not `max_rel_error`.
    _error: float | None = dataclasses.field(default=None, repr=False)
    # For pictures only.
    _curve: StepCurve | None = dataclasses.field(default=None, repr=False)
    _samples: Samples | None = dataclasses.field(default=None, repr=False)
    _reach: Reach | None = dataclasses.field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.verdict.ok

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of a check. It is true if the gradient can be trusted; print it to see why not.

    Attributes:
        verdict: The gravest among its leaves.
        ok: Whether the gradient can be trusted.
        leaves: One result for each array checked, in the order of the arguments.
        culprits: Causes of a failure, likeliest first.
        notes: Fallbacks taken, and limits of this check.
        reference: What the gradient was compared with, such as `"differences in float64"`.
        seed: The seed that repeats this check.
    """

    leaves: tuple[LeafReport, ...]
    culprits: tuple[Culprit, ...] = ()
    notes: tuple[str, ...] = ()
    reference: str = ""
    seed: int = 0
    # The note, if any, that says in one sentence what the wrong leaves have in common.
    _diagnosis: str = dataclasses.field(default="", repr=False)

    @property
    def verdict(self) -> Verdict:
        return gravest(leaf.verdict for leaf in self.leaves)

    @property
    def ok(self) -> bool:
        return self.verdict.ok

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.render(self)

    def plot(self, leaf: str | None = None) -> "Figure":
        """Draw a leaf's error against the step, its gradient against the differences, and a map.

        A panel that the check has no data for is left out, and the caption says why. For
        `check_leaks`, it draws the dependence that was measured beside what is allowed.

        Args:
            leaf: The `name` or `path` of a leaf. By default, the worst.

        Returns:
            A matplotlib figure, of which pyplot knows nothing. Call its `savefig`, or make it the
            last line of a notebook cell.

        Raises:
            ImportError: If matplotlib is not installed.
            UsageError: If there is no such leaf.
        """
        require_matplotlib()
        from jaxcheck._render.plots.report import draw

        return draw(self, leaf)

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data, without the `analytic` and `numeric` arrays."""
        summary = {"format_version": FORMAT_VERSION, "verdict": str(self.verdict), "ok": self.ok}
        data: dict[str, Any] = summary | jsonable(self)
        for entry, leaf in zip(data["leaves"], self.leaves, strict=True):
            entry.update(ok=leaf.ok, size=leaf.size)
        return data


class RuleReports(dict[str, Report]):
    """The result of `check_rules`: a report for each rule, by the name of its function.

    Unlike a plain dict, it is true if every rule can be trusted, and so also if it is empty.
    """

    @property
    def ok(self) -> bool:
        """Whether every rule can be trusted."""
        return all(report.ok for report in self.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return text.render_rules(self)

    __repr__ = __str__


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """A gradient from finite differences alone, as float64 or complex128 NumPy arrays.

    Attributes:
        value: The gradient, shaped like the tuple of arguments, with None at leaves held fixed.
        error: A bound on the error of each element. At a kink it reaches both one-sided slopes.
    """

    value: tuple[Any, ...]
    error: tuple[Any, ...]


def require_matplotlib() -> None:
    """It is optional, so the modules that draw are imported only after this."""
    try:
        importlib.import_module("matplotlib")
    except ModuleNotFoundError as error:
        message = "plot() needs matplotlib. Install it with: pip install matplotlib"
        raise ModuleNotFoundError(message, name=error.name) from error


def jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.repr)
        return {name: jsonable(getattr(value, name)) for name in fields}
    if isinstance(value, tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, complex):
        return {"real": jsonable(value.real), "imag": jsonable(value.imag)}
    if isinstance(value, float):
        return float(value) if np.isfinite(value) else str(value)
    return str(value) if isinstance(value, Verdict) else value
