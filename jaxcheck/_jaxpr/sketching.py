"""A widened run, one operation at a time, that keeps a sketch of each value and not the value."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import axes, literals, structure
from jaxcheck._jaxpr.structure import Jaxpr, Nesting, Value
from jaxcheck._jaxpr.tape import MOST_STEPS, Cell, Tape, TooLongError
from jaxcheck._jaxpr.widen import Widen, widened

_COPIES = axes.LAYOUTS | {"convert_element_type", "name", "reduce_precision", "stop_gradient"}


@dataclasses.dataclass(eq=False)
class Mark:
    """What is kept of a value that depends on the inputs.

    Attributes:
        nesting: The operation that made it, after those that enclose it. An input has none.
        parents: The marks of its operands.
        round: That of the outermost compiled loop around it, and how many that has if known.
        is_copy: Whether it has the elements of its one parent.
    """

    sketch: Any
    size: int
    nesting: Nesting = ()
    parents: Sequence["Mark"] = ()
    round: tuple[int, int | None] | None = None
    is_copy: bool = False


@dataclasses.dataclass(eq=False)
class _Marked(Cell):
    mark: Mark | None = None


class Sketching(Tape):
    """Call it under `jax.enable_x64`.

    Args:
        moving: The positions of the inputs whose descendants get marks.
        shift: The share of their rounding error by which to move the constants.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        inputs: Sequence[Value],
        moving: Sequence[int],
        sketch: Callable[[Any], Any],
        shift: float = 0.0,
    ) -> None:
        self.marks, self._sketch, self._shift = list[Mark](), sketch, shift
        self._moving = moving
        super().__init__(jaxpr, inputs, keep_rules=False)

    def result(self, position: int) -> Mark | None:
        return getattr(self.outputs[position], "mark", None)

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        """Let each value go after its last use, so that a deep model takes no more memory."""
        if args is self.inputs:
            args = [self._input(cell, n in self._moving) for n, cell in enumerate(args)]
        body = structure.opened(jaxpr)
        constants = map(self.constant, structure.constants(jaxpr), (x.aval for x in body.constvars))
        given = [*constants, *args][-len(body.constvars) - len(body.invars) :]
        values = dict(zip([*body.constvars, *body.invars], given, strict=False))
        users = [*((eqn, eqn.invars) for eqn in body.eqns), (None, body.outvars)]
        last = {x: eqn for eqn, atoms in users for x in atoms if not structure.is_literal(x)}
        for eqn in body.eqns:
            with self.context(eqn):
                outputs = self.equation(eqn, [self.read(values, atom) for atom in eqn.invars])
            values.update(
                pair for pair in zip(eqn.outvars, outputs, strict=True) if pair[0] in last
            )
            for atom in eqn.invars:
                if not structure.is_literal(atom) and last[atom] is eqn:
                    values.pop(atom, None)
        return [self.read(values, atom) for atom in body.outvars]

    def constant(self, value: Value, aval: Any) -> Cell:
        cell = super().constant(value, aval)
        return Cell(self._shifted(cell.value)) if self._shift and literals.is_narrow(aval) else cell

    def _shifted(self, value: Value) -> Value:
        """A table was computed in float32 at least, and may be exact in its own dtype."""
        array = np.asarray(value)
        if array.ndim or not literals.looks_exact(array):
            error = literals.rounding_error(array, np.float32 if array.ndim else array.dtype)
            sign = 1 if zlib.crc32(array.ravel()[:1].tobytes()) & 4 else -1
            return widened(value) + self._shift * sign * error.reshape(array.shape)
        return value

    def _input(self, cell: Cell, moves: bool) -> Cell:
        if not moves or structure.is_key(cell.value):
            return (
                self.constant(cell.value, jax.typeof(cell.value)) if cell.value.ndim == 0 else cell
            )
        self.marks.append(Mark(self._sketch(np.asarray(cell.value)), cell.value.size))
        return _Marked(cell.value, mark=self.marks[-1])

    def _record(self, inputs: list[Cell], plumbing: Any = None) -> list[Cell]:
        if len(self.marks) >= MOST_STEPS:
            raise TooLongError(f"it takes more than {MOST_STEPS:,} operations")
        eqn, values = self._nesting[-1], [cell.value for cell in inputs]
        if plumbing:  # One layer is cut from a stack before it is widened.
            outputs = plumbing(*(map(widened, values) if values[1:] else values))
        else:
            outputs = Widen().equation(eqn, list(map(widened, values)))
        parents = [x.mark for x in inputs if isinstance(x, _Marked) and x.mark]
        is_copy = not plumbing and eqn.primitive.name in _COPIES
        is_copy = is_copy and len(set(map(structure.is_inexact, structure.avals(eqn)))) == 1
        cells: list[Cell] = []
        for y in map(jnp.asarray, outputs) if not eqn.effects else outputs:
            if not parents or isinstance(y, jax.Ref) or structure.is_key(y):
                cells.append(Cell(y))
                continue
            sketch = parents[0].sketch if is_copy else self._sketch(np.asarray(y))
            self.marks.append(Mark(sketch, y.size, self._nesting, parents, self._round, is_copy))
            cells.append(_Marked(y, mark=self.marks[-1]))
        return cells
