"""A fault is found though the move that seeks it would take another value out of f's domain."""

import jax.numpy as jnp
import pytest

import jaxcheck
from benchmarks.generated.routes import as_large_model
from tests.helpers import array, exprel, scaled

TINY = 1e-5 * jnp.arange(1.0, 9)
# Each is about 1, and far from that or NaN after a move of 1e-3. A clip makes its leaf choose too.
FACTORS = {
    "root": (lambda v: jnp.sqrt(1e5 * v).mean(), TINY),
    "clipped root": (lambda v: jnp.sqrt(1e5 * v.clip(max=1)).mean(), TINY),
    "clipped inverse": (lambda v: (3e-5 / v.clip(max=1)).mean(), TINY),
    "near a bound": (lambda v: jnp.sqrt(1e5 * (1 - v)).mean(), 1 - TINY),
    "on the edge": (lambda v: 1 + (v.clip(max=1) ** 1.5).sum(), jnp.zeros(8)),
}
CASES = pytest.mark.parametrize(("slope", "is_ok"), [(0.5, True), (0, False)])


def tied(x, slope):
    return exprel(((x - 1) * array(1, -2, 0.5)).max(), slope, 1e-5)


@CASES
@pytest.mark.parametrize("name", FACTORS)
def test_under_a_tie(name, slope, is_ok):
    factor, v = FACTORS[name]
    report = jaxcheck.check(lambda x, v: tied(x, slope) * factor(v), jnp.ones(3), v)
    assert report.leaves[0].verdict == ("nonsmooth" if is_ok else "wrong"), report


@CASES
@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORS)
def test_in_a_large_model(name, slope, is_ok):
    factor, v = FACTORS[name]

    def f(x, v):
        return (exprel(x - 1, slope, 1e-7) + x * x).sum() + factor(v)

    report = as_large_model(f, array(0.3, 1, -0.7), v)
    assert report.leaves[0].verdict == ("pass" if is_ok else "wrong"), report


@CASES
def test_in_the_same_leaf(slope, is_ok):
    def f(x):
        return tied(x[:3], slope) + 1e-3 * jnp.sqrt(x[3:]).sum()

    report = jaxcheck.check(f, array(1, 1, 1, 2, 3, 1e-5, 2e-5))
    assert report.verdict == ("nonsmooth" if is_ok else "wrong"), report


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_a_faint_element_of_a_large_model(factor, verdict):
    on_edge, v = FACTORS["on the edge"]

    def f(x, v):
        y = jnp.sin(x) * array(1, 1e-9) + array(0, 1e-9) * scaled(jnp.cos, factor)(x)
        return y * on_edge(v)

    assert as_large_model(f, array(1, 0.3), v).leaves[0].verdict == verdict


@CASES
def test_beside_a_leaf_whose_gradient_is_nan(slope, is_ok):
    report = jaxcheck.check(
        lambda x, v: tied(x, slope) + jnp.linalg.norm(v), jnp.ones(3), jnp.zeros(2)
    )
    assert [x.verdict for x in report.leaves] == ["nonsmooth" if is_ok else "wrong", "nonfinite"]
