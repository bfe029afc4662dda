"""A replay, in the user's own dtypes, that notes how near each choice came to the other side."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import grids, pallas, structure, widen
from jaxcheck._jaxpr.branches import COMPARISONS, WHOLE_PARTS, Site
from jaxcheck._jaxpr.replay import placed
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# A row of the table: whether the site's test was ever true, and ever false; the largest margin
# and the negative of the least; and the margins of some elements in its latest run. A margin is
# the first operand less the second.
TRUE, FALSE, LARGEST, LEAST, SAMPLED = range(5)
SAMPLES = 8
# Beyond this many whole parts, one of them is too short for a few float64 steps to fit within it.
FINEST_TEETH = 2.0**40


def sampled(size: int) -> np.typing.NDArray[np.intp]:
    """Evenly spread places in an array, with both ends."""
    return np.linspace(0, size - 1, SAMPLES).round().astype(np.intp)


def can_observe(site: Site) -> bool:
    kernels = [eqn for eqn in site.nesting if eqn.primitive.name in structure.KERNELS]
    return all(map(pallas.can_interpret, kernels))


def observed(jaxprs: Sequence[Jaxpr], sites: Sequence[Site], inputs: Sequence[Value]) -> Value:
    """A row for each site, which is NaN if it did not run. The inputs are the pullback's."""
    table = jnp.full((len(sites), SAMPLED + SAMPLES), jnp.nan)
    for part, jaxpr in enumerate(jaxprs):
        rows = collections.defaultdict(list)
        for row, site in enumerate(sites):
            if site.part == part:
                rows[site.nesting].append((row, site))
        if rows:
            count = len(inputs) - len(structure.opened(jaxprs[0]).outvars) * (part == 0)
            replay = _Observe(rows, jax.new_ref(table))
            replay.run(jaxpr, placed(jaxpr, inputs[:count]))
            table = replay.table[...]
    return table


class _Observe(pallas.InKernel):
    def __init__(self, rows: dict[Nesting, list[tuple[int, Site]]], table: Value) -> None:
        self._rows, self.table = rows, table
        self._enclosing = {nesting[:n] for nesting in rows for n in range(len(nesting))}
        self._nesting: Nesting = ()

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        outer = self._nesting
        self._nesting = (*outer, eqn)
        try:
            for row, site in self._rows.get(self._nesting, ()):
                self._note(row, *_test(site, inputs))
            if self._nesting in self._enclosing and eqn.primitive.name in structure.KERNELS:
                return self._kernel(eqn, inputs)
            if self._nesting in self._enclosing and eqn.primitive.name == "shard_map":
                return self._on_mesh(eqn, inputs)
            return super().equation(eqn, inputs)
        finally:
            self._nesting = outer

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if structure.is_error_callback(eqn):
            return [widen.failed(var.aval, jnp) for var in eqn.outvars]
        if eqn.primitive.name in structure.CALLBACKS:
            return list(widen.call_host(eqn, inputs))
        return super().primitive(eqn, inputs)

    def _note(self, row: int, truth: Value, margins: Value) -> None:
        if truth.size:
            margins = jnp.ravel(margins).astype(self.table.dtype)
            latest = [truth.any(), ~truth.all(), jnp.nanmax(margins), jnp.nanmax(-margins)]
            extremes = jnp.fmax(self.table[row, :SAMPLED], jnp.array(latest, margins.dtype))
            # A kernel may not hold an array of indices.
            samples = (margins[n : n + 1] for n in sampled(margins.size).tolist())
            self.table[row] = jnp.concatenate([extremes, *samples])

    def _run_with(self, table: Value, jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """A kernel or a mapped function cannot close over the table, so it gets its own."""
        outer, self.table = self.table, table
        try:
            return self.run(jaxpr, inputs)
        finally:
            self.table = outer

    def _kernel(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        def body(refs: list[Value], table: Value) -> None:
            self._run_with(table, grids.body(eqn), refs)

        *outputs, self.table[...] = pallas.with_tallies(eqn, inputs, body, [self.table[...]])
        return outputs

    def _on_mesh(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        axes, whole = eqn.params["newly_manual_axes"], jax.sharding.PartitionSpec()

        def body(table: Value, *inputs: Value) -> tuple[Value, ...]:
            outputs = self._run_with(own := jax.new_ref(table), eqn.params["jaxpr"], inputs)
            return jnp.nanmax(jax.lax.all_gather(own[...], tuple(axes)), 0), *outputs

        before, self._is_untyped = self._is_untyped, True
        self.table[...], *outputs = jax.shard_map(
            body,
            mesh=eqn.params["mesh"],
            in_specs=(whole, *eqn.params["in_specs"]),
            out_specs=(whole, *eqn.params["out_specs"]),
            axis_names=axes,
            check_vma=False,
        )(self.table[...], *inputs)
        self._is_untyped = before
        return outputs


def _test(site: Site, inputs: list[Value]) -> tuple[Value, Value]:
    """Where the site's test is true, and its margins."""
    eqn, name = site.nesting[-1], site.name
    first, *rest = map(jnp.asarray, inputs)
    if site.has_boundary:
        dtype = np.promote_types(first.dtype, np.float32)
        margins = first.astype(dtype) - (rest[0].astype(dtype) if rest else 0)
        return structure.bind(eqn, inputs)[0] if name in COMPARISONS else margins > 0, margins
    if name in COMPARISONS or name == "is_finite":
        truth = structure.bind(eqn, inputs)[0]
    elif name in ("max", "min"):
        truth = first > rest[0]
    elif name in WHOLE_PARTS:
        divisor = abs(rest[0]).astype(np.float32) if rest else 1
        truth = abs(first).astype(np.float32) / FINEST_TEETH > divisor
    elif name == "cond":
        truth = first == site.branch
    elif name == "select_n":
        truth = first != 0
    else:
        truth = _is_out_of_bounds(eqn, first, rest[0])
    return truth, truth


def _is_out_of_bounds(eqn: Equation, operand: Value, indices: Value) -> Value:
    numbers = eqn.params["dimension_numbers"]
    is_gather = eqn.primitive.name == "gather"
    axes = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
    last = [operand.shape[n] - (eqn.params["slice_sizes"][n] if is_gather else 1) for n in axes]
    return (indices < 0) | (indices > np.array(last, np.int32))
