"""What lies on the path of each leaf's derivative. Nothing else may bear on its verdict."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcheck._jaxpr import axes, hardware, literals, rules, structure
from jaxcheck._jaxpr.analysis import Dependence, RoundingDependence, union
from jaxcheck._jaxpr.guards import Guards, is_float_equality
from jaxcheck._jaxpr.hold import is_branch
from jaxcheck._jaxpr.precision import (
    FLOAT64,
    algorithm_dtype,
    coarsest,
    epsilon,
    matmul_dtype,
    rounding_of,
)
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Jaxpr


class Loop(enum.IntEnum):
    """Whether a leaf reaches a loop that stops at a tolerance, and if more rounds surely help."""

    NONE, RUNS_ON, OPAQUE = range(3)


@dataclasses.dataclass(frozen=True)
class LeafPath:
    """Each dtype is the coarsest of its kind.

    Attributes:
        forward: Of the leaf, its way to the outputs, and the forward values that its gradient uses.
            A cast in a backward rule is not among them: it is what we are looking for.
        native: Of those and the backward pass.
        outputs: The outputs that the leaf can move.
        matmuls: Of float32 matmuls, which a GPU or TPU rounds further unless told not to.
        reference: Of operations in the function that could not be widened.
        formula: Of operations in the gradient that could not be widened.
        has_rule: Whether anyone but JAX's authors may have written a part of its derivative.
        has_branches: Whether it reaches a comparison, a maximum or the like.
        has_guards: Whether it reaches a choice that may open a narrow window.
        has_special_case: Whether it reaches a test for equality, whose window is a single point.
        has_teeth: Whether it reaches a remainder or a whole part, which jump again and again.
        has_ranks: Whether it reaches a sort, an `argmax` or the like.
        is_opaque: Whether it reaches a kernel, a callback or other code that we cannot see into.
        has_series: Whether it reaches a series that is only as exact as its own dtype.
        is_elementwise: Whether each element is known to move one element of each output.
        constants: The rounded constants of the functions with custom rules that it reaches.
        partners: A bit mask of the leaves that reach a choice which it reaches too.
    """

    forward: np.dtype[Any]
    native: np.dtype[Any]
    outputs: frozenset[int]
    matmuls: np.dtype[Any] = FLOAT64
    reference: np.dtype[Any] = FLOAT64
    formula: np.dtype[Any] = FLOAT64
    has_rule: bool = True
    has_branches: bool = False
    has_guards: bool = True
    has_special_case: bool = False
    has_teeth: bool = False
    has_ranks: bool = False
    is_opaque: bool = True
    has_series: bool = False
    is_elementwise: bool = False
    solver: Loop = Loop.NONE
    constants: frozenset[literals.Key] = frozenset()
    partners: int = -1

    @property
    def unit(self) -> float:
        """The largest relative error of one forward operation in the user's own run."""
        return max(epsilon(self.forward), epsilon(self.matmuls))

    @property
    def may_guard(self) -> bool:
        """Whether it reaches a guard, or code that may hide one."""
        return self.has_guards or self.is_opaque

    @property
    def can_hold(self) -> bool:
        """Whether it has branches to hold, and none may hide where they would stay live."""
        return self.has_branches and not self.is_opaque


def leaf_paths(
    function: Jaxpr,
    pullback: Jaxpr,
    masks: Sequence[int],
    narrow: tuple[Collection[Equation], Collection[Equation] | None],
    default_matmuls: np.dtype[Any],
    hidden: Mapping[Equation, Any],
) -> list[LeafPath]:
    """The path of each leaf.

    Args:
        masks: For each input of the function, the bit of its leaf, or 0. The leaves come last.
        narrow: The equations of each jaxpr that stayed narrow; None if the pullback all did.
        default_matmuls: A dtype as precise as the device's default for float32 matmuls.
        hidden: The dtypes that measurement has shown inside closed operations.
    """
    count, outputs = sum(map(bool, masks)), len(structure.opened(function).outvars)
    dependence = Dependence(function, masks)
    cotangents = Dependence(pullback, [0] * len(masks) + [1] * outputs)
    anything = Dependence(pullback, [*masks, *[-1] * outputs])

    def dtypes(eqn: Equation) -> set[Any]:
        own = {var.aval.dtype for var in eqn.outvars if structure.is_inexact(var.aval)}
        return own | {hidden[eqn]} if eqn in hidden else own

    def matmuls(eqn: Equation) -> list[tuple[str, Any]]:
        return [("matmuls", x) for x in [matmul_dtype(eqn, default_matmuls)] if x]

    def in_function(eqn: Equation) -> Iterator[Hashable]:
        facts = [("forward", dtype) for dtype in dtypes(eqn)] + matmuls(eqn)
        facts += [("matmuls", x) for x in [algorithm_dtype(eqn)] if x]
        return ((*fact, dependence.of(eqn)) for fact in facts)

    def in_pullback(eqn: Equation) -> Iterator[Hashable]:
        kind = "native" if cotangents.of(eqn) else "beside"
        yield from [(kind, dtype) for dtype in dtypes(eqn)] + matmuls(eqn)
        if eqn in (narrow[1] or ()) and anything.of(eqn) and dtypes(eqn):
            yield "formula", rounding_of(eqn, hidden)
        if structure.is_opaque(eqn) and anything.of(eqn):
            yield "opaque", None
        if eqn.primitive.name == "while" and anything.of_test(eqn):
            yield "solver", _solver(eqn)

    forward = list(map(_merged, _reaching(function, len(masks), in_function)))
    backward = _reaching(pullback, len(masks) + outputs, in_pullback)[outputs:]
    found = _on_the_way(function, dependence, narrow[0], hidden)
    paths = []
    for n, var in enumerate(structure.opened(function).invars[-count:]):
        moved = frozenset(m for m, mask in enumerate(dependence.outputs) if mask >> n & 1)
        facts: dict[str, list[Any]] = collections.defaultdict(list)
        for (kind, value), (some, every) in (fact for m in moved for fact in forward[m].items()):
            facts[kind] += [value] * (some >> n & 1)
            facts["elsewhere"] += [value] * (~every >> n & 1)
        for kind, value, leaves in found:
            facts[kind] += [value] * (leaves >> n & 1)
        for kind, value in backward[n]:
            facts[kind].append(value)
        paths.append(_path(var.aval.dtype, moved, facts, is_widened=narrow[1] is not None))
    return paths


def seams(function: Jaxpr, output: int) -> set[int]:
    """Where the arrays that an output lays end to end meet, even if it is scaled afterwards."""
    body, found = structure.opened(function), set()
    size, wanted = body.outvars[output].aval.size, {id(body.outvars[output])}
    for eqn in reversed(body.eqns):
        for n in (n for n, var in enumerate(eqn.outvars) if id(var) in wanted):
            name, axis = eqn.primitive.name, eqn.params.get("dimension", eqn.params.get("axis"))
            if call := structure.as_call(eqn):
                found |= seams(call.jaxpr, n)
            elif name in ("concatenate", "stack") and axis == 0:
                found.update(itertools.accumulate(x.aval.size for x in eqn.invars))
            elif name in axes.ELEMENTWISE:
                wanted.update(id(x) for x in eqn.invars if x.aval.size == size)
    return found


def lossy(narrow: Iterable[Equation], dependence: Dependence) -> list[Equation]:
    """The operations that stayed narrow, and put their rounding into the differences."""
    return [
        eqn
        for eqn in narrow
        if dependence.of(eqn) and any(structure.is_inexact(var.aval) for var in eqn.outvars)
    ]


def _path(
    dtype: Any, outputs: frozenset[int], facts: Mapping[str, list[Any]], *, is_widened: bool
) -> LeafPath:
    # A head in float32 inherits the rounding of features in bfloat16, if the function has that too.
    beside = (x for x in facts["beside"] if x in facts["elsewhere"])
    forward = coarsest([dtype, *facts["forward"], *beside])
    native = coarsest([forward, *facts["beside"], *facts["native"]])
    matmuls = coarsest(facts["matmuls"])
    return LeafPath(
        forward=forward,
        native=native,
        outputs=outputs,
        matmuls=matmuls,
        reference=coarsest([hardware.widest(), *facts["reference"]]),
        formula=coarsest(
            [hardware.widest(), *facts["formula"]] if is_widened else [native, matmuls]
        ),
        has_rule=bool(facts["rule"]),
        has_branches=bool(facts["branch"]),
        has_guards=bool(facts["guard"]),
        has_special_case=bool(facts["equality"]),
        has_teeth=bool(facts["teeth"]),
        has_ranks=bool(facts["ranks"]),
        is_opaque=bool(facts["opaque"]),
        has_series=bool(facts["series"]),
        is_elementwise=not facts["mixing"],
        solver=max(facts["solver"], default=Loop.NONE),
        constants=frozenset(facts["constant"]),
        partners=union(facts["partners"]),
    )


def _on_the_way(
    function: Jaxpr,
    dependence: Dependence,
    narrow: Collection[Equation],
    hidden: Mapping[Equation, Any],
) -> list[tuple[str, Any, int]]:
    """Facts about the function's operations, each with a mask of the leaves that reach it."""
    found: dict[tuple[str, Any], int] = collections.defaultdict(int)
    guards = Guards(function, dependence).found
    for eqn in lossy(narrow, dependence):
        found["reference", rounding_of(eqn, hidden)] |= dependence.of(eqn)
    for eqn in filter(dependence.of, structure.walk(function)):
        name = eqn.primitive.name
        kinds = {
            "rule": rules.has_outside_rule(eqn),
            "branch": is_branch(eqn),
            "guard": eqn in guards,
            "equality": is_float_equality(eqn),
            "teeth": name in ("ceil", "floor", "rem", "round") and is_branch(eqn),
            "ranks": name in named(Trait.RANKS) and is_branch(eqn),
            "opaque": structure.is_opaque(eqn),
            "series": rules.is_special_function(eqn),
            "mixing": name not in axes.ELEMENTWISE and not structure.as_call(eqn),
        }
        facts: list[tuple[str, Any]] = [(kind, None) for kind, holds in kinds.items() if holds]
        if kinds["branch"] or kinds["guard"] or kinds["opaque"]:
            facts.append(("partners", dependence.of(eqn)))
        for fact in facts + [("constant", key) for key in literals.in_rule(eqn)]:
            found[fact] |= dependence.of(eqn)
        if name == "while":
            found["solver", _solver(eqn)] |= dependence.of_test(eqn)
    return [(*fact, leaves) for fact, leaves in found.items() if leaves]


def _merged(facts: Iterable[tuple[str, Any, int]]) -> dict[tuple[str, Any], tuple[int, int]]:
    """For each fact, masks of the leaves that reach some operation with it, and every one."""
    merged: dict[tuple[str, Any], tuple[int, int]] = {}
    for kind, value, leaves in facts:
        some, every = merged.get((kind, value), (0, -1))
        merged[kind, value] = some | leaves, every & leaves
    return merged


def _solver(loop: Equation) -> Loop:
    return Loop.RUNS_ON if structure.can_run_on(loop) else Loop.OPAQUE


def _reaching(
    jaxpr: Jaxpr, inputs: int, facts_of: Callable[[Equation], Iterable[Hashable]]
) -> list[list[Any]]:
    """For each output, the facts of the operations whose floats reach it."""
    bits: dict[Hashable, int] = {}
    marks = {
        eqn: union(bits.setdefault(fact, 1 << len(bits)) for fact in facts_of(eqn))
        for eqn in structure.walk(jaxpr)
    }
    outputs = RoundingDependence(jaxpr, [0] * inputs, marks).outputs
    return [[fact for fact, bit in bits.items() if mask & bit] for mask in outputs]
