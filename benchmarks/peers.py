"""The other ways to check every coordinate."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks import models
from benchmarks.measure import seconds

CHUNKS, SAMPLE = (1, 4, 8, 16, 32, 128), 1024


def by_hand(loss, params, step=1e-6):
    """Central differences with jit and vmap over the flat vector, at their fastest chunk size."""
    flat, unravel = ravel_pytree(params)

    @jax.jit
    @jax.vmap
    def slopes(index):
        up, down = (loss(unravel(flat.at[index].add(h))) for h in (step, -step))
        return (up - down) / (2 * step)

    def run(chunk, count):
        return [np.asarray(slopes(first + np.arange(chunk))) for first in range(0, count, chunk)]

    def time_of(chunk):
        run(chunk, chunk)
        return seconds(lambda: run(chunk, SAMPLE))

    fastest = min(CHUNKS, key=time_of)
    return lambda: run(fastest, flat.size)


def torch_gradcheck():
    """`torch.autograd.gradcheck` with its defaults, on the same MLP and the same numbers."""
    import torch

    params, x, y = jax.tree.map(torch.from_numpy, models.mlp_arrays())
    leaves = jax.tree.leaves(params)

    def loss(*leaves):
        return models.mlp_loss(list(zip(leaves[::2], leaves[1::2], strict=True)), x, y, torch.tanh)

    return lambda: torch.autograd.gradcheck(loss, [leaf.requires_grad_() for leaf in leaves])
