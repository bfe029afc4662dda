"""`hunt` closes in on an overflow from the side where the function is finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.helpers import array, distorted, flat, pasted, with_rule

X = array(0.3, -1.2, 0.7)
CLOSED_IN = "just short of an overflow"


def naive_softplus(x):
    """From 87.3, the reciprocal in the slope of `log` is too small for float32."""
    return jnp.log(1 + jnp.exp(x))


def naive_tanh(x):
    """It overflows to NaN, and the slope of the quotient squares its denominator long before."""
    quotient = with_rule(
        lambda e: (e - 1) / (e + 1), lambda g, e: g / (e + 1) - g * (e - 1) / (e + 1) ** 2
    )
    return quotient(jnp.exp(x))


# cosh is finite up to 89.4, and exp only up to 88.7.
hasty_cosh = with_rule(jnp.cosh, lambda g, x: g * ((jnp.exp(x) - jnp.exp(-x)) / 2))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("f", "x", "verdict", "low", "high"),
    [
        (naive_softplus, 0.3, "imprecise", 87, 89),
        (naive_softplus, X, "imprecise", 87, 89),
        (hasty_cosh, 0.3, "nonfinite", 88.7, 89.5),
        (naive_tanh, 0.3, "imprecise", 43, 89),
    ],
    ids=["softplus", "one element of several", "cosh", "overflow to NaN"],
)
def test_a_gradient_that_is_lost_before_the_value(f, x, verdict, low, high):
    found = jaxcheck.hunt(f, x, points=64)
    assert found.worst.verdict == verdict, found
    assert low < np.abs(found.worst_args[0]).max() < high
    assert np.isfinite(f(*found.worst_args)).all()
    assert pasted(found, **{"f": f, f.__name__: f}).verdict == verdict


@pytest.mark.sampled(1)
def test_a_rule_that_is_wrong_only_near_the_overflow(dtype):
    most = float(jnp.finfo(dtype).max)
    # No comparison gives the place away.
    f = distorted(jnp.exp, lambda g, x: g * (1 - jnp.tanh(jnp.exp(x - np.log(most) + 2) ** 8) / 2))
    found = jaxcheck.hunt(f, jnp.asarray(0.3, dtype), points=64)
    assert found.verdict == "wrong", found
    assert np.log(most) - 5 < found.worst_args[0] < np.log(most)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "f",
    [
        jnp.exp,
        jnp.cosh,
        lambda x: jnp.exp(x / 2),
        lambda x: jnp.sum(x * jnp.exp(x)),
        lambda x: 3**x,
        lambda x: jnp.exp(1.5 * x),
    ],
    ids=["exp", "cosh", "slope below the value", "slope above the value", "power", "rounded"],
)
def test_sound_functions_stay_quiet(f, dtype):
    found = jaxcheck.hunt(f, X.astype(dtype), points=100)
    assert found.ok, found
    assert CLOSED_IN in flat(found) and len(found) <= 100
    largest = max(float(jnp.abs(f(*found.args_at(n))).max()) for n in range(len(found)))
    assert largest > float(jnp.finfo(dtype).max) / 1e4


@pytest.mark.parametrize("f", [jnp.log, jnp.arctanh, lambda x: jnp.sqrt(x + 1.7)])
def test_a_pole_or_the_edge_of_a_domain_is_no_overflow(f):
    found = jaxcheck.hunt(f, 0.3, points=64)
    assert found.ok and "where f is not finite" in flat(found)
    assert CLOSED_IN not in flat(found)


def test_the_points_keep_to_their_set():
    options = {"constraints": {"x": "symmetric"}, "points": 100}
    found = jaxcheck.hunt(lambda x: jnp.exp(x).sum(), jnp.eye(2) + 0.3, **options)
    assert found.ok and CLOSED_IN in flat(found)
    points = np.array([found.args_at(n)[0] for n in range(len(found))])
    assert ((points > 87) & (points < 89)).any() and (points == points.mT).all()


def test_a_function_that_cannot_be_traced_and_refuses_some_points():
    def f(x):
        if 50 < jax.lax.stop_gradient(x) < 60:
            raise ValueError("Not here.")
        return jnp.exp(x)

    found = jaxcheck.hunt(f, 0.3, points=16)
    assert found.ok and CLOSED_IN in flat(found)
