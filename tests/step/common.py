"""A small model, and steps that are built around it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.helpers import randn

PARAMS = {"a": randn(3, 3, scale=0.6), "b": randn(3, 3, seed=1, scale=0.6), "c": randn(seed=2)}
X = randn(8, 3, seed=3)
ADAM = optax.adam(1e-2)


def loss(params, x, activation=jnp.tanh):
    return jnp.mean((activation(x @ params["a"]) @ params["b"] + params["c"] - 1) ** 2)


def updated(optimiser, gradient, params, state):
    updates, state = optimiser.update(gradient, state, params)
    return optax.apply_updates(params, updates), state


def step_of(objective=loss, optimiser=ADAM, change=lambda gradient: gradient):
    def step(params, state, x):
        value, gradient = jax.value_and_grad(objective)(params, x)
        return *updated(optimiser, change(gradient), params, state), value

    return step


def arguments(optimiser=ADAM, params=PARAMS):
    params = jax.tree.map(jnp.copy, params)
    return params, optimiser.init(params), X


def times(factor):
    return lambda gradient: jax.tree.map(lambda g: factor * g, gradient)


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))


def replicated(tree):
    return jax.tree.map(lambda x: jnp.stack([x, x]), tree)
