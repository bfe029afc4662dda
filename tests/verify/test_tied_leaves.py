"""At a tie, the gradients that the user gets for all leaves must come from the same pieces."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxcheck
from tests.helpers import flat, scaled, verdicts

# A cotangent this small is lost in float16.
LOST = 1e-9
LARGER = {
    "where": lambda a, b: jnp.where(a > b, a, b),
    "maximum": jnp.maximum,
    "cond": lambda a, b: lax.cond(a > b, lambda: a, lambda: b),
}


def half(x):
    return x.astype(jnp.float16)


def wave(x, weight):
    return weight * jnp.sin(half(x)).astype(jnp.float32)


def point(*values):
    return [jnp.float32(x) for x in values]


@pytest.mark.parametrize("larger", LARGER.values(), ids=LARGER)
@pytest.mark.parametrize(
    ("before", "a"), [(jnp.positive, 1.25), (half, 1.2501)], ids=["exact", "by rounding"]
)
def test_tied_leaves_may_not_all_lose_their_gradient(larger, before, a):
    def loss(weight):
        return lambda a, b: wave(larger(before(a), before(b)), weight)

    assert not any(jax.grad(loss(LOST), (0, 1))(*point(a, 1.25)))
    assert not jaxcheck.check(loss(LOST), *point(a, 1.25))
    assert jaxcheck.check(loss(1.0), *point(a, 1.25))


@pytest.mark.parametrize("larger", LARGER.values(), ids=LARGER)
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (0.5, "wrong"), (3.0, "wrong")])
def test_a_tie_that_rounding_made_excuses_no_smooth_rule_before_it(larger, factor, verdict):
    def f(a, b):
        return larger(half(a), half(scaled(jnp.positive, factor)(b))).astype(jnp.float32)

    assert verdicts(jaxcheck.check(f, *point(1.2501, 1.25))) == {"a": "pass", "b": verdict}


def test_rounding_on_the_piece_across_a_near_tie_is_still_limited():
    def f(a, b):
        # The cotangent is 1.4 times the least float16, and is rounded to that.
        return wave(LARGER["where"](half(a), half(b)), 2.65e-7)

    assert jax.grad(f, 1)(*point(1.2501, 1.25)) == 2.0**-24
    assert verdicts(jaxcheck.check(f, *point(1.2501, 1.25)))["b"] == "imprecise"


def test_a_slope_far_below_the_others_need_not_follow_across_a_near_tie():
    def f(a, b, c):
        return jnp.sin(jnp.where(half(a) > half(b), a, b + jnp.exp(-120 * c)))

    report = jaxcheck.check(f, *point(1.2501, 1.25, 1.0))
    assert report
    assert "other side of a near tie" in flat(report)


@pytest.mark.parametrize(
    ("less_one", "verdict"), [(jnp.expm1, "pass"), (lambda x: jnp.exp(x) - 1, "imprecise")]
)
def test_a_gradient_that_cancelling_lost_is_no_near_tie(less_one, verdict):
    def f(x):
        return jnp.abs(less_one(x / 1e8) ** 2).min()

    assert jaxcheck.check(f, jnp.array([0.31], jnp.float32)).verdict == verdict
