"""A pass is end to end: the gradient that the user gets is within the limit of the true slope.

The hypotheses have tied the wide gradient to the differences. What is left is the distance from
it to the user's own gradients, under `jit` and without, and from any stand-in to `f` as written.
Only the `EXCEPTIONS` may excuse a part of that.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import flattened
from jaxcheck._jaxpr.precision import FLOAT64, epsilon
from jaxcheck._numerics.arrays import Flags, PerPoint, finite, peak, reach, relative_errors
from jaxcheck._numerics.budget import COARSER, FULL_PRECISION
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.draws import Purpose
from jaxcheck._verify import causes, exceptions
from jaxcheck._verify.exceptions import Distance
from jaxcheck._verify.measure import (
    cotangents,
    differences,
    faint,
    formula,
    gaps,
    lone,
    noise,
    values,
)
from jaxcheck._verify.measure.finding import Excuse, Finding, Reason, joined
from jaxcheck._verify.problem import Problem, attempted, gradient_size, nudged, users_runs

# One of the user's gradients, what is known of its slope, and the points at which it counts.
Run = tuple[Problem, Finding, Flags | bool]
# Weights for a part of the outputs, the points at which it counts, and the least error that does.
Part = tuple[Problem, Flags, PerPoint | float]

# Each takes from a distance the part that it explains, up to the cap that it states.
EXCEPTIONS: dict[Excuse, Callable[[Distance], Distance]] = {
    Excuse.TIE: exceptions.across_tie,
    Excuse.NEAR_KINK: exceptions.near_kink,
    Excuse.CANCELLING: exceptions.by_cancelling,
}


def enforce(problem: Problem, finding: Finding) -> Finding:
    """The finding with its native error, and with no pass where that is beyond the limit."""
    is_run_on, result = ~np.isnan(finding.outcome.drift), finding
    stand_ins = [(problem, ~is_run_on)]
    if finding.converged:
        efforts = finding.converged.controls.efforts
        stand_ins.append((problem.under(converges=True, efforts=efforts), is_run_on))
    for stand_in, among in stand_ins:
        if (rows := np.flatnonzero(among)).size:
            part = dataclasses.replace(finding, outcome=finding.outcome[rows])
            result = joined(result, rows, _gated(stand_in.take(rows), part))
    # Narrow differences share the rounding of the gradient, so they alone cannot clear it.
    if (rival := problem.program.rival) and is_ok(result.ranks).all():
        widened = _gated(dataclasses.replace(problem, program=rival, known={}), finding)
        if not is_ok(widened.ranks).all():
            return result.concluding(Rank.INCONCLUSIVE, Reason.RIVAL)
    return result


def weightings(problem: Problem, leaf: int) -> list[Problem]:
    is_narrow = problem.program.paths[leaf].native != FLOAT64
    positive = cotangents.positive(problem) if is_narrow else None
    return [problem] if positive is None else [problem, positive]


def _gated(problem: Problem, finding: Finding) -> Finding:
    leaf, outcome, path = finding.leaf, finding.outcome, problem.program.paths[finding.leaf]
    is_open = is_ok(outcome.ranks) | (outcome.agrees & (outcome.ranks == Rank.INCONCLUSIVE))
    # A gradient that is too faint for the differences must still keep its digits.
    sloped = finding.having(is_zero=outcome.is_zero & ~outcome.is_faint)
    runs: list[Run] = [
        (run, sloped, True) for x in weightings(problem, leaf) for run in users_runs(x)
    ]
    parts = list(_parts(problem, leaf)) if is_open.any() else []
    runs += [run for part in parts for run in _alone(problem, finding, *part)]
    runs = runs if is_open.any() else runs[:1]
    # Where float64 itself is imprecise, the native gradient shares the wide one's error.
    of_wide = np.where(outcome.ranks == Rank.IMPRECISE, finite(outcome.excess), 0)
    shares, distances = [np.nan_to_num(outcome.drift), of_wide], []
    for run, found, among in runs:
        share, is_within = exceptions.by_sizes(problem, run, found)
        if (is_unclear := is_open & among & ~is_within).any():
            distances.append(_excused(Distance.of(problem, run, found, is_unclear)))
            share, is_open = distances[-1].share, is_open & ~distances[-1].is_beyond
        shares.append(np.where(among & ~(run.is_evened & found.outcome.is_zero), share, 0))

    # The first objection to a point stands.
    result, is_refused = finding, np.zeros(len(problem), bool)
    for objection, among in _objections(problem, finding, distances, parts, is_open):
        result = joined(result, np.arange(len(problem)), objection, among & ~is_refused)
        is_refused |= among
    # A vanishing gradient has no size to take a share of.
    worst = np.fmax.reduce(shares)
    is_known = (~outcome.is_zero | (worst == 0)) & bool(problem.options.widen)
    is_known &= problem.program.is_traced or path.formula == FLOAT64
    is_known &= finding.reason != Reason.BROKEN_BY_WIDENING
    excuses = frozenset(excuse for distance in distances for excuse in distance.excuses)
    result = dataclasses.replace(result, excuses=excuses)
    return result.having(native_error=np.where(is_known, worst, np.nan))


def _parts(problem: Problem, leaf: int) -> Iterator[Part]:
    """Each output alone, and each faint element."""
    parts = lone.parts(problem, problem.program.paths[leaf].outputs)
    for part in parts:
        yield part, np.ones(len(problem), bool), 0
    elements = faint.elements(problem, leaf) + faint.scattered(problem, leaf)
    for element, is_faint, usual, _ in elements:
        among = is_faint & (faint.holds_tails(problem, leaf) | (usual == 0))
        if among.any() and element not in parts:
            yield element, among, formula.limit(problem, leaf) * faint.FAINT * usual


def _alone(
    problem: Problem, finding: Finding, part: Problem, among: Flags, least: PerPoint | float
) -> Iterator[Run]:
    """The user's runs of one such."""
    leaf, nothing = finding.leaf, np.zeros(len(problem))
    found = sloped = finding.having(is_zero=nothing > 0, variation=nothing)
    for run in users_runs(part):
        is_felt = among & ~(gaps.native(run).gaps[leaf].peak < least)
        # It has a slope of its own, unless the differences find it flat.
        if found is sloped and (is_felt & ~exceptions.by_sizes(problem, run, found)[1]).any():
            own = formula.measured(part, leaf).outcome
            found = sloped.having(is_zero=own.is_zero & ~own.is_faint)
        yield run, found, is_felt


def _excused(distance: Distance) -> Distance:
    for excuse, exception in EXCEPTIONS.items():
        if (before := distance.is_beyond).any():
            distance = exception(distance)
            if (before & ~distance.is_beyond).any():
                distance = dataclasses.replace(distance, excuses=(*distance.excuses, excuse))
    return distance


def _objections(
    problem: Problem, finding: Finding, distances: list[Distance], parts: list[Part], is_near: Flags
) -> Iterator[tuple[Finding, Flags]]:
    """Each reason to refuse a pass, and the points at which it holds.

    Args:
        is_near: Where all the user's gradients are within the limit of the wide one.
    """
    leaf, drift, is_near = finding.leaf, finding.outcome.drift, is_near & is_ok(finding.ranks)
    for distance in distances:
        if (is_spoiled := distance.is_beyond & _is_telling(distance)).any():
            yield _spoiled(distance), is_spoiled
    if (has_drifted := is_near & (drift > formula.limit(problem, leaf))).any():
        yield (
            finding.concluding(Rank.IMPRECISE, Reason.LOOSE_SOLVER).having(excess=drift),
            has_drifted,
        )
    if len(problem) == 1 and is_near[0] and causes.is_recomputed_otherwise(problem, leaf):
        yield finding.concluding(Rank.WRONG, Reason.CHECKPOINT, problem=problem), is_near
    if is_near.any() and problem.program.in_float32 and problem.program.is_traced:
        for part, among, least in [(problem, is_near, 0), *parts]:
            is_noisy = _is_lost_in_float32(problem, finding, part, is_near & among, least)
            yield finding.concluding(Rank.INCONCLUSIVE, Reason.NOISY), is_noisy
    is_zero = is_near & finding.outcome.is_zero
    if is_zero.any() and (is_other := is_zero & _is_another_function(problem, leaf)).any():
        yield finding.concluding(Rank.INCONCLUSIVE, Reason.ANOTHER_FUNCTION), is_other


def _is_lost_in_float32(
    problem: Problem, finding: Finding, part: Problem, among: Flags, least: PerPoint | float
) -> Flags:
    """Whether the wide gradient rounds so badly that it may share the user's error."""
    leaf, limit = finding.leaf, formula.limit(problem, finding.leaf)
    runs = (reductions.bound(x, leaf, part.wide.gradients) for x in noise.rounded_runs(part))
    gap = np.max([np.where(x.is_finite, x.peak, np.inf) for x in runs], 0)
    if (is_lost := among & (gap > np.maximum(least, limit * gradient_size(part, leaf).peak))).any():
        # Terms that cancel leave a little noise. A zero that rounding made is as noisy as a slope.
        own = finding if part is problem else formula.measured(part, leaf)
        is_lost &= ~own.outcome.is_zero | (CLEAR * gap > limit * exceptions.borrowed(part, own))
    return np.asarray(is_lost)


def _is_telling(distance: Distance) -> Flags:
    """However uncertain the differences are, the user's gradient may lie far outside them."""
    outcome = distance.finding.outcome
    return np.asarray(is_ok(outcome.ranks) | (peak(distance.errors) > CLEAR * outcome.error_bar))


def _spoiled(distance: Distance) -> Finding:
    """The finding for a gradient that has the right formula, and is too far off."""
    run, finding = distance.run, distance.finding
    if run.cotangent is not finding.problem.cotangent and len(run) == 1 and finding.comparison:
        # The report must show the slopes for the cotangent at which the gradient failed.
        weighted = dataclasses.replace(run, variant=finding.problem.variant, is_plain=False)
        finding = formula.measured(weighted, finding.leaf)
    gradient = run.native.gradients[finding.leaf]
    # The report gives the whole error, without taking off what the exceptions allowed.
    errors = finite(gradient - run.wide.gradients[finding.leaf])
    return finding.concluding(*causes.of(distance), problem=run).having(
        gap=peak(errors * reach(run.points.values[finding.leaf])),
        error=peak(relative_errors(gradient, gradient - errors, 0)),
        excess=dataclasses.replace(distance, errors=errors).excess,
    )


def _is_another_function(problem: Problem, leaf: int) -> Flags:
    """Whether the user's value has no digit of ours, as where rounding is the purpose of f."""
    outputs = gaps.native(users_runs(problem)[-1]).outputs
    apart = flattened([y - z for y, z in zip(outputs, problem.wide.outputs, strict=True)])
    if not (is_far := values.differ(problem, outputs, COARSER.native, coarser=0)).any():
        return np.zeros(len(problem), bool)
    # A value that cancels to zero is left with a few roundings of its terms.
    unit = FULL_PRECISION.inputs * epsilon(problem.program.leaves[leaf].dtype)
    terms = np.minimum(np.max(noise.terms(problem), 0), np.maximum(problem.scales[leaf], 1))
    weighted = (x * w for x, w in zip(apart, flattened(problem.cotangent), strict=True))
    is_far &= np.array(list(map(peak, weighted))) > unit * terms
    # Large terms may hide a small output, so use the measured rounding of f as well.
    if problem.program.is_traced:
        coarser = unit / (noise.VALUE_ROUNDINGS * differences.unit_of(problem, leaf))
        is_far |= values.differ(problem, outputs, COARSER.native, coarser)
    if is_far.any():  # At a minimum, rounding changes f only in the second order.
        moved = (attempted(nudged(problem, unit, Purpose.NUDGE)) or problem.wide).outputs
        changes = flattened([y - z for y, z in zip(moved, problem.wide.outputs, strict=True)])
        is_far &= [~(peak(x) <= peak(y)) for x, y in zip(apart, changes, strict=True)]
    is_other = is_far[sorted(problem.program.paths[leaf].outputs)].any(0)
    return np.asarray(is_other & (is_other.any() and not values.is_miscompiled(problem)))
