"""Is a closed kernel's rule its derivative, on the inputs and the cotangent that it really gets?

Along the gradient's own signs the slope adds up and the rounding does not, so a wrong factor shows
to a fraction of a percent. An error at right angles to the gradient shows along random signs.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._evaluate.lone_kernel import At, LoneKernel
from jaxcheck._jaxpr.cut import Calls, Site
from jaxcheck._jaxpr.precision import epsilon, float_info
from jaxcheck._numerics.arrays import Flags, finite, typical
from jaxcheck._numerics.budget import limits
from jaxcheck._numerics.decide import UNCERTAINTY_NARROW, Rank
from jaxcheck._numerics.long_steps import Reading
from jaxcheck._verify.kernels import apart
from jaxcheck._verify.kernels.probe import MANY, PILOTS, VERY_LONG_STEP, Probe, Stride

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
        apart: The number of elements that `share` is of, if it is not of the whole.
        may_be_jumps: Whether that gap may come from jumps in the outputs.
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
    apart: int = 0
    may_be_jumps: bool = False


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
        finding = _finding(Probe(kernel, site, scaled, number, rng))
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


def _finding(probe: Probe) -> KernelFinding:
    strides = [probe.chosen(is_aligned=x)[1] for x in (True, False)]
    along, across = probe.read(strides[0]), probe.read(strides[1], count=MANY)
    if across.is_flat:
        along = across = probe.read(strides[1]._replace(step=VERY_LONG_STEP), count=PILOTS)
        along = across = along if along.is_flat else Reading(0.0, np.inf, 1.0, is_long=True)
    is_resolved = along.bar <= UNCERTAINTY_NARROW and across.bar <= limits(probe.unit).native
    finding = KernelFinding(
        probe.site,
        probe.number,
        probe.values.shape,
        Rank.PASS if is_resolved else Rank.INCONCLUSIVE,
        Fault.NONE,
        np.fmax(along.gap, across.gap),
        (along.bar, across.bar),
    )
    # The whole may drown a fault at the end of an axis.
    ends = (probe.slab(k, range(n - 1, n)) for k, n in enumerate(finding.shape) if n > 1)
    for region in (None, *ends):
        readings = (along, across) if region is None else (probe.read(x, region) for x in strides)
        if wrong := [(x, y) for x, y in zip(readings, strides, strict=True) if x.is_wrong]:
            finding = dataclasses.replace(finding, share=max(x.gap for x, _ in wrong))
            if all(probe.may_be_jumps(*pair, region) for pair in wrong):
                return dataclasses.replace(finding, rank=Rank.INCONCLUSIVE, may_be_jumps=True)
            finding = dataclasses.replace(finding, rank=Rank.WRONG, fault=Fault.SLOPE)
            return _described(probe, finding, strides, along.ratio if along.is_wrong else np.nan)
    misfit = min(apart.misfits(probe, strides[1]), key=lambda x: x.rank, default=None)
    if misfit is None or misfit.rank >= finding.rank:
        return finding
    return dataclasses.replace(
        finding,
        rank=misfit.rank,
        fault=Fault.SLOPE if misfit.rank == Rank.WRONG else Fault.NONE,
        share=misfit.share,
        extent=_bounds(misfit.part),
        is_zero_there=not probe.gradient[misfit.part].any(),
        apart=int(misfit.part.sum()),
        may_be_jumps=misfit.may_be_jumps,
    )


def _bounds(part: Flags) -> tuple[tuple[int, range], ...]:
    runs = enumerate(range(x.min(), x.max() + 1) for x in np.nonzero(part))
    return tuple((n, run) for n, run in runs if len(run) <= WIDEST_EXTENT * part.shape[n])


def _described(
    probe: Probe, finding: KernelFinding, strides: list[Stride], ratio: float
) -> KernelFinding:
    """With the constant that the gradient is off by, or else the place of the fault."""

    def fits(region: Flags | None, factor: float = 1.0) -> bool:
        readings = (probe.read(stride, region, MANY, factor) for stride in strides)
        return all(np.isfinite(x.bar) and not x.is_wrong for x in readings)

    runs = ((axis, _extent(probe, strides, axis)) for axis in range(probe.values.ndim))
    if extent := tuple((n, run) for n, run in runs if run and fits(~probe.slab(n, run))):
        region = functools.reduce(np.logical_and, (probe.slab(*x) for x in extent))
        is_zero = not (probe.gradient * region).any()
        return dataclasses.replace(finding, extent=extent, is_zero_there=is_zero)
    if np.isfinite(ratio) and ratio and fits(None, ratio):
        return dataclasses.replace(finding, ratio=ratio)
    return dataclasses.replace(finding, is_zero_there=not probe.gradient.any())


def _extent(probe: Probe, strides: list[Stride], axis: int) -> range | None:
    """The run of positions along an axis that are off, if some at an end of it are not."""

    @functools.cache
    def excess(start: int, stop: int) -> float:
        readings = (probe.read(stride, probe.slab(axis, range(start, stop))) for stride in strides)
        return max(np.nan_to_num(x.gap / x.bar) if x.bar else 0.0 for x in readings)

    def is_off(position: int) -> bool:
        return excess(position, position + 1) > 1

    def last_off(off: int, beyond: int) -> int:
        # A fault that barely shows at one position may be just under its error bar at the next.
        least = np.clip(excess(off, off + 1) / 2, SUSPICIOUS, 1)
        while abs(beyond - off) > 1:
            middle = (off + beyond) // 2
            off, beyond = (middle, beyond) if excess(middle, middle + 1) > least else (off, middle)
        return off

    length = probe.values.shape[axis]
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
