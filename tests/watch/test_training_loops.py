"""`watch` under the conventions of optax and Flax, and cheap enough to leave on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from tests.helpers import library
from tests.watch.common import FAILED, NET, PASSED, W, X, counts, hasty_sin, jit, recorded


def test_the_complex_gradient_that_descends_passes_and_the_one_that_climbs_fails():
    def loss(z):
        return jnp.sum(jnp.abs(z - 2j) ** 2)

    z, optimiser = 1j * W, optax.chain(jaxcheck.watch(warn=False), optax.sgd(0.1))
    update = jit(lambda gradient: optimiser.update(gradient, optimiser.init(z), z, value_fn=loss))
    updates, state = update(optax.tree.conj(jax.grad(loss)(z)))
    assert loss(z + updates) < loss(z) and counts(state) == PASSED
    updates, state = update(jax.grad(loss)(z))
    assert loss(z + updates) > loss(z) and counts(state) == FAILED


def test_tree_map_params_shards_the_state_of_a_chain():
    optimiser = optax.chain(jaxcheck.watch(), optax.adam(0.1))
    state = optimiser.init(NET)
    ones = optax.tree_map_params(optimiser, jnp.ones_like, state)
    assert jax.tree.structure(ones) == jax.tree.structure(state)
    assert ones[1][0].mu["b"].all() and not any(ones[0].errors.values())

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("d"), jax.P()))
    shardings = optax.tree_map_params(
        optimiser,
        lambda _, sharding: sharding,
        state,
        dict.fromkeys(NET, split),
        transform_non_params=lambda _: whole,
    )
    placed = jax.device_put(state, shardings)
    assert (placed[0].errors["params/w"].sharding, placed[1][0].mu["w"].sharding) == (whole, split)


def quiet_step(warn=False):
    """A new function each time. Its faulty rule makes the check take sequences of differences."""
    watcher = jaxcheck.watch(warn=warn)

    def step(gradient, w):
        state = watcher.update(gradient, watcher.init(w), w, value_fn=lambda w: hasty_sin(w).sum())
        return jnp.stack(state[1][1:4])

    return jax.jit(step)


def test_without_warnings_a_step_has_no_callback_and_can_be_exported():
    assert "callback" in quiet_step(warn=True).lower(W, W).as_text()
    assert "callback" not in quiet_step().lower(W, W).as_text()
    step = jit(jax.export.deserialize(jax.export.export(quiet_step())(W, W).serialize()).call)
    with recorded() as messages:
        assert tuple(step(np.cos(W), W)) == PASSED
        assert tuple(step(1.01 * np.cos(W), W)) == FAILED
    assert not messages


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
    assert (barriers(jnp.sin), barriers(jax.checkpoint(lambda w: jnp.sin(jnp.sin(w))))) == (0, 2)


def test_train_state_is_told_how_to_pass_the_loss():
    states = library("flax.training.train_state")
    state = states.TrainState.create(apply_fn=None, params={"w": W}, tx=jaxcheck.watch())
    with pytest.raises(jaxcheck.UsageError, match=r"state\.tx\.update.*training\.md#flax"):
        state.apply_gradients(grads={"w": W})
    with pytest.raises(jaxcheck.UsageError, match=r"value_fn=loss\)\.$"):
        state.tx.update({"w": W}, state.opt_state, state.params)


def test_nnx_is_told_how_to_pass_the_loss():
    nnx = library("flax.nnx")

    def loss(model):
        return model(X).sum()

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, jaxcheck.watch(), wrt=nnx.Param)
    with pytest.raises(jaxcheck.UsageError, match=r"nnx\.Optimizer.*training\.md#flax"):
        optimiser.update(model, nnx.grad(loss)(model))
    with pytest.raises(TypeError, match=r"(?s)nnx\.merge.*training\.md#flax"):
        optimiser.update(model, nnx.grad(loss)(model), value_fn=loss)
