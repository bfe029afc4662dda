"""Rerunning only the part of a jaxpr that a change to one element can reach.

One changed weight alters one column of a matmul's result, and one column alters the next result by
an outer product. These are identities of the operations' values: no derivative rule has a say.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxcheck._jaxpr import axes, structure
from jaxcheck._jaxpr.replay import Replay
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value

# A traced position along each of some axes.
Index = Mapping[int, Value]


@dataclasses.dataclass(frozen=True)
class Change:
    """An array that equals `base` except at `index`, where it holds `part`."""

    base: Value
    index: Index
    part: Value

    def keeping(self, kept: Collection[int]) -> "Change":
        """The same array, with a part that is whole along all other axes."""
        index = {axis: at for axis, at in self.index.items() if axis in kept}
        if len(index) == len(self.index):
            return self
        old = cut(self.base, index)
        matches = (
            lax.broadcasted_iota(at.dtype, old.shape, axis) == at
            for axis, at in self.index.items()
            if axis not in kept
        )
        is_changed = functools.reduce(jnp.logical_and, matches)
        return Change(self.base, index, jnp.where(is_changed, self.part, old))

    @property
    def whole(self) -> Value:
        return self.keeping(()).part


def cut(array: Value, index: Index) -> Value:
    """The part of an array at `index`, with those axes kept at length 1."""
    for axis, at in index.items():
        array = lax.dynamic_slice_in_dim(array, at, 1, axis, allow_negative_indices=False)
    return array


def element(base: Value, position: Value, step: Value) -> Change:
    """An array with a step added to the element at a flat position."""
    index = _unravel(position, base.shape, range(base.ndim))
    return Change(base, index, cut(base, index) + step)


def applies_to(jaxpr: Jaxpr) -> bool:
    """Whether every value can be kept and read again, unlike a mutable or sharded one."""
    avals = [var.aval for var in _results(jaxpr)]
    return all(
        hasattr(aval, "sharding") and not structure.is_ref(aval) and aval.sharding.mesh.empty
        for aval in avals
    )


def all_values(jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    """The result of every operation, which `rerun` starts from."""
    values = Replay().values(jaxpr, inputs)
    return [values[var] for var in _results(jaxpr)]


def _results(jaxpr: Jaxpr) -> list[Any]:
    return [var for eqn in structure.opened(jaxpr).eqns for var in eqn.outvars]


def rerun(
    jaxpr: Jaxpr, inputs: Sequence[Value], results: Sequence[Value], position: int, change: Change
) -> list[Change]:
    """The outputs when one input is changed, given `all_values` for when it is not."""
    body, replay = structure.opened(jaxpr), Replay()
    variables = [*body.constvars, *body.invars]
    values = dict(zip(variables, [*structure.constants(jaxpr), *inputs], strict=True))
    values.update(zip(_results(jaxpr), results, strict=True))
    changed = {variables[position - len(inputs)]: change}

    def read(atom: Any) -> Change | None:
        return None if structure.is_literal(atom) else changed.get(atom)

    for eqn in body.eqns:
        if any(changes := list(map(read, eqn.invars))):
            operands = [replay.read(values, atom) for atom in eqn.invars]
            bases = [values[var] for var in eqn.outvars]
            with eqn.ctx.manager:
                changed.update(zip(eqn.outvars, _apply(eqn, operands, changes, bases), strict=True))
    bases = [jnp.asarray(replay.read(values, atom)) for atom in body.outvars]
    return [read(atom) or Change(y, {}, y) for atom, y in zip(body.outvars, bases, strict=True)]


def _apply(
    eqn: Equation, inputs: list[Value], changes: Sequence[Change | None], bases: list[Value]
) -> list[Change]:
    name, first = eqn.primitive.name, changes[0]
    is_empty = not all(atom.aval.size for atom in (*eqn.invars, *eqn.outvars))
    if any(change and change.index for change in changes) and not is_empty:
        if first and name == "reshape" and eqn.params["dimensions"] is None:
            return [_reshaped(first, bases[0])]
        if first and name == "slice" and set(eqn.params["strides"] or ()) <= {1}:
            return [_sliced(first, eqn.params["start_indices"], bases[0])]
        if first and name == "split":
            axis, sizes = eqn.params["axis"], eqn.params["sizes"]
            corners = (
                [sum(sizes[:n]) * (other == axis) for other in range(first.base.ndim)]
                for n in range(len(sizes))
            )
            return list(map(functools.partial(_sliced, first), corners, bases))
        if rule := axes.of(eqn):
            return [_through(eqn, rule, inputs, changes, bases[0])]
    whole = [change.whole if change else x for change, x in zip(changes, inputs, strict=True)]
    pairs = zip(bases, structure.bind(eqn, whole), strict=True)
    return [Change(base, {}, result) for base, result in pairs]


def _through(
    eqn: Equation,
    rule: axes.Axes,
    inputs: list[Value],
    changes: Sequence[Change | None],
    base: Value,
) -> Change:
    # The result is unchanged wherever all the inputs are.
    first, *others = (
        {passing[axis]: at for axis, at in change.index.items() if axis in passing}
        for change, passing in zip(changes, rule.passing, strict=True)
        if change
    )
    index = {axis: at for axis, at in first.items() if all(x.get(axis) is at for x in others)}
    places = [
        {a: index[to] for a, to in passing.items() if to in index} for passing in rule.passing
    ]
    parts = [
        change.keeping(place).part if change else cut(x, place)
        for change, x, place in zip(changes, inputs, places, strict=True)
    ]
    for n, change in enumerate(changes):
        summed = [group for group in rule.summed or () if change and group[n] in change.index]
        if change and summed and structure.is_inexact(base):
            # Only one term of each sum has changed, so add its change to the sum.
            terms = [{g[m]: change.index[g[n]] for g in summed} for m in range(len(inputs))]
            factors = list(map(cut, parts, terms))
            new, old = (
                change.keeping(places[n] | terms[n]).part,
                cut(change.base, places[n] | terms[n]),
            )
            factors[n] = jnp.where(new == old, 0, new - old)
            parts[n] = cut(change.base, places[n])
            rest = structure.bind(eqn, parts)[0] if others else cut(base, index)
            return Change(base, index, rest + structure.bind(eqn, factors)[0])
    return Change(base, index, structure.bind(eqn, parts, **rule.resize(index))[0])


def _reshaped(change: Change, base: Value) -> Change:
    shape = change.base.shape
    kept: list[int] = []
    index: dict[int, Value] = {}
    for before, after in axes.reshape_groups(shape, base.shape):
        long = [axis for axis in before if shape[axis] > 1]
        if long and all(axis in change.index for axis in long):
            position = change.index[long[0]]
            for axis in long[1:]:
                position = position * shape[axis] + change.index[axis]
            kept += long
            index |= _unravel(position, base.shape, after)
    return Change(base, index, change.keeping(kept).part.reshape(axes.cut_shape(base.shape, index)))


def _sliced(change: Change, corner: Sequence[int], base: Value) -> Change:
    window = tuple(
        slice(None) if axis in change.index else slice(start, start + size)
        for axis, (start, size) in enumerate(zip(corner, base.shape, strict=True))
    )
    index, is_inside = dict(change.index), jnp.array(True)
    for axis, at in change.index.items():
        if base.shape[axis] != change.base.shape[axis]:
            index[axis] = jnp.clip(at - corner[axis], 0, base.shape[axis] - 1)
            is_inside &= index[axis] == at - corner[axis]
    return Change(base, index, jnp.where(is_inside, change.part[window], cut(base, index)))


def _unravel(position: Value, shape: Sequence[int], among: Sequence[int]) -> dict[int, Value]:
    """Axes of length 1 are left out: they are whole already, and may yet be broadcast."""
    long = [axis for axis in among if shape[axis] > 1]
    index = {}
    for axis in reversed(long[1:]):
        size = position.dtype.type(shape[axis])
        position, index[axis] = lax.div(position, size), lax.rem(position, size)
    return dict.fromkeys(long[:1], position) | index
