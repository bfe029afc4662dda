"""The entry point `catch_nan`."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxcheck._errors import GradientError, UsageError
from jaxcheck._inputs import trees
from jaxcheck._step import autopsy
from jaxcheck._step.runs import Failure, Runs

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def catch_nan(step: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The same step, which raises at the first call that makes a NaN or an inf.

    Wrap the step after `jax.jit`, and call the result in your loop. A step that tests for NaN
    itself, as dynamic loss scaling does, fails only if the NaN reaches its state.

    Returns:
        A function like `step`. It raises `GradientError`, whose `report` names the line and the
        rows of the batch, and whose `inputs` are the arguments of that call, even if donated.

    Example:
        >>> import jax, jax.numpy as jnp, jaxcheck
        >>> step = jaxcheck.catch_nan(jax.jit(lambda w, x: w - 0.1 * jnp.log(x).mean()))
        >>> try:
        ...     step(jnp.ones(2), jnp.array([1.0, -2.0, 3.0]))
        ... except jaxcheck.GradientError as error:
        ...     print(error.report.culprits[0].name)
        log
    """
    if not callable(step):
        raise UsageError(f"step must be a function, not {type(step).__name__}.")
    # Only a compiled step is sure to do the same when it is traced, and compiled with our test.
    inner = step.func if isinstance(step, functools.partial) else step
    is_compiled = hasattr(inner, "lower")
    traces_numbers = not type(inner).__module__.startswith("equinox")
    runs = functools.partial(Runs, is_compiled=is_compiled, traces_numbers=traces_numbers)
    plain, with_modules = runs(step), runs(functools.partial(_pure, step))

    @functools.wraps(step, updated=())
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        __tracebackhide__ = True
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        modules = {n: x for n, x in given.items() if trees.is_instance(x, "flax.nnx", "Pytree")}
        result = _with_modules(with_modules, given, modules) if modules else plain(args, kwargs)
        if isinstance(result, Failure):
            raise GradientError(autopsy.report(step, result.args, result.kwargs), *result)
        return result  # type: ignore[no-any-return]

    return guarded


def _with_modules(runs: Runs, given: dict[Any, Any], modules: dict[Any, Any]) -> Any:
    """An NNX step changes its arguments, so it runs on their state, which is then put back."""
    nnx, keys = sys.modules["flax.nnx"], tuple(given)
    graph, state = nnx.split(list(modules.values()))
    rest = [None if key in modules else value for key, value in given.items()]
    layout = _Layout(keys, tuple(modules))
    result = runs((graph, layout, state, *rest), {})
    if not isinstance(result, Failure):
        nnx.update(list(modules.values()), result[1])
        return result[0]
    nnx.update(list(modules.values()), result.args[2])
    return Failure(*_call(dict(zip(keys, result.args[3:], strict=True)) | modules))


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The keys of a call's arguments and of its modules, as one static value."""

    keys: tuple[Any, ...]
    modules: tuple[Any, ...]


def _pure(step: Callable[..., Any], graph: Any, layout: _Layout, state: Any, *rest: Any) -> Any:
    nnx = sys.modules["flax.nnx"]
    modules = nnx.merge(graph, state, copy=True)
    given = dict(zip(layout.keys, rest, strict=True))
    args, kwargs = _call(given | dict(zip(layout.modules, modules, strict=True)))
    return step(*args, **kwargs), nnx.state(modules)


def _call(given: dict[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(value for key, value in given.items() if isinstance(key, int))
    return args, {key: value for key, value in given.items() if isinstance(key, str)}
