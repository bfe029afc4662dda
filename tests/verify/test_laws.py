"""The six laws of a verdict, on seeded random programs, through the public functions alone.

Each case of a law runs on one program by default, and on one more under `-m slow`.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from benchmarks.programs import ACTIVATIONS
from tests.helpers import randn, tap, with_rule

FAULTS = 0.0, 1e-4, -0.03, -1.0
MORE_PROGRAMS = 1


def programs(names, *choices):
    """Parametrise over every combination of the choices, each with seeds of its own."""
    cases = list(itertools.product(*choices))
    rounds = enumerate(cases * (1 + MORE_PROGRAMS))
    return pytest.mark.parametrize(
        ["seed", *names.split()],
        [pytest.param(n, *x, marks=[pytest.mark.slow] * (n >= len(cases))) for n, x in rounds],
    )


def expected(fault):
    return "wrong" if fault else "pass"


def layer(seed, dtype="float32", shape=(4, 3)):
    """A random smooth loss, and weights for it."""
    rng = np.random.default_rng(seed)
    activation = ACTIVATIONS[str(rng.choice(list(ACTIVATIONS)))]
    x, v = (
        randn(5, shape[0], seed=seed, dtype=dtype),
        randn(5, shape[1], seed=seed + 1, dtype=dtype),
    )
    w = randn(*shape, seed=seed + 2, scale=shape[0] ** -0.5, dtype=dtype)
    return lambda w: jnp.sum(activation(x @ w) * v), w


def off_by(share):
    return tap(lambda g: g + share * g if share else g)


def steepest(f, w):
    return float(jnp.abs(jax.grad(f)(w)).max())


def beside_bfloat16():
    third = with_rule(lambda x: x**3 * (1 / 3), lambda g, x: g * x**2)
    return lambda y: jax.scipy.special.erf(third(y)), randn(3, dtype="bfloat16")


def beside_a_solver():
    return lambda b: jax.scipy.sparse.linalg.cg(lambda v: 3 * v + v[::-1], b)[0], randn(3)


def beside_a_series():
    return lambda y: 1e6 * jax.scipy.special.log_ndtr(y), randn(3)


@programs("context fault", [beside_bfloat16, beside_a_solver, beside_a_series], FAULTS[:2])
def test_locality(context, seed, fault):
    (f, w), (other, y) = layer(seed), context()

    def own(w):
        return f(off_by(fault)(w))

    alone = jaxcheck.check(own, w).leaves[0]
    beside = jaxcheck.check(lambda w, y: (own(w), other(y)), w, y).leaves[0]
    assert beside.verdict == alone.verdict == expected(fault)
    assert beside.resolution == pytest.approx(alone.resolution, rel=0.5)


@programs("fault", FAULTS)
def test_agreement(seed, fault):
    f, w = layer(seed)
    position = np.random.default_rng(seed).integers(w.size)
    size = fault * steepest(f, w)
    op = with_rule(f, lambda g, w: g * jax.grad(f)(w).at[divmod(position, 3)].add(size))
    try:
        jaxcheck.check_grads(op, (w,), 1, modes=["rev"])
        drop_in = "pass"
    except jaxcheck.GradientError as error:
        drop_in = error.report.verdict
    verdicts = {
        "check": jaxcheck.check(op, w).verdict,
        "sweep": jaxcheck.sweep(op, jnp.stack([w, w])).verdict,
        "hunt": jaxcheck.hunt(op, w, points=1).verdicts[0],
        "check_rules": jaxcheck.check_rules(op, w)["<lambda>"].verdict,
        "compare": jaxcheck.compare(op, f, w).verdict,
        "check_jacobian": jaxcheck.check_jacobian(op, w).verdict,
        "check_grads": drop_in,
    }
    assert verdicts == dict.fromkeys(verdicts, expected(fault))


def costly(w, runs):
    """Zero. Times are estimated from the jaxpr, so it counts as costly though it is skipped."""

    def work(w):
        def step(x, _):
            return jnp.tanh(x @ x), None

        return jax.lax.scan(step, jnp.full((512, 512), w.sum()), length=8)[0].sum()

    return jax.lax.cond(runs, jax.checkpoint(work), lambda w: 0.0, w)


# At the larger margin the slopes are faint, and one step resolves few of their digits.
@programs("fault margin", FAULTS[:2], [0, 12])
def test_economy_is_honest(seed, fault, margin):
    f, w = layer(seed, shape=(6, 5))

    def saturated(w):
        logits = jnp.stack([f(off_by(fault)(w)) / 10, margin])
        return jax.nn.logsumexp(logits) - logits[1]

    generous = jaxcheck.check(saturated, w).leaves[0]
    frugal = jaxcheck.check(lambda w, runs: saturated(w) + costly(w, runs), w, np.False_).leaves[0]
    assert (generous.method, frugal.method) == ("coordinates", "directions")
    assert frugal.verdict == generous.verdict == expected(fault)


def with_a_kink(size):
    return lambda x: size * jnp.abs(x).sum()


def with_a_rounded_constant(size):
    # bfloat16 rounds a third by 0.2%.
    cube = with_rule(lambda x: x**3 * (1 / 3), lambda g, x: g * x**2)
    return lambda x: 500 * size * cube(1 + x.astype("bfloat16")).astype("float32").sum()


def with_a_solver(size):
    def root(a):
        return jax.lax.while_loop(lambda y: abs(a - y) > size, lambda y: (y + a) / 2, 0 * a)

    return lambda x: with_rule(root, lambda g, a: g)(1 + x.sum())


@programs("excuse", [with_a_kink, with_a_rounded_constant, with_a_solver])
def test_an_excuse_has_a_size(seed, excuse):
    (f, w), share = layer(seed), [1e-3, 1e-4][seed % 2]
    w, size = w.at[0, 0].set(0), share * min(1, steepest(f, w))
    term = excuse(size)

    def verdict(index, error):
        # The error is there only at this very point, so that no neighbour gives it away.
        def backward(g, w):
            return (0 * w).at[index].set(g * error * (w[0, 0] == 0))

        def loss(w):
            return f(w) + term(w[0, :1]) + with_rule(lambda w: 0 * w[index], backward)(w)

        return jaxcheck.check(loss, w).verdict

    assert verdict((0, 0), 0) == ("nonsmooth" if excuse is with_a_kink else "pass")
    assert verdict((0, 0), 10 * size) == "wrong"
    assert verdict((2, 1), size / 10) == "wrong"


@programs("dtype method", ["bfloat16", "float32"], ["coordinates", "directions"])
def test_resolution_is_a_promise(seed, dtype, method):
    f, w = layer(seed, dtype, shape=(30, 20))
    index = divmod(np.random.default_rng(seed).integers(w.size), 20)
    sound = jaxcheck.check(f, w, method=method).leaves[0]
    assert sound.verdict == "pass"

    def planted(w, error):
        return f(w) + with_rule(
            lambda w, e: 0 * w[index], lambda g, w, e: ((0 * w).at[index].set(g * e), None)
        )(w, error)

    error = jnp.asarray(3 * sound.resolution * steepest(f, w), dtype)
    faulty = jaxcheck.check(planted, w, error, wrt=0, method=method).leaves[0]
    assert (faulty.verdict, faulty.worst[0].index) == ("wrong", index)


def measured(f, w, fault, **options):
    """The differences and their error bar for each element, under a gradient with this fault."""
    (leaf,) = jaxcheck.check(lambda w: f(off_by(fault)(w)), w, **options).leaves
    assert (leaf.verdict, len(leaf.worst)) == (expected(fault), w.size)
    return {x.index: (x.numeric, x.error_bar) for x in leaf.worst}


@programs("step", [None, 1e-4])
def test_the_error_bar_is_independent(seed, step, x64):
    f, w = layer(seed, "float64", shape=(2, 2))
    sound, slight, *gross = (measured(f, w, x, step=step) for x in (0, 1e-4, -1.0, 1e6))
    assert gross == [slight, slight]
    true = jax.grad(f)(w)
    for index, (numeric, error_bar) in [*sound.items(), *slight.items()]:
        assert abs(numeric - true[index]) <= 3 * error_bar
