"""Forward mode, higher orders, dense checks and the user's own derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.optimize import rosen, rosen_der, rosen_hess

import jaxcheck
from jaxcheck import UsageError
from tests.helpers import array, distorted, flat, randn, scaled, verdicts, wave

X = np.array([1.3, 0.7, -0.8, 1.9])


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def with_jvp(tangent):
    op = jax.custom_jvp(wave)
    op.defjvps(lambda t, _, x: tangent(t, x))
    return op


def test_a_numpy_gradient():
    report = jaxcheck.check(rosen, X, grad=rosen_der)
    assert (report.verdict, report.leaves[0].dtype) == ("pass", "float64")
    assert jaxcheck.check(rosen, X, grad=lambda x: 1.0001 * rosen_der(x)).verdict == "wrong"
    assert jaxcheck.check(rosen, X.tolist(), grad=rosen_der).verdict == "pass"
    assert jaxcheck.check(rosen, np.float32(X), grad=rosen_der).verdict == "pass"


def test_numpy_code_may_write_into_its_argument():
    def f(x):
        x -= 2
        return float(x @ x)

    def gradient(x):
        x -= 2
        x *= 2
        return x

    x = X.copy()
    assert jaxcheck.check(f, x, grad=gradient).verdict == "pass"
    assert np.array_equal(x, X)


def test_a_jax_gradient_is_shaped_as_from_jax_grad():
    def f(p, x):
        return jnp.sin(p["w"] * x)

    def by_w(p, x):
        return {"w": x * jnp.cos(p["w"] * x)}

    args = {"w": randn(3)}, randn(3, seed=1)
    first = jaxcheck.check(f, *args, grad=by_w)
    note = (
        "grad returned no tuple, so it was taken for the gradient of the first argument. "
        "Not checked: x."
    )
    assert (verdicts(first), first.notes) == ({"p/w": "pass"}, (note,))
    both = jaxcheck.check(f, *args, grad=lambda p, x: (by_w(p, x), p["w"]))
    assert verdicts(both) == {"p/w": "pass", "x": "wrong"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad": lambda p: {"w": np.ones(3)}}, r"shape \(3,\) for p/w"),
        ({"grad": lambda p: {"v": X}}, "no entry for p/w"),
        ({"grad": lambda p: p, "order": 2}, "takes no"),
        ({"grad": X}, "must be a function"),
        ({"order": 0}, "order must be"),
        ({"modes": ("sideways",)}, "'rev' or 'fwd'"),
    ],
)
def test_bad_derivative_options(options, message):
    with pytest.raises(UsageError, match=message):
        jaxcheck.check(lambda p: rosen(p["w"]), {"w": X}, **options)


def test_a_jacobian_has_a_result_for_each_output_component():
    matrix = randn(3, 2)
    report = jaxcheck.check_jacobian(lambda x: jnp.einsum("ij,j->i", matrix, x), randn(2))
    assert verdicts(report) == {f"output[{n}] by x": "pass" for n in range(3)}
    np.testing.assert_allclose([leaf.numeric for leaf in report.leaves], matrix, rtol=1e-9)


def test_a_wrong_jacobian_entry_gives_both_indices():
    def jacobian(x):
        matrix = np.diag(np.cos(x))
        matrix[2, 1] = 1e-4
        return matrix

    assert jaxcheck.check_jacobian(np.sin, X, jacobian=lambda x: np.diag(np.cos(x))).ok
    (leaf,) = [x for x in jaxcheck.check_jacobian(np.sin, X, jacobian=jacobian).leaves if not x.ok]
    assert [mismatch.index for mismatch in leaf.worst] == [(2, 1)]
    report = jaxcheck.check_jacobian(distorted(wave, lambda g, x: g.at[1].set(0)), randn(3))
    assert [leaf.ok for leaf in report.leaves] == [True, False, True]
    assert report.culprits[0].name == "wave"


def test_a_jacobian_of_pytrees_and_complex_numbers():
    def f(a, p):
        return {"quotient": a / p["b"], "sum": (a + p["b"]).sum()}

    args = array([2, 4], [6, 8]), {"b": array([1, 2], [3, 5])}
    report = jaxcheck.check_jacobian(f, *args, jacobian=jax.jacrev(f, (0, 1)))
    assert report.verdict == "pass" and len(report.leaves) == 10
    assert jaxcheck.check_jacobian(lambda z: z * z.conj() + z**2, randn(2) + 1j).verdict == "pass"


def test_rosenbrocks_hessian():
    report = jaxcheck.check_hessian(rosenbrock, array(1.5, -0.5))
    assert report.verdict == "pass" and report.leaves[-1].name == "symmetry"
    rows = [leaf.numeric for leaf in report.leaves[:2]]
    np.testing.assert_allclose(rows, [[2902, -600], [-600, 200]], rtol=1e-9)
    assert jaxcheck.check_hessian(rosenbrock, randn(3), hessian=jax.hessian(rosenbrock)).ok


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"grad": rosen_der}], ids=["differences", "grad"])
def test_a_numpy_hessian(options):
    def lopsided(x):
        matrix = rosen_hess(x)
        matrix[0, 1] *= 1.01
        return matrix

    assert jaxcheck.check_hessian(rosen, X[:3], hessian=rosen_hess, **options).verdict == "pass"
    report = jaxcheck.check_hessian(rosen, X[:3], hessian=lopsided, **options)
    assert [leaf.ok for leaf in report.leaves] == [False, True, True, False]
    assert report.leaves[0].worst[0].index == (0, 1)


def test_a_hessian_over_a_pytree():
    def f(p):
        return jnp.sum(jnp.sin(p["w"]) * p["b"] ** 2)

    assert jaxcheck.check_hessian(f, {"w": randn(2), "b": 0.5}, hessian=jax.hessian(f)).ok


def test_a_hessian_that_is_consistent_with_a_wrong_gradient_does_not_pass():
    op = with_jvp(lambda t, x: 2 * t * jnp.cos(x))
    report = jaxcheck.check_hessian(lambda x: op(x).sum(), randn(2))
    assert report.verdict == "wrong" and "gradient itself" in report.notes[0]


def test_dense_checks_refuse_what_they_cannot_do():
    with pytest.raises(UsageError, match="order=2"):
        jaxcheck.check_hessian(rosenbrock, jnp.zeros(10**6))
    with pytest.raises(UsageError, match="1,000,000 entries"):
        jaxcheck.check_jacobian(wave, jnp.zeros(10**6))
    with pytest.raises(UsageError, match="scalar output"):
        jaxcheck.check_hessian(wave, randn(2))


@pytest.mark.sampled(1)
def test_every_composition_passes_on_a_smooth_function(dtype):
    def f(p, ids):
        return jax.nn.softplus(p["w"] * p["b"])[ids] ** 3

    p = {"w": randn(3, dtype=dtype), "b": 0.5}
    report = jaxcheck.check(f, p, np.array([2, 0]), modes=("rev", "fwd"), order=2)
    assert verdicts(report) == {"p/b": "pass", "p/w": "pass"}, report
    assert "fwd over rev (order 2)" in report.notes[0] and len(report.notes) == 1


def test_forward_mode_handles_what_reverse_mode_cannot():
    def f(z):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * z.conj()), (0, z))[1]

    assert jaxcheck.check(f, randn(2) + 1j, modes=("fwd",)).verdict == "pass"
    op = with_jvp(lambda t, x: jnp.abs(t) * jnp.cos(x))
    assert jaxcheck.check(op, randn(2), modes=("fwd",)).verdict == "wrong"


@pytest.mark.parametrize("entry", [jaxcheck.check, jaxcheck.sweep, jaxcheck.hunt])
def test_a_function_for_forward_mode_only_is_told_so(entry):
    def f(x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]

    with pytest.raises(UsageError, match=r'Forward mode works, so pass modes=\("fwd",\)'):
        entry(f, randn(2))
    assert "wrong" not in entry(f, randn(2), modes=("fwd",)).verdict


def test_an_error_in_both_modes_is_the_functions_own():
    with pytest.raises(ZeroDivisionError):
        jaxcheck.check(lambda x: x * (1 // 0), 1.0)


def test_forward_mode_takes_the_given_cotangent():
    options = {"modes": ("fwd",), "cotangent": {"y": array(1, -2)}, "has_aux": True}
    report = jaxcheck.check(lambda x: ({"y": x * x}, x), array(3, 4), **options)
    np.testing.assert_allclose(report.leaves[0].analytic, [6, -16])


def test_numpy_code_without_its_gradient_is_refused():
    with pytest.raises(UsageError, match="grad="):
        jaxcheck.check(lambda x: np.sin(x).sum(), X)


def test_forward_mode_through_a_custom_vjp_is_refused():
    with pytest.raises(UsageError, match="custom_vjp"):
        jaxcheck.check(scaled(wave, 1.0), randn(2), modes=("fwd",))


def test_a_rule_that_is_right_once_and_wrong_twice():
    op = with_jvp(lambda t, x: t * jnp.cos(lax.stop_gradient(x)))
    assert jaxcheck.check(op, randn(3), modes=("rev", "fwd")).verdict == "pass"
    report = jaxcheck.check(op, randn(3), order=2)
    assert (report.verdict, report.culprits[0].name) == ("wrong", "stop_gradient")
    assert "rev over rev (order 2)" in flat(report)


def test_a_second_derivative_lost_in_a_kink():
    def even(x):
        return jnp.cos(jnp.sign(x) * x)

    assert jaxcheck.check(even, 0.0).verdict == "pass"
    assert jaxcheck.check(even, 0.0, order=2).verdict == "wrong"


def test_third_order():
    second = jax.custom_jvp(jnp.cos)
    second.defjvps(lambda t, _, x: -t * lax.stop_gradient(jnp.sin(x)))
    op = with_jvp(lambda t, x: t * second(x))
    assert jaxcheck.check(op, 0.7, order=2).ok
    assert "(order 3)" in flat(jaxcheck.check(op, 0.7, order=3))


def test_check_grads_is_a_drop_in():
    assert jaxcheck.check_grads(jnp.multiply, (randn(2, 2), 0.5), 2, eps=1e-2) is None
    op = with_jvp(lambda t, x: 1.01 * t * jnp.cos(x))
    jaxcheck.check_grads(op, (randn(3),), 1, rtol={np.float32: 0.02, np.dtype("float64"): 1e-9})
    with pytest.raises(AssertionError):
        jaxcheck.check_grads(op, (randn(3),), 1, rtol={np.float32: 1e-3, np.float16: 0.1})
    with pytest.raises(UsageError, match="tuple"):
        jaxcheck.check_grads(wave, 0.5, 1)


@pytest.mark.parametrize("size", [100, 10_000])
def test_the_tolerance_does_not_grow_with_the_array(size):
    options = {"order": 1, "modes": ["fwd"], "atol": 1e-2, "rtol": 1e-2}
    jaxcheck.check_grads(wave, (randn(size),), **options)
    with pytest.raises(jaxcheck.GradientError, match="sign flipped"):
        jaxcheck.check_grads(with_jvp(lambda t, x: -t * jnp.cos(x)), (randn(size),), **options)
