"""Tracing a function and its pullback to jaxprs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck import _leaves
from jaxcheck._arguments import Arguments, Point
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._leaves import Leaf

# Takes the checked arrays and the fixed ones, and returns the float outputs.
FlatFunction = Callable[[Sequence[Value], Sequence[Value]], list[Value]]
# Takes a function of the checked arrays, those arrays and a cotangent; returns outputs and gradients.
Differentiate = Callable[[Callable[..., list[Value]], list[Value], list[Value]], list[Value]]


def reverse_mode(
    function: Callable[..., list[Value]], checked: list[Value], cotangent: list[Value]
) -> list[Value]:
    outputs, pull_back = jax.vjp(function, *checked)
    return [*outputs, *pull_back(cotangent)]


class FlatCall:
    """The user's function as a `FlatFunction`. It remembers the outputs of its latest call."""

    outputs: list[Leaf]

    def __init__(self, f: Callable[..., Any], arguments: Arguments, *, has_aux: bool) -> None:
        self._f = f
        self.arguments = arguments
        self._has_aux = has_aux

    def items(self, checked: Sequence[Value], fixed: Sequence[Value]) -> list[_leaves.Item]:
        args, kwargs = self.arguments.build(checked, fixed)
        return _leaves.float_outputs(self._f(*args, **kwargs), has_aux=self._has_aux)

    def __call__(self, checked: Sequence[Value], fixed: Sequence[Value]) -> list[Value]:
        items = self.items(checked, fixed)
        self.outputs = [item.as_leaf(_leaves.name_of("output", item.path)) for item in items]
        return [jnp.asarray(item.value) for item in items]


@dataclasses.dataclass(frozen=True)
class Trace:
    """A function and its pullback as jaxprs.

    Attributes:
        function: Maps `(*closure, *fixed, *checked)` to the outputs.
        pullback: Maps those and the cotangent to the outputs and the gradients.
        closure: Arrays that the function closes over. As inputs, XLA does not fold them.
        avals: The types of `(*closure, *fixed, *checked)`.
        holds_fixed: Whether the fixed arrays were built in, so that others need a new trace.
    """

    leaves: list[Leaf]
    outputs: list[Leaf]
    function: Jaxpr
    pullback: Jaxpr
    closure: list[Value]
    avals: list[Any]
    holds_fixed: bool

    @functools.cached_property
    def dependence(self) -> Dependence:
        return Dependence(self.function, self.masks)

    @functools.cached_property
    def pullback_dependence(self) -> Dependence:
        return Dependence(self.pullback, self.masks + [-1] * len(self.outputs))

    @property
    def masks(self) -> list[int]:
        return [0] * (len(self.avals) - len(self.leaves)) + [
            1 << n for n in range(len(self.leaves))
        ]

    def text(self) -> str | None:
        """Text that is equal only for traces that compute the same, if the jaxprs say it all."""
        jaxprs = [self.function, self.pullback]
        eqns = [eqn for jaxpr in jaxprs for eqn in structure.walk(jaxpr)]
        jaxprs += [body for eqn in eqns for body in structure.bodies(eqn)]
        if any(map(structure.constants, jaxprs)) or any(
            e.primitive.name in structure.CALLBACKS for e in eqns
        ):
            return None
        return f"{self.leaves} {self.function} {self.pullback}"

    def held(self, point: Point) -> list[Value]:
        """The inputs that come before the checked ones."""
        closure = [x[...] if isinstance(x, jax.Ref) else x for x in self.closure]
        arrays = closure if self.holds_fixed else [*closure, *point.fixed]
        return [
            x if isinstance(x, jax.Array) else np.asarray(x, aval.dtype)
            for x, aval in zip(arrays, self.avals, strict=False)
        ]

    def native_inputs(self, point: Point, cotangent: Sequence[Any]) -> list[Value]:
        checked = [leaf.cast(x) for leaf, x in zip(self.leaves, point.values, strict=True)]
        weights = [c.astype(leaf.dtype) for leaf, c in zip(self.outputs, cotangent, strict=True)]
        return [*self.held(point), *checked, *weights]


def trace(call: FlatCall, differentiate: Differentiate, *, hold_fixed: bool) -> Trace:
    arguments = call.arguments
    checked = arguments.originals(arguments.checked)
    fixed = arguments.originals(arguments.fixed)

    def function(*inputs: Value) -> list[Value]:
        split = len(inputs) - len(checked)
        return call(inputs[split:], fixed if hold_fixed else inputs[:split])

    # A new wrapper each time, since JAX would otherwise reuse a trace with stale closures.
    closed = jax.make_jaxpr(function)(*([] if hold_fixed else fixed), *checked)
    closure = structure.constants(closed)
    body = structure.opened(closed)
    avals = [var.aval for var in (*body.constvars, *body.invars)]
    are_refs = list(map(structure.is_ref, avals))
    avals = [aval.inner_aval if structure.is_ref(aval) else aval for aval in avals]

    def replay(*inputs: Value) -> list[Value]:
        # Each evaluation gets its own copy of a Ref, so the user's is never written to.
        pairs = zip(inputs, are_refs, strict=True)
        return Replay().run(closed, [jax.new_ref(x) if is_ref else x for x, is_ref in pairs])

    def pullback_of(primal: Callable[..., list[Value]]) -> Jaxpr:
        def pullback(*inputs: Value) -> list[Value]:
            split = len(avals) - len(checked)
            bound = functools.partial(primal, *inputs[:split])
            return differentiate(
                bound, list(inputs[split : len(avals)]), list(inputs[len(avals) :])
            )

        return jax.make_jaxpr(pullback)(*avals, *map(_cotangent_aval, closed.out_avals))

    try:
        pullback = pullback_of(replay)
    except jax.errors.UnexpectedTracerError:
        # A custom rule closes over a value of the first trace, which has ended.
        if any(are_refs):
            raise
        pullback = pullback_of(lambda *inputs: function(*inputs[len(closure) :]))
    primal = jax.make_jaxpr(replay)(*avals) if any(are_refs) else closed
    return Trace(arguments.leaves, call.outputs, primal, pullback, closure, avals, hold_fixed)


def _cotangent_aval(aval: Any) -> Any:
    return aval.update(weak_type=False)
