"""The custom derivative rules in a jaxpr, under the names that their authors gave them."""

import collections
import dataclasses
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any

from jax.interpreters import ad

from jaxcheck._jaxpr import primitives, source, structure
from jaxcheck._jaxpr.primitives import Trait
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting

# The files whose functions stand in for the user's own in a custom rule.
_WRAPPERS = {("jax", "custom_derivatives.py"), ("flax", "lift.py")}
_HIJAX_RULES = "vjp_bwd_retval", "vjp_bwd", "transpose", "linearized", "jvp"
# A search among wrappers and their closures gives up after this many objects.
MOST_WRAPPED = 200


@dataclasses.dataclass(frozen=True)
class Rule:
    """A function or primitive with a derivative of its own, and the functions that give that.

    Attributes:
        kind: `"custom_vjp"` or `"custom_jvp"`; for a primitive, `"derivative"` or `"transpose"`.
    """

    kind: str
    function: Place
    derivative: Place
    forward: Place
    arguments: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.function.function

    @property
    def is_users(self) -> bool:
        return not (self.function.package and self.derivative.package)

    @property
    def is_primitive(self) -> bool:
        return not self.kind.startswith("custom_")


def calls(jaxpr: Jaxpr) -> Iterator[Nesting]:
    """Each use of a rule at any depth, but for those in kernels, which are never differentiated."""
    for nesting in structure.nestings(jaxpr):
        *outer, eqn = nesting
        is_differentiable = structure.is_custom(eqn) or eqn.primitive in ad.primitive_jvps
        is_in_kernel = (x.primitive.name in structure.KERNELS for x in outer)
        if structure.has_rule(eqn) and is_differentiable and not any(is_in_kernel):
            yield nesting


def rule(eqn: Equation) -> Rule:
    if is_root(eqn):
        call = source.user_place(eqn)
        derivative = dataclasses.replace(call, function="tangent_solve")
        function = dataclasses.replace(call, function="custom_root")
        return Rule("custom_jvp", function, derivative, function)
    if eqn.primitive.name in structure.RULES:
        return _of_function(eqn)
    return _of_hijax(eqn) if "_prim" in eqn.params else _of_primitive(eqn.primitive)


def input_name(eqn: Equation, position: int) -> str:
    """The name of the decorated function's parameter that is this input of its equation."""
    positions = list(structure.rule_arguments(eqn))
    # JAX lists a keyword argument again after the positional ones.
    names = [name for name in rule(eqn).arguments if not name.startswith("kwargs[")]
    number = positions.index(position)
    name = names[number - len(positions)] if len(positions) <= len(names) else ""
    return name if name and not name.startswith("args[") else f"argument {number}"


def is_root(eqn: Equation) -> bool:
    """Whether it is a call of `lax.custom_root`, whose rule runs the caller's `tangent_solve`."""
    if eqn.primitive.name != "custom_jvp_call":
        return structure.operation_name(eqn) == "customroot"
    written = source.origin(structure.opened(eqn.params["call_jaxpr"]))
    return (written.package, written.function) == ("jax", "_custom_root")


def recomputation(nesting: Nesting) -> Place | None:
    """The `rem` that was given to `defremat`, if a checkpoint around the call puts it to use."""
    given = getattr(nesting[-1].params.get("_prim"), "remat_rules", None)
    if not (given and any(map(structure.is_new_checkpoint, nesting[:-1]))):
        return None
    return outside(given[1], "jax") or source.defined(given[1])


def has_outside_rule(eqn: Equation) -> bool:
    """Whether the equation's derivative was written by anyone but JAX's authors."""
    if eqn.primitive.name in structure.RULES:
        found = rule(eqn)
        return not {found.function.package, found.derivative.package} <= {"jax", "jaxcheck"}
    return structure.has_rule(eqn) or Trait.OVERRIDDEN in primitives.entry(eqn).traits


def is_special_function(eqn: Equation) -> bool:
    """Whether this is a rule of `jax.scipy`, whose series are cut to suit the dtype."""
    return structure.is_custom(eqn) and source.is_in_scipy(rule(eqn).function)


def _of_function(eqn: Equation) -> Rule:
    is_vjp = eqn.primitive.name == "custom_vjp_call"
    keys = ("fwd_jaxpr_thunk", "bwd") if is_vjp else ("jvp_jaxpr_fun", "jvp_jaxpr_fun")
    body, holders = structure.opened(eqn.params["call_jaxpr"]), [eqn.params[key] for key in keys]
    names = getattr((holders[0] if is_vjp else body).debug_info, "arg_names", None) or ()
    forward, derivative = map(source.origin, holders)
    kind = "custom_vjp" if is_vjp else "custom_jvp"
    found = Rule(kind, source.origin(body), derivative, forward, tuple(names))
    return _unwrapped(found, body, *holders)


def _of_hijax(eqn: Equation) -> Rule:
    primitive = eqn.params["_prim"]
    while source.defined(type(primitive).expand).package == "jax" and "prim" in primitive.params:
        primitive = primitive.prim  # It was wrapped, as by vmap.
    params, is_vjp = primitive.params, "bwd" in primitive.params
    # What the flags jax_custom_vjp3 and jax_custom_jvp3 make of a rule.
    if "traced" in params and (is_vjp or "jvp_rule" in params):
        body = structure.opened(params["traced"].jaxpr)
        holders = [params["fwd"], params["bwd"]] if is_vjp else [params["jvp_rule"]] * 2
        forward, derivative = (outside(x, "jax") or source.defined(x) for x in holders)
        kind, names = "custom_vjp" if is_vjp else "custom_jvp", body.debug_info.arg_names or ()
        found = Rule(kind, source.origin(body), derivative, forward, tuple(names))
        return _unwrapped(found, body, *holders)
    own = type(primitive)
    methods = [outside(getattr(own, name, None), "jax") for name in _HIJAX_RULES]
    function = dataclasses.replace(source.defined(own.expand), function=own.__name__)
    derivative = next(filter(None, methods), function)
    return Rule("derivative", function, derivative, outside(own.vjp_fwd, "jax") or derivative)


@functools.lru_cache(maxsize=256)
def _of_primitive(primitive: Any) -> Rule:
    """Its transpose is what only reverse mode runs, if it has one."""
    tables = ad.primitive_jvps, ad.primitive_transposes
    # Equinox wraps the rules of the libraries that are built on it.
    holders = (table.get(primitive) for table in tables)
    jvp, transpose = (outside(x, "equinox") or outside(x, "jax") for x in holders)
    derivative = transpose or jvp or source.defined(ad.primitive_jvps.get(primitive))
    function = dataclasses.replace(derivative, function=primitive.name)
    return Rule("transpose" if transpose else "derivative", function, derivative, jvp or derivative)


def _unwrapped(found: Rule, body: Jaxpr, forward: Any, backward: Any) -> Rule:
    """Look behind the functions in which a library wraps the user's."""
    wrapper, derivative = found.function, found.derivative
    file = os.path.basename(wrapper.file or "")
    if wrapper.package == "equinox" or (wrapper.package, file) in _WRAPPERS:
        written = outside(forward, wrapper.package) if wrapper.package != "equinox" else None
        if (function := _called_by(wrapper, body) or written) is None:
            return found
        unnamed = dataclasses.replace(written or function, function="")
        derivative = (wrapper.package == "flax" and outside(backward, "flax")) or unnamed
        return Rule(found.kind, function, derivative, unnamed)
    if derivative.package == "jax" and wrapper.package != "jax":  # As `defjvps` does.
        unnamed = dataclasses.replace(wrapper, function="")
        return dataclasses.replace(found, derivative=unnamed, forward=unnamed)
    return found


def _called_by(wrapper: Place, body: Jaxpr) -> Place | None:
    """The function that the wrapper called to make the body, as the body's frames show it."""
    for eqn in body.eqns:
        called = None
        for frame in source.stack(eqn):
            if called and frame.file == wrapper.file:
                return called
            if frame.file != wrapper.file and frame.package not in ("jax", "python", "flax"):
                called = frame
    return None


def outside(holder: Any, package: str) -> Place | None:
    """The nearest function that an object wraps or closes over, and that is not the package's."""
    queue = collections.deque([holder])
    for _ in range(MOST_WRAPPED):
        if not queue:
            break
        one = queue.popleft()
        if inspect.isfunction(one):
            if (place := source.defined(one)).package not in (package, "jax", "python", "jaxcheck"):
                return place
            queue += _closed_over(one)
        elif isinstance(one, functools.partial):
            queue += [one.func, *one.args]
        elif isinstance(one, tuple | list):
            queue += filter(callable, one)
        else:
            queue += filter(callable, [getattr(one, name, None) for name in ("f", "__func__")])
    return None


def _closed_over(function: Any) -> list[Any]:
    found = []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # The variable was never set.
            continue
    return [x for x in found if callable(x) or hasattr(x, "call_wrapped") or type(x) is tuple]
