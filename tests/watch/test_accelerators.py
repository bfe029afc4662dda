"""`watch` with an accelerator's arithmetic and limits, simulated on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy.linalg import norm

import jaxcheck
from jaxcheck._jaxpr import hardware
from tests.helpers import randn
from tests.watch.common import (
    FAILED,
    NET,
    PASSED,
    UNSURE,
    W,
    Y,
    checker,
    jit,
    net_loss,
    recorded,
    waves,
)

LAYERS = [randn(64, 64, seed=n) / 6 for n in range(4)]


@jax.custom_jvp
def times(w, factor):
    """The identity, whose rule is off by the factor."""
    return w


times.defjvps(lambda tangent, _, w, factor: factor * tangent, None)


def tf32_matmul(a, b):
    return lax.reduce_precision(a, 8, 10) @ lax.reduce_precision(b, 8, 10)


def bfloat16_matmul(a, b):
    return a.astype("bfloat16") @ b.astype("bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matmul", "default", "never_passed", "caught", "across"),
    [(tf32_matmul, "float16", 1.01, 1.03, 0.05), (bfloat16_matmul, "float32", 1.03, 1.2, 0.2)],
    ids=["tf32", "bfloat16"],
)
def test_coarse_matmuls_get_verdicts(monkeypatch, matmul, default, never_passed, caught, across):
    monkeypatch.setattr(hardware, "default_matmul_dtype", lambda: np.dtype(default))

    def loss(layers, x):
        for w in layers:
            x = jax.nn.relu(matmul(x, w))
        return jnp.mean((x.astype("float32") - 0.3) ** 2)

    @jit
    def rounded_otherwise(layers, x):
        return jax.grad(lambda first, *rest: loss([first * 1.37, *rest], x / 1.37), range(4))(
            *layers
        )

    check, gradient = checker(loss), jit(jax.grad(loss))
    batches = [randn(64, 64, seed=10 + n) for n in range(10)]

    def tally(gradient, factor=1):
        found = (check([factor * g for g in gradient(LAYERS, x)], LAYERS, x=x) for x in batches)
        return np.sum([result[0] for result in found], axis=0)

    for passed, failed, _ in tally(gradient), tally(rounded_otherwise):
        assert passed >= 8 and failed == 0
    assert tally(gradient, never_passed)[0] == 0
    assert tally(gradient, caught)[1] >= 8

    def sideways(share):
        def faulty(layers, x):
            first, second, *rest = gradient(layers, x)
            noise = randn(64, 64, seed=99)
            return [first, second + share * norm(second) / norm(noise) * noise, *rest]

        return faulty

    # A fault across the gradient looks like rounding, so it must be larger to show.
    assert tally(sideways(across))[0] == 0
    assert tally(sideways(0.5))[1] >= 8
    wrong = [caught * g for g in gradient(LAYERS, batches[0])]
    assert "gives another gradient" in check(wrong, LAYERS, x=batches[0])[2]


@pytest.mark.slow
@pytest.mark.parametrize("widen", [True, "float32"])
def test_a_rule_that_is_off_by_less_than_bfloat16_rounds_does_not_pass(widen):
    def loss(layers, x, factor):
        for n, w in enumerate(layers):
            x = jax.nn.gelu(bfloat16_matmul(x, w if n else times(w, factor)))
        return jnp.mean((x.astype("float32") - 0.3) ** 2)

    check, gradient = checker(loss, widen=widen), jit(jax.grad(loss))

    def passes(factor):
        batches = [randn(4, 64, seed=n) for n in range(6)]
        return [check(gradient(LAYERS, x, factor), LAYERS, x=x, factor=factor)[0] for x in batches]

    assert set(passes(1.0)) == {PASSED} and PASSED not in passes(1.02)


def test_without_a_cpu_backend_failures_are_counted_and_training_goes_on(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("Unknown backend cpu")

    monkeypatch.setattr(hardware, "host", lambda: None)
    monkeypatch.setattr(jax, "pure_callback", refuse)
    check = checker(waves)
    found, _, text = check(2 * np.cos(W), W)
    assert found == FAILED and "JAX_PLATFORMS" in text
    assert check(np.cos(W), W)[::2] == (PASSED, "")


def lowered_for(platform):
    watcher = jaxcheck.watch(warn=False)
    step = jax.jit(lambda w: watcher.update(jnp.cos(w), watcher.init(w), w, value_fn=waves))
    with recorded() as messages:
        text = step.trace(W).lower(lowering_platforms=(platform,)).as_text()
    return text, "".join(messages)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_the_check_lowers_for_a_gpu(platform):
    text, warning = lowered_for(platform)
    assert "f64" in text and not warning


def test_a_tpu_gets_the_check_in_float32():
    text, warning = lowered_for("tpu")
    assert "f64" not in text and "stablehlo.while" in text and not warning


def test_what_is_kept_for_a_tpu_holds_no_tracer():
    watcher = jaxcheck.watch(warn=False)

    def step(w, x):
        return watcher.update(x, watcher.init(w), w, value_fn=lambda w: w @ x)[1]

    with jax.checking_leaks():
        traced = jax.jit(step).trace(W, W)
    assert "f64" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_with_x64_on_a_tpu_gets_no_check_and_is_told_so(x64):
    text, warning = lowered_for("tpu")
    assert "stablehlo.while" not in text and "no float64" in warning


@pytest.mark.slow
def test_float32_tells_a_fault_of_three_percent_from_the_kinks_of_a_relu_net():
    def loss(params, x, factor):
        return net_loss(params | {"w": times(params["w"], factor)}, x, Y)

    check, gradient = checker(loss, widen="float32"), jit(jax.grad(loss))

    def tally(in_rule=1.0, afterwards=1.0):
        found = []
        for x in (randn(32, 4, seed=n) for n in range(12)):
            received = jax.tree.map(lambda g: afterwards * g, gradient(NET, x, in_rule))
            found.append(check(received, NET, x=x, factor=in_rule)[0])
        return set(found)

    assert tally() == {PASSED}
    assert tally(in_rule=1.03) == tally(afterwards=1.03) == {FAILED}


@pytest.mark.slow
def test_float32_does_not_pass_what_it_cannot_feel():
    check = checker(lambda w: 1e7 + waves(w), widen="float32")
    assert check(1.2 * np.cos(W), W)[0] == check(np.cos(W), W)[0] == UNSURE
