"""Seeded random smooth programs, in which a fault can be planted."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

ACTIVATIONS = {
    "tanh": jnp.tanh,
    "sine": jnp.sin,
    "softplus": jax.nn.softplus,
    "gelu": lambda h: jax.nn.gelu(h, approximate=False),
    "silu": jax.nn.silu,
    "softsign": lambda h: h * jax.lax.rsqrt(1 + h * h),
    "log_softmax": jax.nn.log_softmax,
    "log_square": lambda h: jnp.log1p(h * h),
    "running_sum": lambda h: jnp.cumsum(h, -1) / 2,
}
HEADS = (
    lambda h: jnp.mean(h * h),
    lambda h: -jax.nn.log_softmax(h)[:, 0].mean(),
    lambda h: h,
    lambda h: (jnp.sin(h).sum(), h[0]),
)
NESTINGS = (
    lambda op: op,
    jax.jit,
    jax.checkpoint,
    lambda op: lambda h: jax.lax.map(op, h),
    lambda op: lambda h: jax.lax.cond(h[0, 0] < 1e3, op, jnp.cos, h),
)


@dataclasses.dataclass(frozen=True)
class Program:
    """`loss(params)`, and the name of the rule in which the fault sits."""

    loss: object
    params: dict
    suspect: str


def with_rule(function, name, fault=0.0):
    """`function` under a custom VJP that is `1 + fault` times the right one."""

    def primal(h):
        return function(h)

    def backward(h, cotangent):
        (gradient,) = jax.vjp(function, h)[1](cotangent)
        # As a sum, since bfloat16 would round a factor of 1.001 to 1 and plant nothing.
        return (gradient + fault * gradient if fault else gradient,)

    primal.__name__ = primal.__qualname__ = name
    op = jax.custom_vjp(primal)
    op.defvjp(lambda h: (function(h), h), backward)
    return op


def random_program(seed, dtype, fault=0.0):
    """Two to four layers, each with a custom rule; `fault` goes into one of them."""
    rng = np.random.default_rng(seed)
    widths = rng.integers(2, 7, rng.integers(3, 6))
    x = jnp.asarray(rng.standard_normal((rng.integers(2, 6), widths[0])), dtype)
    faulty, head = rng.integers(len(widths) - 1), HEADS[rng.integers(len(HEADS))]
    params, layers, names = {}, [], []
    for n, shape in enumerate(itertools.pairwise(widths)):
        params[f"w{n}"] = jnp.asarray(rng.standard_normal(shape) / np.sqrt(shape[0]), dtype)
        params[f"b{n}"] = jnp.asarray(0.3 * rng.standard_normal(shape[1]), dtype)
        kind = str(rng.choice(list(ACTIVATIONS)))
        names.append(f"{kind}_{n}")
        op = with_rule(ACTIVATIONS[kind], names[-1], fault if n == faulty else 0.0)
        layers.append(NESTINGS[rng.integers(len(NESTINGS))](op))

    def loss(params):
        h = x
        for n, layer in enumerate(layers):
            h = layer(h @ params[f"w{n}"] + params[f"b{n}"])
        return head(h)

    return Program(loss, params, names[faulty])
