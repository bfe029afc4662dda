"""Plain formulas for the fused operations of JAX that have one, so that they can be widened."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax


def _scaled_dot(
    lhs: Any, rhs: Any, *scales: Any, dimension_numbers: Any, preferred_element_type: Any
) -> list[Any]:
    """A product of operands whose blocks, along the summed axes, each have a scale."""
    lhs, rhs = map(_scaled, (lhs, rhs), scales, dimension_numbers[0])
    product = lax.dot_general(lhs, rhs, dimension_numbers, precision=lax.Precision.HIGHEST)
    return [product.astype(preferred_element_type or jnp.bfloat16)]


def _scaled_matmul(*inputs: Any, preferred_element_type: Any) -> list[Any]:
    numbers = ((2,), (2,)), ((0,), (0,))
    return _scaled_dot(
        *inputs, dimension_numbers=numbers, preferred_element_type=preferred_element_type
    )


def _scaled(operand: Any, scale: Any, summed: Sequence[int]) -> Any:
    scale = scale.astype(jnp.float32)
    for axis in summed:
        scale = jnp.repeat(scale, operand.shape[axis] // scale.shape[axis], axis)
    return operand.astype(jnp.float32) * scale


FORMULAS: dict[str, Callable[..., list[Any]]] = {
    "scaled_dot": _scaled_dot,
    "scaled_matmul": _scaled_matmul,
    "scaled_matmul_wrapper": _scaled_matmul,
}
