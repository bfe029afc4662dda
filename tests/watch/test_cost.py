"""What `watch` puts into a step: no callback unless asked, little memory and few reductions."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from tests.watch.common import FAILED, NET, PASSED, W, X, Y, hasty_sin, jit, net_loss, recorded


def quiet_step(warn=False):
    """A new function each time. Its faulty rule makes the check take sequences of differences."""
    watcher = jaxcheck.watch(warn=warn)

    def step(gradient, w):
        state = watcher.update(gradient, watcher.init(w), w, value_fn=lambda w: hasty_sin(w).sum())
        return jnp.stack(state[1][1:4])

    return jax.jit(step)


@pytest.mark.slow
def test_without_warnings_a_step_has_no_callback_and_can_be_exported():
    assert "callback" in quiet_step(warn=True).lower(W, W).as_text()
    assert "callback" not in quiet_step().lower(W, W).as_text()
    step = jit(jax.export.deserialize(jax.export.export(quiet_step())(W, W).serialize()).call)
    with recorded() as messages:
        assert tuple(step(np.cos(W), W)) == PASSED
        assert tuple(step(1.01 * np.cos(W), W)) == FAILED
    assert not messages


@pytest.mark.slow
def test_without_warnings_a_step_enters_the_persistent_cache(tmp_path):
    from jax.experimental.compilation_cache import compilation_cache

    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        for _ in range(2):
            quiet_step().lower(W, W).compile()
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
    assert len(list(tmp_path.glob("jit_step-*-cache"))) == 1


def test_the_check_recomputes_what_checkpoint_recomputes():
    watcher = jaxcheck.watch(warn=False)

    def barriers(layer):
        def step(gradient, w):
            return watcher.update(gradient, watcher.init(w), w, value_fn=lambda w: layer(w).sum())

        return jax.jit(step).lower(W, W).as_text().count("optimization_barrier")

    # One in the float64 gradient, and one in the gradient that measures rounding.
    assert barriers(jax.checkpoint(lambda w: jnp.sin(jnp.sin(w)))) == barriers(jnp.sin) + 2


@functools.cache
def compiled_check(widths):
    """A check of a chain of matrices on one row, whose activations take next to no memory."""
    watcher = jaxcheck.watch(warn=False)

    def loss(params):
        return jnp.sum(functools.reduce(lambda x, w: jnp.tanh(x @ w), params, jnp.ones(widths[0])))

    def step(gradient, state, params):
        return watcher.update(gradient, state, params, value_fn=loss)[1]

    params = [jnp.zeros(shape) for shape in itertools.pairwise(widths)]
    on_host = jax.device_put((params, watcher.init(params), params), jax.devices("cpu")[0])
    return jax.jit(step).lower(*on_host).compile()


def test_a_check_reserves_few_copies_of_the_parameters():
    reserved = compiled_check((300, 300, 300)).memory_analysis().temp_size_in_bytes
    assert reserved < 5 * (2 * 300 * 300 * 8)  # In float64.


@pytest.mark.slow
def test_a_check_holds_few_reductions():
    # On CPU each one costs allocations on every step, with a check or without.
    assert 0 < compiled_check((300, 300, 300)).as_text().count("to_apply=") < 50


@pytest.mark.slow
def test_a_step_does_not_copy_its_donated_parameters():
    optimiser = optax.chain(jaxcheck.watch(warn=False), optax.sgd(0.1))

    def step(params, state):
        gradient = jax.grad(net_loss)(params, X, Y)
        updates, state = optimiser.update(gradient, state, params, value_fn=net_loss, x=X, y=Y)
        return optax.apply_updates(params, updates), state

    on_host = jax.device_put((NET, optimiser.init(NET)), jax.devices("cpu")[0])
    text = jax.jit(step, donate_argnums=0).lower(*on_host).compile().as_text()
    assert not re.search(r"= f32\[4,32\]\S* copy\(", text[text.index("ENTRY") :])
