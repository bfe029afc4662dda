"""The result of checking many points."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._errors import UsageError
from jaxcheck._render import html, text
from jaxcheck._report import FORMAT_VERSION, Report, Verdict, gravest, jsonable, require_matplotlib

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Branch:
    """A side of a choice in the user's code, and its place in the source."""

    file: str
    line: int
    explanation: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The result of `sweep` or `hunt`. It is true if the gradient can be trusted at every point.

    `sweep[i]` is the full `Report` for point `i`, made when it is first asked for, and
    `args_at(i)` gives its arguments. A pickled copy leaves the points behind: it keeps the worst
    one's arguments and report, and the other reports made so far.

    Attributes:
        verdicts: One for each point.
        verdict: The gravest of those. `ok` tells whether all can be trusted.
        max_errors: For each point, the largest relative error of any leaf; NaN if it has none. An
            element that is right, but known to under six digits, counts as 1e-6 at most.
        worst: The report of the point with the gravest verdict and the largest error.
        worst_args: The arguments at the worst point.
        notes: Fallbacks taken, and points left out.
        seed: The seed that repeats this sweep.
        unreached: After a hunt, the branches in the user's code and rules that no point took.
    """

    verdicts: tuple[Verdict, ...]
    max_errors: NDArray[np.float64]
    worst_args: tuple[Any, ...]
    notes: tuple[str, ...]
    seed: int
    _worst_index: int
    _explain: Callable[[int], Report] | None
    # After a hunt that found a fault: Python source that repeats it.
    _snippet: str = ""
    _reports: dict[int, Report] = dataclasses.field(default_factory=dict)
    unreached: tuple[Branch, ...] = ()
    _arguments: Callable[[int], tuple[Any, ...]] | None = None

    @functools.cached_property
    def verdict(self) -> Verdict:
        return gravest(set(self.verdicts))

    @property
    def ok(self) -> bool:
        return self.verdict.ok

    @property
    def pass_rate(self) -> float:
        """The share of points whose verdict is ok."""
        return sum(verdict.ok for verdict in self.verdicts) / len(self)

    @property
    def mean_max_error(self) -> float:
        """The mean of `max_errors`, over the points that have one."""
        known = self.max_errors[np.isfinite(self.max_errors)]
        return float(known.mean()) if known.size else np.nan

    @property
    def worst(self) -> Report:
        return self[self._worst_index]

    def args_at(self, index: int) -> tuple[Any, ...]:
        """The positional arguments at a point, as `check` takes them.

        They are made anew at each call, from the copy of the points that the sweep holds.

        Raises:
            IndexError: If there is no such point. A negative index counts from the end.
            UsageError: If the sweep was pickled, and this is not its worst point.
        """
        index = self._position(index)
        if self._arguments is not None:
            return self._arguments(index)
        if index != self._worst_index:
            raise UsageError(
                "This sweep was pickled, and kept the arguments of its worst point alone. "
                f"Call args_at({index}) before pickling."
            )
        return self.worst_args

    def __bool__(self) -> bool:
        return self.ok

    def __len__(self) -> int:
        return len(self.verdicts)

    def __iter__(self) -> Iterator[Report]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Report:
        index = self._position(index)
        if index not in self._reports:
            if self._explain is None:
                raise UsageError(
                    f"This sweep was pickled before the report for point {index} was made. "
                    "Ask for it before pickling, or call check at that point."
                )
            self._reports[index] = self._explain(index)
        return self._reports[index]

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no point {index} in a sweep of {len(self):,}.")
        return operator.index(index) % len(self)

    def __getstate__(self) -> dict[str, Any]:
        reports = {self._worst_index: self.worst} | self._reports
        return vars(self) | {"_explain": None, "_arguments": None, "_reports": reports}

    def __str__(self) -> str:
        return text.render_sweep(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.render_sweep(self)

    def plot(self) -> "Figure":
        """Draw the verdict and the error at each point, as a matplotlib figure.

        For the details of one point, call `sweep.worst.plot()` or `sweep[i].plot()`.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        require_matplotlib()
        from jaxcheck._render.plots.sweep import draw

        return draw(self)

    def to_dict(self) -> dict[str, Any]:
        """The sweep as strict JSON data, with the full report of the worst point."""
        names = "verdict", "ok", "pass_rate", "mean_max_error", "verdicts", "notes", "seed"
        return {
            "format_version": FORMAT_VERSION,
            **{name: jsonable(getattr(self, name)) for name in names},
            "max_errors": jsonable(tuple(self.max_errors.tolist())),
            "worst_index": self._worst_index,
            "worst": self.worst.to_dict(),
            "snippet": self._snippet,
            "unreached": jsonable(self.unreached),
        }
