"""Which leaves of a call are checked, and which are held fixed."""

import dataclasses
import fnmatch
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._errors import UsageError, suggest
from jaxcheck._inputs import trees
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.trees import Item, to_host
from jaxcheck._numerics.arrays import Floats
from jaxcheck._render import text


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """One point or many.

    Attributes:
        values: The coordinates of each checked leaf, with a first axis over the points.
        fixed: The arrays that are held fixed. Those that are `mapped` have that axis too.
    """

    values: Coordinates
    fixed: tuple[Any, ...]
    mapped: tuple[bool, ...]

    def __len__(self) -> int:
        return self.values.points

    def __getitem__(self, rows: Any) -> "Points":
        pairs = zip(self.fixed, self.mapped, strict=True)
        fixed = tuple(x[rows] if varies else x for x, varies in pairs)
        return Points(Coordinates(x[rows] for x in self.values), fixed, self.mapped)

    def at(self, values: Iterable[Floats]) -> "Points":
        return Points(Coordinates(values), self.fixed, self.mapped)


class Arguments:
    """One call's arguments: checked leaves, fixed arrays, and static values such as strings.

    Args:
        canonical: Whether dtypes are as JAX would see them. If not, the function is NumPy code.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        *,
        wrt: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        canonical: bool = True,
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
        selected = _select(wrt, args, items, names)
        self.checked = [n for n in selected if items[n].is_inexact]
        self.notes = trees.closed_notes((names[n], items[n]) for n in selected)
        self.leaves = [items[n].as_leaf(names[n], canonical=canonical) for n in self.checked]
        chosen = set(self.checked)
        rest = [(n, item) for n, item in enumerate(self.tree.items) if n not in chosen]
        self.fixed = [n for n, item in rest if item.is_array]
        self._static = [item.value for _, item in rest if not item.is_array]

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
        values = [item.value for item in self.tree.items]
        for position, value in zip(self.checked + self.fixed, [*checked, *fixed], strict=True):
            values[position] = value
        *args, kwargs = self.tree.rebuild(values)
        return args, kwargs

    def take(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """The checked and the fixed arrays of another call with the same structure."""
        return self._arrays_of(trees.flatten((*args, dict(kwargs))))

    def like(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "Arguments":
        return Arguments(f, args, wrt=self._wrt, kwargs=kwargs, canonical=self.canonical)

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


def _type(array: Any) -> Any:
    return jax.typeof(array) if isinstance(array, jax.Array) else jax.typeof(np.asarray(array))


def _equal(first: Any, second: Any) -> bool:
    try:
        return first is second or (type(first) is type(second) and bool(first == second))
    except (TypeError, ValueError):  # Arrays hidden in a static value.
        return False


def _select(wrt: Any, args: Sequence[Any], items: list[Item], names: list[str]) -> list[int]:
    if not any(item.is_inexact for item in items):
        found = f"the arguments hold only {trees.describe(items)}" if args else "f has no arguments"
        remedy = " ".join(trees.closed_notes(zip(names, items, strict=True)))
        raise UsageError(
            f"Nothing is differentiable: {found}. "
            + (remedy or "Pass at least one float or complex value after f, such as 1.0 for 1.")
        )
    if wrt is None:
        chosen = {n for n, item in enumerate(items) if not item.is_setting}
    elif (selectors := _as_selectors(wrt)) is not None:
        chosen = set().union(*(_matches(one, len(args), items, names) for one in selectors))
    else:
        chosen = _masked(wrt, args, items)
    if any(items[n].is_inexact for n in chosen):
        return sorted(chosen)
    raise UsageError(
        f"wrt={wrt!r} selects nothing differentiable. "
        f"Select some of the float leaves: {_float_names(items, names)}."
    )


def _as_selectors(wrt: Any) -> list[Any] | None:
    selectors = list(wrt) if isinstance(wrt, list | tuple | set | frozenset | range) else [wrt]
    is_selector = (
        not isinstance(s, bool) and isinstance(s, str | numbers.Integral) for s in selectors
    )
    return selectors if all(is_selector) else None


def _matches(selector: Any, count: int, items: list[Item], names: list[str]) -> set[int]:
    if isinstance(selector, str):
        found = {n for n, name in enumerate(names) if _name_matches(selector, name)}
        if not found:
            known = dict.fromkeys([*names, *(run for name in names for run in _runs(name))])
            raise UsageError(
                f"wrt={selector!r} matches no leaf.{suggest(selector, known)} "
                f"The float leaves are {_float_names(items, names)}."
            )
    elif -count <= selector < count:
        position = selector % count
        found = {n for n, x in enumerate(items) if x.path[0].idx == position and not x.is_setting}
    else:
        raise UsageError(f"wrt={selector} is out of range: use a position from 0 to {count - 1}.")
    if not any(items[n].is_inexact for n in found):
        raise UsageError(
            f"wrt={selector!r} selects nothing differentiable, only "
            f"{trees.describe([items[n] for n in sorted(found)])}. "
            f"The float leaves are {_float_names(items, names)}."
        )
    if isinstance(selector, str):  # A setting is checked only when it is named itself.
        return {n for n in found if not items[n].is_setting or names[n].endswith(selector)}
    return found


def _runs(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[a:b]) for b in range(len(parts), 0, -1) for a in range(b)]


def _name_matches(pattern: str, name: str) -> bool:
    return any(run == pattern or fnmatch.fnmatchcase(run, pattern) for run in _runs(name))


def _masked(mask: Any, args: Sequence[Any], items: list[Item]) -> set[int]:
    """Apply a tree of booleans shaped like a prefix of the arguments, or of the first one."""
    flags = trees.flatten(mask).items
    if flags and all(isinstance(flag.value, bool | np.bool_) for flag in flags):
        for root in ((), ("0",)):
            by_path = {root + trees.keys(flag.path): bool(flag.value) for flag in flags}
            covered = {
                n: path[:length]
                for n, path in enumerate(trees.keys(item.path) for item in items)
                for length in range(len(path) + 1)
                if path[:length] in by_path
            }
            needed = (
                n for n, x in enumerate(items) if x.is_inexact and not (root and x.path[0].idx)
            )
            is_used = {path for path, on in by_path.items() if on} <= set(covered.values())
            if is_used and all(n in covered for n in needed):
                return {n for n, path in covered.items() if by_path[path]}
    raise UsageError(
        "wrt must be argument positions, leaf names, or a pytree of booleans with the structure "
        f"of the {len(args)} arguments (or of the first), not {mask!r}."
    )


def _float_names(items: list[Item], names: list[str], most: int = 8) -> str:
    floats = [repr(name) for item, name in zip(items, names, strict=True) if item.is_inexact]
    return text.listed(floats, most)
