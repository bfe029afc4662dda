"""The operation through which a move of one position reaches another that may not feel it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._explain.culprits import trail
from jaxcheck._explain.culprits.trail import Element
from jaxcheck._jaxpr import axes, structure
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.tape import Cell, Step, Tape
from jaxcheck._jaxpr.widen import Widen, widened
from jaxcheck._leaks.rule import Rule
from jaxcheck._leaks.search import Leak
from jaxcheck._leaks.subject import Subject
from jaxcheck._report import Culprit

Twin = Callable[[Cell], Value]


def blame(subject: Subject, rule: Rule, leak: Leak) -> list[Culprit]:
    assert subject.jaxpr is not None
    sides = [subject.inputs(x) for x in (leak.before, leak.after)]
    tape = Tape(subject.jaxpr, sides[0], keep_rules=False)
    row, *rest = leak.element
    rest.insert(subject.out_axis % len(leak.element), row)
    with jax.enable_x64(True):
        before, after = (tape.twin(list(map(widened, map(jnp.asarray, x))), Widen()) for x in sides)
        path = list(_back(Element(tape.outputs[leak.output], tuple(rest)), before, after))[::-1]
    # A leak through the test of a branch or a loop leaves no trail of values.
    if path[0].cell not in tape.inputs or not path[1:]:
        return []
    place = _first_forbidden(path, subject.axis % len(path[0].index), rule, leak.column)
    names = trail.Names(structure.walk(subject.jaxpr))
    operation = names.of(path[place].step)
    words = f"{operation} is the first to carry position {leak.column} to one that may not have it."
    masks = [x.step for x in path[1:place] if x.step.name == "select_n" and len(x.index) > 1]
    if masks and (mask := names.of(masks[-1])).place != operation.place:
        words += f" The last mask that lets it through is {mask}."
    return [operation.culprit(words)]


def _back(element: Element, before: Twin, after: Twin) -> Iterator[Element]:
    """The element, the operand that changes it most, that one's operand, and so on."""
    found: Element | None = element
    while found is not None:
        yield found
        found = _cause(found, before, after) if found.cell.step else None


def _cause(element: Element, before: Twin, after: Twin) -> Element | None:
    """Take the operands' changed elements over by halves, and follow the half that does more."""
    step = element.step
    cells = [cell for cell in step.inputs if not structure.is_key(cell.value)]
    pairs = {cell: (np.asarray(before(cell)), np.asarray(after(cell))) for cell in cells}
    changed = {x: np.flatnonzero((a != b) & ((a == a) | (b == b))) for x, (a, b) in pairs.items()}
    ends = np.cumsum([0, *map(len, changed.values())])

    def value(count: int) -> Any:
        inputs = {}
        for start, (cell, places) in zip(ends, changed.items(), strict=False):
            old, new = pairs[cell]
            if (taken := places[: max(count - start, 0)]).size:
                inputs[cell] = old.copy()
                inputs[cell].flat[taken] = new.flat[taken]
        arrays = [jnp.asarray(inputs[x] if x in inputs else before(x)) for x in step.inputs]
        outputs = step.plumbing(*arrays) if step.plumbing else Widen().equation(step.eqn, arrays)
        return complex(np.asarray(outputs[step.outputs.index(element.cell)])[element.index])

    low, high = 0, int(ends[-1])
    first, last = value(low), value(high)
    if first == last:
        return None
    while high - low > 1:
        between = value(middle := (low + high) // 2)
        if between == last or abs(between - first) >= abs(last - between):
            high, last = middle, between
        else:
            low, first = middle, between
    number = int(np.searchsorted(ends, low, "right")) - 1
    cell, places = list(changed.items())[number]
    index = np.unravel_index(places[low - ends[number]], cell.value.shape)
    return Element(cell, tuple(map(int, index)))


def _first_forbidden(path: list[Element], axis: int | None, rule: Rule, column: int) -> int:
    """The place on the path of the operation after which the position is a forbidden one.

    The axis of the positions is followed while operations leave it alone. After one that does not,
    any axis as long as the input's may be it. The positions may be gone for a while, as in a loop.
    """
    suspect, first = None, None
    for n in range(1, len(path)):
        element = path[n]
        if axis is not None and (axis := _passed(path[n - 1], element.step, axis)) is not None:
            continue
        suspect, first = suspect or n, first or n
        shape = element.cell.value.shape
        candidates = [m for m, size in enumerate(shape) if size == rule.rows]
        allowed = [m for m in candidates if rule.allows(element.index[m], column)]
        if allowed:
            axis, suspect = allowed[0], None
        elif candidates:
            break
    return suspect or first or len(path) - 1


def _passed(operand: Element, step: Step, axis: int) -> int | None:
    """The axis of the result to which one of the operand leads, position by position."""
    if step.plumbing:
        return None
    if step.name == "reshape":
        after = step.outputs[0].value.shape
        for old, new in axes.reshape_groups(operand.cell.value.shape, after):
            if axis in old:
                size = operand.cell.value.shape[axis]
                return next((m for m in new if after[m] == size), max(new, key=after.__getitem__))
    known = axes.of(step.eqn) if step.name != "concatenate" else None
    return known.passing[step.inputs.index(operand.cell)].get(axis) if known else None
