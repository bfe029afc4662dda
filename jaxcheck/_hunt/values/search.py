"""A hunt among the floats: try points, sort out the failures, confirm one and simplify it."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._engine.orders import prepare
from jaxcheck._engine.outcomes import Outcomes
from jaxcheck._engine.sweep import Sweeper
from jaxcheck._evaluate.observer import Observer
from jaxcheck._evaluate.program import first
from jaxcheck._hunt.account import listed
from jaxcheck._hunt.ledger import Tried
from jaxcheck._hunt.state import MOST_POINTS, Hunt
from jaxcheck._hunt.values import aim
from jaxcheck._hunt.values.candidates import Values, candidates, distinct
from jaxcheck._hunt.values.overflow import Overflows
from jaxcheck._hunt.values.shrink import simplified
from jaxcheck._inputs.batch import Calls
from jaxcheck._jaxpr import replay
from jaxcheck._numerics.arrays import Flags
from jaxcheck._numerics.decide import Rank
from jaxcheck._numerics.draws import Purpose
from jaxcheck._render import text

# Aimed points take at most this share of the budget, from the random draws.
AIMED_SHARE = 1 / 4
# The search for them may take this long, and so may that for overflows. An evaluation is worth
# this many of f, or this time.
AIM_SECONDS, AIM_COST, LEAST_SECONDS = 10.0, 4, 2e-4
# Each round of simplifying may try this share of the points.
TRIES_SHARE = 1 / 8
# Extreme inputs often keep a loop from ending. This limit holds if the example is within it.
FEW_ITERATIONS = 2**12


def search(hunt: Hunt, budget: int) -> Tried:
    """The points tried, of which the first is the example."""
    hunter, example, account = _Hunter(hunt), hunt.subject.example, hunt.account
    tried, account.varied["values"] = hunter.run(budget), ""
    if len(tried.calls) > 1:
        counts = {"aimed at branches": hunter.aimed, "just short of an overflow": hunter.moved_back}
        chosen = " and ".join(f"{text.count(n, 'point')} {how}" for how, n in counts.items() if n)
        names = listed([x.name for x in example.leaves])
        account.varied["values"] = f"the values of {names}" + f", with {chosen}" * bool(chosen)
        account.moved |= set(example.checked)
    return tried


class _Hunter:
    def __init__(self, hunt: Hunt) -> None:
        subject = hunt.subject
        self._hunt, self._subject = hunt, subject
        self._triage, self._iterations = hunt.triage, replay.MOST_ITERATIONS
        self._example, self._options = subject.example, subject.options
        self._given, self._problem = first(subject.problem.points.values), subject.problem
        self.aimed = self.moved_back = 0
        # The scout tries the points, with short loops. The referee confirms as `check` would.
        self._scout = self._referee = subject.sweeper
        if subject.program and replay.may_not_end(subject.program.trace.pullback):
            args = self._example.build(*self._example.arrays)[0]
            with replay.giving_up_after(FEW_ITERATIONS):
                hasty, _ = prepare(subject.f, args, self._options, MOST_POINTS)
                problem = hasty.problem(self._example)
                run = problem.wide
            if all(np.isfinite(x).all() for x in (*run.outputs, *run.gradients)):
                self._scout = Sweeper(subject.f, hasty, self._options)
                self._problem, self._iterations = problem, FEW_ITERATIONS
        subject.iterations = self._iterations

    def run(self, budget: int) -> Tried:
        rng = np.random.default_rng([self._options.seed, Purpose.POINTS])
        tried = list(candidates(self._example, budget, rng))
        most = int(AIMED_SHARE * budget)
        aimed = self._subject.observing(functools.partial(self._aimed, tried, most, rng)) or []
        tried, self.aimed = tried[: budget - len(aimed)] + aimed, len(aimed)
        calls, outcomes = self._try(tried)
        if rows := self._move_back(tried, outcomes):
            calls, outcomes[rows] = self._points(tried), self._try([tried[n] for n in rows])[1]
        self._triage.excuse(calls, outcomes)
        found = self._first_confirmed(calls, outcomes)
        if found is not None:
            calls, outcomes, found = self._with_plainest(tried, outcomes, found)
        f, options = self._subject.f, self._options
        code = functools.partial(snippet.for_test, f, calls, found or 0, options)
        self._hunt.account.remarks += self._scout.notes
        return Tried(self._referee, calls, outcomes, found, code)

    def _aimed(
        self, blind: list[Values], most: int, rng: np.random.Generator, observer: Observer
    ) -> list[Values]:
        if not (most and any(observer.branches.sites[n].has_boundary for n in observer.rows)):
            return []
        if sum(x.size for x in self._given) > aim.MOST_COORDINATES:
            self._hunt.account.remarks.append(
                f"No point was aimed at a branch, since more than {aim.MOST_COORDINATES:,} "
                "coordinates are checked. Select fewer with wrt."
            )
            return []
        search = aim.Aim(observer, self._points(blind), self._evaluations, rng)
        return distinct(self._example, search.points(most), blind[: len(blind) - most])[:most]

    def _move_back(self, tried: list[Values], outcomes: Outcomes) -> list[int]:
        """Put points just short of an overflow in the place of some at which f is not finite."""
        rows: list[int] = np.flatnonzero(~outcomes.is_defined).tolist()
        if not (rows and outcomes.is_defined[0]):
            return []
        overflows = Overflows(self._example, self._problem)
        with replay.giving_up_after(self._iterations):
            before = overflows.points_before([tried[n] for n in rows], self._evaluations)
        before = distinct(self._example, before, tried)[: len(rows)]
        # The last rows, so that a plainer point that fails is still found first.
        rows, self.moved_back = rows[len(rows) - len(before) :], len(before)
        for row, point in zip(rows, before, strict=True):
            tried[row] = point
        return rows

    @property
    def _evaluations(self) -> int:
        return int(AIM_SECONDS / max(AIM_COST * self._problem.program.seconds, LEAST_SECONDS))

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

        most_tries = math.ceil(TRIES_SHARE * self._hunt.affordable_points)
        # Where the example itself fails, it is no longer the point to go back to.
        plain = [
            np.ones_like(x) if row == 0 and x.size <= snippet.LONGEST_LITERAL else x
            for x in self._given
        ]
        plainest = simplified(self._example.leaves, tried[row], plain, still_fail, most_tries)
        calls, last = self._points([*tried, plainest]), len(tried)
        if plainest is not tried[row]:
            extended = outcomes[[*range(last), row]]
            self._referee.settle(calls, last, extended)
            if extended.is_defined[last] and extended.ranks[last].min() == wanted:
                return calls, extended, last
        return calls[:last], outcomes, row
