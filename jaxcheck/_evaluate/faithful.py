"""Whether a trace is the function: it holds a NumPy array by reference, and sees no later write."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._inputs.arguments import copied
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.coordinates import is_sharded
from jaxcheck._jaxpr import rewrite, structure
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.replay import Replay, may_not_end
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.budget import FULL_PRECISION, limits

# Outside jit each kind of operation is compiled by itself, so only a small function is run so.
MOST_OPERATIONS, MOST_ELEMENTS = 40, 2**20
# The two runs may be this many roundings apart, or in full precision, half of their digits.
ROUNDINGS = 2


def is_faithful(trace: Trace, call: FlatCall) -> bool:
    """Whether a real `jax.vjp` gives what the same operations give when they are replayed."""
    checked, fixed = call.arguments.arrays
    is_small = sum(map(np.size, checked)) <= MOST_ELEMENTS and not any(map(is_sharded, checked))
    if not (is_small and _is_worth_running(trace)):
        return True
    held = [*trace.closure, *([] if trace.holds_fixed else fixed)]

    def real(*arrays: Value) -> list[Value]:
        return call(arrays, copied(fixed))

    def replayed(*arrays: Value) -> list[Value]:
        return Replay().run(trace.function, [*copied(held), *arrays])

    def run(function: Callable[..., list[Value]], *arrays: Value) -> list[Value]:
        outputs, pull_back = jax.vjp(function, *arrays)
        return [*outputs, *pull_back(list(map(jnp.ones_like, outputs)))]

    avals = (aval for eqn in structure.walk(trace.pullback) for aval in structure.avals(eqn))
    unit = max((epsilon(x.dtype) for x in avals if structure.is_inexact(x)), default=0)
    with devices.natively():
        try:
            called = run(real, *map(jnp.array, checked))
        except Exception:  # A function that runs only under jit has no gradient but the traced one.
            return True
        replay, are_alike = functools.partial(run, replayed), functools.partial(_are_alike, unit)
        plain = replay(*map(jnp.array, checked))
        if all(map(are_alike, called, plain, plain)):
            return True
        return all(map(are_alike, called, plain, jax.jit(replay)(*map(jnp.array, checked))))


def _is_worth_running(trace: Trace) -> bool:
    has_buffer = any(not isinstance(x, jax.Array | jax.Ref) and np.ndim(x) for x in trace.closure)
    if not (has_buffer and trace.derivative.is_autodiff) or trace.is_interpreted:
        return False
    is_changed = any(map(rewrite.is_inserted, structure.nestings(trace.function)))
    kinds = {(eqn.primitive, *structure.avals(eqn)) for eqn in structure.walk(trace.pullback)}
    has_effects = trace.function.effects or any(isinstance(x, jax.Ref) for x in trace.closure)
    is_safe = not (is_changed or has_effects or may_not_end(trace.pullback))
    return is_safe and len(kinds) <= MOST_OPERATIONS


def _are_alike(unit: float, *results: Value) -> bool:
    """NumPy or a fused kernel may do a part of the real call, and round it otherwise."""
    called, plain, compiled = (np.asarray(x).astype(np.complex128) for x in results)
    share = unit**0.5 if limits(unit) is FULL_PRECISION else ROUNDINGS * unit
    largest = np.max(np.abs(plain), where=np.isfinite(plain), initial=0)
    # A real call compiles some operations together, as `mean` does, and so rounds otherwise.
    # The gate holds both replays to the limit, so no gradient passes where they are far apart.
    allowed = share * largest + np.nan_to_num(np.abs(compiled - plain), posinf=0)
    return bool(np.isclose(called, plain, 0, allowed, equal_nan=True).all())
