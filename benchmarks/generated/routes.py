"""The ways to check a program. Each leaves its true gradient as it is."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxcheck
from jaxcheck import check

# More coordinates than any part of a check takes one by one.
PADDING = 5000
# With these at zero, every model counts as large and costly, and only tiny leaves get coordinates.
THRESHOLDS = (
    "jaxcheck._evaluate.batching.LARGE_SECONDS",
    "jaxcheck._evaluate.batching.LARGE_BYTES",
    "jaxcheck._verify.plan.MOST_COORDINATES_KEPT",
    "jaxcheck._verify.plan.COSTLY_SECONDS",
    "jaxcheck._verify.plan.COORDINATE_SECONDS",
)


def swept(f: Callable[..., Any], *args: Any) -> SimpleNamespace:
    """The verdict that the point gets in a large sweep, which may pass it on the device."""
    with mock.patch("jaxcheck._verify.screen.FEWEST_IN_ALL", 1):
        verdict = jaxcheck.sweep(f, *(np.stack([x, x]) for x in args)).verdicts[-1]
    return SimpleNamespace(verdict=verdict, ok=verdict.ok)


def padded(f: Callable[..., Any], *args: Any) -> jaxcheck.Report:
    """Each leaf is the start of a long one, as the rows that a batch uses are of an embedding."""
    rng = np.random.default_rng(0)
    rests = (np.abs(x).max() * rng.uniform(-1, 1, PADDING) for x in args)
    leaves = [np.append(x, rest.astype(x.dtype)) for x, rest in zip(args, rests, strict=True)]

    def on_starts(*xs: Any) -> Any:
        return f(*(x[:-PADDING].reshape(np.shape(a)) for x, a in zip(xs, args, strict=True)))

    return check(on_starts, *leaves)


def as_large_model(f: Callable[..., Any], *args: Any) -> jaxcheck.Report:
    """With every economy that a model of many millions of parameters gets."""
    with mock.patch("jaxcheck._evaluate.shifts.FEWEST_RESIDENT", PADDING), ExitStack() as patches:
        for name in THRESHOLDS:
            patches.enter_context(mock.patch(name, 0))
        return padded(f, *args)


def fused(f: Callable[..., Any], *args: Any) -> jaxcheck.Report:
    """All of it is one kernel, whose rule computes it again and gives the same gradient."""
    kernel = jax.custom_vjp(f)
    kernel.defvjp(lambda *xs: (f(*xs), xs), lambda xs, g: jax.vjp(f, *xs)[1](g))
    return check(kernel, *args)


def eagerly(f: Callable[..., Any], *args: Any) -> jaxcheck.Report:
    """A Python `if` on a value keeps it from being traced."""
    compiled = jax.jit(f)
    return check(lambda *xs: compiled(*xs) if np.isfinite(float(xs[0].sum() > 0)) else None, *args)


ROUTES = {
    "check": check,
    "directions": partial(check, method="directions"),
    "float32": partial(check, widen="float32"),
    "jacobian": jaxcheck.check_jacobian,
    "sweep": swept,
    "fused": fused,
    "eager": eagerly,
    "padded": padded,
    "large": as_large_model,
}
