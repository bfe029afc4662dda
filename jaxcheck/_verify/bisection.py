"""From a mismatch along a direction to the coordinates that cause it."""

import numpy as np

from jaxcheck._evaluate.program import Indices
from jaxcheck._verify import differences
from jaxcheck._verify.differences import Recipe
from jaxcheck._verify.lines import Lines
from jaxcheck._verify.problem import Site

# Each round splits the few most suspect ranges into this many parts.
PARTS, RANGES_KEPT = 4, 2
COORDINATES_KEPT = 4
# A range with less than this share of the largest gap is not followed.
NEGLIGIBLE = 1e-3


def suspects(site: Site, line: Lines, recipe: Recipe) -> Indices:
    """The coordinates that account for most of the gap between the gradient and the slope."""
    assert line.direction is not None
    terms = site.wide.gradients[line.leaf] * line.direction
    ranges = [(0, terms.size)]
    while True:
        edges = [
            np.unique(np.linspace(start, stop, PARTS + 1).astype(int)) for start, stop in ranges
        ]
        starts = np.concatenate([edge[:-1] for edge in edges])
        stops = np.concatenate([edge[1:] for edge in edges])
        parts = Lines(line.leaf, line.direction, starts, stops, np.repeat(line.scales, len(starts)))
        analytic = np.array(
            [terms[start:stop].sum() for start, stop in zip(starts, stops, strict=True)]
        )
        gaps = np.nan_to_num(np.abs(analytic - differences.by_one_step(site, parts, recipe).value))
        order = np.argsort(-gaps, kind="stable")
        order = order[gaps[order] >= NEGLIGIBLE * gaps.max()][: 1 if site.is_costly else None]
        if (stops - starts == 1).all():
            found: Indices = np.sort(starts[order[:COORDINATES_KEPT]])
            return found
        ranges = [(starts[row], stops[row]) for row in order[:RANGES_KEPT]]
