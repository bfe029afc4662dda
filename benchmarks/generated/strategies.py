"""Hypothesis strategies for programs. The first of every set of options is the simplest."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

from benchmarks.generated.grammar import (
    Binary,
    Bisection,
    Cast,
    Clip,
    Constant,
    Expr,
    Guard,
    Input,
    Loop,
    Pool,
    Program,
    Rule,
    Unary,
    walk,
)

T = TypeVar("T")

ORDINARY = (0.7, -0.4, 1.3, 0.23, -1.1, 1.9, -0.83, 0.55, -1.7, 0.31, 1.45, -0.12)
SPECIAL = (0.0, 0.0, 1.0, 1.0, -1.0, 0.5, 3e-8, -2e-5, 1.0000001)
SMOOTH = ("sin", "tanh", "square", "exp", "cos", "sigmoid", "softplus", "expm1", "neg")
MUTATIONS = (
    *("none",) * 4,
    *("double", "negate", "zero_last", "zero", "drop_term", "positive_only", "reverse"),
    *("double", "negate", "zero_last", "five_percent"),
)
STOPS = {
    "rounds": (2, 5, 40),
    "time": (0.9, 2.1, 7.9),
    "event": (0.75, 0.3),
    "tolerance": (1e-6, 1e-5, 1e-4, 1e-9, 0.2),
    "cap": (2, 4),
}


@cache
def _index(count: int) -> st.SearchStrategy[int]:
    # Hypothesis mixes constants from the source of every local module into the integers that it
    # draws. Booleans are spared, so a seed gives the same programs after jaxcheck is edited.
    bits = count.bit_length() + 1
    return st.tuples(*[st.booleans()] * bits).map(
        lambda flags: sum(flag << n for n, flag in enumerate(reversed(flags))) * count >> bits
    )


class Builder:
    """Draws the parts of one program. Each method that takes `x` wraps it in one idiom."""

    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw
        self.dtype = self.pick(("float32",) * 6 + ("float64", "bfloat16"))
        self.size = self.pick((1, 2, 3, 3, 4))
        self.leaves: list[tuple[float, ...]] = []
        self.inputs: list[Expr] = []

    def pick(self, options: Sequence[T]) -> T:
        return options[self.draw(_index(len(options)))]

    def values(self) -> tuple[float, ...]:
        kind = self.pick(("ordinary",) * 3 + ("special", "tied", "tied", "copied", "scalar"))
        if kind == "copied" and self.leaves:
            return self.leaves[-1]
        if kind == "scalar":
            return (self.pick(ORDINARY + SPECIAL),)
        pool = ORDINARY + 2 * SPECIAL if kind == "special" else ORDINARY
        if kind == "tied":
            pool = (self.pick(ORDINARY),) * 3 + (self.pick(ORDINARY),)
        return tuple(self.pick(pool) for _ in range(self.size))

    def input(self) -> Expr:
        """One of the leaves so far, or a new one in units of its own."""
        if self.inputs and (len(self.inputs) == 3 or self.pick((True, False))):
            return self.pick(self.inputs)
        x: Expr = Input(len(self.leaves))
        unit = self.pick((1,) * 12 + (1e-6, 1e-3, 1e3, 1e6))
        self.leaves.append(tuple(float(f"{unit * value:.8g}") for value in self.values()))
        self.inputs.append(x if unit == 1 else Binary("div", x, Constant(unit)))
        return self.inputs[-1]

    def expression(self, depth: int) -> Expr:
        x = self.input()
        for _ in range(depth):
            idioms: tuple[Callable[[Expr], Expr], ...] = (
                *(self.smooth, self.combine, self.combine, self.rule, self.rule, self.rule),
                *(self.tie, self.tie, self.floor, self.guard, self.guard, self.loop, self.loop),
                *(self.cancel, self.cast, self.faint, self.bisection, self.pool),
            )
            x = self.pick(idioms)(x)
        return x

    def smooth(self, x: Expr) -> Expr:
        return Unary(self.pick((*SMOOTH, "weigh", "cumsum", "roll", "mean")), x)

    def combine(self, x: Expr) -> Expr:
        op, other = self.pick(("add", "mul", "sub", "div")), self.expression(self.pick((0, 0, 1)))
        if op == "div":
            other = Binary("add", Unary("square", other), Constant(1))
        return Binary(op, x, other)

    def faint(self, x: Expr) -> Expr:
        """A term beside a far larger one."""
        large = Binary("mul", self.smooth(self.input()), Constant(self.pick((1e3, 1e6, 1e9))))
        return Binary("add", x, self.pick((large, large, Constant(1e4), Constant(1e8))))

    def rule(self, x: Expr) -> Expr:
        op = self.pick(("identity", "sin", "cube", "swish", "softplus", "leaky"))
        kind = self.pick(("vjp", "jvp", "callback"))
        return Rule(op, kind, self.pick(MUTATIONS), x)

    def tie(self, x: Expr) -> Expr:
        kind = self.pick(("unary", "unary", "pair", "shifted", "clip", "halves", "margin"))
        if kind == "margin":
            return self.margin(x)
        if kind == "pair":
            other = self.pick((self.input(), Unary("roll", x), Constant(0), Constant(1)))
            return Binary(self.pick(("maximum", "minimum", "where_greater")), x, other)
        if kind == "shifted":
            return Unary(self.pick(("abs", "relu")), self.zeroed(x))
        if kind == "clip":
            return Clip(*self.pick(((0, 1), (-1, 1), (-0.4, 0.7))), x)
        if kind == "halves":
            return Binary("sub", Unary("relu", x), Unary("relu", Unary("neg", x)))
        return Unary(self.pick(("abs", "relu", "max", "min", "sort", "median")), x)

    def pool(self, x: Expr) -> Expr:
        # Pooling after a clamp is common, and makes ties out of unequal inputs.
        x = Clip(-0.4, 0.3, x) if self.pick((False, False, True)) else x
        return Pool(self.pick(("first", "equal", "every", "every")), x)

    def zeroed(self, x: Expr) -> Expr:
        """A difference that is 0 in some element if `x` is a plain leaf, and else perhaps not."""
        if isinstance(x, Input):
            return Binary("sub", x, Constant(self.pick(self.leaves[x.leaf])))
        return self.pick((x, Binary("sub", x, Unary("max", x))))

    def margin(self, x: Expr) -> Expr:
        """A tie at 0 between unlike operands, which no move of all inputs alike keeps."""
        x, other = self.zeroed(x), self.zeroed(self.input())
        if self.pick((False, True)):
            return Unary(self.pick(("max", "min", "median")), Unary("weigh", x))
        other = Binary("mul", Unary("roll", other), Constant(self.pick((-1, 0.5, -3))))
        return Binary(self.pick(("maximum", "minimum")), x, other)

    def floor(self, x: Expr) -> Expr:
        level = Constant(self.pick((1e-6, 1e-12, 1e-3, 0.1)))
        if self.pick((False, False, True)):
            x = Binary("sub", Unary("square", x), Constant(self.pick((0, 0.25))))
        op = self.pick(("maximum", "where_greater"))
        return Unary(self.pick(("log", "sqrt", "rsqrt")), Binary(op, x, level))

    def guard(self, x: Expr) -> Expr:
        quotient = self.pick(("exprel", "logrel", "sinc"))
        spelling = self.pick(
            ("where", "series", "series", "isclose", "squared", "equal", "floor", "unsafe")
        )
        width = self.pick((1e-6, 1e-4, 1e-7, 1e-5, 0.15))
        x = self.pick((lambda x: x, self.zeroed, self.zeroed, self.margin))(x)
        return Guard(quotient, spelling, width, Unary("tanh", x) if quotient == "logrel" else x)

    def loop(self, x: Expr) -> Expr:
        stop = self.pick((*STOPS, "tolerance"))
        derivative = self.pick(("carried", "implicit"))
        mutation = self.pick(("none",) * 24 + MUTATIONS)
        return Loop(stop, self.pick(STOPS[stop]), derivative, mutation, x)

    def bisection(self, x: Expr) -> Expr:
        mutation = self.pick(("none",) * 12 + MUTATIONS)
        return Bisection(self.pick((48, 64)), self.pick((True, True, False)), mutation, x)

    def cast(self, x: Expr) -> Expr:
        narrower = ("bfloat16", "float16", "float32")[: 3 if self.dtype == "float64" else 2]
        if self.dtype == "bfloat16":
            return self.smooth(x)
        x = Binary("add", x, Constant(300)) if self.pick((False, False, True)) else x
        return Cast(self.pick(narrower), self.pick(("sin", "cos", "neg", "square")), x)

    def cancel(self, x: Expr) -> Expr:
        """An expression that is exact on paper, and loses digits to rounding."""
        kind = self.pick(("offset", "centre", "normalise", "exp", "saturate", "twice"))
        offset = Constant(self.pick((8, 1e3, 1e4, 1e6, 1e8)))
        far = Binary("add", x, offset)
        centred = Binary("sub", far, Unary("mean", far))
        if kind == "offset":
            return Unary(self.pick(("sin", "square")), Binary("sub", far, offset))
        if kind == "centre":
            return Unary(self.pick(("square", "sum")), centred)
        if kind == "normalise":
            squares = Unary("mean", Unary("square", far)), Unary("square", Unary("mean", far))
            variance = Binary("maximum", Binary("sub", *squares), Constant(0))
            return Binary("mul", centred, Unary("rsqrt", Binary("add", variance, Constant(1e-6))))
        if kind == "exp":
            small = Binary("div", x, offset)
            return Unary("square", Binary("sub", Unary("exp", small), Constant(1)))
        if kind == "saturate":
            chance = Unary("sigmoid", Binary("add", x, Constant(self.pick((2, 18, 25)))))
            rest = Unary("neg", Binary("sub", chance, Constant(1)))
            return Unary("log", Binary("maximum", rest, Constant(1e-12)))
        return Binary("sub", Binary("mul", Unary("sin", x), Unary("cos", x)), self.half_sine(x))

    def half_sine(self, x: Expr) -> Expr:
        return Binary("mul", Unary("sin", Binary("mul", x, Constant(2))), Constant(0.5))

    def output(self, depth: int) -> Expr:
        x = self.expression(depth)
        reduction = self.pick(("none", "sum", "weigh"))
        x = Unary("weigh", x) if reduction == "weigh" else x
        x = x if reduction == "none" else Unary("sum", x)
        scale = self.pick((1,) * 6 + (1e-10, 1e-5, 1e4, 1e8))
        return x if scale == 1 else Binary("mul", x, Constant(scale))


@st.composite
def programs(draw: st.DrawFn) -> Program:
    builder = Builder(draw)
    depths = builder.pick(((1,), (2,), (2,), (3,), (3,), (1, 1), (1, 1), (2, 1), (1, 1, 1)))
    outputs = tuple(builder.output(depth) for depth in depths)
    # An idiom may draw a leaf and then not use it. Such leaves are kept only between used ones.
    last = max(node.leaf for out in outputs for node in walk(out) if isinstance(node, Input))
    is_stacked = len(outputs) > 1 and builder.pick((False, True))
    return Program(builder.dtype, tuple(builder.leaves[: last + 1]), outputs, is_stacked)
