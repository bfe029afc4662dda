"""The compiled replays of one trace, for one point at a time. Each is made on first use."""

import functools
import math
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, NamedTuple, TypeVar

import jax

from jaxcheck._evaluate import digests
from jaxcheck._evaluate.batching import Batches
from jaxcheck._evaluate.compiling import compile_guarded, guarded, options_for
from jaxcheck._evaluate.program import Branches, Variant
from jaxcheck._evaluate.replays import Replayed, Replays
from jaxcheck._evaluate.stepwise import Stepwise, stepwise
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import compat, costs, memory, structure
from jaxcheck._jaxpr.fingerprint import contents, fingerprint
from jaxcheck._jaxpr.replay import Replay, placed
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import widened

# For each gradient that a replay gives, the sharding of its leaf if that is resident, or None.
Layout = tuple[Any, ...]
Kept = TypeVar("Kept")

MOST_COMPILED_GRADIENTS, STEPWISE_SECONDS = 64, 0.01
MOST_PLAIN_EQUATIONS = 150
# No `jax.grad` takes so many outputs, and XLA needs gigabytes to optimise the sum of their parts.
MOST_OPTIMISED_OUTPUTS = 64
# The cost of optimising is counted in stretches of the first length. Beyond the second, a held
# replay can take minutes to optimise, so that is done only if it will run for a while.
SHORT_EQUATIONS, MOST_OPTIMISED_EQUATIONS = 20, 200
# A check runs the gradient a few times, and each run is worth a few of the function.
GRADIENT_EVALUATIONS = 10
# Each output element is stored, compared and weighed.
PASSES_PER_OUTPUT = 5


class WideKey(NamedTuple):
    """Names the wide gradient of one variant among the compiled functions."""

    variant: Variant


class Family(NamedTuple):
    """One of several derivatives in a check, such as the modes.

    Attributes:
        batches: The kernels of all of them, by function. The modes differ only in pullback.
        is_foremost: Whether this one is compiled as the user would, to show the compiler's faults.
    """

    batches: MutableMapping[Hashable, Batches]
    is_foremost: bool


class Compiled:
    """Programs for equal traces share one of these.

    Args:
        points: How many points are expected to share the cost of compiling.
        family: What it shares with other derivatives of the same check, if there are any.
    """

    def __init__(
        self, trace: Trace, options: Options, points: int = 1, family: Family | None = None
    ) -> None:
        self._family = family
        self.trace, self.replays = trace, Replays(trace, widen=bool(options.widen))
        self._max_memory, self._points = options.max_memory, points
        self.backend = on = costs.backend()
        cost = functools.partial(costs.cost, trace.function, trace.dependence, on)
        self._cost_of = functools.cache(cost)
        weighing = PASSES_PER_OUTPUT * on.element * sum(y.coordinates for y in trace.outputs)
        self.seconds = self._cost_of(-1).seconds + weighing
        self._batches: dict[tuple[Variant, bool], Batches] = {}
        self._functions: dict[Hashable, Replayed] = {}
        self.failed: set[Hashable] = set()
        self._kept: dict[Hashable, Any] = {}

    @property
    def notes(self) -> list[str]:
        return self.replays.notes + self.batches(Variant()).notes

    def kept(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """What others work out from the trace or compile for it, made once for all calls."""
        if key not in self._kept:
            self._kept[key] = make()
        found: Kept = self._kept[key]
        return found

    def batches(self, variant: Variant, *, is_sharded: bool = False) -> Batches:
        if (key := (variant.compiled, is_sharded)) not in self._batches:
            function = self.replays.function(variant)
            self._batches[key] = Batches(
                function,
                self.trace.leaves,
                self._cost_of,
                self.backend,
                max_memory=self._max_memory,
                sequential=variant.sequential,
                needs_lanes=self.replays.needs_lanes(variant),
                is_sharded=is_sharded,
                is_stepwise=variant.branches != Branches.LIVE and self._is_repetitive,
                points=self._points,
                forced_seconds=self._forced_seconds(variant),
            )
            if self._family:
                constants = map(contents, structure.constants(function))
                shared = key, self._forced_seconds(variant), fingerprint(function), *constants
                self._batches[key] = self._family.batches.setdefault(shared, self._batches[key])
        return self._batches[key]

    @property
    def has_plain(self) -> bool:
        """Whether the function is small enough to be run without `jit`, by the user or by us."""
        is_short = self._cost_of(-1).equations <= MOST_PLAIN_EQUATIONS
        return is_short and not self.batches(Variant()).is_large

    def native(self, layout: Layout) -> Replayed:
        if (key := ("native", layout)) not in self._functions:
            native, options = (
                _laid_out(self.replays.native, layout),
                options_for(self._native_seconds),
            )
            self._functions[key] = guarded(jax.jit(native, compiler_options=options))
        return self._functions[key]

    def plain(self, layout: Layout) -> Replayed:
        if (key := ("plain", layout)) not in self._functions:
            plain = _laid_out(self.replays.plain, layout)
            fenced = compat.fenced_compiler_options()
            self._functions[key] = compile_guarded(plain, self._gradient_seconds, fenced)
        return self._functions[key]

    def own_wide(self, layout: Layout) -> Replayed:
        """The native gradient where it is the wide one too, safe from the compiler's faults."""
        if self.has_plain:
            return self.plain(layout)
        if self._has_matmuls and compat.safe_compiler_options():
            return self.wide("own", self.replays.native, layout)
        return self.native(layout)

    @functools.cached_property
    def alone(self) -> Replayed | None:
        """The function as plain `jit` compiles it, if that may be miscompiled."""
        function = self.trace.function
        if not compat.invites_miscompilation(function):
            return None
        return guarded(jax.jit(lambda *inputs: Replay().run(function, inputs)))

    def wide(self, key: Hashable, replay: Replayed, layout: Layout) -> Replayed:
        if (key, layout) in self._functions:
            return self._functions[key, layout]
        if self._is_stepwise(layout):
            is_traced = isinstance(key, WideKey) and key.variant == Variant()
            function = guarded(self._stepwise_pullback() if is_traced else stepwise(replay))
        else:
            function = self._compiled(key, replay, layout)
        return self._functions.setdefault((key, layout), function)

    def streamed(self, key: Hashable, replay: Replayed, layout: Layout) -> Replayed:
        """The same, storing nothing wide: see `digests.streamed`."""
        if (name := ("streamed", key, layout)) not in self._functions:
            self._functions[name] = self._compiled(key, digests.streamed(replay), layout)
        return self._functions[name]

    def _compiled(self, key: Hashable, replay: Replayed, layout: Layout) -> Replayed:
        seconds = self._forced_seconds(key.variant) if isinstance(key, WideKey) else None
        return compile_guarded(
            _laid_out(replay, layout),
            seconds or self._gradient_seconds,
            compat.fenced_compiler_options() if self.replays.has_equality else None,
            memory.fitting if self.batches(Variant()).is_large else None,
        )

    def _forced_seconds(self, variant: Variant) -> float | None:
        """Optimised code rounds otherwise. To take the native run's branches, compile as it was."""
        if variant.branches != Branches.NATIVE:
            return None
        if self._cost_of(-1).equations <= MOST_OPTIMISED_EQUATIONS:
            return self._native_seconds
        return min(self._native_seconds, GRADIENT_EVALUATIONS * self._points * self.seconds)

    def _stepwise_pullback(self) -> Replayed:
        """The one that has been traced already."""
        pullback, steps = self.replays.pullback, Stepwise(self.replays.pullback)
        return lambda *inputs: steps(*placed(pullback, list(map(widened, inputs))))

    def _is_stepwise(self, layout: Layout) -> bool:
        # Run by itself, a jitted part could donate a resident array, which is the user's own.
        return self._is_repetitive and not any(layout)

    @functools.cached_property
    def _is_repetitive(self) -> bool:
        # XLA's compile time grows faster than the number of results, whereas one operation at a
        # time it compiles each shape only once. A loop is still compiled whole, and not safely.
        if len(self.trace.leaves) <= MOST_COMPILED_GRADIENTS or self.seconds > STEPWISE_SECONDS:
            return False
        eqns = structure.opened(self.trace.pullback).eqns
        kinds = {(eqn.primitive, *structure.avals(eqn)) for eqn in eqns}
        has_loop = structure.holds(self.trace.pullback, "scan", "while")
        return len(self.trace.leaves) > len(kinds) and not has_loop

    @functools.cached_property
    def _has_matmuls(self) -> bool:
        return structure.holds(self.trace.pullback, "dot_general")

    @property
    def _native_seconds(self) -> float:
        is_foremost = not self._family or self._family.is_foremost
        is_foremost &= len(self.trace.outputs) <= MOST_OPTIMISED_OUTPUTS
        return math.inf if is_foremost else self._gradient_seconds

    @property
    def _gradient_seconds(self) -> float:
        """How long all runs of a gradient may take, for each short stretch of code to optimise."""
        stretches = max(1, self._cost_of(-1).equations / SHORT_EQUATIONS)
        return GRADIENT_EVALUATIONS * self._points * self.seconds / stretches


def _laid_out(replay: Replayed, layout: Layout) -> Replayed:
    """Shard each gradient as its leaf is. Left to itself, XLA may give every device the whole."""

    def run(*inputs: Value) -> list[Value]:
        results = list(replay(*inputs))
        for n, sharding in enumerate(layout, len(results) - len(layout)):
            is_named = isinstance(sharding, jax.NamedSharding)
            if is_named and not (sharding.is_fully_replicated or sharding.mesh.explicit_axes):
                results[n] = jax.lax.with_sharding_constraint(results[n], sharding)
        return results

    return run
