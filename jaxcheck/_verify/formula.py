"""From surveys to a verdict for one leaf."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import FLOAT64
from jaxcheck._inputs.trees import Floats, Leaf
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import largest
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._report import Verdict
from jaxcheck._verify import bisection, differences, directions, refine, weighing
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.lines import Lines
from jaxcheck._verify.problem import AnySite, Site
from jaxcheck._verify.ranks import VERDICTS

# Nearby points lie this share of each coordinate away: clear of a kink, yet in the same regime.
NEARBY, NEARBY_ROUNDINGS, FARTHEST = 1e-3, 3e4, 0.2
MOST_TIES = 32
# A gradient that is off by the same factor in every direction, to this share, needs no bisection.
UNIFORM = 1e-2


@dataclasses.dataclass(frozen=True)
class Finding:
    """What was learned about one leaf.

    Attributes:
        site: Where it was learned; for a fault beside a kink, a nearby point.
        elements: Single coordinates that were examined: all of them, or those bisection found.
        is_zero: Whether the gradient vanishes, so that relative errors mean nothing.
        shows_native: Whether the verdict is about the native gradient, not the wide one.
        stops: The calls of `stop_gradient` that were frozen to reach the verdict.
    """

    leaf: int
    verdict: Verdict
    site: Site
    survey: Survey | None = None
    elements: Survey | None = None
    is_zero: bool = False
    shows_native: bool = False
    stops: frozenset[Place] = frozenset()
    explanation: str = ""

    def ruled(self, verdict: Verdict, explanation: str = "", **changes: Any) -> "Finding":
        return dataclasses.replace(self, verdict=verdict, explanation=explanation, **changes)

    def worst_line(self) -> tuple[Survey, int]:
        """The survey and the row that best show a mismatch."""
        has_element = self.elements is not None and self.elements.wrong.any()
        survey = self.elements if has_element else self.survey
        assert survey is not None
        return survey, int(survey.worst_first(survey.wrong if survey.wrong.any() else None)[0])


def judge_formula(site: Site, leaf: int) -> Finding:
    """Is the wide gradient of this leaf the derivative of the function?"""
    finding = _judge_here(site, leaf, excuse_kinks=True)
    if finding.verdict == Verdict.WRONG and _is_tied(finding):
        finding = finding.ruled(Verdict.NONSMOOTH)
    if finding.verdict != Verdict.NONSMOOTH:
        return finding
    nearby = [_judge_here(other, leaf, excuse_kinks=False) for other in nearby_sites(site)]
    for other in nearby:
        if other.verdict == Verdict.WRONG:
            return other.ruled(
                Verdict.WRONG, "The point is on a kink, so this was found beside it."
            )
    if nearby and all(other.verdict.ok for other in nearby):
        return finding.ruled(
            Verdict.NONSMOOTH, "is on a kink; its gradient is right on either side."
        )
    return finding.ruled(
        Verdict.INCONCLUSIVE,
        "is on a kink, and nearby points could not be judged either. Try another point.",
    )


def nearby_sites(site: Site) -> list[Site]:
    """Points on opposite sides of this one, or on one side at the edge of the domain."""
    return list(itertools.islice(filter(_is_defined, sites_around(site)), 2))


def sites_around(site: AnySite) -> Iterator[AnySite]:
    unit = max(map(epsilon, site.program.precision.reference))
    distance = min(max(NEARBY, NEARBY_ROUNDINGS * unit), FARTHEST)
    shifts, values = site.shifts(distance), site.point.values
    # Where a kink is at 0 or 1, the function is often defined only on the side between them.
    inward = [
        np.where(x == 0, np.abs(d), -np.sign(x) * np.abs(d))
        for x, d in zip(values, shifts, strict=True)
    ]
    for moves in (shifts, [-shift for shift in shifts], inward):
        moved = [x + move for x, move in zip(values, moves, strict=True)]
        if unit > epsilon(FLOAT64):
            moved = list(map(Leaf.rounded, site.program.leaves, moved))
        yield site.moved(moved)


def _is_defined(site: Site) -> bool:
    try:
        return all(np.isfinite(x).all() for x in (*site.wide.outputs, *site.wide.gradients))
    except Exception:  # The function refuses this point, which we made up.
        return False


def _judge_here(site: Site, leaf: int, *, excuse_kinks: bool) -> Finding:
    if not np.isfinite(site.wide.gradients[leaf]).all():
        return Finding(leaf, Verdict.INCONCLUSIVE, site).ruled(
            Verdict.INCONCLUSIVE,
            "has a gradient that is finite only thanks to rounding. Try another point.",
        )
    if site.methods[leaf] == "coordinates":
        survey = refine.of_coordinates(site, leaf)
        return _weigh(Finding(leaf, Verdict.PASS, site, survey, survey), excuse_kinks)
    for relative in (False, True):
        survey = directions.survey(site, leaf, relative=relative)
        finding = Finding(leaf, Verdict.PASS, site, survey, _trace_to_elements(site, survey))
        finding = _weigh(finding, excuse_kinks)
        if finding.verdict != Verdict.INCONCLUSIVE:
            break
    return finding


def _trace_to_elements(site: Site, survey: Survey) -> Survey | None:
    """Bisect a direction that has a gap, and survey the coordinates that cause it."""
    if survey.recipe is None or not (is_gap := directions.real_gaps(site, survey)).any():
        return None
    excess = survey.analytic / survey.slopes.value - 1
    if site.is_costly and np.ptp(excess) < UNIFORM * np.abs(excess).min():
        steepest = np.argmax(np.abs(site.wide.gradients[survey.leaf]), keepdims=True)
        return refine.of_coordinates(site, survey.leaf, steepest)
    line = survey.line(int(survey.worst_first(is_gap)[0]))
    suits = line is survey.lines[0] or site.is_costly
    recipe = survey.recipe if suits else differences.by_pilots(site, line)[1]
    return refine.of_coordinates(site, survey.leaf, bisection.suspects(site, line, recipe))


def _weigh(finding: Finding, excuse_kinks: bool) -> Finding:
    site, survey = finding.site, finding.survey
    assert survey is not None
    if finding.elements is not None and finding.elements.wrong.any():
        return finding.ruled(Verdict.WRONG)
    rank, is_zero = weighing.weigh(site, survey, excuse_kinks=excuse_kinks)
    if VERDICTS[rank] != Verdict.INCONCLUSIVE:
        return finding.ruled(VERDICTS[rank], is_zero=bool(is_zero))
    is_staircase = np.isfinite(survey.slopes.rival[survey.mismatched]).any()
    return finding.ruled(Verdict.INCONCLUSIVE, _STAIRCASE if is_staircase else _too_blunt(finding))


def _is_tied(finding: Finding) -> bool:
    """Whether slopes fail to add up among equal coordinates, as for the median of a tie.

    No single coordinate shows such a kink, yet the function has no gradient there.
    """
    site, leaf = finding.site, finding.leaf
    survey, row = finding.worst_line()
    if not survey.by_coordinate:
        return False
    values = site.point.values[leaf]
    tied = np.flatnonzero(values == values[survey.lines[0].starts[row]])
    if not 1 < tied.size <= MOST_TIES:
        return False
    single = differences.by_ladder(site, differences.coordinates(site, leaf, tied))
    direction: Floats = np.zeros(values.size)
    direction[tied] = random_weights(site.rng(Purpose.TIES), tied.size) * ~single.kink
    line: Lines = differences.along(site, leaf, direction)
    joint = differences.by_ladder(site, line)
    gap = abs(joint.value[0] - direction[tied] @ single.value)
    margin = joint.error[0] + np.abs(direction[tied]) @ (
        single.error + weighing.SHARP_WIDE * np.abs(single.value)
    )
    return bool(joint.kink[0] or gap > margin)


_STAIRCASE = (
    "has one slope over short steps and another over long ones, like a staircase, and the "
    "gradient follows the long steps. Check the function without its rounding or quantising."
)


def _too_blunt(finding: Finding) -> str:
    site, survey = finding.site, finding.survey
    assert survey is not None
    error = float(np.max(survey.slopes.error))
    if not np.isfinite(error):
        return (
            "could not be measured: the function is not finite around the point. Try another point."
        )
    dtype = site.program.precision.reference[finding.leaf]
    if site.options.step is not None:
        remedy = "Try another step, or leave it to be chosen."
    elif dtype != FLOAT64:
        remedy = f"They were taken in {dtype}; try the function in float64."
    elif error * site.scales[finding.leaf] < 1e3 * epsilon(dtype) * site.size:
        remedy = (
            "Its effect is lost beside the value; check its term alone, or remove a large constant."
        )
    else:
        remedy = (
            "The function is noisy or very rough here; fix its randomness, or try another point."
        )
    slope = largest(survey.analytic)
    return (
        f"cannot be judged: the differences err by {error:.0e} on slopes of {slope:.0e}. {remedy}"
    )
