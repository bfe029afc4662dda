"""The functions that `audit.py` hunts through, each with one ordinary call in float32.

They are a selection from `jax.numpy`, `jax.scipy.linalg` and `jax.scipy.stats`. Aliases and
functions of integers are left out, and so are `scaled_matmul`, `scaled_dot_general`, `sph_harm_y`,
`gammasgn`, `ctc_loss_with_forward_probs` and `make_fenchel_young_loss`.
"""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

x, y = jnp.array([0.3, -1.2, 0.8]), jnp.array([-0.4, 0.7, 1.9])
positive, other = jnp.array([0.6, 1.7, 2.4]), jnp.array([1.3, 0.4, 3.1])
shares, targets = jnp.array([0.2, 0.7, 0.1]), jnp.array([0.5, 0.2, 0.3])
rows = jnp.stack([x, y, positive, -other])
square = rows[:3]
covariance = square @ square.T + jnp.eye(3)
signs, label, labels = jnp.array([1, -1, 1]), jnp.array(1), jnp.array([0, 2, 1, 2])

# An elementwise function has nothing but values to vary.
VALUES, ALL = {}, {"vary": "all"}
DEFINITE = ALL | {"constraints": {0: "positive_definite"}}
SYMMETRIC = ALL | {"constraints": {0: "symmetric"}}
FIRST = ALL | {"wrt": 0}


class Call(NamedTuple):
    name: str
    function: Callable
    args: tuple
    options: dict


# For each module: names, the arguments, the options of the hunt, and keywords that stay as given.
TABLE = {
    "optax.losses": [
        ("huber_loss l2_loss log_cosh squared_error", (x, y), VALUES),
        ("cosine_distance cosine_similarity kl_divergence_with_log_targets", (x, y), ALL),
        ("kl_divergence generalized_kl_divergence", (x, targets), ALL),
        ("softmax_cross_entropy safe_softmax_cross_entropy", (x, targets), FIRST),
        ("poly_loss_cross_entropy ranking_softmax_loss", (x, targets), FIRST),
        ("sigmoid_binary_cross_entropy sigmoid_focal_loss", (x,), VALUES, {"labels": targets}),
        ("sparsemax_loss", (x, signs > 0), ALL),
        ("hinge_loss perceptron_loss", (x,), VALUES, {"targets": signs}),
        ("multiclass_hinge_loss multiclass_perceptron_loss", (x, label), ALL),
        ("softmax_cross_entropy_with_integer_labels", (rows, labels), ALL),
        ("multiclass_sparsemax_loss", (rows, labels), ALL),
        ("ntxent", (rows, jnp.arange(4) // 2), ALL),
        ("triplet_margin_loss", (x, y, shares), ALL),
        ("smooth_labels", (shares, 0.1), VALUES),
        ("dice_loss multiclass_generalized_dice_loss", (square[None], jnp.eye(3)[None]), FIRST),
        ("binary_dice_loss", (x[None], targets[None]), FIRST),
        ("ctc_loss", (rows[None], jnp.zeros((1, 4)), labels[None, 1:3], jnp.zeros((1, 2))), FIRST),
    ],
    "jax.nn": [
        ("celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu", (x,), VALUES),
        ("log_sigmoid mish relu relu6 selu sigmoid silu soft_sign softplus", (x,), VALUES),
        ("sparse_plus sparse_sigmoid squareplus tanh", (x,), VALUES),
        ("log_softmax logmeanexp softmax standardize", (x,), ALL),
        ("log1mexp", (positive,), VALUES),
        ("glu", (rows[:, 0],), ALL),
        ("dot_product_attention", (rows[:2, None], rows[1:3, None], rows[2:, None]), ALL),
    ],
    "jax.scipy.special": [
        ("dawsn erf erfc erfcx expit fresnel i0 i0e i1 i1e log_ndtr ndtr sici", (0.7,), VALUES),
        ("digamma entr exp1 expi factorial gamma gammaln loggamma spence", (0.7,), VALUES),
        ("erfinv logit ndtri", (0.7,), VALUES),
        ("log_softmax logsumexp softmax", (x,), ALL),
        ("beta betaln boxcox boxcox1p gammainc gammaincc kl_div owens_t", (0.7, 1.6), VALUES),
        ("poch rel_entr xlog1py xlogy", (0.7, 1.6), VALUES),
        ("comb", (4.3, 1.6), VALUES),
        ("hyp1f1", (0.7, 1.6, 0.4), VALUES),
        ("hyp2f1", (0.7, 1.3, 2.6, 0.4), VALUES),
        ("multigammaln", (2.7,), VALUES, {"d": 2}),
        ("bessel_jn", (0.7,), VALUES, {"v": 1}),
        ("wofz", (0.7 + 0.4j,), VALUES),
        # JAX differentiates these only in their last argument.
        ("betainc", (1.5, 2.5, 0.7), {"wrt": -1}),
        ("expn polygamma", (2, 0.7), VALUES),
        ("zeta", (2.5, 0.7), {"wrt": -1}),
    ],
    "jax.numpy": [
        ("abs arccos arcsin arcsinh arctan arctanh cbrt cos cosh exp exp2 expm1", (0.7,), VALUES),
        ("i0 log log10 log1p log2 modf reciprocal sin sinc sinh sqrt square tan", (0.7,), VALUES),
        ("arccosh frexp", (1.7,), VALUES),
        ("arctan2 copysign divide float_power fmax fmod heaviside hypot", (0.7, 1.6), VALUES),
        ("logaddexp logaddexp2 maximum power remainder", (0.7, 1.6), VALUES),
        ("ldexp", (0.7, 3), VALUES),
        ("angle", (0.7 + 0.4j,), VALUES),
        ("cumprod gradient max median prod sort std trapezoid unwrap var", (x,), ALL),
        ("nan_to_num nanmax nanmean nanmedian nanprod nanstd", (x,), ALL),
        ("convolve cross polyval", (x, y), ALL),
        ("average", (x, 0, positive), ALL),
        ("quantile", (x, 0.3), ALL),
        ("interp", (x, jnp.sort(y), other), ALL),
        ("corrcoef cov", (rows.T,), ALL),
        ("take", (x, labels), ALL),
        ("bincount", (labels[:3], x), ALL, {"length": 3}),
        ("polyfit", (rows[:, 0], rows[:, 1], 1), ALL),
        ("vander", (x,), ALL),
    ],
    "jax.numpy.linalg": [
        ("cond det eigvals inv slogdet", (square,), ALL),
        ("matrix_norm norm pinv qr svdvals", (rows,), ALL),
        ("cholesky", (covariance,), DEFINITE),
        ("eigh eigvalsh", (covariance,), SYMMETRIC),
        ("svd", (rows,), ALL, {"full_matrices": False}),
        ("lstsq solve", (square, x), ALL),
        ("matrix_power", (square, 3), ALL),
    ],
    "jax.scipy.linalg": [
        ("expm lu", (square,), ALL),
        ("polar", (square,), ALL, {"method": "svd"}),
        ("solve_triangular", (square, x), ALL),
        ("toeplitz", (x, y), ALL),
    ],
    "jax.scipy.stats": [
        ("cauchy.logpdf expon.logpdf laplace.logpdf logistic.logpdf", (0.7, 0.2, 1.3), VALUES),
        ("cauchy.cdf laplace.cdf norm.cdf norm.logcdf norm.logpdf", (0.7, 0.2, 1.3), VALUES),
        ("chi2.logpdf gamma.cdf gamma.logpdf gennorm.logpdf t.logpdf", (0.7, 2.6), VALUES),
        ("pareto.logpdf vonmises.logpdf", (1.7, 2.6), VALUES),
        ("beta.logpdf", (0.7, 1.6, 2.4), VALUES),
        ("truncnorm.logpdf", (0.7, -1.2, 1.9), VALUES),
        ("bernoulli.logpmf geom.logpmf poisson.logpmf", (1, 0.7), VALUES),
        ("binom.logpmf nbinom.logpmf", (0, 3, 0.7), VALUES),
        (
            "multivariate_normal.logpdf",
            (x, y, covariance),
            {"constraints": {2: "positive_definite"}},
        ),
        ("sem", (shares,), ALL),
    ],
    "jax.scipy.signal": [("detrend", (x,), ALL), ("fftconvolve", (x, y), ALL)],
    "jax.scipy.fft": [("dct", (x,), ALL)],
    "jax.scipy.ndimage": [("map_coordinates", (other, [positive], 1), ALL, {"mode": "nearest"})],
}


def normal(*shape, seed=0):
    return jnp.asarray(0.5 * np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def kernels():
    """The Pallas kernels with a gradient that JAX ships. Without their hardware, interpreted."""
    row = normal(2, 4, 32), normal(32, seed=1), normal(32, seed=2)
    heads = [normal(1, 128, 1, 16, seed=n) for n in range(3)]
    segments = jnp.arange(128)[None] // 48
    groups = normal(256, 128), normal(3, 128, 128, seed=1), jnp.array([100, 20, 136])
    for name, args in {
        "gpu.layer_norm.layer_norm": row,
        "gpu.rms_norm.rms_norm": row,
        "gpu.attention.mha": (*heads, segments),
        "tpu.megablox.gmm": groups,
        "tpu.flash_attention.flash_attention": [normal(1, 1, 128, 128, seed=n) for n in range(3)],
    }.items():
        yield from found("jax.experimental.pallas.ops", name, tuple(args), ALL | {"points": 96})
    prefix = "jax.experimental.pallas.ops.tpu.splash_attention"
    splash = importlib.import_module(prefix)
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((256, 256))])
    )
    args = tuple(normal(1, 256, 128, seed=n) for n in range(3))
    yield Call(prefix, attend, args, ALL | {"points": 96})


def found(module, name, args, options, keywords=None):
    """The call, unless this release lacks the function."""
    path, _, last = f"{module}.{name}".rpartition(".")
    try:
        function = getattr(importlib.import_module(path), last)
    except (ModuleNotFoundError, AttributeError):
        return
    yield Call(f"{path}.{last}", functools.partial(function, **keywords or {}), args, options)


def calls():
    for module, entries in TABLE.items():
        for names, *rest in entries:
            for name in names.split():
                yield from found(module, name, *rest)
    yield from kernels()
