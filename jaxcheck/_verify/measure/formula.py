"""Is the wide gradient of one leaf the derivative of the function?"""

import dataclasses

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._jaxpr.precision import FLOAT64
from jaxcheck._numerics.arrays import (
    Flags,
    Floats,
    Indices,
    finite,
    namespace,
    peak,
    reach,
    relative_errors,
)
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FORMULA_RTOL, FULL_PRECISION, limits
from jaxcheck._numerics.decide import (
    CLEAR,
    UNCERTAINTY_NARROW,
    UNCERTAINTY_WIDE,
    Rank,
    Standard,
    decide,
    is_ok,
)
from jaxcheck._numerics.slopes import Depth
from jaxcheck._report import Verdict
from jaxcheck._verify import plan
from jaxcheck._verify.measure import (
    bisection,
    first_pass,
    kinks,
    noise,
    sides,
    suspects,
    zeros,
)
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import at_random, coordinates, planned
from jaxcheck._verify.measure.finding import Finding, Outcome, Reason, joined
from jaxcheck._verify.measure.refine import refined
from jaxcheck._verify.problem import Problem, remembered

# Kinks that the steps cross unseen can put a slope off by up to this many error bars.
CROSSED_KINKS = 100
# A gradient that is off by the same factor in every direction, to this share, needs no bisection.
UNIFORM = 1e-2
# An element that one step found right, but knows to few digits, counts as off by this at most.
FEW_DIGITS = 1e-6


def standard_for(problem: Problem, leaf: int) -> Standard:
    path, options = problem.program.paths[leaf], problem.options
    usual = UNCERTAINTY_WIDE if path.reference == FLOAT64 else UNCERTAINTY_NARROW
    most = max(limits(path.unit).native, options.rtol or 0, options.native_rtol or 0)
    return Standard(
        max(usual, options.rtol or 0),
        most,
        options.atol or 0.0,
        excuses_kinks=problem.excuses_kinks,
    )


def limit(problem: Problem, leaf: int) -> float:
    """The share of a leaf's gradient that rounding may cost."""
    if problem.options.native_rtol is not None:
        return problem.options.native_rtol
    return standard_for(problem, leaf).limit


def measured(problem: Problem, leaf: int) -> Finding:
    """What the differences show of a finite gradient, with the function as it is given."""
    if together := in_first_pass(problem, leaf):
        return together
    finding = alone(problem, leaf)
    if finding.elements is not None and finding.elements.wrong.any(-1).all():
        return finding
    return suspects.judged(problem, finding)


@remembered
def in_first_pass(problem: Problem, leaf: int) -> Finding | None:
    """A pass, or a fault at an element that the pointer led to; None for anything else."""
    if (cleared := first_pass.cleared(problem, leaf)) is None:
        return None
    finding = dataclasses.replace(
        decided(problem, cleared.comparison), resolution=cleared.resolution
    )
    finding = suspects.judged(problem, finding, cleared)
    # In a large model, float32 could do no better with the leaf alone.
    is_final = problem.program.in_float32 and bool(problem.points.reading)
    return finding if is_final or finding.verdict in (Verdict.PASS, Verdict.WRONG) else None


def alone(problem: Problem, leaf: int) -> Finding:
    now = refined(problem, planned(problem, leaf))
    finding = decided(problem, now)
    for row in () if now.by_coordinate else np.flatnonzero(_needs_search(problem, now, finding)):
        rows, known = np.array([row]), finding if len(problem) == 1 else None
        finding = joined(finding, rows, _searched(problem.take(rows), leaf, known))
    excused = np.minimum(now.budget.total, limit(problem, leaf) * now.slopes.scale[:, None])
    is_gross = now.gaps > excused + now.budget.kink + CROSSED_KINKS * now.slopes.error
    # Crossed kinks blur a slope, but do not take most of it away.
    is_most = now.gaps > now.slopes.scale[:, None] / 2
    sharp = np.where(is_most, 1 / CLEAR, UNCERTAINTY_WIDE)
    is_gross |= now.wrong & (now.slopes.error < sharp * now.gaps)
    if is_gross.any():
        is_gross[is_gross] = ~sides.is_off_centre(problem, now[is_gross])
    is_on_tooth = np.isfinite(now.slopes.own_piece) & problem.program.paths[leaf].has_teeth
    is_gross |= now.has_outline & ~is_on_tooth
    # A NaN slope must not be retried with held branches, which extend f beyond its domain.
    return finding.having(is_blurred=~(is_gross | np.isnan(now.slopes.value)).any(-1))


def _real_gaps(problem: Problem, now: Comparison) -> Flags:
    """Directions with any real gap, even a tolerated one: it may all come from a few elements."""
    if not (is_gap := (now.gaps > now.budget.differences) & ~now.on_kink).any():
        return is_gap
    strict = FORMULA_RTOL * now.directions.bound(problem.wide.gradients[now.directions.leaf])
    return np.asarray(is_gap & ((now.gaps > strict + now.budget.differences) | now.mismatched))


def _needs_search(problem: Problem, now: Comparison, finding: Finding) -> Flags:
    is_open = (_real_gaps(problem, now) | now.on_kink).any(-1)
    is_open |= finding.ranks == Rank.INCONCLUSIVE
    # A sweep need not find the wrong element, unless that may be on a tie which excuses it.
    is_settled = (finding.ranks == Rank.WRONG) & (len(problem) > 1)
    if is_settled.any():
        is_settled &= ~kinks.jumps(problem, finding.leaf).any(-1)
    return np.asarray(is_open & ~is_settled)


def _searched(problem: Problem, leaf: int, finding: Finding | None) -> Finding:
    """At one point, follow random directions to the elements that are behind a gap or a kink."""
    for relative in (False, True):
        if relative or finding is None:
            finding = decided(
                problem, refined(problem, at_random(problem, leaf, relative=relative))
            )
        assert finding.comparison is not None
        now = finding.comparison
        if (indices := _suspect_elements(problem, now)).size:
            elements = refined(problem, coordinates(problem, leaf, indices))
            if now.wrong.any() and elements.on_kink.any() and not elements.wrong.any():
                finding = decided(problem, refined(problem, now.directions, is_tied=True))
            ranks = np.where(elements.wrong.any(-1), Rank.WRONG, finding.ranks)
            finding = finding.concluding(ranks, Reason.NONE, elements=elements)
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


def decided(problem: Problem, now: Comparison) -> Finding:
    leaf, slopes = now.directions.leaf, now.slopes
    standard = standard_for(problem, leaf)
    decision = decide(now.analytic, slopes, now.budget, standard)
    zero = zeros.weighed(problem, now, decision.is_uncertain, limit(problem, leaf))
    if decision.is_uncertain.any():
        standard = dataclasses.replace(standard, negligible=zero.negligible)
        decision = decide(now.analytic, slopes, now.budget, standard)
    if (is_imprecise := decision.ranks == Rank.IMPRECISE).any():
        # At a minimum, a few roundings of the point make all the slope that there is.
        blur = now.budget.function_noise + is_imprecise[:, None] * _of_rounded_point(problem, now)
        budget = dataclasses.replace(now.budget, function_noise=blur)
        decision = decide(now.analytic, slopes, budget, standard)
    is_known = np.isfinite(now.gaps) & (now.wrong | ~now.on_kink)
    values = problem.points.values
    reached = now.gaps * reach(
        values[leaf] if now.by_coordinate else reductions.size(values, leaf).peak[:, None]
    )
    gap, error = np.where(
        is_known.any(-1), peak(np.where(is_known, [reached, errors_of(now)], 0)), np.nan
    )
    error_bar = (slopes.error + now.budget.function_noise).max(-1)
    # Slopes that are lost in their own error bars are no measure of what rounding costs.
    is_vague = (slopes.scale > 0) & (slopes.scale < error_bar) & ~decision.is_zero
    is_unsure = np.where(decision.ranks == Rank.IMPRECISE, is_vague, zero.is_lost)
    outcome = Outcome.of(
        np.where(is_unsure, Rank.INCONCLUSIVE, decision.ranks),
        is_zero=decision.is_zero & ~zero.is_lost,
        is_faint=decision.is_zero & ~zero.vanishes,
        is_denied=zero.is_denied,
        agrees=~now.mismatched.any(-1),
        is_sharp=~decision.is_zero & (error_bar <= UNCERTAINTY_WIDE * slopes.scale),
        error_bar=error_bar,
        variation=peak(slopes.variation),
        gap=gap,
        error=error,
        excess=decision.excused,
    )
    elements = now if now.by_coordinate else None
    reason = Reason.NOISY if (zero.is_lost & is_ok(decision.ranks)).all() else Reason.NONE
    return Finding(leaf, problem, outcome, now, elements, reason, stops=problem.variant.frozen)


def _of_rounded_point(problem: Problem, now: Comparison) -> Floats:
    """It is scaled down from a far longer move, so that the gradient's own noise does not count."""
    leaf, few = now.directions.leaf, FULL_PRECISION.inputs * DOUBLE_EPSILON
    moves = noise.sensitivity(problem, (noise.BESIDE,) * len(problem.scales))[leaf]
    return finite(now.directions.bound(moves.max(0)) * few / noise.BESIDE)


def errors_of(now: Comparison) -> Floats:
    """The relative error of each element, as a sweep reports it."""
    xp, least = namespace(now.analytic), noise_of(now)
    errors = relative_errors(now.analytic, now.slopes.value, least)
    has_few_digits = ~now.mismatched & (now.slopes.depth == Depth.ONE_STEP)
    shown: Floats = xp.where(has_few_digits, xp.fmin(errors, FEW_DIGITS * now.gaps / least), errors)
    return shown


def noise_of(now: Comparison) -> Floats:
    """The size below which a slope cannot be told from zero."""
    of_gradient = now.budget.gradient_noise + now.budget.model_error
    sizes: Floats = namespace(now.analytic).maximum(now.slopes.error, of_gradient)
    return sizes
