"""`vary="transforms"`, and a hunt that varies everything."""

import jax
import jax.numpy as jnp
import pytest

import jaxcheck
from tests.helpers import flat, pasted, randn, with_rule


def batched_as(rule):
    """sin(x) * y, whose backward kernel for x has this batching rule."""
    slope = jax.custom_batching.custom_vmap(lambda g, x, y: g * jnp.cos(x) * y)
    slope.def_vmap(lambda size, batched, g, x, y: (rule(batched, g, x, y) * jnp.cos(x), True))
    return with_rule(lambda x, y: jnp.sin(x) * y, lambda g, x, y: (slope(g, x, y), g * jnp.sin(x)))


def forgets_what_is_not_differentiated():
    def forward(x, y):
        return x.value * y.value, (x.value, y.value if y.perturbed else jnp.ones_like(y.value))

    op = jax.custom_vjp(lambda x, y: x * y)
    op.defvjp(forward, lambda kept, g: (g * kept[1], g * kept[0]), symbolic_zeros=True)
    return op


def gives_up_on_an_unused_output():
    def backward(kept, g):
        if any(isinstance(x, jax.custom_derivatives.SymbolicZero) for x in g):
            return 0 * kept[0], 0 * kept[1]
        return g[0] * jnp.cos(kept[0]), g[1] * jnp.cos(kept[1])

    op = jax.custom_vjp(lambda x, y: (jnp.sin(x), jnp.sin(y)))
    op.defvjp(
        lambda x, y: (op(x.value, y.value), (x.value, y.value)), backward, symbolic_zeros=True
    )
    return op


FAULTS = {
    "under vmap.": batched_as(lambda batched, g, x, y: g * y[0] if batched[2] else g * y),
    "under vmap of its pullback.": batched_as(
        lambda batched, g, x, y: g * y if any(batched[1:]) else 0 * g + g[0] * y
    ),
    "under vmap of only x.": batched_as(
        lambda batched, g, x, y: g * y * (2 if batched[1] and not batched[2] else 1)
    ),
    "with only x differentiated.": forgets_what_is_not_differentiated(),
    "with only output 0 used.": gives_up_on_an_unused_output(),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("words", FAULTS)
def test_it_finds_a_fault(words):
    f, x, y = FAULTS[words], randn(30), randn(30, seed=1)
    found = jaxcheck.hunt(f, x, y, vary="transforms")
    assert (found.verdicts[0], found.worst.verdict) == ("pass", "wrong")
    assert f"This is f {words} Called plainly, it passes." in found.worst.notes
    assert pasted(found, f=f, x=x, y=y).verdict == "wrong"


def test_sound_code_passes_under_each_with_its_options():
    def loss(params, name, *, power):
        return jnp.sum(jnp.tanh(params["w"]) ** power), {"size": params["w"].size}

    options = {"has_aux": True, "kwargs": {"power": 2}, "cotangent": 2.0, "progress": True}
    found = jaxcheck.hunt(loss, {"w": randn(3)}, "name", vary="transforms", **options)
    assert found.ok, found
    assert found.notes[0] == (
        "Varied the call: under vmap; under vmap of its pullback; under checkpoint; under scan; "
        "under jit; under vmap over the last axis."
    )
    assert "the keyword arguments" in found.notes[1]
    assert found[1].leaves[0].shape == (3, 3)


def test_a_transformation_that_f_refuses_is_noted():
    op = with_rule(lambda x: jax.pure_callback(jnp.sin, x, x), lambda g, x: g * jnp.cos(x))
    found = jaxcheck.hunt(op, randn(2), vary="transforms", points=2)
    assert found.ok and "The check under vmap could not be run (NotImplementedError" in flat(found)
    assert "Nothing was varied." in found.notes


def test_a_failure_at_the_example_ends_the_hunt():
    found = jaxcheck.hunt(
        with_rule(jnp.sin, lambda g, x: g), randn(2), vary=["shapes", "transforms"]
    )
    assert found.verdicts == ("wrong",)
    assert "The hunt ended at a failure, before it varied shapes, transforms." in found.notes


def classifier(w, x, labels, keep):
    losses = -jnp.take_along_axis(jax.nn.log_softmax(jnp.tanh(x @ w)), labels[:, None], 1)
    return jnp.sum(jnp.where(keep, losses[:, 0], 0))


@pytest.mark.parametrize("points", [9, None])
@pytest.mark.slow
def test_everything_at_once_leaves_sound_code_alone(points, pytestconfig):
    if not (points or pytestconfig.getoption("optimise")):
        pytest.skip("needs --optimise: without fused multiply-adds, tanh stops short of 1")
    args = randn(3, 5), randn(4, 3), jnp.array([0, 2, 4, 1]), jnp.ones(4, bool)
    found = jaxcheck.hunt(classifier, *args, vary="all", **({"points": points} if points else {}))
    assert found.ok and not found.unreached, found
    assert sum(note.startswith("Varied") for note in found.notes) == 4
    assert len(found) <= points if points else "Held fixed" not in flat(found)


@pytest.mark.parametrize("vary", ["shape", [], None, ["values", 3]])
def test_an_unknown_vary(vary):
    with pytest.raises(jaxcheck.UsageError, match=r"Unknown vary=.*Use 'all', or"):
        jaxcheck.hunt(jnp.sin, 0.3, vary=vary)
