"""Narrow guards that no trace shows: in a Python `if`, or inside a callback."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.helpers import array, flat, randn, untraceable, with_rule

pytestmark = pytest.mark.usefixtures("x64")
WIDTH = 1e-4


def with_other_term(x, slope, xp=jnp):
    """expm1(x) / x has the slope 1 / 2 at 0. The sine keeps the window from being flat."""
    is_near = abs(x) < WIDTH
    return xp.where(is_near, 1 + slope * x, xp.expm1(x) / xp.where(is_near, 1, x)) + xp.sin(x)


def eager(slope):
    return untraceable(lambda x: with_other_term(x, slope).sum())


def hosted(slope):
    def forward(x):
        return jax.pure_callback(
            lambda x: with_other_term(np.asarray(x), 0, np), x, x, vmap_method="expand_dims"
        )

    op = with_rule(forward, lambda g, x: g * jax.grad(lambda x: with_other_term(x, slope).sum())(x))
    return lambda x: op(x).sum()


@pytest.mark.parametrize("hidden", [eager, hosted])
@pytest.mark.parametrize("place", [0, 0.3 * WIDTH])
def test_a_guard_that_takes_one_term_is_found(hidden, place):
    x = array(0.7, place, dtype="float64")
    report = jaxcheck.check(hidden(0), x)
    assert report.verdict == "wrong" and "within a hair" in flat(report), report
    assert report.leaves[0].worst[0].numeric == pytest.approx(1.5, 1e-3)
    assert jaxcheck.check(hidden(0.5), x).verdict == "pass"


@pytest.mark.parametrize("hidden", [eager, hosted])
@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_it_is_found_among_many_elements(hidden, method):
    x = randn(200, dtype="float64").at[190].set(0)
    report = jaxcheck.check(hidden(0), x, method=method)
    assert report.verdict == "wrong" and report.leaves[0].worst[0].index == (190,), report


@pytest.mark.parametrize(
    "meant",
    [
        lambda x: jax.nn.relu(x - WIDTH),
        lambda x: x - jnp.clip(x, -WIDTH, WIDTH),
        lambda x: x - WIDTH * jnp.tanh(x / WIDTH),
        lambda x: -x * jnp.expm1(-((x / WIDTH) ** 2)),
        lambda x: jnp.where(abs(x) < 0.1, 0, x),
    ],
    ids=["corner", "dead zone", "smooth dead zone", "smooth hole", "wide guard"],
)
def test_other_fine_detail_is_no_window(meant):
    f = untraceable(lambda x: (meant(x) + jnp.exp(x)).sum())
    assert jaxcheck.check(f, array(0.2 * WIDTH, 0.7, dtype="float64")).verdict == "pass"


@pytest.mark.parametrize(
    ("smooth", "place"),
    [
        (lambda z: jnp.exp(-z * z), -0.3),
        (lambda z: jax.nn.softplus(jnp.minimum(z, 1)), -1.1),
        (lambda z: jnp.clip(z, -3, 3) ** 2, 0.7),
    ],
    ids=["bell", "softplus", "parabola"],
)
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_function_in_tiny_units_is_not_accused_of_a_guard(smooth, place, factor):
    scaled = with_rule(lambda x: x / 1e-6, lambda g, x: factor * g / 1e-6)
    f = untraceable(lambda x: smooth(scaled(x)).sum())
    report = jaxcheck.check(f, array(place * 1e-6, dtype="float64"))
    assert (report.verdict == "wrong") == (factor != 1), report


@pytest.mark.parametrize("place", [0, 0.8 * WIDTH])
@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (0.5, "nonsmooth")])
def test_a_kink_inside_the_window_does_not_hide_it(place, slope, verdict):
    f = untraceable(lambda x: (with_other_term(x, slope) + 0.1 * abs(x - place)).sum())
    assert jaxcheck.check(f, array(1, place, dtype="float64")).verdict == verdict


@pytest.mark.parametrize("slope", [0, 0.5])
def test_the_curvature_of_another_term_does_not_excuse_it(slope):
    f = untraceable(lambda x: (with_other_term(x, slope) + 1e3 * x**2).sum())
    assert jaxcheck.check(f, array(1, 0.3 * WIDTH, dtype="float64")).ok == (slope == 0.5)


def test_a_limit_that_lacks_only_its_own_curvature_passes():
    def f(x):
        return (x + (1 if abs(x[0]) < WIDTH else jnp.sin(x) / x)).sum()

    assert jaxcheck.check(lambda x: f(x - 1), array(1 + 0.3 * WIDTH, dtype="float64")).ok


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("slope", "noise", "verdict"), [(0, 30, "inconclusive"), (0.5, 20, "pass")]
)
@pytest.mark.parametrize("bend", [lambda z: 1e5 * z**3, lambda z: jnp.sin(1e3 * z) / 100])
def test_a_sharp_bend_beside_noise_hides_no_narrower_window(x64, bend, slope, noise, verdict):
    def f(x):
        safe = jnp.where(is_near := abs(x - 1) < 1e-6, 1, x - 1)
        y = jnp.where(is_near, 1 + slope * (x - 1), jnp.expm1(safe) / safe)
        return jnp.log(1 - jax.nn.sigmoid(y + noise)) + x + bend(x - 1)

    assert jaxcheck.check(f, 1.0).verdict == verdict
