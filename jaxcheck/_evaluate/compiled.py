"""The compiled replays of one trace, for one point at a time. Each is made on first use."""

import functools
from collections.abc import Hashable

import jax

from jaxcheck._evaluate.batching import Batches
from jaxcheck._evaluate.compiling import compile_guarded, guarded
from jaxcheck._evaluate.program import Branches, Variant
from jaxcheck._evaluate.replays import Replayed, Replays
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import analysis, compat, structure
from jaxcheck._jaxpr.replay import Replay

MOST_COMPILED_GRADIENTS, STEPWISE_SECONDS = 64, 0.01
# A check runs the gradient a few times, and each run is worth a few of the function.
GRADIENT_EVALUATIONS = 10
# Each output element is stored, compared and weighed.
SECONDS_PER_OUTPUT = 5e-9


class Compiled:
    """Programs for equal traces share one of these.

    Args:
        points: How many points are expected to share the cost of compiling.
    """

    def __init__(self, trace: Trace, options: Options, points: int = 1) -> None:
        self.trace, self.replays = trace, Replays(trace, widen=options.widen)
        self._max_memory, self._points = options.max_memory, points
        cost = functools.partial(analysis.cost, trace.function, trace.dependence)
        self._cost_of = functools.cache(cost)
        weighing = SECONDS_PER_OUTPUT * sum(y.coordinates for y in trace.outputs)
        self.seconds = self._cost_of(-1).seconds + weighing
        self._batches: dict[Variant, Batches] = {}
        self._functions: dict[Hashable, Replayed] = {}

    @property
    def notes(self) -> list[str]:
        return self.replays.notes + self.batches(Variant()).notes

    def batches(self, variant: Variant) -> Batches:
        if (variant := variant.compiled) not in self._batches:
            self._batches[variant] = Batches(
                self.replays.function(variant),
                self.trace.leaves,
                self._cost_of,
                max_memory=self._max_memory,
                sequential=variant.sequential,
                needs_lanes=bool(variant.frozen) and variant.branches == Branches.LIVE,
                points=self._points,
            )
        return self._batches[variant]

    @functools.cached_property
    def native(self) -> Replayed:
        native = self.replays.native
        return guarded(native if self._is_stepwise else jax.jit(native))

    @functools.cached_property
    def own_wide(self) -> Replayed:
        """The native gradient where it is the wide one too, safe from the compiler's faults."""
        is_exposed = structure.holds(self.trace.pullback, "dot_general")
        if is_exposed and compat.safe_compiler_options():
            return self._compile(self.replays.native)
        return self.native

    @functools.cached_property
    def alone(self) -> Replayed | None:
        """The function as plain `jit` compiles it, if that may be miscompiled."""
        function = self.trace.function
        if not compat.invites_miscompilation(function):
            return None
        return guarded(jax.jit(lambda *inputs: Replay().run(function, inputs)))

    def wide(self, key: Hashable, replay: Replayed) -> Replayed:
        if key not in self._functions:
            self._functions[key] = self._compile(replay)
        return self._functions[key]

    @functools.cached_property
    def _is_stepwise(self) -> bool:
        # XLA's compile time grows faster than the number of results, whereas one operation at a
        # time it compiles each shape only once. A loop is still compiled whole, and not safely.
        has_loop = structure.holds(self.trace.pullback, "scan", "while")
        is_wide = len(self.trace.leaves) > MOST_COMPILED_GRADIENTS
        return is_wide and not (has_loop or self.seconds > STEPWISE_SECONDS)

    def _compile(self, function: Replayed) -> Replayed:
        if self._is_stepwise:
            return guarded(function)
        return compile_guarded(function, GRADIENT_EVALUATIONS * self._points * self.seconds)
