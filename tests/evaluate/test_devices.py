"""Several devices and processes, too little memory, and sums in no fixed order."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck import UsageError
from jaxcheck._evaluate import batching, kernels, traced, vmapped
from jaxcheck._evaluate.compiling import OutOfMemory
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import costs, hardware
from tests.helpers import array, distorted, flat, randn, verdicts, wave, with_rule

CPUS = jax.devices("cpu")
X, W = randn(6, 8), randn(8, 40) / 3
wrong_above_one = distorted(wave, lambda gradient, x: jnp.where(x > 1, 1.01, 1) * gradient)


def model(w, b, x, key):
    mask = jax.random.bernoulli(key, 0.9, b.shape)
    return jnp.tanh(x @ w) * mask + wrong_above_one(b) + b * jax.lax.stop_gradient(x.sum())


ARGS = W, randn(40), X, jax.random.key(0)
VERDICTS = {"w": "pass", "b": "wrong", "x": "stopped"}


def spy_on_transfers(monkeypatch, spy):
    for module in batching, traced, vmapped:
        monkeypatch.setattr(module, "to_host", spy)


@pytest.fixture
def used(monkeypatch):
    """The sets of devices that held the results of batches."""
    seen = set()

    def spy(array, dtype=None):
        if isinstance(array, jax.Array) and array.dtype == np.float64:
            seen.add(frozenset(array.devices()))
        return to_host(array, dtype)

    spy_on_transfers(monkeypatch, spy)
    return seen


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "device", [CPUS[1:], jax.make_mesh((2, 2), ("a", "b"), devices=CPUS)], ids=["list", "mesh"]
)
def test_several_devices_give_the_same_results_as_one(device, used, monkeypatch):
    monkeypatch.setattr(batching, "COMPILE_SECONDS", 0)
    monkeypatch.setattr(batching, "COMPILE_SECONDS_PER_EQUATION", 0)
    one, many = (jaxcheck.check(model, *ARGS, device=where) for where in (CPUS[0], device))
    assert verdicts(one) == verdicts(many) == VERDICTS
    assert (many.notes, many.culprits) == ((), one.culprits)
    for ours, theirs in zip(many.leaves, one.leaves, strict=True):
        np.testing.assert_allclose(ours.numeric, theirs.numeric, atol=1e-7)
    assert max(map(len, used)) == (3 if isinstance(device, list) else 4)


@pytest.mark.slow
def test_points_are_spread_even_if_they_do_not_divide(used):
    x, keys = randn(11, 2), jax.random.split(jax.random.key(0), 11)

    def f(x, key):
        return wrong_above_one(x) * jax.random.normal(key)

    result = jaxcheck.sweep(f, x, keys, device=CPUS)
    assert [verdict == "wrong" for verdict in result.verdicts] == list((x > 1).any(axis=1))
    # The worst point's report is made at once, and its diagnosis runs on the first device.
    assert (result.notes, used) == ((), {frozenset(CPUS), frozenset(CPUS[:1])})
    assert jaxcheck.hunt(wrong_above_one, 0.5, device=CPUS, points=30).worst_args[0] > 1


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("is_spread", [False, True])
def test_parameters_that_are_sharded_already(kind, is_spread):
    mesh = jax.make_mesh((4,), ("i",), (getattr(jax.sharding.AxisType, kind),), devices=CPUS)
    sharding = jax.NamedSharding(mesh, jax.P(None, "i"))
    w, fixed = jax.device_put((W, W + 1), sharding)
    options = {"wrt": 0, "device": mesh if is_spread else None}

    def f(w, fixed):
        return jnp.sum(wrong_above_one(w) * fixed)

    assert jaxcheck.check(f, w / 9, fixed, **options).verdict == "pass"
    report = jaxcheck.check(f, w * 3, fixed, **options)
    assert (report.verdict, report.culprits[0].name) == ("wrong", "wave")
    rows = jaxcheck.sweep(f, w * 3, fixed, **options)
    assert [verdict == "wrong" for verdict in rows.verdicts] == list((3 * W > 1).any(axis=1))
    assert w.sharding == sharding


def test_a_function_with_a_mesh_of_its_own_is_not_spread_again():
    mesh = jax.sharding.Mesh(np.array(CPUS[:2]), ("i",))
    f = jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    report = jaxcheck.check(f, randn(4), device=CPUS)
    assert report.verdict == "pass"
    assert "could not be spread" in flat(report)


@pytest.mark.parametrize("device", [[], [CPUS[0], CPUS[0]], [CPUS[0], "cpu"], 3])
def test_bad_devices(device):
    with pytest.raises(UsageError, match="device"):
        jaxcheck.check(wave, 1.0, device=device)


WORKER = """
import json, sys
import jax
address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import numpy as np
import jaxcheck
from jaxcheck._jaxpr import hardware
from tests.helpers import randn, tap, verdicts
from tests.evaluate.test_sharded import gathered, layers_on, loss
from tests.evaluate.test_devices import ARGS, model, wrong_above_one

mesh = jax.sharding.Mesh(np.array(jax.devices()), ("i",))
w, b, x, key = ARGS
sharding = jax.NamedSharding(mesh, jax.P("i"))
w = jax.make_array_from_callback(w.shape, sharding, np.array(w).__getitem__)
report = jaxcheck.check(model, w, b, x, key, device=mesh)
result = jaxcheck.sweep(wrong_above_one, randn(9), device=jax.devices())

layers, seen = layers_on(mesh), []
for factor, device in (1, None), (1, mesh), (2, None):
    rule = tap(lambda g: g.at[200, 9].multiply(factor))
    with gathered() as found:
        large = jaxcheck.check(loss, layers, kwargs={"rule": rule}, device=device)
    wrong = [[x.worst[0].index, large.culprits[0].name] for x in large.leaves if not x.ok]
    seen.append([large.verdict, large.notes, wrong or found])
print(json.dumps([verdicts(report), report.notes + result.notes, result.verdicts, seen]))
"""


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    root = pathlib.Path(__file__).parents[2]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, rank],
            cwd=root,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    expected = [VERDICTS, [], ["wrong" if x > 1 else "pass" for x in randn(9)]]
    expected += [[["pass", [], []], ["pass", [], []], ["wrong", [], [[[200, 9], "tapped"]]]]]
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == [expected, expected]


def test_the_error_that_xla_raises_for_too_much_memory_is_recognised():
    with pytest.raises(OutOfMemory):
        kernels.compile_guarded(lambda x: jnp.cumsum(jnp.full((2**24, 2**24), x), 1), 1)(1.0)


@pytest.fixture
def scarce_memory(monkeypatch):
    """Makes a batch fail as XLA's would if any of its arrays has more than 80 elements."""

    def compile_limited(function, *options):
        def limited(common, part):
            if max(x.size for x in jax.tree.leaves(part)) > 80:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating")
            return function(common, part)

        return compile_guarded(limited, *options)

    compile_guarded = kernels.compile_guarded
    monkeypatch.setattr(kernels, "compile_guarded", compile_limited)
    monkeypatch.setattr(vmapped, "compile_guarded", compile_limited)


def test_a_gradient_that_does_not_fit_is_refused_with_the_size(monkeypatch):
    def exhausted(*args):
        raise OutOfMemory("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(traced.TracedProgram, "wide", exhausted)
    with pytest.raises(jaxcheck.UsageError, match=r"out of memory.* smaller batch"):
        jaxcheck.check(lambda x: jnp.sin(x).sum(), randn(100_000))


def test_the_host_stacks_no_more_lanes_for_an_accelerator(monkeypatch):
    counts, stack = [], kernels.Inputs.stacked
    monkeypatch.setattr(costs, "backend", lambda: costs.Backend(1e-11, 1e-13))
    monkeypatch.setattr(kernels.Inputs, "stacked", lambda x, n: counts.append(n) or stack(x, n))
    assert jaxcheck.check(lambda xs: sum(map(jnp.sin, xs)), [randn(3)] * 40)
    assert 1 < max(counts) <= batching.MOST_LANES + 1


def test_chunks_are_halved_until_they_fit(scarce_memory):
    report = jaxcheck.check(model, *ARGS)
    assert verdicts(report) == VERDICTS
    assert report.notes == ("The device ran out of memory, so the batches were made smaller.",)
    result = jaxcheck.sweep(wrong_above_one, x := randn(50))
    assert [verdict == "wrong" for verdict in result.verdicts] == list(x > 1)
    assert result.notes == report.notes


def test_without_float64_the_hosts_differences_are_set_against_the_devices_gradient(
    monkeypatch, used
):
    accelerator, native = CPUS[2], set()
    monkeypatch.setattr(hardware, "has_float64", lambda device: device != accelerator)

    def spy(array, dtype=None):
        if isinstance(array, jax.Array) and array.dtype == np.float32:
            native.update(array.devices())
        return inner(array, dtype)

    inner = traced.to_host
    spy_on_transfers(monkeypatch, spy)
    w, x = jax.device_put((W, X), accelerator)
    report = jaxcheck.check(lambda w, x: 1e6 + jnp.tanh(x @ w), w, x, wrt=0, device=accelerator)
    result = jaxcheck.sweep(lambda x: 1e7 + jnp.tanh(x @ w), x, device=accelerator)
    assert (report.verdict, result.verdict) == ("pass", "pass")
    assert (native, used) == ({accelerator}, {frozenset(CPUS[:1])})
    assert "differences ran on the host" in report.notes[0]
    assert result.notes == report.notes


@pytest.mark.slow
def test_sums_taken_in_another_order_each_time(x64):
    rng = np.random.default_rng(0)

    def shuffled_sum(terms):
        def on_host(terms):
            return np.cumsum(rng.permutation(terms), axis=0)[-1]

        result = jax.ShapeDtypeStruct(terms.shape[1:], terms.dtype)
        return jax.pure_callback(on_host, result, terms, vmap_method="sequential")

    a, x = randn(300, 3, dtype="float64"), array(0.3, -1, 2, dtype="float64")
    for factor, verdict in (1, "pass"), (1.0001, "wrong"):
        f = with_rule(
            lambda x: shuffled_sum(jnp.sin(a @ x)),
            lambda g, x, factor=factor: factor * g * shuffled_sum(jnp.cos(a @ x)[:, None] * a),
        )
        assert jaxcheck.check(f, x).verdict == verdict
        assert jaxcheck.sweep(f, jnp.stack([x, 2 * x])).verdicts == (verdict, verdict)
