"""When a gradient that the differences cannot resolve may be accepted as zero.

A zero has no scale of its own, so it is weighed against what f itself shows. A value may be
an offset, so where it stands for a slope it counts only up to 1.
"""

from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate.program import flattened
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._numerics.arrays import Flags, PerPoint, finite, peak
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.richardson import FAR_ABOVE_ROUNDING
from jaxcheck._numerics.steps import FEWEST_ULPS
from jaxcheck._verify.measure import differences, faint, gaps, noise, pointer
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.problem import Problem, attempted, gradient_size, remembered, size, variation

# The error bar of a zero must be this share of the function's usual slope, and that of a gradient
# which is only too faint to measure, this share.
QUIET, FAINT = 1e-3, 1e-10
# Noise has taken the place of a slope beyond this many roundings of f over the leaf's scale, and
# this many of the terms that cancel in the gradient, which may have come through an offset.
OF_VALUE, OF_TERMS = 1e4, 1e7
# At a minimum, the error bar of such a zero may also be this share of the slope further out.
OF_BEND = 1e-5
# Flat treads are no zero slope if they climb by this share of f over the leaf's scale.
LEAST_CLIMB = 1e-6
# Multiples of a coordinate's scale, over which a slope that rounding hides must show.
VERY_LONG_STEPS = 31.0, 970.0


class Zero(NamedTuple):
    """For each point.

    Attributes:
        negligible: The error bar within which the gradient is accepted.
        vanishes: Whether it is only noise. If not, it is faint, and has digits of its own.
        is_denied: Whether it is a rule's zero, where JAX's own rules find a slope.
        is_lost: Whether it is far noisier than its terms would make it by cancelling.
    """

    negligible: PerPoint
    vanishes: Flags
    is_denied: Flags
    is_lost: Flags


class _Kind(NamedTuple):
    """What sort of zero it is, at each point.

    Attributes:
        share: Of the function's usual slope, which its error bar may be; -1 if none will do.
        rule_free: The slope that JAX's own rules find in place of a rule's zero.
    """

    is_unresolved: Flags
    vanishes: Flags
    share: PerPoint
    rule_free: PerPoint


def weighed(problem: Problem, now: Comparison, among: Flags, limit: float) -> Zero:
    """`limit` is the share of a gradient that rounding may cost."""
    leaf = now.directions.leaf
    if not (problem.program.paths[leaf].outputs and among.any()):
        return Zero(np.inf, among, *np.zeros((2, len(problem)), bool))
    kind = _kind(problem, now, among, limit)
    found, error_bar = (
        _beside(problem, now, kind),
        peak(now.slopes.error + now.budget.function_noise),
    )
    is_open = found.is_lost | found.is_denied | (found.negligible < error_bar)
    if not (among & (kind.share > 0) & is_open).any():
        return found
    # Where f itself cancels, only its terms show how large it is; and in a tail, only far points.
    far = faint.far_change(problem, leaf) if problem.program.is_traced else 0
    return _beside(problem, now, kind, far, noise.terms(problem)[leaf])


def _kind(problem: Problem, now: Comparison, among: Flags, limit: float) -> _Kind:
    leaf, scale = now.directions.leaf, problem.scales[now.directions.leaf]
    path, steepest = problem.program.paths[leaf], gradient_size(problem, leaf).peak
    whole, moved = size(problem, path.outputs), peak(now.slopes.variation)
    vanishes = _is_within_rounding(problem, now, among)
    # Noise that stayed narrow may be as large as a slope that moves f by its own size.
    if not problem.is_widened(leaf):
        vanishes &= steepest * scale <= limit * whole
    climb = peak(np.where(now.has_outline, now.slopes.rival, 0)) * scale
    vanishes &= ~(climb > LEAST_CLIMB * whole)
    # However small f is, it may be all noise or ripple, behind which any slope can hide.
    blur, rounding = peak(now.slopes.error) * scale, epsilon(problem.program.widest) * whole
    is_rough = (CLEAR * blur > moved) & (moved > FAR_ABOVE_ROUNDING * rounding)

    # A rule's zeros may stand for a slope that the error bars hide, so they need a witness.
    is_ruled, rule_free = among & vanishes & (steepest == 0) & path.has_rule, np.zeros(len(problem))
    is_blurred = is_ruled & (
        is_rough | (blur > FAINT * np.minimum(whole + _swing(problem, now), 1))
    )
    is_asked = is_blurred | (is_ruled & problem.doubts_rules & ~now.on_kink.any(-1))
    if is_asked.any() and (slope := pointer.rule_free_size(problem, leaf)):
        rule_free = finite(slope.peak) * (is_asked & slope.is_finite)
        is_blurred &= ~slope.is_finite
    if is_blurred.any():
        vanishes &= ~is_blurred | (~is_rough & _stays_flat(problem, now))
    # A gradient that has vanished through many layers is zero as far as anyone can measure.
    # That says nothing of a formula, so it is accepted only where nobody wrote one by hand.
    # Nor where such treads make up a part of f's own variation, however small f is.
    is_doubted = path.has_rule | (climb > QUIET * moved)
    share = np.select([vanishes, is_doubted], [QUIET, -1], FAINT)
    return _Kind(among, vanishes, share, rule_free)


def _swing(problem: Problem, now: Comparison) -> PerPoint:
    """How far any leaf moves the outputs of this one."""
    outputs = problem.program.paths[now.directions.leaf].outputs
    return np.maximum(variation(problem, outputs), peak(now.slopes.variation))


def _beside(
    problem: Problem,
    now: Comparison,
    kind: _Kind,
    far: PerPoint | float = 0,
    terms: PerPoint | float = 0,
) -> Zero:
    """The zero beside f's value and swing, its changes far away, and the terms that cancel."""
    path, scale = problem.program.paths[now.directions.leaf], problem.scales[now.directions.leaf]
    whole, swing, unit = size(problem, path.outputs), _swing(problem, now), epsilon(path.formula)
    # A large value may be an offset, which says nothing of the slopes.
    bulk = np.minimum(np.maximum(np.maximum(whole, far), terms), 1)
    usual = np.maximum(swing / scale, bulk / np.maximum(scale, 1))
    is_denied = kind.rule_free * scale > OF_VALUE * unit * np.maximum(swing, bulk)
    # A tail is left with the rounding of the loud elements, though our weights have hushed those.
    if problem.is_evened:
        whole = np.maximum(whole, _unweighted_size(problem, path.outputs))
    of_value = OF_VALUE * np.maximum(np.maximum(swing, whole), np.minimum(far, 1))
    most = unit * np.maximum(of_value, OF_TERMS * terms) / scale
    is_lost = _is_noisier(problem, now, most, kind.is_unresolved & kind.vanishes)
    return Zero(usual * kind.share, kind.vanishes, is_denied, is_lost)


@remembered
def _unweighted_size(problem: Problem, outputs: frozenset[int]) -> PerPoint:
    """That of the largest element of these outputs, if it had the largest of their weights."""
    values, weights = (
        peak(finite(np.abs(np.hstack(flattened([arrays[n] for n in outputs])))))
        for arrays in (problem.wide.outputs, problem.cotangent)
    )
    return values * weights


def _is_noisier(problem: Problem, now: Comparison, most: PerPoint, among: Flags) -> Flags:
    """Whether rounding moves the gradient by more, and not only by breaking a tie at the point."""
    leaf = now.directions.leaf
    # A gradient that rounding made zero is suspect only if f is noisier than its last digit.
    outputs, unit = problem.program.paths[leaf].outputs, differences.unit_of(problem, leaf)
    usual = FAR_ABOVE_ROUNDING * unit * size(problem, outputs)[:, None] / now.slopes.step
    blur = peak(np.where(now.slopes.error > usual, now.slopes.error, 0))
    bend = OF_BEND * peak(now.slopes.variation) / problem.scales[leaf]
    among = among & ((gradient_size(problem, leaf).peak > most) | (blur > np.fmax(most, bend)))
    for at in (problem, noise.nearby(problem, 0)) if among.any() else ():
        if among.any() and attempted(at):
            among &= peak(noise.of_gradient(at, leaf)) > most
    return np.asarray(among)


def _is_within_rounding(problem: Problem, now: Comparison, among: Flags) -> Flags:
    """Whether the gradient is within its own rounding. One that is only small is not."""
    leaf, program, budget = now.directions.leaf, problem.program, now.budget
    steepest = gradient_size(problem, leaf).peak
    is_within = (np.abs(now.analytic) <= budget.gradient_noise + budget.model_error).all(-1)
    # A narrow run is much noisier than that. One that underflows is off by just the gradient.
    native_error = gaps.native(problem).gaps[leaf].peak
    is_within |= (1 if program.in_float32 else CLEAR) * steepest <= native_error
    if (among & ~is_within).any() and not (program.in_float32 and problem.points.reading):
        nudges = (max(noise.BESIDE, noise.least_nudge(problem, leaf)),) * len(problem.scales)
        is_within |= steepest <= FEWEST_ULPS * peak(noise.sensitivity(problem, nudges)[leaf]).max(0)
    return np.asarray(is_within)


def _stays_flat(problem: Problem, now: Comparison) -> Flags:
    """Whether very long steps change nothing, on one side at least."""
    directions = now.directions[now.directions.starts >= 0]
    lengths = np.outer(np.maximum(directions.scales, 1), VERY_LONG_STEPS)
    up, down, _ = differences.measure(problem, directions, lengths, plainly=True)
    noise_of_f = (CLEAR * now.slopes.error.ravel() * directions.scales * differences.REACH)[:, None]
    has_moved = (np.abs([up, down]) > noise_of_f).all(0).any(-1)
    return np.asarray(~has_moved.reshape(now.analytic.shape).any(-1))
