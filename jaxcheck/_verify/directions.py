"""Surveying a leaf along a few random directions, whatever its size."""

import numpy as np

from jaxcheck._evaluate.program import FLOAT64
from jaxcheck._inputs.trees import Floats
from jaxcheck._numerics import richardson
from jaxcheck._numerics.arrays import largest
from jaxcheck._numerics.draws import Purpose, random_direction
from jaxcheck._numerics.richardson import Flags
from jaxcheck._verify import differences, refine, tolerances
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.differences import Recipe, Slopes
from jaxcheck._verify.problem import Site
from jaxcheck._verify.refine import BLUNT_STEP

# Another leaf's step will do if it shows a fault of this share in one typical element, as far as
# any single step can, and if the one-sided slopes differ by no more than the usual share.
ONE_ELEMENT, SHARPEST_STEP, USUAL_GAP = 1e-3, 5e-7, 1e-2
# Wrong leaves get their full due, about this many evaluations each, until this time is spent.
FAULT_EVALUATIONS, FAULT_SECONDS = 150, 20.0


def drawn(site: Site, leaf: int) -> list[Floats]:
    rng, size = site.rng(Purpose.DIRECTION, leaf), site.program.leaves[leaf].coordinates
    return [random_direction(rng, size) for _ in range(site.direction_count)]


def tolerance(site: Site, survey: Survey) -> Floats:
    """The tolerance of each element, added up along each direction."""
    each, gradient = tolerances.for_leaf(site, survey.leaf), site.wide.gradients[survey.leaf]
    if not np.any(each.absolute):
        return each.relative * survey.spread(gradient)
    # Exact zeros earn no allowance, or those of a large embedding would excuse anything.
    return survey.spread(each.of(gradient) * (gradient != 0))


def real_gaps(site: Site, survey: Survey) -> Flags:
    """Directions with any real gap, even a tolerated one: it may all come from a few elements."""
    is_gap = (survey.gaps > survey.slopes.error) & ~survey.slopes.kink
    if is_gap.any():
        strict = tolerances.FORMULA_RTOL * survey.spread(site.wide.gradients[survey.leaf])
        is_gap &= (survey.gaps > strict + survey.slopes.error) | survey.mismatched
    return is_gap


def survey(site: Site, leaf: int, *, relative: bool) -> Survey:
    """Survey random directions, which move all coordinates alike or `relative` to their sizes."""
    values, directions = site.point.values[leaf], drawn(site, leaf)
    if relative:
        sizes = np.where(np.isfinite(values) & (values != 0), np.abs(values) / site.scales[leaf], 1)
        directions = [direction * sizes for direction in directions]
    lines, count = [differences.along(site, leaf, d) for d in directions], len(directions)
    survey = Survey.of(site, lines, Slopes.unknown(count))
    survey.tolerance = tolerance(site, survey)
    if not _settled_without_pilot(site, survey):
        survey.slopes[:1], survey.recipe = differences.by_pilots(site, lines[0])
        _step_along(site, survey, range(1, count))
        refine.pursue(site, survey)
        if survey.slopes.error[0] < BLUNT_STEP * survey.scale:
            site.lessons.step = survey.recipe.step
            site.lessons.noise = survey.recipe.error * site.scales[leaf]
        if survey.wrong.any():
            survey.recipe = survey.recipe if _has_time_for_a_fault(site) else None
            site.lessons.faults += 1
    return survey


def _has_time_for_a_fault(site: Site) -> bool:
    return site.lessons.faults * FAULT_EVALUATIONS * site.program.seconds < FAULT_SECONDS


def _step_along(site: Site, survey: Survey, rows: range) -> None:
    assert survey.recipe is not None
    for row in rows:
        survey.slopes[row : row + 1] = (
            differences.by_ladder(site, survey.lines[row])
            if site.options.step
            else differences.by_one_step(site, survey.lines[row], survey.recipe)
        )


def _settled_without_pilot(site: Site, survey: Survey) -> bool:
    """Try another leaf's step. In a large model, a ladder for each leaf would be most of the time.

    All leaves move the same outputs, so the noise carries over. Curvature need not, but too much
    of it shows as a mismatch, and the leaf then gets its own pilot.
    """
    lessons, leaf, slopes = site.lessons, survey.leaf, survey.slopes
    is_wide = set(site.program.precision.reference) == {FLOAT64}
    if lessons.step is None or site.options.step or not (site.program.is_large and is_wide):
        return False
    size = site.program.leaves[leaf].coordinates
    share = np.clip(ONE_ELEMENT / size**0.5, SHARPEST_STEP, BLUNT_STEP)
    values = []
    for shortening in (1, differences.WIDE_RATIO):
        error = shortening * lessons.noise / site.scales[leaf]
        gap = USUAL_GAP * largest(survey.analytic) + 4 * error
        survey.recipe = Recipe(lessons.step / shortening, error, gap)
        _step_along(site, survey, range(len(survey.lines)))
        if not real_gaps(site, survey).any():
            is_sharp = slopes.error < share * min(survey.scale, largest(survey.analytic))
            return bool((is_sharp & ~slopes.kink).all())
        values.append(slopes.value.copy())
    if _has_time_for_a_fault(site):
        return False
    # The check has failed already, so a gross gap that both steps show is proof enough.
    slopes.error += richardson.SAFETY * np.abs(values[1] - values[0])
    survey.recipe = None
    return bool(survey.gross.any())
