"""What a mismatch looks like, for a leaf surveyed by coordinates or along directions."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._explain import patterns
from jaxcheck._inputs.trees import Floats
from jaxcheck._numerics.arrays import largest, norm
from jaxcheck._numerics.richardson import Flags
from jaxcheck._render import text
from jaxcheck._verify import comparison, differences, tolerances
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.formula import Finding

NEGLIGIBLE = 1e-3


@dataclasses.dataclass(frozen=True)
class Elements:
    """A leaf's gradient and slopes in the leaf's own shape, in JAX's convention."""

    analytic: NDArray[Any]
    numeric: NDArray[Any]
    allowed: Floats
    wrong: Flags


def gradient_of(finding: Finding) -> Floats:
    """The gradient that the verdict is about."""
    site = finding.site
    return (site.native if finding.shows_native else site.wide).gradients[finding.leaf]


def claimed(finding: Finding, survey: Survey) -> Floats:
    """The slopes that this gradient claims for a survey's lines."""
    return survey.along(gradient_of(finding)) if finding.shows_native else survey.analytic


def elements(finding: Finding) -> Elements | None:
    """The whole leaf, if every coordinate was checked."""
    survey = finding.survey
    if survey is None or survey is not finding.elements:
        return None
    leaf, weight = finding.site.program.leaves[finding.leaf], finding.site.weight
    analytic, allowed = gradient_of(finding), np.where(survey.slopes.kink, np.inf, survey.allowed)
    gaps = np.abs(analytic - survey.slopes.value)
    # Beside a gross fault the formula's own noise goes unmeasured, and must not blur the pattern.
    noise = min(NEGLIGIBLE * largest(gaps), tolerances.automatic_rtol(finding.site) * survey.scale)
    allowed = np.maximum(allowed, noise)
    wrong = gaps > allowed
    return Elements(
        leaf.unflatten_gradient(analytic / weight),
        leaf.unflatten_gradient(survey.slopes.value / weight),
        allowed.reshape(*leaf.shape, -1).sum(-1) / abs(weight),
        np.asarray(wrong.reshape(*leaf.shape, -1).any(-1)),
    )


def pattern(finding: Finding, others: list[Finding]) -> str:
    """A sentence, less its subject, on how a leaf's gradient differs from the truth."""
    site = finding.site
    leaf = site.program.leaves[finding.leaf]
    whole = elements(finding)
    if whole is None:
        return _along_directions(finding)
    twins = (
        other
        for other in others
        if other is not finding and site.program.leaves[other.leaf].shape == leaf.shape
    )
    for other in twins if whole.analytic.any() else ():
        twin = elements(other)
        if twin and patterns.fits(
            whole.analytic, twin.numeric, whole.numeric, whole.allowed + twin.allowed
        ):
            name = site.program.leaves[other.leaf].name
            return f"has the gradient that belongs to {name}: the two seem to be swapped."
    inputs = leaf.unflatten(site.point.values[finding.leaf])
    return patterns.describe(whole.analytic, whole.numeric, whole.allowed, whole.wrong, inputs)


def _along_directions(finding: Finding) -> str:
    survey, gradient = finding.survey, gradient_of(finding)
    assert survey is not None
    if not gradient.any():
        return "has a gradient of all zeros, but the function depends on it."
    analytic = claimed(finding, survey)
    if words := patterns.relation(analytic, survey.slopes.value, survey.allowed):
        return f"is {words} along every direction tried."
    for words, region in _regions(finding):
        if region.any() and not region.all() and _holds_elsewhere(finding, region):
            return f"is wrong only {words}."
    return "differs from the true gradient along random directions."


def _regions(finding: Finding) -> list[tuple[str, Flags]]:
    """Guesses at the extent of a fault, from the elements that bisection found, smallest first."""
    leaf, found = finding.site.program.leaves[finding.leaf], finding.elements
    if found is None or not found.wrong.any() or leaf.is_complex:
        return []
    indices = found.lines[0].starts[found.wrong]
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
    regions.append(("where the input is negative", finding.site.point.values[finding.leaf] < 0))
    return [(words, region) for words, region in regions if region[indices].all()]


def _tails(length: int, first: int) -> list[int]:
    """What would be left over, from `first` or before, after whole blocks of a power of two."""
    tails = {length % 2**power for power in range(1, length.bit_length() - 1)}
    return sorted(tail for tail in tails if tail >= length - first)[:3]


def _holds_elsewhere(finding: Finding, region: Flags) -> bool:
    site, survey = finding.site, finding.survey
    assert survey is not None and survey.lines[0].direction is not None
    direction, gradient = survey.lines[0].direction * ~region, gradient_of(finding)
    slopes = differences.by_ladder(site, differences.along(site, finding.leaf, direction))
    tolerance = comparison.RANDOM_WALK * norm(
        tolerances.for_leaf(site, finding.leaf).of(gradient) * direction
    )
    return bool(abs(gradient @ direction - slopes.value[0]) <= tolerance + slopes.error[0] < np.inf)
