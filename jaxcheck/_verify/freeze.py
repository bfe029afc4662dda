"""Judging a gradient that `stop_gradient` cuts on purpose."""

import dataclasses

from jaxcheck._evaluate.program import ReplayError
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.source import Place
from jaxcheck._report import Verdict
from jaxcheck._verify.formula import Finding, judge_formula
from jaxcheck._verify.problem import Site


class Freezer:
    """Judges the leaves of one site, with and without the stopped values held constant."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._sites: dict[frozenset[Place], Site] = {frozenset(): site}
        self.notes: list[str] = []

    def judge(self, leaf: int) -> Finding:
        if self._site.options.stop_gradient == "freeze":
            choices = [*self._choices(leaf), frozenset()]
            findings = self._judge_until_ok(leaf, choices)
            return findings[-1] if findings[-1].verdict.ok else findings[0]
        finding = judge_formula(self._site, leaf)
        if finding.verdict != Verdict.WRONG:
            return finding
        frozen = self._judge_until_ok(leaf, self._choices(leaf))
        if frozen and frozen[-1].verdict.ok:
            return dataclasses.replace(finding, verdict=Verdict.STOPPED, stops=frozen[-1].stops)
        # With the deliberate part taken out, the numbers show the real fault more clearly.
        is_clearer = frozen and frozen[0].verdict == Verdict.WRONG
        return frozen[0] if is_clearer and any(not p.package for p in frozen[0].stops) else finding

    def _judge_until_ok(self, leaf: int, choices: list[frozenset[Place]]) -> list[Finding]:
        findings = []
        for places in choices:
            try:
                if places not in self._sites:
                    self._sites[places] = frozen_site(self._site, places)
                finding = judge_formula(self._sites[places], leaf)
            except ReplayError:
                if not places:
                    raise
                self.notes.append("stop_gradient could not be frozen, since that needs vmap.")
                continue
            findings.append(dataclasses.replace(finding, stops=places))
            if finding.verdict.ok:
                break
        return findings

    def _choices(self, leaf: int) -> list[frozenset[Place]]:
        if isinstance(self._site.program, TracedProgram):
            return choices_for(self._site.program, leaf)
        if self._site.options.stop_gradient == "freeze":
            self.notes.append("stop_gradient cannot be frozen in a function that is not traced.")
        return []


def choices_for(program: TracedProgram, leaf: int) -> list[frozenset[Place]]:
    """Sets of calls to freeze, likeliest first.

    Some libraries stop a value and restore its derivative by a rule, as lineax does with a
    factorisation. Freezing that would break the function, so each is also tried unfrozen.
    """
    places = stop_places(program)
    reaching = {place for place, leaves in places.items() if leaves >> leaf & 1}
    packages = sorted({place.package for place in reaching} - {""})
    choices = [frozenset(places)]
    choices += [frozenset(p for p in places if p.package != package) for package in packages]
    choices.append(frozenset(place for place in places if not place.package))
    return [choice for choice in dict.fromkeys(choices) if choice & reaching]


def frozen_site(site: Site, places: frozenset[Place]) -> Site:
    assert isinstance(site.program, TracedProgram)
    return site.under(site.program.frozen(places))


def stop_places(program: TracedProgram) -> dict[Place, int]:
    """Each line that calls `stop_gradient`, with a bit mask of the leaves that reach it.

    JAX's own calls are left out: those in `logsumexp` or `solve` do not change the derivative.
    """
    places: dict[Place, int] = {}
    for eqn in structure.walk(program.trace.function):
        leaves = program.trace.dependence.of(eqn)
        if eqn.primitive.name == "stop_gradient" and leaves and not source.is_from_jax_library(eqn):
            place = source.place(eqn)
            if program.freezable is None or place in program.freezable:
                places[place] = places.get(place, 0) | leaves
    return places
