"""A replay that takes its branches from another run, and so computes one smooth piece.

Each float is a pair: its value in the run that decides, and its float64 value at the point being
evaluated. Every integer and boolean comes from the first half. Under `vmap` that half is not
batched, so it costs one run.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.disturb import Disturb, angles
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.replay import DeepReplay, is_half, rounded
from jaxcheck._jaxpr.snap import is_snap
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.widen import Widen

# Each is linear on every piece, so its Jacobian at the point gives the whole piece.
SELECTIONS, STAIRCASES = named(Trait.SELECTION), named(Trait.STAIRCASE)
# The derivatives of pooling, whose second input only chooses.
_SELECTED_BY_SECOND = frozenset({"select_and_gather_add", "select_and_scatter_add"})
# Ties are broken by a share far below any narrower dtype's rounding, or by this much at zero.
_NUDGES = {"float64": (1e-9, 1e-200), "float32": (1e-6, 1e-30)}
# Two pieces meet at a tie if their values are within this many roundings of what was compared.
_MEETING = 4


class Pair(NamedTuple):
    anchor: Value
    moving: Value


class _Tied(NamedTuple):
    """A mask with its ties broken, the mask that the run had, and the rounding of its operands."""

    broken: Value
    actual: Value
    rounding: Value


def is_branch(eqn: Equation) -> bool:
    """Whether the equation makes a choice on the strength of floats."""
    kinds = [any(structure.is_inexact(x.aval) for x in side) for side in (eqn.invars, eqn.outvars)]
    is_discrete = bool(eqn.outvars) and not kinds[1] and not structure.bodies(eqn)
    return kinds[0] and (is_discrete or eqn.primitive.name in SELECTIONS | STAIRCASES)


class Hold(DeepReplay):
    """Call it under `hardware.widely`.

    Args:
        moving: The replay of the second half.
        natively: Whether the run that decides is the user's own, not a float64 one.
        frozen: Places of `stop_gradient` whose values are taken from the run that decides.
        near: If not 0, that run's choice is followed only if rounding moved its operands by less
            than this share, or than a few roundings of their own.
    """

    def __init__(
        self, moving: Disturb, *, natively: bool, frozen: Collection[source.Place], near: float
    ) -> None:
        self._moving, self._anchor, self._frozen = moving, Widen(enabled=not natively), frozen
        self._natively, self._near, self._count = natively, near, 0
        self._tied: dict[int, _Tied] = {}

    def __call__(
        self, jaxpr: Jaxpr, anchors: Sequence[Value], inputs: Sequence[Value]
    ) -> list[Value]:
        return _halves(self.run(jaxpr, _paired(anchors, inputs)))[1]

    def constant(self, value: Value, aval: Any) -> Value:
        halves = ([replay.constant(value, aval)] for replay in (self._anchor, self._moving))
        return _paired(*halves)[0]

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if structure.is_frexp(eqn) or structure.operation_name(eqn) == "ldexp" or is_snap(eqn):
            anchors, moving = _halves(inputs)
            anchored = self._anchor.equation(eqn, anchors)
            if structure.is_frexp(eqn):
                return [Pair(anchored[0], jnp.ldexp(moving[-1], -anchored[1])), anchored[1]]
            return _paired(anchored, self._moving.equation(eqn, moving))
        return super().equation(eqn, inputs)

    def bounded(self, inputs: list[Value]) -> list[Value]:
        return _paired(*map(super().bounded, _halves(inputs)))

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        """A tie may be broken either way at a corner. At a jump, the run's own choice stands."""
        name, outputs = eqn.primitive.name, self._held(eqn, inputs)
        if self._natively and not self._near and structure.is_float_ordering(eqn):
            anchors = _halves(inputs)[0]
            rounding = _MEETING * epsilon(eqn.invars[0].aval.dtype) * abs(anchors[0])
            self._tied[id(outputs[0])] = _Tied(
                outputs[0], structure.bind(eqn, anchors)[0], rounding
            )
        masks = [self._tied[id(x)] for x in inputs if id(x) in self._tied]
        if not masks or name not in ("convert_element_type", "mul", "select_n"):
            return outputs
        (actual,) = self._held(
            eqn, [masks[0].actual if x is masks[0].broken else x for x in inputs]
        )
        if name == "convert_element_type":
            self._tied[id(outputs[0])] = _Tied(outputs[0], actual, masks[0].rounding)
        elif isinstance(actual, Pair):
            meets = abs(outputs[0].anchor - actual.anchor) <= masks[0].rounding
            return [jax.tree.map(functools.partial(jnp.where, meets), outputs[0], actual)]
        return outputs

    def _held(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name, (anchors, moving) = eqn.primitive.name, _halves(inputs)
        floats = [n for n, x in enumerate(inputs) if isinstance(x, Pair)]
        is_real = bool(floats) and all(anchors[n].dtype.kind != "c" for n in floats)
        chooses = is_real and is_branch(eqn)
        if chooses and self._near:
            is_far = [self._is_far(eqn, n, anchors[n], moving) for n in floats]
            if name == "eq":  # An exact value never equals a rounded one, so none would be chosen.
                is_far = [functools.reduce(jnp.logical_or, is_far)] * len(floats)
            for n, flags in zip(floats, is_far, strict=True):
                anchors[n] = jnp.where(flags, moving[n], anchors[n])
        if is_real and name in structure.ORDERINGS:
            return structure.bind(eqn, self._untied(anchors, floats))
        anchored = (Widen() if chooses else self._anchor).primitive(eqn, anchors)
        if self._natively and not chooses:
            pairs = zip(anchored, eqn.outvars, strict=True)
            anchored = [rounded(y, var) if is_half(var.aval) else y for y, var in pairs]
        writes = any(structure.is_ref(eqn.invars[n].aval) for n in floats)
        if not (writes or any(structure.is_inexact(var.aval) for var in eqn.outvars)):
            return anchored
        is_frozen = name == "stop_gradient" and source.place(eqn) in self._frozen
        if is_frozen or (is_real and name in STAIRCASES):
            return _paired(anchored, anchored)
        if is_real and name in SELECTIONS:
            return _paired(anchored, self._selected(eqn, anchors, moving, floats, anchored))
        if name in _SELECTED_BY_SECOND:
            moving[1] = anchors[1]
        return _paired(anchored, self._moving.primitive(eqn, moving))

    def _is_far(self, eqn: Equation, n: int, anchor: Value, moving: list[Value]) -> Value:
        """Whether rounding took an operand further than across a near tie."""
        exact = moving[n]
        most = max(self._near, _MEETING * epsilon(eqn.invars[n].aval.dtype)) * abs(exact)
        if eqn.primitive.name in ("ceil", "floor", "round", "convert_element_type"):
            # The two pieces meet only if they round to neighbouring whole numbers.
            most = jnp.minimum(most, 1)
        elif eqn.primitive.name == "rem":
            most = jnp.minimum(most, abs(moving[1]))
        # Past a guard that was overruled, the run that decides may be NaN.
        return ~(abs(anchor - exact) <= most)

    def _selected(
        self,
        eqn: Equation,
        anchors: list[Value],
        moving: list[Value],
        floats: list[int],
        anchored: list[Value],
    ) -> list[Value]:
        def select(*values: Value) -> list[Value]:
            given = dict(zip(floats, values, strict=True))
            return Widen().primitive(eqn, [given.get(n, x) for n, x in enumerate(anchors)])

        if eqn.primitive.name == "clamp":  # JAX's rule does not broadcast the bounds' tangents.
            anchors, moving = jnp.broadcast_arrays(*anchors), jnp.broadcast_arrays(*moving)
        untied = self._untied(anchors, floats)
        # A mask of -inf does not move.
        moves = [
            jnp.where(jnp.isfinite(anchors[n]), jnp.subtract(moving[n], anchors[n]), 0)
            for n in floats
        ]
        starts = [untied[n] for n in floats]
        if eqn.primitive.name in named(Trait.WINDOW):  # A GPU may drop digits of its tangent.
            linear = jax.make_jaxpr(lambda *both: jax.jvp(select, *both)[1])(starts, moves)
            changes = Widen().run(linear, [*starts, *moves])
        else:
            _, changes = jax.jvp(select, starts, moves)
        # An overflow in the deciding run is an error to be seen, not a choice to follow.
        triples = zip(anchored, changes, self._moving.primitive(eqn, moving), strict=True)
        return [
            jnp.where(jnp.isfinite(y), y + change, live) if structure.is_inexact(y) else y
            for y, change, live in triples
        ]

    def _untied(self, values: list[Value], floats: list[int]) -> list[Value]:
        """With `ties` at 1 or -1 the first operand or element wins or loses; beyond, at random."""
        self._count += 1
        ties, values = self._moving.controls.ties, list(values)
        for n in floats:
            x = jnp.asarray(values[n])
            signs = jnp.sign(ties) * jnp.cos((abs(ties) - 1) * angles(self._count, x.shape))
            signs *= jnp.linspace(1, 0.5, x.size, dtype=x.dtype).reshape(x.shape)
            share, at_zero = _NUDGES[x.dtype.name]
            nudge = (-1) ** n * signs * (share * jnp.abs(x) + at_zero)
            values[n] = jnp.where(jnp.isfinite(x), x + nudge, x)
        return values


def _paired(anchors: Sequence[Value], moving: Sequence[Value]) -> list[Value]:
    pairs = zip(anchors, moving, strict=True)
    return [Pair(a, b) if structure.is_inexact(a) else a for a, b in pairs]


def _halves(values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    pairs = [x if isinstance(x, Pair) else (x, x) for x in values]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
