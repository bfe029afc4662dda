"""How finely dtypes and operations round, and which dtypes stand in for them when widened."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import hardware
from jaxcheck._jaxpr.structure import MATMULS, Equation, avals, bodies, is_inexact, walk

FLOAT64 = np.dtype(np.float64)
_SINGLE = np.dtype(np.float32), np.dtype(np.complex64)


def float_info(dtype: Any) -> Any:
    """Like `np.finfo`, which does not know bfloat16."""
    return jnp.finfo(dtype)  # type: ignore[no-untyped-call]


@functools.cache
def epsilon(dtype: Any) -> float:
    return float(float_info(dtype).eps)


def coarsest(dtypes: Iterable[Any]) -> np.dtype[Any]:
    """The real dtype with the least precision among these; float64 if there are none."""
    # A block's scale is a power of two, which has no digits to lose.
    dtype = np.dtype(max([FLOAT64, *(x for x in dtypes if epsilon(x) < 1)], key=epsilon))
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def rounding_of(eqn: Equation, hidden: Mapping[Equation, Any] | None = None) -> np.dtype[Any]:
    """The coarsest dtype among the equation's inputs and outputs, and all that is seen inside.

    Args:
        hidden: The dtypes that measurement has shown inside some closed equations.
    """
    if hidden and eqn in hidden:
        return coarsest([hidden[eqn]])
    eqns = [eqn, *(inner for body in bodies(eqn) for inner in walk(body))]
    return coarsest(aval.dtype for one in eqns for aval in avals(one) if is_inexact(aval))


@functools.cache
def double_dtype(dtype: Any) -> Any:
    """The dtype in which the host holds such values."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def wide_dtype(dtype: Any) -> Any:
    """The dtype in which a widened replay holds them."""
    double = double_dtype(dtype)
    if hardware.widest() == FLOAT64 or not jnp.issubdtype(dtype, jnp.inexact):
        return double
    return _SINGLE[double.kind == "c"]


def wide_aval(aval: Any) -> Any:
    if not is_inexact(aval):
        return aval
    return aval.update(dtype=wide_dtype(aval.dtype), weak_type=False)


def matmul_dtype(eqn: Equation, default: np.dtype[Any]) -> np.dtype[Any] | None:
    """A dtype as precise as a float32 matmul or convolution runs, if it may run coarser."""
    if eqn.primitive.name not in MATMULS or eqn.outvars[0].aval.dtype not in _SINGLE:
        return None
    asked = eqn.params.get("precision")
    is_chosen = "HIGHEST" in str(asked) or _operand_types(asked) is not None
    return None if default in _SINGLE or is_chosen else default


def algorithm_dtype(eqn: Equation) -> np.dtype[Any] | None:
    """The same for a matmul that names a coarse algorithm, and so runs it on any device."""
    asked = eqn.params.get("precision")
    types = _operand_types(asked) if eqn.primitive.name in MATMULS else None
    dtype = coarsest(types or ())
    return dtype if epsilon(dtype) > epsilon(np.float32) else None


def _operand_types(precision: Any) -> list[Any] | None:
    """Dtypes as precise as a dot algorithm takes its operands; None if it names no algorithm."""
    if isinstance(precision, jax.lax.DotAlgorithm):
        is_split = precision.num_primitive_operations > 1
        return [] if is_split else [precision.lhs_precision_type, precision.rhs_precision_type]
    if not isinstance(precision, jax.lax.DotAlgorithmPreset) or precision.name == "DEFAULT":
        return None
    # These algorithms split each operand into parts, and so keep about float32's precision.
    if precision.name.endswith(("_X3", "_X6", "_X9")):
        return []
    coarse = {"ANY": jnp.float8_e5m2, "BF16": jnp.bfloat16, "F16": np.float16, "TF32": np.float16}
    return [coarse.get(precision.name.partition("_")[0], np.float32)]


def is_x64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(float) == np.float64)
