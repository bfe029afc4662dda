"""`hunt`: what it finds, what it leaves alone, and the code that it prints."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from tests.helpers import array, distorted, flat, library, pasted, randn, scaled, wave, with_rule

X = array(0.3, -1.2, 0.7)


def even_with_a_slope_at_zero(x):
    """The fault of `jax.scipy.special.i0` in JAX 0.10."""
    return jnp.exp(jnp.abs(x)) * with_rule(scaled_cosh, scaled_cosh_slope)(x)


def scaled_cosh(x):
    return (1 + jnp.exp(-2 * jnp.abs(x))) / 2


def scaled_cosh_slope(g, x):
    return -g * jnp.sign(x) * jnp.exp(-2 * jnp.abs(x))


def shift_that_keeps_zeros(x):
    """The fault of `jnp.ldexp` in JAX 0.10."""
    return jnp.where(x == 0, x, 8 * x)


def top_vector(a):
    return jnp.linalg.eigh(a + a.T)[1][:, -1] ** 2


def wrong_on_ties(x, y):
    return jnp.where(x == y, 0, x - y)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("f", "args", "verdict", "is_it"),
    [
        (lambda x: jnp.linalg.norm(x) ** 2, (X,), "nonfinite", lambda x: not x.any()),
        (lambda x: 1 / (1 + jnp.exp(-x)), (0.3,), "nonfinite", lambda x: x == -100),
        (even_with_a_slope_at_zero, (0.7,), "wrong", lambda x: x == 0),
        (shift_that_keeps_zeros, (X,), "wrong", lambda x: not x.any()),
        (top_vector, (randn(3, 3),), "nonfinite", lambda a: len(set(np.linalg.eigvals(a))) < 3),
        (wrong_on_ties, (X, 2 * X), "wrong", lambda x, y: (x == y).any()),
        (lambda x: jnp.tanh(1e7 * (1 - jnp.cos(x / 99))), (50.0,), "imprecise", lambda x: x < 1),
        (
            distorted(jnp.square, lambda g, x: jnp.where(abs(x) > 5, jnp.sign(x) * g / x, g)),
            (X,),
            "wrong",
            lambda x: 5 < abs(x).max() <= 10,
        ),
    ],
    ids=["norm", "sigmoid", "i0", "ldexp", "eigh", "ties", "cancellation", "clip"],
)
def test_it_finds_and_simplifies_a_fault_and_prints_a_test(f, args, verdict, is_it):
    assert jaxcheck.check(f, *args).ok
    found = jaxcheck.hunt(f, *args)
    assert not found.ok
    assert found.worst.verdict == verdict
    assert is_it(*found.worst_args), found
    assert pasted(found, **{"f": f, f.__name__: f}).verdict == verdict


@pytest.mark.sampled(2)
@pytest.mark.parametrize("f", [jax.nn.relu, jnp.sin, jnp.tanh, jax.nn.softmax, jnp.log])
def test_it_leaves_sound_functions_alone(f, dtype):
    found = jaxcheck.hunt(f, jnp.abs(X).astype(dtype))
    assert found.ok, found
    assert len(found) > 100


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: 1 / x,
        lambda x: optax.losses.huber_loss(x[:2], x[1:]),
        lambda x: optax.losses.softmax_cross_entropy_with_integer_labels(x, 1),
        lambda x: x + jnp.sin(x),
    ],
    ids=["the true gradient overflows", "terms cancel", "the value vanishes", "unresolved"],
)
def test_no_false_alarm_where_floats_run_out(f):
    assert (found := jaxcheck.hunt(f, X)).ok, found


def test_the_printed_code_does_not_name_the_sound_function_that_a_faulty_one_wraps():
    faulty = scaled(wave, 2.0)
    assert pasted(jaxcheck.hunt(faulty, X, points=5), f=faulty, wave=wave).verdict == "wrong"


def test_points_where_f_is_not_finite_are_left_out():
    found = jaxcheck.hunt(jnp.log, 2.0, points=40)
    assert found.ok
    assert 5 < len(found) < 40
    assert f"Tried 40 points, and left out {40 - len(found)} where f is not finite" in flat(found)


@pytest.mark.slow
def test_each_verdict_belongs_to_the_arguments_at_its_point():
    def f(x, ids):
        return distorted(jnp.log, lambda g, x: jnp.where(x > 5, 2 * g, g))(x[ids])

    x, ids = jnp.abs(X), jnp.array([0, 2])
    found = jaxcheck.hunt(f, x, ids, vary=["values", "integers"], points=100)
    points = [found.args_at(n) for n in range(len(found))]
    assert jax.tree.all(jax.tree.map(np.array_equal, points[0], (x, ids)))
    assert len({tuple(ids.tolist()) for _, ids in points}) > 1
    is_faulty = [bool((x[ids] > 5).any()) for x, ids in points]
    assert any(is_faulty) and [verdict == "wrong" for verdict in found.verdicts] == is_faulty


@pytest.mark.slow
def test_a_fault_at_the_example_counts_and_the_seed_repeats_a_hunt():
    first, again, other = (
        jaxcheck.hunt(scaled(wave, 1.1), X, seed=n, points=99) for n in (1, 1, 2)
    )
    assert first.verdicts[0] == "wrong"
    np.testing.assert_array_equal(first.max_errors, again.max_errors)
    assert not np.array_equal(first.max_errors, other.max_errors)


@pytest.mark.slow
def test_loops_that_never_end_at_some_inputs():
    def root(x):
        return jax.lax.while_loop(
            lambda y: jnp.abs(y * y - x) > 1e-6 * jnp.abs(x), lambda y: (y + x / y) / 2, x + 1
        )

    f = with_rule(root, lambda g, x: g / (2 * root(x)))
    found = jaxcheck.hunt(f, 2.0, points=60)
    assert "where f is not finite" in flat(found)
    assert found.verdicts[0] == "pass"


@dataclasses.dataclass
class Box:
    w: jax.Array
    label: str = "box"


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("params", "pick"),
    [
        ({"big": randn(20, 20), "w": X, "n": jnp.arange(2), "on": True}, lambda p: p["w"]),
        ([randn(20, 20), (np.asarray(X),)], lambda p: p[1][0]),
        (randn(20, 20), lambda p: p[0, :1]),
        (Box(X), lambda p: p.w),
        (lambda: library("equinox").nn.Linear(3, 2, key=jax.random.key(0)), lambda p: p.bias),
    ],
    ids=["dict", "list", "large", "dataclass", "module"],
)
def test_the_printed_code_serves_any_arguments(params, pick):
    params = params() if callable(params) else params

    def loss(params, key, *, power):
        return jnp.linalg.norm(pick(params)) ** power + jax.random.normal(key)

    options = {"kwargs": {"power": 2}, "seed": 3, "points": 30}
    found = jaxcheck.hunt(loss, params, jax.random.key(1), **options)
    assert len(str(found)) < 2000
    report = pasted(found, loss=loss, params=params)
    assert (report.verdict, report.seed) == ("nonfinite", 3)


def test_a_convolution_with_a_filter_for_each_point():
    found = jaxcheck.hunt(jnp.convolve, X, 2 * X)
    assert found.ok and len(found) > 400


@pytest.mark.slow
def test_a_point_too_large_to_write_out_is_found_again_by_the_printed_code():
    def spread(x):
        return distorted(jnp.sin, halved)(x)

    def halved(g, x):
        return jnp.where((jnp.std(x) > 20) & (jnp.median(abs(x)) > 20), g / 2, g)

    found = jaxcheck.hunt(spread, x := randn(200), points=150)
    assert "worst_args  # Too large" in str(found)
    assert pasted(found, spread=spread, x=x).verdict == "wrong"


@pytest.mark.sampled(1)
@pytest.mark.parametrize("f", [jnp.fmod, lambda x, period: x - period * jnp.round(x / period)])
def test_a_period_too_short_for_any_step_is_left_out_and_no_other(f):
    assert (found := jaxcheck.hunt(f, 0.7, 1.6)).verdict != "wrong", found
    faulty = distorted(f, lambda g, x: jnp.where(x > 50, 2 * g, g))
    assert jaxcheck.hunt(faulty, 0.7, 1.6, wrt=0, points=60).verdict == "wrong"


@pytest.mark.slow
def test_a_failure_that_the_example_has_is_simplified_too():
    found = jaxcheck.hunt(scaled(wave, 2), array(0.3712, -1.284, 2.913))
    assert found.verdict == "wrong" and np.array_equal(found.worst_args[0], [1, 1, 1])
    assert pasted(found, wave=scaled(wave, 2), f=scaled(wave, 2)).verdict == "wrong"
