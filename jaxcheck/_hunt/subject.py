"""One function at one shape, whose points are checked one at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._engine.orders import prepare
from jaxcheck._engine.outcomes import Outcomes
from jaxcheck._engine.sweep import Sweeper
from jaxcheck._errors import one_line
from jaxcheck._evaluate.compiling import ReplayError
from jaxcheck._evaluate.observer import Observer
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._hunt.coverage import Coverage
from jaxcheck._hunt.ledger import Tried
from jaxcheck._hunt.triage import Triage
from jaxcheck._inputs.batch import Calls
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import replay
from jaxcheck._numerics.arrays import Flags
from jaxcheck._numerics.decide import Rank

Result = TypeVar("Result")


class Subject:
    """Use it inside `environment`. It raises what `f` or its gradient raises at `args`.

    Args:
        points: How many points are expected to share the cost of compiling.

    Attributes:
        blind_spot: Why its branches cannot be followed, once that has been found.
        iterations: The most rounds of a loop while they are followed.
    """

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], options: Options, points: int = 1
    ) -> None:
        self.f, self.options, self.blind_spot = f, options, ""
        self.iterations = replay.MOST_ITERATIONS
        self.compositions, self.example = prepare(f, args, options, points)
        self.problem = self.compositions.problem(self.example)
        self.sweeper = Sweeper(f, self.compositions, options)
        self.given = Calls.around(self.example, self.example.point().values)

    @property
    def program(self) -> TracedProgram | None:
        program = self.problem.program
        return program if isinstance(program, TracedProgram) else None

    @property
    def notes(self) -> list[str]:
        blind = f"Branches were not aimed at or counted, since {self.blind_spot}."
        own = self.program.trace.notes if self.program else self.example.notes
        return [blind] * bool(self.blind_spot) + own

    def observing(self, job: Callable[[Observer], Result]) -> Result | None:
        """The result of the job, or None if the branches cannot be followed."""
        try:
            with replay.giving_up_after(self.iterations):
                return None if self.blind_spot or self._observer is None else job(self._observer)
        except ReplayError as error:
            self.blind_spot = f"jaxcheck could not run its replay of them ({error})"
            return None

    def strays(self, calls: Calls) -> Flags:
        """For each point, which of the function's promises to index within bounds it breaks."""
        found = self.observing(lambda observer: observer.strays(calls.points)) if calls else None
        return np.zeros((len(calls), 0), bool) if found is None else np.asarray(found)

    def new_strays(self, calls: Calls) -> Flags:
        """For each point, whether it breaks one of those that the example keeps."""
        own, theirs = self.strays(self.given), self.strays(calls)
        if self.blind_spot:
            return np.zeros(len(calls), bool)
        return np.asarray((theirs & ~own).any(-1))

    def cover(self, coverage: Coverage, tried: Tried) -> None:
        self.observing(lambda observer: coverage.add(observer, tried.calls.points[tried.is_judged]))

    def judged(self, calls: Calls, triage: Triage | None, setting: str = "") -> Tried:
        """Check the points in turn, up to the first whose gradient is wrong or not finite."""
        outcomes = Outcomes.unsettled(len(calls), len(self.example.leaves))
        for row in range(len(calls)):
            self.sweeper.settle(calls, row, outcomes)
            if triage:
                triage.excuse(calls, outcomes)
            if outcomes.is_defined[row] and outcomes.ranks[row].min() <= Rank.WRONG:
                calls, outcomes = calls[: row + 1], outcomes[: row + 1]
                break
        ranks = np.where(outcomes.is_defined, outcomes.ranks.min(1), Rank.PASS)
        found = int(np.argmin(ranks)) if (ranks < Rank.INCONCLUSIVE).any() else None
        code = functools.partial(snippet.for_test, self.f, calls, found or 0, self.options)
        return Tried(self.sweeper, calls, outcomes, found, code, setting)

    @functools.cached_property
    def _observer(self) -> Observer | None:
        if self.program is None:
            self.blind_spot = "f cannot be traced"
            return None
        call = FlatCall(self.f, self.example, has_aux=self.options.has_aux)
        try:
            return Observer(call, self.program, self.problem.cotangent, self.options)
        except Exception as error:
            self.blind_spot = f"jaxcheck could not read them ({one_line(error)})"
            return None
