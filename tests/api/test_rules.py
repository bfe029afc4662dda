"""`check_rules`: its result, and what it says of the calls that it left out."""

import pickle

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from jaxcheck._explain.culprits import rule_calls
from jaxcheck._jaxpr import capture
from tests.helpers import distorted, flat, randn, scaled, wave


def test_the_result_is_true_only_if_every_rule_is_ok():
    bad, good = (jaxcheck.check_rules(scaled(wave, factor), randn(3)) for factor in (2.0, 1.0))
    assert isinstance(bad, dict) and (bad.ok, good.ok) == (False, True)
    assert (bool(bad), bool(good)) == (False, True)
    assert str(bad).splitlines()[3].split()[:2] == ["wave", "wrong"]
    assert "2.000 times the true gradient" in flat(bad)
    assert pickle.loads(pickle.dumps(bad)).ok is False


def test_one_faulty_rule_among_sound_ones_makes_the_result_false():
    reports = jaxcheck.check_rules(lambda x: scaled(wave, 2.0)(jax.nn.relu(x)), randn(3))
    assert (reports["relu"].ok, reports["wave"].ok, bool(reports)) == (True, False, False)


def test_with_no_rule_the_result_is_true_and_empty():
    reports = jaxcheck.check_rules(wave, 1.0)
    assert (bool(reports), reports.ok, len(reports)) == (True, True, 0)


def in_a_loop(xs):
    op = distorted(wave, lambda g, x: jnp.where(x == 1, 0, g))
    return jax.lax.scan(lambda c, x: (c + op(x), None), 0.0, xs)[0]


def test_every_call_in_a_long_loop_is_checked():
    xs = randn(500)
    sound, faulty = (jaxcheck.check_rules(in_a_loop, x)["wave"] for x in (xs, xs.at[101].set(1)))
    assert (sound.verdict, sound.notes, faulty.verdict) == ("pass", (), "wrong")


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(rule_calls, "ALL_CALLS_SECONDS", 0), (capture, "MOST_CALLS_KEPT", 9)],
)
def test_calls_that_are_left_out_are_counted(monkeypatch, module, name, value):
    monkeypatch.setattr(module, name, value)
    assert "of the 100 calls of wave were checked" in flat(
        jaxcheck.check_rules(in_a_loop, randn(100))
    )
