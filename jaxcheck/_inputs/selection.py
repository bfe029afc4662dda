"""Which leaves the names, globs, positions and masks in an option stand for."""

import fnmatch
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcheck._errors import UsageError, suggest
from jaxcheck._inputs import trees
from jaxcheck._inputs.trees import Item
from jaxcheck._render import text

_ON_SETTINGS = "A Python float in a dataclass or a module is checked only if wrt names it."
_ON_STATE = (
    f"Held fixed: {trees.OVERWRITTEN}, whose gradient is its next value and no derivative. "
    "wrt= can name its leaves."
)


def selected(wrt: Any, args: Sequence[Any], items: list[Item], names: list[str]) -> list[int]:
    """The positions of the items that `wrt` selects."""
    if not any(item.is_inexact for item in items):
        found = f"the arguments hold only {trees.describe(items)}" if args else "f has no arguments"
        remedy = " ".join(trees.closed_notes(zip(names, items, strict=True)))
        raise UsageError(
            f"Nothing is differentiable: {found}. "
            + (remedy or "Pass at least one float or complex value after f, such as 1.0 for 1.")
        )
    if wrt is None:
        chosen = {n for n, item in enumerate(items) if not item.is_opt_in}
    elif (selectors := _as_selectors(wrt)) is not None:
        chosen = set().union(*(_matches("wrt=", one, len(args), items, names) for one in selectors))
    else:
        chosen = _masked(wrt, args, items)
    if any(items[n].is_inexact for n in chosen):
        return sorted(chosen)
    cause = _ON_SETTINGS if wrt is None else f"wrt={wrt!r} selects nothing differentiable."
    raise UsageError(f"{cause} Select some of the float leaves: {_float_names(items, names)}.")


def settings_notes(items: list[Item], names: list[str]) -> list[str]:
    """A note on the arguments that go unchecked since their only floats count as settings."""
    checked = {item.path[0] for item in items if item.is_inexact and not item.is_opt_in}
    pairs = zip(items, names, strict=True)
    left = [name for item, name in pairs if item.is_setting and item.path[0] not in checked]
    notes = [f"Held fixed: {text.listed(left, 4)}. {_ON_SETTINGS}"] if left else []
    return notes + [_ON_STATE] * any(item.is_opt_in and item.is_array for item in items)


def constrained(
    constraints: Mapping[Any, Any], count: int, items: list[Item], names: list[str]
) -> dict[int, Any]:
    """The kind of constraint on each item that has one. A leaf's own name outranks a glob."""
    keys: dict[int, list[Any]] = {}
    for key in constraints:
        for n in _matches("The constraint on ", key, count, items, names, any_array=True):
            keys.setdefault(n, []).append(key)
    kinds = {}
    for n, matching in keys.items():
        own = [key for key in matching if f"/{names[n]}".endswith(f"/{key}")]
        first, *others = own or matching
        if rivals := [key for key in others if constraints[key] != constraints[first]]:
            raise UsageError(
                f"The constraints on {first!r} and {rivals[0]!r} both match {names[n]}. A leaf can "
                "have one; for two sets at once, pass a function that maps onto both."
            )
        kinds[n] = constraints[first]
    return kinds


def _as_selectors(wrt: Any) -> list[Any] | None:
    selectors = list(wrt) if isinstance(wrt, list | tuple | set | frozenset | range) else [wrt]
    is_selector = (
        not isinstance(s, bool) and isinstance(s, str | numbers.Integral) for s in selectors
    )
    return selectors if all(is_selector) else None


def _matches(
    option: str,
    selector: Any,
    count: int,
    items: list[Item],
    names: list[str],
    *,
    any_array: bool = False,
) -> set[int]:
    if isinstance(selector, str):
        found = {n for n, name in enumerate(names) if name_matches(selector, name)}
        if not found:
            known = dict.fromkeys([*names, *(run for name in names for run in _runs(name))])
            raise UsageError(
                f"{option}{selector!r} matches no leaf.{suggest(selector, known)} "
                f"The float leaves are {_float_names(items, names)}."
            )
    elif -count <= selector < count:
        position = selector % count
        found = {n for n, x in enumerate(items) if x.path[0].idx == position and not x.is_opt_in}
    else:
        raise UsageError(
            f"{option}{selector} is out of range: use a position from 0 to {count - 1}."
        )
    if not any(items[n].is_inexact or (any_array and items[n].is_array) for n in found):
        raise UsageError(
            f"{option}{selector!r} selects nothing differentiable, only "
            f"{trees.describe([items[n] for n in sorted(found)])}. "
            f"The float leaves are {_float_names(items, names)}."
        )
    if isinstance(selector, str):  # A setting is checked only when it is named itself.
        return {n for n in found if not items[n].is_opt_in or names[n].endswith(selector)}
    return found


def _runs(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[a:b]) for b in range(len(parts), 0, -1) for a in range(b)]


def name_matches(pattern: str, name: str) -> bool:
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
            floats = ((n, x) for n, x in enumerate(items) if x.is_inexact and not x.is_opt_in)
            needed = (n for n, x in floats if not (root and x.path[0].idx))
            is_used = {path for path, on in by_path.items() if on} <= set(covered.values())
            if is_used and all(n in covered for n in needed):
                chosen = {n: path for n, path in covered.items() if by_path[path]}
                # A setting is checked only if the mask has an entry for that very float.
                is_own = {n: len(path) == len(items[n].path) for n, path in chosen.items()}
                return {n for n in chosen if is_own[n] or not items[n].is_opt_in}
    raise UsageError(
        "wrt must be argument positions, leaf names, or a pytree of booleans with the structure "
        f"of the {len(args)} arguments (or of the first), not {mask!r}."
    )


def _float_names(items: list[Item], names: list[str], most: int = 8) -> str:
    floats = [repr(name) for item, name in zip(items, names, strict=True) if item.is_inexact]
    return text.listed(floats, most)
