"""One wrong element in a large leaf: the rule-free gradient points, and differences judge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erf

import jaxcheck
from tests.helpers import flat, randn, tap, with_rule

SIZE = 400
X, W = randn(8, SIZE), randn(SIZE, SIZE, seed=1) / 20
NARROW = W[:, :8]


def loss(w, rule=lambda w: w, activation=jnp.tanh):
    return jnp.mean(activation(X.astype(w.dtype) @ rule(w)) ** 2)


def typical_element(w, activation=jnp.tanh):
    sizes = np.abs(jax.grad(loss)(w, activation=activation).astype("float32"))
    return tuple(map(int, np.unravel_index(np.argsort(sizes, None)[3 * sizes.size // 4], w.shape)))


def off_at(index, share):
    return tap(lambda g: g.at[index].add(share * g[index]))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("dtype", "activation", "share"),
    [
        ("float64", jnp.tanh, 2.0**-17),
        ("float32", jax.nn.relu, 2.0**-15),
        ("bfloat16", jax.nn.relu, 2.0**-12),
        ("bfloat16", erf, 2.0**-6),  # Its derivative has a constant that is 0.3% off.
    ],
    indirect=["dtype"],
)
def test_one_element_is_named(dtype, activation, share):
    w = W.astype(dtype)
    index = typical_element(w, activation)
    sound, faulty = (
        jaxcheck.check(loss, w, kwargs={"rule": off_at(index, x), "activation": activation})
        for x in (0.0, share)
    )
    assert (sound.verdict, sound.leaves[0].method) == ("pass", "directions")
    assert (faulty.verdict, faulty.culprits[0].name) == ("wrong", "tapped")
    (worst,) = faulty.leaves[0].worst
    assert worst.index == index and faulty.leaves[0].analytic is None
    assert worst.analytic / worst.numeric - 1 == pytest.approx(share, rel=0.3)


@pytest.mark.slow
def test_resolution_is_true_beside_a_rounded_constant():
    w = W.astype("bfloat16")
    resolution = jaxcheck.check(loss, w, kwargs={"activation": erf}).leaves[0].resolution
    assert 0.003 < resolution < 0.05
    fault = float(3 * resolution * abs(jax.grad(loss)(w, activation=erf)).max())
    kwargs = {"rule": tap(lambda g: g.at[7, 7].add(fault)), "activation": erf}
    assert jaxcheck.check(loss, w, kwargs=kwargs).leaves[0].worst[0].index == (7, 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "share", "words"),
    [
        ((np.array([1, 50, 399]),) * 2, 2.0**-11, "is wrong only in 3 elements."),
        ((np.arange(0, SIZE, 20),) * 2, 2.0**-16, "elements at least."),
        (np.s_[17], 2.0**-16, "is wrong only in row 17."),
    ],
)
def test_the_extent_is_told_only_as_far_as_it_is_known(index, share, words):
    report = jaxcheck.check(loss, W, kwargs={"rule": off_at(index, share)})
    assert words in report.leaves[0].explanation


@pytest.mark.slow
@pytest.mark.parametrize(("share", "verdict"), [(0.0, "pass"), (0.01, "wrong")])
def test_a_rule_that_mends_what_jax_would_get_wrong_is_not_blamed(share, verdict):
    def bisected_identity(w):  # Its pieces are flat, so the rule-free gradient is zero.
        low, width = jnp.full_like(w, -1), 1.0
        for _ in range(60):
            low, width = jnp.where(low + width < w, low + width, low), width / 2
        return low

    rule = with_rule(bisected_identity, lambda g, w: (1 + share) * g)
    report = jaxcheck.check(lambda w: jnp.sin(rule(w)).sum(), W[:5, :5], method="directions")
    assert report.verdict == verdict


@pytest.mark.parametrize(("share", "verdict"), [(0.0, "nonsmooth"), (2.0**-10, "wrong")])
def test_a_guard_that_the_pointer_lacks_spoils_only_its_own_elements(share, verdict):
    def backward(g, w):
        norms = jnp.linalg.norm(w, axis=1, keepdims=True)
        gradient = g[:, None] * w / jnp.where(norms > 0, norms, 1)
        return gradient.at[9, 9].multiply(1 + share)

    norm = with_rule(lambda w: jnp.sqrt(jnp.sum(w**2, 1)), backward)
    report = jaxcheck.check(lambda w: norm(w).sum(), W[:20, :20].at[0].set(0), method="directions")
    assert report.verdict == verdict


def test_a_rule_that_is_noisy_even_in_float64_is_not_wrong():
    def backward(g, w):
        return (g * jnp.cos(w)).at[3, 3].add(g[3, 3] * ((w[3, 3] + 2.0**36) - 2.0**36 - w[3, 3]))

    report = jaxcheck.check(
        lambda w: with_rule(jnp.sin, backward)(w).sum(), W[:9, :9], method="directions"
    )
    assert report.verdict in ("pass", "imprecise")


def test_where_jax_cannot_reverse_the_function_bisection_remains():
    def doubled(w):
        return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, 2 * s[1]), (0, w))[1]

    rule = with_rule(doubled, lambda g, w: (2 * g).at[4, 9].multiply(2))
    report = jaxcheck.check(loss, W[:, :40] / 2, kwargs={"rule": rule}, method="directions")
    assert (report.verdict, report.leaves[0].worst[0].index, report.notes) == ("wrong", (4, 9), ())


@pytest.mark.slow
def test_a_given_gradient_and_a_frozen_stop_are_pointed_into_too():
    index = typical_element(W)
    faulty = jax.grad(lambda w: loss(w, off_at(index, 2.0**-15)))
    assert jaxcheck.check(loss, W, grad=faulty).leaves[0].worst[0].index == index

    def f(w, rule):
        return loss(w, lambda w: rule(w) + jax.lax.stop_gradient(w))

    assert jaxcheck.check(f, W, off_at(index, 0.0)).verdict == "stopped"
    report = jaxcheck.check(f, W, off_at(index, 2.0**-15))
    assert report.verdict == "wrong"
    assert "only in 1 element" in flat(report)


def test_a_sweep_agrees():
    w, index = NARROW, (5, 5)
    rule = with_rule(
        lambda w, share: w, lambda g, w, share: (g.at[index].add(share * g[index]), None)
    )
    result = jaxcheck.sweep(
        lambda w, share: loss(rule(w, share)),
        w,
        jnp.array([0, 2.0**-15, 0]),
        in_axes=(None, 0),
        wrt=0,
        method="directions",
    )
    assert result.verdicts == ("pass", "wrong", "pass")


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("share", "is_ok"), [(0.0, True), (2.0**-12, False)])
def test_a_kink_too_small_for_the_first_pass_is_no_fault(share, is_ok):
    """On it, JAX's rule for max gives the mean of the slopes, just as a central difference does."""
    index, slope = typical_element(NARROW), 1e-5 * float(abs(jax.grad(loss)(NARROW)).max())

    def f(w):
        return loss(w, off_at(index, share)) + slope * jax.nn.relu(w[0, 0] - W[0, 0])

    report = jaxcheck.check(f, NARROW, method="directions")
    assert report.ok == is_ok
    assert is_ok or report.leaves[0].worst[0].index == index


def test_kinks_that_cancel_along_an_element_are_not_called_wrong():
    slope = 1e-5 * float(abs(jax.grad(loss)(NARROW)).max())

    def f(w):
        a, b = (w - NARROW)[0, :2]
        return loss(w, off_at((0, 0), 0.0)) + slope * (jax.nn.relu(a + b) - jax.nn.relu(b - a))

    assert jaxcheck.check(f, NARROW, method="directions").verdict in ("nonsmooth", "inconclusive")
