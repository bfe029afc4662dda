"""From `file.py:name` or `module:name` to a function and its arguments."""

import contextlib
import dataclasses
import difflib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import textwrap
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxcheck._errors import UsageError

# JAX's messages run to pages. The cause comes first, and --traceback has the rest.
LONGEST_MESSAGE = 240

_JAXCHECK = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@dataclasses.dataclass(frozen=True)
class Target:
    """`source:name`. The source is a module, unless `file` is its absolute path."""

    source: str
    name: str
    file: Path | None


def looks_like_one(text: str) -> bool:
    # Split at the last colon, since a Windows path has its own, and `C:model.py` names nothing.
    source, _, name = text.rpartition(":")
    return bool(source) and _is_dotted(name) and not name.endswith((".py", ".json"))


def parse(text: str) -> Target:
    if not looks_like_one(text):
        raise UsageError(
            f"'{text}' names no function. Write path/to/file.py:name or package.module:name, "
            "where name() returns (f, args)."
        )
    source, _, name = text.rpartition(":")
    source = source.removesuffix(":")  # pytest's users write two colons.
    # A name with no dot is a module, even if a script of that name stands beside it.
    is_file = source.endswith(".py") or ("." in source and os.path.isfile(source))
    if _is_dotted(source) and not is_file:
        return Target(source, name, None)
    file = Path(os.path.abspath(os.path.expanduser(source)))
    if file.is_dir():
        raise UsageError(f"{source} is a directory. Name a Python file in it.")
    if not file.exists():
        raise UsageError(f"There is no file {source}.")
    return Target(source, name, file)


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


@contextlib.contextmanager
def loaded(target: Target) -> Iterator[tuple[Callable[..., Any], Sequence[Any]]]:
    """`f` and its arguments. The import path lasts for the block, since `f` may import too."""
    path, argv = sys.path[:], sys.argv
    sys.argv = [target.source]  # A script that parses its arguments must not see ours.
    sys.path.insert(0, os.getcwd())
    try:
        with blaming(f"Importing {target.source}"):
            module = _run_file(target.file) if target.file else _import(target.source)
        yield _call(_find(module, target), target.name)
    finally:
        sys.path[:], sys.argv = path, argv


def _import(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One of its own imports is missing.
            raise
        raise UsageError(
            f"There is no module {name} in this directory or on Python's path. "
            "For a file, write its path with the .py."
        ) from error


def _run_file(file: Path) -> types.ModuleType:
    if name := _name_in_package(file):
        sys.path.append(str(file.parent))  # Last, lest the package's `types.py` hide Python's.
        return importlib.import_module(name)
    sys.path.insert(0, str(file.resolve().parent))
    name = file.stem
    if name in sys.modules or name in sys.stdlib_module_names or not name.isidentifier():
        name = "__jaxcheck_target__"
    module = types.ModuleType(name)
    module.__file__ = str(file)
    sys.modules[name] = module  # Dataclasses and pickle look for it there.
    # From bytes, so that Python deals with the encoding; and like a script, with no cached code.
    exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    return module


def _name_in_package(file: Path) -> str | None:
    """Make the package that holds the file importable, since relative imports need it."""
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    if root == file.parent or file.suffix != ".py" or "." in file.stem:
        return None
    parts = file.with_suffix("").relative_to(root).parts
    sys.path.insert(0, str(root))
    spec = importlib.util.find_spec(parts[0])
    if not (spec and spec.origin and Path(spec.origin).parent == root / parts[0]):
        return None  # Another package of that name is already imported.
    return ".".join(parts).removesuffix(".__init__")


def _find(module: types.ModuleType, target: Target) -> Any:
    found: Any = module
    for part in target.name.split("."):
        with blaming(f"Looking up {target.name}"):
            if not hasattr(found, part):
                near = difflib.get_close_matches(part, dir(found), n=1)
                hint = f" Did you mean {near[0]!r}?" if near else ""
                raise UsageError(f"{target.source} has no {target.name!r}.{hint}")
            found = getattr(found, part)
    return found


def _call(function: Any, name: str) -> tuple[Callable[..., Any], Sequence[Any]]:
    remedy = "Name a function that takes no arguments and returns (f, args)."
    if not callable(function):
        raise UsageError(f"{name} is {_kind(function)}, not a function. {remedy}")
    try:
        # A decorator may supply the arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind()
    except TypeError as error:
        raise UsageError(f"{name}() is {error}. {remedy}") from None
    except ValueError:  # Some builtins have no signature.
        pass
    with blaming(f"{name}()"):
        result = function()
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise UsageError(f"{name}() must return (f, args), not {_kind(result)}.")
    f, args = result
    if not callable(f):
        raise UsageError(f"{name}() must return (f, args), but f is {_kind(f)}, not a function.")
    # A named tuple is more likely one argument than several.
    if type(args) not in (tuple, list):
        raise UsageError(
            f"{name}() must return (f, args), but args is {_kind(args)}, not a plain tuple. "
            "For one argument, return f, (x,)."
        )
    return f, args


def _kind(value: Any) -> str:
    if type(value) in (tuple, list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"of type {type(value).__name__}"


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turn whatever the user's code raises into one line. Even `sys.exit(0)` is not a pass."""
    try:
        yield
    except (KeyboardInterrupt, UsageError):
        raise
    except BaseException as error:
        verb = "called" if isinstance(error, SystemExit) else "raised"
        raise UsageError(f"{subject} {verb} {describe(error)}") from error


def describe(error: BaseException) -> str:
    """The error's type, the user's line and the message."""
    kind, message, place = type(error).__name__, str(error), _place(error)
    if isinstance(error, SystemExit):
        kind, message = f"sys.exit({'' if error.code is None else repr(error.code)})", ""
    elif isinstance(error, SyntaxError) and error.filename and error.lineno:
        message, place = error.msg, f"{_short(error.filename)}:{error.lineno}"
    message = " ".join(message.split())
    message = "".join(textwrap.wrap(message, LONGEST_MESSAGE, max_lines=1, placeholder=" ..."))
    return kind + (f" at {place}" if place else "") + (f": {message}" if message else "")


def _place(error: BaseException) -> str:
    """The innermost line of the user's own code, or if that is installed, its outermost."""
    frames = [
        (frame.f_code.co_filename, line, frame.f_globals.get("__name__", ""))
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    own, installed = [], []
    for file, line, module in frames:
        if file.startswith(("<", _JAXCHECK)) or module.partition(".")[0] in ("jax", "jaxlib"):
            continue
        if {"site-packages", "dist-packages"} & set(Path(file).parts):
            installed.append(f"{_short(file)}:{line}")
        elif not file.startswith(_STANDARD_LIBRARY):
            own.append(f"{_short(file)}:{line}")
    return next(iter(own[::-1] + installed), "")


def _short(file: str) -> str:
    try:
        return str(Path(file).relative_to(Path.cwd()))
    except (OSError, ValueError):
        return file
