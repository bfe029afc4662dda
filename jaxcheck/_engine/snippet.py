"""A point as Python source, ready to paste into a test."""

import dataclasses
import functools
import keyword
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.batch import Calls
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import structure

LONGEST_LITERAL = 64
# An array of a new shape cannot be written as a change of the example's, so it may be longer.
LONGEST_NEW_LITERAL = 2048
_UNPRINTABLE, _SAME_HUNT = "<a large array>", "jaxcheck.hunt(...)"
_HUNT_ONLY = "points", "device", "max_memory", "progress"

# Code for some arrays, by their `id`. In it, `{0}` stands for the array of the example.
Recipes = Mapping[int, str]


@dataclasses.dataclass(frozen=True)
class Wrapping:
    """Code for a function made from the user's, whose name `{0}` stands for; and for its `grad`."""

    call: str = "{0}"
    definitions: str = ""
    grad: str = ""


def for_test(f: Callable[..., Any], calls: Calls, row: int, options: Options) -> str:
    return for_call(f, calls.example, calls.call(row)[0], options, {})


def for_call(
    f: Callable[..., Any],
    example: Arguments,
    args: Sequence[Any],
    options: Options,
    recipes: Recipes,
    wrapping: Wrapping | None = None,
) -> str:
    """Lines that repeat the check. What cannot be written out goes by its parameter's name."""
    name, wrapping = _name_of(f), wrapping or Wrapping()
    keywords = _keywords(options, wrapping.grad.format(name))
    call = f"jaxcheck.assert_grads({wrapping.call.format(name)}, *args{keywords})"
    if _UNPRINTABLE in (assignment := _assignment(example, args, recipes)):
        assignment = f"args = {_SAME_HUNT}.worst_args  # Too large to write out."
    return "\n".join(filter(None, (wrapping.definitions, assignment, call)))


def with_hunt(
    code: str, f: Callable[..., Any], example: Arguments, options: Options, more: str
) -> str:
    """Fill in the call of `hunt`, with `more` keywords, where the code needs it."""
    keywords = _keywords(options) + more
    call = f"jaxcheck.hunt({', '.join([_name_of(f), *_names(example)])}{keywords})"
    return code.replace(_SAME_HUNT, call)


def _keywords(options: Options, grad: str = "") -> str:
    sources = {"grad": grad}
    return "".join(
        f", {field.name}={sources.get(field.name) or _source(value) or field.name}"
        for field in dataclasses.fields(options)
        if field.name not in _HUNT_ONLY
        and not _is_same(value := getattr(options, field.name), field.default)
        and not (field.name == "cotangent" and options.grad)
    )


def _names(example: Arguments) -> list[str]:
    return [name + "_" * keyword.iskeyword(name) for name in example.names]


def sharing(args: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """The arguments with the very arrays of `others` where they are equal, for their recipes."""
    tree = trees.flatten(list(args))
    pairs = zip(tree.items, trees.flatten(list(others)).items, strict=True)
    return list(tree.rebuild([(b if _is_same(a.value, b.value) else a).value for a, b in pairs]))


def _name_of(f: Callable[..., Any]) -> str:
    """The function's own name, unless that is of another, as when it wraps a plain version."""
    name, module = getattr(f, "__name__", ""), sys.modules.get(getattr(f, "__module__", ""))
    return name if name.isidentifier() and getattr(module, name, f) is f else "f"


def arguments(calls: Calls, row: int) -> str:
    """An assignment to `args`."""
    return _assignment(calls.example, calls.call(row)[0], {})


def _assignment(example: Arguments, args: Sequence[Any], recipes: Recipes) -> str:
    given, _ = example.build(*example.arrays)
    sources = list(map(functools.partial(_changed, recipes), args, given, _names(example)))
    if len(line := f"args = ({', '.join(sources)}{',' * (len(sources) == 1)})") <= 96:
        return line
    return "args = (\n" + "".join(f"    {source},\n" for source in sources) + ")"


def _changed(recipes: Recipes, value: Any, given: Any, name: str) -> str:
    """Source for a value, which may refer to the `given` one by `name`."""
    if source := _source(value):
        return source
    if _is_same(value, given):
        return name
    if type(value) is dict and all(map(_source, value)):
        items = (
            f"{k!r}: {_changed(recipes, v, given[k], f'{name}[{k!r}]')}"
            for k, v in value.items()
            if not _is_same(v, given[k])
        )
        return f"{{**{name}, {', '.join(items)}}}"
    if type(value) in (list, tuple):
        names = (f"{name}[{n}]" for n in range(len(value)))
        return _sequence(
            type(value), list(map(functools.partial(_changed, recipes), value, given, names))
        )
    if id(value) in recipes:
        return recipes[id(value)].format(name)
    if _is_array(value):
        is_new = value.shape != np.shape(given)
        if is_new or (places := _differences(value, given)).size > LONGEST_LITERAL:
            is_worthwhile = is_new or not trees.Item((), value).is_inexact
            return (is_worthwhile and _array(value, LONGEST_NEW_LITERAL)) or _UNPRINTABLE
        index = tuple(part.tolist() for part in np.unravel_index(places, value.shape))
        index_source = ", ".join(f"jnp.array({part})" for part in index)
        return f"jnp.asarray({name}).at[{index_source}].set({_source(jnp.ravel(value)[places])})"
    # A module or another registered class, which has no literal.
    leaves, structure = jax.tree.leaves(value), f"jax.tree.structure({name})"
    if len(leaves) == 1 and leaves[0] is value:
        if not dataclasses.is_dataclass(value):
            return _UNPRINTABLE
        fields = [f.name for f in dataclasses.fields(value)]
        changes = (
            f"{key}={_changed(recipes, getattr(value, key), getattr(given, key), f'{name}.{key}')}"
            for key in fields
            if not _is_same(getattr(value, key), getattr(given, key))
        )
        return f"dataclasses.replace({name}, {', '.join(changes)})"
    listed = _changed(recipes, leaves, jax.tree.leaves(given), f"jax.tree.leaves({name})")
    return f"jax.tree.unflatten({structure}, {listed})"


def _source(value: Any) -> str | None:
    """Source that stands alone, if a short one can be had."""
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if type(value) in (float, complex):
        return _number(np.asarray(value)[()])
    if _is_array(value):
        return _array(value)
    if type(value) in (list, tuple, dict):
        items = [x for pair in value.items() for x in pair] if type(value) is dict else value
        parts = [part for part in map(_source, items) if part]
        if len(parts) < len(items):
            return None
        if type(value) is dict:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            return "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
        return _sequence(type(value), parts)
    return None


def _sequence(kind: type, parts: list[str]) -> str:
    joined = ", ".join(parts)
    return f"[{joined}]" if kind is list else f"({joined}{',' * (len(parts) == 1)})"


def _array(value: Any, longest: int = LONGEST_LITERAL) -> str | None:
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data, kind = _array(jax.random.key_data(value)), str(jax.random.key_impl(value))
        return data and f"jax.random.wrap_key_data({data}, impl={kind!r})"
    array, module = np.asarray(value), "jnp" if isinstance(value, jax.Array) else "np"
    dtype = f'"{array.dtype}"'
    if array.size > 4 and (array == array.flat[0]).all():
        return f"{module}.full({array.shape}, {_number(array.flat[0])}, {dtype})"
    if array.size > longest or not array.size:
        return None
    return f"{module}.array({_nested(array)}, {dtype})"


def _nested(array: Any) -> str:
    return f"[{', '.join(map(_nested, array))}]" if np.ndim(array) else _number(array[()])


def _number(value: Any) -> str:
    """The fewest digits that give the same number in its dtype."""
    if np.iscomplexobj(value):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return repr(value.item())
    if not np.isfinite(value):
        return f'float("{float(value)}")'
    shortened = (float(f"{float(value):.{digits}g}") for digits in range(1, 18))
    return repr(next(x for x in shortened if value.dtype.type(x) == value))


def _is_array(value: Any) -> bool:
    return trees.Item((), value).is_array


def _is_same(first: Any, second: Any) -> bool:
    ours, theirs = (trees.flatten(tree).items for tree in (first, second))
    return len(ours) == len(theirs) and all(
        a.value is b.value
        or (a.is_array and b.is_array and _are_equal(a.value, b.value))
        or (not a.is_array and type(a.value) is type(b.value) and np.array_equal(a.value, b.value))
        for a, b in zip(ours, theirs, strict=True)
    )


def _are_equal(first: Any, second: Any) -> bool:
    if first.shape != second.shape:
        return False
    # Keys are never changed, only stacked.
    return structure.is_key(first) or not _differences(first, second).size


def _differences(first: Any, second: Any) -> Any:
    first, second = np.asarray(first), np.asarray(second)
    return np.flatnonzero((first != second) & ((first == first) | (second == second)))
