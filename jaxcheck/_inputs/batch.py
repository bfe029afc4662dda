"""Many calls of one function, held as stacked arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import Item, Leaf, to_host
from jaxcheck._numerics.arrays import Floats

MOST_COORDINATES = 2**26
# A point that is made up is held in a few float64 copies, beside its verdicts and Python's objects.
BYTES_PER_COORDINATE, BYTES_PER_LEAF = 48, 512


@dataclasses.dataclass(frozen=True, eq=False)
class Calls:
    """Calls that differ from an example only in the values of arrays."""

    example: Arguments
    points: Points

    @classmethod
    def around(cls, example: Arguments, values: Sequence[Floats]) -> "Calls":
        """The example at other values of its checked leaves, as those can hold them."""
        fixed = tuple(map(_kept, example.arrays[1]))
        return cls(
            example, Points(Coordinates(example.placed(values)), fixed, (False,) * len(fixed))
        )

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> "Calls":
        return Calls(self.example, self.points[rows])

    def call(self, row: int) -> tuple[list[Any], Any]:
        """The positional and keyword arguments at one point."""
        example, point = self.example, self.points[row]
        arrays = list(map(Leaf.cast, example.leaves, point.values)), list(point.fixed)
        return example.build(*jax.tree.map(_like, example.arrays, arrays))


def most_at_once(example: Arguments, max_memory: int | None) -> int:
    """How many points like this one may be made up and held together."""
    size = sum(BYTES_PER_COORDINATE * leaf.coordinates + BYTES_PER_LEAF for leaf in example.leaves)
    return max(1, (max_memory or BYTES_PER_COORDINATE * MOST_COORDINATES) // size)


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
            item.require_unmasked(name)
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

    def calls(self, example: Arguments) -> Calls:
        """All the calls, given the first as parsed."""
        triples = zip(example.checked, example.leaves, example.point().values, strict=True)
        values = tuple(
            leaf.flatten(self._stacked[n].astype(leaf.dtype))
            if n in self._stacked
            else np.broadcast_to(x, (self.count, x.size))
            for n, leaf, x in triples
        )
        example.require_on_sets(values)
        pairs = zip(example.fixed, example.arrays[1], strict=True)
        fixed = tuple(self._stacked[n] if n in self._stacked else _kept(x) for n, x in pairs)
        mapped = tuple(n in self._stacked for n in example.fixed)
        return Calls(example, Points(Coordinates(values), fixed, mapped))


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
        if prefix is None and (item.is_array or item.is_inexact) and not item.is_setting:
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


def stacked(arrays: Sequence[Any]) -> Any:
    return (jnp if _is_key(arrays[0]) else np).stack(arrays)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _kept(array: Any) -> Any:
    """A copy for reports made later, by when the user may have changed or donated theirs."""
    is_special = _is_key(array) or np.ma.is_masked(array)
    return array.copy() if is_special else np.array(to_host(array))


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
