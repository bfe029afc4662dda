"""Other values for the positions of `x`, which stay among those that `f` is likely to take."""

from typing import Any

import numpy as np

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.precision import double_dtype
from jaxcheck._numerics.arrays import typical
from jaxcheck._numerics.draws import random_weights

# A leak through a maximum or a scale shows only if the moved values become the largest.
LARGE, SMALL = 8.0, 0.3
DRAWS = 3


def alternatives(x: Any, rng: np.random.Generator) -> list[Any]:
    """A few arrays like `x`. Between them they change signs, sizes and which is the largest."""
    if not structure.is_inexact(x):
        return [_other_values(x, rng) for _ in range(DRAWS)]
    wide = x.astype(double_dtype(x.dtype))
    sizes = np.abs(wide[np.isfinite(wide)])
    scale, peak = typical(sizes) if sizes.size else 1.0, sizes.max(initial=0) or 1.0
    weights = random_weights(rng, x.shape)
    # The first keeps every sign, for a function that takes a root or a logarithm.
    signs = np.where(wide.real < 0, -1, 1)
    near = np.where(wide == 0, SMALL * scale * np.abs(weights), wide * (1 + SMALL * weights))
    flipped = -signs * scale * np.abs(random_weights(rng, x.shape))
    large = signs * LARGE * peak * np.abs(random_weights(rng, x.shape))
    return [values.astype(x.dtype) for values in (near, flipped, large)]


def _other_values(x: Any, rng: np.random.Generator) -> Any:
    """For each element another of the integers that occur, since those are known to be valid."""
    if x.dtype == bool:
        return x ^ (rng.random(x.shape) < 0.75) if x.size > len(x) else ~x
    values, places = np.unique(x, return_inverse=True)
    if values.size == 1:
        return np.where(x > 0, x - 1, x + 1).astype(x.dtype)
    return values[(places.reshape(x.shape) + rng.integers(1, values.size, x.shape)) % values.size]
