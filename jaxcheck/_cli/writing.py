"""Where the command's results go: the terminal, a pipe or files."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcheck._errors import UsageError
from jaxcheck._report import Verdict

STDOUT = "-"

_RED, _GREEN, _YELLOW = 31, 32, 33


class Destination:
    """A path that is tried at once, before a long check, and written only after it."""

    def __init__(self, flag: str, text: str) -> None:
        self.flag, self._text = flag, text
        # Absolute, since the user's code may change directory.
        self.path = Path(os.path.abspath(os.path.expanduser(text)))
        self.is_stdout = text == STDOUT or _is_descriptor(self.path, 1)
        if not self.is_stdout:
            with self._explaining():
                self._require_writable()

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe or a device, which must be written into and not replaced."""
        return self.path.exists() and not self.path.is_file()

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"Cannot write {self.flag} to '{self._text}': {reason}.")

    def _require_writable(self) -> None:
        real = Path(os.path.realpath(self.path))
        if real.is_dir() or self._text.endswith(("/", os.sep)):
            raise self.refusal("name a file, not a directory")
        if ".py" in (real.suffix.lower(), self.path.suffix.lower()):
            raise self.refusal("that is the name of a Python source file")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise self.refusal("it is read-only")
        if not self.is_stream:
            if not real.parent.is_dir():
                raise self.refusal(f"there is no directory {real.parent}")
            tempfile.TemporaryFile(dir=real.parent).close()

    def write(self, content: str) -> None:
        with self._explaining():
            if self.is_stdout:
                _print(content)
            elif self.is_stream:
                with contextlib.suppress(BrokenPipeError):
                    self.path.write_text(content, encoding="utf-8")
            else:
                _replace(Path(os.path.realpath(self.path)), content)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.refusal(error.strerror or str(error)) from error


def require_distinct(outputs: Sequence[Destination], source: Path | None) -> None:
    for output in outputs:
        if source and not output.is_stdout and _is_same(output.path, source):
            raise output.refusal("that is the file to be checked")
    if len(outputs) == 2:
        first, second = outputs
        if first.is_stdout and second.is_stdout:
            raise second.refusal(f"{first.flag} goes to stdout too")
        if _is_same(first.path, second.path) and not first.is_stream:
            raise second.refusal(f"{first.flag} goes there too")


def _is_same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def _is_descriptor(path: Path, descriptor: int) -> bool:
    """Whether the path is another name for an open file, as `/dev/stdout` is."""
    try:
        is_null = str(path) == os.devnull
        return not is_null and os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def _replace(path: Path, content: str) -> None:
    """All or nothing, so that a full disk or Ctrl-C leaves the old file whole."""
    # Not from tempfile, whose files only their owner may read.
    draft = path.with_name(f".jaxcheck-{uuid.uuid4().hex}")
    try:
        draft.write_text(content, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def show(text: str, verdict: Verdict) -> None:
    """Print a report, which begins with its verdict."""
    if _wants_colour():
        colour = _GREEN if verdict.ok else _YELLOW if verdict == Verdict.INCONCLUSIVE else _RED
        text = text.replace(verdict, f"\x1b[1;{colour}m{verdict}\x1b[0m", 1)
    try:
        _print(text + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write to stdout: {error.strerror or error}.") from error


def _wants_colour() -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    # The old Windows console prints escape codes as they are.
    is_able = os.name != "nt" or bool({"WT_SESSION", "TERM_PROGRAM"} & set(os.environ))
    return is_able and sys.stdout is not None and sys.stdout.isatty()


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not "±".encode(encoding, "ignore"):
        text = text.replace("±", "+/-")
    # A reader such as `head` may leave early, and that does not change the verdict.
    with contextlib.suppress(BrokenPipeError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def settle() -> None:
    """Drop output that cannot be written, or Python fails on it at exit and changes the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), stream.fileno())
        except ValueError:  # The user's code closed it.
            pass


@contextlib.contextmanager
def stdout_reserved(until_exit: bool) -> Iterator[None]:
    """Send to stderr whatever is printed: by Python, by C libraries or by child processes.

    Args:
        until_exit: Whether to do the same for what is printed as the process ends.
    """
    _flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, 1)
        os.close(saved)
        if until_exit:  # Registered after the user's handlers, it runs before them.
            atexit.register(os.dup2, 2, 1)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        stream.flush()
