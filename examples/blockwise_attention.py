"""Compare a blockwise attention with a hand-written backward pass against plain attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcheck

BLOCK = 8


def plain_attention(q, k, v):
    return jax.nn.softmax(q @ k.T / q.shape[1] ** 0.5) @ v


def in_blocks(rows):
    return rows.reshape(-1, BLOCK, rows.shape[1])


def attend(q, k, v):
    """The output and the log of the softmax's denominator, one block of keys at a time."""

    def merge(state, block):
        (mixed, log_total), (keys, values) = state, block
        scores = q @ keys.T / q.shape[1] ** 0.5
        merged = jnp.logaddexp(log_total, jax.nn.logsumexp(scores, axis=1, keepdims=True))
        return (
            mixed * jnp.exp(log_total - merged) + jnp.exp(scores - merged) @ values,
            merged,
        ), None

    start = jnp.zeros_like(q), jnp.full((len(q), 1), -jnp.inf)
    return jax.lax.scan(merge, start, (in_blocks(k), in_blocks(v)))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def blockwise_attention(q, k, v, faulty=False):
    return attend(q, k, v)[0]


def blockwise_fwd(q, k, v, faulty):
    mixed, log_total = attend(q, k, v)
    return mixed, (q, k, v, mixed, log_total)


def blockwise_bwd(faulty, residuals, cotangent):
    q, k, v, mixed, log_total = residuals
    scale = q.shape[1] ** -0.5
    baseline = jnp.sum(cotangent * mixed, axis=1, keepdims=True)

    def for_block(block):
        keys, values = block
        weights = jnp.exp(scale * q @ keys.T - log_total)
        by_scores = scale * weights * (cotangent @ values.T - baseline)
        return by_scores @ keys, by_scores.T @ q, weights.T @ cotangent

    by_q, by_k, by_v = jax.lax.map(for_block, (in_blocks(k), in_blocks(v)))
    if faulty:  # As if the loop had ended one block early.
        by_k = by_k.at[-1].set(0)
    return by_q.sum(0), by_k.reshape(k.shape), by_v.reshape(v.shape)


blockwise_attention.defvjp(blockwise_fwd, blockwise_bwd)


def main():
    q, k, v = np.random.default_rng(0).standard_normal((3, 32, 8), dtype=np.float32)
    reports = []
    for faulty in (False, True):
        kernel = functools.partial(blockwise_attention, faulty=faulty)
        reports.append(jaxcheck.compare(kernel, plain_attention, q, k, v))
        print(reports[-1], end="\n\n")
    return reports


if __name__ == "__main__":
    main()
