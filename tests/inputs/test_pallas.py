"""Pallas kernels of every layout, and those that JAX ships, each sound and with a small fault."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import jaxcheck
from jaxcheck._jaxpr import pallas, structure
from tests.helpers import OLDEST_JAX, line_of, randn, tap, with_rule

half = functools.partial(randn, dtype="bfloat16")


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def sine(x):
    return jnp.sin(x.astype("float32")).astype(x.dtype)


def with_scratch(x, interpret):
    def kernel(x, out, spare):
        spare[...] = x[...].astype("float32")
        out[...] = jnp.sin(spare[...]).astype(out.dtype)

    scratch = [pltpu.VMEM(x.shape, jnp.float32)]
    return pl.pallas_call(kernel, like(x), scratch_shapes=scratch, interpret=interpret)(x)


def with_prefetch(x, interpret):
    def kernel(order, x, out):
        out[...] = sine(x[...])

    block = pl.BlockSpec((2, 8), lambda i, order: (order[i], 0))
    layout = pltpu.PrefetchScalarGridSpec(1, (2,), [block], block)
    call = pl.pallas_call(kernel, like(x), grid_spec=layout, interpret=interpret)
    return call(jnp.array([1, 0]), x)


def by_rows(x, out):
    out[pl.program_id(0)] = sine(x[pl.program_id(0)]) * (pl.num_programs(0) == 4)


def with_dynamic_grid(x, interpret):
    rows = jnp.isfinite(x[:, 0]).sum()
    return pl.pallas_call(by_rows, like(x), grid=(rows,), interpret=interpret)(x)


def under_vmap(x, interpret):
    call = pl.pallas_call(by_rows, like(x[:, :4]), grid=(4,), interpret=interpret)
    return jax.vmap(call, 1, 1)(x.reshape(4, 2, 4)).reshape(x.shape)


def in_place(x, interpret):
    def kernel(_, out):
        out[...] = sine(out[...])

    return pl.pallas_call(kernel, like(x), input_output_aliases={0: 0}, interpret=interpret)(x)


def with_dma(x, interpret):
    def kernel(x, out):
        def scoped(buffer, semaphore):
            pltpu.async_copy(x, buffer, semaphore).wait()
            out[...] = sine(buffer[...])

        pl.run_scoped(scoped, pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA)

    anywhere = [pl.BlockSpec(memory_space=pl.ANY)]
    return pl.pallas_call(kernel, like(x), in_specs=anywhere, interpret=interpret)(x)


def on_a_mesh(x, interpret):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    local = functools.partial(with_scratch, interpret=interpret)
    return jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)(x)


def on_a_typed_mesh(x, interpret):
    def kernel(x, out):
        out[...] = sine(x[...])

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    local = lambda x: pl.pallas_call(kernel, jax.typeof(x), interpret=interpret)(x)  # noqa: E731
    return jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x)


def ruled(layout, factor, interpret=True):
    def kernel_sine(x):
        return layout(x, interpret)

    slope = lambda g, x: (factor * jnp.cos(x.astype("float32")) * g).astype(g.dtype)  # noqa: E731
    return with_rule(kernel_sine, slope)


LAYOUTS = [
    with_scratch,
    with_prefetch,
    with_dynamic_grid,
    under_vmap,
    in_place,
    with_dma,
    on_a_mesh,
    pytest.param(
        on_a_typed_mesh,
        marks=pytest.mark.skipif(
            jax.__version_info__ < (0, 12, 2), reason="JAX cannot interpret it"
        ),
    ),
]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kernel_is_widened(layout):
    report = jaxcheck.check(ruled(layout, 1), half(4, 8))
    assert report.verdict == "pass" and report.leaves[0].resolution < 1e-5 and not report.notes
    report = jaxcheck.check(ruled(layout, 1.001, interpret=False), half(4, 8))
    assert report.verdict == "wrong" and report.culprits[0].name == "kernel_sine"


def test_a_kernel_in_the_tpu_interpreter_is_widened():
    for factor, verdict in [(1, "pass"), (1.001, "wrong")]:
        op = ruled(with_dma, factor, pltpu.InterpretParams())
        assert jaxcheck.check(op, half(4, 8)).verdict == verdict


def test_a_kernel_for_absent_hardware_is_interpreted_with_a_note_on_its_line():
    (note,) = jaxcheck.check(ruled(with_scratch, 1, interpret=False), half(4, 8)).notes
    assert f"kernel (test_pallas.py:{line_of(with_scratch, 'def kernel')})" in note
    assert "interpreted" in note


def test_a_kernel_is_compiled_only_for_its_own_hardware():
    def platforms(function):
        (eqn,) = jax.make_jaxpr(function)(half(4, 8)).eqns
        return [name for name in ("cpu", "gpu", "tpu") if pallas.can_compile(eqn, name)]

    plain = functools.partial(pl.pallas_call, by_rows, like(half(4, 8)), grid=(4,))
    # JAX 0.12 has dropped Triton, which compiled such a kernel for a GPU.
    assert platforms(plain()) == ["gpu"] * (jax.__version_info__ < (0, 12)) + ["tpu"]
    assert platforms(plain(compiler_params=pltpu.CompilerParams())) == ["tpu"]
    assert platforms(lambda x: with_scratch(x, False)) == ["tpu"]
    norm, *args = layer_norm()
    eqns = structure.walk(jax.make_jaxpr(norm)(*args))
    kernel = next(eqn for eqn in eqns if eqn.primitive.name == "pallas_call")
    assert pallas.can_compile(kernel, "gpu") and not pallas.can_compile(kernel, "tpu")


def test_a_kernel_that_cannot_be_interpreted_is_refused():
    def kernel(x, out):
        pltpu.prng_seed(0)
        out[...] = x[...]

    op = with_rule(lambda x: pl.pallas_call(kernel, like(x))(x), lambda g, x: g)
    with pytest.raises(jaxcheck.UsageError, match=r"other hardware.*prng_seed"):
        jaxcheck.check(op, half(4, 8))


def shipped(name):
    try:
        return importlib.import_module(f"jax.experimental.pallas.ops.{name}")
    except ModuleNotFoundError:
        if jax.__version_info__[:2] <= OLDEST_JAX:
            raise
        pytest.skip(f"JAX {jax.__version__} does not ship {name}")


def layer_norm():
    return shipped("gpu.layer_norm").layer_norm, half(2, 4, 32), half(32, seed=1), half(32, seed=2)


def rms_norm():
    return shipped("gpu.rms_norm").rms_norm, half(2, 4, 32), half(32, seed=1), half(32, seed=2)


def mha():
    attend = functools.partial(shipped("gpu.attention").mha, segment_ids=None, sm_scale=0.25)
    return functools.partial(attend, causal=True), *(half(1, 128, 1, 16, seed=n) for n in range(3))


def gmm():
    sizes = jnp.array([100, 0, 156], "int32")
    multiply = shipped("tpu.megablox").gmm
    return lambda x, w: multiply(x, w, sizes), half(256, 128), half(3, 128, 128, seed=1)


def splash():
    module = shipped("tpu.splash_attention")
    mask = module.MultiHeadMask([module.CausalMask((256, 256))])
    attend = module.make_splash_mha_single_device(mask, block_sizes=module.BlockSizes.get_default())
    return attend, *(half(1, 256, 128, seed=n, scale=0.3) for n in range(3))


@pytest.mark.slow
@pytest.mark.parametrize("build", [layer_norm, rms_norm, mha, gmm, splash])
def test_a_shipped_kernel_in_bfloat16(build):
    kernel, *args = build()
    report = jaxcheck.check(kernel, *args)
    assert report.verdict == "pass" and max(leaf.resolution for leaf in report.leaves) < 1e-2
    assert "unknown line" not in str(report)
    report = jaxcheck.check(lambda x, *rest: kernel(tap(lambda g: 1.03 * g)(x), *rest), *args)
    assert [leaf.verdict for leaf in report.leaves] == ["wrong", *["pass"] * (len(args) - 1)]
    assert "unknown line" not in str(report)
    assert [culprit.name for culprit in report.culprits] == ["tapped"]
