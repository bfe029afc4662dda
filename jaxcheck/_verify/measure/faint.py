"""The elements of the outputs that respond so little that others drown them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._evaluate.program import all_finite, flattened
from jaxcheck._jaxpr.precision import FLOAT64, epsilon
from jaxcheck._numerics.arrays import Arrays, Flags, Floats, PerPoint, finite, peak, power_of_two
from jaxcheck._numerics.budget import FULL_PRECISION, limits
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.draws import Purpose
from jaxcheck._numerics.steps import WIDE_RATIO
from jaxcheck._numerics.windows import LEAST_HAIR
from jaxcheck._verify.measure import differences, lone
from jaxcheck._verify.measure.cotangents import moves_several
from jaxcheck._verify.problem import Problem, attempted, gradient_size, nudged, remembered

# The share of the largest response below which an element is faint, and the same for rough steps.
FAINT, ROUGHLY_FAINT = 2.0**-10, 2.0**-7
# Below this share, the limit for the whole gradient could hide all of an element's own.
SUBDUED = 2.0**-4
# The same share of another element's value, whose rounding in float64 hides a slope.
BY_ROUNDING = 1e-8
# The usual nudge, and those for a response that rounding or curvature hides at that.
RESPONSE_NUDGE, LONG_NUDGE, SHORT_NUDGE = 1e-6, 1e-3, 1e-11
FAR_POINTS = 8
# Beyond this many leaves, only those that seem faint in some quantity are moved alone.
FEW_LEAVES = 32
# An eager function's inputs shrink by this share at most, since further out a loop may not end.
SHRINK = 1 / 8


class Element(NamedTuple):
    """One element of an output, or a slice, with weights for it alone.

    Attributes:
        is_faint: At each point, whether it responds far less than another does.
        usual: The slope that its rounding goes by, if it is faint only there, as the tail of a
            saturating function is. It is 0 for one that is faint wherever the inputs are.
    """

    alone: Problem
    is_faint: Flags
    usual: PerPoint
    is_single: bool


class _Responses(NamedTuple):
    """A row for each point, and a column for each element of some outputs.

    Attributes:
        felt: How far it moves, weighted, when the inputs move by their own size.
        has_scale: If not, it only shows its rounding or sits at an extremum.
    """

    felt: Floats
    is_faint: Flags
    has_scale: Flags


def evened(problem: Problem, leaf: int) -> tuple[Flags, Problem]:
    """Where a leaf reaches faint elements, and weights that bring the others down to those."""
    path = problem.program.paths[leaf]
    return _evened(problem, path.outputs, path.reference, _moving(problem, leaf))


def elements(problem: Problem, leaf: int, *, are_all_wanted: bool = False) -> list[Element]:
    """Of those that are quantities of their own, the faint ones; and then perhaps the others."""
    path = problem.program.paths[leaf]
    if not has_quantities(problem, leaf):
        return []
    spans, (is_faint, usual) = lone.quantities(problem, path.outputs), _faintness(problem, leaf)
    is_single = _are_single(problem, path.outputs)
    is_wanted = is_faint.any(0) | (is_single & are_all_wanted)
    order = np.lexsort((usual.all(0), ~is_single, ~is_faint.any(0)))
    return [
        Element(
            lone.alone(problem, path.outputs, spans[n]), is_faint[:, n], usual[:, n], is_single[n]
        )
        for n in order[is_wanted[order]][: lone.FEW_ELEMENTS]
    ]


def scattered(problem: Problem, leaf: int) -> list[Element]:
    """The faint elements of large outputs, wherever they lie, as one slice.

    They are not evened, or the far end of a spectrum, which is all rounding, would set the scale.
    """
    path, moving = problem.program.paths[leaf], _moving(problem, leaf)
    is_large = np.diff(lone.edges_of(problem, path.outputs)).max(initial=0) > lone.FEW_ELEMENTS
    if not (is_large and holds_tails(problem, leaf) and may_drown(problem, leaf)):
        return []
    felt, is_faint, _ = _responses(problem, path.outputs, path.reference, moving)
    if not is_faint.any():
        return []
    far = far_change(problem, leaf, is_faint)
    usual = _usual(far, peak(felt), 1 / problem.scales[leaf])
    part = _together(problem, path.outputs, path.reference, moving)
    return [Element(part, np.asarray(is_faint.any(-1)), usual, is_single=False)]


@remembered
def _together(
    problem: Problem, outputs: frozenset[int], reference: Any, leaf: int | None
) -> Problem:
    is_faint = _responses(problem, outputs, reference, leaf).is_faint
    return lone.scaled(problem, outputs, is_faint.astype(float))


def _usual(far: Floats, loudest: Floats, per_change: Floats) -> Floats:
    return np.where(far < FAINT * loudest, 0, np.maximum(far, loudest) * per_change)


def _faintness(problem: Problem, leaf: int) -> tuple[Flags, Floats]:
    """Those fields of every `Element`, with a column for each."""
    path, moving = problem.program.paths[leaf], _moving(problem, leaf)
    is_single = _are_single(problem, path.outputs)
    own, loudest, weights = _unweighted(problem, path.outputs, path.reference, moving)
    # Inside a guard's window, even the loudest element may stand still.
    is_faint = (own < SUBDUED * loudest) | ((loudest == 0) & path.has_guards)
    if not (is_faint & (is_single | (own > 0))).any():
        return np.zeros(own.shape, bool), np.zeros(own.shape)
    # One function gives every element, so none is faint wherever the inputs are.
    far = loudest
    if may_drown(problem, leaf):
        far = lone.peaks(problem, path.outputs, _far_changes(problem, leaf))
    alone = power_of_two(weights)  # The weight that each has when it is judged alone.
    usual = _usual(far, loudest, alone / problem.scales[leaf][:, None])
    # Slices that stand still are as common as padding.
    is_faint = (is_faint | (usual == 0)) & (is_single | (far > 0))
    is_still = is_faint & (far == 0)
    return is_faint & (~is_still | _may_have_slope(problem, leaf, is_still)[:, None]), usual


@remembered
def _unweighted(
    problem: Problem, outputs: frozenset[int], reference: Any, leaf: int | None
) -> tuple[Floats, Floats, Floats]:
    """How far each quantity responds, how far the loudest element does, and their weights."""
    weights = _weights(problem, outputs)
    own = _responses(problem, outputs, reference, leaf).felt / weights
    by_quantity = functools.partial(lone.peaks, problem, outputs)
    return by_quantity(own), peak(own)[:, None], by_quantity(weights)


def _may_have_slope(problem: Problem, leaf: int, is_still: Flags) -> Flags:
    """Whether elements that stand still may have swallowed every move, or claim a slope anyway."""
    program, path = problem.program, problem.program.paths[leaf]
    may_swallow = (path.reference != program.widest) | (problem.scales[leaf] < BY_ROUNDING)
    is_doubted = may_swallow & path.has_rule
    if is_still.any():
        # A coordinate near zero does not leave a guard's window when it moves by its own size.
        is_tiny = np.abs(problem.points.values[leaf]) < 2 * LEAST_HAIR
        is_doubted |= is_tiny.any(-1) & path.has_guards
        if path.has_rule and not is_doubted.all():
            factors = np.zeros((len(problem), lone.edges_of(problem, path.outputs)[-1]))
            starts = np.array([x.start for x in lone.quantities(problem, path.outputs)])
            factors[is_still.nonzero()[0], starts[is_still.nonzero()[1]]] = 1
            still = lone.scaled(problem, path.outputs, factors)
            is_doubted |= gradient_size(still, leaf).peak > 0
    return np.asarray(is_doubted)


def has_quantities(problem: Problem, leaf: int) -> bool:
    """Whether the leaf moves an element that may be weighted alone, and others besides."""
    outputs = problem.program.paths[leaf].outputs
    return moves_several(problem, leaf) and bool(lone.quantities(problem, outputs))


def holds_tails(problem: Problem, leaf: int) -> bool:
    """Half precision has too few digits to spare any for an element that is faint only here."""
    return limits(epsilon(problem.program.paths[leaf].native)) is FULL_PRECISION


def _are_single(problem: Problem, outputs: frozenset[int]) -> Flags:
    return np.array([x.is_single for x in lone.quantities(problem, outputs)])


def _moving(problem: Problem, leaf: int) -> int | None:
    """A leaf moves alone, since another may be loud where it is faint. None if all share a run."""
    is_large = problem.program.is_large or problem.points.values.is_sharded
    if not is_large and (len(problem.scales) <= FEW_LEAVES or _seems_faint(problem, leaf)):
        return leaf
    return None if _is_defined_nearby(problem) else leaf


@remembered
def _is_defined_nearby(problem: Problem) -> bool:
    """If one leaf is on the edge of f's domain, a move of all shows nothing."""
    run = attempted(nudged(problem, RESPONSE_NUDGE, Purpose.NUDGE))
    return run is not None and bool(all_finite(run.outputs).all())


@remembered
def _seems_faint(problem: Problem, leaf: int) -> bool:
    """Whether the weights that even all leaves together leave this one faint in some quantity.

    The gradient may tell, since no other element hides that it is loud where f is faint.
    """
    if not has_quantities(problem, leaf):
        return False
    path = problem.program.paths[leaf]
    even = _evened(problem, path.outputs, path.reference, None)[1]
    parts = (lone.alone(even, path.outputs, x) for x in lone.quantities(problem, path.outputs))
    sizes = np.array([gradient_size(part, leaf).peak for part in parts])
    return bool((sizes < FAINT * sizes.max(0)).any())


def may_drown(problem: Problem, leaf: int) -> bool:
    path = problem.program.paths[leaf]
    return moves_several(problem, leaf) and not (path.is_elementwise and len(path.outputs) == 1)


@remembered
def _evened(
    problem: Problem, outputs: frozenset[int], reference: Any, leaf: int | None
) -> tuple[Flags, Problem]:
    felt, is_faint, has_scale = _responses(problem, outputs, reference, leaf)
    least = np.min(felt, -1, where=is_faint, initial=np.inf, keepdims=True)
    # A large element is weighted down for its value too, or its rounding would hide the rest.
    others = np.where(has_scale, felt, felt.max(-1, keepdims=True))
    others = np.fmax(others, _sizes(problem, outputs))
    factors = least / np.where(is_faint, felt, others)
    factors = np.where(is_faint.any(-1, keepdims=True), np.minimum(factors, 1), 1)
    return np.asarray(is_faint.any(-1)), lone.scaled(problem, outputs, factors)


def far_change(problem: Problem, leaf: int, among: Flags | bool = True) -> PerPoint:
    """The most that a leaf moves a weighted element of its outputs, at points far from this one."""
    weights = _weights(problem, problem.program.paths[leaf].outputs)
    return peak(among * weights * _far_changes(problem, leaf))


def _far_changes(problem: Problem, leaf: int) -> Floats:
    path, moving = problem.program.paths[leaf], _moving(problem, leaf)
    if problem.program.is_traced:
        return _at_far_points(problem, path.outputs, moving)
    # A tail grows by about one factor for each equal step that the inputs take towards zero.
    runs = problem, _shrunk(problem) or problem
    here, there = (_responses(x, path.outputs, path.reference, moving) for x in runs)
    growth = np.fmax(there.felt / here.felt, 1) ** (1 / SHRINK)
    # One whose response is lost in its rounding may be the far end of a tail.
    far = np.fmin(np.where(here.has_scale, growth * here.felt, np.inf), peak(here.felt)[:, None])
    return finite(far / _weights(problem, path.outputs))


@remembered
def _shrunk(problem: Problem) -> Problem | None:
    moved = problem.moved((1 - SHRINK) * x for x in problem.points.values)
    run, shapes = attempted(moved), [y.shape for y in problem.wide.outputs]
    return moved if run and [y.shape for y in run.outputs] == shapes else None


@remembered
def _at_far_points(problem: Problem, outputs: frozenset[int], leaf: int | None) -> Floats:
    """How far a leaf moves each element when all of f's inputs shrink, grow or change sign."""
    # The other inputs move in both runs, since what they add is none of this leaf's doing.
    others = np.array([leaf not in (None, n) for n in range(len(problem.scales))])
    changes = np.zeros(())
    for seed in range(FAR_POINTS):
        far, near = (_far_outputs(problem, x, seed) for x in (np.ones_like(others), others))
        changes = np.fmax(changes, finite(_joined([far[n] - near[n] for n in sorted(outputs)])))
    return changes


def _far_outputs(problem: Problem, moves: Flags, seed: int) -> Arrays:
    """With the fixed data and these leaves moved; by the first seed, to zero."""
    if seed:
        moved = nudged(problem, 1.0 * moves, Purpose.NEARBY, draw=seed)
    else:
        values = map(problem.points.values.array, range(len(moves)))
        moved = problem.moved(
            0 * x if is_moved else x for x, is_moved in zip(values, moves, strict=True)
        )
    points = dataclasses.replace(moved.points, jitter=(1, seed))
    far = dataclasses.replace(problem, points=points, known={})
    # Only the run of the gradient moves a large model with no wide copy of it.
    return far.wide.outputs if points.reading else differences.plain_outputs(far)


@remembered
def _responses(
    problem: Problem, outputs: frozenset[int], reference: Any, leaf: int | None
) -> _Responses:
    weights = _weights(problem, outputs)

    def responses(share: float) -> Floats:
        moved = (_nudged(problem, leaf, share, x) for x in (Purpose.NUDGE, Purpose.NEARBY))
        runs, base = (attempted(x) or problem.wide for x in moved), problem.wide.outputs
        changes = ([run.outputs[n] - base[n] for n in sorted(outputs)] for run in runs)
        felt = weights * np.fmax(*map(_joined, changes)) / share
        # An element that the nudge makes overflow is the loudest of all.
        return np.nan_to_num(felt, posinf=float(np.finfo(np.float32).max))

    shares, faint, by_rounding = [RESPONSE_NUDGE, LONG_NUDGE, SHORT_NUDGE], FAINT, BY_ROUNDING
    if reference != FLOAT64:
        shares, faint, by_rounding = [LONG_NUDGE], ROUGHLY_FAINT, ROUGHLY_FAINT
    felt = responses(shares[0])
    # The error bars count the rounding of elements that stand still, so those drown others too.
    still = np.where(felt == 0, _sizes(problem, outputs), 0)
    least = np.maximum(faint * felt, by_rounding * still).max(-1, keepdims=True)
    has_scale = felt >= least
    # Float32 has no room for a shorter nudge, which would tell a slope from a rounding.
    if problem.program.in_float32:
        return _Responses(felt, (felt > 0) & ~has_scale, felt > 0)
    for share in shares:
        near = felt if share == shares[0] or has_scale.all() else responses(share)
        # One whose rounding swallows the usual nudge may be the loudest of all.
        is_open = ~has_scale & (near > 0) & ((near < least) | (felt == 0))
        for longer in WIDE_RATIO, WIDE_RATIO**2:  # Rounding may grow with the nudge once, by luck.
            if is_open.any():
                is_open &= np.abs(responses(longer * share) - near) < near / CLEAR
        felt, has_scale = np.where(is_open, near, felt), has_scale | is_open
    least = np.maximum(least, faint * felt.max(-1, keepdims=True))
    return _Responses(felt, has_scale & (felt < least), has_scale)


def _nudged(problem: Problem, leaf: int | None, share: float, purpose: int) -> Problem:
    if leaf is None:
        return nudged(problem, share, purpose)
    # A tiny coordinate would otherwise make a steep element seem faint.
    return nudged(
        problem, share * (np.arange(len(problem.scales)) == leaf), purpose, problem.scales
    )


def _weights(problem: Problem, outputs: frozenset[int]) -> Floats:
    return _joined([problem.cotangent[n] for n in sorted(outputs)])


def _sizes(problem: Problem, outputs: frozenset[int]) -> Floats:
    weighted = [problem.cotangent[n] * problem.wide.outputs[n] for n in sorted(outputs)]
    return finite(_joined(weighted))


def _joined(arrays: Arrays) -> Floats:
    return np.asarray(np.abs(np.hstack(flattened(arrays))))
