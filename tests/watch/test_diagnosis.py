"""What `watch` says of a fault in the whole tree, and the faults of scaling and accumulation."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxcheck
from tests.helpers import randn
from tests.step.common import PARAMS, X, loss, mesh, times
from tests.watch.common import FAILED, PASSED, UNSURE, checker, counts, jit


@pytest.mark.slow
def test_one_sentence_for_the_whole_tree():
    check, gradient = checker(loss), jax.grad(loss)(PARAMS, X)
    on_mesh = jax.device_put((times(2)(gradient), PARAMS), jax.NamedSharding(mesh(), jax.P()))
    message = check(*on_mesh, x=X)[2]
    assert (
        "Every leaf is 2.000 times the true gradient, and the axis 'data' has 2 devices" in message
    )
    assert message.count("times the true") == 1
    message = check(gradient | {"a": gradient["b"], "b": gradient["a"]}, PARAMS, x=X)[2]
    assert "The gradients of params/a and params/b are swapped." in message
    assert "swapped" not in check(gradient | {"a": gradient["b"], "b": X[:3]}, PARAMS, x=X)[2]


@pytest.mark.slow
def test_a_float16_gradient_that_is_unscaled_twice_fails():
    def faint(w):
        return 1e-6 * jnp.mean(
            jnp.tanh(X.astype("float16") @ w.astype("float16")).astype(float) ** 2
        )

    w, check, scale = randn(3, 5, scale=0.5), checker(faint), 2.0**15
    gradient = jax.grad(lambda w: scale * faint(w))(w)
    assert check(gradient / scale, w)[0] == PASSED
    assert check(gradient / scale**2, w)[0] == FAILED
    assert check(jax.grad(faint)(w), w)[0] == UNSURE  # It was lost to rounding.


@pytest.mark.slow
def test_inside_multi_steps_it_sees_a_biased_accumulation():
    optimiser = optax.MultiSteps(optax.chain(jaxcheck.watch(1, warn=False), optax.sgd(0.1)), 2)

    @jit
    def step(state, gradient):
        return optimiser.update(gradient, state, PARAMS, value_fn=loss, x=X)[1]

    for split, outcome in (4, PASSED), (2, FAILED):
        state = optimiser.init(PARAMS)
        for rows in X[:split], X[split:]:
            state = step(state, jax.grad(loss)(PARAMS, rows))
        assert counts(state) == outcome
