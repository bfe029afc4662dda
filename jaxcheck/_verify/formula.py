"""Is the wide gradient of one leaf the derivative of the function?"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches, flattened
from jaxcheck._jaxpr.structure import FLOAT64
from jaxcheck._numerics.arrays import Flags, Floats, Indices, PerPoint, peak, reach, relative_errors
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FORMULA_RTOL, limits
from jaxcheck._numerics.decide import (
    UNCERTAINTY_NARROW,
    UNCERTAINTY_WIDE,
    Rank,
    Standard,
    decide,
    is_ok,
)
from jaxcheck._numerics.slopes import Depth
from jaxcheck._numerics.steps import FEWEST_ULPS
from jaxcheck._report import Verdict
from jaxcheck._verify import (
    bisection,
    differences,
    first_pass,
    gaps,
    kinks,
    noise,
    plan,
    pointer,
    suspects,
)
from jaxcheck._verify.comparison import Comparison
from jaxcheck._verify.directions import at_random, coordinates, planned
from jaxcheck._verify.finding import Finding, Outcome, Reason
from jaxcheck._verify.problem import Problem, gradient_size, variation
from jaxcheck._verify.refine import refined
from jaxcheck._verify.windows import judge_windows

# A zero gradient has no scale of its own. Its error bar must be this small beside the function's
# other variation, or failing that, in absolute terms.
QUIET, FAINT = 1e-3, 1e-10
# Kinks that the steps cross unseen can put a slope off by up to this many error bars.
CROSSED_KINKS = 100
# A gradient that is off by the same factor in every direction, to this share, needs no bisection.
UNIFORM = 1e-2
# An element that one step found right, but knows to few digits, counts as off by this at most.
FEW_DIGITS = 1e-6


def judge_formula(problem: Problem, leaf: int) -> Finding:
    finding = _beside_kinks(problem, _on_own_branches(problem, _here(problem, leaf)))
    return judge_windows(
        problem, finding, lambda at, now: _beside_kinks(at, _decided(at, now, True))
    )


def standard_for(problem: Problem, leaf: int) -> Standard:
    path, options = problem.program.paths[leaf], problem.options
    usual = UNCERTAINTY_WIDE if path.reference == FLOAT64 else UNCERTAINTY_NARROW
    limit = max(limits(path.unit).native, options.rtol or 0, options.native_rtol or 0)
    return Standard(max(usual, options.rtol or 0), limit, options.atol or 0.0)


def _here(problem: Problem, leaf: int, excuses_kinks: bool = True) -> Finding:
    """Judge at the points themselves."""
    finding = Finding.unmeasured(problem, leaf, Rank.INCONCLUSIVE, Reason.FINITE_BY_ROUNDING)
    rows = np.flatnonzero(gradient_size(problem, leaf).is_finite)
    if rows.size < len(problem):
        judged = _here(problem.take(rows), leaf, excuses_kinks) if rows.size else finding
        return finding.adopting(rows, judged)
    if together := _in_first_pass(problem, leaf):
        return together
    finding = _alone(problem, leaf, excuses_kinks)
    is_named = finding.elements is not None and finding.elements.wrong.any(-1).all()
    if (lead := pointer.leads(problem).get(leaf)) and not is_named:
        return suspects.judged(problem, finding, lead)
    return finding


def _in_first_pass(problem: Problem, leaf: int) -> Finding | None:
    """A pass, or a fault at an element that the pointer led to; None for anything else."""
    if (cleared := first_pass.cleared(problem, leaf)) is None:
        return None
    finding = _decided(problem, cleared.comparison, excuses_kinks=False)
    finding = dataclasses.replace(finding, resolution=cleared.resolution)
    if lead := pointer.leads(problem).get(leaf):
        finding = suspects.judged(problem, finding, lead, cleared)
    return finding if finding.verdict in (Verdict.PASS, Verdict.WRONG) else None


def _alone(problem: Problem, leaf: int, excuses_kinks: bool) -> Finding:
    """With live branches, and where those blur, with held ones."""
    finding, is_blurred = _compared(problem, leaf, excuses_kinks)
    if not (is_blurred.any() and problem.program.paths[leaf].can_hold):
        return finding
    # Holding would hide a branch that only the point itself takes.
    if (rows := np.flatnonzero(is_blurred & ~kinks.jumps(problem, leaf).any(-1))).size:
        held, _ = _compared(problem.take(rows).under(branches=Branches.WIDE), leaf, excuses_kinks)
        finding = finding.adopting(rows, held, held.ranks == Rank.PASS)
    return finding


def _compared(problem: Problem, leaf: int, excuses_kinks: bool) -> tuple[Finding, Flags]:
    """The finding, and the points at which it is no pass, perhaps only for kinks crossed."""
    now = refined(problem, planned(problem, leaf))
    finding = _decided(problem, now, excuses_kinks)
    for row in () if now.by_coordinate else np.flatnonzero(_needs_search(problem, now, finding)):
        rows = np.array([row])
        alone = finding if len(problem) == 1 else None
        finding = finding.adopting(rows, _searched(problem.take(rows), leaf, alone, excuses_kinks))
    is_gross = (now.gaps > now.budget.total + CROSSED_KINKS * now.slopes.error).any(-1)
    has_failed = np.isin(finding.ranks, (Rank.WRONG, Rank.INCONCLUSIVE))
    # Holding would also carry f on to where it has no value.
    return finding, has_failed & ~is_gross & ~np.isnan(now.slopes.value).any(-1)


def _real_gaps(problem: Problem, now: Comparison) -> Flags:
    """Directions with any real gap, even a tolerated one: it may all come from a few elements."""
    if not (is_gap := (now.gaps > now.budget.differences) & ~now.on_kink).any():
        return is_gap
    strict = FORMULA_RTOL * now.directions.bound(problem.wide.gradients[now.directions.leaf])
    return np.asarray(is_gap & ((now.gaps > strict + now.budget.differences) | now.mismatched))


def _needs_search(problem: Problem, now: Comparison, finding: Finding) -> Flags:
    is_open = (_real_gaps(problem, now) | now.on_kink).any(-1)
    is_open |= finding.ranks == Rank.INCONCLUSIVE
    # Among many points nobody reads which element is wrong, but a tie may yet excuse it.
    is_settled = (finding.ranks == Rank.WRONG) & (len(problem) > 1)
    if is_settled.any():
        is_settled &= ~kinks.jumps(problem, finding.leaf).any(-1)
    return np.asarray(is_open & ~is_settled)


def _searched(problem: Problem, leaf: int, finding: Finding | None, excuses_kinks: bool) -> Finding:
    """At one point, follow random directions to the elements that are behind a gap or a kink."""
    for relative in (False, True):
        if relative or finding is None:
            now = refined(problem, at_random(problem, leaf, relative=relative))
            finding = _decided(problem, now, excuses_kinks)
        assert finding.comparison is not None
        now = finding.comparison
        if (indices := _suspect_elements(problem, now)).size:
            elements = refined(problem, coordinates(problem, leaf, indices))
            if now.wrong.any() and elements.on_kink.any() and not elements.wrong.any():
                tied = refined(problem, now.directions, is_tied=True)
                finding = _decided(problem, tied, excuses_kinks)
            finding = dataclasses.replace(finding, elements=elements)
            finding = finding.ruled(elements.wrong.any(-1), Rank.WRONG)
        if finding.verdict != Verdict.INCONCLUSIVE:
            break
    assert finding is not None
    return finding


def _suspect_elements(problem: Problem, now: Comparison) -> Indices:
    leaf, is_gap, found = now.directions.leaf, _real_gaps(problem, now)[0], np.zeros(0, np.int64)
    if now.on_kink.any():  # Along a vector, one element's kink would excuse another's fault.
        found = kinks.outliers(problem, leaf, bisection.COORDINATES_KEPT)
    if not is_gap.any() or (now.wrong.any() and not plan.may_search(problem)):
        return found
    excess = now.analytic / now.slopes.value - 1
    if plan.is_costly(problem.program) and np.ptp(excess) < UNIFORM * np.abs(excess).min():
        return np.union1d(found, np.argmax(np.abs(problem.wide.gradients[leaf])))
    worst = now[0][[np.argmax(np.where(is_gap, now.gaps[0], -1))]]
    return np.union1d(found, bisection.suspects(problem, worst.directions, worst.slopes.step[0]))


def _decided(problem: Problem, now: Comparison, excuses_kinks: bool) -> Finding:
    leaf, slopes = now.directions.leaf, now.slopes
    standard = dataclasses.replace(standard_for(problem, leaf), excuses_kinks=excuses_kinks)
    decision = decide(now.analytic, slopes, now.budget, standard)
    if decision.is_uncertain.any():
        negligible = _negligible(problem, now, decision.is_uncertain)
        standard = dataclasses.replace(standard, negligible=negligible)
        decision = decide(now.analytic, slopes, now.budget, standard)
    errors = relative_errors(now.analytic, slopes.value, noise_of(now))
    has_few_digits = ~now.mismatched & (slopes.depth == Depth.ONE_STEP)
    capped = np.fmin(errors, FEW_DIGITS * now.gaps / noise_of(now))
    errors = np.where(has_few_digits, capped, errors)
    is_known = np.isfinite(now.gaps) & (now.wrong | ~now.on_kink)
    values = problem.points.values
    reached = now.gaps * reach(
        values[leaf] if now.by_coordinate else reductions.size(values, leaf).peak[:, None]
    )
    gap, error = np.where(is_known.any(-1), peak(np.where(is_known, [reached, errors], 0)), np.nan)
    outcome = Outcome.of(
        decision.ranks,
        is_zero=decision.is_zero,
        agrees=~now.mismatched.any(-1),
        error_bar=(slopes.error + now.budget.function_noise).max(-1),
        variation=peak(slopes.variation),
        gap=gap,
        error=error,
        excess=decision.excused,
    )
    return Finding(leaf, problem, outcome, now, now if now.by_coordinate else None)


def noise_of(now: Comparison) -> Floats:
    """The size below which a slope cannot be told from zero."""
    return np.maximum(now.slopes.error, now.budget.gradient_noise + now.budget.model_error)


def _negligible(problem: Problem, now: Comparison, among: Flags) -> PerPoint:
    """The error bar within which the leaf's gradient may be accepted as zero."""
    leaf, budget, scale = now.directions.leaf, now.budget, problem.scales[now.directions.leaf]
    path, steepest = problem.program.paths[leaf], gradient_size(problem, leaf).peak
    if not path.outputs:
        return np.inf
    others = np.maximum(variation(problem, path.outputs), peak(now.slopes.variation))
    usual = np.maximum(others / scale, 1 / np.maximum(scale, 1))
    # It must be zero but for rounding, not real and too small to measure.
    vanishes = (np.abs(now.analytic) <= budget.gradient_noise + budget.model_error).all(-1)
    vanishes |= steepest <= gaps.native(problem).gaps[leaf].peak
    if (among & ~vanishes).any():
        nudges = (max(noise.BESIDE, noise.least_nudge(problem, leaf)),) * len(problem.scales)
        vanishes |= steepest <= FEWEST_ULPS * peak(noise.sensitivity(problem, nudges)[leaf])
    # A gradient that has vanished through many layers is zero as far as anyone can measure.
    # That says nothing of a formula, so it is accepted only where nobody wrote one by hand.
    return usual * np.where(vanishes, QUIET, -1 if path.has_rule else FAINT)


def takes_other_branches(problem: Problem, leaf: int) -> Flags:
    """Whether a hand-written rule on the leaf's way meets other branches than in float64."""
    path = problem.program.paths[leaf]
    is_narrow = path.native != FLOAT64 and problem.options.widen
    # A solver's rounds differ between dtypes as a matter of course.
    if not (path.can_hold and path.has_rule and is_narrow) or path.solver:
        return np.zeros(len(problem), bool)
    own = gaps.of_branches(problem, problem.variant.frozen)
    # A gradient that vanishes is left with the rounding of the function's other slopes.
    rounding = DOUBLE_EPSILON * variation(problem, path.outputs) / problem.scales[leaf]
    is_alike = (
        own.gaps[leaf].peak <= noise.UNRESOLVED * gradient_size(problem, leaf).peak + rounding
    )
    pairs = ((own.outputs[n], problem.wide.outputs[n]) for n in path.outputs)
    return np.asarray(~(is_alike & _are_equal(pairs)))


def _on_own_branches(problem: Problem, finding: Finding) -> Finding:
    """Where rounding makes the user's run take other branches, judge a rule on those as well."""
    leaf, path, is_open = finding.leaf, problem.program.paths[finding.leaf], is_ok(finding.ranks)
    rows = np.flatnonzero(is_open & (is_open.any() and takes_other_branches(problem, leaf)))
    if not rows.size:
        return finding
    own = problem.under(branches=Branches.NATIVE).take(rows)
    if _in_first_pass(own, leaf):
        return finding
    other = _compared(own, leaf, True)[0]
    # Two programs may round differently, and the differences must follow the gradient's own run.
    pairs = [(differences.plain_outputs(own)[n], own.wide.outputs[n]) for n in path.outputs]
    is_wrong = (other.ranks == Rank.WRONG) & _are_equal(pairs)
    if is_wrong.any():
        # Holding also flattens a bisection or a table, but then on any branches.
        control = problem.take(rows[is_wrong]).under(branches=Branches.WIDE)
        is_wrong[is_wrong] = is_ok(_compared(control, leaf, True)[0].ranks)
    return finding.adopting(rows, other.ruled(is_wrong, Rank.WRONG, Reason.OTHER_BRANCH), is_wrong)


def _are_equal(pairs: Iterable[tuple[Any, Any]]) -> Flags:
    arrays = (flattened([y - z, z]) for y, z in pairs)
    return np.asarray(np.all([peak(gap) <= noise.UNRESOLVED * peak(z) for gap, z in arrays], 0))


def _beside_kinks(problem: Problem, finding: Finding) -> Finding:
    """The gradients around a kink excuse the one on it only if they are right themselves."""
    if not (on_kink := np.flatnonzero(finding.ranks == Rank.NONSMOOTH)).size:
        return finding
    is_seen = np.zeros(len(on_kink), bool)
    for near, beside in kinks.neighbours(problem.take(on_kink), finding.leaf):
        other, rows = _here(beside, finding.leaf, excuses_kinks=False), on_kink[near]
        is_seen[near], is_wrong = True, other.ranks == Rank.WRONG
        is_unsure = ~is_ok(other.ranks) & (finding.ranks[rows] == Rank.NONSMOOTH)
        finding = finding.ruled(rows[is_unsure], Rank.INCONCLUSIVE, Reason.KINK_UNJUDGED)
        other = other.ruled(is_wrong, Rank.WRONG, Reason.BESIDE_KINK)
        finding = finding.adopting(rows, other, is_wrong)
    return finding.ruled(on_kink[~is_seen], Rank.INCONCLUSIVE, Reason.KINK_UNJUDGED)
