"""Constants that were rounded when the function was traced.

Widening cannot restore them. A constant that the function and its derivative share does no
harm, since both are then exact for the rounded value. One that only the derivative has, such as
2 / sqrt(pi) in the rule for erf, limits how well the two can agree.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Jaxpr, Value

Key = tuple[Any, bytes]

# Constants of these choose a branch or a direction, and never enter a slope.
THRESHOLDS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "nextafter"})


def unshared(function: Jaxpr, pullback: Jaxpr) -> set[Key]:
    """The rounded constants in which `pullback` and `function` may differ."""
    shared = set(_rounded(function, enter_rules=False))
    return (set(_rounded(pullback, enter_rules=True)) - shared) | in_rules(function)


def in_rules(function: Jaxpr) -> set[Key]:
    """The rounded constants of functions with custom rules, which the rules need not share."""
    return {
        key
        for eqn in structure.walk(function)
        if eqn.primitive.name in structure.RULES
        for key in _rounded(eqn.params["call_jaxpr"], enter_rules=True)
    }


def _rounded(jaxpr: Jaxpr, *, enter_rules: bool) -> Iterator[Key]:
    body = structure.opened(jaxpr)
    pairs = list(
        zip(structure.constants(jaxpr), (var.aval for var in body.constvars), strict=False)
    )
    for eqn in body.eqns:
        if eqn.primitive.name not in THRESHOLDS:
            pairs += [(atom.val, atom.aval) for atom in eqn.invars if structure.is_literal(atom)]
        if enter_rules or eqn.primitive.name not in structure.RULES:
            for inner in structure.bodies(eqn):
                yield from _rounded(inner, enter_rules=enter_rules)
    for value, aval in pairs:
        if is_narrow(aval) and not _looks_exact(np.asarray(value, aval.dtype)):
            yield key_of(value, aval)


def is_narrow(aval: Any) -> bool:
    is_ref = structure.is_ref(aval)
    return (
        structure.is_inexact(aval) and aval.dtype != structure.wide_dtype(aval.dtype) and not is_ref
    )


def key_of(value: Value, aval: Any) -> Key:
    return aval.dtype, np.asarray(value, aval.dtype).tobytes()


def _looks_exact(array: Any) -> bool:
    """Whether every entry is a small integer, or has so few bits that it was hardly rounded."""
    info = structure.float_info(array.dtype)
    parts = np.asarray(array, structure.wide_dtype(array.dtype)).ravel().view(np.float64)
    parts = parts[np.isfinite(parts) & (np.abs(parts) != float(info.max))]
    is_short = np.frexp(parts)[0] * 2.0 ** max(2, info.nmant - 11) % 1 == 0
    return bool(np.all(is_short | ((parts % 1 == 0) & (np.abs(parts) <= 2**info.nmant))))
