"""What the engine needs from a function, however it is evaluated.

Points, cotangents, outputs and gradients always have a first axis over the points.
"""

import abc
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxcheck._evaluate.copies import Copies
from jaxcheck._evaluate.derivative import Derivative
from jaxcheck._inputs.arguments import Arguments, Points
from jaxcheck._inputs.coordinates import Coordinates, Reading
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import literals
from jaxcheck._jaxpr.cut import Site
from jaxcheck._jaxpr.disturb import Controls
from jaxcheck._jaxpr.guards import Guard
from jaxcheck._jaxpr.paths import LeafPath
from jaxcheck._jaxpr.precision import FLOAT64
from jaxcheck._jaxpr.solvers import Solver
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Equation
from jaxcheck._numerics.arrays import Arrays, Flags, Floats, Indices


class Branches(enum.Enum):
    """Who decides each comparison, maximum or loop test while the point is moved."""

    LIVE = "the moved point"
    NATIVE = "the user's own run at the point"
    WIDE = "the float64 run at the point"


@dataclasses.dataclass(frozen=True)
class Variant:
    """A way to run the widened function.

    Attributes:
        frozen: The calls of `stop_gradient` whose values stay as they are at the point.
        sequential: Whether to do without `vmap`.
        converges: Whether solvers can be taken past their tolerances.
        near: See `Hold`. It is no control, since even unused it can make a solver run for hours.
        pinned: A flag for each of the program's `guards`, if any are to be pinned; see `Pin`.
        controls: What can be changed without compiling again, as those flags can.
    """

    branches: Branches = Branches.LIVE
    frozen: frozenset[Place] = frozenset()
    sequential: bool = False
    converges: bool = False
    near: float = 0.0
    pinned: tuple[bool, ...] = ()
    controls: Controls = dataclasses.field(default_factory=Controls)

    def having(self, **changes: Any) -> "Variant":
        """A copy with other fields, or other controls."""
        controls = {name: changes.pop(name) for name in Controls._fields if name in changes}
        return dataclasses.replace(self, controls=self.controls._replace(**controls), **changes)

    @property
    def compiled(self) -> "Variant":
        """The part that needs a compilation of its own."""
        return dataclasses.replace(self, pinned=(False,) * len(self.pinned), controls=Controls())

    @property
    def of_gradient(self) -> "Variant":
        """The part that bears on the gradient, which is taken at the point itself."""
        controls = self.controls._replace(rounds=Controls().rounds, ties=0.0)
        if self.branches == Branches.NATIVE:
            return Variant(self.branches, self.frozen, near=self.near, controls=controls)
        return Variant(converges=self.converges, controls=controls)


@dataclasses.dataclass(frozen=True)
class Pullback:
    """The outputs, and the gradient of their weighted sum as flat coordinates."""

    outputs: Arrays
    gradients: Coordinates

    def __getitem__(self, rows: Any) -> "Pullback":
        gradients = Coordinates(g[rows] for g in self.gradients)
        return Pullback([y[rows] for y in self.outputs], gradients)


class Moves(NamedTuple):
    """Each moves the coordinates `start:stop` of a leaf, at one of the points, by one step."""

    points: Indices
    starts: Indices
    stops: Indices
    steps: Floats


@dataclasses.dataclass(frozen=True, eq=False)
class Joint:
    """A direction through several leaves at once, too large to be stored.

    Attributes:
        parts: For each leaf that moves, a weight and a key for `hashed_weights`.
    """

    parts: Mapping[int, tuple[float, Any]]


class Probe(Protocol):
    """Evaluates the function around the points.

    Attributes:
        bases: The outputs at the points themselves, once a plain run at each has given them.
    """

    bases: Arrays

    def changes(
        self, leaf: int, direction: Any, moves: Moves, *, plainly: bool = False
    ) -> tuple[Floats, Floats]:
        """Move a leaf by `step * direction`, once for each move. Moves are sorted by point.

        Args:
            direction: A vector, or None for ones. A traced program at one point also takes a
                `Joint`, which moves the whole of its own leaves.
            plainly: Whether to run the whole function, with no shortcut.

        Returns:
            How much the weighted sum of the outputs changed, and the weighted size of the
            outputs that changed at all, which sets the rounding error of the first.
        """


class Program(abc.ABC):
    """A function and its gradient, ready to be evaluated.

    Attributes:
        paths: What lies on the way of each leaf.
        seconds: A rough, repeatable estimate of the time of one evaluation.
        is_large: Whether one evaluation is enough to keep the device busy.
        widest: The dtype that it is widened to.
        unit: The epsilon of the coarsest dtype anywhere in it, which may decide a branch.
        has_branches: Whether it makes any choice by floats, even by ones that no leaf reaches.
        has_rules: Whether it may call a function whose derivative is not JAX's own.
        has_plain: Whether plain `jax.grad` is another run than `native`, and is affordable.
        constants: The rounded constants that the function and its gradient may not share.
        solvers: The loops and callbacks that may stop at a tolerance.
        sites: The closed kernels at which the function can be cut.
        stops: The calls of `stop_gradient` that may count as deliberate, each with a bit mask of
            the leaves that reach it.
        rival: The function in a wider dtype, if its differences could not be taken there.
    """

    derivative: Derivative
    leaves: list[Leaf]
    outputs: list[Leaf]
    paths: list[LeafPath]
    seconds: float
    is_traced: bool = False
    is_large: bool = False
    widest: np.dtype[Any] = FLOAT64
    has_loops: bool = False
    has_branches: bool = False
    has_rules: bool = True
    has_plain: bool = False
    unit: float = 0.0
    constants: Sequence[literals.Key] = ()
    solvers: Sequence[Solver] = ()
    sites: Sequence[Site] = ()
    stops: Mapping[Place, int] = types.MappingProxyType({})
    rival: "Program | None" = None

    @property
    def in_float32(self) -> bool:
        return bool(self.widest != FLOAT64)

    @property
    def guards(self) -> Sequence[Guard]:
        """The choices that may make up a narrow window."""
        return ()

    @property
    @abc.abstractmethod
    def notes(self) -> list[str]: ...

    @abc.abstractmethod
    def native(self, points: Points, cotangent: Arrays) -> Pullback:
        """The gradient that the user would train with: under their own `jit`, if it takes `f`."""

    @abc.abstractmethod
    def wide(self, points: Points, cotangent: Arrays, variant: Variant) -> Pullback:
        """The same formula, with as little rounding as possible."""

    @abc.abstractmethod
    def probe(
        self, points: Points, cotangent: Arrays, variant: Variant, evaluations: Sequence[int]
    ) -> Probe:
        """Prepare for about this many evaluations in each leaf."""

    def point(self, arguments: Arguments, *, keeps_shards: bool, reading: Reading | None) -> Points:
        """The point of a call, with large leaves, and perhaps sharded ones, left where they are."""
        return arguments.point()

    def rule_free(
        self, points: Points, cotangent: Arrays, variant: Variant, leaves: Sequence[int]
    ) -> Pullback | None:
        """What JAX's own rules make of the widened function, if they can, in some leaves."""
        return None

    def plain(self, points: Points, cotangent: Arrays) -> Pullback:
        """The gradient as `jax.grad` gives it outside `jit`."""
        return self.native(points, cotangent)

    def uncompiled(self, points: Points, cotangent: Arrays) -> Pullback | None:
        """The native gradient without the compiler, if that is another run and can be had."""
        return None

    def copies(self, points: Points, cotangent: Arrays) -> list[Copies]:
        """At one point, each leaf's native gradient on all its devices, if those may disagree."""
        return []

    def is_cut_off(self, points: Points, cotangent: Arrays) -> Flags:
        """Where the native run meets our limit on a loop's rounds, and gives NaN for that."""
        return np.zeros(len(points), bool)

    def may_be_in_window(
        self, points: Points, sides: Sequence[Points], *, aligned: bool = False
    ) -> bool:
        """At one point: whether guards choose otherwise on both sides of it, for all we know."""
        return True

    def compiled_alone(self, points: Points) -> Arrays | None:
        """The outputs as `jax.jit(f)` gives them, where there is reason to doubt those."""
        return None

    def randomly_rounded(self, points: Points, cotangent: Arrays, phase: float) -> Pullback:
        """The wide run of a traced function, rounded otherwise. With no cotangent, only outputs."""
        raise NotImplementedError

    def rounded_backward(self, points: Points, cotangent: Arrays, phase: float) -> Pullback:
        """The same, with only the backward pass rounded otherwise."""
        raise NotImplementedError

    def locally_rounded(self, points: Points, moved: Points, phase: float) -> Arrays:
        """The same outputs at moved points, with only what the move reaches rounded otherwise."""
        raise NotImplementedError

    def marked(
        self, points: Points, moved: Points, is_chosen: Callable[[Equation], bool]
    ) -> Arrays:
        """The outputs at moved points, with NaN where the move comes through a chosen equation."""
        raise NotImplementedError


def first(arrays: Sequence[Any]) -> Arrays:
    """Each array at the first point."""
    return [array[0] for array in arrays]


def flattened(outputs: Arrays) -> Arrays:
    """Arrays shaped like the outputs, as one vector for each point."""
    return [np.reshape(y, (len(y), -1)) for y in outputs]


def all_finite(arrays: Arrays) -> Flags:
    return np.asarray(np.all([np.isfinite(x).all(-1) for x in flattened(arrays)], axis=0))


def weighted_sums(cotangent: Arrays, outputs: Arrays) -> Floats:
    """A row for each output. JAX pairs a cotangent with an output without conjugating either."""
    products = flattened([c * y for c, y in zip(cotangent, outputs, strict=True)])
    return np.array([product.sum(-1).real for product in products])


def weighted_sizes(cotangent: Arrays, outputs: Arrays) -> Floats:
    return weighted_sums(list(map(np.abs, cotangent)), list(map(np.abs, outputs)))


def as_wide(arrays: Sequence[Any]) -> Arrays:
    """Copies on the host: a float64 JAX array decays to float32 outside `enable_x64`."""
    return [to_host(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64) for x in arrays]
