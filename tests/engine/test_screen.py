"""The plain points of a sweep are passed on the device, and no other point is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._engine import sweep
from jaxcheck._evaluate import vmapped
from jaxcheck._numerics.arrays import typical
from jaxcheck._verify import screen
from tests.helpers import distorted, randn, wave, with_rule

# Each function goes wrong only at a point whose first element is near 7.
POINTS, ODD = np.array(0.5 + abs(randn(40, 3)) / 2), 11
POINTS[ODD, 0] = 7


def is_odd(x):
    return x[0] > 6


@pytest.fixture(autouse=True)
def on_host(monkeypatch):
    """The first element of each point that the host judges in a batch."""
    seen, batch = [], sweep.Sweeper._batch

    def spy(sweeper, programs, points):
        seen.extend(points.values[0][:, 0])
        return batch(sweeper, programs, points)

    monkeypatch.setattr(screen, "FEWEST_IN_ALL", 1)
    monkeypatch.setattr(sweep.Sweeper, "_batch", spy)
    return seen


def changed(change, function=wave):
    return distorted(function, lambda g, x: jnp.where(is_odd(x), change(g), g))


def faint_output(x):
    small = distorted(wave, lambda g, x: jnp.where(is_odd(x), -g, g))(x)[1]
    return jnp.stack([x.sum(), jnp.exp(-4 * x[0] ** 2 / 7) * small + 0 * x[2]])


def clipped_cotangent(g, x):
    return jnp.where(is_odd(x), abs(g), g) * jnp.cos(x)


def in_eight_bits(g):
    return (1.1 * g).astype("float8_e5m2").astype(g.dtype) / 1.1


def subdued(x):
    """Its last element is too faint for the limit of the others, and not for their differences."""
    return x * jnp.array([1, 1, 0.02]) + 0 * x.sum()


def coarse_in_the_last(g, x):
    coarse = jax.lax.optimization_barrier(subdued(g) + 2**15) - 2**15
    return jnp.where(is_odd(x) & (jnp.arange(3) == 2), coarse, subdued(g))


CASES = {
    "a small factor": (lambda x: changed(lambda g: 1.00001 * g)(x).sum(), "wrong"),
    "a kink": (lambda x: wave(x).sum() + 1e-4 * abs(x[0] - 7), "nonsmooth"),
    "a window": (lambda x: jnp.where(abs(x - 7) < 1e-3, 49, x**2).sum(), "wrong"),
    "not linear": (with_rule(lambda x: wave(x).sum(), clipped_cotangent), "wrong"),
    "a faint output": (faint_output, "wrong"),
    "rounding": (lambda x: changed(in_eight_bits)(x).sum(), "imprecise"),
    "rounding of a subdued element": (with_rule(subdued, coarse_in_the_last), "imprecise"),
    "not finite in float32": (lambda x: x.sum() + 1 / (1 + jnp.exp(13 * x[0])), "nonfinite"),
    "a stop": (lambda x: jnp.where(x > 6, jax.lax.stop_gradient(x), x) @ x, "stopped"),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", CASES)
def test_the_odd_point_comes_to_the_host_and_few_others_do(name, on_host):
    f, verdict = CASES[name]
    result = jaxcheck.sweep(f, POINTS)
    assert result.verdicts == tuple(verdict if n == ODD else "pass" for n in range(len(POINTS)))
    assert 7 in on_host and len(on_host) <= 4


def test_a_window_that_noise_hides_from_every_step_is_not_passed(x64, on_host):
    def f(x):
        inner = jnp.where(abs(x[0] - 7) < 1e-6, 7, x[0]) / 7
        return jnp.log(1 - jax.nn.sigmoid(inner + 34 * is_odd(x))) + wave(x).sum()

    result = jaxcheck.sweep(f, POINTS.astype("float64"))
    assert np.flatnonzero([not x.ok for x in result.verdicts]) == [ODD]
    assert len(on_host) <= 4


def test_a_backward_pass_that_chooses_otherwise_than_your_run_is_not_passed():
    def route(x):
        return x[x.astype("bfloat16").argmax()] + x.sum()

    points = np.sort(POINTS) * np.float32([1, 1.1, 1.2])
    points[ODD] = 7, 7.01, 1  # The first two are equal in bfloat16.
    f = with_rule(route, lambda g, x: g * (jax.nn.one_hot(x.argmax(), 3) + 1))
    assert np.flatnonzero([not x.ok for x in jaxcheck.sweep(f, points).verdicts]) == [ODD]


def test_another_value_under_autodiff_is_not_passed():
    f = jax.custom_vjp(lambda x: wave(x).sum())
    f.defvjp(lambda x: (wave(x).sum() + is_odd(x), x), lambda x, g: (g * jnp.cos(x),))
    assert np.flatnonzero([not x.ok for x in jaxcheck.sweep(f, POINTS).verdicts]) == [ODD]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rounding", "a window", "a faint output"])
def test_the_same_in_float32(name, on_host):
    result = jaxcheck.sweep(CASES[name][0], POINTS, widen="float32")
    assert np.flatnonzero([not x.ok for x in result.verdicts]) == [ODD]
    assert len(on_host) <= 4


def test_float32_does_not_pass_a_gradient_that_it_loses_itself():
    def f(x):
        return wave(x).sum() - jnp.log(jnp.maximum(1 - jax.nn.sigmoid(2.6 * x[0]), 1e-12))

    assert np.flatnonzero(
        [not x.ok for x in jaxcheck.sweep(f, POINTS, widen="float32").verdicts]
    ) == [ODD]


def test_float32_does_not_pass_a_rule_that_is_off_by_less_than_its_error_bars():
    result = jaxcheck.sweep(
        lambda x: changed(lambda g: 1.0002 * g)(x).sum(), POINTS, widen="float32"
    )
    assert np.flatnonzero([not x.ok for x in result.verdicts]) == [ODD]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "options",
    [{}, {"order": 2, "wrt": "w"}, {"device": jax.devices("cpu")}, {"wrt": "x"}],
    ids=["plain", "order 2", "spread", "mapped and fixed"],
)
def test_the_screen_reports_what_the_host_would(options, on_host, monkeypatch):
    def f(x, w, y, unused):
        return jnp.tanh(x @ w) * y, jax.nn.relu(x - 0.1).sum()

    args = POINTS[:ODD], randn(3, 2) / 4, 1 + randn(ODD, 2) / 4, 1.0
    screened = jaxcheck.sweep(f, *args, in_axes=(0, None, 0, None), **options)
    assert len(on_host) < ODD / 2
    monkeypatch.setattr(screen, "FEWEST_IN_ALL", np.inf)
    judged = jaxcheck.sweep(f, *args, in_axes=(0, None, 0, None), **options)
    assert screened.verdicts == judged.verdicts == ("pass",) * ODD
    assert 0.1 < screened.mean_max_error / judged.mean_max_error < 10


@pytest.mark.parametrize("count", [1, 6, 7, 40])
def test_the_device_takes_the_same_scale_as_the_host(count):
    values = np.round(np.array(randn(50, count)))  # With ties and zeros.
    expected = [np.median(abs(x[x != 0])) if x.any() else 1 for x in values]
    assert typical(jnp.asarray(values)).tolist() == typical(values).tolist() == expected


def test_a_few_numbers_for_each_point_are_all_that_is_fetched(monkeypatch):
    fetched, fetch = [], vmapped.to_host
    monkeypatch.setattr(vmapped, "to_host", lambda x: fetched.append(x.size) or fetch(x))
    assert jaxcheck.sweep(lambda x: wave(x).sum(), randn(100, 30)).ok
    assert sum(fetched) == 3 * 100


def test_the_users_limit_on_rounding_holds_there_too():
    assert jaxcheck.sweep(wave, POINTS.astype(jnp.bfloat16)).ok
    assert not jaxcheck.sweep(wave, POINTS.astype(jnp.bfloat16), native_rtol=1e-4).ok


def test_in_half_precision_each_output_is_held_to_the_limit_there(on_host):
    def backward(g, x):
        coarse = jax.lax.optimization_barrier(g / 16 + 512) - 512
        return jnp.where(is_odd(x), coarse, g / 16) + 0 * x

    def f(x):
        return x @ x, with_rule(lambda x: x.sum() / 16, backward)(x)

    result = jaxcheck.sweep(f, POINTS.astype(jnp.bfloat16))
    assert result.verdicts == tuple("imprecise" if n == ODD else "pass" for n in range(len(POINTS)))
    assert len(on_host) <= 4
