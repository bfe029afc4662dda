"""`check_leaks` moves positions, and names a pair that may not depend on each other but do."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcheck import UsageError, check_leaks
from jaxcheck._leaks.subject import Subject
from tests.helpers import flat, line_of, randn

X = randn(6, 4)


def attention(x, mask):
    scores = jnp.where(mask, x @ x.T / 4, -1e30)
    return jax.nn.softmax(scores) @ x


def pair(report):
    assert report.verdict == "leaks" and not report.ok
    return report.leaves[0].worst[0].index


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mask_that_is_off_by_one(dtype):
    x = X.astype(dtype)
    assert check_leaks(attention, x, np.tri(6, dtype=bool), allowed="causal").verdict == "pass"
    report = check_leaks(attention, x, np.tri(6, k=1, dtype=bool), allowed="causal")
    row, column = pair(report)
    assert column == row + 1 and report.culprits[0].line == line_of(attention, "softmax")
    assert report.to_dict()["verdict"] == "leaks"


def test_the_layer_that_leaks_is_named_and_not_one_that_mixes_soundly():
    def model(x):
        h = jnp.tanh(jnp.cumsum(x, 0))
        h = jax.lax.scan(lambda state, row: (state / 2 + row,) * 2, h[0], h)[1]
        h = h + jnp.roll(h, -1, 0) / 10
        return attention(h, np.tri(6, dtype=bool))

    assert check_leaks(model, X, allowed="causal").culprits[0].line == line_of(model, "roll")


LEAKS = {
    "stop_gradient": lambda x: x - jax.lax.stop_gradient(x.mean(0)),
    "argmax": lambda x: x * (1 + jnp.argmax(x[:, 0])),
    "scale": lambda x: jnp.round(x / abs(x).max() * 9) * abs(x).max() / 9,
    "sign": lambda x: x * (x[-1] > 0),
    "branch": lambda x: jax.lax.cond(x[-1, 0] > 0, jnp.sin, jnp.cos, x),
    "faint": lambda x: x + 1e-10 * x[::-1],
    "integers": lambda x: jnp.argsort(x, 0),
    "untraceable": lambda x: x * float(x[3, 0]),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", LEAKS)
@pytest.mark.parametrize("allowed", ["same", "causal"])
def test_leaks_that_have_no_gradient_or_hardly_any(name, allowed):
    row, column = pair(check_leaks(LEAKS[name], X, allowed=allowed))
    assert row < column if allowed == "causal" else row != column


def test_rounding_is_no_leak_but_a_leak_beside_it_is():
    def shifted(x, leak):
        e = jnp.exp(x - x.max())
        return (e / e.sum(1, keepdims=True) + 1e3 * x.mean()) - (1e3 - leak) * x.mean()

    assert check_leaks(shifted, X.astype("bfloat16"), jnp.float32(0), allowed="same")
    assert not check_leaks(shifted, X, jnp.float32(1e-3), allowed="same")


def test_token_ids_and_axes():
    def model(ids, table, reach):
        mask = jnp.tri(6, k=reach, dtype=bool)
        return jax.vmap(attention, (0, None))(table[ids], mask).transpose(0, 2, 1)

    ids, where = jnp.array([[3, 0, 4, 1, 1, 2], [0, 0, 0, 5, 2, 2]]), {"axis": 1, "out_axis": -1}
    assert check_leaks(model, ids, X, 0, allowed="causal", **where)
    report = check_leaks(model, ids, X, 1, allowed="causal", **where)
    assert report.culprits[0].line == line_of(attention, "softmax")
    assert check_leaks(model, ids, X, 5, allowed="same")


def test_a_table_of_what_is_allowed():
    real = np.arange(6) < 4
    allowed, padded = real | ~real[:, None], X * real[:, None]
    assert check_leaks(attention, padded, real, allowed=allowed)
    row, column = pair(check_leaks(attention, padded, np.arange(6) < 5, allowed=allowed))
    assert row < 4 and column == 4


@pytest.mark.parametrize(("allowed", "leak"), [("same", (700, 13)), ("causal", (372, 373))])
def test_one_pair_in_a_long_sequence_takes_few_evaluations(allowed, leak, monkeypatch):
    calls, call = [], Subject.__call__
    monkeypatch.setattr(Subject, "__call__", lambda *args: calls.append(1) or call(*args))

    def evaluations(length):
        calls.clear()
        assert check_leaks(jnp.sin, randn(length), allowed=allowed)
        return len(calls)

    assert evaluations(2**13) < 2 * evaluations(2**7) < 400
    report = check_leaks(lambda x: x.at[leak[0]].add(x[leak[1]] / 100), randn(800), allowed=allowed)
    assert pair(report) == leak


def test_a_sample_of_cuts_is_said_to_be_one_and_all_can_be_asked_for():
    def f(x):
        return x.at[76].add(jax.lax.stop_gradient(x[77]))

    assert "method='coordinates' tries all" in flat(
        check_leaks(jnp.cumsum, randn(200), allowed="causal")
    )
    assert pair(check_leaks(f, randn(200), allowed="causal", method="coordinates")) == (76, 77)


def test_what_cannot_be_told_does_not_pass():
    assert check_leaks(jnp.zeros_like, X, allowed="same").verdict == "inconclusive"
    assert check_leaks(jnp.log, X, allowed="same").verdict == "nonfinite"
    assert check_leaks(jnp.log, abs(X), allowed="same")


def test_the_picture():
    report = check_leaks(attention, X, np.tri(6, k=1, dtype=bool), allowed="causal")
    figure = report.plot()
    figure.savefig(io.BytesIO())
    measured, allowed = (axes.images[0].get_array() for axes in figure.axes[:2])
    assert np.array_equal(~measured.mask, np.tri(6, k=1)) and np.array_equal(allowed, np.tri(6))
    assert "leaks" in report._repr_html_()


@pytest.mark.parametrize(
    ("f", "x", "options", "words"),
    [
        (jnp.sin, {"x": X}, {}, "one array"),
        (jnp.sin, X, {"allowed": "casual"}, "must be 'causal'"),
        (jnp.sin, X, {"allowed": np.eye(6)}, "booleans of shape"),
        (jnp.sin, X, {"allowed": np.ones((6, 6), bool)}, "forbids no pair"),
        (jnp.sin, X, {"axis": 2}, "no axis 2"),
        (jnp.sum, X, {}, "no axis 0"),
        (jnp.transpose, X, {}, "as many positions"),
        (jnp.sin, X, {"order": 2}, "does not take"),
    ],
)
def test_refusals(f, x, options, words):
    with pytest.raises(UsageError, match=words):
        check_leaks(f, x, **{"allowed": "same"} | options)
