"""Letting the user's own point reach `f` to the last bit, though a constraint would round it.

The point may be a special one. Widened runs skip this, since their moves must stay on the set.
"""

import jax
import jax.numpy as jnp

from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.structure import Equation, Value

ROUNDINGS = 8


@jax.custom_jvp
def snapped(x: Value, retracted: Value) -> Value:
    """`retracted`, or `x` if only rounding parts the two."""
    allowed = ROUNDINGS * epsilon(x.dtype) * jnp.abs(x).max()
    return jnp.where(jnp.abs(retracted - x).max() <= allowed, x, retracted)


snapped.defjvps(None, lambda tangent, *_: tangent)


def is_snap(eqn: Equation) -> bool:
    """Whether it calls `snapped`, whose last input is then the wide result."""
    is_custom = eqn.primitive.name == "custom_jvp_call"
    return is_custom and source.origin(structure.opened(eqn.params["call_jaxpr"])).file == __file__
