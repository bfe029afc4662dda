"""A kink excuses only its own size, and only in its own elements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.helpers import array, flat, randn, scaled, tap, with_rule


def logistic(logits, labels):
    """Smooth, but its two kinks at 0 get slopes that do not cancel."""
    return jnp.maximum(logits, 0) - logits * labels + jnp.log1p(jnp.exp(-jnp.abs(logits)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("offset", "verdict"), [(0.0, "wrong"), (0.1, "nonsmooth")])
def test_a_small_penalty_does_not_excuse_the_loss(offset, verdict):
    x, labels = randn(32, 5), randn(32, seed=1) > 0

    def f(w):
        return logistic(x @ w + offset, labels).mean() + 1e-4 * jnp.abs(w).sum()

    report = jaxcheck.check(f, jnp.zeros(5))
    assert report.verdict == verdict, report
    assert ("too small to explain" in flat(report)) == (verdict == "wrong")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("at", [0.0, 1.0])
@pytest.mark.parametrize(
    ("slope", "verdict"), [(0, "nonsmooth"), (1, "nonsmooth"), (1.2, "wrong"), (-0.2, "wrong")]
)
def test_the_slope_chosen_at_a_corner_must_lie_between_its_sides(at, slope, verdict):
    op = with_rule(
        lambda x: jnp.maximum(x - at, 0), lambda g, x: g * jnp.where(x == at, slope, x > at)
    )
    x = array(0, 1, -1) + at
    assert jaxcheck.check(op, x).verdict == verdict
    assert jaxcheck.sweep(op, jnp.stack([x, x + 0.5])).verdicts == (verdict, "pass")


@pytest.mark.parametrize(("slope", "verdict"), [(0, "nonsmooth"), (50, "wrong")])
def test_a_jump_excuses_only_the_slopes_of_its_pieces(slope, verdict):
    op = with_rule(lambda x: jnp.floor(x), lambda g, x: g * slope * (x == 2))
    assert jaxcheck.check(lambda x: op(x) + x, 2.0).verdict == verdict


def test_a_guard_may_give_the_point_a_slope_of_its_own():
    def entropy(p):
        return jnp.where(p == 0, 0, -p * jnp.log(jnp.where(p == 0, 1, p))) + 3 * p

    assert jaxcheck.check(lambda x: jnp.where(x == 0, 5, x) + 3 * x, 0.0).verdict == "nonsmooth"
    assert jaxcheck.check(entropy, 0.0).verdict != "pass"


@pytest.mark.parametrize(("hidden", "verdict"), [(0.5, "nonsmooth"), (0.0, "wrong")])
def test_along_directions_many_kinks_do_not_excuse_another_element(hidden, verdict):
    x = jnp.zeros(3000).at[-1].set(hidden)
    report = jaxcheck.check(
        lambda x: jnp.abs(x[:-1]).sum() + logistic(x[-1], 0), x, method="directions"
    )
    assert report.verdict == verdict, report
    assert report.ok or report.leaves[0].worst[0].index == (2999,)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_zero_weights_before_a_relu_have_the_gradient_of_a_neighbouring_piece(method):
    x, v = randn(64, 12), randn(64, 30, seed=1)

    def f(w, b):
        return jnp.sum(jax.nn.relu(x @ w + b) * v)

    assert (
        jaxcheck.check(f, jnp.zeros((12, 30)), jnp.zeros(30), method=method).verdict == "nonsmooth"
    )


def test_a_sweep_sees_a_kink_that_one_step_takes_for_curvature():
    op = with_rule(jax.nn.relu, lambda g, x: g * jnp.where(x == 0, 0.5, -7.0 * (x > 0)))
    result = jaxcheck.sweep(lambda x: x + 4e-4 * op(x), jnp.zeros(2))
    assert result.verdicts[0] == result[0].verdict == "wrong"


@pytest.mark.parametrize(
    ("f", "x"),
    [(lambda x: jnp.fmod(x, 1e-12), 0.7), (lambda x: x - jnp.floor(x), 1e7)],
    ids=["teeth far finer than the steps", "on a jump, among teeth as fine as float32"],
)
def test_the_outline_of_a_sawtooth_is_not_taken_for_its_slope(f, x):
    assert jaxcheck.check(f, x).ok
    assert jaxcheck.check(scaled(f, 30), x).verdict == "wrong"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_short_steps_that_round_to_a_slope_of_one_half_are_no_sawtooth(factor, verdict):
    # The slope here is 0.4993.
    report = jaxcheck.check(scaled(jnp.sin, factor), array(1.0480305))
    assert report.verdict == verdict and report.leaves[0].resolution < 1e-6


def test_a_slope_that_is_lost_where_floor_meets_ceil_is_blamed_on_them():
    def interpolated(q):
        low, high, values = jnp.floor(q), jnp.ceil(q), array(1, 2, 5)
        return values[low.astype(int)] * (1 - q + low) + values[high.astype(int)] * (q - low)

    report = jaxcheck.check(interpolated, 1.0)
    assert report.verdict == "wrong"
    assert {culprit.name for culprit in report.culprits} <= {"floor", "ceil"} and report.culprits


def test_rounding_may_pick_any_piece_at_a_kink_but_may_do_no_more():
    ones = jnp.full((4, 3), -100.0)
    assert jaxcheck.check(jnp.linalg.svdvals, ones).verdict == "nonsmooth"
    lossy = tap(lambda g: (g + 1e8) - 1e8)
    assert jaxcheck.check(lambda x: abs(lossy(x)) + x, array(0, 1, -2)).verdict == "imprecise"


@pytest.mark.parametrize(("offset", "verdict"), [(0, "nonsmooth"), (1e9, "imprecise")])
def test_a_kink_without_a_branch_excuses_no_other_rounding(offset, verdict):
    length = with_rule(
        lambda x: jnp.linalg.norm(x), lambda g, x: g * x / (jnp.linalg.norm(x) + 1e-30)
    )
    spoiled = tap(lambda g: (g + offset) - offset)
    report = jaxcheck.check(lambda x: length(x) + 10 * spoiled(x).sum(), jnp.zeros(2))
    assert report.verdict == verdict, report


def closed_relu(distort):
    def run(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: np.maximum(x, 0), like, x, vmap_method="expand_dims")

    return with_rule(run, lambda g, x: distort(g * (x > 0), x))


DISTORTIONS = {
    "none": lambda g, x: g,
    "a factor": lambda g, x: 1.1 * g,
    "only at the point": lambda g, x: g * jnp.where(x[0] == x[1], 1.1, 1),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_kinks_that_a_direction_crosses_in_closed_code_are_no_fault(distortion):
    relu = closed_relu(DISTORTIONS[distortion])
    x = randn(5000).at[:2].set(1)
    report = jaxcheck.check(lambda x: ((relu(x) - 0.3) ** 2).mean(), x, method="directions")
    assert report.verdict == ("pass" if distortion == "none" else "wrong"), report


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_outputs_that_an_element_does_not_move_make_no_window_of_its_kink(seed):
    relu = closed_relu(DISTORTIONS["none"])
    assert jaxcheck.check(relu, randn(5000, seed=seed), method="directions").verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "wrong")])
def test_nor_are_those_of_a_network_whose_relu_is_closed(factor, verdict):
    relu, rng = closed_relu(lambda g, x: factor * g), np.random.default_rng(10)
    w, b, v, x, y = (rng.standard_normal(n).astype("f4") for n in ((3, 8), 8, 8, (32, 3), 32))

    def loss(w, b):
        return ((relu(1.1 * (x @ w + b)) @ v / 8**0.5 - y) ** 2).mean()

    assert jaxcheck.check(loss, w / 3**0.5, b / 10).verdict == verdict
