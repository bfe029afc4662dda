"""What a check leaves behind: in memory, on the terminal, and in reports that are made later."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.helpers import library, randn, scaled, wave, with_rule

X = randn(3)


def hosted(function):
    def call(x):
        return jax.pure_callback(function, jax.typeof(x), x, vmap_method="sequential")

    return with_rule(call, lambda g, x: g * jnp.cos(x))


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("call", [1, 3, 8, 15])
def test_ctrl_c_inside_a_callback_ends_the_check(call, is_traced):
    calls = []

    def on_host(x):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return np.sin(x)

    op = hosted(on_host)
    with pytest.raises(KeyboardInterrupt):
        jaxcheck.check(lambda x: op(x) if is_traced or x[0] > -9 else x, X)
    assert len(calls) == call


def test_errors_that_long_steps_provoke_are_not_logged(caplog):
    refused = []

    def on_host(x):
        if np.abs(x - X).max() > 1e-2:
            refused.append(x)
            raise ValueError("too far")
        return np.sin(x)

    assert jaxcheck.check(hosted(on_host), X) and refused
    assert not caplog.records
    with pytest.raises(Exception, match="too far"):
        jax.block_until_ready(hosted(on_host)(X + 1))
    assert caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_naming_a_rule_in_a_sharded_model_prints_nothing(capfd, axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType[axis_type],) * 2)
    w = jax.device_put(randn(64, 64), jax.NamedSharding(mesh, jax.P("a", "b")))
    report = jaxcheck.check(lambda w: (scaled(wave, 1.1)(2 * w) ** 2).sum(), w)
    assert report.culprits[0].kind == "rule"
    assert capfd.readouterr() == ("", "")


def by_loop(data):
    def solve(b):
        def step(m):
            return jnp.tanh(0.5 * m + b * data[0])

        return jax.lax.while_loop(lambda m: jnp.abs(step(m) - m) > 1e-6, step, 0 * b)

    return with_rule(solve, lambda g, b: g * data[0] / (1 / (1 - solve(b) ** 2) - 0.5))


def by_library(data):
    lineax = library("lineax")
    matrix = jnp.eye(2) + 0.1
    return lambda b: lineax.linear_solve(lineax.MatrixLinearOperator(matrix), b * data[:2]).value


@pytest.mark.parametrize("solver", [by_loop, by_library])
def test_the_data_of_a_solver_is_let_go(solver):
    def checked():
        data = jnp.ones(1000)
        assert jaxcheck.check(solver(data), 0.3)
        return weakref.ref(data)

    data = checked()
    jax.clear_caches()
    gc.collect()
    assert data() is None


@pytest.mark.parametrize("change", ["overwritten", "donated", "untraced"])
def test_no_report_of_a_sweep_contradicts_it_after_its_data_has_changed(change):
    data = jnp.ones(3) if change == "donated" else np.ones(3, np.float32)

    def f(x):
        return scaled(wave, 2)(x) * data if change != "untraced" or x[0] > -9 else x

    result = jaxcheck.sweep(f, jnp.stack([X, X]))
    data.delete() if change == "donated" else data.fill(0)
    assert result.worst.verdict == "wrong"
    with pytest.raises(jaxcheck.UsageError, match="point 1 can no longer be made"):
        result[1]
