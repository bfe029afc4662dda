"""What a mismatch looks like, for a leaf checked by coordinates or along directions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate import reductions
from jaxcheck._explain import patterns
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._numerics.arrays import Flags, Floats, Indices, largest
from jaxcheck._numerics.budget import FORMULA_RTOL
from jaxcheck._render import text
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import along_vectors
from jaxcheck._verify.measure.finding import Finding
from jaxcheck._verify.measure.refine import refined
from jaxcheck._verify.problem import gradient_size

# Says which of some flat positions in a leaf it holds.
Region = Callable[[Indices], Flags]

NEGLIGIBLE = 1e-3
# Only a gradient that is off by this share is searched for among the other leaves.
GROSS = 0.1
_DIFFERS = "differs from the true gradient along random directions."


@dataclasses.dataclass(frozen=True)
class Elements:
    """A leaf's gradient and slopes in the leaf's own shape, in JAX's convention."""

    analytic: NDArray[Any]
    numeric: NDArray[Any]
    allowed: Floats
    wrong: Flags


def gradients_of(finding: Finding) -> Coordinates:
    """The run that the verdict is about."""
    problem = finding.problem
    return (problem.native if finding.shows_native else problem.wide).gradients


def claimed(finding: Finding, comparison: Comparison) -> Comparison:
    """The comparison at the one point, with the slopes that this gradient claims."""
    if not finding.shows_native:
        return comparison[0]
    analytic = comparison.directions.read(gradients_of(finding))
    return dataclasses.replace(comparison, analytic=analytic)[0]


def elements(finding: Finding) -> Elements | None:
    """The whole leaf, if every coordinate was checked."""
    if finding.comparison is None or not finding.comparison.by_coordinate:
        return None
    leaf, weight = finding.problem.program.leaves[finding.leaf], finding.problem.weight
    now = claimed(finding, finding.comparison)
    # Beside a gross fault the formula's own noise goes unmeasured, and must not blur the pattern.
    noise = min(NEGLIGIBLE * largest(now.gaps), FORMULA_RTOL * now.slopes.scale)
    is_unknown = (now.slopes.kink > 0) & ~now.budget.is_measured & ~now.on_kink
    allowed = np.where(is_unknown, np.inf, np.maximum(now.budget.total, noise))
    return Elements(
        leaf.unflatten_gradient(now.analytic / weight),
        leaf.unflatten_gradient(now.slopes.value / weight),
        allowed.reshape(*leaf.shape, -1).sum(-1) / abs(weight),
        np.asarray(((now.gaps > allowed) | now.wrong).reshape(*leaf.shape, -1).any(-1)),
    )


def pattern(finding: Finding, others: list[Finding]) -> str:
    """A sentence, less its subject, on how a leaf's gradient differs from the truth."""
    leaves, whole = finding.problem.program.leaves, elements(finding)
    if other := twin(finding, others):
        return f"is the one that belongs to {leaves[other.leaf].name}: the two seem to be swapped."
    if whole is None:
        return _from_samples(finding)
    inputs = leaves[finding.leaf].unflatten(finding.problem.points.values[finding.leaf][0])
    return patterns.describe(whole.analytic, whole.numeric, whole.allowed, whole.wrong, inputs)


def factor(finding: Finding) -> float:
    """The constant by which the leaf's gradient is the true one times, or NaN."""
    if finding.comparison is None:
        return np.nan
    now = claimed(finding, finding.comparison)
    # The gradient's own share of the budget has grown with it, and says nothing of the slopes.
    grown = max(1, largest(now.analytic) / (float(now.slopes.scale) or np.inf))
    allowed = now.budget.total - now.budget.of_gradient * (1 - 1 / grown)
    return patterns.factor(now.analytic, now.slopes.value, allowed)


def twin(finding: Finding, others: list[Finding]) -> Finding | None:
    """Another wrong leaf, whose true gradient this one has."""
    problem, now = finding.problem, finding.comparison
    if now is None or not largest(now.gaps) > GROSS * largest(now.slopes.value):
        return None
    leaves, size = problem.program.leaves, gradient_size(problem, finding.leaf)
    is_open = size.norm[0] and (now.analytic.size == 1 or np.isnan(factor(finding)))
    for other in others if is_open else ():
        is_alike = other is not finding and leaves[other.leaf].shape == leaves[finding.leaf].shape
        is_alike = is_alike and other.comparison is not None and _is_near(size, other)
        # Of a gradient that is not stored, elements can be had, but not another leaf's directions.
        is_sampled = problem.points.reading and other.lead and other.elements
        known = dataclasses.replace(other, comparison=other.elements) if is_sampled else other
        if is_alike and closes_gap(known, gradients_of(finding), finding.leaf):
            return other
    return None


def closes_gap(
    finding: Finding, gradients: Coordinates, leaf: int | None = None, factor: float = 1
) -> bool:
    """Whether a multiple of another gradient, or another leaf's, would be right for this leaf."""
    assert finding.comparison is not None
    now, other = finding.comparison, factor * finding.comparison.directions.read(gradients, leaf)
    allowed = now.budget.total + patterns.FIT * now.gaps
    return bool(now.mismatched.any() and (np.abs(other - now.slopes.value) <= allowed).all())


def _is_near(size: reductions.Size, finding: Finding) -> bool:
    """Whether the leaf's true gradient may have this size, as far as that is known for free."""
    return finding.lead is None or np.allclose(finding.lead.size[:2], size[:2], 2 * patterns.FIT, 0)


def uniformly(finding: Finding, otherwise: str = _DIFFERS) -> str:
    """The same from directions alone, which show only a fault that all elements share."""
    assert finding.comparison is not None
    size = reductions.size(gradients_of(finding), finding.leaf)
    if size.is_finite[0] and not size.peak[0]:
        return patterns.ALL_ZEROS
    now = claimed(finding, finding.comparison)
    if finding.lead and not now.mismatched.all():
        return otherwise
    words = patterns.relation(now.analytic, now.slopes.value, now.budget.total)
    return f"is {words} along every direction tried." if words else otherwise


def _from_samples(finding: Finding) -> str:
    """The same for a leaf that was checked along directions, and in a few of its elements."""
    assert finding.comparison is not None
    found, lead = finding.elements, finding.lead
    leaf = finding.problem.program.leaves[finding.leaf]
    if found is None or not found.wrong.any() or leaf.is_complex:
        return uniformly(finding)
    indices = found.directions.starts[found.mismatched]
    listed = f"in {text.count(indices.size, 'element')}"
    # The first pass bore out the rule-free gradient, and that differs nowhere else.
    if lead and lead.number[0] == indices.size and finding.resolution is not None:
        return f"is wrong only {listed}."
    if words := uniformly(finding, ""):
        return words
    regions: list[tuple[str, Region]] = [(listed, lambda positions: np.isin(positions, indices))]
    # Rounded constants can make outliers of right elements too.
    fewest = lead.number[0] if lead and lead.is_suspect.all() else 1
    known = np.union1d(indices, lead.indices[lead.is_suspect]) if lead else indices
    # To confirm a region takes whole gradients on the host, which a large model is spared.
    regions = [] if finding.problem.points.reading else regions + _regions(finding, known)
    for words, holds in regions:
        region = holds(np.arange(leaf.coordinates)) if holds(known).all() else np.zeros(1, bool)
        if fewest <= region.sum() < leaf.coordinates and _holds_elsewhere(finding, region):
            return f"is wrong only {words}."
    return _DIFFERS if finding.comparison.mismatched.any() else f"is wrong {listed} at least."


def _regions(finding: Finding, indices: Indices) -> list[tuple[str, Region]]:
    """Guesses at the extent of a fault, from some of its elements, smallest first."""
    leaf, values = finding.problem.program.leaves[finding.leaf], finding.problem.points.values
    regions: list[tuple[str, Region]] = []

    def lanes(stride: int, length: int, start: int, stop: int) -> Region:
        return lambda positions: np.isin(positions // stride % length, range(start, stop))

    axes = {0: [], 1: [(-1, "element")]}.get(len(leaf.shape), [(-2, "row"), (-1, "column")])
    for axis, noun in axes:
        stride, length = leaf.shape[-1] if axis == -2 else 1, leaf.shape[axis]
        first = int((indices // stride % length).min())
        if len(axes) > 1:
            regions.append((f"in {noun} {first}", lanes(stride, length, first, first + 1)))
        regions += [
            (f"in the last {n} {noun}s, a ragged tail", lanes(stride, length, length - n, length))
            for n in _tails(length, first)
        ]
    if not (reductions.picked(values, finding.leaf, indices[None]) < 0).all():
        return regions
    negative = "where the input is negative"
    return [*regions, (negative, lambda positions: values[finding.leaf][0, positions] < 0)]


def _tails(length: int, first: int) -> list[int]:
    """What would be left over, from `first` or before, after whole blocks of a power of two."""
    tails = {length % 2**power for power in range(1, length.bit_length() - 1)}
    ragged = (tail for tail in tails if patterns.is_ragged(length - tail, length))
    return sorted(tail for tail in ragged if tail >= length - first)[:3]


def _holds_elsewhere(finding: Finding, region: Flags) -> bool:
    assert finding.comparison is not None
    # Use the worst direction, since another may have shown no gap even with the region in.
    worst = finding.comparison[0].worst_first()[0]
    vector = finding.comparison.directions.vectors[worst] * ~region
    rest = refined(finding.problem, along_vectors(finding.problem, finding.leaf, [vector]))
    now = claimed(finding, rest)
    return bool(now.gaps[0] <= now.budget.total[0] < np.inf and not now.on_kink[0])
