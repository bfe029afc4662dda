"""From differences at a sequence of steps to a slope with an error bar.

Every array has one row for each direction, and one column for each step, longest first. NaN marks
a step that was not taken or that left the function's domain. `read` also takes traced arrays, so
that it can run inside a training step.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Flags, Floats, namespace, unbounded

# An error is estimated from a few samples, any of which may be small by luck.
SAFETY = 5.0
# The shortest steps share their samples of the noise, having no shorter ones to learn from.
POOLED_STEPS = 4
# A gap between the one-sided slopes is a kink if it is this much of the slope, and well measured.
SMALLEST_KINK, KINK_ERROR_BARS = 1e-6, 4
# A jump below this share of the largest change is where a series took one more term.
SMALLEST_JUMP = 1e-9
# At a jump or a cusp, quotients grow by a steady factor over this many of the shortest steps.
DIVERGING_STEPS, LEAST_GROWTH, STEADY_GROWTH, FAR_ABOVE_ROUNDING = 5, 1.15, 1.05, 100.0
# Steps that stay on one piece give the same quotient to this share.
STEADY_PIECE = 1e-3


@dataclasses.dataclass(frozen=True)
class StepSequence:
    """The changes `f(x + step) - f(x)` and `f(x - step) - f(x)`, and their least rounding error."""

    steps: Floats
    up: Floats
    down: Floats
    rounding: Floats


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a sequence says about each direction.

    Attributes:
        slope: At a corner, the mean of the one-sided slopes.
        kink: The distance between the one-sided slopes: 0 if smooth, and inf at a cusp or a jump.
        rival: The slope that longer steps agree on, where shorter ones overruled it; else NaN.
        contested: Whether the short steps say something surprising, which rounding might explain.
        plain_errors: For each step, the error of a single central difference.
    """

    slope: Floats
    error: Floats
    kink: Floats
    one_sided: Flags
    rival: Floats
    rival_error: Floats
    contested: Flags
    plain_errors: Floats


def read(sequence: StepSequence, extrapolations: int = 2) -> Reading:
    steps, up, down = sequence.steps, _finite(sequence.up), _finite(sequence.down)
    xp = namespace(steps)
    rounding = sequence.rounding / steps
    central = (up - down) / (2 * steps)

    # The gap between the one-sided slopes shrinks with the step, unless there is a kink.
    gaps, gap_errors = _extrapolate((up + down) / steps, steps, (1, 3), 2 * rounding)
    gap, gap_error, gap_rival, _ = _choose(gaps, gap_errors)

    slopes, errors = _extrapolate(central, steps, range(2, 2 * extrapolations + 1, 2), rounding)
    one_sided = xp.asarray(xp.isnan(central).all(axis=1))
    if xp is not np or one_sided.any():  # At the edge of the domain.
        forward = xp.where(xp.isnan(up).all(axis=1, keepdims=True), -down, up) / steps
        edge = _extrapolate(forward, steps, (1, 2), 2 * rounding)
        slopes, errors = _either(one_sided[:, None], edge, (slopes, errors))
    slope, error, rival, rival_error = _choose(slopes, errors + _spanned(gaps, gap_errors))
    is_corner = xp.abs(gap) > KINK_ERROR_BARS * gap_error + SMALLEST_KINK * xp.abs(slope)
    if xp is not np or is_corner.any():
        # Its size is reported apart, so only other kinks join the error bar.
        others = _spanned(gaps - gap[:, None], gap_errors + gap_error[:, None])
        slope, error = _either(is_corner, _choose(slopes, errors + others)[:2], (slope, error))
    diverges = _diverges(up, sequence) | _diverges(down, sequence)
    return Reading(
        slope=slope,
        error=error,
        kink=xp.where(diverges, np.inf, xp.where(is_corner, xp.abs(gap) + gap_error, 0.0)),
        one_sided=one_sided,
        rival=rival,
        rival_error=rival_error,
        contested=~xp.isnan(rival) | ~xp.isnan(gap_rival) | diverges,
        plain_errors=_plain_errors(central, slope, error, steps, rounding),
    )


def of_own_piece(sequence: StepSequence, slope: Floats) -> Floats:
    """Another slope than this one, on which the shortest steps to one side agree; else NaN.

    Over a fine sawtooth, longer steps agree just as well on the slope of its outline.
    """
    slopes = np.full(len(sequence.steps), np.nan)
    for sign, changes in ((1, sequence.up), (-1, sequence.down)):
        last, steps, rounding = _shortest(changes, sequence, POOLED_STEPS)
        quotients = sign * last / steps
        is_steady = np.ptp(quotients, axis=1) < STEADY_PIECE * np.abs(quotients[:, 0])
        is_real = np.abs(last[:, 0]) > FAR_ABOVE_ROUNDING * rounding[:, 0]
        # Changes of a few ulps also agree, on a round number such as 1/2 that is near the slope.
        is_real &= np.abs(quotients[:, 0] - slope) > rounding[:, 0] / steps[:, 0]
        slopes = np.where(is_steady & is_real, quotients[:, 0], slopes)
    return slopes


def _shortest(changes: Floats, sequence: StepSequence, count: int) -> list[Floats]:
    """The changes, the lengths and the rounding of the last few steps that were taken."""
    xp = namespace(changes)
    taken = xp.sum(~xp.isnan(sequence.steps), axis=1, keepdims=True)
    columns = xp.maximum(taken - count + xp.arange(count), 0)
    return [xp.take_along_axis(x, columns, 1) for x in (changes, sequence.steps, sequence.rounding)]


def _spanned(gaps: Floats, errors: Floats) -> Floats:
    """A step that spans a kink gives a steady but wrong slope, off by up to half the gap."""
    xp = namespace(gaps)
    spanned = xp.nan_to_num(xp.maximum(xp.abs(gaps) - errors, 0))
    # Every longer step spans it too, though curvature may hide the gap there.
    return _over_shorter_steps(xp.fmax, spanned)


def _finite(values: Floats) -> Floats:
    xp = namespace(values)
    finite: Floats = xp.where(xp.isfinite(values), values, np.nan)
    return finite


def _either(flags: Flags, chosen: Sequence[Floats], others: Sequence[Floats]) -> list[Floats]:
    return [namespace(flags).where(flags, *pair) for pair in zip(chosen, others, strict=True)]


def _over_shorter_steps(extreme: Any, values: Floats) -> Floats:
    """For each step, the `fmax` or `fmin` of its own value and those of all shorter steps."""
    if (xp := namespace(values)) is np:
        running: Floats = extreme.accumulate(values[:, ::-1], axis=1)
    else:
        running = xp.stack(list(itertools.accumulate(values.T[::-1], extreme)), axis=1)
    return running[:, ::-1]


def _extrapolate(
    quotients: Floats, steps: Floats, powers: Sequence[int], rounding: Floats
) -> tuple[Floats, Floats]:
    """For each step, the best of the quotient and its Richardson extrapolations, with its error.

    If `q(h) = q(0) + c h**p`, two steps give `q(0) = q(h2) + (q(h2) - q(h1)) / ((h1/h2)**p - 1)`.
    """
    xp = namespace(quotients)
    best, least = quotients, _errors(quotients, steps) + rounding
    ratios, first = steps[:, :-1] / steps[:, 1:], xp.full((len(steps), 1), np.nan)
    for power in powers:
        weights = 1 / (ratios**power - 1)
        quotients = xp.hstack([first, quotients[:, 1:] + weights * xp.diff(quotients)])
        # The rounding of both quotients goes into the new one.
        rounding = xp.hstack([first, (1 + weights) * rounding[:, 1:] + weights * rounding[:, :-1]])
        errors = _errors(quotients, steps) + rounding
        best, least = _either(errors < least, (quotients, errors), (best, least))
    return best, unbounded(least)


def _errors(values: Floats, steps: Floats) -> Floats:
    """The distance to the next value, or the noise seen at any shorter step if that is more.

    Noise of size `s` in the function moves a quotient by `s / h`, so distance times step measures
    `s`. Taking the largest over all shorter steps keeps a chance agreement from looking converged.
    """
    xp = namespace(values)
    distances = xp.concatenate([xp.abs(xp.diff(values)), xp.full((len(steps), 1), np.nan)], axis=1)
    noise = _over_shorter_steps(xp.fmax, distances * xp.roll(steps, -1, axis=1))
    known = xp.sum(~xp.isnan(noise), axis=1, keepdims=True)
    columns = xp.minimum(xp.arange(values.shape[1]), xp.maximum(known - POOLED_STEPS, 0))
    errors: Floats = SAFETY * xp.maximum(distances, xp.take_along_axis(noise, columns, 1) / steps)
    return errors


def _choose(values: Floats, errors: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """The most precise value that no shorter step contradicts, and the same of the others."""
    xp = namespace(values)
    errors = xp.where(xp.isnan(values), np.inf, errors)
    low, high = values - errors, values + errors
    floor, ceiling = _over_shorter_steps(xp.fmax, low), _over_shorter_steps(xp.fmin, high)
    is_contradicted = (high < floor) | (low > ceiling)

    def most_precise(excluded: Flags) -> tuple[Floats, Floats]:
        eligible = xp.where(excluded, np.inf, errors)
        rows, columns = xp.arange(len(values)), xp.argmin(eligible, axis=1)
        error = eligible[rows, columns]
        return xp.where(xp.isfinite(error), values[rows, columns], np.nan), error

    return *most_precise(is_contradicted), *most_precise(~is_contradicted)


def _diverges(changes: Floats, sequence: StepSequence) -> Flags:
    """Whether the quotient grows steadily as the step shrinks. Noise makes it grow erratically."""
    xp = namespace(changes)
    last, steps, rounding = _shortest(changes, sequence, DIVERGING_STEPS)
    quotients = last / steps
    growth = quotients[:, 1:] / quotients[:, :-1]
    is_steady = growth.max(axis=1) < STEADY_GROWTH * growth.min(axis=1)
    is_real = (xp.abs(last) > FAR_ABOVE_ROUNDING * rounding).all(axis=1)
    is_real &= xp.abs(last[:, 0]) > SMALLEST_JUMP * xp.nan_to_num(xp.abs(changes)).max(axis=1)
    diverges: Flags = (growth.min(axis=1) > LEAST_GROWTH) & is_steady & is_real
    return diverges


def _plain_errors(
    central: Floats, slope: Floats, error: Floats, steps: Floats, rounding: Floats
) -> Floats:
    xp = namespace(central)
    misses = xp.abs(central - slope[:, None])
    noise = _over_shorter_steps(xp.fmax, xp.fmax(misses - error[:, None], 0) * steps)
    return unbounded(xp.maximum(misses, noise / steps) + rounding + error[:, None])
