"""Recomputing only what one element reaches must give what a whole new run gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcheck
from jaxcheck._evaluate import batching
from jaxcheck._evaluate.kernels import Incremental
from jaxcheck._jaxpr import incremental
from jaxcheck._jaxpr.widen import Widen
from tests.helpers import distorted, randn

RNG = np.random.default_rng(0)
A, B, IMAGE = RNG.normal(size=(5, 4)), RNG.normal(size=(6, 3)), RNG.normal(size=(2, 5, 5, 2))
IDS = np.array([[3, 0], [3, 9]])


def convolve(image, kernel, **options):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        image, kernel, (1, 2), "SAME", dimension_numbers=layout, **options
    )


def attention(w):
    q, k, v = (part.reshape(5, 2, 1) for part in jnp.split(A @ w, 3, -1))
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k)), v)


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 1, 1), "SAME")


# Each takes an array of shape (4, 6), and gives the share of its result that a change must touch.
CASES = {
    "elementwise": (lambda w: jnp.where(w > 0, jnp.tanh(w) * w, A[0, :, None] / w), 1 / 24),
    "a weight": (lambda w: jnp.tanh(A @ w + 1), 1 / 6),
    "an input": (lambda w: jnp.tanh(w @ B), 1 / 4),
    "two layers": (lambda w: jnp.tanh(A @ w) @ B, 1),
    "both factors": (lambda w: (w @ w.T, w.T @ jnp.sin(w)), 1),
    "batched dot": (lambda w: jnp.einsum("ij,ij->i", w, jnp.cos(w)), 1 / 4),
    "tied": (lambda w: jnp.tanh(w[IDS[0]] @ B @ B.T) @ w.T, 1),
    "attention": (attention, 1),
    "embedding": (lambda w: jnp.take(w, IDS, axis=0, mode="fill", fill_value=2), 1 / 6),
    "gather": (lambda w: jnp.take_along_axis(w, IDS.reshape(4, 1) % 6, 1), 1),
    "transposed": (lambda w: w.T.reshape(2, 3, 4) * w.reshape(2, 3, 4), 1),
    "reshaped": (lambda w: jnp.exp(w.reshape(1, 2, 2, 3, 1, 2).reshape(3, 8)), 1 / 24),
    "merged": (lambda w: (A @ w).reshape(10, 3), 1),
    "sliced": (lambda w: w.ravel()[5:17].reshape(3, 4)[1:, :3] ** 2, 1 / 6),
    "strided": (lambda w: w[::2, 1::2] + w[1::2, ::-2], 1),
    "broadcast": (lambda w: w[:, None, :1] * A.T[:, :, None] + w[:1, :5, None], 1),
    "reduced": (lambda w: w.sum(0) * w.max(0) * w.prod(0) + (w > 0).sum(0), 1 / 6),
    "cumulative": (lambda w: jnp.cumsum(jnp.flip(w, 1), 1), 1 / 4),
    "joined": (lambda w: jnp.concatenate([w, A.T, w**2], 1), 1 / 4),
    "kernel": (lambda w: pooled(convolve(IMAGE, w.reshape(2, 2, 2, 3))), 1 / 3),
    "image": (lambda w: convolve(w.reshape(2, 2, 3, 2), IMAGE.reshape(2, 5, 2, 5)), 1 / 2),
    "grouped": (lambda w: convolve(IMAGE, w.reshape(2, 3, 1, 4), feature_group_count=2), 1),
    "masked": (lambda w: jnp.exp(jnp.where(w > 0, w, -jnp.inf).sum(0, where=w > 0)), 1 / 6),
    "loop": (lambda w: lax.scan(lambda c, row: (jnp.sin(c + row), c), w[0], w)[1], 1),
    "untouched": (lambda w: (w[:0], jnp.ones(2), w), 1),
}


@pytest.mark.sampled(15)
@pytest.mark.parametrize("name", CASES)
def test_a_patched_run_equals_a_whole_one(name, x64):
    f, share = CASES[name]
    w = randn(4, 6, dtype="float64")
    plain = jax.make_jaxpr(lambda w: jax.tree.leaves(f(w)))(w)
    jaxpr = jax.make_jaxpr(lambda w: Widen().run(plain, [w]))(w)
    values = incremental.all_values(jaxpr, [w])

    def patched(position):
        outputs = incremental.rerun(jaxpr, [w], values, 0, incremental.element(w, position, 0.7))
        assert outputs[0].part.size <= share * outputs[0].base.size + 1e-9
        return [y.whole for y in outputs]

    def whole(position):
        return jax.tree.leaves(f(w.ravel().at[position].add(0.7).reshape(w.shape)))

    actual, expected = (jax.jit(jax.vmap(run))(jnp.arange(w.size)) for run in (patched, whole))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.fixture
def kernels(monkeypatch):
    """Every kernel that is compiled, with compiling taken to be free."""
    monkeypatch.setattr(batching, "COMPILE_SECONDS", 0)
    monkeypatch.setattr(batching, "COMPILE_SECONDS_PER_EQUATION", 0)
    used, chunk = set(), batching.BatchedProbe._chunk

    def spy(self, kernel, *rest):
        used.add(kernel)
        return chunk(self, kernel, *rest)

    monkeypatch.setattr(batching.BatchedProbe, "_chunk", spy)
    return used


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["float32", "complex64"])
def test_a_patched_check_names_one_wrong_element(kernels, kind):
    x, w = randn(3, 20), (randn(20, 30) + 1j * randn(20, 30, seed=1)) / 9
    w = w if kind == "complex64" else w.real
    mark = distorted(lambda w: w, lambda gradient, w: gradient.at[7, 11].multiply(1.001))

    def f(w):
        return jnp.tanh(x @ mark(w)) @ w.T

    (leaf,) = jaxcheck.check(f, w).leaves
    assert any(isinstance(kernel, Incremental) for kernel in kernels)
    assert (leaf.verdict, leaf.worst[0].index) == ("wrong", (7, 11))
    assert "1 of 600 elements" in leaf.explanation


def test_patches_respect_a_frozen_value(kernels):
    def f(w):
        return jnp.tanh(A @ w) * lax.stop_gradient(A @ w)

    assert jaxcheck.check(f, randn(4, 90), stop_gradient="freeze").verdict == "pass"
    assert any(isinstance(kernel, Incremental) for kernel in kernels)


def test_the_number_of_kernels_does_not_grow_with_the_leaves(kernels, monkeypatch):
    monkeypatch.setattr(batching, "MOST_INCREMENTAL_LEAVES", 2)
    leaves = [randn(300, seed=n) for n in range(6)]
    assert jaxcheck.check(lambda leaves: jnp.sin(sum(leaves)), leaves, method="coordinates").ok
    assert len(kernels) == 3
