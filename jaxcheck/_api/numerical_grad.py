"""The entry point `numerical_grad`: differences alone."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from jaxcheck._evaluate import progress
from jaxcheck._evaluate.derivative import Absent
from jaxcheck._evaluate.program import FLOAT64, Program
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import OptionKeywords, Options, parse_options
from jaxcheck._inputs.trees import Floats
from jaxcheck._report import Estimate
from jaxcheck._verify import cotangents, differences
from jaxcheck._verify.differences import Slopes
from jaxcheck._verify.problem import Site

# A coordinate is measured again over more steps if its relative error bar is above this.
WANTED_ERROR = 1e-9
# Where there are many coordinates, most need only these rungs: steps from 9% to 0.2% of their size.
MANY_COORDINATES, USUAL_RUNGS = 32, slice(6, 13)
SHAPES_KEPT = 16

# Like `jax.jit`, keep compiled code for as long as the function lives. It is traced on every
# call, so that a change in its closure is seen.
_compiled: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def numerical_grad(
    f: Callable[..., Any], /, *args: Any, **options: Unpack[OptionKeywords]
) -> Estimate:
    """Estimate the gradient of the sum of the outputs of `f` by finite differences.

    Args:
        f: A function in JAX or in plain NumPy. JAX need not be able to differentiate it.
        *args: Its arguments.
        **options: The fields of `Options`, less those that concern a gradient under test.

    Returns:
        An `Estimate`, whose `value` and `error` are shaped like the tuple `args`.

    Example:
        >>> import jaxcheck
        >>> (slope,) = jaxcheck.numerical_grad(lambda x: (x - 2) ** 2, 0.5).value
        >>> print(f"{slope:.10f}")
        -3.0000000000
    """
    unused = ("grad", "method", "modes", "order", "points", "rtol", "atol", "stop_gradient")
    parsed = parse_options({"cotangent": "ones"} | dict(options), "numerical_grad", without=unused)
    with environment(parsed):
        session = Session(f, parsed, Absent(), shared=_programs_of(f, parsed))
        return estimate(session, session.arguments(args), parsed)


def estimate(session: Session, arguments: Arguments, options: Options) -> Estimate:
    options = dataclasses.replace(options, method="coordinates")

    def measure(program: Program) -> list[tuple[Floats, Floats]]:
        site = cotangents.site_for(program, arguments.point(), options)
        site = dataclasses.replace(site, fine=True)
        progress.expect(sum(site.evaluations))
        return [_measure(site, leaf) for leaf in range(len(program.leaves))]

    values: list[Any] = [None] * len(arguments.tree.items)
    errors = values.copy()
    measured = session.use(arguments, measure)
    for position, leaf, (value, error) in zip(
        arguments.checked, arguments.leaves, measured, strict=True
    ):
        values[position] = leaf.unflatten_gradient(value)
        errors[position] = np.asarray(error.reshape(*leaf.shape, -1).sum(-1))
    return Estimate(*(tuple(arguments.tree.rebuild(items)[:-1]) for items in (values, errors)))


def _measure(site: Site, leaf: int) -> tuple[Floats, Floats]:
    lines = differences.coordinates(site, leaf, np.arange(site.point.values[leaf].size))
    slopes, rows = Slopes.unknown(len(lines)), np.arange(len(lines))
    is_many = len(lines) > MANY_COORDINATES and site.program.precision.reference[leaf] == FLOAT64
    passes = [(False, USUAL_RUNGS)] * is_many + [(False, slice(None)), (True, slice(None))]
    for full, rungs in passes:
        slopes[rows] = differences.by_ladder(site, lines[rows], full=full, rungs=rungs)
        sizes = np.nan_to_num(np.abs(slopes.value))
        # A slope that happens to be near zero cannot be had to many digits of its own.
        sizes = np.maximum(sizes, np.median(sizes)) if rungs == USUAL_RUNGS else sizes
        rows = rows[~(slopes.error <= WANTED_ERROR * sizes)[rows]]
    return slopes.value, np.where(np.isnan(slopes.error), np.inf, slopes.error)


def _programs_of(f: Callable[..., Any], options: Options) -> dict[str, Any] | None:
    with contextlib.suppress(TypeError):  # Not every callable can be hashed and weakly held.
        key = options.widen, options.device, options.max_memory
        programs: dict[str, Any] = _compiled.setdefault(f, {}).setdefault(key, {})
        if len(programs) >= SHAPES_KEPT:
            programs.clear()
        return programs
    return None
