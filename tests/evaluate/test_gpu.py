"""Checks on a real GPU. They skip without one."""

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from tests.helpers import distorted, randn, scaled, wave

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def mlp(layers, x, activation=jnp.tanh):
    for w in layers:
        x = activation(x @ w)
    return jnp.mean(x**2)


@pytest.mark.parametrize("width", [32, 1024])
def test_tf32_matmuls_raise_no_alarm_and_hide_no_fault(width):
    args = [randn(width, width, seed=n) / width**0.5 for n in range(6)], randn(64, width)
    report = jaxcheck.check(mlp, *args, device="gpu")
    assert (report.verdict, report.notes) == ("pass", ())
    faulty = {"activation": scaled(jnp.tanh, 1.0001)}
    assert jaxcheck.check(mlp, *args, kwargs=faulty, device="gpu").verdict == "wrong"


def test_every_dtype(dtype):
    layers, x = [randn(16, 16, dtype=dtype) / 4], randn(8, 16, dtype=dtype)
    assert jaxcheck.check(mlp, layers, x, device="gpu").verdict == "pass"


def test_atomic_sums():
    ids = jax.random.randint(jax.random.key(0), (50_000,), 0, 7)

    def f(table):
        return jnp.sin(jax.ops.segment_sum(table[ids] ** 2, ids[::-1], 7) / 1e4)

    assert jaxcheck.check(f, randn(7, 3), device="gpu").verdict == "pass"


def test_a_sweep_and_a_hunt_on_every_gpu():
    f = distorted(wave, lambda gradient, x: jnp.where(x > 1, 1.001, 1) * gradient)
    x = randn(10_000, 8)
    result = jaxcheck.sweep(f, x, device=jax.devices("gpu"))
    assert [not verdict.ok for verdict in result.verdicts] == (x > 1).any(axis=1).tolist()
    assert jaxcheck.hunt(jnp.sin, x[0], device="gpu").ok
    assert not jaxcheck.hunt(jnp.linalg.norm, x[0], device="gpu").ok
