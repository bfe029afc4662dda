"""Running solvers on, until more effort changes neither the function nor its gradient."""

import dataclasses
import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Pullback, weighted_sizes
from jaxcheck._jaxpr.paths import Loop
from jaxcheck._jaxpr.replay import MOST_ITERATIONS
from jaxcheck._jaxpr.solvers import Kind, Solver
from jaxcheck._numerics.arrays import Arrays, Flags, Floats, PerPoint, finite, peak, unbounded
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._verify import plan
from jaxcheck._verify.measure import cotangents, differences, noise
from jaxcheck._verify.measure.directions import at_random
from jaxcheck._verify.problem import Problem, gradient_size, remembered, size, variation

# One for each solver of the program; see `Converge`.
Efforts = tuple[float, ...]

LEVELS = {Kind.ITERATIVE: (1, 4, 16, 64, 256), Kind.ADAPTIVE: (30, 1e3, 1e5, 1e7)}
# A change of this share is none. Short of that, the last must be this share of the whole.
SETTLED, SHRUNK = 1e-8, 0.25
# A stricter tolerance may take this many times the steps.
MORE_STEPS = 64
# Shares of a leaf's scale, over which the slopes with and without more effort are compared.
DRIFT_STEPS = 1e-5, 0.02, 0.2


class Limit(NamedTuple):
    """Where the solvers of one leaf lead.

    Attributes:
        problem: With the solvers given these `efforts`.
        chosen: The numbers of the solvers that were run on.
        is_reached: Whether more effort would change little, at each point.
        has_moved: Whether the effort changed anything.
        finer: With more effort still, if that is known to be safe.
    """

    problem: Problem
    efforts: Efforts
    chosen: Collection[int]
    is_reached: Flags
    has_moved: Flags
    finer: Problem | None


class Change(NamedTuple):
    """Between two runs: the weighted change of each output, and that of each leaf's gradient."""

    values: Floats
    gaps: list[reductions.Size]


class Drift(NamedTuple):
    """Shares of the function's value or of its slope, whichever is the larger.

    Attributes:
        of_function: How far more effort moves them.
        of_gradient: The same, or the gradient's distance from the slope as written if that is more.
            The efforts may move the two towards each other, each by less than the limit.
    """

    of_function: PerPoint
    of_gradient: PerPoint


def on_way(problem: Problem, leaf: int, *kinds: Kind) -> dict[int, Solver]:
    solvers = enumerate(problem.program.solvers)
    return {n: x for n, x in solvers if x.kind in kinds and x.leaves >> leaf & 1}


def limit(problem: Problem, leaf: int, most: float) -> Limit | None:
    """With all of the leaf's loops, or else with those that converge alone.

    Args:
        most: A loop that runs out of rounds further than this share from its solution is cut off
            on purpose. It stays as it is written, while the others are run on.
    """
    if not (loops := on_way(problem, leaf, *LEVELS)):
        return None
    # Giving every loop more effort, even off this leaf's path, lets all leaves share the runs.
    everything = [n for n, x in enumerate(problem.program.solvers) if x.kind in LEVELS]
    found = _limit(problem, leaf, everything)
    if not found.is_reached.any() and len(everything) > 1:
        sound = [n for n in loops if _limit(problem, leaf, [n]).is_reached.any()]
        found = _limit(problem, leaf, sound) if sound else found
    if found.is_reached.any() and len(loops) > 1:
        capped = np.diag(unfinished(problem, found.efforts, adjoints=False))
        drifts = {n: drift(problem, leaf, tuple(capped[n])).of_function for n in loops}
        cut = [n for n in loops if (drifts[n] > most).all()]
        if cut and (others := [n for n in found.chosen if n not in cut]):
            found = _limit(problem, leaf, others)
    return found if found.is_reached.any() else None


def cost(problem: Problem, efforts: Efforts) -> Change:
    """What it costs to leave the solvers as they are."""
    return _change(problem, (0.0,) * len(efforts), efforts)


def cost_of_steps(problem: Problem, leaf: int) -> PerPoint:
    """How far the leaf's gradient moves when its adaptive solvers take far finer steps."""
    if not on_way(problem, leaf, Kind.ADAPTIVE):
        return np.zeros(len(problem))
    effort = LEVELS[Kind.ADAPTIVE][1]
    efforts = tuple(effort * (x.kind == Kind.ADAPTIVE) for x in problem.program.solvers)
    return finite(cost(problem, efforts).gaps[leaf].norm)


def unfinished(problem: Problem, efforts: Efforts, *, adjoints: bool) -> Efforts:
    """The same efforts, but only for the adjoint loops, or the others, that ran out of rounds."""
    pairs = zip(problem.program.solvers, efforts, strict=True)
    return tuple(-n * (x.is_adjoint == adjoints and x.kind == Kind.ITERATIVE) for x, n in pairs)


def drift(problem: Problem, leaf: int, efforts: Efforts) -> Drift:
    if not any(efforts):
        return Drift(*np.zeros((2, len(problem))))
    outputs, given = problem.program.paths[leaf].outputs, _given(problem, efforts)
    whole = size(given, outputs) + variation(given, outputs)
    grid = at_random(problem, leaf)
    directions = grid[grid.starts >= 0]
    lengths = np.outer(directions.scales, DRIFT_STEPS)
    shape = 2, len(problem), -1, len(DRIFT_STEPS)
    (up, down), (given_up, given_down) = (
        np.reshape(differences.measure(x, directions, lengths)[:2], shape) / DRIFT_STEPS
        for x in (problem, given)
    )
    ours, theirs = (up - down) / 2, (given_up - given_down) / 2
    # A slope that vanishes borrows a size: from the curvature, or if the solution does not depend
    # on the leaf at all, from the value. A large constant in the value must not hide a drift.
    felt = peak(np.fmax(np.abs(given_up), np.abs(given_down))[..., -1])
    is_felt = CLEAR * felt > peak(ours[..., -1])
    least = np.fmin(whole / CLEAR, np.where(is_felt, felt, np.inf))
    # So does one that our own signs have cancelled, from the gradient under other signs.
    least = np.fmax(least, peak(cotangents.uncancelled(problem, leaf)) * problem.scales[leaf])
    sizes = np.maximum(np.abs(theirs).max(1), least[:, None])
    # Short steps see a staircase, and long ones blur it.
    of_slope = unbounded(np.abs(ours - theirs).max(1) / sizes).min(-1)
    of_value = cost(problem, efforts).values[sorted(outputs)].sum(0) / (2 * whole)
    of_function = of_gradient = np.fmax(finite(of_slope), finite(of_value))
    # In float32 the shortest step is all noise.
    if problem.program.paths[leaf].solver == Loop.RUNS_ON and not problem.program.in_float32:
        # With no choice in its body, a loop is smooth wherever its rounds do not change. So the
        # shortest step gives its slope, unless that meets such a change or finds it flat.
        own = np.abs(ours[..., 0]).max(1)
        is_smooth = (sizes[:, 0] / CLEAR < own) & (own < CLEAR * sizes[:, 0])
        # Noise and kinks outside the loop are the same with more effort, and so cancel here.
        claimed = [grid.read(plan.in_passing(x).wide.gradients) for x in (problem, given)]
        gaps = np.subtract(*claimed) * grid.scales - (ours - theirs)[..., 0]
        apart = peak(gaps) / np.maximum(sizes[:, 0], own)
        of_gradient = np.fmax(of_function, finite(np.where(is_smooth, apart, 0)))
    return Drift(of_function, of_gradient)


def _limit(problem: Problem, leaf: int, chosen: Collection[int]) -> Limit:
    solvers = problem.program.solvers
    columns = (
        LEVELS[x.kind] if n in chosen else itertools.repeat(0) for n, x in enumerate(solvers)
    )
    levels: list[Efforts] = [(0.0,) * len(solvers), *zip(*columns, strict=False)]
    changes: list[PerPoint] = []
    for before, after in itertools.pairwise(levels):
        changes.append(_distance(problem, leaf, before, after))
        # A loop that steps through time never converges: more rounds only move it further.
        grows = (np.diff(changes, axis=0) > 0).all(0) & (len(changes) > 2)
        if not (np.isfinite(changes[-1]) & (changes[-1] > SETTLED) & ~grows).any():
            break
    last = max(range(len(changes)), key=lambda n: _score(changes[n]))
    is_settled = changes[last] <= SETTLED
    # The cheaper of the two levels will do if they agree. The other measures what is left.
    efforts, other = levels[last : last + 2][:: 1 if is_settled.all() else -1]
    whole = _distance(problem, leaf, levels[0], efforts) if any(efforts) else 0 * is_settled
    is_reached = is_settled | (np.isfinite(whole) & (changes[last] <= SHRUNK * whole))
    converged = dataclasses.replace(_given(problem, efforts), other_efforts=other)
    # The loop as written is no measure of what is left, since its slope may lag behind its value.
    beside = efforts if any(efforts) else levels[2]
    finer = dataclasses.replace(_given(problem, other), other_efforts=beside)
    return Limit(
        converged, efforts, chosen, is_reached, whole > SETTLED, finer if is_settled.all() else None
    )


def _score(changes: PerPoint) -> tuple[int, int, float]:
    return (changes <= SETTLED).sum(), np.isfinite(changes).sum(), -np.median(changes)


def _given(problem: Problem, efforts: Efforts) -> Problem:
    if not any(efforts):
        return problem
    is_adaptive = any(x.kind == Kind.ADAPTIVE for x in problem.program.solvers)
    rounds = min(problem.variant.controls.rounds * MORE_STEPS**is_adaptive, MOST_ITERATIONS)
    return problem.under(converges=True, efforts=efforts, rounds=rounds)


def _distance(problem: Problem, leaf: int, first: Efforts, second: Efforts) -> PerPoint:
    """The larger of the shares by which a leaf's outputs and its gradient change."""
    change, outputs = _change(problem, first, second), problem.program.paths[leaf].outputs
    whole, gap = size(problem, outputs) + variation(problem, outputs), change.gaps[leaf]
    # A gradient that vanishes has no size of its own. Its noise tells it from one that is faint.
    steepest, least = gradient_size(problem, leaf).peak, SETTLED**0.5 * whole / problem.scales[leaf]
    if (steepest < least).any():
        least = np.fmin(least, CLEAR * peak(noise.of_gradient(problem, leaf)) / SETTLED)
    changes = np.array([change.values[sorted(outputs)].sum(0), gap.peak])
    shares = np.where(changes == 0, 0, changes / np.array([whole, steepest + least])).max(0)
    return np.where(gap.is_finite, unbounded(shares), np.inf)


@remembered
def _change(problem: Problem, first: Efforts, second: Efforts) -> Change:
    (plain, run), (other_plain, other) = _runs(problem, first), _runs(problem, second)
    pairs = zip(plain, other_plain, run.outputs, other.outputs, strict=True)
    values = weighted_sizes(problem.cotangent, [abs(a - b) + abs(c - d) for a, b, c, d in pairs])
    leaves = range(len(run.gradients))
    return Change(values, [reductions.size(run.gradients, n, other.gradients) for n in leaves])


def _runs(problem: Problem, efforts: Efforts) -> tuple[Arrays, Pullback]:
    given = _given(problem, efforts)
    return differences.plain_outputs(given), plan.in_passing(given).wide
