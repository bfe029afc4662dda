"""Constants that were rounded when the function was traced.

Widening cannot restore them. A constant that the function and its derivative share does no
harm, since both are then exact for the rounded value. One that only the derivative has, such as
2 / sqrt(pi) in the rule for erf, limits how well the two can agree.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcheck._jaxpr import rules, structure
from jaxcheck._jaxpr.precision import double_dtype, epsilon, float_info
from jaxcheck._jaxpr.replay import is_half
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Value

Key = tuple[Any, bytes]

# Constants of these choose a branch or a direction, and never enter a slope.
THRESHOLDS = structure.COMPARISONS | {"nextafter"}


def unshared(function: Jaxpr, pullback: Jaxpr) -> list[Key]:
    """The rounded constants in which `pullback` and `function` may differ.

    Those of a function with a custom rule count too, since the rule need not share them.
    """
    # A constant may be a model's frozen weights, so it is read only if it has to be.
    own = {(id(x), aval.dtype): (x, aval) for x, aval in _constants(function, enter_rules=False)}
    others = _constants(pullback, enter_rules=True)
    keys = list(_rounded((x, aval) for x, aval in others if (id(x), aval.dtype) not in own))
    kinds = {(dtype, len(data) // dtype.itemsize) for dtype, data in keys}
    shared = set(_rounded(x for x in own.values() if (x[1].dtype, np.size(x[0])) in kinds))
    keys = [key for key in keys if key not in shared]
    keys += [key for eqn in structure.walk(function) for key in in_rule(eqn)]
    is_rounded = [
        key[0].itemsize < 4 and not looks_exact(np.frombuffer(key[1], key[0])) for key in keys
    ]
    # A round number in half precision is doubted only beside one that was plainly rounded.
    kept = (key for key in keys if key[0].itemsize >= 4 or any(is_rounded))
    return list(dict.fromkeys(kept))


def in_rule(eqn: Equation) -> list[Key]:
    """The rounded constants of the equation's function, if that has a custom rule."""
    bodies = structure.bodies(eqn)[:1] if structure.is_custom(eqn) else []
    is_wary = bool(bodies) and rules.has_outside_rule(eqn)
    constants = (x for body in bodies for x in _constants(body, enter_rules=True))
    return list(_rounded(constants, is_wary=is_wary))


def is_scalar(key: Key) -> bool:
    return bool(len(key[1]) == key[0].itemsize)


def rounding_error(value: Value, dtype: Any) -> Value:
    """The most by which each entry can have been moved: half a unit in its last place."""
    sizes = np.nan_to_num(np.abs(np.asarray(value, double_dtype(dtype))), posinf=0)
    is_rounded = (sizes > 0) & (sizes < float(float_info(dtype).max))
    return np.ldexp(is_rounded * epsilon(dtype) / 4, np.frexp(sizes)[1])


def _constants(jaxpr: Jaxpr, *, enter_rules: bool) -> Iterator[tuple[Value, Any]]:
    """The narrow ones, each with its type."""
    body = structure.opened(jaxpr)
    pairs = list(zip(structure.constants(jaxpr), (x.aval for x in body.constvars), strict=False))
    for eqn in body.eqns:
        if eqn.primitive.name not in THRESHOLDS:
            pairs += [(atom.val, atom.aval) for atom in eqn.invars if structure.is_literal(atom)]
        if enter_rules or not structure.is_custom(eqn):
            for inner in structure.bodies(eqn):
                yield from _constants(inner, enter_rules=enter_rules)
    yield from (pair for pair in pairs if is_narrow(pair[1]))


def _rounded(constants: Iterable[tuple[Value, Any]], *, is_wary: bool = False) -> Iterator[Key]:
    for value, aval in constants:
        array = np.asarray(value, aval.dtype)
        # With so few bits, 257 and 0.999 come out as round numbers.
        is_doubtful = is_wary and is_half(aval) and rounding_error(array, aval.dtype).any()
        if is_doubtful or not looks_exact(array):
            yield key_of(value, aval)


def is_data(aval: Any) -> bool:
    return structure.is_inexact(aval) and not structure.is_ref(aval) and aval.size > 1


def has_data(jaxpr: Jaxpr) -> bool:
    """Whether it, or a jaxpr inside it, has an array of floats built in."""
    parts = [jaxpr, *(body for eqn in structure.walk(jaxpr) for body in structure.bodies(eqn))]
    return any(is_data(jax.typeof(x)) for part in parts for x in structure.constants(part))


def is_narrow(aval: Any) -> bool:
    is_float = structure.is_inexact(aval) and not structure.is_ref(aval)
    return is_float and aval.dtype != double_dtype(aval.dtype)


def key_of(value: Value, aval: Any) -> Key:
    return aval.dtype, np.asarray(value, aval.dtype).tobytes()


def looks_exact(array: Any) -> bool:
    """Whether every entry is a small integer, or has so few bits that it was hardly rounded."""
    info = float_info(array.dtype)
    parts = np.asarray(array, double_dtype(array.dtype)).ravel().view(np.float64)
    parts = parts[np.isfinite(parts) & (np.abs(parts) != float(info.max))]
    is_short = np.frexp(parts)[0] * 2.0 ** max(2, info.nmant - 11) % 1 == 0
    return bool(np.all(is_short | ((parts % 1 == 0) & (np.abs(parts) <= 2**info.nmant))))
