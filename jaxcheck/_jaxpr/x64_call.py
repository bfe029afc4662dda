"""A float64 computation, run now and then inside a program that has x64 off.

Tracing under `jax.enable_x64` is not enough: the enclosing program is batched and lowered later,
with x64 off, by rules that trace again and would round to float32. So the computation hides in a
primitive, whose own inputs and outputs are narrow, and which turns x64 on while it is lowered.
For a platform that has no float64, the same computation is traced again in float32.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxcheck._jaxpr import compat, hardware, structure
from jaxcheck._jaxpr.precision import FLOAT64, float_info, is_x64
from jaxcheck._jaxpr.replay import DeepReplay
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen, widened

_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class X64Call:
    """Maps `(due, kept, operands)` to new values of `kept` if `due`, and else to the old ones.

    Attributes:
        traced: Gives the jaxpr for a widest dtype.
        widest: That dtype, on a platform that has float64.
        instead: Maps `(due, kept)` to the results where neither can be had: on a platform that
            has no float64, in a program that has x64 on and so may not be narrowed to float32.
    """

    traced: Callable[[Any], Jaxpr]
    out_avals: Sequence[Any]
    widest: np.dtype[Any]
    instead: Callable[[Value, list[Value]], list[Value]] | None

    @classmethod
    def trace(
        cls,
        function: Callable[[list[Value], list[Value]], list[Value]],
        instead: Callable[[Value, list[Value]], list[Value]],
        inputs: tuple[Value, list[Value], list[Value]],
        *,
        in_float32: bool,
    ) -> "X64Call":
        avals, mesh = jax.tree.map(jax.typeof, inputs), jax.sharding.get_abstract_mesh()

        @functools.cache
        def traced(dtype: Any) -> Jaxpr:
            def guarded(due: Value, kept: list[Value], operands: list[Value]) -> list[Value]:
                return list(lax.cond(due, lambda *x: function(*x), lambda x, _: x, kept, operands))

            with _settings(dtype), jax.sharding.use_abstract_mesh(mesh):
                return jax.make_jaxpr(guarded)(*avals)

        widest = _FLOAT32 if in_float32 and not is_x64() else FLOAT64
        likely = widest if is_x64() or hardware.has_float64(hardware.current_device()) else _FLOAT32
        return cls(traced, traced(likely).out_avals, widest, instead if is_x64() else None)

    def __call__(self, due: Value, kept: list[Value], operands: list[Value]) -> list[Value]:
        return list(_primitive.bind(due, *lax.stop_gradient([*kept, *operands]), call=self))


@contextlib.contextmanager
def _settings(dtype: Any) -> Iterator[None]:
    with (
        hardware.widening_to(dtype),
        hardware.widely(),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def _run(*inputs: Value, call: X64Call) -> list[Value]:
    with _settings(call.widest):
        return structure.evaluate(call.traced(call.widest), inputs)


def _lower(context: Any, *inputs: Any, call: X64Call) -> Any:
    with _settings(call.widest):
        return mlir.lower_fun(_run, multiple_results=True)(context, *inputs, call=call)


def _lower_without_float64(context: Any, *inputs: Any, call: X64Call) -> Any:
    def unchecked(due: Value, *rest: Value) -> list[Value]:
        assert call.instead is not None
        return call.instead(due, list(rest[: len(call.out_avals)]))

    if call.instead:
        return mlir.lower_fun(unchecked, multiple_results=True)(context, *inputs)
    return _lower(context, *inputs, call=dataclasses.replace(call, widest=_FLOAT32))


def _batch(inputs: Sequence[Value], axes: Sequence[int | None], *, call: X64Call) -> Any:
    """Take the lanes in turn: a vmapped `cond` would run every branch on every step."""
    pairs = enumerate(zip(inputs, axes, strict=True))
    mapped = {n: jnp.moveaxis(x, axis, 0) for n, (x, axis) in pairs if axis is not None}
    size, count = len(next(iter(mapped.values()))), len(call.out_avals)

    def one(lane: dict[int, Value]) -> list[Value]:
        return list(_primitive.bind(*(lane.get(n, x) for n, x in enumerate(inputs)), call=call))

    kept = [mapped.get(n, lax.broadcast(inputs[n], (size,))) for n in range(1, count + 1)]
    return lax.cond(jnp.any(inputs[0]), lambda: lax.map(one, mapped), lambda: kept), [0] * count


_primitive = core.Primitive("jaxcheck_x64_call")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, call: call.out_avals)
mlir.register_lowering(_primitive, _lower_without_float64)
for _platform in hardware.PLATFORMS_WITH_FLOAT64:
    mlir.register_lowering(_primitive, _lower, platform=_platform)
batching.primitive_batchers[_primitive] = _batch


def _shielded(eqn: Equation, outputs: list[Value]) -> list[Value]:
    """Keep a matmul from fusing with a later sum, where XLA may miscompile the pair.

    `safe_compiler_options` is not ours to pass inside the user's jit, and XLA sees through a
    barrier. Rounding to the same precision changes nothing, and does keep them apart.
    """
    if eqn.primitive.name != "dot_general" or not compat.safe_compiler_options():
        return outputs
    if not jnp.issubdtype(outputs[0].dtype, jnp.floating):
        return outputs
    info = float_info(outputs[0].dtype)
    return [lax.reduce_precision(outputs[0], info.nexp, info.nmant)]


def _recomputing(eqn: Equation, inputs: list[Value]) -> list[Value]:
    """Keep `jax.checkpoint` from being merged with the forward pass, as its own lowering does."""
    if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
        return list(lax.optimization_barrier(inputs))
    return inputs


class Wide(Widen):
    """Replays a jaxpr widened, inside a program whose compiler options are the user's."""

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        return super().equation(eqn, _recomputing(eqn, inputs))

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        return _shielded(eqn, super().primitive(eqn, inputs))


class Quiet(DeepReplay):
    """Replays a jaxpr in its own dtypes, without the effects that an x64 call cannot have."""

    def constant(self, value: Value, aval: Any) -> Value:
        is_plain = hasattr(aval, "dtype") and not isinstance(value, jax.Array)
        return np.asarray(value, aval.dtype) if is_plain else value

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        return super().equation(eqn, _recomputing(eqn, inputs))

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if eqn.primitive.name not in structure.CALLBACKS:
            return _shielded(eqn, structure.bind(eqn, inputs))
        outputs = Widen().primitive(eqn, list(map(widened, inputs)))
        return [x.astype(var.aval.dtype) for x, var in zip(outputs, eqn.outvars, strict=True)]


def runs_in_step(jaxpr: Jaxpr, arrays: Sequence[Value]) -> bool:
    """Whether a check of `jaxpr` at `arrays` is sure to branch alike on devices that must talk.

    Inside `pmap` or `shard_map`, a collective in a branch that only some devices take would hang.
    Only types that track which values vary can rule that out.
    """
    avals = [*jaxpr.out_avals, *map(jax.typeof, arrays)]
    if any(aval.manual_axis_type.varying for aval in avals):
        return False
    talks = any(type(effect).__name__ == "NamedAxisEffect" for effect in jaxpr.effects)
    return not talks or any(e.primitive.name == "psum_invariant" for e in structure.walk(jaxpr))
