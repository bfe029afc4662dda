"""Options, bad calls, and what a check must leave alone."""

import concurrent.futures
import dataclasses
import os
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck import UsageError
from jaxcheck._evaluate import batching
from tests.helpers import array, flat, randn, scaled, wave

PARAMS = {"encoder": {"w": np.ones(2), "b": np.ones(2)}, "decoder": {"w": np.ones(2)}, "n": 3}


def loss(params, batch, *, power=2):
    total = sum(jax.tree.leaves(params))
    return jnp.sum((total * batch) ** power)


@pytest.mark.parametrize(
    ("wrt", "names"),
    [
        (1, ["batch"]),
        ((-1,), ["batch"]),
        ("w", ["params/decoder/w", "params/encoder/w"]),
        ("encoder/*", ["params/encoder/b", "params/encoder/w"]),
        (["dec*/w", 1], ["params/decoder/w", "batch"]),
        ((False, True), ["batch"]),
        (({"encoder": False, "decoder": True, "n": False}, False), ["params/decoder/w"]),
        ({"encoder": {"w": False, "b": True}, "decoder": False, "n": False}, ["params/encoder/b"]),
    ],
)
def test_wrt(wrt, names):
    report = jaxcheck.check(loss, PARAMS, randn(2), wrt=wrt)
    assert report.ok and [leaf.name for leaf in report.leaves] == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": "encodr"}, "Did you mean 'encoder'"),
        ({"wrt": "n"}, "nothing differentiable"),
        ({"wrt": 2}, "out of range"),
        ({"wrt": []}, "nothing differentiable"),
        ({"wrt": (False, False)}, "nothing differentiable"),
        ({"wrt": {"other": True}}, "pytree of booleans"),
        ({"step": 0}, "step must be"),
        ({"step": float("nan")}, "step must be"),
        ({"rtol": -1e-3}, "rtol must be"),
        ({"atol": "small"}, "atol must be"),
        ({"device": "abacus"}, "Unknown device 'abacus'.*'cpu'"),
        ({"method": "fast"}, "'auto' or"),
        ({"max_memory": 0}, "max_memory must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"has_aux": True}, "must return a pair"),
        ({"cotangent": 0.0}, "would test nothing"),
        ({"cotangent": np.ones(3)}, "must match the output"),
        ({"cotangent": "zeros"}, "cotangent must be"),
        ({"rtoll": 1}, "Did you mean 'rtol'"),
        ({"power": 3}, "kwargs="),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(UsageError, match=message):
        jaxcheck.check(loss, PARAMS, randn(2), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((jnp.sum, jnp.arange(3)), "Nothing is differentiable.*int32"),
        ((jnp.sum, jnp.zeros(0)), "Nothing is differentiable"),
        ((jnp.sum,), "no arguments"),
        ((jnp.argmax, np.ones(3)), "no float output"),
        ((lambda x: None, 1.0), "no float output"),
        ((lambda x: x[:0], np.ones(3)), "no float output"),
        ((1.0, 1.0), "must be a function"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises(UsageError, match=message):
        jaxcheck.check(*call)


def test_a_check_under_jit_is_refused():
    with pytest.raises(UsageError, match="outside jit"):
        jax.jit(lambda x: jaxcheck.check(wave, x))(1.0)


def test_options_are_frozen_and_validated():
    with pytest.raises(dataclasses.FrozenInstanceError):
        jaxcheck.Options().seed = 1
    with pytest.raises(UsageError):
        jaxcheck.Options(step=-1)


def test_the_users_exception_arrives_unchanged():
    error = KeyError("mine")

    def f(x):
        raise error

    with pytest.raises(KeyError) as caught:
        jaxcheck.check(f, 1.0)
    assert caught.value is error and error.__context__ is None
    assert jnp.ones(1).dtype == jnp.float32


def test_kwargs_aux_and_cotangent():
    def f(x, *, power):
        return {"y": x**power}, "aux"

    options = {"kwargs": {"power": 3}, "has_aux": True}
    given = jaxcheck.check(f, array(1, 2), cotangent={"y": array(2, -1)}, **options)
    np.testing.assert_allclose(given.leaves[0].numeric, [6, -12])
    ones = jaxcheck.check(f, array(1, 2), cotangent="ones", **options)
    np.testing.assert_allclose(ones.leaves[0].numeric, [3, 12])


def test_step_gives_the_classic_difference():
    # For a cube, the central difference is 3 x**2 + h**2, and here h is 0.01 * max(1, |x|).
    report = jaxcheck.check(lambda x: jnp.sum(x**3), array(0.5, 2), step=0.01)
    np.testing.assert_allclose(report.leaves[0].numeric, [0.75 + 1e-4, 12 + 4e-4], rtol=1e-10)
    assert report.verdict == "pass"
    assert jaxcheck.check(wave, 0.3, step=2.0).verdict == "inconclusive"
    assert jaxcheck.check(scaled(wave, 1.01), 0.3, step=1e-4).verdict == "wrong"


@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_tolerances_override(method):
    def verdict(**options):
        op = scaled(wave, 1.01)
        return jaxcheck.check(lambda x: op(x).sum(), randn(50), method=method, **options).verdict

    assert [verdict(rtol=0.011), verdict(rtol=0.009)] == ["pass", "wrong"]
    assert [verdict(atol=0.011), verdict(atol=0.005)] == ["pass", "wrong"]


@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_narrow_differences_have_error_bars_to_match(method):
    def run(factor):
        return jaxcheck.check(scaled(wave, factor), randn(20), widen=False, method=method)

    sound = run(1.0)
    assert (sound.verdict, sound.reference) == ("pass", "differences in float32")
    assert 1e-6 < sound.leaves[0].resolution < 1e-2
    assert run(1.05).verdict == "wrong"


def test_narrow_differences_in_bfloat16_raise_no_alarm():
    report = jaxcheck.check(wave, randn(8, dtype="bfloat16"), widen=False)
    assert report.verdict in ("pass", "inconclusive"), report


@pytest.fixture
def chunks(monkeypatch):
    """The number of lanes and the device of every chunk that runs."""
    seen, chunk = [], batching.BatchedProbe._chunk

    def spy(self, kernel, run, *rest):
        def watched(moves):
            result = run(moves)
            seen.append((kernel.lanes + 1, *(result[2] or result)[0].devices()))
            return result

        return chunk(self, kernel, watched, *rest)

    monkeypatch.setattr(batching.BatchedProbe, "_chunk", spy)
    return seen


def test_chunks_respect_max_memory(chunks):
    assert jaxcheck.check(wave, randn(1000), max_memory=200_000).ok
    assert 2 < max(lanes for lanes, _ in chunks) <= 200_000 / (2 * 8 * 1000)
    assert "max_memory is below" in flat(jaxcheck.check(wave, randn(3), max_memory=1))


def test_device(chunks):
    device, x = jax.devices("cpu")[2], jax.device_put(randn(3), jax.devices("cpu")[1])
    assert jaxcheck.check(lambda a, b: a * b * x, x, x, wrt=0, device=device).notes == ()
    assert {used for _, used in chunks} == {device}


def test_the_cost_of_directions_does_not_grow_with_the_leaf(monkeypatch):
    counts = []
    monkeypatch.setattr("jaxcheck._evaluate.progress.advance", counts.append)
    totals = []
    for size in (100, 100_000):
        counts.clear()
        assert jaxcheck.check(wave, randn(size), method="directions").ok
        totals.append(sum(counts))
    assert totals[1] <= totals[0] < 200


def test_the_seed_repeats_a_check():
    first, again, other = (jaxcheck.check(wave, randn(4), seed=seed) for seed in (1, 1, 2))
    assert first.to_dict() == again.to_dict()
    assert not np.allclose(first.leaves[0].numeric, other.leaves[0].numeric)


def test_a_checker_traces_once_for_each_kind_of_argument():
    traces = []

    def f(x, ids, power):
        traces.append(power)
        return jnp.sum(x[ids] ** power)

    checker = jaxcheck.Checker(f, randn(2), np.array([0]), 2)
    for x, ids, power, expected in [(3, 0, 2, [6, 0]), (4, 1, 2, [0, 8]), (2, 0, 3, [12, 0])]:
        report = checker(array(x, x), np.array([ids]), power)
        np.testing.assert_allclose(report.leaves[0].numeric, expected, atol=1e-9)
    assert traces == [2, 3]


def test_nothing_of_the_users_changes():
    x = np.array([0.5, 1.5])
    x.flags.writeable = False
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        before, state = dict(jax.config.values), np.random.get_state()[1].copy()
        assert jaxcheck.check(lambda x: jnp.log(x - 0.49), x).ok
        assert jax.config.values == before
    assert np.array_equal(np.random.get_state()[1], state)


def test_two_threads_get_their_own_answers():
    checker = jaxcheck.Checker(lambda x: jnp.sum(x**2), randn(3))

    def work(n):
        shared = checker(jnp.full(3, n + 1.0, "float32")).leaves[0].numeric[0]
        own = jaxcheck.check(scaled(wave, 1 + n % 2), randn(3 + n)).ok
        return round(shared), own, str(jnp.ones(1).dtype)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, range(4)))
    assert results == [(2 * n + 2, n % 2 == 0, "float32") for n in range(4)]


def test_progress_is_silent_unless_asked_for(capsys):
    jaxcheck.check(wave, 1.0)
    assert capsys.readouterr() == ("", "")
    jaxcheck.check(wave, 1.0, progress=True)
    assert "evaluations" in capsys.readouterr().err


def test_an_interrupt_stops_a_long_check(chunks):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")

    class Interrupting(list):
        def append(self, count):
            if len(chunks) == 5:
                os.kill(os.getpid(), signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxcheck._evaluate.progress.advance", Interrupting().append)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            jaxcheck.check(wave, randn(100_000), method="coordinates")
        signal.signal(signal.SIGINT, previous)
    assert len(chunks) <= 6 and jnp.ones(1).dtype == jnp.float32


def test_importing_changes_no_setting():
    code = "import jax; a = dict(jax.config.values); import jaxcheck; assert a == jax.config.values"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
