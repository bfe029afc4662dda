"""Taking any number of points through a check: in batches where that can be done, else in turn."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcheck._engine.closures import Closures
from jaxcheck._engine.orders import Composition, Compositions
from jaxcheck._engine.outcomes import Outcomes
from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate import devices, progress
from jaxcheck._evaluate.compiling import PointError, ReplayError
from jaxcheck._evaluate.session import environment
from jaxcheck._evaluate.vmapped import VmappedProgram
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.batch import Calls
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import hardware
from jaxcheck._jaxpr.precision import is_x64
from jaxcheck._numerics.arrays import Indices, peak
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._report import VERDICTS, Report
from jaxcheck._sweep_report import Sweep
from jaxcheck._verify import plan, screen
from jaxcheck._verify.driver import examine
from jaxcheck._verify.measure import cotangents

# A point that takes this long fills the device alone, with kernels that a batch cannot use.
LONG_POINT_SECONDS = 0.25
# A batch that raises is halved to find the points at fault, at most this many times.
MOST_SPLITS = 64
MOST_CONFIRMATIONS = 3
TOO_LATE = (
    "The report for point {row} can no longer be made. {what} has changed since the sweep, or has "
    "been donated. Ask for reports before that, or pass the data as an argument, which is copied."
)
Result = TypeVar("Result")


def with_worst(sweep: Sweep) -> Sweep:
    """The sweep, with the report of a failure made while `f` is sure to be as it was."""
    if not sweep.ok:
        _ = sweep.worst
    return sweep


class Sweeper:
    """Checks batches of points for one function, and keeps what it compiled.

    Use it inside `environment`. The reports of its sweeps may be asked for outside.
    """

    def __init__(self, f: Callable[..., Any], compositions: Compositions, options: Options) -> None:
        self._f, self._compositions, self._options = f, compositions, options
        self._programs: dict[tuple[Composition, Any], VmappedProgram] = {}
        self._notes: list[str] = []
        self._raised: list[Exception] = []
        self._splits = 0

    def outcomes(self, calls: Calls, *, made_up: bool = False) -> Outcomes:
        """Judge every point. At those that we made up, `f` may well raise."""
        outcomes = Outcomes.unsettled(len(calls), len(calls.example.leaves))
        self._raised, self._splits = [], 0
        self._notes += calls.example.notes
        if programs := self._vmapped(calls):
            size = min(program.count for program in programs.values())
            with progress.counting(len(calls), "points") as advance:
                self._screen(programs, calls.points, outcomes, advance)
                doubtful = np.flatnonzero(~outcomes.is_settled)
                for start in range(0, len(doubtful), size):
                    rows = doubtful[start : start + size]
                    outcomes[rows] = self._batch(programs, calls.points[rows])
                    advance(len(rows))
        self._confirm(calls, outcomes)
        unsettled = np.flatnonzero(~outcomes.is_settled)
        with progress.counting(len(unsettled), "points") as advance:
            for row in unsettled:
                self.settle(calls, row, outcomes)
                advance(1)
        if len(self._raised) == len(calls) and not made_up:
            raise self._raised[0]
        if (rows := np.flatnonzero(outcomes.is_open)).size:
            with devices.on_host():
                outcomes[rows] = self.outcomes(calls[rows], made_up=True)
        return outcomes

    def result(self, calls: Calls, outcomes: Outcomes, worst: int | None = None) -> Sweep:
        ranks, errors = outcomes.ranks.min(1), np.fmax.reduce(outcomes.errors, axis=1)
        if worst is None:
            worst = int(np.argmax(np.where(ranks == ranks.min(), np.nan_to_num(errors), -1)))
        x64, device = is_x64(), devices.current().native or hardware.chosen_device()

        settings = functools.partial(environment, self._options, (), devices.current().precision)
        _, program = next(self._compositions.programs(calls.example))
        closures = Closures(None if isinstance(program, str) else program.trace)

        def explain(row: int) -> Report:
            if closures.have_changed:
                raise UsageError(TOO_LATE.format(row=row, what="An array that f closes over"))
            with jax.enable_x64(x64), jax.default_device(device), settings():
                report = self._alone(calls, row, self._compositions.check)
            # We cannot see what an untraced function closes over, but a changed verdict gives it
            # away.
            is_ok_now = isinstance(report, Report) and report.ok
            if isinstance(program, str) and is_ok_now != is_ok(ranks[row]):
                raise UsageError(TOO_LATE.format(row=row, what="What f gives there"))
            if isinstance(report, Report):
                return report
            note = f"At this point f raised {one_line(report)}"
            return Report((), notes=(note,), seed=self._options.seed)

        def arguments(row: int) -> tuple[Any, ...]:
            with jax.enable_x64(x64), jax.default_device(device), settings():
                return tuple(calls.call(row)[0])

        verdicts = tuple(map(VERDICTS.__getitem__, ranks.tolist()))
        args = tuple(calls.call(worst)[0])
        notes, seed = tuple(self.notes), self._options.seed
        return Sweep(verdicts, errors, args, notes, seed, worst, explain, _arguments=arguments)

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes)
        notes += [note for program in self._programs.values() for note in program.notes]
        return list(dict.fromkeys(notes))

    def settle(self, calls: Calls, row: Any, outcomes: Outcomes) -> None:
        """Replace what is known of one point by the result of checking it alone."""

        def check(arguments: Arguments) -> Outcomes:
            found = Outcomes.unsettled(1, len(arguments.leaves))
            for composition, examination, _ in self._compositions.examine(arguments):
                found = found.including(examination, len(composition))
            return found

        found = self._alone(calls, int(row), check)
        if isinstance(found, Exception):
            if not self._raised:
                self._notes.append(f"At some points f raised {one_line(found)}")
            self._raised.append(found)
            found = Outcomes.unsettled(1, len(calls.example.leaves))
            found.ranks[:] = Rank.INCONCLUSIVE
            found.is_defined[:], found.is_settled[:] = False, True
        outcomes[[row]] = found

    def _alone(
        self, calls: Calls, row: int, job: Callable[[Arguments], Result]
    ) -> Result | Exception:
        """The result at one point, or the user's error there, which must not spoil the others."""
        arguments = calls.example.like(self._f, *calls.call(row))
        try:
            return job(arguments)
        except UsageError:
            raise
        except Exception as error:
            if not self._compositions.raises(arguments):
                raise
            return error

    def _vmapped(self, calls: Calls) -> dict[Composition, VmappedProgram] | None:
        """A program for each derivative under test, or None if points must go one at a time."""
        programs, options = {}, self._options
        for composition, single in self._compositions.programs(calls.example):
            self._notes += [] if isinstance(single, str) else devices.current().notes
            if isinstance(single, str):
                reason = single
            elif single.trace.holds_fixed and any(calls.points.mapped):
                reason = "f can be traced only for fixed values of an array that is swept"
            elif single.sites:
                reason = "f has a kernel that is judged apart from the rest at each point"
            elif single.is_large or plan.seconds_per_point(single, options) > LONG_POINT_SECONDS:
                reason = "Each point fills the device by itself"
            else:
                known = self._programs.get(key := (composition, single.widest))
                if known is None or known.single is not single:
                    known = VmappedProgram(single, plan.batch_size(single, options, len(calls)))
                programs[composition] = self._programs[key] = known
                continue
            self._notes.append(f"{reason}, so the points were checked in turn.")
            return None
        return programs

    def _screen(
        self,
        programs: dict[Composition, VmappedProgram],
        points: Points,
        outcomes: Outcomes,
        advance: Callable[[int], object],
    ) -> None:
        """Settle the points that every derivative plainly passes at."""
        pairs = [(x, self._compositions.options_for(key)) for key, x in programs.items()]
        if not all(screen.applies(program, points, options) for program, options in pairs):
            return
        size = min(program.count for program in programs.values())
        # A batch that cannot be screened, for whatever reason, is left to the host's remedies.
        with contextlib.suppress(ReplayError):
            for rows in (slice(start, start + size) for start in range(0, len(points), size)):
                found = [
                    screen.screened(program, points[rows], options) for program, options in pairs
                ]
                passes, gaps, errors = map(np.array, zip(*found, strict=True))
                outcomes.is_settled[rows] = passes.all(0)
                outcomes.gaps[rows], outcomes.errors[rows] = gaps.max(0), errors.max(0)
                advance(int(passes.all(0).sum()))

    def _batch(self, programs: dict[Composition, VmappedProgram], points: Points) -> Outcomes:
        outcomes = Outcomes.unsettled(len(points), len(points.values))
        sound: dict[Composition, Indices] = {(): np.arange(len(points))}
        try:
            for composition, program in programs.items():
                # Beyond a wrong derivative there is nothing to learn.
                sound[composition] = rows = sound[composition[:-1]]
                if rows.size:
                    options = self._compositions.options_for(composition)
                    found = examine(cotangents.problem_for(program, points[rows], options))
                    outcomes[rows] = outcomes[rows].including(found, len(composition))
                    sound[composition] = rows[is_ok(found.ranks.min(1))]
        except ReplayError as error:
            outcomes.is_settled[:] = False
            self._splits += 1
            if not isinstance(error, PointError) or self._splits > MOST_SPLITS:
                self._notes.append(f"A batch failed ({error}), so its points were checked in turn.")
            elif len(points) > 1:
                for half in np.array_split(np.arange(len(points)), 2):
                    outcomes[half] = self._batch(programs, points[half])
        return outcomes

    def _confirm(self, calls: Calls, outcomes: Outcomes) -> None:
        """Check alone the failures that may be the compiler's, or vmap's own rounding.

        Both treat all points alike, so the first that is confirmed speaks for the rest.
        """
        rows = np.flatnonzero(outcomes.is_unusual & outcomes.is_settled)
        rows = rows[np.argsort(-peak(outcomes.errors[rows]), kind="stable")]
        for row in rows[:MOST_CONFIRMATIONS]:
            in_batch = outcomes.ranks[row].min()
            self.settle(calls, row, outcomes)
            if outcomes.ranks[row].min() == in_batch:
                return
        outcomes.is_settled[rows[MOST_CONFIRMATIONS:]] = False
