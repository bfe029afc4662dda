"""The sets that `constraints` knows by name."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._jaxpr.structure import Value

# Each squares the distance from the orthogonal matrices.
NEWTON_SCHULZ_STEPS = 6
# A made-up positive definite matrix has no eigenvalue below this share of its largest.
LEAST_EIGENVALUE = 1e-2


@dataclasses.dataclass(frozen=True)
class Set:
    """Vectors lie along the last axis of an array, and matrices along the last two.

    Attributes:
        adjective: What an array on the set is.
        retract: A smooth map onto the set from near it, which gives NaN beyond its edge.
        prepare: Takes any NumPy array to one that is near enough for that.
        axes: How many an array needs at least.
        rounds: Whether `retract` may move an array that is on the set by a rounding.
    """

    adjective: str
    retract: Callable[[Value], Value]
    prepare: Callable[[Any], Any] = np.asarray
    axes: int = 0
    is_square: bool = False
    is_real: bool = False
    rounds: bool = False


def _mirrored(x: Value, mirror: Callable[[Value], Value]) -> Value:
    mean = x / 2 + mirror(x) / 2
    # One triangle is copied, so that no rounding can part the two.
    return jnp.where(jnp.tri(x.shape[-1], dtype=bool), mean, mirror(mean))


def _adjoint(x: Value) -> Value:
    return x.conj().mT


def _symmetric(x: Value) -> Value:
    return _mirrored(x, jnp.matrix_transpose)


def _hermitian(x: Value) -> Value:
    return _mirrored(x, _adjoint)


def _positive_definite(x: Value) -> Value:
    x = _hermitian(x)
    return jnp.where(jnp.isfinite(jnp.linalg.cholesky(x)).all(), x, jnp.nan)


def _with_positive_eigenvalues(x: Any) -> Any:
    x = x / 2 + _adjoint(x) / 2
    values, vectors = np.linalg.eigh(x)
    least = LEAST_EIGENVALUE * np.abs(values).max(-1, keepdims=True)
    if (values >= least).all():
        return x
    return vectors * np.maximum(np.abs(values), least)[..., None, :] @ _adjoint(vectors)


def _positive(x: Value) -> Value:
    return jnp.where(x > 0, x, jnp.nan)


def _unit(x: Value) -> Value:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _near_one(x: Any) -> Any:
    return x / np.abs(x).max(-1, keepdims=True)


def _simplex(x: Value) -> Value:
    return jnp.where(x >= 0, x / x.sum(-1, keepdims=True), jnp.nan)


def _orthogonal(x: Value) -> Value:
    """An SVD would give the same, but has no derivative where its singular values are equal."""
    if x.shape[-2] < x.shape[-1]:
        return _orthogonal(x.mT).mT
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = jnp.matmul(_adjoint(x), x, precision=lax.Precision.HIGHEST)
        x = 1.5 * x - 0.5 * jnp.matmul(x, gram, precision=lax.Precision.HIGHEST)
    return x


def _polar_factor(x: Any) -> Any:
    left, _, right = np.linalg.svd(x, full_matrices=False)
    return left @ right


SETS = {
    "positive": Set("positive", _positive, np.abs, is_real=True),
    "symmetric": Set("symmetric", _symmetric, axes=2, is_square=True),
    "hermitian": Set("Hermitian", _hermitian, axes=2, is_square=True),
    "positive_definite": Set(
        "positive definite", _positive_definite, _with_positive_eigenvalues, axes=2, is_square=True
    ),
    "lower": Set("lower triangular", jnp.tril, axes=2),
    "upper": Set("upper triangular", jnp.triu, axes=2),
    "unit": Set("of unit length", _unit, _near_one, axes=1, rounds=True),
    "simplex": Set(
        "on the simplex",
        _simplex,
        lambda x: np.abs(_near_one(x)),
        axes=1,
        is_real=True,
        rounds=True,
    ),
    "orthogonal": Set("orthogonal", _orthogonal, _polar_factor, axes=2, rounds=True),
}
