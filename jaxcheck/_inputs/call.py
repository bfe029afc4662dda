"""The user's function as a function of flat lists of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.trees import Item, Leaf
from jaxcheck._jaxpr.structure import Value


class FlatCall:
    """Takes the checked arrays and the fixed ones, and returns the float outputs.

    Attributes:
        outputs: The outputs of the latest call.
        paths: Where each of those stood in the result.
        notes: On the arrays, among the arguments and the result, that cannot be reached.
    """

    outputs: list[Leaf]
    paths: list[trees.Path]

    def __init__(self, f: Callable[..., Any], arguments: Arguments, *, has_aux: bool) -> None:
        self._f = f
        self.arguments = arguments
        self.has_aux = has_aux
        self.notes = arguments.notes

    def __call__(self, checked: Sequence[Value], fixed: Sequence[Value]) -> list[Value]:
        return [jnp.asarray(item.value) for item in self.describe(checked, fixed)]

    def result(self, checked: Sequence[Value], fixed: Sequence[Value]) -> Any:
        args, kwargs = self.arguments.build(self.arguments.on_sets(checked), fixed)
        return self._f(*args, **kwargs)

    def items(self, checked: Sequence[Value], fixed: Sequence[Value]) -> list[Item]:
        return trees.float_outputs(self.result(checked, fixed), has_aux=self.has_aux)

    def describe(self, checked: Sequence[Value], fixed: Sequence[Value]) -> list[Item]:
        """Call the function, and remember what it returned."""
        result = self.result(checked, fixed)
        items = trees.float_outputs(result, has_aux=self.has_aux)
        everything = trees.flatten(result[0] if self.has_aux else result).items
        named = ((trees.name_of("output", item.path), item) for item in everything)
        self.notes = self.arguments.notes + trees.closed_notes(named)
        self.paths = [item.path for item in items]
        self.outputs = [
            item.as_leaf(trees.name_of("output", item.path), canonical=self.arguments.canonical)
            for item in items
        ]
        return items
