"""The errors and factors that `watch` reports."""

import functools

import jax
import numpy as np
import pytest

import jaxcheck
from tests.watch.common import FAILED, PASSED, W, checker, hasty_sin, jit, recorded, waves


@pytest.mark.slow
def test_the_factor_of_a_faulty_rule_is_measured_whatever_the_directions():
    watcher = jaxcheck.watch(every=1)
    update = jit(functools.partial(watcher.update, value_fn=lambda w: hasty_sin(w).sum()))
    state = watcher.init(W)
    for _ in range(12):
        with recorded() as messages:
            _, state = jax.block_until_ready(update(1.01 * np.cos(W), state, W))
        assert "1.01 times" in messages[0]
        assert state.errors["params"] == pytest.approx(1 - 1 / 1.01, rel=1e-3)


@pytest.mark.slow
def test_a_large_leaf_of_any_rank_is_summed_whole():
    shapes = [(), (5000,), (3, 5000), (5000, 3), (70, 70, 2)]
    params = [np.random.default_rng(0).standard_normal(shape, dtype=np.float32) for shape in shapes]
    gradient = [np.array(np.cos(x)) for x in params]
    for leaf in gradient:
        leaf.flat[-1] += 1
    found, errors, _ = checker(lambda p: sum(map(waves, p)))(gradient, params)
    sizes = [
        max(np.linalg.norm(g), np.linalg.norm(np.cos(x)))
        for g, x in zip(gradient, params, strict=True)
    ]
    assert found == FAILED
    np.testing.assert_allclose(list(errors.values()), 1 / np.array(sizes), rtol=1e-4)


def test_a_loss_without_reverse_mode_is_not_said_to_have_another_gradient():
    def loss(w):
        return jax.lax.while_loop(lambda total: total < 10, lambda total: total + w @ w, 0.0)

    check, gradient = checker(loss), jax.jacfwd(loss)(W)
    assert check(gradient, W)[0] == PASSED
    found, _, text = check(2 * gradient, W)
    assert found == FAILED and "cannot differentiate" in text and "another" not in text
