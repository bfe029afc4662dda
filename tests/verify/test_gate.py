"""A pass is about the user's own gradients, and each exception to that has a cap."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcheck
from jaxcheck._verify import driver
from jaxcheck._verify.hypotheses.hypothesis import Hypothesis, Trial
from jaxcheck._verify.measure.finding import Reason
from tests.helpers import (
    array,
    flat,
    hosted_sine,
    line_of,
    randn,
    treat_as_large,
    verdicts,
    with_rule,
)


def miss(logit):
    """XLA adds the two constants first, which loses the smaller."""
    return -jnp.log(1 - jax.nn.sigmoid(logit) + 1e-20)


def test_a_gradient_that_only_jit_spoils_fails_at_every_entry_point():
    x = array(25.0)[0]
    assert np.isfinite(jax.grad(miss)(x))
    if np.isfinite(jax.jit(jax.grad(miss))(x)):
        pytest.skip("this compiler keeps the order of the sum")
    report = jaxcheck.check(miss, x)
    assert (report.verdict, report.culprits[0].kind) == ("nonfinite", "compiler"), report
    assert jaxcheck.sweep(miss, array(1, 25)).verdicts == ("pass", "nonfinite")
    assert not jaxcheck.compare(miss, miss, x).ok


def sinc_below_greatest(x, width):
    z = (y := x / 0.001) - y.max()
    safe = jnp.where(is_near := abs(z) <= width, 1, z)
    return jnp.where(is_near, 1 - z * z / 6, jnp.sin(safe) / safe)


@pytest.mark.parametrize("value", [-0.0017, 0.0007, 0.0029])
def test_the_noise_of_a_quotient_whose_guard_jit_misses_is_no_tie_and_no_cancelling(value):
    x, weights = jnp.full(3, value), array(0.77, -0.96, -1.4)
    assert jaxcheck.check(lambda x: sinc_below_greatest(x, 1e-3), x, cotangent=weights)

    @jax.jit
    def run(x, weights):
        y, pull_back = jax.vjp(lambda x: sinc_below_greatest(x, 0), x)
        return y, *pull_back(weights)

    if not abs(run(x, weights)[1]).max() > 100:
        pytest.skip("this compiler keeps the difference at zero")
    report = jaxcheck.check(lambda x: sinc_below_greatest(x, 0), x, cotangent=weights)
    assert not report.ok, report


def test_the_remedy_that_is_offered_for_the_compiler_works():
    x = array(25.0)[0]
    if np.isfinite(jax.jit(jax.grad(miss))(x)):
        pytest.skip("this compiler keeps the order of the sum")
    ((name, value),) = re.findall(r"options=\{'(\w+)': '(\w+)'\}", flat(jaxcheck.check(miss, x)))
    assert np.isfinite(jax.jit(jax.grad(miss), compiler_options={name: value})(x))


def test_a_gradient_that_only_a_run_without_jit_spoils_fails():
    def f(x):
        return jnp.log(jnp.exp(x))

    report = jaxcheck.check(f, 100.0)
    assert report.verdict == "nonfinite", report
    assert ("without jit" in flat(report)) == np.isfinite(jax.jit(f)(100.0)), report
    assert jaxcheck.sweep(f, array(1, 100)).verdicts == ("pass", "nonfinite")


def test_half_precision_is_rounded_after_each_operation_as_it_is_without_jit():
    x = array(1e-3, 2e-3, dtype="bfloat16")
    assert jaxcheck.check(lambda x: jnp.sum(((x + 1) - 1) ** 2), x).verdict == "imprecise"
    assert jaxcheck.check(lambda x: jnp.sum(x**2), x).verdict == "pass"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_copied", [True, False])
def test_a_numpy_buffer_that_is_written_to_after_its_use(is_copied, dtype):
    scale = jax.custom_vjp(lambda x, w: x * w)
    scale.defvjp(lambda x, w: (x * w, w), lambda w, g: (g * w, None))

    def f(x):
        w = np.array([1, 2], np.float32)
        y = jax.block_until_ready(scale(x.astype("float32"), w.copy() if is_copied else w))
        w *= 1.0625
        return y.sum()

    x = array(0.3, 0.7, dtype=dtype)
    assert np.array_equal(jax.grad(f)(x), [1, 2]) == is_copied
    report = jaxcheck.check(f, x)
    assert report.ok == ("eagerly" not in flat(report)) == is_copied, report


def routed(policy):
    tokens, experts = randn(128, 4, dtype="bfloat16"), jnp.arange(4)

    def layer(w, scores):
        chosen = jax.nn.one_hot(scores.astype("float32").argmax(-1), len(experts))
        return (chosen * (tokens.astype("float32") @ w)).sum(-1)

    def f(w, gate):
        return jnp.sum(jnp.sin(jax.checkpoint(layer, policy=policy)(w, tokens @ gate + 8.0)))

    return f, randn(4, 4, seed=1), randn(4, 4, seed=2, scale=0.08, dtype="bfloat16")


def test_a_checkpoint_that_routes_otherwise_is_wrong_below_the_limit_for_rounding():
    f, *args = routed(None)
    saved, *_ = routed(jax.checkpoint_policies.everything_saveable)
    if np.allclose(*(jax.jit(jax.grad(x))(*args) for x in (f, saved)), atol=0.1):
        pytest.skip("this compiler recomputes the same scores")
    report = jaxcheck.check(f, *args, wrt=0)
    assert (report.verdict, report.culprits[0].name) == ("wrong", "jax.checkpoint"), report
    assert jaxcheck.check(saved, *args, wrt=0).ok


def test_rounding_may_choose_between_pieces_that_meet():
    report = jaxcheck.check(lambda x: lax.top_k(x + 1000, 1)[0].sum(), array(0.25, 0.250001))
    assert report.ok and "near tie" in flat(report), report


@pytest.mark.parametrize("constant", [0, 1e8])
def test_rounding_may_not_choose_a_piece_that_is_far_off(constant):
    def f(x):
        rest = 1 - jax.nn.sigmoid(x)
        return constant + jnp.log(jnp.maximum(rest, 1e-20))

    report = jaxcheck.check(f, 18.0)
    assert (report.verdict, report.culprits[0].line) == ("imprecise", line_of(f, "rest =")), report


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1e8, "imprecise")])
def test_a_tie_that_an_offset_makes_is_no_near_tie(offset, verdict):
    def f(x):
        return (((x + offset) - offset) ** 2).min()

    assert jaxcheck.check(f, array(0.23, 0.7, -0.83, dtype="bfloat16")).verdict == verdict


COMPILED = pytest.mark.parametrize(
    "check",
    [
        jaxcheck.check,
        lambda f, x: jaxcheck.check(jax.jit(f), x),
        lambda f, x: jaxcheck.check(f, x, grad=jax.grad(f)),
    ],
    ids=["as it is", "jitted", "a given gradient"],
)


@COMPILED
def test_a_gradient_may_cancel_to_a_few_roundings_of_the_data(check):
    y = randn(100) - randn(100).mean()
    report = check(lambda b: jnp.sum((y - b) ** 2), y.mean())
    assert report.verdict == "pass" and "terms cancel" in flat(report), report


@COMPILED
def test_a_gradient_that_cancels_may_not_lose_more(check):
    y = randn(100) - randn(100).mean()
    report = check(lambda b: jnp.sum(((y + 1e3) - (b + 1e3)) ** 2), y.mean())
    assert report.verdict == "imprecise", report


def test_conditioning_is_no_excuse_for_a_gradient_without_a_digit():
    report = jaxcheck.check(lambda t: jnp.sin(1.7 * t), 1.2345678e8)
    assert report.verdict == "inconclusive" and "roundings of the inputs" in flat(report), report
    assert jaxcheck.check(lambda t: jnp.sin(1.7 * t), 123.45678).verdict == "pass"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x - x.astype("bfloat16").astype("float32"),
        lambda x: 1e-10 * (x - x.astype("bfloat16").astype("float32")),
        lambda x: x - ((x + 1.5 * 2**23) - 1.5 * 2**23),
    ],
    ids=["cast", "small units", "offset"],
)
def test_a_function_that_rounds_on_purpose_does_not_pass_as_one_that_does_not(f):
    report = jaxcheck.check(f, 0.7)
    assert report.verdict == "inconclusive" and "another value" in flat(report), report
    assert jaxcheck.check(lambda x: jax.nn.softmax(x).sum() - 1, randn(7)).verdict == "pass"


def test_the_driver_holds_a_hypothesis_to_its_terms(monkeypatch):
    def kindest(inquiry, is_within_cap):
        passed = inquiry.finding.concluding(driver.PASS, Reason.NONE)
        yield Trial(np.arange(1), passed, is_within_cap)

    def verdict(turns, is_within_cap):
        hypothesis = Hypothesis(lambda inquiry: kindest(inquiry, is_within_cap), turns)
        monkeypatch.setattr(driver.judge, "__defaults__", ([hypothesis],))
        return verdicts(jaxcheck.check(with_rule(jnp.sin, lambda g, x: g), 1.0))["x"]

    assert verdict({driver.WRONG: [driver.PASS]}, True) == "pass"
    assert verdict({driver.WRONG: [driver.PASS]}, False) == "wrong"
    assert verdict({driver.WRONG: [driver.STOPPED]}, True) == "wrong"


def test_a_tie_that_an_offset_makes_does_not_excuse_the_branches_after_it():
    def f(x):
        return jnp.abs(x + 1e8 - (x + 1e8).max()) @ array(1, -2, 0.5)

    assert not jaxcheck.check(f, array(1.1, 0.86, -0.3)).ok


def pooled(gains, x):
    """XLA may compute the operand of this maximum twice, and round it two ways."""
    y = (x - x.mean((0, 1))) * (lax.rsqrt(x.var((0, 1))) * gains[0]) + gains[1]
    return (y.max((1, 2), where=(np.arange(3) < 2)[:, None], initial=-9.0) ** 2).sum()


@pytest.mark.slow
def test_a_maximum_passes_just_where_the_compiled_gradient_finds_its_operand():
    gains = randn(3, seed=20), randn(3, seed=21)
    batches = [randn(4, 3, 3, seed=seed) for seed in range(1, 9)]
    checker, jitted = jaxcheck.Checker(pooled, gains, batches[0], wrt=0), jax.jit(jax.grad(pooled))
    for x in batches:
        report = checker(gains, x)
        is_right = np.allclose(jitted(gains, x), jax.grad(pooled)(gains, x), atol=1e-3)
        assert report.ok == is_right, report
        assert is_right or report.culprits[0].kind == "compiler", report


def test_two_relus_that_rounding_turns_off_are_no_near_tie():
    def f(x):
        y = (x + 1e6) - 1e6
        return (jax.nn.relu(y) - jax.nn.relu(-y)).sum()

    assert not jaxcheck.check(f, array(-0.12, 1.9, dtype="bfloat16")).ok


def test_maxima_in_loops_and_reducers_are_still_traced():
    def f(x):
        y = lax.scan(jax.checkpoint(lambda y, _: (jnp.maximum(y * x, 0.1), None)), x, length=5)[0]
        return y + jnp.zeros(2).at[jnp.array([0, 0])].max(x)

    report = jaxcheck.check(f, array(0.9, 1.2))
    assert report.verdict == "pass" and not report.notes, report


def test_a_solver_beside_a_large_constant_does_not_bring_pieces_together():
    def settle(a):
        return lax.while_loop(lambda y: abs(y - a) > 1e-5, lambda y: (y + a) / 2, 0 * a)

    def f(x):
        floored = jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x + 18), 1e-12))
        return floored * with_rule(settle, lambda g, a: g)(x) + 1e5

    assert not jaxcheck.check(f, 1.45).ok


@pytest.mark.parametrize(("logit", "is_ok"), [(-2, True), (25, False)])
def test_a_leaf_of_zeros_has_no_rounding_that_could_make_two_pieces_meet(logit, is_ok):
    def f(x):
        return jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x / 1e-6 + logit), 1e-12)).sum()

    report = jaxcheck.check(f, jnp.zeros(2, jnp.bfloat16))
    assert report.ok == is_ok, report


def nothing(x, dtype):
    """Zero on paper. One term of its slope is rounded to this dtype."""
    half_sine = with_rule(
        lambda x: jnp.sin(2 * x) / 2, lambda g, x: g * jnp.cos(2 * x).astype(dtype).astype(g.dtype)
    )
    return (jnp.sin(x) * jnp.cos(x) - half_sine(x)).sum()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("dtype", "is_ok"), [("float32", True), ("bfloat16", False)])
@pytest.mark.parametrize(
    ("f", "unit"),
    [
        (lambda x, dtype: nothing(x / 1e-6, dtype), 1e-6),
        (lambda x, dtype: 1e8 * nothing(x, dtype), 1),
        (lambda x, dtype: jnp.append(1e-10 * nothing(x, dtype), 1e4 * (x - x)), 1),
        (lambda x, dtype: jnp.append(1e-10 * nothing(x, dtype), jnp.sin(x)), 1),
    ],
    ids=["tiny inputs", "large output", "beside larger terms", "beside a slope"],
)
def test_a_zero_may_lose_a_few_roundings_of_its_own_terms(f, unit, dtype, is_ok):
    report = jaxcheck.check(lambda x: f(x, dtype), unit * array(-0.12, 0.55, 1.3))
    assert (report.verdict == "imprecise") != is_ok, report
    assert not is_ok or report.ok or "another value" in flat(report), report


@pytest.mark.parametrize(("offset", "is_ok"), [(1, True), (1e4, False)])
def test_a_zero_at_a_minimum_may_lose_no_more_than_the_points_beside_it(offset, is_ok):
    checker = jaxcheck.Checker(lambda x: (x[0] + offset - offset - x[1]) ** 2, jnp.ones(2))
    assert [checker(array(0.3, x)).ok for x in (0.3, 0.300001)] == [is_ok, is_ok]


@pytest.mark.parametrize(
    "f", [jnp.var, lambda x: ((x + 1 - (x + 1).mean()) ** 2)[0]], ids=["variance", "one term"]
)
def test_equal_inputs_are_a_minimum_however_their_mean_rounds(f):
    def off_by(slope):
        return jaxcheck.Checker(
            with_rule(lambda x: f(x), lambda g, x: g * (jax.grad(f)(x) + slope)), x
        )

    x = jnp.ones(7)
    sound, faulty = off_by(0), off_by(1e-10)
    for value in (0.3, 0.55, 0.7437, 1.9472, 2.4585):
        assert sound(value * x).ok, sound(value * x)
        assert faulty(value * x).verdict == "wrong"


@pytest.mark.parametrize(("slope", "verdict"), [(0, "pass"), (1e-15, "wrong")])
def test_the_noise_of_the_differences_at_a_minimum_is_not_the_gradients(x64, slope, verdict):
    def f(x):
        y = x / 1000 + 8
        return 1.15 * ((y - y.mean()) ** 2).max()

    op = with_rule(f, lambda g, x: g * (jax.grad(f)(x) + slope))
    assert jaxcheck.check(op, jnp.full(4, -400.0)).verdict == verdict


def test_an_error_that_float64_makes_too_counts_as_native_error(x64):
    op = with_rule(jnp.sin, lambda g, x: g * (jnp.cos(x) + 1e15 * x - 1e15 * x))
    report = jaxcheck.check(op, 1.0)
    assert report.verdict == "imprecise" and report.leaves[0].native_error > 0.01, report


@pytest.mark.parametrize(("offset", "verdict"), [(25.0, "imprecise"), (2.0, "pass")])
def test_a_faint_output_beside_a_callback_is_held_to_the_limit_alone(offset, verdict):
    def f(x):
        return hosted_sine(x), 1e-10 * jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x + offset), 1e-12))

    assert jaxcheck.check(f, array(-0.4)).verdict == verdict


@pytest.mark.parametrize(("dtype", "verdict"), [("float16", "imprecise"), ("float64", "pass")])
def test_a_faint_slope_is_no_zero_though_another_outputs_noise_hides_it(x64, dtype, verdict):
    def f(x):
        y = x + 1e6
        noisy = ((y - y.mean()) * lax.rsqrt(jnp.maximum((y**2).mean() - y.mean() ** 2, 0))).sum()
        return noisy, 1e-10 * jnp.sin((x + 300).astype(dtype)).astype(x.dtype)

    assert jaxcheck.check(f, jnp.array([-0.83, 1.3, -0.4])).verdict == verdict


@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "pass"), ("bfloat16", "imprecise")])
def test_a_tie_that_cancellation_makes_is_no_near_tie(dtype, verdict):
    def f(x):
        return jnp.exp(jax.nn.relu((jnp.exp(x / 1000) - 1) ** 2)).sum()

    report = jaxcheck.check(f, jnp.array([-1.7, -1.7, -0.12], dtype))
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("fault", "fair"), [(0, {"inconclusive", "pass"}), (0.1, {"wrong"})])
def test_noise_that_only_the_float64_run_has_is_not_called_the_users(fault, fair):
    def f(x):
        y = jnp.clip(x**3 + x, 0, 1) + 1e8
        variance = jnp.maximum((y**2).mean() - y.mean() ** 2, 0)
        return ((y - y.mean()) * jax.lax.rsqrt(variance + 1e-6)).sum()

    x = array(0.23, 1.3, 0.7)
    assert np.abs(jax.jit(jax.grad(f))(x)).max() < 1e-3
    report = jaxcheck.check(with_rule(f, lambda g, x: g * (jax.grad(f)(x) + fault)), x)
    # With some compilers the float64 run is right too, by luck.
    assert str(report.verdict) in fair, report


@pytest.mark.parametrize(("error", "is_ok"), [(-1, True), (1, False)])
def test_a_piece_nearby_excuses_an_error_only_on_its_own_side(error, is_ok):
    def backward(g, x):
        # One in bfloat16, which rounds 513 to 512, and zero in wider dtypes.
        lost = 1 - (jax.lax.optimization_barrier(x**0 + 512) - 512)
        return (g * (1 + 0.6 * error * lost)).astype(x.dtype)

    op = with_rule(lambda x: x, backward)
    assert jaxcheck.check(lambda x: jnp.maximum(op(x), 0.996), jnp.bfloat16(1)).ok == is_ok


@pytest.mark.parametrize("offset", [0, 1e8])
def test_holding_does_not_clear_a_wide_gradient_that_is_all_noise(offset):
    def f(x):
        y = x + offset
        variance = jnp.maximum((y**2).mean() - y.mean() ** 2, 0)
        return ((y - y.mean()) * lax.rsqrt(variance + 1e-6)) @ array(1, -2, 0.5)

    checker, true = jaxcheck.Checker(f, jnp.ones(3)), 1e3 * (array(1, -2, 0.5) + 1 / 6)
    for x in np.outer([0.23, 0.55, 1.7], np.ones(3)).astype("float32"):
        is_ok = checker(x).ok
        assert is_ok or offset
        assert not is_ok or np.allclose(jax.jit(jax.grad(f))(x), true, rtol=0.01)


def settled(a):
    def halve(state):
        return state[0] + 1, (state[1] + a) / 2

    def is_far(state):
        return (abs(state[1] - a).max() >= 1e-6 * abs(a).max()) & (state[0] < 40)

    return lax.while_loop(is_far, halve, (0, 0 * a))[1]


@pytest.mark.parametrize("kept", [0, 0.7])
@pytest.mark.parametrize(("offset", "is_ok"), [(0, True), (1e8, False)])
def test_a_branch_that_only_a_solvers_rule_takes_is_no_near_tie(offset, is_ok, kept):
    op = with_rule(settled, lambda g, a: jnp.where(a > 0, g, kept * g))
    x = array(0.4, 0.3, dtype="bfloat16")
    assert jaxcheck.check(lambda x: op(x + offset - offset), x).ok == is_ok


def integrated(rate, tolerance, first):
    def step(state):
        t, y, h = state
        h, k = jnp.minimum(h, 4 - t), jnp.sin(rate * y)
        euler, heun = y + h * k, y + h / 2 * (k + jnp.sin(rate * (y + h * k)))
        error = abs(heun - euler) / (tolerance + tolerance * jnp.maximum(abs(y), abs(heun)))
        return t + h, heun, lax.stop_gradient(h * jnp.clip(0.9 / error.max() ** 0.5, 0.2, 10))

    return lax.while_loop(lambda state: state[0] < 4, step, (0.0, 0 * rate + 0.5, first))[1]


def by_rounding(x, exact, rounded):
    return jnp.where(lax.optimization_barrier(x + 1e8) - 1e8 > 0, exact, rounded)


def test_a_gradient_may_follow_the_frozen_steps_that_rounding_chose():
    def f(x):
        return integrated(x, 0.1, by_rounding(x[0], 1, 0.2)).sum()

    report = jaxcheck.check(f, array(0.4, 1.3), modes=["fwd"], stop_gradient="freeze")
    assert report.ok and "near tie" in flat(report), report


@pytest.mark.parametrize("solve", [settled, lambda x: integrated(x, 1e-5, 1e-3)])
@pytest.mark.parametrize(("kept", "is_ok"), [(1, True), (0.93, False)])
def test_it_may_not_be_further_off_than_their_tolerance_puts_it(solve, kept, is_ok):
    def f(x):
        share = lax.stop_gradient(by_rounding(x, 1, kept) + 0 * x)
        return solve(x * share - lax.stop_gradient(x * (share - 1))).sum()

    assert jaxcheck.check(f, array(0.4, 0.3), modes=["fwd"], stop_gradient="freeze").ok == is_ok


@pytest.mark.parametrize(("logit", "is_ok"), [(-2, True), (18, False)])
def test_a_steep_leaf_does_not_bring_the_pieces_before_a_solver_together(logit, is_ok):
    def f(x, y):
        floored = jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x + logit), 1e-12))
        return (jnp.exp(with_rule(settled, lambda g, a: g)(floored)) + y).sum()

    assert jaxcheck.check(f, array(-0.3), array(-0.4)).ok == is_ok


@pytest.mark.parametrize(("offset", "is_ok"), [(1, True), (1e6, False)])
def test_a_zero_may_not_lose_a_share_of_the_function_to_an_offset(offset, is_ok):
    def f(x):
        squares = (x + offset - (x + offset).mean()) ** 2
        return 1 + squares[0] - squares[1]

    assert jaxcheck.check(f, array(-1.7, -0.4)).ok == is_ok


@pytest.mark.parametrize(("offset", "is_ok"), [(0, True), (1e4, False)])
def test_a_guard_that_only_an_offset_sets_off_is_no_near_tie(offset, is_ok):
    def f(x):
        y = x + offset - offset
        divisor = jnp.where(y == 0, 1, y)
        return jnp.maximum(jnp.where(y == 0, 1, jnp.sin(divisor) / divisor), 0.1)

    assert jaxcheck.check(f, jnp.bfloat16(1.45)).ok == is_ok


@pytest.mark.parametrize("other", [1, 1000])
@pytest.mark.parametrize(("distance", "is_ok"), [(0.004, True), (0.1, False)])
def test_a_large_value_or_coordinate_does_not_bring_a_corner_nearer(distance, is_ok, other):
    def f(x):
        lost = lax.optimization_barrier(x[1] + 64) - 64
        return 100 + jax.nn.relu(x[0] - 1 + lost) + x[0] / 4 + x[2] / other

    assert jaxcheck.check(f, array(1, distance, other, dtype="bfloat16")).ok == is_ok


@pytest.mark.parametrize(("distance", "is_ok"), [(0.004, True), (0.1, False)])
def test_nor_does_one_in_a_model_whose_gradients_are_not_stored(distance, is_ok, monkeypatch):
    def f(x):
        lost = lax.optimization_barrier(x[0, 1] + 64) - 64
        return 100 + jax.nn.relu(x[0, 0] - 1 + lost) + x[0, 0] / 4 + x[0, 2] / 1000

    treat_as_large(monkeypatch, fewest_resident=1000)
    x = jnp.ones((32, 32), "bfloat16").at[0, 1].set(distance).at[0, 2].set(1000)
    assert jaxcheck.check(f, x).ok == is_ok


@pytest.mark.parametrize(("offset", "is_ok"), [(0, True), (1e8, False)])
def test_a_slope_that_is_all_noise_behind_a_callback_is_no_zero(offset, is_ok):
    report = jaxcheck.check(lambda x: 1e-7 * hosted_sine(x + offset) ** 2, -0.83)
    assert report.ok == is_ok, report


def test_a_zero_behind_a_callback_may_be_noise():
    assert jaxcheck.check(lambda x: jax.nn.softmax(hosted_sine(x)).sum(), randn(3)).ok


@pytest.mark.parametrize(("dtype", "is_ok"), [("float32", True), ("bfloat16", False)])
def test_a_cast_that_skips_the_cells_of_a_table_makes_no_near_tie(dtype, is_ok):
    def f(x):
        cell, share = divmod((900 * x).astype(dtype).astype(x.dtype), 1)
        heights = jnp.sin(2.1 * cell), jnp.sin(2.1 * (cell + 1))
        return (heights[0] + share * (heights[1] - heights[0])).sum()

    assert jaxcheck.check(f, array(0.6107, 0.7213, 0.8329, 0.9441)).ok == is_ok


@pytest.mark.parametrize(("lost", "verdict"), [(0.05, "pass"), (0.6, "imprecise")])
@pytest.mark.parametrize("is_large", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_our_own_weights_do_not_shrink_the_limit_by_cancelling(
    is_large, lost, verdict, monkeypatch
):
    if is_large:
        treat_as_large(monkeypatch, 64)

    def backward(g, x):
        is_narrow = 1 - (lax.optimization_barrier(x**0 + 512) - 512)
        return (g * (1 - lost * is_narrow)).astype(x.dtype)

    def f(x, ratio):
        both = jnp.array([1, 0], x.dtype) * with_rule(lambda x: x, backward)(x)
        return both + jnp.array([0, ratio], x.dtype) * x

    # For one of these ratios, the two weighted slopes all but cancel.
    for ratio in 0.75, 0.8, 0.85:
        assert jaxcheck.check(lambda x, r=ratio: f(x, r), jnp.bfloat16(1)).verdict == verdict


def test_a_value_that_cancels_does_not_make_a_function_untraceable():
    def f(x):
        return ((x + 1e4 - (x + 1e4).mean()).sum() * x) @ np.float32([1, -2, 0.5])

    report = jaxcheck.check(f, array(0.7, -0.83, 0.31))
    assert not report.ok and "eagerly" not in flat(report), report


@pytest.mark.parametrize(("factor", "verdict"), [(1e3, "pass"), (1e8, "nonfinite")])
def test_weighting_an_output_down_does_not_hide_its_overflow(factor, verdict):
    def f(x):
        return x.astype("bfloat16"), (x.astype("float16") ** 2).astype(x.dtype).sum() * factor

    report = jaxcheck.check(f, array(1.45, 0.55))
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("term", "verdict"), [(0, "pass"), (1e4, "imprecise")])
def test_a_value_that_cancels_to_the_noise_of_an_offset_cancels(term, verdict):
    def f(x):
        y = x + 1e4
        return (y - y.mean()).sum() + (1 + (term * x - (term - 1) * x - x).sum()) * bool(term)

    x, weight = jnp.bfloat16([-0.12, 0.23, 0.31]), jnp.bfloat16(0.7734)
    assert jaxcheck.check(f, x, cotangent=weight).verdict == verdict
