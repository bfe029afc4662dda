"""Points on the boundary of each comparison in a function and its rules, and on both sides."""

import contextlib
import functools
import operator
from collections.abc import Iterator

import numpy as np

from jaxcheck._evaluate.observer import Observer
from jaxcheck._hunt.values.candidates import Values
from jaxcheck._inputs.batch import Calls
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._jaxpr import observe
from jaxcheck._jaxpr.branches import Condition, Way
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._numerics.arrays import Floats, finite, typical
from jaxcheck._numerics.crossings import Crossing, Search
from jaxcheck._numerics.draws import random_weights

# How far a point lies from a boundary, as a share of its size. Later ones are tried if they fit.
SIDES = 1e-4, 1e-2, 1e-6
MOST_SINGLE_DIRECTIONS, MOST_LEAF_DIRECTIONS, JOINT_DIRECTIONS = 40, 16, 2
# The directions of a search are held whole, so there is none among more coordinates than this.
MOST_COORDINATES = 2**19
SLOPE_STEP = 1e-4

# The row of a site, and one of its margins.
Target = tuple[int, int]


class _Spent(Exception):
    """The search has had all its evaluations."""


class Aim:
    """Works on the joined coordinates of all leaves.

    Args:
        known: Points to start from, with the example first.
        evaluations: How many the search may take.
    """

    def __init__(
        self, observer: Observer, known: Calls, evaluations: int, rng: np.random.Generator
    ) -> None:
        self._observer, self._known, self._left = observer, known, evaluations
        self._leaves, self._sites = known.example.leaves, observer.branches.sites
        self._edges = np.cumsum([leaf.coordinates for leaf in self._leaves])[:-1]
        self._points = np.concatenate(known.points.values, -1)
        self._tables = observer.tables(known.points)
        self._unit = max(epsilon(leaf.dtype) for leaf in self._leaves)
        self._basis = _basis(self._split(self._points[0]), rng)
        self._around: dict[int, Floats] = {}

    def points(self, most: int) -> list[Values]:
        """The more telling first."""
        tiers: list[list[Floats]] = [[] for _ in SIDES]
        with contextlib.suppress(_Spent):
            for found in self._everything():
                if isinstance(found, Crossing):
                    for tier, sides in zip(tiers, self._sides(found), strict=True):
                        tier += list(sides)
                # The boundary comes after its two sides, since a failure on it may hang on one
                # rounding.
                tiers[0].append(found.point if isinstance(found, Crossing) else found)
                if len(tiers[0]) >= most:
                    break
        return [self._split(x) for tier in tiers for x in tier if np.isfinite(x).all()]

    def _everything(self) -> Iterator[Crossing | Floats]:
        rows = {n: row for n, row in self._observer.rows.items() if self._sites[n].has_boundary}
        own = [row for n, row in rows.items() if self._sites[n].position is not None]
        others = [row for row in rows.values() if row not in own]
        goals = (tuple(x for x in way if x.site in rows) for way in self._observer.branches.goals)
        yield from filter(None, map(self._nearest, own))
        for way in dict.fromkeys(way for way in goals if len(way) > 1):
            yield from self._meeting(way)
        yield from filter(None, map(self._nearest, others))
        yield from filter(None, map(self._farthest, own))

    def _nearest(self, row: int) -> Crossing | None:
        """The boundary of the element that is nearest to it, or failing that of any."""
        if (start := self._start(row)) is None:
            return None
        is_below = self._tables[start, row, observe.LARGEST] < 0
        columns = [*self._columns(start, row)[:1], observe.LARGEST if is_below else observe.LEAST]
        return next(filter(None, (self._onto(start, (row, n)) for n in columns)), None)

    def _farthest(self, row: int) -> Crossing | None:
        """The boundary past which all elements have changed sides, which `all` and `any` ask."""
        if (start := self._start(row)) is None:
            return None
        largest, least = self._tables[start, row, [observe.LARGEST, observe.LEAST]]
        column = observe.LARGEST if largest > least else observe.LEAST
        return self._onto(start, (row, column)) if largest != -least else None

    def _start(self, row: int) -> int | None:
        """The example, or a point at which the site runs if there it does not."""
        runs = np.flatnonzero(np.isfinite(self._tables[:, row, observe.SAMPLED :]).any(-1))
        return int(runs[np.argmin(self._distances[runs])]) if runs.size else None

    @property
    def _distances(self) -> Floats:
        return np.asarray(np.abs(self._points - self._points[0]).sum(-1))

    def _columns(self, start: int, row: int) -> list[int]:
        """The sampled elements that can move, the nearest to their boundary first."""
        margins = self._tables[:, row, observe.SAMPLED :]
        moves = np.fmax.reduce(margins) > np.fmin.reduce(margins)
        order = np.argsort(np.abs(margins[start]), kind="stable")
        return [observe.SAMPLED + int(n) for n in order if moves[n]]

    def _onto(self, start: int, target: Target) -> Crossing | None:
        search, margins = self._search(target), self._tables[:, *target]
        if start not in self._around:
            self._around[start] = self._measure(search.around(self._points[start]))
        slopes = search.slopes_from(self._around[start][:, *target])
        found = search.from_point(self._points[start], slopes)
        # If the search stalls, start from an unaimed point that is already across the boundary.
        across = np.flatnonzero(margins * np.sign(margins[start]) <= 0)
        if not found and across.size and margins[start] != 0:
            nearest = across[np.argmin(self._distances[across])]
            found = search.between(self._points[start], self._points[nearest])
        best = int(np.argmin(np.nan_to_num(np.abs(margins), nan=np.inf)))
        if not found and best != start:
            found = search.from_point(self._points[best])
        if found:
            self._remember(self._sides(found)[1])
        return found

    def _meeting(self, way: Way) -> Iterator[Floats]:
        """A point at which one element meets every condition, reached by one after another."""
        rows = [self._observer.rows[condition.site] for condition in way]
        column = next((n for row in rows for n in self._columns(0, row)), observe.SAMPLED)

        def are_met(tables: Floats) -> Floats:
            margins = tables[:, rows, column]
            return np.stack(list(map(self._is_met, way, margins.T)), -1)

        point, is_met = self._points[0], are_met(self._tables[:1])[0]
        for n in 2 * list(range(len(way))):
            if is_met[n] or not (found := self._search((rows[n], column)).from_point(point)):
                continue
            far, *near = (self._sides(found)[k] for k in np.argsort(SIDES)[::-1])
            choices = np.vstack([far, *near, found.point])
            met = are_met(self._measure(choices))
            best = int(np.argmax(met.sum(-1) + len(way) * met[:, n]))
            point, is_met = choices[best], met[best]
            if is_met.all():
                self._remember(point[None])
                yield point
                return

    def _is_met(self, condition: Condition, margins: Floats) -> Floats:
        holds = getattr(operator, self._sites[condition.site].name)(margins, 0)
        return np.asarray((holds == condition.holds) & ~np.isnan(margins))

    def _sides(self, crossing: Crossing) -> list[Floats]:
        return [self._rounded(crossing.beside(max(x, 2 * self._unit))) for x in SIDES]

    def _remember(self, points: Floats) -> None:
        self._tables = np.concatenate([self._tables, self._measure(points)])
        self._points = np.concatenate([self._points, points])

    def _search(self, target: Target) -> Search:
        margins = functools.partial(self._margins, target)
        return Search(margins, self._rounded, self._basis, max(SLOPE_STEP, 4 * self._unit))

    def _margins(self, target: Target, points: Floats) -> Floats:
        return self._measure(points)[:, *target]

    def _measure(self, points: Floats) -> Floats:
        self._left -= len(points)
        if self._left < 0:
            raise _Spent
        return self._observer.tables(self._known.points.at(Coordinates(self._split(points))))

    def _rounded(self, points: Floats) -> Floats:
        pairs = zip(self._leaves, self._split(points), strict=True)
        return np.concatenate([leaf.rounded(x) for leaf, x in pairs], -1)

    def _split(self, points: Floats) -> Values:
        return np.split(points, self._edges, -1)


def _basis(example: Values, rng: np.random.Generator) -> Floats:
    """Single coordinates, among them those whose margins are sampled, and whole leaves."""
    usual = [np.full(x.size, typical(x) or 1.0) for x in example]
    sizes = np.concatenate([np.maximum(*x) for x in zip(map(_sizes, example), usual, strict=True)])
    owners = np.repeat(np.arange(len(example)), [x.size for x in example])
    starts = np.searchsorted(owners, np.arange(len(example)))
    singles = np.arange(sizes.size)
    if sizes.size > MOST_SINGLE_DIRECTIONS:
        pairs = zip(starts, example, strict=True)
        singles = np.unique([start + observe.sampled(x.size) for start, x in pairs])
        singles = np.sort(rng.permutation(singles)[:MOST_SINGLE_DIRECTIONS])
    directions = [sizes * (np.arange(sizes.size) == n) for n in singles]
    larger = [n for n, x in enumerate(example) if x.size > 1]
    for n in rng.permutation(larger)[: MOST_LEAF_DIRECTIONS // 2]:
        wholes = finite(np.concatenate(example)), np.concatenate(usual)
        directions += [whole * (owners == n) for whole in wholes]
    if singles.size < sizes.size:
        directions += list(sizes * random_weights(rng, (JOINT_DIRECTIONS, sizes.size)))
    return np.array(directions)


def _sizes(values: Floats) -> Floats:
    return np.abs(finite(values))
