"""What lies a few hairs to either side, which points to the coordinates in a narrow window."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches, all_finite
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Flags, Floats, Indices, foremost, namespace, peak
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.draws import Purpose
from jaxcheck._numerics.richardson import FAR_ABOVE_ROUNDING
from jaxcheck._numerics.steps import NARROW_RATIO
from jaxcheck._numerics.windows import LEAST_TAKEN
from jaxcheck._verify import plan
from jaxcheck._verify.measure import differences, pointer
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions, coordinates
from jaxcheck._verify.problem import Problem, attempted, gradient_size, nudged, remembered

# Up to this many coordinates of a leaf get steps that clear a window.
MOST_SUSPECTS = 144
# Shares of the usual hair, which are tried as the hair of a leaf in unknown units.
HAIR_SHARES = tuple(100.0 ** -np.arange(1, 7))


def movers(problem: Problem) -> Flags:
    """The leaves that move by hairs. One that reaches no choice would only add its curvature."""
    paths = enumerate(problem.program.paths)
    return np.array([(x.partners & problem.moving) >> n & 1 for n, x in paths], bool)


def with_partners(problem: Problem, leaf: int) -> Problem:
    """The problem in which only the leaves move that can be tied with this one, if it is small."""
    if not plan.keeps_gradients(problem, len(problem.scales)):
        return problem
    fewer = _having(problem, moving=problem.moving & problem.program.paths[leaf].partners)
    return problem if (movers(fewer) == movers(problem)).all() else fewer


@remembered
def hairs_away(problem: Problem, count: float) -> Problem:
    """The problem after a random move of about so many hairs in every coordinate of those."""
    least = [windows.hair(x) / windows.HAIR for x in problem.scales if not problem.keeps_signs]
    shares = count * problem.hair_share * windows.HAIR * movers(problem)
    return nudged(problem, shares, Purpose.NEARBY, least)


@remembered
def beyond(problem: Problem, share: float) -> list[Problem]:
    """The problem on either side of a window of this share of a hair, unless it is in none."""
    here, *sides = (hairs_away(problem, share * count) for count in (0, 2, -2))
    is_screened = problem.points.reading and not problem.variant.converges
    if is_screened and not problem.program.may_be_in_window(here.points, [x.points for x in sides]):
        return []
    return sides


@remembered
def flips_both_ways(problem: Problem, share: float) -> bool:
    """Whether one element of a guard flips to both sides. Kinks flip to one."""
    here, *sides = (hairs_away(problem, share * count).points for count in (0, 2, -2))
    return problem.program.may_be_in_window(here, sides, aligned=True)


def gradients_around(problem: Problem, leaf: int, share: float) -> list[Coordinates]:
    runs = [problem, *sides] if (sides := beyond(problem, share)) else []
    return list(filter(None, (pointer.rule_free_gradient(run, leaf) for run in runs)))


def in_own_units(problem: Problem, leaf: int) -> Iterator[Problem]:
    """The problem with each shorter hair that the leaves' sizes or the gradients around suggest."""
    yield from _in_domain(problem, leaf)
    if (scale := problem.scales[leaf].min()) <= windows.LEAST_HAIR:
        # Leaves of about one size share the runs.
        decades = np.ceil(np.log10(windows.HAIR * scale / windows.LEAST_HAIR))
        yield _having(problem, hair_share=float(10**decades))
    # A coordinate near zero says nothing of its units.
    if problem.program.is_large or np.abs(problem.points.values[leaf]).min() > windows.LEAST_HAIR:
        return
    up, down = _to_both_sides(problem, leaf)
    if not (peak(up - down) < np.minimum(peak(up), peak(down))).all():
        for nearer in (_having(problem, hair_share=share) for share in HAIR_SHARES):
            up, down = np.abs(_to_both_sides(nearer, leaf)).max(-1)
            if (np.abs(up - down) < windows.STEADY * up).all():
                yield nearer
                return


def _in_domain(problem: Problem, leaf: int) -> Iterator[Problem]:
    """A hair may take a variance past zero, and what f does there hides every other window."""
    scales = np.array(problem.scales)[movers(problem)]
    is_tiny = (scales < CLEAR * windows.LEAST_HAIR).any(0) & (len(scales) > 1)
    is_open = is_tiny | ~_is_defined_around(problem)
    # Only the runs that all leaves share are kept.
    alone = dataclasses.replace(problem, moving=1 << leaf)
    shorter = (dataclasses.replace(alone, keeps_signs=True, hair_share=x) for x in HAIR_SHARES[:3])
    for nearer in _having(problem, keeps_signs=True), alone, *shorter:
        if is_open.any() and (is_open & _is_defined_around(nearer)).any():
            is_open &= ~_is_defined_around(nearer)
            yield nearer


@remembered
def _is_defined_around(problem: Problem) -> Flags:
    is_defined = np.ones(len(problem), bool)
    for side in beyond(problem, 1):  # A guard whose operand is NaN counts as flipped.
        if not attempted(side):
            return np.zeros(len(problem), bool)
        sizes = (gradient_size(side, n).is_finite for n in np.flatnonzero(movers(problem)).tolist())
        is_defined &= np.all([all_finite(side.wide.outputs), *sizes], 0)
    return is_defined


@remembered
def _having(problem: Problem, /, **changes: Any) -> Problem:
    return dataclasses.replace(problem, **changes)


def _to_both_sides(problem: Problem, leaf: int) -> Floats:
    """The leaf's gradients two hairs away; all zero where one is refused or not finite."""
    runs = [attempted(hairs_away(problem, count)) for count in (2, -2)]
    found = np.array([x.gradients[leaf] if x else 0 * problem.points.values[leaf] for x in runs])
    return np.where(np.isfinite(found).all(-1, keepdims=True), found, 0)


@remembered
def pointed_at(problem: Problem, leaf: int, share: float) -> tuple[Indices, Indices, Floats]:
    """Where JAX's own gradients agree, twice this share of a hair to either side, but not here.

    Returns:
        The points, the coordinates, and by how much f would change for what they have lost.
    """
    if len(gradients := gradients_around(problem, leaf, share)) < 3:
        return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)
    if problem.points.values.is_resident(leaf):
        indices, taken = reductions.foremost(_taken, gradients, leaf, MOST_SUSPECTS)
        return 0 * indices, indices, taken * problem.scales[leaf]
    taken = _taken(*(x[leaf] for x in gradients))
    points, indices = np.nonzero(foremost(taken > 0, taken, MOST_SUSPECTS))
    return points, indices, taken[points, indices] * problem.scales[leaf][points]


def _taken(here: Any, up: Any, down: Any) -> Any:
    """What each element seems to have lost to a window, or 0. In NumPy or JAX."""
    taken, xp = abs(here - (up + down) / 2), namespace(here)
    # A corner or curvature parts the two sides too, and near a stationary point, by any amount.
    apart, is_flat = abs(up - down), (here == 0) & (up != 0) & (down != 0)
    is_clear = (taken > LEAST_TAKEN * abs(here)) & xp.isfinite(taken)
    share = xp.where((apart < taken) | is_flat, 1, xp.minimum(1 / CLEAR, taken / apart))
    return xp.where(is_clear, share * taken, 0)


def is_off_centre(problem: Problem, now: Comparison) -> Flags:
    """For a list of directions, whether the gap is that of a guard too narrow to change f's value.

    A guard of `sinc` holds the slope of its middle, which differs by what the guarded term curves.
    """
    path = problem.program.paths[now.directions.leaf]
    if not (path.has_guards and path.can_hold) or problem.program.in_float32:
        return np.zeros(len(now.directions), bool)
    lengths = np.outer(windows.hair(now.directions.scales), [1, NARROW_RATIO])
    runs = problem, problem.under(branches=Branches.WIDE)
    live, held = (np.array(differences.measure(x, now.directions, lengths)) for x in runs)
    short, long = ((live - held)[:2].sum(0) / lengths**2).T
    distance, rounding = now.gaps / np.abs(short), DOUBLE_EPSILON * live[2, :, 0]
    is_parabola = CLEAR * np.abs(long - short) < np.abs(short)  # A kink that was crossed is none.
    is_unseen = now.gaps * distance <= FAR_ABOVE_ROUNDING * rounding
    return np.asarray(is_parabola & is_unseen & (CLEAR**2 * distance < lengths[:, 0]))


def listed(problem: Problem, leaf: int, points: Indices, indices: Indices) -> Directions:
    if len(problem) > 1:
        return coordinates(problem, leaf)[points, indices]
    return coordinates(problem, leaf, indices)[0]
