"""Before a mismatch is believed: measuring what rounding could have done to either side of it."""

import numpy as np

from jaxcheck._evaluate.program import FLOAT64
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import PerPoint, peak
from jaxcheck._verify.comparison import PROOF, Survey
from jaxcheck._verify.differences import CLEAR, REACH, Slopes
from jaxcheck._verify.problem import Site
from jaxcheck._verify.tolerances import SINGLE_EPSILON, series_error

# A quantity is as noisy as the spread of a few disturbed runs, and perhaps this much more.
NOISE_MARGIN = 1.5
# A gap this many times the native gradient's own error is not rounding, so needs no dithering;
# unless it is so small that terms of ordinary size may have cancelled in both gradients alike.
BEYOND_ROUNDING, CANCELLED = 1e3, 1e-12
# Where dithering is costly, the native error of each element is taken as a closer guide.
COSTLY_MARGIN = 10
# As a share of a coordinate, the finest detail that the shortest steps can resolve.
UNRESOLVED = 1e-12
# A rounded constant or a shortened series acts like this many roundings of the input.
INPUT_ROUNDINGS = 2
# A step takes the gradient's side if it is nearer to it than this share of the gap.
WITNESS = 0.25


def allow_for_rounding(site: Site, survey: Survey) -> None:
    """Widen the survey's slack, error bars and doubt at the points where it has a mismatch."""
    slopes = survey.slopes
    if site.program.precision.reference[survey.leaf] == FLOAT64:
        _allow_for_spanned_kinks(site, survey)
        if not site.is_costly and _is_open(survey).any():
            _allow_for_absorption(site, survey)
    if (is_open := _is_open(survey) & ~_is_gross(site, survey)).any():
        _add_slack(survey, site.formula_noise[survey.leaf], is_open)
    if site.is_costly:
        return
    precision = site.program.precision
    is_approximate = precision.has_series or precision.rule_literals != FLOAT64
    unit = epsilon(precision.native)
    if is_approximate and unit <= SINGLE_EPSILON and (is_open := _is_open(survey)).any():
        _add_slack(survey, site.roughness(survey.leaf, INPUT_ROUNDINGS * unit), is_open)
    if _is_open(survey).any():
        roughness = survey.project(NOISE_MARGIN * site.roughness(survey.leaf, UNRESOLVED))
        slopes.doubt = np.maximum(slopes.doubt, roughness)


def _is_open(survey: Survey) -> PerPoint:
    return _open_lines(survey).any(-1)


def _open_lines(survey: Survey) -> PerPoint:
    return survey.mismatched & (survey.slopes.depth == Slopes.FULL_LADDER)


def _add_slack(survey: Survey, noise: PerPoint, among: PerPoint) -> None:
    slack = np.where(among[..., None], survey.project(NOISE_MARGIN * noise), 0)
    survey.slack = np.maximum(survey.slack, slack)


def _allow_for_spanned_kinks(site: Site, survey: Survey) -> None:
    """Where short steps are noisy, the best one may span a small kink that they cannot prove.

    So a modest gap joins the error bar if it is barely outside, or if two steps in a row deny it.
    """
    slopes, gaps = survey.slopes, survey.gaps
    is_marginal = gaps <= survey.allowed + (PROOF - 1) * slopes.error
    for line in map(tuple, np.argwhere(_open_lines(survey) & ~survey.gross)):
        ladder, row = slopes.ladder[line], slopes.row[line]
        quotients = (ladder.up[row] - ladder.down[row]) / (2 * ladder.steps[row])
        denies = (np.abs(quotients - survey.analytic[line]) < WITNESS * gaps[line]) & (
            quotients != 0
        )
        # A step of a costly model's sparse ladder stands for two.
        if is_marginal[line] or (denies if site.is_costly else denies[1:] & denies[:-1]).any():
            slopes.error[line] += gaps[line]
        elif survey.leaf in site.program.rule_free and not survey.by_coordinate:
            # A direction crosses many kinks at once, and here no hand-written rule is suspect.
            slopes.doubt[line] = max(slopes.doubt[line], gaps[line])


def _allow_for_absorption(site: Site, survey: Survey) -> None:
    """A change that rounding swallows, in a large term or a large output, looks like no change."""
    slopes = survey.slopes
    is_unclear = np.abs(slopes.value) <= CLEAR * slopes.error
    unit, precision = epsilon(FLOAT64), site.program.precision
    if precision.has_series and survey.leaf in site.program.rule_free:
        unit = series_error(site)  # A series stops at the terms that its own dtype would swallow.
    elif site.program.is_elementwise and not (survey.mismatched & is_unclear).any():
        return
    noise = site.rounding_noise
    noise = np.maximum(0.0 if noise is None else noise, unit * site.size)[..., None]
    hidden = noise / (REACH * np.maximum(slopes.scale, 1))
    is_hidden = _open_lines(survey) & (survey.gaps <= survey.allowed + hidden)
    if site.program.is_elementwise and unit == epsilon(FLOAT64):
        is_hidden &= is_unclear  # The other outputs, however large, hide nothing.
    slopes.error = slopes.error + np.where(is_hidden, hidden, 0)
    slopes.doubt = np.maximum(slopes.doubt, np.where(is_unclear, noise / (REACH * slopes.scale), 0))


def _is_gross(site: Site, survey: Survey) -> PerPoint:
    precision, wide = site.program.precision, site.wide.gradients[survey.leaf]
    if precision.native == FLOAT64 or precision.formula != FLOAT64 or not _is_open(survey).any():
        return np.False_
    if site.is_costly:
        errors = np.abs(site.native.gradients[survey.leaf] - wide)
        # Rounded constants do about what the native run's rounding does, and float64 far less.
        margin = COSTLY_MARGIN if precision.literals != FLOAT64 else 1 / BEYOND_ROUNDING
        if ((survey.gaps > margin * survey.project(errors)) & survey.mismatched).any():
            return np.True_
    rounding = epsilon(precision.native) * peak(wide)
    if survey.leaf not in precision.iterative:  # There the native run may have taken other steps.
        rounding += peak(site.native.gradients[survey.leaf] - wide)
    bounds = survey.project(np.broadcast_to(BEYOND_ROUNDING * rounding[..., None], wide.shape))
    return ((survey.gaps > np.maximum(bounds, CANCELLED)) & survey.mismatched).any(-1)
