"""The operation at which a gradient loses its precision."""

import collections
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain.culprits import trail
from jaxcheck._explain.culprits.trail import Element
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.precision import FLOAT64, epsilon, float_info
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.random_rounding import RandomRounding
from jaxcheck._jaxpr.tape import Cell, Tape
from jaxcheck._jaxpr.widen import Widen
from jaxcheck._numerics.budget import FULL_PRECISION
from jaxcheck._report import Culprit, Verdict
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure.finding import Finding, Reason
from jaxcheck._verify.measure.noise import PHASES

_SUMS = named(Trait.SUM)
_CASTS = frozenset({"convert_element_type", "reduce_precision"})
# A step that multiplies the relative error by this much cancels; less, and it only accumulates.
CANCELLATION = 8


def spoiled(examination: Examination) -> list[Finding]:
    """The findings that are put down to rounding in the user's own dtype."""
    paths = examination.problem.program.paths
    noisy = (x for x in examination.findings if x.reason == Reason.NOISY)
    in_float64 = [x for x in noisy if paths[x.leaf].native == FLOAT64]
    return examination.with_verdict(Verdict.IMPRECISE) + in_float64


def blame(finding: Finding) -> list[Culprit]:
    """Follow the worst element back, and name the operation that most amplifies its error."""
    problem, program, leaf = finding.problem, finding.problem.program, finding.leaf
    assert isinstance(program, TracedProgram)
    inputs = program.native_inputs(problem.points, problem.cotangent)
    tape = Tape(program.trace.pullback, inputs, keep_rules=False)
    with devices.in_float64():
        # float64 has nothing wider to be compared with, only itself rounded differently.
        is_wide = program.paths[leaf].native == FLOAT64
        replay = RandomRounding(PHASES[0], program.trace.pullback, {}) if is_wide else Widen()
        twin = tape.twin(inputs, replay)

        @functools.cache
        def errors(cell: Cell) -> NDArray[Any]:
            return np.asarray(
                np.nan_to_num(np.abs(1.0 * trail.values_of(cell) - np.asarray(twin(cell))))
            )

        def relative(element: Element) -> float:
            size = max(abs(element.value), abs(np.asarray(twin(element.cell))[element.index]))
            return float(errors(element.cell)[element.index] / size) if size else 0.0

        path = [trail.worst_element(tape.outputs[len(program.outputs) + leaf], errors)]
        chooser = None
        while others := _erring(path[-1], errors):
            if not set(others) & set(trail.operands(path[-1], errors)):
                # The choice may only pass on an earlier loss.
                chooser, path = path[-1], [max(others, key=relative)]
            elif path[-1].step.name in _SUMS:
                path.append(max(others, key=lambda x: errors(x.cell)[x.index]))
            else:
                path.append(max(others, key=relative))
        shares = [*map(relative, path), 0.0]

    if (element := _costliest(path, shares)) is not None:
        position = path.index(element)
        how = _how(element, trail.operands(element, errors), shares[position + 1], shares[position])
    elif (element := chooser) is not None:
        how = f"A rounding in {path[0].cell.value.dtype} changes the comparison that it follows."
    else:
        return []
    operation = trail.Names(structure.walk(program.trace.function)).of(element.step)
    # The widened run is the one remedy that has been tried.
    remedy = "" if is_wide else " In float64 the gradient is right."
    return [operation.culprit(f"precision is lost in {operation}. {how}{remedy}")]


def _erring(element: Element, errors: trail.Badness) -> list[Element]:
    """The operands with an error, or else the floats behind a choice that rounding changed."""
    found = [x for x in trail.operands(element, errors) if errors(x.cell)[x.index]]
    cells = element.step.inputs if element.cell.step and not found else []
    for cell in cells:
        is_choice = cell.value.dtype.kind in "biu"
        if is_choice and errors(cell).any():
            return _erring(trail.worst_element(cell, errors), errors)
    return found


def _costliest(path: list[Element], shares: list[float]) -> Element | None:
    """The element of the path whose operation does most harm, given their relative errors."""
    # An operation in a loop is charged with all its iterations.
    losses: dict[Any, list[tuple[float, int]]] = collections.defaultdict(list)
    for n, element in enumerate(path):
        if element.cell.step is not None:
            # One rounding is no loss, unless it is more than a gradient can bear.
            usual = min(epsilon(element.cell.value.dtype), FULL_PRECISION.native)
            loss = math.log(max(shares[n], usual) / max(shares[n + 1], usual))
            losses[element.cell.step.eqn].append((loss, n))
    if not any(loss > 0 for own in losses.values() for loss, _ in own):
        return None
    # A sum of cotangents has no line of its own, so it yields to an operation that does.
    weights = {eqn: 0.5 if structure.operation_name(eqn) == "add_any" else 1 for eqn in losses}
    eqn = max(losses, key=lambda eqn: weights[eqn] * sum(loss for loss, _ in losses[eqn]))
    worst = max(losses[eqn], key=lambda pair: pair[0])[1]
    # Any other operation only magnifies an error, and the cast that made it is the thing to mend.
    jumps = (path[n] for n in range(worst, len(path)) if shares[n] > CANCELLATION * shares[n + 1])
    casts = (x for x in jumps if x.cell.step and x.step.name in _CASTS)
    return path[worst] if path[worst].step.name in _SUMS else next(casts, path[worst])


def _how(element: Element, operands: list[Element], before: float, after: float) -> str:
    """What the step does to the element, given the relative errors on either side of it."""
    step, dtype, terms = element.step, element.cell.value.dtype, [x.value for x in operands]
    listed = " and ".join(f"{term:.9g}" for term in terms)
    if step.name in _CASTS and terms:
        cast = f"A cast to {dtype}" if step.name == "convert_element_type" else step.name
        return f"{cast} there turns {listed} into {trail.number(element.value)}."
    if step.name in _SUMS and CANCELLATION * abs(element.value) < max(map(abs, terms), default=0):
        is_exp = [x.cell.step is not None and x.step.name == "exp" for x in operands]
        is_expm1 = len(terms) == 2 and any(is_exp) and abs(terms[1 - is_exp.index(True)]) == 1
        return (
            f"Nearly equal numbers cancel there ({listed} leave {trail.number(element.value)})."
            + (" That is exp(x) - 1, which expm1 gives without cancelling." if is_expm1 else "")
        )
    if abs(element.value) < float_info(dtype).tiny and all(terms):
        return f"The result underflows {dtype}."
    if step.name in _SUMS:
        return f"Small terms are lost in a sum kept in {dtype}."
    return (
        f"In {dtype} the relative error goes from {before:.0e} to {after:.0e} there, on {listed}."
    )
