"""`check_grads` takes every call that JAX's own takes, and still finds the fault."""

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

import jaxcheck
from tests.helpers import array, flat, randn

X = randn(2, 3)


def sine(factor):
    op = jax.custom_jvp(lambda x: jnp.sin(x))
    op.defjvps(lambda tangent, _, x: factor * tangent * jnp.cos(x))
    return op


@pytest.mark.parametrize(
    "call",
    [
        {"modes": ["lin"]},
        {"modes": {"rev", "fwd"}},
        {"eps": 0},
        {"order": 0},
        {"args": array(0.5)},
        {"args": [X]},
    ],
    ids=["lin", "set of modes", "eps 0", "order 0", "array as args", "list as args"],
)
def test_a_call_that_jax_takes(call):
    call = {"args": (X,), "order": 1} | call
    jax.test_util.check_grads(sine(1), **call, atol=1e-2, rtol=1e-2)
    assert jaxcheck.check_grads(sine(1), **call) is None
    with pytest.raises(jaxcheck.GradientError, match=r"1\.001"):
        jaxcheck.check_grads(sine(1.001), **call)


def test_lin_goes_through_linearize(monkeypatch):
    linearize = jax.linearize

    def faulty(function, *primals):
        outputs, linear = linearize(function, *primals)
        return outputs, lambda *tangents: [2 * x for x in linear(*tangents)]

    assert jaxcheck.check(jnp.sin, X, modes=("lin", "rev"), order=2).verdict == "pass"
    monkeypatch.setattr(jax, "linearize", faulty)
    assert jaxcheck.check(jnp.cos, X, modes=("rev", "fwd")).verdict == "pass"
    report = jaxcheck.check(jnp.cos, X, modes=("rev", "lin"))
    assert report.verdict == "wrong" and "lin" in flat(report)


@pytest.mark.parametrize(("f", "x"), [(jnp.sin, X[:0]), (jnp.sum, X[:0]), (lambda x: x[:0], X)])
def test_empty_arrays(f, x):
    assert jaxcheck.check_grads(f, (x,), 2) is None
    with pytest.raises(jaxcheck.UsageError):
        jaxcheck.check(f, x)


def test_a_rule_still_runs_on_an_empty_array():
    op = jax.custom_vjp(lambda x: x)
    op.defvjp(lambda x: (x, None), lambda _, g: (jnp.ones(3),))
    with pytest.raises((TypeError, ValueError), match="shape"):
        jaxcheck.check_grads(op, (X[:0],), 1, modes=["rev"])


def test_a_reduction_over_two_arrays():
    def f(xs, ys, op=lambda x: x):
        starts = np.float32(0), np.float32(1)
        return jax.lax.reduce((xs, op(ys)), starts, lambda a, b: (a[0] + b[0], a[1] * b[1]), (0,))

    assert jaxcheck.check_grads(f, (X, X + 1), 1) is None
    with pytest.raises(jaxcheck.GradientError):
        jaxcheck.check_grads(lambda xs, ys: f(xs, ys, sine(1.01)), (X, X + 1), 1, modes=["fwd"])


def test_a_value_of_nan_is_rejected_although_jax_passes_it():
    jax.test_util.check_grads(jnp.sqrt, (array(-1.0),), 1, modes=["fwd"])
    with pytest.raises(jaxcheck.GradientError):
        jaxcheck.check_grads(jnp.sqrt, (array(-1.0),), 1, modes=["fwd"])
