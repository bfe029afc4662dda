"""A hunt from start to end: try points, sort out the failures, confirm one and simplify it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._engine.orders import prepare
from jaxcheck._engine.sweep import Sweeper
from jaxcheck._evaluate.points import Points, most_at_once
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._hunt.candidates import Values, candidates
from jaxcheck._hunt.shrink import simplified
from jaxcheck._hunt.triage import Triage
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import replay
from jaxcheck._numerics.draws import Purpose
from jaxcheck._numerics.richardson import Flags
from jaxcheck._sweep_report import Sweep
from jaxcheck._verify.ranks import Rank
from jaxcheck._verify.screen import Outcomes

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
        self._site = compositions.site(self._example)
        self._triage = Triage(self._site)
        # One screens the points, and the other, whose loops run as in `check`, has the last word.
        self._screener = self._referee = Sweeper(f, compositions, options)
        program = self._site.program
        if isinstance(program, TracedProgram) and replay.may_not_end(program.trace.pullback):
            with replay.giving_up_after(FEW_ITERATIONS):
                hasty, _ = prepare(f, args, options, MOST_POINTS)
                run = hasty.site(self._example).wide
            if all(np.isfinite(x).all() for x in (*run.outputs, *run.gradients)):
                self._screener, self._iterations = Sweeper(f, hasty, options), FEW_ITERATIONS

    def affordable_points(self) -> int:
        site = self._site
        seconds = max(sum(site.evaluations) * site.program.seconds, 1e-9)
        by_time = int(np.clip(HUNT_SECONDS / seconds, FEWEST_POINTS, MOST_POINTS))
        return min(by_time, max(2, most_at_once(self._example)))

    def run(self, budget: int) -> Sweep:
        rng = np.random.default_rng([self._options.seed, Purpose.POINTS])
        tried = list(candidates(self._example.leaves, self._site.point.values, budget, rng))
        points, outcomes = self._screen(tried)
        self._triage.excuse(points, outcomes)
        found = self._first_confirmed(points, outcomes)
        if found is not None:
            points, outcomes, found = self._with_plainest(tried, outcomes, found)
        is_kept, notes = self._triage.kept(outcomes)
        is_kept[0] = True  # The user's own point counts, whatever its verdict.
        worst = None if found is None else int(is_kept[:found].sum())
        sweep = self._referee.result(points[is_kept], outcomes[is_kept], worst)
        code = "" if found is None else snippet.for_test(self._f, points, found, self._options)
        notes = list(dict.fromkeys([*notes, *self._screener.notes]))
        return dataclasses.replace(sweep, notes=tuple(notes), _snippet=code)

    def _points(self, tried: Sequence[Values]) -> Points:
        return Points.around(self._example, list(map(np.stack, zip(*tried, strict=True))))

    def _screen(self, tried: Sequence[Values]) -> tuple[Points, Outcomes]:
        points = self._points(tried)
        with replay.giving_up_after(self._iterations):
            return points, self._screener.outcomes(points, made_up=True)

    def _first_confirmed(self, points: Points, outcomes: Outcomes) -> int | None:
        """The gravest failure that a full check repeats. Those before it take its verdicts."""
        while True:
            ranks = np.where(outcomes.is_defined, outcomes.ranks.min(1), Rank.PASS)
            row = int(np.argmin(ranks))
            if ranks[row] >= Rank.INCONCLUSIVE:
                return None
            self._referee.settle(points, row, outcomes)
            self._triage.excuse(points, outcomes)
            if outcomes.is_defined[row] and outcomes.ranks[row].min() <= ranks[row]:
                return row

    def _with_plainest(
        self, tried: list[Values], outcomes: Outcomes, row: int
    ) -> tuple[Points, Outcomes, int]:
        """Add a plainer point that fails in the same way as that in `row`, if there is one."""
        wanted = outcomes.ranks[row].min()

        def still_fail(others: list[Values]) -> Flags:
            points, found = self._screen(others)
            self._triage.excuse(points, found)
            return np.asarray(found.is_defined & (found.ranks.min(1) == wanted))

        given, most_tries = (
            self._site.point.values,
            math.ceil(TRIES_SHARE * self.affordable_points()),
        )
        plainest = simplified(self._example.leaves, tried[row], given, still_fail, most_tries)
        points, last = self._points([*tried, plainest]), len(tried)
        if plainest is not tried[row]:
            extended = outcomes[[*range(last), row]]
            self._referee.settle(points, last, extended)
            if extended.is_defined[last] and extended.ranks[last].min() == wanted:
                return points, extended, last
        return points[:last], outcomes, row
