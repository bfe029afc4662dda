"""Which inputs of a step are its parameters, and which gradient enters optax for each."""

import dataclasses
import enum
from collections.abc import Collection, Iterator
from typing import Any

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.structure import Jaxpr
from jaxcheck._jaxpr.training import roles
from jaxcheck._jaxpr.training.graph import Graph, Node

# A way back from an update to a value that entered the optimiser, which comes last.
Route = tuple[Node, ...]


class Obstacle(enum.Enum):
    """Why a parameter has no gradient to check."""

    FROZEN, AFTER_UPDATE, NOT_FOUND = range(3)


@dataclasses.dataclass(frozen=True)
class Update:
    """One parameter, by its position among the inputs.

    Attributes:
        gradient: Its variable, or why there is none.
        block: For a gradient inside a `shard_map`, the parameter's spec and one device's shape.
        scale: The constant by which the first transformation of the chain multiplies it, or 1.
        place: The user's line at which it enters.
        rows: If each device gets one row of the parameter, as under `pmap`, that mesh and axis.
    """

    position: int
    gradient: Any
    block: tuple[Any, tuple[int, ...]] | None = None
    scale: float = 1.0
    place: source.Place | None = None
    rows: tuple[Any, Any] | None = None


def find(step: Jaxpr) -> list[Update]:
    """The updates of an opened step, in the order of its inputs."""
    nodes = Graph(step).nodes
    sums, later = _sums(nodes)
    has_backward = any(node.follows_backward for node in nodes)
    searches = {n: _Search(update, later, has_backward) for n, (_, update) in sums.items()}
    # A norm of the whole tree leads from each scalar's update to the other scalars' gradients too,
    # but its own is the nearest.
    routes = [(route, n) for n, search in searches.items() for route in search.routes]
    chosen: dict[int, Route] = {}
    taken: set[Node] = set()
    for route, n in sorted(routes, key=lambda pair: len(pair[0])):
        if n not in chosen and (route[-1] not in taken or route[-1].size > 1):
            chosen[n] = route
            taken.add(route[-1])
    rows = _rows(nodes)
    return [
        dataclasses.replace(_along(n, nodes[n].size, sums[n][0], chosen[n]), rows=rows.get(n))
        if n in chosen
        else Update(n, searches[n].obstacle, rows=rows.get(n))
        for n in sorted(sums)
    ]


def _sums(nodes: list[Node]) -> tuple[dict[int, tuple[Node, Node]], set[Node]]:
    """The first sum of each input with a result of the optimiser, and all that follows those.

    Returns:
        By position, the copy of the input and its update; and the values that are made from
        updated parameters, as a moving average of them is.
    """
    sums: dict[int, tuple[Node, Node]] = {}
    later: set[Node] = set()
    multiples: dict[Node, Node] = {}  # An input may be decayed by hand before its update is added.
    for node in nodes:
        name = node.eqn.primitive.name if node.eqn and not node.is_optimiser else ""
        own = [multiples[x] for x in node.parents if x in multiples and x.size == node.size]
        updates = [x for x in node.parents if x.follows_optimiser and not _is_parameter(x, later)]
        if node.origin is not None and structure.is_inexact(node.aval):
            multiples[node] = node
        elif name == "mul" and len(own) == 1 and not node.follows_optimiser:
            multiples |= {node: own[0]} if min(x.size for x in node.parents) == 1 else {}
        elif name in ("add", "sub") and own and updates and own[0].origin is not None:
            sums.setdefault(own[0].origin, (own[0], updates[0]))
            later.add(node)
        if not later.isdisjoint(node.parents):
            later.add(node)
    return sums, later


def _is_parameter(node: Node, later: Collection[Node]) -> bool:
    """Whether it is made from updated parameters, and not by a second optimiser."""
    return node in later and not any(x.is_optimiser and x in later for x in (node, *node.parents))


class _Search:
    """From one update back to what entered the optimiser, through values of that leaf alone."""

    def __init__(self, update: Node, later: Collection[Node], has_backward: bool) -> None:
        self.obstacle, self.routes = Obstacle.AFTER_UPDATE, list[Route]()
        if update in later:
            return
        ends = list(self._ends(update))
        entries = [x for x in ends if not x[-1].follows_optimiser and x[-2].is_optimiser]
        if update.size == 1:  # Among scalars there are learning rates and the like too.
            self.routes = [x for x in entries if x[-1].follows_backward or not has_backward]
        else:
            alike = [x for x in entries if x[-1].size == x[-2].size]
            self.routes = alike if len(alike) == 1 else []
        is_frozen = not entries and any(route[-1].is_optimiser for route in ends)
        self.obstacle = Obstacle.FROZEN if is_frozen else Obstacle.NOT_FOUND

    @staticmethod
    def _ends(update: Node) -> Iterator[Route]:
        """The shortest route to each computed value that entered, or that the optimiser made up."""
        queue, seen = list[Route]([(update,)]), {update}
        for route in queue:
            node = route[-1]
            is_made_up = all(x.eqn is None and x.origin is None for x in node.parents)
            if not node.follows_optimiser or (is_made_up and node.size > 1):
                yield route
                continue
            for parent in node.parents:
                is_own = (parent.size == 1) == (update.size == 1) and structure.is_inexact(
                    parent.aval
                )
                is_computed = parent.eqn is not None and parent.origin is None
                if is_own and is_computed and parent not in seen:
                    seen.add(parent)
                    queue.append((*route, parent))


def _along(position: int, whole: int, parameter: Node, route: Route) -> Update:
    gradient, block = route[-1], None
    if gradient.is_inside:
        # It is divided as its update is on the way out, or else as the parameter on the way in.
        while parameter.spec is None and parameter.parents:
            parameter = parameter.parents[0]
        edge = next((x for x in route if x.spec is not None), parameter)
        inner = edge if edge.is_inside or not edge.parents else edge.parents[0]
        fits = edge.spec is not None and inner.size == gradient.size
        block = (edge.spec, inner.aval.shape) if fits else None
    if gradient.var is None or not (block if gradient.is_inside else gradient.size == whole):
        return Update(position, Obstacle.NOT_FOUND)
    steps = (x.eqn for x in reversed(route[:-1]) if not structure.bodies(x.eqn))
    first = next((eqn for eqn in steps if not roles.is_wrapper(eqn)), None)
    scale = roles.constant_scale(first) if first else None
    place = source.user_place(route[-2].eqn)
    return Update(position, gradient.var, block, scale if scale and scale > 0 else 1.0, place)


def _rows(nodes: list[Node]) -> dict[int, tuple[Any, Any]]:
    """The inputs of which a `shard_map` gives each device one row, with its mesh and axis."""
    return {
        node.origin: (node.eqn.params["mesh"], node.spec[0])
        for node in nodes
        if node.origin is not None and node.eqn and node.is_inside and node.spec
        if node.spec[0] is not None and node.aval.shape[0] == 1
    }
