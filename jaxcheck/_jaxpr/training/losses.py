"""Which output of a step its gradient belongs to, read from what the backward pass goes through."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.analysis import Dependence, FloatDependence, Flow
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting
from jaxcheck._jaxpr.training import roles

_PARAMETER, _OPTIMISER, _BACKWARD, _FIRST_LINE = 1, 2, 4, 3


@dataclasses.dataclass(frozen=True)
class Output:
    """What one output of a step is made from.

    Attributes:
        has_slope: Whether the parameters reach it through floats or rules, and not the optimiser.
        is_stepwise: Whether they reach it only otherwise, as they do an accuracy or a bisection.
        follows_backward: Whether it is made from a gradient, as the norm of one is.
        missing: The lines whose arrays the step differentiates, but which do not lead to it.
        operations: How many of the user's expressions lead to it.
    """

    has_slope: bool
    is_stepwise: bool
    follows_optimiser: bool
    follows_backward: bool
    missing: list[Place]
    operations: int


def outputs(step: Jaxpr, parameters: Collection[int]) -> list[Output]:
    inputs = [_PARAMETER * (n in parameters) for n in range(len(structure.opened(step).invars))]
    marks: dict[Equation, int] = {}
    bits: dict[Any, int] = {}
    differentiated: dict[Any, Place] = {}
    on_arrays: set[Any] = set()
    for nesting in roles.outermost(step, _is_one_operation):
        if roles.is_optimiser(eqn := nesting[-1]):
            marks[eqn] = _OPTIMISER
            continue
        position = source.position(nesting)
        if any(map(roles.is_backward, nesting)):
            marks[eqn] = _BACKWARD
            if position not in differentiated:
                differentiated[position] = source.entry(nesting)[0]
        else:
            marks[eqn] = bits.setdefault(position, 1 << (_FIRST_LINE + len(bits)))
            # A loss and a multiple of it, or its exponential, differ only in scalar operations.
            on_arrays |= {position} if _is_on_arrays(nesting) else set()
    lines = {bits[key]: place for key, place in differentiated.items() if key in on_arrays}
    # A rule may give a slope to comparisons, and a loss may be returned under `stop_gradient`.
    slopes = map(max, Flow(step, inputs).outputs, FloatDependence(step, inputs).outputs)
    masks = Dependence(step, inputs, marks).outputs
    return [
        Output(
            has_slope=bool(slope) and not mask & _OPTIMISER,
            is_stepwise=not slope and mask & (_PARAMETER | _OPTIMISER | _BACKWARD) == _PARAMETER,
            follows_optimiser=bool(mask & _OPTIMISER),
            follows_backward=bool(mask & _BACKWARD),
            missing=list(dict.fromkeys(x for bit, x in lines.items() if not mask & bit)),
            operations=mask.bit_count(),
        )
        for slope, mask in zip(slopes, masks, strict=True)
    ]


def _is_one_operation(eqn: Equation) -> bool:
    return roles.is_optimiser(eqn) or roles.is_library_call(eqn) or not structure.bodies(eqn)


def _is_on_arrays(nesting: Nesting) -> bool:
    is_array = any(getattr(atom.aval, "size", 0) > 1 for atom in nesting[-1].invars)
    return is_array and any(map(roles.is_differentiated, nesting))
