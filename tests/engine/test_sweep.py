"""`sweep`, and the option `points`."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck import UsageError
from tests.helpers import (
    array,
    distorted,
    flat,
    full_checks,
    library,
    randn,
    scaled,
    wave,
    with_rule,
)

wrong_above_one = distorted(wave, lambda gradient, x: jnp.where(x > 1, 1.001, 1) * gradient)


@pytest.mark.sampled(1)
def test_a_verdict_for_each_point_and_none_spoils_another(dtype):
    def f(x):
        return distorted(jnp.sqrt, lambda g, x: jnp.where(x > 5, 2, 1) * g)(x) + jnp.abs(x - 2)

    x = array(4, 0, 2, -1, 9, np.nan, 0.25, dtype=dtype)
    result = jaxcheck.sweep(f, x)
    expected = ("pass", "nonfinite", "nonsmooth", "nonfinite", "wrong", "nonfinite", "pass")
    assert result.verdicts == expected == tuple(report.verdict for report in result)
    assert (len(result), result.pass_rate, result.ok, bool(result)) == (7, 3 / 7, False, False)
    assert result.worst.verdict == "nonfinite"
    assert result.worst_args == (0,)
    assert result[-3].culprits[0].kind == "rule"


def patched_at_zero(x):
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1, jnp.expm1(safe) / safe)


def with_a_bad_forward_rule():
    f = jax.custom_vjp(wave)
    f.defvjp(lambda x: (1.1 * wave(x), x), lambda x, g: (g * jnp.cos(x),))
    return f


KINDS = {
    "pass": (lambda x: jnp.tanh(x) @ x, {}),
    "pass: zero": (lambda x: jnp.sum(jax.nn.relu(x - 9)) + 1, {}),
    "pass: frozen": (lambda x: x * jax.lax.stop_gradient(x), {"stop_gradient": "freeze"}),
    "pass: directions": (lambda x: jnp.tanh(x) @ x, {"method": "directions"}),
    "pass: narrow": (wave, {"widen": False}),
    "pass: one step": (wave, {"step": 1e-4}),
    "pass: given": (lambda x: x @ x, {"grad": lambda x: 2 * x}),
    "pass: higher": (wave, {"order": 2, "modes": ("rev", "fwd")}),
    "pass: within rtol": (scaled(wave, 1.001), {"rtol": 0.01}),
    "nonsmooth": (lambda x: jax.nn.relu(x - 2) + x[0], {}),
    "wrong": (scaled(wave, 1.0001), {}),
    "wrong: a zero": (scaled(wave, 0.0), {}),
    "wrong: directions": (scaled(wave, 1.0001), {"method": "directions"}),
    "wrong: given": (lambda x: x @ x, {"grad": lambda x: x}),
    "wrong: cotangent": (with_rule(lambda x: x @ x, lambda g, x: 2 * x), {}),
    "wrong: patched": (lambda x: patched_at_zero(x[1] - 2), {}),
    "wrong: beside a kink": (scaled(lambda x: jnp.abs(x[1] - 2), 2.0), {}),
    "wrong: forward": (with_a_bad_forward_rule(), {}),
    "wrong: small output": (lambda x: (1e9 * wave(x), scaled(wave, 1.01)(x)), {}),
    "wrong: second order": (
        with_rule(wave, lambda g, x: g * jax.lax.stop_gradient(jnp.cos(x))),
        {"order": 2},
    ),
    "stopped": (lambda x: x * jax.lax.stop_gradient(x), {}),
    "imprecise": (lambda x: jnp.sum(jnp.cos((x + 1e7) - 1e7)), {}),
    "inconclusive": (lambda x: with_rule(wave, lambda g, x: g * jnp.cos(x))(x) + 1e16, {}),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", KINDS)
def test_each_verdict_is_reached_without_a_loop_and_matches_a_full_check(kind, monkeypatch):
    f, options = KINDS[kind]
    x = (0.3 * randn(40, 3)).at[:, 1].set(2)
    checks = full_checks(monkeypatch)
    result = jaxcheck.sweep(f, x, **options)
    assert len(checks) <= 2
    assert set(result.verdicts) == {kind.partition(":")[0]}
    assert result[7].verdict == result.verdicts[7]


def test_the_function_is_traced_once_and_reports_wait_until_asked_for(monkeypatch):
    traces = []

    def f(x):
        traces.append(x)
        return wrong_above_one(x)

    checks, x = full_checks(monkeypatch), randn(5000, 4)
    result = jaxcheck.sweep(f, x)
    assert [not verdict.ok for verdict in result.verdicts] == list((x > 1).any(axis=1))
    assert (len(traces), len(checks)) == (1, 1)  # That of the worst point.
    assert result[3] is result[3]
    assert result.worst.culprits[0].name == "wave"
    assert len(traces) == 1


def test_the_figures():
    result = jaxcheck.sweep(distorted(wave, lambda g, x: g * (1 + x)), array(0.25, 1, 0.0))
    np.testing.assert_allclose(result.max_errors, [0.2, 0.5, 0], atol=1e-8)
    assert result.mean_max_error == pytest.approx(0.7 / 3)
    assert result.worst_args == (1,)
    assert "wrong: 2 of 3 points" in str(result)


def test_an_element_near_zero_does_not_inflate_the_error():
    x = jnp.stack([jnp.ones(50), jnp.geomspace(1e-10, 1e-6, 50)], axis=1)
    assert jaxcheck.sweep(lambda x: jnp.sum(jnp.cos(x)), x).max_errors.max() < 1e-6


@pytest.mark.slow
def test_in_axes_as_in_vmap():
    def f(params, x, label, key, mode):
        noise = jax.random.normal(key, (3,))
        logits = wrong_above_one(params["w"]) @ x + params["b"] * noise
        return getattr(jax.nn, mode)(logits)[label]

    w, b, x = jnp.clip(randn(3, 2, 5), max=0.9).at[0, 1, 3].set(1.5), randn(3), randn(5, 2)
    labels, keys = jnp.arange(5) % 3, jax.random.split(jax.random.key(0), 5)
    in_axes = {"w": -1, "b": None}, 0, 0, 0, None
    result = jaxcheck.sweep(f, {"w": w, "b": b}, x, labels, keys, "softmax", in_axes=in_axes)
    assert result.verdicts == ("pass", "pass", "pass", "wrong", "pass")
    assert result.notes == ()
    params, row, label, key, mode = result.worst_args
    np.testing.assert_array_equal(params["w"], w[..., 3])
    assert (label, key, mode, row.shape) == (0, keys[3], "softmax", (2,))
    assert [leaf.name for leaf in result.worst.leaves if not leaf.ok] == ["params/w"]


def test_only_fixed_arrays_may_vary_and_leaves_may_be_complex():
    def f(z, x):
        return jnp.abs(z * wrong_above_one(x + z.real))

    result = jaxcheck.sweep(f, 0.1 + 0.2j, array(0.3, 1.4), in_axes=(None, 0), wrt="z")
    assert result.verdicts == ("pass", "wrong")


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((randn(3), randn(4)), {}, "x has 3 points but y has 4"),
        ((randn(3), 1.0), {}, r"y has shape \(\), so it has no axis 0.*None in in_axes"),
        ((randn(3), randn(3)), {"in_axes": (0,)}, "1 entries for 2 arguments"),
        ((randn(3), randn(3)), {"in_axes": None}, "nothing to sweep over"),
        ((randn(3), randn(3)), {"in_axes": (0, "rows")}, "integers and None"),
        (({"a": randn(3)}, randn(3)), {"in_axes": ({"b": 0}, 0)}, r"no entry for \[0\]\['a'\]"),
        ((randn(0), randn(0)), {}, "no points"),
        ((randn(3), randn(3)), {"points": 3}, "sweep does not take the option 'points'"),
    ],
)
def test_bad_calls(args, options, message):
    with pytest.raises(UsageError, match=message):
        jaxcheck.sweep(lambda x, y: x * y, *args, **options)


def test_a_point_that_raises_spoils_no_other(monkeypatch):
    eqx = library("equinox")
    checks = full_checks(monkeypatch)
    x = jnp.linspace(1, 2, 16).at[5].set(-1)
    result = jaxcheck.sweep(lambda x: wave(eqx.error_if(x, x < 0, "negative")), x)
    assert [n for n, verdict in enumerate(result.verdicts) if verdict != "pass"] == [5]
    assert result.verdicts[5] == "inconclusive"
    assert "f raised" in flat(result)
    assert len(checks) <= 2


def test_an_error_at_every_point_reaches_the_user():
    with pytest.raises(ZeroDivisionError):
        jaxcheck.sweep(lambda x: x + 1 / 0, randn(3))


def test_a_function_that_cannot_be_traced_goes_point_by_point():
    result = jaxcheck.sweep(lambda x: wrong_above_one(x) if x > 0 else -x, array(-1, 0.5, 2))
    assert result.verdicts == ("pass", "pass", "wrong")
    assert "checked in turn" in flat(result)


def test_a_function_without_a_batching_rule():
    def on_host(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    f = with_rule(on_host, lambda g, x: g * jnp.cos(x) * jnp.where(x > 1, 2, 1))
    result = jaxcheck.sweep(f, array(0.5, 1.2))
    assert result.verdicts == ("pass", "wrong")
    assert "lax.map" in flat(result)


def test_a_loop_that_would_never_end_in_a_branch_not_taken():
    def endless(x):
        return jax.lax.while_loop(lambda y: y < 0, lambda y: y * 1.0, x)

    def f(x):
        return jax.lax.cond(x > 0, with_rule(endless, lambda g, x: g), lambda x: x, x)

    assert jaxcheck.sweep(f, array(0.5, -1)).verdicts == ("pass", "pass")


def test_reports_made_later_see_the_points_and_settings_of_the_sweep():
    x = np.array([0.5, 1.5])
    with jax.enable_x64(True):
        result = jaxcheck.sweep(wrong_above_one, x)
    x[:] = 0
    assert (result[1].verdict, result[1].leaves[0].dtype) == ("wrong", "float64")


def test_a_sweep_pickles_and_gives_strict_json():
    result = jaxcheck.sweep(lambda x: jnp.log(wrong_above_one(x)), array(0.5, 1.5, -1))
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.verdicts, str(copy)) == (result.verdicts, str(result))
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (data["format_version"], data["verdicts"]) == (1, ["pass", "wrong", "nonfinite"])
    with pytest.raises(IndexError):
        result[3]


def test_every_point_gives_its_arguments():
    def f(params, label, key, mode):
        return getattr(jax.nn, mode)(params["w"] + params["b"] * jax.random.normal(key))[label]

    w, b, labels = randn(3, 4), randn(3, seed=1), jnp.arange(4) % 3
    keys, in_axes = jax.random.split(jax.random.key(0), 4), ({"w": 1, "b": None}, 0, 0, None)
    result = jaxcheck.sweep(f, {"w": w, "b": b}, labels, keys, "softmax", in_axes=in_axes)
    for index in 0, 1, np.int64(2), -1:
        params, *rest = result.args_at(index)
        np.testing.assert_array_equal(params["w"], w[:, index], strict=True)
        np.testing.assert_array_equal(params["b"], b, strict=True)
        assert rest == [labels[index], keys[index], "softmax"]


def test_arguments_keep_their_dtype_and_outlive_the_originals():
    on_host = np.array([[0.5], [0.7]])
    with jax.enable_x64(True):
        on_device = jnp.array([0.1, 0.2])
        result = jaxcheck.sweep(jnp.multiply, on_host, on_device)
    on_host[:] = 0
    on_device.delete()
    result.args_at(1)[0][:] = 0
    x, y = result.args_at(1)
    assert (x.tolist(), y.item(), y.dtype) == ([0.7], 0.2, "float64")


def test_arguments_that_cannot_be_had():
    result = jaxcheck.sweep(wrong_above_one, array(0.5, 1.5, -1))
    for index in 3, -4:
        with pytest.raises(IndexError, match=f"no point {index} in a sweep of 3"):
            result.args_at(index)
    with pytest.raises(TypeError, match="integer"):
        result.args_at(1.0)
    copy = pickle.loads(pickle.dumps(result))
    assert copy.args_at(1) == copy.args_at(-2) == (1.5,)
    with pytest.raises(jaxcheck.UsageError, match=r"args_at\(0\) before pickling"):
        copy.args_at(0)
    assert result.args_at(0) == (0.5,)


def test_points_finds_a_fault_near_the_given_one():
    x = array(0.95, 0.2)
    assert jaxcheck.check(wrong_above_one, x).ok
    report = jaxcheck.check(wrong_above_one, x, points=20)
    assert (report.verdict, report.culprits[0].name) == ("wrong", "wave")
    scope = {"jnp": jnp}
    exec(report.notes[0].partition("where ")[2], scope)
    assert scope["args"][0][0] > 1


def test_points_keeps_to_the_domain(monkeypatch):
    checks = full_checks(monkeypatch)
    checker = jaxcheck.Checker(lambda p: jnp.log(p * (1 - p)), array(0.5, 0.5), points=30)
    for p in array(0.01, 0.95), array(0.4, 0.3):
        assert checker(p).notes == ("Checked 30 points: this one, and others near it.",)
    assert len(checks) == 2


def test_points_is_refused_where_it_has_no_meaning():
    for function in jaxcheck.check_jacobian, jaxcheck.check_rules, jaxcheck.numerical_grad:
        with pytest.raises(UsageError, match="'points'"):
            function(wave, 1.0, points=2)
    with pytest.raises(UsageError, match="points must be an integer, 1 or more"):
        jaxcheck.check(wave, 1.0, points=0)
