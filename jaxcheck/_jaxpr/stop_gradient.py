"""Finding the calls of `stop_gradient` that can change a derivative."""

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.structure import Jaxpr


def stop_places(jaxpr: Jaxpr, dependence: Dependence) -> dict[Place, int]:
    """Each line that calls `stop_gradient`, with a bit mask of the leaves that reach it.

    JAX's own calls are left out: those in `logsumexp` or `solve` do not change the derivative.
    """
    places: dict[Place, int] = {}
    for eqn in structure.walk(jaxpr):
        leaves = dependence.of(eqn)
        if eqn.primitive.name == "stop_gradient" and leaves and not source.is_from_jax_library(eqn):
            place = source.place(eqn)
            places[place] = places.get(place, 0) | leaves
    return places
