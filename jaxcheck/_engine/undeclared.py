"""Telling the user of a set that a failing leaf lies on, and within which it is right."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate import reductions
from jaxcheck._inputs.arguments import Arguments, copied
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.constraints import Constraint, Kind
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.sets import SETS
from jaxcheck._inputs.trees import Leaf, to_host
from jaxcheck._jaxpr import meshes
from jaxcheck._numerics.arrays import Indices, largest
from jaxcheck._numerics.draws import random_weights
from jaxcheck._report import Report, Verdict

# Gives the verdict on each checked leaf under other options.
Recheck = Callable[[Options], list[Verdict]]

MATRICES = "hermitian", "symmetric", "lower", "upper"
CURVED = "orthogonal", "unit", "simplex"
# A share of the leaf's largest element that every dtype feels.
OFF_THE_SET = 2.0**-5
CORNER = 32


def with_hints(
    report: Report, f: Callable[..., Any], arguments: Arguments, options: Options, recheck: Recheck
) -> Report:
    """The same verdicts, with the `constraints` that would change them."""
    leaves, found = list(report.leaves), dict[str, Kind]()
    verdicts = {n: leaves[n].verdict for n in range(len(arguments.leaves))}
    doubted = (Verdict.WRONG, Verdict.INCONCLUSIVE)
    open_ = [n for n, x in verdicts.items() if x in doubted and n not in arguments.constraints]
    for kind in (*MATRICES, *CURVED):
        fitting = [n for n in open_ if _may_be_meant(arguments, n, kind, verdicts[n], options)]
        tried = _declaring(options, {leaves[n].name: kind for n in fitting} | found)
        try:
            within = recheck(dataclasses.replace(options, constraints=tried)) if fitting else []
        except UsageError:  # The name is that of another leaf too.
            continue
        for n in fitting:
            is_unjudged = verdicts[n] == Verdict.INCONCLUSIVE != within[n]
            off = is_unjudged and _off_the_set(FlatCall(f, arguments, has_aux=options.has_aux), n)
            if not (off or within[n].ok):
                continue
            name, adjective = leaves[n].name, SETS[kind].adjective
            words = f"{leaves[n].explanation} But {name} is {adjective}."
            if off:
                words = f"cannot be judged: {name} is {adjective}, and off that set f {off}."
            words += f" Within that set it is {'right' if within[n].ok else within[n]}."
            leaves[n] = dataclasses.replace(leaves[n], explanation=words)
            found[name] = kind
            open_.remove(n)
    if not found:
        return report
    declared = ", ".join(
        f"{key!r}: {repr(kind) if isinstance(kind, str) else '...'}"
        for key, kind in _declaring(options, found).items()
    )
    note = f"If f is meant only for such inputs, declare them: constraints={{{declared}}}"
    return dataclasses.replace(report, leaves=tuple(leaves), notes=(note, *report.notes))


def _declaring(options: Options, more: Mapping[str, Kind]) -> dict[Any, Kind]:
    return {**(options.constraints or {}), **more}


def _may_be_meant(
    arguments: Arguments, n: int, kind: str, verdict: Verdict, options: Options
) -> bool:
    leaf = arguments.leaves[n]
    if kind == "hermitian" and not leaf.is_complex:
        return False
    # Autodiff is right off a curved set too, so a fault that the set hides is still a fault.
    if kind in CURVED and verdict == Verdict.WRONG and options.grad is None:
        return False
    has_room = min(leaf.shape[-SETS[kind].axes :], default=0) > 1
    is_off = _is_off_in_a_corner if kind in MATRICES else _is_off_in_one_vector
    if not has_room or is_off(arguments, n, kind):
        return False
    return arguments.is_on(n, kind) and bool(to_host(arguments.arrays[0][n]).any())


def _is_off_in_a_corner(arguments: Arguments, n: int, kind: str) -> bool:
    """A few elements show this of nearly every large leaf, which can then stay on its devices."""
    leaf, array = arguments.leaves[n], arguments.arrays[0][n]
    if len(leaf.shape) < 2 or (SETS[kind].is_square and leaf.shape[-1] != leaf.shape[-2]):
        return True
    if leaf.is_complex or min(leaf.shape[-2:]) <= CORNER or not isinstance(array, jax.Array):
        return False
    places = np.add.outer(leaf.shape[-1] * np.arange(CORNER), np.arange(CORNER)).reshape(1, -1)
    return _is_off(array, dataclasses.replace(leaf, shape=(CORNER, CORNER)), places, kind)


def _is_off_in_one_vector(arguments: Arguments, n: int, kind: str) -> bool:
    """The same for a curved set. In an orthogonal matrix, the longer vectors have unit length."""
    leaf, array = arguments.leaves[n], arguments.arrays[0][n]
    if len(leaf.shape) < 2:
        return SETS[kind].axes > 1
    if leaf.is_complex or leaf.coordinates <= CORNER**2 or not isinstance(array, jax.Array):
        return False
    rows, columns = leaf.shape[-2:]
    is_column = kind == "orthogonal" and rows > columns
    places = columns * np.arange(rows) if is_column else np.arange(columns)
    part = dataclasses.replace(leaf, shape=places.shape)
    return _is_off(array, part, places[None], "unit" if kind == "orthogonal" else kind)


def _is_off(array: jax.Array, part: Leaf, places: Indices, kind: str) -> bool:
    values = reductions.picked(Coordinates([meshes.in_device_memory(array)]), 0, places)
    return not Constraint(kind, part, part.cast(values)[0], canonical=True).holds(values)[0]


def _off_the_set(call: FlatCall, n: int) -> str:
    """What f does when every element of a leaf is moved, unless it has a finite value there."""
    (checked, fixed), leaf = map(copied, call.arguments.arrays), call.arguments.leaves[n]
    values = call.arguments.point().values[n][0]
    move = OFF_THE_SET * largest(values) * random_weights(np.random.default_rng(0), values.size)
    checked[n] = checked[n] + leaf.cast(move)
    try:
        outputs = [to_host(item.value) for item in call.items(checked, fixed)]
    except Exception as error:
        return f"raises {one_line(error).rstrip(':. ')}"
    return "" if all(np.isfinite(y).all() for y in outputs) else "is not finite"
