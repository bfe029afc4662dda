"""A program at one point, with one cotangent: the setting of every measurement."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcheck._arguments import Point
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._leaves import Floats
from jaxcheck._options import Options
from jaxcheck._program import Arrays, Probe, Program, Pullback, weighted_size, weighted_sum

# `method="auto"` checks every coordinate of the smallest leaves until this much time is spent.
COORDINATE_SECONDS = 2.0
# Evaluations in one ladder of steps, and lines in a leaf that always get one.
LADDER_EVALUATIONS, PILOTS = 36, 4
# Where one evaluation takes this long, ladders are sparse and a fault is traced to one element.
COSTLY_SECONDS = 0.01
# Directions in each leaf; and the fewest, for when more would take longer than this in all.
DIRECTIONS, FEWEST_DIRECTIONS, DIRECTION_SECONDS = 4, 2, 10.0
NUDGES, BESIDE = 8, 1e-9
MANY_VALUES = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """Computes each quantity when it is first needed, and only once.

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
            self.probe.changes(0, None, nowhere, nowhere, np.zeros(1))
        return next(iter(self.probe.bases.values()))

    @functools.cached_property
    def size(self) -> float:
        """The weighted size of the outputs, which sets their rounding error."""
        return weighted_size(self.cotangent, self.plain_outputs if self.fine else self.wide.outputs)

    @functools.cached_property
    def probe(self) -> Probe:
        return self.program.probe(self.point, self.cotangent, self.evaluations)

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
        if self.fine:
            return [LADDER_EVALUATIONS * x.size for x in self.point.values]
        return list(map(_evaluations, self.methods, (x.size for x in self.point.values)))

    @functools.cached_property
    def scales(self) -> list[float]:
        """The typical size of each leaf's nonzero coordinates."""
        return list(map(typical, self.point.values))

    @functools.cached_property
    def variation(self) -> float:
        """How much the output moves when the most telling coordinate moves by its own size."""
        pairs = zip(self.wide.gradients, self.scales, strict=True)
        return max(largest(gradient) * scale for gradient, scale in pairs)

    @functools.cached_property
    def rounding_noise(self) -> float | None:
        """How far rounding inside the function can move its output, if that can be measured."""
        # Just beside the point, which may be on a jump, or take a branch that computes nothing.
        runs = self.program.dithered_outputs(self.shifted(self.shifts(BESIDE)).point)
        if not runs:
            return None
        gaps = ([y - z for y, z in zip(run, runs[0], strict=True)] for run in runs)
        return largest(np.array([weighted_sum(self.cotangent, gap) for gap in gaps]))

    @functools.cached_property
    def formula_noise(self) -> list[Floats]:
        """How far rounding, of results and of constants, can move each wide gradient."""
        runs = self.program.dithered_gradients(self.point, self.cotangent)
        if not self.program.is_traced:
            runs = self._nudged(4 * epsilon(self.program.precision.formula))
        return spread_of(run.gradients for run in runs)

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

    def rng(self, *purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that no draw depends on what ran before."""
        return np.random.default_rng([self.options.seed, *purpose])

    def moved(self, values: Sequence[Floats]) -> "Site":
        return dataclasses.replace(self, point=Point(tuple(values), self.point.fixed))

    def shifts(self, share: float) -> list[Floats]:
        """Random moves of about this share of each coordinate, or of its leaf's scale at 0."""
        rng = self.rng(Purpose.NEARBY)
        return [
            share
            * random_weights(rng, x.size)
            * np.where(np.isfinite(x) & (x != 0), np.abs(x), scale)
            for x, scale in zip(self.point.values, self.scales, strict=True)
        ]

    def shifted(self, shifts: Sequence[Floats]) -> "Site":
        return self.moved([x + shift for x, shift in zip(self.point.values, shifts, strict=True)])

    def reweighted(self, factor: float) -> "Site":
        cotangent = [factor * weights for weights in self.cotangent]
        return dataclasses.replace(self, cotangent=cotangent, weight=factor * self.weight)

    def under(self, program: Program) -> "Site":
        """The same site with the same gradients, and another program for the differences."""
        site = dataclasses.replace(self, program=program)
        vars(site).update(wide=self.wide, native=self.native)
        return site

    @functools.cached_property
    def _sensitivities(self) -> dict[float, list[Floats]]:
        return {}

    def _nudged(self, nudge: float) -> Iterator[Pullback]:
        rng = self.rng(Purpose.NUDGE)
        for _ in range(NUDGES // 2):
            shifts = [nudge * random_weights(rng, x.size) for x in self.point.values]
            for sign in (1, -1):
                pairs = zip(self.point.values, shifts, strict=True)
                yield self.moved([x * (1 + sign * shift) for x, shift in pairs]).wide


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


class Purpose:
    """Keys of the random streams."""

    COTANGENT, NUDGE, DIRECTION, NEARBY, TIES = range(5)


def random_weights(rng: np.random.Generator, size: int) -> Floats:
    """Random signs and sizes between 1/2 and 3/2: none is so small that it hides an element."""
    draws = rng.uniform(-1, 1, size)
    return draws + np.copysign(0.5, draws)


def random_direction(rng: np.random.Generator, size: int) -> Any:
    """The same in float32, and in place: a large model's directions would not fit otherwise."""
    draws = rng.random(size, np.float32)
    draws *= 2
    draws += draws >= 1
    draws -= 1.5
    return draws


def spread_of(runs: Iterator[list[Floats]]) -> list[Floats]:
    """How far each element strays over some runs, of which only a few are held at once."""
    first = list(itertools.islice(runs, 3))
    # About a median, since one run may sit on a special value with a wrong slope.
    centres = [
        np.clip(a, np.minimum(b, c), np.maximum(b, c)) for a, b, c in zip(*first, strict=True)
    ]
    spreads = list(map(np.zeros_like, centres))
    for run in itertools.chain((first.pop() for _ in range(3)), runs):
        for spread, values, centre in zip(spreads, run, centres, strict=True):
            np.maximum(spread, np.abs(values - centre), out=spread)
    return [np.nan_to_num(spread, copy=False, nan=0, posinf=0) for spread in spreads]


def largest(values: Floats) -> float:
    """The largest finite magnitude, or zero."""
    if np.size(values) > MANY_VALUES and not np.iscomplexobj(values):
        low, high = float(values.min()), float(values.max())
        if math.isfinite(low) and math.isfinite(high):
            return max(-low, high)
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0.0))


def typical(values: Floats) -> float:
    """The median magnitude of the nonzero values, or 1."""
    # An odd stride, so that the sample of a matrix is not all in a few columns.
    for sample in (values[:: values.size // MANY_VALUES | 1], values):
        sizes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
        if sizes.size:
            return float(np.median(sizes))
    return 1.0


def _evaluations(method: str, coordinates: int) -> int:
    if method == "directions":
        return LADDER_EVALUATIONS + 2 * DIRECTIONS
    return LADDER_EVALUATIONS * min(coordinates, PILOTS) + 2 * coordinates
