"""A search for leaks from start to end, and its report."""

import dataclasses
from typing import Any

import numpy as np

from jaxcheck._errors import UsageError, one_line
from jaxcheck._explain import messages, summary
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._leaks import culprit
from jaxcheck._leaks.rule import Rule
from jaxcheck._leaks.search import Leak, Search
from jaxcheck._leaks.subject import Subject
from jaxcheck._numerics.arrays import largest
from jaxcheck._numerics.draws import Purpose
from jaxcheck._report import Culprit, LeafReport, Mismatch, Report, Verdict


def searched(subject: Subject, name: str, allowed: Any, options: Options) -> Report:
    base, rng = subject(subject.x), np.random.default_rng([options.seed, Purpose.POINTS])
    rule = Rule.of(allowed, len(base[0]), len(subject.x))
    cuts = rule.cuts(rng, every=options.method == "coordinates")
    if not (groups := rule.groups(cuts)):
        raise UsageError("allowed forbids no pair of positions, so there is nothing to check.")
    leaf = Leaf("[0]", name, np.moveaxis(subject.x, 0, subject.axis).shape, subject.dtype)
    search, notes = Search(subject, rule, base, rng), list[str]()
    if not subject.is_replayed:
        notes.append("f could not be traced and replayed, so it ran in its own dtypes.")

    def report(found: LeafReport, *culprits: Culprit) -> Report:
        how = "moves in float64" if subject.is_replayed else "moves"
        return Report((found,), culprits, tuple(notes), how, options.seed)

    if obstacle := _obstacle(search, groups):
        return report(_leaf(leaf, *obstacle))
    leak = search.among(groups)
    if leak is None and rule.kind == "causal" and len(cuts) < rule.columns - 1:
        leak = search.among(rule.groups(np.array(list(search.pointed_at(cuts)), int)))
        notes += [] if leak else [_on_cuts(len(cuts), rule)]
    reach, leak = search.reach(leak)
    if leak is None:
        found = _leaf(leaf, *_doubt(search, bool(reach.moved.any())))
        return report(dataclasses.replace(found, _reach=reach))
    culprits = []
    try:
        culprits = culprit.blame(subject, rule, leak) if subject.is_replayed else []
    except Exception as error:
        notes.append(f"The search for the cause failed ({one_line(error)}). The verdict stands.")
    return report(dataclasses.replace(_leaking(leaf, subject, leak), _reach=reach), *culprits)


def _obstacle(search: Search, groups: list[Any]) -> tuple[Verdict, str] | None:
    """What keeps a change of the output from meaning anything."""
    subject, watched = search.subject, np.any(list(map(search.rule.unreached, groups)), 0)
    for output, y, again in zip(subject.outputs, search.base, subject(subject.x), strict=True):
        if (rows := np.flatnonzero(watched & np.isnan(y).reshape(len(y), -1).any(1))).size:
            return (
                Verdict.NONFINITE,
                f"cannot be checked: {output.name} holds NaN at position {rows[0]}.",
            )
        if largest(y - again) > subject.unit**0.5 * largest(y):
            return Verdict.INCONCLUSIVE, "cannot be judged: f gives another value each time."
    return None


def _doubt(search: Search, has_moved: bool) -> tuple[Verdict, str]:
    if not has_moved:
        return Verdict.INCONCLUSIVE, "cannot be judged: no move of it changed the output at all."
    if search.untested:
        return Verdict.INCONCLUSIVE, "cannot be judged: f is not finite when some positions move."
    return Verdict.PASS, ""


def _on_cuts(tried: int, rule: Rule) -> str:
    return (
        f"The future was moved at {tried:,} of the {rule.columns - 1:,} cuts between positions. "
        "A leak across only one of the others may go unseen, and method='coordinates' tries all."
    )


def _leaf(leaf: Leaf, verdict: Verdict, words: str) -> LeafReport:
    return dataclasses.replace(summary.unmeasured(leaf, verdict, words), _is_gradient=False)


def _leaking(leaf: Leaf, subject: Subject, leak: Leak) -> LeafReport:
    row, name = leak.element[0], subject.outputs[leak.output].name
    words = (
        f"leaks from its position {leak.column} to position {row} of {name}, which moves by "
        f"{messages.amount(leak.share)} when only that position is given other values."
    )
    after, before = (
        subject(x)[leak.output][leak.element].item() for x in (leak.after, leak.before)
    )
    worst = Mismatch((row, leak.column), after, before, 0.0, 0.0)
    errors = {"max_abs_error": abs(after - before), "max_rel_error": leak.share}
    return dataclasses.replace(_leaf(leaf, Verdict.LEAKS, words), worst=(worst,), **errors)
