"""`watch`: faults are caught and named, healthy training is left alone, and doubt is counted."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.tree_utils import tree_get

import jaxcheck
from benchmarks.watch import problem
from examples import watch_training
from tests.helpers import library
from tests.watch.common import (
    FAILED,
    NET,
    PASSED,
    UNSURE,
    W,
    X,
    Y,
    checker,
    counts,
    hasty_sin,
    jit,
    net_loss,
    recorded,
    waves,
)


@pytest.fixture(scope="module")
def check_net():
    return checker(net_loss)


@pytest.fixture(scope="module")
def gradient():
    return jax.device_get(jit(jax.grad(net_loss))(NET, X, Y))


def test_a_right_gradient_passes(check_net, gradient):
    found, errors, text = check_net(gradient, NET, x=X, y=Y)
    assert (found, text) == (PASSED, "")
    assert set(errors) == {"params/w", "params/b", "params/out"}
    assert all(0 < error < 1e-6 for error in errors.values())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda b: b * 1.01, "1.01 times"),
        (lambda b: b * 32, "32 times"),
        (lambda b: -b, "-1 times"),
        (lambda b: b * 0, "is zero"),
        (lambda b: b[::-1], "relative error"),
        (lambda b: b * (np.abs(b) < np.abs(b).max()), "relative error"),
        (lambda b: b * np.nan, "NaN"),
    ],
    ids=["percent", "sum", "sign", "zero", "reversed", "element", "nan"],
)
def test_a_fault_in_one_leaf_is_named(check_net, gradient, fault, words):
    found, errors, text = check_net(gradient | {"b": fault(gradient["b"])}, NET, x=X, y=Y)
    assert found == FAILED
    assert all(part in text for part in ("step 0", "params/b", words))
    assert "params/w" not in text
    assert errors["params/b"] > 9e-3 > 1e-6 > errors["params/w"]


def test_noise_like_that_of_tf32_passes(check_net, gradient):
    rng = np.random.default_rng(1)
    noisy = {k: g * (1 + rng.normal(0, 1e-3, g.shape).astype("f4")) for k, g in gradient.items()}
    assert check_net(noisy, NET, x=X, y=Y)[0] == PASSED


@pytest.mark.slow
def test_rounding_may_cost_as_much_as_it_may_in_check():
    def loss(w, shift):
        return jnp.sum(((w + shift) - shift) ** 2)

    # The gradient is rounded to a multiple of 1/32, which costs these shares of it.
    check, shift = checker(loss), np.float32(2**17)
    for share, verdict, counted in (0.008, "pass", PASSED), (0.012, "imprecise", UNSURE):
        w = np.float32([0.5 * (1 + share)])
        assert jaxcheck.check(loss, w, shift, wrt=0).verdict == verdict
        assert check(jax.grad(loss)(w, shift), w, shift=shift)[0] == counted


def test_a_point_on_many_kinks(check_net):
    padded = X * (np.arange(32) % 2 == 0)[:, None]  # With zero biases, these rows sit on kinks.
    right = jit(jax.grad(net_loss))(NET, padded, Y)
    assert check_net(right, NET, x=padded, y=Y)[::2] == (PASSED, "")
    assert check_net(right | {"b": right["b"] * 1.01}, NET, x=padded, y=Y)[0] == FAILED


def test_a_loss_that_is_not_finite(check_net, gradient):
    found, _, text = check_net(gradient, NET, x=X, y=Y * np.nan)
    assert found == FAILED
    assert "loss is not finite" in text


@pytest.mark.slow
def test_training_to_convergence_raises_no_alarm():
    batch = {"x": X[:8], "y": Y[:8]}
    optimiser = optax.chain(jaxcheck.watch(every=3), optax.adam(1e-2))

    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(net_loss)(params, **batch)
        updates, state = optimiser.update(gradient, state, params, value_fn=net_loss, **batch)
        return (optax.apply_updates(params, updates), state), value

    with recorded() as messages:
        train = jit(lambda carry: jax.lax.scan(step, carry, length=1000))
        (_, state), values = jax.block_until_ready(train((NET, optimiser.init(NET))))
    passed, failed, unsure = counts(state)
    assert values.min() < 1e-12
    assert (failed, messages, passed + unsure) == (0, [], 334)
    assert passed > 40
    assert unsure > 0  # At the minimum the gradient is all rounding, and that is no pass.
    assert tree_get(state, "count") == 1000


@pytest.mark.slow
def test_a_relu_classifier_that_overfits_raises_no_alarm():
    params, xs, ys = problem((4, 24, 24, 2), 32)
    optimiser = optax.chain(jaxcheck.watch(every=1), optax.adam(3e-2))

    def loss(params, x=xs[1]):
        for layer in params[:-1]:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        logits = x @ params[-1]["w"] + params[-1]["b"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ys[1].argmax(1)).mean()

    def step(_, carry):
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params), state, params, value_fn=loss)
        return optax.apply_updates(params, updates), state

    train = jit(lambda carry: jax.lax.fori_loop(0, 700, step, carry))
    passed, failed, _ = counts(train((params, optimiser.init(params)))[1])
    assert failed == 0
    assert passed > 100


@pytest.mark.slow
def test_a_saturated_cross_entropy_raises_no_alarm():
    def loss(logits):
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.zeros(3, int)).mean()

    check, gradient = checker(loss), jit(jax.grad(loss))
    for margin in range(2, 50):
        logits = np.stack([W + margin, W / 2], axis=1)
        found = check(gradient(logits), logits)[0]
        assert found == PASSED if margin < 10 else found != FAILED, margin


@pytest.mark.slow
def test_differences_have_float64_accuracy_and_overrule_autodiff():
    # In float32 the constant would leave the loss about two digits.
    check = checker(lambda p: 1e5 + jnp.sum(hasty_sin(p["a"])) + waves(p["b"]), rtol=1e-4)
    params = {"a": W, "b": W}
    found, errors, text = check({"a": 1.01 * np.cos(W), "b": np.cos(W)}, params)
    assert found == FAILED
    assert "1.01 times" in text
    assert "jax.grad of value_fn gives the same" in text
    assert errors["params/b"] < 1e-6
    found, errors, _ = check({"a": np.cos(W), "b": np.cos(W)}, params)
    assert found == PASSED
    assert errors["params/a"] < 1e-5
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_a_loss_without_reverse_mode():
    def loss(w):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * w), (0, w))[1][0]

    check, right = checker(loss), 3 * W**2 * np.float32([1, 0, 0])
    assert check(right, W)[0] == PASSED
    assert check(right * 1.01, W)[0] == FAILED


def test_a_callback_gets_steps_that_float32_can_feel():
    @jax.custom_jvp
    def host_sin(w):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(w.shape, w.dtype), w)

    host_sin.defjvps(lambda tangent, _, w: 0 * tangent)
    check = checker(lambda w: jnp.sum(host_sin(w) + w))
    assert check(np.ones_like(W), W)[0] == FAILED
    assert check(np.cos(W) + 1, W)[0] == PASSED


@pytest.mark.slow
def test_blunt_differences_say_so():
    found, errors, text = checker(lambda w: 1e18 + waves(w))(np.cos(W), W)
    assert found == UNSURE
    assert "could not be checked at step 0" in text
    assert errors["params"] > 0.1


@pytest.mark.slow
def test_true_zeros_and_leaves_of_every_kind():
    def loss(p):
        centred = (p["w"] + p["shift"]) - jnp.mean(p["w"] + p["shift"])
        return waves(centred) * p["n"] + jnp.sum(jnp.abs(p["z\x1b"] - 1j) ** 2) + p["frozen"]

    floats = {"w": W, "shift": np.float32(0.4), "unused": W, "z\x1b": W * np.complex64(1 + 2j)}
    rest = {"n": np.int32(2), "none": None, "masked": optax.MaskedNode(), "frozen": W[0]}
    right = optax.tree.conj(jit(jax.grad(lambda p: loss(p | rest)))(floats))
    right = right | rest | {"frozen": None}
    check, params = checker(loss), floats | rest
    found, errors, _ = check(right, params)
    assert found == PASSED
    assert max(errors.values()) < 1e-5
    assert check(right | {"unused": W / 1e9}, params)[::2] == (UNSURE, "")
    assert check(right | {"unused": W / 100}, params)[0] == FAILED
    found, _, text = check(right | {"z\x1b": np.conj(right["z\x1b"])}, params)
    assert found == FAILED
    assert "params/z\\x1b" in text and "optax.tree.conj" in text
    assert "conj" not in check(right | {"z\x1b": 2 * right["z\x1b"]}, params)[2]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "fault"), [("bfloat16", 1.25), ("float64", 1.01)])
def test_other_dtypes(dtype, fault):
    def loss(w):
        return jnp.mean(jax.nn.gelu(X[:, :3].astype(dtype) @ w) ** 2)

    with jax.enable_x64(dtype == "float64"):
        w, check = W.astype(dtype), checker(loss)
        right = jit(jax.grad(loss))(w)
        assert check(right, w)[0] == PASSED
        assert check(right * fault, w)[0] == FAILED


@pytest.mark.slow
def test_stop_gradient():
    def loss(w):
        return jnp.sum(w * jax.lax.stop_gradient(w))

    found, _, text = checker(loss)(W, W)
    assert found == FAILED
    assert "stop_gradient='freeze'" in text
    frozen = checker(loss, stop_gradient="freeze")
    assert (frozen(W, W)[0], frozen(2 * W, W)[0]) == (PASSED, FAILED)


def test_dropout_keys_and_options():
    def loss(p, key, *, rate, **rest):
        assert set(rest) == {"other"}
        return waves(p["w"] * jax.random.bernoulli(key, rate, (16, 3))) * p["s"], "aux"

    key, params = jax.random.key(0), {"w": W, "s": np.float32(1)}
    kept = np.float32(jax.random.bernoulli(key, 0.5, (16, 3)).sum(0))
    gradient = {"w": kept * np.cos(W), "s": np.float32(99)}
    check = checker(loss, wrt="w", has_aux=True, kwargs={"rate": 0.5}, seed=2**40)
    found, errors, _ = check(gradient, params, key=key, value=1.0, grad=gradient, other=0)
    assert (found, list(errors)) == (PASSED, ["params/w"])
    assert check(gradient, params, key=jax.random.key(1), value=1.0, grad=gradient, other=0)[0][1]


@pytest.mark.slow
def test_a_matmul_that_xla_miscompiles_beside_a_sum():
    w = np.random.default_rng(0).standard_normal((64, 64), dtype=np.float32)
    check = checker(lambda w: (w @ jnp.ones((64, 64))).sum())
    assert check(np.full_like(w, 64), w)[0] == PASSED


@pytest.mark.slow
def test_unjitted_use_compiles_once(caplog):
    def run(steps, state):
        for step in steps:
            x = np.float32(step + 1) * W
            optimiser = jaxcheck.watch(every=2)  # As inject_hyperparams rebuilds it.
            gradient = x * np.cos(W * x) * (3 if step in (3, 4) else 1)
            updates, state = optimiser.update(
                gradient, state, W, value_fn=lambda w, x=x: waves(w * x), unrelated="ignored"
            )
            assert updates is gradient
        return state

    start = jaxcheck.watch().init(W)
    state = run(range(2), start)
    with recorded() as messages, jax.log_compiles():
        state = jax.block_until_ready(run(range(2, 8), state))
    assert "Compiling" not in caplog.text
    assert counts(state) == (3, 1, 0)
    assert ["step 4" in message for message in messages] == [True]
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, start)
    serialization = library("flax.serialization")
    restored = serialization.from_bytes(start, serialization.to_bytes(state))
    assert counts(run([8], restored)) == counts(run([8], pickle.loads(pickle.dumps(state))))


def test_vmap_checks_each_lane_on_its_own_steps():
    watcher, params = jaxcheck.watch(every=2), np.stack([W, 2 * W, 3 * W])
    state = jax.vmap(watcher.init)(params)._replace(watched_steps=np.int32([0, 2, 1]))
    gradient = np.cos(params) * np.float32([[1], [2], [2]])
    update = jit(jax.vmap(functools.partial(watcher.update, value_fn=waves)))
    with recorded() as messages:
        _, state = jax.block_until_ready(update(gradient, state, params))
    assert counts(state) == ([1, 0, 0], [0, 1, 0], [0, 0, 0])
    assert ["step 2" in message for message in messages] == [True]


def test_data_parallel_steps():
    watcher, spec = jaxcheck.watch(), jax.sharding.PartitionSpec
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    def loss(w, x):
        return jax.lax.pmean(waves(x @ w), "data")

    def step(w, x):
        return watcher.update(jax.grad(loss)(w, x), watcher.init(w), w, value_fn=loss, x=x)[1]

    mapped = functools.partial(
        jax.shard_map, step, mesh=mesh, in_specs=(spec(), spec("data")), out_specs=spec()
    )
    assert counts(jit(mapped())(W, X[:, :3])) == PASSED
    for unsure in (mapped(check_vma=False), jax.vmap(step, (None, 0), axis_name="data")):
        with pytest.raises(jaxcheck.UsageError, match="every device"):
            jit(unsure)(W, X[:, :3])


@pytest.mark.slow
def test_inside_and_beside_other_transformations():
    def build(rate):
        accumulating = optax.MultiSteps(optax.sgd(rate), 2).gradient_transformation()
        return optax.chain(jaxcheck.watch(every=1), accumulating, optax.lbfgs())

    optimiser = optax.apply_if_finite(optax.inject_hyperparams(build)(0.1), 3)

    def step(w, state):
        value, grad = jax.value_and_grad(waves)(w)
        return optimiser.update(grad, state, w, value=value, grad=grad, value_fn=waves)[1]

    assert counts(jit(step)(W, optimiser.init(W))) == PASSED


@pytest.mark.slow
def test_a_training_step_can_be_differentiated():
    watcher = jaxcheck.watch()

    def outer(w):
        updates, state = watcher.update(jnp.cos(w), watcher.init(w), w, value_fn=waves)
        return updates.sum(), state

    slope, state = jit(jax.grad(outer, has_aux=True))(W)
    np.testing.assert_allclose(slope, -np.sin(W), rtol=1e-6)
    assert counts(state) == PASSED


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 1.5},
        {"every": True},
        {"points": 2},
        {"order": 2},
        {"rtol": -1},
        {"warn": 0},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(jaxcheck.UsageError, match=next(iter(options))):
        jaxcheck.watch(**options)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"params": None}, "needs params"),
        ({"value_fn": None}, "value_fn"),
        ({"value_fn": jnp.sin}, "one real scalar"),
        ({"value_fn": lambda w: (waves(w), 0)}, "has_aux=True"),
        ({"value_fn": lambda w: w[0] if w[0] > 0 else w[1]}, "can trace"),
        ({"updates": W[:2]}, "its gradient is"),
        ({"updates": {"w": W}}, "no watched leaf"),
        ({"params": {"w": W}}, "no leaf"),
    ],
)
def test_bad_updates(changes, words):
    watcher = jaxcheck.watch()
    arguments = {"updates": W, "state": watcher.init(W), "params": W, "value_fn": waves}
    with pytest.raises(jaxcheck.UsageError, match=words):
        watcher.update(**arguments | changes)


def test_importing_jaxcheck_leaves_optax_alone():
    code = "import sys, jaxcheck; print('optax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
def test_the_example():
    with pytest.warns(RuntimeWarning, match="4 times the true gradient"):
        assert watch_training.main() == [0, 3]
