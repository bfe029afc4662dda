"""The entry point `hunt`."""

from collections.abc import Callable, Collection
from typing import Any, Unpack

from jaxcheck._engine.sweep import with_worst
from jaxcheck._evaluate.session import environment
from jaxcheck._harness import entry_point
from jaxcheck._hunt import campaign
from jaxcheck._inputs.options import OptionKeywords, parse_options
from jaxcheck._sweep_report import Sweep


@entry_point
def hunt(
    f: Callable[..., Any],
    /,
    *args: Any,
    vary: str | Collection[str] = "values",
    **options: Unpack[OptionKeywords],
) -> Sweep:
    """Look for a call at which the gradient of `f` fails, and make it as plain as possible.

    In the checked leaves it tries zeros, ones, ties, extreme magnitudes, random draws, and both
    sides of every comparison in `f` and its rules. It skips points at which `f` is not finite.

    Args:
        f: The function.
        *args: One ordinary call of it.
        vary: `"all"`, or any of `"values"`, `"integers"` (indices, counts, masks and missing
            data), `"shapes"` and `"transforms"` (such as `vmap` and `checkpoint`).
        **options: The fields of `Options`. `points` is the most that it tries in all.

    Returns:
        A `Sweep` of the points judged. If it is false, printing it gives code that repeats the
        failure. Its notes say what was held fixed, and `unreached` which branches no point took.

    Example:
        >>> import jax.numpy as jnp, jaxcheck
        >>> found = jaxcheck.hunt(lambda x: jnp.linalg.norm(x) ** 2, jnp.array([0.3, -1.2]))
        >>> print(found.worst.verdict, *found.worst_args)
        nonfinite [0. 0.]
    """
    parsed, varied = parse_options(options), campaign.parse_vary(vary)
    with environment(parsed):
        most = parsed.points if "points" in options else None
        return with_worst(campaign.run(f, args, parsed, varied, most))
