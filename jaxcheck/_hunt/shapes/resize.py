"""Arguments like the example's, in other shapes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._engine.snippet import Recipes
from jaxcheck._errors import UsageError
from jaxcheck._hunt import domains
from jaxcheck._hunt.domains import Array, Domain, Kind
from jaxcheck._hunt.integers.variations import on_its_set
from jaxcheck._hunt.roles import Roles
from jaxcheck._hunt.shapes.axes import Shapes, Tracer
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.constraints import Constraint
from jaxcheck._inputs.trees import Item, to_host

# An array that lies on one of these sets in the example is drawn on it too.
SHOWN_SETS = "positive_definite", "hermitian", "lower", "upper", "simplex", "unit"


class Resized(NamedTuple):
    """The positional arguments, code for the floats that were drawn, and what the arrays are."""

    args: list[Any]
    recipes: Recipes
    roles: Roles


def resized(
    example: Arguments, roles: Roles, tracer: Tracer, shapes: Shapes, seed: int
) -> Resized | None:
    """None if no arguments of these shapes are valid."""
    items, recipes, fitted = example.tree.items, {}, dict(roles.domains)
    values, uses = [item.value for item in items], tracer.uses(tracer.attempt(shapes).jaxpr)
    pairs = (pair for n, old in tracer.given.items() for pair in zip(old, shapes[n], strict=True))
    changes = dict(sorted((pair for pair in pairs if pair[0] != pair[1]), reverse=True))
    for n, shape in shapes.items():
        given, recipe, array = to_host(items[n].value), "", None
        if n in roles.domains:
            fitted[n] = domain = domains.resized(roles.domains[n], uses[n], changes)
            if shape == given.shape and domain == roles.domains[n]:
                continue
            array = _integers(
                given, roles.domains[n].values[-1], domain, shape, np.random.default_rng([seed, n])
            )
            array = array if array is None else on_its_set(example, n, array.astype(given.dtype))
        elif shape == given.shape:
            continue
        elif kind := _set_of(example, n):
            array = _on_set(kind, items[n], _floats(given, shape, seed + n)[0], example)
        else:
            array, recipe = _floats(given, shape, seed + n)
        if array is None:
            return None
        module = jnp if isinstance(items[n].value, jax.Array) else np
        values[n] = module.asarray(array, given.dtype)
        if recipe:
            name = "jnp" if module is jnp else "np"
            recipes[id(values[n])] = f'{name}.asarray({recipe}, "{given.dtype}")'
    args = list(example.tree.rebuild(values)[:-1])
    return Resized(args, recipes, Roles(fitted, roles.may_be_missing))


def _integers(
    given: Array, last: int, domain: Domain, shape: tuple[int, ...], rng: np.random.Generator
) -> Array | None:
    if domain.kind == Kind.MASK:  # Other masks are a variation of their own.
        corner = np.ix_(
            *(np.arange(new) % old for new, old in zip(shape, given.shape, strict=True))
        )
        return np.asarray(given[corner])
    if domain.kind == Kind.INDICES and not domain.is_unique and given.max() < last:
        # The example has not shown that the last index is valid: f may also read the next.
        domain = dataclasses.replace(domain, values=domain.values[:-1] or domain.values)
    return domain.drawn(shape, rng)


def _floats(given: Array, shape: tuple[int, ...], seed: int) -> tuple[Array, str]:
    """Draws within the range of the example, which keeps most domains; and code for them."""
    parts = np.concatenate(
        [x.ravel() for x in (given.real, given.imag)[: 1 + np.iscomplexobj(given)]]
    )
    parts = parts.astype(float)[np.isfinite(parts)]
    ends = (parts.min(), parts.max()) if parts.size else (0.0, 0.0)
    low, high = sorted(float(f"{x:.3g}") for x in ends)
    if low == high:  # Equal rows would hide a rule that reads the wrong one.
        low, high = sorted((low / 2, low))
    rng, source = np.random.default_rng(seed), f"np.random.default_rng({seed})"
    if np.iscomplexobj(given):
        recipe = f"{source}.uniform({low}, {high}, {(*shape, 2)}) @ [1, 1j]"
        return rng.uniform(low, high, (*shape, 2)) @ [1, 1j], recipe
    return rng.uniform(low, high, shape), f"{source}.uniform({low}, {high}, {shape})"


def _set_of(example: Arguments, n: int) -> Any:
    if n in example.checked and (declared := example.constraints.get(example.checked.index(n))):
        return declared.kind
    item = example.tree.items[n]
    if n in example.fixed_constraints or np.shape(item.value)[-1] < 2 or not np.any(item.value):
        return example.fixed_constraints.get(n)
    for kind in SHOWN_SETS:
        try:
            constraint = _constraint(kind, item, example)
        except UsageError:
            continue
        leaf = item.as_leaf("", canonical=example.canonical)
        if constraint.holds(leaf.flatten(to_host(item.value, leaf.dtype))[None])[0]:
            return kind
    return None


def _on_set(kind: Any, item: Item, array: Array, example: Arguments) -> Array | None:
    drawn = Item(item.path, array.astype(item.value.dtype))
    try:
        constraint = _constraint(kind, drawn, example)
    except UsageError:  # The new shape does not suit the set, as when a matrix is no longer square.
        return None
    leaf = drawn.as_leaf("", canonical=example.canonical)
    placed = constraint.placed(leaf.flatten(array)[None])
    return leaf.cast(placed[0]) if constraint.holds(placed)[0] else None


def _constraint(kind: Any, item: Item, example: Arguments) -> Constraint:
    leaf = item.as_leaf("", canonical=example.canonical)
    return Constraint(kind, leaf, item.value, canonical=example.canonical)
