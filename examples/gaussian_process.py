"""Check a Gaussian process in its covariance matrix, and an implicit solve with a loose tolerance.

A positive definite solver reads one triangle of its matrix, so its gradient is right only among
symmetric matrices. An implicit rule is right only for the converged solution.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg

import jaxcheck


def negative_log_likelihood(covariance, observed):
    weights = linalg.solve(covariance, observed, assume_a="pos")
    return (observed @ weights + jnp.linalg.slogdet(covariance)[1]) / 2


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def magnetisation(field, tolerance):
    """The mean-field solution of m = tanh(0.9 m + field)."""

    def is_moving(state):
        return jnp.abs(state[0] - state[1]).max() > tolerance

    def advance(state):
        return jnp.tanh(0.9 * state[0] + field), state[0]

    return lax.while_loop(is_moving, advance, (0 * field, 0 * field + 1))[0]


def magnetisation_bwd(tolerance, m, cotangent):
    return (cotangent * (1 - m**2) / (1 - 0.9 * (1 - m**2)),)


magnetisation.defvjp(lambda *args: (magnetisation(*args),) * 2, magnetisation_bwd)


def order(field, tolerance):
    return jnp.sum(magnetisation(field, tolerance) ** 2)


def main():
    times = np.linspace(0, 3, 5, dtype=np.float32)
    covariance = np.exp(-((times[:, None] - times) ** 2) / 2) + np.eye(5, dtype=np.float32) / 10
    data, field = (covariance, np.sin(times)), jnp.array([0.02, 0.1])
    reports = [
        jaxcheck.check(negative_log_likelihood, *data),
        jaxcheck.check(
            negative_log_likelihood, *data, constraints={"covariance": "positive_definite"}
        ),
        jaxcheck.check(order, field, kwargs={"tolerance": 1e-3}),
        jaxcheck.check(order, field, kwargs={"tolerance": 1e-6}),
    ]
    print(*reports, sep="\n\n")
    return reports


if __name__ == "__main__":
    main()
