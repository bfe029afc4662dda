"""The arithmetic and the limits of accelerators, simulated on CPU devices."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxcheck
from jaxcheck._engine import sweep
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import costs, hardware, memory
from jaxcheck._verify import plan, recourse
from tests.helpers import distorted, randn, scaled, wave

CPUS = jax.devices("cpu")
X, W = randn(6, 8), randn(8, 40) / 3


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(hardware, "default_matmul_dtype", lambda: np.dtype("float16"))


@pytest.fixture
def tpus(monkeypatch):
    """Two devices that jaxcheck takes for TPUs."""
    chosen = CPUS[2:4]
    monkeypatch.setattr(hardware, "platform", lambda device: "tpu" if device in chosen else "cpu")
    return chosen


@pytest.fixture
def programs(monkeypatch):
    """Each jitted function that a check calls, with its arguments and its results."""
    calls, jit = [], jax.jit

    def spy(function, **options):
        jitted = jit(function, **options)

        def call(*args):
            results = jitted(*args)
            if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
                calls.append((jitted.trace(*args), results))
            return results

        return call

    monkeypatch.setattr(jax, "jit", spy)
    return calls


def tf32(array):
    """What a GPU does to the float32 operands of a matmul. It leaves float64 ones alone."""
    return lax.reduce_precision(array, 8, 10) if array.dtype == np.float32 else array


def test_tf32_is_allowed_for_on_a_device_that_uses_it(monkeypatch):
    def f(w, fault=1.0):
        residual = tf32(X) @ tf32(distorted(lambda w: w, lambda g, w: fault * g)(w))
        return jnp.sum((residual - X @ W) ** 2)

    w = W * 1.015
    assert jaxcheck.check(f, w).verdict == "imprecise"
    monkeypatch.setattr(hardware, "default_matmul_dtype", lambda: np.dtype("float16"))
    assert jaxcheck.check(f, w).verdict == "pass"
    assert jaxcheck.check(f, w, kwargs={"fault": 1.0001}).verdict == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_tf32_in_a_function_that_runs_eagerly(gpu, factor, verdict):
    def f(w, x):
        if w[0, 0] > 100:
            return 0.0
        return jnp.sum(scaled(jnp.tanh, factor)(tf32(x) @ tf32(w)) ** 2)

    assert jaxcheck.check(f, W[:, :2], X).verdict == verdict


def test_an_eager_function_with_no_matmul_gets_no_room_for_tf32(gpu):
    def f(x):
        return x if x[0] > 100 else jnp.sum((tf32(x) - X[0]) ** 2)

    assert not jaxcheck.check(f, X[0] * 1.002).ok


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.0001, "wrong")])
def test_tf32_in_ragged_dot(gpu, factor, verdict):
    def f(w):
        product = lax.ragged_dot(tf32(X), tf32(scaled(lambda w: w, factor)(w)), jnp.array([6]))
        return jnp.sum((product - X @ W) ** 2)

    assert jaxcheck.check(f, W[None] * 1.015).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.2, "wrong")])
def test_the_branch_of_the_users_platform_is_the_one_checked(tpus, factor, verdict):
    def f(x):
        return lax.platform_dependent(x, tpu=scaled(wave, factor), default=scaled(jnp.cos, 3))

    report = jaxcheck.check(f, X[0], device=tpus[0])
    assert report.verdict == verdict
    assert [culprit.name for culprit in report.culprits] == ["wave"] * (verdict == "wrong")


@pytest.mark.parametrize(
    ("version", "name"), [("PJRT C API\ncuda 12090", "cuda"), ("rocm 70", "rocm")]
)
def test_rocm_is_not_cuda(version, name):
    client = types.SimpleNamespace(platform_version=version)
    device = types.SimpleNamespace(platform="gpu", client=client)
    assert hardware.platform(device) == name and hardware.has_float64(device)


def wide_devices(programs):
    arrays = jax.tree.leaves([results for _, results in programs])
    return {device for x in arrays if x.dtype == np.float64 for device in x.devices()}


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_without_float64_the_differences_are_taken_on_the_device(tpus, programs, factor, verdict):
    report = jaxcheck.check(scaled(wave, factor), X[0], device=tpus[0])
    assert (report.verdict, report.reference) == (verdict, "differences in float32")
    results = jax.tree.leaves([results for _, results in programs])
    assert {device for x in results for device in x.devices()} == {tpus[0]}
    assert not any("f64" in str(traced.jaxpr) for traced, _ in programs)


def beside_a_large_value(x, factor=1):
    return 1e6 + scaled(wave, factor)(x).sum()


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_the_host_settles_what_float32_leaves_open(tpus, programs, factor, verdict):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(tpus), ("i",)), jax.P("i"))

    def f(x):
        return beside_a_large_value(lax.with_sharding_constraint(x, sharding), factor)

    report = jaxcheck.check(f, X[0], device=tpus[0])
    assert report.verdict == verdict and "ran on the host" in report.notes[0]
    assert wide_devices(programs) == {CPUS[0]}


@pytest.mark.parametrize(
    ("module", "name", "value", "words"),
    [
        (memory, "_of_host", lambda: 100, "GB on the host"),
        (recourse, "MOST_SECONDS", 0, "would take about"),
    ],
    ids=["memory", "time"],
)
def test_the_host_takes_over_only_what_it_can(tpus, monkeypatch, module, name, value, words):
    monkeypatch.setattr(module, name, value)
    report = jaxcheck.check(beside_a_large_value, X[0], device=tpus[0], max_memory=2**20)
    assert report.verdict == "inconclusive" and words in " ".join(report.notes)


def test_a_sweep_gives_the_host_only_its_open_points(tpus, monkeypatch):
    sizes, batch = [], sweep.Sweeper._batch
    monkeypatch.setattr(
        sweep.Sweeper, "_batch", lambda *args: sizes.append(len(args[-1])) or batch(*args)
    )
    offsets = jnp.zeros(6).at[2].set(1e6)
    result = jaxcheck.sweep(lambda x, b: b + wave(x).sum(), X, offsets, wrt="x", device=tpus[0])
    assert result.ok and sizes == [6, 1]
    assert [result[n].reference[-7:] for n in (1, 2)] == ["float32", "float64"]


def test_a_step_is_checked_on_the_device_and_settled_on_the_host(tpus):
    optimiser = optax.sgd(0.1)

    def step(x, state, offset):
        loss, gradient = jax.value_and_grad(lambda x: offset + wave(x).sum())(x)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(x, updates), state, loss

    for offset, dtype in (0.0, "float32"), (1e6, "float64"):
        report = jaxcheck.check_step(step, X[0], optimiser.init(X[0]), offset, device=tpus[0])
        assert report.ok and report.reference.endswith(dtype)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "wrong")])
def test_shard_map_on_such_a_mesh_is_checked_there(tpus, programs, factor, verdict):
    mesh = jax.sharding.Mesh(np.array(tpus), ("i",))
    f = jax.shard_map(scaled(wave, factor), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    report = jaxcheck.check(jax.jit(f), X[0], device=tpus[0])
    assert report.verdict == verdict and len(report.culprits) == (verdict == "wrong")
    report = jaxcheck.check(lambda x: 1e6 + f(x).sum(), X[0], device=tpus[0])
    assert not report.ok and "cannot leave its mesh" in " ".join(report.notes)
    assert not wide_devices(programs)


def test_no_float64_and_no_cpu_backend(tpus, monkeypatch):
    monkeypatch.setattr(hardware, "host", lambda: None)
    assert jaxcheck.check(wave, X, device=tpus[0]).ok
    assert jaxcheck.check(beside_a_large_value, X[0], device=tpus[0]).verdict == "inconclusive"
    with pytest.raises(jaxcheck.UsageError, match="JAX_PLATFORMS"):
        jaxcheck.hunt(wave, X, device=tpus[0])
    with pytest.raises(jaxcheck.UsageError, match=r"check_rules records.*JAX_PLATFORMS"):
        jaxcheck.check_rules(wave, X)


@pytest.mark.parametrize(
    ("stats", "free"),
    [
        ({"bytes_limit": 9000, "bytes_in_use": 1000}, 8000),
        ({"num_allocs": 1, "bytes_in_use": 1000}, memory.ASSUMED_FREE),
        (None, memory.ASSUMED_FREE),
    ],
)
def test_memory_statistics_may_lack_a_limit(monkeypatch, stats, free):
    device = types.SimpleNamespace(platform="tpu", memory_stats=lambda: stats)
    monkeypatch.setattr(hardware, "current_device", lambda: device)
    assert memory.to_spare() == free


def test_a_gpu_is_planned_for_by_its_own_float64(monkeypatch):
    def multiply_add(kind):
        device = types.SimpleNamespace(platform="gpu", device_kind=kind)
        monkeypatch.setattr(hardware, "current_device", lambda: device)
        return costs.backend().multiply_add

    fastest = "NVIDIA H100 80GB HBM3", "NVIDIA GH200 480GB", "AMD Instinct MI300X"
    slowest = "NVIDIA RTX A3000", "NVIDIA GeForce RTX 4090", "NVIDIA L4"
    (fast,), (slow,) = ({*map(multiply_add, kinds)} for kinds in (fastest, slowest))
    assert fast < multiply_add("NVIDIA A100-SXM4-80GB") < slow < costs.HOST.multiply_add


def test_a_faster_device_has_more_leaves_checked_by_coordinates(monkeypatch):
    def methods():
        with environment(options := Options()):
            session = Session(lambda w: jnp.tanh(randn(512, 256) @ w).sum(), options)
            return plan.methods(session.traced(session.arguments([randn(256, 64)])), options)

    assert methods() == ["directions"]
    monkeypatch.setattr(costs, "backend", lambda: costs.Backend(1e-11, 7e-14))
    assert methods() == ["coordinates"]


@pytest.mark.slow
def test_our_programs_lower_for_cuda_and_the_native_ones_for_tpu(programs):
    def model(w, x):
        hidden = jax.nn.relu(x @ w)
        rows = lax.scan(lambda total, row: (total + row, jnp.tanh(total)), hidden[0], hidden)[1]
        return jax.nn.logsumexp(scaled(wave, 1.01)(rows))

    assert not jaxcheck.check(model, W, X).ok
    assert not jaxcheck.sweep(model, W, jnp.stack([X, -X]), in_axes=(None, 0)).ok
    kinds = set()
    for traced, _ in programs:
        if traced.jaxpr.effects:  # JAX lowers a host callback only for a backend that it has.
            continue
        is_wide = "f64" in str(traced.jaxpr)
        with jax.enable_x64(is_wide):
            for platform in ("cuda", "rocm") if is_wide else ("cuda", "rocm", "tpu"):
                assert "stablehlo" in traced.lower(lowering_platforms=(platform,)).as_text()
        kinds.add(is_wide)
    assert kinds == {True, False}
