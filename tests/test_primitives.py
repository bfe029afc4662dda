"""What jaxcheck assumes of JAX, held against the version that is installed."""

import contextlib
import inspect
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on, scheduling_groups, xla_metadata
from jax.experimental import pallas as pl
from jax.extend import core
from jax.interpreters import ad, mlir

import jaxcheck
from jaxcheck._jaxpr import compat, grids, hosting, primitives, rules, structure, twins
from jaxcheck._jaxpr.precision import algorithm_dtype, matmul_dtype
from jaxcheck._jaxpr.primitives import Kind

# Some of these modules change global state, so another process imports them.
LIST_PRIMITIVES = """
import importlib, json, pathlib, re, sys
import jax
from jax.extend import core
root = pathlib.Path(jax.__file__).parent
for file in root.rglob("*.py"):
    if re.search(r"Primitive\\(|_p = ", file.read_text("utf-8")) and "jax2tf" not in file.parts:
        parts = file.relative_to(root.parent).with_suffix("").parts
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
modules = [x for name, x in list(sys.modules.items()) if name.startswith("jax.")]
values = [value for module in modules for value in vars(module).values()]
print(json.dumps([x.name for x in values if isinstance(x, core.Primitive)]))
"""
ONLY_IN_OLDEST = """
    atomic_cas atomic_rmw box_get box_set call closed_call core_map debug_barrier_p
    elementwise_inline_asm_p fusible inline_mgpu_p jaxpr_call log_extend log_read max_contiguous
    new_box new_log pbroadcast_done pbroadcast_start psum_start reduced_vary_cast_p
    set_max_registers_p shard_alike unique unreduced_psum_start unreduced_reduce_scatter_start
    vary_unreduced_cast_p wgmma_accumulator_deref_p wgmma_accumulator_store_p
"""
ONLY_IN_NEWEST = """
    acospi asinpi atan2pi atanpi barrier_arrive_and_wait compute_on_done conv cospi dot_general_ext
    dynamic_update_slice_async_done dynamic_update_slice_async_start exp2m1 fma fmuladd
    has_memory_space inline_mgpu log2 log2p1 matmul_lhs_fifo matmul_pop_fifo mma
    mosaic_gpu_reduce_max mosaic_gpu_reduce_min mosaic_gpu_reduce_prod mosaic_gpu_reduce_sum
    one_minus_square pbroadcast_dynamic pmax_scatter pmin_scatter polynomial program_order pxor
    random_gamma_grad random_poisson raw_bits reduced_vary_cast relayout request_p_state scan_count
    set_max_registers sinpi store tanpi thunky.all_gather thunky.all_reduce thunky.all_to_all
    thunky.async_done thunky.async_start thunky.call_jax thunky.call_thunky_nested
    thunky.collective_group thunky.collective_permute thunky.cond thunky.copy thunky.custom_call
    thunky.inline_constant thunky.memset thunky.memzero thunky.ptx_kernel thunky.reduce_scatter
    thunky.while unreduced_pmax unreduced_pmin vary_unreduced_cast wait_gmem_to_smem
    wgmma_accumulator_deref wgmma_accumulator_store
"""
on_newest = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs JAX 0.12")
X = jnp.linspace(0.3, 1.4, 4)


def test_the_table_has_every_primitive_of_jax_once_and_no_other():
    run = subprocess.run([sys.executable, "-c", LIST_PRIMITIVES], capture_output=True, check=True)
    installed, table = set(json.loads(run.stdout.splitlines()[-1])), set(primitives.TABLE)
    assert sum(len(names.split()) for names in primitives.ROWS.values()) == len(table)
    assert installed - table == set()
    oldest, newest = set(ONLY_IN_OLDEST.split()), set(ONLY_IN_NEWEST.split())
    absent = {(0, 10): newest, (0, 11): oldest | newest}.get(jax.__version_info__[:2], oldest)
    assert table - installed - absent == set()
    assert set(twins.FORMULAS) == primitives.named(Kind.TWIN)


def offloaded(f):
    is_new = "out_memory_spaces" in inspect.signature(compute_on.compute_on).parameters
    wrap = compute_on.compute_on if is_new else compute_on.compute_on2
    return wrap(f, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def with_vjp(f):
    ruled = jax.custom_vjp(f)
    ruled.defvjp(lambda x: (f(x), x), lambda x, g: (g * jnp.cos(x),))
    return ruled


def with_jvp(f):
    ruled = jax.custom_jvp(f)
    ruled.defjvps(lambda t, y, x: t * jnp.cos(x))
    return ruled


CALLERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "custom_vmap": jax.custom_batching.sequential_vmap,
    "composite": lambda f: lax.composite(f, "test.sine"),
    "compute_on": offloaded,
    "xla_metadata_call": lambda f: scheduling_groups.xla_metadata_call(f, label="sine"),
    "traced": lambda f: jax.jit(f).trace(X) if jax.__version_info__ >= (0, 12) else jax.jit(f),
    "custom_root": lambda f: lambda x: lax.custom_root(lambda y: y - x, x, lambda *_: f(x), solved),
    "linear_solve": lambda f: lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: f(b)),
    "platform_dependent": lambda f: lambda x: lax.platform_dependent(x, tpu=jnp.cos, default=f),
}


def solved(linear, y):
    return y / linear(jnp.ones_like(y))


@pytest.mark.parametrize("caller", CALLERS)
def test_the_body_of_each_kind_of_call_is_where_the_table_says(caller):
    jaxpr = jax.make_jaxpr(CALLERS[caller](lambda x: lax.sin(x)))(X)
    (nesting,) = (x for x in structure.nestings(jaxpr) if x[-1].primitive.name == "sin")
    assert nesting[:-1] and all(map(structure.as_call, nesting[:-1]))


def test_the_parameters_of_loops_kernels_and_rules_are_where_they_are_read():
    def only(f, *args):
        return jax.make_jaxpr(f)(*args).eqns[-1]

    scan = only(lambda a, c: lax.scan(lambda c, x: (a * c + x, c), c, X), 1.0, 2.0)
    assert structure.scan_layout(scan) == (1, 1)
    loop = only(lambda a, b: lax.while_loop(lambda x: x < a, lambda x: x + b, 0.0), 1.0, 2.0)
    assert structure.split_while(loop, "abx") == (["a"], ["b"], ["x"])
    assert structure.can_run_on(loop)
    block = pl.BlockSpec((2,), lambda i: (i,))
    call = pl.pallas_call(lambda x, y: None, X, grid=(2,), in_specs=[block], out_specs=block)
    grid = grids.of(only(jax.vmap(call), jnp.stack([X] * 3)))
    assert (grid.sizes, grid.own, grid.operands, len(grid.specs)) == ((3, 2), [1], 1, 2)
    for wrap, kind in [(with_vjp, "custom_vjp"), (with_jvp, "custom_jvp")]:
        rule = rules.rule(only(wrap(lambda x: jnp.sin(x)), X))
        assert (rule.kind, rule.function.file, rule.derivative.file) == (kind, __file__, __file__)
    assert rules.is_root(only(CALLERS["custom_root"](lambda x: x), X))
    assert compat.is_checkpoint(only(jax.checkpoint(jnp.sin), X))


def test_an_unknown_primitive_that_carries_code_is_named():
    wrapped, body = core.Primitive("wrapped"), jax.make_jaxpr(jnp.sin)(X)
    wrapped.def_abstract_eval(lambda x, code: x)
    mlir.register_lowering(wrapped, mlir.lower_fun(lambda x, code: jnp.sin(x), False))
    ad.defjvp(wrapped, lambda t, x, code: t * jnp.cos(x))
    report = jaxcheck.check(lambda x: wrapped.bind(x, code=body), X)
    assert "does not know the primitive wrapped" in report.notes[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.jit(offloaded(jnp.tanh))(x),
        lambda x: xla_metadata.set_xla_metadata(jnp.tanh(x), label="gate"),
    ],
)
def test_what_only_annotates_a_computation_is_widened(f):
    assert jaxcheck.check(f, X.astype("bfloat16")).leaves[0].resolution < 1e-5


@on_newest
def test_a_fused_multiply_add_absorbs_as_a_sum_does():
    with jax.enable_x64(True):
        assert jaxcheck.check(lambda x: jnp.log(lax.fma(x, x, jnp.ones(1))), jnp.array([1e-9]))


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        (None, "float16"),
        ("highest", None),
        (lax.DotAlgorithmPreset.F64_F64_F64, None),
        (lax.DotAlgorithmPreset.BF16_BF16_F32_X6, None),
        (lax.DotAlgorithmPreset.TF32_TF32_F32, "float16"),
        (lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32, "float8_e5m2"),
        (lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32), None),
        (lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), "bfloat16"),
    ],
)
def test_a_dot_algorithm_sets_the_precision_on_a_gpu(precision, dtype):
    (dot,) = jax.make_jaxpr(lambda a: lax.dot(a, a, precision=precision))(X).eqns
    found = algorithm_dtype(dot) or matmul_dtype(dot, np.dtype("float16"))
    assert (found and found.name) == dtype


def test_the_host_does_not_stand_in_for_what_a_tpu_computes_otherwise():
    def obstacle(f):
        return hosting.obstacle(jax.make_jaxpr(f)(X))

    def noisy(impl):
        return lambda x: x * jax.random.bernoulli(jax.random.key(0, impl=impl))

    assert "approx_top_k" in obstacle(lambda x: lax.approx_max_k(x, 2))
    assert "random_bits" in obstacle(noisy("rbg")) and obstacle(noisy("unsafe_rbg"))
    assert not obstacle(noisy("threefry2x32"))


def test_running_out_of_memory_is_seen_in_the_search_for_a_convolution():
    start = "Failed to determine best cudnn convolution algorithm for:\n%conv\n\nOriginal error: "
    assert compat.is_out_of_memory(RuntimeError(start + "RESOURCE_EXHAUSTED: Out of memory"))
    assert not compat.is_out_of_memory(RuntimeError("callback failed:\nValueError: out of memory"))


def square_root(solve, factor=1.0):
    def root(a):
        solver = lambda f, x: solve(f, x, a)  # noqa: E731
        scaled = lambda linear, y: factor * solved(linear, y)  # noqa: E731
        return lax.custom_root(lambda x: x * x - a, jnp.ones_like(a), solver, scaled)

    return root


def to_a_tolerance(f, x, a):
    return lax.while_loop(lambda x: jnp.abs(f(x)) > 1e-4, lambda x: x - 0.3 * f(x), x)


def in_a_kernel(f, x, a):
    def kernel(a, out):
        out[...] = jnp.sqrt(a[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((1,), a.dtype))(a[None])[0]


@pytest.mark.parametrize("solve", [to_a_tolerance, in_a_kernel])
def test_a_root_is_judged_by_its_tangent_solve(solve):
    assert jaxcheck.check(square_root(solve), X[1]).verdict == "pass"
    assert jaxcheck.check_rules(square_root(solve), X[1])["custom_root"].verdict == "pass"
    (culprit,) = jaxcheck.check(square_root(solve, 0.5), X[1]).culprits
    assert (culprit.name, culprit.file) == ("custom_root", __file__)
    assert "tangent_solve" in culprit.explanation


def test_a_root_whose_solver_has_an_input_of_its_own_is_not_accused():
    def root(a):
        known = jnp.sqrt(a)
        return lax.custom_root(lambda x: x * x - a, 1.0, lambda f, x: known, solved)

    assert jaxcheck.check(root, X[1]).verdict == "pass"
    assert jaxcheck.check_rules(root, X[1])["custom_root"].verdict == "inconclusive"


@contextlib.contextmanager
def flags(*names):
    for name in names:
        jax.config.update(name, True)
    try:
        yield
    finally:
        for name in names:
            jax.config.update(name, False)


@on_newest
@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_a_rule_for_recomputing_is_checked_under_its_checkpoint(factor):
    with flags("jax_custom_vjp3", "jax_remat3"):

        def recompute(_, x):
            return jnp.sin(x), factor * jnp.cos(x)

        sine = with_vjp(lambda x: jnp.sin(x))
        sine.defremat(lambda x: (jnp.sin(x), None), recompute, lambda cosine, g: (cosine * g,))
        reports = jaxcheck.check_rules(jax.checkpoint(lambda x: jnp.tanh(sine(x))), X)
    assert reports.ok == (factor == 1)
    assert ("recompute (test_primitives.py" in str(reports)) == (factor != 1)
