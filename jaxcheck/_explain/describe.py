"""What a mismatch looks like, for a leaf checked by coordinates or along directions."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._explain import patterns
from jaxcheck._numerics.arrays import Flags, Floats, largest
from jaxcheck._numerics.budget import FORMULA_RTOL
from jaxcheck._render import text
from jaxcheck._verify.comparison import Comparison
from jaxcheck._verify.directions import along_vectors
from jaxcheck._verify.finding import Finding
from jaxcheck._verify.refine import refined

NEGLIGIBLE = 1e-3
_DIFFERS = "differs from the true gradient along random directions."


@dataclasses.dataclass(frozen=True)
class Elements:
    """A leaf's gradient and slopes in the leaf's own shape, in JAX's convention."""

    analytic: NDArray[Any]
    numeric: NDArray[Any]
    allowed: Floats
    wrong: Flags


def gradient_of(finding: Finding) -> Floats:
    """The gradient that the verdict is about, with its axis over the one point."""
    problem = finding.problem
    return (problem.native if finding.shows_native else problem.wide).gradients[finding.leaf]


def claimed(finding: Finding, comparison: Comparison) -> Comparison:
    """The comparison at the one point, with the slopes that this gradient claims."""
    if not finding.shows_native:
        return comparison[0]
    analytic = comparison.directions.along(gradient_of(finding))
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
    if whole is None:
        return uniformly(finding, "") or _in_a_region(finding)
    for other in others if whole.analytic.any() else ():
        is_alike = other is not finding and leaves[other.leaf].shape == leaves[finding.leaf].shape
        twin = elements(other) if is_alike else None
        allowed = whole.allowed + (twin.allowed if twin else 0)
        if twin and patterns.fits(whole.analytic, twin.numeric, whole.numeric, allowed):
            name = leaves[other.leaf].name
            return f"is the one that belongs to {name}: the two seem to be swapped."
    inputs = leaves[finding.leaf].unflatten(finding.problem.points.values[finding.leaf][0])
    return patterns.describe(whole.analytic, whole.numeric, whole.allowed, whole.wrong, inputs)


def uniformly(finding: Finding, otherwise: str = _DIFFERS) -> str:
    """The same from directions alone, which show only a fault that all elements share."""
    assert finding.comparison is not None
    if not gradient_of(finding).any():
        return patterns.ALL_ZEROS
    now = claimed(finding, finding.comparison)
    words = patterns.relation(now.analytic, now.slopes.value, now.budget.total)
    return f"is {words} along every direction tried." if words else otherwise


def _in_a_region(finding: Finding) -> str:
    for words, region in _regions(finding):
        if region.any() and not region.all() and _holds_elsewhere(finding, region):
            return f"is wrong only {words}."
    return _DIFFERS


def _regions(finding: Finding) -> list[tuple[str, Flags]]:
    """Guesses at the extent of a fault, from the elements that bisection found, smallest first."""
    leaf, found = finding.problem.program.leaves[finding.leaf], finding.elements
    if found is None or not found.wrong.any() or leaf.is_complex:
        return []
    indices = found.directions.starts[found.mismatched]
    positions = np.arange(leaf.coordinates)
    regions = [(f"in {text.count(indices.size, 'element')}", np.isin(positions, indices))]
    for axis, noun in ((-2, "row"), (-1, "column"))[: 2 * (len(leaf.shape) > 1)]:
        stride = leaf.shape[-1] if axis == -2 else 1
        lanes = positions // stride % leaf.shape[axis]
        first = int(lanes[indices].min())
        regions.append((f"in {noun} {first}", lanes == first))
        regions += [
            (f"in the last {n} {noun}s, a ragged tail", lanes >= leaf.shape[axis] - n)
            for n in _tails(leaf.shape[axis], first)
        ]
    if len(leaf.shape) == 1:
        tails = _tails(leaf.coordinates, int(indices.min()))
        regions += [
            (f"in the last {n} elements, a ragged tail", positions >= leaf.coordinates - n)
            for n in tails
        ]
    values = finding.problem.points.values[finding.leaf][0]
    regions.append(("where the input is negative", values < 0))
    return [(words, region) for words, region in regions if region[indices].all()]


def _tails(length: int, first: int) -> list[int]:
    """What would be left over, from `first` or before, after whole blocks of a power of two."""
    tails = {length % 2**power for power in range(1, length.bit_length() - 1)}
    return sorted(tail for tail in tails if tail >= length - first)[:3]


def _holds_elsewhere(finding: Finding, region: Flags) -> bool:
    assert finding.comparison is not None
    vector = finding.comparison.directions.vectors[0] * ~region
    rest = refined(finding.problem, along_vectors(finding.problem, finding.leaf, [vector]))
    now = claimed(finding, rest)
    return bool(now.gaps[0] <= now.budget.total[0] < np.inf and not now.on_kink[0])
