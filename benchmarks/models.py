"""Seeded models for the benchmarks. Each gives a loss and its parameters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

MLP_WIDTHS = (64, 128, 128, 128, 10)


def mlp_arrays(widths=MLP_WIDTHS):
    rng = np.random.default_rng(0)
    params = [
        (rng.standard_normal((m, n)) / m**0.5, 0.1 * rng.standard_normal(n))
        for m, n in itertools.pairwise(widths)
    ]
    return params, rng.standard_normal((32, widths[0])), rng.standard_normal((32, widths[-1]))


def mlp_loss(params, x, y, tanh=jnp.tanh):
    for w, b in params[:-1]:
        x = tanh(x @ w + b)
    return ((x @ params[-1][0] + params[-1][1] - y) ** 2).mean()


def mlp(widths=MLP_WIDTHS):
    params, x, y = jax.tree.map(jnp.asarray, mlp_arrays(widths))
    return lambda params: mlp_loss(params, x, y), params


def transformer(layers=2, width=32, heads=4, tokens=16, batch=4, vocabulary=64):
    rng = np.random.default_rng(0)

    def matrix(m, n):
        return rng.standard_normal((m, n)) / m**0.5

    def layer():
        shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 2), "down": (2, 1)}
        gains = {name: 1 + 0.1 * rng.standard_normal(width) for name in ("gain1", "gain2")}
        return gains | {name: matrix(m * width, n * width) for name, (m, n) in shapes.items()}

    ids = rng.integers(vocabulary, size=(batch, tokens + 1))
    params = {
        "embed": matrix(vocabulary, width),
        "position": matrix(tokens, width),
        "layers": [layer() for _ in range(layers)],
        "head": matrix(width, vocabulary),
    }

    def loss(params):
        x = params["embed"][ids[:, :-1]] + params["position"]
        for p in params["layers"]:
            packed = jnp.split(jax.nn.standardize(x) * p["gain1"] @ p["qkv"], 3, -1)
            q, k, v = (part.reshape(batch, tokens, heads, -1) for part in packed)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
            weights = jax.nn.softmax(jnp.where(np.tri(tokens, dtype=bool), scores, -1e9))
            x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ p["out"]
            x += jax.nn.gelu(jax.nn.standardize(x) * p["gain2"] @ p["up"]) @ p["down"]
        scores = jax.nn.log_softmax(x @ params["head"])
        return -jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean()

    return loss, jax.tree.map(jnp.asarray, params)


def cnn(side=12, batch=4):
    rng = np.random.default_rng(0)
    shapes = {"conv1": (3, 3, 3, 8), "conv2": (3, 3, 8, 16), "dense": (side * side, 10)}
    params = {
        name: {
            "w": rng.standard_normal(shape) / np.prod(shape[:-1]) ** 0.5,
            "b": 0.1 * rng.standard_normal(shape[-1]),
        }
        for name, shape in shapes.items()
    }
    images, labels = rng.standard_normal((batch, side, side, 3)), rng.integers(10, size=batch)

    def loss(params):
        x, window = images, (1, 2, 2, 1)
        for p in params["conv1"], params["conv2"]:
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, p["w"], (1, 1), "SAME", dimension_numbers=layout)
            x = jax.nn.relu(x + p["b"])
            x = jax.lax.reduce_window(x, 0.0, jax.lax.add, window, window, "VALID") / 4
        logits = x.reshape(batch, -1) @ params["dense"]["w"] + params["dense"]["b"]
        return -jax.nn.log_softmax(logits)[np.arange(batch), labels].mean()

    return loss, jax.tree.map(jnp.asarray, params)


def relu_net(depth, width, batch):
    """A residual net in float32, with two leaves in each layer."""
    rng = np.random.default_rng(0)

    def drawn(scale, *shape):
        return jnp.asarray(scale * rng.standard_normal(shape), "float32")

    inputs = drawn(1, batch, width)

    def loss(params):
        x = inputs
        for w, b in params:
            x += jax.nn.relu(x @ w + b) / depth
        return jnp.mean(x**2)

    return loss, [(drawn(width**-0.5, width, width), drawn(0.1, width)) for _ in range(depth)]


def flax_transformer(layers=4, width=64, heads=4, tokens=16, batch=4, vocabulary=64):
    from flax import linen

    ids = np.random.default_rng(0).integers(vocabulary, size=(batch, tokens + 1))
    inputs, targets = ids[:, :-1], ids[:, 1:]

    class Transformer(linen.Module):
        @linen.compact
        def __call__(self):
            x, mask = linen.Embed(vocabulary, width)(inputs), linen.make_causal_mask(inputs)
            for _ in range(layers):
                x += linen.SelfAttention(heads)(linen.LayerNorm()(x), mask=mask)
                hidden = linen.Dense(4 * width)(linen.LayerNorm()(x))
                x += linen.Dense(width)(linen.gelu(hidden))
            logits = linen.Dense(vocabulary)(x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return Transformer().apply, Transformer().init(jax.random.key(0))
