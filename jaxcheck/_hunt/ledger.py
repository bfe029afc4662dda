"""The points of a hunt, gathered from every shape and transformation into one result."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcheck._engine.outcomes import Outcomes
from jaxcheck._engine.sweep import Sweeper
from jaxcheck._inputs.batch import Calls
from jaxcheck._numerics.arrays import Flags
from jaxcheck._numerics.decide import Rank
from jaxcheck._render import text
from jaxcheck._report import Report, rank
from jaxcheck._sweep_report import Branch, Sweep


@dataclasses.dataclass(frozen=True)
class Tried:
    """Points of one function at one shape, and what came of them.

    Attributes:
        found: The row of the failure to show, if there is one.
        snippet: Gives code that repeats it.
        setting: Words for how these points differ from the example, beyond their floats.
    """

    sweeper: Sweeper
    calls: Calls
    outcomes: Outcomes
    found: int | None
    snippet: Callable[[], str]
    setting: str = ""

    @property
    def is_judged(self) -> Flags:
        outcomes = self.outcomes
        return np.asarray(outcomes.is_defined & (outcomes.ranks.min(1) != Rank.INCONCLUSIVE))

    @property
    def rank(self) -> int:
        return Rank.PASS if self.found is None else int(self.outcomes.ranks[self.found].min())


class Ledger:
    def __init__(self) -> None:
        self._parts: list[Tried] = []

    def add(self, tried: Tried) -> None:
        self._parts.append(tried)

    @property
    def count(self) -> int:
        return sum(len(part.calls) for part in self._parts)

    @property
    def is_decided(self) -> bool:
        """Whether a fault has been found that is not a matter of precision."""
        return any(part.rank <= Rank.WRONG for part in self._parts)

    def result(self, own: Tried, notes: list[str], unreached: tuple[Branch, ...]) -> Sweep:
        """Put first `own`, which starts with the user's point. That counts whatever its verdict."""
        parts = [own, *self._parts]
        kept = [part.is_judged for part in parts]
        kept[0][0] = True
        notes = [*notes, *_left_out(parts, kept), *own.sweeper.notes]
        pairs = [(part, rows) for part, rows in zip(parts, kept, strict=True) if rows.any()]
        sweeps = [_swept(part, rows) for part, rows in pairs]
        n = min(range(len(pairs)), key=lambda n: (pairs[n][0].rank, _gravity(sweeps[n])))
        part, starts = pairs[n][0], np.cumsum([0, *map(len, sweeps)])

        def locate(index: int) -> tuple[int, int]:
            owner = int(np.searchsorted(starts, index, "right")) - 1
            return owner, index - int(starts[owner])

        def arguments(index: int) -> tuple[Any, ...]:
            owner, row = locate(index)
            return sweeps[owner].args_at(row)

        def explain(index: int) -> Report:
            owner, row = locate(index)
            report, setting = sweeps[owner][row], pairs[owner][0].setting
            return dataclasses.replace(report, notes=(setting,) * bool(setting) + report.notes)

        return dataclasses.replace(
            sweeps[n],
            verdicts=tuple(verdict for sweep in sweeps for verdict in sweep.verdicts),
            max_errors=np.concatenate([sweep.max_errors for sweep in sweeps]),
            notes=tuple(dict.fromkeys(notes)),
            unreached=unreached,
            _worst_index=int(starts[n]) + sweeps[n]._worst_index,
            _explain=explain,
            _arguments=arguments,
            _snippet="" if part.found is None else part.snippet(),
            _reports={},
        )


def _swept(part: Tried, rows: Flags) -> Sweep:
    worst = None if part.found is None else int(rows[: part.found].sum())
    return part.sweeper.result(part.calls[rows], part.outcomes[rows], worst)


def _gravity(sweep: Sweep) -> int:
    return rank(sweep.verdict)


def _left_out(parts: list[Tried], kept: list[Flags]) -> list[str]:
    reasons: collections.Counter[str] = collections.Counter()
    for part, rows in zip(parts, kept, strict=True):
        is_defined = part.outcomes.is_defined[~rows]
        reasons["f is not finite"] += int((~is_defined).sum())
        reasons["the gradient is too large for its dtype, or too faint to judge"] += (
            is_defined.sum()
        )
    counts = [f"{count:,} where {why}" for why, count in reasons.items() if count]
    tried = text.count(sum(map(len, kept)), "point")
    return [f"Tried {tried}, and left out {'; '.join(counts)}."] if counts else []
