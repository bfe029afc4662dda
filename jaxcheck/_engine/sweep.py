"""Taking any number of points through the screen, and the few that it leaves through a check."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcheck._engine.orders import Composition, Compositions
from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate import devices, progress
from jaxcheck._evaluate.points import Points
from jaxcheck._evaluate.program import Indices, ReplayError
from jaxcheck._evaluate.session import environment
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._evaluate.vmapped import PointError, Stack, StackedProgram
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Floats, Leaf
from jaxcheck._jaxpr import structure
from jaxcheck._numerics.arrays import largest, peak
from jaxcheck._report import LeafReport, Report, rank
from jaxcheck._sweep_report import Sweep
from jaxcheck._verify import cotangents
from jaxcheck._verify.problem import Site
from jaxcheck._verify.ranks import VERDICTS, Rank, is_ok
from jaxcheck._verify.run import UNDEFINED
from jaxcheck._verify.screen import Outcomes, reach, screen

# The host holds some dozens of numbers for each coordinate of a stack, and progress shows
# between stacks.
COORDINATES_PER_STACK, STACK_SECONDS = 2**18, 5.0
# A point that takes this long fills the device alone, with kernels that a stack cannot use.
LONG_POINT_SECONDS = 0.25
# A stack that raises is halved to find the points at fault, at most this many times.
MOST_SPLITS = 64
MOST_CONFIRMATIONS = 3


class Sweeper:
    """Checks batches of points for one function, and keeps what it compiled.

    Use it inside `environment`. The reports of its sweeps may be asked for outside.
    """

    def __init__(self, f: Callable[..., Any], compositions: Compositions, options: Options) -> None:
        self._f, self._compositions, self._options = f, compositions, options
        self._programs: dict[Composition, StackedProgram] = {}
        self._notes: list[str] = []
        self._raised: list[Exception] = []
        self._splits = 0

    def outcomes(self, points: Points, *, made_up: bool = False) -> Outcomes:
        """Judge every point. At those that we made up, `f` may well raise."""
        outcomes = Outcomes.unsettled(len(points), len(points.values))
        self._raised, self._splits = [], 0
        if programs := self._stacked(points):
            size = min(program.count for program in programs.values())
            with progress.counting(len(points), "points") as advance:
                for rows in np.split(np.arange(len(points)), range(size, len(points), size)):
                    outcomes[rows] = self._screen(programs, points, rows)
                    advance(len(rows))
        self._confirm(points, outcomes)
        unsettled = np.flatnonzero(outcomes.ranks.min(1) == Rank.UNSETTLED)
        with progress.counting(len(unsettled), "points") as advance:
            for row in unsettled:
                self.settle(points, row, outcomes)
                advance(1)
        if len(self._raised) == len(points) and not made_up:
            raise self._raised[0]
        return outcomes

    def result(self, points: Points, outcomes: Outcomes, worst: int | None = None) -> Sweep:
        ranks, errors = outcomes.ranks.min(1), np.fmax.reduce(outcomes.errors, axis=1)
        if worst is None:
            worst = int(np.lexsort((-np.nan_to_num(errors), ranks))[0])
        x64, device = structure.is_x64(), devices.current().native or structure.chosen_device()

        def explain(row: int) -> Report:
            with jax.enable_x64(x64), jax.default_device(device), environment(self._options):
                return self._report(points, row, explain=True)

        verdicts, args = tuple(VERDICTS[n] for n in ranks.tolist()), tuple(points.call(worst)[0])
        return Sweep(verdicts, errors, args, tuple(self.notes), self._options.seed, worst, explain)

    @property
    def notes(self) -> list[str]:
        notes = [*devices.current().notes, *self._notes]
        notes += [note for program in self._programs.values() for note in program.notes]
        return list(dict.fromkeys(notes))

    def _stacked(self, points: Points) -> dict[Composition, StackedProgram] | None:
        """A program for each derivative under test, or None if points must go one at a time."""
        programs = {}
        for composition, program in self._compositions.programs(points.example):
            if isinstance(program, str):
                reason = program
            elif program.trace.holds_fixed and any(points.mapped):
                reason = "f can be traced only for fixed values of an array that is swept"
            elif program.is_large or self._seconds(program, points) > LONG_POINT_SECONDS:
                reason = "Each point fills the device by itself"
            else:
                programs[composition] = self._program(composition, program, points)
                continue
            self._notes.append(f"{reason}, so the points were checked in turn.")
            return None
        return programs

    def _seconds(self, program: TracedProgram, points: Points) -> float:
        """A rough time for one point."""
        site = Site(program, points.example.point(), [], self._options)
        return sum(site.evaluations) * program.batches.seconds / program.batches.speedup

    def _program(
        self, composition: Composition, single: TracedProgram, points: Points
    ) -> StackedProgram:
        known = self._programs.get(composition)
        if known is None or known.single is not single:
            by_memory = COORDINATES_PER_STACK / sum(x.shape[1] for x in points.values)
            most = max(1, min(by_memory, STACK_SECONDS / self._seconds(single, points)))
            count = math.ceil(len(points) / math.ceil(len(points) / most))
            known = self._programs[composition] = StackedProgram(single, points.mapped, count)
        return known

    def _screen(
        self, programs: dict[Composition, StackedProgram], points: Points, rows: Indices
    ) -> Outcomes:
        try:
            return self._screen_all(programs, points, rows)
        except ReplayError as error:
            outcomes = Outcomes.unsettled(len(rows), len(points.values))
            self._splits += 1
            if not isinstance(error, PointError) or self._splits > MOST_SPLITS:
                self._notes.append(f"A batch failed ({error}), so its points were checked in turn.")
            elif len(rows) > 1:
                for half in np.array_split(np.arange(len(rows)), 2):
                    outcomes[half] = self._screen(programs, points, rows[half])
            return outcomes

    def _screen_all(
        self, programs: dict[Composition, StackedProgram], points: Points, rows: Indices
    ) -> Outcomes:
        """Each leaf's gravest result. Beyond a wrong derivative there is nothing to learn."""
        merged = Outcomes.unsettled(len(rows), len(points.values))
        merged.ranks[:] = Rank.PASS
        sound: dict[Composition, Indices] = {(): np.arange(len(rows))}
        for composition, program in programs.items():
            sound[composition] = wanted = sound[composition[:-1]]
            if not wanted.size:
                continue
            options = self._compositions.options_for(composition)
            stack = Stack(program, points.stacked(rows[wanted]), [], options)
            found, known = screen(cotangents.weighted(stack)), merged[wanted]
            merged[wanted] = Outcomes(
                np.minimum(known.ranks, found.ranks),
                np.fmax(known.gaps, found.gaps),
                np.fmax(known.errors, found.errors),
                known.overflows | found.overflows,
                known.is_defined & (found.is_defined | (len(composition) > 1)),
                known.is_unusual | found.is_unusual,
            )
            sound[composition] = wanted[is_ok(found.ranks.min(1))]
        return merged

    def _confirm(self, points: Points, outcomes: Outcomes) -> None:
        """Ask a full check about the failures that may be the compiler's, or vmap's own rounding.

        Both treat all points alike, so the first that it confirms speaks for the rest.
        """
        rows = np.flatnonzero(outcomes.is_unusual)
        rows = rows[np.argsort(-peak(outcomes.errors[rows]), kind="stable")]
        for row in rows[:MOST_CONFIRMATIONS]:
            screened = outcomes.ranks[row].min()
            self.settle(points, row, outcomes)
            if outcomes.ranks[row].min() == screened:
                return
        outcomes.ranks[rows[MOST_CONFIRMATIONS:]] = Rank.UNSETTLED

    def settle(self, points: Points, row: Any, outcomes: Outcomes) -> None:
        """Replace what is known of one point by the result of a full check."""
        report, count = self._report(points, int(row), explain=False), len(points.values)
        outcomes.ranks[row] = rank(report.verdict)
        outcomes.is_defined[row] = bool(report.leaves)
        if leaves := report.leaves[:count]:
            others = min((rank(leaf.verdict) for leaf in report.leaves[count:]), default=Rank.PASS)
            outcomes.ranks[row] = [min(rank(leaf.verdict), others) for leaf in leaves]
            outcomes.gaps[row] = list(
                map(_gap, leaves, points.example.leaves, points.stacked(row).values)
            )
            outcomes.errors[row] = [leaf.max_rel_error for leaf in leaves]
            outcomes.is_defined[row] = not leaves[0].explanation.startswith(UNDEFINED)

    def _report(self, points: Points, row: int, *, explain: bool) -> Report:
        arguments = points.example.like(self._f, *points.call(row))
        try:
            return self._compositions.check(arguments, explain=explain)
        except UsageError:
            raise
        except Exception as error:  # One bad point must not spoil the others.
            self._raised.append(error)
            note = f"f raised {one_line(error)}"
            if len(self._raised) == 1:
                self._notes.append(f"At some points {note}")
            return Report((), notes=(f"At this point {note}",), seed=self._options.seed)


def _gap(found: LeafReport, leaf: Leaf, values: Floats) -> float:
    if found.analytic is None or found.numeric is None:
        return found.max_abs_error * largest(reach(values))
    return largest((found.analytic - found.numeric) * reach(leaf.unflatten(values)))
