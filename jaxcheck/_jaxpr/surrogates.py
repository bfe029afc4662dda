"""Stand-ins for the rules that are meant to differ from the derivative.

Near the point, a declared function is replaced by its value there plus a linear map of the move.
That has a true derivative, so everything before and after it can be checked by differences. The
map is the rule's own if that is linear in its cotangent, and the gradient is then the user's.
"""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from jaxcheck._errors import UsageError, suggest
from jaxcheck._jaxpr import meshes, rewrite, rules, source, structure
from jaxcheck._jaxpr.rewrite import STAND_IN
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# About the size of the weights in `folded`.
FOLD_GAIN = 4


@dataclasses.dataclass(frozen=True)
class Replaced:
    """A jaxpr with its stand-ins, the declared rules, and those of them that are not linear."""

    jaxpr: Jaxpr
    names: list[str]
    nonlinear: list[str]


def replaced(jaxpr: Jaxpr, patterns: Sequence[str]) -> Replaced:
    """Raises `UsageError` if a pattern matches no rule."""
    if not patterns:
        return Replaced(jaxpr, [], [])
    names, nonlinear = _matching(jaxpr, patterns), []

    def replace(nesting: Nesting) -> Equation | None:
        eqn = nesting[-1]
        if not structure.has_rule(eqn) or (name := rules.rule(eqn).name) not in names:
            return None
        try:
            return rewrite.calling(nesting, functools.partial(_stand_in, eqn, True), STAND_IN)
        except rewrite.LeakError:
            raise UsageError(
                f"The rule of the surrogate {name!r} closes over an array that is computed in f. "
                "Pass that array to it as an argument."
            ) from None
        except Exception:  # JAX transposes only what is linear.
            if any(map(structure.has_rule, nesting[:-1])):
                return eqn  # The gradient is the outer rule's, which knows of no other map.
        nonlinear.append(name)
        return rewrite.calling(nesting, functools.partial(_stand_in, eqn, False), STAND_IN)

    return Replaced(rewrite.rewritten(jaxpr, replace), names, list(dict.fromkeys(nonlinear)))


def _matching(jaxpr: Jaxpr, patterns: Sequence[str]) -> list[str]:
    calls = (x for x in rules.calls(jaxpr) if not rewrite.is_inserted(x))
    known = sorted({rules.rule(nesting[-1]).name for nesting in calls})
    names = []
    for pattern in patterns:
        if not (found := [x for x in known if x == pattern or fnmatch.fnmatchcase(x, pattern)]):
            listed = (
                f"The rules in f are {', '.join(map(repr, known))}." if known else "f has none."
            )
            raise UsageError(
                f"surrogates names {pattern!r}, which matches no custom rule."
                f"{suggest(pattern, known)} {listed}"
            )
        names += found
    return list(dict.fromkeys(names))


def _stand_in(eqn: Equation, is_linear: bool, *inputs: Value) -> list[Value]:
    floats = [n for n, x in structure.rule_arguments(eqn).items() if structure.is_inexact(x)]
    results = list(structure.float_outputs(eqn))
    anchors = [source.anchored(x) if structure.is_inexact(x) else x for x in inputs]
    moves = [jnp.where(jnp.isfinite(anchors[n]), inputs[n] - anchors[n], 0) for n in floats]

    def apply(*arrays: Value) -> list[Value]:
        given = dict(enumerate(anchors)) | dict(zip(floats, arrays, strict=True))
        with source_info_util.user_context(eqn.source_info.traceback):
            return structure.bind(eqn, list(given.values()))

    def differentiable(*arrays: Value) -> list[Value]:
        outputs = apply(*arrays)
        return [outputs[n] for n in results]

    # The real rule still runs, with a weight of zero, so that a NaN from it is not lost.
    outputs = apply(*(anchors[n] + 0 * move for n, move in zip(floats, moves, strict=True)))
    if is_linear:
        values, pull_back = jax.vjp(differentiable, *(anchors[n] for n in floats))
        (changes,) = jax.linear_transpose(pull_back, values)(tuple(moves))
    else:
        changes = [sum(_spread(move, outputs[n]) for move in moves) for n in results]
    for n, change in zip(results, changes, strict=True):
        outputs[n] = lax.convert_element_type(outputs[n] + change, outputs[n].dtype)
    return outputs


def _spread(move: Value, output: Value) -> Value:
    """A linear map in which every element of an input and of an output takes part."""
    if not (move.size and output.size):
        return jnp.zeros_like(output)
    if move.shape != output.shape:
        move = folded(move, output.shape)
    if jnp.iscomplexobj(move) and not jnp.iscomplexobj(output):
        move = move.real + move.imag
    axes = meshes.varying_axes(jax.typeof(move)) - meshes.varying_axes(jax.typeof(output))
    return (lax.psum(move, tuple(axes)) if axes else move).astype(output.dtype)


def folded(move: Value, shape: tuple[int, ...]) -> Value:
    """Weighted sums of its elements, or repeats of them, in another shape."""
    count = math.prod(shape)
    size = max(move.size, count)
    # Small whole numbers are exact in every dtype.
    flat = jnp.resize(move, (size,)) * (1 + jnp.arange(size) % 7).astype(move.dtype)
    return jnp.pad(flat, (0, -size % count)).reshape(-1, *shape).sum(0)
