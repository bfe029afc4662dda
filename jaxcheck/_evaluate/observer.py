"""Watching the choices of a function and of its rules, at many points."""

import functools
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate import devices, tracing
from jaxcheck._evaluate.compiling import compile_guarded
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import observe
from jaxcheck._jaxpr.branches import Branches
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import Arrays, Flags, Floats

# Each site adds to the time of compiling. The user's own come first.
MOST_SITES = 128
POINTS_AT_ONCE, COORDINATES_AT_ONCE = 16, 2**22


class Observer:
    """Its methods raise `ReplayError` if the replay fails.

    Attributes:
        rows: For the number of each site that is observed, its row in the tables.
    """

    def __init__(
        self, call: FlatCall, checked: TracedProgram, cotangent: Arrays, options: Options
    ) -> None:
        known = checked.trace
        # A jitted function keeps its rules as they were first traced, with their callers' lines.
        with _fresh_traces()(True):
            trace = tracing.trace(
                call, known.derivative, known.holds_fixed, options.surrogates, with_rule_frames=True
            )
        self._trace, self._program = trace, checked
        self._cotangent = [
            np.asarray(weights[0]).astype(y.dtype)
            for y, weights in zip(trace.outputs, cotangent, strict=True)
        ]
        self.branches = Branches(trace.function, trace.pullback)
        coordinates = sum(leaf.coordinates for leaf in trace.leaves)
        self._size = int(np.clip(COORDINATES_AT_ONCE // coordinates, 1, POINTS_AT_ONCE))
        self._choose_sites()

    def tables(self, points: Points) -> Floats:
        """For each point, a row for each observed site, laid out as `observe` says."""
        return self._tables(points)[:, : len(self.rows)]

    def strays(self, points: Points) -> Flags:
        """At each point, which of the promises to index within bounds are broken."""
        return self._held_true(points, len(self.rows), len(self._promises))

    def loses_fractions(self, points: Points) -> Flags:
        """Whether the function takes the whole part of a number too large to have another."""
        start = len(self.rows) + len(self._promises)
        return np.asarray(self._held_true(points, start, len(self._wholes)).any(-1))

    def _held_true(self, points: Points, start: int, count: int) -> Flags:
        if not count:
            return np.zeros((len(points), 0), bool)
        return np.asarray(self._tables(points)[:, start : start + count, observe.TRUE] > 0)

    def _choose_sites(self) -> None:
        sites = self.branches.sites
        numbers = [n for n, site in enumerate(sites) if observe.can_observe(site)]
        numbers.sort(key=lambda n: sites[n].position is None)
        self.rows = {n: row for row, n in enumerate(numbers[:MOST_SITES])}
        self._promises = self.branches.promises[:MOST_SITES]
        self._wholes = list(filter(observe.can_observe, self.branches.wholes))[:MOST_SITES]
        observed = [*(sites[n] for n in self.rows), *self._promises, *self._wholes]
        jaxprs = self._trace.function, self._trace.pullback

        def batch(shared: list[Value], varying: list[Value]) -> Value:
            def one(row: list[Value]) -> Value:
                inputs = [y if x is None else x for x, y in zip(shared, row, strict=True)]
                return observe.observed(jaxprs, observed, inputs)

            return jax.lax.map(one, varying)

        self._batch = compile_guarded(batch, 0)

    def _tables(self, points: Points) -> Floats:
        if not (self.rows or self._promises or self._wholes):
            return np.zeros((len(points), 0, observe.SAMPLED + observe.SAMPLES))
        starts = range(0, len(points), self._size)
        chunks = (np.minimum(np.arange(n, n + self._size), len(points) - 1) for n in starts)
        with devices.natively():
            tables = [self._chunk(points[rows]) for rows in chunks]
        return np.concatenate(tables)[: len(points)]

    def _chunk(self, points: Points) -> Floats:
        held = self._program.held(points)
        mapped = [False] * len(self._program.closure) + list(points.mapped)
        inputs: list[tuple[Any, bool]] = list(zip(held, mapped, strict=False))
        inputs += [(x, True) for x in self._program.narrowed(points, ())]
        inputs += [(x, False) for x in self._cotangent]
        shared = [None if varies else x for x, varies in inputs]
        varying = [x if varies else None for x, varies in inputs]
        return to_host(self._batch(shared, varying), np.float64)


@functools.cache
def _fresh_traces() -> Any:
    return jax.make_user_context(False)
