"""The gate holds a faint element of a small output to the limit on its own scale."""

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from tests.helpers import array, hosted_sine, scaled, untraceable, with_rule


def exprel(x):
    return (jnp.exp(x) - 1) / x


@pytest.mark.parametrize(("least", "verdict"), [(0.1, "pass"), (1e-4, "imprecise")])
def test_an_element_of_an_elementwise_function_may_not_hide_behind_a_steep_one(least, verdict):
    x = array(least, 12)
    assert jaxcheck.check(exprel, x[0]).verdict == verdict
    assert jaxcheck.check(exprel, x).verdict == verdict


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("f", [jnp.tanh, jax.nn.gelu, jnp.expm1, lambda x: x**3])
def test_the_tail_of_an_activation_may_lose_its_digits(f, dtype):
    assert jaxcheck.check(f, array(-10, -5, 1e-4, 1, 4, 10, dtype=dtype)).verdict == "pass"


@pytest.mark.parametrize(("logit", "verdict"), [(2, "pass"), (25, "imprecise")])
def test_an_element_may_not_be_lost_because_it_is_below_the_limit_of_another(logit, verdict):
    def f(x):
        return jnp.append(jnp.log(jnp.maximum(1 - jax.nn.sigmoid(x + logit), 1e-12)), 400 * x.sum())

    assert jaxcheck.check(f, array(0.9, 1.1)).verdict == verdict


@pytest.mark.parametrize(("unit", "verdict"), [(1, "pass"), (1000, "imprecise")])
def test_a_faint_element_is_held_beside_a_callback_in_half_precision(unit, verdict):
    def f(x):
        return jnp.stack([1e-5 * hosted_sine((jnp.exp(x / unit) - 1) ** 2).sum(), x.sum()])

    assert jaxcheck.check(f, array(0.5, 0.6, dtype="bfloat16")).verdict == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (4096, "imprecise")])
def test_a_faint_element_is_judged_with_a_weight_that_rounds_as_one_does(offset, verdict):
    def backward(g, x):
        # Only a power of two loses its slope, and only in a narrow dtype.
        lost = 1 - (jax.lax.optimization_barrier(x**0 + offset) - offset)
        return g * (1 - lost * (abs(jnp.frexp(g)[0]) == 0.5))

    def f(x):
        return 2.0**-20 * with_rule(lambda x: x, backward)(x), x.sum()

    assert jaxcheck.check(f, array(0.5, 0.6, dtype="bfloat16")).verdict == verdict


@pytest.mark.parametrize("join", [tuple, jnp.stack, lambda terms: jnp.append(*terms)])
@pytest.mark.parametrize(("dtype", "verdict"), [("float32", "pass"), ("bfloat16", "imprecise")])
def test_a_stack_is_judged_as_its_parts_are(join, dtype, verdict):
    def f(x):
        return join([(jnp.exp(1e-3 / (x * x + 1e-3)) - 1) ** 2, jnp.sin(x)])

    assert jaxcheck.check(f, jnp.asarray(0.9, dtype)).verdict == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1e4, "imprecise")])
def test_so_is_a_stack_that_is_scaled_afterwards(offset, verdict):
    def f(x):
        return jnp.stack([(x + offset - offset) ** 2 / 8, x]) / 2 - 1

    assert jaxcheck.check(f, jnp.bfloat16(0.6)).verdict == verdict


@pytest.mark.parametrize("count", [8, 40])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "wrong"), (2, "wrong")])
def test_other_leaves_may_be_loud_where_one_is_faint(factor, verdict, count):
    def f(x, others):
        return jnp.stack([jnp.exp(x), 1e-9 * scaled(jnp.sin, factor)(x)]) + sum(others)

    assert jaxcheck.check(f, 0.3, [0.1 * (n + 1) for n in range(count)]).verdict == verdict


@pytest.mark.parametrize(("unit", "verdict"), [(1, "pass"), (1e-3, "imprecise")])
def test_a_faint_element_of_an_eager_function_is_held_to_the_limit_alone(unit, verdict):
    f = untraceable(lambda x: jnp.stack([jnp.sin(x), 1e-8 * exprel(unit * x)]))
    assert jaxcheck.check(f, array(0.7)).verdict == verdict


@pytest.mark.parametrize("f", [jnp.tanh, jax.nn.gelu, jax.nn.sigmoid])
def test_a_tail_of_an_eager_function_may_lose_its_digits(f):
    assert jaxcheck.check(untraceable(f), array(-10, -5, 1, 4, 9, 16)).verdict == "pass"


def test_an_eager_function_with_a_faint_element_is_not_run_far_from_the_point():
    seen = []

    def f(x):
        seen.append(float(jax.lax.stop_gradient(x)[0]))
        return jnp.append(x**2, 1e-8 * jnp.sqrt(x))

    assert jaxcheck.check(f, array(2.0)).verdict == "pass"
    assert min(seen) > 0


COLUMNS = {
    "stacked": lambda terms: lambda x: jnp.stack(terms(x), -1),
    "mapped": lambda terms: lambda x: jax.lax.map(lambda y: jnp.stack(terms(y)), x),
    "written": lambda terms: lambda x: jnp.tile(terms(x)[0], (2, 1)).at[1].set(terms(x)[1]),
    "flattened": lambda terms: lambda x: jnp.stack(terms(x), -1).ravel(),
    "one in many": lambda terms: lambda x: jnp.tile(terms(x)[0], (40, 1)).at[7].set(terms(x)[1]),
    "one element": lambda terms: lambda x: terms(x)[0].at[7].set(terms(x)[1][3]),
}


@pytest.mark.parametrize("join", COLUMNS)
@pytest.mark.parametrize(("start", "verdict"), [(0, "pass"), (17, "imprecise")])
def test_a_faint_slice_of_a_large_output_is_held_to_the_limit_alone(join, start, verdict):
    f = COLUMNS[join](lambda x: [jnp.sin(x), 1e-4 * jnp.log(1 - jax.nn.sigmoid(x) + 1e-6)])
    assert jaxcheck.check(f, start + jnp.linspace(0, 2, 50)).verdict == verdict


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_of_tails_may_lose_its_digits(dtype):
    rows = jnp.linspace(0, 2, 40) + 4 * jnp.arange(4)[:, None]
    assert jaxcheck.check(lambda x: jnp.tanh(x.cumsum(1) / 40 + x), rows.astype(dtype))


def test_the_far_end_of_a_spectrum_may_lose_its_digits():
    def power(x):
        pulse = jnp.exp(-((jnp.linspace(-10, 10, 128) - x[0]) ** 2) * x[1])
        return abs(jnp.fft.rfft(pulse)) ** 2

    assert jaxcheck.check(power, array(0.3, 1.2)).verdict == "pass"


@pytest.mark.parametrize(("start", "verdict"), [(0, "pass"), (22, "imprecise")])
def test_scattered_tails_may_lose_their_digits_but_no_more(start, verdict):
    def f(x):
        tails = jax.nn.gelu(x + jnp.linspace(-8, 3, 60))
        return jnp.roll(tails.at[20].set(jnp.log(1 - jax.nn.sigmoid(x[0] + start) + 1e-6)), 1)

    assert jaxcheck.check(f, jnp.cos(jnp.arange(60.0))).verdict == verdict


def test_a_tail_within_a_part_of_a_stack_may_lose_its_digits():
    x = array(0.5, 6, dtype="bfloat16")
    assert jaxcheck.check(lambda x: jnp.append(jnp.tanh(x), x.sum()), x).verdict == "pass"


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1e4, "imprecise")])
def test_a_term_that_is_not_faint_is_held_to_the_limit_alone(offset, verdict):
    def f(x):
        return jnp.stack([(x + offset - offset) ** 2 / 8, x])

    assert jaxcheck.check(f, jnp.bfloat16(0.6)).verdict == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1e6, "imprecise")])
def test_an_output_that_its_noise_has_weighted_down_is_held_to_the_limit_alone(offset, verdict):
    def f(x):
        y = x + offset
        variance = jnp.maximum((y**2).mean() - y.mean() ** 2, 0)
        return x @ array(1, -2, 0.5), (y - y.mean()) * jax.lax.rsqrt(variance + 1e-6)

    assert jaxcheck.check(f, array(-1.1, 0.7, -1.7)).verdict == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (1e4, "imprecise")])
def test_among_many_terms_a_few_neighbours_are_held_to_the_limit_together(offset, verdict):
    def f(x):
        faint = [(x + offset - offset) ** 2 / 8, x / 64]
        return jnp.stack([*faint, *(x + n for n in range(38))])

    assert jaxcheck.check(f, jnp.bfloat16(0.6)).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0, "pass"), (1e-9, "wrong")])
def test_the_noise_of_a_constant_output_does_not_weight_the_others_down(slope, verdict):
    def constant(x):
        return (jnp.sin(x) * jnp.cos(x) - jnp.sin(x * 2) * 0.5).sum(keepdims=True)

    def f(x):
        y = x / 1000
        return constant(y), jnp.sin(y), with_rule(lambda y: 0 * y, lambda g, y: g * slope)(y)

    assert jaxcheck.check(f, array(1300, -1100, dtype="bfloat16")).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_an_output_that_a_nudge_makes_overflow_still_drowns_another(factor, verdict):
    def f(x):
        return jnp.expm1(x / 1e-6), 1e-10 * scaled(hosted_sine, factor)(x / 1e-6)

    assert jaxcheck.check(f, array(0)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "wrong")])
def test_an_output_that_is_too_noisy_to_answer_a_nudge_still_drowns_others(x64, factor, verdict):
    leaky = with_rule(lambda x: x / 128, lambda g, x: factor * g / 128)

    def f(x):
        return 1e4 * jnp.log(1 - jax.nn.sigmoid(x + 25)).sum(), x[0], leaky(x[2])

    assert jaxcheck.check(f, array(1, 1.45, -1.1, dtype="float64")).verdict == verdict


@pytest.mark.parametrize(("slope", "is_ok"), [(-0.5, True), (0, False)])
def test_the_outputs_of_other_leaves_drown_no_guard_under_a_tie(x64, slope, is_ok):
    def f(x, y):
        z = (array(1, -2, 0.5) * (x + 0.83)).max()
        safe = jnp.where(is_near := abs(z) < 1e-4, 1, z)
        guarded = jnp.where(is_near, 1 + slope * z, jnp.log1p(safe) / safe)
        return 1e-10 * guarded, (1 / (1 + y**2)).sum(), x.sum() + y.sum()

    x, y = array(-1.1, -0.83, -0.83, dtype="float64"), array(0.3, 1, dtype="float64")
    assert jaxcheck.check(f, x, y).ok == is_ok
