"""The interpreter to mpmath. It knows no derivative, and nothing of JAX or jaxcheck.

A run records each choice that it makes, such as the winner of a maximum or the rounds of a loop.
Another run can be held to those choices, and then computes the one smooth piece that they select.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from random import Random
from typing import Any

import mpmath
import numpy as np

from benchmarks.generated import grammar as g

mp = mpmath.MPContext()
mp.dps = 170
Real = Any  # An `mp.mpf`, whose class is made at run time.

# A one-sided difference over this step is right to about 70 digits.
STEP = mp.mpf(10) ** -70
# A program with a larger value is dropped, before a tower of exponentials takes for ever.
LARGEST = mp.mpf(10) ** 60
# jaxcheck's "hair" is about 1e-3 of a coordinate. Windows near that width can be read either way.
HAIR, WIDE = 2e-4, 1e-2

ELEMENTWISE: dict[str, Callable[[Real], Real]] = {
    **{op: getattr(mp, op) for op in ("sin", "cos", "tanh", "exp", "expm1", "log", "sqrt")},
    "identity": lambda x: x,
    "neg": lambda x: -x,
    "square": lambda x: x * x,
    "cube": lambda x: x**3 + x,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "swish": lambda x: x / (1 + mp.exp(-x)),
    "softplus": lambda x: mp.log(1 + mp.exp(x)),
}
ARITHMETIC: dict[str, Callable[[Real, Real], Real]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
}
QUOTIENTS: dict[str, Callable[[Real], Real]] = {
    "exprel": lambda x: mp.expm1(x) / x,
    "logrel": lambda x: mp.log1p(x) / x,
    "sinc": lambda x: mp.sin(x) / x,
}
SERIES: dict[str, Callable[[Real], Real]] = {
    "exprel": lambda x: 1 + x / 2,
    "logrel": lambda x: 1 - x / 2,
    "sinc": lambda x: 1 - x * x / 6,
}
# JAX takes these slopes from a difference, such as 1 - tanh(x)**2. This is its larger term.
SATURATING: dict[str, Callable[[Real], float]] = {
    "tanh": lambda x: 1.0,
    "expm1": lambda x: 1.0,
    "sigmoid": lambda x: float(ELEMENTWISE["sigmoid"](x)),
}


class Undefined(Exception):
    """The function has no finite real value or slope at this point."""


@dataclass(frozen=True)
class Reading:
    """Which function is meant, where there are two fair answers."""

    is_converged: bool = True  # A solver with an implicit rule stands for its solution.
    is_hair: bool = True  # A window of doubtful width is judged by the slope around it.


@dataclass(frozen=True)
class Number:
    """A value, and in a first run the size of the terms of its slope along each coordinate.

    Row 0 of `terms` adds up the paths of the chain rule without their signs. Row 1 also counts
    the terms within the slopes of saturating functions, and row 2 those of a factor that cancels to
    zero. The size of those is that factor's `cancelled`.
    """

    value: Real
    terms: Any = 0.0
    cancelled: float = 0.0


Vector = list[Number]


class Run:
    """One evaluation of a program.

    With no `first` run, it is the one at the program's own point, and measures terms and windows.
    With `held` choices it follows them. Otherwise it chooses, and each comparison that was no
    exact tie in the first run errs at random by up to `blur` of its operands.
    """

    def __init__(
        self,
        program: g.Program,
        reading: Reading,
        point: Sequence[Real],
        first: "Run | None" = None,
        held: Sequence[int] | None = None,
        blur: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.dtype, self.reading, self.first = program.dtype, reading, first
        self.held, self.blur, self.random = held, blur, Random(seed)
        self.choices: list[int] = []
        self.exact_ties: set[int] = set()
        self.windows: dict[tuple[g.Guard, int], tuple[str, Real]] = {}
        self.has_doubtful_window = False
        self.sizes = np.array([max(abs(float(x)), 1.0) for x in point])
        self.leaf_sizes = np.array([max(map(abs, leaf)) for leaf in program.leaves for _ in leaf])
        units = np.eye(len(point))
        numbers = iter(Number(x, np.stack([u] * 3)) for x, u in zip(point, units, strict=True))
        self.known: dict[g.Expr | g.Constant, Vector] = {
            g.Input(n): [next(numbers) for _ in leaf] for n, leaf in enumerate(program.leaves)
        }
        try:
            self.outputs = [y for out in program.outputs for y in self.evaluate(out)]
        except (ZeroDivisionError, OverflowError) as error:
            raise Undefined from error

    def constant(self, value: float) -> Number:
        return Number(mp.mpf(g.rounded(value, self.dtype)))

    def apply(self, function: Callable[..., Real], *operands: Number, least: float = 0) -> Number:
        values = [x.value for x in operands]
        value = function(*values)
        if not isinstance(value, mp.mpf) or not abs(value) < LARGEST:
            raise Undefined
        if self.first:
            return Number(value)
        terms, largest = 0.0, max(map(abs, values))
        is_sum = function in (ARITHMETIC["add"], ARITHMETIC["sub"])
        cancelled = float(largest) * is_sum
        for n, x in enumerate(operands):
            moved = function(*values[:n], values[n] + STEP, *values[n + 1 :])
            slope = float(abs(moved - value) / STEP)
            lost = operands[1 - n].cancelled if function is ARITHMETIC["mul"] else 0
            terms = terms + np.array([[slope], [max(slope, least)], [max(slope, lost)]]) * x.terms
            cancelled += slope * x.cancelled
        return Number(value, terms, cancelled if abs(value) < STEP * cancelled else 0.0)

    def elementwise(self, op: str, x: Number) -> Number:
        if op not in ("identity", "neg", "square") and abs(x.value) > 1e30:
            raise Undefined
        least = SATURATING[op](x.value) if op in SATURATING and not self.first else 0
        return self.apply(ELEMENTWISE[op], x, least=least)

    def choose(self, decide: Callable[[], int]) -> int:
        self.choices.append(decide() if self.held is None else self.held[len(self.choices)])
        return self.choices[-1]

    def jitter(self) -> float:
        return self.blur * self.random.uniform(-1, 1)

    def ordered(self, x: Number, y: Number) -> tuple[Number, Number]:
        """The lesser and the greater."""

        def is_greater() -> bool:
            gap, place = x.value - y.value, len(self.choices)
            if gap == 0:
                self.exact_ties.add(place)
            if not self.first or place in self.first.exact_ties:
                return gap > 0
            return gap > self.jitter() * max(abs(x.value), abs(y.value))

        pair = (y, x) if self.choose(is_greater) else (x, y)
        if not self.first and abs(x.value - y.value) < STEP**2:  # Equal but for mpmath's rounding.
            # Either operand may carry the gradient, so the terms of both count.
            pair = (Number(x.value, np.maximum(x.terms, y.terms)),) * 2
        return pair

    def evaluate(self, node: g.Expr | g.Constant) -> Vector:
        if node not in self.known:
            self.known[node] = self.compute(node)
        return self.known[node]

    def compute(self, node: g.Expr | g.Constant) -> Vector:
        if isinstance(node, g.Constant):
            return [self.constant(node.value)]
        xs = self.evaluate(node.x)
        match node:
            case g.Unary(op) | g.Cast(_, op) | g.Rule(op):
                return self.unary(op, xs)
            case g.Pool():
                return self.unary("max", xs)
            case g.Binary(op, _, y):
                ys = self.evaluate(y)
                size = max(len(xs), len(ys))
                return [self.binary(op, xs[n % len(xs)], ys[n % len(ys)]) for n in range(size)]
            case g.Clip(low, high):
                raised = [self.ordered(x, self.constant(low))[1] for x in xs]
                return [self.ordered(x, self.constant(high))[0] for x in raised]
            case g.Guard():
                return [self.guard(node, n, x) for n, x in enumerate(xs)]
            case g.Loop():
                return self.loop(node, xs)
            case g.Bisection():
                return [self.apply(_cubic_root, x) for x in xs]
        raise TypeError(node)

    def binary(self, op: str, x: Number, y: Number) -> Number:
        if op in ARITHMETIC:
            return self.apply(ARITHMETIC[op], x, y)
        return self.ordered(x, y)[op != "minimum"]

    def unary(self, op: str, xs: Vector) -> Vector:
        match op:
            case "abs":
                return [self.ordered(x, self.elementwise("neg", x))[1] for x in xs]
            case "relu":
                return [self.ordered(x, self.constant(0))[1] for x in xs]
            case "max" | "min":
                return [reduce(lambda x, y: self.ordered(x, y)[op == "max"], xs)]
            case "sort":
                xs = list(xs)
                for end in range(len(xs), 1, -1):
                    for n in range(1, end):
                        xs[n - 1], xs[n] = self.ordered(xs[n - 1], xs[n])
                return xs
            case "median":
                return self.unary(
                    "mean", self.unary("sort", xs)[(len(xs) - 1) // 2 : len(xs) // 2 + 1]
                )
            case "leaky":
                return [self.ordered(x, self.binary("div", x, self.constant(128)))[1] for x in xs]
            case "cumsum":
                return list(accumulate(xs, lambda x, y: self.binary("add", x, y)))
            case "sum":
                return self.unary("cumsum", xs)[-1:]
            case "mean":
                return [self.binary("div", self.unary("sum", xs)[0], self.constant(len(xs)))]
            case "roll":
                return xs[-1:] + xs[:-1]
            case "weigh":
                pairs = zip(xs, g.WEIGHTS, strict=False)
                return [self.binary("mul", x, self.constant(w)) for x, w in pairs]
        return [self.elementwise(op, x) for x in xs]

    def window(self, x: Number, width: Real) -> str:
        """Whether `x` is "outside" a guard's window, or in a "wide" one or one of a "hair"."""
        if abs(x.value) >= width:
            return "outside"
        reaches = [r for r in (x.terms * np.stack([self.sizes] * 3))[0] if r > 1e-30]
        # A small coordinate may be in the units of its leaf, in which the window is narrower.
        furthest = (x.terms * np.stack([np.maximum(self.sizes, self.leaf_sizes)] * 3))[0].max()
        if width >= WIDE * furthest:
            return "wide"
        # A coordinate below 1 counts as 1, which flatters a leaf in tiny units. So a hair must
        # also be narrow in the operand's own units.
        if all(width <= HAIR * reach for reach in [1, *reaches]):
            return "hair"
        self.has_doubtful_window = True
        return "hair" if self.reading.is_hair else "wide"

    def guard(self, node: g.Guard, index: int, x: Number) -> Number:
        quotient = QUOTIENTS[node.quotient]
        width = self.constant(1e-25 if node.spelling == "equal" else node.width).value
        if not self.first:
            self.windows[node, index] = self.window(x, width), x.value
        kind, centre = (self.first or self).windows[node, index]
        if kind == "outside":  # Across a near tie, it may land right on the singularity.
            return self.apply(lambda z: quotient(z) if z else mp.mpf(1), x)

        def patch(z: Real) -> Real:
            if node.spelling == "floor":
                return quotient(-width if centre < 0 else width)
            return SERIES[node.quotient](z) if node.spelling == "series" else mp.mpf(1)

        if kind == "wide":
            return self.apply(patch, x)
        # The slope of any point in a narrow window is fair, so its two edges count as pieces.
        edge = width * self.choose(lambda: self.random.choice((-1, 1)))
        slope = (quotient(edge + STEP) - quotient(edge)) / STEP
        # A floor has another value on each side, so what follows may choose otherwise there.
        is_floored = node.spelling == "floor" and self.first and self.held is None
        level = quotient(edge) if is_floored else patch(centre)
        return self.apply(lambda z: level + slope * (z - centre), x)

    def loop(self, node: g.Loop, xs: Vector) -> Vector:
        if node.stop == "tolerance" and node.derivative == "implicit" and self.reading.is_converged:
            return [self.apply(_fixed_point, x) for x in xs]
        dt = g.TIME_STEP if node.stop in ("time", "event") else 1

        def step(x: Real, y: Real) -> Real:
            return y + dt * (x + mp.tanh(y) / 2 - y)

        def count_rounds() -> int:
            until, values = self.constant(node.until).value, [x.value for x in xs]
            if node.stop in ("rounds", "time", "cap"):
                return int(mp.ceil(until / dt))
            until *= 1 + self.jitter()
            ys, most = [0] * len(xs), g.EVENT_ROUNDS if node.stop == "event" else g.SOLVER_ROUNDS
            for n in range(most):
                stepped = list(map(step, values, ys))
                if node.stop == "event" and max(map(abs, ys)) >= until:
                    return n
                residual = max(abs(a - b) for a, b in zip(stepped, ys, strict=True))
                if node.stop == "tolerance" and residual < until * max(map(abs, values)):
                    return n
                ys = stepped
            return most

        rounds = range(self.choose(count_rounds))
        return [
            self.apply(lambda x: reduce(lambda y, _: step(x, y), rounds, mp.mpf(0)), x) for x in xs
        ]


def _fixed_point(x: Real) -> Real:
    """The solution of y = x + tanh(y) / 2, by Newton's method."""
    y = x + mp.tanh(x) / 2
    for _ in range(10):
        t = mp.tanh(y)
        y -= (y - x - t / 2) / (1 - (1 - t * t) / 2)
    return y


def _cubic_root(x: Real) -> Real:
    """The root of y**3 + y = x, which a bisection of 48 rounds or more stands for."""
    y = 2 / mp.sqrt(3) * mp.sinh(mp.asinh(x * mp.sqrt(27) / 2) / 3)
    # Near 0 the bisection's last interval is not small beside the root, so it is a staircase.
    if not 1e-3 < abs(y) < g.BRACKET:
        raise Undefined
    return y


def point_of(program: g.Program) -> list[Real]:
    """All coordinates, as the program's dtype holds them."""
    return [mp.mpf(g.rounded(x, program.dtype)) for leaf in program.leaves for x in leaf]
