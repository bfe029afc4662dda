"""The entry point `numerical_grad`: differences alone."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from jaxcheck._evaluate import progress
from jaxcheck._evaluate.derivative import Absent
from jaxcheck._evaluate.program import Program
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import ONE_DERIVATIVE, OptionKeywords, Options, parse_options
from jaxcheck._jaxpr.precision import FLOAT64
from jaxcheck._numerics.arrays import Floats, unbounded
from jaxcheck._report import Estimate
from jaxcheck._verify import plan
from jaxcheck._verify.measure import cotangents, differences
from jaxcheck._verify.measure.directions import coordinates
from jaxcheck._verify.problem import Problem

# A coordinate is measured again over more steps if its relative error bar is above this.
WANTED_ERROR = 1e-9
# Where there are many coordinates, most need only this part of a sequence:
# steps from 9% to 0.2% of their size.
MANY_COORDINATES, USUAL_PART = 32, slice(6, 13)
SHAPES_KEPT = 16
_UNUSED = (*ONE_DERIVATIVE, "method", "rtol", "atol", "native_rtol", "stop_gradient", "surrogates")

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
    parsed = parse_options({"cotangent": "ones"} | dict(options), "numerical_grad", _UNUSED)
    with environment(parsed):
        session = Session(f, parsed, Absent(), shared=_programs_of(f, parsed))
        return estimate(session, session.arguments(args), parsed)


def estimate(session: Session, arguments: Arguments, options: Options) -> Estimate:
    options = dataclasses.replace(options, method="coordinates")

    def measure(program: Program) -> list[tuple[Floats, Floats]]:
        problem = cotangents.problem_for(program, arguments.point(), options)
        counts = [plan.SEQUENCE_EVALUATIONS * leaf.coordinates for leaf in program.leaves]
        progress.expect(sum(counts))
        problem = dataclasses.replace(problem, evaluations=counts)
        return [_measure(problem, leaf) for leaf in range(len(program.leaves))]

    values: list[Any] = [None] * len(arguments.tree.items)
    errors = values.copy()
    positions, leaves, measured = (
        arguments.checked,
        arguments.leaves,
        session.use(arguments, measure),
    )
    for position, leaf, (value, error) in zip(positions, leaves, measured, strict=True):
        values[position] = leaf.unflatten_gradient(value)
        errors[position] = np.asarray(error.reshape(*leaf.shape, -1).sum(-1))
    return Estimate(*(tuple(arguments.tree.rebuild(items)[:-1]) for items in (values, errors)))


def _measure(problem: Problem, leaf: int) -> tuple[Floats, Floats]:
    directions = coordinates(problem, leaf)[0]
    (value, error), rows = np.zeros((2, len(directions))), np.arange(len(directions))
    is_many = len(rows) > MANY_COORDINATES and problem.program.paths[leaf].reference == FLOAT64
    for full, part in [(False, USUAL_PART)] * is_many + [(False, slice(None)), (True, slice(None))]:
        slopes = differences.by_sequence(problem, directions[rows], full=full, fine=True, part=part)
        value[rows], error[rows] = slopes.value, slopes.error + slopes.kink
        sizes = np.nan_to_num(np.abs(value))
        # A slope that happens to be near zero cannot be had to many digits of its own.
        sizes = np.maximum(sizes, np.median(sizes)) if part == USUAL_PART else sizes
        if not (rows := rows[~(error <= WANTED_ERROR * sizes)[rows]]).size:
            break
    return value, unbounded(error)


def _programs_of(f: Callable[..., Any], options: Options) -> dict[Any, Any] | None:
    with contextlib.suppress(TypeError):  # Not every callable can be hashed and weakly held.
        key = options.widen, options.device, options.max_memory
        programs: dict[Any, Any] = _compiled.setdefault(f, {}).setdefault(key, {})
        if len(programs) >= SHAPES_KEPT:
            programs.clear()
        return programs
    return None
