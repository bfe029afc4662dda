"""The two exceptions, and how other errors are quoted."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxcheck._report import Report

LONGEST_LINE = 160


class UsageError(ValueError):
    """jaxcheck was called wrongly. The message names the cause and the remedy."""


class GradientError(AssertionError):
    """A gradient failed its check.

    Attributes:
        report: The details.
        inputs: From `catch_nan`, the positional arguments of the call that failed.
        kwargs: Its keyword arguments. Neither is kept when the error is pickled.
    """

    def __init__(
        self, report: Report, inputs: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(str(report))
        self.report, self.inputs, self.kwargs = report, tuple(inputs), dict(kwargs or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


def one_line(error: Exception) -> str:
    """An error's type and the start of its message, short enough for a note."""
    line, *rest = f"{type(error).__name__}: {error}".splitlines()
    if line.endswith("Traceback (most recent call last):"):  # From a callback, whose error follows.
        line = next((x for x in rest if x[:1].strip()), line)
    sentences, _, _ = line[:LONGEST_LINE].rpartition(". ")
    return line if len(line) <= LONGEST_LINE else sentences or line[:LONGEST_LINE]


def suggest(name: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, list(known), n=5, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
