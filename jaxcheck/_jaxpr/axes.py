"""Which axes of an operation's inputs pass through it, one position at a time."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation

ELEMENTWISE, LAYOUTS = named(Trait.ELEMENTWISE), named(Trait.LAYOUT)
_REDUCTIONS, _CUMULATIVE, _WINDOWS = map(named, (Trait.REDUCTION, Trait.CUMULATIVE, Trait.WINDOW))


@dataclasses.dataclass(frozen=True)
class Axes:
    """How to compute a part of an operation's result from parts of its inputs.

    Attributes:
        passing: For each input, the output axis to which each of its independent axes leads.
        summed: For an operation that is linear in each input: sets of axes, one from each input,
            that are multiplied together and summed. Otherwise None.
        resize: The parameters that change when some output axes are cut to length 1.
    """

    passing: Sequence[Mapping[int, int]]
    summed: Sequence[tuple[int, ...]] | None = None
    resize: Callable[[Collection[int]], dict[str, Any]] = lambda cut: {}


def of(eqn: Equation) -> Axes | None:
    """The axes of an equation, or None if any part of its inputs may affect all its result."""
    name, params = eqn.primitive.name, eqn.params
    if len(eqn.outvars) != 1 or not eqn.invars:
        return None
    shapes, result = [atom.aval.shape for atom in eqn.invars], eqn.outvars[0].aval.shape
    rank = len(shapes[0])
    if name in ELEMENTWISE or name == "concatenate":
        return Axes([_unstretched(shape, result, range(len(shape))) for shape in shapes])
    if name in _REDUCTIONS or name == "squeeze":
        gone = params["dimensions" if name == "squeeze" else "axes"]
        kept = [axis for axis in range(rank) if axis not in gone]
        summed = [(axis,) for axis in gone] if name == "reduce_sum" else None
        return Axes([{axis: n for n, axis in enumerate(kept)}], summed)
    if name in _CUMULATIVE or name == "rev":
        mixed = params["dimensions"] if name == "rev" else [params["axis"]]
        return Axes([{axis: axis for axis in range(rank) if axis not in mixed}])
    if name == "transpose":
        return Axes([{axis: n for n, axis in enumerate(params["permutation"])}])
    if name == "broadcast_in_dim" and len(shapes) == 1:
        passing = _unstretched(shapes[0], result, params["broadcast_dimensions"])
        return Axes([passing], resize=lambda cut: {"shape": cut_shape(result, cut)})
    if name in _WINDOWS:
        keys = "window_dimensions", "window_strides", "base_dilation", "padding"
        windows = zip(*(params[key] for key in keys), strict=True)
        return Axes([{n: n for n, window in enumerate(windows) if window == (1, 1, 1, (0, 0))}])
    rules = {"dot_general": _of_dot, "conv_general_dilated": _of_convolution, "gather": _of_gather}
    return rules[name](eqn) if name in rules else None


def reshape_groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    groups, i, j = [], 0, 0
    while i < len(before) and j < len(after):
        a, b = i + 1, j + 1
        while (left := math.prod(before[i:a])) != (right := math.prod(after[j:b])):
            a, b = (a + 1, b) if left < right else (a, b + 1)
        groups.append((range(i, a), range(j, b)))
        i, j = a, b
    return groups


def cut_shape(shape: Sequence[int], cut: Collection[int]) -> tuple[int, ...]:
    return tuple(1 if axis in cut else size for axis, size in enumerate(shape))


def _unstretched(shape: Sequence[int], result: Sequence[int], to: Sequence[int]) -> dict[int, int]:
    return {axis: to[axis] for axis, size in enumerate(shape) if size == result[to[axis]]}


def _of_dot(eqn: Equation) -> Axes:
    contracted, batch = eqn.params["dimension_numbers"]
    passing, position = [], len(batch[0])
    for side, atom in enumerate(eqn.invars):
        free = [n for n in range(atom.aval.ndim) if n not in (*contracted[side], *batch[side])]
        passing.append(
            {axis: n for n, axis in enumerate(batch[side])}
            | {axis: n for n, axis in enumerate(free, position)}
        )
        position += len(free)
    return Axes(passing, list(zip(*contracted, strict=True)))


def _of_convolution(eqn: Equation) -> Axes | None:
    if eqn.params["feature_group_count"] != 1 or eqn.params["batch_group_count"] != 1:
        return None
    image, kernel, result = eqn.params["dimension_numbers"]
    return Axes([{image[0]: result[0]}, {kernel[0]: result[1]}], [(image[1], kernel[1])])


def _of_gather(eqn: Equation) -> Axes:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape = eqn.invars[0].aval.shape
    hidden = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    shown = [axis for axis in range(len(shape)) if axis not in hidden]
    passing = {
        axis: to
        for axis, to in zip(shown, numbers.offset_dims, strict=True)
        if sizes[axis] == shape[axis] and axis not in numbers.start_index_map
    }

    def resize(cut: Collection[int]) -> dict[str, Any]:
        return {"slice_sizes": cut_shape(sizes, [a for a, to in passing.items() if to in cut])}

    return Axes([passing, {}], resize=resize)
