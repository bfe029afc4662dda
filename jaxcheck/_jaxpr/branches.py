"""The places where a function and its rules choose, and what must hold to reach each side."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jaxcheck._jaxpr import rewrite, source, structure
from jaxcheck._jaxpr.abstract import LAYOUTS, NOTHING, Abstract, Facts, joined
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Jaxpr, Nesting

COMPARISONS = structure.COMPARISONS
# Those that choose by a hidden comparison of two values, or of one with zero.
CORNERS = frozenset({"max", "min", "abs", "sign"})
WHOLE_PARTS = frozenset({"ceil", "floor", "rem", "round"})
# The functions through which an operation is the user's own choice. An operator has no name.
_CHOSEN_THROUGH = {
    "select_n": {"where", "select"},
    "cond": {"", "_wrapped"},  # The second is what Pallas's `when` returns.
    "max": {"", "max", "maximum", "clip"},
    "min": {"", "min", "minimum", "clip"},
    "is_finite": {"", "isfinite", "is_finite"},
} | {name: {"", name} for name in COMPARISONS}
# A value remembers this many ways to reach it, of at most this many conditions.
MOST_WAYS, MOST_CONDITIONS = 6, 5


@dataclasses.dataclass(frozen=True)
class Site:
    """One operation that chooses.

    Attributes:
        part: 0 in the function, and 1 in its pullback.
        position: The same for every use of one expression in the user's code. None elsewhere.
        branch: For a `cond`, which has a site for each branch, that branch.
    """

    part: int
    nesting: Nesting
    place: Place
    position: Hashable
    branch: int = 0

    @property
    def name(self) -> str:
        return str(self.nesting[-1].primitive.name)

    @property
    def has_boundary(self) -> bool:
        """Whether it compares real floats, so that moving them can change its outcome."""
        aval = self.nesting[-1].invars[0].aval
        is_real = structure.is_inexact(aval) and aval.dtype.kind != "c"
        return self.name in COMPARISONS | CORNERS and is_real and not is_nan_test(self.nesting)


class Condition(NamedTuple):
    site: int
    holds: bool


# Conditions that must all be met.
Way = tuple[Condition, ...]


class Branches(Abstract):
    """The sites of a function and of its pullback.

    The facts of a value are pairs. With True or False comes a way to give a mask that value, and
    with None, a way through the choices that made the value.

    Attributes:
        goals: The ways of several conditions that lead to a side of one of the user's choices.
        decided: The comparisons that decide such a choice, and so are no branches by themselves.
        promises: The places that index on a promise to stay within bounds, in the function alone.
        wholes: The places at which the function takes the whole part of a float.
    """

    def __init__(self, function: Jaxpr, pullback: Jaxpr) -> None:
        self.sites: list[Site] = []
        self.goals: dict[Way, None] = {}
        self.decided: set[int] = set()
        self.promises: list[Site] = []
        self.wholes: list[Site] = []
        self._makers: dict[Hashable, tuple[int, str]] = {}
        self._first: dict[Hashable, int] = {}
        self._path: list[Way] = [()]
        for part, jaxpr in enumerate((function, pullback)):
            self._part = part
            self.run(jaxpr, [])

    def primitive(self, nesting: Nesting, inputs: list[Facts]) -> Facts:
        eqn = nesting[-1]
        name, site = eqn.primitive.name, self._site(nesting)
        is_promise = "PROMISE_IN_BOUNDS" in str(eqn.params.get("mode")) and self._part == 0
        if is_promise and not any(x.primitive.name in structure.KERNELS for x in nesting):
            self.promises.append(Site(0, nesting, source.entry(nesting)[0], None))
        if name in WHOLE_PARTS and self._part == 0 and structure.is_inexact(eqn.outvars[0].aval):
            self.wholes.append(Site(0, nesting, source.entry(nesting)[0], None))
        if name in COMPARISONS or name == "is_finite":
            return NOTHING if site is None else self._compared(site)
        if name in LAYOUTS or name in ("reduce_and", "reduce_or", "clamp"):
            return inputs[int(name == "clamp")]
        if name == "not":
            return frozenset((side is False, way) for side, way in inputs[0] if side is not None)
        if name in ("and", "or"):
            both = name == "and"
            either = _ways(joined(inputs), not both)
            together = _product(*(_ways(x, both) or [()] for x in inputs))
            return _facts(both, together) | _facts(not both, either)
        inner = _ways(joined(inputs), None)
        if name == "select_n" and len(inputs) == 3 and self._is_users(site):
            inner = self._chosen(inputs[0], [_ways(x, None) for x in inputs[1:]])
        elif name == "mul":  # A mask that multiplies is a choice too.
            masks = [_ways(x, True) for x in inputs]
            inner += _product(*masks) if all(masks) else []
            self._aim_at(inner)
            return _facts(None, inner) | _facts(True, _product(*masks) if all(masks) else [])
        return _facts(None, inner)

    def cond(self, nesting: Nesting, inputs: list[Facts]) -> list[Facts]:
        branches, outputs, path = nesting[-1].params["branches"], [], self._path
        sites = [self._site(nesting, n) for n in range(len(branches))]
        is_binary = len(branches) == 2
        if is_binary and self._is_users(sites[0]):
            self._chosen(inputs[0], [[], []])
        for n, branch in enumerate(branches):
            own = _ways(inputs[0], bool(n)) if is_binary else []
            self._path = _product(path, own or [()])
            outputs.append([_behind(own, x) for x in self.run(branch, inputs[1:], nesting)])
        self._path = path
        return list(map(joined, zip(*outputs, strict=True)))

    def _compared(self, site: int) -> Facts:
        sides = {side: [(Condition(site, side),)] for side in (False, True)}
        return _facts(False, sides[False]) | _facts(True, sides[True])

    def _chosen(self, mask: Facts, inner: list[list[Way]]) -> list[Way]:
        """The ways to each side of a choice, and on through the choices behind it."""
        self.decided |= {condition.site for _, way in mask for condition in way}
        sides = (_product(_ways(mask, bool(n)) or [()], [*inner[n], ()]) for n in (1, 0))
        ways = [way for side in sides for way in side if way]
        self._aim_at(ways)
        return ways

    def _aim_at(self, ways: list[Way]) -> None:
        whole = (x for way in ways for x in _product(self._path, [way]))
        self.goals |= dict.fromkeys(way for way in whole if len(way) > 1)

    def _is_users(self, site: int | None) -> bool:
        return site is not None and self.sites[site].position is not None

    def _site(self, nesting: Nesting, branch: int = 0) -> int | None:
        """Record the operation if it chooses. A copy in the pullback gets the original's number."""
        if (name := nesting[-1].primitive.name) in LAYOUTS:
            return None
        calls = (x for x in nesting if x is nesting[-1] or x.primitive.name == "jit")
        key = tuple(map(source.trace_key, calls))
        # The equations of a derivative keep the traceback of the operation that they stand for.
        part, maker = self._makers.setdefault(key, (self._part, name))
        if self._part == 1 and (part, maker) != (1, name):
            return self._first.get((key, branch)) if maker == name else None
        if name not in _CHOSEN_THROUGH.keys() | CORNERS or rewrite.is_inserted(nesting):
            return None
        place, through = source.entry(nesting)[0], source.callee(nesting)
        is_users = place.is_users and maker == name and through in _CHOSEN_THROUGH.get(name, ())
        position = source.position(nesting) if is_users else None
        site = Site(self._part, nesting, place, position, branch)
        if not (is_users or (site.has_boundary and (key, branch) not in self._first)):
            return None
        self._first.setdefault((key, branch), len(self.sites))
        self.sites.append(site)
        return len(self.sites) - 1


def is_nan_test(nesting: Nesting) -> bool:
    eqn = nesting[-1]
    is_unequal_to_itself = eqn.primitive.name == "ne" and eqn.invars[0] is eqn.invars[1]
    return is_unequal_to_itself or eqn.primitive.name == "is_finite"


def _ways(facts: Facts, side: bool | None) -> list[Way]:
    """The latest first."""
    return sorted((way for own, way in facts if own is side), key=_recency, reverse=True)


def _recency(way: Way) -> tuple[Condition, Way]:
    return max(way), way


def _facts(side: bool | None, ways: Iterable[Way]) -> Facts:
    return frozenset((side, way) for way in itertools.islice(filter(None, ways), MOST_WAYS))


def _behind(ways: list[Way], facts: Facts) -> Facts:
    """The facts of a value that is reached only in one of these ways."""
    sides = (False, True, None)
    return joined([_facts(x, _product(ways or [()], _ways(facts, x))) for x in sides])


def _product(first: list[Way], second: list[Way]) -> list[Way]:
    ways = (tuple(dict.fromkeys(a + b)) for a, b in itertools.product(first, second))
    return [way[-MOST_CONDITIONS:] for way in itertools.islice(ways, MOST_WAYS)]
