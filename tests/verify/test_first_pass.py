"""Many leaves along one direction: nothing may hide among the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._verify.measure import formula
from tests.helpers import randn, scaled, tap, verdicts

X = randn(8, 12)
LAYERS = [randn(12, 12, seed=n) / 3 for n in range(12)]


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """The leaves that the first pass left to be checked alone. The pointer is switched off."""
    leaves, judge = set(), formula.alone

    def spy(problem, leaf):
        leaves.add(problem.program.leaves[leaf].name)
        return judge(problem, leaf)

    monkeypatch.setattr(formula, "alone", spy)
    monkeypatch.setattr(TracedProgram, "rule_free", lambda *args: None)
    return leaves


def loss(layers, rules=None, activation=jnp.tanh, x=X):
    for n, w in enumerate(layers):
        x = x + activation(x @ (rules or {}).get(n, lambda w: w)(w)) / 3
    return jnp.mean(x**2)


def check(f, *args, **options):
    return jaxcheck.check(f, *args, method="directions", **options)


def failing(report):
    return {name: verdict for name, verdict in verdicts(report).items() if verdict != "pass"}


@pytest.mark.slow
def test_a_fault_is_found_by_halving(alone):
    assert (check(loss, LAYERS).verdict, alone) == ("pass", set())
    report = check(loss, LAYERS, kwargs={"rules": {7: tap(lambda g: 1.0001 * g)}})
    assert failing(report) == {"layers/7": "wrong"}
    assert {name for name in alone if "layers" in name} == {"layers/6", "layers/7", "layers/8"}


def test_faults_that_cancel_between_leaves_are_both_found():
    swap = jax.custom_vjp(lambda a, b: (a, b))
    swap.defvjp(lambda a, b: ((a, b), None), lambda _, g: g[::-1])
    report = check(lambda layers: loss([*swap(*layers[:2]), *layers[2:]]), LAYERS[:4])
    assert failing(report) == {"layers/0": "wrong", "layers/1": "wrong"}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("weight", [1e-6, 1e6])
@pytest.mark.parametrize(("factor", "expected"), [(1.0, {}), (1.01, {"other": "wrong"})])
def test_a_leaf_counts_however_faint_or_strong(weight, factor, expected):
    def f(layers, other):
        return loss(layers) + weight * jnp.sum(scaled(jnp.sin, factor)(other))

    assert failing(check(f, LAYERS[:4], randn(20))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu])
def test_resolution_is_a_promise_without_the_pointer(activation, dtype):
    layers = [w.astype(dtype) for w in LAYERS[:4]]

    def f(layers, fault):
        planted = jax.custom_vjp(lambda w, fault: w)
        planted.defvjp(lambda w, fault: (w, fault), lambda e, g: (g.at[3, 5].add(e), None))
        return loss(layers, {2: lambda w: planted(w, fault)}, activation, X.astype(dtype))

    checker = jaxcheck.Checker(f, layers, jnp.zeros((), dtype), wrt=0, method="directions")
    sound = checker(layers, jnp.zeros((), dtype))
    steepest = abs(jax.grad(f)(layers, jnp.zeros((), dtype))[2]).max()
    assert sound.verdict == "pass" and sound.leaves[2].resolution < 1e-4
    assert failing(checker(layers, 3 * sound.leaves[2].resolution * steepest)) == {
        "layers/2": "wrong"
    }


def test_a_looser_tolerance_shows_in_the_resolution():
    assert min(leaf.resolution for leaf in check(loss, LAYERS[:3], rtol=0.01).leaves) > 0.01


def test_kinks_that_the_steps_cross_cost_no_sharpness(alone):
    report = check(loss, LAYERS, kwargs={"activation": jax.nn.relu, "x": randn(2000, 12)})
    assert (report.verdict, alone) == ("pass", set())
    assert max(leaf.resolution for leaf in report.leaves) < 1e-4


def test_a_kink_at_the_point_is_not_held_away():
    report = check(lambda layers, b: loss(layers) + 1e-3 * abs(b).sum(), LAYERS[:4], jnp.zeros(9))
    assert failing(report) == {"b": "nonsmooth"}


def test_a_bisection_is_not_held_flat():
    def root(y):
        low, high = jnp.zeros_like(y), jnp.full_like(y, 4)
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (
                jnp.where(middle**2 < y, middle, low),
                jnp.where(middle**2 < y, high, middle),
            )
        return low

    def f(layers, y):
        return loss(layers) + jnp.sum(y + 0.1 * root(y))

    assert failing(check(f, LAYERS[:3], 1 + abs(randn(6)))) == {"y": "wrong"}


@pytest.mark.parametrize(("slope", "expected"), [(0.0, {}), (1e-8, {"adapters/2/0": "wrong"})])
def test_zero_gradients_are_cleared_together_but_only_true_ones(alone, slope, expected):
    def f(adapters):
        ignored = slope * tap(lambda g: 0 * g)(adapters[2][0]).sum()
        return loss([w + a @ b for w, (a, b) in zip(LAYERS, adapters, strict=False)]) + ignored

    report = check(f, [(randn(12, 2, seed=n), jnp.zeros((2, 12))) for n in range(6)])
    assert failing(report) == expected
    assert bool(alone) == bool(expected)


def test_complex_leaves():
    def f(zs, change):
        return jnp.abs(jnp.sin(zs[0]) @ tap(change)(zs[1]) + zs[2]).sum()

    zs = [randn(4, 4, seed=n) + 1j * randn(4, 4, seed=n + 5) for n in range(3)]
    assert check(f, zs, lambda g: g).verdict == "pass"
    assert failing(check(f, zs, jnp.conj)) == {"zs/1": "wrong"}


def test_small_leaves_keep_their_arrays():
    report = jaxcheck.check(
        lambda w, b: jnp.tanh(randn(64, 300) @ w + b).sum(), randn(300, 300) / 17, randn(300)
    )
    assert [leaf.method for leaf in report.leaves] == ["directions", "coordinates"]
    np.testing.assert_allclose(report.leaves[1].numeric, report.leaves[1].analytic, rtol=1e-6)
