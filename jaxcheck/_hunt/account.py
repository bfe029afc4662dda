"""What a hunt varied and what it held fixed, in words."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.trees import Item
from jaxcheck._render import text

VARIED = "values", "integers", "shapes", "transforms"
MOST_NAMES = 6


@dataclasses.dataclass
class Account:
    """Each part of a hunt writes here what it did.

    Attributes:
        varied: Words for each of `VARIED` that was begun. They are empty if nothing came of it.
        moved: The items of the call whose values were varied.
        held_axes: The axes that kept their sizes, if shapes were varied at all.
        remarks: On what was left out.
    """

    varied: dict[str, str] = dataclasses.field(default_factory=dict)
    moved: set[int] = dataclasses.field(default_factory=set)
    held_axes: list[str] | None = None
    remarks: list[str] = dataclasses.field(default_factory=list)

    def notes(self, example: Arguments, vary: Collection[str]) -> list[str]:
        words = filter(None, map(self.varied.get, VARIED))
        notes = [f"Varied {x}." for x in words] or ["Nothing was varied."]
        if held := "; ".join(filter(None, self._held(example))):
            more = ' With vary="all", a hunt varies what it can of these.'
            notes.append(f"Held fixed: {held}.{more * (len(vary) < len(VARIED))}")
        if skipped := [name for name in vary if name not in self.varied]:
            notes.append(f"The hunt ended at a failure, before it varied {', '.join(skipped)}.")
        return notes + self.remarks

    def _held(self, example: Arguments) -> list[str]:
        items = example.tree.items
        names = [x for n, x in example.labels.items() if n not in self.moved and _is_data(items[n])]
        has_axes = any(np.ndim(x) for arrays in example.arrays for x in arrays)
        return [
            f"the values of {listed(names)}" * bool(names),
            "the keyword arguments" * (len(items) > len(example.labels)),
            "every shape" * has_axes if self.held_axes is None else listed(self.held_axes),
            "the way that f is called" * (not self.varied.get("transforms")),
        ]


def listed(names: list[str]) -> str:
    return text.listed(names, MOST_NAMES)


def _is_data(item: Item) -> bool:
    return item.is_array or (isinstance(item.value, int | float | complex) and not item.is_setting)
