"""A program at one point, with one cotangent: the setting of every measurement."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

import numpy as np

from jaxcheck._evaluate.program import Arrays, Probe, Program, Pullback, weighted_size, weighted_sum
from jaxcheck._inputs.arguments import Point
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Floats
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import PerPoint, peak, spread_of, typical
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._verify.lines import Lines

# `method="auto"` checks every coordinate of the smallest leaves until this much time is spent.
COORDINATE_SECONDS = 2.0
# Evaluations in one ladder of steps, and lines in a leaf that always get one.
LADDER_EVALUATIONS, PILOTS = 36, 4
# Where one evaluation takes this long, ladders are sparse and a fault is traced to one element.
COSTLY_SECONDS = 0.01
# Directions in each leaf; and the fewest, for when more would take longer than this in all.
DIRECTIONS, FEWEST_DIRECTIONS, DIRECTION_SECONDS = 4, 2, 10.0
NUDGES, BESIDE = 8, 1e-9


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """Computes each quantity when it is first needed, and only once.

    For a sweep, the point, the cotangent and every quantity have a first axis over the points.

    Attributes:
        weight: The factor between this cotangent and the one in whose terms results are reported.
        fine: Whether slopes are wanted for their own sake, to as many digits as can be had.
    """

    program: Program
    point: Point
    cotangent: Arrays
    options: Options
    weight: float = 1.0
    fine: bool = False

    @functools.cached_property
    def wide(self) -> Pullback:
        return self.program.wide(self.point, self.cotangent)

    @functools.cached_property
    def native(self) -> Pullback:
        return self.program.native(self.point, self.cotangent)

    @functools.cached_property
    def plain_outputs(self) -> Arrays:
        """The wide outputs of the function itself, where `wide` has those of its fwd rules."""
        if not self.probe.bases:
            nowhere = np.zeros(1, np.int64)
            self.probe.changes(0, None, (nowhere, nowhere, np.zeros(1)), plainly=True)
        return self.probe.bases

    @functools.cached_property
    def size(self) -> PerPoint:
        """The weighted size of the outputs, which sets their rounding error."""
        outputs = self.plain_outputs if self.fine else self.wide.outputs
        return weighted_size(self.cotangent, outputs, self.point.shape)

    @functools.cached_property
    def probe(self) -> Probe:
        return self.program.probe(self.point, self.cotangent, self.evaluations)

    def measure(
        self, lines: Lines, steps: Floats, *, plainly: bool = False
    ) -> tuple[Floats, Floats, Floats]:
        """The changes for each step up and down each line, and the size of what changed."""
        rows, columns = np.nonzero(~np.isnan(steps))
        signed = np.stack([steps[rows, columns], -steps[rows, columns]], axis=1).ravel()
        twice = np.repeat(rows, 2)
        moves = lines.starts[twice], lines.stops[twice], signed
        changes, sizes = self.probe.changes(lines.leaf, lines.direction, moves, plainly=plainly)
        up, down, size = np.full((3, *steps.shape), np.nan)
        up[rows, columns], down[rows, columns] = changes[0::2], changes[1::2]
        size[rows, columns] = np.fmax(sizes[0::2], sizes[1::2])
        return up, down, size

    @functools.cached_property
    def methods(self) -> list[str]:
        sizes = [leaf.coordinates for leaf in self.program.leaves]
        if self.options.method != "auto":
            return [self.options.method] * len(sizes)
        methods, seconds = ["directions"] * len(sizes), 0.0
        for n in sorted(range(len(sizes)), key=lambda n: sizes[n]):
            seconds += _evaluations("coordinates", sizes[n]) * self.program.seconds
            if seconds <= COORDINATE_SECONDS or sizes[n] == 1:
                methods[n] = "coordinates"
        return methods

    @property
    def is_costly(self) -> bool:
        return self.program.is_large and self.program.seconds > COSTLY_SECONDS

    @property
    def direction_count(self) -> int:
        seconds = 2 * DIRECTIONS * len(self.program.leaves) * self.program.seconds
        return FEWEST_DIRECTIONS if self.is_costly and seconds > DIRECTION_SECONDS else DIRECTIONS

    @functools.cached_property
    def lessons(self) -> "Lessons":
        return Lessons()

    @functools.cached_property
    def evaluations(self) -> list[int]:
        """How many evaluations each leaf needs if nothing is amiss."""
        sizes = [leaf.coordinates for leaf in self.program.leaves]
        if self.fine:
            return [LADDER_EVALUATIONS * size for size in sizes]
        return list(map(_evaluations, self.methods, sizes))

    @functools.cached_property
    def scales(self) -> list[PerPoint]:
        """The typical size of each leaf's nonzero coordinates."""
        return list(map(typical, self.point.values))

    @functools.cached_property
    def variation(self) -> PerPoint:
        """How much the output moves when the most telling coordinate moves by its own size."""
        pairs = zip(self.wide.gradients, self.scales, strict=True)
        return np.max([peak(gradient) * scale for gradient, scale in pairs], axis=0)

    @functools.cached_property
    def rounding_noise(self) -> PerPoint | None:
        """How far rounding inside the function can move its output, if that can be measured."""
        # Just beside the point, which may be on a jump, or take a branch that computes nothing.
        runs = self.program.dithered_outputs(self.shifted(self.shifts(BESIDE)).point)
        if not runs:
            return None
        gaps = ([y - z for y, z in zip(run, runs[0], strict=True)] for run in runs)
        return peak(np.stack([weighted_sum(self.cotangent, g, self.point.shape) for g in gaps], -1))

    @functools.cached_property
    def formula_noise(self) -> list[Floats]:
        """How far rounding, of results and of constants, can move each wide gradient."""
        runs = self.program.dithered_gradients(self.point, self.cotangent)
        if not self.program.is_traced:
            runs = self._nudged(4 * epsilon(self.program.precision.formula))
        return spread_of(run.gradients for run in runs)

    def roughness(self, leaf: int, nudge: float) -> Floats:
        """Like `sensitivity`, but among the nudged points alone: this one may be a special case."""
        if nudge not in self._roughnesses:
            self._roughnesses[nudge] = spread_of(run.gradients for run in self._nudged(nudge))
        return self._roughnesses[nudge][leaf]

    def sensitivity(self, leaf: int, nudge: float) -> Floats:
        """How far a leaf's wide gradient moves when all inputs move by a relative `nudge`."""
        if nudge not in self._sensitivities:
            shifts = [np.zeros_like(gradient) for gradient in self.wide.gradients]
            for run in self._nudged(nudge):
                for shift, moved, base in zip(
                    shifts, run.gradients, self.wide.gradients, strict=True
                ):
                    np.fmax(shift, np.abs(moved - base), out=shift)
            self._sensitivities[nudge] = shifts
        return self._sensitivities[nudge][leaf]

    def flattened(self, outputs: Arrays) -> Arrays:
        """Arrays shaped like the outputs, as one vector for each point."""
        return [np.reshape(y, (*self.point.shape, -1)) for y in outputs]

    def rng(self, *purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that no draw depends on what ran before."""
        return np.random.default_rng([self.options.seed, *purpose])

    def moved(self, values: Sequence[Floats]) -> Self:
        return dataclasses.replace(self, point=Point(tuple(values), self.point.fixed))

    def shifts(self, share: float) -> list[Floats]:
        """Random moves of about this share of each coordinate, or of its leaf's scale at 0."""
        rng = self.rng(Purpose.NEARBY)
        return [
            share
            * random_weights(rng, x.shape[-1])
            * np.where(np.isfinite(x) & (x != 0), np.abs(x), scale[..., None])
            for x, scale in zip(self.point.values, self.scales, strict=True)
        ]

    def shifted(self, shifts: Sequence[Floats]) -> Self:
        return self.moved([x + shift for x, shift in zip(self.point.values, shifts, strict=True)])

    def reweighted(self, factor: float) -> Self:
        cotangent = [factor * weights for weights in self.cotangent]
        return dataclasses.replace(self, cotangent=cotangent, weight=factor * self.weight)

    def under(self, program: Program) -> Self:
        """The same site with the same gradients, and another program for the differences."""
        site = dataclasses.replace(self, program=program)
        vars(site).update(wide=self.wide, native=self.native)
        return site

    @functools.cached_property
    def _sensitivities(self) -> dict[float, list[Floats]]:
        return {}

    @functools.cached_property
    def _roughnesses(self) -> dict[float, list[Floats]]:
        return {}

    def _nudged(self, nudge: float) -> Iterator[Pullback]:
        rng = self.rng(Purpose.NUDGE)
        for _ in range(NUDGES // 2):
            shifts = [nudge * random_weights(rng, x.shape[-1]) for x in self.point.values]
            for sign in (1, -1):
                pairs = zip(self.point.values, shifts, strict=True)
                yield self.moved([x * (1 + sign * shift) for x, shift in pairs]).wide


AnySite = TypeVar("AnySite", bound=Site)


@dataclasses.dataclass
class Lessons:
    """What the leaves judged so far can spare the rest.

    Attributes:
        step: A single step that served a direction well, as a share of its leaf's scale.
        noise: Its error, times that scale.
        faults: How many leaves were found wrong along directions, after a full ladder.
    """

    step: float | None = None
    noise: float = 0.0
    faults: int = 0


def _evaluations(method: str, coordinates: int) -> int:
    if method == "directions":
        return LADDER_EVALUATIONS + 2 * DIRECTIONS
    return LADDER_EVALUATIONS * min(coordinates, PILOTS) + 2 * coordinates
