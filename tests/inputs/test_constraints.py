"""Leaves that lie on a set: only moves within it are judged or tried."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from jaxcheck import UsageError
from tests.helpers import array, distorted, flat, randn, scaled, verdicts, with_rule

SQUARE = np.asarray(randn(3, 3), float)
COMPLEX = SQUARE + 1j * np.asarray(randn(3, 3, seed=1))
COVARIANCE = SQUARE @ SQUARE.T + np.eye(3)
ROTATION = np.linalg.qr(SQUARE)[0]


def adjoint(x):
    return x.conj().T


# A point of each set, how far an array is from the set, and a normal to it.
SETS = {
    "positive": (np.abs(SQUARE), lambda x: (x <= 0) * 1.0, lambda x: 0 * x),
    "symmetric": (SQUARE + SQUARE.T, lambda x: x - x.T, lambda x: SQUARE - SQUARE.T),
    "hermitian": (COMPLEX + adjoint(COMPLEX), lambda x: x - adjoint(x), lambda x: 1j * jnp.eye(3)),
    "positive_definite": (
        COVARIANCE,
        lambda x: abs(x - x.T) + (jnp.linalg.eigvalsh(x) <= 0),
        lambda x: SQUARE - SQUARE.T,
    ),
    "lower": (np.tril(SQUARE), lambda x: jnp.triu(x, 1), lambda x: np.triu(SQUARE, 1)),
    "upper": (np.triu(SQUARE), lambda x: jnp.tril(x, -1), lambda x: np.tril(SQUARE, -1)),
    "unit": (ROTATION[:2], lambda x: (x**2).sum(-1) - 1, lambda x: x),
    "simplex": (ROTATION**2, lambda x: abs(x.sum(-1) - 1) + (x < 0).any(-1), jnp.ones_like),
    "orthogonal": (ROTATION[:, :2], lambda x: x.T @ x - jnp.eye(2), lambda x: x),
}


def loss(x):
    return jnp.sum(jnp.sin(x * np.arange(1, x.size + 1).reshape(x.shape) / 7).real)


def right_only_within(kind, factor=1.0):
    """A point, and a loss that is NaN off the set and whose rule has a part across it."""
    point, distance, normal = SETS[kind]

    def guarded(x):
        return jnp.where(abs(distance(x)).max() < 1e-4, loss(x), jnp.nan)

    def backward(g, x):
        return (g * (factor * jax.grad(loss)(x) + normal(x))).astype(x.dtype)

    return with_rule(guarded, backward), jnp.asarray(point)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_each_set(kind, factor, verdict):
    report = jaxcheck.check(*right_only_within(kind, factor), constraints={"x": kind})
    assert report.verdict == verdict, report
    assert [culprit.name for culprit in report.culprits] == ["guarded"] * (verdict == "wrong")
    assert "Only moves that keep x" in flat(report)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["positive_definite", "unit", "simplex", "orthogonal"])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.05, "wrong")])
def test_half_precision(kind, factor, verdict):
    x = jnp.asarray(SETS[kind][0], "bfloat16")
    f = scaled(lambda x: jnp.sin(x), factor)
    assert jaxcheck.check(f, x, constraints={0: kind}).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "wrong")])
def test_a_riemannian_gradient(factor, verdict):
    target = np.array([0.0, 0.6, 0.8])

    def along_the_sphere(p):
        return factor * (target - (p @ target) * p)

    for p in (array(0.6, 0.0, 0.8), np.array([0.6, 0.0, 0.8])):
        options = {"grad": along_the_sphere, "constraints": {"p": "unit"}}
        assert jaxcheck.check(lambda p: p @ target, p, **options).verdict == verdict


def polar(x):
    left, _, right = jnp.linalg.svd(x, full_matrices=False)
    return left @ right


PROJECTIONS = {
    "sphere": (optax.projections.projection_l2_sphere, ROTATION[0]),
    "simplex": (optax.projections.projection_simplex, ROTATION[0] ** 2),
    "skew": (lambda x: (x - x.T) / 2, SQUARE - SQUARE.T),
    "svd": (polar, ROTATION),
    "svd at the identity": (polar, np.eye(3)),
    "numpy": (lambda x: np.triu(x, 1), np.triu(SQUARE, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "wrong")])
def test_a_projection_of_the_users(name, factor, verdict):
    project, point = PROJECTIONS[name]
    report = jaxcheck.check(scaled(loss, factor), jnp.asarray(point), constraints={"x": project})
    assert report.verdict == verdict, report
    assert [culprit.name for culprit in report.culprits] == ["loss"] * (verdict == "wrong")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0.5, "wrong")])
def test_the_edge_of_the_simplex_is_judged_from_inside(factor, verdict):
    f = distorted(loss, lambda g, x: jnp.where(x == 0, factor * g, g))
    assert jaxcheck.check(f, array(0, 0.3, 0.7), constraints={"x": "simplex"}).verdict == verdict


def test_the_point_reaches_f_to_the_last_bit():
    p = jnp.asarray(ROTATION[0] * (1 + 1e-7), "float32")
    report = jaxcheck.check(lambda x: jnp.linalg.norm(x - p) ** 2, p, constraints={"x": "unit"})
    assert report.verdict == "nonfinite"


def test_a_function_that_runs_eagerly_sees_only_the_set():
    seen = []

    def f(x):
        seen.append(bool((x > 0).all()))
        return jnp.log(x).sum()

    assert jaxcheck.check(f, array(1e-3, 1, 2), constraints={"x": "positive"}).verdict == "pass"
    assert len(seen) > 10 and all(seen)


def solve(a, b):
    return jnp.sum(jax.scipy.linalg.solve(a, b, assume_a="pos") ** 2)


def by_cholesky(a, b):
    return jnp.sum(jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), b) ** 2)


ENTRIES = {
    "higher": lambda f, a, b, **kw: jaxcheck.check(f, a, b, order=2, modes=("rev", "fwd"), **kw),
    "points": lambda f, a, b, **kw: jaxcheck.check(f, a, b, points=8, **kw),
    "directions": lambda f, a, b, **kw: jaxcheck.check(f, a, b, method="directions", **kw),
    "compare": lambda f, a, b, **kw: jaxcheck.compare(f, by_cholesky, a, b, **kw),
    "sweep": lambda f, a, b, **kw: jaxcheck.sweep(
        f, jnp.stack([a, a @ a]), b, in_axes=(0, None), **kw
    ),
    "jacobian": jaxcheck.check_jacobian,
    "hessian": jaxcheck.check_hessian,
}


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_point(entry):
    run, args = ENTRIES[entry], (jnp.asarray(COVARIANCE), randn(3))
    declared = {"constraints": {"a": "positive_definite"}}
    assert run(solve, *args, **declared).verdict == "pass"
    assert run(solve, *args).verdict == "wrong"
    doubled = jax.custom_jvp(lambda a: a)
    doubled.defjvps(lambda t, *_: t * (2 - jnp.eye(3)))
    assert run(lambda a, b: solve(doubled(a), b), *args, **declared).verdict == "wrong"


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", SETS)
def test_a_hunt_stays_on_the_set(kind):
    point, distance, _ = SETS[kind]
    f = distorted(jnp.sin, lambda g, x: jnp.where(abs(distance(x)).max() < 1e-4, g, 2 * g))
    found = jaxcheck.hunt(f, jnp.asarray(point), constraints={0: kind}, points=48)
    assert "wrong" not in found.verdicts and len(found.verdicts) > 10, found


def test_what_a_hunt_finds_is_on_the_set():
    f = distorted(loss, lambda g, x: jnp.where(x.max() > 0.95, 2 * g, g))
    found = jaxcheck.hunt(f, array(0.2, 0.3, 0.5), constraints={"x": "simplex"})
    (x,) = found.worst_args
    assert found.verdict == "wrong" and x.min() >= 0 and x.sum() == pytest.approx(1)
    assert "constraints={'x': 'simplex'}" in str(found)


def test_a_rule_is_checked_within_the_set_of_its_leaf():
    f, x = right_only_within("symmetric")
    assert jaxcheck.check_rules(f, x, constraints={"x": "symmetric"}).ok
    assert list(jaxcheck.check_rules(f, x, constraints={"x": "symmetric"})) == ["guarded"]


def test_a_name_outranks_a_glob():
    params = {"cov": jnp.asarray(COVARIANCE), "scale": 2.0}
    constraints = {"p/*": "positive", "cov": "symmetric"}
    report = jaxcheck.check(
        lambda p: p["scale"] * solve(p["cov"], jnp.ones(3)), params, constraints=constraints
    )
    assert verdicts(report) == {"p/cov": "pass", "p/scale": "pass"}


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"a": "symetric"}, "Did you mean 'symmetric'"),
        ({"cov": "symmetric"}, "'cov' matches no leaf"),
        ({"a": "lower"}, "a is not lower triangular"),
        ({"b": "positive"}, "b is not positive"),
        ({"b": "symmetric"}, r"b has shape \(3,\)"),
        ({"b": lambda x: x[:2]}, "returned shape"),
        ({"b": lambda x: x.no_such}, "raised AttributeError"),
        ({"b": optax.projections.projection_l2_sphere}, "set of projection_l2_sphere"),
        ({"?": "symmetric", "*": "lower"}, "both match a"),
        (["symmetric"], "constraints must be a dict"),
    ],
)
def test_refusals(constraints, message):
    with pytest.raises(UsageError, match=message):
        jaxcheck.check(solve, jnp.asarray(COVARIANCE), randn(3), constraints=constraints)


def test_a_sweep_names_the_point_that_is_off_its_set():
    points = jnp.stack([jnp.eye(2), -jnp.eye(2)])
    with pytest.raises(UsageError, match="not positive definite at point 1"):
        jaxcheck.sweep(loss, points, constraints={"x": "positive_definite"})


def test_an_undeclared_set_gets_the_line_to_paste():
    args = jnp.asarray(COVARIANCE), randn(3)
    for report in (jaxcheck.check(solve, *args), jaxcheck.compare(solve, by_cholesky, *args)):
        assert report.leaves[0].verdict == "wrong"
        assert "a is symmetric. Within that set it is right" in flat(report)
        assert "constraints={'a': 'symmetric'}" in flat(report)


def test_a_fault_within_the_set_gets_no_such_line():
    assert "constraints" not in flat(jaxcheck.check(scaled(loss, 2), jnp.asarray(COVARIANCE)))


def asserting(x):
    assert (x == x.T).all()
    return loss(x)


@pytest.mark.parametrize(
    ("f", "kind", "words"),
    [
        (
            asserting,
            "symmetric",
            "off that set f raises AssertionError",
        ),
        (
            lambda x: jnp.where((x == jnp.tril(x)).all(), loss(x), -jnp.inf),
            "lower",
            "off that set f is not finite",
        ),
    ],
)
def test_a_function_that_refuses_to_leave_the_set(f, kind, words):
    report = jaxcheck.check(f, jnp.asarray(SETS[kind][0]))
    assert report.verdict == "inconclusive" and words in flat(report), report
    assert "Within that set it is right" in flat(report)
    assert f"constraints={{'x': '{kind}'}}" in flat(report)
