"""Sending a test suite's calls of `jax.test_util.check_grads` to jaxcheck."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax.test_util

from jaxcheck._api.check_grads import check_grads
from jaxcheck._errors import GradientError, one_line
from jaxcheck._harness import Recheck


@contextlib.contextmanager
def replacing(record: Callable[[Recheck], None]) -> Iterator[None]:
    """Replace the function's body, which reaches every name under which it has been imported."""
    function: Any = jax.test_util.check_grads
    code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, argdefs=defaults)
    original.__kwdefaults__ = keywords

    def replacement(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        _recheck(original, inspect.signature(original).bind(*args, **kwargs).arguments, record)

    function.__code__, function.__defaults__ = _body.__code__, None
    function.__kwdefaults__ = {"_replacement": replacement}
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = code, defaults, keywords


def _body(*args: Any, _replacement: Callable[..., None], **kwargs: Any) -> None:
    """It will run with the globals of JAX's module, so it may use none."""
    __tracebackhide__ = True
    _replacement(*args, **kwargs)


def _recheck(
    original: Callable[..., None], call: dict[str, Any], record: Callable[[Recheck], None]
) -> None:
    __tracebackhide__ = True
    call["args"] = tuple(call["args"])  # An iterator would serve only once.
    dropped = {name: call[name] for name in ("atol", "rtol", "eps") if name in call}
    given = ", ".join(f"{name}={value!r}" for name, value in dropped.items() if value is not None)
    tolerances = given or "its default tolerances"
    try:
        check_grads(**{name: value for name, value in call.items() if name not in dropped})
    except GradientError as error:
        was_hidden = _passes(original, call)
        leaf = next((x for x in error.report.leaves if x.verdict == error.report.verdict), None)
        finding = f"{leaf.name} is {leaf.verdict}. {leaf.explanation}" if leaf else ""
        record(Recheck("hidden" if was_hidden else "known", tolerances, finding))
        raise
    except Exception as error:
        obstacle = one_line(error)
    else:
        record(Recheck("confirmed", tolerances, ""))
        return
    # The suite may expect JAX's own error, and what only we cannot check is no fault of its own.
    original(**call)
    record(Recheck("skipped", tolerances, obstacle))


def _passes(original: Callable[..., None], call: dict[str, Any]) -> bool:
    try:
        original(**call)
    except Exception:
        return False
    return True
