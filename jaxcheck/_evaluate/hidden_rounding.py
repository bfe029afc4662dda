"""Measuring how coarsely a callback, an FFI call or another closed operation computes inside.

Along a line of closely spaced inputs, high differences of a smooth function vanish and those of
its rounding remain (Moré and Wild, "Estimating computational noise", 2011). On a shorter line,
what a kink leaves shrinks much faster than what rounding does, which tells the two apart.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate.compiling import ReplayError, compile_guarded, guarded
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._jaxpr import capture, hardware, meshes, structure
from jaxcheck._jaxpr.precision import epsilon, rounding_of
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen, widened
from jaxcheck._numerics.arrays import Floats, finite, largest
from jaxcheck._numerics.budget import FULL_PRECISION
from jaxcheck._numerics.draws import random_weights

DTYPES = np.dtype(np.float32), np.dtype(np.float16), np.dtype(jnp.bfloat16)
POINTS, ORDER = 32, 4
# Relative spacings. Each is 8 times finer, which divides the noise of rounding by 3 at most, and
# that of kinks by 22.
SPACINGS, FALL = (2.0**-9, 2.0**-12, 2.0**-15, 2.0**-18), 8
# Noise below this share of a dtype's epsilon does not call for that dtype's error bars.
FAINT = 2.0**-8


def measured(trace: Trace, arguments: Arguments) -> Trace:
    """The trace, with its closed operations measured on the inputs that they see here."""
    checked, fixed = arguments.arrays
    closure = [x[...] if isinstance(x, jax.Ref) else x for x in trace.closure]
    return measured_at(trace, [*closure, *([] if trace.holds_fixed else fixed), *checked])


def measured_at(trace: Trace, given: Sequence[Value]) -> Trace:
    """The same from the inputs of its function."""
    if not any(map(structure.is_closed, structure.walk(trace.pullback))):
        return trace
    rng = np.random.default_rng(0)
    weights = [y.cast(random_weights(rng, y.coordinates)) for y in trace.outputs]
    hidden = _inside(trace.function, given)
    hidden |= _inside(trace.pullback, [*given, *weights])
    return dataclasses.replace(trace, hidden=hidden)


def last_calls(jaxpr: Jaxpr, inputs: Sequence[Value]) -> dict[Equation, list[Value]]:
    """The inputs that each closed operation last saw, on the first device."""
    closed = [x for x in structure.nestings(jaxpr) if structure.is_closed(x[-1])]
    found = {}
    # If f itself raises, the check will meet that error again and report it.
    with contextlib.suppress(ReplayError):
        seen = guarded(lambda: capture.inputs_seen(jaxpr, inputs, closed))() if closed else {}
        for nesting in closed:
            eqn, device = nesting[-1], (0,) * len(meshes.manual_axes(nesting))
            for call in seen[eqn].inputs[-1:]:
                found[eqn] = [x[device] if device else x for x in call]
    return found


def line(
    eqn: Equation, inputs: list[Value], draw: Callable[[tuple[int, ...]], Floats]
) -> Callable[[Floats], list[Floats]]:
    """Gives a row of each float output for each distance, as the inputs grow at drawn rates."""
    speeds = {n: draw(x.shape) for n, x in enumerate(inputs) if structure.is_inexact(x)}
    # An array of zeros would not move.
    starts = [speeds[n] if n in speeds and not x.any() else x for n, x in enumerate(inputs)]

    def along(distances: Value, starts: list[Value], speeds: dict[int, Value]) -> list[Value]:
        def at(distance: Value) -> list[Value]:
            moved = {n: widened(starts[n]) * jnp.exp(distance * speeds[n]) for n in speeds}
            given = list((dict(enumerate(starts)) | moved).values())
            return list(filter(structure.is_inexact, Widen(enabled=False).equation(eqn, given)))

        return list(jax.lax.map(at, distances))

    compiled = compile_guarded(along, 0.0)

    def run(distances: Floats) -> list[Floats]:
        with hardware.widely():
            rows = compiled(distances, starts, speeds)
        return [np.asarray(y).reshape(len(distances), -1) for y in rows]

    return run


def _inside(jaxpr: Jaxpr, inputs: Sequence[Value]) -> dict[Equation, np.dtype[Any]]:
    """For each closed operation that is noisier than its types say, a dtype that is as noisy."""
    found = {}
    for eqn, call in last_calls(jaxpr, inputs).items():
        with contextlib.suppress(ReplayError):
            found[eqn] = _as_noisy(eqn, call)
    return {eqn: dtype for eqn, dtype in found.items() if dtype is not None}


def _as_noisy(eqn: Equation, inputs: list[Value]) -> np.dtype[Any] | None:
    draw = functools.partial(random_weights, np.random.default_rng(0))
    return coarseness(line(eqn, inputs, draw), epsilon(rounding_of(eqn)))


def coarseness(run: Callable[[Floats], list[Floats]], unit: float) -> np.dtype[Any] | None:
    """The dtype that rounds as the values along a `line` do, if that is coarser than `unit`."""
    coarser, before = [x for x in DTYPES if epsilon(x) > unit], math.nan
    for spacing in SPACINGS if coarser else ():
        # The first point comes twice, since an erratic operation has no precision to measure.
        outputs = run(spacing * np.array([1, *range(1, POINTS + 1)]))
        if not all(_are_alike(y[0], y[1], unit) for y in outputs):
            return None
        noise = max(_noise(y[1:], spacing) for y in outputs)
        if not noise > max(FAINT * epsilon(coarser[0]), unit):
            return None
        if FALL * noise > before:
            # Anything coarser than bfloat16 is a real staircase, such as a quantiser's.
            return next((dtype for dtype in coarser if before <= epsilon(dtype) / 2), None)
        before = noise
    return None


def _are_alike(first: Floats, second: Floats, unit: float) -> bool:
    """Whether two runs differ by no more than another order of summing explains."""
    allowed = FULL_PRECISION.opaque * unit * largest(finite(np.abs(first)))
    return np.allclose(first, second, 0, allowed, equal_nan=True)


def _noise(values: Any, spacing: float) -> float:
    """Over the size of the values, or of their response to the inputs if that is larger."""
    values = values[:, np.isfinite(values).all(0)]
    first, high = (np.linalg.norm(np.diff(values, n, 0)) for n in (1, ORDER))
    travel = np.linalg.norm(values[-1] - values[0]) / (spacing * math.sqrt(POINTS))
    scale = max(np.linalg.norm(values), travel)
    return float(high / math.sqrt(math.comb(2 * ORDER, ORDER)) / scale) if first else 0.0
