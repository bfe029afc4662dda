"""From surveys to a verdict for one leaf."""

import dataclasses
from typing import Any

import numpy as np

from jaxcheck import _bisect, _slopes, _survey, _tolerance
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._leaves import Floats
from jaxcheck._program import FLOAT64
from jaxcheck._report import Verdict
from jaxcheck._site import Purpose, Site, largest, random_weights
from jaxcheck._slopes import Lines
from jaxcheck._survey import Survey

# Differences must resolve this share of a leaf's largest slope for agreement to mean anything.
SHARP_WIDE, SHARP_NARROW = 0.01, 0.05
# A zero gradient has no scale of its own. Its error bar must be this small beside the function's
# other variation, or failing that, in absolute terms.
QUIET, FAINT = 1e-3, 1e-10
# A gradient is zero if moving the inputs by this share changes it by as much as it is.
ZERO_NUDGE = 1e-9
# Nearby points lie this share of each coordinate away: clear of a kink, yet in the same regime.
NEARBY, NEARBY_ROUNDINGS, FARTHEST = 1e-3, 3e4, 0.2
# A slope this many times its error bar is small, but not zero.
REAL_SLOPE = 3
MOST_TIES = 32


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
    unit = max(map(epsilon, site.program.precision.reference))
    distance = min(max(NEARBY, NEARBY_ROUNDINGS * unit), FARTHEST)
    shifts, values = site.shifts(distance), site.point.values
    # Where a kink is at 0 or 1, the function is often defined only on the side between them.
    inward = [
        np.where(x == 0, np.abs(d), -np.sign(x) * np.abs(d))
        for x, d in zip(values, shifts, strict=True)
    ]
    sites: list[Site] = []
    for moves in (shifts, [-shift for shift in shifts], inward):
        moved = [x + move for x, move in zip(values, moves, strict=True)]
        if unit > epsilon(FLOAT64):
            pairs = zip(site.program.leaves, moved, strict=True)
            moved = [leaf.flatten(leaf.cast(x)) for leaf, x in pairs]
        if len(sites) < 2 and _is_defined(other := site.moved(moved)):
            sites.append(other)
    return sites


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
        survey = _survey.of_coordinates(site, leaf)
        return _weigh(Finding(leaf, Verdict.PASS, site, survey, survey), excuse_kinks)
    for relative in (False, True):
        survey = _survey.of_directions(site, leaf, relative=relative)
        finding = Finding(leaf, Verdict.PASS, site, survey, _trace_to_elements(site, survey))
        finding = _weigh(finding, excuse_kinks)
        if finding.verdict != Verdict.INCONCLUSIVE:
            break
    return finding


def _trace_to_elements(site: Site, survey: Survey) -> Survey | None:
    """Bisect any real gap, even a tolerated one: it may all come from a few elements."""
    leaf = survey.lines[0].leaf
    if survey.recipe is None:
        return None
    is_gap = (survey.gaps > survey.slopes.error) & ~survey.slopes.kink
    if is_gap.any():
        strict = _tolerance.FORMULA_RTOL * survey.spread(site.wide.gradients[leaf])
        is_gap &= (survey.gaps > strict + survey.slopes.error) | survey.mismatched
    if not is_gap.any():
        return None
    line = survey.line(int(survey.worst_first(is_gap)[0]))
    suits = line is survey.lines[0] or site.is_costly
    recipe = survey.recipe if suits else _slopes.by_pilots(site, line)[1]
    return _survey.of_coordinates(site, leaf, _bisect.suspects(site, line, recipe))


def _weigh(finding: Finding, excuse_kinks: bool) -> Finding:
    site, survey = finding.site, finding.survey
    assert survey is not None
    if survey.wrong.any() or (finding.elements is not None and finding.elements.wrong.any()):
        return finding.ruled(Verdict.WRONG)
    if survey.mismatched.any():
        is_staircase = np.isfinite(survey.slopes.rival[survey.mismatched]).any()
        return finding.ruled(
            Verdict.INCONCLUSIVE, _STAIRCASE if is_staircase else _too_blunt(finding)
        )
    slopes = survey.slopes
    excused = slopes.kink & excuse_kinks
    verdict = Verdict.NONSMOOTH if excused.any() else Verdict.PASS
    error = float(np.max(slopes.error[~excused], initial=0.0))
    is_wide = site.program.precision.reference[finding.leaf] == FLOAT64
    sharp = max(SHARP_WIDE if is_wide else SHARP_NARROW, site.options.rtol or 0)
    scale = max(survey.scale, largest(slopes.error[excused]))
    if excused.all() or (scale > 0 and error <= sharp * scale + (site.options.atol or 0)):
        return finding.ruled(verdict)
    if error <= (site.options.atol or -1) or (_is_quiet(finding, error) and _vanishes(finding)):
        is_real = (np.abs(slopes.value) > REAL_SLOPE * slopes.error).any()
        return finding.ruled(verdict, is_zero=not is_real)
    # A gradient that has vanished through many layers is zero as far as anyone can measure. That
    # says nothing of a formula, so it is accepted only where nobody wrote one by hand.
    if finding.leaf in site.program.rule_free and _is_quiet(finding, error, FAINT):
        return finding.ruled(verdict, is_zero=True)
    return finding.ruled(Verdict.INCONCLUSIVE, _too_blunt(finding))


def _is_quiet(finding: Finding, error: float, share: float = QUIET) -> bool:
    site, scale = finding.site, finding.site.scales[finding.leaf]
    assert finding.survey is not None
    variation = max(site.variation, largest(finding.survey.slopes.variation))
    is_small = error * scale <= share * variation or error * max(scale, 1) <= share
    return is_small or finding.leaf in site.program.unused


def _vanishes(finding: Finding) -> bool:
    """Whether the gradient is zero but for rounding, not real and too small to measure."""
    site, survey = finding.site, finding.survey
    assert survey is not None
    wide = site.wide.gradients[finding.leaf]
    size = largest(wide)
    if (np.abs(survey.analytic) <= survey.slack).all():
        return True
    if size <= largest(site.native.gradients[finding.leaf] - wide):
        return True
    nudge = max(ZERO_NUDGE, 4 * epsilon(site.program.precision.formula))
    return size <= 4 * largest(site.sensitivity(finding.leaf, nudge))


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
    single = _slopes.by_ladder(site, _slopes.coordinates(site, leaf, tied))
    direction: Floats = np.zeros(values.size)
    direction[tied] = random_weights(site.rng(Purpose.TIES), tied.size) * ~single.kink
    line: Lines = _slopes.along(site, leaf, direction)
    joint = _slopes.by_ladder(site, line)
    gap = abs(joint.value[0] - direction[tied] @ single.value)
    margin = joint.error[0] + np.abs(direction[tied]) @ (
        single.error + SHARP_WIDE * np.abs(single.value)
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
