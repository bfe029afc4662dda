"""What a check finds in a small function, it also finds among the parameters of a large model."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.generated.routes import as_large_model
from tests.helpers import array, exprel, with_rule


def normalised(y):
    return (y - y.mean()) * jax.lax.rsqrt((y**2).mean() - y.mean() ** 2 + 1e-6)


def flat_op(x, claimed):
    return with_rule(lambda x: 0 * x, lambda g, x: claimed * g)(x)


# Each takes a fault of 0 or 1.
CASES = {
    "an output with no slope": (
        lambda x, fault: (1e-10 * jnp.exp(x), flat_op(x, fault), 1e8 * jnp.sin(x).sum()),
        array(0.31, -0.83, dtype="bfloat16"),
    ),
    "a stacked term that rounds": (
        lambda x, fault: jnp.append(jnp.sin(x + 1e8 * fault - 1e8 * fault).sum(), 1e4 * x**2),
        array(-0.83, 1, dtype="bfloat16"),
    ),
    "an element that is faint only here": (
        lambda x, fault: normalised(x + 8 * fault),
        array(-0.12, 0.31, -0.12),
    ),
    "a window beside a steep output": (
        lambda x, fault: jnp.append(exprel(x - 0.75, (1 - fault) / 2, 1e-7), 100 * x),
        array(0.75, dtype="bfloat16"),
    ),
    "a window in a leaf of tiny units": (
        lambda x, fault: exprel(x / 1e-6, (1 - fault) / 2, 1e-7).sum(),
        array(3e-17, 1e-9),
    ),
    "a window under a tie, beside a jump": (
        lambda x, fault: (
            exprel(x - 0.75, (1 - fault) / 2, 1e-4).max() + 3e-3 * (x - 0.75 + 1e-8 > 0).sum()
        ),
        array(0.75, 0.75),
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", CASES)
def test_a_large_model_hides_no_fault(case):
    f, x = CASES[case]
    assert not as_large_model(lambda x: f(x, 1), x).ok
    assert (report := as_large_model(lambda x: f(x, 0), x)).ok, report


@pytest.mark.parametrize("weight", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_nor_a_rule_that_is_zero_at_a_tied_median_of_several_leaves(weight):
    lost = with_rule(lambda x: jnp.median(x), lambda g, x: 0 * x)

    def f(a, b, c):
        return lost(jnp.concatenate([a, b, c])) + weight * jnp.sin(a * b * c).sum()

    assert as_large_model(f, *[jnp.ones(1)] * 3).verdict == "wrong"
