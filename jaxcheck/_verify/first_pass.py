"""Surveying the leaves at every point of a stack: one step on each line, ladders on suspects."""

from collections.abc import Sequence

import numpy as np

from jaxcheck._evaluate.program import FLOAT64, Arrays, Indices
from jaxcheck._evaluate.vmapped import Stack
from jaxcheck._inputs.trees import Floats
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics import richardson
from jaxcheck._numerics.arrays import peak
from jaxcheck._numerics.richardson import Flags
from jaxcheck._verify import allowances, differences, directions, refine, tolerances
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.differences import Slopes
from jaxcheck._verify.lines import Lines

# As a share of a line's scale, this balances rounding against truncation in float64. The error
# bar allows only for rounding: truncation shows as a mismatch, and earns the line a ladder.
STEP = 3e-6
# Shares of the leaf's largest slope: the error bar that a step must reach, and the gap between
# the one-sided slopes that curvature usually explains.
SHARP_STEP, USUAL_GAP = 1e-6, 1e-3


def first_steps(stack: Stack, leaves: Sequence[int]) -> tuple[list[Survey], Arrays]:
    """A survey of each leaf from two evaluations a line, and the outputs without autodiff."""
    lines = [_lines_of(stack, leaf) for leaf in leaves]
    places = np.hstack([stack.places(part) for parts in lines for part in parts])
    scales = [_scales(stack, leaf) for leaf in leaves]
    steps = STEP * np.hstack(scales)
    up, down, sizes, outputs = stack.both_ways(np.arange(len(steps)), places, steps)
    # Outputs that did not move may only have rounded back to themselves.
    sizes = np.where(sizes > 0, sizes, stack.size[:, None])
    values, gaps = (up - down) / (2 * steps), np.abs(up + down) / steps
    errors = richardson.SAFETY * epsilon(FLOAT64) * (sizes / steps + np.abs(values) / STEP)
    surveys, edges = [], np.cumsum([part.shape[1] for part in scales])[:-1]
    columns = (np.split(array, edges, axis=1) for array in (values, errors, gaps))
    for leaf, parts, value, error, gap in zip(leaves, lines, *columns, strict=True):
        slopes = Slopes.unknown(value.shape)
        if stack.program.precision.reference[leaf] == FLOAT64 and stack.options.step is None:
            slopes.value, slopes.error = value, np.where(np.isfinite(value), error, np.inf)
            slopes.kink = gap > USUAL_GAP * peak(value)[:, None] + 4 * error
        surveys.append(Survey.of(stack, parts, slopes))
    return surveys, outputs


def pursue(stack: Stack, survey: Survey) -> None:
    """Look closer at each point's worst suspect, and at the others unless that one is wrong."""
    slopes = survey.slopes
    if not survey.by_coordinate:
        survey.tolerance = directions.tolerance(stack, survey)
    _update_tolerance(stack, survey)
    suspects = _suspects(survey)
    if not suspects.any():
        return
    urgency = np.where(survey.mismatched, survey.gaps, -1.0 - slopes.kink)
    worst = np.argmax(np.where(suspects, urgency, -np.inf), axis=1)
    _climb(stack, survey, suspects & (np.arange(suspects.shape[1]) == worst[:, None]))
    allowances.allow_for_rounding(stack, survey)
    is_settled = (survey.wrong & (slopes.depth == Slopes.FULL_LADDER)).any(1, keepdims=True)
    is_open = _suspects(survey) & (slopes.depth == Slopes.ONE_STEP) & ~is_settled
    _climb(stack, survey, is_open)
    allowances.allow_for_rounding(stack, survey)


def _suspects(survey: Survey) -> Flags:
    is_sharp = survey.slopes.error < SHARP_STEP * survey.scale[:, None]
    is_finite = np.isfinite(survey.analytic).all(1, keepdims=True)
    suspects: Flags = (survey.mismatched | survey.slopes.kink | ~is_sharp) & is_finite
    return suspects


def _climb(stack: Stack, survey: Survey, chosen: Flags) -> None:
    """Give these lines a ladder, and the full one if they are still suspect."""
    slopes = survey.slopes
    for full in (False, True):
        for lines, rows in _chosen_lines(stack, survey, chosen):
            measured = differences.by_ladder(stack, lines, full=full)
            slopes[rows] = refine.reconcile(slopes[rows], measured) if full else measured
        _update_tolerance(stack, survey)
        chosen = chosen & _suspects(survey)


def _update_tolerance(stack: Stack, survey: Survey) -> None:
    if survey.by_coordinate:
        survey.tolerance = tolerances.for_leaf(stack, survey.leaf).of(survey.slopes.value)


def _chosen_lines(
    stack: Stack, survey: Survey, chosen: Flags
) -> list[tuple[Lines, tuple[Indices, Indices]]]:
    if not chosen.any():
        return []
    found, scales = [], _scales(stack, survey.leaf)
    for n, part in enumerate(survey.lines):
        points, columns = np.nonzero(chosen[:, n : n + len(part)])
        rows = points, columns + n
        ranges = part.starts[columns], part.stops[columns]
        if points.size:
            found.append((Lines(part.leaf, part.direction, *ranges, scales[rows], points), rows))
    return found


def _lines_of(stack: Stack, leaf: int) -> list[Lines]:
    """The lines through each point. Their scales are those of `_scales`."""
    size = stack.program.leaves[leaf].coordinates
    if directions := stack.directions[leaf]:
        return [differences.along(stack, leaf, direction, 1.0) for direction in directions]
    return [Lines(leaf, None, np.arange(size), np.arange(size) + 1, np.ones(size))]


def _scales(stack: Stack, leaf: int) -> Floats:
    typical = stack.scales[leaf][:, None]
    if directions := stack.directions[leaf]:
        return np.repeat(typical, len(directions), axis=1)
    sizes = np.nan_to_num(np.abs(stack.point.values[leaf]), nan=0, posinf=0)
    scales: Floats = np.maximum(sizes, typical)
    return scales
