"""The option `points`: a check at the given point, and at others drawn near it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._engine.sweep import Sweeper
from jaxcheck._evaluate.program import first
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.batch import Calls, most_at_once
from jaxcheck._inputs.options import Options
from jaxcheck._numerics.arrays import typical
from jaxcheck._numerics.draws import Purpose
from jaxcheck._report import LeafReport, Report

# Each coordinate moves by up to the first of these shares of its size, or of its leaf's if that is
# more. Where the function is then not finite, the point is drawn again with the next.
DISTANCES = 0.3, 0.03, 0.003


def with_nearby(report: Report, sweeper: Sweeper, example: Arguments, options: Options) -> Report:
    """The report for the given point, or for one nearby that fails."""
    if options.points == 1 or not report.ok:
        return report
    rng, checked = np.random.default_rng([options.seed, Purpose.POINTS]), 1
    given, most = first(example.point().values), most_at_once(example, options.max_memory)
    for distance in DISTANCES:
        wanted = options.points - checked
        for start in range(0, wanted, most):
            drawn = [_drawn(rng, x, min(most, wanted - start), distance) for x in given]
            calls = Calls.around(example, drawn)
            outcomes = sweeper.outcomes(calls, made_up=True)
            calls, outcomes = calls[outcomes.is_defined], outcomes[outcomes.is_defined]
            checked += len(calls)
            if len(calls) and not ((sweep := sweeper.result(calls, outcomes)).ok or sweep.worst):
                failures = sum(not verdict.ok for verdict in sweep.verdicts)
                where = " ".join(snippet.arguments(calls, sweep._worst_index).split())
                return _noting(
                    sweep.worst,
                    f"The given point passes, but {failures:,} of {checked - 1:,} drawn near it "
                    f"fail. This is the worst, where {where}",
                )
    return _passed(report, checked, options)


def _passed(report: Report, checked: int, options: Options) -> Report:
    if checked == options.points:
        return _noting(report, f"Checked {checked:,} points: this one, and others near it.")
    return _noting(
        report,
        f"Checked {checked:,} of {options.points:,} points: f is not finite at the others drawn.",
    )


def one_by_one(
    report: Report, check: Callable[[list[Any]], Report], example: Arguments, options: Options
) -> Report:
    """The same for a check that takes one call at a time. It stops at the first that fails."""
    if options.points == 1 or not report.ok:
        return report
    rng, checked = np.random.default_rng([options.seed, Purpose.POINTS]), 1
    given = first(example.point().values)
    for distance in DISTANCES:
        for _ in range(options.points - checked):
            calls = Calls.around(example, [_drawn(rng, x, 1, distance) for x in given])
            found = check(calls.call(0)[0])
            if any(map(_is_undefined, found.leaves)):
                continue
            if not found.ok:
                where = " ".join(snippet.arguments(calls, 0).split())
                return _noting(
                    found, f"The given point passes, but one near it fails, where {where}"
                )
            checked += 1
    return _passed(report, checked, options)


def _is_undefined(output: LeafReport) -> bool:
    """Whether neither function is finite there."""
    arrays = output.analytic, output.numeric
    return not output._is_gradient and not any(x is None or np.isfinite(x).all() for x in arrays)


def _drawn(rng: np.random.Generator, values: Any, count: int, distance: float) -> Any:
    sizes = np.maximum(np.abs(values), typical(values))
    if distance != DISTANCES[0]:  # Keep to the signs, and off the edge of the domain at 0.
        sizes = np.abs(values)
    moves = distance * rng.uniform(-1, 1, (count, values.size))
    return values + np.nan_to_num(sizes, posinf=0) * moves


def _noting(report: Report, note: str) -> Report:
    return dataclasses.replace(report, notes=(note, *report.notes))
