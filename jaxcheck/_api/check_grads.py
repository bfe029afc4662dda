"""A stand-in for `jax.test_util.check_grads`."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcheck._api.check import assert_grads
from jaxcheck._errors import UsageError
from jaxcheck._evaluate.derivative import FORWARD_MODES
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr.structure import is_inexact

Tolerance = float | Mapping[Any, float] | None


def check_grads(
    f: Callable[..., Any],
    args: Iterable[Any],
    order: int,
    modes: Collection[str] = ("fwd", "rev"),
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
) -> None:
    """Check derivatives up to `order`, with the signature of `jax.test_util.check_grads`.

    Args:
        f: The function to check.
        args: A tuple of its arguments. Any other iterable is unpacked, an array by its rows.
        order: The highest derivative to check. The first is checked even for 0.
        modes: Any of `"fwd"`, `"rev"` and `"lin"`. Every composition of them is checked.
        atol: A number, or a dict from dtype to number. It applies to each element, and does not
            grow with the size of an array. By default none is needed.
        rtol: The same, relative to the true slope.
        eps: Accepted and not used: a step tuned for float32 would only spoil the differences.

    Raises:
        GradientError: An `AssertionError`, if a derivative cannot be trusted.
    """
    __tracebackhide__ = True
    try:
        args = tuple(args)
    except TypeError:
        raise UsageError(
            "args must be a tuple of the arguments of f: check_grads(f, (x,), 1)."
        ) from None
    given: dict[str, Any] = {"order": 1 if order == 0 else order, "modes": modes}
    options = Options(step=eps or None, **given)
    try:
        dtypes = {leaf.dtype for leaf in Arguments(f, args).leaves}
        atol, rtol = _for_dtypes(atol, dtypes), _for_dtypes(rtol, dtypes)
        assert_grads(f, *args, atol=atol, rtol=rtol, **given)
    except UsageError:
        if not _has_empty_jacobian(f, args):
            raise
        _differentiate(f, args, options)


def _for_dtypes(tolerance: Tolerance, dtypes: set[np.dtype[Any]]) -> float | None:
    if not isinstance(tolerance, Mapping):
        return tolerance
    return max((value for key, value in tolerance.items() if np.dtype(key) in dtypes), default=None)


def _has_empty_jacobian(f: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether the float inputs, or the float outputs, are all arrays with no elements."""

    def is_empty(tree: Any) -> bool:
        leaves = jax.tree.leaves(tree)
        floats = [x for x in leaves if is_inexact(x) or isinstance(x, float | complex)]
        return bool(floats) and not any(map(np.size, floats))

    try:
        return callable(f) and (is_empty(args) or is_empty(jax.eval_shape(lambda: f(*args))))
    except Exception:  # The error that led here says more.
        return False


def _differentiate(f: Callable[..., Any], args: tuple[Any, ...], options: Options) -> None:
    """With no slope to compare, a rule can still raise or give the wrong shape."""

    def derivative(function: Callable[..., Any], mode: str, *args: Any) -> Any:
        if forward := FORWARD_MODES.get(mode):
            return forward.push_forward(function, args, args)[1]
        outputs, pull_back = jax.vjp(function, *args)
        return pull_back(outputs)

    functions = [f]
    for _ in range(options.order):
        functions = [functools.partial(derivative, g, m) for g in functions for m in options.modes]
        for function in functions:
            function(*args)
