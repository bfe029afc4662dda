"""Implicit rules: the sound one that a solver's error would accuse, and a wrong one beside it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
from jax import lax
from jax.experimental.ode import odeint

import jaxcheck
from jaxcheck._numerics.draws import Purpose, random_weights
from tests.helpers import array, flat, library, line_of, randn, tap, verdicts, with_rule

# The map contracts slowly at the first element, so a loose tolerance costs about 2% there.
P = array(0.02, 0.1)


def step(x, p):
    return jnp.tanh(0.9 * x + p)


def iterate(p, tolerance):
    def advance(state):
        return step(state[0], p), state[0]

    def is_moving(state):
        return jnp.abs(state[0] - state[1]).max() > tolerance

    return lax.while_loop(is_moving, advance, (0 * p, 0 * p + 1))[0]


def exactly(g, x):
    return g * (1 - x**2) / (1 - 0.9 * (1 - x**2))


def settling(tolerance, factor=1.0, adjoint=exactly):
    @jax.custom_vjp
    def settle(p):
        return iterate(p, tolerance)

    settle.defvjp(lambda p: (iterate(p, tolerance),) * 2, lambda x, g: (factor * adjoint(g, x),))
    return lambda p: (settle(p) ** 2).sum()


def test_a_loose_tolerance_is_native_error_and_the_loop_is_its_culprit():
    report = jaxcheck.check(settling(1e-3), P)
    assert report.verdict == "imprecise", report
    loose, tight = (jax.grad(settling(tolerance))(P) for tolerance in (1e-3, 1e-7))
    cost = np.linalg.norm(loose - tight) / np.linalg.norm(tight)
    assert report.leaves[0].native_error == pytest.approx(cost, rel=0.02)
    (culprit,) = report.culprits
    assert (culprit.name, culprit.line) == ("while_loop in settle", line_of(iterate, "while_loop"))
    assert jaxcheck.check(settling(1e-3), P, native_rtol=0.03).verdict == "pass"


@pytest.mark.sampled(1)
@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_a_rule_two_percent_off_is_wrong_though_the_tolerance_costs_as_much(factor):
    report = jaxcheck.check(settling(1e-3, factor), P)
    assert report.verdict == "wrong" and report.culprits[0].name == "settle", report
    assert re.search(f"{factor}0+ times the true gradient", flat(report))


@pytest.mark.parametrize(
    ("start", "tolerance", "factor"),
    [(3e-9, 5e-5, x) for x in (1, 0.998, 0.9995, 1.002)]
    + [(3e-12, 1e-11, x) for x in (1 - 2.5e-6, 1 + 1.3e-6)],
)
def test_an_element_that_starts_at_its_solution(x64, start, tolerance, factor):
    def solve(x):
        def is_moving(y):
            return abs(x + jnp.tanh(y) / 2 - y).max() > tolerance

        return lax.while_loop(is_moving, lambda y: x + jnp.tanh(y) / 2, 0 * x)

    op = with_rule(solve, lambda g, x: factor * g / (1 - (1 - jnp.tanh(solve(x)) ** 2) / 2))
    report = jaxcheck.check(lambda x: op(x)[0], array(start, 0.55, dtype="float64"))
    assert report.verdict == ("pass" if factor == 1 else "wrong"), report


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "imprecise"), (1.02, "wrong")])
def test_a_vmapped_solver_and_a_sweep_agree_with_one_solve(factor, verdict):
    f, batch = settling(1e-3, factor), jnp.stack([P, 1.1 * P])
    assert jaxcheck.check(lambda ps: jax.vmap(f)(ps).sum(), batch).verdict == verdict
    assert set(jaxcheck.sweep(f, batch).verdicts) == {verdict}


def test_a_solver_excuses_nothing_in_another_leaf():
    f, off = settling(1e-3), tap(lambda g: 1.001 * g)
    report = jaxcheck.check(lambda p, w: f(p) + jnp.sin(off(w)).sum(), P, P)
    assert verdicts(report) == {"p": "imprecise", "w": "wrong"}


def test_each_leafs_own_loop_is_named():
    def halting(p):
        return lax.while_loop(lambda x: abs(step(x, p) - x).max() > 1e-3, lambda x: step(x, p), p)

    first, second = settling(1e-3), with_rule(halting, lambda g, p: exactly(g, halting(p)))
    report = jaxcheck.check(lambda p, q: first(p) + (second(q) ** 2).sum(), P, P)
    assert {x.name for x in report.culprits} == {"while_loop in settle", "while_loop in halting"}


def capped(most):
    def adjoint(g, x):
        def goes_on(state):
            return (jnp.abs(state[0] - state[1]).max() > 1e-6) & (state[2] < most)

        def advance(state):
            return g + 0.9 * (1 - x**2) * state[0], state[0], state[2] + 1

        return (1 - x**2) * lax.while_loop(goes_on, advance, (g, 0 * g, 0))[0]

    return adjoint


def counted(rounds):
    def adjoint(g, x):
        return (1 - x**2) * lax.fori_loop(0, rounds, lambda _, u: g + 0.9 * (1 - x**2) * u, g)

    return adjoint


@pytest.mark.parametrize("adjoint", [capped, counted])
def test_an_adjoint_solve_that_did_not_converge(adjoint):
    report = jaxcheck.check(settling(1e-7, adjoint=adjoint(5)), P)
    assert report.verdict == "wrong" and "did not converge" in flat(report), report
    assert jaxcheck.check(settling(1e-7, adjoint=adjoint(300)), P).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("adjoint", [capped, counted])
def test_a_fault_that_more_rounds_do_not_mend_is_not_laid_to_them(adjoint):
    report = jaxcheck.check(settling(1e-7, 1.2, adjoint(5)), P)
    assert report.verdict == "wrong" and "did not converge" not in flat(report), report


def test_a_loop_that_misses_its_last_block_is_no_solver():
    def backward(g, x):
        return lax.fori_loop(0, 3, lambda n, total: total.at[n].set(g[n] * jnp.cos(x[n])), 0 * x)

    report = jaxcheck.check(with_rule(jnp.sin, backward), randn(4))
    assert report.verdict == "wrong" and "converge" not in flat(report), report


@pytest.mark.parametrize(("slope", "verdict"), [(1 / 8, "pass"), (0.0, "wrong")])
def test_a_loop_that_only_halves_has_no_solution_to_reach(slope, verdict):
    def halve(x):
        return lax.while_loop(lambda y: y > 1, lambda y: y / 2, x)

    assert jaxcheck.check(with_rule(halve, lambda g, x: g * slope), 5.0).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "wrong")])
def test_a_bisection(factor, verdict):
    def root(p):
        def halve(ends):
            middle = sum(ends) / 2
            is_low = middle**3 + middle < p
            return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

        return lax.while_loop(lambda ends: ends[1] - ends[0] > 1e-4, halve, (0 * p, 0 * p + 3))[0]

    op = with_rule(root, lambda g, p: factor * g / (3 * root(p) ** 2 + 1))
    assert jaxcheck.check(op, 2.7).verdict == verdict


@pytest.mark.slow
def test_a_stopped_solution_costs_nothing_only_where_it_is_optimal():
    def energy(x, p):  # Its minimum is the fixed point.
        return (x * jnp.arctanh(x) + jnp.log1p(-(x**2)) / 2 - 0.45 * x**2 - p * x).sum()

    def solution(p):
        return lax.stop_gradient(iterate(lax.stop_gradient(p), 1e-3))

    assert jaxcheck.check(lambda p: energy(solution(p), p), P, native_rtol=0.05).verdict == "pass"
    assert jaxcheck.check(lambda p: energy(solution(p), 2 * p), P).verdict == "stopped"


def system():
    root = np.asarray(randn(12, 12), float)
    return root @ root.T / 12 + np.eye(12), randn(12, seed=1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "wrong")])
def test_conjugate_gradients_in_jax(factor, verdict):
    (a, b), off = system(), tap(lambda g: factor * g)

    def f(b):
        return (jax.scipy.sparse.linalg.cg(jnp.asarray(a), off(b), tol=1e-3)[0] ** 2).sum()

    assert jaxcheck.check(f, b).verdict == verdict


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("tolerance", "factor", "verdict"),
    [(1e-5, 1, "pass"), (1e-5, 1.02, "wrong"), (1e-3, 1, "pass"), (1e-3, 1.02, "inconclusive")],
)
def test_conjugate_gradients_behind_a_callback(x64, tolerance, factor, verdict):
    a, b = system()

    def solve(b):
        def on_host(b):
            return scipy.sparse.linalg.cg(a, np.asarray(b), rtol=tolerance)[0]

        return jax.pure_callback(on_host, b, b, vmap_method="sequential")

    op = with_rule(solve, lambda g, b: factor * solve(g))
    report = jaxcheck.check(lambda b: (op(b) ** 2).sum(), b.astype("float64"))
    assert report.verdict == verdict, report
    assert verdict != "inconclusive" or "the solver in its callback" in flat(report)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "allowed"), [(1, ("pass", "imprecise")), (1.02, ("wrong",))])
def test_a_continuous_adjoint(factor, allowed):
    def f(rate):
        times, rate = array(0, 3), tap(lambda g: factor * g)(rate)
        return odeint(lambda y, t, k: -k * jnp.sin(y), 1.0, times, rate, rtol=1e-3, atol=1e-3)[-1]

    report = jaxcheck.check(f, 0.7)
    assert report.verdict in allowed, report
    assert [x.name for x in report.culprits if x.kind == "rule"] == ["tapped"] * (factor != 1)


@pytest.mark.slow
def test_an_adjoint_whose_error_cannot_be_measured_is_inconclusive():
    diffrax = library("diffrax")

    def f(rate):
        term = diffrax.ODETerm(lambda t, y, k: -k * jnp.sin(y))
        adjoint = diffrax.BacksolveAdjoint()
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, 1.0, rate, adjoint=adjoint).ys

    report = jaxcheck.check(f, array(0.7)[0])
    assert report.verdict == "inconclusive" and "could not be measured" in flat(report), report


@pytest.mark.slow
def test_a_solver_s_jump_is_neither_noise_nor_a_tie_in_its_sort(x64):
    diffrax, optimistix = library("diffrax"), library("optimistix")
    control = diffrax.ClipStepSizeController(diffrax.PIDController(1e-6, 1e-6), jump_ts=[0.75])

    # The state rises at rate 1 until the switch, so the slope is 1. Autodiff gives 0.
    def f(switch):
        term = diffrax.ODETerm(lambda t, y, _: jnp.where(t < switch, 1.0, 0.0))

        def solve(start, y, event=None):
            options = {"stepsize_controller": control, "event": event}
            return diffrax.diffeqsolve(term, diffrax.Heun(), start, 2.0, None, y, **options)

        event = diffrax.Event(lambda t, y, args, **_: switch - t, optimistix.Newton(1e-8, 1e-8))
        before = solve(0.0, 0.0, event)
        return solve(before.ts[-1], before.ys[-1]).ys[-1]

    assert jaxcheck.check(f, jnp.float64(0.75)).verdict == "wrong"


@pytest.mark.slow
def test_blame_through_lineax():
    lineax, (a, b), off = library("lineax"), system(), tap(lambda g: 1.02 * g)
    operator = lineax.MatrixLinearOperator(jnp.asarray(a), lineax.positive_semidefinite_tag)
    report = jaxcheck.check(
        lambda b: lineax.linear_solve(operator, off(b), lineax.CG(1e-3, 1e-3)).value, b
    )
    assert [x.name for x in report.culprits] == ["tapped"], report


@pytest.mark.slow
def test_blame_through_optimistix():
    optimistix, off = library("optimistix"), tap(lambda g: 1.02 * g)
    solver = optimistix.Bisection(1e-4, 1e-4)

    def f(p):
        ends = {"lower": 0.0, "upper": 3.0}
        return optimistix.root_find(lambda y, p: y**3 + y - p, solver, 1.0, p, options=ends).value

    report = jaxcheck.check(lambda p: f(off(p)), array(2.7)[0])
    assert [x.name for x in report.culprits] == ["tapped"], report


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "wrong")])
def test_a_solver_behind_a_faint_output_is_run_on_too(factor, verdict):
    def backward(g, p):
        slope = 1 - iterate(p, 1e-4) ** 2
        return factor * g * slope / (1 - 0.9 * slope)

    solve = with_rule(lambda p: iterate(p, 1e-4), backward)
    report = jaxcheck.check(lambda p, y: jnp.stack([1e-10 * solve(p), jnp.sin(y)]), 0.5, 0.7)
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.05, "wrong")])
def test_a_tolerance_is_not_measured_on_a_slope_that_our_weights_cancel(factor, verdict):
    def backward(g, p):
        slope = 1 - iterate(p, 3e-4) ** 2
        return factor * g * slope / (1 - 0.9 * slope)

    solve, p = with_rule(lambda p: iterate(p, 3e-4), backward), 0.1
    # These are the weights of two outputs under seed 0, and this line all but cancels the slope.
    first, second = random_weights(np.random.default_rng([0, Purpose.COTANGENT]), 2)
    slope = -0.999 * first / second * jax.grad(solve)(p) / factor
    report = jaxcheck.check(lambda p: jnp.stack([solve(p), slope * p]), p, seed=0)
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("threshold", "is_ok"), [(0.75, False), (1.05, True)])
def test_a_gradient_and_a_slope_on_either_side_of_the_converged_ones(threshold, is_ok):
    """At 0.75, each is within bfloat16's limit of the converged slope, but not of the other."""

    @jax.custom_jvp
    def relaxed(x):
        def advance(y):
            return y + (x + jnp.tanh(y) / 2 - y) / 4

        return jax.lax.while_loop(lambda y: y < threshold, advance, jnp.zeros_like(x))

    relaxed.defjvps(lambda tangent, y, x: tangent / (1 - (1 - jnp.tanh(y) ** 2) / 2))
    assert jaxcheck.check(relaxed, jnp.bfloat16(0.7)).ok == is_ok


@pytest.mark.parametrize(("tolerance", "verdict"), [(1e-5, "pass"), (0.05, "imprecise")])
def test_a_loose_tolerance_counts_in_a_faint_output_of_a_shared_leaf(tolerance, verdict):
    def backward(g, p):
        slope = 1 - iterate(p, tolerance) ** 2
        return g * slope / (1 - 0.9 * slope)

    solve = with_rule(lambda p: iterate(p, tolerance), backward)
    report = jaxcheck.check(lambda p: jnp.stack([1e-8 * solve(p), p + 1e3]), 0.2)
    assert report.verdict == verdict, report
