"""The rows of a closed kernel whose outputs do not change as their own gradient claims.

Most kernels keep rows, heads or elements apart, so one move of them all tests each. This only says
where to look: a wrong tile among thousands is a small share of the gradient's norm.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Flags, Floats, finite
from jaxcheck._numerics.draws import random_weights
from jaxcheck._verify.kernels.probe import PILOTS, Probe, Stride

# A stray's gap is this many times the usual one. Where that is not so many times below the change
# itself, the kernel mixes the positions.
STANDS_OUT = 4

Axes = tuple[int, ...]


def found(probe: Probe, stride: Stride) -> Iterator[Flags]:
    """The strays along each axis, and among the positions on each run of leading axes."""
    shape, at = probe.values.shape, probe.at
    groupings = sorted({x for n in range(len(shape)) for x in ((n,), tuple(range(n + 1)))})
    squares: dict[Axes, Any] = dict.fromkeys(groupings, 0.0)
    for _ in range(PILOTS):
        step = _step(probe, stride.step * stride.sizes * random_weights(probe.rng, shape))
        for axes in groupings:
            change, claim, bend = (_sums(x, shape, axes) for x in step)
            gap = np.maximum(np.abs(change - claim - bend) - 2 * np.abs(bend), 0)
            squares[axes] += np.square([gap, change]) / PILOTS
    sizes = map(np.multiply, _singles(at.cotangents), _singles(at.outputs))
    roundings = [np.square(probe.unit * x) for x in sizes]
    for axes, (gaps, changes) in squares.items():
        noise = _sums(roundings, shape, axes)
        scores = np.sqrt(finite(gaps / (noise + noise.mean())))
        is_stray = scores > max(STANDS_OUT * np.median(scores), 1)
        if is_stray.any() and STANDS_OUT**2 * np.median(gaps) <= np.median(changes):
            yield np.broadcast_to(is_stray, shape)


def _step(probe: Probe, move: Floats) -> tuple[list[Any], list[Any], list[Any]]:
    """The terms of the change, of the gradient's claim, and of what Simpson's rule adds to that."""
    sides, moving = [probe.moved(move, sign) for sign in (1, -1)], probe.site.moving[probe.number]
    way = np.subtract(*_singles([x.inputs[moving] for x in sides]))
    there = np.mean(_singles([x.gradients[probe.number] for x in sides]), 0)
    changes = map(np.subtract, *(_singles(x.outputs) for x in sides))
    weighted = list(map(np.multiply, _singles(probe.at.cotangents), changes))
    return weighted, [probe.gradient * way], [(there - probe.gradient) * way / 3]


def _sums(arrays: list[Floats], shape: Axes, axes: Axes) -> Floats:
    """At each position on these axes of the input, over the arrays that have them too."""
    total = np.zeros([size if n in axes else 1 for n, size in enumerate(shape)])
    for x in arrays:
        if all(x.shape[n : n + 1] == (shape[n],) for n in axes):
            total += finite(x).sum(tuple(set(range(x.ndim)) - set(axes))).reshape(total.shape)
    return total


def _singles(arrays: list[Any]) -> list[Floats]:
    return [np.asarray(x, np.float32) for x in arrays]
