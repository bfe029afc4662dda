"""`vary="integers"`: indices, counts, masks and missing data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcheck
from tests.helpers import flat, pasted, randn, with_rule

TABLE, IDS = randn(6, 2), jnp.array([1, 4, 2])


def lookup(backward):
    return with_rule(lambda table, ids: table[ids], lambda *args: (backward(*args), None))


def sets_rows(g, table, ids):
    return jnp.zeros_like(table).at[ids].set(g)


def drops_the_last_row(g, table, ids):
    return jnp.zeros_like(table).at[ids].add(g).at[-1].set(0)


def takes_ids_as_sorted(g, table, ids):
    return jnp.zeros_like(table).at[jnp.sort(ids)].add(g)


def grouped():
    def backward(g, w, sizes):
        (dw,) = jax.vjp(lambda w: lax.ragged_dot(TABLE, w, sizes), w)[1](g)
        return jnp.where((sizes == 0)[:, None, None], 1, dw), None

    return with_rule(lambda w, sizes: lax.ragged_dot(TABLE, w, sizes), backward)


def masked(backward):
    return with_rule(lambda x, keep: jnp.sin(x) * keep, lambda *args: (backward(*args), None))


def cross_entropy():
    def losses(z, labels):
        picked = jnp.take_along_axis(jax.nn.log_softmax(z), jnp.maximum(labels, 0)[:, None], 1)
        return jnp.where(labels == -100, 0, -picked[:, 0])

    def backward(g, z, labels):
        return g[:, None] * (jax.nn.softmax(z) - jax.nn.one_hot(labels, 5)), None

    return with_rule(losses, backward)


FAULTS = {
    "repeated": (lookup(sets_rows), TABLE, IDS, lambda ids: len(set(ids)) < 3),
    "at the end": (lookup(drops_the_last_row), TABLE, IDS, lambda ids: 5 in ids),
    "reordered": (lookup(takes_ids_as_sorted), TABLE, jnp.sort(IDS), lambda x: sorted(x) != x),
    "empty group": (
        grouped(),
        randn(3, 2, 1),
        jnp.array([2, 3, 1]),
        lambda x: (min(x), sum(x)) == (0, 6),
    ),
    "ignored label": (cross_entropy(), randn(3, 5), IDS, lambda labels: -100 in labels),
    "a mask of integers": (
        masked(lambda g, x, keep: g * jnp.cos(x)),
        randn(3),
        jnp.ones(3, int),
        lambda keep: sum(keep) == 2,
    ),
    "a masked row": (
        masked(lambda g, x, keep: g * jnp.cos(x) * (keep | ~keep.any(1, keepdims=True))),
        randn(2, 3),
        jnp.ones((2, 3), bool),
        lambda keep: [False] * 3 in keep,
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("f", "x", "integers", "is_it"), FAULTS.values(), ids=FAULTS)
def test_it_finds_a_fault(f, x, integers, is_it):
    found = jaxcheck.hunt(f, x, integers, vary="integers")
    assert (found.verdicts[0], found.worst.verdict) == ("pass", "wrong")
    assert is_it(found.worst_args[1].tolist())
    assert pasted(found, **{"f": f, f.__name__: f}).verdict == "wrong"


def test_by_default_they_are_held_fixed_and_the_result_says_so():
    found = jaxcheck.hunt(lookup(sets_rows), TABLE, IDS, points=8)
    assert found.ok
    assert "Varied the values of table." in found.notes
    assert "Held fixed: the values of ids; every shape; the way that f is called." in flat(found)


def segment_sums():
    def backward(g, x, ids):
        return jnp.repeat(g, jnp.bincount(ids, length=3), total_repeat_length=len(x)), None

    return with_rule(lambda x, ids: jax.ops.segment_sum(x, ids, 3), backward)


def one_hot_loss():
    return with_rule(
        lambda z, labels: -(labels * jax.nn.log_softmax(z)).sum(),
        lambda g, z, labels: (g * (jax.nn.softmax(z) - labels), None),
    )


SOUND = {
    "a permutation": (lookup(lambda g, x, p: g[jnp.argsort(p)]), randn(4), jnp.array([2, 0, 3, 1])),
    "sorted integers from 0 to 2": (segment_sums(), randn(5), jnp.array([0, 0, 1, 2, 2])),
    "one-hot rows": (one_hot_loss(), randn(2, 3), jnp.eye(3, dtype=int)[1:]),
    "offsets with a total of 6": (
        lambda x, ends: jnp.diff(jnp.cumulative_sum(jnp.sin(x), include_initial=True)[ends]),
        randn(6),
        jnp.array([0, 2, 3, 6]),
    ),
    "integers from 0 to 5": (
        lambda x, lengths: jnp.sin(x) * (jnp.arange(5) < lengths[:, None]),
        randn(3, 5),
        IDS,
    ),
}


@pytest.mark.parametrize("words", SOUND)
def test_it_stays_within_what_the_example_shows(words):
    found = jaxcheck.hunt(*SOUND[words], vary="integers")
    assert found.ok and len(found) > 4, found
    assert f" as {words}." in flat(found)


def test_an_index_that_f_would_take_out_of_bounds_is_left_out_but_the_one_before_is_not():
    def pairs(table, ids):
        return table[ids] * table[ids + 1]

    found = jaxcheck.hunt(pairs, TABLE, IDS, vary="integers")
    assert found.ok and "at which f would index out of bounds" in flat(found)
    assert jaxcheck.check(pairs, TABLE, IDS.at[0].set(5)).verdict == "wrong"
    faulty = lookup(drops_the_last_row)
    found = jaxcheck.hunt(
        lambda x, ids: faulty(x, ids + 1) * x[ids], TABLE, IDS % 4, vary="integers"
    )
    assert found.verdict == "wrong" and found.worst_args[1].max() == 4


def test_constraints_say_the_rest():
    options = {"vary": "integers", "constraints": {"ids": jnp.sort}}
    assert jaxcheck.hunt(lookup(takes_ids_as_sorted), TABLE, jnp.sort(IDS), **options).ok
    found = jaxcheck.hunt(f := lookup(sets_rows), TABLE, jnp.sort(IDS), **options)
    assert (np.diff(found.worst_args[1]) >= 0).all()
    assert pasted(found, f=f, constraints=options["constraints"]).verdict == "wrong"
    with pytest.raises(jaxcheck.UsageError, match=r"constraint on ids returned shape \(2,\)"):
        jaxcheck.hunt(f, TABLE, IDS, vary="integers", constraints={"ids": lambda x: x[1:]})


@pytest.mark.sampled(1)
@pytest.mark.parametrize("wrt", [None, "w"])
def test_missing_data_where_f_tests_for_it(wrt):
    def careless(w, x, y):
        return jnp.nansum((y - x @ w) ** 2)

    def careful(w, x, y):
        return jnp.where(jnp.isnan(y), 0, (jnp.where(jnp.isnan(y), 0, y) - x @ w) ** 2).sum()

    args = randn(2), TABLE, randn(6, seed=1)
    found = jaxcheck.hunt(careless, *args, vary="integers", wrt=wrt)
    assert found.verdict == "nonfinite" and jnp.isnan(found.worst_args[2]).sum() == 1
    assert pasted(found, careless=careless).verdict == "nonfinite"
    found = jaxcheck.hunt(careful, *args, vary="integers", wrt=wrt)
    assert found.ok and "Varied y with NaN." in found.notes


def test_no_data_goes_missing_for_a_test_that_is_not_the_users():
    found = jaxcheck.hunt(jax.nn.softplus, abs(TABLE), vary="integers", constraints={0: "positive"})
    assert "Nothing was varied." in found.notes
