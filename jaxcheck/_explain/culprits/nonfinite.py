"""The first operation that makes the NaN or inf which reaches the result."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain.culprits import trail
from jaxcheck._explain.culprits.trail import Element, Operation
from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.tape import Cell, Tape
from jaxcheck._jaxpr.widen import Widen, widened
from jaxcheck._render.text import subscript
from jaxcheck._report import Culprit, Verdict
from jaxcheck._verify.driver import Examination

MOST_TARGETS = 8
# A derivative's first steps directly follow the forward operation on the tape.
NEARBY_STEPS = 8
# How far back to look for the `where` that made a zero cotangent.
ZERO_STEPS = 64
# Eigenvalues this many roundings of the largest apart count as repeated.
TIE_ROUNDINGS = 16
_FROM_TRAINING = " If training put it there, jaxcheck.catch_nan(step) finds the call and the line."


def blame(examination: Examination) -> list[Culprit] | None:
    """Culprits for each bad output, or else each bad gradient; None if a plain run has neither."""
    problem = examination.with_verdict(Verdict.NONFINITE)[0].problem
    assert isinstance(problem.program, TracedProgram)
    trace = problem.program.trace
    inputs = problem.program.native_inputs(problem.points, problem.cotangent)
    tape = Tape(trace.pullback, inputs, keep_rules=False)
    outputs, gradients = tape.outputs[: len(trace.outputs)], tape.outputs[len(trace.outputs) :]
    targets = [cell for cell in outputs if _badness(cell).any()]
    is_value = bool(targets)
    targets = targets or [cell for cell in gradients if _badness(cell).any()]
    if not targets:
        return None
    names = trail.Names(structure.walk(trace.function))
    culprits: dict[Any, Culprit] = {}
    for target in targets[:MOST_TARGETS]:
        path = path_to(target)
        if found := origin_of(tape, names, path, "the value" if is_value else "the gradient"):
            culprits.setdefault((found.name, found.file, found.line), found)
        else:
            cells = tape.inputs[: len(trace.avals)][-len(trace.leaves) :]
            given = {cell: leaf.name for cell, leaf in zip(cells, trace.leaves, strict=True)}
            holder = given.get(path[-1].cell, "a constant or fixed input")
            note = f"{holder} already holds {trail.number(path[-1].value)}."
            examination.notes.append(note + _FROM_TRAINING * (path[-1].cell in given))
            entry = None if is_value else _entry(tape, tape.inputs[len(trace.avals) :], target)
            if entry is not None:
                operation = names.of(entry.step)
                explanation = _explain_entry(names, entry, path[-1])
                found = operation.culprit(explanation)
                culprits.setdefault((found.name, found.file, found.line), found)
    return list(culprits.values())


def path_to(target: Cell) -> list[Element]:
    """From the worst element of a value back to the first that was not finite."""
    return list(trail.follow(trail.worst_element(target, _badness), _badness))


def origin_of(tape: Tape, names: trail.Names, path: list[Element], reached: str) -> Culprit | None:
    """The operation at which the path begins, unless it begins in an input."""
    if (origin := _origin(path)) is None:
        return None
    return names.of(origin.step).culprit(_explain(tape, names, origin, path, reached))


def _badness(cell: Cell) -> NDArray[Any]:
    values = trail.values_of(cell)
    scores: NDArray[Any] = 2 * np.isnan(values) + np.isinf(values)
    return scores


def _origin(path: list[Element]) -> Element | None:
    """Where finite values went bad. An inf that was given, like a mask, is bad only once NaN."""
    if path[-1].cell.step is not None:
        return path[-1]
    made_nan = [element for element in path if np.isnan(element.value)]
    return made_nan[-1] if made_nan and made_nan[-1].cell.step is not None else None


def _entry(tape: Tape, cotangent: list[Cell], target: Cell) -> Element | None:
    """Where a finite cotangent first meets the bad data that reaches a gradient."""
    backward = set(cotangent)
    for step in tape.steps:
        if backward.intersection(step.inputs):
            backward.update(step.outputs)

    def badness(cell: Cell) -> NDArray[Any]:
        return np.asarray(_badness(cell) * (cell in backward))

    last = list(trail.follow(trail.worst_element(target, badness), badness))[-1]
    return last if last.cell.step is not None and last.cell in backward else None


def _explain_entry(names: trail.Names, entry: Element, given: Element) -> str:
    operation = names.of(entry.step)
    kind = "NaN" if np.isnan(given.value) else "inf"
    text = f"{operation} lets {kind} from the data into the gradient, though the value is finite."
    if _meets_masked_zero(names, entry):
        text += (
            f" A where masks its result, but 0 times {kind} is NaN. Replace the {kind} in the data "
            "before this line as well."
        )
    return text


def _explain(
    tape: Tape, names: trail.Names, origin: Element, path: list[Element], reached: str
) -> str:
    operation = names.of(origin.step)
    inputs = _forward_inputs(tape, origin, operation) if operation.is_derivative else None
    shown = inputs or trail.operands(origin, _badness)
    listed = ", ".join(trail.number(element.value) for element in shown)
    step = origin.step
    is_elementwise = structure.is_elementwise(step.eqn)
    if step.name in structure.KERNELS:
        kernel = source.kernel(step.eqn)
        cause = f"from the kernel {kernel.function} ({kernel}) on finite inputs"
    elif operation.is_derivative and not inputs:
        cause = f"from {step.name}" + (f"({listed})" if is_elementwise else " on finite inputs")
    else:
        cause = f"for the input {listed}" if is_elementwise else "on finite inputs"
    element = f" in element {subscript(origin.index)}" if origin.index else ""
    text = f"{operation} gives {trail.number(origin.value)} {cause}{element}"
    text += f", which reaches {reached}."
    causes = [_tie(tape, operation, origin), _overflow(origin), _root(operation, shown)]
    if reached != "the value" and any(_meets_masked_zero(names, x) for x in path):
        causes.append(
            "It is in the untaken branch of a where, which is still differentiated, and 0 times "
            "NaN or inf is NaN. Make its input safe too: where(ok, g(where(ok, x, 1)), other)."
        )
    return " ".join([text, *filter(None, causes)])


def _tie(tape: Tape, operation: Operation, origin: Element) -> str:
    """Words for a decomposition that has two values within rounding of each other."""
    if operation.forward not in ("eigh", "eig", "svd"):
        return ""
    steps = (x for x in tape.steps[: tape.steps.index(origin.step)] if x.name == operation.forward)
    for step in reversed(list(steps)):
        cell = min(
            filter(lambda x: structure.is_inexact(x.value), step.outputs),
            key=lambda x: x.value.ndim,
        )
        values = np.sort(trail.values_of(cell), -1)
        rounding = TIE_ROUNDINGS * epsilon(cell.value.dtype) * np.abs(values).max(-1, keepdims=True)
        if (np.abs(np.diff(values)) <= rounding).any():
            if step.name == "eig":  # Without symmetry, the values alone can fail too.
                return f"Some eigenvalues are repeated here, or too close for {cell.value.dtype}."
            noun = "singular values" if step.name == "svd" else "eigenvalues"
            return (
                f"Its derivative divides by the gaps between {noun}, and here some are repeated, "
                f"or too close for {cell.value.dtype}. Use only the {noun}, or break the tie."
            )
    return ""


def _overflow(origin: Element) -> str:
    if not _overflows(origin):
        return ""
    return f"That is an overflow of {origin.cell.value.dtype}."


def _root(operation: Operation, inputs: list[Element]) -> str:
    values = [element.value for element in inputs]
    is_root = operation.forward == "sqrt" or (operation.forward == "pow" and 0.5 in values)
    if not (is_root and operation.is_derivative and 0 in values):
        return ""
    return (
        "A square root, and so a norm, has no slope at zero. Add a small constant under the "
        "root, use optax.safe_norm, or work with the squared norm."
    )


def _forward_inputs(tape: Tape, origin: Element, operation: Operation) -> list[Element] | None:
    """The inputs of the forward operation, if its derivative was begun right after it."""
    step = origin.step
    position, key = tape.steps.index(step), source.origin_key(step.eqn)
    for earlier in reversed(tape.steps[max(position - NEARBY_STEPS, 0) : position]):
        is_forward = trail.familiar(earlier.name) == operation.forward
        is_forward &= source.origin_key(earlier.eqn) == key
        is_aligned = [x.value.shape for x in earlier.outputs] == [origin.cell.value.shape]
        if is_forward and is_aligned and structure.is_elementwise(earlier.eqn):
            return trail.operands(Element(earlier.outputs[0], origin.index), _badness)
    return None


def _overflows(origin: Element) -> bool:
    step = origin.step
    if not np.isinf(origin.value) or step.plumbing:
        return False
    with devices.in_float64():
        wide = Widen().equation(step.eqn, [widened(cell.value) for cell in step.inputs])
        is_finite = np.isfinite(np.asarray(wide[step.outputs.index(origin.cell)])[origin.index])
    return bool(is_finite) or step.name in ("exp", "exp2", "expm1", "cosh", "sinh")


def _meets_masked_zero(names: trail.Names, element: Element) -> bool:
    """Whether this NaN is a product or quotient with a zero that a `where` supplied."""
    step = element.cell.step
    if step is None or step.name not in ("mul", "div") or not np.isnan(element.value):
        return False
    zeros = [other for other in trail.operands(element, _is_zero) if other.value == 0]
    trails = (itertools.islice(trail.follow(zero, _is_zero), ZERO_STEPS) for zero in zeros)
    paths = (itertools.takewhile(_has_one_zero, x) for x in trails)
    selects = (x.step for path in paths for x in path if x.cell.step and x.step.name == "select_n")
    # The derivative of a maximum also holds a select, which is not the user's `where`.
    return any(names.of(select).forward not in ("max", "min") for select in selects)


def _has_one_zero(element: Element) -> bool:
    """A product of two zeros would be zero without the one that a `where` supplied."""
    if element.cell.step is None or element.step.name != "mul":
        return True
    return sum(x.value == 0 for x in trail.operands(element, _is_zero)) < 2


def _is_zero(cell: Cell) -> NDArray[Any]:
    is_zero: NDArray[Any] = trail.values_of(cell) == 0
    return is_zero
