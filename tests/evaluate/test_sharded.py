"""Parameters that no one device holds: they stay where they are."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._evaluate import reductions
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._jaxpr import hardware
from jaxcheck._numerics.draws import hashed_weights
from jaxcheck._verify import plan
from tests.helpers import randn, tap, verdicts

WIDTH = 256
X = np.asarray(randn(4, WIDTH))
SPECS = jax.P("i", None), jax.P(None, "i")


def sharded(array, mesh, spec):
    array = np.asarray(array)
    return jax.make_array_from_callback(
        array.shape, jax.NamedSharding(mesh, spec), array.__getitem__
    )


def layers_on(mesh, dtype="float32"):
    weights = (randn(WIDTH, WIDTH, seed=n, scale=1 / 16, dtype=dtype) for n in range(2))
    return [sharded(w, mesh, spec) for w, spec in zip(weights, SPECS[::-1], strict=True)]


def loss(layers, rule=lambda w: w, activation=jnp.tanh, whole=None):
    hidden = activation(X.astype(layers[0].dtype) @ layers[0])
    return jnp.mean(jnp.dot(hidden, rule(layers[1]), out_sharding=whole) ** 2)


def mesh_of(kind):
    return jax.make_mesh((4,), ("i",), (getattr(jax.sharding.AxisType, kind),))


@contextlib.contextmanager
def gathered():
    """The arrays as large as a shard that came to the host, or lay whole on a device."""
    found, kind = [], type(jnp.zeros(1))
    least, before = WIDTH**2 // 4, jax.live_arrays()
    is_ready, fetch = jax.block_until_ready, np.asarray

    def spy(array, *args, **kwargs):
        if isinstance(array, kind) and array.size >= least:
            found.append(("host", array.shape))
        return fetch(array, *args, **kwargs)

    def look(tree):
        for x in jax.live_arrays():
            is_whole = x.size >= WIDTH**2 and x.is_fully_replicated
            if is_whole and not any(x is old for old in before):
                found.append(("device", x.shape))
        return is_ready(tree)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "asarray", spy)
        patch.setattr(jax, "block_until_ready", look)
        yield found


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "dtype", "activation", "is_spread"),
    [
        ("Auto", "float32", jnp.tanh, False),
        ("Auto", "bfloat16", jax.nn.relu, True),
        ("Auto", "bfloat16", jax.scipy.special.erf, False),
        ("Explicit", "float32", jax.nn.relu, False),
    ],
)
def test_a_sound_model_is_never_gathered(kind, dtype, activation, is_spread):
    mesh = mesh_of(kind)
    layers, whole = layers_on(mesh, dtype), jax.P() if kind == "Explicit" else None
    kwargs = {"rule": tap(lambda g: g), "activation": activation, "whole": whole}
    with jax.set_mesh(mesh) if whole is not None else contextlib.nullcontext(), gathered() as found:
        report = jaxcheck.check(loss, layers, kwargs=kwargs, device=mesh if is_spread else None)
    assert (report.verdict, report.notes, found) == ("pass", (), [])
    assert [x.sharding.spec for x in layers] == list(SPECS[::-1])


def test_small_leaves_and_further_outputs_gather_nothing_else():
    def f(layers, gain):
        value = loss(layers, activation=lambda x: jax.nn.relu(gain * x))
        return value, 3 * value

    layers = layers_on(mesh_of("Auto"))
    with gathered() as found:
        report = jaxcheck.check(f, layers, jnp.float32(0.7))
    assert (report.verdict, found) == ("pass", [])
    assert [leaf.method for leaf in report.leaves] == ["directions", "directions", "coordinates"]


def test_a_wrong_element_is_named():
    layers, rule = layers_on(mesh_of("Auto")), tap(lambda g: g.at[200, 9].multiply(1.001))
    report = jaxcheck.check(loss, layers, kwargs={"rule": rule})
    assert verdicts(report) == {"layers/0": "pass", "layers/1": "wrong"}
    assert (report.leaves[1].worst[0].index, report.culprits[0].name) == ((200, 9), "tapped")


def test_a_model_with_too_many_coordinates_to_check_is_gathered(monkeypatch):
    monkeypatch.setattr(plan, "SHARE_BY_COORDINATE", -1)
    layers = layers_on(mesh_of("Auto"))
    with gathered() as found:
        report = jaxcheck.check(loss, layers)
    assert report.verdict == "pass"
    assert ("host", (WIDTH, WIDTH)) in found


@pytest.mark.parametrize("spec", SPECS, ids=["rows", "columns"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_reductions_agree_with_numpy_and_gather_nothing(kind, spec, x64, monkeypatch):
    first = np.asarray(randn(8, 12, dtype="float64"))
    second, keys, programs = first.copy(), np.uint32([5, 77]), []
    second.flat[[3, 40, 41, 90]] += [0.1, 9, 0.2, 0.3]
    for name in ("_size", "_picked", "_projected", "_scanned"):
        function = getattr(reductions, name)

        def spy(*inputs, function=function):
            programs.append(function.lower(*inputs).compile().as_text())
            return function(*inputs)

        monkeypatch.setattr(reductions, name, spy)
    for place in (lambda x: x.reshape(1, -1), lambda x: sharded(x, mesh_of(kind), spec)):
        a, b = Coordinates([place(first)]), Coordinates([place(second)])
        np.testing.assert_allclose(reductions.size(b, 0, a)[:2], [[81.14**0.5], [9]])
        assert reductions.picked(a, 0, np.array([[13, 95]])).tolist() == [[*first.flat[[13, 95]]]]
        speeds = hashed_weights(keys[:, None], np.arange(96, dtype="uint32"))
        np.testing.assert_allclose(reductions.projected(a, 0, keys)[0], speeds @ first.ravel())
        number, indices = reductions.outliers(a, b, {0: np.ones(1)}, 1e-6)[0]
        assert (number, indices[0, 0], set(indices[0])) == (4, 40, {3, 40, 41, 90})
    assert all(re.search(r"f64\[(2,12|8,3)\]", text) for text in programs) and programs
    assert not any("f64[8,12]" in text for text in programs)


def test_a_function_that_donates_its_argument_leaves_the_users_array_alone():
    layers = layers_on(mesh_of("Auto"))
    rule = jax.jit(tap(lambda g: 2 * g), donate_argnums=0)
    assert jaxcheck.check(loss, layers, kwargs={"rule": rule}).verdict == "wrong"
    assert not any(x.is_deleted() for x in layers)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_single_elements_move_under_an_explicit_mesh(factor, verdict):
    mesh = mesh_of("Explicit")
    layers, gain = layers_on(mesh), sharded(randn(4), mesh, jax.P("i"))
    mask = np.ones((WIDTH, WIDTH), "float32")
    mask[200, 9] = factor

    def f(layers, gain):
        return loss(layers, tap(lambda g: g * mask), whole=jax.P()) * jnp.sum(gain**2)

    with jax.set_mesh(mesh):
        report = jaxcheck.check(f, layers, gain)
    assert [leaf.verdict for leaf in report.leaves] == ["pass", verdict, "pass"]
    assert report.leaves[2].method == "coordinates"
    assert not any("eagerly" in note for note in report.notes)


BOTH = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "wrong")])


def is_replayed(report):
    return not any("eagerly" in note for note in report.notes)


@pytest.mark.sampled(2)
@BOTH
@pytest.mark.parametrize("width", [4, 2 * WIDTH])
def test_a_reduced_parameter_has_the_sum_of_the_devices_gradients(width, factor, verdict):
    planted = tap(lambda g: factor * g)
    with jax.set_mesh(mesh_of("Explicit")):
        w = jax.device_put(randn(width, width, scale=0.05), jax.P(reduced={"i"}))
        x = jax.device_put(randn(4, width), jax.P("i"))
        report = jaxcheck.check(jax.jit(lambda w, x: jnp.tanh(planted(x @ w)).sum()), w, x, wrt="w")
    assert is_replayed(report) and report.verdict == verdict, report


@pytest.mark.slow
@BOTH
def test_a_large_leaf_that_is_offloaded_to_the_host_is_replayed(factor, verdict):
    @jax.jit
    def f(w):
        w = tap(lambda g: factor * g)(jax.device_put(w, jax.memory.Space.Device))
        return jnp.tanh(jnp.tanh(np.tile(X, (4, 2)) @ w) @ w).sum()

    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    report = jaxcheck.check(f, jax.device_put(randn(2 * WIDTH, 2 * WIDTH, scale=0.05), host))
    assert is_replayed(report) and report.verdict == verdict, report


def test_sharded_weights_that_are_closed_over_stay_where_they_are():
    layers = layers_on(mesh_of("Auto"))
    with gathered() as found:
        assert jaxcheck.check(lambda x: jnp.tanh(x @ layers[0] @ layers[1]).sum(), X[0])
    assert not found


@BOTH
def test_a_sharded_output_is_checked_on_devices_without_float64(monkeypatch, factor, verdict):
    monkeypatch.setattr(hardware, "PLATFORMS_WITH_FLOAT64", ())
    f = jax.jit(lambda x: jnp.sin(tap(lambda g: factor * g)(x)))
    with jax.set_mesh(mesh_of("Explicit")):
        assert jaxcheck.check(f, jax.device_put(randn(4), jax.P("i"))).verdict == verdict
