"""Which positions may depend on which, and the sets of positions that put that to the test."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._numerics.arrays import Flags, Indices

# Up to this length every cut of a causal function is tried, and beyond it this many for each bit.
EVERY_CUT, CUTS_PER_BIT = 33, 6


@dataclasses.dataclass(frozen=True)
class Rule:
    """`kind` is `"causal"`, `"same"`, or empty for the `table` of any other rule."""

    kind: str
    rows: int
    columns: int
    table: Flags | None = None

    @classmethod
    def of(cls, allowed: Any, rows: int, columns: int) -> "Rule":
        if isinstance(allowed, str) and allowed in ("causal", "same"):
            if rows != columns:
                raise UsageError(
                    f"allowed={allowed!r} needs as many positions in the output as in x, but they "
                    f"have {rows:,} and {columns:,}. Choose the axes with axis and out_axis."
                )
            return cls(allowed, rows, columns)
        table = np.asarray(allowed)
        if table.dtype != bool or table.shape != (rows, columns):
            found = repr(allowed) if table.ndim == 0 else f"{table.dtype}{list(table.shape)}"
            raise UsageError(
                f"allowed must be 'causal', 'same' or booleans of shape ({rows}, {columns}), with "
                f"a row for each position of the output, not {found}."
            )
        if rows == columns:
            for kind in "causal", "same":
                if np.array_equal(table, cls(kind, rows, rows).allows(*np.ogrid[:rows, :rows])):
                    return cls(kind, rows, rows)
        return cls("", rows, columns, table)

    def allows(self, rows: Any, columns: Any) -> Flags:
        if self.table is not None:
            return np.asarray(self.table[rows, columns])
        return np.asarray(rows >= columns if self.kind == "causal" else rows == columns)

    def unreached(self, moved: Flags) -> Flags:
        """The positions of the output that may depend on none of these."""
        if self.table is not None:
            return np.asarray(~self.table[:, moved].any(1))
        return ~(np.logical_or.accumulate(moved) if self.kind == "causal" else moved)

    def groups(self, cuts: Indices) -> list[Flags]:
        """Sets of positions to move. Each forbidden pair is tested by one, given every cut."""
        positions = np.arange(self.columns)
        if self.kind == "causal":
            return [positions >= cut for cut in cuts]
        if self.table is None:  # Two positions differ in some bit.
            bits = range((self.columns - 1).bit_length())
            return [positions >> bit & 1 == value for bit in bits for value in (0, 1)]
        labels = np.unique(self.table, axis=1, return_inverse=True)[1].ravel()
        groups = (labels == label for label in np.unique(labels))
        return [group for group in groups if self.unreached(group).any()]

    def cuts(self, rng: np.random.Generator, *, every: bool) -> Indices:
        """Where to part the past from the future: at the ends, around blocks, and at random."""
        count = self.columns
        if every or count <= EVERY_CUT:
            return np.arange(1, count)
        powers = 2 ** np.arange(math.ceil(math.log2(count)))
        edges = np.concatenate([powers, powers + 1, powers - 1, count - powers])
        drawn = rng.integers(1, count, (CUTS_PER_BIT - 4) * len(powers))
        return np.unique(np.clip([*edges, *drawn], 1, count - 1))
