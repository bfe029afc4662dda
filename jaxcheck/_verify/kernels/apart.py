"""The parts of a closed kernel's gradient that its norm drowns, each on its own scale.

A leaky ReLU with the rule of a plain one is off by only 1% of that norm.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._jaxpr.precision import float_info
from jaxcheck._numerics.arrays import Flags, finite, norm
from jaxcheck._numerics.budget import FULL_PRECISION, SINGLE_EPSILON
from jaxcheck._numerics.decide import CLEAR, Rank
from jaxcheck._numerics.draws import random_weights
from jaxcheck._verify.kernels import strays
from jaxcheck._verify.kernels.probe import FEW, LONGEST_STEP, MANY, VERY_LONG_STEP, Probe, Stride
from jaxcheck._verify.problem import unless_refused

# Zeros that a very long step makes nonzero are left out of the next, this many times.
ROUNDS = 3


class Misfit(NamedTuple):
    """Some elements, and their gap as a share of their own slope."""

    rank: Rank
    part: Flags
    share: float
    may_be_jumps: bool


def misfits(probe: Probe, across: Stride) -> Iterator[Misfit]:
    """Among the zeros of the gradient, its other elements far below the usual, and the strays."""
    sizes = np.abs(finite(probe.gradient), dtype=float)
    usual = np.square(sizes).sum() / (sizes.sum() or 1)
    # Terms that cancel in float32 leave this much, and the dtype holds nothing below the other.
    smallest = float(float_info(probe.site.dtype).tiny) * probe.unit
    least = max(FULL_PRECISION.opaque * SINGLE_EPSILON * usual, smallest)
    is_faint = _is_faint(probe.gradient, usual)
    kinds = filter(np.any, (is_faint & (sizes == 0), is_faint & (sizes > 0)))
    stray = ((probe, part) for part in strays.found(probe, across))
    for own, part in itertools.chain((_faint(probe, kind, usual) for kind in kinds), stray):
        if not part.any():
            continue
        # They were chosen by their gradient, so along its signs its rounding would add up.
        bar, stride = own.chosen(is_aligned=False, region=part)
        reading = own.once(stride, part, MANY if bar < 1 else FEW)
        length = 2 * stride.step * np.linalg.norm(stride.sizes * part)
        error = reading.gap * reading.scale / length if length else 0
        # The outputs may also move, by too little to measure, where the rule claims nothing.
        if error > least and (reading.is_wrong or reading.ratio == 0):
            may_be_jumps = own.may_be_jumps(reading, stride, part)
            is_wrong = reading.is_wrong and error > probe.unit / 2 * usual and not may_be_jumps
            rank = Rank.WRONG if is_wrong else Rank.INCONCLUSIVE
            yield Misfit(rank, part, reading.gap, may_be_jumps)
            if is_wrong:
                return
    sloped = unless_refused(lambda: _sloped_far_out(probe, sizes == 0, least))
    if sloped is not None and sloped.any():
        yield Misfit(Rank.INCONCLUSIVE, sloped, 1.0, may_be_jumps=False)


def _sloped_far_out(probe: Probe, part: Flags, least: float) -> Flags:
    """Zeros that stay so as they grow many times over, if an output keeps moving with them.

    An offset in the outputs rounds such a slope away near the point.
    """
    if not part.any():
        return part
    # Most zeros whose terms only happen to cancel do not under other weights.
    at, rng = probe.at, probe.rng
    other = probe.kernel.at(at.inputs, [w * random_weights(rng, w.shape) for w in at.cotangents])
    part = np.asarray(part & (np.asarray(other.gradients[probe.number]) == 0))
    weights = np.array([at.weights, other.weights])
    for _ in range(ROUNDS):
        move = VERY_LONG_STEP * finite(probe.values) * part
        near, far = (probe.moved(move, share) for share in (0.5, 1))
        stays = part & np.all([x.gradients[probe.number] == 0 for x in (near, far)], 0)
        if (stays == part).all():
            first, second = np.diff([x.values for x in (at, near, far)], axis=0)
            # A ramp that was stepped over moves an output in one half of the way only.
            terms = finite(weights * (first + second) * (first * second > 0))
            sizes = finite(weights * np.maximum(abs(at.values), abs(far.values))) * (terms != 0)
            most = probe.unit * norm(sizes) + least * np.linalg.norm(move)
            return part if (np.abs(terms.sum(-1)) > most).any() else np.zeros_like(part)
        part = np.asarray(stays)
    return np.zeros_like(part)


def _faint(probe: Probe, part: Flags, usual: float) -> tuple[Probe, Flags]:
    """A probe without the outputs that absorb these elements' moves, and those that stay faint."""
    at, speeds = probe.at, LONGEST_STEP * part * random_weights(probe.rng, part.shape)
    sides = [probe.moved(speeds * sizes, sign) for sizes in probe.scales for sign in (1, -1)]
    for side in sides[-2:]:  # One that crosses a kink would drown the others.
        part = part & _is_faint(side.gradients[probe.number], usual)
    weights = []
    for weight, *outputs in zip(
        at.cotangents, at.outputs, *(x.outputs for x in sides), strict=True
    ):
        here, *there = (np.asarray(y, np.float32) for y in outputs)
        weights.append(weight * (np.abs(there - here) >= 2 * probe.unit * np.abs(here)).any(0))
    at = probe.kernel.with_roundings(probe.kernel.at(at.inputs, weights), probe.rng)
    return Probe(probe.kernel, probe.site, at, probe.number, probe.rng), part


def _is_faint(gradient: Any, usual: float) -> Flags:
    return np.asarray(CLEAR * np.abs(np.asarray(gradient, np.float32)) < usual)
