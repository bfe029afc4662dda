"""The gradient that people train with: its error, its limit, and where the precision goes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcheck
from tests.helpers import array, flat, line_of, randn, tap, verdicts, wave, with_rule

TABLE = randn(2, 2, dtype="bfloat16")


def lookup(accumulator, repeats=320):
    """Each slope of the sum is `repeats`. A sum in bfloat16 stops at 256."""
    ids = np.arange(2 * repeats) % 2
    return lambda table: table.astype(accumulator)[ids].astype("float32")


def sinc(x):
    """The terms of its slope cancel near 0. Newer releases of JAX mend that in their own."""
    return jnp.sin(np.pi * x) / (np.pi * x)


def total(accumulator):
    return lambda table: lookup(accumulator)(table).sum()


@pytest.mark.slow
def test_the_native_error_is_reported_and_can_be_limited():
    report = jaxcheck.check(total("bfloat16"), TABLE)
    assert report.ok and report.leaves[0].native_error == pytest.approx(64 / 320)
    assert report.to_dict()["leaves"][0]["native_error"] == report.leaves[0].native_error
    assert str(report).splitlines()[3].split()[-1] == "2e-01"
    assert jaxcheck.check(total("bfloat16"), TABLE, native_rtol=0.19).verdict == "imprecise"
    assert jaxcheck.check(total("float32"), TABLE, native_rtol=0).verdict == "pass"
    assert jaxcheck.check(sinc, 5e-4).verdict == "imprecise"
    assert jaxcheck.check(sinc, 5e-4, native_rtol=0.5).verdict == "pass"
    with pytest.raises(jaxcheck.UsageError, match="native_rtol must be"):
        jaxcheck.check(wave, 1.0, native_rtol=-1)


@pytest.mark.parametrize(
    ("accumulator", "verdict"), [("float32", "pass"), ("bfloat16", "imprecise")]
)
def test_weights_of_mixed_signs_do_not_hide_a_sum_that_saturates(accumulator, verdict):
    report = jaxcheck.check(lookup(accumulator, 2000), TABLE)
    assert report.verdict == verdict, report
    assert report.ok or "gather" in report.culprits[0].name


@pytest.mark.parametrize(
    ("accumulator", "verdict"), [("float32", "pass"), ("bfloat16", "imprecise")]
)
def test_a_narrow_sum_in_a_backward_rule_raises_no_limit(accumulator, verdict):
    x = randn(1024, 8)

    def gain(w):
        return x * w

    def backward(g, w):
        terms = (g * x).astype(accumulator)
        return jax.lax.scan(lambda c, t: (c + t, None), 0 * terms[0], terms)[0].astype("float32")

    report = jaxcheck.check(lambda w: jnp.mean(with_rule(gain, backward)(w) ** 2), jnp.ones(8))
    assert report.verdict == verdict, report
    if not report.ok:
        assert report.culprits[0].name == "gain" and "sum kept in bfloat16" in flat(report)


@pytest.mark.parametrize(
    ("wire", "verdict"), [("bfloat16", "pass"), ("float8_e4m3fn", "imprecise")]
)
def test_a_cast_of_the_cotangent_is_named(wire, verdict):
    send = tap(lambda g: g.astype(wire))
    report = jaxcheck.check(lambda x: 2e-3 * jnp.sin(send(x)).sum(), randn(50))
    assert report.verdict == verdict, report
    assert report.ok or f"A cast to {wire}" in flat(report)


def test_a_cast_in_the_function_is_named():
    def rotary(frequencies):
        angles = (jnp.arange(2048.0)[:, None] * frequencies).astype("bfloat16")
        return jnp.sin(angles)

    report = jaxcheck.check(rotary, array(0.93, 0.61))
    assert (report.verdict, report.culprits[0].line) == ("imprecise", line_of(rotary, "angles ="))


def test_the_limit_follows_what_the_leaf_depends_on():
    def unrelated(a, b):
        return sinc(a) + (b * b).astype("float32")

    report = jaxcheck.check(unrelated, np.float32(5e-4), jnp.bfloat16(0.5))
    assert verdicts(report) == {"a": "imprecise", "b": "pass"}

    def head(w, x):
        for n in range(8):
            x = jnp.sin(2 * x @ randn(16, 16, seed=n, scale=0.25, dtype="bfloat16"))
        return jnp.sum((x.astype("float32") @ w) ** 2)

    (leaf,) = jaxcheck.check(head, randn(16), randn(4, 16, dtype="bfloat16"), wrt=0).leaves
    assert leaf.verdict == "pass" and leaf.native_error > 0.01


def test_compare_holds_a_kernel_to_the_rounding_of_its_reference():
    report = jaxcheck.compare(total("bfloat16"), total("float32"), TABLE)
    assert (report.verdict, report.leaves[0].native_error) == ("imprecise", pytest.approx(0.2))
    assert "20.0% in f, against 0.0% in the reference" in flat(report)
    assert "gather" in report.culprits[0].name
    assert jaxcheck.compare(total("bfloat16"), total("bfloat16"), TABLE).ok
    assert jaxcheck.compare(total("float32"), total("bfloat16"), TABLE).ok
    assert jaxcheck.compare(total("bfloat16"), total("float32"), TABLE, native_rtol=0.3).ok


def test_an_overflow_in_the_native_run_is_not_taken_for_a_branch():
    x = jnp.asarray([3e19, -1e19, 2e19])
    assert (
        jaxcheck.check(lambda x: x / jnp.sqrt(jnp.maximum(x @ x, 1e-6)), x).verdict == "imprecise"
    )


@pytest.mark.sampled(1)
@pytest.mark.parametrize("inner", [jnp.tanh, lambda x: (x * x[::-1]).sum(1)], ids=["tanh", "sum"])
def test_branches_that_the_compilers_own_rounding_decides_are_followed(inner):
    x = randn(12, 8)
    rounded = np.asarray(jax.jit(inner)(x))
    report = jaxcheck.check(lambda x: jax.nn.relu(inner(x) - rounded) + inner(x), x)
    assert report.leaves[0].native_error < 1e-6


@pytest.mark.parametrize(("small", "verdict"), [(0.9, "pass"), (2e-5, "imprecise")])
def test_random_weights_that_round_luckily_do_not_hide_the_error_of_a_plain_sum(small, verdict):
    # The quotient rule is written out, since JAX's own rounds otherwise in each version.
    sinc = with_rule(
        lambda x: jnp.sin(x) / x, lambda g, x: g / x * jnp.cos(x) - g * x**-2 * jnp.sin(x)
    )
    x = jnp.array([0.3, 0.55, small, 1.3], "bfloat16")
    assert (abs(jax.grad(lambda x: sinc(x).sum())(x)).max() < 1) == (verdict == "pass")
    assert jaxcheck.check(sinc, x).verdict == verdict
