"""Moves along which the gradients around a kink agree with each other, and not with the one on it.

Arrays have a row for each point. Gradients and moves are in units of each coordinate's scale.
"""

from collections.abc import Iterator

import numpy as np

from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite, foremost, norm, peak
from jaxcheck._numerics.decide import CLEAR

# Moves of equal coordinates are always considered, and any other move of up to this many.
MOST_COORDINATES = 4096
# A share of the gradients' size: smooth terms vary by less among the points around.
SMOOTH = 1e-4
# Steep coordinates drown a faint tie, so it is sought again without them, up to this many times.
MOST_LEVELS = 4


def shortest_way(corners: Floats) -> Floats:
    """From zero to the convex hull of these rows."""
    if len(corners) == 1 or not corners.any():
        return np.asarray(corners[0])
    # It is slow to import, and seldom needed.
    from scipy.optimize import lsq_linear  # type: ignore[import-untyped]

    system = np.vstack([corners.T / norm(corners).max(), np.ones(len(corners))])
    target = np.arange(len(system)) == corners.shape[1]
    # `nnls` raises if it runs out of rounds, as it can among corners that nearly coincide.
    weights = lsq_linear(system, target, (0, np.inf), "bvls", max_iter=CLEAR * len(corners)).x
    return np.asarray(weights @ corners / weights.sum())


class Ties:
    """Gathers the gradients around some points, and stores them in the coordinates `kept`."""

    def __init__(self, values: Floats, gradient: Floats, scales: Floats, kept: Indices) -> None:
        self.gradient, self.scales, self._jumps = gradient, scales, np.zeros(gradient.shape)
        groups = np.array([np.unique(row, return_inverse=True)[1] for row in values])
        self._groups = groups + values.shape[1] * np.arange(len(values))[:, None]
        self._low, self._high = np.full((2, values.size), np.nan)
        self._kept = np.arange(len(values))[:, None], kept
        self._changes: list[Floats] = []

    def add(self, gradient: Floats) -> None:
        change = gradient - self.gradient
        sums = np.bincount(self._groups.ravel(), change.ravel(), change.size)
        self._low, self._high = np.fmin(self._low, sums), np.fmax(self._high, sums)
        self._jumps = np.fmax(self._jumps, np.abs(change * self.scales))
        self._changes.append(self.change(gradient))

    def change(self, gradient: Floats) -> Floats:
        """From the point's gradient to this one, in the coordinates that are kept."""
        kept = self._kept
        return np.asarray((gradient[kept] - self.gradient[kept]) * self.scales[kept])

    def moves(self) -> Iterator[tuple[Floats, Floats]]:
        """Each move, zero where there is none, and what the gradient lacks along it."""
        sizes = np.fmax(np.abs(self.gradient * self.scales), self._jumps)
        jumps, level = np.where(self._jumps > SMOOTH * sizes, self._jumps, 0), peak(sizes)[:, None]
        for _ in range(1 + MOST_LEVELS):
            among = sizes <= CLEAR * level
            move, gap = self._of_equals(among)
            yield move * (abs(gap) > CLEAR * SMOOTH * norm(sizes * among))[:, None], gap
            for part in among[self._kept], self._pair(among[self._kept]):
                yield self._of_any(part, SMOOTH * norm(sizes[self._kept] * part))
            if not (level := peak(np.where(CLEAR * jumps < level, jumps, 0))[:, None]).any():
                return

    def beyond_hull(
        self, start: Floats, part: slice, least: float, further: list[Floats]
    ) -> tuple[Floats, Floats]:
        """The shortest way to a mixture of the pieces, and the chance that one more is a new one.

        That chance is the share of the points whose piece was met only once (Good, 1953).

        Args:
            start: A gradient in this `part` of the coordinates.
            least: A way that is shorter than this share of the gradients counts as none.
            further: The `change` of gradients around, besides those that were added.
        """
        ways, unseen = np.zeros(start.shape), np.zeros(len(start))
        first, stop, _ = part.indices(self.gradient.shape[1])
        # A steep coordinate in which all agree would only dwarf the others.
        is_telling = self._jumps > SMOOTH * np.abs(self.gradient * self.scales)
        is_telling[:, part] |= start != self.gradient[:, part]
        for row, kept in enumerate(self._kept[1]):
            if not (is_in := (first <= kept) & (kept < stop) & is_telling[row, kept]).any():
                continue
            own, scales = kept[is_in], self.scales[row, kept[is_in]]
            pieces = np.array([x[row, is_in] for x in (*self._changes, *further)])
            pieces += self.gradient[row, own] * scales
            changes = (pieces - start[row, own - first] * scales) / norm(pieces).max()
            if not np.isfinite(changes).all():
                continue
            if np.linalg.norm(way := shortest_way(changes)) > least:
                # Beside a gradient that dwarfs them all, as noise does at a minimum, they are one.
                apart = np.inf if np.linalg.norm(way) > CLEAR else least / CLEAR
                twins = [(norm(changes - x) < apart).sum() for x in changes]
                ways[row, own - first], unseen[row] = way, np.mean(np.equal(twins, 1))
        return ways, unseen

    def _of_equals(self, among: Flags) -> tuple[Floats, Floats]:
        """Equal coordinates stay tied if they all move alike."""
        is_steady = np.abs(self._low) > CLEAR * (self._high - self._low)
        gaps = finite(np.where(is_steady, self._low, 0))[self._groups] * self.scales * among
        worst = np.argmax(np.abs(gaps), -1)[:, None]
        arrays = gaps, self.scales, self._groups
        gap, scale, group = (np.take_along_axis(x, worst, -1) for x in arrays)
        return (self._groups == group) * scale / self.scales, gap[:, 0]

    def _of_any(self, among: Flags, smooth: Floats) -> tuple[Floats, Floats]:
        """The shortest way from the gradient to the plane in which those around it lie."""
        changes = np.stack(self._changes, 1) * among[:, None]
        is_known = np.isfinite(changes).all(-1, keepdims=True)
        mean = finite(np.sum(changes, 1, where=is_known) / is_known.sum(1))
        _, spreads, axes = np.linalg.svd(np.where(is_known, changes - mean[:, None], 0), False)
        axes *= (spreads > smooth[:, None])[..., None]
        rest = mean - np.einsum("pkn,pk->pn", axes, np.einsum("pkn,pn->pk", axes, mean))
        move, gap = np.zeros(self.gradient.shape), norm(rest)
        move[self._kept] = np.where((gap > CLEAR * smooth)[:, None], rest / gap[:, None], 0)
        return move, gap

    def _pair(self, among: Flags) -> Flags:
        """The coordinate that is furthest off, and one that jumps whenever it does, and only then.

        So few points cannot span the plane of many ties, but they can that of one.
        """
        changes = finite(np.stack(self._changes, -1)) * among[..., None]
        mean = changes.mean(-1, keepdims=True)
        jumps, worst = norm(changes - mean), np.abs(mean).argmax(1, keepdims=True)
        patterns = (changes - mean) / jumps[..., None]
        alike = np.abs(np.vecdot(patterns, np.take_along_axis(patterns, worst, 1)))
        is_worst = np.arange(among.shape[1]) == worst[:, 0]
        jumps = np.where((alike > 1 - CLEAR * SMOOTH) & ~is_worst, jumps, 0)
        return np.asarray(is_worst | foremost(jumps > 0, jumps, 1))
