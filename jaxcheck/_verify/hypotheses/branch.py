"""That it matters who chooses the branches: the moved point, the float64 run or the user's run."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Branches, flattened
from jaxcheck._jaxpr.precision import FLOAT64
from jaxcheck._numerics.arrays import Flags, PerPoint, finite, norm, peak
from jaxcheck._numerics.budget import DOUBLE_EPSILON, FLOAT16
from jaxcheck._numerics.decide import CLEAR, Rank, is_ok
from jaxcheck._numerics.richardson import STEADY_PIECE
from jaxcheck._verify.hypotheses.hypothesis import Inquiry, Trial
from jaxcheck._verify.measure import differences, formula, gaps, hull, kinks, noise, tie_moves
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import all_alike, at_random
from jaxcheck._verify.measure.finding import Finding, Reason, joined
from jaxcheck._verify.measure.refine import refined
from jaxcheck._verify.problem import Problem, gradient_size, variation

# Ties that rounding makes may excuse this share of a gradient, however they are shared out.
SHARES_RTOL = FLOAT16.native


def blur(inquiry: Inquiry) -> Iterator[Trial]:
    """That the steps crossed kinks, or teeth too fine for any step, and the point's piece is right.

    Kinks explain only a small gap. Teeth explain any, and so leave the leaf in doubt.
    """
    problem, leaf, outcome = inquiry.problem, inquiry.finding.leaf, inquiry.finding.outcome
    path = problem.program.paths[leaf]
    is_open = outcome.is_blurred | (path.has_teeth and not path.has_rule)
    if not (path.can_hold and inquiry.rows(Rank.WRONG, Rank.INCONCLUSIVE, among=is_open).size):
        return
    # Holding would hide a branch that only the point itself takes.
    is_open = is_open & ~kinks.jumps(problem, leaf).any(-1)
    if (rows := inquiry.rows(Rank.WRONG, Rank.INCONCLUSIVE, among=is_open)).size:
        # The gradient does not jump, so what looks like a kink on the held piece is noise.
        piece = problem.take(rows).under(branches=Branches.WIDE)
        held = formula.alone(dataclasses.replace(piece, excuses_kinks=False), leaf)
        is_clear = outcome.is_blurred[rows] & (held.ranks == Rank.PASS)
        # Holding also silences noise, which may leave the wide gradient itself without a digit.
        least = gradient_size(problem, leaf).peak[rows] / CLEAR
        if (is_rough := is_clear & ~held.outcome.is_zero & (outcome.error_bar[rows] > least)).any():
            is_clear &= ~(is_rough & (peak(noise.of_gradient(problem, leaf))[rows] > least))
        # A gap that kinks could make is a fault only if held steps find one too.
        is_unproven = held.outcome.agrees & (held.ranks == Rank.INCONCLUSIVE)
        yield Trial(rows, held, is_clear | (outcome.is_blurred[rows] & is_unproven))
        is_fine = (held.ranks == Rank.PASS) & (inquiry.finding.ranks[rows] == Rank.WRONG)
        if is_fine.any() and (is_fine := is_fine & _has_fine_teeth(problem.take(rows), leaf)).any():
            yield Trial(rows, held.concluding(Rank.INCONCLUSIVE, Reason.FINE_TEETH), is_fine)


def _has_fine_teeth(problem: Problem, leaf: int) -> Flags:
    """Whether f leaves its piece on both sides within the finest detail that steps resolve."""
    grid = at_random(problem, leaf)
    first, held = grid[grid.numbers == 0], problem.under(branches=Branches.WIDE)
    lengths = noise.finest(problem) * first.scales[:, None]
    live, own = (np.array(differences.measure(x, first, lengths)[:2]) for x in (problem, held))
    return np.asarray((np.abs(live - own) > STEADY_PIECE * np.abs(own)).all(0)[:, 0])


def other_branch(inquiry: Inquiry) -> Iterator[Trial]:
    """That rounding sends the user's run down other branches, on which a rule is wrong."""
    problem, leaf = inquiry.problem, inquiry.finding.leaf
    rows = inquiry.rows(Rank.PASS, Rank.NONSMOOTH, among=takes_other_branches(problem, leaf))
    if not rows.size:
        return
    own = problem.under(branches=Branches.NATIVE).take(rows)
    if (together := formula.in_first_pass(own, leaf)) and is_ok(together.ranks).all():
        return
    other, outputs = _on_own_branches(own, leaf), problem.program.paths[leaf].outputs
    other = other.concluding(other.ranks, Reason.OTHER_BRANCH)
    # A tie that rounding made excuses each element alone, but not a move of them all alike.
    if not all(other.ranks == Rank.WRONG):
        alike = formula.decided(own, now := refined(own, all_alike(own, leaf)))
        slopes = now.analytic[0, 0], now.slopes.value[0, 0]
        alike = alike.concluding(alike.ranks, Reason.TIE, along_tie=slopes)
        other = joined(other, np.arange(len(own)), alike, alike.ranks == Rank.WRONG)
    # Two programs may round differently, and the differences must follow the gradient's own run.
    pairs = [(differences.plain_outputs(own)[n], own.wide.outputs[n]) for n in outputs]
    is_wrong = (other.ranks == Rank.WRONG) & _are_equal(pairs, noise.alike(problem))
    if is_wrong.any():
        # Holding flattens a bisection or a table, which would look wrong too. That also happens
        # on the float64 run's branches, so those serve as a control.
        control = problem.take(rows[is_wrong]).under(branches=Branches.WIDE)
        is_wrong[is_wrong] = is_ok(formula.alone(control, leaf).ranks)
    yield Trial(rows, other.concluding(Rank.WRONG, other.reason), is_wrong)
    is_open = (inquiry.finding.ranks[rows] == Rank.PASS) & is_ok(other.ranks)
    if is_open.any() and tie_moves.may_hide_ties(own, leaf):
        unsure = other.concluding(Rank.INCONCLUSIVE, Reason.UNUSUAL_SHARES)
        apart = _from_usual_shares(own, other.comparison)
        yield Trial(rows, unsure.having(excess=apart), is_open & (apart > SHARES_RTOL))


def many_pieces(inquiry: Inquiry) -> Iterator[Trial]:
    """An exact tie may have too many pieces to find. Outside those found, the pattern must fit."""
    problem, leaf, rows = inquiry.problem, inquiry.finding.leaf, inquiry.rows(Rank.NONSMOOTH)
    if not (problem.program.paths[leaf].can_hold and tie_moves.may_hide_ties(problem, leaf)):
        return
    way = hull.from_wide(problem.take(rows)).to_found[:, hull.columns(problem, leaf)]
    if (rows := rows[way.any(-1)]).size:
        own = problem.take(rows).under(branches=Branches.WIDE)
        other = formula.alone(own, leaf)
        unsure = other.concluding(Rank.INCONCLUSIVE, Reason.UNUSUAL_SHARES)
        apart = _from_usual_shares(own, other.comparison)
        yield Trial(rows, unsure.having(excess=apart), apart > SHARES_RTOL)


def _from_usual_shares(problem: Problem, now: Comparison | None) -> PerPoint:
    """How far the gradient is from sharing ties evenly, or giving them to the first or the last.

    Many ties let each element be nearly anything, so only their pattern tells a gross fault.
    """
    assert now is not None
    directions, steps = now.directions[now.directions.starts >= 0], now.slopes.step.ravel()
    allowed, size = now.budget.total - now.budget.model_error, norm(now.slopes.value)
    apart = finite(norm(np.maximum(now.gaps - allowed, 0)) / size)
    for side in (problem.under(ties=x) for x in (1.0, -1.0)):
        if (apart > SHARES_RTOL).any():
            slopes = differences.by_one_step(side, directions, steps).value
            gaps = np.abs(directions.read(side.wide.gradients) - slopes).reshape(allowed.shape)
            apart = np.fmin(apart, norm(np.maximum(gaps - allowed, 0)) / size)
    return apart


def _on_own_branches(problem: Problem, leaf: int) -> Finding:
    """The ties of the user's run excuse only rules that share them out, and do so soundly."""
    finding = formula.alone(problem, leaf)
    now = finding.comparison
    assert now is not None
    is_excused = (now.gaps > now.budget.total - now.budget.model_error).any(-1)
    for rows in np.flatnonzero(is_excused & (finding.ranks != Rank.WRONG))[:, None]:
        point = problem.take(rows)
        if tie_moves.are_left_to_jax(problem, leaf) or tie_moves.reaches_faulty_rule(point, leaf):
            strict = dataclasses.replace(point, excuses_kinks=False)
            finding = joined(finding, rows, formula.alone(strict, leaf))
    return finding


def may_take_other_branches(problem: Problem, leaf: int) -> bool:
    path = problem.program.paths[leaf]
    is_narrow = path.native != FLOAT64 and bool(problem.options.widen)
    # A solver's rounds differ between dtypes as a matter of course.
    return (
        path.can_hold and path.has_rule and problem.doubts_rules and is_narrow and not path.solver
    )


def takes_other_branches(problem: Problem, leaf: int) -> Flags:
    """Whether a hand-written rule on the leaf's way meets other branches than in float64."""
    path = problem.program.paths[leaf]
    if not may_take_other_branches(problem, leaf):
        return np.zeros(len(problem), bool)
    own = gaps.of_branches(problem, problem.variant.frozen)
    # A gradient that vanishes is left with the rounding of the function's other slopes.
    rounding = DOUBLE_EPSILON * variation(problem, path.outputs) / problem.scales[leaf]
    share = noise.alike(problem)
    is_alike = own.gaps[leaf].peak <= share * gradient_size(problem, leaf).peak + rounding
    pairs = ((own.outputs[n], problem.wide.outputs[n]) for n in path.outputs)
    return np.asarray(~(is_alike & _are_equal(pairs, share)))


def _are_equal(pairs: Iterable[tuple[Any, Any]], share: float) -> Flags:
    arrays = (flattened([y - z, z]) for y, z in pairs)
    return np.asarray(np.all([peak(gap) <= share * peak(z) for gap, z in arrays], 0))
