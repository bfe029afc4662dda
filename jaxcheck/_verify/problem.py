"""What is checked: a program at some points, with a cotangent. One check is a single point."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxcheck._evaluate import reductions
from jaxcheck._evaluate.compiling import OutOfMemory, PointError
from jaxcheck._evaluate.program import Program, Pullback, Variant, weighted_sizes, weighted_sums
from jaxcheck._evaluate.shifts import Nudged
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.options import Options
from jaxcheck._numerics import windows
from jaxcheck._numerics.arrays import Arrays, Floats, Indices, PerPoint, finite
from jaxcheck._numerics.draws import random_weights

Rest = ParamSpec("Rest")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Computes each gradient when it is first needed. Make others with its methods.

    Attributes:
        variant: How the function runs under the differences.
        weight: The factor between this cotangent and the one in whose terms results are reported.
        evaluations: How many each leaf is expected to need, if not those of a check.
        other_efforts: Where solvers are run on, efforts that show how far they still are off.
        inexactness: The share of the largest slope by which the function may differ from the one
            that was differentiated: through a hidden solver, or as another implementation.
        hair_share: Of the usual hair, within which windows are sought.
        keeps_signs: Whether a move of all coordinates by a hair goes by the size of each alone.
        moving: A bit mask of the leaves that may take part in such a move.
        excuses_kinks: If not, a kink only widens the error bar.
        doubts_rules: Whether to look for the faults of single elements that only rules have.
        is_plain: Whether `native` is the gradient outside `jit`.
        is_evened: Whether the cotangent gives faint elements of the output an equal say.
        known: The gradients so far, by variant; the native ones are under `is_plain`.
        memo: The results of the functions that are `remembered`.
    """

    program: Program
    points: Points
    cotangent: Arrays
    options: Options
    variant: Variant = dataclasses.field(default_factory=Variant)
    weight: float = 1.0
    evaluations: Sequence[int] = ()
    other_efforts: tuple[float, ...] = ()
    inexactness: float = 0.0
    hair_share: float = 1.0
    keeps_signs: bool = False
    moving: int = -1
    excuses_kinks: bool = True
    doubts_rules: bool = True
    is_plain: bool = False
    is_evened: bool = False
    known: dict[Variant | bool, Pullback] = dataclasses.field(default_factory=dict)
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def native(self) -> Pullback:
        if self.is_plain not in self.known:
            run = self.program.plain if self.is_plain else self.program.native
            self.known[self.is_plain] = run(self.points, self.cotangent)
        return self.known[self.is_plain]

    @property
    def wide(self) -> Pullback:
        if (variant := self.variant.of_gradient) not in self.known:
            self.known[variant] = self.program.wide(self.points, self.cotangent, variant)
        return self.known[variant]

    def is_widened(self, leaf: int) -> bool:
        """Whether nothing on the way of the leaf or of its gradient stayed narrow."""
        path = self.program.paths[leaf]
        return bool(path.reference == path.formula == self.program.widest)

    @functools.cached_property
    def scales(self) -> list[PerPoint]:
        """The typical size of each leaf's nonzero coordinates."""
        return [reductions.typical(self.points.values, n) for n in range(len(self.points.values))]

    def hair(self, scales: Floats) -> Floats:
        return self.hair_share * windows.hair(scales)

    def rng(self, *purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that no draw depends on what ran before."""
        return np.random.default_rng([self.options.seed, *purpose])

    def take(self, rows: Indices) -> "Problem":
        """Some of the points, in order, with the gradients that are known already."""
        if len(rows) == len(self):
            return self
        known = {variant: run[rows] for variant, run in self.known.items()}
        cotangent = [weights[rows] for weights in self.cotangent]
        return dataclasses.replace(self, points=self.points[rows], cotangent=cotangent, known=known)

    def moved(self, values: Iterable[Floats | Nudged]) -> "Problem":
        return dataclasses.replace(self, points=self.points.at(values), known={})

    def weighted(self, cotangent: Iterable[Any], factor: float = 1.0) -> "Problem":
        weight = factor * self.weight
        return dataclasses.replace(self, cotangent=list(cotangent), weight=weight, known={})

    def under(self, **changes: Any) -> "Problem":
        """The same problem with these changes to its variant."""
        variant = self.variant.having(**changes)
        if variant != self.variant and variant not in self.memo:
            self.memo[variant] = dataclasses.replace(self, variant=variant)
        return self if variant == self.variant else self.memo[variant]


def remembered(
    function: Callable[Concatenate[Problem, Rest], Result],
) -> Callable[Concatenate[Problem, Rest], Result]:
    """Compute a function of a problem only once, however many leaves ask for it."""

    @functools.wraps(function)
    def lookup(problem: Problem, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        if (key := (function, args, *kwargs.items())) not in problem.memo:
            problem.memo[key] = function(problem, *args, **kwargs)
        result: Result = problem.memo[key]
        return result

    return lookup


def users_runs(problem: Problem) -> list[Problem]:
    """The problem for each gradient that the user may get: under `jit`, and then without."""
    return [problem, _plainly(problem)] if problem.program.has_plain else [problem]


@remembered
def _plainly(problem: Problem) -> Problem:
    return dataclasses.replace(problem, is_plain=True)


def weighted_value(problem: Problem, outputs: Arrays) -> PerPoint:
    return weighted_sums(problem.cotangent, outputs).sum(0)


@remembered
def size(problem: Problem, outputs: frozenset[int]) -> PerPoint:
    """The weighted size of these outputs, which sets their rounding error."""
    return weighted_sizes(problem.cotangent, problem.wide.outputs)[sorted(outputs)].sum(0)


@remembered
def gradient_size(problem: Problem, leaf: int) -> reductions.Size:
    return reductions.size(problem.wide.gradients, leaf)


@remembered
def variation(problem: Problem, outputs: frozenset[int]) -> PerPoint:
    """How much these outputs move when their most telling coordinate moves by its own size."""
    moving = (n for n, path in enumerate(problem.program.paths) if path.outputs & outputs)
    effects = [gradient_size(problem, n).peak * problem.scales[n] for n in moving]
    return np.max([np.zeros(len(problem)), *effects], axis=0)


def attempted(problem: Problem) -> Pullback | None:
    """The wide run at made-up points, or None if the function refuses them."""
    return unless_refused(lambda: problem.wide)


def unless_refused(run: Callable[[], Result]) -> Result | None:
    try:
        return run()
    except (OutOfMemory, PointError):
        raise
    except Exception:
        return None


def shifts(problem: Problem, share: float, rng: np.random.Generator) -> list[Floats]:
    """Random moves of about this share of each coordinate, or of its leaf's scale at 0."""
    pairs = zip(problem.points.values, problem.scales, strict=True)
    return [_shift(values, share, rng, 0 * scale, scale) for values, scale in pairs]


def nudged(
    problem: Problem,
    shares: ArrayLike,
    purpose: int,
    least: Sequence[PerPoint] = (),
    draw: int = 0,
) -> Problem:
    """The problem after one set of such moves. Resident leaves stay resident.

    Args:
        shares: One for all leaves, or one for each.
        least: For each leaf, a size that its smaller coordinates count as.
        draw: Selects one of several sets for the same purpose.
    """
    rng, values = problem.rng(purpose, draw), problem.points.values
    moved: list[Floats | Nudged] = []
    for n, share in enumerate(np.full(len(values), shares).tolist()):
        scale = problem.scales[n]
        floor, at_zero = (least[n], least[n]) if least else (0 * scale, scale)
        if values.is_resident(n):
            key = rng.integers(2**32, dtype=np.uint32)
            moved.append(Nudged.of(values.array(n), key, share, floor[0], at_zero[0]))
        else:
            moved.append(values[n] + _shift(values[n], share, rng, floor, at_zero))
    return problem.moved(moved)


def _shift(
    values: Floats, share: float, rng: np.random.Generator, least: PerPoint, at_zero: PerPoint
) -> Floats:
    sizes = np.maximum(np.abs(values), least[:, None])
    sizes = np.where(finite(values) != 0, sizes, at_zero[:, None])
    return np.asarray(share * random_weights(rng, values.shape[-1]) * sizes)


def shifted(problem: Problem, moves: Sequence[Floats], sign: float = 1.0) -> Problem:
    pairs = zip(problem.points.values, moves, strict=True)
    return problem.moved(x + sign * move for x, move in pairs)
