"""Workarounds for particular versions of JAX and XLA: what to delete as they move on."""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import linear_util, source_info_util

from jaxcheck._jaxpr.hardware import current_device
from jaxcheck._jaxpr.rewrite import rewritten
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value, is_literal, walk

_NO_SUMS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
MOST_FUSED_CALLBACKS = 32
CALLBACK_LOGGERS = jax.pure_callback.__module__, jax.debug.callback.__module__


@functools.cache
def safe_compiler_options() -> dict[str, Any]:
    """Options that avoid XLA's miscompilation of a matmul and a sum on CPU (JAX 0.10, 0.11)."""
    if jax.__version_info__ < (0, 12):
        # The fault is in that library's sums. Without it a float64 convolution is ten times slower.
        return {"xla_cpu_experimental_ynn_fusion_type": _NO_SUMS}
    return {}


def invites_miscompilation(jaxpr: Jaxpr) -> bool:
    """Whether the jaxpr has what sets that fault off: a matmul with a broadcast scalar."""
    eqns = list(walk(jaxpr)) if safe_compiler_options() else []
    filled = {
        e.outvars[0]
        for e in eqns
        if e.primitive.name == "broadcast_in_dim" and not e.invars[0].aval.shape
    }
    operands = (atom for e in eqns if e.primitive.name == "dot_general" for atom in e.invars)
    return any(not is_literal(atom) and atom in filled for atom in operands)


def fenced_compiler_options() -> dict[str, Any]:
    """Options that keep optimisation barriers, which XLA on CPU would drop before it fuses.

    A small loop cannot then be made into one kernel, since no kernel can hold a barrier.
    """
    passes = "cse_barrier_expander,small-while-loop-hoisting"
    return {"xla_disable_hlo_passes": passes} if current_device().platform == "cpu" else {}


def observing_compiler_options(callbacks: int) -> dict[str, Any]:
    """XLA fuses a chain of cheap operations anew into each callback's input, at quadratic cost."""
    is_costly = callbacks > MOST_FUSED_CALLBACKS and current_device().platform == "cpu"
    return quick_compiler_options() | {"xla_disable_hlo_passes": "fusion"} if is_costly else {}


def quick_compiler_options() -> dict[str, Any]:
    """Options that compile several times faster, for code that will hardly run."""
    if current_device().platform != "cpu":
        return {}
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return older | {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_parallel_codegen_split_count": 1,
    }


def rounds_pooled_tangents() -> bool:
    """Whether a GPU keeps only 20 bits of the float64 tangent of a max or min pool."""
    return bool(jax.__version_info__ < (0, 12))


def pooled_tangents(tangents: Value, operand: Value, *, select_prim: Any, **window: Any) -> Value:
    """What `select_and_gather_add` gives, by way of the place of each window's extreme."""

    def choose(first: tuple[Value, Value], second: tuple[Value, Value]) -> tuple[Value, ...]:
        wins = select_prim.bind(first[0], second[0])
        return tuple(lax.select(wins, x, y) for x, y in zip(first, second, strict=True))

    size, worst = math.prod(operand.shape), -np.inf if select_prim.name == "ge" else np.inf
    numbered = lax.stop_gradient(operand), jnp.arange(size, dtype=int).reshape(operand.shape)
    _, places = lax.reduce_window(numbered, (np.float64(worst), np.int64(size)), choose, **window)
    return tangents.ravel().at[places].get(mode="fill", fill_value=0)


def compiles_plain_kernels_for_gpus() -> bool:
    """Whether a `pallas_call` that names no backend has a lowering for a GPU."""
    return bool(jax.__version_info__ < (0, 12))


def gpu_interpreter() -> Any:
    """The setting that interprets a Mosaic GPU kernel, where JAX has made that public."""
    from jax.experimental.pallas import mosaic_gpu

    return getattr(mosaic_gpu, "InterpretGPUParams", lambda: None)()


def hides_backward_frames() -> bool:
    """Whether the equations of a `bwd` rule get only the traceback of the rule's call."""
    return bool(jax.__version_info__ < (0, 12, 2))


def with_backward_frames(nesting: Nesting) -> Equation | None:
    """A `custom_vjp` call whose rule makes equations with tracebacks of their own."""
    eqn = nesting[-1]
    return _with_frames(eqn, "bwd") if eqn.primitive.name == "custom_vjp_call" else None


def with_rule_frames(nesting: Nesting) -> Equation | None:
    """The same for every function of a `custom_vjp` or a `custom_jvp`."""
    if (eqn := nesting[-1]).primitive.name == "custom_jvp_call":
        return _with_frames(eqn, "jvp_jaxpr_fun")
    if eqn.primitive.name != "custom_vjp_call":
        return None
    eqn = _with_frames(eqn, "fwd_jaxpr_thunk")
    return _with_frames(eqn, "bwd") if hides_backward_frames() else eqn


def _with_frames(eqn: Equation, key: str) -> Equation:
    def rule(*args: Any) -> Any:
        # None would keep the enclosing traceback. For any other false value JAX takes a new one.
        with source_info_util.user_context(False):
            return eqn.params[key].call_wrapped(*args)

    wrapped = linear_util.wrap_init(rule, debug_info=eqn.params[key].debug_info)
    return eqn.replace(params=eqn.params | {key: wrapped})


def is_checkpoint(eqn: Equation) -> bool:
    return bool(eqn.primitive.name == "remat2")


def saving_everything(nesting: Nesting) -> Equation | None:
    """A checkpoint that recomputes nothing, and the same of those inside it."""
    if not is_checkpoint(eqn := nesting[-1]):
        return None
    body = rewritten(eqn.params["jaxpr"], saving_everything, nesting)
    policy = jax.checkpoint_policies.everything_saveable
    return eqn.replace(params=eqn.params | {"jaxpr": body, "policy": policy})


def remedies() -> list[dict[str, Any]]:
    """Compiler options that may keep XLA from spoiling a gradient. Offer one only if it works."""
    passes = [{"xla_disable_hlo_passes": name} for name in ("algsimp", "fusion")]
    return list(
        filter(None, [safe_compiler_options(), {"xla_allow_excess_precision": False}, *passes])
    )


def is_out_of_memory(error: Exception) -> bool:
    """XLA has one class for all its errors, and gives their status in the first line.

    The search for a convolution's algorithm gives it further on, as the original error.
    """
    status = " ".join(re.findall(r"(?:\A|^Original error: )(.*)", str(error), re.MULTILINE)).lower()
    is_exhausted = "resource_exhausted" in status or "out of memory" in status
    return isinstance(error, MemoryError) or is_exhausted


def is_interrupt(error: Exception) -> bool:
    """XLA quotes the traceback of a callback, in which the exception's name starts a line."""
    return bool(re.search(r"^KeyboardInterrupt\b", str(error), re.MULTILINE))
