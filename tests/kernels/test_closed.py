"""Half-precision kernels whose inside cannot be read. NumPy in a callback stands in for one."""

import functools
import re
import shutil
import subprocess
from ctypes import cdll
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcheck
from tests.helpers import flat


def normal(*shape, seed=0, scale=1.0, dtype="bfloat16"):
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape), dtype)


def on_host(function, likes, *args):
    def run(*arrays):
        results = function(*(np.asarray(x, "float32") for x in arrays))
        return [y.astype(like.dtype) for y, like in zip(results, likes, strict=True)]

    return jax.pure_callback(run, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in likes], *args)


def closed(forward, backward):
    @jax.custom_vjp
    def fused(*args):
        return on_host(lambda *x: [forward(*x)], args[:1], *args)[0]

    fused.defvjp(
        lambda *args: (fused(*args), args), lambda args, g: tuple(on_host(backward, args, g, *args))
    )
    return fused


def norm(spoil=lambda d: d, projection=1):
    def size(x):
        return np.sqrt((x * x).mean(-1, keepdims=True))

    def backward(g, x):
        y = x / size(x)
        return [spoil((g - projection * y * (g * y).mean(-1, keepdims=True)) / size(x))]

    return closed(lambda x: x / size(x), backward)


def off_by(factor):
    @jax.custom_vjp
    def planted(x):
        return x

    planted.defvjp(lambda x: (x, None), lambda _, g: ((factor * g.astype("f4")).astype(g.dtype),))
    return planted


def in_rows(rows, factor):
    return lambda d: d * np.where(np.isin(np.arange(len(d)), rows), factor, 1)[:, None]


X, WEIGHTS = normal(128, 32), normal(2, 32, 32, seed=1, scale=0.2)


def network(kernel, x=X):
    def layer(h, w):
        return h + jnp.tanh(kernel(h @ w)), None

    return lambda w: jnp.mean(jax.lax.scan(jax.checkpoint(layer), x, w)[0].astype("f4") ** 2)


@pytest.mark.slow
def test_a_sound_kernel_in_a_loop_passes_and_the_note_gives_what_would_have_shown():
    report = jaxcheck.check(network(norm()), WEIGHTS)
    assert report.verdict == "pass"
    along, across = map(float, re.findall(r"([\d.]+)%", report.notes[0]))
    assert along < 1 and across < 5
    assert report.leaves[0].resolution == pytest.approx(across / 100, abs=1e-3)


def test_a_kernel_that_gets_no_cotangent_is_not_said_to_be_right():
    kernel = norm(lambda d: 2 * d)
    report = jaxcheck.check(lambda x, w: kernel(x) @ w, X[:16], 0 * WEIGHTS[0])
    assert report.ok and "would show" not in " ".join(report.notes)
    assert "check_rules" in " ".join(report.notes), report


@pytest.mark.slow
def test_a_factor_of_one_percent_is_measured():
    (culprit,) = jaxcheck.check(norm(lambda d: 0.99 * d), X).culprits
    assert culprit.name == "fused"
    assert "is 0.990 ± 0.00" in culprit.explanation


@pytest.mark.slow
def test_a_missing_term_at_right_angles_to_the_gradient_is_found():
    # It is 1 / sqrt(256) of the gradient, and changes the slope along that by only 0.4%.
    assert jaxcheck.check(norm(projection=0), normal(32, 256)).verdict == "wrong"


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("rows", "factor", "words"),
    [
        (range(120, 128), 0, "is zero in rows 120 to 127, the last 8"),
        (range(32, 48), 1.3, "is off in rows 32 to 47, and fits elsewhere"),
        ([127], 1.1, "is off in row 127, the last"),
    ],
)
def test_a_fault_is_located(rows, factor, words):
    (culprit,) = jaxcheck.check(norm(in_rows(rows, factor)), X).culprits
    assert words in culprit.explanation


@pytest.mark.slow
def test_faults_on_both_sides_of_a_kernel_are_judged_far_below_its_rounding():
    kernel, before, after = norm(), off_by(1.0001), off_by(0.9999)
    report = jaxcheck.check(
        lambda a, b, c: kernel(before(a)) + after(kernel(b)) + kernel(c), *[X[:16]] * 3
    )
    assert [leaf.verdict for leaf in report.leaves] == ["wrong", "wrong", "pass"]
    assert "1.00010 times" in report.leaves[0].explanation
    assert report.culprits[0].name == "planted"
    assert report.leaves[0].resolution < 1e-4 < report.leaves[2].resolution
    assert "through a linear map" in report.notes[-1]


@pytest.mark.slow
def test_a_rule_before_a_kernel_is_not_blamed_where_the_kernel_gives_it_no_cotangent():
    mask = np.arange(32) < 16
    kernel = closed(lambda x: np.tanh(x) * mask, lambda g, x: [g * mask / np.cosh(x) ** 2])
    for wrong_in, verdict in [(~mask, "pass"), (mask, "wrong")]:
        rule = off_by(jnp.where(wrong_in, 2.0, 1.0))
        assert jaxcheck.check(lambda x, rule=rule: kernel(rule(x)), X[:16]).verdict == verdict


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.5, "wrong")])
def test_rounding_in_a_few_terms_of_the_gradient_is_no_fault(factor, verdict):
    # The last row is a small difference of terms that the rule rounds, as attention's does.
    levels = np.where(np.arange(16) == 15, 12.0, 0.0)[:, None]

    def backward(g, x, w):
        rounded = (levels * w + np.cos(x)).astype(jnp.bfloat16).astype("f4")
        return [in_rows([15], factor)(g * (rounded - levels * w)), g]

    kernel = closed(lambda x, w: np.sin(x) + w, backward)
    assert jaxcheck.check(kernel, normal(16, 8), normal(16, 8, seed=1)).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.3, "wrong")])
def test_outputs_that_seldom_move_jump_by_a_whole_rounding(factor, verdict):
    # A step in the last column moves each other output of its row by far less than a rounding.
    kernel = norm(lambda d: in_rows([1023], factor)(d.T).T)
    assert jaxcheck.check(kernel, normal(8, 1024, seed=1, dtype="float16")).verdict == verdict


@pytest.mark.slow
def test_a_term_that_rounding_absorbs_in_the_kernel_is_not_called_wrong():
    def backward(g, x, w):
        return [g + g @ w.T, x.T @ g]

    kernel, tiny = closed(lambda x, w: x + x @ w, backward), WEIGHTS[0] * 1e-4
    assert jaxcheck.check(functools.partial(kernel, X), tiny).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "wrong")])
def test_one_heavily_weighted_output_may_absorb_the_move_of_a_tiny_element(factor, verdict):
    def backward(g, x):
        slopes = (x > 0) * np.cumsum(g[..., ::-1], -1)[..., ::-1]
        return [slopes * np.where(np.arange(8) == 7, factor, 1)]

    kernel = closed(lambda x: np.cumsum(np.maximum(x, 0), -1), backward)
    weights, x = normal(2, 16, 8, seed=100, dtype="f4") ** 3, normal(2, 16, 8, seed=10)
    assert jaxcheck.check(lambda x: (kernel(x) * weights).sum(), x).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (-1, "wrong")])
def test_the_jumps_of_a_gate_are_no_slope_that_its_rule_lacks(factor, verdict):
    kernel = closed(lambda x: x * (x > 0.5), lambda g, x: [factor * g * (x > 0.5)])
    report = jaxcheck.check(kernel, X[:, :4])
    assert report.verdict == verdict
    assert ("outputs jump" in report.leaves[0].explanation) == (factor == 1)


def elementwise(function, slope):
    return closed(function, lambda g, x: [g * slope(x)])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("leak", "claimed", "verdict", "words"),
    [
        (0.01, 0, "wrong", "is zero in {} elements, although the outputs change"),
        (0.01, 0.01, "pass", ""),
        (0.005, -0.005, "wrong", "is off by 200% in {} elements"),
        (0, 0.01, "wrong", "is off by 100% in {} elements"),
        (0, 0, "pass", ""),
        (0.001, 0, "inconclusive", "rounding in bfloat16 could be the cause"),
        (1e-5, 0, "inconclusive", "is zero in {} elements"),
    ],
)
def test_the_faint_side_of_a_leaky_relu_is_judged_on_its_own_scale(leak, claimed, verdict, words):
    kernel = elementwise(lambda x: np.maximum(x, leak * x), lambda x: np.where(x > 0, 1, claimed))
    report = jaxcheck.check(kernel, X[:16])
    assert report.verdict == verdict
    assert words.format((X[:16] < 0).sum()) in flat(report)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("offset", "leak", "dtype"),
    [(1, 0.01, "bfloat16"), (1, 0.003, "bfloat16"), (0, 2e-5, "float16")],
)
def test_a_leak_that_is_rounded_away_near_the_point_does_not_pass_for_zero(offset, leak, dtype):
    def verdict(claimed):
        kernel = elementwise(
            lambda x: offset + np.maximum(x, leak * x), lambda x: np.where(x > 0, 1, claimed)
        )
        return jaxcheck.check(kernel, X[:16].astype(dtype)).verdict

    assert (verdict(0), verdict(leak)) == ("inconclusive", "pass")


@pytest.mark.slow
def test_a_ramp_that_a_very_long_step_crosses_is_no_slope_of_the_zeros():
    kernel = elementwise(
        lambda x: np.minimum(x, 0) + np.clip(x - 4, 0, 1),
        lambda x: 1.0 * ((x < 0) | (abs(x - 4.5) < 0.5)),
    )
    assert jaxcheck.check(kernel, jnp.array([-3, -2, -1, 0.5, 1, 2] * 20, "bfloat16")).ok


@pytest.mark.slow
def test_a_kernel_may_refuse_such_a_step():
    def relu(x):
        if abs(x).max() > 20:
            raise ValueError("out of range")
        return np.maximum(x, 0)

    assert jaxcheck.check(elementwise(relu, lambda x: x > 0), X[:16]).verdict == "pass"


@pytest.mark.slow
def test_zeros_whose_terms_only_happen_to_cancel_are_not_sent_far_out():
    kernel = closed(lambda x: np.cumsum(x, -1), lambda g, x: [np.cumsum(g[:, ::-1], -1)[:, ::-1]])
    signs = jnp.array([1.0, -1.0] * 4)
    assert jaxcheck.check(lambda x: (kernel(x) * signs).sum(), X[:, :8]).verdict == "pass"


@pytest.mark.slow
def test_a_skipped_row_that_the_whole_drowns_is_located():
    (culprit,) = jaxcheck.check(norm(in_rows([1000], 0)), normal(8192, 8)).culprits
    assert "is zero in 8 elements of row 1000" in culprit.explanation


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("rows", "factor", "words"),
    [(range(128, 144), 1.3, "512 elements of rows 128 to 143"), ([0], 1.15, "of row 0")],
)
def test_so_is_a_wrong_tile_or_row(rows, factor, words):
    (culprit,) = jaxcheck.check(norm(in_rows(rows, factor)), normal(4096, 32)).culprits
    assert words in culprit.explanation


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (-1, "wrong")])
def test_one_element_of_an_elementwise_kernel_is_judged_among_its_kinks(factor, verdict):
    x = normal(256, 64).at[100, 7].set(1)
    spoiled = np.ones(x.shape)
    spoiled[100, 7] = factor
    kernel = elementwise(lambda x: np.clip(x, -2, 2), lambda x: spoiled * (abs(x) < 2))
    assert jaxcheck.check(kernel, x).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("cut", "verdict"), [(-np.inf, "pass"), (0, "wrong")])
def test_a_zero_beside_a_stationary_point_is_measured(cut, verdict):
    def slope(x):
        return (x > cut) * (1 + x / (1 + np.exp(x))) / (1 + np.exp(-x))

    kernel = elementwise(lambda x: x / (1 + np.exp(-x)), slope)
    assert jaxcheck.check(kernel, jnp.array([3.5, 4.5, 1, -1.4], "bfloat16")).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("cut", "verdict"), [(np.inf, "pass"), (8, "inconclusive")])
def test_a_tail_may_be_lost_only_where_float32_cancels_it(cut, verdict):
    kernel = elementwise(
        lambda x: -np.logaddexp(0, -x), lambda x: (x < cut) * (1 - 1 / (1 + np.exp(-x)))
    )
    x = jnp.array([-2, -1, 0.5, 1, 4.5, 10, 24, 30], "bfloat16")
    assert jaxcheck.check(kernel, x).verdict == verdict


def test_a_rule_that_is_wrong_only_at_the_point_does_not_pass():
    kernel = closed(np.sin, lambda g, x: [g * np.cos(x) * (x != 1)])
    assert not jaxcheck.check(kernel, jnp.ones(64, "bfloat16")).ok


def test_a_cotangent_that_underflows_on_its_way_into_the_kernel_is_imprecise():
    kernel, weights = norm(), 3e-8 * normal(16, 32, seed=2, dtype="f4")
    report = jaxcheck.check(lambda x: (kernel(x) * weights).sum(), X[:16].astype("float16"))
    assert report.verdict == "imprecise"
    assert "once the cotangent is scaled up" in report.culprits[0].explanation


def test_a_kernel_that_ignores_its_cotangent_is_wrong():
    kernel = closed(np.sin, lambda g, x: [np.cos(x)])
    (culprit,) = jaxcheck.check(lambda x: kernel(x).astype("f4").sum(), X).culprits
    assert "not linear in its cotangent" in culprit.explanation


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "wrong")])
def test_a_train_step_is_judged_through_its_kernel(factor, verdict):
    optimiser, weights = optax.sgd(0.1), 2 * WEIGHTS[:, :4, :4]
    loss = network(norm(lambda d: factor * d), X[:, :4])

    def step(w, state):
        value, gradient = jax.value_and_grad(loss)(w)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(w, updates), state, value

    assert jaxcheck.check_step(step, weights, optimiser.init(weights)).verdict == verdict


@pytest.mark.slow
def test_check_rules_and_a_sweep_judge_a_kernel_in_the_same_way():
    kernel = norm(lambda d: 1.03 * d)
    assert "times the true gradient" in str(jaxcheck.check_rules(kernel, X[:32])["fused"])
    assert jaxcheck.sweep(kernel, X.reshape(2, 64, 32)).verdicts == ("wrong", "wrong")


@pytest.fixture(scope="module")
def foreign_cube(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        pytest.skip("there is no C++ compiler")
    library = tmp_path_factory.mktemp("ffi") / "cube.so"
    options = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir()]
    subprocess.run(
        [compiler, *options, Path(__file__).with_name("cube.cc"), "-o", library], check=True
    )
    loaded = cdll.LoadLibrary(str(library))
    for name in ("Cube", "CubeBackward"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)), platform="cpu")

    def having(skipped):
        @jax.custom_vjp
        def cube(x):
            return jax.ffi.ffi_call("Cube", jax.typeof(x))(x)

        def backward(x, g):
            return (
                jax.ffi.ffi_call("CubeBackward", jax.typeof(x))(x, g, skipped=np.int64(skipped)),
            )

        cube.defvjp(lambda x: (cube(x), x), backward)
        return cube

    return having


@pytest.mark.slow
def test_a_compiled_foreign_kernel_is_judged_and_its_skipped_rows_are_found(foreign_cube):
    assert jaxcheck.check(lambda x: jnp.tanh(foreign_cube(0)(x)), X[:8]).verdict == "pass"
    (culprit,) = jaxcheck.check(foreign_cube(8 * 32), X).culprits
    assert "the gradient of x is zero in rows 120 to 127, the last 8" in culprit.explanation


def test_a_rule_that_returns_zeros_does_not_hide_a_kernel_that_does_too():
    kernel = norm(lambda d: 0 * d)
    assert jaxcheck.check(lambda x: kernel(off_by(0)(x)), X[:16]).verdict == "wrong"
