"""One implementation against another, whose gradient stands in for the differences."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcheck._engine import referee
from jaxcheck._engine.reference_rounding import with_rounding
from jaxcheck._errors import one_line
from jaxcheck._evaluate.foreign import Borrowed
from jaxcheck._evaluate.program import all_finite, first
from jaxcheck._explain import patterns, summary
from jaxcheck._explain.culprits import divergence
from jaxcheck._explain.culprits.diagnose import diagnose
from jaxcheck._jaxpr.paths import LeafPath
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._numerics.arrays import Floats, PerPoint, largest
from jaxcheck._numerics.budget import (
    FORMULA_RTOL,
    ErrorBudget,
    limits,
)
from jaxcheck._numerics.decide import Rank, Standard, decide, is_ok
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._report import Culprit, LeafReport, Report, Verdict
from jaxcheck._verify.driver import Examination, examine
from jaxcheck._verify.hypotheses.branch import takes_other_branches
from jaxcheck._verify.measure import (
    cotangents,
    differences,
    faint,
    formula,
    kinks,
    noise,
    refine,
)
from jaxcheck._verify.measure.directions import coordinates
from jaxcheck._verify.measure.finding import Finding
from jaxcheck._verify.measure.model_error import SOLVER_RTOL
from jaxcheck._verify.problem import Problem, remembered, variation


def compared(ours: Problem, theirs: Problem) -> Report:
    """A leaf for each input, and then one for each output."""
    outputs = [_output(ours, theirs, n) for n in range(len(ours.cotangent))]
    checks = referee.Checks(ours, theirs, have_same_values=all(leaf.ok for leaf in outputs))
    judged = _by_differences if isinstance(theirs.program.derivative, Borrowed) else _gradient
    inputs = [judged(ours, theirs, n, checks) for n in range(len(ours.scales))]
    culprits, notes = [], []
    if not all(leaf.ok for leaf in inputs + outputs):
        findings = (
            finding.concluding(Rank.IMPRECISE, finding.reason)
            if leaf.verdict == Verdict.IMPRECISE and finding.verdict.ok
            else finding
            for leaf, finding in zip(inputs, checks.own.findings, strict=True)
        )
        culprits = diagnose(dataclasses.replace(checks.own, findings=list(findings)))
        notes += checks.own.notes
        if not checks.is_foreign:
            culprits += [
                dataclasses.replace(culprit, explanation=f"in the reference, {culprit.explanation}")
                for culprit in diagnose(checks.other)
            ]
            notes += checks.other.notes
    return _report(ours, theirs, inputs, outputs, culprits, notes)


def of_values(ours: Problem, theirs: Problem) -> Report:
    outputs = [_output(ours, theirs, n) for n in range(len(ours.cotangent))]
    return _report(ours, theirs, [], outputs, [], [])


def _report(
    ours: Problem,
    theirs: Problem,
    inputs: list[LeafReport],
    outputs: list[LeafReport],
    culprits: list[Culprit],
    notes: list[str],
) -> Report:
    """With the divergence, which comes after a cause that has been proved."""
    known = ours.program.notes
    remarks = theirs.program.notes if theirs.program.derivative.is_autodiff else []
    notes = known + [f"In the reference: {note}" for note in remarks if note not in known] + notes
    for leaves in outputs, inputs:
        if (n := _most_telling(leaves)) is not None:
            try:
                parted = divergence.blame(ours, theirs, n, backward=leaves is inputs)
            except Exception as error:
                parted = []
                notes.append(f"The search for the divergence failed ({one_line(error)}).")
            is_known = leaves is inputs or any(x.kind == "rule" for x in culprits)
            culprits = culprits + parted if is_known else parted + culprits
            break
    leaves, distinct = [*inputs, *outputs], tuple(dict.fromkeys(notes))
    return Report(
        tuple(leaves), tuple(culprits), distinct, "against the reference", ours.options.seed
    )


def _most_telling(leaves: list[LeafReport]) -> int | None:
    """The wrong leaf with the largest error, in which the least is lost to noise."""
    errors = {n: x._error or 0 for n, x in enumerate(leaves) if x.verdict == Verdict.WRONG}
    return max(errors, key=errors.__getitem__, default=None)


def _allowed(ours: Problem, expected: Any, share: float, terms: PerPoint) -> Floats:
    """Some share of the largest element, for two functions that need only be equal as rounded."""
    options = ours.options
    if options.rtol is not None:
        return np.asarray((options.atol or 0.0) + options.rtol * np.abs(expected))
    floor = max(share * largest(expected), referee.CANCELLED * largest(terms), options.atol or 0.0)
    return np.full(np.shape(expected), floor)


def _rounding(paths: Iterable[LeafPath]) -> float:
    """The share by which constants, approximations and solvers may part two right functions."""
    units = [(epsilon(path.forward), path.solver) for path in paths]
    shares = (max(unit * limits(unit).opaque, SOLVER_RTOL * bool(solver)) for unit, solver in units)
    return max([FORMULA_RTOL, *shares])


def _output(ours: Problem, theirs: Problem, n: int) -> LeafReport:
    output = ours.program.outputs[n]
    output = dataclasses.replace(output, path=f"output{output.path}")
    natives = first([ours.native.outputs[n], theirs.native.outputs[n]])
    expected = theirs.wide.outputs[n][0]
    paths = (path for side in (ours, theirs) for path in side.program.paths if n in path.outputs)
    # With no leaf on its way, the output still has the rounded constants of its dtype.
    paths_or_own = list(paths) or [LeafPath(output.dtype, output.dtype, frozenset({n}))]
    allowed = _allowed(ours, expected, _rounding(paths_or_own), variation(theirs, frozenset({n})))
    if not np.isfinite(natives).all():
        words = f"of {'the reference' if np.isfinite(natives[0]).all() else 'f'} is not finite."
        return summary.of_values(output, natives[0], natives[1], allowed, words)
    is_differentiated = any(n in path.outputs for path in ours.program.paths)
    plain = differences.plain_outputs(ours) if is_differentiated else ours.wide.outputs
    values = ours.wide.outputs[n][0], plain[n][0]
    if ours.options.rtol is None and any((np.abs(y - expected) > allowed).any() for y in values):
        allowed = allowed + sum(noise.between_runs(side, n)[0] for side in (ours, theirs))
    words = "has another value in f than in the reference."
    leaf = summary.of_values(output, values[0], expected, allowed, words)
    if not leaf.ok:
        return leaf
    words = "has another value in f, without autodiff, than in the reference."
    return summary.of_values(output, values[1], expected, allowed, words)


def _gradient(ours: Problem, theirs: Problem, n: int, checks: referee.Checks) -> LeafReport:
    """Gradients that are not plainly equal are each checked, and then compared as rounded."""
    # At a single cotangent, a rule that is not linear in it could agree by chance.
    pairs = [(ours, theirs), (cotangents.second(ours), cotangents.second(theirs))]
    unequal = [pair for pair in pairs if not _are_equal(*pair, n)]
    report = _as_rounded(*(unequal or pairs)[0], n)
    if unequal or takes_other_branches(ours, n).any() or _differ_faintly(ours, theirs, n):
        own = checks.own.findings[n]
        # Gradients that agree as rounded need a word on the reference only if that of f fails.
        if checks.can_check_theirs and not (checks.is_foreign and report.ok and own.verdict.ok):
            report = _refereed(report, own, checks.other.findings[n], ours, theirs)
        elif report.verdict == Verdict.WRONG:
            report = _described(report, own, ours, theirs)
            report = referee.ruled(report, Verdict.WRONG, f"{report.explanation} {_on_f(own)}")
        elif report.ok and not own.verdict.ok:
            report = referee.ruled(report, own.verdict, referee.words(own))
    report = dataclasses.replace(report, _is_gradient=True)
    return with_rounding(report, ours, theirs, n, checks) if report.ok else report


def _differ_faintly(ours: Problem, theirs: Problem, n: int) -> bool:
    """Whether the gradients part in elements of an output that others drown."""
    if not faint.may_drown(ours, n):
        return False
    is_drowned, evened = faint.evened(ours, n)
    return bool(is_drowned[0]) and not _are_equal(evened, _weighted_like(theirs, evened), n)


@remembered
def _weighted_like(theirs: Problem, ours: Problem) -> Problem:
    return theirs.weighted(ours.cotangent)


def _by_differences(ours: Problem, theirs: Problem, n: int, checks: referee.Checks) -> LeafReport:
    """The gradient of `f` against the slopes of a reference that has no gradient of its own."""
    finding = _as_inexact(theirs, _rounding(ours.program.paths)).findings[n]
    words = referee.words(finding).replace(patterns.TRUTH, "the reference's slope")
    if finding.verdict == Verdict.WRONG:
        words += f" {_on_f(checks.own.findings[n])}"
    report = summary.leaf_report(finding, words)
    report = dataclasses.replace(report, dtype=str(ours.program.leaves[n].dtype))
    return with_rounding(report, ours, theirs, n, checks) if report.ok else report


@remembered
def _as_inexact(theirs: Problem, share: float) -> Examination:
    return examine(dataclasses.replace(theirs, inexactness=share))


def _on_f(own: Finding) -> str:
    if own.verdict in (Verdict.WRONG, Verdict.STOPPED):
        return "Finite differences say that f is off."
    return "It is right for f itself, so the functions differ." if own.verdict.ok else ""


def _are_equal(ours: Problem, theirs: Problem, n: int, *, roughly: bool = False) -> bool:
    """Whether the wide gradients agree in every element; or `roughly`, but for their own noise."""
    analytic, slopes = ours.wide.gradients[n], Slopes.of(theirs.wide.gradients[n], 0.0)
    nothing, sides = np.zeros_like(analytic), (ours, theirs)
    share = _rounding(side.program.paths[n] for side in sides) if roughly else 0.0
    budget = ErrorBudget(
        differences=nothing,
        function_noise=nothing + referee.CANCELLED * referee.terms(theirs, n),
        gradient_noise=sum((noise.of_gradient(side, n) for side in sides if roughly), nothing),
        model_error=share * np.abs(slopes.value),
        kink=nothing,
        tolerance=refine.tolerance(ours, coordinates(ours, n), slopes.value),
        unresolved=nothing,
        is_measured=nothing == 0,
    )
    is_finite = all_finite([ours.native.gradients[n], theirs.native.gradients[n], slopes.value])
    standard = Standard(limit=formula.limit(ours, n), negligible=np.inf)
    return bool(is_finite[0] and is_ok(decide(analytic, slopes, budget, standard).ranks[0]))


def _as_rounded(ours: Problem, theirs: Problem, n: int) -> LeafReport:
    leaf, sides = ours.program.leaves[n], (ours, theirs)
    natives = [side.native.gradients[n] for side in sides]
    flats = [side.wide.gradients[n] for side in sides] if all_finite(natives)[0] else natives
    actual, expected = (leaf.unflatten_gradient(flat[0] / ours.weight) for flat in flats)
    share = _rounding(side.program.paths[n] for side in sides)
    allowed = _allowed(ours, expected, share, referee.terms(theirs, n))
    return summary.of_values(leaf, actual, expected, allowed)


def _refereed(
    report: LeafReport, own: Finding, other: Finding, ours: Problem, theirs: Problem
) -> LeafReport:
    """Let the differences of each function say which of two unequal gradients is off."""
    n, is_off = own.leaf, [x.verdict in (Verdict.WRONG, Verdict.STOPPED) for x in (own, other)]
    if report.verdict == Verdict.NONFINITE:
        side, finding = ("f", own) if own.verdict == report.verdict else ("the reference", other)
        return referee.ruled(report, report.verdict, f"in {side} {referee.words(finding)}")
    # A surrogate gradient is off on both sides, and on purpose.
    if report.ok and (all(is_off) or not any(is_off)):
        if own.verdict != Verdict.INCONCLUSIVE or _are_equal(ours, theirs, n, roughly=True):
            return report
        return referee.ruled(report, own.verdict, referee.words(own))
    if all(is_off):
        ruling = "Finite differences say that both are off."
    elif any(is_off):
        ruling = f"Finite differences say that {'f' if is_off[0] else 'the reference'} is off."
    elif Verdict.NONSMOOTH in (own.verdict, other.verdict) and _agree_nearby(ours, theirs, n):
        words = "is taken on a kink, where the two choose different slopes. They agree beside it."
        return referee.ruled(report, Verdict.NONSMOOTH, words)
    elif not (own.verdict.ok and other.verdict.ok):
        ruling = "Finite differences cannot tell which is off."
    elif own.outcome.is_zero[0] and other.outcome.is_zero[0]:
        return referee.ruled(report, Verdict.PASS, "")
    else:
        ruling = "Each gradient is right for its own function, so the functions differ."
    report = _described(report, own if is_off[0] else other, ours, theirs)
    return referee.ruled(report, Verdict.WRONG, f"{report.explanation} {ruling}")


def _described(report: LeafReport, off: Finding, ours: Problem, theirs: Problem) -> LeafReport:
    """The report with the pattern of its gap."""
    n, actual, expected = off.leaf, report.analytic, report.numeric
    leaf = ours.program.leaves[n]
    assert actual is not None and expected is not None
    # The two gradients agree within the tolerance, so report the gap from the differences.
    if report.ok:
        return summary.leaf_report(off, referee.words(off))
    allowed = np.full(leaf.shape, report.worst[0].tolerance)
    if ours.options.rtol is not None:
        allowed = _allowed(ours, expected, 0, np.zeros(1))
    inputs, wrong = leaf.unflatten(ours.points.values[n][0]), np.abs(actual - expected) > allowed
    words = patterns.describe(actual, expected, allowed, wrong, inputs, "the reference's gradient")
    return referee.ruled(
        report, report.verdict, words + _through(ours, theirs, n, largest(allowed))
    )


def _through(ours: Problem, theirs: Problem, leaf: int, allowed: float) -> str:
    """Which outputs' cotangents the disagreement comes through, if not all."""
    outputs, names = ours.program.outputs, []
    for n, output in enumerate(outputs if len(outputs) > 1 else ()):
        alone = [weights * (m == n) for m, weights in enumerate(ours.cotangent)]
        actual, expected = (side.weighted(alone).wide.gradients[leaf] for side in (ours, theirs))
        if largest(actual - expected) > allowed:
            names.append(output.name)
    is_partial = 0 < len(names) < len(outputs)
    return f" They differ only through {' and '.join(names)}." if is_partial else ""


def _agree_nearby(ours: Problem, theirs: Problem, leaf: int) -> bool:
    nearby = [beside for _, beside in kinks.neighbours(ours, leaf)]
    return bool(nearby) and all(
        _as_rounded(x, theirs.moved(x.points.values), leaf).ok for x in nearby
    )
