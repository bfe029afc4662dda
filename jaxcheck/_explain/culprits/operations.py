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

from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain.culprits import trail
from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.tape import Cell, Step, Tape
from jaxcheck._jaxpr.widen import Widen
from jaxcheck._report import Culprit
from jaxcheck._verify.differences import unit_of
from jaxcheck._verify.finding import Finding

# A share of the direction's scale: short enough to be linear, and far above float64 rounding.
STEP = 1e-6
# An operation is named if it accounts for this share of the gap.
SIGNIFICANT = 0.1
MOST_CULPRITS = 3
_KINKED = frozenset({"abs", "max", "min", "clamp", "sign", "sort", "reduce_max", "reduce_min"})
_DECISIONS = frozenset({"select_n", "cond", "while"})

Twin = Callable[[Cell], Value]


def blame(finding: Finding) -> list[Culprit]:
    problem = finding.problem
    assert isinstance(problem.program, TracedProgram)
    program, trace, worst = problem.program, problem.program.trace, finding.worst()
    direction = worst.directions[0]
    length = max(STEP, unit_of(problem, finding.leaf) ** (1 / 3)) * float(direction.scales)
    inputs = problem.program.native_inputs(problem.points, problem.cotangent)
    tape = Tape(trace.function, inputs[: len(trace.avals)], keep_rules=True)
    contributions = _pull_back(tape, finding.leaf - len(trace.leaves), inputs[len(trace.avals) :])

    def twin(distance: float) -> Twin:
        values = [x.copy() for x in problem.points.values]
        speed = direction.vectors[int(direction.numbers)] if direction.vectors else 1
        values[finding.leaf][0, direction.starts : direction.stops] += distance * speed
        return tape.twin(program.wide_inputs(problem.points.at(values)), Widen())

    with jax.enable_x64(True):
        base, up, down = twin(0), twin(length), twin(-length)
        residuals: dict[Step, float] = {}
        for step, weights in contributions.items():
            terms = (w * (np.asarray(up(cell)) - np.asarray(down(cell))) for cell, w in weights)
            residuals[step] = abs(sum(np.nansum(term.real) for term in terms)) / (2 * length)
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
    steps = [step if _is_kinked(step) else next(_among(step, flipped), step) for step in steps]
    steps = list(dict.fromkeys(steps)) or [step for step in flipped if step.plumbing]
    names, kinks = trail.Names(trace.function), sum(map(_is_kinked, steps))
    culprits = [_culprit(names.of(step), step, step in flipped, kinks) for step in steps]
    return list(dict.fromkeys(culprits))[:MOST_CULPRITS]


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
            wide = [np.asarray(w).astype(structure.wide_dtype(w.dtype)) for w in weights]
            contributions[step] = list(zip(outputs + inputs, wide, strict=True))
    return contributions


def _vjp(step: Step, inputs: list[Cell], outputs: list[Cell], cotangent: list[Value]) -> Any:
    def apply(*values: Value) -> list[Value]:
        moving = dict(zip(inputs, values, strict=True))
        results = step.apply(*(moving.get(cell, cell.value) for cell in step.inputs))
        return [results[step.outputs.index(cell)] for cell in outputs]

    return jax.vjp(apply, *(cell.value for cell in inputs))[1](cotangent)


def _flips(step: Step, base: Twin, *others: Twin) -> bool:
    """Whether a branch is taken at the point that is not taken right beside it."""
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


def _is_kinked(step: Step) -> bool:
    # Rules were checked alone before this search, so one that shows up here is on a kink.
    return step.name in _KINKED or step.name in structure.RULES


def _culprit(operation: trail.Operation, step: Step, flips: bool, kinks: int) -> Culprit:
    if step.name == "stop_gradient":
        why = "It cuts a value that a rule needs, so the rule is right once and wrong twice."
        return dataclasses.replace(operation.culprit(f"{operation}. {why}"), kind="stop_gradient")
    if flips:
        why = (
            "It takes one branch at this exact point and another right beside it, and autodiff "
            "sees only the first. Give that branch the right slope as well as the right value, "
            "for instance with a Taylor series."
        )
    elif _is_kinked(step):
        others = (
            "with another kink, but the slopes chosen for the two do not"
            if kinks > 1
            else "out, but the slope chosen for it does not"
        )
        why = (
            f"It is exactly on its kink. The function as a whole is smooth, since the kink cancels "
            f"{others}. Write the function without the kink, or give it a custom_jvp."
        )
    else:
        why = (
            "Its own derivative rule disagrees with how its output really changes on these inputs. "
            "See whether they meet its assumptions, such as symmetry."
        )
    return operation.culprit(f"{operation}. {why}")
