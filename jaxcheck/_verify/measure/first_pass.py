"""Differences along a few directions through many leaves at once, at one point.

It only ever bears a gradient out. A group that disagrees is split, and a leaf that no group clears
is checked alone. In float32 the error bars are coarse, so there a group may be a single leaf.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches, all_finite
from jaxcheck._jaxpr.paths import Loop
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._numerics import steps
from jaxcheck._numerics.arrays import Flags, Floats, finite, norm
from jaxcheck._numerics.budget import FORMULA_RTOL, PROOF, RANDOM_WALK, ErrorBudget
from jaxcheck._numerics.decide import CLEAR, UNCERTAINTY_NARROW, UNCERTAINTY_WIDE
from jaxcheck._numerics.draws import SLOWEST
from jaxcheck._numerics.richardson import SAFETY
from jaxcheck._numerics.slopes import WORTH_REFINING, Depth, Slopes
from jaxcheck._verify import plan
from jaxcheck._verify.measure import differences, directions, noise, pointer
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import Problem, gradient_size, remembered, size, variation

# A leaf that is this much fainter than most does not hold back the others' steps.
FAINT = 100


class _Demands(NamedTuple):
    """What is asked of differences in one dtype.

    Attributes:
        sharp: The error bar that clears a leaf, as a share of its part in the slopes.
        rough: The same for slopes that need only agree.
        flat: A zero has no size, so its error bar must be sharp beside this share of f's own.
        steps: Where evaluations are costly, a sequence has only this many around the likely best.
        fewest: A smaller group costs as much as its leaves alone.
    """

    sharp: float
    rough: float
    flat: float
    steps: int
    fewest: int


# In float64, a leaf is cleared only by an error bar that would do along a direction of its own.
_IN_FLOAT64 = _Demands(WORTH_REFINING[Depth.ONE_STEP], UNCERTAINTY_WIDE, 1e-4, 5, 3)
_IN_FLOAT32 = _Demands(UNCERTAINTY_WIDE / PROOF, UNCERTAINTY_NARROW, 0.1, 7, 1)

Group = tuple[int, ...]


class Cleared(NamedTuple):
    """One leaf's part of a group's slopes, as if the group's whole gap were its own.

    Attributes:
        resolution: The least fault in one element that is sure to show, over the largest slope.
        is_held: Whether the slopes were sharp only with the branches held.
    """

    comparison: Comparison
    resolution: float
    is_held: bool = False


class _Member(NamedTuple):
    """One leaf of a group.

    Attributes:
        slopes: What they should be, along each direction.
        effect: About how much f changes when the leaf moves at random by its own size.
    """

    slopes: Floats
    effect: float
    vanishes: bool


class _Claim(NamedTuple):
    """What the gradient says of a group.

    Attributes:
        effect: The part of one leaf in the slopes, by which error bars are measured.
        step: About the shortest whose rounding leaves the slopes sharp; inf for a zero gradient.
    """

    slopes: Floats
    tolerance: float
    effect: float
    step: float
    demands: _Demands

    def fits(self, measured: Slopes, *, roughly: bool = False) -> Flags:
        """Which of the first few slopes are smooth, known well enough, and as claimed."""
        share = self.demands.rough if roughly else self.demands.sharp
        gaps = np.abs(self.slopes[: len(measured.value)] - measured.value)
        is_known = (measured.kink == 0) & (measured.error <= share * self.effect)
        return np.asarray(is_known & (gaps <= PROOF * measured.error + self.tolerance))

    def is_borne_out(self, measured: Slopes) -> bool:
        """All must agree, and two sharply, since faults may cancel along one by chance."""
        is_sharp = self.fits(measured).sum() >= plan.FEWEST_DIRECTIONS
        return bool(is_sharp and self.fits(measured, roughly=True).all())


def unpointed(problem: Problem) -> Problem:
    """The problem without the pointer, if no rule made its gradient and one group clears it all.

    A step's gradient may have been changed by hand, but seldom is, and the pointer is costly.
    """
    program = problem.program
    if program.derivative.is_autodiff or not program.derivative.uses_rules or program.has_rules:
        return problem
    quiet = dataclasses.replace(problem, doubts_rules=False)
    groups = _first_groups(quiet) if all_finite(quiet.wide.outputs).all() else {}
    return quiet if all(_measured(quiet, group) for group in set(groups.values())) else problem


def cleared(problem: Problem, leaf: int) -> Cleared | None:
    """The leaf's part of the first group that clears it. Only groups on its way are measured."""
    group = _first_groups(problem).get(leaf, ())
    while group:
        if leaf in (found := _measured(problem, group)):
            return found[leaf]
        rest = tuple(n for n in group if n not in found)
        if not found:
            half = len(rest) // 2
            rest = rest[:half] if leaf in rest[:half] else rest[half:]
        group = rest if rest != group and len(rest) >= _demands(problem).fewest else ()
    return None


def _demands(problem: Problem) -> _Demands:
    return _IN_FLOAT32 if problem.program.in_float32 else _IN_FLOAT64


@remembered
def _first_groups(problem: Problem) -> dict[int, Group]:
    """Leaves with a gradient form one group. Those without need longer steps, and form others."""
    kinds: dict[frozenset[int] | None, list[int]] = {}
    for n, member in _members(problem).items():
        kind = problem.program.paths[n].outputs if member.vanishes else None
        kinds.setdefault(kind, []).append(n)
    return {n: group for group in map(tuple, kinds.values()) for n in group}


@remembered
def _members(problem: Problem) -> dict[int, _Member]:
    members = {}
    for n in plan.in_first_pass(problem):
        path, whole = problem.program.paths[n], gradient_size(problem, n)
        is_exact = problem.is_widened(n) and not path.has_series
        if not (is_exact and path.solver != Loop.OPAQUE and whole.is_finite[0]):
            continue
        # Where a rule changes the gradient, test the rule-free one, as the likelier to be right.
        if (lead := pointer.leads(problem).get(n)) and lead.size.is_finite[0]:
            slopes, whole = lead.expected[0, lead.directions], lead.size
        elif lead:
            continue
        else:
            keys = directions.joint_keys(problem, n)
            slopes = reductions.projected(problem.wide.gradients, n, keys)[0]
        if math.isfinite(effect := float(whole.norm[0] * problem.scales[n][0])):
            vanishes = effect <= noise.alike(problem) * variation(problem, path.outputs)[0]
            members[n] = _Member(slopes, effect, vanishes)
    return members


@remembered
def _measured(problem: Problem, group: Group) -> dict[int, Cleared]:
    members = [_members(problem)[n] for n in group]
    effects, vanishes = np.array([member.effect for member in members]), members[0].vanishes
    outputs = frozenset().union(*(problem.program.paths[n].outputs for n in group))
    whole, demands = size(problem, outputs)[0] + norm(effects), _demands(problem)
    if vanishes:
        effect = demands.flat * (whole + variation(problem, outputs)[0])
        shares = np.ones(len(group))
    else:  # Each leaf is weighted to count alike, and the faintest move by their own size.
        effect = max(effects.min(), np.median(effects) / FAINT)
        shares = np.minimum(1, effect / effects)
    weights = shares * [problem.scales[n][0] for n in group]
    rtol = FORMULA_RTOL if problem.options.rtol is None else min(problem.options.rtol, FORMULA_RTOL)
    rounding = SAFETY * epsilon(problem.program.widest) * whole
    claim = _Claim(
        slopes=weights @ np.array([member.slopes for member in members]),
        tolerance=rtol * max(norm(shares * effects), RANDOM_WALK * (shares * effects).max()),
        effect=effect,
        step=np.inf if vanishes else CLEAR * rounding / (demands.sharp * effect),
        demands=demands,
    )
    joint = directions.joint(problem, dict(zip(group, weights, strict=True)))
    slopes, is_held = _agreeing(problem, joint, claim)
    if is_last := slopes is None and problem.program.in_float32 and len(group) == 1:
        slopes, is_held = _at_best(problem, joint, claim), False
    if slopes is None:
        return {}
    error = np.sort(slopes.error)[plan.FEWEST_DIRECTIONS - 1]
    return {
        n: _part(problem, n, slopes, claim, weight)._replace(is_held=is_held)
        for n, weight, part in zip(group, weights, shares * effects, strict=True)
        if vanishes or is_last or error <= demands.sharp * part
    }


def _agreeing(problem: Problem, joint: Directions, claim: _Claim) -> tuple[Slopes | None, bool]:
    """Slopes along joint directions if they bear the claim out, and whether branches were held."""
    paths, part = [problem.program.paths[n] for n in joint.leaves], _window(problem, claim.step)
    has_branches = any(path.has_branches for path in paths)
    first = differences.by_sequence(problem, joint[:1], part=part)
    # The kink may be nearby and not at the point, which shorter steps will show.
    if first.kink[0] and has_branches:
        full = differences.by_sequence(problem, joint[:1], full=True)
        first = differences.reconciled(first, full)
    if not claim.fits(first, roughly=True)[0]:
        return None, False
    if claim.fits(first)[0] or not plan.is_costly(problem.program):
        slopes = _continued(problem, joint, first, claim)
        if claim.is_borne_out(slopes):
            return slopes, False
    # The function as it is roughly agrees, but kinks that the steps cross may blur its slope.
    can_hold = has_branches and not any(path.is_opaque for path in paths)
    if not (can_hold and problem.variant.branches == Branches.LIVE and math.isfinite(claim.step)):
        return None, False
    held = problem.under(branches=Branches.WIDE)
    length = min(CLEAR * claim.step, steps.LONGEST_STEP)
    slopes = differences.by_one_step(held, joint, np.full(len(joint), length))
    slopes.kink[...] = 0
    if not claim.is_borne_out(slopes):
        slopes = _continued(held, joint, differences.by_sequence(held, joint[:1], part=part), claim)
    return slopes if claim.is_borne_out(slopes) else None, True


def _at_best(problem: Problem, joint: Directions, claim: _Claim) -> Slopes | None:
    """Slopes that agree with the claim, however coarse. The decision will weigh that."""
    slopes = differences.by_sequence(problem, joint, part=_window(problem, claim.step))
    slopes.error += finite(slopes.kink)
    slopes.kink[...] = 0
    is_near = np.abs(claim.slopes - slopes.value) <= PROOF * slopes.error + claim.tolerance
    return slopes if is_near.all() and np.isfinite(slopes.error).all() else None


def _window(problem: Problem, step: float) -> slice:
    """The part of the usual sequence to take: all, or if that is costly, what is near a step."""
    if not plan.is_costly(problem.program):
        return slice(None)
    ratio = np.log(differences.ratio_of(problem, problem.program.widest))
    count = _demands(problem).steps
    last = np.log(steps.LONGEST_STEP / steps.SHORTEST_STEP) / ratio + 1 - count
    start = int(np.clip(np.log(steps.LONGEST_STEP / step) / ratio - 1, 0, last))
    return slice(start, start + count)


def _continued(problem: Problem, joint: Directions, first: Slopes, claim: _Claim) -> Slopes:
    """The first direction's slope, and those of the others at the step that served it best."""
    slopes = Slopes.of(np.full(len(joint), np.nan))
    slopes[:1] = first
    if problem.program.in_float32:  # It takes extrapolation from long steps to get clear of noise.
        slopes[1:] = differences.by_sequence(problem, joint[1:], part=_window(problem, claim.step))
        return slopes
    slopes[1:] = differences.by_one_step(problem, joint[1:], np.repeat(first.step, len(joint) - 1))
    slopes.error[1:] = np.maximum(slopes.error[1:], first.step_error)
    slopes.kink[1:] = 0  # A kink at the point lies across every direction.
    # One that met a kink or more noise on its way gets a sequence of its own.
    rows = 1 + np.flatnonzero(~claim.fits(slopes)[1:])
    if rows.size and not plan.is_costly(problem.program):
        slopes[rows] = differences.by_sequence(problem, joint[rows])
    return slopes


def _part(problem: Problem, leaf: int, group: Slopes, claim: _Claim, weight: float) -> Cleared:
    expected, whole = _members(problem)[leaf].slopes, gradient_size(problem, leaf)
    lead, options = pointer.leads(problem).get(leaf), problem.options
    value = expected - (claim.slopes - group.value) / weight
    slopes = Slopes.of(value[None], group.error / weight, step=group.step * weight)
    # Checked alone, the leaf would be allowed this much.
    count = problem.program.leaves[leaf].coordinates
    own = (FORMULA_RTOL if options.rtol is None else options.rtol) * whole.norm[0]
    own = RANDOM_WALK * (own + (options.atol or 0) * math.sqrt(count))
    budget = ErrorBudget.of(PROOF * slopes.error, tolerance=max(own, claim.tolerance / weight))
    least, claimed = budget.total.min() / SLOWEST, expected[None]
    if lead:  # The pointer leads to any fault that stands out from what constants can do.
        least += 2 * lead.model_error[:, lead.elements].max()
        claimed = lead.claimed[:, lead.directions]
        budget = dataclasses.replace(budget, model_error=lead.model_error[:, lead.directions])
    if problem.program.in_float32:
        keys = directions.joint_keys(problem, leaf)
        own_noise = noise.of_readings(problem, lambda x: reductions.projected(x, leaf, keys))
        # Float32 cannot measure one element, so the rule-free gradient that passed here is used.
        is_measured = np.full(own_noise.shape, lead is not None)
        budget = dataclasses.replace(budget, gradient_noise=own_noise, is_measured=is_measured)
        least += own_noise.max() / SLOWEST
    comparison = Comparison(directions.as_in_joint(problem, leaf), claimed, slopes, budget)
    return Cleared(comparison, float(least / whole.peak[0]) if whole.peak[0] else math.inf)
