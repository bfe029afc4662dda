"""Catch microbatch gradients that are summed where they should be averaged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcheck

MICROBATCHES = 4
OPTIMISER = optax.chain(jaxcheck.watch(every=100), optax.adam(1e-2))


def loss(params, x, y):
    return jnp.mean((jax.nn.relu(x @ params["hidden"]) @ params["out"] - y) ** 2)


@jax.jit
def step(params, state, x, y, divisor):
    pieces = x.reshape(MICROBATCHES, -1, x.shape[-1]), y.reshape(MICROBATCHES, -1)
    gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(params, *pieces)
    gradient = jax.tree.map(lambda g: g.sum(0) / divisor, gradients)
    updates, state = OPTIMISER.update(gradient, state, params, value_fn=loss, x=x, y=y)
    return optax.apply_updates(params, updates), state


def train(divisor):
    rng = np.random.default_rng(0)
    params = {"hidden": jnp.float32(rng.normal(size=(3, 16))), "out": jnp.zeros(16, "float32")}
    state = OPTIMISER.init(params)
    for _ in range(300):
        x = rng.standard_normal((32, 3), dtype=np.float32)
        params, state = step(params, state, x, np.sin(x[:, 0]), divisor)
    failed = int(optax.tree_utils.tree_get(state, "failed_checks"))
    print(f"Divided by {divisor}: loss {loss(params, x, np.sin(x[:, 0])):.4f}, {failed} failed")
    return failed


def main():
    # Adam hides the factor, so both runs reach the same loss. Only the watch tells them apart.
    return [train(MICROBATCHES), train(1)]


if __name__ == "__main__":
    main()
