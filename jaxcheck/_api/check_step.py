"""The entry point `check_step`."""

from collections.abc import Callable
from typing import Any, Unpack

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.devices import Precision
from jaxcheck._evaluate.session import environment
from jaxcheck._harness import entry_point
from jaxcheck._inputs.options import ONE_DERIVATIVE, OptionKeywords, parse_options
from jaxcheck._report import Report
from jaxcheck._step.check import checked


@entry_point
def check_step(
    step: Callable[..., Any],
    /,
    *args: Any,
    loss: Callable[..., Any] | str | int | None = None,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Check the gradient that enters optax in `step(*args)` against differences of the loss.

    The step needs no edit. It is traced and not run, so nothing is donated, changed or logged.

    Args:
        step: A function that takes a gradient, hands it to optax and updates the parameters.
        *args: Its arguments, which include the parameters.
        loss: The name or position of an output, or a function of the step's own arguments. By
            default, the scalar output that the gradient belongs to.
        **options: The fields of `Options`, except those that choose a derivative, a cotangent or
            constraints. `wrt` chooses among the parameters.

    Returns:
        A `Report` with a leaf for each parameter.

    Raises:
        UsageError: If the step has no optax transformation or no loss, or cannot be traced.

    Example:
        >>> import jax, jax.numpy as jnp, jaxcheck, optax
        >>> optimiser = optax.adam(1e-3)
        >>> def step(w, state, x):
        ...     loss, gradient = jax.value_and_grad(lambda w: jnp.tanh(x @ w).mean())(w)
        ...     updates, state = optimiser.update(gradient, state)
        ...     return optax.apply_updates(w, updates), state, loss
        >>> w = jnp.array([0.5, -1.0])
        >>> print(jaxcheck.check_step(step, w, optimiser.init(w), jnp.eye(2)).verdict)
        pass
    """
    unused = *ONE_DERIVATIVE, "cotangent", "has_aux", "constraints"
    parsed = parse_options(options, "check_step", without=unused)
    if not callable(step):
        raise UsageError(f"step must be a function, not {type(step).__name__}.")
    if isinstance(loss, bool) or not (callable(loss) or isinstance(loss, str | int | None)):
        raise UsageError(
            "loss must be the name or position of an output, or a function of the step's "
            f"arguments, not {type(loss).__name__}."
        )
    with environment(parsed, args, Precision.OF_DEVICE):
        return checked(step, args, loss, parsed)
