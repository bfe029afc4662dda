"""Measuring more, only where the decision is still open: more steps, and the budget's terms."""

import functools
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Branches
from jaxcheck._jaxpr import rules
from jaxcheck._jaxpr.precision import FLOAT64
from jaxcheck._numerics.arrays import Flags, Floats, finite, foremost, namespace
from jaxcheck._numerics.budget import (
    FORMULA_RTOL,
    FULL_PRECISION,
    PROOF,
    ErrorBudget,
)
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.slopes import WORTH_REFINING, Depth
from jaxcheck._verify import plan
from jaxcheck._verify.measure import differences, kinks, model_error, noise
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.problem import Problem, size

# A closer look that does not shrink an error bar this much is not worth repeating on others.
WORTHWHILE_GAIN = 4
# The worst few suspects go first, since one confirmed fault settles the verdict.
FIRST_SUSPECTS, GROWTH = 4, 4
# Over ten times the distance a smooth gradient varies ten times as much, and a ripple under this.
RIPPLE_GROWTH = 3


def refined(problem: Problem, directions: Directions, *, is_tied: bool = False) -> Comparison:
    """Compare the wide gradient with differences along a grid of directions.

    Args:
        is_tied: Whether the leaf is known to be on a kink that no one direction shows.
    """
    return _Refinement(problem, directions, is_tied).run()


def tolerance(problem: Problem, directions: Directions, slopes: Floats) -> Floats:
    options = problem.options
    rtol = FORMULA_RTOL if options.rtol is None else options.rtol
    if not directions.vectors:
        allowed: Floats = (options.atol or 0) + rtol * namespace(slopes).nan_to_num(abs(slopes))
        return allowed
    gradient = problem.wide.gradients[directions.leaf]
    if not options.atol:
        return rtol * directions.bound(gradient)
    return directions.bound(options.atol * (gradient != 0) + rtol * np.abs(gradient))


class _Refinement:
    """Collects measurements. Each `comparison` builds the budget afresh from them."""

    def __init__(self, problem: Problem, directions: Directions, is_tied: bool) -> None:
        self._problem, self._directions, self._leaf = problem, directions, directions.leaf
        self._path, shape = problem.program.paths[self._leaf], directions.starts.shape
        self._analytic = directions.read(problem.wide.gradients)
        self._slopes = differences.cheaply(problem, directions)
        self._tolerance = tolerance(problem, directions, self._slopes.value)
        self._assumed = model_error.assumed(problem, directions)
        self._assumed_of_solver = model_error.of_solver(problem, directions)
        self._model, self._series, self._kink = np.zeros((3, *shape))
        self._function_noise, self._gradient_noise, self._roughness = np.zeros((3, *shape))
        self._value_noise, self._crossed = np.zeros((2, *shape))
        self._is_modelled, self._is_measured, self._is_stray = np.zeros((3, *shape), bool)
        self._is_tied = np.full(shape, is_tied)
        self._is_live = problem.variant.branches == Branches.LIVE
        # A gradient that is not in float64 is always noisy, and `resolution` must show that.
        if self._path.formula != FLOAT64:
            self._gradient_noise = directions.bound(noise.of_gradient(problem, self._leaf))
        self._suspect_jumps()

    def comparison(self) -> Comparison:
        slopes = self._slopes[...]
        # The tolerance is a share of the slopes, which may have been refined since.
        if not self._directions.vectors:
            self._tolerance = tolerance(self._problem, self._directions, slopes.value)
        is_corner = np.isfinite(slopes.kink) & (slopes.depth > Depth.ONE_STEP)
        kink = np.maximum(self._kink, np.where(is_corner, slopes.kink / 2, 0))
        budget = ErrorBudget(
            differences=slopes.error * (PROOF if self._path.reference == FLOAT64 else 1),
            function_noise=self._function_noise + self._crossed,
            # On a kink, disturbed runs land on other pieces, and would count its size twice.
            gradient_noise=np.where(kink > 0, 0, self._gradient_noise),
            model_error=self._assumed + self._assumed_of_solver + self._model + self._series,
            kink=kink,
            tolerance=self._tolerance,
            unresolved=np.maximum(slopes.unresolved, np.where(kink > 0, 0, self._roughness)),
            is_measured=self._is_measured.copy(),
        )
        return Comparison(self._directions, self._analytic, slopes, budget)

    def run(self) -> Comparison:
        slopes = self._slopes
        count = 1 if plan.is_costly(self._problem.program) else FIRST_SUSPECTS
        can_improve = np.ones((len(self._problem), len(Depth)), bool)
        while True:
            now = self.comparison()
            is_unsettled = ~now.wrong.any(-1, keepdims=True)
            is_open = (self._unmeasured(now) | self._too_shallow(now)) & is_unsettled
            is_uncertain = slopes.error > WORTH_REFINING[slopes.depth] * slopes.scale[:, None]
            is_uncertain &= np.take_along_axis(can_improve, slopes.depth, 1) & (slopes.kink == 0)
            is_uncertain &= is_unsettled & ~is_open.any(-1, keepdims=True)
            if not (is_open | is_uncertain).any():
                if not self._withdraw(now):
                    return self._described(now)
                continue
            self._settle(foremost(is_open, np.where(now.mismatched, now.gaps, -1.0), count))
            chosen = foremost(is_uncertain, slopes.error, count)
            depths, before = slopes.depth.copy(), slopes.error.copy()
            self._deepen(chosen)
            has_gained = slopes.error * WORTHWHILE_GAIN < before
            for depth in Depth:
                tried = chosen & (depths == depth)
                can_improve[:, depth] &= (tried & has_gained).any(-1) | ~tried.any(-1)
            count *= GROWTH

    def _withdraw(self, now: Comparison) -> bool:
        """Take the allowance for a series or a solver from elements that need it and reach none."""
        is_withdrawn, causes = False, (rules.is_special_function, model_error.is_solver)
        for allowance, is_cause in zip(
            (self._series, self._assumed_of_solver), causes, strict=True
        ):
            needs = ~now.mismatched & (now.gaps > now.budget.total - allowance) & now.by_coordinate
            chosen = foremost(needs, now.gaps / np.abs(now.slopes.value), noise.MOST_ELEMENTS)
            starts = self._directions.starts
            for start in np.unique(starts[chosen]) if self._problem.program.is_traced else ():
                reaches = noise.reaches(self._problem, self._leaf, start, is_cause)
                is_stray = chosen & (starts == start) & ~reaches[self._directions.points]
                allowance[is_stray], self._is_measured[is_stray] = 0, False
                self._is_stray |= is_stray
                is_withdrawn |= bool(is_stray.any())
        return is_withdrawn

    def _suspect_jumps(self) -> None:
        """One step cannot tell a small kink from curvature, but the gradient jumps at one."""
        problem, slopes = self._problem, self._slopes
        is_unsure = (slopes.depth == Depth.ONE_STEP) & (slopes.kink == 0)
        if is_unsure.any() and kinks.may_jump(problem, self._leaf):
            is_suspect = self._directions.bound(kinks.jumps(problem, self._leaf).astype(float)) > 0
            slopes.kink[is_unsure & is_suspect] = np.finfo(float).tiny

    def _unmeasured(self, now: Comparison) -> Flags:
        return np.asarray((now.mismatched | np.isinf(self._slopes.kink)) & ~self._is_measured)

    def _too_shallow(self, now: Comparison) -> Flags:
        slopes = self._slopes
        is_kinked, is_final = slopes.kink > 0, slopes.depth == Depth.FULL_SEQUENCE
        # One kink that the full sequence confirms speaks for the others in its leaf.
        has_kink = (is_kinked & is_final).any(-1, keepdims=True)
        is_unconfirmed = (slopes.depth == Depth.ONE_STEP) | ~has_kink
        is_open = self._unmeasured(now) | np.isinf(slopes.error) | (is_kinked & is_unconfirmed)
        return np.asarray(is_open & ~is_final)

    def _settle(self, chosen: Flags) -> None:
        """Take these directions as far as their decision needs, cheapest measurement first."""
        if not chosen.any():
            return
        for _ in Depth:
            self._measure_model(chosen)
            self._deepen(chosen & self._too_shallow(self.comparison()))
        chosen = chosen & self._unmeasured(self.comparison())
        if chosen.any():
            self._measure_kinks(chosen)
            self._measure_noise(chosen & (self._kink == 0))
            self._is_measured |= chosen

    def _described(self, now: Comparison) -> Comparison:
        """After a fault, a closer look at the other mismatches only improves its description."""
        rest = now.mismatched & ~self._is_measured
        if not rest.any() or not plan.affords(self._problem, rest.sum(), plan.ALL_SUSPECTS_SECONDS):
            return now
        self._deepen(rest & (self._slopes.depth == Depth.ONE_STEP))
        self._measure_model(rest)
        return self.comparison()

    def _deepen(self, chosen: Flags) -> None:
        slopes, measure = self._slopes, functools.partial(differences.by_sequence, self._problem)
        first, second = (chosen & (slopes.depth == x) for x in (Depth.ONE_STEP, Depth.SEQUENCE))
        if first.any():
            slopes[first] = measure(self._directions[first])
        if second.any():
            full = measure(self._directions[second], full=True)
            slopes[second] = differences.reconciled(slopes[second], full)
        self._is_modelled &= ~chosen  # The best step may now be another.

    def _measure_model(self, chosen: Flags) -> None:
        if not model_error.is_measurable(self._problem):
            return
        now = self.comparison()
        if (rows := chosen & ~self._is_modelled & now.mismatched).any():
            directions, lengths = self._directions[rows], self._slopes.step[rows]
            excess = (now.gaps - now.budget.total)[rows]
            self._model[rows] = model_error.measured(self._problem, directions, lengths, excess)
            self._is_modelled |= rows

    def _measure_kinks(self, chosen: Flags) -> None:
        problem, slopes = self._problem, self._slopes
        if not self._directions.vectors and self._is_live:
            is_smooth = chosen & (slopes.kink == 0) & ~self._is_tied
            self._is_tied |= kinks.tied(problem, self._directions, slopes.value, is_smooth)
        if (rows := chosen & ((slopes.kink > 0) | self._is_tied)).any():
            part = slopes[rows]
            self._kink[rows] = kinks.excuse(problem, self._directions[rows], part)
            slopes[rows] = part
        # The branches of closed code cannot be held, and only float64 can step short of them.
        if self._path.is_opaque and self._path.reference != FLOAT64:
            self._crossed += kinks.crossed(problem, self._directions, slopes.step, chosen & ~rows)

    def _measure_noise(self, chosen: Flags) -> None:
        """Each term is measured at the points where a chosen mismatch is left."""
        problem, leaf, directions = self._problem, self._leaf, self._directions

        def among(is_needed: Any = True) -> Flags:
            return np.asarray((chosen & self.comparison().mismatched & is_needed).any(-1))

        def within(bound: Floats) -> Flags:
            now, shape = self.comparison(), problem.wide.gradients[leaf].shape
            allowed = now.budget.total + directions.bound(np.broadcast_to(bound, shape))
            return among(~(now.gaps > allowed))

        if (rows := among()).any():
            self._series[rows] = (
                model_error.of_series(problem, directions[rows]) * ~self._is_stray[rows]
            )
        bound = noise.bound_on_gradient(problem, leaf)
        # One element's narrow run may be exact by luck. Along a vector, that averages out.
        if (rows := within(bound if directions.vectors else bound.max(-1, keepdims=True))).any():
            self._gradient_noise[rows] = directions[rows].bound(noise.of_gradient(problem, leaf))
        # In an elementwise function the other outputs, however large, hide nothing.
        is_unclear = ~(np.abs(self._slopes.value) > CLEAR * self._slopes.error)
        is_wide = self._path.reference == problem.program.widest
        can_hide = (is_unclear | (not self._path.is_elementwise)) & is_wide
        if (rows := np.asarray((chosen & can_hide & self._accused()).any(-1))).any():
            self._measure_function_noise(rows[:, None] & can_hide, is_unclear)
        if (rows := among()).any() and not plan.keeps_gradients(problem):
            moving = problem.program.leaves[leaf].coordinates if directions.vectors else 1
            rows = within(noise.bound_on_roughness(problem)[leaf][:, None] / np.sqrt(moving))
        if rows.any():
            self._measure_roughness(rows, chosen)

    def _measure_roughness(self, rows: Flags, chosen: Flags) -> None:
        """A gap shows only over steps that lift it above the noise. A finer ripple may make it."""
        finest, gaps = noise.finest(self._problem), self.comparison().gaps

        def roughness(share: float) -> Floats:
            return self._directions.bound(noise.roughness(self._problem, self._leaf, share))

        self._roughness[rows] = roughness(finest)[rows]
        needed = finite(self._value_noise / (gaps * self._directions.scales))
        shares = np.minimum(10 ** np.ceil(np.log10(needed)), differences.REACH / CLEAR)
        is_open = rows[:, None] & chosen & (shares > CLEAR * finest)
        for share in np.unique(shares[is_open]).tolist():
            fine = roughness(share)
            if (own := is_open & (shares == share) & (CLEAR * fine > gaps)).any():
                own &= roughness(CLEAR * share) < RIPPLE_GROWTH * fine
                self._roughness[own] = np.maximum(self._roughness, fine)[own]

    def _accused(self) -> Flags:
        """The mismatches, and the gaps that would have the gradient called imprecise."""
        now = self.comparison()
        most = FULL_PRECISION.native * now.slopes.scale[:, None]
        is_spoiled = (now.gaps > now.budget.total - now.budget.gradient_noise + most) & (most > 0)
        return np.asarray(now.mismatched | is_spoiled)

    def _measure_function_noise(self, rows: Flags, is_unclear: Flags) -> None:
        """A change that rounding swallows, in a large term or a large output, looks like none."""
        problem, scales = self._problem, self._directions.scales
        unit = differences.unit_of(problem, self._leaf)
        swallowed = unit * size(problem, self._path.outputs)[self._directions.points]
        if problem.program.is_traced:
            swallowed[rows] = np.maximum(
                swallowed[rows], noise.of_function(problem, self._directions[rows])
            )
        self._value_noise[rows] = swallowed[rows]
        swallowed /= differences.REACH
        self._function_noise[rows] = (swallowed / np.maximum(scales, 1))[rows]
        unresolved = np.where(rows & is_unclear, swallowed / scales, 0)
        np.maximum(self._slopes.unresolved, unresolved, out=self._slopes.unresolved)
        left = rows & self._accused() & (self._slopes.depth == Depth.FULL_SEQUENCE)
        if left.any() and problem.program.is_traced:
            own = differences.error_in_noise(problem, self._directions[left], self._slopes[left])
            self._function_noise[left] = np.fmax(self._function_noise[left], own)
