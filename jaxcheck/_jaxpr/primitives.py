"""The one table of JAX's primitives: how each is run again, and what else is known of it.

It covers every supported version of JAX, and tests hold it against the installed one. A new
primitive takes one name in one row. Another library's primitive is treated as `Kind.FOREIGN`.
"""

import enum
import functools
import operator
from typing import Any, NamedTuple

import jax
from jax.extend import core


class Kind(enum.Enum):
    """How an operation is run in float64."""

    PLAIN = "it is issued again, on wide inputs"
    NARROW = "it depends on the bits or the dtype of its inputs, and so keeps them"
    CALL = "the jaxpr that it calls is entered"
    RULE = "the same, for a function with a custom derivative"
    CONTROL = "it is rebuilt around its jaxprs"
    KERNEL = "it is interpreted, if all the operations in it are plain"
    TWIN = "the plain formula in `twins` takes its place"
    CLOSED = "it cannot be, since its arithmetic is out of sight"
    HARDWARE = "it cannot be, and so neither can the kernel that holds it"
    FOREIGN = "its implementation is entered if that is JAX code, and otherwise it is closed"


class Trait(enum.Flag):
    NONE = 0
    # Each element of the result comes from the elements of the inputs in the same place.
    ELEMENTWISE = enum.auto()
    # The result holds values of the first input; all of them, only laid out anew or repeated.
    COPIES, LAYOUT = enum.auto(), enum.auto()
    # The result may dwarf, and so absorb, a small change of an input.
    ABSORBS = enum.auto()
    # Its terms may cancel. A solver is exact for a matrix that is off by a rounding.
    CANCELS = enum.auto()
    # It adds terms up, multiplies them, or does both as a matrix product.
    SUM, PRODUCT, MATMUL = enum.auto(), enum.auto(), enum.auto()
    REDUCTION, CUMULATIVE, WINDOW = enum.auto(), enum.auto(), enum.auto()
    ORDERING, COMPARISON = enum.auto(), enum.auto()
    # It is linear on every piece, or constant on every piece.
    SELECTION, STAIRCASE = enum.auto(), enum.auto()
    # It puts values in order, or picks some by their rank. Of equal ones, the first comes first.
    RANKS = enum.auto()
    # Its time grows as that of a transcendental function, a sort or a factorisation.
    SLOW, SORTS, CUBIC = enum.auto(), enum.auto(), enum.auto()
    # XLA sums a series for it, with no limit on the terms.
    SERIES = enum.auto()
    CALLBACK, PRINTS = enum.auto(), enum.auto()
    SUMS_DEVICES = enum.auto()
    # Blocks of a kernel that run at the same time may use it on the same memory.
    ATOMIC = enum.auto()
    # It is a call, whose author may replace its body under some transformation.
    OVERRIDDEN = enum.auto()
    # A TPU computes another function for it than a CPU does.
    UNPORTABLE = enum.auto()


class Entry(NamedTuple):
    """`bodies` names the parameters that hold a call's jaxpr, in one version of JAX or another."""

    kind: Kind
    traits: Trait = Trait.NONE
    bodies: tuple[str, ...] = ()


def _plain(traits: str = "NONE") -> Entry:
    return Entry(Kind.PLAIN, functools.reduce(operator.or_, (Trait[x] for x in traits.split())))


ROWS = {
    _plain("ELEMENTWISE"): """
        acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi cbrt complex conj
        digamma div erf_inv erfc exp2 exp2m1 expm1 imag integer_pow is_finite lgamma log1p log2
        log2p1 neg not or real rsqrt select_n sinh sinpi sqrt square tan tanpi xor""",
    _plain("ELEMENTWISE SLOW"): "erf log logistic pow sin tanh",
    _plain("ELEMENTWISE ABSORBS"): "cosh cospi",
    _plain("ELEMENTWISE ABSORBS SLOW"): "cos exp",
    _plain("ELEMENTWISE ABSORBS CANCELS"): "fma fmuladd polynomial",
    _plain("ELEMENTWISE ABSORBS CANCELS SUM"): "add add_any sub",
    _plain("ELEMENTWISE CANCELS"): "one_minus_square",
    _plain("ELEMENTWISE PRODUCT"): "mul",
    _plain("ELEMENTWISE COMPARISON ORDERING"): "ge gt le lt",
    _plain("ELEMENTWISE COMPARISON"): "eq ne",
    _plain("ELEMENTWISE SELECTION"): "abs clamp max min rem",
    _plain("ELEMENTWISE STAIRCASE"): "ceil floor round sign",
    _plain("ELEMENTWISE COPIES"): "convert_element_type name xla_metadata_value",
    _plain("ELEMENTWISE COPIES LAYOUT"): "copy",
    _plain("COPIES LAYOUT"): "broadcast_in_dim reshape rev squeeze transpose",
    _plain("COPIES"): """
        dynamic_slice gather get masked_load pvary relayout reshard sharding_constraint slice split
        stop_gradient tile unstack""",
    _plain("REDUCTION"): "reduce_and reduce_or reduce_prod",
    _plain("REDUCTION SELECTION"): "reduce_max reduce_min",
    _plain("REDUCTION ABSORBS CANCELS SUM"): "reduce_sum",
    _plain("CUMULATIVE"): "cumlogsumexp cumprod",
    _plain("CUMULATIVE SELECTION"): "cummax cummin",
    _plain("CUMULATIVE ABSORBS SUM"): "cumsum",
    _plain("WINDOW ABSORBS SUM"): "reduce_window_sum",
    _plain("WINDOW SELECTION"): "reduce_window_max reduce_window_min",
    _plain("SELECTION"): "scatter-max scatter-min",
    _plain("RANKS"): "argmax argmin",
    _plain("RANKS SELECTION"): "top_k",
    _plain("RANKS SELECTION SORTS"): "sort",
    _plain("ABSORBS SUM"): "scatter-add",
    _plain("MATMUL PRODUCT ABSORBS SUM"): "conv_general_dilated dot_general ragged_dot_general",
    _plain("CANCELS SORTS"): "fft",
    _plain("CANCELS CUBIC"): "triangular_solve",
    _plain("CUBIC"): "cholesky eig eigh lu qr schur svd",
    _plain("SERIES"): "igamma igamma_grad_a igammac",
    _plain("PRINTS"): "debug_callback debug_print inspect_sharding",
    _plain("SUMS_DEVICES"): """
        psum psum_invariant reduce_scatter unreduced_psum unreduced_reduce_scatter""",
    _plain("ATOMIC"): "atomic_cas atomic_rmw",
    _plain("UNPORTABLE"): "rng_bit_generator",
    _plain("UNPORTABLE RANKS SELECTION"): "approx_top_k",
    _plain(): """
        after_all bessel_i0e bessel_i1e clz concatenate create_token dce_sink
        device_put dynamic_update_slice empty empty2 eq_to from_edtype iota layout_constraint le_to
        lt_to mulhi nextafter optimization_barrier pad platform_index polygamma population_count
        reduce reduce_precision reduce_window reduce_xor regularized_incomplete_beta scatter
        scatter-mul scatter-sub select_and_gather_add select_and_scatter select_and_scatter_add
        shard_alike shift_left shift_right_arithmetic shift_right_logical stack stage tie to_edtype
        zeros_like zeta
        cholesky_update geqp3 geqrf hessenberg householder_product lu_pivots_to_permutation ormqr
        symmetric_product tridiagonal tridiagonal_solve
        iota_2x32_shape philox2x32 philox4x32 random_bits random_clone random_fold_in random_gamma
        random_gamma_grad random_poisson random_seed random_split random_unwrap random_wrap raw_bits
        threefry2x32 threefry4x32
        all_gather all_gather_invariant all_gather_reduced all_to_all axis_index pbroadcast
        pbroadcast_dynamic pmax pmax_scatter pmin pmin_scatter ppermute preduced pxor
        ragged_all_to_all reduced_vary_cast reduced_vary_cast_p unreduced_pmax unreduced_pmin
        vary_unreduced_cast vary_unreduced_cast_p
        accum_grad_in_ref addupdate empty_ref free_ref freeze new_ref swap
        broadcast_to dma_start dma_wait masked_swap multiple_of num_programs program_id reciprocal
        roll run_scoped""",
    Entry(Kind.NARROW): "bitcast_convert_type rng_uniform",
    Entry(Kind.CALL, bodies=("jaxpr",)): """
        compute_on cudnn_fusion fused_call jit remat2 xla_metadata_call""",
    Entry(Kind.CALL, bodies=("call_jaxpr",)): "call closed_call program_order",
    Entry(Kind.CALL, bodies=("call_jaxpr", "jaxpr")): "eval_jaxpr",
    Entry(Kind.CALL, Trait.OVERRIDDEN, ("call_jaxpr", "jaxpr")): "composite",
    Entry(Kind.CALL, Trait.OVERRIDDEN, ("call",)): "custom_partitioning custom_vmap_call",
    Entry(Kind.RULE, bodies=("call_jaxpr",)): "custom_jvp_call custom_vjp_call",
    Entry(Kind.CONTROL): "cond custom_linear_solve scan shard_map while",
    Entry(Kind.KERNEL): "mpmd_map pallas_call",
    Entry(Kind.TWIN): "scaled_dot scaled_matmul scaled_matmul_wrapper",
    Entry(Kind.CLOSED, Trait.CALLBACK): "io_callback pure_callback",
    Entry(Kind.CLOSED): """
        buffer_callback call_exported core_map dot_general_ext ffi_call mosaic_gpu_p rnn_bwd rnn_fwd
        tpu_custom_call
        dot_product_attention_bwd dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd
        dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd
        dot_product_attention_fwd_wrapper""",
    Entry(Kind.HARDWARE, Trait.ATOMIC): "mgpu_atomic_store sc_fetch_and_add",
    Entry(Kind.HARDWARE): """
        _copysign add_dependency all_reduce_ffs all_reduce_population_count
        async_copy_scales_to_tmem async_copy_smem_to_tmem async_copy_sparse_metadata_to_tmem
        async_load async_prefetch async_store_smem async_store_tmem barrier barrier_arrive
        barrier_arrive_and_wait barrier_test barrier_wait bitcast commit_group commit_smem
        commit_tmem conv copy_gmem_to_smem copy_smem_to_gmem debug_barrier_p delay einshape_lo
        elementwise_inline_asm_p emit_pipeline get_barrier_semaphore get_global
        griddepcontrol_launch_dependents griddepcontrol_wait has_memory_space inline_mgpu
        inline_mgpu_p jaxpr_call layout_cast load masked_cummax masked_cummin masked_cumsum
        masked_sort matmul_acc_lhs matmul_lhs_fifo matmul_pop matmul_pop_fifo matmul_push_rhs
        max_contiguous mma mosaic_gpu_reduce_max mosaic_gpu_reduce_min mosaic_gpu_reduce_prod
        mosaic_gpu_reduce_sum multimem_load_reduce multimem_store pack pack_elementwise
        parallel_loop pipeline_body print_layout prng_join prng_random_bits prng_seed prng_split
        query_cluster_cancel remove_memory_space request_p_state scan_count semaphore_read
        semaphore_signal semaphore_signal_multicast semaphore_signal_parallel semaphore_wait
        set_max_registers set_max_registers_p stochastic_round store tcgen05_commit_arrive
        tcgen05_mma trace_value try_cluster_cancel unique unpack unpack_elementwise
        wait_gmem_to_smem wait_load_tmem wait_smem_to_gmem wgmma wgmma_accumulator_deref
        wgmma_accumulator_deref_p wgmma_accumulator_store wgmma_accumulator_store_p wgmma_ref
        wgmma_wait""",
    Entry(Kind.FOREIGN): """
        assert_consumed_value box_get box_set call_hi_primitive call_hi_primitive_linearized check
        consume create_linear custom_fusion custom_jvp_call_jaxpr custom_lin dim_as_value
        dimension_size fusible global_array_to_host_local_array host_local_array_to_global_array
        linear_call log_extend log_read new_box new_log pack_dtype pin remat_opt run_state
        shape_assertion unpack_dtype unpin unreachable with_memory_space_constraint
        all_gather_done all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start
        compute_on_done dynamic_update_slice_async_done dynamic_update_slice_async_start
        pbroadcast_done pbroadcast_start ppermute_done ppermute_start precv psend psum_done
        psum_invariant_start psum_start reduce_scatter_done reduce_scatter_start
        unreduced_psum_start unreduced_reduce_scatter_start
        bcoo_dot_general bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices
        bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general
        bcsr_extract bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_spmm
        coo_spmv coo_todense csr_fromdense csr_matmat csr_matvec csr_spmm csr_spmv csr_todense
        spsolve todense
        thunky.all_gather thunky.all_reduce thunky.all_to_all thunky.async_done thunky.async_start
        thunky.call_jax thunky.call_thunky_nested thunky.collective_group thunky.collective_permute
        thunky.cond thunky.copy thunky.custom_call thunky.inline_constant thunky.memset
        thunky.memzero thunky.ptx_kernel thunky.reduce_scatter thunky.while""",
}
TABLE = {name: entry for entry, names in ROWS.items() for name in names.split()}


def entry(eqn: Any) -> Entry:
    if found := TABLE.get(eqn.primitive.name):
        return found
    # What a later JAX adds to `lax` is arithmetic, unless it carries code.
    is_plain = eqn.primitive in _of_lax() and not list(core.jaxprs_in_params(eqn.params))
    return Entry(Kind.PLAIN if is_plain else Kind.FOREIGN)


def kind(eqn: Any) -> Kind:
    return entry(eqn).kind


@functools.cache
def named(wanted: Trait | Kind) -> frozenset[str]:
    """The primitives of this kind, or with any of these traits."""
    if isinstance(wanted, Kind):
        return frozenset(name for name, row in TABLE.items() if row.kind == wanted)
    return frozenset(name for name, row in TABLE.items() if row.traits & wanted)


@functools.cache
def _of_lax() -> frozenset[Any]:
    values = (x for module in (jax.lax, jax.lax.linalg) for x in vars(module).values())
    return frozenset(x for x in values if isinstance(x, core.Primitive))
