"""Differences in float32: what they settle, and what they must leave open."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._evaluate.program import Branches
from jaxcheck._verify.measure import differences
from tests.helpers import array, distorted, flat, randn, scaled, tap, untraceable, wave

W, X = randn(4, 5), randn(3, 4, seed=1)


def check(f, *args, **options):
    return jaxcheck.check(f, *args, widen="float32", **options)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "wrong")])
def test_a_layer(dtype, factor, verdict):
    def f(w, x):
        return jax.nn.relu(scaled(jnp.tanh, factor)(x @ w)).sum()

    report = check(f, W.astype(dtype), X.astype(dtype))
    assert (report.verdict, report.reference) == (verdict, "differences in float32")
    assert [culprit.name for culprit in report.culprits] == ["tanh"] * (factor != 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_the_resolution_is_a_promise(method):
    def f(w, fault):
        return jnp.tanh(X @ tap(lambda g: g.at[2, 3].add(fault))(w)).sum()

    (leaf,) = check(f, W, method=method, kwargs={"fault": 0.0}).leaves
    fault = 3 * leaf.resolution * float(abs(jax.grad(f)(W, 0.0)).max())
    assert leaf.ok and 1e-6 < leaf.resolution < 0.1
    assert check(f, W, method=method, kwargs={"fault": fault}).verdict == "wrong"


def test_a_rule_that_differs_by_less_than_the_error_bars_is_not_passed():
    def f(x, factor):
        return 100 + scaled(wave, factor)(x).sum()

    assert check(f, X, kwargs={"factor": 1}).ok
    report = check(f, X, kwargs={"factor": 1.0001})
    assert report.verdict == "inconclusive" and "JAX's own rules" in flat(report)


def test_a_gradient_that_float32_itself_loses_is_not_passed():
    def f(logits):
        return -jnp.log(jnp.maximum(1 - jax.nn.sigmoid(logits), 1e-12)).sum()

    assert check(f, array(3, 0.5, -1)).ok
    assert check(f, array(18, 0.5, 20, -1)).verdict == "inconclusive"


@pytest.mark.parametrize(
    "outputs", [lambda x, y: y, lambda x, y: (x, 1e-6 * y)], ids=["alone", "drowned"]
)
def test_a_zero_that_rounding_made_is_not_passed(outputs):
    def f(x):
        return outputs(x, jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x), 1e-12)))

    assert check(f, 3.0).ok
    report = check(f, 18.0)
    assert report.verdict == "inconclusive" and "differences err" in flat(report), report


def test_a_zero_whose_terms_cancel_is_passed():
    def f(x, shift):
        return jax.nn.softmax(x + shift) @ array(1, -2, 3)

    assert check(f, array(0.3, -1, 0.8), 0.7).verdict == "pass"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: (1 - jnp.cos(x)) / x**2, array(2e-3)),
        (lambda x: jax.nn.logsumexp(x) - x[1], array(-20, 20, -20)),
        (lambda x: jnp.sin(jnp.exp(x)).sum(), array(14, 60)),
    ],
    ids=["cancelling", "absorbed", "rough"],
)
def test_what_float32_does_to_the_function_is_not_held_against_the_gradient(f, x):
    assert check(f, x).verdict == "inconclusive"


@pytest.mark.parametrize(("sign", "is_ok"), [(1, True), (-1, False)])
def test_a_faint_output_is_measured(sign, is_ok):
    def f(p):
        return jnp.stack([1e6 * p[0] / p[1] ** 3, 1e-6 * scaled(lambda p: p[1] ** -4, sign)(p)])

    assert check(f, array(2000, 0.05)).ok == is_ok


def test_a_narrow_window_is_found():
    def f(x):
        return jnp.where(abs(x - 1) < 1e-4, jnp.sin(1.0), jnp.sin(x)).sum()

    assert check(f, array(0.3, 1.2)).ok
    assert check(f, array(0.3, 1)).verdict == "wrong"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.05, "wrong")])
def test_an_eager_function(factor, verdict):
    def f(x):
        return scaled(wave, factor)(x) if x[0] < 9 else x

    report = check(f, X[0].astype("bfloat16"))
    assert (report.verdict, report.reference) == (verdict, "differences in float32")


def test_a_function_in_float64_is_never_narrowed(x64):
    report = check(scaled(wave, 1 + 1e-6), np.array([0.3, 1.2]))
    assert report.verdict == "wrong" and "was not applied" in flat(report)


@pytest.mark.slow
def test_the_other_entry_points():
    faulty = distorted(wave, lambda gradient, x: jnp.where(x > 1, 1.03, 1) * gradient)
    xs, options = array(0.2, 1.3, -0.7), {"widen": "float32"}
    assert jaxcheck.sweep(faulty, xs, **options).verdicts == ("pass", "wrong", "pass")
    assert not jaxcheck.hunt(faulty, array(0.9), **options).ok
    assert not jaxcheck.check_rules(faulty, xs, **options).ok
    assert not jaxcheck.check_jacobian(faulty, xs, **options).ok
    assert jaxcheck.compare(wave, jnp.sin, xs, **options).ok
    assert not jaxcheck.compare(faulty, jnp.sin, xs, **options).ok
    assert check(wave, xs, order=2, modes=("rev", "fwd")).ok
    estimate = jaxcheck.numerical_grad(lambda x: wave(x).sum(), xs, **options)
    assert (abs(estimate.value - np.cos(np.asarray(xs, float))) <= estimate.error).all()


def test_another_dtype_is_refused():
    with pytest.raises(jaxcheck.UsageError, match="True, False or 'float32', not 'float16'"):
        jaxcheck.check(wave, X, widen="float16")


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6])
@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_loss_less_its_baseline_is_judged_as_the_loss_is(factor, activation):
    inputs, *weights = (randn(32, 32, seed=n, scale=0.35 if n else 1) for n in range(4))

    def loss(w):
        hidden = inputs
        for layer in (scaled(jnp.positive, factor)(w), *weights[1:]):
            hidden = activation(hidden @ layer)
        return hidden.mean()

    baseline = loss(weights[0])
    report = check(lambda w: loss(w) - baseline, weights[0])
    assert report.ok if factor == 1 else report.verdict == "wrong", report


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.05, "wrong")])
def test_noise_that_looks_like_a_kink_does_not_keep_held_steps_from_counting(
    monkeypatch, factor, verdict
):
    def by_sequence(problem, *args, measure=differences.by_sequence, **options):
        slopes = measure(problem, *args, **options)
        slopes.kink[:] += 1e-5 * (problem.variant.branches == Branches.WIDE)
        return slopes

    def f(x):
        return 100 + scaled(jnp.sin, factor)(x) + 0.02 * jax.nn.relu(x - 1.001)

    monkeypatch.setattr(differences, "by_sequence", by_sequence)
    assert check(f, 1.0).verdict == verdict


@pytest.mark.sampled(2)
@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("spelling", [lambda z: abs(z) < 1e-4, lambda z: (z > -1e-4) & (z < 1e-4)])
def test_kinks_on_both_sides_are_no_window_under_a_large_value(spelling, weight):
    def f(x):
        kinks = jnp.where(x[:2] > array(1.003, 0.997), x[:2] - array(1.003, 0.997), 0).sum()
        safe = jnp.where(is_near := spelling(z := x[2:].max() - 1), 1, z)
        guarded = jnp.where(is_near, 1, jnp.expm1(safe) / safe) if weight else 0
        return 300 + kinks + guarded + x.sum()

    assert check(f, jnp.ones(4) if weight else array(1, 1, 2, 3)).ok == (not weight)


SUMS = {
    "dot": jnp.dot,
    "convolution": lambda x, w: jnp.correlate(x, w)[0],
    "running": lambda x, w: jnp.cumsum(x * w)[-1],
    "scatter": lambda x, w: jax.ops.segment_sum(x * w, jnp.zeros(3, int), 1)[0],
    "ragged": lambda x, w: jax.lax.ragged_dot(x[None], w[None, :, None], jnp.ones(1, "int32"))[
        0, 0
    ],
    "eager": lambda x, w: untraceable(lambda x: (x * w).sum())(x),
    "window": lambda x, w: jax.lax.reduce_window(x * w, 0.0, jax.lax.add, (3,), (1,), "VALID")[0],
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_a_sum_that_swallows_short_steps_is_not_taken_for_flat(name, factor, verdict):
    def f(x):
        tampered = x.at[1].set(scaled(jnp.positive, factor)(x[1]))
        return SUMS[name](tampered, array(1, 3e-5, 2e-4)) - 1.00023

    report = check(f, jnp.ones(3))
    assert report.verdict == verdict and "could not run" not in flat(report), report


@pytest.mark.parametrize(("tolerance", "is_ok"), [(1e-6, True), (0.1, False)])
def test_the_noise_of_a_short_step_is_no_drift_of_a_solver(tolerance, is_ok):
    def f(w):
        hidden = jnp.tanh(randn(8, 8) @ w)
        matrix = hidden @ hidden.T + 9 * jnp.eye(8)
        return jnp.sin(jax.scipy.sparse.linalg.cg(matrix, randn(8), tol=tolerance)[0]).mean()

    assert check(f, randn(8, 8, seed=1, scale=0.5)).ok == is_ok


def test_an_inconclusive_leaf_shows_the_element_with_the_widest_error_bar():
    report = check(lambda x: jnp.array([(x[0] + 3e5) - 3e5, jnp.sin(x[1])]).sum(), array(0.3, 1))
    assert report.verdict == "inconclusive", report
    assert report.leaves[0].worst[0].index == (0,)
