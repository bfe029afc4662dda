"""Seeing each call of a function with a custom rule, before autodiff leaves no trace of it."""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import primitives

from jaxcheck._jaxpr import rewrite, source, structure
from jaxcheck._jaxpr.structure import Equation, Jaxpr, Nesting, Value

# Is given the function with its rule, a way to call it as usual, and the arguments.
Handler = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_CLASSES: tuple[Any, ...] = jax.custom_jvp, jax.custom_vjp
_handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("jaxcheck", default=None)
_lock, _originals = threading.Lock(), list[list[Any]]()


@contextlib.contextmanager
def handling(handler: Handler | None) -> Iterator[None]:
    """Send this thread's calls to the handler. Those of other threads go on as usual."""
    with _lock:
        if not _originals:
            _originals.append([cls.__call__ for cls in _CLASSES])
            for cls in _CLASSES:
                cls.__call__ = _intercepted(cls.__call__)
        else:
            _originals.append(_originals[0])
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
        with _lock:
            originals = _originals.pop()
            for cls, call in () if _originals else zip(_CLASSES, originals, strict=True):
                cls.__call__ = call


def _intercepted(call: Callable[..., Any]) -> Callable[..., Any]:
    def intercepted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (handler := _handler.get()) is None:
            return call(function, *args, **kwargs)
        return handler(function, functools.partial(call, function), args, kwargs)

    return intercepted


def _defined(function: Any) -> source.Place:
    """Where a function with a rule was written; or its rule, if only that is outside JAX."""
    rule = getattr(function, "bwd", None) or getattr(function, "jvp", None)
    places = [source.defined(inspect.unwrap(x)) for x in (function.fun, rule or function.fun)]
    known = [place for place in places if place.file] or places
    return next((place for place in known if place.package != "jax"), known[0])


def with_rules_kept(trace: Callable[[], Jaxpr]) -> Jaxpr:
    """A trace whose values come from the calls of their rules, even where it differentiates them.

    Its own gradients are not to be used.
    """
    # The metadata is a part of the key of every jitted function, so each is traced afresh.
    with handling(_keeping), set_xla_metadata(jaxcheck="rules"):
        jaxpr = trace()
    return rewrite.rewritten(jaxpr, _released)


def _keeping(
    function: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    result = call(*args, **kwargs)
    if function is _joined or _defined(function).package == "jax":
        return result
    held_args, held_kwargs = jax.tree.map(_held, (args, kwargs))
    kept = call(*held_args, **held_kwargs)
    return jax.tree.map(lambda x, y: _joined(x, y) if _is_float_tracer(y) else y, kept, result)


def _is_float_tracer(value: Any) -> bool:
    is_traced = isinstance(value, jax.core.Tracer) and not structure.is_ref(jax.typeof(value))
    return is_traced and structure.is_inexact(value)


def _held(value: Any) -> Any:
    """Autodiff leaves a call alone if none of its inputs has a derivative."""
    return jax.lax.stop_gradient(value) if _is_float_tracer(value) else value


@jax.custom_jvp
def _joined(kept: Value, usual: Value) -> Value:
    return kept


_joined.defjvp(lambda values, tangents: (values[0], tangents[1]))


def _released(nesting: Nesting) -> Equation | None:
    """A plain copy in place of what `_held` and `_joined` left behind."""
    eqn = nesting[-1]
    if eqn.primitive.name == "stop_gradient":
        is_ours = _held.__code__ in eqn.source_info.traceback.raw_frames()[0]
    else:
        call = structure.as_call(eqn) if eqn.primitive.name == "custom_jvp_call" else None
        is_ours = call is not None and source.origin(structure.opened(call.jaxpr)).file == __file__
    copy = {"primitive": primitives.copy_p, "params": {}, "invars": eqn.invars[:1]}
    return eqn.replace(**copy) if is_ours else None
