"""The entry point `check_leaks`."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.session import environment
from jaxcheck._harness import entry_point
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import OptionKeywords, Options, parse_options
from jaxcheck._jaxpr import structure
from jaxcheck._leaks.report import searched
from jaxcheck._leaks.subject import Subject
from jaxcheck._report import Report

_OPTIONS = "kwargs", "method", "seed", "progress"


@entry_point
def check_leaks(
    f: Callable[..., Any],
    x: Any,
    /,
    *rest: Any,
    allowed: Any,
    axis: int = 0,
    out_axis: int | None = None,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Check that position `i` of `f(x, *rest)` depends on position `j` of `x` only where allowed.

    Positions are given other values, so a leak shows even where it has no gradient.

    Args:
        f: A function that returns an array, or a pytree of arrays with the same positions.
        x: An array of floats, integers or booleans. Integers are replaced by others from `x`.
        *rest: Further arguments, held fixed.
        allowed: `"causal"` for `j <= i`, `"same"` for `j == i`, or booleans `allowed[i, j]`.
        axis: The axis of `x` along which the positions lie.
        out_axis: The same for the output. By default, `axis`.
        **options: `kwargs`, `seed` and `progress`, as in `Options`. For a long causal function,
            `method="coordinates"` tries every cut between past and future, and not a sample.

    Returns:
        A `Report` with one leaf. If its verdict is `leaks`, `leaves[0].worst[0].index` is `(i, j)`.

    Example:
        >>> import jax.numpy as jnp, jaxcheck
        >>> x = jnp.array([0.3, -1.2, 0.7])
        >>> print(jaxcheck.check_leaks(jnp.cumsum, x, allowed="causal").verdict)
        pass
        >>> print(jaxcheck.check_leaks(lambda x: x - x.mean(), x, allowed="causal").verdict)
        leaks
    """
    unused = [field.name for field in dataclasses.fields(Options) if field.name not in _OPTIONS]
    parsed = parse_options(options, "check_leaks", without=unused)
    if not trees.Item((), x).is_array or structure.is_key(x) or not np.size(x):
        raise UsageError(
            "x must be one array with some positions. Pass the parameters and the rest after it."
        )
    out_axis = axis if out_axis is None else out_axis
    for name, value in ("axis", axis), ("out_axis", out_axis):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise UsageError(f"{name} must be an integer, not {value!r}.")
    if not -x.ndim <= axis < x.ndim:
        raise UsageError(f"x has shape {x.shape}, and so no axis {axis}.")
    with environment(parsed, (x, *rest)):
        arguments = Arguments(f, (x, *rest), kwargs=parsed.kwargs, is_differentiated=False)
        return searched(Subject(f, arguments, axis, out_axis), arguments.names[0], allowed, parsed)
