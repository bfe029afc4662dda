"""Changing some equations of a jaxpr, and leaving the rest, with their custom rules, alone."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcheck._jaxpr import meshes, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# Gives the equation that takes the place of the last one in a nesting, or None to go inside it.
Change = Callable[[Nesting], Equation | None]
# The names of the calls that jaxcheck puts into a function.
STAND_IN, CONSTRAINT, QUANTILE = "jaxcheck_stand_in", "jaxcheck_constraint", "jaxcheck_quantile"


class LeakError(Exception):
    """A rule closes over an array that the function computed, and can be traced only with it."""


def rewritten(jaxpr: Jaxpr, change: Change, enclosing: Nesting = ()) -> Jaxpr:
    """The changed jaxpr. Whatever holds no change is the same object as before.

    What another library's primitive expands to cannot be changed.
    """
    body = structure.opened(jaxpr)
    eqns = [_equation((*enclosing, eqn), change) for eqn in body.eqns]
    if _are_same(eqns, body.eqns):
        return jaxpr
    changed = body.replace(eqns=eqns, effects=body.effects | _gained(eqns, body.eqns))
    return changed if body is jaxpr else jaxpr.replace(jaxpr=changed)


def calling(nesting: Nesting, function: Callable[..., Sequence[Value]], name: str) -> Equation:
    """A named call that computes the last equation's outputs by a function of its inputs."""

    def named(*inputs: Value) -> list[Value]:
        return list(function(*inputs))

    eqn, named.__name__ = nesting[-1], name
    traced = meshes.traced_in_place(nesting, jax.jit(named))
    (call,) = structure.opened(traced).eqns
    if len(call.invars) > len(eqn.invars):
        raise LeakError(f"{name} closes over an array from a trace that has ended")
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def is_inserted(nesting: Nesting, names: Sequence[str] = (STAND_IN, CONSTRAINT, QUANTILE)) -> bool:
    """Whether the last equation is a part of one of jaxcheck's own calls."""
    return any(eqn.primitive.name == "jit" and eqn.params["name"] in names for eqn in nesting)


def _equation(nesting: Nesting, change: Change) -> Equation:
    if (replacement := change(nesting)) is not None:
        return replacement

    def inside(value: Any) -> Any:
        if structure.is_jaxpr(value):
            return rewritten(value, change, nesting)
        if not (isinstance(value, tuple) and any(map(structure.is_jaxpr, value))):
            return value
        parts = list(map(inside, value))
        return value if _are_same(parts, value) else getattr(value, "_make", tuple)(parts)

    eqn = nesting[-1]
    if structure.is_new_checkpoint(eqn):
        old = eqn.params["_prim"]
        if (body := inside(old.jaxpr)) is old.jaxpr:
            return eqn
        return eqn.replace(params=eqn.params | {"_prim": type(old)(**old.params | {"jaxpr": body})})
    if "_prim" in eqn.params and (call := structure.as_call(eqn)):
        return eqn if (body := inside(call.jaxpr)) is call.jaxpr else _expanding_to(eqn, body)
    params = {key: inside(value) for key, value in eqn.params.items()}
    if _are_same(params.values(), eqn.params.values()):
        return eqn
    changed = eqn.replace(params=params)
    return changed.replace(effects=eqn.effects | _gained(*map(structure.bodies, (changed, eqn))))


def _gained(after: Sequence[Any], before: Sequence[Any]) -> set[Any]:
    """The new effects of equations or jaxprs, such as the callbacks of a kernel's interpreter."""
    pairs = zip(after, before, strict=True)
    return {x for new, old in pairs for x in new.effects - old.effects}


def _expanding_to(eqn: Equation, body: Jaxpr) -> Equation:
    """A hijax primitive with the same rules, and another implementation."""
    primitive = copy.copy(eqn.params["_prim"])

    def expand(*args: Any) -> Any:
        outputs = structure.evaluate(body, primitive.in_tree.flatten_up_to(args))
        return primitive.out_tree.unflatten(outputs)

    # JAX's caches tell two such primitives apart by their parameters.
    primitive.expand, primitive.params = expand, primitive.params | {"expansion": expand}
    return eqn.replace(params=eqn.params | {"_prim": primitive})


def _are_same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
