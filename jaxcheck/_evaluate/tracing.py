"""Tracing a function and its pullback to jaxprs."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate.compiling import ReplayError
from jaxcheck._evaluate.derivative import Derivative, Evaluation, Function
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.constraints import Kind
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr import (
    compat,
    hardware,
    hosting,
    meshes,
    pallas,
    rewrite,
    rules,
    samplers,
    source,
    structure,
    surrogates,
)
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.fingerprint import contents, fingerprint
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.stop_gradient import stop_places
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value
from jaxcheck._jaxpr.training import roles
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
        is_replayed: Whether the pullback is that of the function's jaxpr, not of the function.
        is_interpreted: Whether it has kernels for other hardware, so that the function cannot run.
        constraints: What the user declared of each leaf that has a set.
        hidden: For each operation that proved noisier than its types, a dtype that is as noisy.
        is_cut: Whether linear maps have taken the place of its closed kernels.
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
    is_replayed: bool
    is_interpreted: bool
    constraints: Mapping[int, Kind]
    hidden: Mapping[Equation, Any] = dataclasses.field(default_factory=dict)
    is_cut: bool = False

    @functools.cached_property
    def dependence(self) -> Dependence:
        return Dependence(self.function, self.masks)

    @functools.cached_property
    def stops(self) -> dict[source.Place, int]:
        """The lines that call `stop_gradient`, and the anchors of stand-ins if there are any."""
        return stop_places(self.function, self.dependence)

    @property
    def masks(self) -> list[int]:
        return _masks(len(self.avals), len(self.leaves))

    def key(self) -> Hashable:
        """Equal only for traces that compute the same from the same closure."""
        constants = map(contents, structure.constants(self.pullback))
        jaxprs = map(fingerprint, (self.function, self.pullback))
        return *self.leaves, *self.outputs, *jaxprs, *constants, *self.hidden.values()


def trace(
    call: FlatCall,
    derivative: Derivative,
    hold_fixed: bool,
    declared: Sequence[str],
    *,
    with_rule_frames: bool = False,
) -> Trace:
    """Trace with stand-ins for the rules that are `declared` as surrogates.

    Args:
        with_rule_frames: Whether a rule's equations get their own lines, not that of its call.
    """
    arguments = call.arguments
    checked, fixed = arguments.arrays

    def function(*inputs: Value) -> list[Value]:
        split = len(inputs) - len(checked)
        return call(inputs[split:], fixed if hold_fixed else inputs[:split])

    # A new wrapper each time, since JAX would otherwise reuse a trace with stale closures.
    closed = jax.make_jaxpr(function)(*([] if hold_fixed else fixed), *checked)
    if any(isinstance(x, jax.core.Tracer) for x in structure.constants(closed)):
        raise UsageError(
            "f closes over a tracer. Call jaxcheck outside jit, vmap and grad, on real arrays."
        )
    remarks = _on_optimiser(closed)
    replaced = surrogates.replaced(closed, declared)
    if not derivative.is_autodiff:
        _require_linear(replaced, "a derivative of your own")
    closed, closure = replaced.jaxpr, structure.constants(closed)
    closed = rewrite.rewritten(closed, compat.with_rule_frames) if with_rule_frames else closed
    avals = structure.input_avals(closed)
    are_refs = list(map(structure.is_ref, avals))
    avals = [aval.inner_aval if structure.is_ref(aval) else aval for aval in avals]

    def replay(*inputs: Value) -> list[Value]:
        # Each evaluation gets its own copy of a Ref, so the user's is never written to.
        pairs = zip(inputs, are_refs, strict=True)
        return Replay().run(closed, [jax.new_ref(x) if is_ref else x for x, is_ref in pairs])

    def differentiated(primal: Callable[..., list[Value]]) -> Jaxpr:
        def pullback(*inputs: Value) -> list[Value]:
            split = len(avals) - len(checked)
            bound = functools.partial(primal, *inputs[:split])
            held = fixed if hold_fixed else list(inputs[len(closure) : split])
            moving, cotangent = list(inputs[split : len(avals)]), list(inputs[len(avals) :])
            results = derivative.pull_back(Evaluation(bound, call, moving, held), cotangent)
            return list(map(meshes.readable, results))

        cotangent = [aval.update(weak_type=False) for aval in closed.out_avals]
        return jax.make_jaxpr(pullback)(*avals, *cotangent)

    try:
        pullback, is_replayed = differentiated(replay), True
    except UsageError:
        raise
    except Exception as error:
        # As when a custom rule closes over a value of the first trace, which has ended.
        # Differentiating f itself either works, or shows that the error is not the replay's.
        if any(are_refs):
            raise ReplayError(one_line(error)) from error
        pullback = differentiated(lambda *inputs: function(*inputs[len(closure) :]))
        is_replayed = False
        _require_linear(replaced, "a rule that closes over an array computed in f")
    primal = jax.make_jaxpr(replay)(*avals) if any(are_refs) else closed
    primal, pullback = map(hosting.with_own_branches, (primal, pullback))
    (primal, forward), (pullback, backward) = map(pallas.interpreted, (primal, pullback))
    primal, drawn = samplers.at_fixed_quantiles(primal, _masks(len(avals), len(checked)))
    jaxprs = primal, pullback, closure, avals
    notes = call.notes + _on_kernels(forward + backward) + _on_surrogates(replaced)
    notes += _on_samplers(drawn) + remarks
    return Trace(
        arguments.leaves,
        call.outputs,
        *jaxprs,
        hold_fixed,
        derivative,
        notes,
        is_replayed,
        bool(forward + backward),
        {n: constraint.kind for n, constraint in arguments.constraints.items()},
    )


def changed_pullback(trace: Trace, change: rewrite.Change) -> Jaxpr:
    """For an experiment, the pullback of the function with some of its equations changed."""
    function = rewrite.rewritten(trace.function, change)
    return pullback_of(trace, lambda *inputs: Replay().run(function, inputs))


def pullback_of(trace: Trace, function: Function, before: Sequence[Any] = ()) -> Jaxpr:
    """Of another function of the trace's inputs, and of some inputs of the types `before` them."""
    count = len(before) + len(trace.avals)
    split = count - len(trace.leaves)

    def pullback(*inputs: Value) -> list[Value]:
        moving = functools.partial(function, *inputs[:split])
        outputs, pull_back = jax.vjp(moving, *inputs[split:count])
        return [*outputs, *pull_back(list(inputs[count:]))]

    return pallas.interpreted(jax.make_jaxpr(pullback)(*before, *trace.pullback.in_avals))[0]


def prepared(first: Trace, declared: Sequence[str], function: Function) -> Function:
    """The function of a `first` trace, as it must be for higher derivatives to be taken of it.

    Its rules will vanish into those, so stand-ins and the lines of rules must be put in before.
    """
    own = (rules.rule(nesting[-1]) for nesting in rules.calls(first.function))
    needs_frames = compat.hides_backward_frames() and any(
        x.kind == "custom_vjp" and x.is_users for x in own
    )
    if not (first.is_replayed and (declared or needs_frames)):
        return function

    def replay(*checked: Value) -> list[Value]:
        jaxpr = surrogates.replaced(jax.make_jaxpr(function)(*checked), declared).jaxpr
        jaxpr = rewrite.rewritten(jaxpr, compat.with_backward_frames) if needs_frames else jaxpr
        return Replay().run(jaxpr, checked)

    return replay


def _masks(inputs: int, leaves: int) -> list[int]:
    return [0] * (inputs - leaves) + [1 << n for n in range(leaves)]


def _on_optimiser(function: Jaxpr) -> list[str]:
    """Warn now, as the check may take long. A lone scalar is a loss, as in meta-learning."""
    if sum(aval.size for aval in function.out_avals) == 1 or not roles.holds_optimiser(function):
        return []
    note = (
        "f runs an optax optimiser, and this check differentiates through it. To check the "
        "gradient of a train step, call jaxcheck.check_step(step, *args)."
    )
    warnings.warn(note, stacklevel=1)
    return [note]


def _on_samplers(drawn: list[Nesting]) -> list[str]:
    calls = (f"{name or 'gamma'} at {place}" for place, name in map(source.entry, drawn))
    note = (
        f"JAX differentiates the gamma sampler in {text.listed(list(dict.fromkeys(calls)), 3)} at "
        "a fixed quantile, so the differences keep each sample at its quantile too."
    )
    return [note] if drawn else []


def _require_linear(replaced: surrogates.Replaced, obstacle: str) -> None:
    """The gradient is then the user's own, which only a linear rule's stand-in can match."""
    if replaced.nonlinear:
        raise UsageError(
            f"The surrogate {replaced.nonlinear[0]!r} is not known to be linear in its cotangent, "
            f"so it cannot be combined with {obstacle}. Check the parts of f separately."
        )


def _on_surrogates(replaced: surrogates.Replaced) -> list[str]:
    notes = [f"Declared as surrogates, and so taken on trust: {', '.join(replaced.names)}."]
    if replaced.nonlinear:
        notes.append(
            f"The rule of {', '.join(replaced.nonlinear)} is not known to be linear in its "
            "cotangent, so a linear map stood in for it. The gradients shown went through that map."
        )
    return notes if replaced.names else []


def _on_kernels(interpreted: list[Nesting]) -> list[str]:
    kernels = (source.kernel(nesting[-1]) for nesting in interpreted)
    places = list(dict.fromkeys(f"{place.function} ({place})" for place in kernels))
    platform = hardware.current_device().platform.upper()
    note = (
        f"Pallas kernels that cannot be compiled for this {platform} were interpreted: "
        f"{text.listed(places, 3)}. That checks their logic, but not what their own compiler and "
        "hardware make of it."
    )
    return [note] if places else []
