"""Check the gradient of any JAX function, with no tuning."""

from jaxcheck._arrays import compare_gradients
from jaxcheck._check import Checker, assert_grads, check
from jaxcheck._compare import compare
from jaxcheck._dense import check_hessian, check_jacobian
from jaxcheck._dropin import check_grads
from jaxcheck._errors import GradientError, UsageError
from jaxcheck._hunt import hunt
from jaxcheck._numerical import numerical_grad
from jaxcheck._options import Options
from jaxcheck._report import Culprit, Estimate, LeafReport, Mismatch, Report, Verdict
from jaxcheck._rules import check_rules
from jaxcheck._sweep import sweep
from jaxcheck._sweep_report import Sweep

__all__ = [
    "Checker",
    "Culprit",
    "Estimate",
    "GradientError",
    "LeafReport",
    "Mismatch",
    "Options",
    "Report",
    "Sweep",
    "UsageError",
    "Verdict",
    "assert_grads",
    "check",
    "check_grads",
    "check_hessian",
    "check_jacobian",
    "check_rules",
    "compare",
    "compare_gradients",
    "hunt",
    "numerical_grad",
    "sweep",
]
