"""Verdicts as numbers, gravest first, so that they can be held in arrays."""

import enum
from typing import Any

from jaxcheck._report import Verdict


class Rank(enum.IntEnum):
    """`UNSETTLED` marks a point of a sweep that must be examined alone."""

    UNSETTLED = -1
    NONFINITE, WRONG, STOPPED, IMPRECISE, INCONCLUSIVE, NONSMOOTH, PASS = range(7)


VERDICTS = tuple(Verdict)


def is_ok(ranks: Any) -> Any:
    return ranks >= Rank.NONSMOOTH
