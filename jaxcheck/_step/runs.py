"""Running a step so that a result which is not finite is noticed, and its inputs survive."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._inputs import trees
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.training import guard
from jaxcheck._step import state
from jaxcheck._step.state import Named

_ARRAYS, _NUMBERS = (jax.Array, np.ndarray, np.generic), (int, float, complex)


class Failure(NamedTuple):
    """The arguments of a call whose result was not finite."""

    args: Sequence[Any]
    kwargs: dict[str, Any]


class Runs:
    """Gives the step's result or a `Failure`, and keeps what it learned of each kind of call.

    Args:
        traces_numbers: Whether Python numbers are arrays to the step, unless it needs their values.
    """

    def __init__(
        self, step: Callable[..., Any], *, is_compiled: bool, traces_numbers: bool
    ) -> None:
        self._step, self._is_compiled, self._traces_numbers = step, is_compiled, traces_numbers
        self._kinds: dict[Hashable, list[_Compiled | _Direct]] = {}

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        types = ((x.shape, x.dtype) if isinstance(x, _ARRAYS) else type(x) for x in leaves)
        if any(isinstance(x, jax.core.Tracer | jax.Ref) for x in leaves):
            raise UsageError(
                "catch_nan needs plain arrays, not tracers or Refs, to hand back when a call "
                "fails. Wrap the outermost compiled function, after jax.jit."
            )
        # A step in plain Python may be given a list that grows, so only its arrays count.
        key: Any = (
            (tree, *types) if self._is_compiled else tuple(x for x in types if type(x) is tuple)
        )
        known = self._kinds.setdefault(key, [])
        if (run := next((x for x in known if x.serves(leaves)), None)) is None:
            known.append(run := self._prepared(leaves, tree))
        is_finite, result = run(args, kwargs, leaves, tree)
        return result if is_finite else Failure(*jax.tree.unflatten(tree, result))

    def _prepared(self, leaves: list[Any], tree: Any) -> "_Compiled | _Direct":
        if not self._is_compiled:
            return _Direct(self._step)
        arrays = _arrays(leaves)
        numbers = [n for n, x in enumerate(leaves) if type(x) in _NUMBERS and self._traces_numbers]
        trace = functools.partial(_trace, self._step, leaves, tree)
        if (traced := trace(arrays + numbers)) is None and numbers:  # Some of them are static.
            traced = trace(arrays + [n for n in numbers if trace([*arrays, n])])
        # Either the step raises for these arguments, or it has options for the outermost jit only.
        if traced is None:
            return _Direct(self._step)
        return _Compiled(traced, leaves)


class _Trace(NamedTuple):
    """The step as a function of the leaves at `places`. The other leaves are built in.

    Attributes:
        result: Maps the outputs of the jaxpr to what the step returns.
    """

    jaxpr: Jaxpr
    places: list[int]
    inputs: list[Named]
    outputs: list[Named]
    result: Callable[[Sequence[Value]], Any]


def _trace(
    step: Callable[..., Any], leaves: list[Any], tree: Any, places: list[int]
) -> _Trace | None:
    seen: list[Any] = []

    def flat(*inputs: Value) -> list[Value]:
        args, kwargs = jax.tree.unflatten(tree, _replaced(leaves, places, inputs))
        values, shape = jax.tree.flatten(step(*args, **kwargs))
        arrays = _arrays(values)
        seen[:] = _replaced(values, arrays, [None] * len(arrays)), shape, arrays
        return [values[n] for n in arrays]

    try:
        jaxpr = jax.make_jaxpr(flat)(*(leaves[n] for n in places))
    except Exception:
        return None
    static, shape, arrays = seen

    def result(outputs: Sequence[Value]) -> Any:
        return jax.tree.unflatten(shape, _replaced(static, arrays, outputs))

    inputs = _named(tree, places, [jax.numpy.asarray(leaves[n]) for n in places], 2)
    return _Trace(jaxpr, places, inputs, _named(shape, arrays, jaxpr.out_avals, 0), result)


class _Compiled:
    """The step and the test in one program, which gives back what it was donated if that fails."""

    def __init__(self, trace: _Trace, leaves: list[Any]) -> None:
        self._places, self._result = trace.places, trace.result
        self._static = {n: leaves[n] for n in set(range(len(leaves))) - set(trace.places)}
        jaxpr, donated = trace.jaxpr, guard.donated(trace.jaxpr)
        watched = state.watched(trace.inputs, trace.outputs, jaxpr)
        pairs = state.carried(trace.inputs, trace.outputs)
        self._kept = kept = {output: n for output, n in pairs.items() if n in donated}
        self._run = jax.jit(
            lambda *inputs: guard.guarded(jaxpr, inputs, watched, kept),
            donate_argnums=tuple(kept.values()),
        )

    def serves(self, leaves: list[Any]) -> bool:
        return all(leaves[n] is x or leaves[n] == x for n, x in self._static.items())

    def __call__(self, args: Any, kwargs: Any, leaves: list[Any], tree: Any) -> tuple[bool, Any]:
        outputs, is_finite = self._run(*(leaves[n] for n in self._places))
        if is_finite:
            return True, self._result(outputs)
        places = [self._places[n] for n in self._kept.values()]
        return False, _replaced(leaves, places, [outputs[n] for n in self._kept])


class _Direct:
    """Calls the step itself, having copied whatever it may donate."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._donated: list[int] | None = None
        self._watched: dict[Hashable, dict[int, bool]] = {}

    def serves(self, leaves: list[Any]) -> bool:
        return True

    def __call__(self, args: Any, kwargs: Any, leaves: list[Any], tree: Any) -> tuple[bool, Any]:
        arrays = _arrays(leaves)
        own = [n for n in arrays if isinstance(leaves[n], jax.Array)]
        at_risk = own if self._donated is None else [own[n] for n in self._donated]
        saved = _replaced(leaves, at_risk, [leaves[n].copy() for n in at_risk])
        values, shape = jax.tree.flatten(result := self._step(*args, **kwargs))
        self._donated = [m for m, n in enumerate(own) if leaves[n].is_deleted()]
        values = [np.asarray(x) if type(x) is float else x for x in values]
        outputs = [values[n] for n in _arrays(values)]

        def are_finite(step: Jaxpr | None) -> bool:
            if (key := (shape, step is None)) not in self._watched:
                inputs = _named(tree, arrays, [saved[n] for n in arrays], 2)
                self._watched[key] = state.watched(
                    inputs, _named(shape, _arrays(values), outputs, 0), step
                )
            watched = self._watched[key]
            return bool(_are_finite([outputs[n] for n in watched], tuple(watched.values())))

        if are_finite(None):
            return True, result
        # Only its trace can tell whether the step deals with a NaN itself.
        trace = _trace(self._step, saved, tree, arrays)
        is_handled = trace and len(trace.outputs) == len(outputs) and are_finite(trace.jaxpr)
        return (True, result) if is_handled else (False, saved)


_are_finite = jax.jit(guard.are_finite, static_argnums=1)


def _arrays(leaves: Sequence[Any]) -> list[int]:
    return [n for n, x in enumerate(leaves) if trees.Item((), x).is_array]


def _replaced(leaves: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    changed = list(leaves)
    for n, value in zip(places, values, strict=True):
        changed[n] = value
    return changed


def _named(tree: Any, places: Sequence[int], arrays: Sequence[Any], depth: int) -> list[Named]:
    """The arrays at these places in a tree, with their keys below that depth."""
    pairs = jax.tree.leaves_with_path(jax.tree.unflatten(tree, range(tree.num_leaves)))
    keys = (trees.keys(pairs[n][0][depth:]) for n in places)
    return list(map(Named, keys, arrays))
