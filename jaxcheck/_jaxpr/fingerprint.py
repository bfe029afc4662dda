"""The key under which code that was compiled from a jaxpr may be kept."""

from collections.abc import Hashable

import jax
import numpy as np

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Jaxpr, Value


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Equal for two jaxprs only if they compute the same, given the same outermost constants."""
    unprinted: list[Hashable] = []
    for eqn in structure.walk(jaxpr):
        bodies = structure.bodies(eqn)
        values = [atom.val for atom in eqn.invars if structure.is_literal(atom)]
        values += [value for body in bodies for value in structure.constants(body)]
        unprinted += map(contents, values)
        if eqn.primitive.name in structure.CALLBACKS:
            unprinted.append(eqn.params["callback"])
        elif not bodies and not structure.is_builtin(eqn):
            unprinted.append(object())
    return str(jaxpr), tuple(unprinted)


def contents(value: Value) -> Hashable:
    """The bytes of an array, or for a tracer, something that equals nothing else."""
    try:
        return np.asarray(value).tobytes()
    except TypeError:
        return contents(jax.random.key_data(value)) if structure.is_key(value) else object()
