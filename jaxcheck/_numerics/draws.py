"""The random numbers of a check."""

from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Floats


class Purpose:
    """Keys of the random streams."""

    COTANGENT, NUDGE, DIRECTION, NEARBY, TIES, POINTS, CONSTANTS, SPREAD = range(8)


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
