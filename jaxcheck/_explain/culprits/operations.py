"""The operation at fault when plain autodiff is wrong and no custom rule is.

Move the input a little along the failing direction. For each operation, compare the change of its
outputs with what its derivative predicts from the change of its inputs, weighted by how much
the result depends on those outputs. These residuals add up to the whole gap, so the largest
shows where it arises.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain.culprits import trail
from jaxcheck._jaxpr import pallas, source, structure
from jaxcheck._jaxpr.hold import STAIRCASES
from jaxcheck._jaxpr.precision import double_dtype, epsilon
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.replay import placed
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.tape import Cell, Step, Tape
from jaxcheck._jaxpr.widen import Widen
from jaxcheck._numerics.budget import DOUBLE_EPSILON
from jaxcheck._report import Culprit
from jaxcheck._verify.measure.differences import unit_of
from jaxcheck._verify.measure.finding import Finding, Reason

# A share of the direction's scale: short enough to be linear, and far above float64 rounding.
STEP = 1e-6
# An operation is named if it accounts for this share of the gap.
SIGNIFICANT = 0.1
MOST_CULPRITS = 3
_KINKED = frozenset({"abs", "max", "min", "clamp", "sign", "sort", "reduce_max", "reduce_min"})
_DECISIONS = frozenset({"select_n", "cond", "while"})
# Their derivatives are exact. A residual there is the distance between the user's run, which gives
# the weights, and the float64 one, which gives the changes.
_PRODUCTS = named(Trait.PRODUCT)
_CUTS = "It cuts off a part of this derivative."
_CUTS_RULE = "It cuts a value that a rule needs, so the rule is right once and wrong twice."
_FLIPS = (
    "It takes one branch at this point and another right beside it, and autodiff sees only "
    "the first. Give that branch the right slope as well as the right value."
)
_ON_KINK = "It is on its kink, and the slope that autodiff chooses there makes the gradient wrong."
_DISAGREES = "Its own derivative disagrees with how its output really changes on these inputs."

Twin = Callable[[Cell], Value]


def blame(finding: Finding) -> list[Culprit]:
    problem = finding.problem
    assert isinstance(problem.program, TracedProgram)
    program, trace, worst = problem.program, problem.program.trace, finding.worst()
    direction = worst.directions[0]
    length = max(STEP, unit_of(problem, finding.leaf) ** (1 / 3)) * float(direction.scales)
    if finding.reason == Reason.FLAT_WINDOW:
        length = float(worst.slopes.step[0])
    inputs = placed(trace.pullback, program.native_inputs(problem.points, problem.cotangent))
    tape = Tape(trace.function, inputs[: len(trace.avals)], keep_rules=True)
    contributions = _pull_back(tape, finding.leaf - len(trace.leaves), inputs[len(trace.avals) :])

    def twin(distance: float) -> Twin:
        values = [x.copy() for x in problem.points.values]
        speed = direction.vectors[int(direction.numbers)] if direction.vectors else 1
        values[finding.leaf][0, direction.starts : direction.stops] += distance * speed
        return tape.twin(program.wide_inputs(problem.points.at(values)), Widen())

    with devices.in_float64():
        base, up, down = twin(0), twin(length), twin(-length)
        residuals: dict[Step, float] = {}
        for step, weights in contributions.items():
            changes = (w * (np.asarray(up(cell)) - np.asarray(down(cell))) for cell, w in weights)
            terms = np.array([np.nansum(change.real) for change in changes]) / (2 * length)
            # The cotangents are the user's own, so a residual within their rounding shows nothing.
            unit = max(epsilon(cell.value.dtype) for cell, _ in weights)
            # Nor does one within the rounding of large values, which swallows a part of the move.
            sizes = sum(np.nansum(abs(w * np.asarray(base(cell)))) for cell, w in weights)
            rounding = unit * abs(terms).sum() + DOUBLE_EPSILON * sizes / length
            residuals[step] = abs(terms.sum()) * (abs(terms.sum()) > rounding)
        flipped = [step for step in tape.steps if _flips(step, base, up, down)]

    by_equation: dict[Any, list[Step]] = collections.defaultdict(list)
    for step in sorted(residuals, key=lambda step: -residuals[step]):
        if step.name != "stop_gradient" or source.place(step.eqn) not in finding.stops:
            by_equation[step.nesting].append(step)
    steps = [
        group[0]
        for group in by_equation.values()
        if sum(residuals[step] for step in group) >= SIGNIFICANT * worst.gaps[0]
    ]
    # A smooth operation can show a residual only because a `where` before it switched branch.
    with devices.in_float64():
        kinked = [step for step in steps if _is_on_kink(step, base, up, down)]
    steps = [step if step in kinked else next(_among(step, flipped), step) for step in steps]
    steps = list(dict.fromkeys(steps)) or [step for step in flipped if step.plumbing]
    names, culprits = trail.Names(structure.walk(trace.function)), []
    for step in steps:
        operation = names.of(step)
        if step.name == "stop_gradient":
            is_in_rule = source.place(step.eqn) in trace.stops.keys() - program.stops.keys()
            culprit = operation.culprit(f"{operation}. {_CUTS_RULE if is_in_rule else _CUTS}")
            culprits.append(dataclasses.replace(culprit, kind="stop_gradient"))
        elif step.name not in _PRODUCTS or not structure.is_builtin(step.eqn):
            why = _FLIPS if step in flipped else _ON_KINK if step in kinked else _DISAGREES
            culprits.append(operation.culprit(f"{operation}{_in_library(step)}. {why}"))
    return list(dict.fromkeys(culprits))[:MOST_CULPRITS]


def _in_library(step: Step) -> str:
    """The user's line only leads to an operation that another library holds."""
    place = source.place(step.eqn)
    return f", in {place.package}'s {place.function} ({place})" if place.package else ""


def _pull_back(
    tape: Tape, position: int, cotangent: list[Value]
) -> dict[Step, list[tuple[Cell, Any]]]:
    """For each step, the cotangents of its outputs, and minus those that it gives its inputs."""
    active = {tape.inputs[position]}
    for step in tape.steps:
        if active.intersection(step.inputs):
            active.update(cell for cell in step.outputs if structure.is_inexact(cell.value))
    totals: dict[Cell, Value] = {}

    def add(cells: list[Cell], amounts: Any) -> None:
        for cell, amount in zip(cells, amounts, strict=True):
            totals[cell] = totals[cell] + amount if cell in totals else amount

    add(tape.outputs, cotangent)
    contributions = {}
    for step in reversed(tape.steps):
        if outputs := [cell for cell in step.outputs if cell in totals and cell in active]:
            inputs = [cell for cell in dict.fromkeys(step.inputs) if cell in active]
            given = _vjp(step, inputs, outputs, [totals[cell] for cell in outputs])
            add(inputs, given)
            weights = [*(totals[cell] for cell in outputs), *(-amount for amount in given)]
            wide = [np.asarray(w).astype(double_dtype(w.dtype)) for w in weights]
            contributions[step] = list(zip(outputs + inputs, wide, strict=True))
    return contributions


def _vjp(step: Step, inputs: list[Cell], outputs: list[Cell], cotangent: list[Value]) -> Any:
    def apply(*values: Value) -> list[Value]:
        moving = dict(zip(inputs, values, strict=True))
        results = step.apply(*(moving.get(cell, cell.value) for cell in step.inputs))
        return [results[step.outputs.index(cell)] for cell in outputs]

    def pull_back() -> Any:
        return jax.vjp(apply, *(cell.value for cell in inputs))[1](cotangent)

    if not structure.has_rule(step.eqn):
        return pull_back()
    # The rule may call a kernel that this device cannot compile.
    return structure.evaluate(pallas.interpreted(jax.make_jaxpr(pull_back)())[0], [])


def _flips(step: Step, base: Twin, *others: Twin) -> bool:
    """Whether a branch is taken at the point that is not taken right beside it."""
    if step.name in STAIRCASES and not step.plumbing:
        return any(not np.array_equal(base(step.outputs[0]), x(step.outputs[0])) for x in others)
    if step.name not in _DECISIONS or not step.inputs or structure.is_inexact(step.inputs[0].value):
        return False
    return any(not np.array_equal(base(step.inputs[0]), other(step.inputs[0])) for other in others)


def _among(start: Step, wanted: list[Step]) -> Iterator[Step]:
    """The wanted steps among a step and its ancestors, nearest first."""
    queue, seen = collections.deque([start]), {start}
    while queue and wanted:
        step = queue.popleft()
        if step in wanted:
            yield step
        parents = dict.fromkeys(cell.step for cell in step.inputs if cell.step not in seen)
        seen.update(filter(None, parents))
        queue.extend(filter(None, parents))


def _is_on_kink(step: Step, base: Twin, up: Twin, down: Twin) -> bool:
    """Whether its outputs bend in proportion to a straight move, not to the move's square."""
    if step.plumbing or not (step.name in _KINKED or structure.has_rule(step.eqn)):
        return False

    def outputs(share: float) -> list[Value]:
        inputs = [
            base(x) + share * np.nan_to_num(up(x) - down(x), posinf=0, neginf=0)
            if structure.is_inexact(x.value)
            else base(x)
            for x in step.inputs
        ]
        return list(filter(structure.is_inexact, Widen().equation(step.eqn, inputs)))

    def bend(share: float) -> tuple[float, float]:
        triples = list(zip(outputs(share), outputs(0), outputs(-share), strict=True))
        moved = sum(np.nansum(abs(a - b) + abs(b - c)) for a, b, c in triples)
        return sum(np.nansum(abs(a - 2 * b + c)) for a, b, c in triples), moved

    # A sixteenth of the move leaves 1/16 of a kink's bend, and 1/256 of a smooth one.
    (long, moved), (short, _) = bend(1 / 2), bend(1 / 32)
    return bool(long > STEP * moved and short > long / 64)
