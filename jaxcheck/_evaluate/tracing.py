"""Tracing a function and its pullback to jaxprs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate.derivative import Derivative
from jaxcheck._evaluate.devices import to_host
from jaxcheck._inputs.arguments import Point
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Jaxpr, Value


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
    derivative: Derivative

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

    def leaves_in(self, mask: int) -> frozenset[int]:
        return frozenset(n for n in range(len(self.leaves)) if mask >> n & 1)

    def text(self) -> str | None:
        """Text that is equal only for traces that compute the same, if the jaxprs say it all."""
        eqns = [*structure.walk(self.function), *structure.walk(self.pullback)]
        inner = [self.pullback, *(body for eqn in eqns for body in structure.bodies(eqn))]
        if any(map(structure.constants, inner)) or not all(map(structure.is_self_contained, eqns)):
            return None
        return f"{self.leaves} {self.outputs} {self.function} {self.pullback}"

    def closing_over(self, closure: list[Value]) -> "Trace":
        """The same trace, for other values of the arrays that it closes over."""
        twin = dataclasses.replace(self, closure=closure)
        vars(twin).update(dependence=self.dependence, pullback_dependence=self.pullback_dependence)
        return twin

    def held(self, point: Point) -> list[Value]:
        """The inputs that come before the checked ones."""
        closure = [x[...] if isinstance(x, jax.Ref) else x for x in self.closure]
        arrays = closure if self.holds_fixed else [*closure, *point.fixed]
        return list(map(_on_chosen_device, arrays, self.avals))

    def native_inputs(self, point: Point, cotangent: Sequence[Any] = ()) -> list[Value]:
        checked = [leaf.cast(x) for leaf, x in zip(self.leaves, point.values, strict=True)]
        weights = [c.astype(leaf.dtype) for leaf, c in zip(self.outputs, cotangent, strict=False)]
        return [*self.held(point), *checked, *weights]


def trace(call: FlatCall, derivative: Derivative, *, hold_fixed: bool) -> Trace:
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
            held = fixed if hold_fixed else list(inputs[len(closure) : split])
            moving, cotangent = list(inputs[split : len(avals)]), list(inputs[len(avals) :])
            return derivative.pull_back(bound, call, moving, held, cotangent)

        return jax.make_jaxpr(pullback)(*avals, *map(_cotangent_aval, closed.out_avals))

    try:
        pullback = pullback_of(replay)
    except jax.errors.UnexpectedTracerError:
        # A custom rule closes over a value of the first trace, which has ended.
        if any(are_refs):
            raise
        pullback = pullback_of(lambda *inputs: function(*inputs[len(closure) :]))
    primal = jax.make_jaxpr(replay)(*avals) if any(are_refs) else closed
    return Trace(
        arguments.leaves, call.outputs, primal, pullback, closure, avals, hold_fixed, derivative
    )


def _cotangent_aval(aval: Any) -> Any:
    return aval.update(weak_type=False)


def _on_chosen_device(array: Any, aval: Any) -> Value:
    if not isinstance(array, jax.Array):
        return np.asarray(array, aval.dtype)
    if not array.is_fully_addressable:
        return to_host(array)
    # An array that is committed to a device would pull the whole computation there.
    device = structure.chosen_device()
    first, *others = array.devices()
    if device is None or (others and first.platform == device.platform):
        return array
    return jax.device_put(array, device)
