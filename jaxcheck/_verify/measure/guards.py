"""The slope that guards take from a function within a hair of the point.

The function is compared with a copy in which those guards are pinned. All else cancels between the
two, however steep or kinked it is.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._evaluate.compiling import OutOfMemory, PointError, ReplayError
from jaxcheck._evaluate.program import Branches
from jaxcheck._jaxpr import source
from jaxcheck._jaxpr.source import Place
from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Flags, Floats, Indices, finite
from jaxcheck._numerics.budget import PROOF, ErrorBudget
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.richardson import STEADY_PIECE
from jaxcheck._numerics.slopes import Depth, Slopes
from jaxcheck._numerics.steps import NARROW_RATIO
from jaxcheck._numerics.windows import STEPS_BEYOND, Window
from jaxcheck._verify.measure import differences, formula, kinks, noise
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions
from jaxcheck._verify.measure.refine import tolerance
from jaxcheck._verify.measure.sides import hairs_away
from jaxcheck._verify.problem import Problem, remembered

# The steps that seek the window's edges, as powers of their ratio times a hair.
RUNGS = np.arange(-44, STEPS_BEYOND + 1)
# Up to this many small groups of guards are tried, before all are pinned together.
MOST_CANDIDATES = 16
# The slope just outside a window is taken over this share of the distance to the point.
TREAD = 1 / 8

# The numbers of some guards, or this group for those that cannot be pinned.
Group = frozenset[int]
NONE, HIDDEN = Group(), Group({-1})


class Around(NamedTuple):
    """For a list of directions, the gradient beside the slopes on both sides of a window.

    Attributes:
        is_window: Where there is one. Elsewhere nothing was measured.
        is_clear: Where it takes more than curvature explains.
        is_blurred: Where a jump or noise in the rest of f hides whether the gradient lacks that.
        groups: The guards that open it.
    """

    comparison: Comparison
    is_window: Flags
    is_clear: Flags
    is_blurred: Flags
    groups: Any

    @property
    def is_lost(self) -> Flags:
        return self.is_clear & self.comparison.wrong


def around(problem: Problem, directions: Directions, inner: Floats | float = 0.0) -> Around:
    """Where the point's own piece cannot be held, a line with the `inner` slope stands for it."""
    inner = np.broadcast_to(inner, len(directions))
    groups, edges = _opening(problem, directions, inner, NONE)
    slopes = Slopes.of(np.full(len(edges), np.nan))
    taken, errors, drifts, is_slight, is_doubtful = np.zeros((5, len(edges)))
    # Windows may add up, cancel, or follow one another, so their guards are pinned together.
    for group in filter(None, dict.fromkeys(groups)):
        rows = groups == group
        pinning = _Pinning(problem, directions[rows], inner[rows], NONE, group)
        window = pinning.window(edges[rows])
        slopes[rows] = window.restored(pinning.inside())
        taken[rows], errors[rows] = window.taken, window.lost.error
        drifts[rows], is_slight[rows] = finite(window.drift), window.is_slight
        is_doubtful[rows] = _is_doubtful(problem, directions[rows], window) | pinning.bends(window)
    slopes.unresolved[:] = (taken + tolerance(problem, directions, taken)) * is_doubtful
    found = beside(problem, directions, slopes)
    is_window = taken > found.budget.tolerance + PROOF * errors
    found.budget.tolerance[:] += drifts
    is_clear = is_window & (is_slight == 0)
    is_blurred = (found.budget.differences > taken / 2) | np.isinf(slopes.kink)
    is_blurred = is_clear & (is_blurred | (found.mismatched & ~found.wrong))
    # Beside a line, the curvature may be that of other terms, which explains nothing.
    is_lacking = (groups == HIDDEN) & (inner != 0) & (found.gaps > taken / 2)
    is_lacking &= taken > formula.limit(problem, directions.leaf) * np.abs(inner)
    return Around(found, is_window, is_clear, is_blurred | (is_lacking & ~is_clear), groups)


def is_dead_zone(problem: Problem, directions: Directions, inner: Floats) -> Flags:
    """Whether f leaves the point's own piece with no jump, unlike a tread or a window."""
    pinning = _Pinning(problem, directions, inner, NONE, HIDDEN)
    window = pinning.window()
    return window.has_offset & ~window.jumps(pinning.added, window.has_offset)


def _is_doubtful(problem: Problem, directions: Directions, window: Window) -> Flags:
    """Whether a jump or noise hides the edge, which alone tells a hole from a dead zone."""
    is_hidden = window.has_offset
    if problem.program.is_traced and (window.may_be_hole & ~is_hidden).any():
        blur = finite(noise.of_function(hairs_away(problem, 2), directions, windows.HAIR))
        # Less noise than would spoil the test of a tread can keep the slope from being sharp.
        share = np.where(window.is_hole, TREAD, windows.SHARP)
        is_hidden |= blur > share * window.taken * _outside(directions, window)
    return window.may_be_hole & is_hidden


def _outside(directions: Directions, window: Window) -> Floats:
    return np.maximum(2 * window.width, kinks.NEAR * directions.scales)


def places(problem: Problem, groups: Iterable[Group]) -> tuple[Place, ...]:
    guards = (problem.program.guards[n] for n in sorted(NONE.union(*groups) - HIDDEN))
    return tuple(dict.fromkeys(source.entry(x.nesting)[0] for x in guards if not x.is_sign))


def only_place(problem: Problem, leaf: int) -> tuple[Place, ...]:
    """The line that holds all the guards of a leaf that could open a window, if there is one."""
    path, guards = problem.program.paths[leaf], problem.program.guards
    openers = Group(n for n in _reached(problem, leaf, NONE) if not guards[n].is_corner)
    found = places(problem, [openers])
    return found if len(found) == 1 and not (path.is_opaque or path.has_special_case) else ()


def may_open(problem: Problem, leaf: int, known: Group = NONE) -> bool:
    """Whether anything but the known guards could open a window. Corners alone cannot."""
    path, guards = problem.program.paths[leaf], problem.program.guards
    are_corners = all(guards[n].is_corner for n in _reached(problem, leaf, known))
    return path.is_opaque or (path.has_guards and not are_corners)


def _reached(problem: Problem, leaf: int, known: Group) -> list[int]:
    guards = enumerate(problem.program.guards)
    return [n for n, x in guards if x.leaves >> leaf & 1 and n not in known]


def beside(problem: Problem, directions: Directions, slopes: Slopes) -> Comparison:
    """The gradient beside the slopes around, which a guard or a rule has from rounded constants."""
    slopes.depth[:] = Depth.SEQUENCE
    unit = problem.program.paths[directions.leaf].unit
    allowed = tolerance(problem, directions, slopes.value)
    allowed += noise.VALUE_ROUNDINGS * unit * np.abs(slopes.value)
    known = {"tolerance": allowed, "kink": slopes.kink / 2, "unresolved": slopes.unresolved}
    budget = ErrorBudget.of(PROOF * slopes.error, **known, is_measured=True)
    return Comparison(directions, directions.read(problem.wide.gradients), slopes, budget)


def _opening(
    problem: Problem, directions: Directions, inner: Floats, known: Group
) -> tuple[Any, Indices]:
    """For each direction, the known guards and all others that open a window; and its `edge`."""
    groups, edges = np.full(len(directions), known), np.zeros(len(directions), int)
    for group, is_open, is_part in _candidates(problem, directions, known):
        if (rows := np.flatnonzero(is_open & (is_part | (groups == known)))).size:
            found = _Pinning(problem, directions[rows], inner[rows], known, known | group).edges()
            groups[rows[found >= 0]] |= group
            edges[rows] = np.maximum(edges[rows], found)
    # Another guard may give the slope back, and show that only once the first is pinned.
    for group in (x for x in dict.fromkeys(groups) if x not in (known, HIDDEN)):
        rows = groups == group
        groups[rows], further = _opening(problem, directions[rows], inner[rows], group)
        edges[rows] = np.maximum(edges[rows], further)
    return groups, edges


def _candidates(
    problem: Problem, directions: Directions, known: Group
) -> Iterator[tuple[Group, Flags | bool, bool]]:
    """Groups to try, along which directions, and whether also where a window has been found."""
    leaf, guards = directions.leaf, problem.program.guards
    if not may_open(problem, leaf, known):
        return
    reached = _reached(problem, leaf, known)
    is_seen = not all(guards[n].is_sign for n in reached) and _can_pin(problem)
    lengths = NARROW_RATIO * problem.hair(directions.scales)[:, None]

    def flipping(*, is_sign: bool) -> Iterator[tuple[int, Flags]]:
        for n in (n for n in reached if is_seen and guards[n].is_sign == is_sign):
            added = _Pinning(problem, directions, 0.0, known, known | {n}).added(lengths)
            if (flips := added[:2, :, 0] != 0).any():
                yield n, flips

    # One guard flips on both sides, or two are each an edge.
    found: dict[Group, Flags] = {}
    pairs = itertools.product(flipping(is_sign=False), repeat=2)
    for (first, (up, back)), (second, (forth, down)) in pairs:
        if (is_open := up & down & ((first == second) | ~(back | forth))).any():
            group = Group({first, second})
            found[group] = is_open | found.get(group, False)
    # A guard of a divisor may keep its sign.
    signs = [n for n, _ in flipping(is_sign=True)] if found else []
    for extra in [NONE, *(Group({n}) for n in signs)][: MOST_CANDIDATES // max(len(found), 1)]:
        for group, is_open in found.items():
            if not all(guards[n].is_corner for n in group | extra):
                yield group | extra, is_open, not extra
    if len(found) > 1 or len(signs) > 1:  # A quotient may guard its two parts one by one.
        yield Group(signs).union(*found), np.any(list(found.values()), 0), False
    if not known and (problem.program.paths[leaf].is_opaque or not is_seen):
        yield HIDDEN, True, False


@remembered
def _can_pin(problem: Problem) -> bool:
    """Not without `vmap`."""
    try:
        run = _pinned(problem, NONE)
        return not problem.variant.sequential and bool(differences.plain_outputs(run))
    except (OutOfMemory, PointError):
        raise
    except ReplayError:
        return False


def _pinned(problem: Problem, group: Group) -> Problem:
    flags = tuple(n in group for n in range(len(problem.program.guards)))
    # One that `under` remembered would keep its copy of the point on the device.
    return dataclasses.replace(problem, variant=problem.variant.having(pinned=flags))


@dataclasses.dataclass(frozen=True)
class _Pinning:
    """The function with fewer guards pinned, beside the same with more."""

    problem: Problem
    directions: Directions
    inner: Any
    fewer: Group
    more: Group

    def added(self, lengths: Floats) -> Floats:
        """What those guards add to the changes up and down, and the size of what changed."""
        found = self._beyond_piece(lengths)
        if not self._held:
            # Curvature on the piece itself moves both sides alike.
            apart = np.fmin(np.abs(found[:2]), np.abs(found[0] - found[1]) / 2)
            found[:2] *= ~(apart < self._slack[:, None] * lengths)
        return found

    def bends(self, window: Window) -> Flags:
        """Whether f curves away from the line that stands for its piece, which hides any edge."""
        among = window.is_hole & (not self._held)
        return among & (among.any() and ~window.jumps(self.added, among, self._beyond_piece))

    def _beyond_piece(self, lengths: Floats) -> Floats:
        # Only runs of one program round alike, so that their noise cancels too.
        live = self.problem if self.more == HIDDEN else _pinned(self.problem, self.fewer)
        found = np.array(differences.measure(live, self.directions, lengths, plainly=True))
        if self._held:
            found[:2] -= differences.measure(self._held, self.directions, lengths, plainly=True)[:2]
        else:
            slopes = np.outer([1, -1], self.inner) + self._corner
            found[:2] -= slopes[..., None] * lengths
        return found

    def window(self, least_edge: Indices | int = 0) -> Window:
        lengths = np.outer(self.problem.hair(self.directions.scales), NARROW_RATIO**RUNGS)
        up, down, sizes = self.added(lengths)
        unit = differences.unit_of(self.problem, self.directions.leaf)
        return Window(lengths, up, down, sizes, unit, least_edge)

    def edges(self) -> Indices:
        """The `edge` of the window that they open, or -1."""
        window, directions = self.window(), self.directions
        # A move of many elements is longer than its step, and would make a wide guard look narrow.
        length = np.sqrt(directions.stops - directions.starts)
        is_possible = window.width <= self.problem.hair(directions.scales / length)
        if not self._held:
            is_possible &= window.is_flat
        # On a staircase the next piece is as flat as this one, unless its treads are far finer.
        distance = np.where(is_possible & window.is_hole, _outside(directions, window), np.nan)
        up = self.added(np.outer(distance, [1, 1 + TREAD]))[0]
        apart = np.abs(np.diff(up)[:, 0] / (distance * TREAD) - window.lost.slope)
        if (is_hole := apart <= window.taken / 2 + 2 * window.bend).any():
            is_hole = window.jumps(self.added, is_hole)
        if (is_possible & window.may_be_hole & ~is_hole).any():
            is_hole |= is_possible & _is_doubtful(self.problem, directions, window)
        return np.where(is_hole, window.edge, -1)

    def inside(self) -> Slopes:
        """The slopes that they leave."""
        if not (held := self._held):
            # Its error cancels that of what the window takes.
            return Slopes.of(self.inner, 0.0, kink=2 * np.abs(self._corner))
        slopes = differences.by_sequence(held, self.directions)
        if (is_open := np.isinf(slopes.error) | (slopes.kink > 0)).any():
            full = differences.by_sequence(held, self.directions[is_open], full=True)
            slopes[is_open] = differences.reconciled(slopes[is_open], full)
        return slopes

    @property
    def _held(self) -> Problem | None:
        """None if nothing can be held, so that the point's own piece is known only as a line."""
        if self.more != HIDDEN:
            return _pinned(self.problem, self.more)
        can_hold = self.problem.program.paths[self.directions.leaf].can_hold
        return self.problem.under(branches=Branches.WIDE) if can_hold else None

    @functools.cached_property
    def _corner(self) -> Floats:
        """How far that line bends to each side, at a point that is on a kink."""
        lengths = np.outer(kinks.NEAR * self.directions.scales, [1, NARROW_RATIO])
        up, down, _ = differences.measure(self.problem, self.directions, lengths)
        short, long = ((up + down) / (2 * lengths)).T
        return np.where(np.abs(long - short) < STEADY_PIECE * np.abs(short), short, 0)

    @functools.cached_property
    def _slack(self) -> Floats:
        """The slope by which curvature may part the piece from that line. A flat one has none."""
        hair = self.problem.hair(self.directions.scales)
        outer = differences.by_one_step(self.problem, self.directions, hair).value
        is_sloped = (self.inner != 0) | (self._corner != 0)
        return finite(np.abs(outer - self.inner) * is_sloped / CLEAR)
