"""A narrow guard gets the same verdict whatever units the inputs are in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.helpers import array, exprel, with_rule

UNIT = 2.0**-24
# Each takes the slope of its guard, which is right at 1/2, and comes with a point in the window.
GUARDED = {
    "at zero": (lambda z, slope: exprel(z, slope, 1e-4) + 0.9 * exprel(-z, 0.5, 1e-6) + z, 0.0),
    "tied at zero": (lambda z, slope: exprel(z, slope, 1e-8).max(), [0.0, 0.0]),
    "near a root": (lambda z, slope: exprel(z, slope, 1e-7) + 1e-3 * jnp.sqrt(z + 7e-3), 0.0),
    "under noise": (lambda z, slope: jnp.log(1 - jax.nn.sigmoid(exprel(z - 1, slope) + 25)), 1.0),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_guard_that_takes_a_slope_does_not_pass(x64, name):
    f, z = GUARDED[name]
    report = jaxcheck.check(lambda x: f(x / UNIT, 0), UNIT * jnp.array(z))
    assert not report.ok, report


@pytest.mark.parametrize("name", GUARDED)
def test_a_guard_that_keeps_it_does(x64, name):
    f, z = GUARDED[name]
    report = jaxcheck.check(lambda x: f(x / UNIT, 0.5), UNIT * jnp.array(z))
    assert report.ok, report


@pytest.mark.parametrize("unit", [1e-7, 1e-12])
@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0, "wrong")])
def test_a_window_in_a_callback_in_tiny_units(x64, unit, slope, verdict):
    def on_host(z):
        safe = np.where(is_near := abs(z) < 1e-6, 1, z)
        return np.where(is_near, 1 + slope * z, np.expm1(safe) / safe)

    op = with_rule(
        lambda z: jax.pure_callback(on_host, z, z, vmap_method="sequential"),
        lambda g, z: g * jax.grad(exprel)(z, slope),
    )
    assert jaxcheck.check(lambda x: op(x / unit - 1) + jnp.sin(x / unit), unit).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "nonsmooth"), (2, "wrong")])
def test_a_bisection_under_a_tie_in_tiny_units(factor, verdict):
    def cube_root(y):
        def halve(_, ends):
            is_low = (middle := sum(ends) / 2) ** 3 + middle < y
            return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

        return jax.lax.fori_loop(0, 48, halve, (0 * y - 8, 0 * y + 8))[1]

    solve = with_rule(cube_root, lambda g, y: factor * g / (3 * cube_root(y) ** 2 + 1))
    x = array(1.45e-6, 1.45e-6, 1.45e-6, 2.3e-7)
    report = jaxcheck.check(lambda x: solve(1e6 * (x.max() - 2 * x)), x)
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0, "wrong")])
def test_what_fixed_data_add_to_a_faint_element_does_not_make_it_loud(slope, verdict):
    def f(x, offset):
        return jnp.stack([1e4 * x, 1e-5 * exprel(x - UNIT, slope, 1e-5) + offset])

    assert jaxcheck.check(f, UNIT, jnp.float32(1e-3), wrt=0).verdict == verdict
