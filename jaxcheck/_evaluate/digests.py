"""Wide gradients that are never stored: each row is reduced to a few numbers as it is produced.

A row is a block of a leaf's last axes. Its sums along random directions show whether two gradients
differ there, and a second run then fetches the few rows that matter.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcheck._evaluate import shifts
from jaxcheck._evaluate.replays import Replayed
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.coordinates import Coordinates, Unstored
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import streaming
from jaxcheck._jaxpr.precision import wide_aval
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Floats, Indices

# An operation, and the array to reduce with it.
Term = tuple[Any, Value]

ON_HOST: dict[Any, Any] = {lax.add: np.sum, lax.max: np.max, lax.min: np.min}
_NEUTRAL = {lax.add: 0.0, lax.max: -np.inf, lax.min: np.inf}
ROWS_KEPT = 6
# With fewer rows or shorter ones, a digest would be about as large as the leaf.
LEAST_SIDE = 32


class Request(NamedTuple):
    """What to take from one leaf's gradient: its gap to `other`, sums along keys, and some rows."""

    other: Value
    keys: Any
    rows: Indices


class Digest(NamedTuple):
    """Of one leaf's gradient.

    Attributes:
        own: The sum of its squares and its largest magnitude; `gap` has those of the gap.
        sums: For each key and each row, the slope along that row's part of the direction.
        excerpt: The elements of the `rows`.
    """

    own: Floats
    gap: Floats
    sums: Floats
    rows: Indices
    excerpt: Floats

    @classmethod
    def of(cls, results: Sequence[Value], rows: Indices, length: int) -> "Digest":
        by_row, excerpts = (to_host(x, np.float64) for x in results)
        by_row = by_row.reshape(-1, by_row.shape[-1]).T
        own, gap = (np.array([by_row[n].sum(), by_row[n + 1].max()]) for n in (0, 2))
        return cls(own, gap, by_row[4:], rows, excerpts.reshape(-1, len(rows), length).sum(0))


def row_rank(shape: Sequence[int]) -> int:
    """How many of the last axes make a row, or 0 if a leaf of this shape must be stored."""
    sides = {n: min(math.prod(shape[:-n]), math.prod(shape[-n:])) for n in range(1, len(shape))}
    rank = max(sides, key=sides.__getitem__, default=0)
    return rank if rank and sides[rank] >= LEAST_SIDE else 0


class Run:
    """One run of a gradient, which is repeated whenever more must be known of it.

    Args:
        digest: Runs it, with a request for each of the `places` among its results.
        store: Runs it so that every leaf is stored.
        places: Of the leaves that are not stored, counted from the end.
    """

    def __init__(
        self,
        digest: Callable[[Mapping[int, Request]], list[Any]],
        store: Callable[[], Coordinates],
        places: Mapping[int, int],
        points: Points,
    ) -> None:
        assert points.reading is not None
        self._digest, self._store, self._places = digest, store, places
        self.likes, self.reading = {n: points.values.like(n) for n in places}, points.reading
        self.stored: Coordinates | None = None

    def read(self) -> list[Any]:
        """The results, of which those that are not stored are `Digested`."""
        self.other, other = self.reading.other, self.reading.other()
        requests = {
            # With nothing to compare with, the leaf itself stands in and saves a compilation.
            self._places[n]: Request(
                other.stored[n] if other else like,
                self.reading.keys[n],
                np.resize(self.reading.rows.get(n, 0), ROWS_KEPT),
            )
            for n, like in self.likes.items()
        }
        results, self.digests = self._digest(requests), {}
        for n, place in self._places.items():
            length = _row_length(self.likes[n])
            self.digests[n] = Digest.of(results[place], requests[place].rows, length)
            results[place] = Digested(self, n)
        return results

    def whole(self, leaf: int) -> Value:
        self.stored = self.stored or self._store()
        return self.stored.stored[leaf]


class Digested(Unstored):
    """One leaf of such a run."""

    def __init__(self, run: Run, leaf: int) -> None:
        self.run, self.leaf, self.like = run, leaf, run.likes[leaf]
        self.row_length = _row_length(self.like)

    def whole(self) -> Value:
        return self.run.whole(self.leaf)

    @property
    def digest(self) -> Digest:
        return self.run.digests[self.leaf]

    def gap_to(self, other: Coordinates) -> Floats:
        if self.run.other() is not other:
            self.run.reading.compare_with(other)
            self.run.read()
        return self.digest.gap

    def picked(self, indices: Indices) -> Floats | None:
        """These elements, unless they lie in too many rows."""
        rows, columns = np.divmod(indices, self.row_length)
        if len(wanted := np.unique(rows)) > ROWS_KEPT:
            return None
        if not np.isin(wanted, self.digest.rows).all():
            marked = self.run.reading.rows
            if not np.isin(wanted, marked.get(self.leaf, ())).all():
                marked[self.leaf] = wanted
            self.run.read()
        places = (rows[..., None] == self.digest.rows).argmax(-1)
        return np.asarray(self.digest.excerpt[places, columns])


def streamed(replay: Replayed) -> Replayed:
    """The replay, with a first argument of requests by the place of each result from the end."""

    def run(requests: Mapping[int, Request], *inputs: Any) -> list[Any]:
        arrays = (x.like if isinstance(x, shifts.Shifted) else x for x in inputs)
        jaxpr = jax.make_jaxpr(replay)(*(wide_aval(jax.typeof(x)) for x in arrays))
        sinks = {len(jaxpr.out_avals) + n: _sink(request) for n, request in requests.items()}
        return streaming.run(jaxpr, shifts.sources(jaxpr, inputs), sinks)

    return run


def reduced(*terms: Term, rank: int | None = None) -> list[Value]:
    """Several reductions in one pass. Taken one at a time, XLA on CPU stores each operand."""
    hows, operands = zip(*terms, strict=True)
    starts = [np.float64(_NEUTRAL[how]) for how in hows]
    axes = tuple(range(operands[0].ndim))[-rank if rank else 0 :]
    if jax.typeof(operands[0]).sharding.mesh.explicit_axes:  # `lax.reduce` refuses these.
        return [ON_HOST[how](x, axes) for how, x in terms]

    def combine(ours: list[Value], theirs: list[Value]) -> list[Value]:
        return [how(a, b) for how, a, b in zip(hows, ours, theirs, strict=True)]

    return list(lax.reduce(list(operands), starts, combine, axes))


def gathered(array: Value, index: tuple[Value, ...]) -> Value:
    mesh = jax.typeof(array).sharding.mesh
    whole = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return array.at[index].get(out_sharding=whole)


def _row_length(like: Value) -> int:
    return math.prod(like.shape[-row_rank(like.shape) :])


def _sink(request: Request) -> streaming.Stream:
    rank = row_rank(request.other.shape)
    return streaming.Stream(functools.partial(_digested, request, rank), request.other, rank)


@functools.partial(jax.jit, static_argnums=1)  # Layers of one shape then share a trace.
def _digested(request: Request, rank: int, block: Value, other: Value, offset: Value) -> Any:
    terms = [t for x in (block, block - other) for t in ((lax.add, x * x), (lax.max, abs(x)))]
    terms += [(lax.add, block * shifts.speeds(key, block, offset)) for key in request.keys]
    # Each layer gives zeros for the rows that are not its own.
    # With x64 off, an offset wraps round at 2 ** 31.
    offset = offset.astype(np.uint32) if offset.dtype == np.int32 else offset
    first = (offset // _row_length(request.other)).astype(int)
    rows, shape = request.rows - first, (1, *block.shape[:-rank])
    is_inside = ((rows >= 0) & (rows < math.prod(shape))).reshape(-1, *[1] * rank)
    excerpt = jnp.where(is_inside, gathered(block[None], jnp.unravel_index(rows, shape)), 0)
    return jnp.stack(reduced(*terms, rank=rank), -1), excerpt
