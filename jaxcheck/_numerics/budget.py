"""How far a right gradient may lie from the differences, and the limits for each dtype."""

import dataclasses
import functools
from typing import Any

from jaxcheck._numerics.arrays import Flags, Floats, Table, filled, namespace

# Far above float64 rounding, and below any fault that could matter in training.
FORMULA_RTOL = 2e-7
# An error bar is itself an estimate. In float64 it is cheap to ask for this many as proof.
PROOF = 3
# Errors of independent sign add up along a direction like a random walk, to within this factor.
RANDOM_WALK = 3
DOUBLE_EPSILON, SINGLE_EPSILON, HALF_EPSILON = 2.0**-52, 2.0**-23, 2.0**-10


@dataclasses.dataclass(frozen=True)
class Limits:
    """What rounding in one class of dtypes may do.

    Attributes:
        native: The share of a gradient that it may cost before that is `imprecise`.
        assumed: The share that it is taken to cost unmeasured, where the native gradient is all
            there is. That is above the 1e-3 that TF32 matmuls lose, and well below a fault of 1%.
        inputs: An error that this many roundings of the inputs would cause is the point's own
            conditioning, not the code's. The gradient at a minimum is the usual case.
        opaque: The roundings allowed to a computation that we cannot see into.
        series: The same for the slope of a fitted polynomial, which can be worse than its value
            by the square of its degree (Markov's inequality).
    """

    native: float
    assumed: float
    inputs: int
    opaque: int
    series: int


FULL_PRECISION = Limits(native=0.01, assumed=3e-3, inputs=16, opaque=16, series=64)
# Healthy half-precision models lose a few percent. More roundings would hide real faults.
FLOAT16 = dataclasses.replace(FULL_PRECISION, native=0.1, inputs=2, opaque=1, series=1)
COARSER = dataclasses.replace(FLOAT16, native=0.25)


def limits(unit: float) -> Limits:
    """The limits for a dtype whose epsilon is `unit`."""
    if unit <= SINGLE_EPSILON:
        return FULL_PRECISION
    return FLOAT16 if unit <= HALF_EPSILON else COARSER


@dataclasses.dataclass(frozen=True)
class ErrorBudget(Table):
    """The gap that each element may show, term by term. A term not yet measured is zero.

    Attributes:
        differences: Their truncation and the noise that they show, over the step.
        function_noise: A change that rounding in the function could have swallowed unseen.
        gradient_noise: What rounding does to the gradient's formula, even in float64.
        model_error: What rounded constants, fitted series and unfinished solves do.
        kink: How far the slopes of the pieces that meet at the point lie from the estimate.
        tolerance: The least that is allowed for the gradient, or what the user asked for.
        unresolved: Detail that no step can see. A gap within it is neither right nor wrong.
        is_measured: Whether every term was measured, without which no gap is a fault.
    """

    differences: Floats
    function_noise: Floats
    gradient_noise: Floats
    model_error: Floats
    kink: Floats
    tolerance: Floats
    unresolved: Floats
    is_measured: Flags

    @classmethod
    def of(cls, differences: Floats, **known: Any) -> "ErrorBudget":
        terms = {field.name: 0.0 for field in dataclasses.fields(cls)[1:]}
        terms |= {"is_measured": False} | known
        return cls(differences, **{name: filled(differences.shape, x) for name, x in terms.items()})

    @property
    def of_gradient(self) -> Floats:
        measured = self.gradient_noise + self.model_error
        larger: Floats = namespace(self.tolerance + measured).maximum(self.tolerance, measured)
        return larger

    @functools.cached_property
    def total(self) -> Floats:
        return self.differences + self.function_noise + self.kink + self.of_gradient
