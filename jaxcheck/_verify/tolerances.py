"""How far a correct formula may lie from the true slope."""

import dataclasses

import numpy as np

from jaxcheck._evaluate.program import FLOAT64
from jaxcheck._inputs.trees import Floats
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import PerPoint, peak
from jaxcheck._verify.problem import Site

# Far above float64 rounding, and below any fault that could matter in training.
FORMULA_RTOL = 2e-7
# Roundings allowed in float32 for a constant, and for a whole computation that stays narrow.
# Half precision gets just one: more would hide real faults, and the rest is measured.
CONSTANT_ROUNDINGS, SINGLE_ROUNDINGS = 4, 16
# A polynomial of degree n that fits a function to half a rounding may miss its slope by n**2 times
# that (Markov's inequality), and those of `jax.scipy` have up to about eleven terms.
SERIES_ROUNDINGS = 64
# An implicit rule gives the slope of the exact solution, and the differences that of the iterate.
SOLVER_RTOL = 1e-4
SINGLE_EPSILON = epsilon(np.float32)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """Accepts `abs(analytic - numeric) <= absolute + relative * abs(numeric)`."""

    relative: float
    absolute: PerPoint

    def of(self, numeric: Floats) -> Floats:
        return np.asarray(
            np.expand_dims(self.absolute, -1) + self.relative * np.nan_to_num(np.abs(numeric))
        )


def automatic_rtol(site: Site) -> float:
    precision = site.program.precision
    unit = epsilon(precision.literals)
    constants = unit * (CONSTANT_ROUNDINGS if unit <= SINGLE_EPSILON else 1)
    series = series_error(site) if precision.has_series else 0
    return max(FORMULA_RTOL, constants, series, roundings(epsilon(precision.formula)))


def series_error(site: Site) -> float:
    precision = site.program.precision
    unit = max(epsilon(precision.literals), epsilon(precision.native))
    return unit * (SERIES_ROUNDINGS if unit <= SINGLE_EPSILON else 1)


def roundings(unit: float) -> float:
    """The relative error to allow in a dtype whose epsilon is `unit`."""
    return unit * (SINGLE_ROUNDINGS if unit <= SINGLE_EPSILON else 1)


def for_leaf(site: Site, leaf: int) -> Tolerance:
    options, precision = site.options, site.program.precision
    if options.rtol is not None:
        return Tolerance(options.rtol, options.atol or 0.0)
    share = SOLVER_RTOL if leaf in precision.iterative else 0.0
    if precision.formula != FLOAT64:
        share = max(share, roundings(epsilon(precision.formula)))
    if precision.rule_literals != FLOAT64:
        # Such a constant may move the function and not the gradient, so dithering cannot show it,
        # and its error does not shrink where the terms of an element cancel.
        share = max(share, epsilon(precision.rule_literals))
    floor = share * peak(site.wide.gradients[leaf]) if share else 0.0
    return Tolerance(automatic_rtol(site), np.maximum(floor, options.atol or 0.0))
