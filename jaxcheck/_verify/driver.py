"""One check from start to end: measure each leaf, try the hypotheses, and then pass the gate."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxcheck._evaluate import devices, progress, reductions
from jaxcheck._evaluate.program import Program, all_finite
from jaxcheck._evaluate.session import Session
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._jaxpr.memory import NoRoom
from jaxcheck._numerics.arrays import Flags, Indices
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._report import Verdict
from jaxcheck._verify import gate, plan
from jaxcheck._verify.hypotheses import (
    branch,
    cotangent,
    drowned_window,
    kink,
    replicas,
    solver,
    stop,
    widening,
    window,
    zero_rule,
)
from jaxcheck._verify.hypotheses.hypothesis import Hypothesis, Inquiry
from jaxcheck._verify.kernels import parts, races
from jaxcheck._verify.kernels.parts import Parts
from jaxcheck._verify.measure import cotangents, differences, first_pass, formula, gaps, values
from jaxcheck._verify.measure.finding import Finding, Reason, joined
from jaxcheck._verify.problem import Problem, gradient_size, users_runs

_, WRONG, STOPPED, IMPRECISE, INCONCLUSIVE, NONSMOOTH, PASS = Rank
OK = NONSMOOTH, PASS
NOT_OK = WRONG, STOPPED, IMPRECISE, INCONCLUSIVE
ANY = *NOT_OK, *OK

# They are tried in this order, and each judges its stand-ins with those above it.
HYPOTHESES = (
    Hypothesis(branch.blur, {WRONG: [PASS, INCONCLUSIVE], INCONCLUSIVE: [PASS]}),
    Hypothesis(window.guard, dict.fromkeys([WRONG, INCONCLUSIVE, *OK], ANY)),
    Hypothesis(drowned_window.doubt, dict.fromkeys(OK, (INCONCLUSIVE,))),
    Hypothesis(window.staircase, {INCONCLUSIVE: [WRONG, PASS]}),
    Hypothesis(widening.breaks, {WRONG: [INCONCLUSIVE], IMPRECISE: [INCONCLUSIVE]}),
    Hypothesis(kink.along, dict.fromkeys(OK, (WRONG,))),
    Hypothesis(kink.in_sort, {WRONG: [INCONCLUSIVE]}),
    Hypothesis(window.along_tie, dict.fromkeys(OK, (WRONG, INCONCLUSIVE))),
    Hypothesis(kink.beside, {NONSMOOTH: [WRONG, INCONCLUSIVE], PASS: [WRONG]}),
    Hypothesis(kink.near, {PASS: [WRONG]}),
    Hypothesis(branch.other_branch, dict.fromkeys(OK, (WRONG, INCONCLUSIVE))),
    Hypothesis(stop.undeclared, {WRONG: [STOPPED, WRONG]}),
    Hypothesis(stop.declared, dict.fromkeys(NOT_OK, OK)),
    Hypothesis(cotangent.not_linear, dict.fromkeys(set(ANY) - {WRONG}, (WRONG,))),
    Hypothesis(
        solver.unconverged,
        {WRONG: ANY, INCONCLUSIVE: ANY, STOPPED: [IMPRECISE, *OK]}
        | dict.fromkeys(OK, (WRONG, STOPPED, IMPRECISE, *OK)),
    ),
    Hypothesis(solver.hidden, dict.fromkeys([WRONG, INCONCLUSIVE], ANY)),
    Hypothesis(kink.mixture, {NONSMOOTH: [INCONCLUSIVE]}),
    Hypothesis(kink.in_rule, {NONSMOOTH: [INCONCLUSIVE]}),
    Hypothesis(branch.many_pieces, {NONSMOOTH: [INCONCLUSIVE]}),
    Hypothesis(window.under_tie, dict.fromkeys(OK, (WRONG, INCONCLUSIVE))),
    Hypothesis(zero_rule.unconfirmed, dict.fromkeys(OK, (INCONCLUSIVE,))),
    Hypothesis(cotangent.drowned, {x: (x, *NOT_OK) for x in (INCONCLUSIVE, *OK)}),
    Hypothesis(cotangent.state, {WRONG: [INCONCLUSIVE]}),
    Hypothesis(replicas.disagree, dict.fromkeys(ANY, (WRONG,))),
)


@dataclasses.dataclass
class Examination:
    """The findings of a check, before they are explained.

    Attributes:
        is_defined: Whether the function's value is finite, at each point.
        is_changed: For each output at each point, whether it has another value under autodiff.
        is_erratic: Whether two runs at a point gave different values.
        parts: The closed kernels and the code around them, if anything was measured.
    """

    problem: Problem
    findings: list[Finding]
    is_defined: Flags
    is_changed: Flags
    is_erratic: Flags
    notes: list[str]
    parts: Parts | None = None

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

    @property
    def is_open(self) -> Flags:
        """The points at which float32 settled less than the host's float64 may."""
        program, is_open = self.problem.program, np.zeros(len(self.problem), bool)
        for x in self.findings if devices.current().has_recourse else ():
            is_open |= np.isin(x.ranks, (IMPRECISE, INCONCLUSIVE, NONSMOOTH))
            is_open |= not program.is_traced
            if program.paths[x.leaf].outputs:
                is_open |= (x.ranks == PASS) & ~x.outcome.is_sharp
        return is_open


def examine_call(session: Session, arguments: Arguments) -> Examination:
    def check(program: Program) -> Examination:
        point = program.point(
            arguments,
            keeps_shards=plan.keeps_shards(program, session.options),
            reading=plan.reading(program, session.options),
        )
        problem = cotangents.problem_for(program, point, session.options)
        return examine(first_pass.unpointed(problem))

    return session.use(arguments, check)


def examine(problem: Problem) -> Examination:
    notes: list[str] = []
    undefined, is_defined = problem, np.ones(len(problem), bool)
    for run in users_runs(problem):
        undefined = run if is_defined.all() else undefined
        is_defined &= all_finite(gaps.native(run).outputs)
        if not is_defined.any():
            break
    is_erratic = np.zeros(len(problem), bool)
    if is_defined.any():
        # If f differs between two runs, that difference would be mistaken for rounding noise.
        again = gaps.second(problem).outputs
        is_erratic = is_defined & values.differ(problem, again, coarser=0).any(0)
    is_cut_off = ~is_defined
    if is_cut_off.any():
        is_cut_off &= problem.program.is_cut_off(problem.points, problem.cotangent)
    ranks = np.where(is_erratic | is_cut_off, INCONCLUSIVE, Rank.NONFINITE)
    reason = Reason.CUT_OFF if is_cut_off.any() else Reason.VALUE_NOT_FINITE
    reason = Reason.ERRATIC if is_erratic.any() else reason
    findings = [Finding.unmeasured(undefined, n, ranks, reason) for n in range(len(problem.scales))]
    is_changed = np.zeros((len(problem.cotangent), len(problem)), bool)
    divided = None
    if (rows := np.flatnonzero(is_defined & ~is_erratic)).size:
        problem = problem.under(rounds=values.rounds_allowed(problem.take(rows)))
        problem = problem.under(sequential=values.is_lost_by_vmap(problem.take(rows)))
        part = problem.take(rows)
        progress.expect(sum(plan.evaluations_of(part)))
        findings = [joined(x, rows, _examine_leaf(part, x.leaf, notes)) for x in findings]
        divided = parts.split(part)
        as_is = part.under(sequential=True) if divided.kernels else part
        is_changed[:, rows] = values.differ(part, differences.plain_outputs(as_is))
        if values.is_miscompiled(part):
            notes.append(
                "The value of f under jit differs from a plain run by more than rounding. "
                "That is the compiler's doing, not the gradient's."
            )
    return Examination(problem, findings, is_defined, is_changed, is_erratic, notes, divided)


def _examine_leaf(problem: Problem, leaf: int, notes: list[str]) -> Finding:
    for run in users_runs(problem):
        if not (is_finite := gaps.native(run).gaps[leaf].is_finite).all():
            is_finite = reductions.size(run.native.gradients, leaf).is_finite
        if (rows := np.flatnonzero(is_finite)).size < len(problem):
            bad = Finding.unmeasured(run, leaf, Rank.NONFINITE, Reason.GRADIENT_NOT_FINITE)
            rest = _examine_leaf(problem.take(rows), leaf, notes) if rows.size else bad
            return joined(bad, rows, rest)
    if racing := races.found(problem, leaf):
        return racing
    try:
        finding = judge(stop.as_declared(parts.split(problem).around, leaf, notes), leaf, notes)
        return gate.enforce(problem, parts.whole(problem, finding))
    except NoRoom as error:  # The other leaves may need no closer look.
        notes.append(
            f"A closer look {error.need}. Check those leaves without the others, with wrt=."
        )
        return Finding.unmeasured(problem, leaf, INCONCLUSIVE, Reason.NO_ROOM)


def judge(
    problem: Problem, leaf: int, notes: list[str], hypotheses: Sequence[Hypothesis] = HYPOTHESES
) -> Finding:
    """Whether the leaf's gradient has the right formula."""
    is_finite = gradient_size(problem, leaf).is_finite & all_finite(problem.wide.outputs)
    if (rows := np.flatnonzero(is_finite)).size < len(problem):
        bad = Finding.unmeasured(problem, leaf, INCONCLUSIVE, Reason.FINITE_BY_ROUNDING)
        return joined(
            bad, rows, judge(problem.take(rows), leaf, notes, hypotheses) if rows.size else bad
        )
    finding = formula.measured(problem, leaf)
    for n, (trials, turns) in enumerate(hypotheses):
        if turns.keys().isdisjoint(np.unique(finding.ranks).tolist()):
            continue
        earlier = functools.partial(judge, leaf=leaf, notes=notes, hypotheses=hypotheses[:n])
        inquiry = Inquiry(problem, finding, earlier, notes)
        is_allowed = np.array(
            [[after in turns.get(before, ()) for after in Rank] for before in Rank]
        )
        for rows, proposed, is_within_cap in trials(inquiry):
            is_admitted = is_allowed[finding.ranks[rows], proposed.ranks] & is_within_cap
            finding = inquiry.finding = joined(finding, rows, proposed, is_admitted)
    return finding
