"""Gamma samples are differentiated at fixed quantiles, and so are their differences."""

import jax
import jax.numpy as jnp
import pytest
import scipy.stats
from jax import random

import jaxcheck
from tests.helpers import array, flat, tap


def key():
    return random.key(0)


def every_sampler(shapes):
    """Each has a leaf, and so a verdict, of its own."""
    return {
        "gamma": random.gamma(key(), shapes["gamma"]),
        "loggamma": random.loggamma(key(), shapes["loggamma"]),
        "beta": random.beta(key(), shapes["beta"], 1.5),
        "dirichlet": random.dirichlet(key(), shapes["dirichlet"]),
        "chisquare": random.chisquare(key(), shapes["chisquare"]),
        "t": random.t(key(), shapes["t"], (3,)),
    }


@pytest.mark.slow
def test_every_sampler_that_is_made_from_gamma_passes_with_a_note():
    names = "gamma", "loggamma", "beta", "dirichlet", "chisquare", "t"
    report = jaxcheck.check(every_sampler, dict.fromkeys(names, array(0.4, 2.5, 30)))
    assert report.verdict == "pass" and "quantile" in flat(report), report
    assert max(leaf.resolution for leaf in report.leaves) < 2e-4


def test_the_differences_are_those_of_the_quantile_function(x64):
    shape, h = 2.5, 1e-5
    level = scipy.stats.gamma.cdf(random.gamma(key(), shape), shape)
    above, below = scipy.stats.gamma.ppf(level, [shape + h, shape - h])
    (slope,) = jaxcheck.numerical_grad(lambda a: random.gamma(key(), a), shape).value
    assert slope == pytest.approx((above - below) / (2 * h), 1e-7)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_fault_around_the_sampler_is_caught_and_named(side):
    off = tap(lambda g: 1.001 * g)

    def f(a):
        return off(random.gamma(key(), a)) if side == "after" else random.gamma(key(), off(a))

    report = jaxcheck.check(f, array(0.7, 2.5))
    assert report.verdict == "wrong" and [x.name for x in report.culprits] == ["tapped"], report


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "wrong")])
def test_a_rule_of_ones_own_for_a_sample_is_judged_by_the_cdf(factor, verdict):
    @jax.custom_jvp
    def sample(a):
        return random.gamma(key(), a)

    sample.defjvps(lambda t, x, a: factor * t * jax.lax.random_gamma_grad(a, x))
    assert jaxcheck.check(sample, array(0.7, 2.5)).verdict == verdict


@pytest.mark.slow
def test_a_sampler_whose_shape_is_fixed_gets_no_note():
    report = jaxcheck.check(lambda scale: jnp.log(scale * random.gamma(key(), 2.5)), 1.5)
    assert (report.verdict, report.notes) == ("pass", ())
