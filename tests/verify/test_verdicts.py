"""Functions whose truth is known from calculus, by the kind of trouble that they give."""

import jax
import jax.numpy as jnp
import jax.scipy.special as special
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.ode import odeint

import jaxcheck
from tests.helpers import array, distorted, randn, scaled, verdicts, wave, with_rule


def table(**cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def standardise(h, axis):
    return (h - h.mean(axis, keepdims=True)) * lax.rsqrt(h.var(axis, keepdims=True) + 1e-5)


def spd(a):
    return a @ a.T + jnp.eye(len(a), dtype=a.dtype)


def hard_round(x):
    return jnp.round(x * 1e6) / 1e6


SCALES = table(
    log_at_1e_20=(jnp.log, [1e-20, 1.0, 1e20]),
    exp_at_1e_30=(lambda x: jnp.exp(x + 0.3), [1e-30, 2e-30]),
    absorbed_term=(lambda x: x + jnp.log(1 + x), [1e-25]),
    sine_at_1e7=(jnp.sin, [1e7, 0.1]),
    fast_sine=(lambda x: jnp.sin(1e5 * x), [0.0, 1e-5]),
    slow_at_zero=(lambda x: jnp.sin(1e-8 * x + 1), [0.0]),
    sharp_at_zero=(lambda x: jnp.tanh(1e12 * x), [0.0]),
    sharper_at_zero=(lambda x: jnp.tanh(1e18 * x), [0.0]),
    ripple=(lambda x: x + 1e-3 * jnp.sin(1e3 * x), [0.25, 0.5]),
    whole_periods=(lambda x: jnp.sin(2 * np.pi * 16 * x), [1.0, 0.5]),
    offset=(lambda x: 1e10 + jnp.sum(x**3), [0.7, -1.1]),
    inner_offset=(lambda x: (x + 1e7) - 1e7, [0.5]),
    huge_loss=(lambda x: 1e30 * jnp.cos(x), [0.4]),
    near_a_pole=(lambda x: 1 / (x - 1), [1 + 2**-20]),
    near_the_edge=(jnp.arcsin, [1 - 2**-12, 0.3]),
    tiny_relu=(jax.nn.relu, [1e-20, -1e-20, 1.0]),
    narrow_dead_zone=(lambda x: x - jnp.clip(x, -1e-4, 1e-4), [0.0, 1.0]),
    steep=(jnp.exp, [80.0, -80.0]),
    huber_joint=(optax.losses.huber_loss, [1.0, -1.0, 0.3]),
    domain_edge=(lambda x: x**2.5 + x, [0.0, 1.0]),
    odd_square=(lambda x: x * jnp.abs(x) + x, [0.0]),
)


@pytest.mark.sampled(2)
@SCALES
def test_awkward_scales_pass(case):
    f, x = case
    report = jaxcheck.check(f, array(*x))
    assert report.verdict == "pass", report


@pytest.mark.sampled(2)
@SCALES
def test_a_fault_shows_at_awkward_scales(case):
    f, x = case
    report = jaxcheck.check(scaled(f, 1.05), array(*x))
    assert report.verdict == "wrong", report


@pytest.mark.sampled(2)
@table(
    erf=special.erf,
    exact_gelu=lambda x: jax.nn.gelu(x, approximate=False),
    logs=lambda x: jnp.log10(x * x + 1) + jnp.exp2(x) + jnp.abs(x) ** 0.3,
    softplus=lambda x: jax.nn.softplus(x) * jax.nn.log_sigmoid(x) + jax.nn.selu(x),
    third=with_rule(lambda x: (1 / 3) * x**3, lambda g, x: g * x * x),
    layer_norm=lambda x: standardise(x.reshape(3, 4), 1),
    cumulative=lambda x: jnp.cumsum(x) * lax.cummax(x) + lax.cumlogsumexp(x),
    pooling=lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3,), (3,), "VALID"),
    scatter=lambda x: jnp.zeros(3, x.dtype).at[jnp.arange(12) % 3].add(x * x),
)
def test_rounded_constants_raise_no_alarm(case, dtype):
    report = jaxcheck.check(case, randn(12, dtype=dtype))
    assert report.verdict == "pass", report


@pytest.mark.slow
@table(
    solve=lambda a: jnp.linalg.solve(spd(a), a[0]),
    svd=lambda a: jnp.linalg.svd(a, compute_uv=False),
    qr_and_det=lambda a: (jnp.linalg.qr(a)[1], jnp.linalg.slogdet(a)[1], jnp.linalg.det(a)),
    pinv=jnp.linalg.pinv,
    expm=lambda a: jax.scipy.linalg.expm(a / 2),
    cg=lambda a: jax.scipy.sparse.linalg.cg(lambda v: spd(a) @ v, a[0])[0],
    fft=lambda a: jnp.fft.irfft(jnp.fft.rfft(a) ** 2),
    conv=lambda a: jax.scipy.signal.convolve2d(a, a[:2, :2]),
    gammas=lambda a: special.gammaln(a * a + 1) + special.gammainc(a * a + 1, 2.0),
    bessels=lambda a: special.i0e(a) + special.i1e(a) + special.digamma(a * a + 1),
    bits=lambda a: jnp.ldexp(a, 3) * jnp.frexp(a)[0] + jnp.copysign(a * a, a),
    ranks=lambda a: lax.top_k(a, 2)[0].sum() + jnp.median(a) + jnp.trace(a) + jnp.diagonal(a),
    interpolation=lambda a: jnp.interp(a[0], jnp.linspace(-3, 3, 16), a.ravel()),
    draws=lambda a: a * jax.random.gamma(jax.random.key(1), 2.0, a.shape) ** a,
    ode=lambda a: odeint(lambda y, t, a: jnp.tanh(a @ y), a[0], jnp.linspace(0.0, 1.0, 3), a),
)
def test_library_functions_pass_in_float64_differences(case):
    report = jaxcheck.check(case, randn(4, 4, seed=3))
    assert report.verdict == "pass", report
    assert report.reference == "differences in float64"
    assert not report.notes


def test_series_that_are_cut_short_for_float32_pass():
    assert jaxcheck.check(special.log_ndtr, array(-10.01, -12, 0.3, 5.1)).verdict == "pass"


def test_a_gradient_that_has_vanished_passes(dtype):
    def f(start, w):
        return lax.scan(lambda h, _: (jnp.tanh(w * h + 1), None), start, length=40)[0]

    report = jaxcheck.check(f, array(0.1, dtype=dtype), array(0.5, dtype=dtype))
    assert report.verdict == "pass" and report.leaves[0].resolution == np.inf


@pytest.mark.sampled(1)
def test_true_zeros_pass(dtype):
    x = randn(8, 3, dtype=dtype)

    def loss(p):
        dead = jax.nn.relu(p["dead"] - 10).sum() + jnp.floor(p["stairs"]).sum()
        return jnp.sin(standardise(x @ p["w"] + p["bias"], 0)).sum() + dead

    names = ("bias", "dead", "stairs", "unused")
    p = {name: randn(4, seed=n, dtype=dtype) for n, name in enumerate(names)}
    report = jaxcheck.check(loss, p | {"w": randn(3, 4, dtype=dtype)})
    assert report.verdict == "pass", report
    zeros, unused = report.notes
    assert zeros.startswith("The gradient of p/bias, p/dead, p/stairs is zero or only rounding")
    assert unused == "The output does not depend on p/unused."


@pytest.mark.sampled(2)
@table(
    sum_of_softmax=lambda x: jax.nn.softmax(x).sum(),
    centred=lambda x: (x - x.mean()).sum(),
    pythagoras=lambda x: jnp.sin(x) ** 2 + jnp.cos(x) ** 2,
    at_a_minimum=lambda x: jnp.sum(jnp.cosh(x - randn(5, dtype=x.dtype))),
)
def test_a_function_with_zero_gradient_passes(case, dtype):
    assert jaxcheck.check(case, randn(5, dtype=dtype)).verdict == "pass"


def test_a_fitted_model_is_not_called_imprecise():
    a, b = randn(30, 4), randn(30, seed=1)
    w = np.linalg.lstsq(np.float64(a), np.float64(b))[0].astype("float32")
    assert jaxcheck.check(lambda w: jnp.mean((a @ w - b) ** 2), w).verdict == "pass"


def test_a_masked_logit_may_be_an_argument():
    report = jaxcheck.check(jax.nn.logsumexp, array(0.5, -np.inf, 1.0))
    assert report.verdict == "pass", report


@pytest.mark.sampled(4)
@table(
    relu=(jax.nn.relu, [0.0, 1.0]),
    clip=(lambda x: jnp.clip(x, -1, 1), [1.0, 0.2]),
    tied_maximum=(jnp.max, [2.0, 2.0, 1.0]),
    tied_sort=(jnp.sort, [1.0, 1.0, 0.0]),
    tied_median=(jnp.median, [1.0, 1.0, 1.0]),
    floor=(lambda x: jnp.floor(x) * x, [2.0]),
    sign=(lambda x: jnp.sign(x) + x, [0.0]),
    shifted_jump=(lambda x: jnp.floor(x + 1), [0.0]),
    absorbed_kink=(lambda x: jnp.abs((x + 1) - 1), [0.0]),
    safe_norm=(lambda x: optax.safe_norm(x, 0.0), [0.0, 0.0]),
    cusp=(lambda x: jnp.where(x == 0, 0, jnp.sqrt(jnp.abs(jnp.where(x == 0, 1, x)))), [0.0]),
    small_kink=(lambda x: 1e3 * jnp.cos(x + 1) + 1e-2 * jnp.abs(x), [0.0]),
    many=(lambda x: jnp.abs(x).sum() + jnp.sin(x).sum(), [0.0] * 3000),
)
def test_kinks_are_nonsmooth(case):
    f, x = case
    report = jaxcheck.check(f, array(*x))
    assert report.verdict == "nonsmooth", report
    assert report.ok


def test_a_kink_shows_along_directions():
    x = randn(500).at[7].set(0)
    assert jaxcheck.check(jnp.abs, x, method="directions").verdict == "nonsmooth"


@pytest.mark.parametrize("side", [-1, 1])
def test_a_kink_does_not_excuse_a_fault_on_one_side(side):
    op = with_rule(lambda x: jnp.abs(x), lambda g, x: g * jnp.sign(x) * (1 + (side * x > 0)))
    assert jaxcheck.check(op, jnp.zeros(())).verdict == "wrong"


def test_a_kink_does_not_excuse_a_fault_in_another_element():
    op = distorted(lambda x: jnp.abs(x), lambda g, x: jnp.where(x == 2, 0, g))
    assert jaxcheck.check(op, array(0.0, 2.0)).verdict == "wrong"


@pytest.mark.sampled(2)
@table(
    clipped=lambda g, x: jnp.maximum(g, 0) * jnp.cos(x),
    squared=lambda g, x: g * g * jnp.cos(x),
    ignored=lambda g, x: jnp.cos(x),
    only_for_positive=lambda g, x: jnp.minimum(g, 0) * jnp.cos(x),
)
def test_a_rule_that_mistreats_its_cotangent_is_wrong(case, dtype):
    op = with_rule(wave, case)
    assert jaxcheck.check(lambda x: op(x).sum(), randn(4, dtype=dtype)).verdict == "wrong"


@pytest.mark.sampled(1)
@pytest.mark.parametrize("method", ["coordinates", "directions"])
def test_one_wrong_element_is_named(method, dtype):
    op = distorted(wave, lambda g, x: g.at[31, 7].multiply(1.5))
    report = jaxcheck.check(lambda x: op(x).mean(), randn(40, 16, dtype=dtype), method=method)
    assert report.verdict == "wrong"
    assert report.leaves[0].worst[0].index == (31, 7)


def test_a_small_element_is_judged_beside_a_huge_one():
    op = distorted(lambda x: jnp.log(x), lambda g, x: g.at[1].multiply(1.01))
    assert jaxcheck.check(lambda x: op(x).sum(), array(1e-12, 2.0)).verdict == "wrong"


def test_a_small_output_is_judged_beside_a_huge_one():
    op = scaled(wave, 1.01)
    assert jaxcheck.check(lambda x: (1e8 * jnp.exp(x), op(x)), randn(3)).verdict == "wrong"


def test_the_resolution_is_honest():
    x = randn(20)
    resolution = jaxcheck.check(wave, x).leaves[0].resolution
    assert resolution < 1e-6
    assert jaxcheck.check(scaled(wave, 1 + 5 * resolution), x).verdict == "wrong"


def test_a_hundredth_of_a_percent_shows_in_float32():
    assert jaxcheck.check(scaled(wave, 1.0001), randn(5)).verdict == "wrong"


@pytest.mark.sampled(2)
@table(
    expm1=(lambda x: (jnp.exp(x) - 1) / x, 1e-4, "float32"),
    in_float64=(lambda x: (1 - jnp.cos(x)) / x**2, 1e-5, "float64"),
    beside_a_tiny_slope=(lambda x: (1 - jnp.cos(x)) / x**2, 1e-4, "float32"),
    beside_no_measurable_slope=(lambda x: (1 - jnp.cos(x)) / x**2, 1e-6, "float32"),
    saturated=(jnp.tanh, 9.5, "float32"),
    underflow=(lambda x: (x * 1e-4) * 1e-4 * 1e-2, 3.0, "float16"),
    stagnant_sum=(
        lambda w: lax.scan(lambda c, _: (c + w, None), 0 * w, length=2000)[0],
        1.0,
        "bfloat16",
    ),
)
def test_rounding_that_ruins_a_right_formula_is_imprecise(case):
    f, x, dtype = case
    jax.config.update("jax_enable_x64", dtype == "float64")
    report = jaxcheck.check(f, jnp.asarray(x, dtype))
    assert report.verdict == "imprecise", report
    assert report.culprits[0].kind == "operation"


def test_only_the_leaf_with_a_nan_is_nonfinite():
    report = jaxcheck.check(lambda a, b: jnp.sqrt(a).sum() + jnp.sin(b), array(1.0, 0.0), 1.0)
    assert verdicts(report) == {"a": "nonfinite", "b": "pass"}
    assert report.leaves[0].worst[0].index == (1,)


def test_an_overflow_that_jit_would_simplify_away_is_found():
    report = jaxcheck.check(lambda x: jnp.log(jnp.exp(x)), 100.0)
    assert report.verdict == "nonfinite"
    assert "value of f is not finite" in report.leaves[0].explanation


@table(
    staircase=with_rule(hard_round, lambda g, x: g),
    lost_in_a_constant=lambda x: 1e20 + jnp.sin(x).sum(),
    zero_rule_lost_in_a_constant=lambda x: 1e20 + scaled(wave, 0.0)(x).sum(),
    nondeterministic=lambda x: (
        x.sum()
        * io_callback(
            lambda: np.float32(np.random.default_rng().uniform(1, 2)), jax.ShapeDtypeStruct((), "f")
        )
    ),
)
def test_it_says_when_it_cannot_tell(case):
    report = jaxcheck.check(case, randn(3))
    assert report.verdict == "inconclusive", report
    assert not report.ok
    assert report.leaves[0].explanation


def test_a_leaf_too_faint_to_measure_does_not_pass():
    op = scaled(wave, -1.0)
    report = jaxcheck.check(lambda a, b: jnp.exp(a) + 1e-17 * op(b), 1.0, 1.0)
    assert verdicts(report) == {"a": "pass", "b": "inconclusive"}


def test_the_reference_survives_a_miscompiled_matmul_and_sum():
    def f(x):
        return (x @ jnp.ones((64, 64))).sum()

    x = randn(64, 64)
    report = jaxcheck.check(f, x)
    assert report.verdict == "pass", report
    is_miscompiled = not np.isclose(jax.jit(f)(x), f(x), rtol=1e-2)
    assert any("compiler" in note for note in report.notes) == is_miscompiled


@table(
    vanishing=(0.0, lambda x: jnp.exp(x) - 1),
    jumping=(1.0, lambda x: (jnp.exp(x) - 1) / x),
    diverging=(0.5, lambda x: (jnp.exp(x) - 1 - x) / x**2),
)
def test_steps_lost_in_a_cancellation_do_not_vouch_for_a_patched_value(case):
    # The slopes at 0 are 1, 1/2 and 1/6. Very short steps show a flat line, a jump and a pole.
    value, g = case
    report = jaxcheck.check(lambda x: jnp.where(x == 0, value, g(jnp.where(x == 0, 1, x))), 0.0)
    assert report.verdict == "wrong", report


@pytest.mark.slow
def test_a_deep_relu_net_passes(dtype):
    x = randn(16, 48, dtype=dtype)
    weights = [randn(48, 48, seed=n, scale=0.2, dtype=dtype) for n in range(4)]

    def loss(weights):
        h = x
        for w in weights:
            h = jax.nn.relu(h @ w)
        return jnp.mean(h**2)

    report = jaxcheck.check(loss, weights)
    assert report.ok, report


@pytest.mark.sampled(1)
def test_a_constant_that_only_the_function_has_raises_no_alarm_where_terms_cancel(dtype):
    op = with_rule(lambda h: (1 / 3) * h**3, lambda g, h: g * h * h)
    x = randn(8, 30, dtype=dtype)
    report = jaxcheck.check(
        lambda w: jnp.sum(op(x @ w) - x @ w), randn(30, 30, scale=0.2, dtype=dtype)
    )
    assert report.verdict == "pass", report


@pytest.mark.sampled(2)
@table(
    saturated=(jnp.tanh, [-18.33]),
    outputs_that_cannot_show_it=(jax.nn.softmax, [0.0, 0.0, -100.0]),
    value_lost_in_a_sum=(lambda x: special.logsumexp(x) - x[1], [-20.0, 20.0, -20.0]),
    curvature_that_jumps=(lambda x: jax.nn.relu(x - 2) ** 2 + 1, [2.0]),
    fitted_polynomial=(special.dawsn, [-3.5]),
    amplified_constant=(special.log_ndtr, [9.0]),
    finer_than_any_step=(jnp.sin, [1e13]),
    ripple_finer_than_any_step=(lambda x: x + 1e-3 * jnp.sin(1e15 * x), [0.3]),
    terms_that_cancel=(optax.losses.huber_loss, [1e-17]),
)
def test_a_right_formula_is_never_wrong_where_float64_runs_out(case):
    report = jaxcheck.check(case[0], array(*case[1]))
    assert report.verdict != "wrong", report


@pytest.mark.slow
def test_small_kinks_under_noise_are_not_called_wrong():
    x, labels = randn(32, 10), jnp.arange(32) % 3

    def loss(params):
        logits = jax.nn.relu(jax.nn.relu(x @ params[0]) @ params[1]) @ params[2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry, _):
        updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), carry[0]

    adam, params = optax.adam(3e-2), [randn(10, 32) / 3, randn(32, 32) / 6, randn(32, 3) / 6]
    _, history = jax.lax.scan(step, (params, adam.init(params)), length=600)
    result = jaxcheck.sweep(loss, [w[357:450:3] for w in history], method="directions")
    assert loss([w[-1] for w in history]) < 1e-5
    assert "wrong" not in result.verdicts


def cosine_distance(x, y):
    return 1 - jnp.sum(x / jnp.linalg.norm(x) * (y / jnp.linalg.norm(y)))


def regrouped_distance(x, y):
    return 1 - jnp.sum(x * y) / jnp.sqrt(jnp.sum(x * x) * jnp.sum(y * y))


@pytest.mark.slow
@pytest.mark.parametrize("offset, verdict", [(0.0, "pass"), (1e-12, "wrong")])
def test_a_value_that_cancels_at_a_minimum_is_only_as_exact_as_its_terms(offset, verdict):
    def forward(x, y):
        return regrouped_distance(x, y) + offset

    op, x = jax.custom_vjp(cosine_distance), jnp.ones(3)
    op.defvjp(lambda *xs: (forward(*xs), xs), lambda xs, g: jax.vjp(cosine_distance, *xs)[1](g))
    report = jaxcheck.check(op, x, x)
    assert report.verdict == verdict and "compiler" not in str(report.notes)
    assert jaxcheck.compare(forward, cosine_distance, x, x).verdict == verdict
