"""The entry point `hunt`."""

from collections.abc import Callable
from typing import Any, Unpack

from jaxcheck._evaluate.session import environment
from jaxcheck._harness import entry_point
from jaxcheck._hunt.search import Hunter
from jaxcheck._inputs.options import OptionKeywords, parse_options
from jaxcheck._sweep_report import Sweep


@entry_point
def hunt(f: Callable[..., Any], /, *args: Any, **options: Unpack[OptionKeywords]) -> Sweep:
    """Look for a point at which the gradient of `f` fails, and make it as plain as possible.

    It tries zeros, ones, ties, repeated eigenvalues, extreme magnitudes and random draws in the
    checked leaves, and skips the points at which `f` itself is not finite.

    Args:
        f: The function.
        *args: One ordinary call of it.
        **options: The fields of `Options`. `points` is the budget: by default 512, or fewer for a
            large model.

    Returns:
        A `Sweep` of the points judged. If it is false, `worst_args` fails, and printing the sweep
        gives code that repeats the failure.

    Example:
        >>> import jax.numpy as jnp, jaxcheck
        >>> found = jaxcheck.hunt(lambda x: jnp.linalg.norm(x) ** 2, jnp.array([0.3, -1.2]))
        >>> print(found.worst.verdict, *found.worst_args)
        nonfinite [0. 0.]
    """
    parsed = parse_options(options)
    with environment(parsed):
        hunter = Hunter(f, args, parsed)
        return hunter.run(parsed.points if "points" in options else hunter.affordable_points())
