"""What a survey of one leaf amounts to, at one point or at each of a stack."""

import numpy as np

from jaxcheck._evaluate.program import FLOAT64
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import PerPoint, peak
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.problem import Site
from jaxcheck._verify.ranks import Rank

# Differences must resolve this share of a leaf's largest slope for agreement to mean anything.
SHARP_WIDE, SHARP_NARROW = 0.01, 0.05
# A zero gradient has no scale of its own. Its error bar must be this small beside the function's
# other variation, or failing that, in absolute terms.
QUIET, FAINT = 1e-3, 1e-10
# A gradient is zero if moving the inputs by this share changes it by as much as it is.
ZERO_NUDGE = 1e-9
# A slope this many times its error bar is small, but not zero.
REAL_SLOPE = 3


def weigh(site: Site, survey: Survey, *, excuse_kinks: bool) -> tuple[PerPoint, PerPoint]:
    """The rank of the verdict, and whether the gradient is zero."""
    leaf, slopes, options = survey.leaf, survey.slopes, site.options
    agrees = ~survey.mismatched.any(-1)
    excused = slopes.kink & excuse_kinks
    error = np.max(slopes.error, axis=-1, where=~excused, initial=0.0)
    is_wide = site.program.precision.reference[leaf] == FLOAT64
    sharp = max(SHARP_WIDE if is_wide else SHARP_NARROW, options.rtol or 0)
    scale = np.maximum(survey.scale, peak(np.where(excused, slopes.error, 0)))
    is_sharp = excused.all(-1) | ((scale > 0) & (error <= sharp * scale + (options.atol or 0)))
    is_null = is_zero = is_blunt = agrees & ~is_sharp
    if is_blunt.any():
        is_null = is_blunt & (error <= (options.atol or -1))
        is_null |= _vanishes(site, survey, is_blunt & ~is_null & _is_quiet(site, survey, error))
        is_zero = is_null & ~(np.abs(slopes.value) > REAL_SLOPE * slopes.error).any(-1)
        # A gradient that has vanished through many layers is zero as far as anyone can measure.
        # That says nothing of a formula, so it is accepted only where nobody wrote one by hand.
        if leaf in site.program.rule_free:
            is_faint = is_blunt & ~is_null & _is_quiet(site, survey, error, FAINT)
            is_null, is_zero = is_null | is_faint, is_zero | is_faint
    accepted = np.where(excused.any(-1), Rank.NONSMOOTH, Rank.PASS)
    refused = np.where(survey.wrong.any(-1), Rank.WRONG, Rank.INCONCLUSIVE)
    return np.where((agrees & is_sharp) | is_null, accepted, refused), is_zero


def _is_quiet(site: Site, survey: Survey, error: PerPoint, share: float = QUIET) -> PerPoint:
    scale = site.scales[survey.leaf]
    variation = np.maximum(site.variation, peak(survey.slopes.variation))
    is_small = (error * scale <= share * variation) | (error * np.maximum(scale, 1) <= share)
    return is_small | (survey.leaf in site.program.unused)


def _vanishes(site: Site, survey: Survey, among: PerPoint) -> PerPoint:
    """Whether the gradient is zero but for rounding, not real and too small to measure."""
    if not among.any():
        return among
    wide = site.wide.gradients[survey.leaf]
    vanishes = (np.abs(survey.analytic) <= survey.slack).all(-1)
    vanishes |= peak(wide) <= peak(site.native.gradients[survey.leaf] - wide)
    if (among & ~vanishes).any():
        nudge = max(ZERO_NUDGE, 4 * epsilon(site.program.precision.formula))
        vanishes |= peak(wide) <= 4 * peak(site.sensitivity(survey.leaf, nudge))
    return among & vanishes
