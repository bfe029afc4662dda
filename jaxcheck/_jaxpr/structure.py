"""What an equation holds, in a form that is the same on every supported JAX version."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcheck._jaxpr import hardware, primitives, twins
from jaxcheck._jaxpr.memo import per_equation
from jaxcheck._jaxpr.primitives import Kind, Trait, named

# JAX's own classes for these change between versions: from 0.11 a ClosedJaxpr is a Jaxpr.
Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
Value: TypeAlias = Any
# The equations that enclose one, outermost first, and then that one.
Nesting: TypeAlias = tuple[Equation, ...]

RULES, KERNELS = named(Kind.RULE), named(Kind.KERNEL)
CALLBACKS, PRINTS = named(Trait.CALLBACK), named(Trait.PRINTS)
MATMULS, ORDERINGS = named(Trait.MATMUL), named(Trait.ORDERING)
COMPARISONS = named(Trait.COMPARISON)


@dataclasses.dataclass(frozen=True)
class Call:
    """A jaxpr that computes an equation's outputs from the inputs at `positions`."""

    jaxpr: Jaxpr
    positions: Sequence[int]

    def select(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[position] for position in self.positions]


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> list[Value]:
    return list(getattr(jaxpr, "consts", ()))


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def is_inexact(typed: Any) -> bool:
    """Whether an array or abstract value holds floats or complex numbers."""
    return hasattr(typed, "dtype") and _is_inexact(typed.dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_key(typed: Any) -> bool:
    return jnp.issubdtype(typed.dtype, jax.dtypes.prng_key)


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def avals(eqn: Equation) -> list[Any]:
    """The types of the equation's inputs, and then of its outputs."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def input_avals(jaxpr: Jaxpr) -> list[Any]:
    """The types of the jaxpr's constants, and then of its arguments."""
    return [var.aval for var in (*opened(jaxpr).constvars, *opened(jaxpr).invars)]


def is_custom(eqn: Equation) -> bool:
    """Whether it calls a function with a custom rule, which under some flags is a hijax one."""
    return eqn.primitive.name in RULES or ("_prim" in eqn.params and not is_new_checkpoint(eqn))


def is_new_checkpoint(eqn: Equation) -> bool:
    """Whether it is what `jax.checkpoint` makes under the flag jax_remat3."""
    return type(eqn.params.get("_prim")).__name__ == "RematTraced"


def has_rule(eqn: Equation) -> bool:
    """Whether it is a custom function, or a primitive from elsewhere that gives floats."""
    if is_builtin(eqn) or eqn.primitive.name == "ffi_call":
        return eqn.primitive.name in RULES
    return any(is_inexact(var.aval) for var in eqn.outvars) and not is_new_checkpoint(eqn)


def float_outputs(eqn: Equation) -> dict[int, Any]:
    """The variables of the outputs that can have a cotangent, by position."""
    return {n: var for n, var in enumerate(eqn.outvars) if is_inexact(var.aval)}


def rule_arguments(eqn: Equation) -> dict[int, Any]:
    """The type of each argument of a custom rule, by its position after what it closes over."""
    closed = eqn.params["num_consts"] if eqn.primitive.name in RULES else 0
    return {n: x.aval for n, x in enumerate(eqn.invars) if n >= closed}


def bind(eqn: Equation, inputs: Sequence[Value], **changes: Any) -> list[Value]:
    """Apply an equation to new inputs, with `changes` to its parameters."""
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def operation_name(eqn: Equation) -> str:
    """The primitive's name, or the class of a hijax primitive, which all share one name."""
    hijax = eqn.params.get("_prim")
    return str(eqn.primitive.name if hijax is None else type(hijax).__name__.lower())


def is_builtin(eqn: Equation) -> bool:
    """Whether it is one of JAX's own operations, that any backend and interpreter can run."""
    kind = primitives.kind(eqn)
    if kind in (Kind.CALL, Kind.RULE, Kind.TWIN):  # JAX may have moved its parameters.
        return as_call(eqn) is not None
    is_portable = kind not in (Kind.FOREIGN, Kind.HARDWARE, Kind.CLOSED)
    return is_portable or eqn.primitive.name in CALLBACKS


def is_opaque(eqn: Equation) -> bool:
    """Whether the equation stands for a whole computation that is not an ordinary jaxpr."""
    if eqn.primitive.name in CALLBACKS:
        return not is_error_callback(eqn)
    return eqn.primitive.name in KERNELS or not (is_builtin(eqn) or as_call(eqn))


def is_unknown(eqn: Equation) -> bool:
    """Whether it carries code that we can neither enter nor account for."""
    is_listed = primitives.kind(eqn) not in (Kind.FOREIGN, Kind.CALL, Kind.RULE)
    return not (is_listed or as_call(eqn)) and bool(bodies(eqn))


def is_closed(eqn: Equation) -> bool:
    """Whether the equation computes floats from floats by arithmetic that cannot be seen."""
    if not is_opaque(eqn) or bodies(eqn):
        return False
    sides = ([x.aval for x in side] for side in (eqn.invars, eqn.outvars))
    has_floats = all(any(map(is_inexact, side)) for side in sides)
    return has_floats and not any(map(is_ref, avals(eqn)))


def as_call(eqn: Equation) -> Call | None:
    """The jaxpr that an equation stands for, unless it is control flow or a true primitive."""
    name, everything = eqn.primitive.name, range(len(eqn.invars))
    entry = primitives.entry(eqn)
    if entry.kind == Kind.PLAIN:
        return None
    for key in entry.bodies:
        if is_jaxpr(eqn.params.get(key)):
            return Call(eqn.params[key], everything)
    if name == "custom_linear_solve":
        lengths = eqn.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        positions = [*everything[start : start + lengths.solve], *everything[sum(lengths) :]]
        return Call(eqn.params["jaxprs"].solve, positions)
    if name == "cond" and eqn.params.get("branches_platforms"):
        platform = hardware.platform(hardware.users_device())
        pairs = zip(eqn.params["branches"], eqn.params["branches_platforms"], strict=True)
        for branch, platforms in pairs:
            if platforms is None or platform in platforms:
                return Call(branch, everything[1:])
    if entry.kind not in (Kind.FOREIGN, Kind.HARDWARE, Kind.TWIN) or not eqn.outvars:
        return None
    expansion = eqn.params["_prim"].jaxpr if is_new_checkpoint(eqn) else _expand(eqn)
    return None if expansion is None else Call(expansion, everything)


# Analyses tell equations apart by identity, so one must expand to the same jaxpr every time.
@per_equation
def _expand(eqn: Equation) -> Jaxpr | None:
    """Trace a twin, or the implementation of another library's primitive or of a hijax one."""
    primitive, avals = eqn.primitive, [atom.aval for atom in eqn.invars]
    implementation = primitive.to_lojax if "_prim" in eqn.params else primitive.impl
    implementation = twins.FORMULAS.get(primitive.name, implementation)
    wanted = [(var.aval.shape, var.aval.dtype) for var in eqn.outvars if hasattr(var.aval, "dtype")]
    # It may hide jaxprs traced under either setting, and only that one gives the same types.
    has_64_bits = any(str(aval.dtype).endswith(("t64", "128")) for aval in avals)
    for x64 in (has_64_bits, not has_64_bits):
        try:
            with jax.enable_x64(x64):
                jaxpr = jax.make_jaxpr(functools.partial(implementation, **eqn.params))(*avals)
        except Exception:
            continue
        if _contains(jaxpr, eqn):
            return None
        same_inputs = [aval.dtype for aval in jaxpr.in_avals] == [aval.dtype for aval in avals]
        if same_inputs and [(aval.shape, aval.dtype) for aval in jaxpr.out_avals] == wanted:
            return jaxpr
    return None


def _contains(jaxpr: Jaxpr, eqn: Equation) -> bool:
    """Whether an expansion only dispatches to the same primitive again."""
    eqns = opened(jaxpr).eqns
    while len(eqns) == 1 and eqns[0].primitive.name == "jit":
        eqns = opened(eqns[0].params["jaxpr"]).eqns
    return len(eqns) == 1 and operation_name(eqns[0]) == operation_name(eqn)


def scan_layout(eqn: Equation) -> tuple[int, int]:
    """A scan's numbers of constants and carries, read from ranks: its parameters vary."""
    body = opened(eqn.params["jaxpr"])

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unscanned(eqn.outvars, body.outvars)
    return unscanned(eqn.invars, body.invars) - carries, carries


def split_while(eqn: Equation, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """A while loop's inputs as the condition's constants, the body's, and the carry."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return list(inputs[:first]), list(inputs[first:second]), list(inputs[second:])


def bodies(eqn: Equation) -> list[Jaxpr]:
    """The jaxprs that run when the equation does."""
    if call := as_call(eqn):
        return [call.jaxpr]
    return list(core.jaxprs_in_params(eqn.params))


def walk(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, at any depth, outer ones first."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for body in bodies(eqn):
            yield from walk(body)


def nestings(jaxpr: Jaxpr, enclosing: Nesting = ()) -> Iterator[Nesting]:
    """The same, each after the equations that enclose it."""
    for eqn in opened(jaxpr).eqns:
        yield (*enclosing, eqn)
        for body in bodies(eqn):
            yield from nestings(body, (*enclosing, eqn))


def holds(jaxpr: Jaxpr, *names: str) -> bool:
    """Whether any of these primitives occurs, at any depth."""
    return any(eqn.primitive.name in names for eqn in walk(jaxpr))


def is_float_equality(eqn: Equation) -> bool:
    return eqn.primitive.name == "eq" and is_inexact(eqn.invars[0].aval)


def is_float_ordering(eqn: Equation) -> bool:
    return eqn.primitive.name in ORDERINGS and is_inexact(eqn.invars[0].aval)


def is_vmapped_loop(eqn: Equation) -> bool:
    """Whether a while loop has a condition for each lane."""
    return bool(opened(eqn.params["cond_jaxpr"]).outvars[0].aval.shape)


def can_run_on(eqn: Equation) -> bool:
    """Whether more rounds of a loop would carry on what it does, as for Newton's method or CG.

    A body that compares floats itself may accept and reject steps, or stand still once done.
    """
    condition, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    tests_floats = [any(map(is_float_ordering, walk(part))) for part in (condition, body)]
    return tests_floats == [True, False] and not is_vmapped_loop(eqn)


def is_error_callback(eqn: Equation) -> bool:
    """Whether this is the callback through which `equinox.error_if` raises."""
    function = getattr(eqn.params.get("callback"), "callback_func", None)
    return getattr(function, "__module__", None) == "equinox._errors"


def is_frexp(eqn: Equation) -> bool:
    if eqn.primitive.name == "custom_jvp_call":
        origin = opened(eqn.params["call_jaxpr"]).debug_info.func_src_info
        return bool(
            origin.startswith("_frexp at ") and origin.rpartition(":")[0].endswith("ufuncs.py")
        )
    return operation_name(eqn) == "frexp"


def evaluate(jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    return list(core.jaxpr_as_fun(jaxpr)(*inputs))


def is_plain_call(eqn: Equation) -> bool:
    """Whether the equation is a call whose derivative is simply that of its body."""
    entry = primitives.entry(eqn)
    is_call = entry.kind == Kind.CALL and Trait.OVERRIDDEN not in entry.traits
    return is_call or eqn.primitive.name == "cond" or is_new_checkpoint(eqn)


def is_elementwise(eqn: Equation) -> bool:
    """Whether each output element depends only on the input elements in the same place."""
    only_types = {"accuracy", "new_dtype", "out_dtype", "sharding", "weak_type", "y"}
    return set(eqn.params) <= only_types and eqn.primitive.name not in ("cholesky", "lu", "geqrf")
