"""A model that fills its device, and a sweep of a million points: `python -m benchmarks.scale`.

It runs on JAX's default device, so the same command measures a GPU. Each side of each row has a
process of its own.
"""

import argparse
import functools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcheck
from benchmarks.measure import in_new_process, machine, peak_bytes, seconds

POINTS, INPUTS, HEAD = 10**6, 8, 64
fresh = functools.partial(in_new_process, "benchmarks.scale")


class Size(NamedTuple):
    depth: int
    width: int
    vocabulary: int
    tokens: int
    dtype: str


SIZES = {
    "100m": Size(12, 768, 8192, 32, "float32"),
    "1b": Size(18, 2048, 32768, 1024, "float32"),
    "7b": Size(33, 4096, 32768, 1024, "bfloat16"),
}
ROWS = {
    "scanned": "Layers under `scan`",
    "unrolled": "Layers in a Python loop",
    "huber": "With a Huber loss",
    "faulty": "With a rule 3% off, which is named",
    "rounded": "The same, where the rule has a bfloat16 constant",
    "float32": 'Layers under `scan`, with `widen="float32"`',
    "faulty32": "The same, with a rule 3% off, which is named",
}


def parameters(size, is_stacked):
    depth, width, vocabulary, _, dtype = size
    keys = iter(jax.random.split(jax.random.key(0), 6 * depth + 2))

    @functools.partial(jax.jit, static_argnums=1)
    def drawn(key, shape):
        return jax.random.normal(key, shape, dtype) * shape[-2] ** -0.5

    def layer(*stack):
        shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
        weights = {name: drawn(next(keys), (*stack, *shape)) for name, shape in shapes.items()}
        return weights | {"gains": jnp.ones((*stack, 2, width), dtype)}

    return {
        "embedding": drawn(next(keys), (vocabulary, width)) * vocabulary**0.5,
        "layers": layer(depth) if is_stacked else [layer() for _ in range(depth)],
        "readout": drawn(next(keys), (width, vocabulary)),
    }


def faulty_silu(dtype):
    """Its rule is too large by a factor that is held in this dtype."""

    @jax.custom_vjp
    def hasty_silu(x):
        return jax.nn.silu(x)

    def backward(x, g):
        return jax.vjp(jax.nn.silu, x)[1]((1.03 * g.astype(dtype)).astype(g.dtype))

    hasty_silu.defvjp(lambda x: (jax.nn.silu(x), x), backward)
    return hasty_silu


FAULTS = {"faulty": faulty_silu("float32"), "rounded": faulty_silu("bfloat16")}
FAULTS["faulty32"] = FAULTS["faulty"]


def normalised(x):
    mean_square = jnp.mean(jnp.square(x.astype("float32")), -1, keepdims=True)
    return (x / jnp.sqrt(mean_square + 1e-6)).astype(x.dtype)


def loss(params, ids, row):
    """A decoder that computes in bfloat16."""

    def block(x, layer):
        layer = jax.tree.map(lambda w: w.astype("bfloat16"), layer)
        inputs = normalised(x) * layer["gains"][0]
        heads = [(inputs @ layer[n]).reshape(len(x), -1, HEAD) for n in ("query", "key", "value")]
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ layer["out"]
        hidden = (normalised(x) * layer["gains"][1]) @ layer["up"]
        return x + FAULTS.get(row, jax.nn.silu)(hidden) @ layer["down"], None

    x = params["embedding"][ids[:-1]].astype("bfloat16")
    if row == "unrolled":
        x = functools.reduce(lambda x, layer: block(x, layer)[0], params["layers"], x)
    else:
        x = jax.lax.scan(jax.checkpoint(block), x, params["layers"])[0]
    logits = (normalised(x) @ params["readout"].astype("bfloat16")).astype("float32")
    value = optax.softmax_cross_entropy_with_integer_labels(logits, ids[1:]).mean()
    if row == "huber":
        value += optax.huber_loss(params["readout"][:8].astype("float32"), delta=0.03).mean()
    return value


def device_peak():
    stats = jax.devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_bytes()


def model(size, row, side):
    """Peak memory, less that of an idle process, and the times of a warm call and a first one."""
    jnp.zeros(1).block_until_ready()
    idle, size = device_peak(), SIZES[size]
    params = parameters(size, is_stacked=row != "unrolled")
    ids = np.random.default_rng(0).integers(size.vocabulary, size=size.tokens + 1)
    f = functools.partial(loss, ids=jnp.asarray(ids), row=row)
    run = functools.partial(jax.jit(jax.grad(f)), params)
    if side == "jaxcheck":
        widen = "float32" if row.endswith("32") else True
        checker = functools.cache(lambda: jaxcheck.Checker(f, params, widen=widen))

        def run():
            report = checker()(params)
            names = [culprit.name for culprit in report.culprits]
            expected = ("wrong", ["hasty_silu"]) if row in FAULTS else ("pass", [])
            assert (report.verdict, names) == expected, report

    first, warm = seconds(run), seconds(run, 1 if side == "jaxcheck" else 5)
    return device_peak() - idle, warm, first


def layer_of_eight(x):
    return jnp.mean(jnp.sin(x.reshape(2, 4) @ x.reshape(4, 2)) ** 2)


def sweep(side):
    """The time of a first call. By hand is one central difference in float64, under `vmap`."""
    points = np.random.default_rng(0).standard_normal((POINTS, INPUTS)).astype("float32")
    jnp.zeros(1).block_until_ready()
    check = jaxcheck.sweep  # Its modules are imported on first use, and JAX's import is not timed.

    def is_near(x, step=1e-6):
        moves, values = step * jnp.eye(INPUTS), jax.vmap(layer_of_eight)
        slopes = (values(x + moves) - values(x - moves)) / (2 * step)
        return jnp.allclose(jax.grad(layer_of_eight)(x), slopes, atol=1e-6)

    def run():
        if side == "jaxcheck":
            assert check(layer_of_eight, points).ok
        else:
            with jax.enable_x64(True):
                assert jax.jit(jax.vmap(is_near))(points.astype(float)).all()

    return seconds(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*ROWS, "sweep"])
    parser.add_argument("--size", choices=SIZES, default="100m")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.side:
        row = flags.rows[0]
        found = sweep(flags.side) if row == "sweep" else model(flags.size, row, flags.side)
        print(json.dumps(found))
        return
    print("| Work | Peak memory | Warm time | First time |\n|---|---|---|---|")
    for row in flags.rows:
        # A sweep is short, and the time by hand varies twofold with its page faults.
        runs = [
            [fresh(row, "--size", flags.size, "--side", side) for side in ("jaxcheck", "jax")]
            for _ in range(5 if row == "sweep" else 1)
        ]
        ours, theirs = np.median(runs, 0)
        if row == "sweep":
            print(f"| Sweep of {POINTS:,} points | | | {ours / theirs:.1f} |")
        else:
            memory, warm, first = np.divide(ours, theirs)
            print(f"| {ROWS[row]} | {memory:.2f} | {warm:.0f} | {first:.1f} |", flush=True)
    print(f"\n{machine()}")  # Last, since a process that has asked for a GPU holds most of it.


if __name__ == "__main__":
    main()
