"""That gradients point to a narrow window, which rounding in f hides from the steps that seek it.

Gradients prove nothing, so this can only put a leaf in doubt.
"""

from collections.abc import Iterator

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches
from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Flags, Floats, Indices
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.richardson import FAR_ABOVE_ROUNDING, SAFETY
from jaxcheck._verify.hypotheses import window
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import (
    cotangents,
    differences,
    formula,
    guards,
    noise,
    pointer,
    sides,
)
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import Problem, gradient_size, size, variation

# Shares of a hair. Nearer the point, curvature and other kinks hide less of a narrower window.
SHARES = 1, 1 / 16, 1 / 256


@window.in_any_units
def doubt(inquiry: Inquiry) -> Iterator[Trial]:
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    if inquiry.finding.comparison is None or not _is_possible(problem, leaf):
        return
    least = formula.limit(problem, leaf) * gradient_size(problem, leaf).peak
    for share in SHARES[: 1 if problem.program.is_large else None]:
        points, indices, _ = sides.pointed_at(problem, leaf, share)
        if not indices.size:
            return
        suspects = sides.listed(problem, leaf, points, indices)
        here, up, down = map(suspects.read, sides.gradients_around(problem, leaf, share))
        taken = np.abs(here - (up + down) / 2)
        if not (is_open := (taken > least[points]) & is_ok(inquiry.finding.ranks)[points]).any():
            return
        # At a corner, rounding alone takes the gradient off the middle of the two sides.
        if (is_open := is_open & (taken > windows.LEAST_TAKEN * np.abs(up - down))).any():
            is_open &= _is_drowned(inquiry, suspects, share, is_open)
        # Under a tie, each element of a guard may flip to one side only.
        is_on_kink = (inquiry.finding.ranks == Rank.NONSMOOTH).any()
        if is_open.any() and (is_on_kink or _has_edges(problem, leaf, share)):
            yield window.hidden(inquiry, points[is_open], guards.only_place(problem, leaf))


def _is_drowned(inquiry: Inquiry, suspects: Directions, share: float, among: Flags) -> Flags:
    problem, leaf, points = inquiry.problem, suspects.leaf, suspects.points
    here, up, down = map(suspects.read, gradients := sides.gradients_around(problem, leaf, share))
    taken, steepest = np.abs(here - (up + down) / 2), gradient_size(problem, leaf).peak
    # Curvature and kinks part the two sides too. Usual rounding is then no reason for doubt, as
    # long as it hides no more than the error bar of a pass may.
    apart = reductions.size(gradients[1], leaf, gradients[2]).peak[points]
    may_be_bend = taken <= np.fmax(apart, CLEAR * np.abs(up - down))
    bar = formula.standard_for(problem, leaf).uncertainty * steepest
    most = may_be_bend * np.fmax(bar, inquiry.finding.outcome.error_bar)[points]
    is_noisy, known = among.copy(), (x[among] for x in (up, taken, most))
    is_noisy[among] = _is_noisy(problem, sides.beyond(problem, share)[0], suspects[among], *known)
    has_no_edge = _has_no_edge(problem, suspects, taken, among & (taken > most))
    if not (is_noisy | has_no_edge).any():
        return is_noisy
    lost, corner = _less_curvature(problem, suspects, share, up - here, down - here)
    is_drowned = is_noisy | (has_no_edge & ~_is_among_kinks(points, lost, corner))
    is_drowned &= ~(CLEAR * lost < taken)
    if is_drowned.any():  # A gradient that is all noise points anywhere.
        is_drowned &= taken > CLEAR * suspects.bound(_noise_of_gradient(problem, leaf))
    return np.asarray(is_drowned)


def _is_possible(problem: Problem, leaf: int) -> bool:
    path = problem.program.paths[leaf]
    # A large model is screened for windows by its guards alone.
    is_special = path.has_special_case and not problem.points.reading
    return problem.options.step is None and (is_special or guards.may_open(problem, leaf))


def _has_edges(problem: Problem, leaf: int, share: float) -> bool:
    """Whether a guard flips to both sides, for all we know."""
    path = problem.program.paths[leaf]
    is_unseen = path.is_opaque or path.has_special_case or problem.variant.converges
    return is_unseen or len(problem) > 1 or sides.flips_both_ways(problem, share)


def _has_no_edge(problem: Problem, suspects: Directions, taken: Floats, among: Flags) -> Flags:
    """Whether the edge of a window that takes so little is lost in the rounding of f's value."""
    hairs, unit = problem.hair(suspects.scales), differences.unit_of(problem, suspects.leaf)
    loudest = taken * hairs / (FAR_ABOVE_ROUNDING * unit)
    sizes = size(problem, problem.program.paths[suspects.leaf].outputs)[suspects.points]
    is_lost = among & (sizes > loudest)
    if is_lost.any() and cotangents.moves_several(problem, suspects.leaf):
        # Only the outputs that it moves can hide it.
        up, down, own = differences.measure(problem, suspects[is_lost], 2 * hairs[is_lost, None])
        is_lost[is_lost] = ~(((up != 0) | (down != 0)) & (own <= loudest[is_lost, None]))[:, 0]
    return np.asarray(is_lost)


def _is_noisy(
    problem: Problem,
    side: Problem,
    suspects: Directions,
    slopes: Floats,
    taken: Floats,
    most: Floats,
) -> Flags:
    """Whether neither a long step nor a short one finds the slopes that f has on one side.

    Args:
        most: Up to this much, the long step may miss them by the usual rounding.
    """
    path = problem.program.paths[suspects.leaf]
    unit, hairs = differences.unit_of(problem, suspects.leaf), problem.hair(suspects.scales)
    # Terms that cancel leave their rounding, and show their size in the variation.
    sizes = size(problem, path.outputs) + variation(problem, path.outputs)
    rounding = SAFETY * unit * sizes[suspects.points]
    # The long step must lift what was taken well above that. It crosses kinks, so they are held.
    long = np.clip(CLEAR**2 * rounding / taken, hairs / CLEAR, hairs * CLEAR)
    held = side.under(branches=Branches.WIDE) if path.can_hold else side
    allowed = np.fmin(CLEAR * rounding / long, most)
    # Slighter noise leaves a window to be found, but only in a traced function.
    shares = (windows.SHARP, 1 / CLEAR) if problem.program.is_traced else (0, windows.SHARP)
    missed = np.abs(differences.by_one_step(held, suspects, long).value - slopes)
    if (is_noisy := ~(missed <= np.fmax(shares[0] * taken, allowed))).any():
        # Noise spoils a short step more, where curvature or holding a bisection spoils a long one.
        short = np.minimum(hairs / CLEAR**4, windows.HAIR * suspects.scales / CLEAR)
        short = np.maximum(short, SAFETY * unit * np.abs(suspects.read(side.points.values)))
        found = differences.by_one_step(side, suspects[is_noisy], short[is_noisy]).value
        is_noisy[is_noisy] = ~(np.abs(found - slopes[is_noisy]) <= shares[1] * taken[is_noisy])
    return np.asarray(is_noisy)


def _less_curvature(
    problem: Problem, suspects: Directions, share: float, up: Floats, down: Floats
) -> tuple[Floats, Floats]:
    """Of the gradient's changes to the sides, the common and the opposite part that stay the same.

    Twice as far away, curvature makes four times as much of the first, and twice of the second.
    """
    runs = problem, *(sides.hairs_away(problem, share * count) for count in (4, -4))
    gradients = (pointer.rule_free_gradient(run, suspects.leaf) for run in runs)
    here, *far = (suspects.read(x) if x else np.nan * up for x in gradients)
    far_up, far_down = far - here
    lost = (4 * (up + down) - (far_up + far_down)) / 6
    return np.abs(lost), np.abs(up - down - (far_up - far_down) / 2)


def _is_among_kinks(points: Indices, lost: Floats, corner: Floats) -> Flags:
    """Whether many elements cross kinks, as in a network, and two of those could take as much."""
    np.fmax.at(largest := np.zeros(points.max() + 1), points, corner)
    counts = np.bincount(points, CLEAR * corner > lost)
    return np.asarray((counts[points] > CLEAR) & (lost <= 2 * largest[points]))


def _noise_of_gradient(problem: Problem, leaf: int) -> Floats:
    found = noise.of_gradient(problem, leaf)
    if not problem.program.paths[leaf].has_special_case:
        return found
    # Another rounding leaves the special case, and that jump is no noise.
    beside = noise.roughness(sides.beyond(problem, 1)[0], leaf, noise.least_nudge(problem, leaf))
    return np.minimum(found, beside)
