"""One sentence for a fault that several leaves share. It takes plain data, for `watch` too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcheck._explain import patterns
from jaxcheck._render import text

# Factors are one if they lie within this share of it, and of its distance from 1.
ALIKE = 0.05
# Beyond this share, the fourth digit of a common factor is not known.
EXACT = 5e-4
# A report describes this many leaves one by one.
FEWEST_AMONG_OTHERS = text.MOST_DETAILS + 1


def common_factor(factors: Sequence[float], others: int, axes: Mapping[Any, int]) -> str:
    """That every wrong gradient is the same multiple of the true one, if it is.

    Args:
        factors: One for each wrong leaf, which is NaN if its gradient is no multiple.
        others: How many more leaves have a gradient that is not zero.
        axes: The number of devices along each axis of the mesh.
    """
    if not len(factors) or (others and len(factors) < FEWEST_AMONG_OTHERS):
        return ""
    factor = float(np.median(factors))
    spread = float(np.max(np.abs(np.subtract(factors, factor))))
    if not spread < ALIKE * min(abs(factor), abs(factor - 1)):
        return ""
    is_exact, slack = spread <= EXACT * abs(factor), max(2 * spread / abs(factor), EXACT)
    devices = [
        f", and {axis(name)} has {size} devices"
        for name, size in axes.items()
        if min(abs(factor / size - 1), abs(factor * size - 1)) <= slack
    ]
    if len(factors) == 1 and not devices:
        return ""
    subject = f"Each of the {len(factors):,} wrong leaves" if others else "Every leaf"
    amount = patterns.times(factor) if is_exact else f"about {factor:.3g} times {patterns.TRUTH}"
    return f"{subject} is {amount}{''.join(devices)}."


def swapped(pairs: Sequence[tuple[str, str]]) -> str:
    if not pairs:
        return ""
    (first, second), rest = pairs[0], len(pairs) - 1
    more = f", and so are those of {text.count(rest, 'more pair')}" if rest else ""
    return f"The gradients of {first} and {second} are swapped{more}."


def replicas(name: Any, are_parts: bool) -> str:
    """That the devices along an axis disagree, and whether together they have the true gradient."""
    start = f"The devices on {name!r}" if isinstance(name, str) else "The devices"
    start += " hold different gradients"
    parts = ", each that of its own rows. Combined over those devices, they give the true one."
    return start + (parts if are_parts else ".")


def axis(name: Any) -> str:
    """`pmap` makes up a name if it is given none."""
    return f"the axis {name!r}" if isinstance(name, str) else "the mapped axis"
