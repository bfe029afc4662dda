"""Whether rounding in the user's dtype ruins a gradient whose formula is right."""

import numpy as np

from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._judge import Finding
from jaxcheck._leaves import Floats
from jaxcheck._program import FLOAT64
from jaxcheck._site import Site, largest
from jaxcheck._survey import norm
from jaxcheck._tolerance import SINGLE_EPSILON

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


def ruin(site: Site, leaf: int, native: Floats) -> float:
    """The share of a leaf's gradient that `native` gets wrong, or 0 if that is normal."""
    wide, unit = site.wide.gradients[leaf], site.program.precision.native_unit
    is_half = unit > SINGLE_EPSILON
    # In half precision single elements are often far off, when a relu falls on the other side.
    size = norm if is_half else largest
    errors, allowed = native - wide, limit(site) * size(wide)
    if size(errors) <= allowed and np.isfinite(errors.sum()):
        return 0.0
    errors = np.maximum(np.abs(errors) - (site.options.atol or 0), 0)
    if site.program.leaves[leaf].dtype != np.float16:  # There, underflow is a real hazard.
        errors[errors < np.finfo(np.float32).tiny * (unit >= SINGLE_EPSILON)] = 0
    if size(errors) <= allowed:
        return 0.0
    conditioning = site.sensitivity(leaf, unit * (ROUNDINGS_HALF if is_half else ROUNDINGS_FULL))
    if size(np.maximum(errors - conditioning, 0)) <= allowed:
        return 0.0
    return size(errors) / size(wide) if size(wide) else np.inf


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


def native_ruin(finding: Finding, site: Site) -> float:
    """The share of the gradient that the user's own run gets wrong, or 0 if that is normal."""
    survey, native = finding.survey, site.native.gradients[finding.leaf]
    if survey is None:
        return 0.0
    error = largest(survey.slopes.error)
    if finding.is_zero:
        # A zero has no scale of its own, so it borrows that of the function, unless that is flat.
        scale = site.scales[finding.leaf]
        variation = max(site.variation, largest(survey.slopes.variation), site.size)
        is_flat = variation < FLAT * error * scale
        if is_flat or largest(native) * scale <= limit(site) * variation:
            return 0.0
    elif not finding.verdict.ok:
        # However blunt the differences, the native gradient may lie far outside them.
        gap = largest(native - site.wide.gradients[finding.leaf])
        if survey.mismatched.any() or not gap > FAR_OUTSIDE * np.max(survey.slopes.error):
            return 0.0
    return ruin(site, finding.leaf, native)


def formula_ruin(finding: Finding) -> float:
    """The same for the wide gradient, whose own rounding was excused when it was judged."""
    survey, site = finding.survey, finding.site
    if survey is None or not survey.slack.any() or not finding.verdict.ok:
        return 0.0
    excess = (survey.gaps - survey.slopes.error - survey.tolerance)[~survey.slopes.kink]
    if finding.is_zero and site.program.precision.literals != FLOAT64:
        return 0.0  # Rounded constants leave a small residue where the gradient should vanish.
    scale = survey.scale or FAR_OUTSIDE * largest(survey.slopes.error)
    share = largest(np.maximum(excess, 0)) / scale if scale else 0.0
    return share if share > (limit(site) if survey.scale else 1) else 0.0
