"""The gradient that people train with: does rounding in their dtypes spoil a right formula?"""

from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Branches, Pullback
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import FLOAT64, epsilon, float_info
from jaxcheck._numerics import arrays
from jaxcheck._numerics.arrays import Flags, Floats, PerPoint, finite, largest, norm, peak
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FULL_PRECISION, SINGLE_EPSILON, limits
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._numerics.steps import first_share
from jaxcheck._verify import cotangents, differences, gaps, kinks, noise
from jaxcheck._verify.directions import planned
from jaxcheck._verify.finding import Finding, Reason
from jaxcheck._verify.formula import judge_formula, standard_for
from jaxcheck._verify.problem import Problem, gradient_size, remembered, size, variation

# A change of the function within this many error bars is no change.
FLAT = 1e3
# The compiler is at fault if a run without it is this many times better than the limit.
PLAIN_MARGIN = 30


def limit(problem: Problem, leaf: int) -> float:
    """The share of a leaf's gradient that rounding may cost."""
    if problem.options.native_rtol is not None:
        return problem.options.native_rtol
    return standard_for(problem, leaf).limit


def judge_native(problem: Problem, finding: Finding) -> Finding:
    """Measure the native gradient's error, and where the formula is not at fault, judge it."""
    leaf, outcome, path = finding.leaf, finding.outcome, problem.program.paths[finding.leaf]
    if not problem.options.widen or (finding.comparison is None and len(problem) == 1):
        return finding
    is_judged = (outcome.ranks >= Rank.INCONCLUSIVE) & np.isfinite(outcome.variation)
    worst = np.zeros(len(problem))
    for weighted in weightings(problem, leaf) if is_judged.any() else [problem]:
        among = is_judged & ~_is_as_good_as_zero(weighted, finding)
        if (share := _share_within_limit(problem, weighted, finding, among)) is not None:
            worst = np.fmax(worst, share)
            continue
        errors, sizes = rounding_errors(problem, weighted, leaf, finding.stops, among)
        worst = np.fmax(worst, share_of(errors, sizes))
        is_telling = among & _is_telling(finding, errors)
        excess = excessive(
            weighted, leaf, errors, sizes, is_telling, outcome.ranks == Rank.NONSMOOTH
        )
        if (is_spoiled := (excess > 0) & (finding.ranks >= Rank.INCONCLUSIVE)).any():
            if weighted is not problem and len(problem) == 1:  # The report shows these weights.
                finding = judge_formula(weighted.under(frozen=finding.stops), leaf)
            gradient, rows = weighted.native.gradients[leaf], np.flatnonzero(is_spoiled)
            gap = peak(errors * arrays.reach(problem.points.values[leaf]))
            error = peak(arrays.relative_errors(gradient, gradient - errors, 0))
            spoiled = finding.having(gap=gap, error=error, excess=excess)
            finding = finding.adopting(np.arange(len(problem)), spoiled, is_spoiled)
            finding = finding.ruled(rows, Rank.IMPRECISE, Reason.NATIVE_ERROR)
    # A vanishing gradient has no size to take a share of.
    is_known = (~outcome.is_zero | (worst == 0)) & (finding.ranks != Rank.NONFINITE)
    is_known &= problem.program.is_traced or path.formula == FLOAT64
    return finding.having(native_error=np.where(is_known, worst, np.nan))


def weightings(problem: Problem, leaf: int) -> list[Problem]:
    is_narrow = problem.program.paths[leaf].native != FLOAT64
    positive = cotangents.positive(problem) if is_narrow else None
    return [problem] if positive is None else [problem, positive]


def rounding_errors(
    problem: Problem, weighted: Problem, leaf: int, stops: frozenset[Place], among: Flags
) -> tuple[Floats, Floats]:
    """The native gradient less the wide one, and the gradient whose size they are a share of.

    Args:
        weighted: The problem, perhaps with another cotangent.
        among: The points at which it is worth holding the branches of the native run.
    """
    native = weighted.native.gradients[leaf]
    errors, sizes = native - weighted.wide.gradients[leaf], weighted.wide.gradients[leaf]
    if weighted is not problem:
        # Weights of one sign can cancel, as through a softmax, or overflow. Neither is a finding.
        errors, first = finite(errors), problem.wide.gradients[leaf]
        sizes = np.where((norm(sizes) > norm(first))[:, None], sizes, first)
    if _may_flip(problem, leaf, share_of(errors, sizes), among):
        as_is = weighted.under(converges=False, efforts=())
        own = as_is.under(branches=Branches.NATIVE, frozen=_frozen(problem, leaf, stops))
        held = native - own.wide.gradients[leaf]
        if as_is is not weighted:  # Holding stops a loop where the native run did.
            held += as_is.wide.gradients[leaf] - weighted.wide.gradients[leaf]
        errors = np.where((norm(held) < norm(errors))[:, None], held, errors)
    return errors, sizes


def _share_within_limit(
    problem: Problem, weighted: Problem, finding: Finding, among: Flags
) -> PerPoint | None:
    """The share of the `rounding_errors`, if their sizes alone show it to be small enough."""
    leaf = finding.leaf
    error, whole = gaps.native(weighted).gaps[leaf], gradient_size(weighted, leaf)
    if not error.is_finite.all():
        return None
    whole = whole.or_else(first := gradient_size(problem, leaf), first.norm >= whole.norm)
    if _may_flip(problem, leaf, error.norm / whole.norm, among):
        if problem.variant.converges:
            return None
        held = gaps.of_rounding(weighted, _frozen(problem, leaf, finding.stops)).gaps[leaf]
        error = error.or_else(held, held.norm < error.norm)
    share, most = np.where(error.peak > 0, error.norm / whole.norm, 0.0), limit(problem, leaf)
    is_within = error.peak <= most * whole.peak if _by_element(problem, leaf) else share <= most
    return share if (is_within | ~among).all() else None


def _may_flip(problem: Problem, leaf: int, share: PerPoint, among: Flags) -> bool:
    """A relu that rounding puts on the other side makes another piece, not a worse gradient."""
    is_large = share > min(SINGLE_EPSILON**0.5, limit(problem, leaf))
    return problem.program.paths[leaf].can_hold and bool((among & is_large).any())


def _frozen(problem: Problem, leaf: int, stops: frozenset[Place]) -> frozenset[Place]:
    """Frozen step sizes come from an error estimate that rounding can dominate."""
    return stops if problem.program.paths[leaf].solver else frozenset()


def _by_element(problem: Problem, leaf: int) -> bool:
    """In half precision single elements are often far off, so only the norm counts."""
    is_full = limits(problem.program.paths[leaf].unit) is FULL_PRECISION
    return is_full and problem.options.native_rtol is None


def errors_nearby(problem: Problem, leaf: int) -> PerPoint:
    """The largest norm of the native error a few roundings away. One point's may be lucky."""
    leaves, unit = problem.program.leaves, problem.program.paths[leaf].unit
    nudges = [noise.VALUE_ROUNDINGS * max(unit, epsilon(each.dtype)) for each in leaves]
    rng, worst = problem.rng(Purpose.NUDGE), np.zeros(len(problem))
    for _ in noise.PHASES:
        pairs = zip(problem.points.values, nudges, strict=True)
        values = (x * (1 + nudge * random_weights(rng, x.shape[-1])) for x, nudge in pairs)
        near = problem.moved(map(Leaf.rounded, leaves, values))
        if (is_defined := kinks.defined(near)[0]).any():
            errors, _ = rounding_errors(near, near, leaf, frozenset(), is_defined)
            worst = np.fmax(worst, finite(norm(errors)) * is_defined)
    return worst


def share_of(errors: Floats, sizes: Floats) -> PerPoint:
    return np.where(errors.any(-1), norm(errors) / norm(sizes), 0.0)


def excessive(
    problem: Problem, leaf: int, errors: Floats, sizes: Floats, among: Flags, on_kink: Any = False
) -> PerPoint:
    """The share of a leaf's gradient that these errors make, or 0 if that is within the limit."""
    program, options, path = problem.program, problem.options, problem.program.paths[leaf]
    measure = peak if _by_element(problem, leaf) else norm
    allowed = limit(problem, leaf) * measure(sizes)
    if not (among := among & ~(measure(errors) <= allowed)).any():
        return np.zeros(len(problem))
    errors = np.maximum(np.abs(errors) - (options.atol or 0), 0)
    if program.leaves[leaf].dtype != np.float16:  # There, underflow is a real hazard.
        errors[errors < np.finfo(np.float32).tiny * (path.native != FLOAT64)] = 0
    among = among & ~(measure(errors) <= allowed)
    if among.any() and options.native_rtol is None:
        pairs = zip(program.leaves, program.paths, strict=True)
        units = (max(epsilon(other.dtype), epsilon(way.matmuls)) for other, way in pairs)
        conditioning = noise.sensitivity(problem, tuple(x * limits(x).inputs for x in units))[leaf]
        among &= ~(measure(np.maximum(errors - conditioning, 0)) <= allowed)
        if (among & on_kink).any():
            # Rounding picks one of the pieces that meet here, and a few runs may miss it.
            around = kinks.spread(problem, leaf)
            pieces = finite(np.abs(around.centre - problem.wide.gradients[leaf]) + around.radius)
            beyond = np.maximum(errors - np.maximum(conditioning, pieces), 0)
            among &= ~(on_kink & (measure(beyond) <= allowed))
    return np.where(among, measure(errors) / measure(sizes), 0.0)


def _is_telling(finding: Finding, errors: Floats) -> Flags:
    """Whether the differences bear out the wide gradient well enough to judge the native one."""
    outcome = finding.outcome
    # However uncertain they are, the native gradient may lie far outside them.
    is_far = outcome.agrees & (peak(errors) > CLEAR * outcome.error_bar)
    return np.asarray(is_ok(outcome.ranks) | is_far)


def _is_as_good_as_zero(problem: Problem, finding: Finding) -> Flags:
    """A zero has no scale of its own, so it borrows that of the function, unless that is flat."""
    leaf, outcome = finding.leaf, finding.outcome
    if not outcome.is_zero.any():
        return outcome.is_zero
    scale, outputs = problem.scales[leaf], problem.program.paths[leaf].outputs
    sizes = variation(problem, outputs), outcome.variation, size(problem, outputs)
    borrowed, share = np.max(sizes, axis=0), standard_for(problem, leaf).limit
    is_flat = borrowed < FLAT * outcome.error_bar * scale
    steepest = gradient_size(problem, leaf).peak + gaps.native(problem).gaps[leaf].peak
    is_slight = steepest * scale <= share * borrowed
    return np.asarray(outcome.is_zero & (is_flat | is_slight))


@remembered
def plain_run(problem: Problem) -> Pullback | None:
    return problem.program.plain(problem.points, problem.cotangent)


def is_miscompiled(problem: Problem, leaf: int) -> bool:
    """At one point: whether a run without the compiler is right, and no rounding explains ours."""
    if (plain := plain_run(problem)) is None:
        return False
    path, wide = problem.program.paths[leaf], problem.wide.gradients[leaf]
    allowed = standard_for(problem, leaf).limit / PLAIN_MARGIN * largest(wide)
    if not np.abs(plain.gradients[leaf] - wide).max() <= allowed:
        return False
    # The compiler may round otherwise than a plain run, which is then right only by luck.
    unit = max(path.unit, epsilon(path.native))
    rounding = largest(noise.of_gradient(problem, leaf)) / DOUBLE_EPSILON + largest(wide)
    return largest(problem.native.gradients[leaf] - wide) > PLAIN_MARGIN * unit * rounding


def overflows(problem: Problem, leaf: int) -> Flags:
    """Whether the true gradient is too large for the leaf's dtype."""
    most = float(float_info(problem.program.leaves[leaf].dtype).max)
    # In float64 nothing is wider, and only the differences can show that a slope is that large.
    directions = planned(problem, leaf)
    everything = directions[directions.starts >= 0]
    lengths = first_share(differences.unit_of(problem, leaf)) * everything.scales
    slopes = differences.by_one_step(problem, everything, lengths).value.reshape(len(problem), -1)
    return np.asarray((peak(problem.wide.gradients[leaf]) > most) | (np.abs(slopes) > most).any(-1))
