"""A loop is taken for a solver only as far as its limit is the function that was written."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.scipy.special import gammainc

import jaxcheck
from benchmarks.generated.routes import as_large_model
from jaxcheck._jaxpr import replay
from tests.helpers import flat, scaled, with_rule


def settle(a, goes_on):
    """y approaches a by a tenth in each round. The state is a count, a clock and y."""

    def step(state):
        return state[0] + 1, state[1] + 0.125, state[2] + 0.1 * (a - state[2])

    return lax.while_loop(goes_on, step, (0, 0.0, 0.0 * a))[2]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("most", "verdict"), [(5, "wrong"), (500, "pass")])
def test_a_loop_that_runs_out_of_rounds_is_judged_as_written(most, verdict):
    def f(a):
        return settle(a, lambda state: (abs(state[2] - a) > 1e-4) & (state[0] < most))

    assert jaxcheck.check(with_rule(f, lambda g, a: g), 2.0).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(1, "wrong"), (1 - 0.9**9, "pass")])
def test_a_loop_that_stops_at_a_time_is_judged_as_written(slope, verdict):
    def f(x):
        return settle(x[0], lambda state: state[1] < x[1])

    op = with_rule(f, lambda g, x: g * jnp.array([slope, 0]))
    assert jaxcheck.check(op, jnp.array([2.0, 1.06])).verdict == verdict


@pytest.mark.parametrize(("tolerance", "verdict"), [(1e-3, "pass"), (0.2, "imprecise")])
def test_what_a_tolerance_costs_counts_though_the_rule_ignores_the_result(tolerance, verdict):
    op = with_rule(lambda a: settle(a, lambda state: abs(state[2] - a) > tolerance), lambda g, a: g)
    report = jaxcheck.check(op, 2.0)
    assert report.verdict == verdict, report
    assert report.leaves[0].native_error > tolerance / 10
    assert report.ok or "More rounds move f or its slope" in flat(report)


@pytest.mark.parametrize(("tolerance", "verdict"), [(1e-3, "pass"), (0.2, "imprecise")])
def test_it_counts_in_tiny_units_too(tolerance, verdict):
    op = with_rule(lambda a: settle(a, lambda state: abs(state[2] - a) > tolerance), lambda g, a: g)
    assert jaxcheck.check(lambda x: op(x * 2.0**24), 2.0**-23).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(1 - 0.9**9, "nonsmooth"), (0.5, "wrong")])
def test_a_kink_elsewhere_does_not_make_a_solver_of_a_loop_that_waits_for_an_event(slope, verdict):
    op = with_rule(lambda a: settle(a, lambda state: state[2] < 1.2), lambda g, a: slope * g)
    assert jaxcheck.check(lambda a: op(a) + jnp.abs(a - 2), 2.0).verdict == verdict


@pytest.mark.parametrize(("factor", "is_ok"), [(1, True), (2, False)])
def test_a_kink_within_a_rounding_excuses_only_a_rule_that_is_right_beyond_it(factor, is_ok):
    op = with_rule(
        lambda a: settle(a, lambda state: abs(state[2]) < 0.25),
        lambda g, a: factor * (1 - 0.9**10) * g,
    )
    # In bfloat16 the point equals the bound, though without rounding it lies below.
    report = jaxcheck.check(lambda x: op(jnp.clip(x, -0.4, 0.3).max()), jnp.bfloat16([-0.4, -0.4]))
    assert report.ok == is_ok, report


@pytest.mark.parametrize(("tolerance", "verdict"), [(1e-3, "pass"), (0.05, "imprecise")])
def test_noise_beside_a_solver_is_not_taken_for_its_drift(x64, tolerance, verdict):
    op = with_rule(lambda a: settle(a, lambda state: abs(state[2] - a) > tolerance), lambda g, a: g)

    def f(a):
        return op(a) + 0.1 * jnp.log(1 - jax.nn.sigmoid(a + 25))

    assert jaxcheck.check(f, 0.7).verdict == verdict


def count_to(last):
    return lax.while_loop(lambda n: n < last, lambda n: n + 1, 0)


def on_two_devices(f):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    return lambda x: mapped(jnp.stack([x, 2 * x]))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        lambda f: lambda x: lax.scan(lambda y, _: (f(y), None), x, length=2)[0],
        lambda f: lambda x: lax.cond(x > 0, f, jnp.cos, x),
        on_two_devices,
    ],
    ids=["bare", "scan", "cond", "shard_map"],
)
def test_our_limit_on_rounds_cannot_hide_the_branch_that_a_loop_chooses(around):
    faulty = with_rule(jnp.sin, lambda g, x: 1.005 * g * jnp.cos(x))

    def f(last):
        return around(lambda x: jnp.where(count_to(last) == last, faulty(x), jnp.sin(x)))

    report = jaxcheck.check(f(2**20 + 10), 0.5)
    assert report.verdict == "inconclusive" and "over 1,048,576 rounds" in flat(report), report
    assert not report.culprits
    assert jaxcheck.check(f(10), 0.5).verdict == "wrong"


def test_our_limit_on_rounds_is_seen_inside_the_test_of_another_loop():
    def f(x, last=2**20 + 10):
        rounds = lax.while_loop(lambda n: n + count_to(last) < last + 1, lambda n: n + 1, 0)
        return jnp.where(rounds == 1, scaled(jnp.sin, 1.005)(x), jnp.sin(x))

    assert jaxcheck.check(f, 0.5).verdict == "inconclusive"


def test_our_limit_on_rounds_is_told_from_a_nan_at_each_point():
    def f(x):
        return jnp.log(x) * count_to(jnp.where(x > 1, 2**20 + 10, 3))

    verdicts = jaxcheck.sweep(f, jnp.array([0.5, 2.0, -1.0])).verdicts
    assert list(verdicts) == ["pass", "inconclusive", "nonfinite"]


def test_our_limit_on_a_gamma_series_is_not_blamed_on_the_compiler():
    report = jaxcheck.check(lambda x: gammainc(2e12, x), 4e12)
    assert report.verdict == "inconclusive" and not report.culprits, report


@pytest.mark.parametrize(("slope", "verdict"), [(1 - 0.9**5, "pass"), (1, "wrong")])
def test_a_loop_that_is_cut_off_does_not_keep_a_solver_beside_it_from_running_on(slope, verdict):
    def converging(a):
        return lax.while_loop(lambda y: abs(y - a) > 1e-3, lambda y: (y + a) / 2, 0 * a)

    def cut_off(a):
        return settle(a, lambda state: (abs(state[2] - a) > 1e-3) & (state[0] < 5))

    first, second = (
        with_rule(cut_off, lambda g, a: slope * g),
        with_rule(converging, lambda g, a: g),
    )
    assert jaxcheck.check(lambda a: first(a) + second(a), 2.0).verdict == verdict


@pytest.mark.parametrize(
    ("waited", "solved", "verdict"), [(1, 1, "pass"), (0.9, 1, "wrong"), (1, 1.01, "wrong")]
)
@pytest.mark.parametrize("join", [jnp.add, lambda y, z: (1e-4 * y, z)], ids=["sum", "faint"])
def test_nor_does_a_loop_that_waits_for_an_event(join, waited, solved, verdict):
    event = with_rule(
        lambda a: settle(a, lambda state: state[2] < 0.3), lambda g, a: waited * 0.19 * g
    )
    solver = with_rule(
        lambda a: settle(a, lambda state: abs(state[2] - a) > 1e-3), lambda g, a: solved * g
    )
    assert jaxcheck.check(lambda a: join(5 * event(a), solver(a)), 2.0).verdict == verdict


@pytest.mark.parametrize(
    ("cut", "solved", "verdict"), [(1, 1, "pass"), (1.001, 1, "wrong"), (1, 1.001, "wrong")]
)
def test_one_loop_may_be_cut_off_in_one_call_and_solve_in_another(cut, solved, verdict):
    def at_most(rounds):
        return lambda a: settle(a, lambda state: (abs(state[2] - a) > 1e-3) & (state[0] < rounds))

    first = with_rule(at_most(5), lambda g, a: cut * (1 - 0.9**5) * g)
    second = with_rule(at_most(1000), lambda g, a: solved * g)
    assert jaxcheck.check(lambda a: first(a) + second(a), 2.0).verdict == verdict


@pytest.mark.parametrize(("tolerance", "is_ok"), [(1e-3, True), (0.1, False)])
def test_a_large_constant_in_the_value_does_not_hide_a_loose_tolerance(tolerance, is_ok):
    def f(a):
        return settle(a, lambda state: abs(state[2] - a) > tolerance)

    op = with_rule(f, lambda g, a: g)
    assert jaxcheck.check(lambda a: op(a) + 1e4, 2.0).ok == is_ok


@pytest.mark.parametrize(
    "check", [jaxcheck.check, pytest.param(as_large_model, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("most", "verdict"), [(36, "wrong"), (80, "pass")])
def test_a_steep_element_does_not_hide_one_whose_loop_runs_out_of_rounds(most, verdict, check):
    def f(a):
        return settle(a, lambda state: (abs(state[2] - a) > 1e-9) & (state[0] < most))

    op = with_rule(f, lambda g, a: g)
    assert check(lambda x: op(x[0]) + 8 * x[1], jnp.ones(2)).verdict == verdict


@pytest.mark.parametrize(("tolerance", "verdict"), [(1e-4, "nonsmooth"), (0.1, "imprecise")])
def test_a_tie_after_a_solver_is_not_taken_for_the_cost_of_its_tolerance(tolerance, verdict):
    def solve(a):
        return settle(a, lambda state: abs(state[2] - a).max() > tolerance)

    op = with_rule(solve, lambda g, a: g)
    first = with_rule(lambda y: y.max(), lambda g, y: g * (jnp.arange(3) == y.argmax()))
    assert jaxcheck.check(lambda a: first(op(a)), jnp.full(3, 2.0)).verdict == verdict


def test_our_loops_test_each_state_once_since_two_tests_may_disagree_and_never_end():
    seen = []

    def is_small(x):
        seen.append(x.tolist())
        return x < 4

    def goes_on(x):
        flag = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(is_small, flag, x, vmap_method="expand_dims")

    doubled = jax.vmap(lambda x: replay.while_loop(goes_on, lambda y: 2 * y, x))
    assert doubled(jnp.array([1.0, 1.5])).tolist() == [4, 6]
    assert seen == [[1, 1.5], [2, 3], [4, 6]]
