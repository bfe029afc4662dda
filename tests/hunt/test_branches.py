"""Points aimed at branches, and the branches that no point took."""

import json
import pickle

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

import jaxcheck
from tests.helpers import array, distorted, flat, line_of, pasted, randn, with_rule

X, Y = array(0.3, -1.2, 0.7), array(0.5, 0.9, -0.4)


def wrong_where(test):
    """sin(x) * y, with a gradient that is doubled where `test(x, y)` holds."""

    def backward(g, x, y):
        g = g * jnp.where(test(x, y), 2, 1)
        return g * jnp.cos(x) * y, g * jnp.sin(x)

    return with_rule(lambda x, y: jnp.sin(x) * y, backward)


def nested(x, y):
    return jnp.where(abs(x - 7.3) < 0.01, jnp.where((y - 4.4) ** 2 < 1e-4, 1, 0), 0) > 0


def within_conds(x, y):
    return lax.cond(abs(x.sum() - 7.3) < 0.01, lambda: abs(y[2] - 55) < 0.1, lambda: False)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "test",
    [
        lambda x, y: ((z := 50 * jnp.cos(x) ** 2) > 41.5) & (z < 41.51),
        lambda x, y: (abs(x - 7.3) < 0.01) & (y > 13.1) & (y < 13.2),
        lambda x, y: jnp.linalg.norm(x - array(3, -4, 5.5)) < 0.01,
        lambda x, y: 4 * x + 1 == 14,
        lambda x, y: (jnp.log(x) > -20.01) & (jnp.log(x) < -20),
        pytest.param(nested, marks=pytest.mark.slow),
        pytest.param(within_conds, marks=pytest.mark.slow),
    ],
    ids=["behind a nonlinearity", "two leaves", "a ball", "an equality", "tiny", "nested", "conds"],
)
def test_a_narrow_branch_of_a_rule_is_found(test):
    f = wrong_where(test)
    found = jaxcheck.hunt(f, X, Y, points=160)
    assert found.worst.verdict == "wrong" and found.verdicts[0] == "pass"
    assert jnp.any(test(*found.worst_args))
    assert found.worst.culprits[0].kind == "rule"
    assert pasted(found, f=f).verdict == "wrong"


def in_a_window(g, x):
    return jnp.where((x > 2.71) & (x < 2.712), 0, g)


def in_a_loop():
    op = distorted(jnp.sin, in_a_window)
    return lambda x: lax.scan(lambda h, _: (1.1 * op(h) + h, None), x, length=2)[0]


def in_a_kernel():
    def kernel(x, g, out):
        out[...] = in_a_window(g[...] * jnp.cos(x[...]), x[...])

    def backward(g, x):
        block = pl.BlockSpec((2,), lambda n: (n,))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, like, grid=(2,), in_specs=[block] * 2, out_specs=block)(x, g)

    return with_rule(jnp.sin, backward)


def on_a_mesh():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    op = distorted(jnp.sin, in_a_window)
    return jax.shard_map(op, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))


@pytest.mark.parametrize("build", [in_a_loop, in_a_kernel, on_a_mesh])
def test_a_branch_is_followed_wherever_it_is(build):
    found = jaxcheck.hunt(build(), randn(4), points=60)
    assert (found.verdicts[0], found.verdict, found.unreached) == ("pass", "wrong", ())
    assert "aimed at branches" in flat(found)


@pytest.mark.sampled(1)
def test_a_patched_value_that_drops_the_slope(dtype):
    def patched(q):
        return jnp.where(q == 0.37, jnp.sin(q.dtype.type(0.37)), jnp.sin(q))

    found = jaxcheck.hunt(patched, jnp.asarray(2, dtype), points=40)
    assert found.verdict == "wrong" and found.worst_args[0] == jnp.asarray(0.37, dtype)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.where(x > 3.7, 7.4 * x - 3.7**2, x**2),
        lambda x: jnp.where(jnp.exp(x) > 41.5, x + 1, jnp.sin(x)),
        with_rule(lambda x: jnp.clip(x, -2.6, 2.6), lambda g, x: g * (x * x < 2.6**2)),
    ],
    ids=["smooth", "a jump", "a rule that tests otherwise"],
)
def test_sound_branches_are_left_alone_on_their_boundaries(f):
    found = jaxcheck.hunt(f, X, points=100)
    assert found.ok and not found.unreached, found
    assert "aimed at branches" in flat(found)


@jax.custom_jvp
def guarded(x):
    return jnp.sin(x)


def guarded_jvp(primals, tangents):
    (x,), (t,) = primals, tangents
    return guarded(x), jnp.where(jnp.cos(x) > 2, 0, t * jnp.cos(x))


def masked_bwd(g, x):
    return g * jnp.cos(x) * (jnp.sin(x) < 11)


guarded.defjvp(guarded_jvp)


@jax.jit
def branchy(x, n):
    y = guarded(x) + with_rule(jnp.sin, masked_bwd)(x)
    y = lax.cond(y[0] > 5, lambda: jnp.where(y > 0, y, 2 * y), lambda: y)
    y = jnp.maximum(y, -7)
    y = jnp.where(y > 0.9, y, 0.9 * y)
    y = y.at[n].add(1)[jnp.arange(3)] + jax.nn.relu(y) + abs(y) + jax.nn.softplus(y)
    return lax.switch(n, [jnp.sin, jnp.cos, jnp.tanh], y)


@pytest.mark.slow
def test_the_branches_that_no_point_took():
    jax.grad(lambda x: branchy(x, jnp.array(1)).sum())(X)  # JAX now keeps the rule's trace.
    found = jaxcheck.hunt(branchy, X, jnp.array(1), points=60)
    wanted = [
        (line_of(guarded_jvp, "where"), "the condition of where was never true"),
        (line_of(masked_bwd, "< 11"), "the comparison < was never false"),
        (line_of(branchy, "cond"), "the true branch of cond was never taken"),
        (line_of(branchy, "maximum"), "the first argument of maximum was always the larger"),
        (line_of(branchy, "switch"), "branch 0 of switch was never taken"),
        (line_of(branchy, "switch"), "branch 2 of switch was never taken"),
    ]
    assert found.ok
    assert [(x.file, x.line, x.explanation) for x in found.unreached] == [
        (__file__, line, f"At test_branches.py:{line}, {words}.") for line, words in wanted
    ]
    assert all(x.explanation in str(found) for x in found.unreached)
    assert "the comparison &lt; was never false" in found._repr_html_()
    assert json.loads(json.dumps(found.to_dict()))["unreached"][0]["line"] == wanted[0][0]
    assert pickle.loads(pickle.dumps(found)).unreached == found.unreached
    varied = jaxcheck.hunt(branchy, X, jnp.array(1), vary="integers")
    assert not [x for x in varied.unreached if "switch" in x.explanation]


def test_it_says_when_branches_cannot_be_followed():
    found = jaxcheck.hunt(lambda x: jnp.sin(x) if x > 0 else x, 0.3, points=4)
    assert "Branches were not aimed at or counted, since f cannot be traced." in found.notes


def test_the_compiler_is_not_blamed_where_rounding_leaves_a_faulty_branch():
    op = distorted(jnp.log1p, lambda g, x: jnp.where(x > 1.21, 0, g))
    x = jnp.float32(1.1)
    assert x * x <= 1.21 < float(x) ** 2
    report = jaxcheck.check(lambda x: op(x * x), x)
    assert "compiler" not in [culprit.kind for culprit in report.culprits]
