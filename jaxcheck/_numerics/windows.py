"""Whether the piece of a function around a point is a narrow window in one smooth function.

Arrays have a row for each coordinate, and a column for each step, shortest first. The steps grow by
`NARROW_RATIO`.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxcheck._numerics import richardson
from jaxcheck._numerics.arrays import Flags, Floats, Indices, namespace, unbounded
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.richardson import FAR_ABOVE_ROUNDING, Reading, StepSequence
from jaxcheck._numerics.steps import NARROW_RATIO

# A hair is the widest window that counts: this share of a coordinate, or near zero, this width.
HAIR, LEAST_HAIR = 4e-3, 5e-4
# Slopes outside the window are steady if they differ by this share of what it takes.
STEADY = 0.25
# The jump that a window leaves in f is at most this share of its value.
JUMP = 1e-3
# This many of the longest steps are beyond any window.
STEPS_BEYOND = 5
# Over two steps, the error of a smooth function's central difference grows only 13 times.
ABRUPT = 40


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
    """Whether the slopes over such a pair agree with each other, and not with that at the point."""
    short, long = around[..., :2], around[..., 2:]
    taken = abs(short - slopes[..., None])
    return (taken > abs(long - short) / STEADY + allowed[..., None]).any(-1)


@dataclasses.dataclass(frozen=True)
class Window:
    """The changes of a function up and down, beside those that the point's own piece would make.

    Attributes:
        own: Those of the piece, up and then down.
        sizes: Of the outputs that changed, and `unit`, the epsilon of their arithmetic.
        own_size: That of the outputs that the piece changes, even if a short step is lost in them.
        slack: The slope by which the function may depart from `own`, and still be on that piece.
        is_on_kink: Whether it has a corner at the point itself.
    """

    steps: Floats
    up: Floats
    down: Floats
    own: Floats
    sizes: Floats
    unit: float
    own_size: Floats | float = 0.0
    slack: Floats | float = 0.0
    is_on_kink: Flags | bool = False

    def tilted(self, slopes: Floats) -> "Window":
        """With these slopes added to the point's piece, which then lacks their curvature."""
        own = self.own + np.outer([1, -1], slopes)[..., None] * self.steps
        apart = np.abs(self.up - self.down - own[0] + own[1]) / (2 * self.steps)
        slack = STEADY * apart[:, [-STEPS_BEYOND - 1]]
        is_abrupt = self._is_abrupt(apart, slack) & (slopes != 0)
        return dataclasses.replace(self, own=own, slack=np.where(is_abrupt[:, None], slack, 0))

    def _is_abrupt(self, apart: Floats, least: Floats) -> Flags:
        """Curvature also leads the slope away by that much, but only a guard does so at once."""
        edge = _first_of_last(apart[:, :-STEPS_BEYOND] > least)[:, None]
        inner = np.take_along_axis(apart - self.unit * self.sizes / self.steps, edge - 2, -1)
        return np.asarray((edge > 1) & (ABRUPT * inner < np.take_along_axis(apart, edge, -1)))[:, 0]

    @functools.cached_property
    def _own_edge(self) -> Indices:
        """The first step from which on the function has left the piece, on both sides."""
        # Where the piece is not defined, the function has left it.
        apart = unbounded(np.abs([self.up, self.down] - self.own)).min(0)
        has_left = apart > FAR_ABOVE_ROUNDING * self.unit * self.sizes + self.slack * self.steps
        has_left[:, -STEPS_BEYOND:] = True
        return _first_of_last(has_left)

    @functools.cached_property
    def edge(self) -> Indices:
        """The same, or if that window lies in a wider one, the first step that clears both."""
        near = richardson.read(self._central(self._from(self._own_edge), self.up, self.down))
        # An inner window that takes nothing must not hide the slope beyond a wider one.
        inner, outer = (np.abs(x - self.inside.slope) for x in (near.slope, near.rival))
        slopes, least = (self.up - self.down) / (2 * self.steps), STEADY * outer
        is_wider = self._is_abrupt(np.abs(slopes - self.inside.slope[:, None]), least[:, None])
        slope = np.where(near.contested & (inner < least) & is_wider, near.rival, near.slope)
        apart = np.abs(slopes - slope[:, None])
        is_off = apart > STEADY * np.abs(slope - self.inside.slope)[:, None]
        clears = (is_off[:, :-2] & ~is_off[:, 1:-1] & ~is_off[:, 2:])[:, : 2 - STEPS_BEYOND]
        last: Indices = (clears * (1 + np.arange(clears.shape[1]))).max(-1)
        return np.maximum(self._own_edge, last)

    @property
    def own_width(self) -> Floats:
        return np.take_along_axis(self.steps, self._own_edge[:, None], -1)[:, 0]

    @property
    def width(self) -> Floats:
        return self._at_edge(self.steps)[:, 0]

    @functools.cached_property
    def sequence(self) -> StepSequence:
        """The steps beyond the edge."""
        return self._central(self._from(self.edge), self.up, self.down)

    @functools.cached_property
    def inside(self) -> Reading:
        sequence = self._central(self.steps, self.own[0], self.own[1])
        rounding = np.maximum(sequence.rounding, self.unit * self.own_size)
        return richardson.read(dataclasses.replace(sequence, rounding=rounding))

    @functools.cached_property
    def outside(self) -> Reading:
        return richardson.read(self.sequence)

    @property
    def taken(self) -> Floats:
        """How much of the slope the window takes."""
        return np.abs(self.inside.slope - self.outside.slope)

    @property
    def bend(self) -> Floats:
        """How much curvature changes the slope from one side of the window to the other."""
        return _steadily_least(np.subtract(*self._chords))

    @functools.cached_property
    def _corner(self) -> Floats:
        """The part of that which does not shrink with the step."""
        bends = np.subtract(*self._chords)
        return _steadily_least(bends[:, :-1] - np.diff(bends) / (NARROW_RATIO - 1))

    @property
    def _tied_corner(self) -> Floats:
        """The same where a tie may have made it: on a kink, or where the window is flat."""
        return np.where(self.is_on_kink | (self.inside.slope == 0), self._corner, 0)

    @property
    def is_slight(self) -> Flags:
        """Whether curvature explains what the window takes."""
        return self.taken - self._tied_corner / 2 <= np.abs(self.bend - self._tied_corner)

    @property
    def is_hole(self) -> Flags:
        """Whether the two sides are parts of one smooth function, of which the point is too."""
        (right, left), taken, width = self._chords, self.taken, self.width
        is_narrow = self.edge < self.steps.shape[1] - STEPS_BEYOND
        is_steady = np.abs(self.outside.slope) > CLEAR * self.outside.error
        # A guard that rounds off a corner leaves two slopes, and its own lies between them.
        least = taken - self._tied_corner / 2
        is_straight = np.where(
            least < taken, least > STEADY * taken, self._corner <= STEADY * taken
        )
        # A dead zone or a ramp leaves one slope, but moves the two sides apart.
        across = (self.up - self.down)[:, :-1] - self.steps[:, :-1] * (right + left)
        offsets = self._at_edge(across / 2, 3)
        offset = np.abs(offsets[:, 0])
        is_offset = (np.ptp(offsets, axis=-1) < STEADY * offset) & (CLEAR * offset > least * width)
        # On a bump the point stands apart from both sides.
        height = self._at_edge(np.abs(self.up + self.down) / 2 - JUMP * self.sizes)[:, 0]
        is_level = height <= (2 * taken + np.abs(self._at_edge(right - left)[:, 0])) * width
        # A fine detail that the point's own piece has too is not lost to the window.
        apart = np.fmax(*np.abs([self.up, self.down] - self.own))
        is_narrow &= self._at_edge(apart)[:, 0] > STEADY * taken * width
        return np.asarray(is_narrow & is_steady & is_straight & ~is_offset & is_level)

    def _from(self, first: Indices) -> Floats:
        return np.where(np.arange(self.steps.shape[1]) >= first[:, None], self.steps, np.nan)

    @property
    def _chords(self) -> tuple[Floats, Floats]:
        """The slopes between neighbouring steps beyond the edge, to the right and to the left."""
        lengths = np.diff(self._from(self.edge))
        return np.diff(self.up) / lengths, -np.diff(self.down) / lengths

    def _at_edge(self, values: Floats, count: int = 1) -> Floats:
        return np.take_along_axis(values, self.edge[:, None] + np.arange(count), -1)

    def _central(self, steps: Floats, up: Floats, down: Floats) -> StepSequence:
        """A sequence that owes nothing to the value at the point itself."""
        arrays = steps, (up - down) / 2, (down - up) / 2, self.unit * self.sizes
        return StepSequence(*(x[:, ::-1] for x in arrays))


def _first_of_last(flags: Flags) -> Indices:
    """The first step from which on all the flags are set."""
    return np.asarray(np.logical_and.accumulate(flags[:, ::-1], -1)[:, ::-1].argmax(-1))


def _steadily_least(values: Floats) -> Floats:
    """Noise may spoil the short steps, and two in a row are not small by chance."""
    return np.asarray(unbounded(np.maximum(abs(values[:, 1:]), abs(values[:, :-1]))).min(-1))
