"""The progress bar of the check that is running in this thread."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

DELAY_SECONDS = 2
_UNIT = " evaluations"

_bar: contextvars.ContextVar[Any] = contextvars.ContextVar("jaxcheck_progress", default=None)


@contextlib.contextmanager
def showing(wanted: bool | None) -> Iterator[None]:
    """Show a bar: always, never, or (for None) when someone is watching a long check."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    is_watched = is_terminal or "ipykernel" in sys.modules
    if not (is_watched if wanted is None else wanted):
        yield
        return
    delay = 0 if wanted else DELAY_SECONDS
    with tqdm(desc="jaxcheck", total=0, unit=_UNIT, delay=delay, leave=False) as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


def expect(evaluations: int) -> None:
    if (bar := _bar.get()) is not None:
        bar.total = bar.n + evaluations


def advance(evaluations: int) -> None:
    if (bar := _bar.get()) is not None:
        bar.total = max(bar.total, bar.n + evaluations)  # Suspects add work that was not planned.
        bar.update(evaluations)


@contextlib.contextmanager
def counting(total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Count something else for a while, and ignore evaluations."""
    if (bar := _bar.get()) is None or not total:
        yield lambda count: None
        return
    bar.unit, bar.n, bar.last_print_n, bar.total = f" {unit}", 0, 0, total
    token = _bar.set(None)
    try:
        yield bar.update
    finally:
        _bar.reset(token)
        bar.unit, bar.n, bar.last_print_n, bar.total = _UNIT, 0, 0, 0
