"""Closed operations that compute more coarsely than their types say, and their lookalikes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxcheck
from tests.helpers import distorted, flat, randn, wave, with_rule


def on_host(function, slope, factor=1):
    def closed(x):
        typed = lambda x: function(np.asarray(x)).astype(x.dtype)  # noqa: E731
        return jax.pure_callback(typed, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    return with_rule(closed, lambda g, x: factor * g * slope(x))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("outside", "inside", "fault"),
    [("float32", "bfloat16", 2), ("float32", "float16", 1.2), ("float64", "float32", 1.01)],
)
@pytest.mark.parametrize("rounds", ["input", "output"])
def test_a_callback_gets_the_error_bars_of_what_it_rounds_to(outside, inside, fault, rounds):
    jax.config.update("jax_enable_x64", outside == "float64")

    def sine(x):
        return (
            np.sin(x.astype(inside).astype(outside))
            if rounds == "input"
            else np.sin(x).astype(inside)
        )

    x = randn(6, dtype=outside)
    report = jaxcheck.check(on_host(sine, jnp.cos), x)
    assert report.verdict in ("pass", "inconclusive") and f"as noisy as {inside}" in flat(report)
    assert jaxcheck.check(on_host(sine, jnp.cos, fault), x).verdict == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (np.sin, jnp.cos),
        (lambda x: np.sin(100 * x), lambda x: 100 * jnp.cos(100 * x)),
        (lambda x: np.abs(x - 1.002), lambda x: jnp.sign(x - 1.002)),
        (lambda x: np.round(4 * x), lambda x: 4),
    ],
    ids=["smooth", "curved", "kinked", "quantised"],
)
def test_nothing_else_is_taken_for_rounding(function, slope):
    report = jaxcheck.check(on_host(function, slope, 1.02), 1 + randn(6, scale=0.02))
    assert not report.ok and "as noisy as" not in flat(report)


@pytest.mark.parametrize(("factor", "verdicts"), [(1, ("pass", "inconclusive")), (2, ("wrong",))])
def test_a_kernel_that_stays_narrow_gets_the_error_bars_of_its_coarsest_dtype(factor, verdicts):
    def kernel(x, out):
        out[...] = jnp.sin(x[...].astype("bfloat16")).astype("float32")

    x = randn(6)
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
    op = with_rule(lambda x: call(x), lambda g, x: factor * g * jnp.cos(x))
    report = jaxcheck.check(op, x, widen=False)
    assert report.verdict in verdicts and report.reference == "differences in bfloat16"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "wrong")])
def test_a_backward_pass_that_rounds_inside_is_measured_too(factor, verdict):
    cosine = on_host(lambda x: np.cos(x).astype("bfloat16"), jnp.sin)
    report = jaxcheck.check(with_rule(wave, lambda g, x: factor * g * cosine(x)), randn(6))
    assert report.verdict == verdict and "as noisy as bfloat16" in flat(report)
    assert "unknown line" not in flat(report)


@pytest.mark.parametrize(("slope", "is_ok"), [(0, True), (1e8, False)])
def test_an_offset_that_rounds_the_point_off_a_minimum_makes_no_slope(slope, is_ok):
    def f(x):
        y = x / 1e-6 + 1e8
        return 1e4 * (y - y.mean()) ** 2

    op = distorted(f, lambda gradient, x: gradient + slope)
    assert jaxcheck.check(op if slope else f, jnp.full(4, -1.2e-7, "bfloat16")).ok == is_ok
