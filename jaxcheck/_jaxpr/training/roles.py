"""Which part of a train step an equation belongs to, as its traceback and name stack show."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting

# A transformation's update is a method or a closure, unlike `optax.incremental_update`.
_UPDATE = re.compile(r"\.\w*update(_fn)?$")
_WRAPPERS = "MultiSteps.", "apply_if_finite.", "chain.", "with_extra_args_support."


def transformation(eqn: Equation) -> str:
    """The innermost optax update that made the equation, by its qualified name; or nothing."""
    if (optax := sys.modules.get("optax")) is None:
        return ""
    folder = os.path.dirname(optax.__file__ or "") + os.sep
    names = (code.co_qualname for code in _codes(eqn) if code.co_filename.startswith(folder))
    return next(filter(_UPDATE.search, names), "")


def is_optimiser(eqn: Equation) -> bool:
    return bool(transformation(eqn))


def is_wrapper(eqn: Equation) -> bool:
    """Whether it only decides what the transformations inside it are given."""
    return transformation(eqn).startswith(_WRAPPERS)


def constant_scale(eqn: Equation) -> float | None:
    """The factor, if this is the product that `optax.scale` takes."""
    literals = [atom.val for atom in eqn.invars if structure.is_literal(atom)]
    is_scale = eqn.primitive.name == "mul" and transformation(eqn).startswith("scale.")
    return float(literals[0].real) if is_scale and literals else None


def is_backward(eqn: Equation) -> bool:
    """Whether it is in a backward pass, and not in a gradient that the loss is made of."""
    found = re.search(r"\b(jvp|transpose)\(", str(eqn.source_info.name_stack))
    return found is not None and found[1] == "transpose"


def is_differentiated(eqn: Equation) -> bool:
    return "jvp(" in str(eqn.source_info.name_stack)


def is_in_rule(eqn: Equation) -> bool:
    """Whether it was made by a call of a function with a custom rule."""
    return any(re.match(r"custom_(vjp|jvp)\w*\.__call__", x.co_qualname) for x in _codes(eqn))


def is_library_call(eqn: Equation) -> bool:
    """Whether it is a jitted function of JAX's, whose body has the traceback of its first call."""
    if eqn.primitive.name != "jit":
        return False
    body = structure.opened(eqn.params["jaxpr"])
    return source.origin(body).package == "jax" and not structure.holds(body, "shard_map")


def outermost(
    jaxpr: Jaxpr, is_wanted: Callable[[Equation], bool], enclosing: Nesting = ()
) -> Iterator[Nesting]:
    """The wanted equations, but for those that are inside another."""
    for eqn in structure.opened(jaxpr).eqns:
        if is_wanted(eqn):
            yield (*enclosing, eqn)
        elif not is_library_call(eqn):
            for body in structure.bodies(eqn):
                yield from outermost(body, is_wanted, (*enclosing, eqn))


def holds_optimiser(jaxpr: Jaxpr) -> bool:
    return "optax" in sys.modules and any(outermost(jaxpr, is_optimiser))


def _codes(eqn: Equation) -> list[CodeType]:
    traceback = eqn.source_info.traceback
    return list(traceback.raw_frames()[0]) if traceback else []
