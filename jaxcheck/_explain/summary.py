"""From findings to the plain data of a report."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate import reductions
from jaxcheck._explain import describe, kernel_words, messages, shared
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.paths import Loop
from jaxcheck._numerics.arrays import Floats, largest, relative_errors, unbounded
from jaxcheck._numerics.slopes import Depth
from jaxcheck._render import text
from jaxcheck._report import Culprit, LeafReport, Mismatch, Report, Samples, StepCurve, Verdict
from jaxcheck._verify import plan
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure import differences, model_error
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.finding import Excuse, Finding, Reason
from jaxcheck._verify.measure.formula import noise_of
from jaxcheck._verify.problem import gradient_size

MOST_MISMATCHES, MOST_LISTED_VALUES = 5, 1000
_EXCUSES = {
    Excuse.TIE: "Rounding puts your run on the other side of a near tie. The gradient of {} was "
    "judged as that of the piece which your run took.",
    Excuse.CANCELLING: "The gradient of {} is nearly zero because its terms cancel, so it was "
    "allowed a few roundings of those terms.",
    Excuse.NEAR_KINK: "The point is within a few roundings of a kink. The gradient of {} lies "
    "among those of the pieces that meet there.",
}


def report(
    examination: Examination,
    culprits: list[Culprit],
    sampled: Collection[int] = (),
    *,
    with_unused: bool = True,
) -> Report:
    """The report on one point. The coordinates of `sampled` leaves stand for random directions."""
    problem = examination.problem
    program = problem.program
    faulty = examination.with_verdict(Verdict.WRONG, Verdict.STOPPED)
    leaves = [
        leaf_report(x, messages.explanation(x, faulty, along_directions=x.leaf in sampled))
        for x in examination.findings
    ]
    notes, wrong = program.notes + examination.notes, examination.with_verdict(Verdict.WRONG)
    notes += kernel_words.notes(examination.parts) if examination.parts else []
    notes += [kernel_words.THROUGH_MAP] * any(x.kernels and x.comparison for x in faulty)
    for n in np.flatnonzero(examination.is_changed):
        output, plain = program.outputs[n], differences.plain_outputs(problem)[n][0]
        words = "has another value under autodiff than without it, as when a fwd rule is wrong."
        if wrong:
            notes.append(f"{output.name} {words}")
        else:
            value = problem.wide.outputs[n][0]
            leaves.append(of_values(output, value, plain, np.zeros(output.shape), words))
    pairs = zip(program.leaves, program.paths, strict=True)
    if unused := [leaf.name for leaf, path in pairs if with_unused and not path.outputs]:
        notes.append(f"The output does not depend on {text.listed(unused, 3)}.")
    for excuse, words in _EXCUSES.items():
        found = (x for x in examination.findings if excuse in x.excuses and x.verdict.ok)
        if names := [program.leaves[x.leaf].name for x in found]:
            notes.append(words.format(text.listed(names, 3)))
    as_is = (finding for finding in wrong if not finding.problem.variant.converges)
    if any(program.paths[finding.leaf].solver == Loop.OPAQUE for finding in as_is):
        notes.append(
            "f runs a loop to a tolerance, whose own error could not be measured. "
            f"{model_error.SOLVER_RTOL:.0e} of the largest slope was allowed for it."
        )
    around = examination.parts.around.program if examination.parts else program
    paths = [*program.paths, *around.paths]
    dtypes = " and ".join(sorted({str(path.reference) for path in paths}))
    reference, seed = f"differences in {dtypes}", problem.options.seed
    diagnosis = shared.diagnosis(examination)
    distinct = tuple(dict.fromkeys(filter(None, [diagnosis, *notes])))
    return Report(tuple(leaves), tuple(culprits), distinct, reference, seed, diagnosis)


def unmeasured(leaf: Leaf, verdict: Verdict, explanation: str) -> LeafReport:
    """For a verdict that needed no differences."""
    return LeafReport(
        **_identity(leaf),
        **_errors(np.array(np.nan), np.array(np.nan), np.array(0.0)),
        verdict=verdict,
        method="values",
        resolution=math.inf,
        explanation=explanation,
    )


def of_values(
    leaf: Leaf,
    actual: NDArray[Any],
    expected: NDArray[Any],
    tolerance: Floats,
    explanation: str = "",
) -> LeafReport:
    """Compare two arrays that are both at hand, so that no differences are needed."""
    actual, expected, tolerance = map(np.asarray, (actual, expected, tolerance))
    gaps = np.abs(actual - expected)
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    outside = ~is_finite | (gaps > tolerance)
    verdict = Verdict.WRONG if outside.any() else Verdict.PASS
    verdict = verdict if is_finite.all() else Verdict.NONFINITE
    order = np.lexsort((-np.nan_to_num(gaps, nan=np.inf).ravel(), ~outside.ravel()))
    worst = []
    for position in order[: int(outside.sum()) or MOST_MISMATCHES][:MOST_LISTED_VALUES]:
        index = _index(leaf, int(position))
        pair = actual[index].item(), expected[index].item()
        worst.append(Mismatch(index, *pair, 0.0, float(tolerance[index])))
    scale = largest(expected)
    return LeafReport(
        **_identity(leaf),
        **_errors(actual, expected, np.zeros(leaf.shape)),
        verdict=verdict,
        method="values",
        resolution=largest(tolerance) / scale if scale else math.inf,
        worst=tuple(worst),
        explanation=explanation if outside.any() else "",
        analytic=actual,
        numeric=expected,
        _is_gradient=False,
        _error=float(gaps.max()) / scale if scale else None,
    )


def leaf_report(finding: Finding, explanation: str) -> LeafReport:
    problem = finding.problem
    leaf = problem.program.leaves[finding.leaf]
    facts: dict[str, Any] = _identity(leaf) | {
        "verdict": finding.verdict,
        "method": plan.methods_of(problem)[finding.leaf],
        "explanation": explanation,
    }
    if finding.comparison is None:
        worst = _not_finite(finding, leaf) if finding.verdict == Verdict.NONFINITE else ()
        bare = unmeasured(leaf, finding.verdict, explanation)
        error = None if np.isnan(finding.outcome.error[0]) else float(finding.outcome.error[0])
        bars = max((max(x.bars) for x in finding.kernels), default=math.inf)
        return dataclasses.replace(
            bare, method=facts["method"], worst=worst, resolution=bars, _error=error
        )
    whole, now = describe.elements(finding), describe.claimed(finding, finding.comparison)
    resolution = _resolution(finding, finding.comparison[0])
    if finding.verdict != Verdict.WRONG:  # A fault around the kernels was measured without them.
        resolution = max([resolution, *(max(x.bars) for x in finding.kernels)])
    samples = Samples(now.analytic / problem.weight, now.slopes.value / problem.weight)
    return LeafReport(
        **facts,
        **_measured_errors(finding),
        resolution=resolution,
        native_error=float(finding.outcome.native_error[0]),
        worst=_worst(finding, leaf, whole),
        analytic=whole.analytic if whole else None,
        numeric=whole.numeric if whole else None,
        _curve=_curve(finding, leaf),
        _samples=None if whole else samples,
    )


def _not_finite(finding: Finding, leaf: Leaf) -> tuple[Mismatch, ...]:
    gradients, parts = finding.problem.native.gradients, 1 + leaf.is_complex
    places = reductions.not_finite(gradients, finding.leaf, parts * MOST_MISMATCHES)[2]
    places = np.unique(places // parts)[:MOST_MISMATCHES]
    if leaf.is_complex:
        values = leaf.unflatten_gradient(gradients[finding.leaf][0]).ravel()[places]
    else:
        values = reductions.picked(gradients, finding.leaf, places[None])[0]
    pairs = zip(places, values.tolist(), strict=True)
    return tuple(Mismatch(_index(leaf, n), x, math.nan, math.inf, 0.0) for n, x in pairs)


def _resolution(finding: Finding, now: Comparison) -> float:
    """The least fault in any one element that is sure to show, over the largest slope."""
    if finding.outcome.is_zero[0] or not now.slopes.scale:
        return math.inf
    if finding.resolution is not None:
        return finding.resolution
    if now.by_coordinate:
        return float(now.budget.total.max() / now.slopes.scale)
    # An element shows along a vector in proportion to its speed there.
    slowest = [np.abs(vector).min() for vector in now.directions.vectors]
    steepest = gradient_size(finding.problem, finding.leaf).peak[0]
    return float(np.min(now.budget.total / slowest) / steepest) if steepest else math.inf


def _curve(finding: Finding, leaf: Leaf) -> StepCurve | None:
    """The sequence of steps along the worst direction that had one."""
    now, weight = describe.claimed(finding, finding.evidence), finding.problem.weight
    rows = now.worst_first()
    if not (rows := rows[now.slopes.depth[rows] != Depth.ONE_STEP]).size:
        return None
    row = int(rows[0])
    sequence, place = now.slopes.sequence[row], now.slopes.row[row]
    is_taken = ~np.isnan(sequence.steps[place])
    lengths = sequence.steps[place, is_taken]
    element = int(now.directions.starts[row]) // (1 + leaf.is_complex)
    return StepCurve(
        _index(leaf, element) if now.by_coordinate else None,
        lengths,
        (sequence.up[place] - sequence.down[place])[is_taken] / (2 * lengths * weight),
        float(now.analytic[row] / weight),
        float(now.budget.total[row] / abs(weight)),
    )


def _identity(leaf: Leaf) -> dict[str, Any]:
    return {"path": leaf.path, "name": leaf.name, "shape": leaf.shape, "dtype": str(leaf.dtype)}


def _measured_errors(finding: Finding) -> dict[str, Any]:
    """Errors over every direction measured, but those that a kink excuses."""
    comparisons = {id(x): x for x in (finding.comparison, finding.elements) if x}.values()
    parts = [describe.claimed(finding, comparison) for comparison in comparisons]
    is_known = np.concatenate([now.mismatched | ~now.on_kink for now in parts])
    arrays = np.hstack([[now.analytic, now.slopes.value, noise_of(now)] for now in parts])
    errors = _errors(*arrays[:, is_known] / abs(finding.problem.weight))
    if (share := _share_of_largest(finding, parts)) is not None and finding.verdict.ok:
        share = max([share, *(x.share for x in finding.kernels)])
    return errors | {"_error": share}


def _share_of_largest(finding: Finding, parts: list[Comparison]) -> float | None:
    """The largest gap on the scale of `resolution`, or None if a failing leaf has no slope."""
    if finding.outcome.is_zero[0] and finding.verdict.ok:
        return math.nan
    shares = []
    for now in parts:
        scale = float(now.slopes.scale)
        if now.by_coordinate and finding.elements is not finding.comparison:
            scale = max(scale, gradient_size(finding.problem, finding.leaf).peak[0])
        shares += list(now.gaps[now.mismatched | ~now.on_kink] / scale) if scale else []
        if scale and finding.along_tie:  # Each element fits, so the gap shows only along the tie.
            shares.append(abs(np.subtract(*finding.along_tie)) / scale)
    return float(max(shares)) if shares else None


def _errors(analytic: NDArray[Any], numeric: NDArray[Any], noise: Floats) -> dict[str, Any]:
    gaps, relative = np.abs(analytic - numeric), relative_errors(analytic, numeric, noise)
    if not gaps.size:
        gaps = relative = np.array(np.nan)
    return {
        "max_abs_error": float(gaps.max()),
        "mean_abs_error": float(gaps.mean()),
        "max_rel_error": float(relative.max()),
        "mean_rel_error": float(relative.mean()),
    }


def _worst(finding: Finding, leaf: Leaf, whole: describe.Elements | None) -> tuple[Mismatch, ...]:
    # A hidden window shows in no gap, and the differences of noise are noise.
    if finding.elements is None or finding.reason in (Reason.HIDDEN_WINDOW, Reason.NOISY):
        return ()
    now, weight = describe.claimed(finding, finding.elements), finding.problem.weight
    if finding.verdict == Verdict.WRONG and not (finding.shows_native or now.wrong.any()):
        return ()
    rows = now.worst_first()
    if finding.shows_native:
        rows = np.argsort(-np.nan_to_num(now.gaps) * ~now.on_kink)
    elif now.wrong.any():  # Those confirmed, and then the other mismatches.
        rows = rows[now.mismatched[rows]]
    elif finding.verdict == Verdict.INCONCLUSIVE and finding.reason == Reason.NONE:
        rows = rows if now.mismatched.any() else np.argsort(-unbounded(now.slopes.error))
    found: dict[tuple[int, ...], Mismatch] = {}
    for row in rows[: 2 * MOST_MISMATCHES]:
        element, part = divmod(int(now.directions.starts[row]), 1 + leaf.is_complex)
        index, unit = _index(leaf, element), (-1j if part else 1) / weight
        pair = unit * float(now.analytic[row]), unit * float(now.slopes.value[row])
        if whole:
            pair = whole.analytic[index].item(), whole.numeric[index].item()
        bars = now.slopes.error[row], now.budget.of_gradient[row] + now.budget.kink[row]
        found.setdefault(index, Mismatch(index, *pair, *(float(bar / abs(weight)) for bar in bars)))
    return tuple(found.values())[:MOST_MISMATCHES]


def _index(leaf: Leaf, position: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, leaf.shape)))
