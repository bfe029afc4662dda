"""The fallback for functions that cannot be traced: call them, once per perturbation."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import callbacks, devices, hidden_rounding, program, progress
from jaxcheck._evaluate.derivative import Derivative, Evaluation
from jaxcheck._evaluate.program import Moves, Probe, Program, Pullback, Variant, as_wide, first
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr import hardware, hosting, meshes, structure
from jaxcheck._jaxpr.paths import LeafPath
from jaxcheck._jaxpr.precision import (
    FLOAT64,
    coarsest,
    epsilon,
    matmul_dtype,
    rounding_of,
    wide_dtype,
)
from jaxcheck._jaxpr.recording import recorded
from jaxcheck._jaxpr.structure import Equation, Jaxpr
from jaxcheck._jaxpr.widen import Widen
from jaxcheck._numerics.arrays import Arrays, Floats
from jaxcheck._numerics.draws import random_weights

SECONDS_PER_CALL = 1e-3
SECONDS_PER_COORDINATE = 2e-8
# A rerun in float64 is the same function if it agrees to this many roundings, and to a tenth.
SAME_FUNCTION_ROUNDINGS, SAME_FUNCTION_LIMIT = 200, 0.1
# A leaf that changes nothing when it moves by about this share is on no tread, but really flat.
FAR = 0.5


def seconds_per_call(coordinates: int) -> float:
    return SECONDS_PER_CALL + SECONDS_PER_COORDINATE * coordinates


class EagerProgram(Program):
    """Calls the function itself, on copies of its arguments.

    There is no jaxpr to widen, so `widened` reruns it on float64 inputs. That is trusted only if
    it gives the same outputs: random draws, for one, change with the dtype.
    """

    def __init__(self, call: FlatCall, derivative: Derivative, point: Points, reason: str) -> None:
        self._call = call
        self.derivative = derivative
        self._reason = reason
        self._is_wide, self.widest = False, hardware.widest()
        self.leaves = call.arguments.leaves
        self.seconds = seconds_per_call(sum(x.size for x in point.values))
        checked, fixed = self._inputs(point)
        with callbacks.interruptible():
            derivative.rehearse(lambda *arrays: call.describe(arrays, fixed), checked)
        self.outputs = call.outputs
        # Nothing is known of the way from a leaf to the outputs, nor of what it shares with others.
        self._point = point
        matmuls = self._matmul_dtype()
        dtype = coarsest([matmuls, *(leaf.dtype for leaf in (*self.leaves, *self.outputs))])
        self._dtype = dtype
        self.paths = []
        for leaf in self.leaves:
            own = coarsest(x.dtype for x in (leaf, *self.outputs))
            outputs = frozenset(range(len(self.outputs)))
            self.paths.append(LeafPath(own, dtype, outputs, matmuls, dtype, formula=dtype))
        self._narrow: EagerProgram | None = None

    @property
    def notes(self) -> list[str]:
        dtype = self.widest if self._is_wide else self._dtype
        how = f"so it ran eagerly in {dtype}, one perturbation at a time."
        return [*self._call.notes, f"{self._reason}, {how}"]

    def widened(self, point: Points) -> "EagerProgram":
        """The program rerun in the widest dtype, if that is the same function; else this one."""
        weights = [np.ones((1, *y.shape), wide_dtype(y.dtype)) for y in self.outputs]
        if self._dtype in (FLOAT64, self.widest):
            # Noise alone may be the function's own, so it is put down only to a cast that shows.
            if self._casts:
                inside = self._dtypes_inside(point, weights)
                self._take_dtypes([self._dtype if x == self.widest else x for x in inside])
            return self
        if hardware.is_standing_in() and not self._can_move_to_host():
            return self
        wide = copy.copy(self)
        wide._is_wide, wide._narrow = True, self
        expected = self.evaluate(point)
        try:
            outputs = wide.evaluate(point)
            wide.wide(point, weights, Variant())
        except Exception:
            self.rival = self._replayed(point, weights)
            return self
        roundings = SAME_FUNCTION_ROUNDINGS * epsilon(self._dtype)
        tolerance = min(roundings, SAME_FUNCTION_LIMIT)
        pairs = zip(outputs, expected, strict=True)
        is_same = all(np.abs(y - z).max() <= tolerance * np.abs(z).max() for y, z in pairs)
        self.rival = None if is_same else self._replayed(point, weights)
        if self.rival:
            return self
        wide._take_dtypes(wide._dtypes_inside(point, weights))
        self.rival = None if is_same else wide
        return wide if is_same else self

    def _replayed(self, point: Points, cotangent: Arrays) -> "EagerProgram | None":
        """The operations of the run at this point, widened, if they can be recorded."""
        checked, fixed = self._inputs(point)
        weights = [
            jnp.asarray(c, y.dtype) for c, y in zip(first(cotangent), self.outputs, strict=True)
        ]

        def pull_back(*arrays: Any) -> list[Any]:
            return self._results(list(arrays[: len(checked)]), fixed, arrays[len(checked) :])

        with contextlib.suppress(Exception):
            with self._setting():
                jaxpr = recorded(
                    pull_back, [*checked, *weights], may_leave_jax=self.derivative.is_autodiff
                )
            wide = _Replayed(self, jaxpr)
            wide.wide(point, cotangent, Variant())
            return wide
        return None

    def _take_dtypes(self, dtypes: Sequence[Any]) -> None:
        pairs = zip(self.paths, dtypes, strict=True)
        self.paths = [dataclasses.replace(path, reference=x, formula=x) for path, x in pairs]

    def _dtypes_inside(self, point: Points, cotangent: Arrays) -> list[np.dtype[Any]]:
        """A cast stays narrow, and shows in the noise of the leaves that reach it."""
        rng, leaves = np.random.default_rng(0), range(len(self.leaves))
        speeds = [random_weights(rng, x.shape[-1]) for x in point.values]
        starts = [x if x.any() else x + v for x, v in zip(point.values, speeds, strict=True)]
        runs = [self.evaluate]

        def differentiated(point: Points) -> Arrays:
            return self.wide(point, cotangent, Variant()).outputs

        # The cast may be in a fwd rule alone.
        if not all(map(np.array_equal, self.evaluate(point), differentiated(point))):
            runs.append(differentiated)

        def dtype_of(moving: Collection[int]) -> np.dtype[Any]:
            def at(distance: float) -> Arrays:
                moved = {n: starts[n] * np.exp(distance * speeds[n]) for n in moving}
                there = point.at((dict(enumerate(point.values)) | moved).values())
                return program.flattened([y for run in runs for y in run(there)])

            def line(distances: Floats) -> list[Floats]:
                return list(map(np.vstack, zip(*map(at, distances), strict=True)))

            def is_level(distance: float) -> bool:
                return all(map(np.array_equal, at(0), at(distance)))

            with contextlib.suppress(Exception):  # The line may leave the function's domain.
                if (found := hidden_rounding.coarseness(line, epsilon(self.widest))) is not None:
                    return found
                # After an offset, a cast's treads are too wide to count as noise.
                if self._casts and is_level(hidden_rounding.SPACINGS[-1]) and not is_level(FAR):
                    return coarsest([self.widest, *map(rounding_of, self._casts)])
            return self.widest

        shared = dtype_of(leaves)
        is_settled = shared == self.widest or len(leaves) == 1
        return [shared if is_settled else dtype_of([n]) for n in leaves]

    def native(self, points: Points, cotangent: Arrays) -> Pullback:
        return (self._narrow or self).wide(points, cotangent, Variant())

    def wide(self, points: Points, cotangent: Arrays, variant: Variant) -> Pullback:
        with self._setting():
            results = self._results(*self._inputs(points), first(cotangent))
            results = list(map(meshes.readable, results))
            outputs, gradients = results[: len(cotangent)], results[len(cotangent) :]
            gradients = [np.asarray(gradient)[None] for gradient in gradients]
            outputs = [y[None] for y in as_wide(outputs)]
            flats = map(Leaf.flatten_gradient, self.leaves, gradients)
            return Pullback(outputs, Coordinates(flats))

    def probe(
        self, points: Points, cotangent: Arrays, variant: Variant, evaluations: Sequence[int]
    ) -> Probe:
        return EagerProbe(self, points, cotangent)

    def evaluate(self, point: Points) -> Arrays:
        with self._setting():
            items = self._call.items(*self._inputs(point))
            return [y[None] for y in as_wide([item.value for item in items])]

    @functools.cached_property
    def _backward(self) -> list[Equation] | None:
        """The operations of the backward pass, which can often be traced though `f` cannot."""
        checked, fixed = self._inputs(self._point)
        try:
            with callbacks.interruptible():
                outputs, pull_back = jax.vjp(lambda *arrays: self._call(arrays, fixed), *checked)
            return list(structure.walk(jax.make_jaxpr(pull_back)(outputs)))
        except Exception:
            return None

    @property
    def _casts(self) -> list[Equation]:
        """The casts of that pass to a coarser dtype than the function is given or returns."""
        casts = (x for x in self._backward or () if x.primitive.name == "convert_element_type")
        return [x for x in casts if epsilon(rounding_of(x)) > epsilon(self._dtype)]

    def _matmul_dtype(self) -> np.dtype[Any]:
        """How coarsely the user's device runs the function's float32 matmuls, if any."""
        default = hardware.default_matmul_dtype()
        is_single = any(coarsest([leaf.dtype]) == np.float32 for leaf in self.leaves)
        if default == np.float32 or not (is_single and self._call.arguments.canonical):
            return FLOAT64
        with devices.natively():
            eqns = self._backward
        if eqns is None:
            return default
        return coarsest(x for eqn in eqns if (x := matmul_dtype(eqn, default)))

    def _can_move_to_host(self) -> bool:
        """Whether a run on the host stays there, and computes what the user's device would."""
        if self._backward is None or any(map(hosting.is_platform_dependent, self._backward)):
            return False
        outputs = self._call(*self._inputs(self._point))
        return all(y.devices() == {hardware.host()} for y in outputs)

    def _results(self, checked: list[Any], fixed: list[Any], cotangent: Sequence[Any]) -> list[Any]:
        """The outputs, and then the gradients."""
        arrays = jnp if self._call.arguments.canonical else np

        def function(*inputs: Any) -> list[Any]:
            outputs = [arrays.asarray(item.value) for item in self._call.items(inputs, fixed)]
            return [y.astype(c.dtype) for y, c in zip(outputs, weights, strict=True)]

        pairs = zip(cotangent, self.outputs, strict=True)
        weights = [arrays.asarray(c if self._is_wide else c.astype(y.dtype)) for c, y in pairs]
        return self.derivative.pull_back(Evaluation(function, self._call, checked, fixed), weights)

    def _inputs(self, point: Points) -> tuple[list[Any], list[Any]]:
        """Fresh copies, since the function may donate its arguments or write into them."""
        arguments = self._call.arguments
        originals = arguments.arrays[0]
        checked = [
            self._like(original, leaf.unflatten(x) if self._is_wide else leaf.cast(x))
            for original, leaf, x in zip(originals, self.leaves, first(point.values), strict=True)
        ]
        fixed = [x.copy() for x in point.fixed]
        if self._is_wide:
            fixed = [x.astype(wide_dtype(x.dtype)) if structure.is_inexact(x) else x for x in fixed]
        return checked, fixed

    def _like(self, original: Any, array: Any) -> Any:
        if not self._call.arguments.canonical:  # NumPy code gets what it was given.
            return array.item() if type(original) in (float, complex) else array.copy()
        if type(original) in (float, complex):
            return jnp.asarray(array.item())  # Weakly typed, as the original would be.
        is_spread = isinstance(original, jax.Array) and len(original.devices()) > 1
        return jax.device_put(array.copy(), original.sharding if is_spread else None)

    @contextlib.contextmanager
    def _setting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(hardware.widely() if self._is_wide else devices.natively())
            if self._is_wide and self.in_float32:
                stack.enter_context(jax.default_matmul_precision("highest"))
            stack.enter_context(callbacks.interruptible())
            yield


class _Replayed(EagerProgram):
    """The operations of one narrow run, widened. Its draws and Python's branches stay."""

    def __init__(self, narrow: EagerProgram, pullback: Jaxpr) -> None:
        vars(self).update(vars(narrow))
        self._is_wide, self._narrow, self._pullback = True, narrow, pullback
        self._take_dtypes([self.widest] * len(self.leaves))

    def evaluate(self, point: Points) -> Arrays:
        return self.wide(point, [np.ones((1, *y.shape)) for y in self.outputs], Variant()).outputs

    def _results(self, checked: list[Any], fixed: list[Any], cotangent: Sequence[Any]) -> list[Any]:
        return Widen().run(self._pullback, list(map(jnp.asarray, [*checked, *cotangent])))


class EagerProbe:
    """A `Probe` that calls a function in a loop."""

    def __init__(self, eager: EagerProgram, point: Points, cotangent: Arrays) -> None:
        self._evaluate, self._point, self._cotangent = eager.evaluate, point, cotangent
        self.bases = eager.evaluate(point)

    def changes(
        self, leaf: int, direction: Floats | None, moves: Moves, *, plainly: bool = False
    ) -> tuple[Floats, Floats]:
        _, starts, stops, steps = moves
        changes, sizes = np.full(len(steps), np.nan), np.zeros(len(steps))
        values = list(self._point.values)
        for n, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
            values[leaf] = self._point.values[leaf].copy()
            speeds = 1 if direction is None else direction[start:stop]
            values[leaf][0, start:stop] += step * speeds
            progress.advance(1)
            try:
                outputs = self._evaluate(self._point.at(values))
            except Exception:
                continue  # The step left the function's domain.
            if [y.shape for y in outputs] == [y.shape for y in self.bases]:
                gaps = [y - base for y, base in zip(outputs, self.bases, strict=True)]
                moved = [base * (gap != 0) for base, gap in zip(self.bases, gaps, strict=True)]
                changes[n] = program.weighted_sums(self._cotangent, gaps).sum()
                sizes[n] = program.weighted_sizes(self._cotangent, moved).sum()
        return changes, sizes
