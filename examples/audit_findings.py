"""Confirm what `audit.py` finds, without jaxcheck: JAX in float32 against mpmath.

Each finding is one slope: that of a function of `t`, at a value of `t`. It needs mpmath.
"""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax import nn
from jax.scipy import linalg, stats
from jax.scipy import special as sp
from optax import losses

Y, SHARES = [-0.4, 0.7, 1.9], [0.2, 0.7, 0.1]


def vector(*values):
    return jnp.stack([jnp.asarray(value, jnp.float32) for value in values])


def cosine(a, b):
    return mp.fdot(a, b) / mp.norm(a) / mp.norm(b)


def distance(a, b):
    return mp.sqrt(mp.fsum((x - y) ** 2 for x, y in zip(a, b, strict=True)) + 1e-6)


def jax_intercept(t):
    return jnp.polyfit(vector(t, 3, 2, -1), vector(-2, 0, -1, -1), 1)[1]


def intercept(t):
    return mp.lu_solve([[x, 1] for x in (t, 3, 2, -1)], [-2, 0, -1, -1])[1]


def standardized(x):
    mean = mp.fsum(x) / len(x)
    return (x[0] - mean) / mp.sqrt(mp.fsum((v - mean) ** 2 for v in x) / len(x) + 1e-5)


def focal(t):
    p = 1 / (1 + mp.exp(-t))
    return (mp.log1p(mp.exp(-t)) + t / 2) * (1 - (p + (1 - p)) / 2) ** 2


def ntxent(t):
    """Rows 0 and 1 are a pair, and zero. Rows 2 and 3 are a pair, and opposite."""
    similarity = cosine([t, 1e13, 1e13], [-1e13] * 3) / 0.07
    return (mp.log(mp.exp(similarity) + 2) - similarity) / 2


def ctc(t):
    """The labels 1, 2 in four frames: a sum over every path, of which 0 is the blank."""
    logits = [[0, 0, 0], [0, 0, 0], [1e6, 0, 0], [-1e6, 0, t]]
    total = 0
    for path in np.ndindex(3, 3, 3, 3):
        if [k for n, k in enumerate(path) if k and path[n - 1 : n] != (k,)] == [1, 2]:
            pairs = zip(logits, path, strict=True)
            total += mp.fprod(mp.exp(row[k]) / mp.fsum(map(mp.exp, row)) for row, k in pairs)
    return -mp.log(total)


def jax_ctc(t):
    logits = jnp.zeros((4, 3)).at[2, 0].set(1e6).at[3].set(vector(-1e6, 0, t))[None]
    return losses.ctc_loss(logits, jnp.zeros((1, 4)), jnp.array([[1, 2]]), jnp.zeros((1, 2)))[0]


def jax_attention(t):
    query = jnp.full((2, 1, 3), -1e10).at[0, 0, 0].set(t)
    rows = jnp.array([Y, [0.6, 1.7, 2.4], [-1.3, -0.4, -3.1]])[:, None]
    return nn.dot_product_attention(query, rows[:2], rows[1:])[0, 0, 0]


def attention(t):
    weight = 1 / (1 + mp.exp(mp.fdot([t, -1e10, -1e10], [1, 1, 0.5]) / mp.sqrt(3)))
    return 0.6 * weight - 1.3 * (1 - weight)


def jax_ntxent(t):
    rows = jnp.zeros((4, 3)).at[2].set(vector(t, 1e13, 1e13)).at[3].set(-1e13)
    return losses.ntxent(rows, jnp.arange(4) // 2)


def gelu(t):
    return t * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (t + 0.044715 * t**3))) / 2


def owens_t(h, a):
    return mp.quad(lambda x: mp.exp(-(h**2) * (1 + x**2) / 2) / (1 + x**2), [0, a]) / 2 / mp.pi


def erfcx(t):
    return mp.exp(t**2) * mp.erfc(t)


def x_log_x(t):
    return t * mp.log(t) if t else mp.mpf(0)


def jax_sparsemax(t):
    return losses.multiclass_sparsemax_loss(vector(-1.3, t, -1e5)[None], jnp.array([2]))[0]


def sparsemax(t):
    """Only the first two scores are within 1 of the largest."""
    first = (-1.3 - t + 1) / 2
    return first * -1.3 + (1 - first) * t - (first**2 + (1 - first) ** 2) / 2


def jax_pinv(t):
    return jnp.linalg.pinv(jnp.array([[1, 0], [t, 1e-6]]))[1, 0]


def truncated_pinv(t):
    """The second singular value is below the cutoff, so only the first is inverted."""
    left, values, right = mp.svd_r(mp.matrix([[1, 0], [t, 1e-6]]))
    return right[0, 1] * left[0, 0] / values[0]


def jax_lstsq(t):
    return jnp.linalg.lstsq(jnp.ones((1, 1)), vector(t))[1].sum()


def symmetric(t):
    return [[t, 1, 1], [1, 1, 1], [1, 1, -1e7]]


def tall(t):
    return [[1, -1, 1], [-1, t, 1], [1, 1, 1], [-1, -1, -1e7]]


def stiff(t):
    return [[0.1, -1, 1], [-1, 1, 1], [t, 1, -1e10]]


def zero(t):
    return mp.mpf(0)


def log_normal(x, scale):
    return -(x**2) / scale**2 / 2 - mp.log(abs(scale))


# The call, the value of t, the function in JAX, and the same from its definition.
FINDINGS = [
    (
        "quantile([0, 1, 3], t)",
        0.5,
        lambda t: jnp.quantile(vector(0, 1, 3), t),
        lambda t: 2 * t if t < 0.5 else 4 * t - 1,
    ),
    ("ldexp(t, 3)", 0, lambda t: jnp.ldexp(t, 3), lambda t: 8 * t),
    ("std([t])", 0.7, lambda t: jnp.std(vector(t)), zero),
    ("nanstd([t])", 0.7, lambda t: jnp.nanstd(vector(t)), zero),
    ("lstsq([[1]], [t]), its residual", 0.7, jax_lstsq, zero),
    ("pinv([[1, 0], [t, 1e-6]])[1, 0]", 0.5, jax_pinv, truncated_pinv),
    ("bernoulli.logpmf(1, t)", 1, lambda t: stats.bernoulli.logpmf(1, t), mp.log),
    ("geom.logpmf(1, t)", 1, lambda t: stats.geom.logpmf(1, t), mp.log),
    ("binom.logpmf(0, 3, t)", 0, lambda t: stats.binom.logpmf(0, 3, t), lambda t: 3 * mp.log1p(-t)),
    ("nbinom.logpmf(0, 3, t)", 1, lambda t: stats.nbinom.logpmf(0, 3, t), lambda t: 3 * mp.log(t)),
    (
        "norm.cdf(0.5, 0, t)",
        0,
        lambda t: stats.norm.cdf(0.5, 0, t),
        lambda t: 1 - mp.ncdf(-0.5 / t),
    ),
    (
        "beta.logpdf(0.7, t, 1e-5)",
        1e-5,
        lambda t: stats.beta.logpdf(0.7, t, 1e-5),
        lambda t: t * mp.log(0.7) - mp.log(mp.beta(t, 1e-5)),
    ),
    (
        "norm.logpdf(0.5, 0, t)",
        1e-10,
        lambda t: stats.norm.logpdf(0.5, 0, t),
        lambda t: log_normal(0.5, t),
    ),
    ("divide(0.7, t)", 1e-19, lambda t: jnp.divide(0.7, t), lambda t: 0.7 / t),
    ("hypot(t, 0)", 1e-19, lambda t: jnp.hypot(t, 0), abs),
    ("sinc(t)", 1e-20, jnp.sinc, mp.sincpi),
    ("arcsinh(t)", 7e19, jnp.arcsinh, mp.asinh),
    (
        "truncnorm.logpdf(0.7, t, 1.9)",
        -1e20,
        lambda t: stats.truncnorm.logpdf(0.7, t, 1.9),
        lambda t: -mp.log(mp.ncdf(1.9) - mp.ncdf(t)),
    ),
    (
        "vonmises.logpdf(0, t)",
        1e6,
        lambda t: stats.vonmises.logpdf(0.0, t),
        lambda t: t - mp.log(mp.besseli(0, t)),
    ),
    (
        "expon.logpdf(0.5, 0, t)",
        1e-19,
        lambda t: stats.expon.logpdf(0.5, 0, t),
        lambda t: -0.5 / t - mp.log(t),
    ),
    (
        "interp(0.3, [t, 1e19], [1.3, 0.4])",
        -1e18,
        lambda t: jnp.interp(0.3, vector(t, 1e19), vector(1.3, 0.4)),
        lambda t: 1.3 - 0.9 * (0.3 - t) / (1e19 - t),
    ),
    (
        "eigvalsh, with an entry of -1e7 and one of t",
        1,
        lambda t: jnp.linalg.eigvalsh(jnp.array(symmetric(t)))[2],
        lambda t: mp.eigsy(mp.matrix(symmetric(t)))[0][2],
    ),
    (
        "svdvals, with an entry of -1e7 and one of t",
        1,
        lambda t: jnp.linalg.svdvals(jnp.array(tall(t)))[2],
        lambda t: mp.svd_r(mp.matrix(tall(t)), compute_uv=False)[2],
    ),
    (
        "solve, with an entry of -1e10 and one of t",
        1,
        lambda t: jnp.linalg.solve(jnp.array(stiff(t)), vector(0, 0, -1e5))[0],
        lambda t: mp.lu_solve(stiff(t), [0, 0, -1e5])[0],
    ),
    ("multiclass_sparsemax_loss([-1.3, t, -1e5], 2)", -0.4, jax_sparsemax, sparsemax),
    ("i0(t)", 0, sp.i0, lambda t: mp.besseli(0, t)),
    ("digamma(t)", -7.9, sp.digamma, mp.digamma),
    ("digamma(t)", -10.13668, sp.digamma, mp.digamma),
    ("boxcox(0.7, t)", 0, lambda t: sp.boxcox(0.7, t), lambda t: (0.7**t - 1) / t),
    ("boxcox1p(0.7, t)", 0, lambda t: sp.boxcox1p(0.7, t), lambda t: (1.7**t - 1) / t),
    (
        "hyp1f1(0.7, t, 0.4)",
        1.6e-8,
        lambda t: sp.hyp1f1(0.7, t, 0.4),
        lambda t: mp.hyp1f1(0.7, t, 0.4),
    ),
    ("hyp1f1(t, 1.3, 0.4)", 0, lambda t: sp.hyp1f1(t, 1.3, 0.4), lambda t: mp.hyp1f1(t, 1.3, 0.4)),
    ("vander([t, 1])[0].sum()", 0, lambda t: jnp.vander(vector(t, 1))[0].sum(), lambda t: t + 1),
    ("polyfit([t, 3, 2, -1], [-2, 0, -1, -1], 1)[1]", -4, jax_intercept, intercept),
    ("polyfit([t, 3, 2, -1], [-2, 0, -1, -1], 1)[1]", 0, jax_intercept, intercept),
    (
        "expm([[0, 0, 0], [0, 0, t], [0, 1e4, 0]])[2, 1]",
        0,
        lambda t: linalg.expm(jnp.array([[0, 0, 0], [0, 0, t], [0, 1e4, 0]]))[2, 1],
        lambda t: mp.expm(mp.matrix([[0, 0, 0], [0, 0, t], [0, 1e4, 0]]))[2, 1],
    ),
    ("spence(t)", 2, sp.spence, lambda t: mp.polylog(2, 1 - t).real),
    ("beta(0.7, t)", -1.6, lambda t: sp.beta(0.7, t), lambda t: mp.beta(0.7, t)),
    ("betaln(0.7, t)", -1.6, lambda t: sp.betaln(0.7, t), lambda t: mp.log(abs(mp.beta(0.7, t)))),
    ("poch(t, 1.6)", 0, lambda t: sp.poch(t, 1.6), lambda t: mp.rf(t, 1.6)),
    ("hyp1f1(0, 0, t)", 0.4, lambda t: sp.hyp1f1(0.0, 0.0, t), lambda t: mp.hyp1f1(0, 0, t)),
    (
        "hyp2f1(0, 1.3, 0, t)",
        0,
        lambda t: sp.hyp2f1(0.0, 1.3, 0.0, t),
        lambda t: mp.hyp2f1(0, 1.3, 0, t),
    ),
    ("boxcox(t, 1.6)", 0, lambda t: sp.boxcox(t, 1.6), lambda t: (t**1.6 - 1) / 1.6),
    ("boxcox1p(t, 1.6)", -1, lambda t: sp.boxcox1p(t, 1.6), lambda t: ((1 + t) ** 1.6 - 1) / 1.6),
    (
        "gammainc(t, 1.6)",
        0,
        lambda t: sp.gammainc(t, 1.6),
        lambda t: 1 - mp.gammainc(t, 1.6) * mp.rgamma(t),
    ),
    (
        "gammaincc(t, 1.6)",
        0,
        lambda t: sp.gammaincc(t, 1.6),
        lambda t: mp.gammainc(t, 1.6) * mp.rgamma(t),
    ),
    ("factorial(t)", -1, sp.factorial, lambda t: mp.mpf(0) if t < 0 else mp.factorial(t)),
    ("bessel_jn(t, v=1)[0]", 1e5, lambda t: sp.bessel_jn(t, v=1)[0], mp.j0),
    ("gelu(t)", 3e19, nn.gelu, gelu),
    ("dot_product_attention, under jit; query[0] = t", -1e10, jax.jit(jax_attention), attention),
    ("log_ndtr(t)", -1e9, sp.log_ndtr, lambda t: mp.log(mp.ncdf(t))),
    ("comb(t, 1.6)", 43000, lambda t: sp.comb(t, 1.6), lambda t: mp.binomial(t, 1.6)),
    ("dawsn(t)", 1e5, sp.dawsn, lambda t: mp.sqrt(mp.pi) / 2 * mp.exp(-(t**2)) * mp.erfi(t)),
    ("erfcx(t)", 1e5, sp.erfcx, erfcx),
    (
        "wofz(t + 1e6j).real",
        1e6,
        lambda t: sp.wofz(t + 1e6j).real,
        lambda t: erfcx(1e6 - 1j * t).real,
    ),
    ("i0e(t)", 1e10, sp.i0e, lambda t: mp.besseli(0, t) * mp.exp(-t)),
    ("i1e(t)", 1e9, sp.i1e, lambda t: mp.besseli(1, t) * mp.exp(-t)),
    ("fresnel(t)[0]", 8963725, lambda t: sp.fresnel(t)[0], mp.fresnels),
    ("soft_sign(t)", 1e19, nn.soft_sign, lambda t: t / (1 + t)),
    ("squareplus(t)", -1e10, nn.squareplus, lambda t: (t + mp.sqrt(t**2 + 4)) / 2),
    (
        "standardize([t, -1.2e20, 8e19])[0]",
        3e19,
        lambda t: nn.standardize(vector(t, -1.2e20, 8e19))[0],
        lambda t: standardized([t, -1.2e20, 8e19]),
    ),
    (
        "cosine_similarity([t, 1e19, 1e19], y)",
        1e19,
        lambda t: losses.cosine_similarity(vector(t, 1e19, 1e19), vector(*Y)),
        lambda t: cosine([t, 1e19, 1e19], Y),
    ),
    (
        "cosine_distance([t, 1e19, 1e19], y)",
        1e19,
        lambda t: losses.cosine_distance(vector(t, 1e19, 1e19), vector(*Y)),
        lambda t: 1 - cosine([t, 1e19, 1e19], Y),
    ),
    ("ntxent, with rows of 1e13 of which one starts with t", 1e13, jax_ntxent, ntxent),
    ("sigmoid_focal_loss(t, 0.5)", 1e7, lambda t: losses.sigmoid_focal_loss(t, 0.5), focal),
    (
        "triplet_margin_loss([t, 1e6, 1e6], y, p)",
        1e6,
        lambda t: losses.triplet_margin_loss(vector(t, 1e6, 1e6), vector(*Y), vector(*SHARES)),
        lambda t: max(distance([t, 1e6, 1e6], Y) - distance([t, 1e6, 1e6], SHARES) + 1, 0),
    ),
    ("ctc_loss, with logits of 1e6 of which one is t", -1e6, jax_ctc, ctc),
    (
        "kl_div(t, 1.6)",
        0,
        lambda t: sp.kl_div(t, 1.6),
        lambda t: x_log_x(t) - t * mp.log(1.6) - t + 1.6,
    ),
    ("rel_entr(t, 1.6)", 0, lambda t: sp.rel_entr(t, 1.6), lambda t: x_log_x(t) - t * mp.log(1.6)),
    (
        "kl_divergence([0.3], [t])",
        0,
        lambda t: losses.kl_divergence(vector(0.3), vector(t)),
        lambda t: x_log_x(t) - 0.3 * t,
    ),
    (
        "generalized_kl_divergence([0.3], [t])",
        0,
        lambda t: losses.generalized_kl_divergence(vector(0.3), vector(t)),
        lambda t: x_log_x(t) - 1.3 * t + mp.exp(0.3),
    ),
    ("expn(2, t)", 0, lambda t: sp.expn(2, t), lambda t: mp.expint(2, t)),
]


def true_slope(function, t):
    """The slope just to the right of `t`. Its limit may be zero or infinite."""
    with mp.workdps(200):
        t, size = mp.mpf(t), min(abs(t), 1) or 1
        near, nearer = (
            (function(t + 2 * step) - function(t + step)) / step
            for step in (size * mp.mpf(10) ** -40, size * mp.mpf(10) ** -80)
        )
        if abs(nearer) < 1e-10 * abs(near):
            return 0.0
        return float(nearer) * (np.inf if abs(nearer) > 1.5 * abs(near) else 1)


def main(findings=FINDINGS):
    print("| Call | t | Slope from JAX | True slope |\n|---|---|---|---|")
    pairs = []
    for call, t, in_jax, exact in findings:
        t = np.float32(t)
        claimed, truth = float(jax.grad(in_jax)(t)), true_slope(exact, float(t))
        print(f"| `{call}` | {t:.7g} | {claimed:.7g} | {truth:.7g} |", flush=True)
        pairs.append((claimed, truth))
    value, truth = sp.owens_t(-10.0, 1.0), owens_t(mp.mpf(-10), 1)
    print(f"\nThe value of owens_t(-10, 1) is {value:.6g}; the truth is {float(truth):.6g}.")
    return pairs


if __name__ == "__main__":
    main()
