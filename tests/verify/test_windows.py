"""Guards that take over within a hair of the point, and flat regions that are meant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._numerics.windows import Window
from tests.helpers import array, exprel, flat, line_of, randn, untraceable, with_rule


def guarded(x, slope=0.0):
    """(exp(x) - e) / (x - 1), whose slope at 1 is e / 2."""
    is_near = jnp.isclose(x, 1)
    safe = jnp.where(is_near, 2, x)
    return jnp.where(is_near, np.e + slope * (x - 1), np.e * jnp.expm1(safe - 1) / (safe - 1))


@pytest.mark.sampled(1)
def test_a_guard_without_a_slope_is_wrong_and_named(dtype):
    report = jaxcheck.check(guarded, array(0.5, 1, 2, dtype=dtype))
    assert report.verdict == "wrong" and "within a hair" in flat(report), report
    worst = report.leaves[0].worst[0]
    assert (worst.index, worst.analytic) == ((1,), 0)
    assert report.culprits[0].line == line_of(guarded, "return")


def test_the_slope_that_is_reported_is_the_one_around_the_window():
    assert jaxcheck.check(guarded, 1.0).leaves[0].worst[0].numeric == pytest.approx(np.e / 2, 1e-4)


def test_a_guard_that_has_the_right_slope_passes():
    assert jaxcheck.check(lambda x: guarded(x, np.e / 2), array(0.5, 1, 2)).verdict == "pass"


@pytest.mark.parametrize("slope", [1e-2, -1e-3])
def test_curvature_does_not_hide_a_window_near_a_stationary_point(slope):
    def f(x, inside):
        outside = slope * (x - 1) + jnp.exp(x - 1) - x
        return jnp.where(jnp.isclose(x, 1), inside * (x - 1), outside)

    report = jaxcheck.check(f, 1.0, kwargs={"inside": 0})
    assert report.verdict == "wrong", report
    assert report.leaves[0].worst[0].numeric == pytest.approx(slope, 1e-3)
    assert jaxcheck.check(f, 1.0, kwargs={"inside": slope}).verdict == "pass"


def test_a_guard_that_takes_only_one_term():
    assert jaxcheck.check(lambda x: guarded(x) + x**2, 1.0).verdict == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong"), (1.5, "wrong")])
def test_a_rule_that_gives_the_slope_around_the_window(factor, verdict):
    def backward(g, x):
        return g * jnp.where(jnp.isclose(x, 1), factor * np.e / 2, jax.vmap(jax.grad(guarded))(x))

    op = with_rule(lambda x: guarded(x), backward)
    assert jaxcheck.check(op, array(0.5, 1, 1)).verdict == verdict
    assert list(jaxcheck.sweep(op, array([0.5], [1])).verdicts) == ["pass", verdict]


def test_a_sweep_finds_the_one_point_in_the_window():
    found = jaxcheck.sweep(guarded, array(0.9, 1, 1.1))
    assert list(found.verdicts) == ["pass", "wrong", "pass"]


def test_a_guard_in_python():
    def f(x):
        return 0 * x + np.e if abs(x - 1) < 1e-5 else np.e * jnp.expm1(x - 1) / (x - 1)

    assert jaxcheck.check(f, 1.0).verdict == "wrong"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: jnp.clip(x, -1, 1), 1.0001),
        (lambda x: jnp.maximum(jnp.abs(x - 1) - 0.05, 0) * jnp.sign(x - 1), 1.0),
        (lambda x: jnp.where(jnp.abs(x - 1) < 1e-5, 1, 1 + (x - 1) ** 2), 1.0),
        (lambda x: jnp.where(jnp.isclose(x, 1), 0, jnp.exp(x - 1) - x), 1.000008),
        (lambda x: jnp.where(x * x < 1e-12, 1, jnp.cos(x)), 1e-9),
        (lambda x: jnp.maximum(x, -5) - 0.9e-4 * jnp.tanh(1e4 * (x - 1)), 1.0),
    ],
    ids=[
        "clip",
        "dead zone",
        "flat on both sides",
        "round a minimum",
        "round a maximum",
        "smooth and narrow",
    ],
)
def test_a_flat_spot_that_is_real_passes(f, x):
    report = jaxcheck.check(f, x)
    assert report.verdict == "pass", report


@pytest.mark.parametrize(("tilt", "verdict"), [(0, "pass"), (1e-3, "wrong")])
def test_a_rule_may_be_zero_in_a_window_round_a_minimum(tilt, verdict):
    def f(x):
        return jnp.where(jnp.isclose(x, 1), 0, jnp.exp(x - 1) - x + tilt * (x - 1))

    op = with_rule(lambda x: f(x), lambda g, x: g * jax.grad(f)(x))
    assert jaxcheck.check(op, 1.000008).verdict == verdict


def test_a_fine_staircase_is_not_taken_for_a_window():
    def table(x):
        edges = jnp.linspace(0, 2, 4001)
        return edges[jnp.sum(edges < x)]

    assert jaxcheck.check(table, 1.00025).verdict != "wrong"
    assert not jaxcheck.check(with_rule(table, lambda g, x: g), 1.00025).ok


def test_a_steep_ramp_between_two_levels_is_not_taken_for_a_window():
    def ramp(x):
        return jnp.where(x < 0.9999, 0, jnp.where(x > 1.0001, 2, 1 + 1e4 * (x - 1)))

    assert jaxcheck.check(ramp, 1.0).verdict == "pass"
    assert jaxcheck.check(with_rule(ramp, lambda g, x: 1.1e4 * g), 1.0).verdict == "wrong"
    assert jaxcheck.check(lambda x: jnp.frexp(x)[0], 1e-7).verdict == "pass"


def test_nor_is_a_narrow_bump():
    def bump(x):
        return jnp.where(abs(x - 1) < 1e-4, jnp.sin(x), 0)

    assert jaxcheck.check(bump, 1.0).verdict == "pass"
    assert jaxcheck.check(with_rule(bump, lambda g, x: 0 * g), 1.0).verdict == "wrong"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "kept_from_zero",
    [
        lambda x: jnp.copysign(jnp.maximum(abs(x), 1e-5), x),
        lambda x: jnp.where(abs(x) - 1e-5 > 0, x, 1e-5),
        lambda x: jnp.copysign(1e-5 + jax.nn.relu(abs(x) - 1e-5), x),
        lambda x: jnp.where(x * x < 1e-10, 1e-5, x),
    ],
    ids=["maximum", "zero test", "relu", "square"],
)
@pytest.mark.parametrize("point", [1e-9, -4e-6])
def test_a_guard_is_found_however_it_is_spelled(kept_from_zero, point):
    report = jaxcheck.check(lambda x: jnp.log1p(kept_from_zero(x)) / kept_from_zero(x), point)
    assert report.verdict == "wrong", report
    assert report.leaves[0].worst[0].numeric == pytest.approx(-0.5, 1e-3)


def test_a_guard_that_takes_a_small_share_of_the_slope():
    assert jaxcheck.check(lambda x: guarded(x) + 500 * x, 1.0).verdict == "wrong"
    assert jaxcheck.check(lambda x: guarded(x, np.e / 2) + 500 * x, 1.0).verdict == "pass"


def test_a_rule_cannot_hide_a_window():
    assert (
        jaxcheck.check(with_rule(lambda x: guarded(x), lambda g, x: 0 * g), 1.0).verdict == "wrong"
    )


def root(x):
    def halve(_, ends):
        y = (ends[0] + ends[1]) / 2
        return jnp.where(y * y < x, y, ends[0]), jnp.where(y * y < x, ends[1], y)

    return jax.lax.fori_loop(0, 48, halve, (0 * x, 0 * x + 8))[1]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (np.e / 2, "pass")])
def test_a_window_in_a_large_leaf(slope, verdict):
    x = (2 + abs(randn(5000))).at[77].set(1)
    for method in ("coordinates", "directions"):
        report = jaxcheck.check(lambda x: guarded(x, slope).sum(), x, method=method)
        assert report.verdict == verdict, report
        assert report.ok or report.leaves[0].worst[0].index == (77,)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.sign(x) * jnp.maximum(abs(x) - 1e-4, 0),
        lambda x: jnp.where(abs(x) < 1e-4, x * x / 2e-4 + 5e-5, abs(x)),
        lambda x: jnp.where(abs(x) < 1e-4, 1, jnp.sin(x) / x),
    ],
    ids=["soft threshold", "rounded corner", "sinc"],
)
def test_a_narrow_piece_that_is_meant_is_judged_as_written(f):
    assert jaxcheck.check(f, 4e-5).verdict == "pass"
    assert jaxcheck.check(with_rule(f, lambda g, x: 0.9 * g), 4e-5).verdict == "wrong"


@pytest.mark.parametrize(("slope", "is_ok"), [(0, False), (1 / 6, True)])
def test_a_rounded_limit_is_no_jump_that_excuses_a_missing_slope(slope, is_ok):
    def f(x):
        safe = jnp.where(x == 0, 1, x)
        return jnp.where(x == 0, 1 / 3 + slope * x, jnp.expm1(safe) / safe / 3)

    assert jaxcheck.check(f, 0.0).ok == is_ok


def test_teeth_that_no_step_resolves_are_not_held_against_the_gradient(x64):
    assert jaxcheck.check(lambda x: x % 3e-15, 0.9).verdict == "inconclusive"
    assert jaxcheck.check(lambda x: x % 0.25 + jax.lax.stop_gradient(x), 0.9).verdict == "stopped"


def test_a_window_that_jumps_in_its_middle():
    def f(x):
        z = jnp.copysign(jnp.maximum(jnp.abs(x), 1e-5), x)
        return jnp.log1p(z) / z

    assert jaxcheck.check(f, 0.0).verdict == "wrong"
    # A step that is flat on both sides has no slope to lose.
    assert jaxcheck.check(lambda x: jnp.copysign(1e-5, x), 0.0).verdict == "nonsmooth"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (np.e / 2, "pass")])
def test_a_window_before_a_far_finer_staircase(slope, verdict):
    op = with_rule(root, lambda g, x: g / (2 * jnp.sqrt(x)))
    assert jaxcheck.check(lambda x: op(guarded(x, slope)) + x, 1.0).verdict == verdict


def test_a_window_within_a_window():
    def f(x):
        z = jnp.copysign(jnp.maximum(jnp.abs(x), 1e-6), x)
        safe = jnp.where(x == 0, 1, x)
        return jnp.log1p(z) / z - jnp.where(x == 0, 1, jnp.expm1(safe) / safe)

    assert jaxcheck.check(f, 0.0).verdict == "wrong"


@pytest.mark.parametrize(("share", "verdict"), [(1, "pass"), (0, "wrong")])
def test_a_staircase_finer_than_the_usual_steps_beside_a_smooth_term(share, verdict):
    op = with_rule(root, lambda g, x: share * g / (2 * jnp.sqrt(x)))
    assert jaxcheck.check(lambda x: op(x) + x, 1.45).verdict == verdict


def test_smooth_detail_is_not_taken_for_a_staircase():
    op = with_rule(lambda x: x + 1e-7 * jnp.tanh(1e7 * x), lambda g, x: g)
    assert not jaxcheck.check(lambda x: jnp.maximum(op(x), -5), 0.0).ok


def test_treads_that_rounding_makes_in_float64_do_not_hide_a_saturated_floor():
    def f(x):
        return jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x), 1e-12)).sum()

    assert jaxcheck.check(f, array(0.5, 20)).verdict == "imprecise"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.05, "wrong"), (0, "wrong")])
def test_a_rule_is_held_to_the_outline_of_those_treads(x64, factor, verdict):
    op = with_rule(
        lambda x: jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x), 1e-12)),
        lambda g, x: -g * jax.nn.sigmoid(x) * array(1, factor),
    )
    assert jaxcheck.check(op, array(0.5, 20, dtype="float64")).verdict == verdict


@pytest.mark.sampled(1)
@pytest.mark.parametrize("logit", [18, 20])
def test_in_float32_that_rule_ignores_a_floor_which_its_function_takes(logit):
    op = with_rule(
        lambda x: jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x), 1e-12)),
        lambda g, x: -g * jax.nn.sigmoid(x),
    )
    report = jaxcheck.check(op, array(0.5, logit))
    assert report.verdict == "wrong" and "another branch" in report.leaves[0].explanation


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.05, "wrong")])
def test_a_tooth_that_steps_resolve_is_judged_by_its_own_slope(factor, verdict):
    op = with_rule(lambda x: x, lambda g, x: factor * g)
    assert jaxcheck.check(lambda x: op(x) % 1e-4, array(0.51234, 0.70345)).verdict == verdict


def test_flat_treads_in_tiny_units_are_not_taken_for_a_zero():
    def f(x):
        return 1e-10 * jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x / 1e-6 + 18), 1e-12))

    assert not jaxcheck.check(f, -1.2e-7).ok


@pytest.mark.parametrize(("slope", "verdict"), [(0.0, "wrong"), (0.5, "pass")])
def test_a_window_beside_a_far_steeper_output(slope, verdict):
    def f(x):
        z = x + 1.125
        safe = jnp.where(is_near := z * z < 4e-12, 1, z)
        return jnp.where(is_near, 1 + slope * z, jnp.expm1(safe) / safe), 1e8 * x**2

    assert jaxcheck.check(f, jnp.bfloat16(-1.125)).verdict == verdict


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (0.5, "pass")])
@pytest.mark.parametrize("beside", ["bisection", "callback"])
def test_a_window_beside_a_slope_that_cannot_be_held(x64, beside, slope, verdict):
    def hosted_root(x):
        return jax.pure_callback(np.sqrt, x, x, vmap_method="expand_dims")

    op = with_rule(root if beside == "bisection" else hosted_root, lambda g, x: g / (2 * x**0.5))

    def f(x):
        z = jnp.where(is_near := abs(x - 1) < 1e-4, 1, x - 1)
        return 20 * op(x) + jnp.where(is_near, 1 + slope * (x - 1), jnp.expm1(z) / z)

    report = jaxcheck.check(f, 1.0)
    assert report.verdict == verdict, report
    assert report.ok or report.leaves[0].worst[0].numeric == pytest.approx(10.5, 1e-4)


@pytest.mark.parametrize(("ceiling", "verdict"), [(2, "wrong"), (1, "nonsmooth")])
def test_a_window_under_a_clip_may_be_as_flat_as_the_clipped_side(ceiling, verdict):
    def f(x):
        z = jnp.copysign(jnp.maximum(jnp.abs(x), 1e-5), x)
        return jnp.minimum(jnp.log1p(z) / z, ceiling)

    assert jaxcheck.check(f, 0.0).verdict == verdict


def test_a_smooth_feature_in_tiny_units_is_no_window_though_it_cannot_be_held():
    op = with_rule(root, lambda g, x: g / (2 * jnp.sqrt(x)))
    assert jaxcheck.check(lambda x: op(x / 1e-6) + x / 1e-6, 5.5e-7).verdict == "pass"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (0.5, "pass")])
@pytest.mark.parametrize("curvature", [1, 1e6])
def test_a_window_beside_an_output_at_its_minimum(curvature, slope, verdict):
    def f(x):
        z = jnp.where(is_near := abs(x - 1) < 1e-5, 1, x - 1)
        ratio = jnp.where(is_near, 1 + slope * (x - 1), jnp.expm1(z) / z)
        return curvature * (x - 1) ** 2, ratio

    assert jaxcheck.check(f, 1.0).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.2, "wrong")])
def test_the_midpoint_of_a_bisection_is_no_rounded_constant(factor, verdict):
    op = with_rule(lambda x: root(0.9 * x), lambda g, x: factor * g * 0.45 / jnp.sqrt(0.9 * x))
    assert jaxcheck.check(op, jnp.bfloat16(1.3)).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (0.5, "pass")])
def test_a_window_beside_an_output_that_absorbs_short_steps(x64, slope, verdict):
    assert jaxcheck.check(lambda x: (exprel(x - 0.7, slope, 1e-4), x + 1e8), 0.7).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (0.5, "pass")])
def test_a_window_around_a_narrower_one_that_takes_nothing(slope, verdict):
    def f(x):
        safe = jnp.where(is_near := abs(x) < 1e-6, 1, x)
        return jnp.where(is_near, 1, jnp.sin(safe) / safe) + exprel(x, slope, 1e-4)

    assert jaxcheck.check(f, 0.0).verdict == verdict


@pytest.mark.parametrize(
    ("inner", "verdict"),
    [
        (lambda z: jnp.where(abs(z) < 1e-4, 1, jnp.exp(z)), "wrong"),
        (lambda z: jnp.where(abs(z) < 1e-4, 1 + z, jnp.exp(z)), "nonsmooth"),
        (lambda z: z - jnp.clip(z, -1e-4, 1e-4), "pass"),
    ],
    ids=["no slope", "the right slope", "a dead zone"],
)
def test_a_window_under_a_tie(inner, verdict):
    def f(x):
        return inner(x - 0.5).max()

    report = jaxcheck.check(f, array(0.5, 0.5, 0.2))
    assert report.verdict == verdict, report
    assert report.ok or "several elements, the slope is 1 where the gradient gives 0" in flat(
        report
    )
    result = jaxcheck.sweep(f, array([0.5, 0.5, 0.2], [0.9, 0.5, 0.2]))
    assert result.verdicts == (verdict, "pass")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("slope", [0, 1])
@pytest.mark.parametrize(
    ("x", "width"),
    [([1e-5, -2e-5], 1e-4), ([0.0] * 20_000, 1e-4), ([0.0, 0.0], 1e-8)],
    ids=["unequal", "large", "narrower than a step"],
)
def test_a_window_that_itself_makes_the_tie(x, width, slope):
    def f(x):
        return jnp.where(abs(x) < width, 1 + slope * x, jnp.exp(x)).max()

    assert jaxcheck.check(f, array(*x)).ok == bool(slope)


@pytest.mark.parametrize("slope", [0, 1])
def test_the_curvature_of_louder_leaves_hides_no_such_window(slope):
    def f(x, others):
        faint = 2.0**-16 * jnp.where(abs(x) < 1e-4, 1 + slope * x, jnp.exp(x)).max()
        return faint + sum(map(jnp.sin, others))

    assert jaxcheck.check(f, array(1e-5, -2e-5), [0.2, 0.3, 0.4, 0.5, 0.6]).ok == bool(slope)


def floored(z, slope, width):
    """With a slope of 1/2, the second guard gives back what the first takes."""
    safe = jnp.copysign(jnp.maximum(abs(z), width), z)
    return jnp.expm1(safe) / safe + slope * jnp.where(abs(z) < width, z - safe, 0)


def between(z, slope, width):
    safe = jnp.where(is_near := (z > -width) & (z < width), 1, z)
    return jnp.where(is_near, 1 + slope * z, jnp.expm1(safe) / safe)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("guard", [exprel, floored, between])
@pytest.mark.parametrize(
    "detail",
    [
        lambda x: -2 * jax.lax.rsqrt(jnp.maximum(x, 1e-4)),
        lambda x: jnp.tanh(x - 1),
        lambda x: jnp.clip(x, 0, 3),
        lambda x: x**3 / 3,
        abs,
        jax.nn.leaky_relu,
    ],
    ids=["floor", "smooth", "clip", "curved", "corner", "corner by a test"],
)
def test_a_window_beside_a_steep_detail_that_is_no_wider(guard, detail):
    def f(x, place, slope):
        return guard(x - place, slope, 1e-4) + 10 * place * detail(x / place)

    checker = jaxcheck.Checker(f, 1.0, 1.0, 1.0, wrt=0)
    for place in (3e-8, 7e-5):
        assert checker(place, place, 0.5).ok
        report = checker(place, place, 0.0)
        assert report.verdict == "wrong", report
        assert report.leaves[0].worst[0].numeric == pytest.approx(10.5, 1e-3)


@pytest.mark.parametrize(("weight", "verdict"), [(1, "pass"), (0.9, "wrong")])
def test_two_windows_may_take_opposite_slopes(weight, verdict):
    def f(x):
        return exprel(x, 0, 1e-4) + weight * exprel(-x, 0, 1e-6) + x

    assert jaxcheck.check(f, 0.0).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_a_slope_that_two_windows_take_in_turn_is_counted_once(factor, verdict):
    op = with_rule(
        lambda x: exprel(exprel(x, 0, 1e-4) - 1, 0, 1e-6),
        lambda g, x: factor * g / 4,
    )
    assert jaxcheck.check(op, 0.0).verdict == verdict


def test_a_faint_window_is_not_cleared_by_the_noise_of_another_output():
    def f(x):
        return jnp.stack([jnp.cos(x - x), 1e-10 * floored(x + 2e-5, 0, 1e-5)])

    assert jaxcheck.check(f, -2e-5).verdict == "wrong"


@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (0.5, "pass")])
def test_another_outputs_slope_earns_a_guard_no_rounding(slope, verdict):
    def f(x):
        return jnp.stack([exprel(x - 0.75, slope, 1e-7), 100 * x])

    assert jaxcheck.check(f, jnp.bfloat16(0.75)).verdict == verdict


@pytest.mark.parametrize(("ramp", "jumps"), [(2, False), (0, True)])
def test_corners_that_add_up_to_a_line_through_the_point_are_no_jump(ramp, jumps):
    def measure(steps):
        up = np.where(steps < 1e-4, ramp * np.maximum(steps - 5e-5, 0), steps)
        return np.array([up, -up, 1 + 0 * up])

    steps = 4e-3 * 1.9 ** np.arange(-44, 6)[None]
    window = Window(steps, *measure(steps), unit=2.0**-52)
    assert window.is_hole and window.jumps(measure, window.is_hole) == jumps


@pytest.mark.slow
def test_the_many_edges_of_a_wide_guard_in_a_network_are_no_window():
    rng = np.random.default_rng(0)
    rng.normal(size=4 * 48 * 48 + 16 * 48)
    layers = [(array(*rng.normal(size=(48, 48))) / 48**0.5 * 2, jnp.zeros(48)) for _ in range(4)]
    data = array(*rng.normal(size=(16, 48)))

    def loss(layers):
        x = data
        for weights, bias in layers:
            x = x @ weights + bias
            x = jnp.where(abs(x) > 0.01, x, 0)
        return (x**2).mean()

    assert jaxcheck.check(loss, layers).verdict == "pass"


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0, "wrong")])
def test_a_window_within_a_hair_of_the_end_of_the_domain(slope, verdict):
    def f(x):
        return exprel(x, slope, 1e-7) + 1e-3 * jnp.sqrt(x + 7e-3)

    assert jaxcheck.check(f, 0.0).verdict == verdict


def test_a_window_under_a_tie_beside_a_jump():
    def f(x):
        return exprel(x - 0.75, 0, 1e-4).max() + 3e-3 * (x - 0.75 + 1e-8 > 0).sum()

    assert jaxcheck.check(f, array(0.75, 0.75)).verdict == "inconclusive"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "term", [lambda x: 1e3 * x * x, abs, lambda x: 10 * x * x], ids=["steep", "corner", "curved"]
)
def test_a_window_in_a_large_leaf_beside_a_penalty(term):
    def f(x, slope):
        return (exprel(x, slope, 1e-4) + 3 * term(x)).sum()

    x = randn(3000).at[77].set(5e-5)
    checker = jaxcheck.Checker(f, x, 0.0, wrt=0, method="directions")
    assert checker(x, 0.5).verdict == "pass"
    report = checker(x, 0.0)
    assert report.verdict == "wrong" and report.leaves[0].worst[0].index == (77,)


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0, "wrong")])
def test_a_window_inside_a_loop(slope, verdict):
    def f(x):
        def step(total, shift):
            return total + exprel(x - shift, slope, 1e-4) + 10 * abs(x - 1.00002), None

        return jax.lax.scan(step, 0 * x, array(0.5, 1))[0]

    assert jaxcheck.check(f, 1.0).verdict == verdict


@pytest.mark.parametrize(("inside", "is_ok"), [("patched", False), ("dead zone", True)])
def test_a_flat_window_between_two_slopes(inside, is_ok):
    def f(x):
        z = jnp.where(abs(x) < 1e-5, 0, x) if inside == "patched" else x - jnp.clip(x, -1e-5, 1e-5)
        return jnp.maximum(z, 2 * z)

    assert jaxcheck.check(f, 0.0).ok == is_ok


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0, "wrong")])
def test_a_window_as_wide_as_a_leaf_of_tiny_units(slope, verdict):
    report = jaxcheck.check(lambda x: exprel(x / 1e-6, slope, 1e-7).sum(), array(3e-17, 1e-9))
    assert report.verdict == verdict, report


@pytest.mark.sampled(2)
@pytest.mark.parametrize("width", [1e-9, 1e-7])
@pytest.mark.parametrize(("lost", "verdict"), [(0, "pass"), (1e-5, "wrong")])
def test_a_guard_of_sinc_that_is_too_narrow_to_change_a_value(width, lost, verdict):
    def f(x):
        safe = jnp.where(is_near := abs(x) < width, 1, x)
        return jnp.where(is_near, 1, jnp.sin(safe) / safe + lost * safe).sum()

    assert jaxcheck.check(f, array(0.6 * width, 0.3, 1)).verdict == verdict


def test_the_curvature_of_another_term_excuses_no_guard(x64):
    assert not jaxcheck.check(lambda x: 1e8 + 1e6 * x**2 + 0.01 * exprel(x, 0, 1e-9), 3e-10).ok


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "nonsmooth"), (0, "wrong")])
def test_a_window_on_a_kink(slope, verdict):
    def f(x):
        return exprel(x - x.max(), slope, 1e-4) @ array(1, -2, 0.5, 3)

    assert jaxcheck.check(f, array(-0.12, 0.7, -0.12, 0.7)).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "nonsmooth"), (0, "inconclusive")])
def test_a_window_under_a_tie_with_another_leaf(slope, verdict):
    def f(x, y):
        return jnp.maximum(exprel(x - 0.5, slope, 1e-4), exprel(0.3 - y, slope, 1e-4))

    report = jaxcheck.check(f, 0.5, 0.3)
    assert report.verdict == verdict
    assert report.ok or f"helpers.py:{line_of(exprel, 'abs(z)')} seems to take" in flat(report)
    assert jaxcheck.check(f, 0.5, 0.1).verdict == "pass"


@pytest.mark.parametrize("factor", [1, 1e-5])
def test_a_noisy_staircase_is_not_taken_for_flat_however_small_it_is(x64, factor):
    def f(x):
        return factor * jnp.log(1 - jax.nn.sigmoid(cubic_root(x, 48) + 25)) @ array(1, -2)

    assert jaxcheck.check(f, array(-0.83, -0.12, dtype="float64")).verdict == "wrong"


@pytest.mark.parametrize(("width", "is_ok"), [(1e-4, False), (0.3, True)])
def test_a_floor_that_keeps_the_sign_of_a_distance_from_the_maximum(width, is_ok):
    def f(x):
        below = x - x.max()
        floored = jnp.copysign(jnp.maximum(abs(below), width), below)
        return (jnp.log1p(floored) / floored) @ array(1, -2, 0.5, 3)

    assert jaxcheck.check(f, jnp.full(4, 1.3)).ok == is_ok


@pytest.mark.parametrize("has_tanh", [True, False])
def test_the_asymptote_of_a_smooth_function_is_no_outline(x64, has_tanh):
    def f(x):
        return jnp.where(x > -1e9, x + jnp.tanh(x + jnp.tanh(x)) / 2, 0)

    op = with_rule(f, lambda g, x: g * (jax.grad(f)(x) if has_tanh else 1))
    assert jaxcheck.check(lambda x: op(x / 1e-6) + 3.1e-7, 3.1e-7).ok == has_tanh


def signed_floor(x, width):
    return jnp.copysign(jnp.maximum(abs(x), width), x)


@pytest.mark.parametrize(
    ("width", "offset", "verdict"),
    [(1e-6, 25, "wrong"), (1e-6, 28, "inconclusive"), (0.3, 25, "nonsmooth")],
)
def test_a_guard_whose_edge_is_lost_in_noise_does_not_pass(x64, width, offset, verdict):
    def f(x):
        z = signed_floor(x - 1.0000001, width)
        y = jnp.expm1(z) / z
        return jnp.log(1 - jax.nn.sigmoid(jnp.expm1(y) / y + offset)).sum()

    report = jaxcheck.check(f, array(1.0000001, 1.0000001, dtype="float64"))
    assert report.verdict == verdict, report
    words = ". It takes one branch" if verdict == "wrong" else " seems to take"
    assert report.ok or f"test_windows.py:{line_of(signed_floor, 'return')}{words}" in flat(report)


@pytest.mark.parametrize("method", ["coordinates", "directions"])
@pytest.mark.parametrize("offset", [30, 34])
def test_a_guard_whose_whole_slope_is_lost_in_noise_does_not_pass(x64, offset, method):
    def f(x):
        return jnp.log(1 - jax.nn.sigmoid(exprel(x - 1, 0, 1e-6) + offset)).sum()

    report = jaxcheck.check(f, array(1, 1, dtype="float64"), method=method)
    assert report.verdict == "inconclusive" and "narrow guard" in flat(report), report


def drowned(z):
    return jnp.log(1 - jax.nn.sigmoid(exprel(z, 0, 1e-6) + 30))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (drowned(x - 1) + x + 50 * (x - 1) ** 2).sum(),
        lambda x: drowned(x.max() - 1),
        untraceable(lambda x: (drowned(x - 1) + x + 50 * (x - 1) ** 2).sum()),
    ],
    ids=["curved", "tied", "eager"],
)
def test_neither_curvature_nor_a_tie_hides_a_guard_that_is_lost_in_noise(x64, f):
    report = jaxcheck.check(f, array(1, 1, dtype="float64"))
    assert report.verdict == "inconclusive" and "narrow guard" in flat(report), report


def test_a_guard_that_is_lost_in_noise_does_not_pass_at_a_tiny_input(x64):
    assert jaxcheck.check(lambda x: drowned(x) + x + 50 * x**2, 1e-20).verdict == "inconclusive"


@pytest.mark.parametrize(("x", "offset"), [(0, 0), (1, 100)])
def test_a_guard_that_is_lost_in_noise_does_not_pass_in_float32(x, offset):
    def f(y):
        return jnp.log(1 - jax.nn.sigmoid(exprel(y - x, 0, 1e-6) + 13)) + y + offset

    assert jaxcheck.check(f, float(x), widen="float32").verdict == "inconclusive"


@pytest.mark.parametrize("value", [300, 3000, 30000])
@pytest.mark.parametrize("offset", [8, 12])
def test_a_large_value_does_not_hide_a_noisy_guard_beside_curvature_in_float32(value, offset):
    def f(x):
        guarded = jnp.log(1 - jax.nn.sigmoid(exprel(x - 1, 0, 1e-6) + offset))
        return value + guarded + x + 5 * (x - 1) ** 2

    assert jaxcheck.check(f, 1.0, widen="float32").verdict in ("wrong", "inconclusive")


@pytest.mark.parametrize(("weight", "is_ok"), [(0, True), (0.003, False), (0.3, False)])
def test_the_kinks_of_a_network_excuse_no_window_under_a_large_value(weight, is_ok):
    inputs, *weights = (randn(16, 16, seed=n, scale=0.5 if n else 1) for n in range(3))

    def f(w):
        errors = jax.nn.relu(jax.nn.relu(inputs @ w) @ weights[1])
        loss = jnp.where(abs(errors) < 1, errors**2 / 2, abs(errors) - 0.5).mean()
        guarded = jnp.log(1 - jax.nn.sigmoid(exprel(w[0, 0] - weights[0][0, 0], 0, 1e-6) + 8))
        return 100 + loss + (weight * guarded if weight else 0)

    assert jaxcheck.check(f, weights[0], widen="float32").ok == is_ok


@pytest.mark.parametrize("offset", [30, 34])
def test_a_special_case_that_is_lost_in_noise_does_not_pass(x64, offset):
    def f(x):
        z = jnp.where(x == 1, 1, x - 1)
        return jnp.log(1 - jax.nn.sigmoid(jnp.where(x == 1, 1, jnp.expm1(z) / z) + offset)) + x

    assert jaxcheck.check(f, 1.0).verdict == "inconclusive"


def test_a_guard_that_is_lost_in_noise_is_named_if_it_is_the_only_one(x64):
    def f(x):
        return drowned(x - 1) + x

    assert f"helpers.py:{line_of(exprel, '< width')} seems" in flat(jaxcheck.check(f, 1.0))
    other = jaxcheck.check(lambda x: f(x) + jnp.where(x < 3, x**2, 0), 1.0)
    assert "a narrow guard seems" in flat(other)


@pytest.mark.parametrize(("weight", "verdict"), [(0, "pass"), (1e-13, "wrong")])
def test_the_curvature_of_a_faint_tail_is_no_window(x64, weight, verdict):
    def f(x):
        tail = jnp.where(x < 99, jax.nn.sigmoid(-x) ** 2, 0)
        return 1 + tail + (weight * exprel(x - 16, 0, 1e-6) if weight else 0)

    report = jaxcheck.check(f, 16.0)
    assert report.verdict == verdict
    # The sum swallows a part of each step, and is not to blame for that.
    assert [x.name for x in report.culprits] == ["where"] * (verdict == "wrong")


def test_slight_noise_does_not_hide_a_guard_in_a_python_if(x64):
    def f(x):
        y = 1 + 0 * x if abs(x - 1) < 1e-6 else jnp.expm1(x - 1) / (x - 1)
        return jnp.log(1 - jax.nn.sigmoid(y + 22.8)) + x

    assert jaxcheck.check(f, 1.0).verdict == "inconclusive"


@pytest.mark.parametrize("wrap", [lambda f: f, untraceable], ids=["traced", "eager"])
def test_a_fast_wave_beside_a_wide_guard_is_not_taken_for_noise(wrap):
    f = wrap(lambda x: jnp.where(x < 3, jnp.sin(300 * x), 0).sum())
    assert jaxcheck.check(f, jnp.ones(2)).verdict == "pass"


def test_a_narrow_dead_zone_passes_where_the_slope_beside_it_can_be_measured(x64):
    def f(x):
        return (x - jnp.clip(x, -1e-6, 1e-6) + 1e6).sum()

    assert jaxcheck.check(f, array(0, 1, dtype="float64")).verdict == "pass"


@pytest.mark.parametrize(("width", "is_ok"), [(1e-7, False), (0.3, True)])
def test_a_floor_whose_sign_jumps_at_a_tie_does_not_pass(width, is_ok):
    def f(x):
        y = jnp.log1p(jnp.tanh(x)) / jnp.tanh(x)
        z = signed_floor(jnp.tanh(y - y.max()), width)
        return jnp.tanh(jnp.log1p(z) / z) @ array(1, -2, 0.5, 3)

    assert jaxcheck.check(f, jnp.ones(4)).ok == is_ok


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0, "wrong")])
def test_a_faint_element_whose_window_is_wider_than_the_input(slope, verdict):
    report = jaxcheck.check(lambda x: jnp.stack([exprel(x, slope, 1e-6), 1e8 * x]), 3e-8)
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("slope", "is_ok"), [(0.5, True), (0, False), (2, False)])
def test_a_rule_for_a_window_at_a_tie_may_mix_the_slopes_of_its_sides(slope, is_ok):
    op = with_rule(lambda z: exprel(z, 0, 1e-7), lambda g, z: g * jax.grad(exprel)(z, slope, 1e-7))

    def f(x):
        return jax.vmap(op)(x - x.max()) @ array(1, -2, 0.5)

    report = jaxcheck.check(f, jnp.full(3, 1.3))
    assert report.ok == is_ok, report


def cubic_root(x, rounds=64):
    def halve(_, ends):
        y = (ends[0] + ends[1]) / 2
        return jnp.where(y**3 + y < x, y, ends[0]), jnp.where(y**3 + y < x, ends[1], y)

    return jax.lax.fori_loop(0, rounds, halve, (jnp.full_like(x, -8), jnp.full_like(x, 8)))[1]


solved_cubic = with_rule(lambda x: cubic_root(x), lambda g, x: g / (3 * cubic_root(x) ** 2 + 1))


def test_noise_that_follows_a_bisection_does_not_hide_a_guard(x64):
    def f(x):
        return jnp.log(1 - jax.nn.sigmoid(solved_cubic(exprel(x, 0, 1e-7)) + 25))

    assert not jaxcheck.check(f, 3e-8).ok


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (200, "imprecise")])
def test_a_cast_before_a_bisection_sets_the_limit(offset, verdict):
    def f(x):
        return solved_cubic(jnp.sin((x + offset).astype("bfloat16")).astype(x.dtype)).sum()

    assert jaxcheck.check(f, array(1.45, 1.5, 1.4)).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0, "wrong")])
def test_a_window_that_leaves_a_leaf_no_effect_beside_a_large_element(x64, slope, verdict):
    def f(x):
        return jnp.stack([1e6 + 0 * x, 1e-10 * exprel(x - 3e-8, slope, 1e-4)])

    assert jaxcheck.check(f, 3e-8).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(1, "pass"), (1.0001, "wrong")])
@pytest.mark.parametrize("x", [1 + 3e-6, 1 - 9e-6])
def test_a_rule_may_give_the_slope_at_the_middle_of_its_window(x64, x, slope, verdict):
    op = with_rule(lambda x: guarded(x), lambda g, x: g * jax.grad(guarded)(x, slope * np.e / 2))
    assert jaxcheck.check(op, x).verdict == verdict


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("x", "width"), [(0.0, 1e-5), (0.0, 1e-7), (1.0, 1e-6)])
@pytest.mark.parametrize(
    ("op", "verdict"),
    [
        (lambda z, w: jnp.sign(z) * jnp.maximum(abs(z) - w, 0), "pass"),
        (lambda z, w: with_rule(lambda z: z - jnp.clip(z, -w, w), lambda g, z: g)(z), "wrong"),
        (lambda z, w: jnp.where(abs(z) < w, 0, z), "wrong"),
        (lambda z, w: jnp.where(abs(z) < w, 0, z - w / 2 * jnp.sign(z)), "wrong"),
    ],
    ids=["soft threshold", "with the slope beyond", "hard threshold", "half of each"],
)
def test_a_dead_zone_is_no_tread_however_narrow(op, verdict, x, width):
    assert jaxcheck.check(lambda y: op(y - x, width), x).verdict == verdict


def test_a_fine_grid_is_called_a_staircase():
    assert "like a staircase" in flat(jaxcheck.check(lambda x: jnp.round(x * 1e5) / 1e5, 0.0))


@pytest.mark.parametrize(("slope", "is_ok"), [(0, True), (1, False)])
def test_a_guarded_distance_between_equal_points(slope, is_ok):
    def f(x, y):
        is_near = (square := ((x - y) ** 2).sum()) < 1e-12
        distance = jnp.where(is_near, 0, jnp.sqrt(jnp.where(is_near, 1, square)))
        return distance + slope * jnp.where(is_near, 0, (x - y).sum())

    assert jaxcheck.check(f, array(1, 2), array(1, 2)).ok == is_ok
