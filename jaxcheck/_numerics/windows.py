"""Whether the piece of a function around a point is a narrow window in one smooth function.

Arrays have a row for each coordinate, and a column for each step, shortest first. The steps grow by
`NARROW_RATIO`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcheck._numerics import richardson
from jaxcheck._numerics.arrays import Flags, Floats, Indices, namespace, unbounded
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.richardson import FAR_ABOVE_ROUNDING, Reading, StepSequence
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._numerics.steps import NARROW_RATIO

# A hair is the widest window that counts: this share of a coordinate, or near zero, this width.
HAIR, LEAST_HAIR = 4e-3, 5e-4
# Slopes outside the window are steady if they differ by this share of what it takes.
STEADY = 0.25
# The slope that it takes is known to this share. Many edges of wide guards only average to one.
SHARP = 5e-3
# The jump that a window leaves in f is at most this share of its value.
JUMP = 1e-3
# Curvature, or in a large leaf the other elements, may hide a window that takes less than this.
LEAST_TAKEN = 1e-3
# This many of the longest steps are beyond any window.
STEPS_BEYOND = 5
# An edge is closed in on this many times, after which a corner has hardly moved the function.
HALVINGS = 8

Measure = Callable[[Floats], Floats]


def hair(scales: Floats) -> Floats:
    widths: Floats = namespace(scales).maximum(HAIR * scales, LEAST_HAIR)
    return widths


def clearing_steps(scales: Any) -> Any:
    """For each coordinate, pairs of steps that would clear a window. NaN marks a needless one."""
    xp = namespace(scales)
    hairs = xp.stack(
        [hair(scales), xp.where(HAIR * scales < LEAST_HAIR, HAIR * scales, np.nan)], -1
    )
    return xp.concatenate([hairs, NARROW_RATIO * hairs], -1)


def is_suspect(around: Floats, slopes: Floats, allowed: Floats) -> Any:
    """Whether the slopes over such a pair fail to lead to that at the point, as a parabola's do."""
    short, long, slopes = around[..., :2], around[..., 2:], slopes[..., None]
    curved = (long - short) / (NARROW_RATIO**2 - 1)
    # What the parabola leaves out is far less again, and must not hide a share that counts.
    rest = namespace(around).minimum(abs(curved) / CLEAR, LEAST_TAKEN * abs(slopes))
    is_off = abs(short - curved - slopes) > rest + allowed[..., None]
    # Steps that leave the function's domain clear nothing.
    return is_off.any(-1) | ~namespace(around).isfinite(curved[..., 0])


@dataclasses.dataclass(frozen=True)
class Window:
    """How much more a function changes, up and down, than the point's own piece would.

    Attributes:
        sizes: Of the outputs that changed, and `unit`, the epsilon of their arithmetic.
        least_edge: Where windows lie within each other, the `edge` of the widest.
    """

    steps: Floats
    up: Floats
    down: Floats
    sizes: Floats
    unit: float
    least_edge: Indices | int = 0

    @functools.cached_property
    def _departures(self) -> Indices:
        """Up and down, the first step from which on the function has left the piece."""
        return self._first_beyond(np.array([self.up, self.down]))

    def _first_beyond(self, changes: Floats) -> Indices:
        has_left = self._has_left(changes, self.sizes)
        has_left[..., -STEPS_BEYOND:] = True
        return np.asarray(np.logical_and.accumulate(has_left[..., ::-1], -1)[..., ::-1].argmax(-1))

    def _has_left(self, changes: Floats, sizes: Floats) -> Flags:
        return np.asarray(unbounded(np.abs(changes)) > FAR_ABOVE_ROUNDING * self.unit * sizes)

    @functools.cached_property
    def edge(self) -> Indices:
        """The first step that is beyond the window on both sides."""
        # A floor that keeps its sign jumps at the point itself, and has its edge further out.
        changes = np.array([self.up, self.down])
        later = self._first_beyond(changes - changes[..., :1])
        return np.asarray(np.maximum(np.maximum(self._departures, later).max(0), self.least_edge))

    def jumps(self, measure: Measure, among: Flags, whole: Measure | None = None) -> Flags:
        """Whether the function leaves the piece by a jump, on one side at least.

        It must, to reach a line through the point. Corners alone can only happen to add up to one.

        Args:
            measure: Gives `up`, `down` and `sizes` for other steps.
            whole: Gives them too, with the small changes that `measure` takes for none.
        """
        far = np.take_along_axis(self.steps, self._departures.T, -1)
        far = np.where(among[:, None], far, np.nan)
        near, changes, sides = far / NARROW_RATIO, 0 * far, np.arange(2)
        for halving in range(1 + HALVINGS):
            middle = (near + far) / 2 if halving else far
            found = measure(middle)
            has_left = self._has_left(own := found[sides, :, sides].T, found[2]) | (not halving)
            near, far = np.where(has_left, near, middle), np.where(has_left, middle, far)
            changes = np.where(has_left, own, changes)
        if whole:
            changes = (whole(far) - whole(near))[sides, :, sides].T
        return np.asarray((np.abs(changes) / far > self._least[:, None] / 2).any(-1))

    @property
    def width(self) -> Floats:
        return self._at_edge(self.steps)[:, 0]

    @functools.cached_property
    def lost(self) -> Reading:
        """The slope that the window takes."""
        return richardson.read(self._central(0))

    @property
    def is_flat(self) -> Flags:
        """Whether the last step inside leaves the piece exactly as it is, on one side at least."""
        sides = np.array([self.up, self.down])[:, np.arange(len(self.edge)), self.edge - 1]
        return np.asarray((self.edge > 0) & (sides == 0).any(0))

    @property
    def taken(self) -> Floats:
        return np.abs(self.lost.slope)

    def restored(self, inside: Slopes) -> Slopes:
        """The slopes on both sides of the window, from those of the point's own piece."""
        slope, error = self.lost.slope, self.lost.error
        # At a tie, the window hides a corner as well.
        has_corner = self._corner > SHARP * self.taken + CLEAR * error
        return Slopes.of(
            inside.value + slope,
            inside.error + error,
            kink=inside.kink + np.where(has_corner, np.maximum(self._corner, self.bend), 0),
            rival=inside.rival + slope,
            rival_error=inside.rival_error + error,
            step=NARROW_RATIO * self.width,
            sequence=self._central(inside.value[:, None]),
            row=np.arange(len(slope)),
        )

    @property
    def bend(self) -> Floats:
        """How much curvature changes the slope from one side of the window to the other."""
        return _steadily_least(self._bends)

    @functools.cached_property
    def _corner(self) -> Floats:
        """The part of that which does not shrink with the step."""
        return _steadily_least(self._bends[:, :-1] - np.diff(self._bends) / (NARROW_RATIO - 1))

    @functools.cached_property
    def _bends(self) -> Floats:
        """For each pair of chords, but not where f has quite another slope, as on a plateau."""
        right, left = self._chords
        is_far = np.arange(right.shape[1]) >= self.edge[:, None] + STEPS_BEYOND
        apart = np.abs((right + left) / 2 - self.lost.slope[:, None])
        return np.where(is_far & (apart > STEADY * self.taken[:, None]), np.nan, right - left)

    @property
    def _least(self) -> Floats:
        """What it takes of the side that loses less."""
        return self.taken - self._corner / 2

    @property
    def drift(self) -> Floats:
        """How far the slope can be from that at the window's middle, which a guard's limit has."""
        # The chords of the bend lie about this many half widths apart.
        return np.abs(self.bend - self._corner) / CLEAR

    @property
    def is_slight(self) -> Flags:
        """Whether curvature explains what the window takes."""
        return self._least <= CLEAR * self.drift

    @property
    def is_hole(self) -> Flags:
        """Whether the two sides are parts of one function, of which the point is too."""
        return self.may_be_hole & (self.lost.error < SHARP * self.taken) & ~self.has_offset

    @functools.cached_property
    def may_be_hole(self) -> Flags:
        """The same, as far as can be seen past noise, or past a tiny jump inside the window."""
        (right, left), taken, width = self._chords, self.taken, self.width
        is_narrow = self.edge < self.steps.shape[1] - STEPS_BEYOND
        # A guard that rounds off a corner leaves two slopes, and its own lies between them.
        is_steady = (CLEAR * self.lost.error < taken) & (self._least > STEADY * taken)
        # The offset of a dead zone or a ramp is about its width.
        is_tiny_jump = (self._offset > CLEAR * width) & (self._offset < self._hair)
        # On a bump the point stands apart from both sides.
        height = self._at_edge(np.abs(self.up + self.down) / 2 - JUMP * self.sizes)[:, 0]
        is_level = height <= (2 * taken + np.abs(self._at_edge(right - left)[:, 0])) * width
        return np.asarray(is_narrow & is_steady & is_level & (~self.has_offset | is_tiny_jump))

    @property
    def has_offset(self) -> Flags:
        """Whether the two sides have one slope, but are moved apart."""
        return CLEAR * self._offset > self.width

    @functools.cached_property
    def _offset(self) -> Floats:
        """How far that is along the coordinate, or 0 if it is not the same for the next steps."""
        across = (self.up - self.down)[:, :-1] - self.steps[:, :-1] * np.add(*self._chords)
        offsets = self._at_edge(across / 2, 3)
        offset = np.abs(offsets[:, 0])
        return np.where(np.ptp(offsets, axis=-1) < STEADY * offset, offset / self._least, 0)

    @property
    def _hair(self) -> Floats:
        return self.steps[:, -1 - STEPS_BEYOND]

    @property
    def _beyond(self) -> Floats:
        return np.where(np.arange(self.steps.shape[1]) >= self.edge[:, None], self.steps, np.nan)

    @property
    def _chords(self) -> tuple[Floats, Floats]:
        """The slopes between neighbouring steps beyond the edge, to the right and to the left."""
        lengths = np.diff(self._beyond)
        return np.diff(self.up) / lengths, -np.diff(self.down) / lengths

    def _at_edge(self, values: Floats, count: int = 1) -> Floats:
        return np.take_along_axis(values, self.edge[:, None] + np.arange(count), -1)

    def _central(self, slopes: Floats | float) -> StepSequence:
        """The steps beyond the edge, with these slopes added. They owe nothing to the point."""
        changes = (self.up - self.down) / 2 + slopes * self.steps
        arrays = self._beyond, changes, -changes, self.unit * self.sizes
        return StepSequence(*(x[:, ::-1] for x in arrays))


def _steadily_least(values: Floats) -> Floats:
    """Noise may spoil the short steps, and two in a row are not small by chance."""
    return np.asarray(unbounded(np.maximum(abs(values[:, 1:]), abs(values[:, :-1]))).min(-1))
