"""Rules that are meant to differ from the derivative, and real faults on either side of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxcheck
from tests.helpers import flat, randn, scaled, tap, verdicts, wave, with_rule

W = randn(4, 3, seed=1)


def straight_through():
    def meant(x):
        return jnp.round(8 * x) / 8

    return with_rule(meant, lambda g, x: g * (abs(x) < 0.9))


def spike():
    @jax.custom_jvp
    def meant(x):
        return (x > 0).astype(x.dtype)

    meant.defjvp(lambda xs, ts: (meant(*xs), ts[0] / (1 + xs[0] ** 2)))
    return meant


def reversal():
    @jax.custom_gradient
    def meant(x):
        return x, lambda g: -0.5 * g

    return meant


def clipping():
    def meant(x):
        return x

    return with_rule(meant, lambda g, x: g / jnp.maximum(1, 100 * jnp.linalg.norm(g)))


def quantised_matmul(dtype, most):
    def quantise(x):
        scale = abs(x).max() / most
        rounded = jnp.round(x / scale) if dtype == "int8" else x / scale
        return rounded.astype(dtype).astype(x.dtype) * scale

    def meant(x, w):
        return quantise(x) @ quantise(w)

    op = with_rule(meant, lambda g, x, w: (meant(g, w.T), meant(x.T, g)))
    return lambda x: op(x, W.astype(x.dtype))


RULES = {
    "straight through": straight_through,
    "spike": spike,
    "reversal": reversal,
    "clipping": clipping,
    "int8": lambda: quantised_matmul("int8", 127),
    "fp8": lambda: quantised_matmul("float8_e4m3fn", 448),
}


def bend(x):
    return jnp.tanh(x + 0.3)


def around(op, before=1, after=1):
    first, last = scaled(wave, before), scaled(bend, after)
    return lambda x: last(op(first(x)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", RULES)
def test_a_declared_rule_hides_no_fault_before_or_after_it(kind):
    def check(*factors):
        return jaxcheck.check(around(RULES[kind](), *factors), randn(2, 4), surrogates=["mea*"])

    report = check(1, 1)
    assert report.verdict == "pass" and "taken on trust: meant" in flat(report)
    assert [culprit.name for culprit in check(1.01, 1).culprits] == ["wave"]
    assert [culprit.name for culprit in check(1, 1.01).culprits] == ["bend"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["straight through", "reversal", "clipping", "int8"])
def test_an_undeclared_rule_is_wrong_and_the_report_says_how_to_declare_it(kind):
    report = jaxcheck.check(around(RULES[kind]()), randn(2, 4))
    assert report.verdict == "wrong" and "surrogates=['meant']" in flat(report)


def test_the_gradient_through_a_linear_rule_is_the_users_own():
    f, x = lambda x: around(straight_through())(x).sum(), randn(2, 4)
    report = jaxcheck.check(f, x, surrogates="meant")
    np.testing.assert_allclose(report.leaves[0].numeric, jax.grad(f)(x), rtol=1e-5, atol=1e-9)
    assert "stood in" not in flat(report)
    assert "stood in" in flat(jaxcheck.check(around(clipping()), x, surrogates="meant"))


@pytest.mark.parametrize("backward", [lambda g: g / 0, lambda g: jnp.sqrt(-abs(g))])
def test_nan_from_a_declared_rule_is_not_lost(backward):
    assert jaxcheck.check(tap(backward), randn(3), surrogates=["tapped"]).verdict == "nonfinite"


def scanned(op):
    return lambda x: lax.scan(lambda y, _: (op(jnp.cos(3 * y)) + y, None), x, length=3)[0]


def on_mesh(op):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    return jax.shard_map(op, mesh=mesh, in_specs=P("d"), out_specs=P("d"))


def in_a_rule(op):
    return scaled(lambda x: op(x) ** 2, 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("place", [scanned, on_mesh, jax.vmap, jax.checkpoint, in_a_rule])
def test_a_declared_rule_is_found_at_any_depth(place):
    for factor, verdict in [(1, "pass"), (1.01, "wrong")]:
        f = around(jax.jit(place(straight_through())), factor)
        assert jaxcheck.check(f, randn(2, 4), surrogates=["meant"]).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {"order": 2, "modes": ("fwd", "rev")}),
        (4, {"points": 4}),
        (4, {"widen": False}),
        (3000, {"method": "coordinates"}),
        (3000, {"method": "directions", "points": 3}),
    ],
)
def test_other_options_honour_the_declaration(size, options):
    def check(slope):
        last = jax.custom_jvp(bend)
        last.defjvps(lambda t, y, x: slope * t * (1 - y**2))
        f = lambda x: last(spike()(jnp.sin(x)) * x).sum()  # noqa: E731
        return jaxcheck.check(f, randn(size), surrogates=["meant"], **options).verdict

    assert (check(1), check(1.05)) == ("pass", "wrong")


@pytest.mark.slow
def test_other_entry_points_honour_it():
    f, x, meant = around(straight_through()), randn(4), {"surrogates": ["meant"]}
    assert jaxcheck.sweep(f, randn(5, 4), **meant).ok and jaxcheck.check_jacobian(f, x, **meant).ok
    assert not jaxcheck.sweep(around(straight_through(), 1.01), randn(5, 4), **meant).ok
    assert list(jaxcheck.check_rules(f, x, **meant)) == ["wave", "bend"]


def test_stop_gradient_is_still_told_apart():
    op = straight_through()
    f = lambda x, y: op(x) * jnp.sin(x) + lax.stop_gradient(y) * y  # noqa: E731
    report = jaxcheck.check(f, randn(3), randn(3), surrogates=["meant"])
    assert verdicts(report) == {"x": "pass", "y": "stopped"}


def masking(x):
    is_kept = x > 0
    return tap(lambda g: g * is_kept)(x)


def test_masks_of_minus_infinity_pass_through():
    op, mask = reversal(), jnp.array([0, -jnp.inf, 0])
    assert jaxcheck.check(lambda x: jax.nn.softmax(op(x + mask)), randn(3), surrogates="meant").ok


@pytest.mark.parametrize(
    ("f", "options", "words"),
    [
        (around(reversal()), {"surrogates": ["ment"]}, "are 'bend', 'meant', 'wave'"),
        (jnp.sin, {"surrogates": ["meant"]}, "f has none"),
        (masking, {"surrogates": ["tapped"]}, "closes over an array"),
        (jnp.sin, {"surrogates": [jnp.sin]}, "names of functions"),
        (lambda x: x if x[0] > 0 else -x, {"surrogates": ["meant"]}, "cannot be traced"),
        (clipping(), {"surrogates": ["meant"], "grad": jnp.ones_like}, "derivative of your own"),
    ],
)
def test_a_declaration_that_cannot_be_honoured_is_refused(f, options, words):
    with pytest.raises(jaxcheck.UsageError, match=words):
        jaxcheck.check(f, randn(3), **options)
