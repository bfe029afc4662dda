"""The usual way to evaluate a function: replay its jaxpr, widened and compiled."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._arguments import Point
from jaxcheck._batching import Batches, compile_guarded, guarded
from jaxcheck._jaxpr import analysis, literals, source, structure
from jaxcheck._jaxpr.dither import Dither
from jaxcheck._jaxpr.replay import AsWritten, DeepReplay, Replay, placed
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen, wide_aval, widened
from jaxcheck._options import Options
from jaxcheck._program import (
    FLOAT64,
    Arrays,
    Precision,
    Probe,
    Program,
    Pullback,
    as_wide,
    coarsest,
)
from jaxcheck._tracing import Trace

# Unrelated angles, each of which gives another pattern of rounding errors.
DITHER_PHASES = np.sqrt([2.0, 3.0, 5.0, 7.0, 13.0, 17.0, 23.0, 29.0])
MOST_COMPILED_GRADIENTS = 64
# A check runs the gradient a few times, and each run is worth a few of the function.
GRADIENT_EVALUATIONS = 10


class TracedProgram(Program):
    """Compiles what it needs on first use, and keeps it for later points."""

    is_traced = True

    def __init__(
        self, trace: Trace, options: Options, freezable: Collection[source.Place] | None = None
    ) -> None:
        self.trace = trace
        self.freezable = freezable
        self.derivative = trace.derivative
        self.leaves, self.outputs = trace.leaves, trace.outputs
        self.frozen_places: frozenset[source.Place] = frozenset()
        self._options = options
        self._variants: dict[Any, TracedProgram] = {}
        self._cost = analysis.cost(trace.function, trace.dependence)
        self._unshared = literals.unshared(trace.function, trace.pullback)
        self.unused = self._leaves_in(~analysis.union(trace.dependence.outputs))
        if trace.derivative.is_autodiff:
            by_hand = filter(source.has_outside_rule, structure.walk(trace.function))
            self.rule_free = self._leaves_in(~analysis.union(map(trace.dependence.of, by_hand)))

        narrow = self._prepare_batches(sequential=False)
        self.seconds = self._batches.seconds
        # XLA's compile time grows faster than the number of results, whereas one operation at a
        # time it compiles each shape only once. A loop is still compiled whole, and not safely.
        has_loop = any(
            eqn.primitive.name in ("scan", "while") for eqn in structure.walk(trace.pullback)
        )
        stepwise = len(self.leaves) > MOST_COMPILED_GRADIENTS and not has_loop
        self._compile = (
            guarded
            if stepwise
            else functools.partial(compile_guarded, seconds=GRADIENT_EVALUATIONS * self.seconds)
        )
        self._native = guarded(self._run_as_written if stepwise else jax.jit(self._run_as_written))
        self._alone = None
        if structure.invites_miscompilation(trace.function):
            self._alone = guarded(jax.jit(lambda *inputs: Replay().run(trace.function, inputs)))
        native_dtype = self._native_dtype()
        self._wide = None
        narrow_in_pullback = []
        if options.widen and native_dtype != FLOAT64:
            widen = Widen()
            self.wide_pullback = self._retrace(widen, trace.pullback)
            self._wide = self._compile(functools.partial(_run_widened, self.wide_pullback))
            narrow_in_pullback = _lossy(widen, trace.pullback_dependence)
        in_solvers = analysis.leaves_in_solvers(trace.function, trace.dependence)
        self.precision = Precision(
            native=native_dtype,
            formula=_rounding(narrow_in_pullback) if options.widen else native_dtype,
            literals=coarsest(dtype for dtype, _ in self._unshared),
            reference=tuple(
                _rounding([eqn for eqn in narrow if trace.dependence.of(eqn) >> n & 1])
                for n in range(len(self.leaves))
            ),
            rule_literals=coarsest(dtype for dtype, _ in literals.in_rules(trace.function)),
            has_series=any(map(source.is_special_function, structure.walk(trace.function))),
            iterative=self._leaves_in(in_solvers),
        )
        self._notes = _fallback_notes(narrow) if options.widen else []

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return self._notes + self._batches.notes

    def native(self, point: Point, cotangent: Arrays) -> Pullback:
        return self._as_pullback(self._native(*self.trace.native_inputs(point, cotangent)))

    def wide(self, point: Point, cotangent: Arrays) -> Pullback:
        if not self._options.widen:
            return self.native(point, cotangent)
        inputs = self.wide_inputs(point)
        with jax.enable_x64(True):
            return self._as_pullback((self._wide or self._safe_native)(*inputs, *cotangent))

    def plain(self, point: Point, cotangent: Arrays) -> Pullback:
        inputs = self.trace.native_inputs(point, cotangent)
        return self._as_pullback(guarded(DeepReplay().run)(self.trace.pullback, inputs))

    def compiled_alone(self, point: Point) -> Arrays | None:
        return as_wide(self._alone(*self.trace.native_inputs(point))) if self._alone else None

    def probe(self, point: Point, cotangent: Arrays, evaluations: Sequence[int]) -> Probe:
        return self._batches.around(self.trace.held(point), point.values, cotangent, evaluations)

    def dithered_gradients(self, point: Point, cotangent: Arrays) -> list[Pullback]:
        inputs = [*self.wide_inputs(point), *cotangent]
        with jax.enable_x64(True):
            return [self._as_pullback(self._dither_pullback(p, *inputs)) for p in DITHER_PHASES]

    def dithered_outputs(self, point: Point) -> list[Arrays]:
        inputs = self.wide_inputs(point)
        with jax.enable_x64(True):
            return [as_wide(self._dither_function(phase, *inputs)) for phase in DITHER_PHASES]

    def more_cautious(self) -> "TracedProgram | None":
        return None if self._batches.sequential else self._variant(self.frozen_places, True)

    def frozen(self, places: frozenset[source.Place]) -> "TracedProgram":
        """The same program, whose differences hold the values stopped at `places` constant."""
        return self._variant(places, sequential=False)

    def closing_over(self, closure: list[Value]) -> "TracedProgram":
        """The same compiled program, for other values of the arrays that it closes over."""
        program = copy.copy(self)
        program.trace, program._variants = copy.copy(self.trace), {}
        object.__setattr__(program.trace, "closure", closure)
        return program

    def wide_inputs(self, point: Point) -> list[Value]:
        checked = [leaf.unflatten(x) for leaf, x in zip(self.leaves, point.values, strict=True)]
        return [*self.trace.held(point), *checked]

    def _leaves_in(self, mask: int) -> frozenset[int]:
        return frozenset(n for n in range(len(self.leaves)) if mask >> n & 1)

    def _variant(self, places: frozenset[source.Place], sequential: bool) -> "TracedProgram":
        if (places, sequential) not in self._variants:
            variant = copy.copy(self)
            variant.frozen_places = places
            variant._prepare_batches(sequential=sequential)
            self._variants[places, sequential] = variant
        return self._variants[places, sequential]

    def _prepare_batches(self, *, sequential: bool) -> list[Equation]:
        widen = Widen(self.frozen_places, enabled=self._options.widen)
        self._batches = Batches(
            functools.partial(_run_widened, self._retrace(widen, self.trace.function)),
            self.leaves,
            self._cost,
            max_memory=self._options.max_memory,
            sequential=sequential,
            needs_lanes=bool(self.frozen_places),
        )
        return _lossy(widen, self.trace.dependence)

    def _retrace(self, replay: Widen, jaxpr: Jaxpr) -> Jaxpr:
        extra = [var.aval for var in structure.opened(jaxpr).invars[len(self.trace.avals) :]]
        with jax.enable_x64(True):
            avals = map(wide_aval, [*self.trace.avals, *extra])
            return jax.make_jaxpr(lambda *inputs: replay.run(jaxpr, inputs))(*avals)

    def _run_as_written(self, *inputs: Value) -> list[Value]:
        return AsWritten().run(self.trace.pullback, placed(self.trace.pullback, inputs))

    @functools.cached_property
    def _safe_native(self) -> Callable[..., list[Value]]:
        """A float64 gradient is its own wide form, and needs only to be compiled safely."""
        is_exposed = any(
            e.primitive.name == "dot_general" for e in structure.walk(self.trace.pullback)
        )
        if is_exposed and structure.safe_compiler_options():
            return self._compile(self._run_as_written)
        return self._native

    @functools.cached_property
    def _dither_pullback(self) -> Callable[..., list[Value]]:
        return self._compile(functools.partial(self._dither, self.trace.pullback, self._unshared))

    @functools.cached_property
    def _dither_function(self) -> Callable[..., list[Value]]:
        return self._compile(functools.partial(self._dither, self.trace.function, ()))

    def _dither(self, jaxpr: Jaxpr, unshared: Any, phase: Value, *inputs: Value) -> list[Value]:
        dither = Dither(phase, unshared, enabled=self._options.widen)
        return dither.run(jaxpr, placed(jaxpr, list(map(widened, inputs))))

    def _as_pullback(self, results: Sequence[Value]) -> Pullback:
        count = len(self.outputs)
        pairs = zip(self.leaves, results[count:], strict=True)
        gradients = [leaf.flatten_gradient(np.asarray(gradient)) for leaf, gradient in pairs]
        return Pullback(as_wide(results[:count]), gradients)

    def _native_dtype(self) -> np.dtype[Any]:
        dtypes = {leaf.dtype for leaf in (*self.leaves, *self.outputs)}
        for jaxpr, dependence in (
            (self.trace.function, self.trace.dependence),
            (self.trace.pullback, self.trace.pullback_dependence),
        ):
            for eqn in filter(dependence.of, structure.walk(jaxpr)):
                dtypes.update(
                    var.aval.dtype for var in eqn.outvars if structure.is_inexact(var.aval)
                )
        return coarsest(dtypes)


def _run_widened(jaxpr: Jaxpr, *inputs: Value) -> list[Value]:
    return structure.evaluate(jaxpr, placed(jaxpr, list(map(widened, inputs))))


def _lossy(widen: Widen, dependence: analysis.Dependence) -> list[Equation]:
    """The operations that stayed narrow, and put their rounding into the differences."""
    return [
        eqn
        for eqn in widen.narrow.values()
        if dependence.of(eqn) and any(structure.is_inexact(var.aval) for var in eqn.outvars)
    ]


def _rounding(eqns: Sequence[Equation]) -> np.dtype[Any]:
    avals = (atom.aval for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))
    return coarsest(aval.dtype for aval in avals if structure.is_inexact(aval))


def _fallback_notes(narrow: list[Equation]) -> list[str]:
    notes = []
    for eqn in narrow:
        what = f"{structure.operation_name(eqn)} at {source.user_place(eqn)}"
        if (dtype := _rounding([eqn])) != FLOAT64:
            notes.append(f"{what} cannot be widened, so steps and error bars are those of {dtype}.")
        if eqn.primitive.name in structure.CALLBACKS:
            notes.append(f"{what} runs on the host, for one perturbation at a time.")
    return list(dict.fromkeys(notes))
