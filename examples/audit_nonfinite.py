"""Confirm without jaxcheck what `audit.py` finds at singular points, and in kernels."""

import jax
import jax.numpy as jnp
from jax import nn
from jax.scipy import linalg, stats

ZEROS = jnp.zeros((3, 3))
# Points with no finite slope to compare with, or where one term of it overflows.
NOT_FINITE = {
    "sqrt, cbrt at 0": [(jnp.sqrt, 0.0), (jnp.cbrt, 0.0)],
    "arcsin, arccos, arccosh at 1": [(jnp.arcsin, 1.0), (jnp.arccos, 1.0), (jnp.arccosh, 1.0)],
    "angle, arctan2, power, float_power at 0": [
        (jnp.angle, 0j),
        *((lambda t, f=f: f(t, 0.0 * t), 0.0) for f in (jnp.arctan2, jnp.power, jnp.float_power)),
    ],
    "norm, matrix_norm, eigh, qr, svd, lu, polar, sem at zeros": [
        *((f, ZEROS) for f in (jnp.linalg.norm, jnp.linalg.matrix_norm, jnp.linalg.eigh)),
        *((f, ZEROS) for f in (jnp.linalg.qr, jnp.linalg.svd, linalg.lu, stats.sem)),
        (lambda a: linalg.polar(a, method="svd"), ZEROS),
    ],
    "eigvals of a matrix of -10": [(jnp.linalg.eigvals, ZEROS - 10)],
    "cond of a matrix that is singular to 1e-20": [
        (jnp.linalg.cond, jnp.array([[1, 1, 1], [1, 1, 1e-20], [1e-20] * 3]))
    ],
    "average with weights of 1e-20": [
        (lambda w: jnp.average(jnp.arange(3.0), 0, w), ZEROS[0] + 1e-20)
    ],
    "gennorm.logpdf(0, 0.1), gamma.cdf(1, 0)": [
        (lambda t: stats.gennorm.logpdf(t, 0.1), 0.0),
        (lambda t: stats.gamma.cdf(1.0, t), 0.0),
    ],
    "cauchy, laplace cdf and norm.logcdf at a scale of 0": [
        (lambda t, f=f: f(0.7, 0.2, t), 0.0)
        for f in (stats.cauchy.cdf, stats.laplace.cdf, stats.norm.logcdf)
    ],
    "cauchy, laplace, logistic, t, pareto logpdf at a parameter of 1e-19": [
        *(
            (lambda t, d=d: d.logpdf(0.7, 0.2, t), 1e-19)
            for d in (stats.cauchy, stats.laplace, stats.logistic)
        ),
        *(
            (lambda t, d=d, x=x: d.logpdf(x, t), 1e-19)
            for d, x in ((stats.t, 0.7), (stats.pareto, 1.7))
        ),
    ],
}


def not_finite():
    for words, calls in NOT_FINITE.items():
        count = 0
        for function, point in calls:
            value, pull_back = jax.vjp(function, point)
            is_finite = all(jnp.isfinite(y).all() for y in jax.tree.leaves(value))
            count += (
                is_finite
                and not jnp.isfinite(pull_back(jax.tree.map(jnp.ones_like, value))[0]).all()
            )
        print(f"{words}: {count} of {len(calls)} have a finite value, and a gradient that is not.")


def kernels():
    """Each kernel in Pallas's interpreter, beside what plain code gives."""
    from jax.experimental.pallas.ops.gpu.attention import mha
    from jax.experimental.pallas.ops.tpu import splash_attention as splash
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    rows, sizes = jnp.ones((256, 128)), jnp.array([100, 20, 136])
    y, pull_back = jax.vjp(lambda w: gmm(rows, w, sizes, interpret=True), jnp.ones((3, 128, 128)))
    (batched,) = jax.vmap(pull_back)(jnp.ones((3, *y.shape)))
    print(f"gmm: vmap of the pullback gives {batched[0, :, 0, 0]}, where {sizes} is right.")
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((256, 256))]), interpret=True
    )
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 256, 128))
    largest = abs(jax.grad(lambda k: attend(1e8 * q, k, v).sum())(k)).max()
    print(
        f"splash: with queries of 1e8 the weights are one-hot, but a key's slope is {largest:.3g}."
    )
    for length in (32, 48):
        q = jnp.sin(jnp.arange(16.0 * length)).reshape(1, length, 1, 16)
        kernel = jax.grad(lambda v, q=q: mha(q, q, v, None, interpret=True).sum())(q)
        plain = jax.grad(lambda v, q=q: nn.dot_product_attention(q, q, v, scale=1.0).sum())(q)
        print(f"mha at length {length}: {kernel[0, 0, 0, 0]:.6g}, plainly {plain[0, 0, 0, 0]:.6g}.")


if __name__ == "__main__":
    not_finite()
    kernels()
