"""What a test runner may set and learn. Nothing here imports JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclasses.dataclass
class Harness:
    """The default seed, and a function that is told of every report and sweep."""

    seed: int = 0
    listener: Callable[[Any], None] | None = None


current = Harness()


class Recheck(NamedTuple):
    """What became of one call of `jax.test_util.check_grads` that was sent to jaxcheck.

    Attributes:
        outcome: It passed; it failed, and the original passes or fails too; or only the original
            could check it.
        tolerances: Those that the call gave, in words.
        reason: Why it failed or was skipped.
    """

    outcome: Literal["confirmed", "hidden", "known", "skipped"]
    tolerances: str
    reason: str


class RuleRow(NamedTuple):
    """What became of one custom rule under `--jaxcheck-rules`.

    Attributes:
        calls: How often Python called it, and `checked`, how many sets of inputs were checked.
        details: The report, if its verdict is not ok.
    """

    name: str
    place: str
    calls: int
    checked: int
    verdict: str
    details: str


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
