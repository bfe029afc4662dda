"""Which of the arguments are indices, counts, masks, or data that may be missing."""

import dataclasses
from typing import Any

import numpy as np

from jaxcheck._evaluate.tracing import Trace
from jaxcheck._hunt.domains import Domain, domain_of
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.trees import to_host
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.uses import Use, uses


@dataclasses.dataclass(frozen=True)
class Roles:
    """What the arrays among the positional arguments are, by their positions among the items.

    Attributes:
        domains: Of the indices, counts and masks.
        may_be_missing: The floats in which the function looks for NaN.
    """

    domains: dict[int, Domain]
    may_be_missing: list[int]


def roles_of(example: Arguments, trace: Trace | None) -> Roles:
    items, found = example.tree.items, _uses(example, trace)
    arrays = {n: items[n].value for n in found if n in example.labels}
    arrays = {n: x for n, x in arrays.items() if not is_key(x)}
    sizes = {size for x in arrays.values() for size in np.shape(x)}
    fixed = (n for n in example.fixed if n in arrays)
    domains = {n: domain_of(to_host(arrays[n]), found[n], sizes) for n in fixed}
    missing = [n for n in arrays if found[n].is_tested_for_nan and items[n].is_inexact]
    return Roles({n: x for n, x in domains.items() if x}, missing)


def _uses(example: Arguments, trace: Trace | None) -> dict[int, Use]:
    found = {n: Use() for n in example.fixed + example.checked}
    if trace is None:
        return found
    order = list(found)[len(example.fixed) * trace.holds_fixed :]
    places = range(-len(order), 0)
    found |= zip(order, uses(trace.function, places), strict=True)
    in_rules = uses(trace.pullback, [n - len(trace.outputs) for n in places])
    for use, other in zip(map(found.get, order), in_rules, strict=True):
        # That a rule tests for a value does not show that f takes it.
        if use and use.limit:
            use.tested |= {x for x in other.tested if 0 <= x < use.limit}
    return found


def is_key(value: Any) -> bool:
    """Whether it is a random key: a typed one, or two raw words."""
    if not hasattr(value, "dtype"):
        return False
    return structure.is_key(value) or (value.dtype == np.uint32 and value.shape[-1:] == (2,))
