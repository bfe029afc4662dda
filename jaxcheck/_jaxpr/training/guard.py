"""A step that tells whether its results are finite, and keeps its donated inputs if not."""

import collections
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.analysis import ControlDependence
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.training import roles

# An update that holds any of these is not worth computing twice.
_COSTLY = *structure.MATMULS, "scan", "shard_map", "while"


def donated(step: Jaxpr) -> set[int]:
    """The inputs that a compiled step donates."""
    body = structure.opened(step)
    positions = {var: n for n, var in enumerate(body.invars)}
    return {
        positions[var]
        for eqn in body.eqns
        for var, donates in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if donates and not structure.is_literal(var) and var in positions
    }


def guarded(
    step: Jaxpr, inputs: Sequence[Value], watched: Mapping[int, bool], kept: Mapping[int, int]
) -> tuple[list[Value], Value]:
    """The outputs, and whether the watched ones are finite. If not, some are the inputs instead.

    The update is computed twice: once to test it, and once in place. To choose between the new
    state and the old would need room for both.

    Args:
        watched: The outputs to test, each with whether it may hold inf.
        kept: For some outputs, the input to give in their place.
    """
    replay = _Twice() if kept else Replay()
    outputs = replay.run(step, inputs)
    is_finite = are_finite([outputs[n] for n in watched], list(watched.values()))

    def updated() -> list[Value]:
        assert isinstance(replay, _Twice)
        again = replay.again(step, inputs) if replay.is_worthwhile else outputs
        return [jnp.asarray(again[n]) for n in kept]

    if kept:
        chosen = lax.cond(is_finite, updated, lambda: [inputs[n] for n in kept.values()])
        outputs = list((dict(enumerate(outputs)) | dict(zip(kept, chosen, strict=True))).values())
    return outputs, is_finite


class _Twice(Replay):
    """A second run repeats only the optimiser and what follows it, and shares the rest."""

    def __init__(self) -> None:
        self.is_worthwhile = True
        self._late: dict[int, Value] = {}
        self._early: list[list[Value] | None] = []
        self._recalled: Iterator[list[Value] | None] | None = None

    def again(self, step: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        self._recalled = iter(self._early)
        return self.run(step, inputs)

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        is_call = eqn.primitive.name == "jit" and not roles.is_library_call(eqn)
        if is_call and roles.holds_optimiser(eqn.params["jaxpr"]):
            return _placed(self.run(eqn.params["jaxpr"], inputs), eqn.params["out_shardings"])
        if self._recalled:
            early = next(self._recalled)
            return structure.bind(eqn, inputs) if early is None else early
        outputs = structure.bind(eqn, inputs)
        is_late = any(id(x) in self._late for x in inputs) or roles.is_optimiser(eqn)
        is_late = is_late or any(map(roles.holds_optimiser, structure.bodies(eqn)))
        if is_late:
            self._late |= {id(y): y for y in outputs}
            inner = (x for body in structure.bodies(eqn) for x in structure.walk(body))
            is_costly = any(x.primitive.name in _COSTLY for x in (eqn, *inner))
            self.is_worthwhile &= not (is_costly or eqn.effects)
        self._early.append(None if is_late else outputs)
        return outputs


def _placed(outputs: list[Value], shardings: Sequence[Any]) -> list[Value]:
    return [
        jax.device_put(y, sharding) if isinstance(sharding, jax.sharding.Sharding) else y
        for y, sharding in zip(outputs, shardings, strict=True)
    ]


def handles_nan(step: Jaxpr, state: Collection[int]) -> bool:
    """Whether a test for NaN or inf, outside the model, bears on any of these outputs."""
    tests = (x for x in roles.outermost(step, _is_test) if not any(map(_is_in_model, x)))
    masks = ControlDependence(step, [], {nesting[-1]: 1 for nesting in tests}).outputs
    return any(masks[n] for n in state)


def _is_test(eqn: Equation) -> bool:
    name = eqn.params["name"] if roles.is_library_call(eqn) else eqn.primitive.name
    is_self = name == "ne" and eqn.invars[0] is eqn.invars[1]
    return is_self or name in ("is_finite", "isfinite", "isnan", "isinf", "_isinf", "nan_to_num")


def _is_in_model(eqn: Equation) -> bool:
    """JAX's `logsumexp` has such a test too."""
    is_internal = any(frame.function == "logsumexp" for frame in source.stack(eqn))
    return roles.is_differentiated(eqn) or is_internal


def are_finite(arrays: Sequence[Value], may_be_infinite: Sequence[bool]) -> Value:
    """Arrays of one shape are tested together, so that XLA reads what they share only once."""
    groups = collections.defaultdict(list)
    for x, is_exempt in zip(arrays, may_be_infinite, strict=True):
        groups[x.shape].append(~jnp.isnan(x) if is_exempt else jnp.isfinite(x))
    flags = (functools.reduce(jnp.logical_and, group).all() for group in groups.values())
    return functools.reduce(jnp.logical_and, flags, jnp.asarray(True))
