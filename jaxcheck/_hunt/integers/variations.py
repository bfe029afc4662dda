"""The example with other indices, counts and masks, and with data missing."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError, one_line
from jaxcheck._hunt.domains import Array, Domain
from jaxcheck._hunt.roles import Roles
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.batch import Calls, stacked
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.sets import SETS
from jaxcheck._inputs.trees import to_host

RANDOM_DRAWS = 8

# New arrays, by their positions among the items of a call.
Change = dict[int, Array]


def of(
    example: Arguments,
    roles: Roles,
    most: int,
    rng: np.random.Generator,
    *,
    with_example: bool = False,
) -> Calls:
    """Each array changed alone, in turns so that each gets its share; then all drawn together."""
    given = {n: example.tree.items[n].value for n in (*roles.domains, *roles.may_be_missing)}
    given = {n: to_host(x) for n, x in given.items()}
    alone = [_changes(n, domain.variations(given[n])) for n, domain in roles.domains.items()]
    alone += [_changes(n, _with_missing(given[n])) for n in roles.may_be_missing]
    in_turns = filter(None, itertools.chain(*itertools.zip_longest(*alone)))
    drawn = (_drawn(roles.domains, given, rng) for _ in range(RANDOM_DRAWS))
    changes: list[Change] = []
    seen = {_key(given)}
    for change in itertools.chain(in_turns, drawn):
        change = {n: on_its_set(example, n, x) for n, x in change.items()}
        if len(changes) < most and (key := _key(given | change)) not in seen:
            seen.add(key)
            changes.append(change)
    return with_changes(example, [{}] * with_example + changes)


def changed(calls: Calls) -> set[int]:
    """The items that differ from the example's at some point."""
    example, points = calls.example, calls.points
    triples = zip(example.checked, points.values, example.point().values, strict=True)
    found = {n for n, x, given in triples if (np.isnan(x) != np.isnan(given)).any()}
    pairs = zip(example.fixed, points.fixed, strict=True)
    varying = itertools.compress(pairs, points.mapped)
    return found | {n for n, x in varying if (x != to_host(example.tree.items[n].value)).any()}


def on_its_set(example: Arguments, item: int, array: Array) -> Array:
    """An array that is held fixed, as the constraint on it would have it."""
    kind = example.fixed_constraints.get(item)
    if kind is None:
        return array
    project = functools.partial(_onto, kind) if isinstance(kind, str) else kind
    try:
        placed = np.asarray(project(jnp.asarray(array))).astype(array.dtype)
    except Exception as error:
        message = f"The constraint on {example.labels[item]} raised {one_line(error)}"
        raise UsageError(message) from error
    if placed.shape != array.shape:
        raise UsageError(
            f"The constraint on {example.labels[item]} returned shape {placed.shape}, not "
            f"{array.shape}. It must map the array to a nearby one on the set."
        )
    return placed


def _onto(kind: str, x: Any) -> Any:
    if kind == "positive":
        return jnp.where(x <= 0, 1, x)
    # Mirror one triangle, since the mean of two integers need not be an integer.
    if kind in ("symmetric", "hermitian"):
        return jnp.where(jnp.tri(x.shape[-1], dtype=bool), x, x.mT)
    return SETS[kind].retract(jnp.asarray(SETS[kind].prepare(x)))


def _changes(item: int, arrays: Iterator[Array]) -> Iterator[Change]:
    return ({item: x} for x in arrays)


def _drawn(domains: dict[int, Domain], given: Change, rng: np.random.Generator) -> Change:
    drawn = {n: domain.drawn(given[n].shape, rng) for n, domain in domains.items()}
    return {n: x.astype(given[n].dtype) for n, x in drawn.items() if x is not None}


def _with_missing(example: Array) -> Iterator[Array]:
    """One element at each end, a whole row, and all."""
    last_row = (-1, ...) if example.ndim else ...
    for place in ((-1,) * example.ndim, (0,) * example.ndim, last_row, ...):
        changed = example.copy()
        changed[place] = np.nan
        yield changed


def _key(arrays: Change) -> int:
    return hash(tuple(x.tobytes() for x in arrays.values()))


def with_changes(example: Arguments, changes: list[Change]) -> Calls:
    base = Calls.around(example, example.point().values).points

    def column(item: int, given: Any, convert: Callable[[Any], Any]) -> Any:
        return stacked([given, *(convert(x[item]) if item in x else given for x in changes)])[1:]

    triples = zip(example.checked, example.leaves, base.values, strict=True)
    values = [column(n, x[0], leaf.flatten) for n, leaf, x in triples]
    mapped = tuple(any(n in change for change in changes) for n in example.fixed)
    pairs = zip(example.fixed, base.fixed, mapped, strict=True)
    fixed = tuple(column(n, x, np.asarray) if varies else x for n, x, varies in pairs)
    return Calls(example, Points(Coordinates(values), fixed, mapped))
