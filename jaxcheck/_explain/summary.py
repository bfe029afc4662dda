"""From findings to the plain data of a report."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate.program import FLOAT64, Indices
from jaxcheck._explain import describe
from jaxcheck._inputs.trees import Floats, Leaf
from jaxcheck._numerics.arrays import largest, relative_errors
from jaxcheck._render import text
from jaxcheck._report import Culprit, LeafReport, Mismatch, Report, Samples, StepCurve, Verdict
from jaxcheck._verify.comparison import PROOF, Survey
from jaxcheck._verify.formula import Finding
from jaxcheck._verify.run import Examination

MOST_MISMATCHES, MOST_LISTED_VALUES = 5, 1000


def report(examination: Examination, culprits: list[Culprit]) -> Report:
    site = examination.site
    program = site.program
    faulty = examination.with_verdict(Verdict.WRONG, Verdict.STOPPED)
    leaves = [_leaf_report(finding, faulty) for finding in examination.findings]
    notes = program.notes + examination.notes
    for n, plain in examination.changed_outputs.items():
        output = program.outputs[n]
        words = "has another value under autodiff than without it, as when a fwd rule is wrong."
        if examination.with_verdict(Verdict.WRONG):
            notes.append(f"{output.name} {words}")
        else:
            leaves.append(
                of_values(output, site.wide.outputs[n], plain, np.zeros(output.shape), words)
            )
    if unused := [program.leaves[n].name for n in sorted(program.unused)]:
        more = f" and {text.count(len(unused) - 3, 'other')}" if unused[3:] else ""
        notes.append(f"The output does not depend on {', '.join(unused[:3])}{more}.")
    if program.precision.iterative and examination.with_verdict(Verdict.WRONG):
        notes.append(
            "f runs a loop to a tolerance. If the gap is small, tighten it and check again."
        )
    dtypes = " and ".join(sorted(set(map(str, program.precision.reference))))
    notes = list(dict.fromkeys(notes))
    return Report(
        tuple(leaves), tuple(culprits), tuple(notes), f"differences in {dtypes}", site.options.seed
    )


def of_values(
    leaf: Leaf,
    actual: NDArray[Any],
    expected: NDArray[Any],
    tolerance: Floats,
    explanation: str = "",
) -> LeafReport:
    """Compare two arrays that are both at hand, so that no differences are needed."""
    gaps = np.abs(actual - expected)
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    outside = ~is_finite | (gaps > tolerance)
    verdict = Verdict.WRONG if outside.any() else Verdict.PASS
    verdict = verdict if is_finite.all() else Verdict.NONFINITE
    order = np.lexsort((-np.nan_to_num(gaps, nan=np.inf).ravel(), ~outside.ravel()))
    worst = []
    for position in order[: int(outside.sum()) or MOST_MISMATCHES][:MOST_LISTED_VALUES]:
        index = _index(leaf, int(position))
        worst.append(
            Mismatch(
                index, actual[index].item(), expected[index].item(), 0.0, float(tolerance[index])
            )
        )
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
    )


def _leaf_report(finding: Finding, faulty: list[Finding]) -> LeafReport:
    site, survey = finding.site, finding.survey
    leaf = site.program.leaves[finding.leaf]
    facts: dict[str, Any] = _identity(leaf) | {
        "verdict": finding.verdict,
        "method": site.methods[finding.leaf],
    }
    if survey is None:
        native = leaf.unflatten_gradient(site.native.gradients[finding.leaf])
        indices = [_index(leaf, n) for n in np.flatnonzero(~np.isfinite(native))[:MOST_MISMATCHES]]
        return LeafReport(
            **facts,
            **_errors(np.array(np.nan), np.array(np.nan), np.array(0.0)),
            resolution=math.inf,
            worst=tuple(Mismatch(i, native[i].item(), math.nan, math.inf, 0.0) for i in indices),
            explanation=finding.explanation,
        )
    explanation = finding.explanation
    if finding.verdict in (Verdict.WRONG, Verdict.STOPPED):
        explanation = f"{describe.pattern(finding, faulty)} {explanation}".strip()
    whole = describe.elements(finding)
    smooth = ~survey.slopes.kink
    resolution = math.inf
    if survey.scale and not finding.is_zero and smooth.any():
        is_wide = site.program.precision.reference[finding.leaf] == FLOAT64
        caught = survey.allowed + is_wide * (PROOF - 1) * survey.slopes.error
        resolution = float(caught[smooth].max() / survey.scale)
    return LeafReport(
        **facts,
        **_measured_errors(finding),
        resolution=resolution,
        worst=_worst(finding, leaf),
        explanation=explanation,
        analytic=whole.analytic if whole else None,
        numeric=whole.numeric if whole else None,
        _curve=_curve(finding, leaf),
        _samples=None if whole else _samples(finding),
    )


def _samples(finding: Finding) -> Samples:
    survey, weight = finding.survey, finding.site.weight
    assert survey is not None
    analytic = describe.claimed(finding, survey)
    return Samples(analytic / weight, survey.slopes.value / weight)


def _curve(finding: Finding, leaf: Leaf) -> StepCurve | None:
    """The ladder of the worst line that had one."""
    survey, weight = finding.worst_line()[0], finding.site.weight
    analytic, slopes = describe.claimed(finding, survey), survey.slopes
    rows = _worst_rows(finding, survey)
    rows = rows[slopes.depth[rows] != slopes.ONE_STEP]
    if not rows.size:
        return None
    row = int(rows[0])
    ladder, place = slopes.ladder[row], slopes.row[row]
    is_taken = ~np.isnan(ladder.steps[place])
    steps = ladder.steps[place, is_taken]
    element = int(survey.line(row).starts[0]) // (1 + leaf.is_complex)
    return StepCurve(
        _index(leaf, element) if survey.by_coordinate else None,
        steps,
        (ladder.up[place] - ladder.down[place])[is_taken] / (2 * steps * weight),
        float(analytic[row] / weight),
        float(survey.allowed[row] / abs(weight)),
    )


def _worst_rows(finding: Finding, survey: Survey) -> Indices:
    if finding.shows_native:
        gaps = np.abs(describe.claimed(finding, survey) - survey.slopes.value)
        return np.argsort(-np.nan_to_num(gaps) * ~survey.slopes.kink)
    return survey.worst_first(survey.wrong if survey.wrong.any() else None)


def _identity(leaf: Leaf) -> dict[str, Any]:
    return {"path": leaf.path, "name": leaf.name, "shape": leaf.shape, "dtype": str(leaf.dtype)}


def _measured_errors(finding: Finding) -> dict[str, Any]:
    """Errors over every line measured, but those on a kink, which have no true slope."""
    surveys = [s for s in {id(s): s for s in (finding.survey, finding.elements)}.values() if s]
    slopes = [survey.slopes for survey in surveys]
    smooth = ~np.concatenate([part.kink for part in slopes])
    analytic = np.concatenate([describe.claimed(finding, survey) for survey in surveys])
    numeric = np.concatenate([part.value for part in slopes])
    noise = np.concatenate([np.maximum(s.slopes.error, s.slack) for s in surveys])
    weight = abs(finding.site.weight)
    return _errors(*(array[smooth] / weight for array in (analytic, numeric, noise)))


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


def _worst(finding: Finding, leaf: Leaf) -> tuple[Mismatch, ...]:
    survey, weight = finding.elements, finding.site.weight
    if survey is None:
        return ()
    analytic, slopes = describe.claimed(finding, survey), survey.slopes
    rows = _worst_rows(finding, survey)
    if finding.verdict == Verdict.WRONG and not (finding.shows_native or survey.wrong.any()):
        return ()
    whole = describe.elements(finding)
    found: dict[tuple[int, ...], Mismatch] = {}
    for row in rows[: 2 * MOST_MISMATCHES]:
        element, part = divmod(int(survey.lines[0].starts[row]), 1 + leaf.is_complex)
        index = _index(leaf, element)
        unit = -1j if part else 1
        pair = unit * float(analytic[row]) / weight, unit * float(slopes.value[row]) / weight
        if whole:
            pair = whole.analytic[index].item(), whole.numeric[index].item()
        bars = slopes.error[row], max(survey.tolerance[row], survey.slack[row])
        found.setdefault(index, Mismatch(index, *pair, *(float(bar / abs(weight)) for bar in bars)))
    return tuple(found.values())[:MOST_MISMATCHES]


def _index(leaf: Leaf, position: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, leaf.shape)))
