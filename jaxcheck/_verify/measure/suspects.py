"""Differences at the elements that the pointer suspects."""

import dataclasses
from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Floats, Indices
from jaxcheck._numerics.budget import PROOF, ErrorBudget
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.richardson import SAFETY
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._numerics.steps import first_share
from jaxcheck._verify import plan
from jaxcheck._verify.measure import differences, gaps, model_error, noise, pointer
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import Directions, coordinates
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.measure.first_pass import Cleared
from jaxcheck._verify.measure.pointer import Lead
from jaxcheck._verify.measure.refine import refined, tolerance
from jaxcheck._verify.problem import Problem, size

# A single step gives a gap to about this share, unless it would then be longer than this share of
# the coordinate's scale. Should it meet a kink, a step this much shorter may not.
PRECISION, LONGEST, SHORTER = 1e-3, 0.03, 14


def judged(problem: Problem, finding: Finding, cleared: Cleared | None = None) -> Finding:
    """The finding for a leaf that was checked along directions, with that of its suspects.

    Args:
        cleared: Given if the first pass bore out the rule-free gradient of this leaf.
    """
    leaf, lead = finding.leaf, pointer.leads(problem).get(finding.leaf)
    if lead is None:
        rows, indices = _unconfirmed(problem, finding)
    else:
        rows, indices = np.flatnonzero(lead.is_suspect.any(-1)), lead.indices
    if not rows.size:
        return dataclasses.replace(finding, lead=lead)
    is_narrow = bool(lead) and problem.program.in_float32
    if lead and len(problem) == 1:
        places = _distinct(problem, lead)
        directions = coordinates(problem, leaf, indices[0, places])
        quick = cleared and _by_one_step(problem, directions, lead, places, cleared)
        # In float32, a longer sequence of steps would resolve one element no better.
        if is_narrow and problem.points.reading and not quick:
            if finding.ranks[0] == Rank.WRONG:
                return dataclasses.replace(finding, lead=lead)
            return finding.concluding(Rank.INCONCLUSIVE, Reason.UNCONFIRMED, lead=lead)
        found = quick or refined(problem, directions)
    else:
        places = np.arange(indices.shape[1])
        found = refined(part := problem.take(rows), coordinates(part, leaf, indices[rows]))
    is_open, is_wrong = np.zeros((2, len(problem)), bool)
    is_open[rows], is_wrong[rows] = (found.mismatched & ~found.on_kink).any(-1), found.wrong.any(-1)
    is_unconfirmed, reason = np.zeros(len(problem), bool), finding.reason
    if lead and is_narrow:  # The differences must tell the two gradients apart.
        at = np.ix_(rows, places)
        is_hidden = lead.is_suspect[at] & (lead.gaps[at] <= 2 * found.budget.total) & ~found.on_kink
        is_unconfirmed[rows] = is_hidden.any(-1)
        is_unconfirmed &= is_ok(finding.ranks) & ~is_wrong
        reason = Reason.UNCONFIRMED if is_unconfirmed.all() else reason
    is_unsure = (is_open & is_ok(finding.ranks)) | is_unconfirmed
    ranks = np.select(
        [is_wrong, is_unsure], [int(Rank.WRONG), int(Rank.INCONCLUSIVE)], finding.ranks
    )
    is_whole = finding.comparison is not None and finding.comparison.by_coordinate
    is_news = len(problem) == 1 and (is_wrong if is_whole else is_open | bool(lead)).any()
    finding = finding.concluding(
        ranks, reason, lead=lead, elements=found if is_news else finding.elements
    )
    return finding.having(is_blurred=finding.outcome.is_blurred & ~is_open & ~is_unconfirmed)


def _unconfirmed(problem: Problem, finding: Finding) -> tuple[Indices, Indices]:
    """Where nothing can point: the ends of the leaf and of its zeros, which a kernel may skip."""
    path, is_large = (
        problem.program.paths[finding.leaf],
        plan.methods_of(problem)[finding.leaf] == "directions",
    )
    rows = np.flatnonzero(is_ok(finding.ranks) & (is_large and path.has_rule and path.is_opaque))
    if not rows.size:
        return rows, rows
    is_zero = problem.wide.gradients[finding.leaf] == 0
    first, last = is_zero.argmax(-1), is_zero.shape[1] - 1 - is_zero[:, ::-1].argmax(-1)
    return rows, np.unique([0 * first, first, last, 0 * last + is_zero.shape[1] - 1], axis=0).T


def _distinct(problem: Problem, lead: Lead) -> Indices:
    """At one point, the places in the lead of the suspects that are worth their steps."""
    places = np.sort(np.unique(lead.indices[0], return_index=True)[1])
    is_complete = lead.number[0] == len(places)
    places = places[lead.is_suspect[0, places]]
    # Where an element's gap is far beyond every excuse, one will do.
    is_gross = lead.gaps[0, places[0]] > CLEAR * lead.model_error[0, places[0]]
    is_gross &= problem.options.rtol is None and problem.options.atol is None
    is_enough = plan.is_costly(problem.program) and is_gross and not is_complete
    return np.asarray(places[:1] if is_enough else places)


def _by_one_step(
    problem: Problem, directions: Directions, lead: Lead, places: Indices, cleared: Cleared
) -> Comparison | None:
    """A fault that single steps confirm, or None."""
    apart, claimed = lead.gaps[:, places], lead.claimed[:, places]
    # A kink as large as these gaps would have shown in the first pass, so one side will do.
    is_smooth = not cleared.is_held and (apart > CLEAR * cleared.resolution * lead.size.peak).all()
    is_quick = is_smooth and plan.is_costly(problem.program) and not problem.program.in_float32
    signs, expected = (1,) if is_quick else (1, -1), lead.expected[0, places]
    slopes = _beside_pointer(problem, directions[0], expected, apart[0], signs)[None]
    # Kinks may cancel along one element, but a first pass without holding rules out large ones.
    if (
        problem.program.paths[directions.leaf].has_branches
        and not problem.program.in_float32
        and (cleared.is_held or plan.keeps_gradients(problem))
    ):
        slopes.error += noise.ONE_RUN_MARGIN * pointer.jumps(problem)[directions.leaf][:, places]
    if not (is_clear := np.abs(claimed - slopes.value) > CLEAR * slopes.error).any():
        return None
    budget = ErrorBudget.of(
        PROOF * slopes.error,
        gradient_noise=_gradient_noise(problem, directions, apart),
        model_error=lead.model_error[:, places] + model_error.assumed(problem, directions),
        tolerance=tolerance(problem, directions, slopes.value),
        is_measured=is_clear,
    )
    now = Comparison(directions, claimed, slopes, budget)
    return now if now.wrong.any() else None


def _beside_pointer(
    problem: Problem,
    directions: Directions,
    expected: Floats,
    sizes: Floats,
    signs: tuple[int, ...],
) -> Slopes:
    """Slopes from one step each, that can show gaps of these sizes.

    A slope's distance from the rule-free gradient joins its error bar. The two share no error, so
    truncation or noise shows there, as it does between the steps of a sequence. A kink at the point
    joins it too, since there both may give the mean of the two sides.
    """

    def measure(rows: Any, lengths: Floats, signs: tuple[int, ...] = (1, -1)) -> Slopes:
        slopes = differences.by_one_step(problem, directions[rows], lengths[rows], signs)
        slopes.error += np.abs(slopes.value - expected[rows])
        return slopes

    whole = size(problem, problem.program.paths[directions.leaf].outputs)
    unit = differences.unit_of(problem, directions.leaf)
    wanted = SAFETY * unit * whole / (PRECISION * sizes)
    shortest = first_share(unit) * directions.scales
    lengths = np.clip(wanted, shortest, LONGEST * directions.scales)
    slopes = measure(slice(None), lengths, signs)
    if (rows := np.flatnonzero(~(slopes.error + slopes.kink < CLEAR * PRECISION * sizes))).size:
        longer, shorter = slopes[rows], measure(rows, lengths / SHORTER)
        is_better = ~(longer.error <= shorter.error)
        slopes[rows[is_better]] = shorter[is_better]
        # Curvature parts the two sides in proportion to the step, and a kink whatever the step.
        steady = np.abs(SHORTER * shorter.kink - longer.kink) / (SHORTER - 1)
        slopes.kink[rows] = np.minimum(steady, shorter.kink)
    slopes.error += slopes.kink
    slopes.kink[...] = 0
    return slopes


def _gradient_noise(problem: Problem, directions: Directions, among: Floats) -> Floats:
    """A bound if that is well below these gaps, and otherwise the measurement."""
    leaf = directions.leaf
    # In float32 the noise is already a part of the lead's model error.
    if problem.program.in_float32:
        return np.zeros_like(among)
    bound = noise.bound_beside(problem, leaf, gaps.native(problem).gaps[leaf].peak[:, None])
    if not (PROOF * bound < among).all():
        own = gaps.of_rounding(problem).gaps[leaf]
        most = np.where(own.is_finite, noise.ONE_RUN_MARGIN * own.peak, np.inf)
        bound = np.minimum(bound, most[:, None])
    if (PROOF * bound < among).any():
        return bound
    return directions.bound(noise.of_gradient(problem, leaf))
