"""Narrow guards under a tie that no one coordinate, and no move of all alike, leads out of."""

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from tests.helpers import array, exprel, flat, line_of, treat_as_large, untraceable


def mended(z):
    return exprel(z, 0.5)


def dead_zone(z):
    return jnp.where(abs(z) < 1e-6, 0, z - 1e-6 * jnp.sign(z))


def margin(x):
    return jnp.maximum(x[0] - 1, 1 - x[1])


ONES = array(1, 1)
MANY = jnp.concatenate([ONES, jnp.linspace(2, 3, 5000)])
CASES = {
    "opposite operands": (lambda op, x: op(margin(x)), ONES),
    "three operands": (lambda op, x: op(((x - 1) * array(1, -2, 0.5)).max()), array(1, 1, 1)),
    "a steep term": (lambda op, x: op(margin(x)) + 30 * x @ x, ONES),
    "a kink at the point": (lambda op, x: op(x[0] - 1) + 3 * abs(x.sum() - 2), ONES),
    "a kink within a hair": (lambda op, x: op(margin(x)) + 3 * abs(x[0] - 1.001), ONES),
    "a large leaf": (lambda op, x: op(margin(x)) + jnp.sin(x).sum() / 100, MANY),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", CASES)
def test_the_move_that_leaves_the_window_on_both_sides_is_found(case):
    f, x = CASES[case]
    report = jaxcheck.check(lambda x: f(exprel, x), x)
    assert report.verdict == "wrong" and "Beyond that window" in flat(report), report
    assert jaxcheck.check(lambda x: f(mended, x), x)
    assert jaxcheck.check(lambda x: f(dead_zone, x), x)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", CASES)
def test_it_is_found_in_tiny_units(case):
    f, x = CASES[case]
    assert not jaxcheck.check(lambda x: f(exprel, 2.0**24 * x), x / 2.0**24)
    assert jaxcheck.check(lambda x: f(mended, 2.0**24 * x), x / 2.0**24)
    assert jaxcheck.check(lambda x: f(dead_zone, 2.0**24 * x), x / 2.0**24)


def floored(z):
    z = jnp.copysign(jnp.maximum(abs(z), 1e-4), z)
    return jnp.log1p(z) / z


@pytest.mark.sampled(3)
@pytest.mark.parametrize("leak", [0.05, 0.2, 0.5, 2, 5])
@pytest.mark.parametrize(
    "guard", [floored, lambda z: exprel(z, width=1e-5)], ids=["floor", "where"]
)
def test_a_leaky_relu_makes_the_window_lopsided(guard, leak):
    def check(op):
        return jaxcheck.check(lambda x: op(jnp.maximum(x - 1.9, leak * (x - 1.9))), array(1.9))

    assert not check(guard)
    assert check(mended) and check(dead_zone)


@pytest.mark.parametrize(("op", "verdict"), [(exprel, "wrong"), (mended, "nonsmooth")])
def test_it_is_found_in_an_eager_function_and_in_a_sweep(op, verdict):
    def f(x):
        return op(margin(x))

    assert jaxcheck.check(untraceable(f), ONES).verdict == verdict
    points = array([1, 1], [2, 1], [1, 1])
    assert jaxcheck.sweep(f, points).verdicts == (verdict, "pass", verdict)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "verdict"), [(exprel, "wrong"), (mended, "nonsmooth")])
def test_it_is_found_in_a_large_model_that_is_on_a_kink(op, verdict, monkeypatch):
    treat_as_large(monkeypatch, MANY.size)
    assert jaxcheck.check(lambda x: op(margin(x)) + abs(x[-1] - 3), MANY).verdict == verdict


@pytest.mark.parametrize("op", [exprel, mended, dead_zone])
def test_a_move_through_two_leaves_leaves_both_in_doubt(op):
    report = jaxcheck.check(lambda x, y: op(margin((x, y))) + x * y, 1.0, 1.0)
    if op is exprel:
        assert [leaf.verdict for leaf in report.leaves] == ["inconclusive"] * 2
        assert f"py:{line_of(exprel, 'abs(z)')} seems to take" in flat(report)
        assert not report.leaves[0].worst
    else:
        assert report


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("op", "verdict"), [(exprel, "inconclusive"), (mended, "nonsmooth")])
@pytest.mark.parametrize(("speed", "top"), [(1, 1), (0.02, 1), (1, 1e-5)])
def test_a_window_that_a_tie_bends_to_a_corner_does_not_pass(speed, top, op, verdict):
    def f(x):
        return op(speed * (x - x.max())) @ array(1, -1.2, 0.5)

    assert jaxcheck.check(f, array(top, top - 0.1, top)).verdict == verdict


def test_a_zero_that_mixes_the_pieces_beyond_the_window_is_right():
    assert jaxcheck.check(lambda x: exprel(x - x.max()) @ array(1, 2, 0.5), array(1, 1, 1))


def test_kinks_on_both_sides_of_the_point_are_no_window():
    def f(x):
        return jax.nn.relu(x - 1.001).sum() + jnp.where(x < 0.999, x - 0.999, 0).sum()

    assert jaxcheck.check(f, ONES).verdict == "pass"


@pytest.mark.parametrize("x", [1e-6, 4e-6, 5e-5])
def test_the_slope_of_a_windows_middle_is_accepted_in_two_leaves(x):
    def sinc(z):
        safe = jnp.where(is_near := abs(z) < 1e-4, 1, z)
        return jnp.where(is_near, 1, jnp.sin(safe) / safe)

    assert jaxcheck.check(lambda x, y: sinc(x) + sinc(y), x, x)


def test_far_more_curvature_than_slope_hides_no_window():
    report = jaxcheck.check(lambda x: exprel(margin(x)) + 2e3 * ((x - 1) ** 2).sum(), ONES)
    assert not report


@pytest.mark.sampled(2)
@pytest.mark.parametrize("value", [1e3, 1e5, 1e7, 1e9])
def test_the_rounding_of_a_large_value_is_no_dead_zone(value):
    assert not jaxcheck.check(lambda x: value + exprel(margin(x)) + x @ x, ONES)


def test_empty_complex_and_infinite_leaves_stand_beside_it():
    def f(x, empty, z, mask):
        return exprel(margin(x)) + empty.sum() + abs(z) + jnp.exp(mask).sum()

    report = jaxcheck.check(f, ONES, jnp.zeros(0), 1 + 2j, array(0.5, -jnp.inf))
    assert [leaf.name for leaf in report.leaves if not leaf.ok] == ["x"]


def test_a_leaf_that_only_feels_the_move_is_not_doubted():
    def f(x, y):
        z = x / (exprel(y / 1000, width=1e-4) ** 2 + 1)
        return jnp.where(abs(z) < 0.15, 1 - z**2 / 6, jnp.sin(z) / z)

    report = jaxcheck.check(f, array(-0.12, -1.7), array(0, 1000))
    assert [leaf.verdict for leaf in report.leaves] == ["pass", "wrong"]


def test_a_large_value_hides_no_window_whose_elements_each_flip_one_way():
    def f(x):
        return 1e3 + exprel(x - x.max()) @ array(1, -1.2, 0.5)

    assert jaxcheck.check(f, array(1, 0.9, 1), widen="float32").verdict == "inconclusive"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("width", "place"), [(1e-4, 0.5), (1e-3, -0.2)])
@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (0.5, "nonsmooth")])
def test_the_tie_may_lie_off_the_middle_of_the_window(slope, verdict, width, place):
    report = jaxcheck.check(lambda x: exprel(margin(x) + place * width, slope, width), ONES)
    assert report.verdict == verdict, report


def test_a_pit_under_a_tie_is_no_window():
    def f(x):
        return jnp.where(abs(z := margin(x)) < 1e-4, -0.1, z)

    assert jaxcheck.check(f, ONES)


@pytest.mark.parametrize("slope", [0, 0.5])
def test_the_smaller_of_two_tied_leaves_must_leave_the_window_too(slope):
    def f(x, y):
        return exprel(jnp.maximum(x + 1.7, (y + 0.4) / 2), slope, 1e-4)

    assert jaxcheck.check(f, array(-1.7, -0.4), array(-0.4, -0.12)).ok == bool(slope)


@pytest.mark.parametrize(("op", "verdict"), [(mended, "nonsmooth"), (exprel, "inconclusive")])
@pytest.mark.parametrize("join", [lambda y, z: (y, 1e-8 * z), lambda y, z: y + z], ids=["", "sum"])
def test_a_loud_kink_in_another_leaf_does_not_hide_it(join, op, verdict):
    def f(x, y, z):
        return join(jnp.sin(x).max(), 1e-5 * op(jnp.maximum(y - 1, 1 - z)))

    report = jaxcheck.check(f, array(1, 1, 1, 0.2), 1.0, 1.0)
    assert report.verdict == verdict, report
