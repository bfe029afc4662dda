"""The right culprit, under the name that the user knows it by, and no cause that is a guess."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import hijax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import jaxcheck
from tests.helpers import array, flat, library, line_of, randn, scaled, tap, wave, with_rule

X = randn(4)


def named(report):
    return [culprit.name for culprit in report.culprits]


def by_custom_gradient(factor):
    @jax.custom_gradient
    def ripple(x):
        return jnp.sin(x), lambda g: factor * g * jnp.cos(x)

    return ripple


def by_flax(factor):
    nn = library("flax.linen")

    def ripple(module, x):
        return jnp.sin(module.param("w", lambda key: jnp.ones(4)) * x)

    def backward(pull_back, g):
        of_params, of_x = pull_back(g)
        return of_params, factor * of_x

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.custom_vjp(ripple, lambda m, x: nn.vjp(ripple, m, x), backward)(self, x)

    return functools.partial(Layer().apply, {"params": {"w": jnp.ones(4)}})


def by_hijax(factor):
    class ripple(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return jnp.sin(x)

        def vjp_fwd(self, _, x):
            return self(x), x

        def vjp_bwd_retval(self, x, g):
            return (factor * g * jnp.cos(x),)

    return lambda x: ripple(jax.typeof(x))(x)


def by_transpose(factor):
    ripple = Primitive("ripple")
    ripple.def_impl(jnp.cumsum)
    ripple.def_abstract_eval(lambda x: x)
    mlir.register_lowering(ripple, mlir.lower_fun(jnp.cumsum, multiple_results=False))
    ad.deflinear2(ripple, lambda g, x: [factor * jnp.cumsum(g[::-1])[::-1]])
    return ripple.bind


def by_decorator(factor):
    def ripple(x):
        return jnp.sin(x)

    op = jax.custom_vjp(ripple)
    op.defvjp(lambda x: (op(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return op


@pytest.fixture(params=[False, True], ids=["", "hijax"])
def either_flag(request):
    before = {flag: getattr(jax.config, flag) for flag in ("jax_custom_vjp3", "jax_remat3")}
    for flag in before:
        jax.config.update(flag, request.param)
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("build", [by_custom_gradient, by_flax, by_hijax, by_transpose])
def test_a_rule_keeps_its_name_however_it_was_written(build):
    (culprit,) = jaxcheck.check(lambda x: jnp.exp(build(1.1)(x)), X).culprits
    assert (culprit.kind, culprit.name, culprit.file) == ("rule", "ripple", __file__)
    assert 0 < culprit.line - line_of(build, "def ") < 20
    assert jaxcheck.check_rules(build(1), X)["ripple"].verdict == "pass"
    assert jaxcheck.check(build(1.1), X, surrogates=["ripple"]).verdict == "pass"


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.checkpoint])
def test_a_rule_is_named_under_either_implementation(either_flag, transform):
    report = jaxcheck.check(lambda x: x + transform(by_decorator(1.1))(x), X)
    (culprit,) = report.culprits
    assert not report.notes
    assert jaxcheck.check(transform(by_decorator(1.1)), X, surrogates=["ripple"]).ok
    assert (culprit.name, culprit.line) == ("ripple", line_of(by_decorator, "defvjp"))


def pair(if_unused, if_used):
    @jax.custom_vjp
    def both(x):
        return jnp.sin(x), jnp.cos(x)

    def backward(x, g):
        if isinstance(g[1], jax.custom_derivatives.SymbolicZero):
            return (if_unused * g[0] * jnp.cos(x),)
        return (g[0] * jnp.cos(x) - if_used * g[1] * jnp.sin(x),)

    both.defvjp(lambda x: (both(x.value), x.value), backward, symbolic_zeros=True)
    return both


def test_a_rule_is_checked_with_its_symbolic_zeros():
    assert named(jaxcheck.check(lambda x: pair(2, 1)(x)[0], X)) == ["both"]
    assert not jaxcheck.check_rules(lambda x: pair(2, 1)(x)[0], X).ok


def test_a_fault_for_an_unused_output_is_not_blamed_but_check_rules_finds_it():
    f = lambda x: scaled(wave, 1.1)(pair(1, 2)(x)[0])  # noqa: E731
    assert named(jaxcheck.check(f, X)) == ["wave"]
    assert jaxcheck.check_rules(f, X)["both"].verdict == "wrong"


@pytest.mark.sampled(1)
@pytest.mark.parametrize("inner", [by_decorator(2), lambda x: jnp.sin(tap(lambda g: 2 * g)(x))])
def test_an_inner_rule_is_blamed_only_if_the_outer_one_runs_it(inner):
    def outer(x):
        return inner(x) ** 2

    def overriding(factor):
        return with_rule(outer, lambda g, x: factor * g * jnp.sin(2 * x))

    assert named(jaxcheck.check(overriding(1.1), X)) == ["outer"]
    assert named(jaxcheck.check(lambda x: scaled(wave, 1.1)(overriding(1)(x)), X)) == ["wave"]
    assert named(jaxcheck.check(scaled(outer, 1), X)) in (["ripple"], ["tapped"])


def test_at_second_order_the_line_inside_the_rule_is_named():
    def backward(g, x):
        slope = jnp.cos(x)
        slope = jnp.where(x == 1, np.cos(np.float32(1)), slope)
        return g * slope

    (culprit,) = jaxcheck.check(with_rule(wave, backward), array(1, 2), order=2).culprits
    assert (culprit.file, culprit.line) == (__file__, line_of(backward, "where"))


def test_the_line_that_lets_missing_data_into_the_gradient_is_named():
    def loss(w, y):
        errors = w * jnp.arange(3.0) - y
        squares = errors**2
        return jnp.where(jnp.isnan(y), 0, squares).sum()

    (culprit,) = jaxcheck.check(loss, 0.5, array(1, np.nan, 3), wrt=0).culprits
    assert culprit.name.startswith("pow") and culprit.line == line_of(loss, "**2")
    assert "A where masks" in culprit.explanation


def test_a_kink_is_named_only_where_there_is_one():
    assert "on its kink" in flat(jaxcheck.check(lambda x: jax.nn.relu(x) - jax.nn.relu(-x), 0.0))

    def solve(b):
        return jax.lax.custom_linear_solve(lambda x: 2 * x, b, lambda _, b: b / 2, lambda _, b: b)

    smooth = jaxcheck.check(solve, X)
    assert smooth.verdict == "wrong" and "kink" not in flat(smooth)
    assert "symmetry" not in flat(smooth)


def test_expm1_is_suggested_only_for_exp_minus_one():
    assert "expm1" in flat(jaxcheck.check(lambda w: w * (jnp.exp(w * 1e-7) - 1), array(2.0)))
    other = jaxcheck.check(lambda w: w * (jnp.sqrt(w * 1e-7 + 1) - 1), array(2.0))
    assert other.verdict == "imprecise" and "expm1" not in flat(other)


@pytest.mark.parametrize(
    ("size", "first", "is_ragged"), [(3, 1, False), (12, 5, False), (11, 8, True)]
)
def test_a_tail_is_ragged_only_after_whole_blocks(size, first, is_ragged):
    report = jaxcheck.check(tap(lambda g: g.at[first:].set(0)), randn(size))
    assert report.verdict == "wrong" and ("ragged" in flat(report)) == is_ragged


def test_repeated_eigenvalues_are_named_only_if_they_are():
    def f(a):
        return jnp.linalg.eigh(a)[1][:, 0] ** 3

    assert "repeated" in flat(jaxcheck.check(f, jnp.eye(2)))
    large = jaxcheck.check(f, 1e9 * array([1, 0.5], [0.5, 3]))
    assert "repeated" not in flat(large)


def behind(weight, place=lambda f: f):
    op = scaled(wave, 2)
    return place(lambda x: x + weight * op(x))


def twice(f):
    return lambda x: jax.lax.scan(lambda y, _: (f(y), None), x, length=2)[0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("place", [jax.jit, twice, jax.checkpoint])
def test_a_rule_with_a_zero_cotangent_is_named_as_unexercised(place):
    report = jaxcheck.check(behind(jnp.zeros(4), place), X)
    assert report.verdict == "pass" and "Unexercised" in flat(report) and "wave" in flat(report)
    assert not jaxcheck.check_rules(behind(jnp.zeros(4), place), X).ok
    report = jaxcheck.check(behind(array(0, 0, 1, 0), place), X)
    assert report.verdict == "wrong" and "Unexercised" not in flat(report)


def test_a_checker_listens_afresh_at_each_point():
    op = scaled(wave, 1)
    checker = jaxcheck.Checker(lambda x, w: x + w * op(x), X, X)
    assert [len(checker(X, w * X).notes) for w in (1, 0, 1)] == [0, 1, 0]


def test_a_static_keyword_lends_its_name_to_no_input():
    op = jax.custom_vjp(lambda x, mode: jnp.sin(x), nondiff_argnums=(1,))
    op.defvjp(lambda x, mode: (jnp.sin(x), None), lambda mode, _, g: (g,))
    assert "gradient of argument 0" in flat(jaxcheck.check(lambda x: op(x, mode="fast"), X))


@pytest.mark.parametrize("has_jvp", [False, True])
def test_the_bare_primitive_inside_a_rule_is_not_a_rule_itself(has_jvp):
    bare = Primitive("bare")
    bare.def_impl(jnp.sin)
    bare.def_abstract_eval(lambda x: x)
    mlir.register_lowering(bare, mlir.lower_fun(jnp.sin, multiple_results=False))
    if has_jvp:
        ad.defjvp(bare, lambda t, x: t)

    def ripple(x):
        return bare.bind(x)

    reports = jaxcheck.check_rules(with_rule(ripple, lambda g, x: g * jnp.cos(x)), X)
    assert list(reports) == ["ripple"] and reports.ok
    assert named(jaxcheck.check(with_rule(ripple, lambda g, x: g), X)) == ["ripple"]


@pytest.mark.slow
def test_a_product_is_not_blamed_for_what_the_operation_before_it_does():
    # Equal singular values leave the basis free, so float32 and float64 choose different ones.
    def solve(x):
        columns = jnp.stack([x, jnp.ones(4)], 1)
        u, s, vt = jnp.linalg.svd(columns / jnp.linalg.norm(columns, axis=0), full_matrices=False)
        return vt.T @ (1 / s * (u.T @ array(-2, 0, -1, -1)))

    report = jaxcheck.check(solve, array(-4, 3, 2, -1))
    assert not report.ok  # It is `wrong` or `nonfinite`, by the version of JAX.
    assert [culprit.name for culprit in report.culprits] == ["svd"], report
