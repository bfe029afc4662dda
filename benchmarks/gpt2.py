"""distilgpt2 (Hugging Face, Apache-2.0) as a short JAX forward pass over its published weights."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, HEADS, TOKENS = 6, 12, 32
TEXT = (
    "We compare the slope that a program claims with the slope that its values show and when the "
    "two differ by more than rounding can explain we know that one of them must be wrong"
)


def load():
    """The weights and a batch of tokens. The first call downloads 350 MB."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    def fetch(name):
        return hf_hub_download("distilbert/distilgpt2", name)

    weights = {
        name.removeprefix("transformer."): jnp.asarray(array)
        for name, array in load_file(fetch("model.safetensors")).items()
        if not name.endswith(".attn.bias")  # The causal mask.
    }
    # Each word of the text is one token, and the vocabulary writes its leading space as U+0120.
    vocabulary = json.loads(pathlib.Path(fetch("vocab.json")).read_text("utf-8"))
    ids = [vocabulary["\u0120" + word] for word in TEXT.split()]
    return weights, jnp.asarray(ids[: TOKENS + 1])


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def faulty_layer_norm(argument):
    """A layer norm whose gradient for one argument is 1% too large."""

    def faulty_layer_norm_bwd(args, cotangent):
        gradients = list(jax.vjp(layer_norm, *args)[1](cotangent))
        gradients[argument] *= 1.01
        return tuple(gradients)

    norm = jax.custom_vjp(layer_norm)
    norm.defvjp(lambda *args: (layer_norm(*args), args), faulty_layer_norm_bwd)
    return norm


def logits(weights, ids, norms=None, activation=jax.nn.gelu, reach=0):
    """`norms` maps a layer norm's name to a replacement, and the mask lets `reach` tokens leak."""

    def norm(name, x):
        apply = (norms or {}).get(name, layer_norm)
        return apply(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][ids] + weights["wpe.weight"][:TOKENS]
    for n in range(LAYERS):
        packed = dense(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x))
        q, k, v = (part.reshape(TOKENS, HEADS, -1) for part in jnp.split(packed, 3, -1))
        scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        attention = jax.nn.softmax(jnp.where(np.tri(TOKENS, k=reach, dtype=bool), scores, -1e9))
        mixed = jnp.einsum("hqk,khd->qhd", attention, v).reshape(TOKENS, -1)
        x += dense(f"h.{n}.attn.c_proj", mixed)
        hidden = activation(dense(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x)))
        x += dense(f"h.{n}.mlp.c_proj", hidden)
    return jnp.einsum("td,vd->tv", norm("ln_f", x), weights["wte.weight"])


def loss(weights, ids, norms=None):
    """Next-token cross-entropy."""
    chances = jax.nn.log_softmax(logits(weights, ids[:-1], norms))
    return -jnp.take_along_axis(chances, ids[1:, None], 1).mean()
