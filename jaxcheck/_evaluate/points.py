"""Many calls of one function, held as stacked arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.devices import to_host
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments, Point
from jaxcheck._inputs.trees import Floats, Item

MOST_COORDINATES = 2**26


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """Calls that differ from an example only in the values of arrays.

    Attributes:
        values: The coordinates of each checked leaf, with a first axis over the points.
        fixed: The arrays that are held fixed. Those that are `mapped` have that axis too.
    """

    example: Arguments
    values: tuple[Floats, ...]
    fixed: tuple[Any, ...]
    mapped: tuple[bool, ...]

    @classmethod
    def around(cls, example: Arguments, values: Sequence[Floats]) -> "Points":
        """The example at other values of its checked leaves, rounded to their dtypes."""
        rounded = tuple(leaf.rounded(x) for leaf, x in zip(example.leaves, values, strict=True))
        fixed = tuple(map(_kept, example.originals(example.fixed)))
        return cls(example, rounded, fixed, (False,) * len(fixed))

    def __len__(self) -> int:
        return len(self.values[0])

    def __getitem__(self, rows: Any) -> "Points":
        point = self.stacked(rows)
        return Points(self.example, point.values, point.fixed, self.mapped)

    def stacked(self, rows: Any) -> Point:
        return take(Point(self.values, self.fixed), self.mapped, rows)

    def call(self, row: int) -> tuple[list[Any], Any]:
        """The positional and keyword arguments at one point."""
        example, point = self.example, self.stacked(row)
        arrays = [leaf.cast(x) for leaf, x in zip(example.leaves, point.values, strict=True)]
        return example.build(
            list(map(_like, example.originals(example.checked), arrays)),
            list(map(_like, example.originals(example.fixed), point.fixed)),
        )


def most_at_once(example: Arguments) -> int:
    """How many points like this one may be made up and held together."""
    return max(1, MOST_COORDINATES // sum(leaf.coordinates for leaf in example.leaves))


def take(point: Point, mapped: Sequence[bool], rows: Any) -> Point:
    """Some points of a stack."""
    fixed = (x[rows] if varies else x for x, varies in zip(point.fixed, mapped, strict=True))
    return Point(tuple(x[rows] for x in point.values), tuple(fixed))


class Batch:
    """Arguments in which some arrays have an axis over points, as for `jax.vmap`."""

    def __init__(self, args: Sequence[Any], in_axes: Any, names: Sequence[str]) -> None:
        self._tree = trees.call_tree(args, None)
        self._stacked: dict[int, Any] = {}
        sizes = {}
        for n, axis in enumerate(_axes_of(self._tree.items, in_axes, len(args))):
            item = self._tree.items[n]
            if axis is None or item.is_setting or not (item.is_array or item.is_inexact):
                continue
            name = trees.name_of(names[item.path[0].idx], item.path[1:])
            if not -np.ndim(item.value) <= axis < np.ndim(item.value):
                raise UsageError(
                    f"{name} has shape {np.shape(item.value)}, so it has no axis {axis} to sweep "
                    "over. Stack its values along one, or give it None in in_axes."
                )
            array = _kept(item.value)
            self._stacked[n] = (jnp if _is_key(array) else np).moveaxis(array, axis, 0)
            sizes[name] = array.shape[axis]
        self.count = _common_size(sizes)

    def first(self) -> list[Any]:
        """The arguments at the first point."""
        values = [
            _like(item.value, self._stacked[n][0]) if n in self._stacked else item.value
            for n, item in enumerate(self._tree.items)
        ]
        return list(self._tree.rebuild(values)[:-1])

    def points(self, example: Arguments) -> Points:
        """All the points, given the first as parsed."""
        values = tuple(
            leaf.flatten(self._stacked[n].astype(leaf.dtype))
            if n in self._stacked
            else np.broadcast_to(x, (self.count, x.size))
            for n, leaf, x in zip(
                example.checked, example.leaves, example.point().values, strict=True
            )
        )
        pairs = zip(example.fixed, example.originals(example.fixed), strict=True)
        fixed = tuple(self._stacked[n] if n in self._stacked else _kept(x) for n, x in pairs)
        return Points(example, values, fixed, tuple(n in self._stacked for n in example.fixed))


def _axes_of(items: list[Item], in_axes: Any, count: int) -> list[int | None]:
    """The axis of each leaf. `in_axes` is a prefix of the tuple of arguments."""
    if isinstance(in_axes, list | tuple) and len(in_axes) != count:
        raise UsageError(
            f"in_axes has {len(in_axes)} entries for {count} arguments. "
            "Give one for each, or a single integer for all."
        )
    pairs, _ = jax.tree_util.tree_flatten_with_path(in_axes, lambda node: node is None)
    by_path = {trees.keys(path): axis for path, axis in pairs}
    for axis in by_path.values():
        if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int | np.integer)):
            raise UsageError(f"in_axes must hold integers and None, as in jax.vmap, not {axis!r}.")
    axes, used = [], set()
    for item in items:
        path = trees.keys(item.path)
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in by_path), None)
        if prefix is None and (item.is_array or item.is_inexact):
            raise UsageError(
                f"in_axes has no entry for {jax.tree_util.keystr(item.path)}. "
                "Give it the structure of the arguments, as in jax.vmap."
            )
        axes.append(None if prefix is None else by_path[prefix])
        used.add(prefix)
    if unused := [path for path in by_path if path not in used and path[1:]]:
        raise UsageError(
            f"in_axes has an entry for {'/'.join(unused[0])}; the arguments have none."
        )
    return axes


def _common_size(sizes: dict[str, int]) -> int:
    if not sizes:
        raise UsageError("in_axes maps no array, so there is nothing to sweep over. Use check.")
    (first, count), *others = sizes.items()
    for name, size in others:
        if size != count:
            raise UsageError(
                f"{first} has {count} points but {name} has {size}. Give every swept array the "
                "same number, or give those that all points share None in in_axes."
            )
    if not count:
        raise UsageError(f"{first} has no points to sweep over. Give it at least one.")
    return count


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _kept(array: Any) -> Any:
    """A copy for reports made later, by when the user may have changed or donated theirs."""
    return array.copy() if _is_key(array) else np.array(to_host(array))


def _like(original: Any, array: Any) -> Any:
    """An array as the same kind of value as the original."""
    if type(original) in (float, complex):
        return array.item()
    if not isinstance(original, jax.Array) or _is_key(original):
        return array.copy()
    if original.weak_type and not array.shape:
        return jnp.asarray(array.item())
    is_spread = len(original.devices()) > 1 and original.shape == array.shape
    return jax.device_put(array.copy(), original.sharding if is_spread else None)
