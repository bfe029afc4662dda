"""What must change in a jaxpr, or cannot, when the host stands in for a device with no float64."""

from jaxcheck._jaxpr import hardware, rewrite, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting


def with_own_branches(jaxpr: Jaxpr) -> Jaxpr:
    """Make `platform_dependent` take the branch of the user's device, wherever it runs."""

    def resolved(nesting: Nesting) -> Equation | None:
        eqn = nesting[-1]
        if not (is_platform_dependent(eqn) and (call := structure.as_call(eqn))):
            return None
        branches = (with_own_branches(call.jaxpr),) * len(eqn.params["branches"])
        return eqn.replace(params=eqn.params | {"branches": branches})

    return rewrite.rewritten(jaxpr, resolved) if hardware.is_standing_in() else jaxpr


def is_platform_dependent(eqn: Equation) -> bool:
    return bool(eqn.params.get("branches_platforms"))


def needs_its_mesh(jaxpr: Jaxpr) -> bool:
    """Whether it has a mesh in its very types or operations, and so cannot move to the host."""
    shardings = (
        aval.sharding
        for eqn in structure.walk(jaxpr)
        for aval in structure.avals(eqn)
        if hasattr(aval, "sharding")
    )
    return structure.holds(jaxpr, "shard_map") or any(x.mesh.explicit_axes for x in shardings)
