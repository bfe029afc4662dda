"""Interpreters that run a jaxpr again, on arrays or under a new trace."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from jaxcheck._jaxpr import hardware, meshes, structure
from jaxcheck._jaxpr.precision import float_info
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value

# At a perturbed point a loop may never meet its condition, and compiled code cannot be
# interrupted. So a replayed loop gives NaN after this many rounds.
MOST_ITERATIONS = 2**20
_most_iterations = contextvars.ContextVar("jaxcheck_iterations", default=MOST_ITERATIONS)
_GAMMA_SERIES = named(Trait.SERIES)
_LOOPS = "while", *_GAMMA_SERIES
_EXTREMES = "max", "min", "reduce_max", "reduce_min", "eq"


@contextlib.contextmanager
def giving_up_after(iterations: int) -> Iterator[None]:
    """Another limit for the loops that are traced meanwhile."""
    token = _most_iterations.set(iterations)
    try:
        yield
    finally:
        _most_iterations.reset(token)


def may_not_end(jaxpr: Jaxpr) -> bool:
    return structure.holds(jaxpr, *_LOOPS)


class Replay:
    """Runs each equation as it is. Subclasses change what an equation or a constant means."""

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        values = self.values(jaxpr, args)
        return [self.read(values, atom) for atom in structure.opened(jaxpr).outvars]

    def values(self, jaxpr: Jaxpr, args: Sequence[Value]) -> dict[Any, Value]:
        """The value of every variable. If the jaxpr has no constants, `args` begins with them."""
        body = structure.opened(jaxpr)
        variables = [*body.constvars, *body.invars]
        if len(args) < len(variables):
            pairs = zip(structure.constants(jaxpr), body.constvars, strict=True)
            args = [*(self.constant(value, var.aval) for value, var in pairs), *args]
        values = dict(zip(variables, args, strict=True))
        for eqn in body.eqns:
            # Keeping the traceback lets a derivative be matched with its forward operation.
            with source_info_util.user_context(eqn.source_info.traceback), self.context(eqn):
                outputs = self.equation(eqn, [self.read(values, atom) for atom in eqn.invars])
            values.update(zip(eqn.outvars, outputs, strict=True))
        return values

    def context(self, eqn: Equation) -> contextlib.AbstractContextManager[Any]:
        """The settings and the mesh under which the equation was traced."""
        manager: contextlib.AbstractContextManager[Any] = eqn.ctx.manager
        return manager

    def read(self, values: Mapping[Any, Value], atom: Any) -> Value:
        return self.constant(atom.val, atom.aval) if structure.is_literal(atom) else values[atom]

    def constant(self, value: Value, aval: Any) -> Value:
        return value

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        return structure.bind(eqn, inputs)


class DeepReplay(Replay):
    """Goes inside calls and control flow, so that `primitive` sees every operation.

    Custom derivative rules are dropped on the way: the result's derivative is not the user's.

    Attributes:
        is_cut_off: Whether a loop has met the limit so far, or None if nobody asks.
        fences_extremes: Whether to store the operands of maxima and minima. Their derivatives ask
            which operand equals the result, and one that XLA computes twice may round two ways.
    """

    fences_extremes = False
    is_cut_off: Value | None = None
    _is_untyped = False

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if call := structure.as_call(eqn):
            return self.run(call.jaxpr, call.select(inputs))
        if name == "scan":
            return self._scan(eqn, inputs)
        if name == "while":
            return self._while(eqn, inputs)
        if name == "cond":
            branches = [functools.partial(self._nested, x) for x in eqn.params["branches"]]
            self.is_cut_off, outputs = lax.switch(inputs[0], branches, self.is_cut_off, inputs[1:])
            return list(outputs)
        if name == "shard_map":
            return self._shard_map(eqn, inputs)
        if name in ("sharding_constraint", "device_put") and hardware.is_standing_in():
            return inputs  # They would carry float64 back to devices that lack it.
        if self._is_untyped and name in ("pvary", "psum_invariant"):
            return inputs if name == "pvary" else list(lax.psum(inputs, eqn.params["axes"]))
        if is_logging(eqn):
            return []  # Logging should not be repeated for every perturbation.
        if self.fences_extremes and name in _EXTREMES:
            inputs = jax.tree.map(_fenced, inputs)
        return self.primitive(eqn, self.bounded(inputs) if name in _GAMMA_SERIES else inputs)

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        return structure.bind(eqn, inputs)

    def bounded(self, inputs: list[Value]) -> list[Value]:
        """The inputs of a gamma series, of which XLA sums about sqrt(a) terms with no limit."""
        is_endless = jnp.minimum(*inputs) > float(_most_iterations.get()) ** 2
        self._track(is_endless)
        return [jnp.where(is_endless, jnp.nan, x) for x in inputs]

    def most_rounds(self) -> Value:
        return _most_iterations.get()

    def _track(self, is_cut_off: Value) -> None:
        if self.is_cut_off is not None:
            self.is_cut_off = self.is_cut_off | any_lane(is_cut_off)

    def _nested(
        self, jaxpr: Jaxpr, is_cut_off: Value | None, args: Sequence[Value]
    ) -> tuple[Value | None, list[Value]]:
        """Run a body under a trace of its own, which the flag must enter and leave as a value."""
        before, self.is_cut_off = self.is_cut_off, is_cut_off
        try:
            outputs = self.run(jaxpr, args)
            return self.is_cut_off, outputs
        finally:
            self.is_cut_off = before

    def _scan(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        constants, carries = structure.scan_layout(eqn)

        def step(state: Any, row: list[Value]) -> tuple[Any, list[Value]]:
            args = [*inputs[:constants], *state[1], *row]
            is_cut_off, outputs = self._nested(eqn.params["jaxpr"], state[0], args)
            return (is_cut_off, outputs[:carries]), outputs[carries:]

        (self.is_cut_off, carry), rows = lax.scan(
            step,
            (self.is_cut_off, inputs[constants : constants + carries]),
            inputs[constants + carries :],
            length=eqn.params["length"],
            reverse=eqn.params["reverse"],
        )
        return [*carry, *rows]

    def _while(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        for_condition, for_body, carry = structure.split_while(eqn, inputs)
        condition, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]

        def is_active(carry: list[Value]) -> Value:
            return self._nested(condition, None, [*for_condition, *carry])[1][0]

        def tested(is_cut_off: Value | None, carry: list[Value]) -> Value | None:
            """The flag cannot leave the condition itself, so a loop in that is run once more."""
            if is_cut_off is None or not may_not_end(condition):
                return is_cut_off
            return self._nested(condition, is_cut_off, [*for_condition, *carry])[0]

        def step(state: Any) -> Any:
            count, is_cut_off, carry = state
            is_cut_off, updated = self._nested(body, is_cut_off, [*for_body, *carry])
            if structure.is_vmapped_loop(eqn):  # Finished lanes stand still.
                select = functools.partial(select_lanes, is_active(carry))
                updated = jax.tree.map(select, updated, carry)
            return count + 1, tested(is_cut_off, updated), updated

        limit = self.most_rounds()
        count, self.is_cut_off, carry = while_loop(
            lambda state: any_lane(is_active(state[2])) & (state[0] < limit),
            step,
            (np.int32(0), tested(self.is_cut_off, carry), carry),
        )
        self._track(count >= limit)
        return spoiled(count >= limit, carry)

    def _shard_map(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        jaxpr, axes = eqn.params["jaxpr"], eqn.params["newly_manual_axes"]
        # The flag differs between devices, which the types of the body's loops do not foresee.
        is_tracked = self.is_cut_off is not None and may_not_end(jaxpr)
        is_untyped = is_tracked or any(map(_defies_types, structure.walk(jaxpr)))

        def body(*args: Value) -> tuple[Value | None, tuple[Value, ...]]:
            is_cut_off, outputs = self._nested(jaxpr, np.False_ if is_tracked else None, args)
            anywhere = lax.psum(jnp.int32(is_cut_off), tuple(axes)) > 0 if is_tracked else None
            return anywhere, tuple(outputs)

        mapped = jax.shard_map(
            body,
            mesh=eqn.params["mesh"],
            in_specs=tuple(eqn.params["in_specs"]),
            out_specs=(jax.P() if is_tracked else None, tuple(eqn.params["out_specs"])),
            axis_names=axes,
            check_vma=eqn.params["check_vma"] and not is_untyped,
        )
        before, self._is_untyped = self._is_untyped, is_untyped
        try:
            is_cut_off, outputs = mapped(*inputs)
        finally:
            self._is_untyped = before
        if is_tracked:
            self._track(is_cut_off)
        return list(outputs)


def while_loop(goes_on: Callable[[Any], Value], step: Callable[[Any], Any], first: Any) -> Any:
    """As `lax.while_loop`, but each state is tested only once.

    Under `vmap`, JAX tests it again in the body. XLA may round that copy otherwise, so that a lane
    neither stops nor steps, and the loop never ends.
    """

    def tested(state: Any) -> tuple[Value, Any]:
        return goes_on(state), state

    return lax.while_loop(lambda x: x[0], lambda x: tested(step(x[1])), tested(first))[1]


def run_deeply(jaxpr: Jaxpr, *inputs: Value) -> list[Value]:
    """One operation at a time, in the parts that the user jitted too."""
    return DeepReplay().run(jaxpr, inputs)


def _fenced(value: Value) -> Value:
    is_computed = isinstance(value, jax.core.Tracer) and structure.is_inexact(value)
    return lax.optimization_barrier(value) if is_computed else value


def is_logging(eqn: Equation) -> bool:
    name = eqn.primitive.name
    return name in structure.PRINTS or (name in structure.CALLBACKS and not eqn.outvars)


def _defies_types(eqn: Equation) -> bool:
    """Neither a foreign primitive nor Pallas's interpreter tracks what varies between devices."""
    return (structure.has_rule(eqn) and not structure.is_custom(eqn)) or _is_varying_kernel(eqn)


def _is_varying_kernel(eqn: Equation) -> bool:
    is_kernel = eqn.primitive.name in structure.KERNELS
    return is_kernel and any(meshes.varying_axes(var.aval) for var in eqn.outvars)


def spoiled(gave_up: Value, carry: list[Value]) -> list[Value]:
    """The results of a loop, with NaN for its floats if it was cut off."""

    def spoil(x: Value) -> Value:
        return jnp.where(gave_up, jnp.nan, x) if structure.is_inexact(x) else x

    return list(jax.tree.map(spoil, carry))


def any_lane(flags: Value) -> Value:
    return flags.any() if getattr(flags, "ndim", 0) else flags


def select_lanes(active: Value, updated: Value, carry: Value) -> Value:
    return lax.select(lax.broadcast_in_dim(active, carry.shape, range(active.ndim)), updated, carry)


class Bounded(Replay):
    """Leaves everything to the compiler as the user's `jit` does, but for endless loops.

    A loop that is cut off spoils every result, since it may have chosen a branch for any of them.
    """

    def __init__(self) -> None:
        self._deep = DeepReplay()
        self._deep.is_cut_off = np.False_

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        outputs = super().run(jaxpr, args)
        return spoiled(self._deep.is_cut_off, outputs) if may_not_end(jaxpr) else outputs

    def only_spoiled(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        """Zeros in place of the results, so that a NaN can only mean a loop that was cut off."""
        zeros = list(map(jnp.zeros_like, super().run(jaxpr, args)))
        return spoiled(self._deep.is_cut_off, zeros)

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        inner = (x for body in structure.bodies(eqn) for x in structure.walk(body))
        if eqn.primitive.name in _LOOPS or any(map(_needs_replay, inner)):
            return self._deep.equation(eqn, inputs)
        return structure.bind(eqn, inputs)


class Fenced(Bounded):
    """Computes in one program what plain `jax.grad` computes one operation at a time.

    Under `jit`, `log(exp(x))` becomes `x`, which hides an overflow, and a half-precision result
    may go unrounded. Parts that the user jitted are left to the compiler, as in their own runs.
    """

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if is_logging(eqn):
            return []
        return [
            lax.optimization_barrier(rounded(y, var) if is_half(var.aval) else y)
            if structure.is_inexact(var.aval) and not structure.is_ref(var.aval)
            else y
            for y, var in zip(super().equation(eqn, inputs), eqn.outvars, strict=True)
        ]


def is_half(aval: Any) -> bool:
    return structure.is_inexact(aval) and not structure.is_ref(aval) and aval.dtype.itemsize < 4


def rounded(value: Value, atom: Any) -> Value:
    """To the digits of the atom's dtype, in a way that XLA does not skip as it may a cast."""
    return lax.reduce_precision(value, 11, float_info(atom.aval.dtype).nmant)


def _needs_replay(eqn: Equation) -> bool:
    """Whether it may never end, or JAX could not interpret it where it stands."""
    return eqn.primitive.name in _LOOPS or (_is_varying_kernel(eqn) and eqn.params["interpret"])


def placed(jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    """Give inputs the explicit shardings that they were traced with."""
    body = structure.opened(jaxpr)
    variables = [*body.constvars, *body.invars][-len(inputs) :]
    return [
        meshes.resharded(value, var.aval.sharding)
        for value, var in zip(inputs, variables, strict=True)
    ]
