"""Arguments that are neither plain arrays nor pytrees of them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.helpers import flat, pasted, randn, scaled, wave

X = randn(3)
OBSERVED = np.ma.masked_equal([1.0, -999, 3], -999)


@dataclasses.dataclass(eq=False)
class Node:
    w: object
    rest: object = None


def squares(w, y):
    return ((w - y) ** 2).sum()


def test_a_masked_array_keeps_its_mask_when_it_is_held_fixed():
    estimate = jaxcheck.numerical_grad(squares, np.zeros(3), OBSERVED, wrt=0)
    np.testing.assert_allclose(estimate.value[0], [-2, 0, -6], atol=1e-6)
    options = {"in_axes": (0, None), "wrt": 0, "grad": lambda w, y: 2 * (w - y).filled(0)}
    assert jaxcheck.sweep(squares, np.eye(3), OBSERVED, **options)


def test_a_masked_array_is_refused_where_its_mask_would_be_lost():
    with pytest.raises(jaxcheck.UsageError, match="y is a masked array"):
        jaxcheck.numerical_grad(squares, np.zeros(3), OBSERVED)
    with pytest.raises(jaxcheck.UsageError, match="y is a masked array"):
        jaxcheck.sweep(squares, X, OBSERVED, wrt=0)
    with pytest.raises(jaxcheck.UsageError, match="output is a masked array"):
        jaxcheck.numerical_grad(lambda w: w - OBSERVED, np.zeros(3))


def test_the_floats_of_a_dataclass_are_named_as_unchecked_until_wrt_names_them():
    node, seen = Node(0.3), []

    def f(p, x):
        seen.append(p)
        return scaled(wave, 2)(p.w) * x

    report = jaxcheck.check(f, node, X)
    assert report.ok and "Held fixed: p/w." in flat(report)
    assert all(p is node for p in seen)
    assert jaxcheck.check(f, node, X, wrt="w").verdict == "wrong"
    with pytest.raises(jaxcheck.UsageError, match=r"only if wrt names it.*'p/w'"):
        jaxcheck.check(lambda p: p.w, node)


def test_a_configuration_stays_out_of_masks_and_sweeps():
    def f(x, config):
        return jnp.linalg.norm(x) ** 2 if config.w > 0 else x

    for mask in ((True, True), (True, None)):
        assert [leaf.name for leaf in jaxcheck.check(f, X, Node(0.3), wrt=mask).leaves] == ["x"]
    assert jaxcheck.sweep(f, randn(2, 3), Node(0.3))
    config = Node(0.3)
    found = jaxcheck.hunt(f, X, config, points=20)
    assert pasted(found, f=f, config=config, Node=Node).verdict == "nonfinite"


def test_nested_dataclasses_are_walked_once():
    node = Node(X)
    for _ in range(40):  # Twice at each level would never end.
        node = Node(1, node)

    def innermost(node):
        return innermost(node.rest) if node.rest else jnp.sin(node.w)

    assert jaxcheck.check(innermost, node)


def test_an_argument_that_contains_itself_is_refused():
    parent = Node(X)
    parent.rest = Node(X, parent)
    with pytest.raises(jaxcheck.UsageError, match="contains itself"):
        jaxcheck.check(lambda node: node.w, parent)


def test_the_arguments_that_grad_leaves_out_are_named():
    report = jaxcheck.check(squares, X, 2 * X, grad=jax.grad(squares))
    assert report.ok and "Not checked: y." in flat(report)
    assert not jaxcheck.check(squares, X, 2 * X, grad=jax.grad(squares), wrt=0).notes


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_ref_among_the_arguments_is_left_alone(is_traced):
    def f(x, steps):
        steps[...] += 1
        return jnp.sin(x) * steps[...] if is_traced or x[0] > 0 else x

    steps = jax.new_ref(jnp.zeros(()))
    assert jaxcheck.check(f, X, steps) and steps[...] == 0


def test_a_key_is_used_again_whatever_jax_is_set_to_say():
    with jax.debug_key_reuse(True):
        assert jaxcheck.check(lambda x, key: x * jax.random.normal(key, 3), X, jax.random.key(0))


def test_a_float64_input_that_float32_cannot_hold_is_explained():
    assert "With x64 off" in flat(jaxcheck.check(jnp.log, np.array([1e60, 1.0])))
    assert not jaxcheck.check(jnp.log, np.array([1e30, 1.0])).notes
