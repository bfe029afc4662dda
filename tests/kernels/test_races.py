"""Kernels whose results depend on the order in which their blocks run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

import jaxcheck

X = jnp.asarray(np.random.default_rng(0).standard_normal((16, 8)), "float32")


def biased(column_sums):
    @jax.custom_vjp
    def add_bias(x, b):
        return x + b

    add_bias.defvjp(lambda x, b: (x + b, None), lambda _, g: (g, column_sums(g)))
    return lambda b, x=X: jnp.tanh(add_bias(x, b))


def in_blocks(kernel, semantics, shape=(8,), scratch=()):
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape, "float32"),
        grid=(4,),
        in_specs=[pl.BlockSpec((4, 8), lambda i: (i, 0))],
        scratch_shapes=scratch,
        compiler_params=tpu.CompilerParams(dimension_semantics=[semantics]),
    )


def into_the_output(g, out):
    out[...] = jnp.where(pl.program_id(0) == 0, 0, out[...]) + g[...].sum(0)


def into_scratch(g, out, total):
    total[...] = jnp.where(pl.program_id(0) == 0, 0, total[...]) + g[...].sum(0)
    out[...] = total[...]


@pytest.mark.parametrize(
    ("kernel", "scratch"), [(into_the_output, ()), (into_scratch, [tpu.VMEM((8,), "float32")])]
)
def test_accumulating_across_an_axis_is_wrong_only_if_that_is_declared_parallel(kernel, scratch):
    assert jaxcheck.check(biased(in_blocks(kernel, "arbitrary", scratch=scratch)), X[0])
    report = jaxcheck.check(biased(in_blocks(kernel, "parallel", scratch=scratch)), X[0])
    assert report.verdict == "wrong"
    assert [culprit.name for culprit in report.culprits] == [kernel.__name__]


def test_parallel_steps_may_write_their_own_parts_of_one_block():
    def partial_sums(g, out):
        out[pl.program_id(0)] = g[...].sum(0)

    call = in_blocks(partial_sums, "parallel", (4, 8))
    assert jaxcheck.check(biased(lambda g: call(g).sum(0)), X[0]).verdict == "pass"


def test_a_sweep_finds_a_race_too():
    assert not jaxcheck.sweep(biased(in_blocks(into_the_output, "parallel")), X[:2]).ok


def sums_on_host(lost, dtype):
    rng = np.random.default_rng(0)

    def kernel(g):
        rows = np.asarray(g, "float32")[rng.permutation(len(g))]
        return np.cumsum(rows[lost:], 0, dtype="float32")[-1].astype(dtype)

    like = jax.ShapeDtypeStruct((8,), dtype)
    return lambda g: jax.pure_callback(kernel, like, g, vmap_method="sequential")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sums_in_another_order_pass_and_lost_updates_are_named(dtype):
    x = X.astype(dtype)
    assert jaxcheck.check(biased(sums_on_host(0, dtype)), x[0], x, wrt=0).verdict == "pass"
    report = jaxcheck.check(biased(sums_on_host(2, dtype)), x[0], x, wrt=0)
    assert "differs from one run to the next" in report.leaves[0].explanation
    assert [culprit.name for culprit in report.culprits] == ["pure_callback"]


@pytest.mark.parametrize(("lost", "is_race"), [(0, False), (2, True)])
def test_reordered_terms_that_cancel_are_no_race(lost, is_race):
    sums = sums_on_host(lost, "float32")

    @jax.custom_vjp
    def residuals(b):
        return X - b

    residuals.defvjp(lambda b: (X - b, None), lambda _, g: (-sums(g),))
    report = jaxcheck.check(lambda b: jnp.sum(residuals(b) ** 2), X.mean(0))
    assert ("from one run to the next" in str(report)) == is_race
