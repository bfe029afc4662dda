"""The words for a finding. Each sentence lacks its subject, which is "The gradient of x"."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate import reductions
from jaxcheck._explain import describe, kernel_words
from jaxcheck._jaxpr.precision import FLOAT64, epsilon
from jaxcheck._jaxpr.replay import MOST_ITERATIONS
from jaxcheck._jaxpr.solvers import Kind
from jaxcheck._numerics.arrays import largest
from jaxcheck._render import text
from jaxcheck._report import Verdict
from jaxcheck._verify.hypotheses import replicas
from jaxcheck._verify.measure import convergence
from jaxcheck._verify.measure.cotangents import SECOND_WEIGHT
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import size

_SENTENCES = {
    Reason.FINITE_BY_ROUNDING: "cannot be judged: it is finite in your dtypes, but not in {}.",
    Reason.ERRATIC: "cannot be judged: f gives another value each time. "
    "Fix its randomness or its state.",
    Reason.CUT_OFF: f"cannot be judged: a loop or a series takes over {MOST_ITERATIONS:,} rounds, "
    "and jaxcheck runs none further than that.",
    Reason.KINK_UNJUDGED: "cannot be judged: the point is on a kink, "
    "and the points beside it could not be judged.",
    Reason.UNMET_ORDER: "cannot be judged: f ranks values that are tied here. It is right for the "
    "way that JAX breaks the tie, but no point beside it was found at which f goes that way.",
    Reason.FAULTY_AT_TIE: "cannot be judged: the point is on a kink, and a rule on its way fails "
    "alone at a tie that it meets there.",
    Reason.FINE_TEETH: "cannot be judged: it is right for the piece of f that the point lies on, "
    "but f leaves that piece within the shortest step.",
    Reason.BROKEN_BY_WIDENING: "cannot be judged: in your dtypes it fits the differences, but its "
    "formula does not in {}, so it rests on how values round.",
    Reason.NOT_SEPARABLE: "cannot be judged: it comes through a kernel that cannot be widened, "
    "and jaxcheck's stand-in for that kernel does not give the same gradient.",
    Reason.ANOTHER_FUNCTION: "cannot be judged: it is right for f without rounding, but in your "
    "dtypes f has quite another value.",
    Reason.RIVAL: "cannot be judged: in a wider dtype f has another gradient, and the differences "
    "share the rounding of this one. If you make f run under jax.jit, jaxcheck can tell which is "
    "right.",
    Reason.NO_ROOM: "cannot be judged: the first differences left it open, and there is no room "
    "for a closer look.",
    Reason.UNCONFIRMED: "cannot be judged: it differs from the gradient that JAX's own rules give, "
    "by less than differences in {} can tell apart.",
    Reason.UNSEEN_SLOPE: "cannot be judged: it is zero, and no step shows a slope, but without the "
    "custom rules JAX finds one.",
    Reason.NOISY: "cannot be judged: one rounding in {} can move it beyond the limit.",
}
# These follow the description of a fault.
_CIRCUMSTANCES = {
    Reason.BESIDE_KINK: "The point is on a kink, so this was found beside it.",
    Reason.NOT_LINEAR: f"It is not linear in the cotangent: this is for {SECOND_WEIGHT} times f.",
    Reason.MISCOMPILED: "The formula and a plain run are right; this is the gradient under jit.",
    Reason.CHECKPOINT: "The formula is right; this is the gradient with its checkpoints.",
    Reason.OTHER_BRANCH: "It would be right in {}, but in your dtypes the backward "
    "pass takes another branch than the forward pass took.",
}
# The differences are lost beside the value if they err by fewer than this many of its roundings.
LOST_ROUNDINGS = 1e3


def explanation(finding: Finding, faulty: list[Finding], *, along_directions: bool) -> str:
    """What is the matter with a leaf at one point; empty for a pass.

    Args:
        faulty: The other leaves that are wrong, with which this one may be swapped.
        along_directions: Whether the leaf's coordinates stand for random directions.
    """
    words = _words(finding, faulty, along_directions)
    if words and finding.problem.is_evened:
        words += " Larger outputs hide that, so this is with each output on its own scale."
    return words


def _words(finding: Finding, faulty: list[Finding], along_directions: bool) -> str:
    verdict, reason, widest = finding.verdict, finding.reason, finding.problem.program.widest
    if verdict == Verdict.NONFINITE:
        return _nonfinite(finding)
    if reason == Reason.KERNEL:
        return kernel_words.explanation(finding)
    if reason == Reason.RACE:
        share = finding.outcome.error[0]
        by = f"by {amount(share)}" if np.isfinite(share) else "and is not always finite"
        return f"differs from one run to the next {by}, which no order of summing explains."
    if reason == Reason.PARALLEL_STEPS:
        return "depends on the order of the steps that a kernel declares parallel."
    if finding.blames_solver:
        start = "has the right formula for the converged solution, but"
        share = amount(finding.outcome.excess[0])
        if verdict == Verdict.IMPRECISE:
            return f"{start} a loose tolerance puts it off by {share}."
        return f"{start} it is off by {share}, and an adjoint solve did not converge."
    if reason == Reason.FLAT_WINDOW:
        start = "is that of a branch which f takes only within a hair of the point"
        if finding.along_tie:
            return f"{start}. Beyond that window, {along_tie(finding)}"
        return (
            f"{start}. On both sides of that window f has another slope, which the differences "
            "show."
        )
    if reason == Reason.HIDDEN_WINDOW:
        at = f" at {text.listed(list(map(str, finding.guards)), 3)}" if finding.guards else ""
        if not at and finding.problem.program.paths[finding.leaf].is_opaque:
            at = ", or a kink to either side of the point,"
        return (
            f"cannot be judged: a narrow guard{at} seems to take a slope from f, but noise, a "
            "jump, a sharp bend or a tie hides whether this gradient lacks it. Check the guarded "
            "function alone."
        )
    if reason == Reason.NO_MIXTURE:
        return (
            "cannot be judged: the point is on a kink. The gradients around it are right, but this "
            f"one is {amount(finding.outcome.excess[0])} from every mixture of those found."
        )
    if reason == Reason.UNUSUAL_SHARES:
        return (
            "cannot be judged: values are tied in your run, and it is at least "
            f"{amount(finding.outcome.excess[0])} from the gradients that share each tie evenly, "
            "or give it to the first or the last."
        )
    if reason == Reason.REPLICAS:
        apart = replicas.differing(finding.problem)[finding.leaf].share
        return f"differs from one device to the next by {amount(apart)}."
    if reason == Reason.STATE:
        name = finding.problem.program.leaves[finding.leaf].name
        return (
            "cannot be judged: f has no slope in it, and what its rule returns is not linear in "
            f"the cotangent, like state that travels as a gradient. If {name} is such state, "
            "leave it out with wrt=."
        )
    if reason == Reason.TIE:
        return f"is taken on a kink, and {along_tie(finding)}"
    if reason == Reason.ILL_CONDITIONED:
        return (
            f"has the right formula, but is off by {amount(finding.outcome.excess[0])}. A few "
            "roundings of the inputs move the true gradient as far, so it cannot be judged."
        )
    if reason == Reason.UNMEASURED_SOLVER:
        return _unmeasured(finding)
    if verdict in (Verdict.WRONG, Verdict.STOPPED):
        if finding.along_tie:
            words = f"fits in each element alone, but {along_tie(finding)}"
        elif along_directions:
            words = describe.uniformly(finding)
        else:
            words = describe.pattern(finding, faulty)
        more = _CIRCUMSTANCES.get(reason, "").format(widest) or _kink_of(finding)
        return f"{words} {more}".strip()
    if verdict == Verdict.IMPRECISE:
        dtype = finding.problem.program.paths[finding.leaf].native
        share = amount(finding.outcome.excess[0]) + _in_run(finding)
        start = "has the right formula, but"
        if finding.outcome.is_faint[0]:
            start = "is too faint for the differences to confirm its formula, and"
        return f"{start} rounding in {dtype} puts it off by {share}."
    if verdict == Verdict.INCONCLUSIVE:
        return _SENTENCES.get(reason, "").format(widest) or _inconclusive(finding)
    if verdict == Verdict.NONSMOOTH:
        return "is taken on a kink. It lies among the gradients around it, which are right."
    return ""


def along_tie(finding: Finding) -> str:
    assert finding.along_tie is not None
    claimed, slope = (x / finding.problem.weight for x in finding.along_tie)
    move = "that keeps a tie" if finding.reason == Reason.TIE else "of several elements"
    return f"along a move {move}, the slope is {slope:.3g} where the gradient gives {claimed:.3g}."


def _in_run(finding: Finding) -> str:
    """Which of the user's runs it is, if only one is known to be affected."""
    if finding.problem.is_plain:
        return " without jit"
    return " under jit" if finding.reason == Reason.MISCOMPILED else ""


def amount(share: float) -> str:
    if share < 10:
        return f"{share:.1%}" if share >= 1e-3 or not share else f"{share:.1e} of its size"
    return f"{share:,.0f} times its size" if share < 1e6 else "far more than its size"


def _kink_of(finding: Finding) -> str:
    if finding.worst().on_kink[0] and finding.verdict == Verdict.WRONG:
        return "The point is on a kink, but one too small to explain that."
    return ""


def _nonfinite(finding: Finding) -> str:
    run = finding.problem.native
    if finding.reason == Reason.GRADIENT_NOT_FINITE:
        number, has_nan, _ = reductions.not_finite(run.gradients, finding.leaf, 0)
        count = f"{number:,} of {finding.problem.program.leaves[finding.leaf].coordinates:,}"
        where = f"in {count} coordinates{_in_run(finding)}"
        return f"holds {'NaN' if has_nan else 'inf'} {where}; the value of f is finite."
    outputs = zip(finding.problem.program.outputs, run.outputs, strict=True)
    bad = [f": {leaf.name} holds {_kind(y)}" for leaf, y in outputs if not np.isfinite(y).all()]
    where = _in_run(finding) + "".join(bad[:1])
    return f"cannot be checked, since the value of f is not finite{where}."


def _kind(array: NDArray[Any]) -> str:
    return "NaN" if np.isnan(array).any() else "inf"


def _unmeasured(finding: Finding) -> str:
    problem, now = finding.problem, finding.evidence[0]
    if problem.inexactness:
        cause = "the solver in its callback may stop that far from its solution"
    else:
        loops = convergence.on_way(problem, finding.leaf, *set(Kind) - {Kind.HIDDEN}).values()
        loop = max(loops, key=lambda solver: solver.is_adjoint)
        what = "adjoint solve" if loop.is_adjoint else "solver"
        cause = f"the error of the {what} at {loop.place} could not be measured"
    return (
        f"cannot be judged: it is {largest(now.gaps):.0e} from the differences on slopes of "
        f"{largest(now.analytic):.0e}, but {cause}."
    )


def _inconclusive(finding: Finding) -> str:
    assert finding.comparison is not None
    problem, now, error = finding.problem, finding.comparison[0], finding.outcome.error_bar[0]
    if finding.lead and finding.elements and finding.elements.mismatched.any():
        now = finding.elements[0]
    path, slope = problem.program.paths[finding.leaf], largest(now.analytic)
    if np.isfinite(now.slopes.rival[now.mismatched | now.has_outline]).any():
        return (
            "cannot be judged: f has one slope over short steps and another over long ones, like a "
            "staircase."
        )
    if np.isinf(now.budget.function_noise).any():
        widest = problem.program.widest
        return f"cannot be judged: even in {widest}, one rounding inside f swallows its effect."
    if not np.isfinite(error):
        fails = "is not finite" if problem.program.is_traced else "raises or is not finite"
        return f"cannot be judged: f {fails} around the point."
    gaps = now.gaps - now.budget.total + now.budget.model_error
    if not now.mismatched.any() and error < largest(gaps) <= largest(now.budget.model_error):
        return (
            f"cannot be judged: it is {largest(now.gaps):.0e} from the differences on slopes of "
            f"{slope:.0e}, but f's own approximations can move it that far."
        )
    if now.mismatched.any():
        return (
            f"cannot be judged: it is {largest(now.gaps):.0e} from the differences, but f may have "
            "detail that fine which no step can resolve."
        )
    remedy, rounding = "", epsilon(path.reference) * size(problem, path.outputs)[0]
    if problem.options.step is not None:
        remedy = " Try another step, or leave it to be chosen."
    elif problem.program.in_float32 and path.reference == problem.program.widest:
        remedy = " They were taken in float32."
    elif path.reference != FLOAT64:
        remedy = f" They were taken in {path.reference}; try the function in float64."
    elif error * problem.scales[finding.leaf][0] < LOST_ROUNDINGS * rounding:
        remedy = " Its effect is lost beside the value; check its term alone, or drop a constant."
    return f"cannot be judged: the differences err by {error:.0e} on slopes of {slope:.0e}.{remedy}"
