"""What becomes of an exception inside one of the user's callbacks."""

import contextlib
import logging
from collections.abc import Iterator

from jaxcheck._jaxpr import compat


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C through, which XLA turns into an error like any other."""
    try:
        yield
    except Exception as error:
        if compat.is_interrupt(error):
            raise KeyboardInterrupt from None
        raise


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """JAX logs a traceback as well as raising, and long steps provoke many that are expected."""

    def is_kept(record: logging.LogRecord) -> bool:
        return not record.exc_info

    loggers = list(map(logging.getLogger, compat.CALLBACK_LOGGERS))
    for logger in loggers:
        logger.addFilter(is_kept)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_kept)
