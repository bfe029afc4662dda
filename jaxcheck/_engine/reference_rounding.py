"""How much more rounding costs an implementation than it costs its reference."""

import dataclasses

import numpy as np

from jaxcheck._engine import referee
from jaxcheck._explain import messages
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._numerics.arrays import largest, norm
from jaxcheck._numerics.budget import (
    FULL_PRECISION,
    SINGLE_EPSILON,
    limits,
)
from jaxcheck._numerics.decide import Rank
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._report import LeafReport, Verdict
from jaxcheck._verify import exceptions, gate
from jaxcheck._verify.exceptions import Distance
from jaxcheck._verify.measure import (
    cotangents,
    gaps,
    kinks,
    noise,
)
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import Problem, users_runs

# A kernel may lose this many times what rounding costs its reference.
REFERENCE_MULTIPLE = 4
# However lucky the reference, it may lose this many roundings: another order of summing costs them.
FREE_ROUNDINGS_FULL, FREE_ROUNDINGS_HALF = 1000, 2


def with_rounding(
    report: LeafReport, ours: Problem, theirs: Problem, n: int, checks: referee.Checks
) -> LeafReport:
    """Hold the user's gradients to the gate of `check`, and to the rounding of the reference."""
    agreed = Finding.unmeasured(ours, n, Rank.PASS, Reason.NONE)
    is_finite = all(gaps.native(run).gaps[n].is_finite[0] for run in users_runs(ours))
    # A vanishing gradient has no size to take a share of.
    vanishes = not largest(theirs.wide.gradients[n]) > referee.CANCELLED * largest(
        referee.terms(theirs, n)
    )
    if vanishes and is_finite and not gaps.native(ours).gaps[n].peak[0]:
        return report
    if not (is_finite and gate.enforce(ours, agreed).verdict.ok):
        agreed = checks.own.findings[n]  # Only the differences can tell a zero, or a kink.
        if agreed.verdict.ok:
            return dataclasses.replace(report, native_error=np.nan)
        if agreed.reason != Reason.NATIVE_ERROR:
            return referee.ruled(report, agreed.verdict, referee.words(agreed))
    if checks.is_foreign:  # It ran in float64, so it sets no standard for rounding.
        share = float(_rounded(ours, ours, n).share[0])
        report = dataclasses.replace(report, native_error=share)
        return (
            report
            if agreed.verdict.ok
            else referee.ruled(report, agreed.verdict, referee.words(agreed))
        )
    unit = theirs.program.paths[n].unit
    free = unit * (FREE_ROUNDINGS_FULL if limits(unit) is FULL_PRECISION else FREE_ROUNDINGS_HALF)
    sides = zip(
        gate.weightings(ours, n), [theirs, cotangents.positive(theirs) or theirs], strict=False
    )
    pairs = [(_rounded(ours, run, n), _rounded(theirs, alike, n)) for run, alike in sides]
    report = dataclasses.replace(report, native_error=max(float(own.share[0]) for own, _ in pairs))
    for own, other in sorted(pairs, key=lambda pair: -pair[0].share[0]):
        share, plain = own.share[0], other.share[0]
        is_worse = share > max(REFERENCE_MULTIPLE * plain, free, ours.options.rtol or 0)
        is_worse &= ours.options.native_rtol is None and largest(own.errors) > (
            ours.options.atol or 0
        )
        if is_worse and norm(own.errors)[0] > REFERENCE_MULTIPLE * _errors_nearby(other.run, n):
            if checks.own.findings[n].outcome.is_zero[0]:  # At a minimum no slope shows the terms.
                return dataclasses.replace(report, native_error=np.nan)
        elif agreed.verdict.ok:
            continue
        words = (
            f"has the right formula, but rounding puts it off by {messages.amount(share)} "
            f"in f, against {messages.amount(plain)} in the reference."
        )
        return referee.ruled(report, Verdict.IMPRECISE, words)
    return report


def _rounded(problem: Problem, run: Problem, leaf: int) -> Distance:
    """What rounding costs on the piece that it chose."""
    agreed = Finding.unmeasured(problem, leaf, Rank.PASS, Reason.NONE)
    distance = Distance.of(problem, run, agreed, np.ones(1, bool))
    return exceptions.across_tie(distance) if distance.share[0] > SINGLE_EPSILON**0.5 else distance


def _errors_nearby(problem: Problem, leaf: int) -> float:
    """The largest norm of the native error a few roundings away. One point's may be lucky."""
    leaves, unit = problem.program.leaves, problem.program.paths[leaf].unit
    nudges = [noise.VALUE_ROUNDINGS * max(unit, epsilon(each.dtype)) for each in leaves]
    rng, worst = problem.rng(Purpose.NUDGE), 0.0
    for _ in noise.PHASES:
        pairs = zip(problem.points.values, nudges, strict=True)
        values = (x * (1 + nudge * random_weights(rng, x.shape[-1])) for x, nudge in pairs)
        near = problem.moved(map(Leaf.rounded, leaves, values))
        if kinks.defined(near)[0].all():
            worst = max(worst, largest(norm(_rounded(near, near, leaf).errors)))
    return worst
