"""Differences along moves that keep a tie. Whatever piece a gradient is of, it must fit them."""

from collections.abc import Iterator

import numpy as np

from jaxcheck._evaluate.lone_rules import LoneRules
from jaxcheck._evaluate.program import Program, weighted_sizes
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._jaxpr import analysis, structure
from jaxcheck._jaxpr.abstract import LAYOUTS
from jaxcheck._jaxpr.hold import is_branch
from jaxcheck._jaxpr.structure import Equation
from jaxcheck._numerics.arrays import Floats, peak
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._verify.measure import cotangents, differences, hull, kinks, noise
from jaxcheck._verify.problem import Problem, remembered, weighted_value

# The share of their scale by which tied elements may be moved together.
LONGEST = 0.5
# Of a rule that is called more often, this many calls are tried.
MOST_CALLS = 16


def contradictions(problem: Problem, *, has_rule: bool) -> Iterator[tuple[Floats, Floats, Floats]]:
    """Moves along which f is smooth, with the slopes claimed and found; zero where those agree."""
    # Rounding may swallow the shorter moves, which then keep every tie and repeat a rule's fault.
    for share in (kinks.NEAR, kinks.CLEAR_OF_KINK)[: 1 + has_rule]:
        yield from _within(problem, share)


@remembered
def _within(problem: Problem, share: float) -> list[tuple[Floats, Floats, Floats]]:
    ties, leaves, found = hull.ties(problem, share), range(len(problem.scales)), []
    gradient, scales = ties.gradient, ties.scales
    least = max(differences.unit_of(problem, n) ** 0.5 for n in leaves)
    here = differences.plain_outputs(problem)
    whole = weighted_sizes(problem.cotangent, here).sum(0)
    # The nearby gradients may be wrong too, so they only choose moves for the differences to test.
    for move, lack in (pair for pair in ties.moves() if pair[0].any()):
        # Under a large offset, only a long step shows what the gradient lacks.
        step = np.fmin(CLEAR**2 * DOUBLE_EPSILON * whole / np.abs(lack), LONGEST)
        # One longer than noise calls for could cross a dead zone in which the gradient is right.
        blur = noise.of_value(problem) if problem.program.is_traced else np.inf
        step = np.fmax(step, np.fmax(least, np.fmin(CLEAR**2 * blur / np.abs(lack), share)))
        ends = [hull.moved(problem, sign * step[:, None] * move * scales) for sign in (1, -1)]
        sides = [differences.changes_to(problem, x) for x in ends]
        up, down = (weighted_value(problem, changes) for changes in sides)
        claimed, fastest = np.vecdot(gradient, move * scales), peak(move * scales)
        # Moved points cannot keep stopped values frozen, so then they show only smoothness.
        off = np.abs(up / step - claimed - lack) * (not problem.variant.frozen)
        moved = [y * (change != 0) for y, change in zip(here, sides[0], strict=True)]
        own = weighted_sizes(problem.cotangent, moved).sum(0)
        rounding = DOUBLE_EPSILON * np.where(own > 0, own, whole)
        room = (np.abs(lack) / CLEAR - off) * step - np.abs(up + down)
        if (room > rounding).any() and problem.program.is_traced:
            # Where terms cancel, they round by more than the size of the outputs shows.
            rounding = np.fmax(rounding, noise.of_move(problem, ends[0].points))
        is_shown = room > rounding
        found.append((move * is_shown[:, None], claimed / fastest, (claimed + lack) / fastest))
    return found


def reaches_faulty_rule(problem: Problem, leaf: int) -> bool:
    """At one point, whether a rule on the leaf's way has any at a tie of the user's own run.

    Rounding ties many activations, and no move of the leaves keeps them all. So each rule is moved
    alone, from the inputs that it sees there.
    """
    return any(_fails_alone(problem, n) for n in _choosing_rules(problem, leaf))


def may_hide_ties(problem: Problem, leaf: int) -> bool:
    """Whether hand-written code may meet ties that no rule has among its inputs."""
    bodies = _choosing_rules(problem, leaf).values()
    steps = (eqn for body in bodies for eqn in body if not structure.bodies(eqn))
    rounds = any(not is_branch(x) and x.primitive.name not in LAYOUTS for x in steps)
    return rounds or not problem.program.derivative.is_autodiff


def are_left_to_jax(problem: Problem, leaf: int) -> bool:
    """Whether JAX shares out every tie on the leaf's way, since no rule there has a branch."""
    return problem.program.derivative.is_autodiff and not _branching_rules(problem, leaf)


def _choosing_rules(problem: Problem, leaf: int) -> dict[int, list[Equation]]:
    """Those of the user's own that can be moved alone."""
    found = _branching_rules(problem, leaf)
    calls = {n: _rules(problem).calls[n] for n in found}
    return {n: found[n] for n, x in calls.items() if x.used and x.rule.is_users and not x.is_nested}


def _branching_rules(problem: Problem, leaf: int) -> dict[int, list[Equation]]:
    """By their numbers, the equations of the rules on the leaf's way that have a branch."""
    found, program = {}, problem.program
    has_any = isinstance(program, TracedProgram) and program.paths[leaf].has_rule
    for n, call in enumerate(_rules(problem).calls if has_any else ()):
        if analysis.union(call.sources) >> leaf & 1 and (body := structure.as_call(call.eqn)):
            found[n] = list(structure.walk(body.jaxpr))
    return {n: body for n, body in found.items() if any(map(is_branch, body))}


@remembered
def _rules(problem: Problem) -> LoneRules:
    assert isinstance(problem.program, TracedProgram)
    return LoneRules(problem.program, problem.points, problem.options)


@remembered
def _fails_alone(problem: Problem, number: int) -> bool:
    rules = _rules(problem)
    call = rules.calls[number]
    alone, seen = rules.alone(call), rules.inputs[call.eqn].inputs
    if (session := rules.session(call, alone)) is None:
        return False

    def fails(arguments: Arguments) -> bool:
        def job(program: Program) -> bool:
            own = cotangents.problem_for(program, arguments.point(), session.options)
            return any(move.any() for move, _, _ in contradictions(own, has_rule=True))

        return session.use(arguments, job)

    chosen = seen[:: len(seen) // MOST_CALLS + 1]
    return any(fails(session.arguments(alone.arguments(inputs))) for inputs in chosen)
