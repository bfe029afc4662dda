"""Requests that are too large, checks inside `jit`, and Ctrl-C."""

import os
import pathlib
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._engine.sweep import Sweeper
from tests.helpers import randn, scaled, wave

X = randn(3)


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        (jaxcheck.check, {"order": 7}, "order.*at most 6"),
        (jaxcheck.check, {"points": 10**7 + 1}, "points.*at most 10,000,000"),
        (jaxcheck.hunt, {"points": 10**9}, "points.*at most 10,000,000"),
        (jaxcheck.check_grads, {"order": 50}, "order.*at most 6"),
    ],
)
def test_a_request_past_a_limit_is_refused_before_f_runs(call, options, words):
    with pytest.raises(jaxcheck.UsageError, match=words):
        call(pytest.fail, X, **options)


def test_many_points_are_made_a_few_at_a_time(monkeypatch):
    sizes, outcomes = [], Sweeper.outcomes

    def spy(self, calls, *args, **kwargs):
        sizes.append(len(calls))
        return outcomes(self, calls, *args, **kwargs)

    monkeypatch.setattr(Sweeper, "outcomes", spy)
    assert jaxcheck.check(wave, X, points=1000, max_memory=2**18).ok
    assert sum(sizes) == 999 and max(sizes) < 400


def test_a_hunt_says_when_memory_cut_it_short():
    result = jaxcheck.hunt(jnp.tanh, X, points=10**7, max_memory=2**20)
    assert len(result) < 10**5 and "Raise max_memory" in " ".join(result.notes)


def test_a_check_inside_jit():
    def both(y):
        return y * jaxcheck.check(wave, X).ok, y * jaxcheck.check(scaled(wave, 1.01), X).ok

    assert jax.jit(both)(1.0) == (1, 0)
    for f in lambda y: jaxcheck.check(wave, y), lambda y: jaxcheck.check(lambda x: x * y, X):
        with pytest.raises(jaxcheck.UsageError, match="outside jit"):
            jax.jit(f)(1.0)


# The signal is sent once the wait has begun, so the tests hold at any speed.
ENDLESS = """
import atexit, os, signal, threading
import jax, jax.numpy as jnp, jaxcheck

signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(print, "exit handler")
log = open("log.txt", "w")
log.write("kept")
wait = jax.block_until_ready

def impatient(results):
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        return wait(results)
    finally:
        timer.cancel()

jax.block_until_ready = impatient

@jax.custom_vjp
def spin(a):
    return jax.lax.while_loop(lambda x: x.max() > -2, lambda x: jnp.sin(x @ x), a)

spin.defvjp(lambda a: (spin(a), None), lambda _, g: (g,))

def case():
    return spin, (jnp.ones((500, 500)),)

if __name__ == "__main__":
    jaxcheck.check(spin, *case()[1])
"""
# Like a long compilation, this call leaves other threads free and never looks for signals.
STUCK = """
import hashlib, os, signal, threading

signal.signal(signal.SIGINT, signal.default_int_handler)
log = open("log.txt", "w")
log.write("kept")

def case():
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 4096)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("source", "command", "words"),
    [
        (ENDLESS, ["model.py"], ["KeyboardInterrupt", "exit handler"]),
        (ENDLESS, ["-m", "jaxcheck", "model.py:case"], ["interrupted", "exit handler"]),
        (STUCK, ["-m", "jaxcheck", "model.py:case"], ["interrupted"]),
    ],
    ids=["script in a loop", "command in a loop", "command in a call"],
)
def test_ctrl_c_ends_the_process_and_loses_nothing(tmp_path, source, command, words):
    (tmp_path / "model.py").write_text(source)
    run = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(pathlib.Path(jaxcheck.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=120,  # Left alone, each would run for an hour.
    )
    assert run.returncode == 128 + signal.SIGINT
    assert all(word in run.stdout + run.stderr for word in words)
    assert (tmp_path / "log.txt").read_text() == "kept"


@pytest.mark.slow
def test_the_highest_order_can_be_reached():
    report = jaxcheck.check(jnp.tanh, 0.3, order=6)
    assert report.ok and "(order 6)" in report.notes[0]


@pytest.mark.slow
def test_many_tiny_leaves_keep_to_the_time_for_coordinates():
    def f(gains, factor):
        y = jnp.eye(128) * jnp.tanh(jnp.stack([scaled(wave, factor)(gains[-1]), *gains])).mean()
        return jnp.tanh(y @ y @ y).sum()

    gains = [np.float32(1 + n / 100) for n in range(100)]
    report = jaxcheck.check(lambda gains: f(gains, 1.01), gains)
    assert (report.leaves[0].method, report.leaves[-1].method) == ("coordinates", "directions")
    assert [leaf.verdict for leaf in report.leaves] == ["pass"] * 99 + ["wrong"]
