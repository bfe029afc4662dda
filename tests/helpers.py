import dataclasses
import importlib
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from benchmarks.generated.routes import THRESHOLDS
from jaxcheck._engine import orders
from jaxcheck._evaluate import shifts

# The libraries that the tests use are known to work with this JAX.
OLDEST_JAX = (0, 10)


def library(name):
    """Import another library. One that a newer JAX has broken skips the test, with a warning."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == name.split(".")[0]
        if is_missing or jax.__version_info__[:2] <= OLDEST_JAX:
            raise
        reason = f"{name} does not import on JAX {jax.__version__}: {error!r}"
    warnings.warn(f"SKIPPED, since {reason}", stacklevel=2)
    pytest.skip(reason)


def randn(*shape, seed=0, scale=1.0, dtype="float32"):
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape), dtype)


def array(*values, dtype="float32"):
    return jnp.asarray(values, dtype)


def with_rule(function, backward):
    """`function` with the custom VJP `backward(cotangent, *args)`."""
    op = jax.custom_vjp(function)

    def bwd(args, cotangent):
        gradients = backward(cotangent, *args)
        return gradients if isinstance(gradients, tuple) else (gradients,)

    op.defvjp(lambda *args: (function(*args), args), bwd)
    return op


def distorted(function, distort):
    """`function`, with its true gradient for the first argument passed through `distort`."""

    def backward(cotangent, *args):
        first, *rest = jax.vjp(function, *args)[1](cotangent)
        return (distort(first, args[0]).astype(first.dtype), *rest)

    return with_rule(function, backward)


def scaled(function, factor):
    return distorted(function, lambda gradient, x: factor * gradient)


def tap(change):
    """The identity, with `change` applied to its cotangent."""

    def tapped(x):
        return x

    return with_rule(tapped, lambda g, x: change(g).astype(g.dtype))


def wave(x):
    return jnp.sin(x)


def exprel(z, slope=0.0, width=1e-6):
    """(exp(z) - 1) / z, whose slope at 0 is 1/2, with a guard there."""
    safe = jnp.where(is_near := abs(z) < width, 1, z)
    return jnp.where(is_near, 1 + slope * z, jnp.expm1(safe) / safe)


hosted_sine = with_rule(lambda x: jax.pure_callback(np.sin, x, x), lambda g, x: g * jnp.cos(x))


def untraceable(f):
    return lambda x: f(x) if x.sum() < 1e30 else x.sum()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if text in line)


def verdicts(report):
    return {leaf.name: str(leaf.verdict) for leaf in report.leaves}


def flat(report):
    """The report's text without its line breaks."""
    return " ".join(str(report).split())


def full_checks(monkeypatch):
    """A list that grows by one whenever a single point is examined."""
    calls, examine = [], orders.examine_call
    monkeypatch.setattr(orders, "examine_call", lambda *args: calls.append(1) or examine(*args))
    return calls


def pasted(found, **names):
    """The report of the failure that the printed code raises."""
    code = "\n".join(line[4:] for line in str(found).partition("To repeat it:\n\n")[2].split("\n"))
    scope = {"jax": jax, "jnp": jnp, "np": np, "jaxcheck": jaxcheck, "dataclasses": dataclasses}
    with pytest.raises(jaxcheck.GradientError) as caught:
        exec(code, scope | names)
    return caught.value.report


def treat_as_large(monkeypatch, fewest_resident):
    monkeypatch.setattr(shifts, "FEWEST_RESIDENT", fewest_resident)
    for name in THRESHOLDS:
        monkeypatch.setattr(name, 0)
