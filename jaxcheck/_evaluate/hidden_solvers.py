"""Measuring the tolerance of a solver that a callback hides.

Along a long line of inputs its number of rounds changes, and there its results jump. On closer
and closer looks a jump keeps its size, while curvature and kinks shrink.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxcheck._evaluate import hidden_rounding
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._jaxpr.precision import epsilon, rounding_of
from jaxcheck._jaxpr.solvers import Kind, Solver
from jaxcheck._jaxpr.structure import Equation, Value
from jaxcheck._numerics.arrays import Floats, finite
from jaxcheck._numerics.draws import random_weights

LINES, LOOKS, INTERVALS, ORDER = 2, 8, 32, 8
# Over this many looks a kink shrinks 64 times, and a jump is allowed to shrink this much.
LAST_LOOKS, KEPT = 3, 0.25
# A smaller jump is rounding, and a larger one is meant.
FEWEST_ROUNDINGS, LARGEST = 16, 0.02


def jumps(trace: Trace, solvers: Sequence[Solver], inputs: Sequence[Value]) -> dict[int, float]:
    """For each hidden solver, by its number, its largest jump as a share of its results; or 0."""
    hidden = {n: x.nesting for n, x in enumerate(solvers) if x.kind == Kind.HIDDEN}
    calls = hidden_rounding.last_calls(trace.function, inputs[: len(trace.avals)])
    calls |= hidden_rounding.last_calls(trace.pullback, inputs)
    found = dict.fromkeys(hidden, 0.0)
    for n, (*_, eqn) in hidden.items():
        rng, unit = (
            np.random.default_rng(0),
            epsilon(rounding_of(eqn, trace.hidden)),
        )
        sizes = [_jump(eqn, calls[eqn], rng) for _ in range(LINES if eqn in calls else 0)]
        found[n] = max((x for x in sizes if FEWEST_ROUNDINGS * unit < x <= LARGEST), default=0.0)
    return found


def _jump(eqn: Equation, inputs: list[Value], rng: np.random.Generator) -> float:
    def speeds(shape: tuple[int, ...]) -> Floats:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            return random_weights(rng, shape)
        halves = random_weights(rng, shape[-1]) / 2  # A positive definite matrix stays so.
        return np.broadcast_to(halves[:, None] + halves, shape)

    line, (start, stop), sizes = hidden_rounding.line(eqn, inputs, speeds), (0.0, 1.0), []
    for _ in range(LOOKS):
        distances = np.linspace(start, stop, INTERVALS + 1)
        spikes = np.max([_spikes(y) for y in line(distances)], axis=0)
        worst = int(np.argmax(spikes))
        start, stop = distances[worst], distances[worst + ORDER]
        sizes.append(float(spikes[worst]))
    return sizes[-1] if sizes[-1] >= KEPT * sizes[-1 - LAST_LOOKS] else 0.0


def _spikes(values: Floats) -> Floats:
    """The size of the jump that would explain the high differences in each window."""
    high = np.linalg.norm(np.diff(values, ORDER, 0), axis=1) / math.comb(ORDER - 1, ORDER // 2)
    return finite(high / np.linalg.norm(values, axis=1)[ORDER // 2 : -ORDER // 2])
