"""What must change in a jaxpr, or cannot, when the host stands in for a device with no float64."""

from jaxcheck._jaxpr import hardware, rewrite, structure
from jaxcheck._jaxpr.primitives import Trait, named
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting

_UNPORTABLE = named(Trait.UNPORTABLE)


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


def obstacle(jaxpr: Jaxpr) -> str:
    """Why the host cannot stand in for the user's device, if it cannot."""
    if _needs_its_mesh(jaxpr):
        return "f cannot leave its mesh, which has no usable float64"
    if eqn := next(filter(_is_unportable, structure.walk(jaxpr)), None):
        return f"f cannot leave its device, since {eqn.primitive.name} differs on the host"
    return ""


def _is_unportable(eqn: Equation) -> bool:
    """Keys of the `rbg` family draw from XLA's generator, which each platform has its own of."""
    draws = eqn.primitive.name == "random_bits" and "rbg" in str(eqn.invars[0].aval.dtype)
    return draws or eqn.primitive.name in _UNPORTABLE


def _needs_its_mesh(jaxpr: Jaxpr) -> bool:
    """Whether it has a mesh in its very types or operations."""
    shardings = (
        aval.sharding
        for eqn in structure.walk(jaxpr)
        for aval in structure.avals(eqn)
        if hasattr(aval, "sharding")
    )
    return structure.holds(jaxpr, "shard_map") or any(x.mesh.explicit_axes for x in shardings)
