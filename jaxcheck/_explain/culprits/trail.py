"""Following one bad element back through a tape, and naming the steps on the way."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._jaxpr import rules, source, structure
from jaxcheck._jaxpr.precision import double_dtype
from jaxcheck._jaxpr.structure import Equation
from jaxcheck._jaxpr.tape import Cell, Step
from jaxcheck._report import Culprit

Index = tuple[int, ...]
# Scores each element of a value: zero if it is fine, and higher the worse it is.
Badness = Callable[[Cell], NDArray[Any]]

_INCIDENTAL = frozenset({"convert_element_type", "broadcast_in_dim", "jit", "reshape", "squeeze"})
_FAMILIAR = {"select_n": "where", "integer_pow": "pow", "logistic": "sigmoid", "add_any": "add"}


@dataclasses.dataclass(frozen=True)
class Element:
    cell: Cell
    index: Index

    @property
    def step(self) -> Step:
        """The step that made it. An input or a constant has none to give."""
        assert self.cell.step is not None
        return self.cell.step

    @property
    def value(self) -> Any:
        return values_of(self.cell)[self.index]


def values_of(cell: Cell) -> NDArray[Any]:
    return np.asarray(cell.value).astype(double_dtype(cell.value.dtype))


def worst_element(cell: Cell, badness: Badness) -> Element:
    scores = badness(cell)
    return Element(cell, tuple(map(int, np.unravel_index(np.argmax(scores), scores.shape))))


def operands(element: Element, badness: Badness) -> list[Element]:
    """The float elements that an element was made from; the worst of each, if there are many."""
    step = element.cell.step
    if step is None:
        return []
    cells = step.inputs
    if step.plumbing and len(cells) > 1:  # The rows of a scan, stacked.
        return [Element(cells[element.index[0]], element.index[1:])]
    if step.plumbing or not structure.is_elementwise(step.eqn):
        return [_source(cell, element, badness) for cell in cells if _has_floats(cell)]
    if step.name == "select_n":
        cells = [cells[1 + int(_aligned(cells[0], element.index).value)]]
    return [_aligned(cell, element.index) for cell in cells if _has_floats(cell)]


def follow(element: Element, badness: Badness) -> Iterator[Element]:
    """The element, its worst operand, that one's worst operand, and so on while they are bad."""
    while True:
        yield element
        scored = [(badness(other.cell)[other.index], other) for other in operands(element, badness)]
        score, element = max(scored, key=lambda pair: pair[0], default=(0, element))
        if not score:
            return


def _has_floats(cell: Cell) -> bool:
    return structure.is_inexact(cell.value) and cell.value.size > 0


def _aligned(cell: Cell, index: Index) -> Element:
    pairs = zip(index, cell.value.shape, strict=False)
    return Element(cell, tuple(min(n, size - 1) for n, size in pairs))


def _source(cell: Cell, result: Element, badness: Badness) -> Element:
    """The element that was copied to `result`, if one was; else the worst."""
    values, wanted = values_of(cell), result.value
    is_copy = np.isnan(values) if np.isnan(wanted) else values == wanted
    if is_copy.any():
        return worst_element(cell, lambda cell: np.where(is_copy, badness(cell) + 1, 0))
    return worst_element(cell, badness)


@dataclasses.dataclass(frozen=True)
class Operation:
    """A step as the user knows it: by the forward operation that it belongs to.

    Attributes:
        is_derivative: Whether the step is part of that operation's derivative.
        within: The library function that the user called, if it has another name.
    """

    forward: str
    is_derivative: bool
    within: str
    place: source.Place
    rule: rules.Rule | None

    @property
    def name(self) -> str:
        return f"{self.forward} in {self.within}" if self.within else self.forward

    def __str__(self) -> str:
        if self.rule and self.is_derivative:
            called = f", called at {self.place}" if self.place.file else ""
            return f"the {self.rule.kind} rule ({self.rule.derivative}) of {self.name}{called}"
        where = f" at {self.place}" if self.place.file else ""
        return f"{'the derivative of ' if self.is_derivative else ''}{self.name}{where}"

    def culprit(self, explanation: str) -> Culprit:
        if self.rule and self.is_derivative and not self.rule.derivative.package:
            where = self.rule.derivative
            return Culprit("rule", self.name, where.file, where.line, explanation)
        return Culprit("operation", self.name, self.place.file, self.place.line, explanation)


class Names:
    """Maps the steps of a function or of its pullback to the function's own operations."""

    def __init__(self, function: Iterable[Equation]) -> None:
        self._forward: dict[Any, list[Equation]] = {}
        for eqn in function:
            self._forward.setdefault(source.origin_key(eqn), []).append(eqn)

    def of(self, step: Step) -> Operation:
        candidates: list[Equation] = []
        for eqn in reversed(step.nesting):
            if candidates := self._forward.get(source.origin_key(eqn), []):
                break
        is_same = any(structure.operation_name(eqn) == step.name for eqn in candidates)
        telling = [eqn for eqn in candidates if structure.operation_name(eqn) not in _INCIDENTAL]
        forward = step.eqn if is_same else (telling or candidates or [step.eqn])[-1]
        name = structure.operation_name(forward)
        rule = rules.rule(forward) if structure.is_custom(forward) else None
        name = rule.name if rule else familiar(name)
        place, within = source.entry(step.nesting)
        is_derivative = bool(candidates) and not is_same
        if rule and rule.function.package == "jax" and not structure.is_custom(step.eqn):
            # JAX's own rule computes the value too, and all its steps share the caller's line.
            return Operation(familiar(step.name), False, within or name.lstrip("_"), place, None)
        if re.fullmatch("a(sin|cos|tan)[h2]?", name):  # jax.numpy spells these another way.
            within = within or f"arc{name[1:]}"
        if within and step.name == "add_any":  # A sum of cotangents belongs to no one operation.
            name = within
        return Operation(name, is_derivative, "" if within in name else within, place, rule)


def familiar(primitive: str) -> str:
    return _FAMILIAR.get(primitive, primitive)


def number(value: Any) -> str:
    return f"{value:.6g}"
