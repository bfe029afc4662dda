"""The six laws of a verdict, on seeded random programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcheck
from benchmarks.programs import ACTIVATIONS
from jaxcheck._evaluate import batching
from jaxcheck._verify import plan
from tests.helpers import randn, tap, with_rule

seeded = settings(max_examples=6, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32)
faults = st.sampled_from([0.0, 0.0, 1e-4, -0.03, -1.0])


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


@pytest.mark.parametrize("context", [beside_bfloat16, beside_a_solver, beside_a_series])
@settings(seeded, max_examples=3)
@given(seeds, faults)
def test_locality(context, seed, fault):
    (f, w), (other, y) = layer(seed), context()

    def own(w):
        return f(off_by(fault)(w))

    alone = jaxcheck.check(own, w).leaves[0]
    beside = jaxcheck.check(lambda w, y: (own(w), other(y)), w, y).leaves[0]
    assert beside.verdict == alone.verdict == ("wrong" if fault else "pass")
    assert beside.resolution == pytest.approx(alone.resolution, rel=0.5)


@pytest.mark.slow
@seeded
@given(seeds, faults, st.integers(0, 11))
def test_agreement(seed, fault, position):
    f, w = layer(seed)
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
    assert verdicts == dict.fromkeys(verdicts, "wrong" if fault else "pass")


@pytest.mark.slow
@seeded
@given(seeds, faults, st.sampled_from([0, 10, 20]))
def test_economy_is_honest(seed, fault, margin):
    f, w = layer(seed, shape=(6, 5))

    def saturated(w):
        logits = jnp.stack([f(off_by(fault)(w)) / 10, margin])
        return jax.nn.logsumexp(logits) - logits[1]

    generous = jaxcheck.check(saturated, w).verdict
    with pytest.MonkeyPatch.context() as patch:
        for name in "LARGE_SECONDS", "LARGE_BYTES":
            patch.setattr(batching, name, 0)
        for name in filter(lambda name: name.endswith("_SECONDS"), dir(plan)):
            patch.setattr(plan, name, 1e-12)
        frugal = jaxcheck.check(saturated, w).verdict
    assert frugal in (generous, "inconclusive")
    assert frugal != ("pass" if fault else "wrong")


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


@pytest.mark.slow
@pytest.mark.parametrize("excuse", [with_a_kink, with_a_rounded_constant, with_a_solver])
@settings(seeded, max_examples=3)
@given(seeds, st.sampled_from([1e-3, 1e-4]))
def test_an_excuse_has_a_size(excuse, seed, share):
    f, w = layer(seed)
    w, size = w.at[0, 0].set(0), share * min(1, steepest(f, w))
    term = excuse(size)

    def verdict(index, error):
        # The error is there only at this very point, so that no neighbour gives it away.
        def backward(g, w):
            return (0 * w).at[index].set(g * error * (w[0, 0] == 0))

        def loss(w):
            return f(w) + term(w[0, :1]) + with_rule(lambda w: 0 * w[index], backward)(w)

        return jaxcheck.check(loss, w).verdict

    assert verdict((0, 0), 0).ok
    assert verdict((0, 0), 10 * size) == "wrong"
    assert verdict((2, 1), size / 10) == "wrong"


@pytest.mark.slow
@settings(seeded, max_examples=10)
@given(
    seeds,
    st.sampled_from(["bfloat16", "float32"]),
    st.sampled_from(["coordinates", "directions"]),
    st.data(),
)
def test_resolution_is_a_promise(seed, dtype, method, data):
    f, w = layer(seed, dtype, shape=(30, 20))
    index = data.draw(st.tuples(st.integers(0, 29), st.integers(0, 19)))
    sound = jaxcheck.check(f, w, method=method).leaves[0]
    assert sound.verdict == "pass"

    def planted(w, error):
        return f(w) + with_rule(
            lambda w, e: 0 * w[index], lambda g, w, e: ((0 * w).at[index].set(g * e), None)
        )(w, error)

    error = jnp.asarray(3 * sound.resolution * steepest(f, w), dtype)
    assert not jaxcheck.check(planted, w, error, wrt=0, method=method).ok


@seeded
@given(seeds, st.sampled_from([1e-4, 1.0, 1e6]))
def test_the_error_bar_is_independent(seed, fault):
    f, w = layer(seed, shape=(2, 2))
    sound, faulty = (
        jaxcheck.check(lambda w, share=share: f(off_by(share)(w)), w).leaves[0]
        for share in (0, fault)
    )
    assert (sound.verdict, faulty.verdict) == ("pass", "wrong")
    bars = {mismatch.index: mismatch.error_bar for mismatch in sound.worst}
    for mismatch in faulty.worst:
        # A suspect gets more steps, which may find a somewhat better one.
        assert mismatch.error_bar == pytest.approx(bars[mismatch.index], rel=9, abs=0)
        assert abs(mismatch.numeric - sound.numeric[mismatch.index]) <= 3 * (
            mismatch.error_bar + bars[mismatch.index]
        )
