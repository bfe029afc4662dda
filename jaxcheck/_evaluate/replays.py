"""The replays of one trace, as functions that can be compiled or vmapped.

Each wide one takes the packed controls, and then the inputs of the jaxpr that it replays.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate.derivative import Absent, Forward
from jaxcheck._evaluate.program import Branches, Variant
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._jaxpr import (
    compat,
    cut,
    guards,
    hardware,
    literals,
    paths,
    solvers,
    source,
    structure,
)
from jaxcheck._jaxpr.converge import Converge
from jaxcheck._jaxpr.disturb import Controls, Disturb, Jitter
from jaxcheck._jaxpr.hold import Hold, is_branch
from jaxcheck._jaxpr.pin import Pin
from jaxcheck._jaxpr.precision import FLOAT64, coarsest, epsilon, rounding_of, wide_aval
from jaxcheck._jaxpr.random_rounding import RandomRounding
from jaxcheck._jaxpr.reach import LocalRounding, Marking
from jaxcheck._jaxpr.replay import Bounded, DeepReplay, Fenced, placed
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen, coarse_comparisons, run_widened, widened
from jaxcheck._numerics.budget import SINGLE_EPSILON

Replayed = Callable[..., list[Value]]
Interpreter = TypeVar("Interpreter", bound=DeepReplay)


class Replays:
    """Widens the function and its pullback, and learns on the way what stays narrow."""

    def __init__(self, trace: Trace, *, widen: bool) -> None:
        self.trace, self._widens, self.widest = trace, widen, hardware.widest()
        # Half a unit in the last place would be lost in arithmetic that is no finer.
        finest = epsilon(hardware.widest())
        unshared = literals.unshared(trace.function, trace.pullback)
        self.constants = [key for key in unshared if epsilon(key[0]) > finest]
        self.solvers = solvers.find(trace.function, trace.pullback, trace.masks)
        self._pullbacks: dict[bool, Jaxpr] = {}
        self._functions: dict[Variant, Jaxpr] = {}
        self.has_equality = any(map(structure.is_float_equality, structure.walk(trace.pullback)))
        self._narrow: dict[int, Equation] = {}
        self._coarse = coarse_comparisons(trace.function) | coarse_comparisons(trace.pullback)
        self.function(Variant())
        in_function, self._narrow = list(self._narrow.values()), {}
        avals = (aval for eqn in structure.walk(trace.pullback) for aval in structure.avals(eqn))
        narrow_dtypes = {x.dtype for x in [*trace.avals, *avals] if literals.is_narrow(x)}
        # A float64 gradient is its own wide form.
        self.is_wide_native = not (widen and narrow_dtypes)
        # Trace the widened pullback now, since that fills in which operations stay narrow.
        _ = self.is_wide_native or self.pullback
        narrow = in_function, set(self._narrow.values()) if widen else None
        self.paths = paths.leaf_paths(
            trace.function,
            trace.pullback,
            trace.masks,
            narrow,
            hardware.default_matmul_dtype(),
            trace.hidden,
        )
        self.unit = epsilon(coarsest([*narrow_dtypes, *(x.matmuls for x in self.paths)]))
        self.has_branches = any(map(is_branch, structure.walk(trace.function)))
        lossy = set(paths.lossy(in_function, trace.dependence)) if widen else set()
        self.sites = _sites(trace, lossy)
        self.notes = _notes(trace, lossy, self.sites) if widen else []

    def function(self, variant: Variant) -> Jaxpr:
        """The widened function. With held branches, the point itself precedes the moved one."""
        variant, trace = variant.compiled, self.trace
        count = len(trace.leaves)

        def live(vector: Value, *inputs: Value) -> list[Value]:
            return self._disturb(vector, variant, self.frozen(variant)).run(trace.function, inputs)

        def held(vector: Value, *inputs: Value) -> list[Value]:
            moved = [*inputs[: -2 * count], *inputs[-count:]]
            return self._hold(vector, variant)(trace.function, inputs[:-count], moved)

        if variant not in self._functions:
            is_live = variant.branches == Branches.LIVE
            avals = trace.avals if is_live else [*trace.avals, *trace.avals[-count:]]
            self._functions[variant] = self._traced(live if is_live else held, avals, variant)
        return self._functions[variant]

    def packed(self, controls: Controls, pinned: Sequence[bool] = ()) -> Value:
        return np.append(controls.packed(len(self.constants), len(self.solvers)), pinned)

    def needs_lanes(self, variant: Variant) -> bool:
        """Whether the function reads the point itself from lane 0 of a `vmap`."""
        return variant.branches == Branches.LIVE and bool(self.frozen(variant) or variant.pinned)

    def frozen(self, variant: Variant) -> frozenset[Place]:
        return variant.frozen | {source.ANCHOR}.intersection(self.trace.stops)

    def native(self, *inputs: Value) -> list[Value]:
        return Bounded().run(self.trace.pullback, placed(self.trace.pullback, inputs))

    def plain(self, *inputs: Value) -> list[Value]:
        return Fenced().run(self.trace.pullback, placed(self.trace.pullback, inputs))

    def cut_off(self, *inputs: Value) -> list[Value]:
        return Bounded().only_spoiled(self.trace.pullback, placed(self.trace.pullback, inputs))

    def wide(self, variant: Variant) -> Replayed:
        """The outputs and the gradients."""

        def run(vector: Value, *inputs: Value) -> list[Value]:
            if variant.branches == Branches.LIVE:
                return run_widened(self._pullback(variant.converges), vector, *inputs)
            wide = placed(self.trace.pullback, list(map(widened, inputs)))
            return self._fencing(self._hold(vector, variant))(self.trace.pullback, wide, wide)

        return run

    def rule_free(
        self, variant: Variant, leaves: Sequence[int], *, is_lean: bool = False
    ) -> Replayed:
        """The outputs, and these leaves' gradients of the widened function, which has no rules.

        Args:
            is_lean: Whether to recompute the layers of a scan that the user's own gradient does.
        """
        is_lean = is_lean and variant.compiled == Variant()
        function, count = (is_lean and self._lean) or self.function(variant), len(self.trace.avals)
        places = [count - len(self.trace.leaves) + n for n in leaves]

        def run(vector: Value, *inputs: Value) -> list[Value]:
            def moving(*arrays: Value) -> list[Value]:
                given = dict(enumerate(inputs[:count])) | dict(zip(places, arrays, strict=True))
                return run_widened(function, vector, *given.values())

            outputs, pull_back = jax.vjp(moving, *(inputs[n] for n in places))
            return [*outputs, *pull_back(list(inputs[count:]))]

        return run

    def randomly_rounded(self, *, with_gradients: bool, only_backward: bool = False) -> Replayed:
        jaxpr = self.trace.pullback if with_gradients else self.trace.function

        def run(vector: Value, *inputs: Value) -> list[Value]:
            replay = RandomRounding(
                Controls.unpacked(vector, len(self.constants)).phase,
                jaxpr,
                self.trace.hidden,
                len(self.trace.avals) * only_backward,
                enabled=self._widens,
            )
            replay = self._fencing(replay) if with_gradients else replay
            return replay.run(jaxpr, placed(jaxpr, list(map(widened, inputs))))

        return run

    @functools.cached_property
    def jittered(self) -> Replayed | None:
        """As `wide`, with the arrays that are built into the pullback moved, if it has any."""
        pullback = self.trace.pullback

        def run(vector: Value, *inputs: Value) -> list[Value]:
            replay = Jitter(Controls.unpacked(vector, len(self.constants)), enabled=self._widens)
            return self._fencing(replay).run(pullback, placed(pullback, list(map(widened, inputs))))

        return run if literals.has_data(pullback) else None

    def beside(self, is_chosen: Callable[[Equation], bool] | None) -> Replayed:
        """The outputs at a moved point, whose leaves come last: marked, or else locally rounded."""
        function, count = self.trace.function, len(self.trace.leaves)

        def run(vector: Value, *inputs: Value) -> list[Value]:
            phase = Controls.unpacked(vector, len(self.constants)).phase
            replay: Widen = LocalRounding(phase, function, self.trace.hidden, enabled=self._widens)
            replay = Marking(is_chosen, enabled=self._widens) if is_chosen else replay
            wide = list(map(widened, inputs))
            held, pairs = wide[: -2 * count], zip(wide[-2 * count :], wide[-count:], strict=False)
            lanes: Replayed = jax.vmap(
                lambda *x: replay.run(function, placed(function, [*held, *x]))
            )
            return [y[1] for y in lanes(*map(jnp.stack, pairs))]

        return run

    @functools.cached_property
    def guards(self) -> list[guards.Guard]:
        return guards.find(self.trace.function, self.trace.dependence)

    @functools.cached_property
    def choices(self) -> Replayed | None:
        """How the guards choose, if that can be seen. It takes no controls."""
        function, found = self.trace.function, [x.nesting for x in self.guards if not x.is_sign]

        def run(*inputs: Value) -> list[Value]:
            replay = guards.Choices({nesting[-1] for nesting in found})
            replay.run(function, placed(function, inputs))
            return replay.found

        # Nothing can be recorded inside a loop, a branch or a kernel.
        return run if all(structure.as_call(eqn) for x in found for eqn in x[:-1]) else None

    @functools.cached_property
    def _lean(self) -> Jaxpr | None:
        """The widened function with the checkpoints that are inside a scan, if it has any."""
        found = {
            nesting[-1]
            for nesting in structure.nestings(self.trace.function)
            if compat.is_checkpoint(nesting[-1])
            and any(x.primitive.name == "scan" for x in nesting)
        }

        def live(vector: Value, *inputs: Value) -> list[Value]:
            replay = self._disturb(vector, Variant(), self.frozen(Variant()))
            replay.checkpoints = found
            return replay.run(self.trace.function, inputs)

        return self._traced(live, self.trace.avals, Variant()) if found else None

    def _disturb(self, vector: Value, variant: Variant, frozen: Collection[Place] = ()) -> Disturb:
        solvers = self.solvers if variant.converges else ()
        kind = functools.partial(Pin, self.guards) if variant.pinned else Converge
        replay: Disturb = kind(vector, self.constants, solvers, frozen, enabled=self._widens)
        replay.narrow, replay.coarse = self._narrow, self._coarse
        return replay

    def _fencing(self, replay: Interpreter) -> Interpreter:
        """For a replay of the pullback. Without a test of equality, a fence would only cost."""
        replay.fences_extremes = self.has_equality
        return replay

    def _hold(self, vector: Value, variant: Variant) -> Hold:
        natively = variant.branches == Branches.NATIVE or not self._widens
        moving, frozen = self._disturb(vector, Variant()), self.frozen(variant)
        return Hold(moving, natively=natively, frozen=frozen, near=variant.near)

    @property
    def pullback(self) -> Jaxpr:
        """The widened pullback, with live branches."""
        return self._pullback(converges=False)

    def _pullback(self, converges: bool) -> Jaxpr:
        def run(vector: Value, *inputs: Value) -> list[Value]:
            replay = self._fencing(self._disturb(vector, Variant(converges=converges)))
            return replay.run(self.trace.pullback, inputs)

        if converges not in self._pullbacks:
            self._pullbacks[converges] = self._traced(run, self.trace.pullback.in_avals, Variant())
        return self._pullbacks[converges]

    def _traced(self, replay: Replayed, avals: Sequence[Any], variant: Variant) -> Jaxpr:
        with hardware.widely():
            vector = self.packed(Controls(), variant.pinned)
            return jax.make_jaxpr(replay)(vector, *map(wide_aval, avals))


def _sites(trace: Trace, lossy: Collection[Equation]) -> list[cut.Site]:
    """The kernels that are judged apart from the rest, which takes reverse mode."""
    if trace.is_cut or isinstance(trace.derivative, Forward | Absent):
        return []
    dtypes = {x: rounding_of(x, trace.hidden) for x in filter(structure.is_opaque, lossy)}
    coarse = {eqn: x for eqn, x in dtypes.items() if epsilon(x) > SINGLE_EPSILON}
    return cut.sites(trace.function, trace.masks, coarse)


def _notes(trace: Trace, lossy: Collection[Equation], sites: list[cut.Site]) -> list[str]:
    """What the user should know about the operations that stayed narrow."""
    apart = {site.eqn for site in sites}
    found = []
    for jaxpr in (trace.function, trace.pullback) if trace.hidden else ():
        found += [
            f"{structure.operation_name(x[-1])} at {source.entry(x)[0]} proved as noisy as "
            f"{trace.hidden[x[-1]]}, though its types are finer."
            for x in structure.nestings(jaxpr)
            if x[-1] in trace.hidden
        ]
    found += [
        f"jaxcheck does not know the primitive {x[-1].primitive.name} at {source.entry(x)[0]}, so "
        "the code inside it is not widened, and its branches and solvers are not examined."
        for x in structure.nestings(trace.function)
        if structure.is_unknown(x[-1])
    ]
    for nesting in structure.nestings(trace.function) if lossy else ():
        if (eqn := nesting[-1]) not in lossy or not apart.isdisjoint(nesting):
            continue
        what = f"{structure.operation_name(eqn)} at {source.entry(nesting)[0]}"
        if (dtype := rounding_of(eqn, trace.hidden)) not in (FLOAT64, hardware.widest()):
            found.append(f"{what} cannot be widened, so steps and error bars are those of {dtype}.")
        if structure.operation_name(eqn) in structure.CALLBACKS:
            found.append(f"{what} runs on the host, for one perturbation at a time.")
    return list(dict.fromkeys(found))
