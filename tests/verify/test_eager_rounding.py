"""A function that cannot be traced must not pass with a gradient that rounding has lost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcheck
from tests.helpers import array, flat, untraceable, wave, with_rule

KEY, X = jax.random.key(0), array(0.3, -0.5, 0.9, 0.1)
in_numpy = with_rule(lambda x: jnp.asarray(np.sin(x)), lambda g, x: g * np.cos(x))


def noisy(x):
    kept = x * jax.random.bernoulli(KEY, 0.7, x.shape)
    return kept + jax.random.normal(KEY, x.shape, x.dtype) / 10


def logged(x):
    assert float(lax.stop_gradient(x).sum()) < 10 and np.asarray(x > 0).any()
    return noisy(x)


def absorbed(x):
    return (x + 1e8 - 1e8) ** 2


def saturated(x):
    return jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x + 25), 1e-12))


BODIES = {
    "plain": lambda x: x,
    "random": noisy,
    "float32 only": lambda x: lax.mul(x, jnp.float32(1.5)),
    "logged": logged,
    "numpy in a rule": lambda x: in_numpy(noisy(x)),
    "transformed": lambda x: jax.checkpoint(jax.nn.softplus)(jax.vmap(wave)(noisy(x))),
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(
    ("head", "verdict"),
    [(jnp.tanh, "pass"), (absorbed, "inconclusive"), (saturated, "inconclusive")],
)
def test_a_gradient_that_wider_arithmetic_changes_does_not_pass(body, head, verdict):
    def f(x):
        y = BODIES[body](x)
        return (head(y) + y).sum()

    report = jaxcheck.check(untraceable(f), X)
    assert report.verdict == verdict and "eagerly" in flat(report), report


def test_a_function_that_is_written_for_its_dtype_passes():
    f = untraceable(lambda x: (x * 1e7 * jnp.finfo(x.dtype).eps).sum())
    assert jaxcheck.check(f, X).verdict == "pass"


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1e8, "inconclusive")])
def test_a_gradient_in_numpy_is_run_on_wider_inputs(convert, offset, verdict):
    def lost(x):
        return np.asarray(x) + offset - offset

    report = jaxcheck.check(lambda x: lost(x) @ lost(x), convert(X), grad=lambda x: 2 * lost(x))
    assert report.verdict == verdict, report


def test_state_that_the_function_keeps_is_left_as_plain_arrays():
    state = {"calls": jnp.zeros((), int), "mean": jnp.zeros(())}

    def f(x):
        y = noisy(x).sum()
        state["calls"] += 1
        state["mean"] = 0.9 * state["mean"] + 0.1 * lax.stop_gradient(y).astype("float32")
        return y

    assert jaxcheck.check(untraceable(f), X).verdict == "pass"
    assert not any(isinstance(x, jax.core.Tracer) for x in state.values())


def through_half(x, offset=0.0):
    return jnp.sin((x + offset).astype("float16").astype(x.dtype) - offset).sum()


@pytest.mark.parametrize(("unit", "verdict"), [(1, "pass"), (1e-10, "wrong")])
def test_a_cast_is_found_between_inputs_and_outputs_in_float64(x64, unit, verdict):
    f = untraceable(lambda x: unit * through_half(x))
    assert jaxcheck.check(f, X.astype("float64")).verdict == verdict


def test_the_wide_treads_of_a_cast_after_an_offset_confirm_no_zero():
    lost = with_rule(lambda x: x, lambda g, x: 0 * g)
    assert not jaxcheck.check(untraceable(lambda x: lost(through_half(x, 300.0))), X).ok


def test_a_dead_unit_beside_a_cast_is_still_a_zero():
    f = untraceable(lambda x: jax.nn.relu(x.astype("float16") - 5).astype(x.dtype).sum() + 1)
    assert jaxcheck.check(f, X).verdict == "pass"
