"""Whether rounding in the user's dtype ruins a gradient whose formula is right."""

import numpy as np

from jaxcheck._evaluate.program import FLOAT64
from jaxcheck._inputs.trees import Floats
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import PerPoint, largest, norm, peak
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.formula import Finding
from jaxcheck._verify.problem import Site
from jaxcheck._verify.tolerances import SINGLE_EPSILON

# Shares of the gradient that rounding may cost. Healthy bfloat16 models lose a few percent.
LIMIT_FULL, LIMIT_FLOAT16, LIMIT_COARSER = 0.01, 0.1, 0.25
# An error is the point's own conditioning, not the code's, if this many roundings of the inputs
# would cause it. The gradient at a minimum is the usual case.
ROUNDINGS_FULL, ROUNDINGS_HALF = 16, 2
# In error bars: a change that is no change, and a gap that no bluntness explains.
FLAT, FAR_OUTSIDE = 1e3, 10


def limit(site: Site) -> float:
    unit = site.program.precision.native_unit
    if unit <= SINGLE_EPSILON:
        share = LIMIT_FULL
    else:
        share = LIMIT_FLOAT16 if unit <= epsilon(np.float16) else LIMIT_COARSER
    return max(share, site.options.rtol or 0)


def ruin(site: Site, leaf: int, native: Floats, among: PerPoint = True) -> PerPoint:
    """The share of a leaf's gradient that `native` gets wrong, or 0 if that is normal."""
    wide, unit = site.wide.gradients[leaf], site.program.precision.native_unit
    is_half = unit > SINGLE_EPSILON
    # In half precision single elements are often far off, when a relu falls on the other side.
    size = norm if is_half else peak
    errors, allowed = native - wide, limit(site) * size(wide)
    is_ruined = among & ~(size(errors) <= allowed)
    if is_ruined.any():
        errors = np.maximum(np.abs(errors) - (site.options.atol or 0), 0)
        if site.program.leaves[leaf].dtype != np.float16:  # There, underflow is a real hazard.
            errors[errors < np.finfo(np.float32).tiny * (unit >= SINGLE_EPSILON)] = 0
        is_ruined &= ~(size(errors) <= allowed)
    if not is_ruined.any():
        return np.zeros(site.point.shape)
    conditioning = site.sensitivity(leaf, unit * (ROUNDINGS_HALF if is_half else ROUNDINGS_FULL))
    is_ruined &= ~(size(np.maximum(errors - conditioning, 0)) <= allowed)
    return np.where(is_ruined, size(errors) / size(wide), 0.0)


def is_step_choice(finding: Finding, share: float) -> bool:
    """Whether the two gradients differ because an adaptive solver chose other steps for each.

    The frozen step sizes come from an error estimate that rounding can dominate. The two runs
    are then different approximations, and their values differ by more than rounding as well.
    """
    site = finding.site
    if not finding.stops or finding.leaf not in site.program.precision.iterative:
        return False
    pairs = zip(site.native.outputs, site.wide.outputs, strict=True)
    rounding = ROUNDINGS_FULL * site.program.precision.native_unit
    return share <= LIMIT_COARSER and any(largest(y - z) > rounding * largest(z) for y, z in pairs)


def native_ruin(site: Site, survey: Survey, is_ok: PerPoint, is_zero: PerPoint) -> PerPoint:
    """The share of the gradient that the user's own run gets wrong, or 0 if that is normal."""
    leaf, errors = survey.leaf, survey.slopes.error
    native, is_telling = site.native.gradients[leaf], np.asarray(is_ok)
    if not is_telling.all():
        # However blunt the differences, the native gradient may lie far outside them.
        is_outside = peak(native - site.wide.gradients[leaf]) > FAR_OUTSIDE * errors.max(-1)
        is_telling = is_telling | (is_outside & ~survey.mismatched.any(-1))
    if np.any(is_zero):
        # A zero has no scale of its own, so it borrows that of the function, unless that is flat.
        scale = site.scales[leaf]
        variation = np.max([site.variation, peak(survey.slopes.variation), site.size], axis=0)
        is_flat = variation < FLAT * peak(errors) * scale
        is_slight = is_flat | (peak(native) * scale <= limit(site) * variation)
        is_telling = is_telling & ~(is_zero & is_slight)
    return ruin(site, leaf, native, is_telling)


def formula_ruin(site: Site, survey: Survey, is_ok: PerPoint, is_zero: PerPoint) -> PerPoint:
    """The same for the wide gradient, whose own rounding was excused when it was judged."""
    is_excused = is_ok & survey.slack.any(-1)
    if site.program.precision.literals != FLOAT64:
        # Rounded constants leave a small residue where the gradient should vanish.
        is_excused &= ~np.asarray(is_zero)
    if not is_excused.any():
        return np.zeros(site.point.shape)
    slopes, has_scale = survey.slopes, survey.scale > 0
    excess = np.where(slopes.kink, 0, np.maximum(survey.gaps - slopes.error - survey.tolerance, 0))
    scale = np.where(has_scale, survey.scale, FAR_OUTSIDE * peak(slopes.error))
    share = np.where(is_excused & (scale > 0), peak(excess) / scale, 0.0)
    return np.where(share > np.where(has_scale, limit(site), 1), share, 0.0)
