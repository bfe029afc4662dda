"""The distance from the user's gradient to the wide one, and what may excuse a part of it."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.program import Branches, weighted_sizes
from jaxcheck._evaluate.reductions import Size
from jaxcheck._jaxpr.precision import FLOAT64, epsilon
from jaxcheck._numerics.arrays import Arrays, Flags, Floats, PerPoint, finite, norm, peak
from jaxcheck._numerics.budget import COARSER, FULL_PRECISION, limits
from jaxcheck._numerics.decide import CLEAR, Rank
from jaxcheck._numerics.draws import Purpose
from jaxcheck._verify.measure import convergence, cotangents, formula, gaps, hull, kinks, noise
from jaxcheck._verify.measure.finding import Excuse, Finding
from jaxcheck._verify.problem import Problem, gradient_size, nudged, remembered, size, variation


@dataclasses.dataclass(frozen=True)
class Distance:
    """One of the user's gradients of one leaf, less the wide one.

    Attributes:
        run: Its cotangent may be the positive twin of the one that was asked for.
        sizes: The gradient whose size the errors are a share of.
        among: The points that are to be judged.
        excused: How much of each element's error an exception has explained.
        excuses: The exceptions that brought a point within the limit.
    """

    run: Problem
    finding: Finding
    errors: Floats
    sizes: Floats
    among: Flags
    excused: Floats | float = 0.0
    excuses: tuple[Excuse, ...] = ()

    @classmethod
    def of(cls, problem: Problem, run: Problem, finding: Finding, among: Flags) -> "Distance":
        sizes = run.wide.gradients[finding.leaf]
        errors = run.native.gradients[finding.leaf] - sizes
        first = run if run.is_evened else problem
        usual = cotangents.uncancelled(first, finding.leaf)
        usual = np.where(usual.any(-1, keepdims=True), usual, first.wide.gradients[finding.leaf])
        if run.cotangent is not problem.cotangent:
            # Under these weights a gradient may cancel, as a softmax's does, or overflow. Neither
            # is the user's fault, so the size under the first weights is the least that counts.
            errors = finite(errors)
        sizes = np.where((norm(sizes) > norm(usual))[:, None], sizes, usual)
        return cls(run, finding, errors, sizes, among)

    @property
    def share(self) -> PerPoint:
        return np.where(self.errors.any(-1), norm(self.errors) / norm(self.sizes), 0.0)

    @property
    def excess(self) -> PerPoint:
        """The same share, by the measure that the limit is stated in."""
        measure = peak if _by_element(self.run, self.finding.leaf) else norm
        return measure(self.errors) / measure(self.sizes)

    @functools.cached_property
    def is_beyond(self) -> Flags:
        return self.among & self.exceeds(np.abs(self.errors) - self.excused)

    def exceeds(self, errors: Floats) -> Flags:
        run, leaf = self.run, self.finding.leaf
        errors = np.maximum(errors - (run.options.atol or 0), 0)
        is_narrow = run.program.paths[leaf].native != FLOAT64
        # An underflow is a real loss in float16, so it is forgiven only in the other dtypes.
        if is_narrow and run.program.leaves[leaf].dtype != np.float16:
            errors[errors < np.finfo(np.float32).tiny] = 0
        measure = peak if _by_element(run, leaf) else norm
        return np.asarray(~(measure(errors) <= formula.limit(run, leaf) * measure(self.sizes)))


def by_sizes(problem: Problem, run: Problem, finding: Finding) -> tuple[PerPoint, Flags]:
    """The native error, and where sizes alone clear it, so that no element need be fetched."""
    leaf, first = finding.leaf, gradient_size(problem, finding.leaf)
    error, whole = gaps.native(run).gaps[leaf], gradient_size(run, leaf)
    whole = whole.or_else(first, (first.norm >= whole.norm) & (not run.is_evened))
    share = np.where(error.peak > 0, error.norm / whole.norm, 0.0)
    is_within = is_within_limit(problem, leaf, error, whole)
    # A zero gradient is the commonest case of `by_cancelling`, and needs no further runs.
    if finding.outcome.is_zero.any():
        unit = run.program.paths[leaf].unit
        roundings = limits(unit).inputs * unit * borrowed(run, finding)
        is_within |= finding.outcome.is_zero & (error.peak <= roundings)
    return share, is_within & error.is_finite


def is_within_limit(problem: Problem, leaf: int, error: Size, whole: Size) -> Any:
    """Whether an error of this size needs no exception, in a gradient of that size."""
    most = formula.limit(problem, leaf)
    if _by_element(problem, leaf):
        return error.peak <= most * whole.peak
    return (error.peak == 0) | (error.norm / whole.norm <= most)


def _by_element(problem: Problem, leaf: int) -> bool:
    """In half precision single elements are often far off, so only the norm counts."""
    is_full = limits(problem.program.paths[leaf].unit) is FULL_PRECISION
    return is_full and problem.options.native_rtol is None


def borrowed(problem: Problem, finding: Finding) -> PerPoint:
    """A zero has no scale of its own, so it borrows the slope that would move f by its own size."""
    outputs = problem.program.paths[finding.leaf].outputs
    sizes = variation(problem, outputs), finding.outcome.variation, size(problem, outputs)
    return np.fmax.reduce(sizes) / problem.scales[finding.leaf]


def across_tie(distance: Distance) -> Distance:
    """Rounding put the user's run on another piece, whose gradient it gives.

    Cap: the two pieces meet within a few roundings of the inputs, or of the operands that chose.
    Every leaf must have followed. A piece through the very point must lie in the hull of those
    around it.
    """
    run, leaf = distance.run, distance.finding.leaf
    if (path := run.program.paths[leaf]).is_opaque or not run.program.has_branches:
        return distance
    as_is = run.under(converges=False, efforts=())  # Holding stops a loop where the user's run did.
    # Frozen step sizes come from an error estimate that rounding can dominate.
    frozen = distance.finding.stops if path.solver else frozenset()
    held, live = as_is.under(branches=Branches.NATIVE, frozen=frozen), as_is.wide
    # At a tie the value is a mean of the pieces, which may hide how far apart they are.
    own, pieces = held.wide.gradients[leaf], [held.wide.outputs]
    pieces += [] if path.solver else [_with_ties_broken(held, side) for side in (1.0, -1.0)]
    apart = [np.abs(np.array(ys) - z).max(0) for *ys, z in zip(*pieces, live.outputs, strict=True)]
    gap = weighted_sizes(run.cotangent, apart)[sorted(path.outputs)].sum(0)
    meets = (_solves_alike if path.solver else _meet_at_corner)(as_is, held, leaf, gap)
    if not meets.all():
        # A loop that followed only some of its own choices might never end.
        near = held.under(near=noise.VALUE_ROUNDINGS * run.program.unit)
        other = live if run.program.has_loops or run.program.solvers else near.wide
        # Choices from both runs may clash, into a piece that is far from either.
        partly, usual = other.gradients[leaf], live.gradients[leaf]
        has_clashed = norm(partly - usual) > CLEAR * norm(own - usual)
        own = np.where(meets[:, None], own, np.where(has_clashed[:, None], usual, partly))
    errors = distance.errors - finite(own - live.gradients[leaf])
    # The compiled run may have taken other branches, so keep this only if it shrinks the error.
    is_followed = (norm(errors) < norm(distance.errors)) & ~_leaves_one_behind(as_is, held)
    # Two choices that hang on one tie may round apart, into a piece that f has nowhere.
    is_tied = distance.is_beyond & is_followed & (gap <= noise.alike(run) * _parting(as_is, held))
    if is_tied.any() and not path.solver:
        share = max(kinks.NEAR, CLEAR * noise.VALUE_ROUNDINGS * path.unit)
        is_followed &= ~(is_tied & hull.excludes_native(run, leaf, share))
    distance = dataclasses.replace(
        distance, errors=np.where(is_followed[:, None], errors, distance.errors)
    )
    if path.has_rule:
        return distance
    # Nobody wrote that piece's gradient by hand, so what is left is its own rounding.
    on_own = dataclasses.replace(distance, sizes=finite(own))
    is_own = (is_followed & distance.is_beyond & ~on_own.is_beyond)[:, None]
    return dataclasses.replace(distance, sizes=np.where(is_own, on_own.sizes, distance.sizes))


def _meet_at_corner(live: Problem, held: Problem, leaf: int, gap: PerPoint) -> Flags:
    """Whether two pieces can part this far within a few roundings of the inputs."""
    path = live.program.paths[leaf]
    parting = max(limits(path.unit).inputs, noise.VALUE_ROUNDINGS) * _parting(live, held)
    # A cast that is coarser than the inputs may move the value only by its own few roundings.
    of_value = noise.VALUE_ROUNDINGS * path.unit * size(live, path.outputs)
    of_inputs = epsilon(live.program.leaves[leaf].dtype) * parting
    return np.asarray(gap <= np.minimum(path.unit * parting, of_value + of_inputs))


@remembered
def _parting(live: Problem, held: Problem) -> PerPoint:
    """How far two pieces part when each coordinate moves by its own size."""
    values, gradients = live.points.values, (held.wide.gradients, live.wide.gradients)
    return np.sum([reductions.effect(values, n, *gradients) for n in range(len(values))], 0)


@remembered
def _leaves_one_behind(live: Problem, held: Problem) -> Flags:
    """Whether some leaf has the gradient of the piece that the user's run did not take."""
    is_behind, slight = np.zeros(len(live), bool), noise.alike(live) * _parting(live, held)
    for n, error in enumerate(gaps.native(live).gaps):
        apart = reductions.size(held.wide.gradients, n, live.wide.gradients).norm
        least = formula.limit(live, n) * gradient_size(live, n).norm
        is_behind |= apart > np.max([CLEAR * error.norm, least, slight / live.scales[n]], 0)
    return is_behind


def _solves_alike(live: Problem, held: Problem, leaf: int, gap: PerPoint) -> Flags:
    """Two runs of a solver that take other steps differ by its tolerance, not by a rounding."""
    path, (own, usual) = live.program.paths[leaf], (x.wide.gradients[leaf] for x in (held, live))
    steepness = (np.abs(own) + np.abs(usual)).sum(-1) * live.scales[leaf]
    varies = CLEAR * np.maximum(steepness, variation(live, path.outputs))
    limit = limits(path.unit).native
    # No value shows a branch that only its rule takes, so the gradients must be alike too.
    apart, most = norm(own - usual), limit * norm(usual)
    if held.variant.frozen and (apart > most).any():
        # With its step sizes frozen, each of the two is off by what the tolerance costs.
        most = np.clip(
            2 * convergence.cost_of_steps(live, leaf), most, COARSER.native * norm(usual)
        )
    is_alike = apart <= most
    return np.asarray(is_alike & (gap <= limit * np.minimum(size(live, path.outputs), varies)))


@remembered
def _with_ties_broken(held: Problem, side: float) -> Arrays:
    variant = held.variant.of_gradient.having(ties=side)
    return held.program.wide(held.points, held.cotangent, variant).outputs


def near_kink(distance: Distance) -> Distance:
    """Rounding picks one of the pieces that meet at the point, or within a few roundings of it.

    Cap: the hull of their gradients, or their spread if they are many, less the smooth change.
    """
    run, leaf = distance.run, distance.finding.leaf
    path, on_kink = run.program.paths[leaf], distance.finding.ranks == Rank.NONSMOOTH
    may_bend = run.program.has_branches or path.is_opaque or on_kink.any()
    if run.options.native_rtol is not None or not may_bend:
        return distance
    least = max(noise.UNRESOLVED, noise.least_nudge(run, leaf))
    smooth = noise.roughness(run, leaf, least) * nudges_of(run)[leaf] / least
    pieces = np.where(distance.exceeds(smooth)[:, None], 0, _sensitivity(run, leaf))
    if (distance.is_beyond & on_kink).any():
        around = kinks.spread(run, leaf)
        spread = finite(np.abs(around.centre - run.wide.gradients[leaf]) + around.radius)
        pieces = np.where(on_kink[:, None], np.maximum(spread, conditioning(run, leaf)), pieces)
    # A piece on one side of the wide gradient excuses no error to the other. Errors that are
    # measured from another piece, or from one that is hidden from us, have no such side.
    whole = finite(run.native.gradients[leaf] - run.wide.gradients[leaf])
    has_side = path.can_hold & (distance.errors == whole).all(-1, keepdims=True)
    fall, rise = np.where(has_side, pieces, pieces.max(0))
    rest = distance.errors - np.clip(distance.errors, -fall, rise)
    is_excused = ~distance.exceeds(np.abs(rest))
    if (distance.is_beyond & is_excused).any() and run.program.is_traced and run.is_widened(leaf):
        # Off the kink, a gradient that one rounding still moves so far has noise for pieces.
        beside = nudged(run, nudges_of(run)[leaf], Purpose.NUDGE)
        is_excused &= ~distance.exceeds(finite(noise.of_gradient(beside, leaf)))
    if (distance.is_beyond & is_excused).any() and path.can_hold:
        share = max(kinks.NEAR, nudges_of(run)[leaf])
        is_excused &= ~hull.excludes_native(run, leaf, share)
    errors = np.where(is_excused[:, None], rest, distance.errors)
    return dataclasses.replace(distance, errors=errors)


def by_cancelling(distance: Distance) -> Distance:
    """The gradient is nearly zero because its terms cancel, as at a minimum.

    Cap: a few roundings of those terms, whose size shows where the inputs have moved far further.
    """
    run, leaf, is_zero = distance.run, distance.finding.leaf, distance.finding.outcome.is_zero
    if run.options.native_rtol is not None:
        return distance
    unit, outputs = run.program.paths[leaf].unit, run.program.paths[leaf].outputs
    limit = limits(unit).native
    far = conditioning(run, leaf, 4 / limit)
    excused = np.minimum(conditioning(run, leaf), far * limit / 2)
    if is_zero.any():  # Terms that cancel everywhere show only in the noise of their sum.
        roundings = finite(noise.VALUE_ROUNDINGS * noise.of_gradient(run, leaf))
        roundings *= is_zero[:, None] & (far <= CLEAR * roundings)
        coarser = max(unit / epsilon(run.program.paths[leaf].formula), 1)
        # An offset makes such noise too, so it must be small beside f, unless f itself cancels.
        rest = (size(run, outputs) - noise.of_value(run, outputs)) / run.scales[leaf]
        cancels = rest <= CLEAR**2 * peak(roundings)
        if (cancels & (rest > 0)).any():  # A quotient's noise at 0 / 0 is gone beside the point.
            beside = noise.of_gradient(nudged(run, kinks.CLEAR_OF_KINK, Purpose.NUDGE), leaf)
            cancels &= ~(rest > CLEAR**2 * noise.VALUE_ROUNDINGS * peak(beside))
        most = np.where(cancels, np.inf, limit * borrowed(run, distance.finding))
        excused = np.maximum(excused, np.minimum(coarser * roundings, most[:, None]))
    return dataclasses.replace(distance, excused=excused)


def conditioning(problem: Problem, leaf: int, further: float = 1) -> Floats:
    """How far the wide gradient moves when all that f is given moves by a few roundings."""
    return np.asarray(_sensitivity(problem, leaf, further).max(0))


def _sensitivity(problem: Problem, leaf: int, further: float = 1) -> Floats:
    nudges = tuple(further * nudge for nudge in nudges_of(problem))
    return noise.sensitivity(problem, nudges, nudges[leaf])[leaf]


def nudges_of(problem: Problem) -> list[float]:
    pairs = zip(problem.program.leaves, problem.program.paths, strict=True)
    units = (max(epsilon(leaf.dtype), epsilon(path.matmuls)) for leaf, path in pairs)
    return [unit * limits(unit).inputs for unit in units]
