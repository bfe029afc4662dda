"""Measuring the function's slope along directions through the points."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Moves, Probe, weighted_sizes
from jaxcheck._jaxpr.precision import FLOAT64, epsilon
from jaxcheck._numerics import richardson, steps
from jaxcheck._numerics.arrays import Arrays, Floats, PerPoint, finite, unbounded
from jaxcheck._numerics.budget import DOUBLE_EPSILON, PROOF
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.draws import Purpose
from jaxcheck._numerics.richardson import StepSequence
from jaxcheck._numerics.slopes import WORTH_REFINING, Depth, Slopes
from jaxcheck._verify import plan
from jaxcheck._verify.measure import noise
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import (
    Problem,
    remembered,
    shifted,
    size,
    unless_refused,
    variation,
    weighted_value,
)

# Two extrapolations are enough for a verdict. More, over closer steps from further out, give the
# last digits.
EXTRAPOLATIONS, FINE_EXTRAPOLATIONS, LONGEST_FINE_STEP = 2, 6, 4.1
# Detail finer than the noise is invisible, so no slope is known better than noise over this reach.
REACH = 0.1
# Long steps that agree to this relative error are a serious rival to the short ones.
RIVAL_ERROR = 1e-2
# Other coordinates may be this much noisier or more curved than the pilots, or take steps this
# much longer than the usual first one.
PILOT_MARGIN, LONGEST_PILOT = 3, 60
# Steps above this share of the scale are out of reach of noise that is local to the point.
CLEAR_OF_NOISE = 1e-4
# The full sequence clears a kink only with an error bar this much smaller.
KINK_CLEARED = 100
DIRECTIONS_PER_BLOCK = 1024


@remembered
def probe(problem: Problem) -> Probe:
    evaluations = plan.evaluations_of(problem)
    return problem.program.probe(problem.points, problem.cotangent, problem.variant, evaluations)


def plain_outputs(problem: Problem) -> Arrays:
    """The wide outputs of the function itself, where `wide` has those of its fwd rules."""
    if not probe(problem).bases:
        nowhere = np.zeros(len(problem), np.int64)
        still = Moves(np.arange(len(problem)), nowhere, nowhere, np.zeros(len(problem)))
        probe(problem).changes(0, None, still, plainly=True)
    return probe(problem).bases


def changes_to(problem: Problem, moved: Problem) -> Arrays:
    """From those to the ones at made-up points, or NaN if the function refuses them."""
    here = plain_outputs(problem)
    found = unless_refused(lambda: list(map(np.subtract, plain_outputs(moved), here)))
    return found or [np.nan * y for y in here]


def across(problem: Problem, moves: Sequence[Floats]) -> PerPoint:
    """The change in f from the opposite of a move of all leaves to that move."""
    sides = (changes_to(problem, shifted(problem, moves, sign)) for sign in (1, -1))
    up, down = (weighted_value(problem, x) for x in sides)
    return up - down


def rounding_of_all(problem: Problem) -> PerPoint:
    """What one rounding of f's value, or of the point, does to such a change."""
    outputs = frozenset(range(len(problem.cotangent)))
    unit = max(unit_of(problem, n) for n in range(len(problem.scales)))
    return unit * (size(problem, outputs) + variation(problem, outputs))


def unit_of(problem: Problem, leaf: int) -> float:
    """The epsilon of the arithmetic in which a leaf's differences are taken."""
    return epsilon(problem.program.paths[leaf].reference)


def ratio_of(problem: Problem, dtype: Any) -> float:
    """Between the steps of a usual sequence in this dtype."""
    if dtype != FLOAT64:
        return steps.NARROW_RATIO
    return steps.WIDE_RATIO ** (2 if plan.is_costly(problem.program) else 1)


def measure(
    problem: Problem,
    directions: Directions,
    lengths: Floats,
    *,
    plainly: bool = False,
    signs: tuple[int, ...] = (1, -1),
) -> tuple[Floats, Floats, Floats]:
    """The changes for each step up and down a list of directions, and the size of what changed.

    Args:
        signs: With only one, the change to the other side is taken to mirror it.
    """
    up, down, sizes = np.full((3, *lengths.shape), np.nan)
    for number, vector in enumerate(directions.vectors or [None]):
        is_taken = ~np.isnan(lengths) & (directions.numbers == number)[:, None]
        if is_taken.any():
            each = directions[np.repeat(np.nonzero(is_taken)[0], len(signs))]
            signed = np.outer(lengths[is_taken], signs).ravel()
            moves = Moves(each.points, each.starts, each.stops, signed)
            found = probe(problem).changes(directions.leaf, vector, moves, plainly=plainly)
            changes, moved = np.reshape(found, (2, -1, len(signs)))
            up[is_taken], down[is_taken] = signs[0] * changes[:, 0], -signs[-1] * changes[:, -1]
            sizes[is_taken] = np.fmax.reduce(moved, -1)
    return up, down, sizes


def by_one_step(
    problem: Problem, directions: Directions, lengths: Floats, signs: tuple[int, ...] = (1, -1)
) -> Slopes:
    """Measure with one evaluation for each sign."""
    lengths = _representable(problem, directions, lengths[:, None])
    up, down, sizes = (x[:, 0] for x in measure(problem, directions, lengths, signs=signs))
    # Outputs that did not move may only have rounded back to themselves.
    sizes = np.where(sizes > 0, sizes, _size(problem, directions))
    unit = unit_of(problem, directions.leaf)
    return steps.by_one_step(up, down, sizes, lengths[:, 0], directions.scales, unit)


def cheaply(problem: Problem, directions: Directions) -> Slopes:
    """Measure a grid of directions as cheaply as is likely to do."""
    slopes, everything = Slopes.of(np.full(directions.starts.shape, np.nan)), directions.starts >= 0
    count, path = everything.shape[1], problem.program.paths[directions.leaf]
    if problem.options.step or plan.affords(problem, count, plan.ALL_SEQUENCES_SECONDS):
        slopes[everything] = by_sequence(problem, directions[everything])
        return slopes
    share, error = np.full((len(problem), 1), steps.first_share(epsilon(path.reference))), 0.0
    if count > plan.PILOTS * plan.SEQUENCE_EVALUATIONS:
        share, error = _by_pilots(problem, directions, share)
    elif directions.vectors and path.has_branches and path.reference == FLOAT64:
        share /= steps.WIDE_RATIO**2  # A vector moves every coordinate towards its kinks.
    lengths = (share * directions.scales).ravel()
    slopes[everything] = by_one_step(problem, directions[everything], lengths)
    # In a faint leaf rounding blurs the usual step. A longer one costs far less than a sequence.
    blur = slopes.error.max(-1, keepdims=True) / (
        WORTH_REFINING[Depth.ONE_STEP] * slopes.scale[:, None]
    )
    is_faint = (blur > 1) & (blur < LONGEST_PILOT) & (path.reference == FLOAT64) & (error == 0)
    if (rows := everything & is_faint).any():
        share = np.where(is_faint, LONGEST_PILOT * share, share)
        slopes[rows] = by_one_step(problem, directions[rows], (share * directions.scales)[rows])
    slopes.error += error
    slopes.kink = steps.suspected_kinks(slopes, share)
    return slopes


def by_sequence(
    problem: Problem,
    directions: Directions,
    *,
    full: bool = False,
    fine: bool = False,
    part: slice = slice(None),
) -> Slopes:
    """Measure a list of directions with a sequence of steps.

    Args:
        full: Whether to take every step that may help, not just the usual ones.
        fine: Whether slopes are wanted for their own sake, to as many digits as can be had.
        part: The part of the sequence to take.
    """
    slopes = Slopes.of(np.full(len(directions), np.nan))
    for start in range(0, len(directions), DIRECTIONS_PER_BLOCK):
        block = slice(start, start + DIRECTIONS_PER_BLOCK)
        lengths = _lengths(problem, directions[block], full=full, fine=fine)[:, part]
        slopes[block] = _read(problem, directions[block], lengths, full=full, fine=fine)
    if problem.options.step is not None:
        # Report the classic difference. Its distance from the best slope joins the error bar.
        lengths = problem.options.step * np.maximum(1, _magnitudes(problem, directions))
        value = by_one_step(problem, directions, lengths).value
        slopes.error = unbounded(slopes.error + np.abs(value - slopes.value))
        slopes.value = value
    return slopes


def reconciled(usual: Slopes, full: Slopes) -> Slopes:
    """The full sequence's result, except where it rests on extremely short steps alone."""
    own_piece = full.own_piece.copy()
    is_new_kink = (full.kink > 0) & (usual.kink == 0) & (usual.error < np.abs(usual.value))
    # A kink is cleared only by a much more precise slope, from steps that stop short of it.
    is_uncleared = (full.kink == 0) & (usual.kink > 0)
    missed_by = usual.error + finite(usual.kink) + finite(np.abs(full.value - usual.value))
    is_uncleared &= ~(full.error * KINK_CLEARED < missed_by)
    full[is_new_kink | is_uncleared] = usual[is_new_kink | is_uncleared]
    full.depth[:] = Depth.FULL_SEQUENCE
    # Such steps may cast doubt on a clean slope, but are not trusted in its place.
    is_overruled = np.abs(full.rival - usual.value) <= full.rival_error + usual.error
    is_overruled &= np.isfinite(usual.error) & (usual.kink == 0)
    full.error += np.where(is_overruled, np.abs(full.rival - full.value), 0)
    apart = np.abs(own_piece - full.value)
    is_outline = apart > PROOF * full.error + full.kink + richardson.STEADY_PIECE * abs(own_piece)
    is_new = is_outline & np.isnan(full.rival)
    full.rival[is_new], full.rival_error[is_new] = full.value[is_new], full.error[is_new]
    full.own_piece[:] = np.where(is_outline, own_piece, np.nan)
    full.error += np.where(is_outline, apart, 0)
    return full


def _by_pilots(problem: Problem, directions: Directions, usual: Floats) -> tuple[Floats, Any]:
    """The share of the scale that serves a few coordinates best as a single step, and its error."""
    count = directions.starts.shape[1]
    chosen = np.zeros(directions.starts.shape, bool)
    chosen[:, problem.rng(Purpose.DIRECTION).choice(count, plan.PILOTS, replace=False)] = True
    pilots = by_sequence(problem, directions[chosen])
    # A flat or kinked coordinate says little about steps.
    is_telling = (np.abs(pilots.value) > CLEAR * pilots.step_error) & (pilots.kink == 0)
    is_telling = is_telling.reshape(-1, plan.PILOTS)
    shares = np.log(pilots.step / directions[chosen].scales).reshape(is_telling.shape)
    mean = np.sum(shares, 1, where=is_telling, keepdims=True) / is_telling.sum(1, keepdims=True)
    errors = pilots.step_error.reshape(is_telling.shape)
    error = np.max(errors, 1, where=is_telling, keepdims=True, initial=0.0)
    return np.where(np.isnan(mean), usual, np.exp(mean)), PILOT_MARGIN * error


def _read(
    problem: Problem, directions: Directions, lengths: Floats, *, full: bool, fine: bool
) -> Slopes:
    unit, scales = unit_of(problem, directions.leaf), directions.scales
    # Whatever a shortcut found, a fault is confirmed on the function as it is.
    up, down, sizes = measure(problem, directions, lengths, plainly=full)
    # An output that a short step leaves unchanged may only have rounded back to itself.
    moved = np.nanmax(np.nan_to_num(sizes), axis=1, keepdims=True)
    changes = finite(np.fmax(np.abs(up), np.abs(down)))
    if not (has_changed := changes.any(axis=1, keepdims=True)).all():
        moved = np.where(has_changed, moved, _size(problem, directions)[:, None])
    rounding = unit * (moved + changes)
    if problem.program.in_float32:
        # Float64 has enough steps to show the noise of long sums, or of terms that cancel. In
        # float32 it looks like a jump, so each output that moved bears its share from the start.
        share = np.fmin(moved / _size(problem, directions)[:, None], 1)
        rounding += share * finite(noise.in_float32(problem, directions))[:, None]
    if not (fine and unit == DOUBLE_EPSILON):
        # Scaling an input rounds it. That is assumed for a verdict, and left to show itself as
        # noise where the last digits are wanted.
        slope_sizes = np.nan_to_num(np.fmin(np.abs(up), np.abs(down)) / lengths)
        rounding += unit * _magnitudes(problem, directions)[:, None] * slope_sizes
    sequence = StepSequence(lengths, up, down, rounding)
    extrapolations = FINE_EXTRAPOLATIONS if fine else EXTRAPOLATIONS
    reading = as_seen = richardson.read(sequence, extrapolations)
    is_contested = reading.contested if full else np.isinf(reading.kink)
    if is_contested.any() and problem.program.is_traced:
        # Short steps can vanish in a sum such as x + 1000, and then look perfectly converged.
        extra = finite(noise.of_function(problem, directions))
        # Where f is nothing but noise, it seems to jump on every step. Elsewhere the jump stands,
        # since disturbed runs may have crossed it. A change has the noise of both its ends.
        is_contested = is_contested & (full | (changes.max(1) <= 2 * noise.NOISE_MARGIN * extra))
        sequence = _with_noise(sequence, (extra * is_contested)[:, None], scales[:, None])
        reading = richardson.read(sequence, extrapolations)

    floor = unit * moved[:, 0] / REACH
    error = np.maximum(reading.error, floor / np.maximum(scales, 1))
    has_rival = reading.rival_error < RIVAL_ERROR * np.abs(reading.rival)
    # Long steps may find little slope where a term that rounding hides from short ones cancels it.
    is_doubted = has_rival | (
        reading.rival_error < RIVAL_ERROR * abs(reading.rival - reading.slope)
    )
    # In an eager function, long and short steps may disagree for rounding that we cannot see.
    if full and is_contested.any() and not problem.program.is_traced:
        error = np.where(has_rival, error + np.abs(reading.rival - reading.slope), error)
    # Noise elsewhere in the function can drown short steps that were right, and leave no slope.
    drowned = np.nan_to_num(np.abs(as_seen.slope - reading.slope)) * noise.NOISE_MARGIN
    unresolved = np.where(np.abs(reading.slope) > CLEAR * error, 0, floor / scales + drowned)
    # This direction may be flat or straight where others are not, so never choose a long step.
    is_short = lengths <= LONGEST_PILOT * steps.first_share(unit) * scales[:, None]
    plain_errors = np.where(is_short, reading.plain_errors, np.inf)
    best = np.arange(len(error)), np.argmin(plain_errors, axis=1)
    return Slopes.of(
        reading.slope,
        # A one-sided or contested slope is not trusted until the full sequence has run.
        np.where((reading.one_sided | is_doubted) & (not full), np.inf, error),
        kink=reading.kink,
        unresolved=unresolved,
        rival=np.where(has_rival, reading.rival, np.nan),
        rival_error=reading.rival_error,
        own_piece=richardson.of_own_piece(sequence, reading.slope) if full else np.nan,
        variation=np.max(changes, axis=1, where=lengths <= scales[:, None], initial=0.0),
        step=lengths[best],
        step_error=reading.plain_errors[best],
        depth=Depth.FULL_SEQUENCE if full else Depth.SEQUENCE,
        sequence=sequence,
        row=best[0],
    )


def error_in_noise(problem: Problem, directions: Directions, slopes: Slopes) -> Floats:
    """How far a list of slopes may be off, given the function's measured noise.

    Where a sum absorbs a part of each short step, the steps agree and show no noise themselves.
    """
    # Only the noise that is also found away from the point reaches every step. At a minimum it
    # grows with the step instead, as the function's slope does.
    near, far = (noise.of_function(problem, directions, x) for x in (noise.BESIDE, REACH))
    extra, growth = finite(np.minimum(near, far)), np.maximum(finite(far / near), 1)
    errors = np.zeros(len(directions))
    for sequence in {id(x): x for x in slopes.sequence if x is not None}.values():
        own = np.flatnonzero([x is sequence for x in slopes.sequence])
        rows = StepSequence(*(x[slopes.row[own]] for x in vars(sequence).values()))
        shares = np.maximum(rows.steps / directions.scales[own, None], noise.BESIDE)
        way = np.log(np.minimum(shares, REACH) / noise.BESIDE) / np.log(REACH / noise.BESIDE)
        beyond = np.where(growth[own, None] > CLEAR**2, np.maximum(shares / REACH, 1), 1)
        rounding = rows.rounding + extra[own, None] * growth[own, None] ** way * beyond
        reading = richardson.read(dataclasses.replace(rows, rounding=rounding))
        errors[own] = finite(np.abs(reading.slope - slopes.value[own]) + reading.error)
    return errors


def _with_noise(sequence: StepSequence, extra: Floats, scales: Floats) -> StepSequence:
    """Add measured noise to a sequence, or drop the short steps if only they suffer from it.

    Noise may grow towards the point, as that of `(exp(x) - 1) / x` does towards 0. It then dwarfs
    what the long steps show, which agree with each other far better than it would allow.
    """
    is_long = sequence.steps >= CLEAR_OF_NOISE * scales
    distant = dataclasses.replace(sequence, steps=np.where(is_long, sequence.steps, np.nan))
    reading = richardson.read(distant)
    is_clean = (reading.error < RIVAL_ERROR * np.abs(reading.slope)) & ~reading.contested
    is_local = (is_clean & (reading.kink == 0))[:, None] & (extra > reading.error[:, None] * scales)
    return dataclasses.replace(
        sequence,
        steps=np.where(is_local, distant.steps, sequence.steps),
        rounding=sequence.rounding + np.where(is_local, 0, extra),
    )


def _size(problem: Problem, directions: Directions) -> Floats:
    outputs = frozenset().union(*(problem.program.paths[n].outputs for n in directions.leaves))
    return np.asarray(_sizes(problem, outputs)[directions.points])


@remembered
def _sizes(problem: Problem, outputs: frozenset[int]) -> PerPoint:
    return weighted_sizes(problem.cotangent, plain_outputs(problem))[sorted(outputs)].sum(0)


def _magnitudes(problem: Problem, directions: Directions) -> Floats:
    """The size of the coordinate that each direction moves, or a typical one."""
    if directions.vectors:
        return directions.scales
    return np.abs(finite(directions.read(problem.points.values)))


def _lengths(problem: Problem, directions: Directions, *, full: bool, fine: bool) -> Floats:
    unit, path = unit_of(problem, directions.leaf), problem.program.paths[directions.leaf]
    ratio = steps.NARROW_RATIO if fine else ratio_of(problem, path.reference)
    scales, sizes = directions.scales, _magnitudes(problem, directions)
    longest = LONGEST_FINE_STEP if fine else steps.LONGEST_STEP
    lengths = steps.sequence(scales, sizes, unit, ratio=ratio, longest=longest, full=full)
    return _representable(problem, directions, lengths)


def _representable(problem: Problem, directions: Directions, lengths: Floats) -> Floats:
    if directions.vectors:
        return lengths
    dtype = problem.program.paths[directions.leaf].reference
    return steps.representable(lengths, _magnitudes(problem, directions), dtype)
