"""`compare` says where two implementations part, and takes a reference in NumPy."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcheck import UsageError, compare
from jaxcheck._jaxpr.sketching import Sketching
from jaxcheck._numerics import sketches
from tests.helpers import flat, line_of, randn, scaled, verdicts, wave

SLIPS = {"epsilon": "jnp.sqrt", "activation": "jax.nn.silu", "residual": "return x + "}


def weights(dtype="float32"):
    layers = {"up": randn(3, 6, 10, scale=0.4), "down": randn(3, 10, 6, seed=1, scale=0.3)}
    return jax.tree.map(lambda x: x.astype(dtype), (layers, randn(5, 6, seed=2)))


def scanned(slip="", first=0):
    def block(x, layer):
        weight, number = layer
        is_on = {name: (number >= first) * (name == slip) for name in SLIPS}
        h = x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5 + is_on["epsilon"] / 4)
        h = h @ weight["up"]
        h = jax.nn.silu(h * (1 + is_on["activation"] / 4))
        return x + (1 - is_on["residual"] / 4) * (h @ weight["down"]), None

    return lambda layers, x: jax.lax.scan(block, x, (layers, jnp.arange(3)))[0]


def looped(layers, x):
    for up, down in zip(layers["up"], layers["down"], strict=True):
        h = x.T * jax.lax.rsqrt((x.T**2).sum(0) / 6 + 1e-5)
        h = up.T @ h
        h = h / (1 + jnp.exp(-h))
        x = jnp.einsum("hd,ht->td", down, h) + x
    return x


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("slip", "dtype"),
    [*((slip, "float32") for slip in SLIPS), ("activation", "bfloat16"), ("epsilon", "bfloat16")],
)
def test_the_line_and_the_round_are_named(slip, dtype):
    culprit = compare(scanned(slip, first=1), looped, *weights(dtype)).culprits[0]
    assert (culprit.kind, culprit.line) == ("divergence", line_of(scanned, SLIPS[slip]))
    assert (
        "in round 2 of 3" in culprit.explanation and "In the reference, see" in culprit.explanation
    )


def test_a_python_loop_has_rounds_too():
    culprit = compare(looped, scanned("activation", first=2), *weights()).culprits[0]
    assert culprit.line == line_of(looped, "jnp.exp") and "round 3 of 3" in culprit.explanation


def test_a_place_that_can_only_be_bounded_has_both_ends():
    def expanded(x):
        squares = x * x
        total = squares + 2.02 * x + 1
        return jnp.sin(total)

    explanation = (
        compare(expanded, lambda x: jnp.sin((x + 1) ** 2), randn(20)).culprits[0].explanation
    )
    assert all(f".py:{line_of(expanded, x)}" in explanation for x in ("squares =", "total ="))


def test_the_same_values_in_another_order():
    def heads(x):
        y = jnp.tanh(x)
        return y.reshape(3, 4)

    culprit = compare(heads, lambda x: jnp.tanh(x).T, randn(4, 3)).culprits[0]
    assert culprit.line == line_of(heads, "reshape") and "another order" in culprit.explanation


def test_a_last_step_that_is_missing():
    report = compare(jnp.sin, lambda x: jnp.sin(x) + 1, randn(6))
    assert "goes on from it" in report.culprits[0].explanation


def test_where_the_values_agree_the_backward_pass_is_searched():
    def model(activation):
        def f(x):
            h = jnp.exp(x)
            h = activation(h)
            return jnp.tanh(h)

        return f

    report = compare(model(scaled(wave, 1.1)), model(wave), randn(12))
    assert [x.kind for x in report.culprits] == ["rule", "divergence"]
    # Newer versions of JAX keep the line inside the rule.
    lines = line_of(model, "activation(h)"), line_of(scaled, "factor * gradient")
    assert report.culprits[1].line in lines
    assert "the gradient of x" in report.culprits[1].explanation


def test_the_values_that_are_held_do_not_grow_with_depth():
    def most_alive(depth):
        def f(x):
            for _ in range(depth):
                x = jnp.sin(x) + x
            return x

        counts = []

        def count(array):
            counts.append(sum(x.shape == (7, 11) for x in jax.live_arrays()))
            return sketches.sketch(array)

        jaxpr = jax.make_jaxpr(f)(x := randn(7, 11))
        gc.collect()
        with jax.enable_x64(True):
            Sketching(jaxpr, [x], [0], count)
        return max(counts)

    assert most_alive(40) == most_alive(4)


def test_a_sketch_ignores_layout_and_repetition_but_not_one_element():
    x = np.asarray(randn(6, 8), float)
    others = [x.T, np.tile(x, (3, 1)), -x, np.where(x == x[2, 3], x + 1e-6, x)]
    gaps = sketches.distance(sketches.sketch(x), np.array(list(map(sketches.sketch, others))))
    assert list(gaps < 1e-14) == [True, True, False, False]


def test_points():
    def clipped(x):
        return jnp.minimum(x, 1.1) ** 2

    assert compare(clipped, jnp.square, jnp.ones(2))
    report = compare(clipped, jnp.square, jnp.ones(2), points=20)
    assert report.verdict == "wrong" and "one near it fails" in report.notes[0]
    report = compare(jnp.log, lambda x: 2 * jnp.log(jnp.sqrt(x)), jnp.array([1e-3, 1.0]), points=5)
    assert report.ok and "Checked 5 points" in report.notes[0]


def in_numpy(x, ids):
    return np.sin(np.asarray(x) / 3)[ids]


@pytest.mark.sampled(1)
def test_a_reference_in_numpy(dtype):
    x, ids = randn(5, dtype=dtype), jnp.array([4, 0, 0])
    report = compare(lambda x, ids: jnp.sin(x * (1 / 3))[ids], in_numpy, x, ids)
    assert verdicts(report) == {"x": "pass", "output": "pass"}
    report = compare(lambda x, ids: scaled(wave, 1.05)(x / 3)[ids], in_numpy, x, ids)
    assert verdicts(report) == {"x": "wrong", "output": "pass"} and "f is off" in flat(report)


def test_another_function_than_numpys():
    report = compare(lambda x, ids: jnp.sin(x / 2)[ids], in_numpy, randn(5), jnp.arange(5))
    assert verdicts(report) == {"x": "wrong", "output": "wrong"}
    assert "the functions differ" in flat(report)


def test_without_floats_only_values_are_compared():
    table, ids = randn(5, 4), jnp.array([3, 1])
    assert verdicts(compare(lambda ids: table[ids], lambda ids: table.T[:, ids].T, ids)) == {
        "output": "pass"
    }
    report = compare(lambda ids: jnp.tanh(2 * table[ids]), lambda ids: jnp.tanh(table[ids]), ids)
    assert report.verdict == "wrong" and report.culprits[0].name == "mul"


@pytest.mark.parametrize(("third", "verdict"), [(1 / 3, "pass"), (0.35, "wrong")])
def test_without_floats_a_rounded_constant_is_no_difference(third, verdict):
    table, ids = randn(5, 4, dtype="bfloat16"), jnp.array([3, 1])
    assert (
        compare(lambda ids: table[ids] * third, lambda ids: table[ids] / 3, ids).verdict == verdict
    )


def test_an_erratic_reference_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(UsageError, match="another value each time"):
        compare(wave, lambda x: np.sin(x) + rng.normal(), randn(3))
