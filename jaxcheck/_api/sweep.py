"""The entry point `sweep`."""

from collections.abc import Callable
from typing import Any, Unpack

from jaxcheck._engine.orders import prepare
from jaxcheck._engine.sweep import Sweeper, with_worst
from jaxcheck._evaluate.devices import Precision
from jaxcheck._evaluate.session import environment
from jaxcheck._harness import entry_point
from jaxcheck._inputs import trees
from jaxcheck._inputs.batch import Batch
from jaxcheck._inputs.options import OptionKeywords, parse_options
from jaxcheck._sweep_report import Sweep


@entry_point
def sweep(
    f: Callable[..., Any], /, *args: Any, in_axes: Any = 0, **options: Unpack[OptionKeywords]
) -> Sweep:
    """Check the gradient of `f` at a batch of points, compiled once and vmapped.

    Args:
        f: A function of one point.
        *args: Its arguments, with an extra axis over the points.
        in_axes: Where that axis is, as in `jax.vmap`. None marks what all points share.
        **options: The fields of `Options`, less `points`.

    Returns:
        A `Sweep`, which is true if the gradient can be trusted at every point.

    Example:
        >>> import jax.numpy as jnp, jaxcheck
        >>> result = jaxcheck.sweep(jnp.sqrt, jnp.array([4.0, 1.0, 0.0, 0.25]))
        >>> print(*result.verdicts, result.pass_rate)
        pass pass nonfinite pass 0.75
    """
    parsed = parse_options(options, "sweep", without=("points",))
    with environment(parsed, precision=Precision.OF_DEVICE):
        batch = Batch(args, in_axes, trees.argument_names(f, len(args)))
        compositions, first = prepare(f, batch.first(), parsed, batch.count)
        sweeper, calls = Sweeper(f, compositions, parsed), batch.calls(first)
        return with_worst(sweeper.result(calls, sweeper.outcomes(calls)))
