"""Replaying a jaxpr with every float widened to float64 or float32, under `hardware.widely`."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr import compat, grids, pallas, primitives, snap, source, structure
from jaxcheck._jaxpr.analysis import FloatDependence
from jaxcheck._jaxpr.precision import wide_aval, wide_dtype
from jaxcheck._jaxpr.replay import DeepReplay, placed, rounded
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value

_DTYPE_PARAMETERS = ("new_dtype", "dtype", "out_dtype", "preferred_element_type")


class Widen(DeepReplay):
    """Holds every float in the widest dtype, and rounds only around operations that need it.

    Args:
        frozen: Places of `stop_gradient` whose values keep those of lane 0 under `vmap`.
        enabled: If false, every operation keeps its own dtype, as for `widen=False`.

    Attributes:
        narrow: The equations that ran in their own dtype, by `id`.
        coarse: The comparisons whose operands are rounded first; see `coarse_comparisons`.
        checkpoints: Those that stay checkpoints, for a replay that is to be differentiated.
    """

    def __init__(self, frozen: Collection[source.Place] = (), *, enabled: bool = True) -> None:
        self._frozen = frozen
        self._enabled = enabled
        self.narrow: dict[int, Equation] = {}
        self.coarse: Collection[Equation] = ()
        self.checkpoints: Collection[Equation] = ()

    def constant(self, value: Value, aval: Any) -> Value:
        if not hasattr(aval, "dtype") or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return value
        if isinstance(value, jax.Array):
            return widened(value)
        return np.asarray(value, aval.dtype).astype(wide_dtype(aval.dtype))

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if self._enabled and snap.is_snap(eqn):
            return inputs[-1:]
        # These two work on the bits of their own dtype, so they are issued afresh.
        if structure.is_frexp(eqn):
            return list(jnp.frexp(inputs[-1]))
        if structure.operation_name(eqn) == "ldexp":
            return [jnp.ldexp(*inputs)]
        run: Any = functools.partial(super().equation, eqn)
        return list((jax.checkpoint(run) if eqn in self.checkpoints else run)(inputs))

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name == "stop_gradient":
            is_frozen = bool(self._frozen) and source.place(eqn) in self._frozen
            return [first_lane(lax.stop_gradient(inputs[0]))] if is_frozen else inputs
        if eqn in self.coarse:
            return structure.bind(eqn, list(map(rounded, inputs, eqn.invars)))
        if answer := pallas.query_grid(eqn):
            return answer
        if name == "run_scoped":
            body = functools.partial(self.run, eqn.params["jaxpr"])
            return pallas.in_scope(eqn, inputs, body, is_wide=True)
        if name == "random_gamma":  # The draw is the user's own, and `samplers` moves it.
            return list(map(widened, structure.bind(eqn, _narrowed(eqn, inputs))))
        if structure.is_error_callback(eqn):
            return [failed(var.aval, jnp, wide_dtype) for var in eqn.outvars]
        if name in structure.CALLBACKS:
            return self._narrowly(eqn, inputs, functools.partial(call_host, eqn))
        if not any(structure.is_inexact(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
            return structure.bind(eqn, inputs)
        holds_refs = any(structure.is_ref(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
        can_widen = structure.is_builtin(eqn) and primitives.kind(eqn) != primitives.Kind.NARROW
        if can_widen and (self._enabled or holds_refs):
            try:
                return self._widely(eqn, inputs)
            except Exception:
                if holds_refs:
                    raise
        # Differences of a TF32 matmul would be a staircase.
        exact = {"precision": (lax.Precision.HIGHEST,) * 2} if name in structure.MATMULS else {}
        return self._narrowly(eqn, inputs, functools.partial(structure.bind, eqn, **exact))

    def _widely(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name == "reduce_precision":
            return inputs
        if name == "nextafter":
            start, goal = _narrowed(eqn, inputs)
            after = widened(lax.nextafter(start, goal))
            return [jnp.where(jnp.isinf(start), after, inputs[0] + (after - widened(start)))]
        if name in structure.KERNELS:
            return self._kernel(eqn, inputs)
        if name == "select_and_gather_add" and compat.rounds_pooled_tangents():
            return [compat.pooled_tangents(*inputs, **eqn.params)]
        changes = {key: self._parameter(key, value) for key, value in eqn.params.items()}
        outputs = structure.bind(eqn, inputs, **changes)
        for output in filter(structure.is_inexact, outputs):
            if output.dtype != wide_dtype(output.dtype):
                raise TypeError(f"{name} keeps its own dtype")
        return outputs

    def _kernel(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        return pallas.widen_kernel(eqn, inputs, functools.partial(self._inside, grids.body(eqn)))

    def _inside(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        """Run the body of a single kernel, which cannot hold a fence."""
        before, self.fences_extremes = self.fences_extremes, False
        try:
            return self.run(jaxpr, args)
        finally:
            self.fences_extremes = before

    def _parameter(self, key: str, value: Any) -> Any:
        if key in _DTYPE_PARAMETERS and value is not None:
            return wide_dtype(value)
        if key == "precision":  # With None, the default algorithm would be looked up again.
            return (lax.Precision.HIGHEST,) * 2
        if key == "accuracy":
            return None
        return self._retrace(value) if structure.is_jaxpr(value) else value

    def _retrace(self, jaxpr: Jaxpr) -> Jaxpr:
        """Widen the scalar jaxpr of a reduction or a scatter."""
        avals = [wide_aval(var.aval) for var in structure.opened(jaxpr).invars]
        closed = jax.make_jaxpr(lambda *args: self._inside(jaxpr, args))(*avals)
        return closed if type(closed) is type(jaxpr) else closed.jaxpr

    def _narrowly(
        self, eqn: Equation, inputs: list[Value], apply: Callable[[list[Value]], Sequence[Value]]
    ) -> list[Value]:
        self.narrow[id(eqn)] = eqn
        return list(map(widened, apply(_narrowed(eqn, inputs))))


def coarse_comparisons(jaxpr: Jaxpr) -> set[Equation]:
    """Those that may set the result of a closed operation against its own input.

    That operation saw its input rounded, so the comparison must too, or a maximum from the host
    would equal none of the values that it was taken over.
    """
    closed = dict.fromkeys(filter(structure.is_closed, structure.walk(jaxpr)), 1)
    dependence = FloatDependence(jaxpr, [], closed) if closed else None
    return {
        eqn
        for eqn in structure.walk(jaxpr)
        if dependence and eqn.primitive.name in structure.COMPARISONS
        if dependence.of(eqn) and eqn.invars[0].aval.dtype.kind != "c"
    }


def widened(value: Value) -> Value:
    if not structure.is_inexact(value) or value.dtype == wide_dtype(value.dtype):
        return value
    return lax.convert_element_type(value, wide_dtype(value.dtype))


def run_widened(jaxpr: Jaxpr, *inputs: Value) -> list[Value]:
    """Run a jaxpr that was widened already, on inputs that may not be."""
    return structure.evaluate(jaxpr, placed(jaxpr, list(map(widened, inputs))))


def _narrowed(eqn: Equation, inputs: list[Value]) -> list[Value]:
    return [
        lax.convert_element_type(value, atom.aval.dtype) if structure.is_inexact(value) else value
        for value, atom in zip(inputs, eqn.invars, strict=True)
    ]


def failed(aval: Any, arrays: Any, retype: Callable[[Any], Any] = np.dtype) -> Value:
    """What an operation gives where it raised, so that one bad step spoils no other."""
    return arrays.full(aval.shape, np.nan if structure.is_inexact(aval) else 0, retype(aval.dtype))


def call_host(eqn: Equation, inputs: list[Value]) -> Sequence[Value]:
    avals = [var.aval for var in eqn.outvars]

    def guarded(*args: Value) -> list[Value]:
        try:
            with np.errstate(all="ignore"):
                return list(eqn.params["callback"](*args))
        except Exception:
            return [failed(aval, np) for aval in avals]

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return list(jax.pure_callback(guarded, shapes, *inputs, vmap_method="sequential"))


@jax.custom_batching.custom_vmap
def first_lane(value: Value) -> Value:
    return value


@first_lane.def_vmap
def _select_first_lane(size: int, batched: list[bool], value: Value) -> tuple[Value, bool]:
    return (jnp.broadcast_to(value[0], value.shape), True) if batched[0] else (value, False)
