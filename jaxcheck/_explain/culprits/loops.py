"""The loop whose tolerance spoils a gradient that has the right formula."""

from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import messages
from jaxcheck._jaxpr import rules, source, structure
from jaxcheck._jaxpr.solvers import Kind, Solver
from jaxcheck._report import Culprit
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure import convergence
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.problem import gradient_size

# A loop is named if it costs this share of what the costliest does.
SIGNIFICANT = 0.25


def blame(examination: Examination) -> list[Culprit]:
    """For each leaf, gravest first, unless a loop on its way is named already."""
    found: dict[int, Culprit] = {}
    findings = (x for x in examination.findings if x.blames_solver)
    for finding in sorted(findings, key=lambda x: x.ranks[0]):
        if found.keys().isdisjoint(convergence.on_way(finding.problem, finding.leaf, *Kind)):
            found |= _costliest(finding)
    return list(found.values())


def _costliest(finding: Finding) -> dict[int, Culprit]:
    """The loops that move the gradient most when each is run on alone."""
    problem, efforts = finding.problem, finding.problem.variant.controls.efforts
    as_is = problem.under(converges=False, efforts=())
    steepest = gradient_size(problem, finding.leaf)
    if finding.reason == Reason.UNCONVERGED_ADJOINT:
        efforts = convergence.unfinished(problem, efforts, adjoints=True)
    costs = {}
    for n in (n for n, effort in enumerate(efforts) if effort):
        alone = tuple(effort * (m == n) for m, effort in enumerate(efforts))
        costs[n] = convergence.cost(as_is, alone).gaps[finding.leaf].peak[0] / steepest.peak[0]
        if finding.outcome.excess[0] == finding.outcome.drift[0]:
            costs[n] = convergence.drift(as_is, finding.leaf, alone).of_function[0]
    worst = sorted(costs, key=lambda n: -costs[n])
    named = (n for n in worst if costs[n] >= SIGNIFICANT * costs[worst[0]])
    return {n: _culprit(finding, problem.program.solvers[n], costs[n]) for n in named}


def _culprit(finding: Finding, solver: Solver, cost: float) -> Culprit:
    place, within = solver.place, _owner(finding, solver)
    name = f"while_loop in {within}" if within else "while_loop"
    what = "the adjoint solve, a " if solver.is_adjoint else "the "
    if finding.reason == Reason.UNCONVERGED_ADJOINT:
        why = "It did not converge: it ran out of rounds before it met its tolerance. More rounds"
    elif solver.kind == Kind.ADAPTIVE:
        why = "Its tolerance allows steps that are too long. Shorter ones"
    else:
        why = "It stops before it has converged. More rounds"
    moved = (
        "f or its slope"
        if finding.outcome.excess[0] == finding.outcome.drift[0]
        else "the gradient"
    )
    explanation = f"{what}{name} at {place}. {why} move {moved} by {messages.amount(cost)}."
    return Culprit("operation", name, place.file, place.line, explanation)


def _owner(finding: Finding, solver: Solver) -> str:
    """The user's function with a rule that runs the loop, or the library's that they called."""
    program = finding.problem.program
    assert isinstance(program, TracedProgram)
    keys = set(map(source.origin_key, solver.nesting))
    nestings = structure.nestings(program.trace.function)
    owners = [x for x in nestings if x[-1] in solver.nesting or source.origin_key(x[-1]) in keys]
    own = (rules.rule(x[-1]) for x in owners if structure.is_custom(x[-1]))
    names = [rule.name for rule in own if rule.is_users] + [source.entry(x)[1] for x in owners]
    return next((name for name in names if name not in ("", "while_loop")), "")
