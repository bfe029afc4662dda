"""Check the kernels with a gradient that JAX ships, in bfloat16: as they are, and with a 3% fault.

Each goes through `check`, and through `compare` with plain code. Without its hardware a kernel is
interpreted. Give parts of names to run fewer.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcheck


def normal(*shape, seed=0, dtype="bfloat16"):
    return jnp.asarray(0.5 * np.random.default_rng(seed).standard_normal(shape), dtype)


def attention(q, k, v):
    """Causal and unscaled, with the positions and the features along the last two axes."""
    logits = jnp.einsum("...qd,...kd->...qk", q, k, preferred_element_type="float32")
    weights = jax.nn.softmax(jnp.where(np.tri(q.shape[-2], dtype=bool), logits, -jnp.inf))
    return (weights @ v).astype(q.dtype)


def tpu_flash_attention():
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    qkv = [normal(1, 1, 256, 128, seed=n) for n in range(3)]
    return functools.partial(flash_attention, causal=True), attention, qkv


def tpu_splash_attention():
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    mask = splash.MultiHeadMask([splash.CausalMask((256, 256))])
    qkv = [normal(1, 256, 128, seed=n) for n in range(3)]
    return splash.make_splash_mha_single_device(mask), attention, qkv


def tpu_gmm():
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    sizes = jnp.array([100, 20, 136])
    plain = functools.partial(jax.lax.ragged_dot, preferred_element_type="float32")
    args = [normal(256, 128), normal(3, 128, 128, seed=1)]
    return lambda x, w: gmm(x, w, sizes), lambda x, w: plain(x, w, sizes), args


def gpu_attention():
    from jax.experimental.pallas.ops.gpu import attention_mgpu as ops

    blocks = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
    config = ops.TuningConfig(64, 64, 2, **blocks)
    qkv = [normal(1, 128, 1, 64, seed=n, dtype="float16") for n in range(3)]
    plain = functools.partial(jax.nn.dot_product_attention, scale=1.0)
    return lambda *qkv: ops.attention(*qkv, config), plain, qkv


@jax.custom_vjp
def planted(x):
    return x


planted.defvjp(lambda x: (x, None), lambda _, g: ((1.03 * g.astype("float32")).astype(g.dtype),))


def audit(build):
    kernel, reference, args = build()

    def faulty(first, *rest):
        return kernel(planted(first), *rest)

    for label, f in ("as it is", kernel), ("with a fault", faulty):
        checked, compared = jaxcheck.check(f, *args), jaxcheck.compare(f, reference, *args)
        print(f"{build.__name__}, {label}: check {checked.verdict}, compare {compared.verdict}")


if __name__ == "__main__":
    # JAX's GPU attention asks for CUDA's version as it is traced, so it needs a GPU.
    on_gpu = [gpu_attention] if jax.default_backend() == "gpu" else []
    for build in [tpu_flash_attention, tpu_splash_attention, tpu_gmm, *on_gpu]:
        if any(part in build.__name__ for part in sys.argv[1:] or [""]):
            audit(build)
