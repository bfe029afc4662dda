"""`numerical_grad` and `compare_gradients`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import jaxcheck
from tests.helpers import array, flat, randn

A, B = np.array([[2.0, 4.0], [6.0, 8.0]]), np.array([[1.0, 2.0], [3.0, 5.0]])
CLOSED_FORMS = {
    "shifted_square": (lambda x: (x - 2) ** 2, [0.5], [-3.0]),
    "sum_of_squares": (lambda x: jnp.sum(x**2), [A], [2 * A]),
    "linear_combination": (lambda a, b: 2 * a - 3 * b, [A, B], [2 + 0 * A, -3 + 0 * A]),
    "add": (jnp.add, [A, B], [A**0, A**0]),
    "multiply": (jnp.multiply, [A, B], [B, A]),
    "divide": (jnp.divide, [A, B], [1 / B, -A / B**2]),
    "einsum": (lambda a, b: jnp.einsum("ij,jk->ik", a, b), [A, B], [A**0 @ B.T, A.T @ A**0]),
}
closed_forms = pytest.mark.parametrize(
    ("f", "args", "expected"), CLOSED_FORMS.values(), ids=list(CLOSED_FORMS)
)


@pytest.mark.sampled(2)
@closed_forms
def test_closed_forms_in_float32(f, args, expected):
    args = [jnp.asarray(x, "float32") for x in args]
    estimate = jaxcheck.numerical_grad(f, *args)
    for value, error, truth in zip(estimate.value, estimate.error, expected, strict=True):
        assert np.all(np.abs(value - truth) <= error) and np.all(error < 1e-9 * np.abs(truth))
    assert jaxcheck.compare_gradients(tuple(map(np.array, expected)), estimate.value, rtol=1e-9).ok
    assert jaxcheck.check(f, *args, grad=lambda *_: tuple(expected)).verdict == "pass"
    assert jaxcheck.check_jacobian(f, *args).verdict == "pass"
    jaxcheck.check_grads(f, args, 1)


def test_leaves_that_are_held_fixed_are_none():
    def f(p, ids):
        return p["w"][ids] * p["b"]

    estimate = jaxcheck.numerical_grad(f, {"w": array(1, 2), "b": 3.0}, np.array([1]), wrt="w")
    for tree in (estimate.value, estimate.error):
        assert tree[0]["b"] is None and tree[1] is None and tree[0]["w"].shape == (2,)
    np.testing.assert_allclose(estimate.value[0]["w"], [0, 3], atol=1e-12)


def test_functions_that_jax_cannot_differentiate():
    x = np.array([0.1, 1.2, -0.3])
    np.testing.assert_allclose(jaxcheck.numerical_grad(rosen, x).value[0], rosen_der(x), rtol=1e-11)

    def halved(x):
        return jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, x)

    np.testing.assert_allclose(jaxcheck.numerical_grad(halved, 5.0).value[0], 1 / 8, rtol=1e-11)


def test_complex_and_kinked():
    (value,) = jaxcheck.numerical_grad(lambda z: jnp.abs(z) ** 2, 1 + 2j).value
    np.testing.assert_allclose(value, 2 - 4j, rtol=1e-10)
    estimate = jaxcheck.numerical_grad(jax.nn.relu, 0.0)
    assert abs(estimate.value[0] - 0.5) < 1e-9 and estimate.error[0] >= 0.5


def test_a_changed_closure_is_seen():
    state = {}

    def f(x):
        return jnp.sum(state["array"] * x) * state["factor"]

    for weights, factor in [([1, 2], 1.0), ([3, 4], 1.0), ([3, 4], 1 + 2**-23)]:
        state.update(array=array(*weights), factor=factor)
        (value,) = jaxcheck.numerical_grad(f, randn(2)).value
        np.testing.assert_allclose(value, factor * np.array(weights), rtol=1e-11)


def test_compare_gradients_reports_each_leaf():
    numeric = {"w": np.array([[1.0, 2.0], [4.0, 0.0]]), "b": 1.0}
    analytic = {"w": array([1, 2.5], [2, 0]), "b": 1.0}
    report = jaxcheck.compare_gradients(analytic, numeric, rtol=0.1, atol=0)
    good, bad = report.leaves
    assert good.ok and (bad.verdict, bad.path, bad.size) == ("wrong", "['w']", 4)
    assert (bad.max_abs_error, bad.mean_abs_error, bad.max_rel_error) == (2, 2.5 / 4, 0.5)
    assert bad.mean_rel_error == pytest.approx(0.7 / 4)
    assert [mismatch.index for mismatch in bad.worst] == [(1, 0), (0, 1)]
    assert "in 2 of 4 elements" in flat(report)
    assert jaxcheck.compare_gradients(analytic, numeric, rtol=0.25, atol=1).ok
    assert not jaxcheck.compare_gradients(np.nan, np.nan, rtol=1, atol=1).ok


@pytest.mark.parametrize(
    ("analytic", "numeric", "message"),
    [
        ({"w": np.ones(3)}, {"w": np.ones((1, 3))}, r"\['w'\].*\(3,\).*\(1, 3\)"),
        ({"w": 1.0}, {"w": 1.0, "b": 1.0}, r"\['b'\]"),
        ({}, {}, "nothing to compare"),
    ],
)
def test_compare_gradients_broadcasts_nothing(analytic, numeric, message):
    with pytest.raises(jaxcheck.UsageError, match=message):
        jaxcheck.compare_gradients(analytic, numeric, rtol=0, atol=0)


def test_many_coordinates_of_mixed_kinds():
    x = randn(200).at[:3].set(array(1e-9, 1e-3, 300))
    estimate = jaxcheck.numerical_grad(lambda x: jnp.log(jnp.abs(x)) + jnp.sin(x), x)
    truth = 1 / np.float64(x) + np.cos(np.float64(x))
    np.testing.assert_allclose(estimate.value[0], truth, rtol=1e-8)
    assert np.mean(np.abs(estimate.value[0] - truth) <= estimate.error[0]) >= 0.99
