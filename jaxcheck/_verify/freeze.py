"""Judging a gradient that `stop_gradient` cuts on purpose."""

import dataclasses

import numpy as np

from jaxcheck._evaluate.compiling import PointError, ReplayError
from jaxcheck._evaluate.program import Program
from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._report import Verdict
from jaxcheck._verify.finding import Finding
from jaxcheck._verify.formula import judge_formula
from jaxcheck._verify.problem import Problem

# Up to this many of the user's own calls are also tried one at a time. Each costs a compilation.
MOST_SINGLED_OUT = 4


def judge_with_stops(problem: Problem, leaf: int, notes: list[str]) -> Finding:
    """Judge the formula with and without the stopped values held constant."""
    choices, is_meant = _choices(problem.program, leaf), problem.options.stop_gradient == "freeze"
    if is_meant and not problem.program.is_traced:
        notes.append("stop_gradient cannot be frozen in a function that is not traced.")
    finding: Finding | None = None
    clearer: Finding | None = None
    for places in [*choices, frozenset()] if is_meant else [frozenset(), *choices]:
        rows = np.arange(len(problem))
        if finding is not None:
            rows = rows[~is_ok(finding.ranks) if is_meant else finding.ranks == Rank.WRONG]
        if not rows.size:
            break
        try:
            other = judge_formula(problem.take(rows).under(frozen=places), leaf)
        except ReplayError as error:
            if not places or isinstance(error, PointError):
                raise
            notes.append(f"stop_gradient could not be frozen ({error}).")
            continue
        other = dataclasses.replace(other, stops=places)
        if finding is None:
            finding = other
        elif is_meant:
            finding = finding.adopting(rows, other, is_ok(other.ranks))
        else:
            is_stopped = is_ok(other.ranks)
            finding = dataclasses.replace(finding, stops=places) if is_stopped.any() else finding
            finding = finding.ruled(rows[is_stopped], Rank.STOPPED)
            if clearer is None and len(problem) == 1 and any(not p.package for p in places):
                clearer = other
    assert finding is not None
    # With the deliberate part taken out, the numbers show a real fault more clearly.
    return clearer if clearer and clearer.verdict == finding.verdict == Verdict.WRONG else finding


def _choices(program: Program, leaf: int) -> list[frozenset[Place]]:
    """Sets of calls to freeze, likeliest first.

    A stopped value may get its derivative back by a rule, as the factorisation in an implicit
    solve does. Freezing that would break the function, so each is also tried unfrozen.
    """
    places = frozenset(program.stops)
    reaching = [place for place in program.stops if program.stops[place] >> leaf & 1]
    packages = sorted({place.package for place in reaching} - {""})
    own = [place for place in reaching if not place.package]
    choices = [places, *(frozenset(p for p in places if p.package != x) for x in packages)]
    choices.append(frozenset(place for place in places if not place.package))
    if 1 < len(own) <= MOST_SINGLED_OUT:
        choices += [places - {place} for place in own] + [frozenset({place}) for place in own]
    distinct: dict[frozenset[Place], frozenset[Place]] = {}
    for choice in choices:
        distinct.setdefault(choice.intersection(reaching), choice)
    return [choice for effect, choice in distinct.items() if effect]
