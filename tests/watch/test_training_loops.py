"""`watch` under the conventions of optax and Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from tests.helpers import library
from tests.watch.common import FAILED, NET, PASSED, W, X, checker, counts, hasty_sin, jit


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_parameters_with_a_gradient_that_is_sharded_otherwise(kind):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(getattr(jax.sharding.AxisType, kind),))

    def loss(params):
        return jnp.sum(hasty_sin(params["faulty"])) + jnp.sum(jnp.sin(params["sound"]))

    with jax.set_mesh(mesh):
        params = jax.device_put({"faulty": X, "sound": X}, {"faulty": jax.P("d"), "sound": jax.P()})
        check, right = checker(loss), jax.device_put(np.cos(X), jax.P(None, "d"))
        assert check({"faulty": right, "sound": right}, params)[0] == PASSED
        found, _, text = check({"faulty": 1.01 * right, "sound": right}, params)
    assert found == FAILED and "(1 of 2 leaves)" in text and "1.01 times" in text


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
