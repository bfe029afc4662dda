"""Small programs as data. Every value is a vector, and one of length 1 broadcasts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

# The weights of `Unary("weigh", ...)`, which make the elements of a vector count differently.
WEIGHTS = (1.0, -2.0, 0.5, 3.0)
# A loop that steps through time takes steps of this length, which are exact in every dtype.
TIME_STEP = 0.25
# No loop that waits for an event or a tolerance runs longer than this.
EVENT_ROUNDS, SOLVER_ROUNDS = 12, 100
# A bisection looks for its root between this number and its negative.
BRACKET = 8


@dataclass(frozen=True)
class Input:
    leaf: int


@dataclass(frozen=True)
class Constant:
    """A Python number. It stands only on the right of a `Binary`, and takes the left's dtype."""

    value: float


@dataclass(frozen=True)
class Unary:
    """An elementwise function, a reduction to length 1, or a rearrangement."""

    op: str
    x: Expr


@dataclass(frozen=True)
class Binary:
    op: str
    x: Expr
    y: Expr | Constant


@dataclass(frozen=True)
class Clip:
    low: float
    high: float
    x: Expr


@dataclass(frozen=True)
class Cast:
    """The elementwise function `op`, computed in a narrower dtype."""

    dtype: str
    op: str
    x: Expr


@dataclass(frozen=True)
class Guard:
    """A quotient that is 0/0 at 0, patched within `width` of there."""

    quotient: str
    spelling: str
    width: float
    x: Expr


@dataclass(frozen=True)
class Rule:
    """An elementwise function with a derivative of its own, as a vjp, a jvp or a callback."""

    op: str
    kind: str
    mutation: str
    x: Expr


@dataclass(frozen=True)
class Pool:
    """The largest element, with a rule that deals the cotangent out among tied elements."""

    share: str
    x: Expr


@dataclass(frozen=True)
class Loop:
    """Steps from y = 0 towards the solution of y = x + tanh(y) / 2.

    It stops after `until` "rounds", at that "time", at the "event" that |y| reaches it, at that
    "tolerance", or at a "cap" of so many rounds on a tolerance that it cannot reach. Its
    derivative is "carried" through the rounds, or is the "implicit" one of the solution.
    """

    stop: str
    until: float
    derivative: str
    mutation: str
    x: Expr


@dataclass(frozen=True)
class Bisection:
    """The root of y**3 + y = x, with an implicit rule or with none."""

    rounds: int
    has_rule: bool
    mutation: str
    x: Expr


Expr = Input | Unary | Binary | Clip | Cast | Guard | Rule | Pool | Loop | Bisection


@dataclass(frozen=True)
class Program:
    """A function of `leaves`, which returns its `outputs` as a tuple or stacked in one array."""

    dtype: str
    leaves: tuple[tuple[float, ...], ...]
    outputs: tuple[Expr, ...]
    is_stacked: bool = False


def walk(node: Expr | Constant) -> Iterator[Expr | Constant]:
    """The node and all that it is computed from."""
    yield node
    for name in ("x", "y"):
        if hasattr(node, name):
            yield from walk(getattr(node, name))


def rounded(value: float, dtype: str) -> float:
    """The nearest number that `dtype` holds."""
    return float(np.asarray(value, np.dtype(getattr(ml_dtypes, dtype, dtype))))


def epsilon(dtype: str) -> float:
    """The gap between 1 and the next number of `dtype`."""
    return float(ml_dtypes.finfo(dtype).eps)


def coarsest_dtypes(program: Program) -> list[str]:
    """For each leaf, the coarsest dtype on its way to the outputs, or in a factor of its slope."""
    nodes = [node for out in program.outputs for node in walk(out)]
    products = [x for x in nodes if isinstance(x, Binary) and x.op in ("mul", "div")]

    def dtypes(leaf: Input) -> Iterator[str]:
        yield from (x.dtype for x in nodes if isinstance(x, Cast) and leaf in walk(x))
        for product in products:
            for own, factor in ((product.x, product.y), (product.y, product.x)):
                if leaf in walk(own):
                    yield from (x.dtype for x in walk(factor) if isinstance(x, Cast))

    return [
        max([program.dtype, *dtypes(Input(n))], key=epsilon) for n in range(len(program.leaves))
    ]
