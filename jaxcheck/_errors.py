"""The two exceptions."""

from typing import Any

from jaxcheck._report import Report


class UsageError(ValueError):
    """jaxcheck was called wrongly. The message names the cause and the remedy."""


class GradientError(AssertionError):
    """A gradient failed its check. `report` holds the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)
