"""Check an unedited Flax train step, then one that sums over microbatches, and catch a NaN."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import jaxcheck

MICROBATCHES = 4


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, use_bias=False, dtype=jnp.bfloat16)(x).astype(jnp.float32)
        x = x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-6)
        x = nn.Dropout(0.1, deterministic=False)(nn.gelu(x))
        return nn.Dense(3)(x)


@functools.partial(jax.jit, static_argnames="divisor", donate_argnames="state")
def step(state, batch, key, divisor=MICROBATCHES):
    def loss(params, rows, key):
        logits = state.apply_fn({"params": params}, rows["x"], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows["label"]).mean()

    pieces = jax.tree.map(lambda a: a.reshape(MICROBATCHES, -1, *a.shape[1:]), batch)
    keys = jax.random.split(jax.random.fold_in(key, state.step), MICROBATCHES)
    losses, gradients = jax.vmap(jax.value_and_grad(loss), (None, 0, 0))(state.params, pieces, keys)
    gradient = jax.tree.map(lambda g: g.sum(0) / divisor, gradients)
    metrics = {"loss": losses.mean(), "gradient_norm": optax.tree.norm(gradient)}
    return state.apply_gradients(grads=gradient), metrics


def initial_state(key):
    params = Classifier().init(key, jnp.ones((1, 5)))["params"]
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
    return TrainState.create(apply_fn=Classifier().apply, params=params, tx=optimiser)


def batches():
    """One row of batch 30 is all zeros, as a row of padding would be."""
    x = np.random.default_rng(0).standard_normal((50, 32, 5), dtype=np.float32)
    x[30, 17] = 0
    return [{"x": rows, "label": rows[:, :3].argmax(-1)} for rows in x]


def main():
    key = jax.random.key(0)
    state, data = initial_state(key), batches()
    reports = [
        jaxcheck.check_step(step, state, data[0], key),
        jaxcheck.check_step(step, state, data[0], key, kwargs={"divisor": 1}),
    ]
    guarded = jaxcheck.catch_nan(step)
    try:
        for batch in data:
            state, _ = guarded(state, batch, key)
    except jaxcheck.GradientError as error:
        print(f"Step {error.inputs[0].step} made a NaN.\n")
        reports.append(error.report)
    print(*reports, sep="\n\n")
    return reports


if __name__ == "__main__":
    main()
