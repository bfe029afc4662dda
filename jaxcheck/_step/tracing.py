"""A step and its arguments as one jaxpr over their arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxcheck._errors import UsageError, one_line
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.trees import Item
from jaxcheck._jaxpr.structure import Jaxpr, Value


@dataclasses.dataclass(frozen=True)
class StepTrace:
    """A function of the step's arguments, traced.

    Attributes:
        places: For each input of the jaxpr, its place among the items of the arguments.
        names: Of the outputs. After the result come the arrays that the step put into its
            arguments, as an NNX step does.
    """

    jaxpr: Jaxpr
    places: list[int]
    inputs: list[Value]
    names: list[str]


def trace(step: Callable[..., Any], arguments: Arguments, subject: str = "the step") -> StepTrace:
    items, names = arguments.tree.items, list[str]()
    places = [n for n, item in enumerate(items) if item.is_array]

    def flat(*inputs: Value) -> list[Value]:
        args, kwargs = arguments.with_items(dict(zip(places, inputs, strict=True)))
        result = step(*args, **kwargs)
        outputs = [(trees.name_of("output", x.path), x) for x in trees.flatten(result).items]
        before = set(map(id, inputs))
        for name, argument in zip(arguments.names, args, strict=True):
            changed = (x for x in trees.flatten(argument).items if id(x.value) not in before)
            outputs += [(trees.name_of(name, x.path), x) for x in changed]
        traced = [(name, item.value) for name, item in outputs if _is_traced(item)]
        names[:] = [name for name, _ in traced]
        return [value for _, value in traced]

    inputs = [items[n].value for n in places]
    try:
        jaxpr = jax.make_jaxpr(flat)(*inputs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UsageError(
            f"jax.jit cannot trace {subject} ({one_line(error).rstrip('.')}). Pass the part that "
            "it can, without the Python code that reads the results."
        ) from error
    return StepTrace(jaxpr, places, inputs, names)


def _is_traced(item: Item) -> bool:
    return item.is_array and isinstance(item.value, jax.core.Tracer)
