import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from tests.helpers import array, flat, randn, scaled, tap, verdicts, wave, with_rule


def test_two_ways_to_write_one_function_agree(dtype):
    def by_hand(x, shift):
        e = jnp.exp(x + shift - x.max())
        return {"p": e / e.sum(), "third": x / 3}

    def reference(x, shift):
        return {"p": jax.nn.softmax(x), "third": x * (1 / 3)}

    report = jaxcheck.compare(by_hand, reference, randn(5, dtype=dtype), randn(1, dtype=dtype))
    assert verdicts(report) == dict.fromkeys(["x", "shift", "output/p", "output/third"], "pass")


def test_differences_say_which_side_is_off():
    bad = scaled(wave, 1.01)
    report = jaxcheck.compare(bad, wave, randn(4))
    assert verdicts(report) == {"x": "wrong", "output": "pass"}
    assert "say that f is off" in flat(report) and report.culprits[0].name == "wave"
    assert "say that the reference is off" in flat(jaxcheck.compare(wave, bad, randn(4)))
    assert "both are off" in flat(jaxcheck.compare(scaled(wave, 2.0), bad, randn(4)))


@pytest.mark.parametrize(("sign", "verdict"), [(1, "pass"), (-1, "wrong")])
def test_a_fault_in_an_element_that_another_drowns(sign, verdict):
    def stacked(op):
        return lambda x: jnp.stack([x.sum(), 1e-10 * op(x).sum()])

    assert jaxcheck.compare(stacked(scaled(wave, sign)), stacked(wave), randn(4)).verdict == verdict


def test_different_functions_are_told_apart():
    assert "the functions differ" in flat(jaxcheck.compare(wave, jnp.tanh, randn(4)))
    report = jaxcheck.compare(lambda x: wave(x) + 1e-3, wave, randn(4))
    assert verdicts(report) == {"x": "pass", "output": "wrong"}
    assert jaxcheck.compare(lambda x: wave(x) + 1e-3, wave, randn(4), atol=2e-3).ok


def test_the_function_is_compared_as_well_as_its_fwd_rule():
    op = jax.custom_vjp(lambda x: jnp.sin(x) + 1)
    op.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    assert jaxcheck.compare(op, wave, randn(3)).verdict == "wrong"


def test_the_output_that_carries_the_fault_is_named():
    def pair(x):
        return jnp.sin(x), x * x

    op = with_rule(pair, lambda g, x: g[0] * jnp.cos(x) + g[1] * x)
    assert "only through output/1" in flat(jaxcheck.compare(op, pair, randn(3)))


def test_an_ignored_cotangent_shows():
    op = with_rule(lambda x: jnp.sum(x * x), lambda g, x: 2 * x)
    assert jaxcheck.compare(op, lambda x: jnp.sum(x * x), randn(3)).verdict == "wrong"


def test_other_choices_at_a_kink_are_accepted():
    report = jaxcheck.compare(jax.nn.relu, lambda x: jnp.maximum(x, 0), array(0, 1))
    assert report.verdict == "nonsmooth"


def test_nan_and_lost_precision_are_not_agreement():
    assert jaxcheck.compare(jnp.sqrt, jnp.sqrt, 0.0).verdict == "nonfinite"
    report = jaxcheck.compare(lambda x: (jnp.exp(x) - 1) / x, lambda x: jnp.expm1(x) / x, 1e-4)
    assert report.verdict == "imprecise"


def test_outputs_must_match():
    with pytest.raises(jaxcheck.UsageError, match=r"float32\[3\].*float32\[\]"):
        jaxcheck.compare(wave, jnp.sum, randn(3))


def test_a_small_element_is_compared_beside_a_steep_one():
    flip = tap(lambda g: g.at[1].multiply(-1))
    report = jaxcheck.compare(lambda x: jnp.log(flip(x)), jnp.log, array(1e-7, 2))
    assert (report.verdict, report.leaves[0].worst[0].index) == ("wrong", (1,))


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.005, "wrong")])
def test_a_cast_in_both_functions_hides_no_fault(factor, verdict):
    def reference(x):
        return jnp.tanh(x).astype("bfloat16").astype("float32")

    off = tap(lambda g: factor * g)
    assert jaxcheck.compare(lambda x: reference(off(x)), reference, randn(8)).verdict == verdict


def test_a_surrogate_may_be_compared_with_its_reference():
    op = with_rule(lambda x: jnp.round(x), lambda g, x: g)
    assert jaxcheck.compare(op, lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x), randn(4)).ok


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", range(5))
def test_a_reference_that_rounds_luckily_sets_no_standard(seed):
    x, y = randn(50, seed=seed), randn(50, seed=seed + 10)
    near_minimum = x @ y / (x @ x) * (1 + 1e-4)

    def reference(w):
        return jnp.mean((x * w - y) ** 2)

    def regrouped(w):
        return 3 * jnp.mean((y - x * w) * (y / 3 - x * (w / 3)))

    assert jaxcheck.compare(regrouped, reference, near_minimum).verdict == "pass"
    assert jaxcheck.compare(reference, regrouped, near_minimum).verdict == "pass"


def test_a_kernel_that_rounds_worse_everywhere_is_still_imprecise():
    coarse = tap(lambda g: g.astype("bfloat16"))
    report = jaxcheck.compare(lambda x: wave(coarse(x)), wave, randn(4))
    assert report.verdict == "imprecise" and report.leaves[0].native_error < 0.01


@pytest.mark.parametrize(("offset", "verdict"), [(0.0, "pass"), (1e-6, "wrong")])
def test_a_gradient_that_vanishes_at_a_minimum_excuses_no_offset(offset, verdict):
    target = randn(6)

    def distance(x):
        return 1 - x @ target / (jnp.linalg.norm(x) * jnp.linalg.norm(target))

    def kernel(x):
        return distance(tap(lambda g: g + offset)(x))

    assert jaxcheck.compare(kernel, distance, target).verdict == verdict
