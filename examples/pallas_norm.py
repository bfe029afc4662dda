"""Check a Pallas RMS norm in bfloat16 against a plain implementation, on a CPU.

The kernels need no `interpret=True`: where they cannot be compiled, jaxcheck interprets them.
The faulty backward kernel overwrites the gain's gradient in each block, where it should add to it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jaxcheck

ROWS, WIDTH, BLOCK, EPSILON = 32, 128, 16, 1e-6
BY_ROWS = pl.BlockSpec((BLOCK, WIDTH), lambda block: (block, 0))
WHOLE = pl.BlockSpec((1, WIDTH), lambda block: (0, 0))


def normalised(x):
    x = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + EPSILON)
    return x * scale, scale


def plain_norm(x, gain):
    return (normalised(x)[0] * gain).astype(x.dtype)


def forward_kernel(x, gain, out):
    out[...] = plain_norm(x[...], gain[...])


def backward_kernel(faulty, x, gain, cotangent, by_x, by_gain, total):
    @pl.when(pl.program_id(0) == 0)
    def _():
        total[...] = jnp.zeros_like(total)

    (unit, scale), weights = normalised(x[...]), cotangent[...].astype(jnp.float32)
    by_unit = weights * gain[...]
    along = jnp.mean(by_unit * unit, axis=1, keepdims=True)
    by_x[...] = (scale * (by_unit - unit * along)).astype(by_x.dtype)
    total[...] = jnp.sum(weights * unit, axis=0, keepdims=True) + (0 if faulty else total[...])
    by_gain[...] = total[...].astype(by_gain.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x, gain, faulty=False):
    layout = {"grid": (ROWS // BLOCK,), "in_specs": [BY_ROWS, WHOLE], "out_specs": BY_ROWS}
    return pl.pallas_call(forward_kernel, like(x), **layout)(x, gain)


def rms_norm_bwd(faulty, residuals, cotangent):
    return pl.pallas_call(
        functools.partial(backward_kernel, faulty),
        tuple(map(like, residuals)),
        grid=(ROWS // BLOCK,),
        in_specs=[BY_ROWS, WHOLE, BY_ROWS],
        out_specs=(BY_ROWS, WHOLE),
        scratch_shapes=[pltpu.VMEM((1, WIDTH), jnp.float32)],
    )(*residuals, cotangent)


rms_norm.defvjp(lambda x, gain, faulty: (rms_norm(x, gain, faulty), (x, gain)), rms_norm_bwd)


def like(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def main():
    rng = np.random.default_rng(0)
    x, gain = (jnp.asarray(rng.standard_normal((rows, WIDTH)), "bfloat16") for rows in (ROWS, 1))
    reports = []
    for faulty in (False, True):
        kernel = functools.partial(rms_norm, faulty=faulty)
        reports.append(jaxcheck.compare(kernel, plain_norm, x, gain))
        print(reports[-1], end="\n\n")
    return reports


if __name__ == "__main__":
    main()
