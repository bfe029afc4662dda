"""Compiling a replay so that its failures can be told from the user's."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxcheck._errors import one_line
from jaxcheck._evaluate import callbacks
from jaxcheck._interrupt import leave_at_exit
from jaxcheck._jaxpr import compat, memory

WORTH_OPTIMISING_SECONDS = 0.01


class ReplayError(Exception):
    """A traced function could not be compiled or run, so it must be evaluated eagerly."""


class OutOfMemory(ReplayError):
    """The same, for want of memory, so that a smaller batch may succeed."""


class PointError(ReplayError):
    """A batch was traced but raised when it ran, perhaps for just one of its points."""


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a failure to trace, compile or run a replay recognisable as such."""

    def run(*args: Any) -> Any:
        results = None
        try:
            with callbacks.interruptible():
                results = function(*args)
                return jax.block_until_ready(results)
        except KeyboardInterrupt:
            pending = [x for x in jax.tree.leaves(results) if hasattr(x, "is_ready")]
            leave_at_exit(lambda: not all(x.is_ready() for x in pending))
            raise
        except memory.NoRoom:
            raise
        except Exception as error:
            kind = OutOfMemory if compat.is_out_of_memory(error) else ReplayError
            raise kind(one_line(error)) from error

    return run


def compile_guarded(
    function: Callable[..., Any],
    seconds: float,
    options: Mapping[str, Any] | None = None,
    around: Callable[[Any], Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Compile safely a function that is expected to run for `seconds` in all.

    Args:
        around: Wraps the jitted function.
    """
    usual = compat.safe_compiler_options() | options_for(seconds)
    jitted = jax.jit(function, compiler_options={**usual, **(options or {})})
    return guarded(around(jitted) if around else jitted)


def options_for(seconds: float) -> dict[str, Any]:
    is_brief = seconds < WORTH_OPTIMISING_SECONDS
    return compat.quick_compiler_options() if is_brief else {}
