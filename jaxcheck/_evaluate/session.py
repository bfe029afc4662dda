"""Choosing how to evaluate a function, and keeping what was compiled for the next call."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate import callbacks, devices, faithful, hidden_rounding, progress, tracing
from jaxcheck._evaluate.compiled import Compiled, Family
from jaxcheck._evaluate.compiling import OutOfMemory, ReplayError
from jaxcheck._evaluate.derivative import Derivative, Reverse
from jaxcheck._evaluate.devices import Precision
from jaxcheck._evaluate.eager import EagerProgram, seconds_per_call
from jaxcheck._evaluate.program import Program
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._inputs.arguments import Arguments, copied
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.options import Options, find_devices
from jaxcheck._jaxpr import hardware, hosting, memory
from jaxcheck._jaxpr.source import Place

PROGRAMS_KEPT = 8
# An eager check takes at least this many evaluations for each leaf, and is refused beyond an hour.
EVALUATIONS_PER_LEAF, MOST_EAGER_SECONDS = 40, 3600
Result = TypeVar("Result")


@contextlib.contextmanager
def environment(
    options: Options, args: Sequence[Any] = (), precision: Precision = Precision.FLOAT64
) -> Iterator[None]:
    """Settings for one check. All are local to the thread, and end with the check.

    Args:
        precision: That of the differences, unless the options choose it.
    """
    if options.widen == "float32" or not options.widen:
        precision = Precision.FLOAT32 if options.widen else Precision.FLOAT64
    with (
        jax.core.eval_context(),  # Inside the user's jit, a check runs while that is traced.
        np.errstate(all="ignore"),  # Long steps leave the function's domain as a matter of course.
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),  # Every evaluation must draw the same numbers.
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        devices.placing(find_devices(options.device), precision),
        devices.on_mesh_of(args),
        progress.showing(options.progress),
        callbacks.unlogged(),
        callbacks.interruptible(),
    ):
        yield


class Session:
    """One function under one set of options. Use it inside `environment`.

    Args:
        derivative: The derivative under test; by default, reverse mode.
        shared: Compiled code by its jaxprs, through which equal functions compile only once.
        freezable: The calls of `stop_gradient` that may count as deliberate; by default, all.
        points: How many points are expected to share the cost of compiling.
        family: What it shares with other derivatives of the same check.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        options: Options,
        derivative: Derivative | None = None,
        *,
        shared: dict[Hashable, Compiled] | None = None,
        freezable: Collection[Place] | None = None,
        points: int = 1,
        family: Family | None = None,
    ) -> None:
        self._f = f
        self.options = options
        self._derivative = derivative or Reverse()
        self._shared = shared
        self._freezable = freezable
        self._points = points
        self.family = family
        self._lock = threading.RLock()
        # For each widest dtype and kind of arguments: a program, or the reason why there is none.
        self._traced: list[tuple[Any, Arguments, TracedProgram | str]] = []

    def arguments(self, args: Sequence[Any]) -> Arguments:
        wrt, kwargs, constraints = self.options.wrt, self.options.kwargs, self.options.constraints
        build = functools.partial(Arguments, self._f, args, wrt=wrt, kwargs=kwargs)
        canonical = self._is_jax(arguments := build())
        if constraints or not canonical:
            arguments = build(constraints=constraints, canonical=canonical)
        if arguments.constraints:
            arguments.require_on_sets(arguments.point().values)
        return arguments

    def _is_jax(self, arguments: Arguments) -> bool:
        checked, fixed = arguments.arrays
        if self._derivative.is_autodiff or any(isinstance(x, jax.Array) for x in checked):
            return True
        # NumPy code works in float64 whatever JAX's setting, and shows itself by its result.
        try:
            items = self._call(arguments).items(copied(checked), copied(fixed))
        except AttributeError:  # It may use `x.at`; any other error will come again.
            return True
        return any(isinstance(item.value, jax.Array) for item in items)

    def use(self, arguments: Arguments, job: Callable[[Program], Result]) -> Result:
        """Run a job on the traced program, or on the eager one if that cannot be had or fails."""
        traced = self.traced(arguments)
        if isinstance(traced, TracedProgram):
            try:
                return job(traced)
            except OutOfMemory as error:  # An eager run would need no less, and take hours.
                raise UsageError(
                    f"The device ran out of memory ({error}). {memory.remedy()}"
                ) from error
            except ReplayError as error:
                if traced.trace.is_interpreted:
                    raise UsageError(
                        "f has a Pallas kernel for other hardware, and could not be run with that "
                        f"kernel interpreted ({error}). Check it on its own hardware."
                    ) from error
                traced = f"jaxcheck could not run its replay of f ({error})"
        # Outside the handler, so that an error from the user's function reaches them alone.
        _require_affordable(arguments, traced)
        point = arguments.point()
        eager = EagerProgram(self._call(arguments), self._derivative, point, traced)
        if self.options.surrogates:
            raise UsageError(
                f"{traced}, so the rules named in surrogates cannot be found. "
                "Check the parts of f before and after them separately."
            )
        return job(eager.widened(point) if self.options.widen else eager)

    def raises(self, arguments: Arguments) -> bool:
        """Whether the function or its derivative raises when run as the user would run it."""
        point = arguments.point()
        try:
            eager = EagerProgram(self._call(arguments), self._derivative, point, "")
            eager.native(point, [y.unflatten(np.ones((1, y.coordinates))) for y in eager.outputs])
        except Exception:
            return True
        return False

    def traced(self, arguments: Arguments) -> TracedProgram | str:
        if not arguments.canonical:
            return "f is not JAX code"
        with self._lock:
            for dtype, seen, program in self._traced:
                if dtype == hardware.widest() and arguments.traces_like(seen):
                    return program
            program = self._trace(arguments)
            if isinstance(program, str) or not program.trace.holds_fixed:
                latest = hardware.widest(), arguments, program
                self._traced = [latest, *self._traced[: PROGRAMS_KEPT - 1]]
            return program

    def _trace(self, arguments: Arguments) -> TracedProgram | str:
        # A boolean mask or a shape among the fixed arrays can be traced only as a constant.
        for hold_fixed in (False, True)[: 1 + bool(arguments.fixed)]:
            try:
                trace = tracing.trace(
                    self._call(arguments), self._derivative, hold_fixed, self.options.surrogates
                )
            except UsageError:
                raise
            except ReplayError as error:
                return f"jaxcheck could not differentiate its replay of f ({error})"
            except Exception as error:
                reason = f"f cannot be traced ({type(error).__name__})"
                continue
            if hardware.is_standing_in() and (obstacle := hosting.obstacle(trace.pullback)):
                return obstacle
            try:
                if not faithful.is_faithful(trace, self._call(arguments)):
                    return "f or its gradient gives other results when called than when traced"
                return self._program(hidden_rounding.measured(trace, arguments))
            except Exception as error:
                return f"jaxcheck could not replay the trace of f ({one_line(error)})"
        return reason

    def _program(self, trace: tracing.Trace) -> TracedProgram:
        compiled: Compiled | None
        if self._shared is None:
            compiled = Compiled(trace, self.options, self._points, self.family)
        elif (compiled := self._shared.get(key := trace.key())) is None:
            compiled = self._shared[key] = Compiled(trace, self.options)
        # A hand-written derivative owes nothing to stop_gradient.
        freezable = self._freezable if self._derivative.uses_rules else ()
        return TracedProgram(compiled, trace.closure, freezable)

    def _call(self, arguments: Arguments) -> FlatCall:
        return FlatCall(self._f, arguments, has_aux=self.options.has_aux)


def _require_affordable(arguments: Arguments, reason: str) -> None:
    """An eager check gathers the leaves, and copies them all for each evaluation."""
    coordinates = sum(leaf.coordinates for leaf in arguments.leaves)
    seconds = EVALUATIONS_PER_LEAF * len(arguments.leaves) * seconds_per_call(coordinates)
    advice = "Make f a function that jax.jit accepts, or check fewer leaves at a time with wrt=."
    if need := memory.lack_on_host(memory.GATHERED * coordinates):
        raise UsageError(f"{reason}, and an eager check {need}. {advice}")
    if seconds > MOST_EAGER_SECONDS:
        hours = f"{seconds / 3600:.1f} hours"
        raise UsageError(f"{reason}, and an eager check would take about {hours}. {advice}")
