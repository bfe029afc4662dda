"""What an earlier release wrote, in `stored/`, still opens."""

import json
import pathlib
import pickle

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from tests.helpers import array, library

STORED = pathlib.Path(__file__).parent / "stored"
PARAMS = {"w": array(0.3, -1.2)}


def loss(p):
    return jnp.sum(jnp.sin(p["w"]))


@pytest.mark.parametrize("kind", ["pickle", "msgpack"])
def test_a_saved_watch_state_resumes(kind):
    watcher, data = jaxcheck.watch(every=2), (STORED / f"watch_state_1.{kind}").read_bytes()
    if kind == "pickle":
        state = pickle.loads(data)
    else:
        state = library("flax.serialization").from_bytes(watcher.init(PARAMS), data)
    assert (state.watched_steps, state.passed_checks) == (3, 2)
    for _ in range(2):
        _, state = watcher.update(jax.grad(loss)(PARAMS), state, PARAMS, value_fn=loss)
    assert (state.watched_steps, state.passed_checks, state.failed_checks) == (5, 3, 0)


def test_a_pickled_sweep_opens():
    result = pickle.loads((STORED / "sweep_1.pickle").read_bytes())
    assert result.verdicts == ("pass", "nonfinite", "pass")
    assert result.args_at(1) == result.worst_args == (0,)
    assert "nonfinite: 1 of 3 points" in str(result)
    with pytest.raises(jaxcheck.UsageError, match="pickled"):
        result.args_at(0)


def test_json_reports_only_gain_keys():
    old, new = (
        json.loads((STORED / "report_1.json").read_text()),
        jaxcheck.check(loss, PARAMS).to_dict(),
    )
    assert new.keys() == old.keys() and new["format_version"] == old["format_version"]
    (before,), (after,) = old["leaves"], new["leaves"]
    assert after.keys() == before.keys() | {"native_error"}
    assert after["worst"][0].keys() == before["worst"][0].keys()
