"""`vary="shapes"`: which axes change together, which sizes are tried, and shrinking."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

import jaxcheck
from jaxcheck._hunt.shapes import axes, sizes
from jaxcheck._inputs.arguments import Arguments
from tests.helpers import distorted, flat, pasted, randn, with_rule


def tracer_for(f, *args):
    return axes.Tracer(f, Arguments(f, args), {}, holds_fixed=False)


def groups_of(f, *args):
    labels = Arguments(f, args).labels
    found = axes.groups(tracer_for(f, *args))
    return [{f"{labels[axis.item]}{axis.axis}" for axis in group.axes} for group in found]


def test_axes_of_one_size_are_told_apart():
    def mlp(w, b, v, x):
        return jnp.tanh(x @ w + b) @ v

    *least, whole = groups_of(mlp, randn(4, 4), randn(4), randn(4, 4), randn(4, 4))
    assert least == [{"w0", "x1"}, {"w1", "b0", "v0"}, {"v1"}, {"x0"}]
    assert whole == set().union(*least)


def test_an_axis_that_is_a_multiple_of_another_or_is_tied_to_a_constant():
    def gated(w, x):
        gate, value = jnp.split(x @ w, 2, -1)
        return (gate * value + x) * jnp.ones((5, 1))

    assert groups_of(gated, randn(3, 6), randn(5, 3)) == [{"w0", "w1", "x1"}]


def test_axes_that_a_bare_assertion_ties():
    def summed(q, k, v):
        if len({q.shape, k.shape, v.shape}) > 1:
            raise AssertionError
        return q + k + v

    assert groups_of(summed, randn(3), randn(3), randn(3)) == [{"q0", "k0", "v0"}]


def test_the_operands_of_a_kernel_keep_the_sizes_that_they_share():
    def kernel(x, w, out):
        out[...] = x[...] * w[...]

    def scaled(x, w):
        specs = pl.BlockSpec((1, 2), lambda n, k: (n, k)), pl.BlockSpec((2,), lambda n, k: (k,))
        grid, like = (len(x), x.shape[1] // 2), jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, like, grid=grid, in_specs=specs, out_specs=specs[0])(x, w)

    assert groups_of(scaled, randn(3, 4), randn(4)) == [{"x0"}, {"x1", "w0"}]


def planned(f, *args):
    tracer = tracer_for(f, *args)
    pullback = jax.make_jaxpr(jax.grad(lambda *x: f(*x).sum()))(*args)
    plan = sizes.Planner(tracer, axes.groups(tracer), pullback).plan()
    return [tracer.shapes(x)[0] for x in itertools.islice(plan, 12)]


def test_the_sizes_that_are_tried():
    def blocked(x):
        return jnp.sin(jnp.pad(x, (0, -len(x) % 8)).reshape(-1, 8))

    assert {n for (n,) in planned(blocked, randn(32))} >= {1, 2, 3, 7, 9, 16, 37, 257}
    assert (24,) in planned(lambda x: jnp.cos(x) if len(x) == 24 else jnp.sin(x), randn(5))
    assert {n for (n,) in planned(lambda x: x.reshape(-1, 16), randn(32))} == {16, 64, 96, 128, 256}


def test_a_failure_is_shrunk_by_halves():
    rows, columns, tried = axes.Group(4, (axes.Axis(0, 0),)), axes.Group(4, (axes.Axis(0, 1),)), []

    def fails(chosen):
        tried.append(chosen)
        return None if chosen[columns] % 2 else chosen[rows] > 128

    assert sizes.smallest({rows: 257, columns: 6}, fails) == {rows: 129, columns: 2}
    assert len(tried) < 20


def whole_blocks(g, x):
    return g.at[len(x) // 8 * 8 :].set(0) if len(x) > 8 else g


def first_row_only(g, x, b):
    return g * jnp.cos(x + b), (g * jnp.cos(x + b))[0]


FAULTS = {
    "a ragged tail": (distorted(jnp.tanh, whole_blocks), [(16,)], [(9,)]),
    "a batch above 1": (
        with_rule(lambda x, b: jnp.sin(x + b), first_row_only),
        [(1, 4), (4,)],
        [(2, 1), (1,)],
    ),
    "sizes that were equal": (
        with_rule(lambda x: jnp.sin(x).mean(0), lambda g, x: g * jnp.cos(x) / x.shape[1]),
        [(4, 4)],
        [(1, 2)],
    ),
    "a second block": pytest.param(
        distorted(jnp.tanh, lambda g, x: g.at[128:].set(0)),
        [(16,)],
        [(129,)],
        marks=pytest.mark.slow,
    ),
}


@pytest.mark.parametrize(("f", "given", "smallest"), FAULTS.values(), ids=FAULTS)
def test_it_finds_and_shrinks_a_fault(f, given, smallest):
    found = jaxcheck.hunt(f, *(randn(*shape) for shape in given), vary="shapes")
    assert (found.verdicts[0], found.worst.verdict) == ("pass", "wrong")
    assert [x.shape for x in found.worst_args] == smallest
    assert f"of shape {smallest[0]}" in flat(found.worst)
    again = pasted(found, f=f)
    assert [x.max_abs_error for x in again.leaves] == [x.max_abs_error for x in found.worst.leaves]


def test_what_is_refused_is_left_out_and_counted():
    def backward(g, x):
        assert len(x) < 8, "too long"
        return g * jnp.cos(x)

    op = with_rule(jnp.sin, backward)
    found = jaxcheck.hunt(
        lambda x, y: op(x.reshape(-1, 2)) + y @ jnp.ones(3),
        randn(4),
        randn(3),
        vary="shapes",
        points=4,
    )
    assert found.ok and len(found) == 4
    assert "shapes that f does not take" in flat(found)
    assert "axis 0 of y" in next(note for note in found.notes if note.startswith("Held fixed"))
    assert "the check raised AssertionError: too long" in flat(found)


@pytest.mark.slow
def test_labels_and_definite_matrices_stay_valid_at_every_shape():
    def loss(k, z, labels):
        z = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(k), z, lower=True)
        return jax.nn.log_softmax(z)[jnp.arange(len(z)), labels]

    k = randn(4, 4) @ randn(4, 4).T + jnp.eye(4)
    found = jaxcheck.hunt(
        loss, k, randn(4, 5), jnp.array([0, 4, 1, 1]), vary=["shapes", "integers"]
    )
    assert found.ok and "left out" not in flat(found), found
    assert "axis 0 of k with 3 others (1, 2, " in flat(found)
