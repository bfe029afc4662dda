"""Rounded constants, series and solvers: the sound gradient that each saves, and a wrong one."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.scipy import special

import jaxcheck
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._verify import plan
from tests.helpers import array, randn, scaled, tap, with_rule

third = with_rule(lambda x: x**3 * (1 / 3), lambda g, x: g * x**2)


@pytest.fixture(params=[plan.MOST_COORDINATES_KEPT, 0], ids=["small", "large"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(plan, "MOST_COORDINATES_KEPT", request.param)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("op", [special.erf, third], ids=["in the gradient", "in the function"])
@pytest.mark.parametrize(("fault", "verdict"), [(0, "pass"), (0.01, "wrong")])
def test_a_rounded_constant_does_not_hide_one_percent_in_bfloat16(any_size, op, fault, verdict):
    off = tap(lambda g: g + fault * g)
    assert jaxcheck.check(lambda x: op(off(x)), randn(40, dtype="bfloat16")).verdict == verdict


@pytest.mark.parametrize(("kept", "verdict"), [(300, "pass"), (1, "wrong")])
def test_one_steep_element_does_not_excuse_the_rest(kept, verdict):
    weights, drop = jnp.ones(300, "bfloat16").at[0].set(4000), tap(lambda g: g.at[kept:].set(0))
    x = randn(300, dtype="bfloat16").at[0].set(1)
    assert jaxcheck.check(lambda x: (weights * third(drop(x))).sum(), x).verdict == verdict


@pytest.mark.parametrize(("fault", "verdict"), [(0, "pass"), (0.02, "wrong")])
def test_a_constant_inside_a_kernel_is_disturbed_too(fault, verdict):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] ** 3 * (1 / 3)

    def cube(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    op = with_rule(cube, lambda g, x: (g + fault * g) * x**2)
    report = jaxcheck.check(op, randn(8, dtype="bfloat16"))
    assert (report.verdict, report.notes) == (verdict, ()), report


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.0002, "wrong")])
def test_a_series(factor, verdict):
    assert jaxcheck.check(scaled(special.dawsn, factor), array(-3.5, 0.4)).verdict == verdict


def fixed_point(tolerance, factor):
    def solve(a):
        return lax.while_loop(
            lambda y: jnp.abs(a * jnp.cos(y) - y).max() > tolerance, lambda y: a * jnp.cos(y), 0 * a
        )

    def backward(g, a):
        y = solve(a)
        return factor * g * jnp.cos(y) / (1 + a * jnp.sin(y))

    return with_rule(solve, backward)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("tolerance", "factor", "verdict"),
    [(1e-4, 1, "pass"), (1e-4, 1.02, "wrong"), (1e-12, 1, "pass"), (1e-12, 1 + 2e-6, "wrong")],
)
def test_a_solver_excuses_about_its_own_tolerance(x64, tolerance, factor, verdict):
    report = jaxcheck.check(fixed_point(tolerance, factor), array(0.8, 0.3, dtype="float64"))
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("leak", "verdict"), [(2.0**-14, "pass"), (0, "wrong")])
def test_a_counted_loop_is_no_solver(leak, verdict):
    def shrink(x, n):
        return lax.fori_loop(0, n, lambda _, c: jnp.where(c > 0, c, c / 2), x)

    op = with_rule(shrink, lambda g, x, n: (g * jnp.where(x > 0, 1, leak), None))
    assert jaxcheck.check(op, array(0.7, -1.3), jnp.int32(14)).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(1 / 8, "pass"), (1.00001 / 8, "wrong")])
def test_a_loop_that_converges_to_nothing_excuses_nothing(slope, verdict):
    op = with_rule(
        lambda x: lax.while_loop(lambda y: y > 1, lambda y: y / 2, x), lambda g, x: g * slope
    )
    assert jaxcheck.check(op, 5.0).verdict == verdict


@pytest.mark.parametrize("fault", [0, 1])
def test_scores_that_a_mask_swallows_are_not_called_wrong(fault):
    mask, off = jnp.finfo("float32").min * array([0, 0, 1], [1, 1, 1]), tap(lambda g: g + fault * g)
    report = jaxcheck.check(lambda s: jax.nn.softmax(off(s) + mask), randn(2, 3))
    assert not report.ok and (fault or report.verdict != "wrong")


@pytest.mark.parametrize("factor", [1, 2])
def test_noise_in_one_term_neither_accuses_nor_acquits_another(any_size, factor):
    report = jaxcheck.check(scaled(lambda x: jnp.sin(jnp.exp(x)).sum(), factor), array(14, 60))
    assert not report.ok and (factor != 1 or report.verdict != "wrong")


@pytest.mark.parametrize(("offset", "verdict"), [(0.0, "pass"), (1e-12, "wrong")])
def test_saturated_terms_that_cancel_in_a_sum_keep_their_own_rounding(offset, verdict):
    op = with_rule(jnp.tanh, lambda g, x: g * (1 - jnp.tanh(x) ** 2) + g * offset)
    assert jaxcheck.check(lambda x: op(x).sum(), array(18.0, -19.0)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (1.01, "wrong")])
def test_a_ripple_that_a_sigmoid_rounds_away_neither_accuses_nor_acquits(x64, factor, verdict):
    def f(x):
        ripple = jnp.sin(1000 * x[0]) / 1e4
        return jnp.log(1 - jax.nn.sigmoid(25 + ripple)) + scaled(jnp.sin, factor)(x[1])

    assert jaxcheck.check(f, jnp.array([0.3, 0.4])).verdict == verdict


def test_curvature_is_no_ripple_where_rounding_limits_the_resolution(x64):
    def f(x, factor):
        return 1e9 + scaled(jnp.sin, factor)(x).sum()

    x = jnp.array([0.3, 0.9])
    (leaf,) = jaxcheck.check(f, x, kwargs={"factor": 1}).leaves
    assert leaf.ok and leaf.resolution > 1e-6
    assert jaxcheck.check(f, x, kwargs={"factor": 1 + 3 * leaf.resolution}).verdict == "wrong"


def test_a_large_model_takes_no_gradient_for_each_wrong_leaf(monkeypatch):
    runs, wide, off = [], TracedProgram.wide, tap(lambda g: 1.01 * g)
    monkeypatch.setattr(plan, "MOST_COORDINATES_KEPT", 0)
    monkeypatch.setattr(TracedProgram, "wide", lambda *args: runs.append(1) or wide(*args))

    def gradients_taken(leaves):
        runs.clear()
        xs = [randn(3, seed=n) for n in range(leaves)]
        report = jaxcheck.check(lambda xs: third(off(sum(xs))).sum(), xs)
        assert {leaf.verdict for leaf in report.leaves} == {"wrong"}
        return len(runs)

    assert gradients_taken(6) == gradients_taken(2)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (
            lambda a: jnp.linalg.solve(a, array(0, 0, -1e10)),
            [[0, 1, 1], [1, 0, 0], [0, 2, -1e10]],
        ),
        (
            lambda y: jax.scipy.signal.fftconvolve(array(234653.94, -1.7084035, 5.813556e-05), y),
            [-129729.28, 0.0022238826, 5.9839538e-05],
        ),
        pytest.param(
            jax.scipy.linalg.expm,
            [[-0.001, 1, 1], [0.001, -0.001, -0.001], [0.001, 10000, 1]],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["solve", "fft", "expm"],
)
def test_what_a_matrix_operation_absorbs_is_noise_and_no_more(f, x):
    assert jaxcheck.check(f, array(*x)).verdict != "wrong"
    assert jaxcheck.check(scaled(f, 1.01), array(*x)).verdict == "wrong"
