"""Measuring a leaf's slopes at one point, spending effort only on the suspects."""

import numpy as np

from jaxcheck._evaluate.program import Indices
from jaxcheck._verify import allowances, differences, tolerances
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.differences import Slopes
from jaxcheck._verify.problem import LADDER_EVALUATIONS, PILOTS, Site

# Every coordinate gets a ladder if that takes no longer than this, and every suspect likewise.
ALL_LADDERS_SECONDS, ALL_SUSPECTS_SECONDS, LEAST_SECONDS = 0.03, 0.5, 1e-6
# Error bars above these shares of the leaf's largest slope are worth a closer look.
BLUNT_STEP, BLUNT_LADDER = 1e-5, 1e-7
# A closer look that does not shrink an error bar this much is not worth repeating on others.
WORTHWHILE_GAIN, KINK_CLEARED = 4, 100
FIRST_SUSPECTS = 4


def of_coordinates(site: Site, leaf: int, indices: Indices | None = None) -> Survey:
    """Survey these coordinates of a leaf, or all of them."""
    gradient = site.wide.gradients[leaf]
    lines = differences.coordinates(
        site, leaf, np.arange(gradient.size) if indices is None else indices
    )
    analytic = gradient[lines.starts]
    if _affords(site, len(lines), ALL_LADDERS_SECONDS) or len(lines) <= PILOTS or site.options.step:
        slopes = differences.by_ladder(site, lines)
    else:
        # Pilots span the steeper half of the leaf, since flat lines say little about steps.
        ranks = np.linspace(len(lines) // 2, len(lines) - 1, PILOTS).astype(int)
        pilots = np.argpartition(np.abs(analytic), ranks)[ranks]
        piloted, recipe = differences.by_pilots(site, lines[pilots])
        slopes = differences.by_one_step(site, lines, recipe)
        slopes[pilots] = piloted
    survey = Survey.of(site, [lines], slopes)
    pursue(site, survey)
    return survey


def pursue(site: Site, survey: Survey) -> None:
    """Look closer at suspects, worst first, until one is confirmed or none is left."""
    leaf, slopes = survey.leaf, survey.slopes
    tolerance = tolerances.for_leaf(site, leaf)
    batch, is_weighed = FIRST_SUSPECTS, np.zeros(len(survey.analytic), bool)
    can_sharpen = np.array([True, True, False])  # By depth.
    while True:
        if survey.by_coordinate:
            survey.tolerance = tolerance.of(slopes.value)
        if site.is_costly:  # There a gross gap is not worth a second ladder.
            slopes.depth[survey.gross & (slopes.depth == Slopes.LADDER)] = Slopes.FULL_LADDER
        is_final = slopes.depth == Slopes.FULL_LADDER
        if (survey.mismatched & is_final & ~is_weighed).any():
            is_weighed = is_final
            allowances.allow_for_rounding(site, survey)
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
            measured = differences.by_ladder(site, lines, full=full)
            slopes[group] = reconcile(slopes[group], measured) if full else measured


def reconcile(usual: Slopes, full: Slopes) -> Slopes:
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


def _affords(site: Site, ladders: int, seconds: float) -> bool:
    return ladders * LADDER_EVALUATIONS * max(site.program.seconds, LEAST_SECONDS) <= seconds
