"""Ending the process after Ctrl-C, although XLA's compiler and its programs cannot be stopped."""

import atexit
import contextlib
import gc
import io
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

INTERRUPTED = 130
# Python raises KeyboardInterrupt long before this, unless a call into XLA holds it up.
GRACE_SECONDS = 2.0


def leave_at_exit(is_running: Callable[[], bool]) -> None:
    """At exit, do not wait for an interrupted program. Exit handlers still run first."""

    class Last:
        def __del__(self) -> None:
            if is_running():
                _leave()

    # Python drops the arguments of its exit handlers once it has called them all.
    atexit.register(id, Last())


@contextlib.contextmanager
def leaving_if_stuck(farewell: Callable[[], None]) -> Iterator[None]:
    """End the process if Ctrl-C does not end this block. For a process that is all ours."""
    (reader, writer), has_ended = socket.socketpair(), threading.Event()

    def stand_by() -> None:
        with reader:
            while numbers := reader.recv(16):
                if signal.SIGINT in numbers and not has_ended.wait(GRACE_SECONDS):
                    farewell()
                    _leave()

    writer.setblocking(False)
    previous = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=stand_by, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        signal.set_wakeup_fd(previous)
        writer.close()


def _leave() -> None:
    """Write out what the user's open files still hold, as an ordinary exit would."""
    for stream in gc.get_objects():
        if issubclass(type(stream), io.IOBase):
            with contextlib.suppress(Exception):
                stream.flush()
    os._exit(INTERRUPTED)
