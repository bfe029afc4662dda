"""The other ways in which a function is called and differentiated."""

import ast
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcheck._engine.snippet import Recipes, Wrapping
from jaxcheck._hunt.transforms import wrappers
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import Options, with_any_cotangent
from jaxcheck._render import text

# The rows of a batch are the example times these. The first set at which f passes is taken.
FACTORS = (1.0, 0.875, 1.125), (1.0, 0.984375, 0.96875), (1.0, 1.0, 1.0)
# So many arguments are each batched alone, and so many leaves and outputs each taken alone.
MOST_ALONE = 3


@dataclasses.dataclass(frozen=True)
class Transform:
    """A call to check, the words for it, and what is needed to print it."""

    words: str
    function: Callable[..., Any]
    args: Sequence[Any]
    options: Options
    wrapping: Wrapping = dataclasses.field(default_factory=Wrapping)
    recipes: Recipes = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Rows:
    """How the rows of a batch differ, so that a rule that mixes them up shows.

    Attributes:
        rolled: The items, such as indices, that are rolled along their first axis.
    """

    example: Arguments
    factors: tuple[float, ...]
    rolled: Collection[int]

    def row(self, n: int, k: int) -> Any:
        value = self.example.tree.items[n].value
        if n in self.rolled:
            return jnp.roll(value, k, 0)
        return self.factors[k] * jnp.asarray(value) if self._is_scaled(n) else value

    def differs(self, n: int) -> bool:
        return n in self.rolled or self._is_scaled(n)

    def stacked(self, positions: Collection[int], axis: int) -> tuple[list[Any], Recipes]:
        values, recipes = [item.value for item in self.example.tree.items], {}
        for n, item in enumerate(self.example.tree.items):
            if item.path[0].idx in positions:
                values[n] = jnp.stack([self.row(n, k) for k in range(len(self.factors))], axis)
                rows = f"[{{0}}] * {len(self.factors)}"
                if n in self.rolled:
                    rows = f"[jnp.roll({{0}}, k, 0) for k in range({len(self.factors)})]"
                elif self._is_scaled(n):
                    rows = f"[k * jnp.asarray({{0}}) for k in {self.factors}]"
                recipes[id(values[n])] = f"jnp.stack({rows}, {axis})"
        return list(self.example.tree.rebuild(values)[:-1]), recipes

    def _is_scaled(self, n: int) -> bool:
        checked = self.example.checked
        return n in checked and checked.index(n) not in self.example.constraints


def transforms(
    f: Callable[..., Any], rows: Rows, outputs: Sequence[int], options: Options
) -> Iterator[Transform]:
    """The likeliest to show a fault first.

    Args:
        outputs: The places of the float outputs among the leaves of the result.
    """
    example = rows.example
    args, plain = example.build(*example.arrays)[0], with_any_cotangent(options)
    arrays = tuple(n for n in range(example.count) if _holds_only_arrays(example, args, n))

    def wrapped(words: str, wrapper: Any, *extra: Any, own: Options = options) -> Transform:
        call = f"{wrapper.__name__}({', '.join(['{0}', *map(repr, extra)])})"
        return Transform(words, wrapper(f, *extra), args, own, Wrapping(call, _source(wrapper)))

    def batched(transform: Transform, positions: Collection[int], axis: int = 0) -> Transform:
        stacked, recipes = rows.stacked(positions, axis)
        return dataclasses.replace(transform, args=stacked, recipes=recipes, options=plain)

    def mapped(words: str, positions: Collection[int], axis: int = 0) -> Transform:
        in_axes = tuple(axis if n in positions else None for n in range(example.count))
        return batched(wrapped(words, wrappers.vmapped, in_axes), positions, axis)

    if arrays:
        yield mapped("under vmap", arrays)
    yield from _pullback_under_vmap(f, example, arrays, outputs, options)
    for leaves in _subsets(example.leaves):
        names = [leaf.name for leaf in leaves]
        own = dataclasses.replace(options, wrt=names)
        yield Transform(f"with only {text.listed(names, 2)} differentiated", f, args, own)
    for n in outputs[:MOST_ALONE] if len(outputs) > 1 else ():
        own = dataclasses.replace(plain, has_aux=False)
        yield wrapped(f"with only output {n} used", wrappers.one_output, n, own=own)
    for positions in _subsets(arrays):
        names = [example.names[n] for n in positions]
        yield mapped(f"under vmap of only {text.listed(names, 2)}", positions)
    yield wrapped("under checkpoint", wrappers.checkpointed)
    if arrays:
        yield batched(wrapped("under scan", wrappers.scanned, arrays), arrays)
    yield wrapped("under jit", wrappers.jitted)
    if arrays and not example.constraints and any(leaf.shape for leaf in example.leaves):
        yield mapped("under vmap over the last axis", arrays, -1)


def _pullback_under_vmap(
    f: Callable[..., Any],
    example: Arguments,
    arrays: Collection[int],
    outputs: Sequence[int],
    options: Options,
) -> Iterator[Transform]:
    argnums = tuple(dict.fromkeys(example.tree.items[n].path[0].idx for n in example.checked))
    # A gradient that is handed in cannot be told from one that stop_gradient has changed.
    if "rev" not in options.modes or options.stop_gradient == "freeze":
        return
    if set(argnums) <= set(arrays) and outputs:
        loss, call = wrappers.weighted(f, tuple(outputs)), f"weighted({{0}}, {tuple(outputs)})"
        plain: dict[str, Any] = {"has_aux": False, "modes": ("rev",), "order": 1}
        plain |= {"wrt": argnums} if options.wrt is None else {}
        own = dataclasses.replace(
            with_any_cotangent(options), grad=wrappers.by_jacrev(loss, argnums), **plain
        )
        sources = _source(wrappers.weighted, wrappers.by_jacrev)
        wrapping = Wrapping(call, sources, f"by_jacrev({call}, {argnums})")
        args = example.build(*example.arrays)[0]
        yield Transform("under vmap of its pullback", loss, args, own, wrapping)


def _subsets(members: Sequence[Any]) -> list[Sequence[Any]]:
    """Each of a few alone, or halves of many; and all but the first."""
    if len(members) > 2 * MOST_ALONE:
        return [members[::2], members[1::2], members[:1]]
    alone: list[Sequence[Any]] = [[x] for x in members[:MOST_ALONE]]
    return [] if len(members) < 2 else alone + [members[1:]] * (len(members) > 2)


def _holds_only_arrays(example: Arguments, args: Sequence[Any], position: int) -> bool:
    """Whether JAX can map the argument, and its constraints would still hold."""
    items = {n: x for n, x in enumerate(example.tree.items) if x.path[0].idx == position}
    own = (example.checked[m] for m, x in example.constraints.items() if callable(x.kind))
    are_arrays = all(x.is_array or (x.is_inexact and not x.is_setting) for x in items.values())
    leaves = [trees.Item((), x) for x in jax.tree.leaves(args[position])]
    is_open = len(leaves) == len(items) > 0 and all(x.is_array or x.is_inexact for x in leaves)
    return are_arrays and is_open and items.keys().isdisjoint(own)


def _source(*functions: Any) -> str:
    """The definitions, without their annotations."""
    module = ast.parse("".join(map(inspect.getsource, functions)))
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    lines = filter(None, ast.unparse(module).splitlines())
    return "\n".join(["import functools", *lines])
