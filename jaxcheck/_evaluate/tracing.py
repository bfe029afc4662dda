"""Tracing a function and its pullback to jaxprs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate.compiling import ReplayError
from jaxcheck._evaluate.derivative import Derivative, Evaluation
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr import pallas, source, structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.fingerprint import contents, fingerprint
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Jaxpr, Nesting, Value
from jaxcheck._render import text


@dataclasses.dataclass(frozen=True)
class Trace:
    """A function and its pullback as jaxprs.

    Attributes:
        function: Maps `(*closure, *fixed, *checked)` to the outputs.
        pullback: Maps those and the cotangent to the outputs and the gradients.
        closure: Arrays that the function closes over. As inputs, XLA does not fold them.
        avals: The types of `(*closure, *fixed, *checked)`.
        notes: On the arrays that could not be reached, and on what was changed in the jaxprs.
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
    notes: list[str]

    @functools.cached_property
    def dependence(self) -> Dependence:
        return Dependence(self.function, self.masks)

    @property
    def masks(self) -> list[int]:
        count = len(self.leaves)
        return [0] * (len(self.avals) - count) + [1 << n for n in range(count)]

    def key(self) -> Hashable:
        """Equal only for traces that compute the same from the same closure."""
        constants = map(contents, structure.constants(self.pullback))
        jaxprs = map(fingerprint, (self.function, self.pullback))
        return *self.leaves, *self.outputs, *jaxprs, *constants


def trace(call: FlatCall, derivative: Derivative, hold_fixed: bool) -> Trace:
    arguments = call.arguments
    checked, fixed = arguments.arrays

    def function(*inputs: Value) -> list[Value]:
        split = len(inputs) - len(checked)
        return call(inputs[split:], fixed if hold_fixed else inputs[:split])

    # A new wrapper each time, since JAX would otherwise reuse a trace with stale closures.
    closed = jax.make_jaxpr(function)(*([] if hold_fixed else fixed), *checked)
    closure = structure.constants(closed)
    avals = structure.input_avals(closed)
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
            return derivative.pull_back(Evaluation(bound, call, moving, held), cotangent)

        cotangent = [aval.update(weak_type=False) for aval in closed.out_avals]
        return jax.make_jaxpr(pullback)(*avals, *cotangent)

    try:
        pullback = pullback_of(replay)
    except UsageError:
        raise
    except Exception as error:
        # As when a custom rule closes over a value of the first trace, which has ended.
        # Differentiating f itself either works, or shows that the error is not the replay's.
        if any(are_refs):
            raise ReplayError(one_line(error)) from error
        pullback = pullback_of(lambda *inputs: function(*inputs[len(closure) :]))
    primal = jax.make_jaxpr(replay)(*avals) if any(are_refs) else closed
    (primal, forward), (pullback, backward) = map(pallas.interpreted, (primal, pullback))
    jaxprs, notes = (
        (primal, pullback, closure, avals),
        call.notes + _on_kernels(forward or backward),
    )
    return Trace(arguments.leaves, call.outputs, *jaxprs, hold_fixed, derivative, notes)


def _on_kernels(interpreted: list[Nesting]) -> list[str]:
    places = list(dict.fromkeys(str(source.entry(nesting)[0]) for nesting in interpreted))
    note = (
        f"The Pallas code at {text.listed(places, 3)} cannot be compiled for this "
        f"{structure.current_device().platform.upper()}, so it was interpreted. That checks its "
        "logic, but not what its own compiler and hardware make of it."
    )
    return [note] if places else []
