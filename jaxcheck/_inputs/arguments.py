"""Which leaves of a call are checked, and which are held fixed."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._inputs import selection, trees
from jaxcheck._inputs.constraints import Constraint, Kind
from jaxcheck._inputs.coordinates import Coordinates, Reading, Unstored
from jaxcheck._inputs.trees import to_host
from jaxcheck._numerics.arrays import Floats
from jaxcheck._render import text


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """One point or many.

    Attributes:
        values: The coordinates of each checked leaf, with a first axis over the points.
        fixed: The arrays that are held fixed. Those that are `mapped` have that axis too.
        jitter: A share by which to move the fixed floats, and those closed over, and a seed.
        reading: Given if nothing of the size of the resident leaves is to be stored in float64.
    """

    values: Coordinates
    fixed: tuple[Any, ...]
    mapped: tuple[bool, ...]
    jitter: tuple[float, int] | None = None
    reading: Reading | None = None

    def __len__(self) -> int:
        return self.values.points

    def __getitem__(self, rows: Any) -> "Points":
        pairs = zip(self.fixed, self.mapped, strict=True)
        fixed = tuple(x[rows] if varies else x for x, varies in pairs)
        return Points(Coordinates(x[rows] for x in self.values), fixed, self.mapped)

    def at(self, values: Iterable[Floats | Unstored]) -> "Points":
        moved = Coordinates(values)
        is_resident = any(map(moved.is_resident, range(len(moved))))
        return Points(moved, self.fixed, self.mapped, reading=self.reading if is_resident else None)


class Arguments:
    """One call's arguments: checked leaves, fixed arrays, and static values such as strings.

    Args:
        canonical: Whether dtypes are as JAX would see them. If not, the function is NumPy code.
        is_differentiated: If not, no leaf is checked, and none need be a float.

    Attributes:
        labels: The name of each item of the positional arguments, by its place in the tree.
        constraints: The set of each checked leaf that has one.
        fixed_constraints: The same for the items that are not checked, which only a hunt changes.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        *,
        wrt: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        constraints: Mapping[Any, Kind] | None = None,
        canonical: bool = True,
        is_differentiated: bool = True,
    ) -> None:
        if not callable(f):
            raise UsageError(f"f must be a function, not {type(f).__name__}. Call check(f, *args).")
        self.tree = trees.call_tree(args, kwargs)
        self.count = len(args)
        self.canonical = canonical
        self._wrt = wrt
        items = [item for item in self.tree.items if item.path[0].idx < len(args)]
        self.names = roots = trees.argument_names(f, len(args))
        names = [trees.name_of(roots[item.path[0].idx], item.path[1:]) for item in items]
        self.labels = dict(enumerate(names))
        selected = selection.selected(wrt, args, items, names) if is_differentiated else []
        self.checked = [n for n in selected if items[n].is_inexact]
        self.notes = trees.closed_notes((names[n], items[n]) for n in selected)
        self.leaves = [items[n].as_leaf(names[n], canonical=canonical) for n in self.checked]
        self.notes += _overflow_notes(self.leaves, [items[n].value for n in self.checked])
        self.notes += selection.settings_notes(items, names) if wrt is None else []
        chosen = set(self.checked)
        rest = [(n, item) for n, item in enumerate(self.tree.items) if n not in chosen]
        self.fixed = [n for n, item in rest if item.is_array]
        self._static = [item.value for _, item in rest if not item.is_array]
        kinds = selection.constrained(constraints or {}, len(args), items, names)
        self.constraints = {
            m: Constraint(kinds[n], self.leaves[m], items[n].value, canonical=canonical)
            for m, n in enumerate(self.checked)
            if n in kinds
        }
        self.fixed_constraints = {n: kind for n, kind in kinds.items() if n not in chosen}
        if sets := [
            f"{self.leaves[n].name} {x.set.adjective}" for n, x in self.constraints.items()
        ]:
            self.notes.append(
                f"Only moves that keep {text.listed(sets, 3)} were checked, and only that part of "
                "the gradient is shown."
            )

    @property
    def arrays(self) -> tuple[list[Any], list[Any]]:
        """The checked arrays and the fixed ones, as the user gave them."""
        return self._arrays_of(self.tree)

    def point(self, resident: Mapping[int, Any] | None = None) -> Points:
        """The point of the call. The `resident` arrays stand for their leaves as they are."""
        (checked, fixed), resident = self.arrays, resident or {}
        with np.errstate(over="ignore"):
            values = Coordinates(
                resident[n] if n in resident else leaf.flatten(to_host(x, leaf.dtype))[None]
                for n, (leaf, x) in enumerate(zip(self.leaves, checked, strict=True))
            )
        return Points(values, tuple(fixed), (False,) * len(fixed))

    def build(self, checked: Sequence[Any], fixed: Sequence[Any]) -> tuple[list[Any], Any]:
        """Fresh positional and keyword arguments that hold these arrays."""
        return self.with_items(
            dict(zip(self.checked + self.fixed, [*checked, *fixed], strict=True))
        )

    def with_items(self, given: Mapping[int, Any]) -> tuple[list[Any], Any]:
        """The same with these values, by their places among the items."""
        values = [given.get(n, _unshared(item.value)) for n, item in enumerate(self.tree.items)]
        *args, kwargs = self.tree.rebuild(values)
        return args, kwargs

    def take(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """The checked and the fixed arrays of another call with the same structure."""
        return self._arrays_of(trees.flatten((*args, dict(kwargs))))

    def like(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "Arguments":
        other = Arguments(f, args, wrt=self._wrt, kwargs=kwargs, canonical=self.canonical)
        other.constraints, other.notes = self.constraints, self.notes
        return other

    def on_sets(self, checked: Sequence[Any]) -> list[Any]:
        """The checked arrays, with each constrained one taken to the nearby point of its set."""
        return [self.constraints.get(n, lambda x: x)(x) for n, x in enumerate(checked)]

    def is_on(self, leaf: int, kind: Kind) -> bool:
        """Whether a checked leaf could be declared to lie on this set."""
        array, described = self.arrays[0][leaf], self.leaves[leaf]
        try:
            constraint = Constraint(kind, described, array, canonical=self.canonical)
        except UsageError:
            return False
        return bool(constraint.holds(described.flatten(to_host(array, described.dtype))[None])[0])

    def require_on_sets(self, values: Sequence[Floats]) -> None:
        for n, constraint in self.constraints.items():
            constraint.require(values[n])

    def placed(self, values: Sequence[Floats]) -> list[Floats]:
        """Made-up points as the leaves can hold them: in their dtypes, and on their sets."""
        rounded = [leaf.rounded(x) for leaf, x in zip(self.leaves, values, strict=True)]
        for n, constraint in self.constraints.items():
            rounded[n] = constraint.placed(np.atleast_2d(rounded[n])).reshape(rounded[n].shape)
        return rounded

    def traces_like(self, other: "Arguments") -> bool:
        """Whether a trace made for `other` also serves these arguments."""
        if self.checked != other.checked or self.fixed != other.fixed:
            return False
        ours, theirs = (jax.tree.map(_type, side.arrays) for side in (self, other))
        is_alike = ours == theirs and _equal(self.tree.skeleton, other.tree.skeleton)
        return is_alike and all(map(_equal, self._static, other._static))

    def _arrays_of(self, tree: trees.Tree) -> tuple[list[Any], list[Any]]:
        values = [item.value for item in tree.items]
        return [values[n] for n in self.checked], [values[n] for n in self.fixed]


def copied(values: Sequence[Any]) -> list[Any]:
    """Arrays that a function may donate or write into."""
    return [x.copy() if isinstance(x, np.ndarray | jax.Array) else x for x in values]


def _unshared(value: Any) -> Any:
    return jax.new_ref(value[...]) if isinstance(value, jax.Ref) else value


def _overflow_notes(leaves: Sequence[trees.Leaf], arrays: Sequence[Any]) -> Iterator[str]:
    for leaf, array in zip(leaves, arrays, strict=True):
        if not isinstance(array, jax.Array) and np.result_type(array) != leaf.dtype:
            largest = np.max(np.abs(array), where=np.isfinite(array), initial=0)
            if largest > np.finfo(leaf.dtype).max:
                yield (
                    f"With x64 off, JAX turns {leaf.name} into {leaf.dtype}, in which its "
                    f"{largest:.3g} becomes inf."
                )


def _type(array: Any) -> Any:
    return jax.typeof(array) if isinstance(array, jax.Array) else jax.typeof(np.asarray(array))


def _equal(first: Any, second: Any) -> bool:
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except (TypeError, ValueError):  # Arrays hidden in a static value.
        return False
