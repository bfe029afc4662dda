"""Cutting a function at its closed half-precision kernels, so that the rest can be widened.

One run records each call of such a kernel: its inputs and outputs, the cotangent that it gets and
the gradients that it gives. A linear map through that value then takes its place. The map turns
the recorded cotangent into the recorded gradients, so the function keeps its own gradient. It
passes any other cotangent on at full strength, so a faulty rule after the kernel still shows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import analysis, rewrite, structure
from jaxcheck._jaxpr.precision import coarsest
from jaxcheck._jaxpr.replay import DeepReplay
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value
from jaxcheck._jaxpr.surrogates import FOLD_GAIN, folded

# The calls of one kernel in a loop are told apart by this many sums of each input.
PRINT_SUMS = 16
_RECORD = "jaxcheck_record_"
_LOOPS_AND_MAPS = "scan", "shard_map"


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The outermost custom rule around a closed operation, whose derivative is all the rule's.

    Attributes:
        dtype: The coarsest that its closed operations compute in.
        moving: The positions of the float inputs that depend on the leaves.
        sources: For each of those, a mask of the leaves whose derivative flows into it.
        used: The positions of the outputs from which a derivative flows to the function's own.
    """

    nesting: Nesting
    dtype: np.dtype[Any]
    moving: list[int]
    sources: list[int]
    used: list[int]

    @property
    def eqn(self) -> Equation:
        return self.nesting[-1]


class Calls(NamedTuple):
    """What the calls of one kernel saw, along a first axis. Floats are in float64."""

    inputs: list[Value]
    outputs: list[Value]
    cotangents: list[Value]
    gradients: list[Value]


class Map(NamedTuple):
    """The linear map that stands in for each of those calls.

    Attributes:
        starts: With `cotangents`, each as two float32 terms. One alone would let 1e-7 of the fixed
            part into elements that have no gradient.
        cotangents: With `gradients`, divided by a power of two near the norm of the cotangents.
        gains: For each moving input, the factor on the fixed part of the map.
        scales: For each input, its typical size over all the calls.
    """

    prints: Value
    starts: list[Value]
    outputs: list[Value]
    cotangents: list[Value]
    gradients: list[Value]
    gains: Value
    scales: Value


def sites(
    function: Jaxpr, masks: Sequence[int], coarse: Mapping[Equation, np.dtype[Any]]
) -> list[Site]:
    """Where to cut. `coarse` has the dtype of each closed operation that calls for it."""
    dtypes: dict[Nesting, list[Any]] = {}
    for nesting in structure.nestings(function) if coarse else ():
        depth = next((n for n, eqn in enumerate(nesting) if structure.has_rule(eqn)), None)
        if nesting[-1] in coarse and depth is not None and _can_cut(nesting[: depth + 1]):
            dtypes.setdefault(nesting[: depth + 1], []).append(coarse[nesting[-1]])
    if not dtypes:
        return []
    dependence = analysis.Dependence(function, masks)
    flows = analysis.flows_through(function, masks, [nesting[-1] for nesting in dtypes])
    found = []
    for nesting, own in dtypes.items():
        eqn, (sources, used) = nesting[-1], flows[nesting[-1]]
        pairs = enumerate(zip(eqn.invars, dependence.of_inputs(eqn), strict=True))
        moving = [n for n, (x, mask) in pairs if mask and _is_float(x.aval) and x.aval.size]
        dtype = coarsest(own)
        if moving and used:
            found.append(Site(nesting, dtype, moving, [sources[n] for n in moving], used))
    return found


def _can_cut(nesting: Nesting) -> bool:
    *outer, eqn = nesting
    is_open = all(structure.is_plain_call(x) or x.primitive.name in _LOOPS_AND_MAPS for x in outer)
    has_keys = any(structure.is_key(var.aval) for var in eqn.outvars)
    is_odd = any(
        structure.is_ref(x) or jnp.issubdtype(x.dtype, jnp.complexfloating)
        for x in structure.avals(eqn)
    )
    return is_open and not (has_keys or is_odd or rewrite.is_inserted(nesting))


def _is_float(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.floating))


class _Substitute(DeepReplay):
    """Enters only what holds a site, so that all the other custom rules stay."""

    def __init__(self, instead: Mapping[Nesting, Callable[[list[Value]], list[Value]]]) -> None:
        self._instead = instead
        self._enclosing = {nesting[:n] for nesting in instead for n in range(len(nesting))}
        self._nesting: Nesting = ()

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        outer, nesting = self._nesting, (*self._nesting, eqn)
        if nesting in self._instead:
            return self._instead[nesting](inputs)
        if nesting not in self._enclosing:
            return structure.bind(eqn, inputs)
        self._nesting = nesting
        try:
            return super().equation(eqn, inputs)
        finally:
            self._nesting = outer


def recording(function: Jaxpr, found: Sequence[Site], *inputs: Value) -> list[Value]:
    """The function, whose backward pass hands what each site saw to an equation of `recorders`."""
    instead = {x.nesting: functools.partial(_recorded, x, n) for n, x in enumerate(found)}
    return _Substitute(instead).run(function, inputs)


def recorders(pullback: Jaxpr) -> dict[int, Nesting]:
    """Those equations, by the number of their site. Their inputs are the fields of `Calls`."""
    calls = (x for x in structure.nestings(pullback) if x[-1].primitive.name == "jit")
    names = {nesting[-1].params["name"]: nesting for nesting in calls}
    return {int(x.removeprefix(_RECORD)): names[x] for x in names if x.startswith(_RECORD)}


def _recorded(site: Site, number: int, given: list[Value]) -> list[Value]:
    def run(inputs: list[Value], *moving: Value) -> tuple[list[Value], list[Value]]:
        moved = dict(enumerate(inputs)) | dict(zip(site.moving, moving, strict=True))
        outputs = structure.bind(site.eqn, list(moved.values()))
        return [outputs[n] for n in site.used], outputs

    def record(seen: Calls) -> list[Value]:
        return seen.gradients

    record.__name__ = f"{_RECORD}{number}"

    @jax.custom_vjp
    def kernel(inputs: list[Value]) -> list[Value]:
        return structure.bind(site.eqn, inputs)

    def forward(inputs: list[Value]) -> tuple[list[Value], Any]:
        moving = (inputs[n] for n in site.moving)
        _, pull_back, outputs = jax.vjp(functools.partial(run, inputs), *moving, has_aux=True)
        return outputs, (inputs, outputs, pull_back)

    def backward(saved: Any, cotangents: list[Value]) -> tuple[list[Value]]:
        (inputs, outputs, pull_back), used = saved, [cotangents[n] for n in site.used]
        gradients = jax.jit(record)(Calls(inputs, outputs, used, list(pull_back(used))))
        by_position = dict(zip(site.moving, gradients, strict=True))
        return ([by_position.get(n) for n in range(len(inputs))],)

    kernel.defvjp(forward, backward)
    return list(kernel(list(map(jnp.asarray, given))))


def with_maps(
    function: Jaxpr, found: Sequence[Site], maps: Sequence[Map], *inputs: Value
) -> list[Value]:
    pairs = zip(found, maps, strict=True)
    instead = {x.nesting: functools.partial(_stand_in, x, table) for x, table in pairs}
    return _Substitute(instead).run(function, inputs)


def map_of(site: Site, calls: Calls) -> Map:
    def norms(arrays: Collection[Any]) -> Any:
        squares = (np.square(_finite(x), dtype=float).reshape(len(x), -1).sum(1) for x in arrays)
        return np.sqrt(sum(squares))

    def typical(arrays: Collection[Any]) -> Any:
        sizes = norms(arrays) / math.sqrt(max(1, sum(x[0].size for x in arrays)))
        return np.where(sizes > 0, sizes, 1)

    def per_cotangent(array: Any) -> Any:
        return (_finite(array).T / np.exp2(np.frexp(length)[1], dtype=float)).T

    def in_two_terms(array: Any) -> Any:
        return np.stack([np.float32(array), _finite(array) - _finite(np.float32(array))], 1)

    length, starts = norms(calls.cotangents), [calls.inputs[n] for n in site.moving]
    cotangents = list(map(per_cotangent, calls.cotangents))
    gradients = list(map(per_cotangent, calls.gradients))
    value = typical([calls.outputs[n] for n in site.used])
    gains = [
        np.fmax(norms([g]), value / typical([x])) for g, x in zip(gradients, starts, strict=True)
    ]
    numbers = list(map(_as_numbers, calls.inputs))
    scales = np.array([typical([np.asarray(x)]).mean() for x in numbers], np.float32)
    prints = jax.vmap(_print, (0, None))(calls.inputs, scales) if len(length) > 1 else np.zeros(1)
    starts, cotangents = (list(map(in_two_terms, x)) for x in (starts, cotangents))
    table = Map(prints, starts, calls.outputs, cotangents, gradients, np.transpose(gains), scales)
    single: Map = jax.tree.map(lambda x: x.astype(np.float32) if _is_float(x) else x, table)
    return single


def _stand_in(site: Site, table: Map, inputs: list[Value]) -> list[Value]:
    number: Value = 0
    if len(table.prints) > 1:
        number = jnp.argmin(jnp.square(table.prints - _print(inputs, table.scales)).sum(1))
    call: Map = jax.tree.map(lambda x: x[number], table._replace(scales=None))
    moves = [
        jnp.where(jnp.isfinite(high), inputs[n].astype(high.dtype) - high - low, 0)
        for n, (high, low) in zip(site.moving, call.starts, strict=True)
    ]

    def fixed_part(shape: tuple[int, ...]) -> Value:
        # Each input is shifted by its own amount, so that no two can make up for each other.
        parts = (folded(jnp.roll(move.ravel(), n), shape) for n, move in enumerate(moves))
        terms = (math.sqrt(max(1, move.size / math.prod(shape))) for move in moves)
        pairs = enumerate(zip(parts, terms, strict=True))
        return sum(call.gains[n] * part / np.float32(FOLD_GAIN * k) for n, (part, k) in pairs)

    floats = {n: x.aval for n, x in structure.float_outputs(site.eqn).items() if x.aval.size}
    changes = {n: fixed_part(aval.shape) for n, aval in floats.items()}
    weights = {n: c.sum(0) for n, c in zip(site.used, call.cotangents, strict=True) if n in floats}
    missing: Value = sum(jnp.vdot(g, move) for g, move in zip(call.gradients, moves, strict=True))
    missing -= sum(jnp.vdot(c, changes[n]) for n, c in weights.items())
    square = sum(jnp.vdot(c, c) for c in weights.values())
    missing /= jnp.where(square > 0, square, np.inf)
    changes |= {n: changes[n] + missing * c for n, c in weights.items()}
    return [
        (y + changes[n] if n in changes else y).astype(var.aval.dtype)
        for n, (y, var) in enumerate(zip(call.outputs, site.eqn.outvars, strict=True))
    ]


def _print(inputs: Sequence[Value], scales: Value) -> Value:
    numbers = (_as_numbers(x) / scales[n] for n, x in enumerate(inputs))
    finite = (jnp.where(jnp.isfinite(x), x, 0) for x in numbers if x.size)
    return jnp.concatenate([folded(x, (PRINT_SUMS,)) / x.size**0.5 for x in finite])


def _as_numbers(array: Value) -> Value:
    return (jax.random.key_data(array) if structure.is_key(array) else array).astype(np.float32)


def _finite(array: Any) -> Any:
    return np.nan_to_num(array, posinf=0, neginf=0)
