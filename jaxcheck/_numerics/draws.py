"""The random numbers of a check."""

from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Floats

# The least size of a random weight.
SLOWEST = 0.5
# Odd multipliers that mix well: the golden ratio, and the two of MurmurHash3's finaliser.
_GOLDEN, _FIRST, _SECOND = np.uint32(0x9E3779B9), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


class Purpose:
    """Keys of the random streams."""

    COTANGENT, NUDGE, DIRECTION, NEARBY = range(4)
    POINTS, CONSTANTS, SPREAD, JOINT, KERNEL = range(5, 10)


def random_weights(rng: np.random.Generator, size: int | tuple[int, ...]) -> Floats:
    """Random signs and sizes between 1/2 and 3/2: none is so small that it hides an element."""
    draws = rng.uniform(-1, 1, size)
    return draws + np.copysign(0.5, draws)


def random_direction(rng: np.random.Generator, size: int) -> Any:
    """The same in float32, and in place: a large model's directions would not fit otherwise."""
    draws = rng.random(size, np.float32)
    draws *= 2
    draws += draws >= 1
    draws -= 1.5
    return draws


def hashed(key: Any, numbers: Any) -> Any:
    """Random bits for each number, all as uint32. NumPy and JAX give the same."""
    bits = key + _GOLDEN * (numbers + 1)
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND
    return bits ^ (bits >> 16)


def hashed_weights(key: Any, positions: Any) -> Any:
    """Like `random_weights`, but any part can be drawn alone, and faster than it is read."""
    uniform = hashed(key, positions).astype(np.int32).astype(float) / 2.0**31
    return uniform + ((uniform >= 0) - 0.5)
