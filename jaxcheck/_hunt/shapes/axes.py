"""Which axes of the arguments must change together, found by tracing alone."""

import dataclasses
import heapq
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcheck._hunt.domains import Domain, Kind
from jaxcheck._hunt.roles import is_key
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.sets import SETS
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.uses import Use, uses

# The search for groups may trace this many equations in all, and no more often than this.
MOST_TRACED_EQUATIONS, MOST_TRACES, MOST_TRACES_FOR_GROUP = 60_000, 600, 150

Shapes = dict[int, tuple[int, ...]]


class Axis(NamedTuple):
    """An axis of one item of a call. It has `factor * n + offset` elements in a group of size n."""

    item: int
    axis: int
    factor: int = 1
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Group:
    """Axes that change together, and the size of the first in the example."""

    size: int
    axes: tuple[Axis, ...]

    @property
    def places(self) -> frozenset[tuple[int, int]]:
        return frozenset(axis[:2] for axis in self.axes)


class Attempt(NamedTuple):
    """The jaxpr of f as far as it was traced, and what stopped it, if anything did."""

    jaxpr: Jaxpr
    obstacle: Hashable


class Tracer:
    """Traces a function at other shapes of its positional arguments.

    Args:
        holds_fixed: Whether it needs values, not only shapes, for the arrays that are not checked.
    """

    def __init__(
        self, f: Any, example: Arguments, domains: Mapping[int, Domain], *, holds_fixed: bool
    ) -> None:
        self._f, self._example, self._domains = f, example, domains
        items = example.tree.items
        self._order = example.checked if holds_fixed else example.fixed + example.checked
        self.given: Shapes = {
            n: items[n].value.shape
            for n in example.labels
            if items[n].is_array and items[n].value.size and not is_key(items[n].value)
        }
        self._attempts: dict[Hashable, Attempt] = {}
        self._traced = 0

    @property
    def is_spent(self) -> bool:
        return self._traced > MOST_TRACED_EQUATIONS or len(self._attempts) > MOST_TRACES

    def shapes(self, sizes: Mapping[Group, int]) -> Shapes:
        """An axis of several groups, as for heads times their width, is scaled by each."""
        shapes = {n: list(shape) for n, shape in self.given.items()}
        for group, size in sizes.items():
            for item, axis, _, offset in group.axes:
                shapes[item][axis] = (shapes[item][axis] - offset) * size // group.size + offset
        return {n: tuple(shape) for n, shape in shapes.items()}

    def accepts(self, sizes: Mapping[Group, int]) -> bool:
        return self.attempt(self.shapes(sizes)).obstacle is None

    def attempt(self, shapes: Shapes) -> Attempt:
        if (key := tuple(shapes.values())) not in self._attempts:
            self._attempts[key] = attempt = self._attempt(shapes)
            self._traced += len(attempt.jaxpr.eqns)
        return self._attempts[key]

    def uses(self, jaxpr: Jaxpr) -> dict[int, Use]:
        found = uses(jaxpr, range(-len(self._order), 0))
        return {n: Use() for n in self.given} | dict(zip(self._order, found, strict=True))

    def outline(self, shapes: Shapes) -> Hashable:
        """The operations of the gradient in order, which differ where Python code branches."""
        checked = len(self._example.checked)

        def gradient(*inputs: Value) -> Any:
            def outputs(*moving: Value) -> list[Value]:
                result = self._call(shapes, [*inputs[:-checked], *moving])
                return [x.value for x in trees.flatten(result).items if x.is_inexact]

            values, pull_back = jax.vjp(outputs, *inputs[-checked:])
            return pull_back(values)

        try:
            jaxpr = jax.make_jaxpr(gradient)(*self._types(shapes))
        except Exception:
            return None
        names = [eqn.primitive.name for eqn in structure.walk(jaxpr)]
        self._traced += len(names)
        return frozenset(names)

    def _attempt(self, shapes: Shapes) -> Attempt:
        obstacles: list[Hashable] = []

        def run(*inputs: Value) -> None:
            try:
                self._call(shapes, inputs)
            except Exception as error:  # What was traced up to here shows how far f got.
                obstacles.append((type(error), str(error), *_instructions(error)))

        jaxpr = jax.make_jaxpr(run)(*self._types(shapes))
        return Attempt(jaxpr, obstacles[0] if obstacles else self._misfit(shapes, jaxpr))

    def _misfit(self, shapes: Shapes, jaxpr: Jaxpr) -> Hashable:
        """What f would take without an error, though the example does not show it to be valid."""
        for m, constraint in self._example.constraints.items():
            shape = shapes.get(self._example.checked[m], ())
            is_square = isinstance(constraint.kind, str) and SETS[constraint.kind].is_square
            if is_square and shape[-1] != shape[-2]:
                return m, shape
        if shapes != self.given and (parted := _parted(self.attempt(self.given).jaxpr, jaxpr)):
            return parted
        for n, domain in self._domains.items():
            if domain.kind == Kind.PERMUTATION and self.uses(jaxpr)[n].limit != shapes[n][0]:
                return n, shapes[n]
        return None

    def _types(self, shapes: Shapes) -> list[Any]:
        values = {n: self._example.tree.items[n].value for n in self._order}
        return [
            jax.ShapeDtypeStruct(shapes[n], jax.typeof(x).dtype)
            if np.ndim(x) and n in shapes
            else x
            for n, x in values.items()
        ]

    def _call(self, shapes: Shapes, inputs: Any) -> Any:
        example = self._example
        values = dict(zip(self._order, inputs, strict=True))
        for n in set(example.fixed) - values.keys():
            value = example.tree.items[n].value
            values[n] = np.resize(value, shapes[n]) if n in shapes else value
        args, kwargs = example.build(
            *([values[n] for n in x] for x in (example.checked, example.fixed))
        )
        return self._f(*args, **kwargs)


def _parted(given: Jaxpr, other: Jaxpr) -> tuple[tuple[int, int], ...]:
    """The sizes that were equal among the operands of a kernel, and are no longer.

    A kernel does not check its shapes. Given others, it reads and writes out of bounds.
    """
    parted = []
    for before, after in zip(_kernel_operands(given), _kernel_operands(other), strict=False):
        axes = [
            (n, k, *sizes)
            for n, shapes in enumerate(zip(before, after, strict=False))
            for k, sizes in enumerate(zip(*shapes, strict=False))
        ]
        for (n, k, old, new), (m, j, other_old, other_new) in itertools.combinations(axes, 2):
            if n != m and old == other_old and (old > 1 or k == j) and new != other_new:
                parted.append((new, other_new))
    return tuple(parted)


def _kernel_operands(jaxpr: Jaxpr) -> Iterator[list[tuple[int, ...]]]:
    kernels = (
        x for x in structure.walk(jaxpr) if x.primitive.name in (*structure.KERNELS, "ffi_call")
    )
    return ([atom.aval.shape for atom in eqn.invars] for eqn in kernels)


def groups(tracer: Tracer) -> list[Group]:
    """The least sets of axes that can change, and then those of one size that can as a whole."""
    sizes = {(n, k): size for n, shape in tracer.given.items() for k, size in enumerate(shape)}
    found: list[Group] = []
    for place in sorted(sizes, key=sizes.__getitem__):
        if not any(Axis(*place) in group.axes for group in found):
            found += filter(None, [_group_of(tracer, place, sizes, found)])
    for size, same in itertools.groupby(list(found), lambda group: group.size):
        axes = list(dict.fromkeys(axis for group in same for axis in group.axes))
        # Arrays with a batch of one broadcast against any other, and so need no common size.
        for part in ([x for x in axes if x.axis == 0] if size == 1 else [], axes):
            whole = Group(size, tuple(part))
            is_new = part and all(whole.places != group.places for group in found)
            if is_new and any(tracer.accepts({whole: n}) for n in _probes(size, sizes)):
                found.append(whole)
    return found


def _probes(size: int, sizes: Mapping[Any, int]) -> list[int]:
    """A multiple keeps what divides the size. An axis that is cut from a table can only shrink."""
    multiple = next(n for n in itertools.count(2 * size, size) if n not in sizes.values())
    return [multiple, *([size // 2] if size > 3 else [])]


def _group_of(
    tracer: Tracer, place: tuple[int, int], sizes: Mapping[Any, int], known: list[Group]
) -> Group | None:
    size, taken = sizes[place], {axis for group in known for axis in group.axes}
    others = [x for x in _related(place, sizes) if x not in taken]
    equal = [x for x in others if x[2:] == (1, 0)]
    for probe in _probes(size, sizes):
        wholes = ((Axis(*place), *rest) for rest in (equal, others))
        candidates = itertools.chain(_grown(tracer, Axis(*place), others, size, probe), wholes)
        axes = next((x for x in candidates if tracer.accepts({Group(size, x): probe})), None)
        if axes is None:
            continue
        for axis in axes[1:]:
            fewer = tuple(x for x in axes if x != axis)
            if not tracer.is_spent and tracer.accepts({Group(size, fewer): probe}):
                axes = fewer
        return Group(size, axes)
    return None


def _related(place: tuple[int, int], sizes: Mapping[Any, int]) -> Iterator[Axis]:
    """The axes that are as long, a multiple as long, or one longer."""
    size, others = sizes[place], {x: n for x, n in sizes.items() if x != place}
    yield from (Axis(*x) for x, n in others.items() if n == size)
    yield from (
        Axis(x[0], x[1], n // size) for x, n in others.items() if n > size > 1 and n % size == 0
    )
    yield from (Axis(x[0], x[1], offset=1) for x, n in others.items() if n == size + 1)


def _grown(
    tracer: Tracer, first: Axis, others: list[Axis], size: int, probe: int
) -> Iterator[tuple[Axis, ...]]:
    """Add one axis at a time, where it changes the error, and follow what gets furthest in f."""
    queue: list[tuple[int, int, tuple[Axis, ...]]] = []
    seen, count = set(), itertools.count()
    tries: list[tuple[Axis, ...]] = [(first,)]
    while True:
        for axes in tries:
            if (n := next(count)) and (tracer.is_spent or n > MOST_TRACES_FOR_GROUP):
                return
            jaxpr, obstacle = tracer.attempt(tracer.shapes({Group(size, axes): probe}))
            if obstacle is None:
                yield axes
            elif obstacle not in seen:
                seen.add(obstacle)
                heapq.heappush(queue, (-len(jaxpr.eqns), n, axes))
        if not queue:
            return
        axes = heapq.heappop(queue)[2]
        tries = [(*axes, x) for x in others if x not in axes]


def _instructions(error: Exception) -> Iterator[int]:
    traceback = error.__traceback__
    while traceback:
        yield traceback.tb_lasti
        traceback = traceback.tb_next
