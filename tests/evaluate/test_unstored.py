"""A model too large for float64 copies: nothing wide is stored, and nothing large is fetched."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from jaxcheck._evaluate import compiled, eager, faithful, kernels, reductions
from jaxcheck._evaluate.program import Variant
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import memory
from jaxcheck._verify import plan
from tests.helpers import distorted, randn, scaled, tap, treat_as_large, verdicts

DEPTH, WIDTH = 12, 64
X = np.asarray(randn(2, WIDTH))
STACKED = {n: randn(DEPTH, WIDTH, WIDTH, seed=ord(n), scale=0.1) for n in "ab"}
UNROLLED = [jax.tree.map(lambda w, n=n: w[n], STACKED) for n in range(DEPTH)]
MODELS = {"stacked": STACKED, "unrolled": UNROLLED}


@pytest.fixture(autouse=True)
def large(monkeypatch):
    treat_as_large(monkeypatch, fewest_resident=1000)
    monkeypatch.setattr(faithful, "MOST_ELEMENTS", 0)


def same(x):
    return x


def loss(layers, on_input=same, whole=None, dtype="float32"):
    def layer(x, w):
        a, b = (w[name].astype(dtype) for name in "ab")
        hidden = jnp.tanh(jnp.dot(on_input(x), a, out_sharding=whole))
        return x + jnp.dot(hidden, b if isinstance(layers, dict) else b.T, out_sharding=whole), None

    x = jnp.asarray(X, dtype)
    if isinstance(layers, dict):
        return jnp.mean(jax.lax.scan(layer, x, layers)[0] ** 2)
    for w in layers:
        x = layer(x, w)[0]
    return jnp.mean(x**2)


@contextlib.contextmanager
def watched():
    """Each array the size of a matrix that comes to the host, or is held in float64."""
    found, kind = [], type(jnp.zeros(1))
    is_ready, fetch, before = jax.block_until_ready, np.asarray, jax.live_arrays()

    def is_matrix(x):
        return x.shape[-2:] == (WIDTH, WIDTH)

    def spy(array, *args, **kwargs):
        if isinstance(array, kind) and is_matrix(array):
            found.append(("host", array.shape))
        return fetch(array, *args, **kwargs)

    def look(tree):
        wide = (x for x in jax.live_arrays() if x.dtype == "float64" and is_matrix(x))
        found.extend(("wide", x.shape) for x in wide if not any(x is old for old in before))
        return is_ready(tree)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "asarray", spy)
        patch.setattr(jax, "block_until_ready", look)
        yield found


def test_a_sound_model_with_a_guard():
    def f(layers):
        errors = abs(layers["a"])
        return loss(layers) + jnp.where(errors < 0.1, 5 * errors**2, errors - 0.05).mean()

    with watched() as found:
        report = jaxcheck.check(f, STACKED)
    assert (report.verdict, found) == ("pass", [])


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "wrong")])
def test_a_faint_second_output(factor, verdict):
    def f(layers):
        return loss(layers), 1e-6 * loss(layers, tap(lambda g: factor * g))

    with watched() as found:
        report = jaxcheck.check(f, STACKED)
    assert (report.verdict, found) == (verdict, [])


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_no_compiled_program_holds_a_wide_copy_either(model, monkeypatch):
    programs = []

    def spy(function, *args, compile_guarded=compiled.compile_guarded):
        def run(*inputs):
            programs.append((function, inputs))
            return jitted(*inputs)

        jitted = compile_guarded(function, *args)
        return run

    for module in compiled, kernels:
        monkeypatch.setattr(module, "compile_guarded", spy)
    with watched() as found:
        kwargs = {"on_input": tap(same), "dtype": "bfloat16"}
        report = jaxcheck.check(loss, MODELS[model], kwargs=kwargs)
    assert (report.verdict, found) == ("pass", [])
    with jax.enable_x64(True):
        lowered = [jax.jit(function).lower(*inputs) for function, inputs in dict(programs).items()]
        scratch = [x.compile().memory_analysis().temp_size_in_bytes for x in lowered]
    assert len(scratch) >= 3  # The wide gradient, the rule-free one and the function.
    assert max(scratch) < 0.4 * 8 * sum(x.size for x in STACKED.values())


@pytest.mark.slow
def test_the_rule_free_gradient_recomputes_what_yours_does(monkeypatch):
    needs, rows = {}, randn(2048, WIDTH)

    def fitting(jitted):
        def run(*args):
            needs.setdefault(jitted, jitted.lower(*args).compile().memory_analysis())
            return jitted(*args)

        return run

    def f(a):
        def layer(x, w):
            return x + functools.reduce(lambda x, _: jnp.sin(x @ w), range(6), tap(same)(x)), None

        return jnp.mean(jax.lax.scan(jax.checkpoint(layer), rows, a)[0] ** 2)

    monkeypatch.setattr(memory, "fitting", fitting)
    assert jaxcheck.check(f, STACKED["a"]).ok
    wide, rule_free = (x.temp_size_in_bytes for x in needs.values())
    assert rule_free < 1.5 * wide


def test_the_watch_sees_a_model_that_is_stored(monkeypatch):
    monkeypatch.setattr(plan, "MOST_COORDINATES_KEPT", math.inf)
    with watched() as found:
        assert jaxcheck.check(loss, STACKED).ok
    assert ("wide", (DEPTH, WIDTH, WIDTH)) in found


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
def test_a_fault_is_named_where_the_model_lies(kind):
    layers, whole, context = STACKED, None, contextlib.nullcontext()
    if kind:
        mesh = jax.make_mesh((4,), ("i",), (getattr(jax.sharding.AxisType, kind),))
        layers = jax.device_put(STACKED, jax.NamedSharding(mesh, jax.P(None, "i")))
        whole, context = (jax.P(), jax.set_mesh(mesh)) if kind == "Explicit" else (None, context)
    with context, watched() as found:
        report = jaxcheck.check(
            loss, layers, kwargs={"on_input": scaled(same, 1.03), "whole": whole}
        )
    assert (set(verdicts(report).values()), found) == ({"wrong"}, [])
    assert report.culprits[0].kind == "rule"
    assert "1.030 times" in report.culprits[0].explanation


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "wrong")])
def test_float32_stores_and_fetches_nothing_either(factor, verdict):
    kwargs = {"on_input": tap(lambda g: factor * g.astype("float32")), "dtype": "bfloat16"}
    with watched() as found:
        report = jaxcheck.check(loss, STACKED, kwargs=kwargs, widen="float32")
    assert (set(verdicts(report).values()), found) == ({verdict}, [])
    assert [culprit.name for culprit in report.culprits] == ["tapped"] * (factor != 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(3, "wrong"), (1.002, "inconclusive")])
def test_float32_does_not_pass_an_element_that_it_cannot_confirm(factor, verdict):
    steepest = np.unravel_index(abs(jax.grad(loss)(STACKED)["b"]).argmax(), STACKED["b"].shape)
    mark = distorted(same, lambda gradient, w: gradient.at[steepest].multiply(factor))
    report = jaxcheck.check(lambda w: loss(w | {"b": mark(w["b"])}), STACKED, widen="float32")
    assert verdicts(report) == {"w/a": "pass", "w/b": verdict}


def test_a_plain_fault_in_a_rule_with_a_bfloat16_constant_stores_nothing():
    with watched() as found:
        kwargs = {"on_input": scaled(same, 1.1), "dtype": "bfloat16"}
        report = jaxcheck.check(loss, STACKED, kwargs=kwargs)
    assert (set(verdicts(report).values()), found) == ({"wrong"}, [])


def test_a_gradient_that_is_not_finite_is_reported_where_the_host_has_no_room(monkeypatch):
    mark = distorted(same, lambda gradient, w: gradient.at[7, 31, 5].set(np.nan))
    monkeypatch.setattr(memory, "GATHERED", 1e12)
    with watched() as found:
        report = jaxcheck.check(lambda w: loss(w | {"b": mark(w["b"])}), STACKED)
    assert (verdicts(report), found) == ({"w/a": "pass", "w/b": "nonfinite"}, [])
    assert [x.index for x in report.leaves[1].worst] == [(7, 31, 5)]
    assert "NaN in 1 of 49,152" in report.leaves[1].explanation


def test_a_check_that_cannot_fit_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(memory, "_free", lambda: 1000)
    with pytest.raises(jaxcheck.UsageError, match=r"needs .* GB on the device.*widen='float32'"):
        jaxcheck.check(loss, STACKED)


def test_a_leaf_is_left_open_if_the_host_has_no_room_for_a_closer_look(monkeypatch):
    def f(w):
        return loss(w | {"b": w["b"] + jnp.abs(w["b"] - STACKED["b"])})

    assert verdicts(jaxcheck.check(f, STACKED))["w/a"] == "pass"
    monkeypatch.setattr(memory, "GATHERED", 1e12)
    with watched() as found:
        report = jaxcheck.check(f, STACKED)
    assert verdicts(report)["w/b"] == "inconclusive" and "GB on the host" in report.notes[0]
    assert not found


@pytest.mark.parametrize(
    ("module", "name", "words"),
    [(memory, "GATHERED", "GB on the host"), (eager, "SECONDS_PER_CALL", "hours")],
)
def test_an_eager_check_that_is_out_of_reach_is_refused(monkeypatch, module, name, words):
    monkeypatch.setattr(module, name, 1e12)
    with pytest.raises(jaxcheck.UsageError, match=f"cannot be traced.*{words}"):
        jaxcheck.check(lambda w: loss(w) if w["a"].sum() else 0.0, STACKED)


def test_one_element_that_is_a_ten_thousandth_off():
    mark = distorted(same, lambda gradient, w: gradient.at[7, 31, 5].multiply(1.0001))
    report = jaxcheck.check(lambda w: loss(w | {"b": mark(w["b"])}), STACKED)
    assert verdicts(report) == {"w/a": "pass", "w/b": "wrong"}
    assert report.leaves[1].worst[0].index == (7, 31, 5)
    assert "only in 1 element" in report.leaves[1].explanation


def test_faults_in_more_rows_than_are_fetched_are_not_called_the_only_ones():
    mark = distorted(same, lambda gradient, w: gradient.at[:, 31, 5].multiply(1.01))
    report = jaxcheck.check(lambda w: loss(w | {"b": mark(w["b"])}), STACKED)
    assert report.leaves[1].verdict == "wrong"
    assert "only" not in report.leaves[1].explanation


def test_two_gradients_that_are_swapped():
    @jax.custom_vjp
    def swapping(a, b):
        return a, b

    swapping.defvjp(lambda a, b: ((a, b), None), lambda _, g: g[::-1])
    report = jaxcheck.check(
        lambda a, b: loss(dict(zip("ab", swapping(a, b), strict=True))), *STACKED.values()
    )
    assert "swapped" in report.leaves[0].explanation


WINDOWS = {
    "one guard": lambda x, inside: jnp.where(abs(x - 0.5) < 1e-5, inside, x),
    "one for each edge": lambda x, inside: jnp.where(
        x < 0.5 - 1e-5, x, jnp.where(x > 0.5 + 1e-5, x, inside)
    ),
    "one edge transposed": lambda x, inside: jnp.where(
        x < 0.5 - 1e-5, x, jnp.where((x.T > 0.5 + 1e-5).T, x, inside)
    ),
    "in a loop": lambda x, inside: jax.lax.map(
        lambda pair: WINDOWS["one guard"](*pair), (x, inside + 0 * x)
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("spelling", WINDOWS)
@pytest.mark.parametrize(("slope", "verdict"), [(0, "wrong"), (1, "pass")])
def test_a_window_around_one_element(spelling, slope, verdict):
    def f(w):
        return jnp.sin(WINDOWS[spelling](w, 0.5 + slope * (w - 0.5))).sum()

    report = jaxcheck.check(f, STACKED["a"].at[3, 9, 20].set(0.5))
    assert report.verdict == verdict
    assert report.ok or report.leaves[0].worst[0].index == (3, 9, 20)


def test_a_leaf_with_no_rows_is_stored_and_the_others_are_not():
    def f(layers, flat):
        return loss(layers) + scaled(jnp.sin, 1.01)(flat).mean()

    with watched() as found:
        report = jaxcheck.check(f, STACKED, randn(5000))
    assert (list(verdicts(report).values()), found) == (["pass", "pass", "wrong"], [])


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_digest_has_the_numbers_of_the_stored_gradient(model):
    options = Options()
    with environment(options):
        session = Session(loss, options)
        program = session.traced(arguments := session.arguments([MODELS[model]]))
        runs = []
        for reading in None, plan.reading(program, options):
            point = program.point(arguments, keeps_shards=True, reading=reading)
            native = program.native(point, [np.ones(1)]).gradients
            wide, keys = (
                program.wide(point, [np.ones(1)], Variant()).gradients,
                reading_keys(program),
            )
            places = np.array([[0, 777, program.leaves[1].coordinates - 1]])
            found = reductions.size(wide, 1)[:2], reductions.size(native, 1, wide)[:2]
            found += reductions.projected(wide, 1, keys), reductions.picked(wide, 1, places)
            runs.append(np.concatenate(found, None))
        assert wide.stored[1].run.stored is None
    np.testing.assert_allclose(*runs, rtol=1e-7)


def reading_keys(program):
    return plan.joint_keys(program, Options(), 1)


def test_a_large_symmetric_leaf_still_gets_its_hint():
    lower = distorted(
        lambda w: jnp.sum(w**2), lambda g, w: 2 * jnp.tril(g, -1) + jnp.diag(jnp.diag(g))
    )
    report = jaxcheck.check(lower, STACKED["a"][0] + STACKED["a"][0].T)
    assert "Within that set it is right" in report.leaves[0].explanation


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.25, "wrong")])
def test_a_constant_rounded_to_bfloat16_hides_no_faulty_element(factor, verdict):
    def f(a):
        layers = STACKED | {"a": tap(lambda g: g.at[0, 31, 5].multiply(factor))(a)}
        return loss(layers, on_input=jax.scipy.special.erf, dtype="bfloat16")

    assert jaxcheck.check(f, STACKED["a"]).verdict == verdict


@pytest.mark.slow
def test_a_fault_everywhere_is_not_called_that_of_one_element_where_constants_blur_the_rest():
    kwargs = {"on_input": scaled(jax.scipy.special.erf, 1.25), "dtype": "bfloat16"}
    report = jaxcheck.check(loss, STACKED, kwargs=kwargs)
    assert report.verdict == "wrong" and "only in" not in str(report)


@pytest.mark.slow
def test_a_fault_everywhere_is_counted_in_the_rows_that_are_not_fetched_too(monkeypatch):
    numbers, outliers = [], reductions.outliers

    def spy(*args):
        found = outliers(*args)
        numbers.extend(x.number[0] for x in found.values())
        return found

    monkeypatch.setattr(reductions, "outliers", spy)
    jaxcheck.check(lambda a: loss(STACKED | {"a": scaled(same, 1.1)(a)}), STACKED["a"])
    assert 0.6 < numbers[0] / STACKED["a"].size <= 1
