"""Long steps in one input of a closed kernel, and the choice of their length."""

import functools
from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate.lone_kernel import At, LoneKernel
from jaxcheck._jaxpr.cut import Site
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._numerics import long_steps
from jaxcheck._numerics.arrays import Flags, Floats, finite, typical
from jaxcheck._numerics.budget import limits
from jaxcheck._numerics.decide import UNCERTAINTY_NARROW
from jaxcheck._numerics.long_steps import Reading

# Steps are shares of each element's size, from this one down by halves.
LONGEST_STEP = 0.25
# A zero gradient must leave the outputs as they are over a step as long as this.
VERY_LONG_STEP = 31.0
# Directions that choose a step, that test along the gradient or a part of it, and at random.
PILOTS, FEW, MANY = 8, 16, 64
# Jumps are sought along this many directions, at so many stations to either side.
WAYS, STATIONS = 2, 16


class Stride(NamedTuple):
    """Each element moves by about `step` times its size, along the gradient or at random."""

    is_aligned: bool
    sizes: Floats
    step: float


class Probe:
    """For the moving input with this number, under the cotangent of `at`."""

    def __init__(
        self, kernel: LoneKernel, site: Site, at: At, number: int, rng: np.random.Generator
    ) -> None:
        self.kernel, self.site, self.at, self.number, self.rng = kernel, site, at, number, rng
        self.unit = epsilon(site.dtype)
        self.values = np.asarray(at.inputs[site.moving[number]], np.float32)
        self.gradient = np.asarray(at.gradients[number], np.float32)
        self._keys = rng.integers(2**32, size=MANY, dtype=np.uint32)

    @functools.cached_property
    def scales(self) -> tuple[Floats, Floats]:
        """Small elements move as far as typical ones, or if that is too far, by their own size."""
        sizes = np.abs(finite(self.values))
        usual = np.float32(typical(sizes.reshape(1, -1))[0]) * np.isfinite(self.values)
        return np.maximum(sizes, usual), np.where(sizes > 0, sizes, usual)

    def chosen(self, *, is_aligned: bool, region: Flags | None = None) -> tuple[float, Stride]:
        """The smallest error bar, and the stride that has it. The gap has no say in it."""
        found: list[tuple[float, Stride]] = []
        for sizes in self.scales:
            found.append(self._shortened(Stride(is_aligned, sizes, LONGEST_STEP), region))
            if found[-1][0] <= UNCERTAINTY_NARROW:
                break
        return min(found, key=lambda pair: pair[0])

    def read(
        self, stride: Stride, region: Flags | None = None, count: int = FEW, factor: float = 1.0
    ) -> Reading:
        reading = self.once(stride, region, count, factor)
        is_coarse = reading.gap <= reading.bar > limits(self.unit).native
        # The step was chosen for the whole, and may be too long for a part to show anything.
        if region is not None and reading.is_long and is_coarse:
            return self.once(self._shortened(stride, region)[1], region, count, factor)
        return reading

    def once(self, stride: Stride, region: Flags | None, count: int, factor: float = 1) -> Reading:
        return long_steps.read(self._steps(stride, region, self._keys[:count]), self.unit, factor)

    def may_be_jumps(self, reading: Reading, stride: Stride, region: Flags | None) -> bool:
        """Whether outputs jump on the way, as a top-k gate's do, and that could be the whole gap.

        Jumps add up to a slope that no gradient has, and shorter steps only cross as many fewer.
        """
        if reading.gap > 1 + reading.bar:
            return False
        step = np.clip(stride.step, STATIONS * self.unit, LONGEST_STEP)
        reach = 1.5 * step * stride.sizes * (region is None or region)
        return any(self._jumps(reach * self.rng.choice((-1, 1), reach.shape)) for _ in range(WAYS))

    def moved(self, move: Floats, times: float) -> At:
        return self.kernel.moved(self.at, {self.site.moving[self.number]: move}, times)

    def slab(self, axis: int, positions: range) -> Flags:
        shape = self.values.shape
        is_in = np.isin(np.arange(shape[axis]), positions)
        return is_in.reshape(-1, *[1] * (len(shape) - axis - 1))

    def _jumps(self, move: Floats) -> bool:
        """Whether an output changes far more between two stations than before and after."""
        last, steepest, leap = None, 0.0, 0.0
        changes: list[Floats] = []
        for share in np.arange(-STATIONS - 1, STATIONS + 2) / STATIONS:
            values = self.moved(move, share).values
            if last is not None:
                changes = [*changes[-2:], finite(np.abs(values - last))]
            if len(changes) == 3:
                before, own, after = changes
                smooth = 2 * np.maximum(before, after) + 4 * self.unit * np.abs(finite(values))
                leap = max(leap, (own - smooth).max())
                steepest = max(steepest, np.minimum(before, own).max())
            last = values
        return bool(leap > steepest)

    def _shortened(self, stride: Stride, region: Flags | None) -> tuple[float, Stride]:
        """The smallest error bar that halving the step gives, and the stride that has it."""
        found, is_long, planned = [], True, FEW if stride.is_aligned else MANY
        while is_long and stride.step >= min(self.unit, LONGEST_STEP):
            steps = self._steps(stride, region, self._keys[-PILOTS:])
            reading = long_steps.read(steps, self.unit, planned=planned)
            # A step that changes nothing may only be too short.
            found.append((1.0 if reading.is_flat else reading.bar, stride))
            stride, is_long = stride._replace(step=stride.step / 2), reading.is_long
        return min(found, key=lambda pair: pair[0])

    def _steps(self, stride: Stride, region: Flags | None, keys: np.ndarray) -> long_steps.Steps:
        reach = stride.step * stride.sizes * (region is None or region)
        return self.kernel.steps(
            self.at, self.number, reach, is_aligned=stride.is_aligned, keys=keys
        )
