"""Differences at the elements that the pointer suspects."""

import dataclasses
from typing import Any

import numpy as np

from jaxcheck._numerics.arrays import Floats, Indices
from jaxcheck._numerics.budget import DOUBLE_EPSILON, PROOF, ErrorBudget
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.richardson import SAFETY
from jaxcheck._numerics.slopes import Slopes
from jaxcheck._numerics.steps import first_share
from jaxcheck._verify import differences, gaps, model_error, noise, plan, pointer
from jaxcheck._verify.comparison import Comparison
from jaxcheck._verify.directions import Directions, coordinates
from jaxcheck._verify.finding import Finding
from jaxcheck._verify.first_pass import Cleared
from jaxcheck._verify.pointer import Lead
from jaxcheck._verify.problem import Problem, size
from jaxcheck._verify.refine import refined, tolerance

# A single step gives a gap to about this share, unless it would then be longer than this share of
# the coordinate's scale. Should it meet a kink, a step this much shorter may not.
PRECISION, LONGEST, SHORTER = 1e-3, 0.03, 14


def judged(
    problem: Problem, finding: Finding, lead: Lead, cleared: Cleared | None = None
) -> Finding:
    """The finding, with what differences show at the suspects.

    Args:
        cleared: Given if the first pass bore out the rule-free gradient of this leaf.
    """
    finding = dataclasses.replace(finding, lead=lead)
    if not (rows := np.flatnonzero(lead.is_suspect.any(-1))).size:
        return finding
    if len(problem) > 1:
        part = problem.take(rows)
        found = refined(part, coordinates(part, finding.leaf, lead.indices[rows]))
    else:
        places = _distinct(problem, lead)
        directions = coordinates(problem, finding.leaf, lead.indices[0, places])
        quick = cleared and _by_one_step(problem, directions, lead, places, cleared.is_held)
        found = quick or refined(problem, directions)
        finding = dataclasses.replace(finding, elements=found)
    is_open = (found.mismatched & ~found.on_kink).any(-1) & is_ok(finding.ranks[rows])
    finding = finding.ruled(rows[is_open], Rank.INCONCLUSIVE)
    return finding.ruled(rows[found.wrong.any(-1)], Rank.WRONG)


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
    problem: Problem, directions: Directions, lead: Lead, places: Indices, is_held: bool
) -> Comparison | None:
    """A fault that single steps confirm, or None."""
    apart, claimed = lead.gaps[:, places], lead.claimed[:, places]
    slopes = _beside_pointer(problem, directions[0], lead.expected[0, places], apart[0])[None]
    # Several kinks may cancel along one element. A live first pass leaves only tiny ones.
    if problem.program.paths[directions.leaf].has_branches and (
        is_held or plan.keeps_gradients(problem)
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
    problem: Problem, directions: Directions, expected: Floats, sizes: Floats
) -> Slopes:
    """Slopes from one step each, that can show gaps of these sizes.

    A slope's distance from the rule-free gradient joins its error bar. The two share no error, so
    truncation or noise shows there, as it does between the steps of a sequence. A kink at the point
    joins it too, since there both may give the mean of the two sides.
    """

    def measure(rows: Any, lengths: Floats) -> Slopes:
        slopes = differences.by_one_step(problem, directions[rows], lengths[rows])
        slopes.error += np.abs(slopes.value - expected[rows])
        return slopes

    whole = size(problem, problem.program.paths[directions.leaf].outputs)
    wanted = SAFETY * DOUBLE_EPSILON * whole / (PRECISION * sizes)
    shortest = first_share(DOUBLE_EPSILON) * directions.scales
    lengths = np.clip(wanted, shortest, LONGEST * directions.scales)
    slopes = measure(slice(None), lengths)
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
    leaf, path = directions.leaf, problem.program.paths[directions.leaf]
    bound = noise.bound_beside(problem, leaf, gaps.native(problem).gaps[leaf].peak[:, None])
    if path.can_hold and not (PROOF * bound < among).all():
        own = gaps.of_rounding(problem, frozenset()).gaps[leaf].peak[:, None]
        bound = np.minimum(bound, noise.bound_beside(problem, leaf, own))
    if (PROOF * bound < among).any():
        return bound
    return directions.bound(noise.of_gradient(problem, leaf))
