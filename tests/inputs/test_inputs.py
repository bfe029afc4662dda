"""It takes what users have, as it is."""

import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import jaxcheck
from tests.helpers import array, flat, randn, scaled, verdicts, wave, with_rule

Pair = collections.namedtuple("Pair", "left right")
sound_and_faulty = pytest.mark.parametrize(
    ("op", "verdict"), [(scaled(wave, 1.0), "pass"), (scaled(wave, 1.05), "wrong")]
)


@dataclasses.dataclass(frozen=True)
class Plain:
    weight: jax.Array
    rate: float = 0.5
    label: str = "plain"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    weight: jax.Array


def test_leaves_of_every_kind_are_named_or_held_fixed():
    def f(params, extras):
        assert extras["text"] == "hello" and extras["none"] is None and extras["count"] == 2
        noise = jax.random.normal(extras["key"], (2,)) * extras["flags"] + extras["empty"].sum()
        total = params["pair"].left * params["pair"].right[0] * params["pair"].right[1]
        total += params["plain"].weight * params["plain"].rate + params["registered"].weight
        return extras["function"](total + noise)[extras["ids"]]

    params = {
        "pair": Pair(np.array([0.1, 0.2]), [0.3, np.float32(0.4)]),
        "plain": Plain(randn(2)),
        "registered": Registered(randn(2, dtype="float16")),
    }
    extras = {
        "text": "hello",
        "none": None,
        "count": 2,
        "key": jax.random.key(0),
        "flags": np.array([True, False]),
        "empty": jnp.zeros(0),
        "function": jnp.sin,
        "ids": jnp.array([1, 0]),
    }
    report = jaxcheck.check(f, params, extras)
    assert report.verdict == "pass" and not report.notes
    assert [(leaf.path, leaf.name) for leaf in report.leaves] == [
        ("[0]['pair'].left", "params/pair/left"),
        ("[0]['pair'].right[0]", "params/pair/right/0"),
        ("[0]['pair'].right[1]", "params/pair/right/1"),
        ("[0]['plain'].weight", "params/plain/weight"),
        ("[0]['registered'].weight", "params/registered/weight"),
    ]


def test_the_arrays_match_calculus(dtype):
    (leaf,) = jaxcheck.check(lambda x: jnp.sum(x**3), array(1, -2, 0.5, dtype=dtype)).leaves
    np.testing.assert_allclose(leaf.analytic, [3, 12, 0.75], rtol=1e-12)
    np.testing.assert_allclose(leaf.numeric, [3, 12, 0.75], rtol=1e-9)
    assert (leaf.shape, leaf.size, leaf.dtype) == ((3,), 3, dtype)


def test_complex_gradients_follow_jax():
    (leaf,) = jaxcheck.check(lambda z: jnp.abs(z) ** 2, 1 + 2j).leaves
    assert leaf.verdict == "pass"
    np.testing.assert_allclose([leaf.analytic, leaf.numeric], 2 - 4j, rtol=1e-9)


@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_complex_inputs_and_outputs_mix_with_real_ones(method):
    def f(z, x):
        return {"complex": jnp.exp(1j * x) * z.conj() * z**2, "count": jnp.sum(x > 0), "tag": "t"}

    assert jaxcheck.check(f, randn(3) + 1j * randn(3, seed=1), randn(3), method=method).ok


def test_a_python_float_stays_weakly_typed():
    def f(scale, x):
        assert (scale * x).dtype == jnp.bfloat16
        return jnp.sin(scale * x)

    assert jaxcheck.check(f, 0.3, randn(3, dtype="bfloat16")).verdict == "pass"


def test_donated_arguments_survive():
    x, fixed = randn(4), jnp.arange(4)
    f = jax.jit(lambda x, n: (jnp.sin(x) * n, n + 1), donate_argnums=(0, 1))
    assert jaxcheck.check(f, x, fixed).verdict == "pass"
    assert jaxcheck.check(lambda x, n: f(x, n) if x[0] > 0 else None, x, fixed).verdict == "pass"
    assert not x.is_deleted() and not fixed.is_deleted()


@pytest.mark.slow
@sound_and_faulty
def test_control_flow(op, verdict):
    def f(x):
        n = lax.while_loop(lambda n: n < 3, lambda n: n + 1, 0)
        step = jax.checkpoint(lambda h, row: (lax.cond(h[0] > -9, op, jnp.cos, h * row), h))
        last, rows = lax.scan(step, x, randn(4, 3), reverse=True)
        return lax.fori_loop(0, 2, lambda _, h: h * n, last), jax.vmap(op)(rows)

    report = jaxcheck.check(f, randn(3))
    assert (report.verdict, report.notes) == (verdict, ())


@sound_and_faulty
def test_a_loop_that_a_long_step_would_never_leave(op, verdict):
    def settle(x):
        return lax.while_loop(lambda y: (y > 1.2) | (y < 0), lambda y: y, x)

    guarded = with_rule(settle, lambda g, x: g)
    assert jaxcheck.check(lambda x: op(guarded(x)), 1.0).verdict == verdict


@pytest.mark.sampled(2)
@sound_and_faulty
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_shard_map(op, verdict, axis_type):
    mesh = jax.make_mesh((4,), ("i",), (getattr(jax.sharding.AxisType, axis_type),))

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    def f(x):
        return lax.psum(op(x).sum(), "i")

    x = jax.device_put(randn(8), jax.NamedSharding(mesh, jax.P("i")))
    report = jaxcheck.check(f, x)
    assert report.verdict == verdict, report
    assert not any("eagerly" in note for note in report.notes)


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.0001, "wrong")])
def test_an_interpreted_pallas_kernel_is_widened(factor, verdict):
    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += jnp.sin(x_ref[...])

    def sum_of_sines(x):
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((4,), x.dtype),
            grid=(2,),
            in_specs=[pl.BlockSpec((4,), lambda i: (i,))],
            out_specs=pl.BlockSpec((4,), lambda i: (0,)),
            interpret=True,
        )(x)

    op = with_rule(sum_of_sines, lambda g, x: factor * jnp.tile(g, 2) * jnp.cos(x))
    report = jaxcheck.check(op, randn(8))
    assert (report.verdict, report.notes) == (verdict, ())


def on_host(function):
    return lambda x: jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.02, "wrong")])
@pytest.mark.parametrize("shift", [0, 100])
def test_a_callback_gets_narrow_error_bars(factor, verdict, shift):
    op = with_rule(on_host(np.sin), lambda g, x: factor * g * on_host(np.cos)(x))
    report = jaxcheck.check(lambda a, b: jnp.sum(op(a + shift) * jnp.exp(b)), randn(5), randn(5))
    assert verdicts(report) == {"a": verdict, "b": "pass"}, report
    assert "cannot be widened" in flat(report)
    assert report.leaves[1].resolution < report.leaves[0].resolution


def test_a_callback_may_refuse_long_steps():
    def strict_log(x):
        if np.any(x <= 0.99):
            raise ValueError("out of range")
        return np.log(x)

    assert jaxcheck.check(with_rule(on_host(strict_log), lambda g, x: g / x), array(1.0, 2.0)).ok


def test_logging_is_not_repeated_for_each_perturbation():
    seen = []

    def f(x):
        io_callback(lambda: seen.append(1), None, ordered=True)
        jax.debug.callback(lambda: seen.append(2))
        return jnp.sin(x)

    assert jaxcheck.check(f, randn(30)).verdict == "pass"
    assert sorted(seen) == [1, 1, 2, 2]  # The native gradient runs with two cotangents.


@pytest.mark.sampled(2)
@sound_and_faulty
def test_a_python_branch_falls_back_and_says_so(op, verdict, dtype):
    report = jaxcheck.check(lambda x: op(x[x > 0]) if x[0] > 0 else x, randn(6, dtype=dtype))
    assert report.verdict == verdict, report
    assert "eagerly" in flat(report)


@pytest.mark.sampled(2)
@sound_and_faulty
@pytest.mark.parametrize(
    "inner",
    [
        lambda x: x.astype(jnp.float32),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape, x.dtype),
    ],
    ids=["cast", "draw"],
)
def test_an_eager_function_that_float64_would_change(op, verdict, inner):
    report = jaxcheck.check(lambda x: op(inner(x)) if x[0] > 0 else x, randn(4))
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "wrong")])
def test_a_cast_in_an_eager_function_coarsens_only_the_leaves_that_reach_it(factor, verdict):
    def f(x, y):
        cast = scaled(jnp.sin, factor)(x.astype("float16")).sum()
        return cast + scaled(jnp.sin, 1.01)(y).sum() if x[0] > -9 else x

    report = jaxcheck.check(f, randn(4, dtype="float16"), randn(4, seed=1, dtype="float16"))
    assert [leaf.verdict for leaf in report.leaves] == [verdict, "wrong"], report


@pytest.mark.parametrize(
    ("value", "verdict"),
    [(lambda x: jnp.sin(x.astype("float32")), "pass"), (lambda x: 1.00003 * jnp.sin(x), "wrong")],
    ids=["cast", "fault"],
)
def test_an_eager_fwd_rule_may_round_otherwise_but_not_change_the_value(value, verdict):
    op = jax.custom_vjp(jnp.sin)
    op.defvjp(lambda x: (value(x).astype(x.dtype), x), lambda x, g: (g * jnp.cos(x),))
    report = jaxcheck.check(lambda x: op(x) if x[0] > -9 else x, randn(4))
    assert report.verdict == verdict, report


def tripling(slope):
    triple = Primitive("triple")
    triple.def_impl(lambda x: jnp.asarray(3 * np.asarray(x)))
    triple.def_abstract_eval(lambda x: x)
    mlir.register_lowering(triple, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))
    ad.defjvp(triple, lambda t, x: slope * t)
    return triple


@pytest.mark.parametrize(("slope", "verdict"), [(3.0, "pass"), (3.3, "wrong")])
def test_differences_do_without_a_vmap_that_changes_the_value(slope, verdict):
    triple = tripling(slope)
    batching.primitive_batchers[triple] = lambda xs, axes: (3.3 * xs[0], axes[0])
    report = jaxcheck.check(triple.bind, randn(3))
    assert report.verdict == verdict, report
    np.testing.assert_allclose(
        report.leaves[0].analytic / report.leaves[0].numeric, slope / 3, 1e-3
    )


def test_a_boolean_mask_argument_is_still_traced():
    checker = jaxcheck.Checker(lambda x, keep: jnp.sin(x[keep]).sum(), randn(2), np.ones(2, bool))
    for keep in ([True, False], [False, True]):
        report = checker(jnp.zeros(2), np.array(keep))
        assert report.ok and not report.notes
        np.testing.assert_allclose(report.leaves[0].numeric, keep, atol=1e-9)


def test_a_rule_may_close_over_an_argument():
    def f(x, ids):
        return with_rule(lambda x: x[ids], lambda g, x: jnp.zeros_like(x).at[ids].add(g))(x)

    assert jaxcheck.check(f, randn(3), jnp.array([0, 0, 2])).verdict == "pass"


@pytest.mark.parametrize(("slope", "verdict"), [(3.0, "pass"), (3.3, "wrong")])
def test_an_opaque_primitive_without_a_batching_rule(slope, verdict):
    triple = tripling(slope)
    report = jaxcheck.check(triple.bind, randn(3))
    assert report.verdict == verdict, report
    assert "vmap failed" in flat(report) and "triple" in flat(report)
    assert [culprit.name for culprit in report.culprits] == ["triple"] * (verdict == "wrong")


def test_a_narrow_window_is_found_without_vmap():
    def f(x, slope):
        return jnp.where(abs(x) < 1e-4, slope * x, tripling(3.0).bind(x))

    assert [jaxcheck.check(f, 0.0, x, wrt=0).verdict for x in (3.0, 0.0)] == ["pass", "wrong"]


def test_a_closed_over_ref_is_left_alone():
    calls = jax.new_ref(jnp.ones(()))

    def f(x):
        calls[...] += 1
        return jnp.sin(x) * calls[...]

    report = jaxcheck.check(f, 0.0)
    assert report.verdict == "pass" and calls[...] == 1
    np.testing.assert_allclose(report.leaves[0].numeric, 2)


def test_many_leaves_give_a_short_report():
    op = scaled(wave, 2.0)
    params = [np.float32(n / 60) for n in range(60)]
    report = jaxcheck.check(lambda p: op(jnp.stack(p[:20])).sum() + jnp.stack(p[20:]).var(), params)
    assert [leaf.ok for leaf in report.leaves] == [False] * 20 + [True] * 40
    assert len(str(report).splitlines()) < 40
    assert "17 more leaves are wrong" in str(report) and "40 other leaves pass" in str(report)
    assert "Each of the 20 wrong leaves is 2.000 times" in str(report)


class Params(dict):
    pass


@pytest.mark.parametrize("box", [Params, types.SimpleNamespace])
def test_arrays_in_a_container_that_is_no_pytree_are_mentioned(box):
    def f(params, x):
        return x * getattr(params, "get", lambda name: params.w)("w"), box(w=x)

    args = box(w=randn(3)), randn(3)
    note = f"float arrays inside params were not checked, since a {box.__name__} is not a pytree"
    assert note in flat(report := jaxcheck.check(f, *args)) and "inside output/1" in flat(report)
    assert note in flat(jaxcheck.sweep(f, *args))
    assert note not in flat(jaxcheck.check(f, *args, wrt="x"))
    with pytest.raises(jaxcheck.UsageError, match=note):
        jaxcheck.check(lambda params: 1.0, args[0])


def test_an_error_of_ours_is_not_blamed_on_f(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxcheck._jaxpr.paths.leaf_paths", lambda *args: 1 / 0)
        report = jaxcheck.check(wave, 1.0)
    assert report.ok and report.notes[0].startswith("jaxcheck could not replay")
    monkeypatch.setattr("jaxcheck._verify.measure.formula.decide", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxcheck.hunt(lambda x: x if x > 0 else -x, 1.0, points=3)


@pytest.mark.slow
def test_matmul_algorithms_and_output_dtypes_are_widened():
    with jax.default_matmul_precision("F32_F32_F32"):
        report = jaxcheck.check(lambda w: jnp.tanh(randn(4, 3) @ w), randn(3, 2))
    assert (report.verdict, report.notes) == ("pass", ())
    report = jaxcheck.check(
        lambda x: lax.mul(x, x, out_dtype="float32"), randn(3, dtype="bfloat16")
    )
    assert (report.verdict, report.notes) == ("pass", ())
