"""JAX's own fused operations, and kernels on a mesh of cores."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters.mlir import _platform_specific_lowerings
from jax._src.lax import windowed_reductions
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import mosaic_gpu, tpu
from jax.interpreters import mlir

import jaxcheck
from tests.kernels.test_closed import normal, off_by

BOTH = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "wrong")])


@contextlib.contextmanager
def lowered_on_cpu(rules):
    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, rule, platform="cpu")
    jax.clear_caches()
    try:
        yield
    finally:
        for primitive in rules:
            del _platform_specific_lowerings["cpu"][primitive]
        jax.clear_caches()


def with_slope(forward, slope, factor):
    @jax.custom_vjp
    def fused(x):
        return forward(x)

    fused.defvjp(lambda x: (fused(x), x), lambda x, g: (g * slope(x),))
    return lambda x: fused(off_by(factor)(x))


@pytest.mark.slow
@BOTH
def test_cudnn_attention_gets_a_verdict_with_plain_code_for_its_kernels(
    monkeypatch, factor, verdict
):
    def attend(scale, *qkv):
        q, k, v = (x.astype("float32") for x in qkv)
        logits = scale * jnp.einsum("btnh,bsnh->bnts", q, k)
        out = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), v)
        return out.astype("bfloat16"), jax.nn.logsumexp(logits, -1)

    def forward(q, k, v, *_, scale, is_training, **params):
        return attend(scale, q, k, v)[: 1 + is_training]

    def backward(q, k, v, *rest, scale, **params):
        dq, dk, dv = jax.vjp(lambda *qkv: attend(scale, *qkv)[0], q, k, v)[1](rest[-1])
        return dq, off(dk), dv

    def off(x):
        return (factor * x.astype("float32")).astype(x.dtype)

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *args, **kwargs: None)
    rules = {
        cudnn._dot_product_attention_fwd_p: mlir.lower_fun(forward),
        cudnn._dot_product_attention_bwd_p: mlir.lower_fun(backward),
    }
    qkv = [normal(1, 32, 2, 16, seed=n) for n in range(3)]
    with lowered_on_cpu(rules):
        report = jaxcheck.check(
            lambda *x: jax.nn.dot_product_attention(*x, implementation="cudnn"), *qkv
        )
    assert [leaf.verdict for leaf in report.leaves] == ["pass", verdict, "pass"]


@BOTH
@pytest.mark.parametrize("name", ["scaled_dot", "scaled_matmul"])
def test_a_product_of_scaled_blocks_is_judged_by_its_formula(name, factor, verdict):
    fp8, ones = jnp.float8_e4m3fn, jnp.ones((1, 4, 2), jnp.float8_e8m0fnu)
    scales = jnp.exp2(jnp.arange(8.0) % 3).reshape(1, 4, 2)
    b = normal(1, 4, 64, seed=1).astype(fp8)

    @jax.custom_vjp
    def product(a):
        a, own = a.astype(fp8), scales.astype(ones.dtype)
        if name == "scaled_matmul":
            return jax.nn.scaled_matmul(a, b, ones, own)
        numbers = ((2,), (2,)), ((0,), (0,))
        options = {"dimension_numbers": numbers, "preferred_element_type": jnp.float32}
        return lax.scaled_dot(a, b, lhs_scale=ones, rhs_scale=own, **options)

    whole = b.astype("float32") * jnp.repeat(scales, 32, -1)
    product.defvjp(lambda a: (product(a), None), lambda _, g: (factor * g @ whole,))
    a = normal(1, 4, 64, dtype="float32")
    try:
        product(a)
    except NotImplementedError:
        pytest.skip("this JAX cannot run it on a CPU")
    assert jaxcheck.check(product, a).verdict == verdict


@BOTH
def test_ragged_dot_and_custom_partitioning_are_widened(factor, verdict):
    sine, sizes = custom_partitioning(lambda x: jnp.sin(x)), jnp.array([3, 0, 5], "int32")
    sine.def_partition(partition=None, sharding_rule="i j -> i j")
    fused = with_slope(sine, jnp.cos, factor)
    report = jaxcheck.check(
        lambda x, w: lax.ragged_dot(fused(x), w, sizes), normal(8, 4), normal(3, 4, 2)
    )
    assert [leaf.verdict for leaf in report.leaves] == [verdict, "pass"]
    assert report.leaves[1].resolution < 1e-5


def on_two_cores(x):
    def body(x, out, buffer):
        row = lax.axis_index("core")
        tpu.sync_copy(x.at[row], buffer)
        buffer[...] = jnp.sin(buffer[...])
        tpu.sync_copy(buffer, out.at[row])

    make = getattr(tpu, "create_tensorcore_mesh", None) or tpu.TensorCoreMesh
    mesh, scratch = make(axis_name="core", num_cores=2), [tpu.VMEM(x.shape[1:], x.dtype)]
    return pl.kernel(body, jax.typeof(x), mesh=mesh, scratch_types=scratch)(x)


def on_a_gpu_grid(x):
    def body(x, out):
        row = lax.axis_index("rows")
        out[row] = jnp.sin(x[row])

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return mosaic_gpu.kernel(body, out_type=like, grid=(2,), grid_names=("rows",))(x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("forward", [on_two_cores, on_a_gpu_grid])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "wrong")])
def test_a_kernel_on_a_mesh_is_interpreted_and_widened(forward, factor, verdict):
    report = jaxcheck.check(with_slope(forward, jnp.cos, factor), normal(2, 4))
    assert report.verdict == verdict
    assert "interpreted" in report.notes[0] and "test_fused.py" in report.notes[0]


@BOTH
def test_a_gpu_kernel_with_barriers_is_judged_where_jax_can_interpret_it(factor, verdict):
    def forward(x):
        def body(x, out, buffer, barrier):
            mosaic_gpu.copy_gmem_to_smem(x, buffer, barrier)
            mosaic_gpu.barrier_wait(barrier)
            out[...] = jnp.sin(buffer[...])

        scratch = [mosaic_gpu.SMEM(x.shape, x.dtype), mosaic_gpu.Barrier()]
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return mosaic_gpu.kernel(body, out_type=like, scratch_types=scratch)(x)

    f, x = with_slope(forward, jnp.cos, factor), normal(512)
    if hasattr(mosaic_gpu, "InterpretGPUParams"):
        assert jaxcheck.check(f, x).verdict == verdict
    else:
        with pytest.raises(jaxcheck.UsageError, match="other hardware"):
            jaxcheck.check(f, x)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="JAX has one lowering for it")
@pytest.mark.filterwarnings("ignore:Using reduced precision")
@pytest.mark.parametrize("operation", [lax.max, lax.min])
def test_pooled_tangents_keep_their_digits_as_a_gpu_lowers_them(operation):
    def f(x):
        start = -jnp.inf if operation is lax.max else jnp.inf
        return jnp.tanh(lax.reduce_window(jnp.sin(x), start, operation, (3,), (2,), "SAME"))

    rule = windowed_reductions._select_and_gather_add_lowering
    with lowered_on_cpu({windowed_reductions.select_and_gather_add_p: rule}):
        report = jaxcheck.check(f, normal(9, dtype=np.float32), modes=("fwd",))
    assert report.verdict == "pass" and report.leaves[0].max_abs_error < 1e-10
