"""Along a move that keeps a tie, f is smooth and the gradient must match."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxcheck
from jaxcheck._render import text
from tests.helpers import array, flat, randn, treat_as_large, verdicts, with_rule

SHARES = pytest.mark.parametrize(
    ("share", "verdict"),
    [
        (lambda tied: tied / tied.sum(-1, keepdims=True), "nonsmooth"),
        (lambda tied: tied * (tied.cumsum(-1) == 1), "nonsmooth"),
        (lambda tied: tied, "wrong"),
        (lambda tied: tied * (tied.sum(-1, keepdims=True) == 1), "wrong"),
    ],
    ids=["equal shares", "the first", "all to each", "none to any"],
)


def greatest(share):
    return with_rule(
        lambda x: x.max(-1), lambda g, x: g[..., None] * share(x == x.max(-1, keepdims=True))
    )


@pytest.mark.sampled(2)
@SHARES
def test_the_shares_of_a_tie_add_up(share, verdict):
    x = array([0.7, 0.7, 0.7, 0.1], [0.4, 0.2, 0.9, 0.3])
    report = jaxcheck.check(greatest(share), x)
    assert report.verdict == verdict, report
    assert report.ok or ("keeps a tie" in flat(report) and report.culprits[0].kind == "rule")
    assert report.ok or float(text.cells(report.leaves[0])[3]) > 0.01
    assert jaxcheck.sweep(greatest(share), x).verdicts == (verdict, "pass")


@pytest.mark.sampled(2)
@SHARES
def test_the_shares_of_a_tie_that_rounding_makes_add_up_too(share, verdict):
    report = jaxcheck.check(lambda x: greatest(share)(x + 1e4), jnp.bfloat16([-0.83, -1.7]))
    assert report.ok == (verdict != "wrong"), report
    assert report.ok or "keeps a tie" in flat(report), report


def pooled(share, width, seed=0, **options):
    """Rounding to bfloat16 ties the largest activations in some of 64 rows."""
    x = randn(64, width, seed=seed, dtype="bfloat16")
    w = randn(width, 32, seed=seed + 100, scale=width**-0.5, dtype="bfloat16")
    op = greatest(share)
    return jaxcheck.check(lambda w: jnp.sin(op(x @ w + 16).astype("f4")).sum(), w, **options)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("width", [4, 300])
@SHARES
def test_so_do_those_of_activations_that_no_move_of_the_weights_keeps_tied(share, verdict, width):
    report = pooled(lambda tied: share(tied).astype("bfloat16"), width)
    assert report.verdict == ("wrong" if verdict == "wrong" else "pass"), report
    assert report.ok or "keeps a tie" in report.culprits[0].explanation


@pytest.mark.slow
def test_they_do_with_differences_in_float32():
    assert pooled(lambda tied: tied, 4, 1, widen="float32").verdict == "wrong"
    assert pooled(lambda tied: tied * (tied.cumsum(-1) == 1), 4, 1, widen="float32")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("seed", [24, 152, 168])
def test_several_such_ties_in_one_weight_may_each_go_to_the_first(seed):
    assert pooled(lambda tied: tied * (tied.cumsum(-1) == 1), 4, seed)


@pytest.mark.sampled(2)
@SHARES
def test_a_tie_that_rounding_keeps_over_short_moves(x64, share, verdict):
    x = array(0.31, 0.31, dtype="float64")
    assert jaxcheck.check(lambda x: greatest(share)(x + 1e9) - 1e9, x).verdict == verdict


@pytest.mark.parametrize(("below", "verdict"), [(1, "nonsmooth"), (0, "wrong")])
def test_a_fault_on_the_side_that_a_maximum_hides(below, verdict):
    op = with_rule(jnp.sin, lambda g, x: g * jnp.cos(x) * jnp.where(x > 0, 1, below))
    assert jaxcheck.check(lambda x: op(x).max(), jnp.zeros(8)).verdict == verdict


@pytest.mark.sampled(1)
@SHARES
def test_a_tie_between_leaves_of_other_values(share, verdict):
    def f(a, b, c):
        return greatest(share)(jnp.stack([2 * a, b + 1])) + c**2

    report = jaxcheck.check(f, 0.75, 0.5, 3.0)
    assert verdicts(report) == {"a": verdict, "b": verdict, "c": "pass"}


@pytest.mark.sampled(2)
@SHARES
def test_many_ties_in_a_large_leaf(share, verdict):
    x = randn(2500, 2).at[:300].set(0.5)
    assert jaxcheck.check(lambda x: greatest(share)(x).sum(), x).verdict == verdict


def test_a_relu_layer_with_zero_weights_has_a_valid_gradient():
    x, head = randn(6, 3), randn(40, seed=1)
    report = jaxcheck.check(lambda w: (jax.nn.relu(x @ w) @ head).sum(), jnp.zeros((3, 40)))
    assert report.verdict == "nonsmooth", report


@pytest.mark.sampled(1)
@SHARES
def test_a_faint_tie_beside_a_steep_leaf(share, verdict):
    def f(a, b):
        return jnp.sin(a).sum(), 1e-10 * greatest(share)(b)

    report = jaxcheck.check(f, array(0.3, 0.2), array(-0.4, 0.2, 0.2))
    assert verdicts(report) == {"a": "pass", "b": verdict}


@pytest.mark.sampled(1)
@SHARES
def test_a_tie_on_top_of_another_kink(share, verdict):
    assert jaxcheck.check(lambda x: greatest(share)(jnp.abs(x)), jnp.zeros(2)).verdict == verdict


@pytest.mark.parametrize(
    ("larger", "verdict"),
    [(jnp.maximum, "nonsmooth"), (lambda a, b: jnp.where(a > b, a, b), "inconclusive")],
    ids=["a mixture", "each prefers its neighbour"],
)
def test_a_gradient_outside_the_hull_of_its_pieces_does_not_pass(larger, verdict):
    def f(x):
        return larger(x, jnp.roll(x, 1)) @ jnp.array([1, -2, 0.5])

    x = jnp.full(3, 0.55)
    four = jaxcheck.check(lambda x: larger(x, jnp.roll(x, 1)) @ array(2, 1, -3, -1), jnp.ones(4))
    assert four.verdict == verdict, four
    assert four.ok or re.search(r"is [1-9][\d.]+% from every mixture", flat(four)), four
    assert jaxcheck.check(f, x).verdict == verdict
    assert jaxcheck.check(lambda x, w: 1e-5 * f(x) + jnp.sin(w), x, 0.3).verdict == verdict
    assert jaxcheck.sweep(f, jnp.stack([x, x.at[0].set(1).at[1].set(2)])).verdicts == (
        verdict,
        "pass",
    )


@pytest.mark.parametrize(("factor", "is_ok"), [(1, True), (1e-10, False)])
def test_a_tie_does_not_excuse_a_gradient_that_underflows(factor, is_ok):
    first = with_rule(lambda x: x.max(), lambda g, x: g * (jnp.arange(3) == x.argmax()))
    report = jaxcheck.check(
        lambda x: factor * first(jnp.cos(x.astype("float16")).astype(x.dtype)), jnp.full(3, 1.9)
    )
    assert report.ok == is_ok, report


@pytest.mark.parametrize(("count", "is_wrong"), [(4, False), (1, True)])
def test_a_tie_of_tiny_elements_under_a_large_offset(count, is_wrong):
    op = with_rule(lambda x: x.max(), lambda g, x: g * (x == x.max()) / count)
    report = jaxcheck.check(lambda x: op(x) + 1e8, jnp.full(4, -2e-5))
    assert (report.verdict == "wrong") == is_wrong, report


@pytest.mark.parametrize(("is_shared", "is_ok"), [(True, True), (False, False)])
def test_inputs_a_rounding_apart_excuse_no_sum_at_the_tie_that_a_cast_makes(is_shared, is_ok):
    def backward(g, x):
        is_top = x == x.max()
        return g * is_top / (is_top.sum().astype(x.dtype) if is_shared else 1)

    def f(x):
        return with_rule(lambda y: y.max(), backward)(jnp.sin(x.astype("bfloat16")).astype(x.dtype))

    assert jaxcheck.check(f, array(0.1, 1.0000001, 1)).ok == is_ok


@pytest.mark.parametrize(
    ("minus_one", "is_ok"), [(jnp.expm1, True), (lambda x: jnp.exp(x) - 1, False)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_short_steps_that_rounding_absorbs_do_not_clear_a_tie(minus_one, is_ok, sign):
    def f(x):
        return (minus_one(x / 1e6) ** 2).max()

    report = jaxcheck.check(f, sign * array(0.83, 0.23, 0.83, dtype="bfloat16"))
    assert report.ok == is_ok, report


def test_a_maximum_that_is_spelled_with_where_opens_no_window():
    def f(x):
        y = jnp.exp(x)
        before = jnp.roll(y, 1)
        return jnp.where(y > before, y, before) @ array(0.77, -0.96, -1.4, -1.5)

    assert jaxcheck.check(f, array(-0.83, -0.83, 1.9, -0.83)).verdict == "nonsmooth"


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["inline", "returned"])
def test_a_comparison_that_also_chooses_something_else_still_may(wrap):
    def floor(size, least):
        is_far = size > least
        return jnp.where(is_far, size, least), is_far

    def f(x):
        safe, is_far = wrap(floor)(abs(x), jnp.full_like(x, 1e-6))
        return jnp.where(is_far, x * jnp.sin(safe) / safe, 0)

    assert jaxcheck.check(f, array(0, 0.5)).verdict == "wrong"


# Each has a move that looks generic and keeps the tie.
TIED_OPERANDS = {
    "two scalars": (lambda op, a, b: op(a, b), (0.3, 0.3)),
    "two leaves": (lambda op, a, b: op(a, b), (randn(3), randn(3))),
    "two large leaves": (lambda op, a, b: op(a, b), (randn(9000), randn(9000))),
    "neighbours": (lambda op, x: op(x[2:] + x[:-2], 2 * x[1:-1]), (jnp.ones(3),)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("share", "verdict"), [(0.5, "nonsmooth"), (1, "wrong"), (0, "wrong")])
@pytest.mark.parametrize("case", TIED_OPERANDS)
def test_the_gradient_on_a_tie_does_not_count_among_those_around_it(case, share, verdict):
    def backward(g, a, b):
        return tuple(g * jnp.where(a == b, share, x) for x in (a > b, b > a))

    f, args = TIED_OPERANDS[case]
    op = with_rule(lambda a, b: jnp.maximum(a, b), backward)
    assert jaxcheck.check(lambda *x: f(op, *x), *args).verdict == verdict


def twin_layers(op, a, b):
    return jnp.tanh(op(randn(64, 80) @ a, 2 * randn(64, 80) @ b)).mean()


TIES_OF_UNEQUALS = {
    "opposites": (lambda op, a, b: op(-a, b), (randn(9000), -randn(9000))),
    "layers": (twin_layers, (randn(80, 80, seed=1) / 8, randn(80, 80, seed=1) / 16)),
    "beside a large leaf": (
        lambda op, a, b, c: op(2 * a, b).sum() + jnp.sin(c).sum(),
        (randn(4), 2 * randn(4), randn(9000)),
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("second", "verdict"), [(0, "nonsmooth"), (0.5, "wrong"), (1, "wrong")])
@pytest.mark.parametrize("case", TIES_OF_UNEQUALS)
def test_a_tie_of_unequal_coordinates_is_kept_in_a_function_of_any_size(case, second, verdict):
    def backward(g, a, b):
        return g * (a >= b), g * jnp.where(a == b, second, b > a)

    f, args = TIES_OF_UNEQUALS[case]
    op = with_rule(lambda a, b: jnp.maximum(a, b), backward)
    assert jaxcheck.check(lambda *x: f(op, *x), *args).verdict == verdict


def test_two_relus_that_make_the_identity_lose_its_slope_between_two_leaves():
    def f(a, b):
        return jax.nn.relu(a - b) - jax.nn.relu(b - a)

    assert jaxcheck.check(f, array(0.1, 0.2), array(0.3, 0.2)).verdict == "wrong"


ORDER_STATISTICS = {
    "residuals": (lambda x: jnp.median(x - array(1, 2, 3)), array(1, 2, 3)),
    "many": (jnp.median, jnp.ones(41)),
    "quantile": (lambda x: jnp.quantile(x, 0.3), jnp.zeros(100)),
    "runner-up": (lambda w: jax.lax.top_k(w @ randn(10), 2)[0][1], jnp.zeros((9, 10))),
    "large": (lambda w: jnp.median(w @ randn(10)), jnp.zeros((901, 10))),
    "leaves": (lambda xs: jnp.median(jnp.stack(xs)), (1.0, 1.0, 1.0)),
    "long leaves": (lambda xs: jnp.median(jnp.concatenate(xs)), (jnp.ones(20), jnp.ones(21))),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", ORDER_STATISTICS)
def test_a_tie_that_no_single_coordinate_shows(case):
    f, x = ORDER_STATISTICS[case]
    assert jaxcheck.check(f, x).verdict == "nonsmooth"


@pytest.mark.sampled(3)
@pytest.mark.parametrize("factor", [0, 0.9, 2])
@pytest.mark.parametrize("case", ORDER_STATISTICS)
def test_such_a_tie_excuses_no_rule_that_is_wrong_only_there(case, factor):
    f, x = ORDER_STATISTICS[case]

    def backward(g, y):
        is_at_tie = (ravel_pytree(y)[0] == ravel_pytree(x)[0]).all()
        return jax.vjp(f, y)[1](jnp.where(is_at_tie, factor * g, g))

    assert not jaxcheck.check(with_rule(lambda y: f(y), backward), x)


BESIDE_A_MEDIAN = {
    "nothing": lambda x: 0,
    "curvature": lambda x: ((x - 1) ** 3).sum(),
    "a large value": lambda x: 1e4 + jnp.cos(x - 1).sum(),
    "a steep term": lambda x: 100 * jnp.sin(x).sum(),
    "a kink nearby": lambda x: jax.nn.relu(x - 1.0005).sum(),
}


def lost(f):
    return with_rule(lambda x: f(x), lambda g, x: jax.tree.map(jnp.zeros_like, x))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("term", BESIDE_A_MEDIAN)
def test_a_rule_that_is_zero_everywhere_is_wrong_at_a_tied_median(term):
    report = jaxcheck.check(lambda x: lost(jnp.median)(x) + BESIDE_A_MEDIAN[term](x), jnp.ones(5))
    assert report.verdict == "wrong" and report.culprits[0].kind == "rule", report


def test_it_does_not_pass_in_the_tiny_leaves_of_a_large_model(monkeypatch):
    def beside_weights(median):
        return lambda xs, w: median(jnp.stack(xs)) + jnp.sin(w).sum()

    treat_as_large(monkeypatch, 16)
    assert not jaxcheck.check(beside_weights(lost(jnp.median)), (1.0, 1.0, 1.0), randn(20, 30))
    sound = with_rule(lambda x: jnp.median(x), lambda g, x: g * jax.grad(jnp.median)(x))
    assert jaxcheck.check(beside_weights(sound), (1.0, 2.0, 3.0), randn(20, 30))


def test_it_is_so_across_leaves_and_in_a_sweep_and_spares_other_leaves():
    def f(xs, y):
        return lost(jnp.median)(jnp.stack(xs)) + jnp.sin(y)

    report = jaxcheck.check(f, (1.0, 1.0, 1.0), 0.3)
    assert report.verdict == "wrong" and report.leaves[-1].verdict == "pass"
    assert jaxcheck.sweep(lost(jnp.median), jnp.ones((2, 3))).verdicts == ("wrong",) * 2


@pytest.mark.parametrize(("median", "is_ok"), [(jnp.median, True), (lost(jnp.median), False)])
def test_a_steeper_leaf_hides_no_tied_median(median, is_ok):
    def f(x, w):
        return 1e-5 * (median(x) + jnp.sin(x).sum()) + jnp.sin(w)

    report = jaxcheck.check(f, jnp.ones(5), 0.3)
    assert report.ok == is_ok and report.leaves[1].verdict == "pass", report


def test_a_stopped_median_is_stopped_at_a_tie():
    def f(x):
        return jax.lax.stop_gradient(jnp.median(x)) + jnp.sin(x).sum()

    assert jaxcheck.check(f, jnp.ones(5)).verdict == "stopped"
    assert jaxcheck.check(f, jnp.ones(5), stop_gradient="freeze")


@pytest.mark.slow
def test_it_is_stopped_among_many_coordinates_too():
    def f(x):
        return jax.lax.stop_gradient(jnp.median(x)) + jnp.sin(x).mean()

    assert jaxcheck.check(f, jnp.ones(9001)).verdict == "stopped"


def test_a_rule_that_jumps_everywhere_is_not_taken_for_a_tie():
    op = with_rule(lambda x: jnp.maximum(x, 0), lambda g, x: g * (jnp.sin(3e7 * x) > 0.8))
    assert jaxcheck.check(op, 0.7).verdict == "wrong"


def test_a_sound_rule_at_a_tied_median_is_not_accused_beside_it():
    op = with_rule(lambda x: jnp.median(x), lambda g, x: g * jax.grad(jnp.median)(x))
    assert jaxcheck.check(op, jnp.ones(5)).verdict != "wrong"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("x", [1e4, -1e10])
@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_smooth_bend_far_from_zero_is_no_hidden_tie(factor, x):
    op = with_rule(
        lambda x: jax.nn.softmax(x), lambda g, x: jax.vjp(jax.nn.softmax, x)[1](factor * g)
    )
    assert jaxcheck.check(op, jnp.full(3, x)).ok == (factor == 1)


@pytest.mark.parametrize(("second", "verdict"), [(0, "nonsmooth"), (0.1, "inconclusive")])
def test_a_chain_of_ties_does_not_hide_a_rule_that_fails_at_each(second, verdict):
    op = with_rule(
        lambda a, b: jnp.maximum(a, b),
        lambda g, a, b: (g * (a >= b), g * jnp.where(a == b, second, b > a)),
    )
    report = jaxcheck.check(lambda x: op(x[1:] - 1, x[:-1]), jnp.arange(100.0))
    assert report.verdict == verdict, report
    assert report.ok or "keeps a tie" in report.culprits[0].explanation


@pytest.mark.sampled(3)
@pytest.mark.parametrize("route", ["a fused rule", "grad"])
@SHARES
def test_ties_that_rounding_makes_out_of_sight_must_be_shared_as_usual(share, verdict, route):
    x, w = randn(64, 4, dtype="bfloat16"), randn(4, 32, seed=100, scale=0.5, dtype="bfloat16")
    op = greatest(lambda tied: share(tied).astype("bfloat16"))

    def plain(w):
        return (x @ w + 8).max(-1)

    def loss(layer):
        return lambda w: jnp.sin(layer(w).astype("f4")).sum()

    fused = with_rule(plain, lambda g, w: jax.vjp(lambda w: op(x @ w + 8), w)[1](g))
    options = {"grad": jax.grad(loss(fused))} if route == "grad" else {}
    report = jaxcheck.check(loss(plain if options else fused), w, **options)
    assert report.ok == (verdict != "wrong"), report


def test_rules_whose_ties_are_in_sight_may_each_share_them_in_their_own_way():
    x, w = randn(64, 4, dtype="bfloat16"), randn(4, 32, seed=100, scale=0.5, dtype="bfloat16")
    first = greatest(lambda tied: tied * (tied.cumsum(-1) == 1))
    assert jaxcheck.check(lambda w: first(x @ w + 64) + (64 - x @ w).max(-1), w)


def test_a_fault_along_a_tie_beside_the_point_is_told_as_such():
    op = greatest(lambda tied: tied)
    report = jaxcheck.check(lambda x: op(jnp.clip(x, -0.4, 0.3)), array(-0.4, -1.1, -0.4))
    assert "the slope is 1 where the gradient gives 2. The point is on a kink" in flat(report)


SHUFFLE = np.random.default_rng(0).permutation(101)
SHUFFLED = {
    "a median": (lambda x: jnp.median(x[SHUFFLE]), jnp.ones(101)),
    "of residuals": (lambda w: jnp.median(randn(101, 30) @ w), jnp.zeros(30)),
    "by argmax": (lambda x: (y := x[SHUFFLE])[y.at[y.argmax()].set(0).argmax()], jnp.ones(101)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("case", "verdict", "words"),
    [
        ("a median", "inconclusive", "breaks the tie"),
        ("of residuals", "inconclusive", "every mixture of those found"),
        ("by argmax", "nonsmooth", "lies among the gradients around it"),
    ],
)
def test_one_of_many_orders_is_not_accused_and_is_ok_only_if_it_is_met(case, verdict, words):
    f, x = SHUFFLED[case]
    report = jaxcheck.check(f, x)
    assert report.verdict == verdict and words in flat(report), report
    op = with_rule(
        lambda y: f(y), lambda g, y: jax.grad(f)(y) * g * jnp.where((y == x).all(), 2, 1)
    )
    # Twice one row of the residuals lies within the range of the others, in each element.
    assert jaxcheck.check(op, x).verdict == (verdict if case == "of residuals" else "wrong")


@pytest.mark.parametrize(
    ("share", "verdict"),
    [
        (lambda tied: tied / tied.sum(), "nonsmooth"),
        (lambda tied: tied * (tied.cumsum() == 1), "nonsmooth"),
        (lambda tied: 3 * tied / tied.sum(), "inconclusive"),
    ],
    ids=["evenly", "first", "thrice"],
)
def test_a_fused_rule_at_a_tie_of_too_many_pieces_to_find(share, verdict):
    rows = randn(31, 30)

    def backward(g, w):
        tied = rows @ w == (rows @ w).max()
        return g * jnp.where(tied.sum() > 1, share(1.0 * tied), tied) @ rows

    report = jaxcheck.check(with_rule(lambda w: (rows @ w).max(), backward), jnp.zeros(30))
    assert report.verdict == verdict, report


def test_an_approximate_rank_is_a_rank():
    report = jaxcheck.check(lambda x: jax.lax.approx_min_k(x[SHUFFLE], 3)[0], jnp.ones(101))
    assert report.verdict in ("nonsmooth", "inconclusive"), report


def test_an_order_that_cannot_occur_is_wrong_if_f_is_smooth():
    assert jaxcheck.check(lambda x: jnp.median(jnp.stack([0 * x, x, -x])), 0.0).verdict == "wrong"


@pytest.mark.parametrize("width", [1e-7, 1e-5])
@pytest.mark.parametrize(("inside", "verdict"), [(0, "nonsmooth"), (0.5, "wrong")])
def test_a_rules_dead_zone_is_no_tie_because_a_kink_lies_beside_it(inside, verdict, width):
    op = with_rule(
        lambda x: x - jnp.clip(x, -width, width),
        lambda g, x: g * jnp.where(abs(x) > width, 1, inside),
    )
    report = jaxcheck.check(lambda x: op(x[:2]).sum() + abs(x[2:]).sum(), array(0, 1, 0, 3))
    assert report.verdict == verdict, report


def middle(z):
    low, high = jnp.minimum(z[0], z[1]), jnp.maximum(z[0], z[1])
    return jnp.maximum(low, jnp.minimum(high, z[2]))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("factors", [(1, -2, 0.5), (1, 5, 1), (1, 100, -1)], ids=str)
@pytest.mark.parametrize("choose", [middle, lambda z: jnp.median(z)], ids=["min and max", "sort"])
@pytest.mark.parametrize(("share", "verdict"), [(1, "nonsmooth"), (1.3, "wrong")])
def test_a_tie_of_operands_with_unlike_factors(share, verdict, choose, factors):
    def backward(g, z):
        is_tied = jnp.ptp(z) == 0
        return g * jnp.where(is_tied, share, 1) * jax.grad(choose)(z)

    op = with_rule(choose, backward)
    report = jaxcheck.check(lambda x: op(array(*factors) * (x - 0.5)), jnp.full(3, 0.5))
    assert report.verdict == verdict, report


def pythagoras(x):
    return jnp.sin(x) ** 2 + jnp.cos(x) ** 2 - 1


@pytest.mark.parametrize(
    "identity",
    [pythagoras, lambda x: jax.nn.logsumexp(jax.nn.log_softmax(x), -1)],
    ids=["sine", "log_softmax"],
)
def test_terms_that_cancel_to_a_rounding_make_no_kink(identity):
    # Which points round so as to look like a jump depends on the compiler.
    for seed in range(8):
        x = np.random.RandomState(seed).randn(20, 3).astype(np.float32)
        assert jaxcheck.check(identity, x).verdict == "pass", seed


def test_such_terms_hide_no_jump_that_is_above_their_rounding():
    report = jaxcheck.check(lambda x: pythagoras(x) + 1e-13 * (x > 0.5), array(0.5, 0.3, 0.9))
    assert report.verdict == "nonsmooth", report


@SHARES
def test_such_terms_hide_no_fault_at_a_tie(share, verdict):
    def f(x):
        return 1e-6 * greatest(share)(x) + jax.nn.logsumexp(jax.nn.log_softmax(x))

    assert jaxcheck.check(f, np.array([0.7, 0.7, -0.4])).verdict == verdict
