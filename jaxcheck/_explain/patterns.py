"""Putting the shape of a fault into words. Arrays only."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._numerics.arrays import Flags, Floats
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._render import text

Array = NDArray[Any]

# A pattern fits if it leaves no more than this share of the gap unexplained.
FIT = 0.02
MOST_LISTED, SMALLEST_BLOCK = 4, 4
TRUTH, ALL_ZEROS = "the true gradient", "is all zeros, but the function depends on it."


def describe(
    analytic: Array,
    numeric: Array,
    allowed: Floats,
    wrong: Flags,
    inputs: Array,
    truth: str = TRUTH,
) -> str:
    """How a gradient differs from the `truth`. All arrays have the shape of the leaf."""
    if not analytic.any():
        return ALL_ZEROS
    if analytic.dtype.kind == "c" and fits(analytic, np.conj(numeric), numeric, allowed):
        return f"is the complex conjugate of {truth} (JAX's is d/dx - i d/dy)."
    if words := relation(analytic, numeric, allowed, truth):
        return f"is {words}{' in every element' if analytic.size > 1 else ''}."
    if analytic.size == 1:
        return f"differs from {truth}."
    is_square = analytic.ndim > 1 and analytic.shape[-1] == analytic.shape[-2]
    if is_square and fits(analytic, np.swapaxes(numeric, -1, -2), numeric, allowed):
        return f"is the transpose of {truth}."
    if analytic.ndim == 2 and fits(analytic, numeric.T.reshape(numeric.shape), numeric, allowed):
        return f"is the transpose of {truth}, reshaped."
    parts = analytic[wrong], numeric[wrong], allowed[wrong]
    words = relation(*parts, truth) if wrong.sum() > 1 else ""
    words = words or ("zero" if not analytic[wrong].any() else "wrong")
    # Where the true slope is zero, most faults cannot show, so those elements tell nothing.
    telling = wrong | (np.abs(numeric) > CLEAR * allowed)
    return f"is {words} {_extent(wrong, telling, inputs)}."


def fits(analytic: Array, guess: Array, numeric: Array, allowed: Floats) -> bool:
    margin = allowed + FIT * np.abs(analytic - numeric)
    return bool(np.all(np.abs(analytic - guess) <= margin, where=np.isfinite(allowed)))


def factor(analytic: Array, numeric: Array, allowed: Floats) -> float:
    """The constant by which a gradient is the truth times, or NaN."""
    sizes = np.where(np.isfinite(allowed), np.abs(numeric), 0)
    peak = np.unravel_index(np.argmax(sizes), numeric.shape)
    if not abs(numeric[peak]) > allowed[peak]:
        return np.nan
    ratio = float((analytic[peak] / numeric[peak]).real)
    if not fits(analytic, ratio * numeric, numeric, allowed * max(1, abs(ratio))):
        return np.nan
    return -1.0 if abs(ratio + 1) <= allowed[peak] / abs(numeric[peak]) + 1e-4 else ratio


def relation(analytic: Array, numeric: Array, allowed: Floats, truth: str = TRUTH) -> str:
    """Words for a gradient that is a constant times the truth, or an empty string."""
    return "" if np.isnan(ratio := factor(analytic, numeric, allowed)) else times(ratio, truth)


def times(ratio: float, truth: str = TRUTH) -> str:
    if ratio in (0, -1):
        return f"{truth} with its sign flipped" if ratio else "zero"
    digits = max(4, 2 - int(np.floor(np.log10(abs(ratio - 1) or 1))))
    return f"{ratio:#.{digits}g}".removesuffix(".") + f" times {truth}"


def _extent(wrong: Flags, telling: Flags, inputs: Array) -> str:
    share = f"{wrong.sum():,} of {wrong.size:,} elements"
    if wrong.sum() == 1 or wrong.all():
        return f"in {share}"
    if inputs.dtype.kind != "c":
        signs = {"negative": inputs < 0, "positive": inputs > 0, "zero": inputs == 0}
        for words, region in signs.items():
            if _is_exactly(wrong, region, telling):
                return f"only where the input is {words} ({share})"
    if wrong.size > max(wrong.shape):
        for axis in range(wrong.ndim):
            others = tuple(n for n in range(wrong.ndim) if n != axis)
            hit, seen = np.asarray(wrong.any(axis=others)), telling.any(axis=others)
            region = np.broadcast_to(np.expand_dims(hit, others), wrong.shape)
            if (seen & ~hit).any() and _is_exactly(wrong, region, telling):
                noun = {wrong.ndim - 1: "column", wrong.ndim - 2: "row"}.get(axis)
                where = positions(hit, noun or "slice")
                return f"only in {where}" if noun else f"only in {where} of axis {axis}"
    flat = wrong.ravel()
    first = int(np.argmax(flat))
    if is_ragged(first, flat.size) and flat[first:][telling.ravel()[first:]].all():
        return f"only in the last {flat.size - first:,} of {flat.size:,} elements, a ragged tail"
    return f"in {share}"


def is_ragged(first: int, length: int) -> bool:
    """Whether the positions from `first` on are what whole blocks of a power of two leave over."""
    block = first & -first
    return block >= SMALLEST_BLOCK and length - first < block


def _is_exactly(wrong: Flags, region: Flags, telling: Flags) -> bool:
    """Whether the fault stays inside a region that is not everything, and mostly fills it."""
    is_inside = not (wrong & ~region).any() and (telling & ~region).any()
    return bool(is_inside and wrong.sum() >= 0.8 * (region & telling).sum())


def positions(hit: Flags, noun: str) -> str:
    found = np.flatnonzero(hit)
    if found.size == 1:
        return f"{noun} {found[0]}" + (", the last" if hit[-1] else "")
    if found[-1] - found[0] + 1 == found.size:
        tail = f", the last {found.size}" if hit[-1] else ""
        tail += " (a ragged tail)" if tail and is_ragged(int(found[0]), hit.size) else ""
        return f"{noun}s {found[0]} to {found[-1]}{tail}"
    return f"{noun}s {text.listed(list(map(str, found)), MOST_LISTED)}"
