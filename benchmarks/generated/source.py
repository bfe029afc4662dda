"""The interpreter to JAX. It writes source and runs that, so what is printed is what was run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from benchmarks.generated import grammar as g

HEADER = "import jax\nimport jax.numpy as jnp\nimport numpy as np\nfrom jax import lax\n"

UNARY = {
    **{op: f"jnp.{op}({{x}})" for op in ("sin", "cos", "tanh", "exp", "expm1", "log", "sqrt")},
    **{op: f"jnp.{op}({{x}})" for op in ("abs", "sort", "cumsum")},
    **{op: f"jax.nn.{op}({{x}})" for op in ("sigmoid", "softplus", "relu")},
    **{op: f"{{x}}.{op}(keepdims=True)" for op in ("sum", "mean", "max", "min")},
    "median": "jnp.median({x}, keepdims=True)",
    "neg": "-{x}",
    "square": "{x} ** 2",
    "rsqrt": "lax.rsqrt({x})",
    "roll": "jnp.roll({x}, 1)",
    "weigh": f"{{x}} * jnp.asarray({g.WEIGHTS}[: {{x}}.size], {{x}}.dtype)",
}
BINARY = {
    "add": "{x} + {y}",
    "sub": "{x} - {y}",
    "mul": "{x} * {y}",
    "div": "{x} / {y}",
    "maximum": "jnp.maximum({x}, {y})",
    "minimum": "jnp.minimum({x}, {y})",
    "where_greater": "jnp.where({x} > {y}, {x}, {y})",
}
# Each quotient of z, and the start of its series at x = 0.
QUOTIENTS = {
    "exprel": ("jnp.expm1(z) / z", "1 + x / 2"),
    "logrel": ("jnp.log1p(z) / z", "1 - x / 2"),
    "sinc": ("jnp.sin(z) / z", "1 - x**2 / 6"),
}
WINDOWS = {
    "isclose": "jnp.isclose(x, 0, atol={width})",
    "squared": "x * x < {width} ** 2",
    "equal": "x == 0",
}
# Each function in the namespace `xp`, and the terms of its derivative.
RULES = {
    "identity": ("x", ("jnp.ones_like(x)",)),
    "sin": ("{xp}.sin(x)", ("jnp.cos(x)",)),
    "cube": ("x * x * x + x", ("3 * x**2", "1")),
    "swish": (
        "x / (1 + {xp}.exp(-x))",
        ("jax.nn.sigmoid(x)", "x * jax.nn.sigmoid(x) * jax.nn.sigmoid(-x)"),
    ),
    "softplus": ("{xp}.logaddexp(x, 0)", ("jax.nn.sigmoid(x)",)),
    "leaky": (
        "{xp}.maximum(x, x / 128)",
        ("(x > 0).astype(x.dtype)", "(x <= 0).astype(x.dtype) / 128"),
    ),
}
MUTATIONS = {
    "none": "slope",
    "drop_term": "slope",
    "double": "2 * slope",
    "five_percent": "1.05 * slope",
    "negate": "-slope",
    "zero": "0 * slope",
    "zero_last": "slope.at[-1].set(0)",
    "positive_only": "slope * (x > 0)",
    "reverse": "slope[::-1]",
}
SHARES = {
    "first": "(jnp.arange(x.size) == x.argmax())",
    "equal": "(x == x.max()) / (x == x.max()).sum().astype(x.dtype)",
    "every": "(x == x.max())",
}


def _function(name: str, parameters: str, *body: str) -> str:
    return "\n    ".join([f"def {name}({parameters}):", *body])


def _with_jvp(name: str, value: list[str], slope: list[str], mutation: str) -> str:
    """An elementwise function whose rule multiplies by the `slope` that those lines compute."""
    result = f"return {name}(x), tangents[0] * ({MUTATIONS[mutation]})"
    rule = _function(f"{name}_jvp", "primals, tangents", "(x,) = primals", *slope, result)
    return f"@jax.custom_jvp\n{_function(name, 'x', *value)}\n\n@{name}.defjvp\n{rule}"


def _with_vjp(name: str, value: list[str], backward: list[str]) -> str:
    return (
        f"@jax.custom_vjp\n{_function(name, 'x', *value)}\n\n"
        f"{_function(f'{name}_bwd', 'x, g', *backward)}\n\n"
        f"{name}.defvjp(lambda x: ({name}(x), x), {name}_bwd)"
    )


def _rule(name: str, node: g.Rule) -> str:
    formula, terms = RULES[node.op]
    slope = "slope = " + " + ".join(terms[:1] if node.mutation == "drop_term" else terms)
    value = [f"return {formula.format(xp='jnp')}"]
    if node.kind == "jvp":
        return _with_jvp(name, value, [slope], node.mutation)
    if node.kind == "callback":
        value = [
            "def host(x):",
            "    x = np.asarray(x)",
            "    with np.errstate(all='ignore'):",
            f"        return np.asarray({formula.format(xp='np')}, x.dtype)",
            "like = jax.ShapeDtypeStruct(x.shape, x.dtype)",
            "return jax.pure_callback(host, like, x, vmap_method='sequential')",
        ]
    return _with_vjp(name, value, [slope, f"return (g * ({MUTATIONS[node.mutation]}),)"])


def _pool(name: str, node: g.Pool) -> str:
    return _with_vjp(name, ["return x.max(keepdims=True)"], [f"return (g * {SHARES[node.share]},)"])


def _bisection(name: str, node: g.Bisection) -> str:
    value = [
        "def halve(_, ends):",
        "    y = (ends[0] + ends[1]) / 2",
        "    is_low = y**3 + y < x",
        "    return jnp.where(is_low, y, ends[0]), jnp.where(is_low, ends[1], y)",
        f"high = jnp.full_like(x, {g.BRACKET})",
        f"return lax.fori_loop(0, {node.rounds}, halve, (-high, high))[1]",
    ]
    if not node.has_rule:
        return _function(name, "x", *value)
    rest = "" if node.mutation == "drop_term" else " + 1"
    return _with_jvp(name, value, [f"slope = 1 / (3 * {name}(x) ** 2{rest})"], node.mutation)


class _Writer:
    def __init__(self, program: g.Program, is_wide: bool) -> None:
        self.dtype, self.is_wide = program.dtype, is_wide
        self.helpers: list[str] = []
        self.lines: list[str] = []
        self.names: dict[g.Expr, str] = {}

    def number(self, value: float) -> str:
        return repr(g.rounded(value, self.dtype) if self.is_wide else float(value))

    def name(self, node: g.Expr | g.Constant) -> str:
        """The variable that holds this node, once the lines that compute it are written."""
        if isinstance(node, g.Constant):
            return self.number(node.value)
        if isinstance(node, g.Input):
            return f"x{node.leaf}"
        if node not in self.names:
            code = self.code(node, self.name(node.x))
            self.names[node] = f"v{len(self.names)}"
            self.lines.append(f"{self.names[node]} = {code}")
        return self.names[node]

    def code(self, node: g.Expr, x: str) -> str:
        match node:
            case g.Unary(op):
                return UNARY[op].format(x=x)
            case g.Binary(op, _, y):
                return BINARY[op].format(x=x, y=self.name(y))
            case g.Clip(low, high):
                return f"jnp.clip({x}, {self.number(low)}, {self.number(high)})"
            case g.Cast(_, op) if self.is_wide:
                return UNARY[op].format(x=x)
            case g.Cast(dtype, op):
                return f"({UNARY[op].format(x=f'{x}.astype({dtype!r})')}).astype({x}.dtype)"
        writers: dict[type, Callable[[str, Any], str]] = {
            g.Guard: self.guard,
            g.Loop: self.loop,
            g.Rule: _rule,
            g.Pool: _pool,
            g.Bisection: _bisection,
        }
        name = f"{type(node).__name__.lower()}{len(self.helpers)}"
        self.helpers.append(writers[type(node)](name, node))
        return f"{name}({x})"

    def guard(self, name: str, node: g.Guard) -> str:
        (quotient, series), width = QUOTIENTS[node.quotient], self.number(node.width)
        if node.spelling == "floor":
            safe = f"z = jnp.copysign(jnp.maximum(jnp.abs(x), {width}), x)"
            return _function(name, "x", safe, f"return {quotient}")
        window = WINDOWS.get(node.spelling, "jnp.abs(x) < {width}").format(width=width)
        return _function(
            name,
            "x",
            f"is_near = {window}",
            "z = x" if node.spelling == "unsafe" else "z = jnp.where(is_near, 1, x)",
            f"return jnp.where(is_near, {series if node.spelling == 'series' else 1}, {quotient})",
        )

    def loop(self, name: str, node: g.Loop) -> str:
        is_solved = self.is_wide and node.stop == "tolerance" and node.derivative == "implicit"
        until = "0" if is_solved else self.number(node.until)
        residual = "jnp.abs(x + jnp.tanh(y) / 2 - y).max()"
        test = {
            "rounds": f"n < {int(node.until)}",
            "time": f"t < {until}",
            "event": f"(jnp.abs(y).max() < {until}) & (n < {g.EVENT_ROUNDS})",
            "tolerance": f"({residual} >= {until} * jnp.abs(x).max()) & (n < {g.SOLVER_ROUNDS})",
            "cap": f"({residual} >= 1e-30 * jnp.abs(x).max()) & (n < {int(node.until)})",
        }[node.stop]
        dt = g.TIME_STEP if node.stop in ("time", "event") else 1
        step = f"y + {dt} * (x + jnp.tanh(y) / 2 - y)" if dt != 1 else "x + jnp.tanh(y) / 2"
        gain = "(1 - jnp.tanh(y) ** 2) / 2"
        fixed = [f"return lax.fori_loop(0, {int(node.until)}, lambda _, y: {step}, 0 * x)"]
        if (node.stop, node.derivative, node.mutation) == ("rounds", "carried", "none"):
            return _function(name, "x", *fixed)
        run = _function(
            f"run_{name}",
            "x",
            "def goes_on(state):",
            "    n, t, y, slope = state",
            f"    return {test}",
            "def step(state):",
            "    n, t, y, slope = state",
            f"    slope += {dt} * (1 + {gain} * slope - slope)",
            f"    return n + 1, t + {dt}, {step}, slope",
            "zeros = jnp.zeros_like(x)",
            "return lax.while_loop(goes_on, step, (0, zeros[0], zeros, zeros))[2:]",
        )
        slope = [f"slope = run_{name}(x)[1]"]
        if node.derivative == "implicit":
            slope = [f"y = {name}(x)", f"slope = 1 / (1 - {gain})"]
        if node.mutation == "drop_term":
            slope = ["slope = jnp.ones_like(x)"]
        return f"{run}\n\n{_with_jvp(name, [f'return run_{name}(x)[0]'], slope, node.mutation)}"


def source(program: g.Program, *, is_wide: bool = False) -> str:
    """A module that defines `f` and `args`.

    The wide form shows the gradient's formula without its rounding. It has the same inputs and
    constants in float64, no casts, and solvers that converge.
    """
    writer = _Writer(program, is_wide)
    result = ", ".join(writer.name(out) for out in program.outputs)
    result = f"jnp.concatenate([{result}])" if program.is_stacked else result
    parameters = ", ".join(f"x{n}" for n in range(len(program.leaves)))
    dtype = "float64" if is_wide else program.dtype
    arrays = "".join(
        f"    jnp.asarray([{', '.join(map(writer.number, leaf))}], {dtype!r}),\n"
        for leaf in program.leaves
    )
    header = HEADER + ('\njax.config.update("jax_enable_x64", True)\n' * (dtype == "float64"))
    f = _function("f", parameters, *writer.lines, f"return {result}")
    return header + "\n" + "\n\n".join([*writer.helpers, f, f"args = (\n{arrays})\n"])


@contextmanager
def loaded(
    program: g.Program, *, is_wide: bool = False
) -> Iterator[tuple[Callable[..., Any], tuple[jax.Array, ...]]]:
    """The program's function and arguments, with x64 on for as long as they need it."""
    # `jax.enable_x64` would hold for this thread alone, and a callback may run on another.
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    try:
        names: dict[str, Any] = {}
        exec(compile(source(program, is_wide=is_wide), "<generated>", "exec"), names)
        yield names["f"], names["args"]
    finally:
        jax.config.update("jax_enable_x64", before)
