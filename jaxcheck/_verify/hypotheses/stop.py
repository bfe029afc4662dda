"""That `stop_gradient` cuts the gradient on purpose."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._evaluate.compiling import PointError, ReplayError
from jaxcheck._evaluate.program import Program
from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics.arrays import Indices
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import differences
from jaxcheck._verify.measure.finding import Finding
from jaxcheck._verify.problem import Problem

# Up to this many of the user's own calls are also tried one at a time. Each costs a compilation.
MOST_SINGLED_OUT = 4


def as_declared(problem: Problem, leaf: int, notes: list[str]) -> Problem:
    """The function with its stopped values held constant, if the user says that is meant."""
    if problem.options.stop_gradient != "freeze":
        return problem
    if not problem.program.is_traced:
        notes.append("stop_gradient cannot be frozen in a function that is not traced.")
    choices = _choices(problem.program, leaf)
    return (_frozen(problem, choices[0], notes) if choices else None) or problem


def declared(inquiry: Inquiry) -> Iterator[Trial]:
    """That only some of the calls are meant, as the others get their derivative back by a rule."""
    if inquiry.problem.variant.frozen:
        choices = [*_choices(inquiry.problem.program, inquiry.finding.leaf)[1:], frozenset()]
        for rows, other in _each(inquiry, choices, *set(Rank) - {Rank.PASS, Rank.NONSMOOTH}):
            yield Trial(rows, other)


def undeclared(inquiry: Inquiry) -> Iterator[Trial]:
    """That the gradient is right once the stopped values are held constant."""
    problem, as_written, is_clear = inquiry.problem, inquiry.finding, False
    if problem.options.stop_gradient == "freeze":
        return
    for rows, other in _each(inquiry, _choices(problem.program, as_written.leaf), Rank.WRONG):
        is_stopped = np.isin(np.arange(len(problem)), rows[is_ok(other.ranks)])
        stopped = as_written.concluding(Rank.STOPPED, as_written.reason, stops=other.stops)
        yield Trial(np.arange(len(problem)), stopped, is_stopped)
        if len(problem) == 1 and not is_clear and any(not x.package for x in other.stops):
            is_clear = True
            # A real fault is easier to describe with the user's deliberate stops frozen.
            yield Trial(rows, other)


def _each(
    inquiry: Inquiry, choices: list[frozenset[Place]], *ranks: Rank
) -> Iterator[tuple[Indices, Finding]]:
    """For each choice, the points that still have one of these verdicts, and theirs under it."""
    for places in choices:
        rows = inquiry.rows(*ranks)
        if rows.size and (frozen := _frozen(inquiry.problem.take(rows), places, inquiry.notes)):
            yield rows, inquiry.judge(frozen)


def _frozen(problem: Problem, places: frozenset[Place], notes: list[str]) -> Problem | None:
    try:
        differences.plain_outputs(frozen := problem.under(frozen=places))
    except ReplayError as error:
        if not places or isinstance(error, PointError):
            raise
        notes.append(f"stop_gradient could not be frozen ({error}).")
        return None
    return frozen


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
