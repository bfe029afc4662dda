"""Finding the parts of a function and of its pullback that may stop at a tolerance."""

import dataclasses
import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from jaxcheck._jaxpr import rewrite, source, structure
from jaxcheck._jaxpr.analysis import Dependence, union
from jaxcheck._jaxpr.memo import per_equation
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting

_RESHAPINGS = frozenset({"broadcast_in_dim", "convert_element_type", "copy", "stop_gradient"})


class Kind(enum.Enum):
    """What can be done about a solver's error."""

    ITERATIVE = "a loop that can be given more rounds"
    ADAPTIVE = "a loop that chooses its steps by an error estimate, which can be made stricter"
    FIXED_STEPS = "the function's own loop, run again in the backward pass, with neither"
    HIDDEN = "a callback, which can only be watched"


@dataclasses.dataclass
class Solver:
    """All the copies of one loop or callback.

    Attributes:
        nesting: The first of them.
        is_adjoint: Whether it works on the cotangent.
        is_repeat: Whether it is a loop of the function itself, run again on the cotangent.
        leaves: A mask of the leaves whose slopes or gradients it can change.
        controlled: The equations to change: the loops, or the error estimates in adaptive ones.
    """

    kind: Kind
    nesting: Nesting
    is_adjoint: bool
    is_repeat: bool
    leaves: int = 0
    controlled: list[Equation] = dataclasses.field(default_factory=list)

    @property
    def place(self) -> source.Place:
        """In a rule, an equation may have only the line of the rule's call."""
        entry, test = source.entry(self.nesting)[0], _test_of(self.nesting[-1])
        return test if self.is_adjoint and test.is_users else entry


def find(function: Jaxpr, pullback: Jaxpr, masks: Sequence[int]) -> list[Solver]:
    """`masks` has the bit of its leaf, or 0, for each input of the function."""
    if not any(
        x.primitive.name == "while" or structure.is_closed(x) for x in structure.walk(pullback)
    ):
        return []
    count, outputs = sum(map(bool, masks)), len(structure.opened(function).outvars)
    cotangent, floats = 1 << count, 2 << count
    own = {_test_of(x) for x in structure.walk(function) if x.primitive.name == "while"}
    found: dict[Hashable, Solver] = {}
    for jaxpr, given in ((function, masks), (pullback, [*masks, *[cotangent] * outputs])):
        nestings = list(_outermost(jaxpr))
        marks = dict.fromkeys(filter(structure.is_float_ordering, structure.walk(jaxpr)), floats)
        marks |= {nesting[-1]: floats << n for n, nesting in enumerate(nestings, 1)}
        dependence = Dependence(jaxpr, given, marks)
        for nesting in nestings:
            eqn, inputs = nesting[-1], dependence.of(nesting[-1])
            test, is_adjoint = dependence.of_test(eqn), bool(inputs & cotangent)
            estimates, written = list(_error_estimates(eqn)), _test_of(eqn)
            is_repeat = is_adjoint and bool(written.file) and written in own
            # A special function's series has a term of its own in the budget.
            if not inputs % floats or source.is_in_special(written):
                continue
            if structure.is_closed(eqn):
                kind = Kind.HIDDEN
            elif test % floats:
                kind = Kind.ADAPTIVE if estimates else Kind.ITERATIVE
            elif test & floats and is_repeat:
                kind = Kind.FIXED_STEPS
            else:
                continue
            caller = None if written.is_users else source.entry(nesting)[0]
            key = eqn if kind == Kind.HIDDEN else (written, caller, _bounds(eqn)), kind, is_adjoint
            solver = found.setdefault(key, Solver(kind, nesting, is_adjoint, is_repeat))
            solver.controlled += {Kind.ITERATIVE: [eqn], Kind.ADAPTIVE: estimates}.get(kind, [])
            gradients = enumerate(dependence.outputs[outputs:])
            solver.leaves |= inputs % cotangent if jaxpr is function else 0
            solver.leaves |= union(1 << n for n, mask in gradients if mask & marks[eqn])
    return list(found.values())


def counted_adjoints(pullback: Jaxpr, cotangents: int) -> Iterator[Nesting]:
    """The loops that repeat one step on the cotangent a fixed number of times."""
    dependence = Dependence(pullback, [1] * cotangents)
    for nesting in structure.nestings(pullback):
        *outer, eqn = nesting
        is_inner = any(x.primitive.name in ("scan", "while", *structure.KERNELS) for x in outer)
        if eqn.primitive.name == "scan" and not is_inner and dependence.of(eqn) and _repeats(eqn):
            yield nesting


def _repeats(scan: Equation) -> bool:
    """Whether it scans over nothing, and no float depends on its counter."""
    constants, carries = structure.scan_layout(scan)
    if (len(scan.invars), len(scan.outvars)) != (constants + carries, carries):
        return False
    counters = [int(not structure.is_inexact(var.aval)) for var in scan.outvars]
    reached = Dependence(scan.params["jaxpr"], [0] * constants + counters).outputs
    return all(is_counter or not mask for is_counter, mask in zip(counters, reached, strict=True))


def lengthened(pullback: Jaxpr, scan: Equation, length: int) -> Jaxpr:
    longer = scan.replace(params=scan.params | {"length": length})
    return rewrite.rewritten(pullback, lambda nesting: longer if nesting[-1] is scan else None)


def _test_of(eqn: Equation) -> source.Place:
    """Where the test of a loop was written, which is the same in all its copies."""
    test = eqn.params.get("cond_jaxpr")
    return source.origin(test and structure.opened(test))


def _bounds(loop: Equation) -> frozenset[str]:
    """The numbers in a loop's test. One line may be cut off in one call, and solve in another."""
    atoms = (x for eqn in structure.walk(loop.params["cond_jaxpr"]) for x in eqn.invars)
    return frozenset(str(x.val) for x in atoms if structure.is_literal(x) and not x.aval.shape)


def _outermost(jaxpr: Jaxpr) -> Iterator[Nesting]:
    """A loop inside another may be a line search, which must not be run on."""
    for nesting in structure.nestings(jaxpr):
        *outer, eqn = nesting
        if eqn.primitive.name == "while":
            loops = (x for x in outer if x.primitive.name == "while")
            is_in_kernel = any(x.primitive.name in structure.KERNELS for x in outer)
            if not (is_in_kernel or any(map(_tests_floats, loops))):
                yield nesting
        elif structure.is_closed(eqn):
            yield nesting


@per_equation
def _tests_floats(eqn: Equation) -> bool:
    """Whether a loop's own comparisons of floats bring it to an end."""
    eqns = (x for body in structure.bodies(eqn) for x in structure.walk(body))
    marks = dict.fromkeys(filter(structure.is_float_ordering, eqns), 1)
    return bool(Dependence.of_loop(eqn, marks).of_test(eqn))


def _error_estimates(loop: Equation) -> Iterator[Equation]:
    """Divisions by `atol + rtol * max(abs(y0), abs(y1))`, as every step size controller has."""
    eqns = [x for body in structure.bodies(loop) for x in structure.walk(body)]
    makers = {var: eqn for eqn in eqns for var in eqn.outvars}

    def is_made_by(atom: Any, name: str, *before: str) -> bool:
        eqn = None if structure.is_literal(atom) else makers.get(atom)
        if eqn is not None and eqn.primitive.name in _RESHAPINGS:
            return is_made_by(eqn.invars[0], name, *before)
        if eqn is None or eqn.primitive.name != name:
            return False
        return not before or any(is_made_by(x, *before) for x in eqn.invars)

    divisions = (eqn for eqn in eqns if eqn.primitive.name == "div")
    return (eqn for eqn in divisions if is_made_by(eqn.invars[1], "add", "mul", "max", "abs"))
