"""The verdicts of a whole stack of points, by the same rules as those of a single one."""

import dataclasses
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Arrays, Indices
from jaxcheck._evaluate.vmapped import Stack
from jaxcheck._inputs.trees import Floats
from jaxcheck._jaxpr.structure import float_info
from jaxcheck._numerics.arrays import peak, relative_errors
from jaxcheck._numerics.richardson import Flags
from jaxcheck._verify import directions, formula, freeze, native, run, weighing
from jaxcheck._verify import first_pass as surveying
from jaxcheck._verify.comparison import Survey
from jaxcheck._verify.ranks import Rank, is_ok

# Activations saturate within this range. Beyond it, an input is large.
ORDINARY_SIZE = 10


@dataclasses.dataclass
class Outcomes:
    """What was found at each point. Each array has a row for each.

    Attributes:
        ranks: Of the verdicts, with a column for each leaf.
        gaps: The largest absolute error of each leaf, times the `reach` of its element.
        errors: The largest relative error of each leaf.
        overflows: Whether the true gradient of each leaf is too large for its dtype.
        is_defined: Whether the function's value is finite.
        is_unusual: Whether the compiler may be to blame, which only a plain run can tell.
    """

    ranks: Indices
    gaps: Floats
    errors: Floats
    overflows: Flags
    is_defined: Flags
    is_unusual: Flags

    @classmethod
    def unsettled(cls, points: int, leaves: int) -> "Outcomes":
        return cls(
            ranks=np.full((points, leaves), Rank.UNSETTLED),
            gaps=np.full((points, leaves), np.nan),
            errors=np.full((points, leaves), np.nan),
            overflows=np.zeros((points, leaves), bool),
            is_defined=np.ones(points, bool),
            is_unusual=np.zeros(points, bool),
        )

    def __getitem__(self, rows: Any) -> "Outcomes":
        return Outcomes(**{name: array[rows] for name, array in vars(self).items()})

    def __setitem__(self, rows: Any, other: "Outcomes") -> None:
        for name, array in vars(self).items():
            array[rows] = getattr(other, name)


@dataclasses.dataclass
class Judgement:
    """A `Finding` for one leaf at each point."""

    ranks: Indices
    is_zero: Flags
    survey: Survey

    def adopt(self, rows: Indices, other: "Judgement", among: Flags) -> None:
        """Take the judgement of some of `rows`, which `other` has in that order."""
        rows = rows[among]
        self.ranks[rows], self.is_zero[rows] = other.ranks[among], other.is_zero[among]
        for name in ("analytic", "slopes", "tolerance", "slack"):
            getattr(self.survey, name)[rows] = getattr(other.survey, name)[among]


def reach(values: Any) -> Floats:
    """How far each element may be expected to move, so that small slopes at large ones count."""
    return np.asarray(np.fmax(np.abs(values) / ORDINARY_SIZE, 1.0))


def screen(stack: Stack) -> Outcomes:
    outcomes = Outcomes.unsettled(stack.point.shape[0], len(stack.program.leaves))
    outcomes.is_defined = _is_finite(stack, stack.native.outputs)
    outcomes.ranks[~outcomes.is_defined] = Rank.NONFINITE
    if outcomes.is_defined.all():
        return _screen_defined(stack)
    if (rows := np.flatnonzero(outcomes.is_defined)).size:
        outcomes[rows] = _screen_defined(stack.take(rows))
    return outcomes


def _screen_defined(stack: Stack) -> Outcomes:
    leaves = range(len(stack.program.leaves))
    outcomes = Outcomes.unsettled(stack.point.shape[0], len(leaves))
    second = stack.reweighted(run.SECOND_WEIGHT)
    surveys, plain_outputs = surveying.first_steps(stack, leaves)
    for leaf, survey in enumerate(surveys):
        is_finite = np.isfinite(stack.native.gradients[leaf]).all(1)
        survey.analytic[~is_finite] = np.nan
        if not is_finite.all():
            outcomes.overflows[:, leaf] = _overflows(stack, survey)
        found = _judge_leaf(stack, second, survey)
        is_ruined = _is_ruined(stack, found)
        outcomes.is_unusual |= is_ruined
        ranks = np.where(is_ruined, Rank.IMPRECISE, found.ranks)
        outcomes.ranks[:, leaf] = np.where(is_finite, ranks, Rank.NONFINITE)
        outcomes.gaps[:, leaf], outcomes.errors[:, leaf] = _errors(stack, found.survey, is_ruined)

    is_changed = run.differences(stack, stack.wide.outputs, plain_outputs).any(0)
    outcomes.ranks[is_changed] = np.minimum(outcomes.ranks[is_changed], Rank.WRONG)
    is_erratic = run.differences(stack, second.wide.outputs, stack.wide.outputs).any(0)
    outcomes.ranks[is_erratic] = Rank.INCONCLUSIVE
    outcomes.is_unusual |= is_changed | is_erratic
    return outcomes


def _judge_leaf(stack: Stack, second: Stack, survey: Survey) -> Judgement:
    leaf, cotangent = survey.leaf, stack.options.cotangent
    found = _with_freezing(stack, leaf, survey)
    if isinstance(cotangent, str) and cotangent == "random":
        is_open = (found.ranks > Rank.WRONG) & ~np.isnan(survey.analytic).any(1)
        if (rows := np.flatnonzero(is_open & ~run.is_linear(stack, second, leaf))).size:
            other = _with_freezing(second.take(rows), leaf)
            found.adopt(rows, other, other.ranks <= Rank.WRONG)
    return found


def _with_freezing(stack: Stack, leaf: int, survey: Survey | None = None) -> Judgement:
    choices = freeze.choices_for(stack.program.single, leaf)
    is_meant = stack.options.stop_gradient == "freeze"
    if is_meant and choices:
        found = _formula(stack.under(stack.program.frozen(choices[0])), leaf)
        choices = [*choices[1:], frozenset()]
    else:
        found = _formula(stack, leaf, survey)
    for places in choices:
        is_open = found.ranks == Rank.WRONG
        rows = np.flatnonzero(is_open | (is_meant & (found.ranks == Rank.INCONCLUSIVE)))
        if not rows.size:
            break
        part = stack.take(rows)
        other = _formula(part.under(stack.program.frozen(places)) if places else part, leaf)
        if is_meant:
            found.adopt(rows, other, is_ok(other.ranks))
        else:
            found.ranks[rows[is_ok(other.ranks)]] = Rank.STOPPED
        found.ranks[rows[other.ranks == Rank.UNSETTLED]] = Rank.UNSETTLED
    return found


def _formula(stack: Stack, leaf: int, survey: Survey | None = None) -> Judgement:
    """Is the wide gradient of this leaf the derivative of the function?"""
    found = _here(stack, leaf, survey, excuse_kinks=True)
    if (is_wrong := found.ranks == Rank.WRONG).any() and found.survey.by_coordinate:
        # Among equal coordinates, slopes may fail to add up with no kink in any one of them.
        values = stack.point.values[leaf]
        worst = np.argmax(np.where(found.survey.wrong, found.survey.gaps, -1), axis=1)
        ties = np.sum(values == np.take_along_axis(values, worst[:, None], 1), axis=1)
        found.ranks[is_wrong & (ties > 1) & (ties <= formula.MOST_TIES)] = Rank.UNSETTLED
    if (rows := np.flatnonzero(found.ranks == Rank.NONSMOOTH)).size:
        _look_beside(stack.take(rows), rows, found)
    return found


def _look_beside(stack: Stack, rows: Indices, found: Judgement) -> None:
    """A point on a kink is accepted only if two beside it pass, or one at the domain's edge."""
    seen = np.zeros(len(rows), int)
    for beside in formula.sites_around(stack):
        if (seen >= 2).all():
            break
        is_defined = _is_finite(beside, [*beside.wide.outputs, *beside.wide.gradients])
        if (wanted := np.flatnonzero(is_defined & (seen < 2))).size:
            other = _here(beside.take(wanted), found.survey.leaf, None, excuse_kinks=False)
            found.adopt(rows[wanted], other, other.ranks < found.ranks[rows[wanted]])
            seen[wanted] += 1
    found.ranks[rows[seen == 0]] = Rank.INCONCLUSIVE


def _here(stack: Stack, leaf: int, survey: Survey | None, *, excuse_kinks: bool) -> Judgement:
    survey = survey or surveying.first_steps(stack, [leaf])[0][0]
    surveying.pursue(stack, survey)
    ranks, is_zero = weighing.weigh(stack, survey, excuse_kinks=excuse_kinks)
    if not survey.by_coordinate:  # Bisection, and other directions, are for one point at a time.
        has_gap = directions.real_gaps(stack, survey).any(1) & (ranks != Rank.WRONG)
        ranks[has_gap | (ranks == Rank.INCONCLUSIVE)] = Rank.UNSETTLED
    ranks[~np.isfinite(survey.analytic).all(1)] = Rank.INCONCLUSIVE
    return Judgement(ranks, np.array(is_zero), survey)


def _is_ruined(stack: Stack, found: Judgement) -> Flags:
    facts = found.survey, is_ok(found.ranks), found.is_zero
    shares = native.native_ruin(stack, *facts) + native.formula_ruin(stack, *facts)
    is_judged = (found.ranks >= Rank.INCONCLUSIVE) & np.isfinite(found.survey.analytic).all(1)
    is_ruined: Flags = is_judged & (shares > 0)
    return is_ruined


def _overflows(stack: Stack, survey: Survey) -> Flags:
    most = float(float_info(stack.program.leaves[survey.leaf].dtype).max)
    steepest = peak(stack.wide.gradients[survey.leaf])
    # In float64 nothing is wider, and only the differences can show that a slope is that large.
    is_beyond = np.isinf(survey.slopes.value) | (np.abs(survey.slopes.value) > most)
    overflows: Flags = (steepest > most) | is_beyond.any(1)
    return overflows


def _errors(stack: Stack, survey: Survey, is_ruined: Flags) -> tuple[Floats, Floats]:
    analytic, slopes = survey.analytic, survey.slopes
    if is_ruined.any():
        native = survey.along(stack.native.gradients[survey.leaf])
        analytic = np.where(is_ruined[:, None], native, analytic)
    noise = np.maximum(slopes.error, survey.slack)
    relative = relative_errors(analytic, slopes.value, noise)
    # One step leaves an element near zero few digits, and its noise must not pass for an error.
    is_noise = ~survey.mismatched & ~is_ruined[:, None] & (slopes.depth == slopes.ONE_STEP)
    relative = np.where(
        is_noise, np.fmin(relative, surveying.SHARP_STEP * survey.gaps / noise), relative
    )
    gaps = np.where(slopes.kink, np.nan, np.abs(analytic - slopes.value))
    is_known, reaches = np.isfinite(gaps), reach(stack.point.values[survey.leaf])
    gaps *= reaches if survey.by_coordinate else peak(reaches)[:, None]
    errors = np.where(is_known.any(1), [peak(gaps), peak(np.where(is_known, relative, 0))], np.nan)
    return errors[0], errors[1]


def _is_finite(stack: Stack, arrays: Arrays) -> Flags:
    return np.asarray(np.isfinite(np.hstack(stack.flattened(arrays))).all(axis=1))
