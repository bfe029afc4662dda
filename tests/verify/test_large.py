"""Models large enough to run one perturbation at a time."""

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from jaxcheck._evaluate import traced
from jaxcheck._verify import plan
from tests.helpers import distorted, randn, scaled, treat_as_large, verdicts

X = randn(4, 40)
LAYERS = [(randn(40, 40, seed=n) / 6, randn(40, seed=n) / 9) for n in range(5)]
# Five steps along one direction and one along another, each up and down.
FIRST_PASS = 12


@pytest.fixture(autouse=True)
def evaluations(monkeypatch):
    """Treats every model as large and costly, and counts its evaluations."""
    treat_as_large(monkeypatch, fewest_resident=100)
    monkeypatch.setattr(plan, "DIRECTION_SECONDS", 0)
    monkeypatch.setattr(plan, "ALL_SEQUENCES_SECONDS", 0)
    monkeypatch.setattr(plan, "SEARCH_SECONDS", 1e-9)
    counts = []
    monkeypatch.setattr("jaxcheck._evaluate.progress.advance", counts.append)
    return counts


def loss(layers, activation=jnp.tanh, at_third=lambda x, w: (x, w)):
    x = X
    for n, (w, b) in enumerate(layers):
        x, w = at_third(x, w) if n == 2 else (x, w)
        x = activation(x @ w + b)
    return jnp.mean(x**2)


def wrong_leaves(report):
    return [name for name, verdict in verdicts(report).items() if verdict != "pass"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu])
@pytest.mark.parametrize("depth", [1, 5])
def test_the_evaluations_do_not_grow_with_the_leaves(evaluations, activation, depth):
    report = jaxcheck.check(loss, LAYERS[:depth], kwargs={"activation": activation})
    assert report.verdict == "pass"
    assert max(leaf.resolution for leaf in report.leaves) < 1e-4
    assert sum(evaluations) == FIRST_PASS


@pytest.mark.slow
def test_one_wrong_element_is_named():
    mark = distorted(lambda w: w, lambda gradient, w: gradient.at[31, 7].multiply(1.01))
    report = jaxcheck.check(loss, LAYERS, kwargs={"at_third": lambda x, w: (x, mark(w))})
    assert wrong_leaves(report) == ["layers/2/0"]
    assert report.leaves[4].worst[0].index == (31, 7)
    assert "only in 1 element" in report.leaves[4].explanation


def test_many_wrong_leaves_cost_one_evaluation_each(evaluations):
    mark = scaled(lambda x: x, 1.001)
    report = jaxcheck.check(loss, LAYERS, kwargs={"at_third": lambda x, w: (mark(x), w)})
    assert wrong_leaves(report) == ["layers/0/0", "layers/0/1", "layers/1/0", "layers/1/1"]
    assert all("1.0010 times" in leaf.explanation and leaf.worst for leaf in report.leaves[:4])
    # The model, and then the rule alone: each has a first pass, and each wrong leaf one step.
    assert sum(evaluations) == 2 * FIRST_PASS + 4 + 1


@pytest.mark.slow
def test_without_a_pointer_wrong_leaves_do_not_each_get_a_search(monkeypatch):
    monkeypatch.setattr(traced.TracedProgram, "rule_free", lambda *args: None)
    mark = scaled(lambda x: x, 1.001)
    report = jaxcheck.check(loss, LAYERS, kwargs={"at_third": lambda x, w: (mark(x), w)})
    assert wrong_leaves(report) == ["layers/0/0", "layers/0/1", "layers/1/0", "layers/1/1"]
    assert all("1.0010 times" in leaf.explanation for leaf in report.leaves[:4])
    assert [bool(leaf.worst) for leaf in report.leaves[:4]] == [True, False, False, False]


@pytest.mark.slow
def test_a_single_step_passes_no_zero_or_faint_gradient():
    def total(x):
        return x.sum()

    def f(layers, ignored, faint):
        return loss(layers) + scaled(total, 0.0)(ignored) + 1e-7 * scaled(total, 1.1)(faint)

    report = jaxcheck.check(f, LAYERS, randn(9), randn(9))
    assert wrong_leaves(report) == ["ignored", "faint"]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("mode", "verdict"), [("report", "stopped"), ("freeze", "pass")])
def test_stop_gradient(mode, verdict):
    kwargs = {"at_third": lambda x, w: (x * jax.lax.stop_gradient(x), w)}
    assert jaxcheck.check(loss, LAYERS, kwargs=kwargs, stop_gradient=mode).verdict == verdict


def test_several_devices():
    mark = distorted(lambda w: w, lambda gradient, w: gradient.at[3, 9].multiply(-1))
    kwargs = {"at_third": lambda x, w: (x, mark(w))}
    report = jaxcheck.check(loss, LAYERS, kwargs=kwargs, device=jax.devices("cpu"))
    assert (report.notes, report.leaves[4].worst[0].index) == ((), (3, 9))


def test_a_sweep_takes_its_points_in_turn():
    result = jaxcheck.sweep(lambda x, layers: x * loss(layers), randn(2), LAYERS, in_axes=(0, None))
    assert result.verdicts == ("pass", "pass")
    assert "fills the device" in result.notes[0]


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.001, "wrong")])
def test_a_faint_leaf_takes_one_longer_step_and_no_sequences(evaluations, factor, verdict):
    def f(x):
        return 1 + 1e-5 * jnp.sum(scaled(jnp.sin, factor)(x))

    assert jaxcheck.check(f, randn(30), method="coordinates").verdict == verdict
    assert verdict == "wrong" or sum(evaluations) == 2 * 2 * 30
