"""What long steps find in a closed half-precision kernel: `python -m benchmarks.kernels`.

NumPy in a callback stands in for a fused kernel. It computes in float32, and rounds what a fused
kernel would hold in half precision.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import jaxcheck

FACTORS = 1.0, 1.01, 1.03


def on_host(function, likes, *args):
    def run(*arrays):
        results = function(likes[0].dtype, *(np.asarray(x, "float32") for x in arrays))
        return [y.astype(like.dtype) for y, like in zip(results, likes, strict=True)]

    return jax.pure_callback(run, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in likes], *args)


def closed(forward, backward, factor):
    """The gradient of the first input is off by this factor."""

    @jax.custom_vjp
    def fused(*args):
        return on_host(forward, args[:1], *args)[0]

    def faulty(*arrays):
        first, *others = backward(*arrays)
        return [factor * first, *others]

    fused.defvjp(
        lambda *args: (fused(*args), args), lambda args, g: tuple(on_host(faulty, args, g, *args))
    )
    return fused


def norm(dtype, x):
    return [x / np.sqrt((x * x).mean(-1, keepdims=True))]


def norm_backward(dtype, g, x):
    (y,) = norm(dtype, x)
    return [(g - y * (g * y).mean(-1, keepdims=True)) / np.sqrt((x * x).mean(-1, keepdims=True))]


def weights(dtype, q, k):
    logits = np.where(np.tri(q.shape[-2], dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -np.inf)
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True)).astype(dtype).astype("float32")


def attention(dtype, q, k, v):
    return [weights(dtype, q, k) @ v]


def attention_backward(dtype, g, q, k, v):
    p = weights(dtype, q, k)
    out = (p @ v).astype(dtype).astype("float32")
    ds = p * (g @ v.mT - (g * out).sum(-1, keepdims=True)) / q.shape[-1] ** 0.5
    ds = ds.astype(dtype).astype("float32")
    return [ds @ k, ds.mT @ q, p.mT @ g]


KERNELS = {
    "RMS norm": (norm, norm_backward, [(256, 1024)]),
    "Causal attention": (attention, attention_backward, [(2, 2, 128, 64)] * 3),
}


def peer(f, args):
    try:
        check_grads(f, args, order=1, modes=["rev"])
    except (AssertionError, TypeError):
        return "fails"
    return "passes"


def main():
    print("| Kernel | dtype | Factor | jaxcheck | Resolution | Gradients' time | `check_grads` |")
    print("|---|---|---|---|---|---|---|")
    for name, (forward, backward, shapes) in KERNELS.items():
        for dtype in "bfloat16", "float16":
            rng = np.random.default_rng(0)
            args = [jnp.asarray(rng.standard_normal(shape), dtype) for shape in shapes]
            for factor in FACTORS:
                f = closed(forward, backward, factor)
                gradient = jax.jit(lambda *x, f=f: jax.vjp(f, *x)[1](x[0]))
                jax.block_until_ready(gradient(*args))
                start = time.perf_counter()
                for _ in range(20):
                    jax.block_until_ready(gradient(*args))
                unit, start = (time.perf_counter() - start) / 20, time.perf_counter()
                report = jaxcheck.check(f, *args)
                ratio, finest = (time.perf_counter() - start) / unit, report.leaves[0].resolution
                cells = f"{name}, {shapes[0]}", dtype, factor, report.verdict, f"{finest:.1%}"
                print(
                    "|", *(f"{x} |" for x in (*cells, f"{ratio:,.0f}", peer(f, args))), flush=True
                )


if __name__ == "__main__":
    main()
