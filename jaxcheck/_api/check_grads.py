"""A stand-in for `jax.test_util.check_grads`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcheck._api.check import assert_grads
from jaxcheck._errors import UsageError
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import Options

Tolerance = float | Mapping[Any, float] | None


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
) -> None:
    """Check derivatives up to `order`, with the signature of `jax.test_util.check_grads`.

    Args:
        f: The function to check.
        args: A tuple of its arguments.
        order: The highest derivative to check.
        modes: `"fwd"`, `"rev"` or both. Every composition of them is checked.
        atol: A number, or a dict from dtype to number. It applies to each element, and does not
            grow with the size of an array. By default none is needed.
        rtol: The same, relative to the true slope.
        eps: Accepted and not used: a step tuned for float32 would only spoil the differences.

    Raises:
        GradientError: An `AssertionError`, if a derivative cannot be trusted.
    """
    __tracebackhide__ = True
    if not isinstance(args, tuple | list):
        raise UsageError("args must be a tuple of the arguments of f: check_grads(f, (x,), 1).")
    Options(step=eps)
    dtypes = {leaf.dtype for leaf in Arguments(f, args).leaves}
    atol, rtol = _for_dtypes(atol, dtypes), _for_dtypes(rtol, dtypes)
    assert_grads(f, *args, order=order, modes=modes, atol=atol, rtol=rtol)


def _for_dtypes(tolerance: Tolerance, dtypes: set[np.dtype[Any]]) -> float | None:
    if not isinstance(tolerance, Mapping):
        return tolerance
    return max((value for key, value in tolerance.items() if np.dtype(key) in dtypes), default=None)
