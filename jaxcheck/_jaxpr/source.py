"""Where in the source an equation comes from."""

import dataclasses
import functools
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Equation, Value

_JAX = os.path.dirname(jax.__file__) + os.sep
_MACHINERY = re.compile(
    r"(traceback_util|pjit|profiler|custom_derivatives|array_methods|ufunc_api|core|partial_eval|source_info_util|api|linear_util|api_util|util|loops|conditionals|ad_checkpoint|common|batching)\.py$"
)
_LIBRARY = re.compile(r"[/\\](nn|scipy|numpy|ops|random|linalg|solves)\b")
_JAXCHECK = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Its frames stand between the user's code and a rule, so a stack goes on past them.
_INTERCEPT = os.path.join(os.path.dirname(__file__), "intercept.py")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@dataclasses.dataclass(frozen=True)
class Place:
    """A line of source, and the function that holds it."""

    function: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{_short_name(self.file)}:{self.line}" if self.file else "an unknown line"

    @property
    def package(self) -> str:
        """The installed package that holds the line; empty for the user's own code."""
        return _package(self.file or "")

    @property
    def is_users(self) -> bool:
        return bool(self.file) and not self.package


# The place of every `stop_gradient` that `anchored` makes. Differences always freeze these.
ANCHOR = Place("anchored")


def anchored(value: Value) -> Value:
    """The value as it is at the point itself, however the point is moved."""
    return jax.lax.stop_gradient(value)


def as_library_call(
    name: str, body: Callable[[Sequence[Value]], Sequence[Value]], inputs: Sequence[Value]
) -> list[Value]:
    """Call `body` under a `jit` that `entry` takes for the library function of that name."""

    def call(*args: Value) -> Sequence[Value]:
        return body(args)

    call.__name__ = name
    return list(jax.jit(call)(*inputs))


def _short_name(file: str) -> str:
    """A file's name, or for a notebook's cell the `In[3]` that its tracebacks show."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)(file)
    return str(cell[1]) if cell else os.path.basename(file)


@functools.cache
def _package(file: str) -> str:
    if file.startswith(_JAX):
        return "jax"
    if file.startswith(_JAXCHECK):
        return "jaxcheck"
    if found := re.search(r"(?:site|dist)-packages[/\\](\w+)", file):
        return found[1]
    return "python" if file.startswith(_STANDARD_LIBRARY) else ""


def stack(eqn: Equation) -> list[Place]:
    """The frames between the equation and jaxcheck's call of the function, innermost first."""
    traceback = eqn.source_info.traceback
    frames: list[Place] = []
    for frame in traceback.frames if traceback else ():
        if frame.file_name == _INTERCEPT:
            continue
        if frame.file_name.startswith(_JAXCHECK):
            return [ANCHOR] if frame.function_name == anchored.__name__ else frames
        name = frame.function_name.rpartition("<locals>.")[2]
        frames.append(Place(name, frame.file_name, frame.line_num))
    return frames


def place(eqn: Equation) -> Place:
    """The line that asked for the operation: the innermost outside JAX's own machinery."""
    machinery = ("jax", "python")
    return next((frame for frame in stack(eqn) if frame.package not in machinery), Place(""))


def user_place(eqn: Equation) -> Place:
    """The innermost line of the user's own code, or failing that, of a library's."""
    return next((frame for frame in stack(eqn) if not frame.package), place(eqn))


def is_from_jax_library(eqn: Equation) -> bool:
    """Whether a function of JAX's own, such as `logsumexp` or `solve`, issued the operation."""
    for frame in stack(eqn):
        if frame.package not in ("jax", "python"):
            break
        if _LIBRARY.search((frame.file or "")[len(_JAX) - 1 :]):
            return True
    return False


def entry(nesting: Sequence[Equation]) -> tuple[Place, str]:
    """The user's line that leads to an operation, and the library function that it calls.

    Args:
        nesting: The calls that enclose the operation, outermost first, and then the operation.
            A library's jitted function is traced once, so only its caller knows the true line.
    """
    (name, last), outermost = _library_call(nesting), ""
    for frame in stack(last):
        if not frame.package:
            break
        if re.fullmatch(r"[a-z]\w*", frame.function) and not _MACHINERY.search(frame.file or ""):
            outermost = frame.function
    return _caller(nesting[: nesting.index(last) + 1], nesting[-1]), outermost or name


def callee(nesting: Sequence[Equation]) -> str:
    """The library function, public or not, through which the user's code issued an operation."""
    name, last = _library_call(nesting)
    inside = itertools.takewhile(lambda frame: frame.package, stack(last))
    frames = [x for x in inside if x.package != "python" and not _MACHINERY.search(x.file or "")]
    return frames[-1].function if frames else name


def position(nesting: Sequence[Equation]) -> Any:
    """Equal for every use of the expression in the user's code that leads to an operation."""
    return next(iter(call_key(nesting)), None)


def call_key(nesting: Sequence[Equation]) -> tuple[Any, ...]:
    """The same, but equal only where the user's calls that lead to it are the same too."""
    frames = trace_key(_library_call(nesting)[1])
    return tuple(x for x in frames if not _package(x[0].co_filename))


def _library_call(nesting: Sequence[Equation]) -> tuple[str, Equation]:
    """The outermost jitted function of a library around an operation, or else the operation."""
    name, last = "", nesting[-1]
    for eqn in reversed(nesting[:-1]):
        if eqn.primitive.name == "shard_map" and user_place(last).is_users:
            break  # The jit around it may be that of pmap, which runs the user's own function.
        if eqn.primitive.name != "jit" or eqn.params["name"].startswith("jaxcheck"):
            continue
        written = origin(structure.opened(eqn.params["jaxpr"]))
        if written.package in ("", "jaxcheck") and written.file != __file__:
            break
        name, last = eqn.params["name"].lstrip("_"), eqn
    return name, last


def trace_key(eqn: Equation) -> tuple[Any, ...]:
    """The code and the instruction of each frame up to jaxcheck's call, innermost first."""
    traceback = eqn.source_info.traceback
    pairs = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    frames = (pair for pair in pairs if pair[0].co_filename != _INTERCEPT)
    return tuple(itertools.takewhile(lambda x: not x[0].co_filename.startswith(_JAXCHECK), frames))


def _caller(nesting: Sequence[Equation], operation: Equation) -> Place:
    """JAX cuts the stack short in a trace that it keeps, so an enclosing call may know more."""
    places = [found for found in map(user_place, reversed(nesting)) if found.file]
    if operation.primitive.name in structure.KERNELS:
        places.append(origin(structure.bodies(operation)[0]))
    if callback := getattr(operation.params.get("callback"), "callback_func", None):
        places.append(defined(callback))
    return next((found for found in places if found.is_users), [*places, Place("")][0])


def origin_key(eqn: Equation) -> Any:
    """Equal for an operation and for the equations of its derivative."""
    traceback = eqn.source_info.traceback
    if not traceback:
        return None
    # From JAX 0.12.2, an equation in a bwd rule has its own frames and then those of the call.
    codes, offsets = traceback.raw_frames()
    start = max((n for n, code in enumerate(codes) if code is codes[0]), default=0)
    return tuple(zip(codes[start:], offsets[start:], strict=True))


def is_in_scipy(place: Place) -> bool:
    return place.package == "jax" and "scipy" in (place.file or "")[len(_JAX) :]


def is_in_special(place: Place) -> bool:
    return is_in_scipy(place) and os.path.basename(place.file or "") == "special.py"


def kernel(eqn: Equation) -> Place:
    """The function that a Pallas kernel runs."""
    place = origin(structure.bodies(eqn)[0])
    is_wrapped = place.package in ("jax", "jaxcheck")
    return (_written_in(eqn) if is_wrapped else None) or place


def _written_in(kernel: Equation) -> Place | None:
    places = map(user_place, structure.walk(structure.bodies(kernel)[0]))
    return next((found for found in places if found.is_users), None)


def defined(function: Any) -> Place:
    """Where a Python function was defined."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return Place(code.co_name, code.co_filename, code.co_firstlineno) if code else Place("")


def origin(holder: Any) -> Place:
    """Where the function was defined that a jaxpr, or a wrapped rule, was made from."""
    text = getattr(getattr(holder, "debug_info", None), "func_src_info", None) or "<unknown>"
    if found := re.fullmatch(r"(.*?) at (.*):(\d+)", text):
        return Place(found[1], found[2], int(found[3]))
    return Place(text)
