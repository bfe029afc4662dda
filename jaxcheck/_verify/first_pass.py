"""Differences along a few directions through many leaves at once, at one point.

It only ever clears a leaf. A group that disagrees is split, and a leaf that no group clears is
checked alone.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches
from jaxcheck._jaxpr.paths import Solver
from jaxcheck._jaxpr.structure import FLOAT64
from jaxcheck._numerics import steps
from jaxcheck._numerics.arrays import Floats, norm
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FORMULA_RTOL, PROOF, RANDOM_WALK, ErrorBudget
from jaxcheck._numerics.decide import CLEAR, UNCERTAINTY_WIDE
from jaxcheck._numerics.draws import SLOWEST
from jaxcheck._numerics.richardson import SAFETY
from jaxcheck._numerics.slopes import Depth, Slopes
from jaxcheck._verify import differences, directions, noise, plan, pointer
from jaxcheck._verify.comparison import Comparison
from jaxcheck._verify.directions import Directions
from jaxcheck._verify.problem import Problem, gradient_size, remembered, size
from jaxcheck._verify.refine import WORTH_REFINING

# A leaf is cleared only by an error bar that would also do along a direction of its own.
SHARP = WORTH_REFINING[Depth.ONE_STEP]
# A leaf that is this much fainter than most does not hold back the others' steps.
FAINT = 100
# Where evaluations are costly, a sequence has only this many steps around the likely best.
FEW_STEPS = 5
# A smaller group costs as much as its leaves alone.
FEWEST_IN_GROUP = 3

Group = tuple[int, ...]


class Cleared(NamedTuple):
    """One leaf's part of a group's slopes, as if the group's whole gap were its own.

    Attributes:
        resolution: The least fault in one element that is sure to show, over the largest slope.
    """

    comparison: Comparison
    resolution: float


class _Member(NamedTuple):
    """What a leaf's slopes should be, and the change of f when the leaf moves by its own size."""

    slopes: Floats
    effect: float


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
        group = rest if len(rest) >= FEWEST_IN_GROUP else ()
    return None


@remembered
def _first_groups(problem: Problem) -> dict[int, Group]:
    """Leaves with a gradient form one group. Those without need longer steps, and form another."""
    members = _members(problem)
    least = noise.UNRESOLVED * max((x.effect for x in members.values()), default=0)
    kinds: dict[bool, list[int]] = {}
    for n, member in members.items():
        kinds.setdefault(member.effect <= least, []).append(n)
    return {n: group for group in map(tuple, kinds.values()) for n in group}


@remembered
def _members(problem: Problem) -> dict[int, _Member]:
    members = {}
    for n in plan.in_first_pass(problem):
        path, whole = problem.program.paths[n], gradient_size(problem, n)
        is_exact = path.reference == path.formula == FLOAT64 and not path.has_series
        if not (is_exact and path.solver != Solver.OPAQUE and whole.is_finite[0]):
            continue
        # Where the two gradients differ, it is the rule-free one that differences may bear out.
        if (lead := pointer.leads(problem).get(n)) and lead.size.is_finite[0]:
            slopes, whole = lead.expected[0, lead.directions], lead.size
        elif lead:
            continue
        else:
            keys = directions.joint_keys(problem, n)
            slopes = reductions.projected(problem.wide.gradients, n, keys)[0]
        if math.isfinite(effect := float(whole.norm[0] * problem.scales[n][0])):
            members[n] = _Member(slopes, effect)
    return members


@remembered
def _measured(problem: Problem, group: Group) -> dict[int, Cleared]:
    members = [_members(problem)[n] for n in group]
    effects = np.array([member.effect for member in members])
    strongest = max(member.effect for member in _members(problem).values())
    vanishes = effects.max() <= noise.UNRESOLVED * strongest
    # Each leaf is weighted to count alike, and the faintest move by their own size.
    common = 0.0 if vanishes else max(effects.min(), np.median(effects) / FAINT)
    shares = np.ones(len(group)) if vanishes else np.minimum(1, common / effects)
    weights = shares * [problem.scales[n][0] for n in group]
    claimed = weights @ np.array([member.slopes for member in members])
    rtol = FORMULA_RTOL if problem.options.rtol is None else min(problem.options.rtol, FORMULA_RTOL)
    allowed = rtol * max(norm(shares * effects), RANDOM_WALK * common)

    def agrees(slopes: Slopes, error: float) -> bool:
        gaps = np.abs(claimed[: len(slopes.value)] - slopes.value)
        is_within = (gaps <= PROOF * slopes.error + allowed) & (slopes.kink == 0)
        return bool(np.all(is_within & np.isfinite(slopes.error) & (slopes.error <= error)))

    outputs = frozenset().union(*(problem.program.paths[n].outputs for n in group))
    rounding = SAFETY * DOUBLE_EPSILON * (size(problem, outputs)[0] + norm(effects))
    length = CLEAR * rounding / (SHARP * common) if common else math.inf
    joint = directions.joint(problem, dict(zip(group, weights, strict=True)))
    slopes = _slopes(problem, joint, length, math.inf if vanishes else common, agrees)
    if slopes is None:
        return {}
    is_sharp = vanishes | (slopes.error.max() <= SHARP * shares * effects)
    gaps = claimed - slopes.value
    return {
        n: _part(problem, n, slopes, gaps / weight, allowed / weight, weight)
        for n, weight, is_cleared in zip(group, weights, is_sharp, strict=True)
        if is_cleared
    }


def _slopes(
    problem: Problem,
    joint: Directions,
    length: float,
    effect: float,
    agrees: Callable[[Slopes, float], bool],
) -> Slopes | None:
    """Slopes along a list of joint directions, if they are sharp and agree.

    Args:
        length: The shortest step whose rounding would leave them sharp.
        effect: The slope of one leaf.
    """
    part, ratio = slice(None), steps.WIDE_RATIO**2
    if plan.is_costly(problem.program):
        last = math.log(steps.LONGEST_STEP / steps.SHORTEST_STEP, ratio) + 1 - FEW_STEPS
        start = int(np.clip(np.log(steps.LONGEST_STEP / length) / np.log(ratio) - 1, 0, last))
        part = slice(start, start + FEW_STEPS)
    first = differences.by_sequence(problem, joint[:1], part=part)
    has_branches = any(problem.program.paths[n].has_branches for n in joint.leaves)
    if first.kink[0] and has_branches:  # The steps may only have spanned one nearby.
        first = differences.reconciled(
            first, differences.by_sequence(problem, joint[:1], full=True)
        )
    sharp = SHARP * effect
    if agrees(first, sharp) and agrees(slopes := _continued(problem, joint, first), sharp):
        return slopes
    # Kinks that the steps cross blur the slope. The function as it is has had the first word.
    is_opaque = any(problem.program.paths[n].is_opaque for n in joint.leaves)
    can_hold = has_branches and not is_opaque and problem.variant.branches == Branches.LIVE
    if not (can_hold and math.isfinite(effect) and agrees(first, UNCERTAINTY_WIDE * effect)):
        return None
    held = problem.under(branches=Branches.WIDE)
    slopes = differences.by_one_step(
        held, joint, np.full(len(joint), min(CLEAR * length, steps.LONGEST_STEP))
    )
    slopes.kink[...] = 0
    if not agrees(slopes, sharp):
        slopes = _continued(held, joint, differences.by_sequence(held, joint[:1], part=part))
    return slopes if agrees(slopes, sharp) else None


def _continued(problem: Problem, joint: Directions, first: Slopes) -> Slopes:
    """The first direction's slope, and those of the others at the step that served it best."""
    slopes = Slopes.of(np.full(len(joint), np.nan))
    slopes[:1] = first
    slopes[1:] = differences.by_one_step(problem, joint[1:], np.repeat(first.step, len(joint) - 1))
    slopes.error[1:] = np.maximum(slopes.error[1:], first.step_error)
    slopes.kink[1:] = 0  # A kink at the point lies across every direction.
    return slopes


def _part(
    problem: Problem, leaf: int, group: Slopes, gaps: Floats, allowed: float, weight: float
) -> Cleared:
    expected, whole = _members(problem)[leaf].slopes, gradient_size(problem, leaf)
    lead, options = pointer.leads(problem).get(leaf), problem.options
    slopes = Slopes.of((expected - gaps)[None], group.error / weight, step=group.step * weight)
    # Checked alone, the leaf would be allowed this much.
    count = problem.program.leaves[leaf].coordinates
    own = (FORMULA_RTOL if options.rtol is None else options.rtol) * whole.norm[0]
    allowed = max(allowed, RANDOM_WALK * (own + (options.atol or 0) * math.sqrt(count)))
    budget = ErrorBudget.of(PROOF * slopes.error, tolerance=allowed)
    least, claimed = budget.total.min() / SLOWEST, expected[None]
    if lead:  # The pointer leads to any fault that stands out from what constants can do.
        least += 2 * lead.model_error[:, lead.elements].max()
        claimed = lead.claimed[:, lead.directions]
        budget = dataclasses.replace(budget, model_error=lead.model_error[:, lead.directions])
    comparison = Comparison(directions.as_in_joint(problem, leaf), claimed, slopes, budget)
    return Cleared(comparison, float(least / whole.peak[0]) if whole.peak[0] else math.inf)
