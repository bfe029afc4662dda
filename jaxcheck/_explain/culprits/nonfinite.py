"""The first operation that makes the NaN or inf which reaches the result."""

import itertools
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain.culprits import trail
from jaxcheck._explain.culprits.trail import Element, Operation
from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.tape import Cell, Tape
from jaxcheck._jaxpr.widen import Widen, widened
from jaxcheck._render.text import subscript
from jaxcheck._report import Culprit
from jaxcheck._verify.run import Examination

MOST_TARGETS = 8
# A derivative's first steps directly follow the forward operation on the tape.
NEARBY_STEPS = 8
# How far back to look for the `where` that made a zero cotangent.
ZERO_STEPS = 64


def blame(examination: Examination) -> list[Culprit] | None:
    """Culprits for each bad output, or else each bad gradient; None if a plain run has neither."""
    problem = examination.problem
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
    names = trail.Names(trace.function)
    culprits: dict[Any, Culprit] = {}
    for target in targets[:MOST_TARGETS]:
        path = list(trail.follow(trail.worst_element(target, _badness), _badness))
        if origin := _origin(path):
            operation = names.of(origin.step)
            explanation = _explain(tape, operation, origin, path, is_value)
            culprits.setdefault((operation.name, operation.place), operation.culprit(explanation))
        else:
            cells = tape.inputs[: len(trace.avals)][-len(trace.leaves) :]
            given = {cell: leaf.name for cell, leaf in zip(cells, trace.leaves, strict=True)}
            holder = given.get(path[-1].cell, "a constant or fixed input")
            examination.notes.append(f"{holder} already holds {trail.number(path[-1].value)}.")
    return list(culprits.values())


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


def _explain(
    tape: Tape, operation: Operation, origin: Element, path: list[Element], is_value: bool
) -> str:
    inputs = _forward_inputs(tape, origin, operation) if operation.is_derivative else None
    shown = inputs or trail.operands(origin, _badness)
    listed = ", ".join(trail.number(element.value) for element in shown)
    step = origin.step
    if operation.is_derivative and not inputs:
        cause = f"from {step.name}({listed})"
    else:
        is_elementwise = structure.is_elementwise(step.eqn)
        cause = f"for the input {listed}" if is_elementwise else "on finite inputs"
    element = f" in element {subscript(origin.index)}" if origin.index else ""
    text = f"{operation} gives {trail.number(origin.value)} {cause}{element}"
    text += f", which reaches the {'value' if is_value else 'gradient'}."
    at_zero = any(element.value == 0 for element in shown)
    return " ".join([text, *_remedies(operation, origin, path, at_zero, is_value)])


def _remedies(
    operation: Operation, origin: Element, path: list[Element], at_zero: bool, is_value: bool
) -> list[str]:
    remedies = []
    if operation.forward in ("eigh", "eig", "svd"):
        return [
            "Its derivative divides by the gaps between eigenvalues, and here some are repeated, "
            "or too close for this dtype. Use only the eigenvalues, or break the tie."
        ]
    if _overflows(origin):
        remedies.append(
            f"That is an overflow of {origin.cell.value.dtype}. Rescale or clip the input, or use "
            "a stable form such as jax.nn.sigmoid, softplus or logsumexp."
        )
    if at_zero and operation.forward in ("sqrt", "rsqrt", "pow"):
        remedies.append(
            "A square root, and so a norm, has no slope at zero. Add a small constant under the "
            "root, use optax.safe_norm, or work with the squared norm."
        )
    if not is_value and any(map(_meets_masked_zero, path)):
        remedies.append(
            "It is in the untaken branch of a where, which is still differentiated, and 0 times "
            "NaN or inf is NaN. Make its input safe too: where(ok, g(where(ok, x, 1)), other)."
        )
    return remedies or [
        "Keep its input inside its domain, by clipping it or adding a small constant."
    ]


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
    with jax.enable_x64(True):
        wide = Widen().equation(step.eqn, [widened(cell.value) for cell in step.inputs])
        is_finite = np.isfinite(np.asarray(wide[step.outputs.index(origin.cell)])[origin.index])
    return bool(is_finite) or step.name in ("exp", "exp2", "expm1", "cosh", "sinh")


def _meets_masked_zero(element: Element) -> bool:
    """Whether this NaN is a product or quotient with a zero that a `where` supplied."""
    step = element.cell.step
    if step is None or step.name not in ("mul", "div") or not np.isnan(element.value):
        return False
    zeros = [other for other in trail.operands(element, _is_zero) if other.value == 0]
    paths = (itertools.islice(trail.follow(zero, _is_zero), ZERO_STEPS) for zero in zeros)
    return any(x.cell.step and x.step.name == "select_n" for path in paths for x in path)


def _is_zero(cell: Cell) -> NDArray[Any]:
    is_zero: NDArray[Any] = trail.values_of(cell) == 0
    return is_zero
