"""Running a jaxpr one operation at a time, and keeping every value for inspection."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxcheck._jaxpr import rules, structure
from jaxcheck._jaxpr.replay import Replay, placed
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value
from jaxcheck._jaxpr.unmapped import unmapped
from jaxcheck._jaxpr.widen import Widen

MOST_STEPS = 200_000
# XLA takes many seconds to compile one operation with thousands of operands.
ROWS_PER_STACK = 64


class TooLongError(Exception):
    """The program takes too many steps to follow one by one."""


@dataclasses.dataclass(eq=False)
class Cell:
    """A value, and the step that made it. Inputs and constants have none."""

    value: Value
    step: "Step | None" = None


@dataclasses.dataclass(eq=False)
class Step:
    """One operation that ran.

    Attributes:
        nesting: The calls and loops that enclose it, outermost first, and then its own equation.
        plumbing: For the slicing and stacking of a scan, and the test of a branch, the function
            that it computes; its equation is then that of the scan or branch.
    """

    nesting: tuple[Equation, ...]
    inputs: list[Cell]
    outputs: list[Cell]
    plumbing: Callable[..., list[Value]] | None = None

    @property
    def eqn(self) -> Equation:
        return self.nesting[-1]

    @property
    def name(self) -> str:
        return structure.operation_name(self.eqn)

    def apply(self, *values: Value) -> list[Value]:
        return self.plumbing(*values) if self.plumbing else structure.bind(self.eqn, values)


class Tape(Replay):
    """The steps of one run, with loops unrolled and only the branches taken.

    Args:
        keep_rules: Whether whatever has a derivative rule of its own stays a single step.
    """

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Value], *, keep_rules: bool) -> None:
        self._jaxpr, self._keep_rules = jaxpr, keep_rules
        self._nesting: tuple[Equation, ...] = ()
        # The current round of the outermost loop, and that loop's length.
        self._round: tuple[int, int | None] | None = None
        self.steps: list[Step] = []
        self.inputs = [Cell(jnp.asarray(value)) for value in placed(jaxpr, inputs)]
        self.outputs: list[Cell] = self.run(jaxpr, self.inputs)

    def constant(self, value: Value, aval: Any) -> Cell:
        return Cell(value if isinstance(value, jax.Array) else jnp.asarray(value, aval.dtype))

    def equation(self, eqn: Equation, inputs: list[Cell]) -> list[Cell]:
        name, outer, outer_round = eqn.primitive.name, self._nesting, self._round
        if name in structure.PRINTS:
            return []
        self._nesting = (*outer, eqn)
        try:
            call = structure.as_call(eqn)
            if call and (not self._keep_rules or structure.is_plain_call(eqn)):
                return self.run(call.jaxpr, call.select(inputs))
            if name == "cond" and not call:
                return self.run(eqn.params["branches"][self._decide(inputs[0])], inputs[1:])
            if name == "shard_map" and (whole := self._unmapped(eqn)):
                outputs = self.run(whole, [self._resharded(x, PartitionSpec()) for x in inputs])
                specs = (var.aval.sharding.spec for var in eqn.outvars)
                return list(map(self._resharded, outputs, specs))
            if name == "scan":
                return self._scan(eqn, inputs)
            if name == "while" and not structure.is_vmapped_loop(eqn):
                return self._while(eqn, inputs)
            return self._record(inputs)
        finally:
            self._nesting, self._round = outer, outer_round

    def twin(self, inputs: Sequence[Value], replay: Widen) -> Callable[[Cell], Value]:
        """Take the same steps from other inputs, widened. Call it under `jax.enable_x64`."""
        # As NumPy arrays they would be taken for constants, and rounded to their own dtypes.
        arrays = placed(self._jaxpr, list(map(jnp.asarray, inputs)))
        values = dict(zip(self.inputs, arrays, strict=True))

        def read(cell: Cell) -> Value:
            return replay.constant(values.get(cell, cell.value), jax.typeof(cell.value))

        for step in self.steps:
            wide = [jnp.asarray(read(cell)) for cell in step.inputs]
            outputs = step.plumbing(*wide) if step.plumbing else replay.equation(step.eqn, wide)
            values.update(zip(step.outputs, outputs, strict=True))
        return read

    def _record(self, inputs: list[Cell], plumbing: Any = None) -> list[Cell]:
        if len(self.steps) >= MOST_STEPS:
            raise TooLongError(f"it takes more than {MOST_STEPS:,} operations")
        step = Step(self._nesting, inputs, [], plumbing)
        step.outputs = [Cell(value, step) for value in step.apply(*(x.value for x in inputs))]
        self.steps.append(step)
        return step.outputs

    def _unmapped(self, eqn: Equation) -> Jaxpr | None:
        inner = structure.walk(eqn.params["jaxpr"])
        return (
            None if self._keep_rules and any(map(rules.has_outside_rule, inner)) else unmapped(eqn)
        )

    def _resharded(self, cell: Cell, spec: PartitionSpec) -> Cell:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return cell
        return self._record([cell], lambda value: [jax.sharding.reshard(value, spec)])[0]

    def _decide(self, test: Cell) -> int:
        return int(self._record([test], lambda value: [value])[0].value)

    def _scan(self, eqn: Equation, inputs: list[Cell]) -> list[Cell]:
        constants, carries = structure.scan_layout(eqn)
        carry, rows = inputs[constants : constants + carries], {}
        order, outer = range(eqn.params["length"]), self._round
        for position in reversed(order) if eqn.params["reverse"] else order:
            self._round = outer or (position, len(order))
            take = functools.partial(_take_row, position)
            row = [self._record([xs], take)[0] for xs in inputs[constants + carries :]]
            outputs = self.run(eqn.params["jaxpr"], [*inputs[:constants], *carry, *row])
            carry, rows[position] = outputs[:carries], outputs[carries:]
        self._round = outer
        columns = zip(*(rows[position] for position in order), strict=True)
        return carry + [self._record(list(column), _stack)[0] for column in columns]

    def _while(self, eqn: Equation, inputs: list[Cell]) -> list[Cell]:
        for_condition, for_body, carry = structure.split_while(eqn, inputs)
        outer, rounds = self._round, itertools.count()
        while self._decide(self.run(eqn.params["cond_jaxpr"], for_condition + carry)[0]):
            self._round = outer or (next(rounds), None)
            carry = self.run(eqn.params["body_jaxpr"], for_body + carry)
        return carry


def _take_row(position: int, rows: Value) -> list[Value]:
    return [jax.lax.dynamic_index_in_dim(rows, position, keepdims=False)]


def _stack(*rows: Value) -> list[Value]:
    starts = range(0, len(rows), ROWS_PER_STACK)
    return [jnp.concatenate([jnp.stack(rows[n : n + ROWS_PER_STACK]) for n in starts])]
