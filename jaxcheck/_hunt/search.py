"""A hunt from start to end: try points, sort out the failures, confirm one and simplify it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._engine.orders import prepare
from jaxcheck._engine.outcomes import Outcomes
from jaxcheck._engine.sweep import Sweeper
from jaxcheck._evaluate.program import first
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._hunt.candidates import Values, candidates
from jaxcheck._hunt.shrink import simplified
from jaxcheck._hunt.triage import Triage
from jaxcheck._inputs.batch import Calls, most_at_once
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import replay
from jaxcheck._numerics.arrays import Flags
from jaxcheck._numerics.decide import Rank
from jaxcheck._numerics.draws import Purpose
from jaxcheck._sweep_report import Sweep
from jaxcheck._verify import plan

# By default a hunt tries this many points, or as many as take about this long and fit in memory.
MOST_POINTS, FEWEST_POINTS, HUNT_SECONDS = 512, 16, 30.0
# Each round of simplifying may try this share of those.
TRIES_SHARE = 1 / 8
# Extreme inputs often keep a loop from ending. This limit holds if the example is within it.
FEW_ITERATIONS = 2**12


class Hunter:
    """Use it inside `environment`."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], options: Options) -> None:
        self._f, self._options, self._iterations = f, options, replay.MOST_ITERATIONS
        compositions, self._example = prepare(f, args, options, MOST_POINTS)
        self._problem = compositions.problem(self._example)
        self._given, self._triage = first(self._problem.points.values), Triage(self._problem)
        # One tries the points, and the other, whose loops run as in `check`, has the last word.
        self._scout = self._referee = Sweeper(f, compositions, options)
        program = self._problem.program
        if isinstance(program, TracedProgram) and replay.may_not_end(program.trace.pullback):
            with replay.giving_up_after(FEW_ITERATIONS):
                hasty, _ = prepare(f, args, options, MOST_POINTS)
                run = hasty.problem(self._example).wide
            if all(np.isfinite(x).all() for x in (*run.outputs, *run.gradients)):
                self._scout, self._iterations = Sweeper(f, hasty, options), FEW_ITERATIONS

    def affordable_points(self) -> int:
        program = self._problem.program
        seconds = max(sum(plan.evaluations(program, self._options)) * program.seconds, 1e-9)
        by_time = int(np.clip(HUNT_SECONDS / seconds, FEWEST_POINTS, MOST_POINTS))
        return min(by_time, max(2, most_at_once(self._example)))

    def run(self, budget: int) -> Sweep:
        rng = np.random.default_rng([self._options.seed, Purpose.POINTS])
        tried = list(candidates(self._example, budget, rng))
        calls, outcomes = self._try(tried)
        self._triage.excuse(calls, outcomes)
        found = self._first_confirmed(calls, outcomes)
        if found is not None:
            calls, outcomes, found = self._with_plainest(tried, outcomes, found)
        is_kept, notes = self._triage.kept(outcomes)
        is_kept[0] = True  # The user's own point counts, whatever its verdict.
        worst = None if found is None else int(is_kept[:found].sum())
        sweep = self._referee.result(calls[is_kept], outcomes[is_kept], worst)
        code = "" if found is None else snippet.for_test(self._f, calls, found, self._options)
        notes = list(dict.fromkeys([*notes, *self._scout.notes]))
        return dataclasses.replace(sweep, notes=tuple(notes), _snippet=code)

    def _points(self, tried: Sequence[Values]) -> Calls:
        return Calls.around(self._example, list(map(np.stack, zip(*tried, strict=True))))

    def _try(self, tried: Sequence[Values]) -> tuple[Calls, Outcomes]:
        calls = self._points(tried)
        with replay.giving_up_after(self._iterations):
            return calls, self._scout.outcomes(calls, made_up=True)

    def _first_confirmed(self, calls: Calls, outcomes: Outcomes) -> int | None:
        """The gravest failure that a full check repeats. Those before it take its verdicts."""
        while True:
            ranks = np.where(outcomes.is_defined, outcomes.ranks.min(1), Rank.PASS)
            row = int(np.argmin(ranks))
            if ranks[row] >= Rank.INCONCLUSIVE:
                return None
            self._referee.settle(calls, row, outcomes)
            self._triage.excuse(calls, outcomes)
            if outcomes.is_defined[row] and outcomes.ranks[row].min() <= ranks[row]:
                return row

    def _with_plainest(
        self, tried: list[Values], outcomes: Outcomes, row: int
    ) -> tuple[Calls, Outcomes, int]:
        """Add a plainer point that fails in the same way as that in `row`, if there is one."""
        wanted = outcomes.ranks[row].min()

        def still_fail(others: list[Values]) -> Flags:
            calls, found = self._try(others)
            self._triage.excuse(calls, found)
            return np.asarray(found.is_defined & (found.ranks.min(1) == wanted))

        most_tries = math.ceil(TRIES_SHARE * self.affordable_points())
        plainest = simplified(self._example.leaves, tried[row], self._given, still_fail, most_tries)
        calls, last = self._points([*tried, plainest]), len(tried)
        if plainest is not tried[row]:
            extended = outcomes[[*range(last), row]]
            self._referee.settle(calls, last, extended)
            if extended.is_defined[last] and extended.ranks[last].min() == wanted:
                return calls, extended, last
        return calls[:last], outcomes, row
