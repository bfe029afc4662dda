"""A step as two functions of its parameters: its loss, and the gradient that enters optax."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.derivative import Derivative, Evaluation
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr import intercept, meshes, structure
from jaxcheck._jaxpr.analysis import ControlDependence
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.training import roles, slices, updates
from jaxcheck._jaxpr.training.updates import Obstacle, Update
from jaxcheck._step import loss, tracing

LossOption = Callable[..., Any] | str | int | None
# The inputs of one of the step's slices that are no parameters, by position.
Fixed = dict[int, Value]


class Parts:
    """Call it with the `parameters` and the `fixed` arrays for the loss.

    Attributes:
        leaves: Each parameter that `wrt` selects, with its update.
        checked: Those of the updates that have a gradient.
        unused: The positions of the parameters from which no path leads to the loss.
    """

    def __init__(self, step: Callable[..., Any], arguments: Arguments, wanted: LossOption) -> None:
        traced = tracing.trace(step, arguments)
        opened = _opened(traced.jaxpr)
        found = updates.find(opened)
        self._rows = _replicated_rows(found, traced.inputs)
        self._inputs = {x.position: jnp.asarray(traced.inputs[x.position]) for x in found}
        if self._rows:
            self._inputs = {n: jnp.asarray(np.asarray(x[0])) for n, x in self._inputs.items()}
        self.leaves = self._selected(found, traced, arguments)
        self.checked = [x for _, x in self.leaves if not isinstance(x.gradient, Obstacle)]
        self._avals = [var.aval for var in structure.opened(opened).invars]
        # With a model for each lane, each gradient is that of its own loss, and so of their sum.
        firsts = {self._avals[x.position].shape[:1] for x in found}
        models = firsts.pop() if len(firsts) == 1 and not self._rows else ()
        lanes = {*models, *meshes.sizes(opened).values()}

        exposed = slices.opened(opened, {x.gradient: x.block for x in self.checked})
        count = len(traced.names)
        outputs = list(range(count, count + len({x.gradient for x in self.checked})))
        self.choice = loss.Choice(0, [], [])
        if callable(wanted):
            function = _of_function(wanted, arguments, lanes)
        else:
            self.choice = loss.choose(traced, [x.position for x in found], wanted, lanes)
            function = _with_rules(step, arguments, opened)
            outputs.insert(0, self.choice.position)
        self._has_own_loss = not callable(wanted)
        self._loss = slices.sliced(function, [self.choice.position])
        self._gradient = slices.sliced(exposed, outputs)
        self._constants = [len(structure.constants(x)) for x in (function, exposed)]
        self._reduce = jnp.sum if self._loss.jaxpr.outvars[0].aval.shape == models else jnp.mean

        moving = {x.position for x in self.checked}
        self.parameters = [self._inputs[x.position] for x in self.checked]
        shared = {
            n - c
            for x, c in zip((self._loss, self._gradient), self._constants, strict=True)
            for n in x.positions
            if n >= c
        }
        self.fixed = [
            {n: traced.inputs[n] for n in shared - moving},
            *(
                {n: value for n, value in enumerate(structure.constants(x)) if n in part.positions}
                for x, part in ((function, self._loss), (exposed, self._gradient))
            ),
        ]
        bits = [1 << n for n in range(len(self._avals))]
        reaching = ControlDependence(function, bits).outputs[self.choice.position]
        own = (x.position for x in found if x.gradient != Obstacle.AFTER_UPDATE)
        self.unused = {n for n in own if not reaching >> n & 1}

    def __call__(self, parameters: list[Value], fixed: list[Fixed]) -> Value:
        return self._reduce(self._loss(self._given(0, parameters, fixed))[0])

    def received(self, parameters: list[Value], fixed: list[Fixed]) -> list[Value]:
        """The loss as this part of the step computes it, or None; and then the gradients."""
        results = self._gradient(self._given(1, parameters, fixed))
        value = self._reduce(results.pop(0)) if self._has_own_loss else None
        by_variable = dict(
            zip(dict.fromkeys(x.gradient for x in self.checked), results, strict=True)
        )
        gradients = [self._as_parameter(by_variable[x.gradient], x) for x in self.checked]
        # optax is given the conjugate of JAX's gradient.
        return [value, *(x.conj() for x in gradients)]

    def _given(self, part: int, parameters: list[Value], fixed: list[Fixed]) -> Fixed:
        """The inputs of the loss's slice, or of the gradient's."""
        inputs = fixed[0] | {
            x.position: self._on_devices(value, self._avals[x.position])
            for x, value in zip(self.checked, parameters, strict=True)
        }
        return fixed[1 + part] | {self._constants[part] + n: x for n, x in inputs.items()}

    def _on_devices(self, parameter: Value, aval: Any) -> Value:
        return jnp.broadcast_to(parameter, aval.shape) if self._rows else parameter

    def _as_parameter(self, gradient: Value, update: Update) -> Value:
        """Of replicas, an array of which each device holds its own copy, even if those differ."""
        gradient = gradient.reshape(self._avals[update.position].shape)
        if self._rows is None:
            return gradient
        mesh, axis = self._rows
        first = jax.shard_map(
            lambda rows: rows[0],
            mesh=mesh,
            in_specs=jax.P(axis),
            out_specs=jax.P(),
            check_vma=False,
        )
        return first(gradient)  # type: ignore[no-untyped-call]

    def _selected(
        self, found: list[Update], traced: tracing.StepTrace, arguments: Arguments
    ) -> list[tuple[Leaf, Update]]:
        leaves = dict(zip(arguments.checked, arguments.leaves, strict=True))
        selected = [
            (dataclasses.replace(leaf, shape=self._inputs[x.position].shape), x)
            for x in found
            if (leaf := leaves.get(traced.places[x.position]))
        ]
        if not found:
            raise UsageError(
                "The step adds no result of its optimiser to any of its arguments. Pass the "
                "parameters as an argument, and update them with optax.apply_updates."
            )
        if not selected:
            names = (arguments.labels.get(traced.places[x.position], "a keyword") for x in found)
            raise UsageError(f"wrt selects none of the step's parameters, such as {next(names)}.")
        if all(isinstance(x.gradient, Obstacle) for _, x in selected):
            raise UsageError(
                f"jaxcheck found no gradient that the step computes for {selected[0][0].name} "
                "before it updates anything. Pass a function that takes the gradient and then "
                "hands it to optax, leaf by leaf."
            )
        return selected


class Received(Derivative):
    """The gradient that a step hands to its optimiser, times a scale for each leaf.

    It is that of the loss itself, so it serves only for a cotangent of 1.
    """

    is_autodiff, uses_rules = False, True

    def __init__(self, parts: Parts, scales: Sequence[float], *, has_stand_ins: bool) -> None:
        self._parts, self._scales, self._has_stand_ins = parts, scales, has_stand_ins

    def pull_back(self, at: Evaluation, cotangent: list[Value]) -> list[Value]:
        value, *gradients = self._parts.received(*at.call.arguments.build(at.checked, at.fixed)[0])
        values = at.function(*at.checked) if value is None or self._has_stand_ins else [value]
        pairs = zip(gradients, self._scales, strict=True)
        return [*values, *(x if scale == 1 else scale * x for x, scale in pairs)]


def _opened(step: Jaxpr) -> Jaxpr:
    if not roles.holds_optimiser(step):
        raise UsageError(
            "The step runs no optax transformation, so its gradient cannot be told from the rest. "
            "Update through optax, such as optax.sgd, or call check(loss, params, grad=...)."
        )
    return slices.opened(step)


def _with_rules(step: Callable[..., Any], arguments: Arguments, opened: Jaxpr) -> Jaxpr:
    """The step with the custom rules of its loss, which autodiff has taken out."""
    if not any(roles.outermost(opened, roles.is_in_rule)):
        return opened
    return slices.opened(intercept.with_rules_kept(lambda: tracing.trace(step, arguments).jaxpr))


def _of_function(function: Callable[..., Any], arguments: Arguments, lanes: Any) -> Jaxpr:
    traced = tracing.trace(function, arguments, "loss")
    if traced.names[:1] != ["output"] or not loss.is_loss(traced.jaxpr.out_avals[0], lanes):
        raise UsageError("loss must return one real scalar that depends on the step's arguments.")
    return slices.opened(traced.jaxpr)


def _replicated_rows(found: Sequence[Update], inputs: Sequence[Value]) -> tuple[Any, Any] | None:
    """The mesh and axis, if every parameter is a stack of equal copies, one for each device."""
    rows = {update.rows for update in found}
    if len(rows) != 1 or None in rows:
        return None
    arrays = (inputs[update.position] for update in found)
    is_alike = all(jnp.array_equal(x.min(0), x.max(0), equal_nan=True) for x in arrays)
    return rows.pop() if is_alike else None
