"""A failure names the rule, the operation and the line."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import jaxcheck
from tests.helpers import array, distorted, flat, line_of, randn, scaled, wave, with_rule


def squash(x):
    return jnp.tanh(x)


def names(report):
    return [culprit.name for culprit in report.culprits]


def test_a_rule_is_named_with_its_line_and_call_site():
    @jax.custom_vjp
    def square(x):
        return x * x

    def square_bwd(x, g):
        return (g * x,)

    square.defvjp(lambda x: (x * x, x), square_bwd)

    def f(w):
        h = jax.nn.softplus(scaled(squash, 1.0)(w))
        return square(h).sum()

    (culprit,) = jaxcheck.check(f, randn(3)).culprits
    assert (culprit.kind, culprit.name, culprit.file) == ("rule", "square", __file__)
    assert culprit.line == line_of(square_bwd, "def")
    assert f"called at test_culprits.py:{line_of(f, 'square(h)')}" in culprit.explanation
    assert "x is 0.5000 times the true gradient" in culprit.explanation


def in_a_loop(op):
    def repeat(x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, op(s[1])), (0, x))[1]

    return with_rule(repeat, lambda g, x: jax.vjp(lambda x: op(op(x)), x)[1](g))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "nest",
    [
        jax.jit,
        jax.checkpoint,
        jax.vmap,
        lambda op: lambda x: lax.scan(lambda h, _: (op(h), None), x, length=3)[0],
        lambda op: lambda x: lax.cond(x[0] > 99, jnp.cos, op, x),
        lambda op: scaled(lambda x: op(x) * 2, 1.0),
        in_a_loop,
    ],
    ids=["jit", "remat", "vmap", "scan", "cond", "rule", "while"],
)
def test_only_the_innermost_faulty_rule_is_blamed(nest):
    good, bad = scaled(squash, 1.0), nest(scaled(wave, 1.1))
    assert names(jaxcheck.check(lambda x: good(bad(good(x))), randn(3))) == ["wave"]


def test_a_rule_that_is_wrong_in_one_iteration_only():
    op = distorted(wave, lambda g, x: jnp.where(x > 5, 0, g))
    xs = randn(300).at[123].set(6)
    assert names(jaxcheck.check(lambda w: lax.map(lambda x: op(w * x), xs).sum(), 1.0)) == ["wave"]


def test_one_rule_with_a_sound_and_a_faulty_setting():
    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def gate(factor, x):
        return x

    gate.defvjp(lambda factor, x: (x, None), lambda factor, _, g: (factor * g,))

    def f(x):
        h = gate(1.0, x)
        return gate(-1.0, h)

    (culprit,) = jaxcheck.check(f, randn(3)).culprits
    assert f":{line_of(f, '-1.0')}" in culprit.explanation


def test_rules_that_cannot_be_the_cause_are_not_blamed():
    def fit(x, target):
        return (x - target) ** 2

    lazy = with_rule(fit, lambda g, x, target: (2 * g * (x - target), None))
    idle, bad = scaled(squash, 3.0), scaled(wave, 2.0)

    def f(x):
        return lazy(bad(x), jnp.ones(3)).sum(), idle(x)

    assert names(jaxcheck.check(f, randn(3), has_aux=True)) == ["wave"]


def test_a_fwd_rule_with_another_value():
    op = jax.custom_vjp(wave)
    op.defvjp(lambda x: (jnp.sin(x) + 0.01, x), lambda x, g: (g * jnp.cos(x),))
    report = jaxcheck.check(op, randn(3))
    assert report.verdict == "wrong" and "fwd rule" in report.culprits[0].explanation


def test_check_rules_finds_what_a_zero_weight_hides():
    good, bad = scaled(squash, 1.0), scaled(wave, 2.0)

    def f(x):
        return good(x) + 0 * bad(x) + jax.nn.relu(x)

    assert jaxcheck.check(f, randn(3)).ok
    reports = jaxcheck.check_rules(f, randn(3))
    found = {name: report.verdict for name, report in reports.items()}
    assert found == {"squash": "pass", "wave": "wrong", "relu": "pass"}
    assert names(reports["wave"]) == ["wave"]
    assert jaxcheck.check_rules(wave, 1.0) == {}
    with pytest.raises(jaxcheck.UsageError, match="cannot be traced"):
        jaxcheck.check_rules(lambda x: x if x > 0 else -x, 1.0)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("distort", "words"),
    [
        (lambda g, x: 3 * g, "3.000 times the true gradient"),
        (lambda g, x: -g, "sign flipped"),
        (lambda g, x: 0 * g, "all zeros"),
        (lambda g, x: g.T, "transpose"),
        (lambda g, x: g.at[2].set(0), "zero only in row 2"),
        (lambda g, x: g.at[:, 1].multiply(2), "only in column 1"),
        (lambda g, x: g.at[4:].set(0), "rows 4 to 5, the last 2 (a ragged tail)"),
        (lambda g, x: jnp.where(x < 0, 0, g), "only where the input is negative"),
        (lambda g, x: g * jnp.abs(g), "not linear in its cotangent"),
    ],
)
def test_patterns(distort, words):
    assert words in flat(jaxcheck.check(distorted(wave, distort), randn(6, 6)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("distort", "words"),
    [
        (lambda g, x: 3 * g, "3.000 times the true gradient"),
        (lambda g, x: g.at[20].set(0), "only in row 20"),
        (lambda g, x: g.at[:, 32:].set(0), "last 5 columns, a ragged tail"),
        (lambda g, x: jnp.where(x < 0, 0, g), "only where the input is negative"),
    ],
)
def test_patterns_along_directions(distort, words):
    report = jaxcheck.check(distorted(wave, distort), randn(30, 37), method="directions")
    assert words in report.leaves[0].explanation


def test_swapped_conjugated_and_ignored():
    swapped = with_rule(lambda a, b: a * b, lambda g, a, b: (g * a, g * b))
    assert "swapped" in flat(jaxcheck.check(swapped, randn(3), randn(3, seed=1)))
    conjugated = with_rule(lambda z: jnp.exp(z), lambda g, z: g * jnp.exp(z).conj())
    assert "conjugate" in flat(jaxcheck.check(conjugated, randn(3) + 1j))
    partial = with_rule(lambda x: (jnp.sin(x), x * x), lambda g, x: g[0] * jnp.cos(x))
    assert "ignores the cotangent of its output 1" in flat(jaxcheck.check(partial, randn(3)))


def masked_log(x):
    return jnp.where(x > 0, jnp.log(x), 0).sum()


def squared_norm(x):
    return jnp.linalg.norm(x) ** 2


def eigenvector(x):
    return jnp.linalg.eigh(jnp.diag(x))[1][0, 0]


def naive_softplus(x):
    return jnp.log(1 + jnp.exp(x)).sum()


def root_in_a_scan(x):
    return lax.scan(lambda h, row: (h + jnp.sqrt(row * x[0]), None), 0.0, x)[0]


def behind_a_mask(x):
    return jnp.arccos(jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))).sum()


def fully_masked(x):
    return jax.nn.softmax(jnp.where(x > 9, x, -jnp.inf))


@pytest.mark.parametrize(
    ("f", "x", "name", "words"),
    [
        (masked_log, [1, 0], "log", "untaken branch"),
        (squared_norm, [0, 0], "sqrt in norm", "safe_norm"),
        (eigenvector, [1, 1], "eigh", "repeated"),
        (naive_softplus, [1, 90], "exp", "input 90 in element [1]"),
        (naive_softplus, [1, 90], "exp", "overflow of float32"),
        (root_in_a_scan, [1, 0, 2], "sqrt", "input 0"),
        (behind_a_mask, [1, -1], "acos in arccos", "input 1"),
        (fully_masked, [1, 2], "sub in softmax", "-inf"),
    ],
)
def test_the_first_nonfinite_operation_is_named(f, x, name, words):
    jnp.linalg.norm(array(1, 1))  # So that JAX holds a trace of it from another line.
    culprit = jaxcheck.check(f, array(*x)).culprits[0]
    assert (culprit.name, culprit.file, culprit.line) == (name, __file__, line_of(f, "return"))
    assert words in culprit.explanation


def test_a_nan_made_by_a_rule_names_the_rule():
    op = with_rule(wave, lambda g, x: g * jnp.cos(x) * x / x)
    culprit = jaxcheck.check(lambda x: op(x).sum(), array(0, 1)).culprits[0]
    assert (culprit.kind, culprit.name) == ("rule", "wave")


def test_a_nan_in_the_input_is_pointed_out():
    assert "x already holds nan" in flat(jaxcheck.check(wave, array(1, float("nan"))))


def test_only_the_stop_that_matters_is_named():
    def f(x):
        shifted = x - lax.stop_gradient(x.max())
        target = lax.stop_gradient(jnp.sin(x))
        return jnp.sum(jax.nn.log_softmax(shifted) * target)

    report = jaxcheck.check(f, randn(4))
    assert report.verdict == "stopped"
    assert [(c.kind, c.line) for c in report.culprits] == [
        ("stop_gradient", line_of(f, "target ="))
    ]
    assert jaxcheck.check(f, randn(4), stop_gradient="freeze").verdict == "pass"


@pytest.mark.parametrize("mode", ["report", "freeze"])
def test_a_stop_does_not_excuse_a_wrong_rule(mode):
    op = scaled(wave, 1.01)
    report = jaxcheck.check(lambda x: op(x) * lax.stop_gradient(x), randn(3), stop_gradient=mode)
    assert (report.verdict, names(report)) == ("wrong", ["wave"])


@pytest.mark.sampled(1)
def test_a_straight_through_estimator_in_a_scan(dtype):
    def f(x):
        def step(h, _):
            return jnp.sin(h + lax.stop_gradient(jnp.round(4 * h) / 4 - h)) + x, None

        return lax.scan(step, x, length=3)[0]

    assert jaxcheck.check(f, randn(4, dtype=dtype)).verdict == "stopped"
    assert jaxcheck.check(f, randn(4, dtype=dtype), stop_gradient="freeze").verdict == "pass"


def patched(x):
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1, jnp.log1p(safe) / safe)  # here


def two_kinks(x):
    return jnp.exp(jax.nn.relu(x) - jax.nn.relu(-x))  # here


def shortcut(x):
    return lax.cond(x == 0, lambda x: 0.0, jnp.sin, x)  # here


@pytest.mark.parametrize(
    ("f", "name", "words"),
    [(patched, "where", "one branch"), (two_kinks, "relu", "kink"), (shortcut, "cond", "branch")],
)
def test_plain_autodiff_is_narrowed_to_an_operation(f, name, words):
    report = jaxcheck.check(f, 0.0)
    culprit = report.culprits[0]
    assert (report.verdict, culprit.kind, culprit.name) == ("wrong", "operation", name)
    assert culprit.line == line_of(f, "# here") and words in culprit.explanation


def test_lost_precision_is_located():
    def f(x):
        gap = jnp.exp(x) - 1
        return gap / x

    culprit = jaxcheck.check(f, 1e-4).culprits[0]
    assert (culprit.name, culprit.line) == ("sub", line_of(f, "gap ="))
    assert "cancel" in culprit.explanation


def test_a_gradient_that_only_jit_gets_wrong_is_the_compilers():
    double = Primitive("double")
    double.def_impl(lambda x: 2 * x)
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))
    ad.deflinear2(double, lambda g, x: [double.bind(g)])
    report = jaxcheck.check(lambda x: jnp.sin(double.bind(x)), randn(3))
    assert (report.verdict, report.culprits[0].kind) == ("wrong", "compiler")


def test_a_failed_diagnosis_leaves_the_verdict(monkeypatch):
    monkeypatch.setattr("jaxcheck._explain.culprits.rules.blame", lambda examination: 1 / 0)
    report = jaxcheck.check(scaled(wave, 2.0), 1.0)
    assert (report.verdict, report.culprits) == ("wrong", ())
    assert "ZeroDivisionError" in report.notes[0]
    assert jaxcheck.check(scaled(wave, 1.0), 1.0).notes == ()


def test_a_stop_that_only_shields_a_factorisation_is_not_frozen():
    def f(a):
        inverse = jnp.linalg.inv(lax.stop_gradient(a))
        solve, transposed = (lambda _, v: inverse @ v), (lambda _, v: inverse.T @ v)
        x = lax.custom_linear_solve(lambda v: a @ v, jnp.ones(2), solve, transposed)
        return x.sum() + jnp.sum(a * lax.stop_gradient(a))

    report = jaxcheck.check(f, array([2, 0.5], [0.3, 1]))
    assert (report.verdict, report.culprits[0].line) == ("stopped", line_of(f, "return"))


def test_an_operation_that_only_rounds_is_not_blamed_for_a_smaller_fault(x64):
    def f(x):
        return (x + 1e-5 * jnp.where(x == 0.3, 0.3, x) + jnp.sin(x.astype("float16"))).sum()

    assert [x.name for x in jaxcheck.check(f, jnp.array([0.3, 0.7])).culprits] == ["where"]


def test_a_tie_that_one_rounding_makes_is_blamed_on_the_choice():
    def f(x):
        y = x + 1e8
        return jnp.exp(y - y.max()).sum()

    report = jaxcheck.check(f, jnp.array([-1.1, 1.3, 0.31]))
    assert report.verdict == "imprecise" and "changes the comparison" in flat(report), report
    assert report.culprits[0].line == line_of(f, "max")
