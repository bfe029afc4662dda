"""Taking a call's arguments apart into leaves, and putting them together again."""

import collections
import copy
import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import tree_util
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from jaxcheck._errors import UsageError
from jaxcheck._numerics.arrays import Floats

Path: TypeAlias = tuple[Any, ...]
Rebuild: TypeAlias = Callable[[Iterator[Any]], Any]

ALIGNMENT = 64
# Flax keeps here the state of fp8 layers, whose rules return its next value as its gradient.
OVERWRITTEN = "_overwrite_with_gradient"
# An argument such as a logger may lead to every object of the program.
MOST_OBJECTS_SEARCHED = 200


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A float or complex array among the inputs or the outputs.

    The engine sees it as a flat float64 vector of coordinates, two for each complex element.
    An axis over points may come before those, and before the leaf's own shape.
    """

    path: str
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def coordinates(self) -> int:
        return math.prod(self.shape) * (1 + self.is_complex)

    def flatten(self, array: Any) -> Floats:
        """A new vector, aligned so that JAX can use it on a CPU without another copy."""
        points = np.shape(array)[: np.ndim(array) - len(self.shape)]
        size = math.prod(points) * self.coordinates
        spare = np.empty(size + ALIGNMENT // 8)
        start = -spare.ctypes.data % ALIGNMENT // 8
        flat = spare[start : start + size].reshape(*points, self.coordinates)
        self.unflatten(flat)[...] = array
        return flat

    def unflatten(self, flat: Floats) -> NDArray[Any]:
        array = np.ascontiguousarray(flat).view(np.complex128) if self.is_complex else flat
        return array.reshape((*flat.shape[:-1], *self.shape))

    def flatten_gradient(self, array: Any) -> Floats:
        """JAX's gradient is d/dx - i d/dy, so the slopes along x and y are its conjugate."""
        if array.dtype == np.float64 and not self.is_complex:
            return np.asarray(array).reshape(len(array), -1)
        return self.flatten(np.conj(array) if self.is_complex else array)

    def unflatten_gradient(self, flat: Floats) -> NDArray[Any]:
        array = self.unflatten(flat)
        return np.asarray(np.conj(array)) if self.is_complex else array

    def cast(self, flat: Floats) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return self.unflatten(flat).astype(self.dtype)

    def rounded(self, flat: Floats) -> Floats:
        """The nearest coordinates that the leaf's own dtype holds."""
        return self.flatten(self.cast(flat))


@dataclasses.dataclass(frozen=True)
class Item:
    """Any leaf of a tree. A `setting` is a Python float in a module, such as a dropout rate."""

    path: Path
    value: Any
    is_setting: bool = False

    @property
    def is_opt_in(self) -> bool:
        """Whether it is checked only if `wrt` names it."""
        return self.is_setting or any(getattr(key, "key", 0) == OVERWRITTEN for key in self.path)

    @property
    def is_array(self) -> bool:
        if isinstance(self.value, np.ndarray | np.generic):
            return self.value.dtype.kind in "biufc" or self.is_inexact
        return isinstance(self.value, jax.Array) and not isinstance(self.value, jax.Ref)

    @property
    def is_inexact(self) -> bool:
        value = self.value
        is_typed = isinstance(value, np.ndarray | np.generic | jax.Array)
        if is_typed and not isinstance(value, jax.Ref):
            return bool(jnp.issubdtype(value.dtype, jnp.inexact) and value.size)
        return isinstance(value, float | complex)

    def require_unmasked(self, name: str) -> None:
        if np.ma.is_masked(self.value):
            raise UsageError(
                f"{name} is a masked array, which can only be held fixed. Use its filled() or "
                "compressed() values, or leave it out with wrt and, in a sweep, with in_axes."
            )

    def as_leaf(self, name: str, *, canonical: bool = True) -> Leaf:
        """Describe the item, in the dtype that JAX would give it if `canonical`."""
        self.require_unmasked(name)
        dtype = np.dtype(getattr(self.value, "dtype", type(self.value)))
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype)) if canonical else dtype
        return Leaf(tree_util.keystr(self.path), name, np.shape(self.value), dtype)


@dataclasses.dataclass(frozen=True)
class Tree:
    """A flattened tree. It also opens plain dataclasses and NNX modules, and never alters them."""

    items: list[Item]
    skeleton: Any
    _rebuild: Rebuild

    def rebuild(self, values: Sequence[Any]) -> Any:
        return self._rebuild(iter(values))


def flatten(tree: Any, path: Path = (), *, in_module: bool = False) -> Tree:
    if is_instance(tree, "flax.nnx", "Module") or is_instance(tree, "flax.nnx", "Rngs"):
        return _flatten_nnx(tree, path)
    if _is_plain_dataclass(tree):
        return _flatten_dataclass(tree, path)
    in_module = in_module or is_instance(tree, "equinox", "Module")
    pairs, treedef = tree_util.tree_flatten_with_path(tree, lambda node: node is not tree)
    if pairs and pairs[0][1] is tree:
        return Tree([Item(path, tree, in_module and type(tree) is float)], None, next)
    parts = [flatten(child, path + key, in_module=in_module) for key, child in pairs]
    return _join(parts, treedef, functools.partial(jax.tree.unflatten, treedef))


def _join(parts: list[Tree], skeleton: Any, build: Callable[[list[Any]], Any]) -> Tree:
    rebuilds = [part._rebuild for part in parts]
    return Tree(
        [item for part in parts for item in part.items],
        (skeleton, [part.skeleton for part in parts]),
        lambda values: build([rebuild(values) for rebuild in rebuilds]),
    )


def _holds_floats(value: Any, seen: set[int]) -> bool:
    if (item := Item((), value)).is_array:
        return item.is_inexact
    if id(value) in seen or isinstance(value, str | int | float | type | ModuleType | None):
        return False
    seen.add(id(value))
    slots = getattr(type(value), "__slots__", ())
    members = [*getattr(value, "__dict__", {}).values(), *(getattr(value, x, None) for x in slots)]
    if isinstance(value, Mapping | list | tuple | collections.deque):
        members += value.values() if isinstance(value, Mapping) else value
    return len(seen) < MOST_OBJECTS_SEARCHED and any(_holds_floats(x, seen) for x in members)


def closed_notes(named: Iterable[tuple[str, Item]]) -> list[str]:
    """A note on each container that holds float arrays, but is no pytree."""
    return [
        f"The float arrays inside {name} were not checked, since a {type(item.value).__name__} is "
        "not a pytree. Use a plain dict or a dataclass, or register the class with jax.tree_util."
        for name, item in named
        if not item.is_array and _holds_floats(item.value, set())
    ]


def is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_plain_dataclass(value: Any) -> bool:
    """Whether this is a dataclass that is not registered as a pytree."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return False
    return tree_util.all_leaves([value]) and not is_instance(value, "flax.linen", "Module")


def _flatten_dataclass(instance: Any, path: Path) -> Tree:
    names = [field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name)]

    def build(members: list[Any]) -> Any:
        twin = copy.copy(instance)
        for name, member in zip(names, members, strict=True):
            object.__setattr__(twin, name, member)
        return twin

    parts = [
        flatten(getattr(instance, name), (*path, tree_util.GetAttrKey(name)), in_module=True)
        for name in names
    ]
    tree = _join(parts, type(instance), build)
    if any(item.is_array or isinstance(item.value, jax.Ref) for item in tree.items):
        return tree
    if not any(item.is_inexact for item in tree.items):
        return Tree([Item(path, instance)], None, next)

    def rebuild(values: Iterator[Any]) -> Any:
        """A configuration stays the very object that it was, since it may be a static argument."""
        own = [next(values) for _ in tree.items]
        is_same = all(x is item.value for x, item in zip(own, tree.items, strict=True))
        return instance if is_same else tree.rebuild(own)

    return dataclasses.replace(tree, _rebuild=rebuild)


def _flatten_nnx(module: Any, path: Path) -> Tree:
    """Split, not flatten, so that shared variables and random streams stay shared."""
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(module)
    pairs, treedef = tree_util.tree_flatten_with_path(state)

    def as_attribute(key: Any) -> Any:
        return tree_util.GetAttrKey(key.key) if isinstance(getattr(key, "key", 0), str) else key

    parts = [flatten(x, (*path, *map(as_attribute, keys)), in_module=True) for keys, x in pairs]
    return _join(
        parts,
        graph,
        lambda values: nnx.merge(graph, jax.tree.unflatten(treedef, values), copy=True),
    )


def to_host(array: Any, dtype: Any = None) -> NDArray[Any]:
    """An array as NumPy's, even if other processes hold parts of it. It may be read-only."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array, dtype)


def keys(path: Path) -> tuple[str, ...]:
    return tuple(tree_util.keystr((key,), simple=True) for key in path)


def name_of(root: str, path: Path) -> str:
    """A leaf's name for people: `params/dense/w`."""
    parts = list(keys(path))
    if len(path) > 1 and path[-1] == tree_util.GetAttrKey("value"):  # A boxed Flax variable.
        parts.pop()
    return "/".join([root, *parts])


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"arg{n}" for n in range(count)]


def float_outputs(result: Any, *, has_aux: bool) -> list[Item]:
    """The leaves of a function's result that have a derivative."""
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UsageError(
                "With has_aux=True, f must return a pair (output, aux). "
                "Return a pair, or drop has_aux."
            )
        result = result[0]
    items = flatten(result).items
    if outputs := [item for item in items if item.is_inexact]:
        return outputs
    raise UsageError(
        f"f returned no float output, only {describe(items)}. "
        "Return the loss as a float array with at least one element."
    )


def describe(items: Sequence[Item]) -> str:
    kinds = (
        f"{item.value.dtype}{list(item.value.shape)}"
        if item.is_array
        else type(item.value).__name__
        for item in items
    )
    return ", ".join(list(dict.fromkeys(kinds))[:6]) or "None or empty containers"


def call_tree(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Tree:
    """The arguments with the keywords as one more, so that paths start with a position."""
    try:
        tree = flatten((*args, dict(kwargs or {})))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The arguments are not a valid pytree: {error}") from error
    except RecursionError:
        raise UsageError(
            "An argument contains itself, as a node does that refers to its parent, or is nested "
            "too deeply for Python. Pass the arrays without that reference."
        ) from None
    if any(isinstance(item.value, jax.core.Tracer) for item in tree.items):
        raise UsageError(
            "An argument is a tracer. Call jaxcheck outside jit, vmap and grad, on real arrays."
        )
    return tree
