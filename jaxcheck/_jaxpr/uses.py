"""What a function does with each of its inputs, which shows the values that it can take."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.abstract import LAYOUTS, NOTHING, Abstract, Facts, joined
from jaxcheck._jaxpr.branches import COMPARISONS, is_nan_test
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# Each element of their results is an element of one of their inputs.
_PICKS = frozenset({"clamp", "concatenate", "max", "min", "pad", "select_n", "stack"})


@dataclasses.dataclass
class Use:
    """What is done with one input.

    Attributes:
        limit: It is an index, a label or a length that stays below this.
        total: It holds the sizes of groups among this many rows.
        is_summed: Running sums are taken of it, as of counts.
        is_looked_up: It alone picks the rows of an array.
        is_sorted: It is promised to be sorted.
        is_unique: It is promised to have no repeats.
        tested: The integers with which it is compared.
        is_tested_for_nan: Whether the user's code looks for NaN in it.
    """

    limit: int | None = None
    total: int | None = None
    is_summed: bool = False
    is_looked_up: bool = False
    is_sorted: bool = False
    is_unique: bool = False
    tested: set[int] = dataclasses.field(default_factory=set)
    is_tested_for_nan: bool = False


class _From(NamedTuple):
    """A value comes from an input, unchanged if `is_exact`, and as this part of an index."""

    input: int
    is_exact: bool = True
    component: int | None = None


class _Between(NamedTuple):
    """A value holds known integers."""

    least: int
    most: int


def uses(jaxpr: Jaxpr, positions: Sequence[int]) -> list[Use]:
    """The uses of the inputs at these positions, counted back from the last as in Python."""
    found, count = _Uses(len(positions)), -min(positions, default=0)
    facts = {position: frozenset({_From(n)}) for n, position in enumerate(positions)}
    found.run(jaxpr, [facts.get(position, NOTHING) for position in range(-count, 0)])
    return found.uses


class _Uses(Abstract):
    def __init__(self, count: int) -> None:
        self.uses = [Use() for _ in range(count)]

    def constant(self, value: Value) -> Facts:
        is_integer = str(getattr(value, "dtype", type(value).__name__)).startswith(("int", "uint"))
        if not (is_integer and np.size(value) and getattr(value, "is_fully_addressable", True)):
            return NOTHING
        values = np.asarray(value[...] if hasattr(value, "at") else value)
        return frozenset({_Between(int(values.min()), int(values.max()))})

    def primitive(self, nesting: Nesting, inputs: list[Facts]) -> Facts:
        eqn = nesting[-1]
        self._record(nesting, inputs)
        name, output = eqn.primitive.name, eqn.outvars[0].aval if eqn.outvars else None
        if output is None or str(getattr(output, "dtype", "bool")) == "bool":
            return NOTHING
        if name == "iota":
            return frozenset({_Between(0, output.shape[eqn.params["dimension"]] - 1)})
        if name in LAYOUTS or (name == "sort" and len(inputs) == 1):
            return inputs[0]
        origins = [[x for x in facts if isinstance(x, _From)] for facts in inputs]
        if name == "concatenate" and output.shape[-1] == len(inputs):
            return frozenset(x._replace(component=n) for n, xs in enumerate(origins) for x in xs)
        if name in _PICKS:
            return joined(list(map(frozenset, origins)))
        if structure.is_inexact(output):
            pairs = zip(origins, eqn.invars, strict=True)
            is_aligned = structure.is_elementwise(eqn)
            origins = [xs for xs, x in pairs if is_aligned and x.aval.shape == output.shape]
        return frozenset(_From(x.input, is_exact=False) for xs in origins for x in xs)

    def cond(self, nesting: Nesting, inputs: list[Facts]) -> list[Facts]:
        self._below(inputs[0], len(nesting[-1].params["branches"]))
        return super().cond(nesting, inputs)

    def _record(self, nesting: Nesting, inputs: list[Facts]) -> None:
        eqn, name = nesting[-1], nesting[-1].primitive.name
        if is_nan_test(nesting):
            self._tested_for_nan(nesting, inputs[0])
        elif name in COMPARISONS:
            self._compared(nesting, inputs)
        elif name == "gather" or name.startswith("scatter"):
            self._indexed(eqn, inputs[1])
        elif name == "dynamic_slice":
            room = np.subtract(eqn.invars[0].aval.shape, eqn.params["slice_sizes"])
            for facts, last in zip(inputs[1:], room.tolist(), strict=False):
                self._below(facts, last + 1)
        elif name == "ragged_dot_general":
            (axis,) = eqn.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
            for use, _ in self._of(inputs[2]):
                use.total = eqn.invars[0].aval.shape[axis]
        elif name == "cumsum":
            for use, _ in self._of(inputs[0], exactly=False):
                use.is_summed = True

    def _of(self, facts: Facts, *, exactly: bool = True) -> Iterator[tuple[Use, _From]]:
        origins = (x for x in facts if isinstance(x, _From))
        return ((self.uses[x.input], x) for x in origins if x.is_exact or not exactly)

    def _below(self, facts: Facts, limit: int) -> None:
        for use, _ in self._of(facts):
            use.limit = min(limit, use.limit or limit)

    def _indexed(self, eqn: Equation, facts: Facts) -> None:
        numbers, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
        is_gather = eqn.primitive.name == "gather"
        axes = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
        limits = [shape[n] + 1 - (eqn.params["slice_sizes"][n] if is_gather else 1) for n in axes]
        is_alone = len(axes) == 1 and not numbers.operand_batching_dims
        for use, origin in self._of(facts):
            is_known = origin.component is not None and origin.component < len(limits)
            limit = limits[origin.component or 0] if is_known else min(limits, default=1)
            self._below(frozenset({origin}), limit)
            use.is_looked_up |= is_alone
            use.is_sorted |= is_alone and eqn.params["indices_are_sorted"]
            is_single = math.prod(eqn.invars[1].aval.shape) == 1
            use.is_unique |= is_alone and eqn.params["unique_indices"] and not is_single

    def _compared(self, nesting: Nesting, inputs: list[Facts]) -> None:
        name = nesting[-1].primitive.name
        for side, (own, other) in enumerate((inputs, inputs[::-1])):
            for known in (x for x in other if isinstance(x, _Between)):
                if known.least == 0 < known.most:  # As in one_hot, or a mask from lengths.
                    is_length = name in (("gt", "le"), ("lt", "ge"))[side]
                    self._below(own, known.most + 1 + is_length)
                elif known.least == known.most and source.callee(nesting) in ("", name):
                    # Both sides of an ordering, as -1 and 0 are of `ids >= 0`.
                    beyond = (name in ("gt", "le")) - (name in ("lt", "ge"))
                    for use, _ in self._of(own):
                        use.tested |= {known.least, known.least + beyond * (1 - 2 * side)}

    def _tested_for_nan(self, nesting: Nesting, facts: Facts) -> None:
        through = source.callee(nesting)
        # The test for NaN in one of our own constraints has no line of the user's.
        is_direct = not through and source.entry(nesting)[0].file
        if is_direct or "nan" in through or "finite" in through:
            for use, _ in list(self._of(facts)) or self._of(facts, exactly=False):
                use.is_tested_for_nan = True
