"""Rules inside shard_map and pmap, and under an explicit mesh."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcheck
from jaxcheck._jaxpr import capture, structure
from jaxcheck._jaxpr.unmapped import unmapped
from tests.helpers import flat, line_of, randn, scaled, wave, with_rule


def mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"d": 4}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def mapped(function, in_specs, out_specs, **options):
    return jax.shard_map(function, mesh=mesh(), in_specs=in_specs, out_specs=out_specs, **options)


def in_scan(op):
    return lambda x: lax.scan(lambda y, _: (op(y), None), x, length=3)[0]


def nested(op):
    inner = jax.shard_map(op, in_specs=P("b"), out_specs=P("b"), axis_names={"b"})
    return jax.jit(
        jax.shard_map(
            inner, mesh=mesh(a=2, b=2), in_specs=P("a"), out_specs=P("a"), axis_names={"a"}
        )
    )


PLACES = {
    "typed": lambda op: mapped(op, P("d"), P("d")),
    "untyped": lambda op: mapped(op, P("d"), P("d"), check_vma=False),
    "replicated": lambda op: mapped(op, P(), P()),
    "scan": lambda op: mapped(in_scan(op), P("d"), P("d")),
    "pmap": lambda op: jax.pmap(op, "d"),
    "two axes": lambda op: jax.shard_map(
        op, mesh=mesh(a=2, b=2), in_specs=P("b"), out_specs=P("b")
    ),
    "nested": nested,
    "partly manual": lambda op: jax.jit(
        jax.shard_map(op, mesh=mesh(a=2, b=2), in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("place", PLACES)
def test_a_rule_without_a_collective_is_named(place):
    report = jaxcheck.check(PLACES[place](scaled(wave, 1.1)), randn(4, 3))
    assert [culprit.name for culprit in report.culprits] == ["wave"]
    assert "psum" not in flat(report)
    assert jaxcheck.check_rules(PLACES[place](scaled(wave, 1)), randn(4, 3))["wave"].ok


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_set", [True, False])
@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_rule_is_named_under_an_explicit_mesh(is_set, is_mapped):
    explicit, op = mesh(AxisType.Explicit, a=2, b=2), scaled(wave, 1.1)
    if is_mapped:
        op = jax.shard_map(op, mesh=explicit, in_specs=P("a", "b"), out_specs=P("a", "b"))
    x = jax.device_put(randn(4, 6), jax.NamedSharding(explicit, P("a", "b")))
    with jax.set_mesh(explicit) if is_set else contextlib.nullcontext():
        report = jaxcheck.check(lambda x: jnp.tanh(op(2 * x)), x)
    assert [culprit.name for culprit in report.culprits] == ["wave"]


def gathering(backward):
    def gather(w):
        return lax.all_gather(w, "d", tiled=True)

    op = with_rule(gather, lambda g, w: backward(g))
    local = lambda w, rows: lax.psum(jnp.sin(rows @ op(w)).sum(), "d")  # noqa: E731
    return mapped(local, (P("d"), P("d")), P()), randn(8), randn(4, 8, seed=1)


def own_part(g):
    return lax.dynamic_slice_in_dim(g, 2 * lax.axis_index("d"), 2)


scattered = functools.partial(lax.psum_scatter, axis_name="d", tiled=True)


def column_parallel(total):
    """Without check_vma, shard_map itself sums the gradient of the shared input."""

    def project(x, w):
        return x @ w

    op = with_rule(project, lambda g, x, w: (total(g @ w.T), x.T @ g))
    f = mapped(op, (P(), P(None, "d")), P(None, "d"), check_vma=False)
    return f, randn(3, 5), randn(5, 8, seed=1)


def row_parallel(total):
    def project(x, w):
        return lax.psum(x @ w, "d")

    op = with_rule(project, lambda g, x, w: (total(g) @ w.T, x.T @ total(g)))
    f = mapped(op, (P(None, "d"), P("d")), P(), check_vma=False)
    return f, randn(3, 8), randn(8, 2, seed=1)


def data_parallel(total):
    op = with_rule(wave, lambda g, x: total(g * jnp.cos(x)))
    return jax.pmap(op, "d"), randn(4, 3)


def foreign(total):
    project = Primitive("project")
    project.def_impl(lambda w, rows: rows @ w)
    project.def_abstract_eval(lambda w, rows: jax.core.ShapedArray(rows.shape[:1], rows.dtype))
    mlir.register_lowering(project, mlir.lower_fun(project.impl, multiple_results=False))
    ad.defjvp(project, lambda t, w, rows: project.bind(t, rows), None)
    ad.primitive_transposes[project] = lambda g, w, rows: (total(project.bind(g, rows.T)), None)
    local = lambda w, rows: lax.psum(project.bind(w, rows).sum(), "d")  # noqa: E731
    return mapped(local, (P(), P("d")), P()), randn(2), randn(8, 2, seed=1)


def same(g):
    return g


psum, pmean = (functools.partial(total, axis_name="d") for total in (lax.psum, lax.pmean))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("build", "right", "wrong", "words"),
    [
        (gathering, scattered, own_part, "a psum over 'd' is missing"),
        (gathering, scattered, lambda g: scattered(psum(g)), "one psum over 'd' too many"),
        (gathering, scattered, lambda g: own_part(pmean(g)), "the mean over 'd'"),
        (column_parallel, same, psum, "one psum over 'd' too many"),
        (row_parallel, psum, same, "a psum over 'd' is missing"),
        (data_parallel, same, psum, "one psum over 'd' too many"),
    ],
)
def test_a_miscounted_psum_is_recognised(build, right, wrong, words):
    assert jaxcheck.check(*build(right)).ok
    (report,) = jaxcheck.check_rules(*build(right)).values()
    assert report.verdict == "pass"
    (culprit,) = jaxcheck.check(*build(wrong)).culprits
    assert culprit.kind == "rule" and words in culprit.explanation
    assert "surrogates" not in culprit.explanation


def test_a_factor_that_only_equals_the_number_of_devices_is_no_psum():
    (culprit,) = jaxcheck.check(*column_parallel(lambda g: 4 * g)).culprits
    assert "4.000 times" in culprit.explanation and "psum" not in culprit.explanation


def test_a_foreign_transpose_that_is_never_summed():
    (culprit,) = jaxcheck.check(*foreign(same), wrt=0).culprits
    assert culprit.name == "project" and "a psum over 'd' is missing" in culprit.explanation
    (culprit,) = jaxcheck.check(*foreign(lambda g: 3 * g), wrt=0).culprits
    assert culprit.name == "project" and "psum" not in culprit.explanation


def rooted(x):
    shifted = x - 0 * lax.psum(x.sum(), "d")
    return jnp.sqrt(shifted * shifted)


def patched(x):
    waves = jnp.sin(x) * lax.psum(jnp.cos(x).sum(), "d")
    return jnp.where(x == 0, 0, waves)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("place", ["typed", "untyped", "scan", "pmap"])
@pytest.mark.parametrize(("f", "name"), [(rooted, "sqrt"), (patched, "where")])
def test_an_operation_inside_a_mesh_is_named_with_its_line(f, name, place):
    (culprit,) = jaxcheck.check(PLACES[place](f), randn(4, 3).at[2, 1].set(0)).culprits
    assert (culprit.name, culprit.line) == (name, line_of(f, name))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("spec", [P(), P("b"), P(None, ("b", "a")), P("b", "a")])
def test_a_mesh_is_taken_apart_without_changing_the_result(spec):
    def local(x):
        return jnp.cumsum(x, 1) + lax.psum(x * x, "a")

    f, x = jax.shard_map(local, mesh=mesh(a=2, b=2), in_specs=spec, out_specs=spec), randn(4, 8)
    (eqn,) = jax.make_jaxpr(f)(x).eqns
    assert jnp.allclose(structure.evaluate(unmapped(eqn), [x])[0], f(x))


@pytest.mark.parametrize(("f", "name"), [(rooted, "sqrt"), (patched, "where")])
def test_an_operation_is_named_under_an_explicit_mesh(f, name):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x, local = jax.device_put(randn(4).at[2].set(0), P("d")), jax.shard_map(f, out_specs=P("d"))
        (culprit,) = jaxcheck.check(lambda x: jnp.exp(local(x)), x).culprits
    assert (culprit.name, culprit.line) == (name, line_of(f, name))


@pytest.mark.parametrize("is_looped", [False, True])
def test_a_key_on_a_mesh_is_captured_as_a_key(is_looped):
    def draw(x):
        key = jax.random.fold_in(jax.random.key(0), lax.axis_index("d"))
        return x * jax.random.uniform(key, x.shape)

    f = mapped(in_scan(draw) if is_looped else draw, P("d"), P("d"), check_vma=False)
    jaxpr = jax.make_jaxpr(f)(x := randn(8)).jaxpr
    (nesting,) = (x for x in structure.nestings(jaxpr) if x[-1].primitive.name == "random_bits")
    (keys,) = capture.inputs_seen(jaxpr, [x], [nesting])[nesting[-1]].inputs[0]
    assert (keys == jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.arange(4))).all()
