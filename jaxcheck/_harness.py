"""What a test runner may set and learn. Nothing here imports JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclasses.dataclass
class Harness:
    """The default seed, and a function that is told of every report and sweep."""

    seed: int = 0
    listener: Callable[[Any], None] | None = None


current = Harness()


def entry_point(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Tell the listener of a check's results, and keep our frames out of a bad call's traceback."""
    from jaxcheck._errors import UsageError

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        __tracebackhide__ = True
        try:
            result = function(*args, **kwargs)
        except UsageError as error:
            raise error.with_traceback(None) from error.__cause__
        if listener := current.listener:
            for report in result.values() if isinstance(result, dict) else [result]:
                listener(report)
        return result

    return run
