"""Making a user's own projection fit to be traced and differentiated.

Its derivative becomes a part of the gradient under test, so it must not be the part at fault.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import largest
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.draws import random_weights

Projection = Callable[[Value], Value]

# A share of the largest element. With differences of fourth order it suits float32 and float64.
STEP = 2.0**-8
# A Jacobian from differences takes four evaluations for each element.
MOST_ELEMENTS = 1024
ROUNDINGS = 1000


def traceable(project: Projection, example: Value) -> Projection:
    """The projection, or for NumPy code, a callback to it."""
    try:
        jax.eval_shape(project, example)
    except jax.errors.JAXTypeError:
        return lambda x: jax.pure_callback(
            lambda x: np.asarray(project(np.array(x)), x.dtype), x, x, vmap_method="sequential"
        )
    return project


def differentiable(project: Projection, example: Value, name: str) -> Projection:
    """The projection, with a derivative from differences where JAX gives none that is right.

    The usual case is an SVD at an orthogonal matrix, whose singular values are all equal.
    """
    if _has_right_derivative(project, example):
        return project
    if example.size > MOST_ELEMENTS:
        raise UsageError(
            f"JAX does not give the derivative of the constraint on {name} at this point, and "
            f"differences can stand in for it only up to {MOST_ELEMENTS:,} elements."
        )

    @jax.custom_jvp
    def projected(x: Value) -> Value:
        return project(x)

    @projected.defjvp
    def by_differences(primals: tuple[Value], tangents: tuple[Value]) -> tuple[Value, Value]:
        (x,), (tangent,) = primals, tangents
        slopes = jax.vmap(functools.partial(_slope, projected, x, STEP))
        axes = jnp.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
        parts = [(tangent.real, axes), (tangent.imag, 1j * axes)][: 1 + jnp.iscomplexobj(x)]
        changes = (jnp.tensordot(t.ravel(), slopes(e), 1, precision="highest") for t, e in parts)
        return projected(x), sum(changes)

    return projected


def _has_right_derivative(project: Projection, x: Value) -> bool:
    rng = np.random.default_rng(0)
    direction, weights = (jnp.asarray(random_weights(rng, x.shape), x.dtype) for _ in range(2))
    try:
        claimed = jnp.sum(jax.vjp(project, x)[1](weights)[0] * direction).real
    except Exception:  # As through a callback or a while loop.
        return False
    long, short = (_slope(project, x, step, direction) for step in (STEP, STEP / 4))
    move = _length(x, STEP) * direction
    bend = project(x + move) + project(x - move) - 2 * project(x)
    if CLEAR * largest(np.asarray(bend)) > largest(np.asarray(move)):  # On the edge of the set.
        return bool(jnp.isfinite(claimed))
    error = CLEAR * largest(np.asarray(long - short)) + ROUNDINGS * epsilon(x.dtype)
    return bool(abs(claimed - jnp.sum(weights * short).real) <= error * math.sqrt(x.size))


def _length(x: Value, share: float) -> Value:
    size = jnp.abs(x).max()
    return share * jnp.where(size > 0, size, 1)


def _slope(project: Projection, x: Value, share: float, direction: Value) -> Value:
    step = _length(x, share)
    near, far = (
        project(x + n * step * direction) - project(x - n * step * direction) for n in (1, 2)
    )
    return (8 * near - far) / (12 * step)
