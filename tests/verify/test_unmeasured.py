"""Each element and each output is measured on its own scale, and earns only its own allowances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcheck
from tests.helpers import array, flat, randn, scaled, tap, treat_as_large, with_rule

FACTORS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "wrong")])


def hosted(function, x, shape=None):
    like = jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)
    return jax.pure_callback(
        lambda x: np.asarray(function(np.asarray(x)), like.dtype), like, x, vmap_method="sequential"
    )


@pytest.mark.sampled(2)
@FACTORS
@pytest.mark.parametrize("faint", [1e-9, 1e-20])
def test_a_faint_element_of_an_output(faint, factor, verdict):
    def f(x):
        return jnp.stack([jnp.exp(x).sum(), faint * jnp.sin(tap(lambda g: factor * g)(x)).sum()])

    assert jaxcheck.check(f, array(0.3, 0.9)).verdict == verdict
    assert jaxcheck.sweep(f, randn(2, 2)).verdicts == (verdict, verdict)


@FACTORS
def test_a_faint_element_behind_a_callback(factor, verdict):
    op = with_rule(
        lambda x: hosted(lambda x: [1e6 * np.sin(x), np.exp(x)], x, (2,)),
        lambda g, x: 1e6 * g[0] * jnp.cos(x) + factor * g[1] * jnp.exp(x),
    )
    assert jaxcheck.check(op, np.float32(0.4)).verdict == verdict


def test_an_output_that_only_shows_its_rounding_is_not_given_a_say():
    def f(x):
        return jnp.stack([jnp.sin(x).sum(), jax.nn.softmax(x).sum() - 1])

    assert jaxcheck.check(f, randn(5)).verdict == "pass"


@pytest.mark.parametrize(("slope", "verdict"), [(0, "pass"), (1e-4, "inconclusive")])
def test_a_zero_from_a_rule_needs_a_witness(slope, verdict):
    op = with_rule(lambda x: hosted(lambda x: 3e3 + slope * x, x), lambda g, x: 0 * g)
    report = jaxcheck.check(lambda x, y: op(x) + 1e3 * y, np.float32(0.5), np.float32(2))
    assert report.verdict == verdict, report


@pytest.mark.sampled(1)
@pytest.mark.parametrize("skipped", [0, 3_337, -1])
def test_an_element_that_a_callback_skips(skipped):
    op = with_rule(lambda x: hosted(np.sin, x), lambda g, x: (g * jnp.cos(x)).at[skipped].set(0))
    report = jaxcheck.check(lambda x: op(x).sum(), randn(5_000, scale=0.3), method="directions")
    assert (report.verdict, report.leaves[0].worst[0].index) == ("wrong", (skipped % 5_000,))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (1.1, "wrong")])
def test_a_swallowed_row_hides_no_fault_in_another(factor, verdict):
    def f(x):
        return jax.nn.softmax(tap(lambda g: factor * g)(x) + array([0], [-1e30]))[:, 0].sum()

    assert jaxcheck.check(f, randn(2, 3)).verdict == verdict


def test_a_term_that_float64_all_but_swallows_is_no_fault():
    assert jaxcheck.check(lambda x: jnp.log(1 + jnp.exp(x)), -34.76).verdict != "wrong"


@pytest.mark.parametrize(
    ("cut", "verdict"), [(lambda x: x, "pass"), (lax.stop_gradient, "stopped")]
)
def test_a_series_excuses_only_the_elements_that_reach_it(cut, verdict):
    def f(x):
        return 1e4 * jax.scipy.special.log_ndtr(x[0]) + 0.1 * cut(x[1])

    assert jaxcheck.check(f, array(-0.8, 0.5)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_a_rule_may_use_a_matrix_that_was_computed_in_float32(factor, verdict):
    a = randn(1000, 4)
    product = a.T @ a
    op = with_rule(lambda x: jnp.sum((a @ x) ** 2), lambda g, x: factor * 2 * g * (product @ x))
    assert jaxcheck.check(op, randn(4, seed=1)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "wrong")])
def test_a_constant_may_round_to_a_round_number(factor, verdict):
    op = with_rule(lambda x: x / 513, lambda g, x: g * (factor / 514))
    assert jaxcheck.check(op, randn(3, dtype="bfloat16")).verdict == verdict


@FACTORS
def test_a_result_from_the_host_equals_the_input_that_it_was_taken_from(factor, verdict):
    def least(x):
        return hosted(np.min, x, ())

    op = with_rule(least, lambda g, x: factor * g * (x <= least(x)))
    assert jaxcheck.check(lambda x: op(jnp.exp(x)), randn(4, seed=3)).verdict == verdict


def test_a_rule_that_fails_alone_is_not_blamed_for_a_gap_that_it_has_no_part_in():
    clip = tap(lambda g: jnp.clip(g, -0.5, 0.5))

    def f(x, weight):
        return weight * clip(x).sum() + jnp.where(x == 0, 0, jnp.sin(x)).sum()

    idle, active = (jaxcheck.check(f, array(0, 1), x, wrt=0) for x in (0.1, 3.0))
    assert [culprit.kind for culprit in idle.culprits] == ["operation"], flat(idle)
    assert [culprit.kind for culprit in active.culprits] == ["rule"], flat(active)


@pytest.mark.parametrize(
    ("term", "verdict"), [(jnp.expm1, "pass"), (lambda x: jnp.exp(x) - 1, "imprecise")]
)
def test_rounding_that_spoils_only_a_faint_element(term, verdict):
    def f(x):
        return jnp.stack([jnp.sin(x).sum(), (term(1e-10 * x) ** 2).sum()])

    report = jaxcheck.check(f, array(0.3, 0.9))
    assert report.verdict == verdict, report
    assert report.ok or "on its own scale" in flat(report)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.gelu, jax.nn.softmax])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tail_of_an_activation_need_not_have_digits_of_its_own(activation, dtype):
    def f(x):
        return activation(x.sum() * array(1, -0.5, -4, -6, -8, dtype=x.dtype))

    assert jaxcheck.check(f, array(0.3, 0.7, dtype=dtype)).verdict == "pass"


@pytest.mark.parametrize(("slope", "is_ok"), [(-0.5, True), (0, False)])
def test_a_faint_element_beside_one_with_a_large_offset(x64, slope, is_ok):
    def f(x):
        z = jnp.tanh(x - 1.5)
        safe = jnp.where(z == 0, 1, z)
        ratio = jnp.where(z == 0, 1 + slope * z, jnp.log1p(safe) / safe)
        return jnp.stack([x + 1e8, 1e-10 * ratio])

    assert jaxcheck.check(f, 1.5).ok == is_ok


@FACTORS
def test_an_output_whose_terms_cancel_does_not_push_the_others_down(factor, verdict):
    def f(x):
        nothing = jnp.sin(x) * jnp.cos(x) - jnp.sin(2 * x) / 2
        return tap(lambda g: factor * g)(x).max(), (x * nothing).sum()

    assert jaxcheck.check(f, array(-1.1, -0.12, -0.4, 1.45)).verdict == verdict


@pytest.mark.parametrize(("weight", "verdict"), [(1e-4, "pass"), (1e-10, "imprecise")])
def test_a_faint_element_whose_cotangent_underflows_in_float16(weight, verdict):
    def f(x):
        return jnp.append(x, weight * jnp.cos(x.astype("float16")).astype(x.dtype).sum())

    assert jaxcheck.check(f, array(-0.8, 1.4)).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("slope", "is_ok"), [(-0.5, True), (0, False)])
def test_a_window_that_jumps_before_a_callback(x64, slope, is_ok):
    def f(x):
        z = jnp.copysign(jnp.maximum(jnp.abs(x - 0.25), 1e-7), x - 0.25)
        ratio = jnp.log1p(z) / z + slope * (x - 0.25 - z)
        return with_rule(lambda y: hosted(np.sin, y), lambda g, y: g * jnp.cos(y))(ratio)

    assert jaxcheck.check(f, 0.25).ok == is_ok


@pytest.mark.sampled(1)
@FACTORS
def test_rounding_that_grows_with_the_nudge_by_luck_is_no_faint_slope(factor, verdict):
    def f(x):
        y = x + 8
        variance = jnp.maximum((y**2).mean() - y.mean() ** 2, 0)
        nothing = ((y - y.mean()) * lax.rsqrt(variance + 1e-6)).sum()
        return jnp.append(1e-10 * nothing, jax.nn.swish(tap(lambda g: factor * g)(x)).sum())

    assert jaxcheck.check(f, array(1.45, -1.7, 0.31)).verdict == verdict


@pytest.mark.parametrize(("claimed", "verdict"), [(0, "pass"), (1, "wrong")])
def test_an_output_with_no_slope_is_lowered_by_the_size_of_its_terms(claimed, verdict):
    flat_op = with_rule(lambda x: 0 * x, lambda g, x: claimed * g)

    def f(x):
        return 1e-10 * jnp.exp(x), 1e8 * (x - x), flat_op(x), 1e8 * jnp.sin(x).sum()

    assert jaxcheck.check(f, array(0.31, -0.83, dtype="bfloat16")).verdict == verdict


@pytest.mark.parametrize("factor", [1, 0])
def test_a_constant_element_does_not_drown_a_callback_beside_it(factor):
    op = with_rule(lambda x: hosted(np.sin, x), lambda g, x: factor * g * jnp.cos(x))
    report = jaxcheck.check(lambda x: jnp.stack([jnp.maximum(x, 1e-3), 1e-10 * op(x)]), -0.12)
    assert (report.verdict == "wrong") == (factor == 0), report


@pytest.mark.parametrize(("offset", "is_ok"), [(0, True), (1e8, False)])
def test_a_faint_output_that_is_too_steep_to_measure_is_not_taken_for_flat(offset, is_ok):
    def f(x):
        y = x / 1000 + offset
        variance = jnp.maximum((y**2).mean() - y.mean() ** 2, 0)
        normalised = (y - y.mean()) * jax.lax.rsqrt(variance + 1e-6)
        return jnp.append(normalised, 100 * (x**2).sum())

    report = jaxcheck.check(f, jnp.full(3, 700.0 if offset else 0.7))
    assert report.ok == is_ok, report


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "wrong")])
def test_the_value_of_another_leafs_element_does_not_hide_a_slope(factor, verdict):
    op = with_rule(jnp.sin, lambda g, x: factor * g * jnp.cos(x))
    report = jaxcheck.check(lambda x, y: jnp.stack([1e7 * x, 1e-10 * op(y)]), 0.55, -1.7)
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "pass"), ("float16", "imprecise")])
def test_a_faint_slope_that_only_long_steps_show_is_not_taken_for_zero(dtype, verdict):
    def f(x, y):
        rest = jnp.log(jnp.maximum(-(jax.nn.sigmoid(x + 18) - 1), 1e-12))
        return 1e-10 * jnp.sin((rest + 300).astype(dtype)).astype(x.dtype).sum(), y.sum()

    with jax.enable_x64():
        report = jaxcheck.check(f, *[array(1.45, 1.3, 1.45, dtype="float64")] * 2)
    assert report.verdict == verdict, report


def test_a_gradient_that_underflows_is_not_taken_for_rounding_noise():
    def f(x):
        return 1e8 + 1e-8 * jnp.sin(x.astype("float16")).astype(x.dtype)

    assert jax.grad(f)(0.3) == 0
    assert not jaxcheck.check(f, 0.3).ok


@pytest.mark.parametrize(("x", "factor", "verdict"), [(-60, 1, "pass"), (-20, 1.1, "wrong")])
def test_a_subtraction_may_swallow_its_first_term(x, factor, verdict):
    chance = jax.nn.sigmoid if factor == 1 else scaled(jax.nn.sigmoid, factor)
    report = jaxcheck.check(lambda x: jnp.log(-(chance(x) - 1)), array(x, x + 1))
    assert report.verdict == verdict, report


@pytest.mark.parametrize(
    ("rise", "verdict"), [(jnp.expm1, "pass"), (lambda x: jnp.exp(x) - 1, "imprecise")]
)
def test_a_gradient_too_faint_for_the_differences_must_keep_its_digits(rise, verdict):
    report = jaxcheck.check(lambda x: rise(1e-8 * x) ** 2 - 0.7, array(-0.4, 1.9))
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "nonsmooth"), (0, "wrong")])
def test_a_kink_in_one_output_does_not_excuse_a_fault_in_another(slope, verdict):
    def f(x):
        safe = jnp.where(x == 0, 1, x)
        guarded = jnp.where(x == 0, 1 + slope * x, jnp.expm1(safe) / safe)
        return -x, 1e-5 * guarded, abs(x)

    assert jaxcheck.check(f, 0.0).verdict == verdict


@pytest.mark.parametrize(
    ("rise", "verdict"), [(jnp.expm1, "pass"), (lambda x: jnp.exp(x) - 1, "imprecise")]
)
def test_a_faint_element_near_its_minimum_is_not_taken_for_zero(rise, verdict):
    def f(x):
        return jnp.append(rise(100 * x) ** 2, 1e10 * x.sum())

    assert jaxcheck.check(f, array(0, 3e-14, 1e-6, -8.3e-7)).verdict == verdict


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "pass"), ("float16", "imprecise")])
def test_one_faint_output_does_not_hide_the_underflow_of_a_fainter(dtype, verdict):
    def f(x):
        return 1e-10 * jnp.sin(x.astype(dtype)).astype(x.dtype), x + 1e4, jnp.expm1(x / 1000) ** 2

    assert jaxcheck.check(f, 0.31).verdict == verdict


@pytest.mark.parametrize(
    ("same", "verdict"),
    [(lambda x: x, "pass"), (lambda x: jax.nn.relu(x) - jax.nn.relu(-x), "wrong")],
)
def test_tiny_coordinates_do_not_keep_a_faint_element_from_being_judged(same, verdict):
    def f(x):
        return jnp.append(jnp.cos(300 - x), 1e-10 * same(x).sum())

    assert jaxcheck.check(f, array(0.5, 0, 3e-8, 3e-8)).verdict == verdict


@pytest.mark.parametrize("factor", [1, 0])
def test_a_smooth_term_in_tiny_units_behind_a_callback_is_no_window_and_no_staircase(x64, factor):
    op = with_rule(lambda x: hosted(np.sin, x), lambda g, x: factor * g * jnp.cos(x))

    def f(x):
        return jnp.log(jnp.maximum(1 - jax.nn.sigmoid(op(x / 1e-6) + 25), 1e-12)) + x / 1e-6

    assert [jaxcheck.check(f, x).ok for x in (2.9e-6, 1.9e-6)] == [bool(factor)] * 2


def test_noise_beside_a_callback_is_not_taken_for_a_window(x64):
    cube = with_rule(lambda x: hosted(lambda x: x**3 + x, x), lambda g, x: g * (3 * x**2 + 1))

    def f(x):
        rest = jnp.log(jnp.maximum(-(jax.nn.sigmoid(x / 1000 + 25) - 1), 1e-12))
        return jnp.stack([cube(x / 1000) @ array(1, -2), 0 * x[0] + 1e8, 1e-5 * rest.sum()])

    report = jaxcheck.check(f, array(700, 0, dtype="float64"))
    assert report.verdict == "pass", report


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1e8, "imprecise")])
def test_an_element_is_faint_for_one_leaf_though_another_moves_it(offset, verdict):
    def f(x, y):
        return jnp.append((jnp.sin(x + offset - offset) + 1e6 * y).sum(), 1e4 * x**2)

    report = jaxcheck.check(f, *(array(*x, dtype=jnp.bfloat16) for x in [(-0.83, 1), (0.1, 0.2)]))
    assert [leaf.verdict for leaf in report.leaves] == [verdict, "pass"], report


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (8, "imprecise")])
def test_an_element_that_is_faint_only_here_may_round_no_worse_than_the_rest(offset, verdict):
    def normalised(x):
        y = x + offset
        return (y - y.mean()) * jax.lax.rsqrt((y**2).mean() - y.mean() ** 2 + 1e-6)

    assert jaxcheck.check(normalised, array(-0.12, 0.31, -0.12)).verdict == verdict


@pytest.mark.parametrize(
    ("term", "verdict"), [(jnp.expm1, "nonsmooth"), (lambda x: jnp.exp(x) - 1, "inconclusive")]
)
def test_treads_that_a_function_makes_by_rounding_do_not_hide_a_tie(term, verdict):
    x = array(0.7, 1.3, 1.3)
    assert jaxcheck.check(lambda x: 1e4 * (term(x / 1e8) ** 2).max(), x).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "wrong")])
@pytest.mark.parametrize(
    ("exp", "x"), [(lambda x: hosted(np.exp, x), 1e-9), (jnp.exp, 1e-20)], ids=["hosted", "wide"]
)
def test_an_output_that_swallows_every_move_of_a_tiny_leaf(exp, x, factor, verdict):
    op = with_rule(exp, lambda g, x: factor * g * jnp.exp(x))
    assert jaxcheck.check(lambda x: jnp.stack([1e-5 * op(x), 1e6 * x]), x).verdict == verdict
    # An output that really stands still is no objection.
    assert jaxcheck.check(lambda x: jnp.stack([0 * op(x) + 1, 1e6 * x]), x).verdict == "pass"


def test_a_term_that_rounding_hides_from_short_steps_and_another_nearly_cancels(x64):
    op = with_rule(lambda x: hosted(np.sin, x), lambda g, x: 0 * g)

    def f(x):
        return jnp.log(jnp.maximum(1 - jax.nn.sigmoid(op(x / 1e-6) + 25), 1e-12)) + x / 1e-6

    assert not jaxcheck.check(f, 4e-7).ok


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize(("function", "is_ok"), [(np.sin, False), (np.sign, True)])
def test_a_ripple_behind_a_callback_is_no_witness_for_a_zero_however_small(base, function, is_ok):
    op = with_rule(lambda x: hosted(function, x), lambda g, x: 0 * g)
    report = jaxcheck.check(lambda x: base + 1e-12 * op(1e18 * x).sum(), array(0.8, 0.7))
    assert report.ok == is_ok, report


@pytest.mark.parametrize(
    ("function", "point", "verdict"),
    [
        (lambda x: 1 + 1e-20 * jnp.sin(1e22 * x), 0.3, "inconclusive"),
        (lambda x: 1 + 1e-20 * jnp.tanh(1e22 * x), 0.0, "inconclusive"),
        (lambda x: 1 + 1e-20 * jnp.sin(x), 0.3, "pass"),
        (lambda x: 1 + jnp.sqrt(x * x) ** 4, 0.0, "pass"),  # JAX's own gradient is NaN.
    ],
    ids=["ripple", "step", "slight", "safe norm"],
)
def test_a_rules_zero_is_no_pass_for_a_steep_term_that_float64_rounds_away(
    function, point, verdict
):
    assert jaxcheck.check(with_rule(function, lambda g, x: 0 * g), point).verdict == verdict


@pytest.mark.parametrize("share", [1e-2, 1e-9])
@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (3e6, "imprecise")])
def test_a_large_model_holds_a_subdued_output_to_the_limit(monkeypatch, share, offset, verdict):
    def f(x):
        return jnp.tanh(x), share * ((jnp.tanh(x) + offset) * x - offset * x)

    treat_as_large(monkeypatch, 16)
    assert jaxcheck.check(f, randn(20, 30)).verdict == verdict


@FACTORS
@pytest.mark.parametrize(
    "total",
    [
        lambda x: jax.ops.segment_sum(x, jnp.zeros(3, int), 1)[0],
        lambda x: lax.ragged_dot(x[None], jnp.ones((1, 3, 1)), jnp.ones(1, "int32"))[0, 0],
    ],
    ids=["with a reducer", "without vmap"],
)
def test_the_noise_of_one_element_is_measured_through_any_sum(x64, total, factor, verdict):
    def f(x):
        return jnp.log(1 - jax.nn.sigmoid(total(scaled(jnp.positive, factor)(x)) + 18))

    report = jaxcheck.check(f, array(0.3, 1, 2, dtype="float64"))
    assert report.verdict == verdict and "could not run" not in flat(report), report


def test_slopes_that_are_noise_do_not_show_that_rounding_spoils_a_zero(x64):
    def f(x):
        y = jax.nn.softplus(x) + 1e6
        return (y - y.mean()) ** 2 @ jnp.array([1, -2, 0.5, 3])

    assert jaxcheck.check(f, jnp.full(4, 0.31)).verdict in ("pass", "inconclusive")
    assert not jaxcheck.check(lambda x: 1e9 * f(x), 0.31 + 1e-11 * jnp.arange(4))
