"""Comparing one leaf's gradient with measured slopes, spending effort only on the suspects."""

import dataclasses

import numpy as np

from jaxcheck import _ladder, _slopes, _tolerance
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._ladder import Flags
from jaxcheck._leaves import Floats
from jaxcheck._program import FLOAT64, Indices
from jaxcheck._site import (
    LADDER_EVALUATIONS,
    PILOTS,
    Purpose,
    Site,
    largest,
    random_direction,
)
from jaxcheck._slopes import Lines, Recipe, Slopes

# Every coordinate gets a ladder if that takes no longer than this, and every suspect likewise.
ALL_LADDERS_SECONDS, ALL_SUSPECTS_SECONDS, LEAST_SECONDS = 0.03, 0.5, 1e-6
# Error bars above these shares of the leaf's largest slope are worth a closer look.
BLUNT_STEP, BLUNT_LADDER = 1e-5, 1e-7
# A closer look that does not shrink an error bar this much is not worth repeating on others.
WORTHWHILE_GAIN, KINK_CLEARED = 4, 100
FIRST_SUSPECTS = 4
# A formula is as noisy as the spread of a few dithered runs, and perhaps this much more.
NOISE_MARGIN = 1.5
# A gap this many times the native gradient's own error is not rounding, so needs no dithering.
BEYOND_ROUNDING = 1e3
# Errors of independent sign add up along a direction like a random walk, to within this factor.
RANDOM_WALK = 3
# Another leaf's step will do if it resolves this share of the slope, and the one-sided slopes
# differ by no more than this share.
BORROWED_STEP, USUAL_GAP = 1e-5, 1e-2
# Wrong leaves get their full due, about this many evaluations each, until this time is spent.
FAULT_EVALUATIONS, FAULT_SECONDS = 150, 20.0
GROSS_GAP = 10


@dataclasses.dataclass
class Survey:
    """A gradient and the measured slopes, on the same lines.

    Attributes:
        recipe: A step that suits the directions. None if there is no time to look any closer.
    """

    lines: list[Lines]
    analytic: Floats
    slopes: Slopes
    tolerance: Floats
    slack: Floats
    recipe: Recipe | None = None

    @property
    def gaps(self) -> Floats:
        return np.abs(self.analytic - self.slopes.value)

    @property
    def allowed(self) -> Floats:
        return np.maximum(self.tolerance, self.slack) + self.slopes.error

    @property
    def mismatched(self) -> Flags:
        return (self.gaps > self.allowed) & ~self.slopes.kink

    @property
    def doubtful(self) -> Flags:
        """Lines where the gradient may be right after all, whatever the best estimate says."""
        margin = self.tolerance + self.slopes.rival_error
        fits_rival = np.abs(self.analytic - self.slopes.rival) <= margin
        return fits_rival | (self.gaps <= self.allowed + self.slopes.doubt)

    @property
    def wrong(self) -> Flags:
        return self.mismatched & ~self.doubtful

    @property
    def scale(self) -> float:
        """The largest slope that stands clear of its error bar."""
        value, error = self.slopes.value, self.slopes.error
        return largest(value[np.abs(value) > error])

    @property
    def by_coordinate(self) -> bool:
        return self.lines[0].direction is None

    def along(self, gradient: Floats) -> Floats:
        """The slopes that a gradient claims for these lines."""
        return _along(self.lines, gradient)

    def spread(self, errors: Floats) -> Floats:
        """How far errors of these sizes and of random signs may add up along each direction."""
        return RANDOM_WALK * np.array([norm(errors * d) for d in _directions(self.lines)])

    def line(self, row: int) -> Lines:
        return self.lines[row] if len(self.lines) > 1 else self.lines[0][[row]]

    def worst_first(self, among: Flags | None = None) -> Indices:
        rows = np.arange(len(self.analytic)) if among is None else np.flatnonzero(among)
        gaps, mismatched = np.nan_to_num(self.gaps[rows]), self.mismatched[rows]
        return rows[np.lexsort((-gaps, self.slopes.kink[rows], ~mismatched))]


def of_coordinates(site: Site, leaf: int, indices: Indices | None = None) -> Survey:
    """Survey these coordinates of a leaf, or all of them."""
    gradient = site.wide.gradients[leaf]
    lines = _slopes.coordinates(
        site, leaf, np.arange(gradient.size) if indices is None else indices
    )
    analytic = gradient[lines.starts]
    if _affords(site, len(lines), ALL_LADDERS_SECONDS) or len(lines) <= PILOTS or site.options.step:
        slopes = _slopes.by_ladder(site, lines)
    else:
        # Pilots span the steeper half of the leaf, since flat lines say little about steps.
        ranks = np.linspace(len(lines) // 2, len(lines) - 1, PILOTS).astype(int)
        pilots = np.argpartition(np.abs(analytic), ranks)[ranks]
        piloted, recipe = _slopes.by_pilots(site, lines[pilots])
        slopes = _slopes.by_one_step(site, lines, recipe)
        slopes[pilots] = piloted
    survey = Survey([lines], analytic, slopes, np.zeros(len(lines)), np.zeros(len(lines)))
    _pursue(site, survey)
    return survey


def of_directions(site: Site, leaf: int, *, relative: bool) -> Survey:
    """Survey random directions, which move all coordinates alike or `relative` to their sizes."""
    values, rng = site.point.values[leaf], site.rng(Purpose.DIRECTION, leaf)
    directions = [random_direction(rng, values.size) for _ in range(site.direction_count)]
    if relative:
        sizes = np.where(np.isfinite(values) & (values != 0), np.abs(values) / site.scales[leaf], 1)
        directions = [direction * sizes for direction in directions]
    lines, count = [_slopes.along(site, leaf, d) for d in directions], len(directions)
    gradient = site.wide.gradients[leaf]
    survey = Survey(lines, _along(lines, gradient), Slopes.unknown(count), *np.zeros((2, count)))
    tolerance = _tolerance.for_leaf(site, leaf)
    if tolerance.absolute:
        # Exact zeros earn no allowance, or those of a large embedding would excuse anything.
        survey.tolerance = project(survey, tolerance.of(gradient) * (gradient != 0))
    else:
        survey.tolerance = tolerance.relative * survey.spread(gradient)
    if not _settled_without_pilot(site, survey):
        survey.slopes[:1], survey.recipe = _slopes.by_pilots(site, lines[0])
        _step_along(site, survey, range(1, count))
        _pursue(site, survey)
        site.lessons.faults += bool(survey.wrong.any())
        if survey.slopes.error[0] < BLUNT_STEP * survey.scale:
            site.lessons.step = survey.recipe.step
            site.lessons.noise = survey.recipe.error * site.scales[leaf]
    return survey


def _step_along(site: Site, survey: Survey, rows: range) -> None:
    assert survey.recipe is not None
    for row in rows:
        survey.slopes[row : row + 1] = (
            _slopes.by_ladder(site, survey.lines[row])
            if site.options.step
            else _slopes.by_one_step(site, survey.lines[row], survey.recipe)
        )


def _settled_without_pilot(site: Site, survey: Survey) -> bool:
    """Try another leaf's step. In a large model, a ladder for each leaf would be most of the time.

    All leaves move the same outputs, so the noise carries over. Curvature need not, but too much
    of it shows as a mismatch, and the leaf then gets its own pilot.
    """
    lessons, leaf, slopes = site.lessons, survey.lines[0].leaf, survey.slopes
    is_wide = set(site.program.precision.reference) == {FLOAT64}
    if lessons.step is None or site.options.step or not (site.program.is_large and is_wide):
        return False
    error = lessons.noise / site.scales[leaf]
    survey.recipe = Recipe(lessons.step, error, USUAL_GAP * largest(survey.analytic) + 4 * error)
    _step_along(site, survey, range(len(survey.lines)))
    if not survey.mismatched.any():
        is_sharp = slopes.error < BORROWED_STEP * min(survey.scale, largest(survey.analytic))
        return bool((is_sharp & ~slopes.kink).all())
    if lessons.faults * FAULT_EVALUATIONS * site.program.seconds < FAULT_SECONDS:
        return False
    # The check has failed already, so a gross gap that a second step repeats is proof enough.
    row = int(survey.worst_first()[0])
    shorter = dataclasses.replace(survey.recipe, step=lessons.step / _slopes.WIDE_RATIO)
    again = _slopes.by_one_step(site, survey.lines[row], shorter)
    slopes.error += _ladder.SAFETY * abs(again.value[0] - slopes.value[row])
    survey.recipe = None
    return bool(survey.gaps[row] > GROSS_GAP * survey.allowed[row])


def project(survey: Survey, bounds: Floats) -> Floats:
    """Turn bounds on the error of each coordinate into bounds along the survey's lines."""
    if survey.by_coordinate:
        return survey.along(bounds)
    return survey.spread(bounds)


def _along(lines: list[Lines], gradient: Floats) -> Floats:
    if lines[0].direction is None:
        return gradient[lines[0].starts]
    return np.array([gradient @ direction for direction in _directions(lines)])


def _directions(lines: list[Lines]) -> list[Floats]:
    return [line.direction for line in lines if line.direction is not None]


def norm(values: Floats) -> float:
    """The Euclidean norm, without overflow."""
    if 1e-100 < (plain := float(np.linalg.norm(values))) < 1e100:
        return plain
    scale = largest(values)
    return scale * float(np.linalg.norm(values / scale)) if scale else 0.0


def _pursue(site: Site, survey: Survey) -> None:
    """Look closer at suspects, worst first, until one is confirmed or none is left."""
    leaf, slopes = survey.lines[0].leaf, survey.slopes
    tolerance = _tolerance.for_leaf(site, leaf)
    batch, has_slack = FIRST_SUSPECTS, False
    can_sharpen = np.array([True, True, False])  # By depth.
    while True:
        if survey.by_coordinate:
            survey.tolerance = tolerance.of(slopes.value)
        is_final = slopes.depth == Slopes.FULL_LADDER
        if (survey.mismatched & is_final).any() and not has_slack:
            has_slack = True
            _allow_for_rounding(site, survey)
        if (survey.wrong & is_final).any():
            # The rest only sharpen the description of the fault.
            rest = np.flatnonzero(survey.mismatched & (slopes.depth == Slopes.ONE_STEP))
            if not rest.size or not _affords(site, rest.size, ALL_SUSPECTS_SECONDS):
                return
            _deepen(site, survey, rest)
            continue
        unconfirmed_kinks = slopes.kink & (slopes.depth == Slopes.ONE_STEP)
        if not (slopes.kink & is_final).any():
            unconfirmed_kinks = slopes.kink
        suspects = (survey.mismatched | unconfirmed_kinks | np.isinf(slopes.error)) & ~is_final
        if suspects.any():
            rows = survey.worst_first(suspects)
            # The worst go all the way first: one confirmed fault settles the verdict.
            _deepen(site, survey, rows[np.argsort(-slopes.depth[rows], kind="stable")][:batch])
        else:
            limits = np.array([BLUNT_STEP, BLUNT_LADDER, np.inf]) * survey.scale
            blunt = (slopes.error > limits[slopes.depth]) & can_sharpen[slopes.depth] & ~slopes.kink
            if not blunt.any():
                return
            rows = np.flatnonzero(blunt)
            rows = rows[np.argsort(-slopes.error[rows], kind="stable")][:batch]
            depths, before = slopes.depth[rows], slopes.error[rows]
            _deepen(site, survey, rows)
            gained = slopes.error[rows] * WORTHWHILE_GAIN < before
            for depth in np.unique(depths):
                can_sharpen[depth] = gained[depths == depth].any()
        batch *= 2


def _deepen(site: Site, survey: Survey, rows: Indices) -> None:
    """Take each of these lines one depth further."""
    slopes = survey.slopes
    is_laddered = slopes.depth[rows] == Slopes.LADDER
    for full, chosen in ((False, rows[~is_laddered]), (True, rows[is_laddered])):
        groups = [chosen] if len(survey.lines) == 1 else list(chosen[:, None])
        for group in filter(len, groups):
            lines = survey.lines[0][group] if len(survey.lines) == 1 else survey.lines[group[0]]
            measured = _slopes.by_ladder(site, lines, full=full)
            slopes[group] = _reconcile(slopes[group], measured) if full else measured


def _reconcile(usual: Slopes, full: Slopes) -> Slopes:
    """The full ladder's result, except where it rests on extremely short steps alone."""
    is_new_kink = full.kink & ~usual.kink & (usual.error < np.abs(usual.value))
    full[is_new_kink] = usual[is_new_kink]
    full.depth[:] = Slopes.FULL_LADDER
    # A kink is cleared only by a much sharper slope, from steps that stop short of it.
    full.kink |= usual.kink & ~(full.error * KINK_CLEARED < usual.error)
    # Such steps may cast doubt on a clean slope, but are not trusted in its place.
    is_overruled = np.abs(full.rival - usual.value) <= full.rival_error + usual.error
    is_overruled &= np.isfinite(usual.error) & ~usual.kink
    full.error += np.where(is_overruled, np.abs(full.rival - full.value), 0)
    return full


def _allow_for_rounding(site: Site, survey: Survey) -> None:
    """Measure how noisy the formula itself is, unless the mismatch is plainly beyond that."""
    leaf, precision = survey.lines[0].leaf, site.program.precision
    wide = site.wide.gradients[leaf]
    if precision.native != FLOAT64 and precision.formula == FLOAT64:
        rounding = largest(site.native.gradients[leaf] - wide) + epsilon(
            precision.native
        ) * largest(wide)
        if leaf in precision.iterative:  # The native run may have taken other steps altogether.
            rounding = epsilon(precision.native) * largest(wide)
        bounds = project(survey, np.full(wide.size, BEYOND_ROUNDING * rounding))
        if (survey.gaps > bounds)[survey.mismatched].any():
            return
    survey.slack = project(survey, NOISE_MARGIN * site.formula_noise[leaf])


def _affords(site: Site, ladders: int, seconds: float) -> bool:
    return ladders * LADDER_EVALUATIONS * max(site.program.seconds, LEAST_SECONDS) <= seconds
