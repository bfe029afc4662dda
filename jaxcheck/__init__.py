"""Check the gradient of any JAX function, with no tuning."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from jaxcheck._api.check import Checker, assert_grads, check
    from jaxcheck._api.check_grads import check_grads
    from jaxcheck._api.check_leaks import check_leaks
    from jaxcheck._api.check_step import check_step
    from jaxcheck._api.compare import compare
    from jaxcheck._api.compare_gradients import compare_gradients
    from jaxcheck._api.from_torch import from_torch
    from jaxcheck._api.hunt import hunt
    from jaxcheck._api.jacobian import check_hessian, check_jacobian
    from jaxcheck._api.numerical_grad import numerical_grad
    from jaxcheck._api.rules import check_rules
    from jaxcheck._api.sweep import sweep
    from jaxcheck._errors import GradientError, UsageError
    from jaxcheck._inputs.options import Options
    from jaxcheck._report import Culprit, Estimate, LeafReport, Mismatch, Report, Verdict
    from jaxcheck._step.catch import catch_nan
    from jaxcheck._sweep_report import Sweep
    from jaxcheck._watch import watch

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
    "catch_nan",
    "check",
    "check_grads",
    "check_hessian",
    "check_jacobian",
    "check_leaks",
    "check_rules",
    "check_step",
    "compare",
    "compare_gradients",
    "from_torch",
    "hunt",
    "numerical_grad",
    "sweep",
    "watch",
]

# Each name is imported on first use: pytest loads the plugin in every run, and must not load JAX.
_NAMES_BY_MODULE = {
    "_api.compare_gradients": "compare_gradients",
    "_api.check": "Checker assert_grads check",
    "_api.check_leaks": "check_leaks",
    "_api.from_torch": "from_torch",
    "_api.check_step": "check_step",
    "_api.compare": "compare",
    "_api.jacobian": "check_hessian check_jacobian",
    "_api.check_grads": "check_grads",
    "_errors": "GradientError UsageError",
    "_api.hunt": "hunt",
    "_api.numerical_grad": "numerical_grad",
    "_inputs.options": "Options",
    "_report": "Culprit Estimate LeafReport Mismatch Report Verdict",
    "_api.rules": "check_rules",
    "_step.catch": "catch_nan",
    "_api.sweep": "sweep",
    "_sweep_report": "Sweep",
    "_watch": "watch",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(_importlib.import_module(f"jaxcheck.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'jaxcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])
