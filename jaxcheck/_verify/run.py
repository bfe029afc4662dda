"""One check from start to end: every leaf of a program, at one point or at many."""

import dataclasses
import functools

import numpy as np

from jaxcheck._evaluate import progress, reductions
from jaxcheck._evaluate.eager import EagerProgram
from jaxcheck._evaluate.program import Program, all_finite, flattened
from jaxcheck._evaluate.session import Session
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._jaxpr.replay import MOST_ITERATIONS
from jaxcheck._jaxpr.structure import coarsest, epsilon
from jaxcheck._numerics.arrays import Arrays, Flags, Indices, finite, peak
from jaxcheck._numerics.budget import limits
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._report import Verdict
from jaxcheck._verify import cotangents, differences, gaps, model_error, native, noise, plan
from jaxcheck._verify.finding import Finding, Reason
from jaxcheck._verify.freeze import judge_with_stops
from jaxcheck._verify.problem import Problem, gradient_size, variation
from jaxcheck._verify.solvers import judge_with_solvers

LINEAR_RTOL = 1e-9
# Two runs of one function agree to this share of its size, unless its terms cancel.
VALUE_RTOL = 2e-6
# Limits on a loop's rounds are tried from the first of these up, by factors of the second. A moved
# point gets the limit after the first one that the point itself stays within.
FEWEST_ROUNDS, ROUNDS_GROWTH = 16, 8


@dataclasses.dataclass
class Examination:
    """The findings of a check, before they are explained.

    Attributes:
        is_defined: Whether the function's value is finite, at each point.
        is_changed: For each output at each point, whether it has another value under autodiff.
        is_erratic: Whether two runs at a point gave different values.
    """

    problem: Problem
    findings: list[Finding]
    is_defined: Flags
    is_changed: Flags
    is_erratic: Flags
    notes: list[str]

    def with_verdict(self, *verdicts: Verdict) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict in verdicts]

    @property
    def ranks(self) -> Indices:
        """A row for each point, and a column for each leaf."""
        ranks = np.stack([finding.ranks for finding in self.findings], -1)
        is_changed = self.is_changed.T.any(1, keepdims=True)
        return np.where(is_changed, np.minimum(ranks, Rank.WRONG), ranks)

    @property
    def ok(self) -> bool:
        return bool(is_ok(self.ranks).all())


def examine_call(session: Session, arguments: Arguments) -> Examination:
    """Check one call, and ask a more careful program if the first may be misleading."""

    def check(program: Program) -> Examination:
        point = program.point(arguments, keeps_shards=plan.keeps_shards(program, session.options))
        problem = cotangents.problem_for(program, point, session.options)
        found = examine(problem)
        # vmap may be miscompiled, and a rerun in float64 may hide a cast.
        narrow = program.narrow if isinstance(program, EagerProgram) else None
        is_noisy = bool(narrow and found.with_verdict(Verdict.INCONCLUSIVE))
        if narrow and (is_noisy or found.is_changed.any()):
            again = examine(cotangents.problem_for(narrow, problem.points, session.options))
        elif program.is_traced and found.is_changed.any():
            again = examine(problem.under(sequential=True))
        else:
            return found
        is_clearer = is_noisy and not again.with_verdict(Verdict.INCONCLUSIVE)
        is_steadier = again.is_changed.sum() < found.is_changed.sum()
        return again if is_clearer or is_steadier or again.ok else found

    return session.use(arguments, check)


def examine(problem: Problem) -> Examination:
    notes: list[str] = []
    is_defined, leaves = all_finite(_native_outputs(problem, notes)), range(len(problem.scales))
    is_erratic = np.zeros(len(problem), bool)
    if is_defined.any():
        # Disturbed runs of an erratic function would pass its whims off as rounding.
        again = gaps.second(problem).outputs
        is_erratic = is_defined & differ(problem, again, coarser=0).any(0)
    findings = [
        Finding.unmeasured(problem, n, Rank.NONFINITE, Reason.VALUE_NOT_FINITE) for n in leaves
    ]
    findings = [x.ruled(is_erratic, Rank.INCONCLUSIVE, Reason.ERRATIC) for x in findings]
    is_changed = np.zeros((len(problem.cotangent), len(problem)), bool)
    if (rows := np.flatnonzero(is_defined & ~is_erratic)).size:
        problem = problem.under(rounds=_rounds_allowed(problem.take(rows)))
        part = problem.take(rows)
        progress.expect(sum(plan.evaluations_of(part)))
        findings = [x.adopting(rows, _judge_leaf(part, x.leaf, notes)) for x in findings]
        is_changed[:, rows] = differ(part, differences.plain_outputs(part))
    return Examination(problem, findings, is_defined, is_changed, is_erratic, notes)


def _judge_leaf(problem: Problem, leaf: int, notes: list[str]) -> Finding:
    if not (is_finite := gaps.native(problem).gaps[leaf].is_finite).all():
        is_finite = reductions.size(problem.native.gradients, leaf).is_finite
    rows = np.flatnonzero(is_finite)
    if rows.size < len(problem):
        finding = Finding.unmeasured(problem, leaf, Rank.NONFINITE, Reason.GRADIENT_NOT_FINITE)
        judged = _judge_leaf(problem.take(rows), leaf, notes) if rows.size else finding
        return finding.adopting(rows, judged)
    return judge_with_solvers(problem, functools.partial(_judged, leaf=leaf, notes=notes), notes)


def _judged(problem: Problem, leaf: int, notes: list[str]) -> Finding:
    finding = judge_with_stops(problem, leaf, notes)
    if cotangents.is_random(problem):
        rows = np.flatnonzero((finding.ranks != Rank.WRONG) & ~is_linear(problem, leaf))
        if rows.size:
            other = judge_with_stops(cotangents.second(problem).take(rows), leaf, notes)
            is_wrong = other.ranks == Rank.WRONG
            other = other.ruled(is_wrong, Rank.WRONG, Reason.NOT_LINEAR)
            finding = finding.adopting(rows, other, is_wrong)
    finding = native.judge_native(problem, finding)
    if finding.shows_native and len(problem) == 1 and native.is_miscompiled(finding.problem, leaf):
        return finding.ruled(slice(None), Rank.WRONG, Reason.MISCOMPILED)
    return finding


def is_linear(problem: Problem, leaf: int) -> Flags:
    # A GPU may take a sum in another order each time.
    gap, steepest = gaps.second(problem).gaps[leaf], gradient_size(problem, leaf).peak
    is_close = gap.peak <= noise.UNRESOLVED * abs(cotangents.SECOND_WEIGHT) * steepest
    if (is_close & gap.is_finite).all():
        return np.asarray(is_close)
    gradient = problem.wide.gradients[leaf]
    again = cotangents.second(problem).wide.gradients[leaf] / cotangents.SECOND_WEIGHT
    allowed = LINEAR_RTOL * np.abs(gradient) + noise.UNRESOLVED * steepest[:, None]
    return np.asarray(((again == gradient) | (np.abs(again - gradient) <= allowed)).all(-1))


def _rounds_allowed(problem: Problem) -> int:
    """After a long step a loop may never end, so allow it little more than the points need."""
    rounds = FEWEST_ROUNDS
    while problem.program.has_loops and rounds * ROUNDS_GROWTH < MOST_ITERATIONS:
        outputs = differences.plain_outputs(problem.under(rounds=rounds))
        rounds *= ROUNDS_GROWTH
        if not differ(problem, outputs).any():
            return rounds
    return MOST_ITERATIONS


def _native_outputs(problem: Problem, notes: list[str]) -> Arrays:
    """The value of the function, from a run without the compiler if that has spoiled it."""
    outputs, unit = gaps.native(problem).outputs, max(path.unit for path in problem.program.paths)
    share = max(limits(unit).native, problem.options.rtol or 0)
    compiled = filter(None, (outputs, problem.program.compiled_alone(problem.points)))
    coarser = unit / max(epsilon(path.reference) for path in problem.program.paths)
    if len(problem) > 1 or not any(differ(problem, y, share, coarser).any() for y in compiled):
        return outputs
    plain = native.plain_run(problem)
    if plain is None or differ(problem, plain.outputs, share / native.PLAIN_MARGIN).any():
        return outputs
    notes.append(
        "The value of f under jit differs from a plain run by more than rounding. "
        "That is the compiler's doing, not the gradient's."
    )
    return plain.outputs


def differ(problem: Problem, outputs: Arrays, share: float = 0.0, coarser: float = 1.0) -> Flags:
    """For each output, whether it is further from the wide one than `share`, or two runs may be.

    Args:
        coarser: How many times more coarsely than the wide run these outputs were rounded.
    """
    program, differs = problem.program, []
    constants = max((epsilon(dtype) for dtype, _ in program.constants), default=0)
    shares = np.full(len(outputs), max(share, VALUE_RTOL))
    for path in set(program.paths):
        narrow = epsilon(coarsest([path.reference, path.formula]))
        own = max(min(constants, epsilon(path.native)), narrow * limits(narrow).opaque)
        own = max(noise.VALUE_ROUNDINGS * own, model_error.SOLVER_RTOL * bool(path.solver))
        shares[sorted(path.outputs)] = np.maximum(shares[sorted(path.outputs)], own)
    triples = zip(*map(flattened, (outputs, problem.wide.outputs, problem.cotangent)), strict=True)
    for n, (y, z, weights) in enumerate(triples):
        # An output that nearly cancels is no more exact than its terms.
        terms = variation(problem, frozenset({n})) / peak(weights)
        apart, allowed = np.abs(y - z), shares[n] * np.fmax(peak(z), terms)[:, None]
        if coarser and (finite(apart) > allowed).any():  # At a minimum, no slope shows the terms.
            allowed = allowed + coarser * noise.between_runs(problem, n).reshape(z.shape)
        differs.append(~((apart <= allowed) | (y == z) | (np.isnan(y) & np.isnan(z))).all(-1))
    return np.array(differs)
