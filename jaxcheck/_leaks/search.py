"""Moving sets of positions, and watching the positions of the output that may not feel them."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._evaluate import progress
from jaxcheck._leaks import moves
from jaxcheck._leaks.rule import Rule
from jaxcheck._leaks.subject import Subject
from jaxcheck._numerics.arrays import Arrays, Flags, Floats, Indices, largest
from jaxcheck._numerics.budget import limits
from jaxcheck._numerics.draws import random_weights
from jaxcheck._report import Reach

# A change below this share of the output is rounding if it is within this many times the noise.
# The moved values may be larger than the point's own, and round more coarsely.
SURE, NOISE_MARGIN = 1e-3, 256
# The picture has at most this many blocks along the input, and along the output.
MOST_COLUMNS, MOST_ROWS = 32, 256
# Slopes tell many cuts apart in one run, if the speed grows by this many powers of ten at each.
DECADES, CUTS_PER_RUN, SUSPICIOUS = 14, 40, 1e4


class Leak(NamedTuple):
    """Two inputs that differ only at position `column`, and an element that differs with them.

    Attributes:
        element: Its index in its output, with the position first.
        share: Its change, as a share of the largest element of that output.
    """

    column: int
    before: Any
    after: Any
    output: int
    element: tuple[int, ...]
    share: float


@dataclasses.dataclass
class Search:
    """Its `untested` counts the sets of positions that no move kept finite."""

    subject: Subject
    rule: Rule
    base: Arrays
    rng: np.random.Generator
    untested: int = 0

    @functools.cached_property
    def alternatives(self) -> list[Any]:
        return moves.alternatives(self.subject.x, self.rng)

    def among(self, groups: list[Flags]) -> Leak | None:
        progress.expect(len(groups) * len(self.alternatives))
        for moved in groups:
            watched, is_tested = self.rule.unreached(moved), False
            for values in self.alternatives:
                outputs = self.subject(self._mixed(values, moved))
                progress.advance(1)
                is_tested |= all(np.isfinite(y[watched]).all() for y in outputs)
                if (changes := self._changes(outputs, watched)).any():
                    row = int(changes.max(0).argmax())
                    return self._narrowed(values, moved, int(changes[:, row].argmax()), row)
            self.untested += not is_tested
        return None

    def pointed_at(self, tried: Indices) -> Iterator[int]:
        """Cuts of a causal function that were not tried, and across which a slope leads back."""
        rest = self.rng.permutation(np.setdiff1d(np.arange(1, self.rule.columns), tried))
        shape, count = self.subject.x.shape, 2 * math.ceil(math.log2(self.rule.columns))
        for start in range(0, min(len(rest), count * CUTS_PER_RUN), CUTS_PER_RUN):
            cuts = np.sort(rest[start : start + CUTS_PER_RUN])
            levels = np.searchsorted(cuts, np.arange(shape[0]), "right")
            speeds = 10.0 ** (DECADES * (levels - CUTS_PER_RUN / 2))
            tangent = (random_weights(self.rng, shape).T * speeds).T
            if (slopes := self.subject.pushed(tangent)) is None:
                return
            sizes = np.max([_by_row(np.abs(y)) for y in slopes], 0) / speeds
            rows = np.flatnonzero((sizes > SUSPICIOUS * np.median(sizes)) & (levels < len(cuts)))
            yield from cuts[np.unique(levels[rows])[:1]].tolist()

    def reach(self, leak: Leak | None) -> tuple[Reach, Leak | None]:
        """The dependence by blocks of positions, and the leak or one that this comes upon."""
        rule, everything = self.rule, np.ones(self.rule.rows, bool)
        columns = np.array_split(np.arange(rule.columns), min(rule.columns, MOST_COLUMNS))
        rows = np.array_split(np.arange(rule.rows), min(rule.rows, MOST_ROWS))
        moved, allowed = np.zeros((2, len(rows), len(columns)))
        for n, block in enumerate(columns):
            group = np.isin(np.arange(rule.columns), block)
            for values in self.alternatives:
                changes = self._changes(self.subject(self._mixed(values, group)), everything).max(0)
                if changes.any():
                    break
            moved[:, n] = [changes[part].max() for part in rows]
            allowed[:, n] = [rule.allows(part[:, None], block).mean() for part in rows]
            if leak is None and changes[rule.unreached(group)].any():
                leak = self.among([group])
        pair = (leak.element[0], leak.column) if leak else None
        return Reach((rule.rows, rule.columns), moved, allowed, pair), leak

    @functools.cached_property
    def _noise(self) -> Arrays:
        return self.subject.noise(self.base)

    def _mixed(self, values: Any, moved: Flags) -> Any:
        return np.where(moved.reshape(-1, *[1] * (values.ndim - 1)), values, self.subject.x)

    def _changes(self, outputs: Arrays, watched: Flags) -> Floats:
        """For each output and position, the largest change that is not rounding, as a share."""
        found, unit = np.zeros((len(outputs), len(watched))), self.subject.unit
        for n, (y, base) in enumerate(zip(outputs, self.base, strict=True)):
            scale = largest(base) or 1.0
            shares = _by_row(np.abs(y - base)) / scale * watched
            shares[shares <= limits(unit).opaque * unit] = 0
            if 0 < shares.max() < SURE and self.subject.is_replayed:
                shares[shares <= NOISE_MARGIN * largest(self._noise[n]) / scale] = 0
            found[n] = shares
        return found

    def _narrowed(self, values: Any, moved: Flags, output: int, row: int) -> Leak:
        """Halve the set. The changes of its halves add up, so one has at least half of it."""
        positions = np.flatnonzero(moved)

        @functools.cache
        def at(count: int) -> tuple[Any, Any]:
            x = self._mixed(values, np.isin(np.arange(len(moved)), positions[:count]))
            return x, self.subject(x)[output][row]

        low, high = 0, len(positions)
        while high - low > 1:
            middle = (low + high) // 2
            first, second = (largest(at(middle)[1] - at(end)[1]) for end in (low, high))
            low, high = (low, middle) if first >= second else (middle, high)
        gaps = np.nan_to_num(np.abs(at(high)[1] - at(low)[1]), posinf=0)
        index = row, *map(int, np.unravel_index(gaps.argmax(), gaps.shape))
        share = float(gaps.max() / (largest(self.base[output]) or 1.0))
        return Leak(int(positions[low]), at(low)[0], at(high)[0], output, index, share)


def _by_row(sizes: Floats) -> Floats:
    """The largest finite element at each position. A move may leave the domain of `f`."""
    return np.asarray(np.nan_to_num(sizes, posinf=0).reshape(len(sizes), -1).max(1, initial=0))
