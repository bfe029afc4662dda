"""Measuring the function's slope along lines through the point."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate.program import FLOAT64, Indices
from jaxcheck._inputs.trees import Floats
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics import richardson
from jaxcheck._numerics.arrays import PerPoint, largest
from jaxcheck._numerics.richardson import Flags
from jaxcheck._verify.lines import Lines
from jaxcheck._verify.problem import Site

# Ratios between steps. Not powers of two, which fall into step with periodic functions and with
# rounding. A narrow dtype leaves a short range of useful steps, so they lie closer together.
WIDE_RATIO, NARROW_RATIO = 3.7, 1.9
# Two extrapolations are enough for a verdict. More, over closer steps, give the last digits.
EXTRAPOLATIONS, FINE_EXTRAPOLATIONS = 2, 6
# The usual range of steps, as shares of a coordinate's scale.
LONGEST_STEP, LONGEST_FINE_STEP, SHORTEST_STEP = 0.31, 4.1, 1e-10
# The full range goes down to a few units in the last place, or this far when the coordinate is 0.
SHORTEST_STEP_FROM_ZERO, FEWEST_ULPS = 1e-30, 4
MOST_RUNGS = 160
# Detail finer than the noise is invisible, so no slope is known better than noise over this reach.
REACH = 0.1
# A slope this many times its error bar is clearly measured.
CLEAR = 10
# Long steps that agree to this relative error are a serious rival to the short ones.
RIVAL_SHARPNESS = 1e-2
# Other lines may be this much noisier or more curved than the pilots, and not become suspects.
PILOT_MARGIN = 3
# Steps above this share of the scale are out of reach of noise that is local to the point.
CLEAR_OF_NOISE = 1e-4
LINES_PER_BLOCK = 1024


def coordinates(site: Site, leaf: int, indices: Indices) -> Lines:
    sizes = np.nan_to_num(np.abs(site.point.values[leaf][indices]), nan=0, posinf=0)
    return Lines(leaf, None, indices, indices + 1, np.maximum(sizes, site.scales[leaf]))


def along(site: Site, leaf: int, direction: Floats, scale: float | None = None) -> Lines:
    scales = np.array([site.scales[leaf] if scale is None else scale])
    return Lines(leaf, direction, np.array([0]), np.array([direction.size]), scales)


@dataclasses.dataclass
class Slopes:
    """Measured slopes, one for each line.

    Attributes:
        doubt: A wider error bar, which a gradient must leave before it is called wrong.
        scale: That of the line.
        rival: A slope that long steps agree on, though short ones do not; else NaN.
        variation: The largest change of the function within the line's own scale.
        depth: How hard it was looked at: one step, a ladder, or the full ladder.
        ladder: The ladder that measured it, or None, and `row`, its place there.
    """

    value: Floats
    error: Floats
    doubt: Floats
    scale: Floats
    kink: Flags
    rival: Floats
    rival_error: Floats
    variation: Floats
    depth: Indices
    ladder: NDArray[np.object_]
    row: Indices

    ONE_STEP, LADDER, FULL_LADDER = range(3)

    @classmethod
    def unknown(cls, count: int | tuple[int, ...]) -> "Slopes":
        def filled(value: float) -> Floats:
            return np.full(count, value)

        return cls(
            value=filled(np.nan),
            error=filled(np.inf),
            doubt=filled(0.0),
            scale=filled(np.inf),
            kink=np.zeros(count, bool),
            rival=filled(np.nan),
            rival_error=filled(np.inf),
            variation=filled(0.0),
            depth=np.zeros(count, np.int64),
            ladder=np.full(count, None),
            row=np.zeros(count, np.int64),
        )

    def __getitem__(self, rows: Any) -> "Slopes":
        return Slopes(**{name: array[rows] for name, array in vars(self).items()})

    def __setitem__(self, rows: Any, other: "Slopes") -> None:
        for name, array in vars(self).items():
            array[rows] = getattr(other, name)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A single step that served the pilots well, as a share of a line's scale.

    Attributes:
        error: The error to expect of a central difference with that step.
        gap: The largest gap between the one-sided slopes that curvature explains.
    """

    step: float
    error: float
    gap: float


def by_ladder(
    site: Site, lines: Lines, *, full: bool = False, rungs: slice = slice(None)
) -> Slopes:
    """Measure with some `rungs` of a ladder: the usual one, or one of every step that may help."""
    slopes = Slopes.unknown(len(lines))
    for first in range(0, len(lines), LINES_PER_BLOCK):
        block = slice(first, first + LINES_PER_BLOCK)
        slopes[block] = _climb(site, lines[block], full=full, rungs=rungs)[0]
    return slopes


def by_pilots(site: Site, lines: Lines) -> tuple[Slopes, Recipe]:
    """Measure with a ladder, and learn which single step would have done nearly as well."""
    slopes, ladder, reading = _climb(site, lines, full=False)
    usable = np.isfinite(reading.error) & ~reading.kink
    usable = usable if usable.any() else np.ones_like(usable)
    errors = reading.plain_errors[usable].max(axis=0)
    shares = np.nanmax(ladder.steps / lines.scales[:, None], axis=0)
    # Pilots may be flat or straight where other lines are not, so never take a long step.
    longest = 30 * epsilon(site.program.precision.reference[lines.leaf]) ** (1 / 3)
    rung = int(np.argmin(np.where(shares <= longest, errors, np.inf)))
    gaps = ((ladder.up + ladder.down) / ladder.steps)[usable & ~reading.kink, rung]
    error = PILOT_MARGIN * float(errors[rung])
    if reading.kink.all():  # Nothing was learned about curvature, so every line is a suspect.
        return slopes, Recipe(float(shares[rung]), error, -1.0)
    return slopes, Recipe(float(shares[rung]), error, 100 * largest(gaps) + 4 * error)


def by_one_step(site: Site, lines: Lines, recipe: Recipe) -> Slopes:
    """Measure with two evaluations a line. `kink` then means only that one is suspected."""
    steps = _representable(site, lines, recipe.step * lines.scales[:, None])
    up, down, sizes = (array[:, 0] for array in site.measure(lines, steps))
    steps = steps[:, 0]
    slopes = Slopes.unknown(len(lines))
    slopes.value = (up - down) / (2 * steps)
    rounding = epsilon(site.program.precision.reference[lines.leaf]) * sizes / steps
    slopes.error = np.where(np.isfinite(slopes.value), recipe.error + rounding, np.inf)
    slopes.kink = np.abs(up + down) / steps > recipe.gap
    return slopes


def _climb(
    site: Site, lines: Lines, *, full: bool, rungs: slice = slice(None)
) -> tuple[Slopes, richardson.Ladder, richardson.Reading]:
    unit = epsilon(site.program.precision.reference[lines.leaf])
    steps = _steps(site, lines, full=full)[:, rungs]
    # Whatever a shortcut found, a fault is confirmed on the function as it is.
    up, down, sizes = site.measure(lines, steps, plainly=full)
    # An output that a short step leaves unchanged may only have rounded back to itself.
    size = np.nanmax(np.nan_to_num(sizes), axis=1, keepdims=True)
    changes = np.nan_to_num(np.fmax(np.abs(up), np.abs(down)), posinf=0)
    if not (has_changed := changes.any(axis=1, keepdims=True)).all():
        size = np.where(has_changed, size, site.size[lines.owners][..., None])
    rounding = unit * (size + changes)
    if not (site.fine and unit == epsilon(FLOAT64)):
        # Scaling an input rounds it. That is assumed for a verdict, and left to show itself as
        # noise where the last digits are wanted.
        slope_sizes = np.nan_to_num(np.fmin(np.abs(up), np.abs(down)) / steps)
        rounding += unit * _magnitudes(site, lines)[:, None] * slope_sizes
    ladder = richardson.Ladder(steps, up, down, rounding)
    extrapolations = FINE_EXTRAPOLATIONS if site.fine else EXTRAPOLATIONS
    reading = richardson.read(ladder, extrapolations)
    noise: PerPoint | None = 0.0
    variation = np.max(changes, axis=1, where=steps <= lines.scales[:, None], initial=0.0)
    if full and reading.contested.any():
        # Short steps can vanish in a sum such as x + 1000, and then look perfectly converged.
        noise = site.rounding_noise
        extra = np.where(reading.contested, 0.0 if noise is None else noise[lines.owners], 0.0)[
            :, None
        ]
        ladder = _allow_for(ladder, extra, lines.scales[:, None])
        reading = richardson.read(ladder, extrapolations)

    floor = unit * size[:, 0] / REACH
    error = np.maximum(reading.error, floor / np.maximum(lines.scales, 1))
    has_rival = reading.rival_error < RIVAL_SHARPNESS * np.abs(reading.rival)
    if noise is None:  # A staircase may be rounding that we cannot see into.
        error = np.where(has_rival, error + np.abs(reading.rival - reading.slope), error)
    slopes = Slopes(
        value=reading.slope,
        error=error,
        doubt=np.where(np.abs(reading.slope) > CLEAR * error, 0, floor / lines.scales),
        scale=lines.scales,
        kink=reading.kink,
        rival=np.where(has_rival, reading.rival, np.nan),
        rival_error=reading.rival_error,
        variation=variation,
        depth=np.full(len(lines), Slopes.FULL_LADDER if full else Slopes.LADDER),
        ladder=np.full(len(lines), ladder),
        row=np.arange(len(lines)),
    )
    if not full:  # Leave these to the full ladder.
        slopes.error[reading.one_sided | has_rival] = np.inf
    if site.options.step is not None:
        _use_given_step(site, lines, slopes, site.options.step)
    return slopes, ladder, reading


def _allow_for(ladder: richardson.Ladder, noise: Floats, scales: Floats) -> richardson.Ladder:
    """Add measured noise to a ladder, or drop the short steps if only they suffer from it.

    Noise may grow towards the point, as that of `(exp(x) - 1) / x` does towards 0. It then dwarfs
    what the long steps show, which agree with each other far better than it would allow.
    """
    is_long = ladder.steps >= CLEAR_OF_NOISE * scales
    distant = dataclasses.replace(ladder, steps=np.where(is_long, ladder.steps, np.nan))
    reading = richardson.read(distant)
    is_clean = reading.error < RIVAL_SHARPNESS * np.abs(reading.slope)
    is_local = (is_clean & ~reading.kink & ~reading.contested)[:, None] & (
        noise > reading.error[:, None] * scales
    )
    return dataclasses.replace(
        ladder,
        steps=np.where(is_local, distant.steps, ladder.steps),
        rounding=ladder.rounding + np.where(is_local, 0, noise),
    )


def _use_given_step(site: Site, lines: Lines, slopes: Slopes, step: float) -> None:
    """Report the classic difference. Its distance from the ladder's slope joins the error bar."""
    steps = _representable(site, lines, step * np.maximum(1, _magnitudes(site, lines))[:, None])
    up, down, _ = site.measure(lines, steps)
    value = ((up - down) / (2 * steps))[:, 0]
    slopes.error = np.nan_to_num(
        slopes.error + np.abs(value - slopes.value), nan=np.inf, posinf=np.inf
    )
    slopes.value = value


def _magnitudes(site: Site, lines: Lines) -> Floats:
    """The size of the coordinate that each line moves, or a typical one."""
    if lines.direction is not None:
        return lines.scales
    values: Floats = site.point.values[lines.leaf][*lines.owners, lines.starts]
    return np.nan_to_num(np.abs(values), nan=0, posinf=0)


def _steps(site: Site, lines: Lines, *, full: bool) -> Floats:
    dtype = site.program.precision.reference[lines.leaf]
    ratio = WIDE_RATIO if dtype == FLOAT64 and not site.fine else NARROW_RATIO
    if site.is_costly and ratio == WIDE_RATIO:
        ratio **= 2
    share = LONGEST_FINE_STEP if site.fine else LONGEST_STEP
    longest, resolution = share * lines.scales, FEWEST_ULPS * epsilon(dtype)
    shortest = max(SHORTEST_STEP, min(resolution, epsilon(dtype) ** 0.5 / 8)) * lines.scales
    if full:
        # Neither |x| nor 1 is always the scale: compare log(x) and exp(x + 0.3) at 1e-30.
        longest = share * np.maximum(lines.scales, 1)
        sizes = _magnitudes(site, lines)
        from_zero = SHORTEST_STEP_FROM_ZERO * lines.scales
        shortest = np.minimum(shortest, np.where(sizes > 0, resolution * sizes, from_zero))
    spans = np.log(longest) - np.log(np.maximum(shortest, np.finfo(float).tiny / epsilon(dtype)))
    ratios = np.maximum(ratio, np.exp(spans / MOST_RUNGS))[:, None]
    counts = np.maximum(spans[:, None] // np.log(ratios), 1) + 1
    rungs = np.arange(int(counts.max()))
    steps = np.exp(np.log(longest)[:, None] - rungs * np.log(ratios))
    return _representable(site, lines, np.where(rungs < counts, steps, np.nan))


def _representable(site: Site, lines: Lines, steps: Floats) -> Floats:
    """The steps that will really be taken, once `x + step` has been rounded."""
    if lines.direction is not None:
        return steps
    sizes = _magnitudes(site, lines)[:, None]
    dtype = site.program.precision.reference[lines.leaf]
    taken: Floats = (sizes + steps).astype(dtype).astype(float) - sizes.astype(dtype).astype(float)
    taken[:, 1:][taken[:, 1:] >= taken[:, :-1]] = np.nan
    return np.where(np.isfinite(taken) & (taken > 0), taken, np.nan)
