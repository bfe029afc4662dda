"""The operations that may make a function take another branch within a narrow window."""

import collections
import itertools
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import axes, structure
from jaxcheck._jaxpr.abstract import LAYOUTS, NOTHING, Abstract, Facts, joined
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value
from jaxcheck._jaxpr.widen import Widen

# A constant that is no threshold, such as 0 or inf; and a value to which a level was added.
_TRIVIAL, _SHIFTED = frozenset({"trivial"}), frozenset({"shifted"})
CORNERS = frozenset({"max", "min", "clamp"})
# The last is how `signbit`, and so `copysign`, reads a float.
_SIGN_TESTS = frozenset({"sign", *structure.ORDERINGS, "bitcast_convert_type"})


class Guard(NamedTuple):
    """One place that chooses.

    Attributes:
        leaves: A bit mask of those that reach it.
        is_sign: Whether it only tests a sign. That opens no window, but may be a part of one.
        is_corner: Whether it cannot make f jump, and so opens no window without another.
    """

    nesting: Nesting
    leaves: int
    is_sign: bool
    is_corner: bool


def find(function: Jaxpr, dependence: Dependence) -> list[Guard]:
    guards, found, users = Guards(function, dependence).found, [], collections.defaultdict(list)
    for eqn in structure.walk(function):
        # What a body returns may choose something else outside it.
        returned = (x for body in structure.bodies(eqn) for x in structure.opened(body).outvars)
        for atom in (*eqn.invars, *returned):
            users[id(atom)].append(eqn)
    for nesting in structure.nestings(function):
        eqn = nesting[-1]
        tests_sign = eqn.primitive.name in _SIGN_TESTS and structure.is_inexact(eqn.invars[0].aval)
        if (tests_sign or eqn in guards) and dependence.of(eqn):
            is_corner = eqn.primitive.name in CORNERS or _picks_operand(
                eqn, users[id(eqn.outvars[0])]
            )
            found.append(Guard(nesting, dependence.of(eqn), eqn not in guards, is_corner))
    return found


def is_float_equality(eqn: Equation) -> bool:
    """Other than the test for NaN, which compares a value with itself."""
    is_test = eqn.primitive.name in ("eq", "ne") and eqn.invars[0] is not eqn.invars[1]
    return is_test and structure.is_inexact(eqn.invars[0].aval)


def _picks_operand(test: Equation, users: list[Equation]) -> bool:
    """Whether a comparison only spells a maximum or a minimum, as `where(a > b, a, b)` does."""
    return bool(users) and all(
        (x.primitive.name == "select_n" or x.params.get("name") == "_where")
        and set(map(id, x.invars[1:])) == set(map(id, test.invars))
        for x in users
    )


class Guards(Abstract):
    """A test against zero, as in a relu, opens no window unless its operand was shifted."""

    def __init__(self, function: Jaxpr, dependence: Dependence) -> None:
        self.found: set[Equation] = set()
        self._dependence = dependence
        self.run(function, [])

    def constant(self, value: Value) -> Facts:
        is_scalar = structure.is_inexact(value) or isinstance(value, int | float)
        is_scalar = is_scalar and not np.shape(value)
        return _TRIVIAL if is_scalar and abs(complex(value)) in (0, np.inf) else NOTHING

    def primitive(self, nesting: Nesting, inputs: list[Facts]) -> Facts:
        eqn, everything = nesting[-1], joined(inputs)
        name, shifted = eqn.primitive.name, everything & _SHIFTED
        triples = zip(eqn.invars, inputs, self._dependence.of_inputs(eqn), strict=True)
        has_level = any(
            facts != _TRIVIAL and not (leaves and atom.aval.shape)
            for atom, facts, leaves in triples
        )
        if structure.is_float_ordering(eqn):
            is_guard = not everything >= _TRIVIAL or bool(shifted)
        elif name in CORNERS:
            is_guard = has_level or bool(shifted)
        else:
            is_guard = name == "sign" and bool(shifted)
        if is_guard and structure.is_inexact(eqn.invars[0].aval):
            self.found.add(eqn)
        if name in LAYOUTS:
            return inputs[0]
        if name in ("add", "sub") and has_level:
            return _SHIFTED
        return shifted if name in axes.ELEMENTWISE else NOTHING


class Choices(Widen):
    """Records on which side of each of these guards every element lies."""

    def __init__(self, guards: Collection[Equation]) -> None:
        super().__init__()
        self._guards = guards
        self.found: list[Value] = []

    def primitive(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if eqn in self._guards:
            for a, b in itertools.pairwise(inputs if inputs[1:] else [*inputs, 0]):
                self.found.append(jnp.sign(jnp.real(a - b)).astype(np.int8))
        return super().primitive(eqn, inputs)


def flips_both_ways(here: list[Value], up: list[Value], down: list[Value], aligned: bool) -> Value:
    """Whether guards change sides on a move up and on one down, as they do in a window.

    One guard must do so in one element. Two may each be an edge, whatever their layouts, unless
    those of one shape are taken to be `aligned`.
    """
    above, below = ([x != y for x, y in zip(here, side, strict=True)] for side in (up, down))
    ups, downs = (jnp.array([x.any() for x in side], bool) for side in (above, below))
    shapes = [x.shape for x in here]
    groups = np.array([shapes.index(x) if aligned else n for n, x in enumerate(shapes)])
    found = (ups[:, None] & downs & (groups[:, None] != groups)).any()
    for group in (np.flatnonzero(groups == x) for x in np.unique(groups)):
        first, second = (jnp.array([side[n] for n in group]).any(0) for side in (above, below))
        found |= (first & second).any()
    return found
