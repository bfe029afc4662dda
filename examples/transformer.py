"""Check a small character-level transformer: once as it should be, once with a faulty rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcheck

# The opening of Pride and Prejudice, by Jane Austen (1813).
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife."
)
ALPHABET = sorted(set(TEXT))
WIDTH, HEADS, CONTEXT = 16, 2, 12


def swish(x):
    return x * jax.nn.sigmoid(x)


@jax.custom_vjp
def hasty_swish(x):
    return swish(x)


def hasty_swish_bwd(x, cotangent):
    gate = jax.nn.sigmoid(x)
    slope = gate + x * gate * (1 - gate)
    # The fault: swish is nearly flat below zero, but not quite.
    return (cotangent * jnp.where(x < 0, 0, slope),)


hasty_swish.defvjp(lambda x: (swish(x), x), hasty_swish_bwd)


def initial_parameters():
    rng = np.random.default_rng(0)

    def matrix(rows, columns):
        return jnp.asarray(rng.standard_normal((rows, columns)) / rows**0.5, jnp.float32)

    return {
        "embed": {"tokens": matrix(len(ALPHABET), WIDTH), "positions": matrix(CONTEXT, WIDTH)},
        "attention": {"qkv": matrix(WIDTH, 3 * WIDTH), "out": matrix(WIDTH, WIDTH)},
        "mlp": {"up": matrix(WIDTH, 2 * WIDTH), "down": matrix(2 * WIDTH, WIDTH)},
        "head": matrix(WIDTH, len(ALPHABET)),
    }


def batch_of_text(rows=4):
    tokens = [ALPHABET.index(char) for char in TEXT[: rows * (CONTEXT + 1)]]
    return jnp.asarray(tokens).reshape(rows, CONTEXT + 1)


def attend(weights, h):
    q, k, v = jnp.split((h @ weights["qkv"]).reshape(*h.shape[:2], HEADS, -1), 3, axis=-1)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return mixed.reshape(h.shape) @ weights["out"]


def loss(params, batch, activation=swish):
    h = params["embed"]["tokens"][batch[:, :-1]] + params["embed"]["positions"]
    h += attend(params["attention"], jax.nn.standardize(h))
    h += activation(jax.nn.standardize(h) @ params["mlp"]["up"]) @ params["mlp"]["down"]
    return optax.softmax_cross_entropy_with_integer_labels(h @ params["head"], batch[:, 1:]).mean()


def main():
    params, batch = initial_parameters(), batch_of_text()
    sound = jaxcheck.check(loss, params, batch)
    print(sound, end="\n\n", flush=True)
    faulty = jaxcheck.check(loss, params, batch, kwargs={"activation": hasty_swish})
    print(faulty)
    return sound, faulty


if __name__ == "__main__":
    main()
