"""A few numbers that stand for an array whatever its layout, so that arrays need not be kept."""

from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Floats

# Shares of the sorted elements. None is a simple fraction, so each picks the same element again
# when an array is repeated.
_SHARES = (np.arange(14) + 2**-0.5) / 14.3
# A larger array is not sorted.
MOST_SORTED = 2**22
LENGTH = len(_SHARES) + 5


def sketch(array: Any) -> Floats:
    """The mean magnitude, the root mean square, the mean and some order statistics."""
    values = np.ravel(array, "K")
    values = values.view(values.real.dtype) if values.dtype.kind == "c" else values
    values = values.astype(np.float64, copy=False)
    if not np.isfinite(values).all():
        values = values[np.isfinite(values)]
    if not values.size:
        return np.zeros(LENGTH)
    with np.errstate(over="ignore"):
        sizes = np.abs(values).mean(), np.sqrt(values @ values / values.size)
    picks = np.zeros(len(_SHARES))
    if values.size <= MOST_SORTED:
        picks = np.sort(values)[(_SHARES * values.size).astype(int)]
    return np.nan_to_num([*sizes, values.mean(), values.min(), values.max(), *picks])


def distance(own: Floats, others: Floats) -> Floats:
    """The largest relative gap from one sketch to each of several.

    A number near zero is measured against the small elements, as a mask may make others huge.
    """
    sizes = np.abs(own)
    sizes[2] = own[0]  # The mean cancels.
    known = sizes[3:][sizes[3:] > 0]
    floor = np.quantile(known, 0.25) if known.size else np.finfo(float).tiny
    with np.errstate(over="ignore"):
        return np.asarray((np.abs(others - own) / np.maximum(sizes, floor)).max(-1))


def is_telling(own: Floats, size: int) -> bool:
    """Whether a match is more than chance: zeros, ones and masks occur all over a program."""
    distinct = np.unique(own[3:])
    return bool(distinct.size > 3 or (size <= 3 and (distinct % 0.5 != 0).any()))
