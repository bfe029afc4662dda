"""A gradient that no step resolves is weighed against the function itself, in any units."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxcheck
from tests.helpers import array, flat, untraceable, with_rule

X = 1.45, 0.31, -0.7
SETTINGS = {
    "tiny": lambda f: lambda x, w: 2.0**-80 * f(x),
    "beside another term": lambda f: lambda x, w: 2.0**-20 * f(x) + jnp.sin(w),
    "eager": lambda f: lambda x, w: 2.0**-80 * untraceable(f)(x),
}


def normalised(x):
    variance = jnp.maximum((x * x).mean() - x.mean() ** 2, 0)
    return (x - x.mean()) * lax.rsqrt(variance + 1e-6)


# In float64 each of these gradients is at least 10% off, under jit or without it.
LOST = {
    "variance": lambda x: normalised(x + 1e8)[0],
    "variance, summed": lambda x: normalised(x[:2] + 1e8).sum(),
    "versine": lambda x: ((1 - jnp.cos(1e-7 * x)) / (1e-7 * x) ** 2).sum(),
    "exprel": lambda x: ((jnp.exp(1e-9 * x) - 1) / (1e-9 * x)).sum(),
}
SOUND = {
    "normalised": lambda x: normalised(x).sum(),
    "softmax": lambda x: jax.nn.softmax(x).sum(),
    "identity": lambda x: (jnp.sin(x) * jnp.cos(x) - jnp.sin(2 * x) / 2).sum(),
    "saturated": lambda x: jnp.tanh(x + 30).sum(),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", LOST)
def test_a_gradient_that_rounding_has_lost_is_no_zero(x64, name, setting):
    report = jaxcheck.check(SETTINGS[setting](LOST[name]), jnp.array(X), 0.3)
    assert not report.leaves[0].ok, report


@pytest.mark.sampled(4)
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", SOUND)
def test_a_true_zero_passes(x64, name, setting):
    report = jaxcheck.check(SETTINGS[setting](SOUND[name]), jnp.array(X), 0.3)
    # Eagerly, terms that cancel exactly leave no trace of their size.
    is_unknown = (name, setting) == ("normalised", "eager")
    assert report.verdict == "pass" or (is_unknown and report.verdict == "inconclusive"), report


def test_float64_that_loses_it_only_without_jit_is_not_put_down_to_widening(x64):
    report = jaxcheck.check(lambda x: 1e-10 * LOST["variance, summed"](x), jnp.array(X))
    assert not report.ok and "in your dtypes it fits" not in flat(report), report


def test_the_report_says_that_rounding_is_why(x64):
    report = jaxcheck.check(SETTINGS["beside another term"](LOST["versine"]), jnp.array(X), 0.3)
    assert "one rounding in float64 can move it" in flat(report), report
    assert report.culprits[0].line == LOST["versine"].__code__.co_firstlineno
    assert "±" not in flat(report)


@pytest.mark.parametrize("curvature", [1, 1e6])
@pytest.mark.parametrize(("noise", "verdict"), [(0, "pass"), (1e-3, "inconclusive")])
def test_a_steep_minimum_excuses_no_noise(x64, curvature, noise, verdict):
    def f(x):
        return curvature * ((x - jnp.array(X)) ** 2).sum() + noise * LOST["versine"](x)

    assert jaxcheck.check(f, jnp.array(X)).verdict == verdict


@pytest.mark.parametrize("unit", [1, 2.0**-80])
def test_a_tail_that_rounding_swallows_is_weighed_against_the_rest_of_the_function(x64, unit):
    def tail(x):
        return unit * jnp.log(1 + jnp.exp(x)).sum()

    def swallowed(x):
        return unit * ((x * lax.stop_gradient(x) + 1e17) - 1e17).sum()

    assert jaxcheck.check(tail, jnp.array(X) - 60).verdict == "pass"
    assert not jaxcheck.check(swallowed, jnp.array(X)).ok


@pytest.mark.parametrize("unit", [1, 2.0**-60])
@pytest.mark.parametrize(("slope", "verdict"), [(0, "pass"), (1e-8, "inconclusive")])
def test_a_rules_zero_is_held_against_autodiff(unit, slope, verdict):
    op = with_rule(lambda x: 1 + slope * jnp.sin(1e9 * x) / 1e9, lambda g, x: 0 * g)
    report = jaxcheck.check(lambda x: unit * op(x).sum(), array(*X))
    assert report.verdict == verdict, report


def test_rounding_on_purpose_is_seen_in_tiny_units():
    report = jaxcheck.check(lambda x: 2.0**-40 * (x - ((x + 1.5 * 2**23) - 1.5 * 2**23)), 0.7)
    assert report.verdict == "inconclusive" and "another value" in flat(report), report
