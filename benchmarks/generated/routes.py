"""The ways to check a program. Each leaves its true gradient as it is."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import jaxcheck
from jaxcheck import check

# More coordinates than any part of a check takes one by one.
PADDING = 5000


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
    return check(lambda *xs: f(*(x[:-PADDING] for x in xs)), *leaves)


def as_large_model(f: Callable[..., Any], *args: Any) -> jaxcheck.Report:
    """With every economy that a model of many millions of parameters gets."""
    limits = {"MOST_COORDINATES_KEPT": 0, "COSTLY_SECONDS": 0, "COORDINATE_SECONDS": 0}
    with (
        mock.patch.multiple("jaxcheck._evaluate.batching", LARGE_SECONDS=0, LARGE_BYTES=0),
        mock.patch("jaxcheck._evaluate.shifts.FEWEST_RESIDENT", PADDING),
        mock.patch.multiple("jaxcheck._verify.plan", **limits),
    ):
        return padded(f, *args)


ROUTES = {
    "check": check,
    "directions": partial(check, method="directions"),
    "float32": partial(check, widen="float32"),
    "jacobian": jaxcheck.check_jacobian,
    "sweep": swept,
    "padded": padded,
    "large": as_large_model,
}
