"""Moving a point to where a function of it changes sign, from values alone.

The function may have loops, jumps and rounding, so nothing is asked of it but values.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxcheck._numerics.arrays import Floats, finite

MOST_APPROACHES, MOST_NARROWINGS, SECTIONS = 20, 24, 14
# Steps that are tried together: multiples of Newton's, and multiples of the input's own size.
OF_NEWTON = 0.25, 0.5, 1.0, 1.25, 2.0, 4.0, 16.0, 256.0
OF_SIZE = 0.03, 0.3, 1.0, 3.0, 10.0, 100.0, 1e4
# A move of one coordinate gives a plainer point, and is tried first if it is this effective.
PLAIN_SHARE = 0.1
LEAST_PROGRESS = 0.99

OfPoints = Callable[[Floats], Floats]


@dataclasses.dataclass(frozen=True)
class Crossing:
    """A point at which the sign changes, and a direction through it."""

    point: Floats
    direction: Floats

    def beside(self, share: float) -> Floats:
        """A point on each side, away by this share of the coordinates that move."""
        along = self.direction / np.abs(self.direction).max()
        size = np.linalg.norm(self.point * along) / np.linalg.norm(along**2)
        step = share * (size or np.abs(self.direction).max())
        return np.asarray(self.point + np.outer([step, -step], along))


@dataclasses.dataclass(frozen=True)
class Search:
    """A search for the crossings of one function.

    Attributes:
        margins: The function's value at each row of an array of points.
        rounded: Takes points to the nearest that can be held.
        basis: The directions in which slopes are taken, each of about the input's size.
        step: The share of a direction over which its slope is taken.
    """

    margins: OfPoints
    rounded: OfPoints
    basis: Floats
    step: float

    def from_point(self, point: Floats, slopes: Floats | None = None) -> Crossing | None:
        """Newton's method, with a search along each of its directions."""
        margin = self.margins(point[None])[0]
        for _ in range(MOST_APPROACHES):
            slopes = self._slopes(point) if slopes is None else slopes
            if np.isnan(margin) or not slopes.any():
                return None
            best, least = None, LEAST_PROGRESS * abs(margin)
            for direction, slope in self._directions(slopes):
                if margin == 0:
                    return Crossing(point, direction)
                newton = -margin / slope
                steps = np.sort([*(abs(newton) * np.array(OF_NEWTON)), *OF_SIZE])
                points = self.rounded(point + np.outer(np.sign(newton) * steps, direction))
                margins = self.margins(points)
                if (crossed := np.flatnonzero(margins * np.sign(margin) <= 0)).size:
                    before = np.flatnonzero(margins[: crossed[0]] * margin > 0)
                    near = points[before[-1]] if before.size else point
                    return self.between(near, points[crossed[0]])
                sizes = np.nan_to_num(np.abs(margins), nan=np.inf)
                if sizes.min() < least:
                    best, least = points[np.argmin(sizes)], sizes.min()
            if best is None:
                return None
            point, margin, slopes = best, np.copysign(least, margin), None
        return None

    def between(self, near: Floats, far: Floats) -> Crossing:
        return between(self.margins, self.rounded, near, far)

    def around(self, point: Floats) -> Floats:
        """The points at which slopes are measured: up each direction, and then down each."""
        return self.rounded(point + self.step * np.vstack([self.basis, -self.basis]))

    def slopes_from(self, margins: Floats) -> Floats:
        up, down = np.split(margins, 2)
        return finite((up - down) / (2 * self.step))

    def _slopes(self, point: Floats) -> Floats:
        return self.slopes_from(self.margins(self.around(point)))

    def _directions(self, slopes: Floats) -> list[tuple[Floats, float]]:
        weights = slopes / np.abs(slopes).max()
        steepest = weights @ self.basis, float(weights @ slopes)
        plain = np.abs(weights) * (np.count_nonzero(self.basis, axis=1) == 1)
        n = int(np.argmax(plain))
        # Steepest by plain distance too, which leads straight to the middle of a ball.
        straight = np.linalg.lstsq(self.basis @ self.basis.T, weights)[0]
        straight /= np.abs(straight).max() or 1
        found = [(self.basis[n], slopes[n])] * bool(plain[n] >= PLAIN_SHARE)
        found += [steepest, (straight @ self.basis, float(straight @ slopes))]
        return [(direction, slope) for direction, slope in found if slope]


def between(margins_at: OfPoints, rounded: OfPoints, near: Floats, far: Floats) -> Crossing:
    """Narrow down a segment whose ends have margins of different signs."""
    direction, (first, last) = far - near, margins_at(np.stack([near, far]))
    for _ in range(MOST_NARROWINGS):
        if last == 0:
            break
        secant = np.nan_to_num(first / (first - last), nan=0.5)
        shares = np.sort([*np.linspace(0, 1, SECTIONS + 1)[1:-1], secant])
        points = near + np.outer(shares, far - near)
        # Rounding would let the secant come ever closer to zero, and never reach it.
        at_zero = np.where(near * far < 0, 0, near + secant * (far - near))
        points = rounded(np.vstack([points, at_zero]))
        margins = margins_at(points)
        if (exact := np.flatnonzero(margins == 0)).size:
            return Crossing(points[exact[-1]], direction)
        points, margins = np.vstack([near, points[:-1], far]), np.r_[first, margins[:-1], last]
        after = int(np.argmax(np.sign(margins) == -np.sign(first)))
        before = np.flatnonzero(np.sign(margins[:after]) == np.sign(first))[-1]
        if (points[before] == near).all() and (points[after] == far).all():
            break
        near, far, first, last = points[before], points[after], margins[before], margins[after]
    return Crossing(far, direction)
