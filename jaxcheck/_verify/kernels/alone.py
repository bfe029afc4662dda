"""Is a closed kernel's rule its derivative, on the inputs and the cotangent that it really gets?

Along the gradient's own signs the slope adds up and the rounding does not, so a wrong factor shows
to a fraction of a percent. An error at right angles to the gradient shows along random signs.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._evaluate.lone_kernel import At, LoneKernel
from jaxcheck._jaxpr.cut import Calls, Site
from jaxcheck._jaxpr.precision import epsilon, float_info
from jaxcheck._numerics import long_steps
from jaxcheck._numerics.arrays import Flags, finite, typical
from jaxcheck._numerics.budget import limits
from jaxcheck._numerics.decide import UNCERTAINTY_NARROW, Rank
from jaxcheck._numerics.long_steps import Reading

# Steps are shares of each element's size, from this one down by halves.
LONGEST_STEP = 0.25
# Directions that choose a step, that test along the gradient or a part of it, and at random.
PILOTS, FEW, MANY = 8, 16, 64
# A zero gradient must leave the outputs as they are over a step as long as this.
VERY_LONG_STEP = 31.0
# Next to a fault, a gap of this share of its error bar is taken for a part of it.
SUSPICIOUS = 0.65
# A fault in more than this share of an axis is not confined along it.
WIDEST_EXTENT = 0.75


class Fault(enum.Enum):
    NONE, SLOPE, NOT_LINEAR, UNDERFLOW = range(4)


@dataclasses.dataclass(frozen=True)
class KernelFinding:
    """What long steps showed of the gradient of one input of one kernel.

    Attributes:
        number: Which of the site's moving inputs it is.
        shape: Of that input, after an axis over the calls.
        share: The largest gap, as a share of the slope that it was measured on.
        bars: The same for the error bars, along the gradient and along random directions.
        ratio: The constant by which the gradient is the true one times, or NaN.
        extent: For the axes along which a fault is confined, the positions that it is in.
        is_zero_there: Whether the gradient is zero in all of those.
    """

    site: Site
    number: int
    shape: tuple[int, ...]
    rank: Rank
    fault: Fault
    share: float
    bars: tuple[float, float]
    ratio: float = np.nan
    extent: tuple[tuple[int, range], ...] = ()
    is_zero_there: bool = False


class _Test(NamedTuple):
    is_aligned: bool
    sizes: Any
    step: float


def judged(
    kernel: LoneKernel, site: Site, calls: Calls, rng: np.random.Generator
) -> Iterator[KernelFinding]:
    """A finding for each input that a derivative flows into."""
    inputs, count = kernel.inputs(calls), len(calls.inputs[0])
    peaks = np.max([np.abs(x).reshape(count, -1).max(1, initial=0) for x in calls.cotangents], 0)
    # A power of two changes no digit, and keeps the cotangent clear of underflow.
    factors = np.exp2(-np.round(np.log2(np.where(peaks > 0, peaks, 1), dtype=float)))

    def at(factors: Any) -> At:
        return kernel.at(inputs, [(x.T * factors).T for x in calls.cotangents])

    scaled = kernel.with_roundings(at(factors), rng)
    others = [(x, at(factors * x)) for x in (1 / factors, np.full(count, -0.5))]
    for number in np.flatnonzero(site.sources).tolist():
        finding = _Input(kernel, site, scaled, number, rng).finding()
        for times, other in others if finding.rank != Rank.WRONG else ():
            finding = _at_another_size(finding, scaled, other, times)
        yield finding


def _at_another_size(finding: KernelFinding, scaled: At, other: At, times: Any) -> KernelFinding:
    """The gradient must scale with the cotangent, above all to the size that it really has."""
    dtype, unit = scaled.gradients[finding.number].dtype, epsilon(finding.site.dtype)
    expected, actual = (np.asarray(x.gradients[finding.number], float) for x in (scaled, other))
    share = float(np.linalg.norm(finite((actual.T / times).T - expected)))
    share /= float(np.linalg.norm(finite(expected))) or share or 1
    smallest = float(max(float_info(x).tiny for x in (dtype, finding.site.dtype)))
    sizes = [typical(np.asarray(x, float).reshape(1, -1))[0] for x in other.cotangents]
    sizes.append(typical((expected.T * times).reshape(1, -1))[0])
    may_underflow = np.min(times) > 0 and min(sizes) < smallest
    if share > limits(unit).native and may_underflow:
        return dataclasses.replace(finding, rank=Rank.IMPRECISE, fault=Fault.UNDERFLOW, share=share)
    if share > finding.bars[1] + 2 * unit and not may_underflow:
        return dataclasses.replace(finding, rank=Rank.WRONG, fault=Fault.NOT_LINEAR, share=share)
    return finding


class _Input:
    def __init__(
        self, kernel: LoneKernel, site: Site, at: At, number: int, rng: np.random.Generator
    ) -> None:
        self._site, self._number, self._unit = site, number, epsilon(site.dtype)
        self._coarsest = limits(self._unit).native
        self._steps = functools.partial(kernel.steps, at, number)
        self._values = np.asarray(at.inputs[site.moving[number]], np.float32)
        self._gradient = np.asarray(at.gradients[number], np.float32)
        self._keys = rng.integers(2**32, size=MANY, dtype=np.uint32)

    def finding(self) -> KernelFinding:
        tests = [self._chosen(is_aligned=True), self._chosen(is_aligned=False)]
        along, across = self._read(tests[0]), self._read(tests[1], count=MANY)
        if across.is_flat:
            along = across = self._read(tests[1]._replace(step=VERY_LONG_STEP), count=PILOTS)
            along = across = along if along.is_flat else Reading(0.0, np.inf, 1.0, is_long=True)
        is_resolved = along.bar <= UNCERTAINTY_NARROW and across.bar <= self._coarsest
        finding = KernelFinding(
            self._site,
            self._number,
            self._values.shape,
            Rank.PASS if is_resolved else Rank.INCONCLUSIVE,
            Fault.NONE,
            np.fmax(along.gap, across.gap),
            (along.bar, across.bar),
        )
        gaps = [x.gap for x in (along, across) if x.is_wrong]
        suspects = (x for x in self._edges() if any(self._read(y, x).is_wrong for y in tests))
        region = None if gaps else next(suspects, None)
        if not gaps and region is None:
            return finding
        share = max(gaps or [self._read(test, region).gap for test in tests])
        finding = dataclasses.replace(finding, rank=Rank.WRONG, fault=Fault.SLOPE, share=share)
        return self._described(finding, tests, along.ratio if along.is_wrong else np.nan)

    def _read(
        self, test: _Test, region: Flags | None = None, count: int = FEW, factor: float = 1.0
    ) -> Reading:
        reading = self._once(test, region, count, factor)
        # The step was chosen for the whole, and may be too long for a part to show anything.
        if region is not None and reading.is_long and reading.gap <= reading.bar > self._coarsest:
            return self._once(self._shortened(test, region)[1], region, count, factor)
        return reading

    def _once(self, test: _Test, region: Flags | None, count: int, factor: float) -> Reading:
        reach = test.step * test.sizes * (region is None or region)
        steps = self._steps(reach, is_aligned=test.is_aligned, keys=self._keys[:count])
        return long_steps.read(steps, self._unit, factor)

    def _chosen(self, *, is_aligned: bool) -> _Test:
        """The step with the smallest error bar. The gap has no say in it."""
        sizes = np.abs(finite(self._values))
        usual = np.float32(typical(sizes.reshape(1, -1))[0]) * np.isfinite(self._values)
        found: list[tuple[float, _Test]] = []
        # First move small elements as far as typical ones, and if that is too far, by their size.
        for scale in (np.maximum(sizes, usual), np.where(sizes > 0, sizes, usual)):
            found.append(self._shortened(_Test(is_aligned, scale, LONGEST_STEP), None))
            if found[-1][0] <= UNCERTAINTY_NARROW:
                break
        return min(found, key=lambda pair: pair[0])[1]

    def _shortened(self, test: _Test, region: Flags | None) -> tuple[float, _Test]:
        """The smallest error bar that halving the step gives, and the test that has it."""
        found, is_long = [], True
        sizes, planned = test.sizes * (region is None or region), FEW if test.is_aligned else MANY
        while is_long and test.step >= min(self._unit, LONGEST_STEP):
            keys = self._keys[-PILOTS:]
            steps = self._steps(test.step * sizes, is_aligned=test.is_aligned, keys=keys)
            reading = long_steps.read(steps, self._unit, planned=planned)
            found.append((reading.bar, test))
            test, is_long = test._replace(step=test.step / 2), reading.is_long
        return min(found, key=lambda pair: pair[0])

    def _edges(self) -> Iterator[Flags]:
        """Parts that the whole may drown: the zeros of the gradient, and the end of each axis."""
        if (zeros := self._gradient == 0).any() and not zeros.all():
            yield zeros
        for axis, length in enumerate(self._values.shape):
            if length > 1:
                yield self._slab(axis, range(length - 1, length))

    def _slab(self, axis: int, positions: range) -> Flags:
        shape = self._values.shape
        is_in = np.isin(np.arange(shape[axis]), positions)
        return is_in.reshape(-1, *[1] * (len(shape) - axis - 1))

    def _described(self, finding: KernelFinding, tests: list[_Test], ratio: float) -> KernelFinding:
        """With the constant that the gradient is off by, or else the place of the fault."""

        def fits(region: Flags | None, factor: float = 1.0) -> bool:
            readings = (self._read(test, region, MANY, factor) for test in tests)
            return all(np.isfinite(x.bar) and not x.is_wrong for x in readings)

        runs = ((axis, self._extent(tests, axis)) for axis in range(self._values.ndim))
        if extent := tuple((n, run) for n, run in runs if run and fits(~self._slab(n, run))):
            region = functools.reduce(np.logical_and, (self._slab(*x) for x in extent))
            is_zero = not (self._gradient * region).any()
            return dataclasses.replace(finding, extent=extent, is_zero_there=is_zero)
        if np.isfinite(ratio) and ratio and fits(None, ratio):
            return dataclasses.replace(finding, ratio=ratio)
        return dataclasses.replace(finding, is_zero_there=not self._gradient.any())

    def _extent(self, tests: list[_Test], axis: int) -> range | None:
        """The run of positions along an axis that are off, if some at an end of it are not."""

        @functools.cache
        def excess(start: int, stop: int) -> float:
            readings = (self._read(test, self._slab(axis, range(start, stop))) for test in tests)
            return max(np.nan_to_num(x.gap / x.bar) if x.bar else 0.0 for x in readings)

        def is_off(position: int) -> bool:
            return excess(position, position + 1) > 1

        def last_off(off: int, beyond: int) -> int:
            # A fault that barely shows at one position may be just under its error bar at the next.
            least = np.clip(excess(off, off + 1) / 2, SUSPICIOUS, 1)
            while abs(beyond - off) > 1:
                middle = (off + beyond) // 2
                off, beyond = (
                    (middle, beyond) if excess(middle, middle + 1) > least else (off, middle)
                )
            return off

        length = self._values.shape[axis]
        if length == 1 or all(ends := [is_off(0), is_off(length - 1)]):
            return None
        start, stop = (0, 1) if ends[0] else (length - 1, length) if ends[1] else (0, length)
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = max((start, middle), (middle, stop), key=lambda half: excess(*half))
        if not is_off(start):
            return None
        found = range(last_off(start, -1), last_off(start, length) + 1)
        return found if len(found) <= WIDEST_EXTENT * length else None
