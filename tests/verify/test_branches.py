"""Differences that follow the branches of the user's own run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcheck
from tests.helpers import array, flat, randn, with_rule

# The first two of the first row are equal in bfloat16.
SCORES = array([1.0, 1.002, 0.2], [0.3, 0.9, 0.1])


def route(z):
    return jnp.take_along_axis(z, z.astype("bfloat16").argmax(-1)[:, None], 1)[:, 0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("again_in", "verdict"), [("bfloat16", "pass"), ("float32", "wrong")])
def test_a_backward_pass_must_choose_as_the_forward_pass_did(again_in, verdict):
    op = with_rule(
        route, lambda g, z: g[:, None] * jax.nn.one_hot(z.astype(again_in).argmax(-1), 3)
    )
    report = jaxcheck.check(op, SCORES)
    assert report.verdict == jaxcheck.compare(op, route, SCORES).verdict == verdict, report
    assert [culprit.name for culprit in report.culprits] == ["route"] * (verdict == "wrong")
    assert ("another branch" in flat(report)) == (verdict == "wrong")
    assert jaxcheck.sweep(op, jnp.stack([SCORES, SCORES**9])).verdicts == (verdict, "pass")


def pooled(h):
    return h.reshape(-1, 8).max(-1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("function", "backward"),
    [
        (lambda h: jnp.maximum(h, 0), lambda g, h: g * (h > 0)),
        (lambda h: jnp.where(h >= 0, h, 0), lambda g, h: g * (h > 0)),
        (lambda h: jnp.clip(h, -1, 1), lambda g, h: g * (jnp.abs(h) < 1)),
        (
            pooled,
            lambda g, h: (
                g[:, None] * jax.nn.one_hot(h.reshape(-1, 8).argmax(-1), 8, dtype=h.dtype)
            ).reshape(h.shape),
        ),
    ],
    ids=["relu", "where", "clip", "pool"],
)
def test_values_that_rounding_makes_equal_are_a_kink_and_no_fault(function, backward):
    x, b = randn(256, 6, dtype="bfloat16"), randn(16, seed=2, dtype="bfloat16")
    op, w = with_rule(function, backward), randn(6, 16, seed=1, scale=0.5, dtype="bfloat16")
    h = np.float32(x @ w + b)
    assert (h == 0).any() and (abs(h) == 1).any()
    report = jaxcheck.check(lambda w: op(x @ w + b), w)
    assert report.verdict == "pass", report


def test_another_choice_of_the_native_run_is_not_a_native_error():
    def router(z):
        return lax.top_k(z + 40, 8)[0].astype("float32").sum()

    z = randn(256, scale=0.1, dtype="bfloat16")
    report = jaxcheck.check(router, z)
    # Under jit, JAX 0.12.2 picks elements that are not among the greatest even when rounded.
    is_top = ((z + 40)[jax.jit(jax.grad(router))(z) != 0] > 40).all()
    assert report.ok == (report.leaves[0].native_error < 0.01) == bool(is_top), report


def bisect(a):
    def halve(_, bounds):
        middle = sum(bounds) / 2
        return jax.tree.map(
            lambda *pair: jnp.where(middle**2 < a, *pair), (middle, bounds[1]), (bounds[0], middle)
        )

    return lax.fori_loop(0, 60, halve, (0.0, 2.0))[0]


def test_a_bisection_is_not_taken_for_its_flat_pieces():
    assert jaxcheck.check(bisect, 2.0).verdict == "wrong"
    assert (
        jaxcheck.check(with_rule(bisect, lambda g, a: g / (2 * bisect(a))), 2.0).verdict == "pass"
    )


def test_a_long_step_does_not_run_a_loop_for_long():
    rounds = []

    def count(y):
        rounds.append(1)
        return y

    def root(a):
        def improve(y):
            y = jax.pure_callback(count, jax.typeof(y), y, vmap_method="expand_dims")
            return (y + a / y) / 2

        return lax.while_loop(lambda y: jnp.abs(y * y - a) > 1e-6, improve, a + 1)

    # Long steps make the argument negative, and Newton's method then wanders for ever.
    op = with_rule(lambda x: root(x - 0.9), lambda g, x: g / (2 * root(x - 0.9)))
    assert jaxcheck.check(op, np.float32(1.0)).verdict == "pass"
    assert len(rounds) < 50_000


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("again_in", "verdict"), [("bfloat16", "pass"), ("float32", "wrong")])
@pytest.mark.parametrize("masked", [lambda on, z: jnp.where(on, z, 0), lambda on, z: on * z])
def test_a_tie_at_a_jump_excuses_no_other_choice(masked, again_in, verdict):
    gate = with_rule(
        lambda z: masked(z.astype("bfloat16") > 1, z), lambda g, z: g * (z.astype(again_in) > 1)
    )
    assert jaxcheck.check(gate, array(1.002, 2.0, 0.5)).verdict == verdict


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "ok"), [(1.0, True), (1.01, False)])
def test_pieces_within_a_rounding_of_the_input_are_no_other_branch(factor, ok):
    def project(x):
        sums, counts = jnp.cumsum(jnp.sort(x)[::-1]), jnp.arange(1, x.size + 1)
        kept = jnp.count_nonzero(1 / counts + (jnp.sort(x)[::-1] - sums / counts) > 0)
        return jax.nn.relu(1 / kept + (x - sums[kept - 1] / kept))

    def backward(g, x):
        support = project(x) > 0
        return factor * support * (g - g @ support / support.sum())

    # Floats are 8 apart here, and the simplex is 1 wide.
    report = jaxcheck.check(with_rule(project, backward), jnp.full(3, 1e8))
    assert (report.verdict != "wrong") == ok, report


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(0, "wrong"), (1, "pass"), (1.01, "wrong")])
def test_a_short_bisection_is_judged_by_its_outline(factor, verdict):
    def cube_root(a):
        def halve(_, low_and_width):
            low, width = low_and_width[0], low_and_width[1] / 2
            return jnp.where((low + width) ** 3 < a, low + width, low), width

        return lax.fori_loop(0, 28, halve, (0.0, 2.0))[0]

    op = with_rule(cube_root, lambda g, a: factor * g / (3 * cube_root(a) ** 2))
    assert jaxcheck.check(lambda a: op(a) + a, 3.0).verdict == verdict


def test_a_clamp_with_scalar_bounds_can_be_held():
    def f(x):
        return lax.clamp(jnp.bfloat16(-1), 1.7 * x, jnp.bfloat16(1))

    op = with_rule(f, lambda g, x: 1.7 * g * (abs(1.7 * x) < 1))
    report = jaxcheck.check(op, randn(8, dtype="bfloat16"))
    assert (report.verdict, report.notes) == ("pass", ()), report


def rounded_otherwise(x):
    """In float64 it is x itself."""
    return lax.optimization_barrier(x + 1) - 1


@pytest.mark.parametrize("value", [0.3, 0.7])
def test_rounding_may_break_an_exact_tie_but_not_into_a_piece_that_f_has_nowhere(value):
    def larger(x):
        return jnp.maximum(rounded_otherwise(x[0]), x[1])

    def difference(x):
        return larger(x) - jnp.minimum(x[0], x[1]) - 2 * jnp.maximum(x[1] - x[0], 0)

    x = jnp.full(2, value)
    assert jax.grad(larger)(x)[0] in (0, 1)
    assert jaxcheck.check(larger, x).verdict == "nonsmooth"
    assert abs(jax.grad(difference)(x)[0] - 1) == 0.5
    assert jaxcheck.check(difference, x).verdict == "imprecise"
