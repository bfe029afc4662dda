"""The usual way to evaluate a function: replay its jaxpr, widened and compiled."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate import devices, precision
from jaxcheck._evaluate.batching import BatchedProbe, Batches
from jaxcheck._evaluate.compiling import compile_guarded, guarded
from jaxcheck._evaluate.program import FLOAT64, Arrays, Probe, Program, Pullback, as_wide
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._inputs.arguments import Point
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import analysis, literals, source, structure
from jaxcheck._jaxpr.random_rounding import RandomRounding
from jaxcheck._jaxpr.replay import AsWritten, DeepReplay, Replay, placed
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen, run_widened, wide_aval, widened

# Unrelated angles, each of which gives another pattern of rounding errors.
DITHER_PHASES = np.sqrt([2.0, 3.0, 5.0, 7.0, 13.0, 17.0, 23.0, 29.0])
MOST_COMPILED_GRADIENTS, STEPWISE_SECONDS = 64, 0.01
# A check runs the gradient a few times, and each run is worth a few of the function.
GRADIENT_EVALUATIONS = 10
# Each output element is stored, compared and weighed.
SECONDS_PER_OUTPUT = 5e-9
_COMPILED = "_native", "_wide", "_alone", "_dither_pullback", "_dither_function"


class TracedProgram(Program):
    """Compiles what it needs on first use, and keeps it for later points.

    Args:
        freezable: The calls of `stop_gradient` that may count as deliberate; by default, all.
        points: How many points are expected to share the cost of compiling.
    """

    is_traced = True

    def __init__(
        self,
        trace: Trace,
        options: Options,
        freezable: Collection[source.Place] | None = None,
        points: int = 1,
    ) -> None:
        self.trace, self.freezable = trace, freezable
        self.derivative, self.leaves, self.outputs = trace.derivative, trace.leaves, trace.outputs
        self.frozen_places: frozenset[source.Place] = frozenset()
        self._options, self._points = options, points
        self._placement = devices.current()
        self._variants: dict[Any, TracedProgram] = {}
        self._cost_of = functools.cache(
            functools.partial(analysis.cost, trace.function, trace.dependence)
        )
        self._unshared = literals.unshared(trace.function, trace.pullback)
        weighing = SECONDS_PER_OUTPUT * sum(y.coordinates for y in self.outputs)
        self.seconds = self._cost_of(-1).seconds + weighing
        self.is_elementwise = analysis.is_elementwise(trace.function, trace.dependence)
        self.unused = trace.leaves_in(~analysis.union(trace.dependence.outputs))
        if trace.derivative.is_autodiff:
            by_hand = filter(source.has_outside_rule, structure.walk(trace.function))
            self.rule_free = trace.leaves_in(~analysis.union(map(trace.dependence.of, by_hand)))

        in_function = self._prepare_batches(sequential=False)
        self.is_large = self.batches.is_large
        in_pullback = Widen() if options.widen else None
        self.wide_pullback = None
        if in_pullback and precision.native_dtype(trace) != FLOAT64:
            self.wide_pullback = self._retrace(in_pullback, trace.pullback)
        self.precision = precision.of(trace, in_function, in_pullback, self._unshared)
        self._notes = precision.notes(trace, in_function) if options.widen else []

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return self._placement.notes + self._notes + self.batches.notes

    def native(self, point: Point, cotangent: Arrays) -> Pullback:
        with devices.natively():
            return self.as_pullback(self._native(*self.trace.native_inputs(point, cotangent)))

    def wide(self, point: Point, cotangent: Arrays) -> Pullback:
        if not self._options.widen:
            return self.native(point, cotangent)
        inputs = self.wide_inputs(point)
        with jax.enable_x64(True):
            return self.as_pullback(self._wide(*inputs, *cotangent))

    def plain(self, point: Point, cotangent: Arrays) -> Pullback:
        with devices.natively():
            inputs = self.trace.native_inputs(point, cotangent)
            return self.as_pullback(guarded(DeepReplay().run)(self.trace.pullback, inputs))

    def compiled_alone(self, point: Point) -> Arrays | None:
        with devices.natively():
            return as_wide(self._alone(*self.trace.native_inputs(point))) if self._alone else None

    def probe(self, point: Point, cotangent: Arrays, evaluations: Sequence[int]) -> Probe:
        held = self.trace.held(point)
        return BatchedProbe(self.batches, held, point.values, cotangent, evaluations)

    def dithered_gradients(
        self, point: Point, cotangent: Arrays, *, constants: bool = True
    ) -> Iterator[Pullback]:
        inputs = [*self.wide_inputs(point), *cotangent]
        dither = self._dither_pullback if constants or not self._unshared else self._dither_results
        for phase in DITHER_PHASES:
            with jax.enable_x64(True):
                run = self.as_pullback(dither(phase, *inputs))
            yield run

    def dithered_outputs(self, point: Point) -> list[Arrays]:
        inputs = self.wide_inputs(point)
        with jax.enable_x64(True):
            runs = [as_wide(self._dither_function(phase, *inputs)) for phase in DITHER_PHASES]
        return list(self._placement.spread.agree(runs))

    def more_cautious(self) -> "TracedProgram | None":
        return None if self.batches.sequential else self._variant(self.frozen_places, True)

    def frozen(self, places: frozenset[source.Place]) -> "TracedProgram":
        """The same program, whose differences hold the values stopped at `places` constant."""
        return self._variant(places, sequential=False)

    def closing_over(self, closure: list[Value]) -> "TracedProgram":
        """The same compiled program, for other values of the arrays that it closes over."""
        return self._twin(trace=self.trace.closing_over(closure), _variants={})

    def wide_inputs(self, point: Point) -> list[Value]:
        checked = [leaf.unflatten(x) for leaf, x in zip(self.leaves, point.values, strict=True)]
        return [*self.trace.held(point), *checked]

    def trace_native(self, *inputs: Value) -> list[Value]:
        """The outputs and the native gradients, for use under `jit`."""
        return AsWritten().run(self.trace.pullback, placed(self.trace.pullback, inputs))

    def trace_wide(self, *inputs: Value) -> list[Value]:
        """The same, widened. A float64 gradient is its own wide form."""
        if self.wide_pullback is None:
            return self.trace_native(*inputs)
        return run_widened(self.wide_pullback, *inputs)

    def trace_dithered_pullback(self, phase: Value, *inputs: Value) -> list[Value]:
        return self._dither(self.trace.pullback, self._unshared, phase, inputs)

    def trace_dithered_function(self, phase: Value, *inputs: Value) -> list[Value]:
        return self._dither(self.trace.function, (), phase, inputs)

    def _dither(
        self, jaxpr: Jaxpr, unshared: Any, phase: Value, inputs: Sequence[Value]
    ) -> list[Value]:
        dither = RandomRounding(phase, unshared, enabled=self._options.widen)
        return dither.run(jaxpr, placed(jaxpr, list(map(widened, inputs))))

    def _twin(self, **changes: Any) -> "TracedProgram":
        """A copy that shares the compiled gradients, whichever of the two first runs them."""
        twin = copy.copy(self)
        vars(twin).update({name: getattr(self, name) for name in _COMPILED} | changes)
        return twin

    def _variant(self, places: frozenset[source.Place], sequential: bool) -> "TracedProgram":
        if (places, sequential) not in self._variants:
            variant = self._twin(frozen_places=places)
            variant._prepare_batches(sequential=sequential)
            self._variants[places, sequential] = variant
        return self._variants[places, sequential]

    def _prepare_batches(self, *, sequential: bool) -> Widen:
        widen = Widen(self.frozen_places, enabled=self._options.widen)
        self.batches = Batches(
            self._retrace(widen, self.trace.function),
            self.leaves,
            self._cost_of,
            max_memory=self._options.max_memory,
            sequential=sequential,
            needs_lanes=bool(self.frozen_places),
            points=self._points,
        )
        return widen

    def _retrace(self, replay: Widen, jaxpr: Jaxpr) -> Jaxpr:
        extra = [var.aval for var in structure.opened(jaxpr).invars[len(self.trace.avals) :]]
        with jax.enable_x64(True):
            avals = map(wide_aval, [*self.trace.avals, *extra])
            return jax.make_jaxpr(lambda *inputs: replay.run(jaxpr, inputs))(*avals)

    @functools.cached_property
    def _is_stepwise(self) -> bool:
        # XLA's compile time grows faster than the number of results, whereas one operation at a
        # time it compiles each shape only once. A loop is still compiled whole, and not safely.
        has_loop = structure.holds(self.trace.pullback, "scan", "while")
        return len(self.leaves) > MOST_COMPILED_GRADIENTS and not (
            has_loop or self.seconds > STEPWISE_SECONDS
        )

    def _compile(self, function: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
        if self._is_stepwise:
            return guarded(function)
        return compile_guarded(function, GRADIENT_EVALUATIONS * self._points * self.seconds)

    @functools.cached_property
    def _native(self) -> Callable[..., list[Value]]:
        return guarded(self.trace_native if self._is_stepwise else jax.jit(self.trace_native))

    @functools.cached_property
    def _wide(self) -> Callable[..., list[Value]]:
        is_exposed = structure.holds(self.trace.pullback, "dot_general")
        is_safe = not (is_exposed and structure.safe_compiler_options())
        if self.wide_pullback is None and is_safe:
            return self._native
        return self._compile(self.trace_wide)

    @functools.cached_property
    def _alone(self) -> Callable[..., list[Value]] | None:
        function = self.trace.function
        if not structure.invites_miscompilation(function):
            return None
        return guarded(jax.jit(lambda *inputs: Replay().run(function, inputs)))

    @functools.cached_property
    def _dither_pullback(self) -> Callable[..., list[Value]]:
        return self._compile(self.trace_dithered_pullback)

    @functools.cached_property
    def _dither_results(self) -> Callable[..., list[Value]]:
        return self._compile(lambda phase, *xs: self._dither(self.trace.pullback, (), phase, xs))

    @functools.cached_property
    def _dither_function(self) -> Callable[..., list[Value]]:
        return self._compile(self.trace_dithered_function)

    def as_pullback(self, results: Sequence[Value]) -> Pullback:
        arrays, count = list(map(devices.to_host, results)), len(self.outputs)
        pairs = zip(self.leaves, arrays[count:], strict=True)
        gradients = [leaf.flatten_gradient(gradient) for leaf, gradient in pairs]
        return Pullback(*self._placement.spread.agree((as_wide(arrays[:count]), gradients)))
