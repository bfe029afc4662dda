"""The entry point `hunt`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from jaxcheck._arguments import Arguments
from jaxcheck._check import prepare
from jaxcheck._draws import Purpose
from jaxcheck._harness import entry_point
from jaxcheck._jaxpr import replay
from jaxcheck._options import OptionKeywords, Options, parse_options
from jaxcheck._ranks import Rank
from jaxcheck._report import rank
from jaxcheck._session import environment
from jaxcheck._sweep_report import Sweep
from jaxcheck._sweeping import candidates, simplify, snippet
from jaxcheck._sweeping.points import Points
from jaxcheck._sweeping.screen import Outcomes
from jaxcheck._sweeping.sweeper import Sweeper
from jaxcheck._sweeping.triage import Triage

# By default a hunt tries this many points, or as many as take about this long or this much memory.
MOST_POINTS, FEWEST_POINTS, HUNT_SECONDS, MOST_COORDINATES = 512, 16, 30.0, 2**27
# Extreme inputs often keep a loop from ending. This limit holds if the example is within it.
FEW_ITERATIONS = 2**12
# The screen and a full check can differ on a borderline point, so this many are tried.
MOST_CONFIRMATIONS = 8


@entry_point
def hunt(f: Callable[..., Any], /, *args: Any, **options: Unpack[OptionKeywords]) -> Sweep:
    """Look for a point at which the gradient of `f` fails, and make it as plain as possible.

    It tries zeros, ones, ties, repeated eigenvalues, extreme magnitudes and random draws in the
    checked leaves, and skips the points at which `f` itself is not finite.

    Args:
        f: The function.
        *args: One ordinary call of it.
        **options: The fields of `Options`. `points` is the budget: by default 512, or fewer for a
            large model.

    Returns:
        A `Sweep` of the points judged. If it is false, `worst_args` fails, and printing the sweep
        gives code that repeats the failure.

    Example:
        >>> import jax.numpy as jnp, jaxcheck
        >>> found = jaxcheck.hunt(lambda x: jnp.linalg.norm(x) ** 2, jnp.array([0.3, -1.2]))
        >>> print(found.worst.verdict, *found.worst_args)
        nonfinite [0. 0.]
    """
    parsed = parse_options(options)
    with environment(parsed), contextlib.ExitStack() as limits:
        for iterations in (FEW_ITERATIONS, replay.MOST_ITERATIONS):
            limits.enter_context(replay.giving_up_after(iterations))
            compositions, example = prepare(f, args, parsed, MOST_POINTS)
            site = compositions.site(example)
            if all(np.isfinite(x).all() for x in (*site.wide.outputs, *site.wide.gradients)):
                break
        coordinates = sum(x.size for x in site.point.values)
        seconds = sum(site.evaluations) * site.program.seconds
        affordable = int(min(HUNT_SECONDS / max(seconds, 1e-9), MOST_COORDINATES / coordinates))
        budget = min(max(affordable, FEWEST_POINTS), MOST_POINTS)
        hunter = _Hunter(Sweeper(f, compositions, parsed), Triage(site), example, parsed)
        return hunter.run(f, parsed.points if "points" in options else budget)


@dataclasses.dataclass
class _Hunter:
    sweeper: Sweeper
    triage: Triage
    example: Arguments
    options: Options

    def run(self, f: Callable[..., Any], budget: int) -> Sweep:
        rng = np.random.default_rng([self.options.seed, Purpose.POINTS])
        leaves, given = self.example.leaves, self.example.point().values
        tried = list(candidates.candidates(leaves, given, budget, rng))
        points, outcomes = self._judge(tried)
        is_kept, notes = self.triage.sort_out(points, outcomes)
        is_kept[0] = True  # The user's own point counts, whatever its verdict.
        points, outcomes = points[is_kept], outcomes[is_kept]
        sweep = self.sweeper.result(points, outcomes)
        ranks = outcomes.ranks.min(1)
        failing = np.flatnonzero(ranks < Rank.INCONCLUSIVE)
        for row in failing[np.argsort(ranks[failing], kind="stable")][:MOST_CONFIRMATIONS]:
            if rank(sweep[row].verdict) < Rank.INCONCLUSIVE:
                sweep = self._with_plainest(f, points, outcomes, int(row))
                break
        return dataclasses.replace(sweep, notes=(*notes, *sweep.notes))

    def _judge(self, tried: Sequence[simplify.Values]) -> tuple[Points, Outcomes]:
        points = Points.around(self.example, list(map(np.stack, zip(*tried, strict=True))))
        return points, self.sweeper.outcomes(points, made_up=True)

    def _with_plainest(
        self, f: Callable[..., Any], points: Points, outcomes: Outcomes, row: int
    ) -> Sweep:
        """The sweep, with a failing point replaced by a plainer one that fails in the same way."""
        wanted = outcomes.ranks[row].min()

        def still_fail(tried: list[simplify.Values]) -> Any:
            others, found = self._judge(tried)
            return self.triage.sort_out(others, found)[0] & (found.ranks.min(1) == wanted)

        start, given = [x[row] for x in points.values], self.example.point().values
        plainest = simplify.simplified(self.example.leaves, start, given, still_fail)
        sweep = None
        if plainest is not start:
            tried = [*map(list, zip(*points.values, strict=True)), plainest]
            extended = outcomes[[*range(len(points)), row]]
            extended[-1:] = self._judge([plainest])[1]
            more = Points.around(self.example, list(map(np.stack, zip(*tried, strict=True))))
            sweep = self.sweeper.result(more, extended, len(points))
        if sweep is not None and rank(sweep.worst.verdict) == wanted:
            points, row = more, len(points)
        else:
            sweep = self.sweeper.result(points, outcomes, row)
        return dataclasses.replace(sweep, _snippet=snippet.for_test(f, points, row, self.options))
