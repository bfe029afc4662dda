"""Check the gradient of any JAX function, with no tuning."""

from jaxcheck._check import Checker, assert_grads, check
from jaxcheck._compare import compare
from jaxcheck._errors import GradientError, UsageError
from jaxcheck._options import Options
from jaxcheck._report import Culprit, LeafReport, Mismatch, Report, Verdict
from jaxcheck._rules import check_rules

__all__ = [
    "Checker",
    "Culprit",
    "GradientError",
    "LeafReport",
    "Mismatch",
    "Options",
    "Report",
    "UsageError",
    "Verdict",
    "assert_grads",
    "check",
    "check_rules",
    "compare",
]
