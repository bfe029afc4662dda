"""A point as Python source, ready to paste into a test."""

import dataclasses
import keyword
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._inputs import trees
from jaxcheck._inputs.batch import Calls
from jaxcheck._inputs.options import Options

LONGEST_LITERAL = 64
_UNPRINTABLE = "<a large array>"
_HUNT_ONLY = "points", "device", "max_memory", "progress"


def for_test(f: Callable[..., Any], calls: Calls, row: int, options: Options) -> str:
    """Lines that repeat the check. What cannot be written out goes by its parameter's name."""
    keywords = [
        f", {field.name}={_source(value) or field.name}"
        for field in dataclasses.fields(options)
        if field.name not in _HUNT_ONLY
        and not _is_same(value := getattr(options, field.name), field.default)
        and not (field.name == "cotangent" and options.grad)
    ]
    call = f"jaxcheck.assert_grads({_name_of(f)}, *args{''.join(keywords)})"
    if _UNPRINTABLE in (assignment := arguments(calls, row)):
        assignment = "args = jaxcheck.hunt(...).worst_args  # Too large to write out."
    return f"{assignment}\n{call}"


def _name_of(f: Callable[..., Any]) -> str:
    """The function's own name, unless that is of another, as when it wraps a plain version."""
    name, module = getattr(f, "__name__", ""), sys.modules.get(getattr(f, "__module__", ""))
    return name if name.isidentifier() and getattr(module, name, f) is f else "f"


def arguments(calls: Calls, row: int) -> str:
    """An assignment to `args`."""
    example = calls.example
    given, _ = example.build(*example.arrays)
    names = (name + "_" * keyword.iskeyword(name) for name in example.names)
    sources = list(map(_changed, calls.call(row)[0], given, names))
    if len(line := f"args = ({', '.join(sources)}{',' * (len(sources) == 1)})") <= 96:
        return line
    return "args = (\n" + "".join(f"    {source},\n" for source in sources) + ")"


def _changed(value: Any, given: Any, name: str) -> str:
    """Source for a value, which may refer to the `given` one by `name`."""
    if source := _source(value):
        return source
    if _is_same(value, given):
        return name
    if type(value) is dict and all(map(_source, value)):
        items = (
            f"{k!r}: {_changed(v, given[k], f'{name}[{k!r}]')}"
            for k, v in value.items()
            if not _is_same(v, given[k])
        )
        return f"{{**{name}, {', '.join(items)}}}"
    if type(value) in (list, tuple):
        names = (f"{name}[{n}]" for n in range(len(value)))
        return _sequence(type(value), list(map(_changed, value, given, names)))
    if _is_array(value):
        places = np.flatnonzero(np.asarray(value) != np.asarray(given))
        if places.size > LONGEST_LITERAL:
            return _UNPRINTABLE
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
            f"{key}={_changed(getattr(value, key), getattr(given, key), f'{name}.{key}')}"
            for key in fields
            if not _is_same(getattr(value, key), getattr(given, key))
        )
        return f"dataclasses.replace({name}, {', '.join(changes)})"
    listed = _changed(leaves, jax.tree.leaves(given), f"jax.tree.leaves({name})")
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


def _array(value: Any) -> str | None:
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data, kind = _array(jax.random.key_data(value)), str(jax.random.key_impl(value))
        return data and f"jax.random.wrap_key_data({data}, impl={kind!r})"
    array, module = np.asarray(value), "jnp" if isinstance(value, jax.Array) else "np"
    dtype = f'"{array.dtype}"'
    if array.size > 4 and (array == array.flat[0]).all():
        return f"{module}.full({array.shape}, {_number(array.flat[0])}, {dtype})"
    if array.size > LONGEST_LITERAL or not array.size:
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
        or (not a.is_inexact and a.is_array and b.is_array)  # Such arrays are never changed.
        or (type(a.value) is type(b.value) and bool(np.array_equal(a.value, b.value)))
        for a, b in zip(ours, theirs, strict=True)
    )
