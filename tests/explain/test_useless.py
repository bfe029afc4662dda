"""Gradients that are right and of no use, and what several wrong leaves have in common."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcheck import check
from jaxcheck._explain import whole_tree
from tests.helpers import flat, library, randn, tap, verdicts

X = randn(6, 4, seed=9)


def two_layers(params):
    return jnp.mean((jnp.tanh(X @ params["first"]) @ params["second"] - 1) ** 2)


@pytest.mark.parametrize(
    "gate", [jax.nn.softmax, lambda w: w / (w + 1e-20)], ids=["softmax", "ratio"]
)
def test_a_leaf_that_cannot_learn_is_named(gate):
    def loss(params):
        weight = gate(jax.nn.sigmoid(X @ params["router"]))
        return jnp.mean((weight * (X @ params["expert"]) - 1) ** 2)

    report = check(loss, {"router": randn(4, 1), "expert": randn(4, 2, seed=1)})
    assert "params/router is zero or only rounding" in flat(report)
    assert "expert is zero" not in flat(report)


def test_a_layer_that_starts_at_zero_and_equal_constants_go_unremarked():
    params = {"first": randn(4, 4), "second": jnp.zeros((4, 4)), "a": jnp.eye(4), "b": jnp.eye(4)}
    report = check(lambda p: two_layers(p) + jnp.sum(p["a"] * p["b"]), params)
    assert not report.leaves[2].analytic.any() and not report.notes


@pytest.mark.parametrize("copy", [lambda w: w, jnp.copy, jnp.transpose], ids=["same", "copy", "T"])
def test_two_leaves_with_the_same_values_are_named(copy):
    w = randn(4, 4)
    report = check(two_layers, {"first": w, "second": copy(w)})
    assert report.ok and "params/first and params/second" in report.notes[0]


def test_a_permutation_and_a_second_argument_are_no_copies():
    w = randn(4, 4)
    assert not check(two_layers, {"first": w, "second": w[::-1]}).notes
    assert not check(lambda q, k: jnp.sum(jnp.tanh(q @ k)), w, w).notes


def probed(returned):
    @jax.custom_vjp
    def probe(x, state):
        return x

    probe.defvjp(lambda x, state: (x, None), lambda _, g: (g, returned(g)))
    return lambda x, state: jnp.sum(jnp.sin(probe(x, state)))


def test_state_that_travels_as_a_gradient_is_not_called_a_faulty_rule():
    report = check(probed(lambda g: jnp.abs(g).max()), X, 1.0)
    assert verdicts(report) == {"x": "pass", "state": "inconclusive"} and not report.culprits
    assert "leave it out with wrt=" in flat(report)


def test_a_linear_gradient_for_an_idle_input_is_still_wrong():
    assert verdicts(check(probed(jnp.sum), X, 1.0))["state"] == "wrong"


def test_a_rule_that_is_not_linear_for_an_input_that_matters_is_still_wrong():
    assert check(lambda x: jnp.sum(jnp.sin(tap(jnp.abs)(x))), X).verdict == "wrong"


@pytest.mark.slow
def test_an_fp8_layer():
    nn = library("flax.linen")
    layer = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    report = check(lambda v: jnp.tanh(layer.apply(v, X)).mean(), layer.init(jax.random.key(0), X))
    assert verdicts(report) == {"v/params/bias": "pass", "v/params/kernel": "pass"}
    assert "Held fixed: _overwrite_with_gradient" in flat(report)


def test_check_says_a_common_factor_once():
    params = {"first": randn(4, 4), "second": randn(4, 4, seed=1)}
    report = check(lambda params: tap(lambda g: 3 * g)(two_layers(params)), params)
    assert report.notes[0] == "Every leaf is 3.000 times the true gradient."
    assert flat(report).count("Every leaf") == report._repr_html_().count("Every leaf") == 1


@pytest.mark.parametrize(
    ("factors", "others", "words"),
    [
        (
            [0.25, 0.25],
            0,
            "Every leaf is 0.2500 times the true gradient, and the axis 'x' has 4 devices.",
        ),
        ([2.01, 1.99], 0, "Every leaf is about 2 times the true gradient."),
        ([-1] * 4, 1, "Each of the 4 wrong leaves is the true gradient with its sign flipped."),
        ([2, 2], 1, ""),
        ([2, 3], 0, ""),
        ([2, np.nan], 0, ""),
        ([1.01, 1.02], 0, ""),
        ([2], 0, ""),
    ],
)
def test_a_common_factor_is_said_only_where_it_holds(factors, others, words):
    assert whole_tree.common_factor(factors, others, {"x": 4}) == words
