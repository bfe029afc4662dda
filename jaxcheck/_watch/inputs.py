"""What `update` is given, as watched leaves and a scalar function of them."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._errors import UsageError, one_line
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import meshes
from jaxcheck._jaxpr.structure import Value, is_inexact
from jaxcheck._jaxpr.x64_call import runs_in_step
from jaxcheck._watch.loss import Trace
from jaxcheck._watch.sums import Arrays

# What optax's line searches are given beside `value_fn`, and do not pass on to it.
_FOR_LINE_SEARCHES = ("value", "grad")
_RECIPES = "docs/training.md#flax"
_NNX = (
    "value_fn gets the parameters as an nnx.State, not the model. Rebuild the model from them with "
    f"nnx.merge, as {_RECIPES} shows."
)


@dataclasses.dataclass(frozen=True)
class Step:
    """The watched leaves that have a gradient, and the loss as a function of them."""

    names: tuple[str, ...]
    leaves: Arrays
    updates: Arrays
    trace: Trace

    @property
    def axes(self) -> dict[Any, int]:
        return meshes.sizes(self.trace.function, *self.updates)


def watched_names(params: Any, wrt: Any) -> list[str]:
    tree = trees.flatten(params)
    if not tree.items:  # `optax.tree_map_params` calls `init` on an empty placeholder.
        return []
    # Only names and kinds matter, and the real leaves may be tracers.
    stand_ins = [
        np.zeros(min(item.value.size, 1), item.value.dtype if is_inexact(item.value) else int)
        if hasattr(item.value, "dtype")
        else item.value
        for item in tree.items
    ]
    names = _names(tree)
    return [
        names[n] for n in Arguments(lambda params: 0, [tree.rebuild(stand_ins)], wrt=wrt).checked
    ]


def require(params: Any, value_fn: Any) -> None:
    if params is not None and callable(value_fn):
        return
    message = (
        f"watch needs {'params' if params is None else 'the loss as a function, value_fn'}."
        " Call update(gradient, state, params, value_fn=loss)."
    )
    if _is_nnx(params):
        message += f" With nnx.Optimizer, call update(model, gradient, value_fn=loss). {_NNX}"
    elif _is_called_by("flax.training.train_state"):
        message += (
            " TrainState.apply_gradients cannot pass value_fn on, so call state.tx.update"
            f" yourself, as {_RECIPES} shows."
        )
    raise UsageError(message)


def _is_nnx(params: Any) -> bool:
    return type(params).__module__.startswith("flax.nnx")


def _is_called_by(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(None))


def read_step(
    watched: Collection[str],
    updates: Any,
    params: Any,
    value_fn: Callable[..., Any],
    extra_args: Mapping[str, Any],
    options: Options,
) -> Step:
    tree, gradient = trees.flatten(params), trees.flatten(updates)
    names = _names(tree)
    given = {name: x.value for name, x in zip(_names(gradient), gradient.items, strict=True)}
    if missing := sorted(set(watched) - set(names)):
        raise UsageError(f"params has no leaf {missing[0]!r}. Call init and update on one tree.")
    # A frozen leaf has None in place of a gradient.
    positions = [n for n, name in enumerate(names) if name in watched and name in given]
    if not positions:
        raise UsageError("The updates hold no watched leaf. Pass a gradient shaped like params.")
    leaves = [jnp.asarray(tree.items[n].value) for n in positions]
    received = [jnp.asarray(given[names[n]]) for n in positions]
    for n, leaf, update in zip(positions, leaves, received, strict=True):
        is_alike = is_inexact(update) and jnp.iscomplexobj(update) == jnp.iscomplexobj(leaf)
        if update.shape != leaf.shape or not is_alike:
            raise UsageError(
                f"{names[n]!r} is {leaf.dtype}{list(leaf.shape)}, but its gradient is "
                f"{update.dtype}{list(update.shape)}. Put watch first in the chain."
            )
    keywords = {**(options.kwargs or {}), **_accepted(value_fn, extra_args)}

    def function(leaves: Arrays) -> Value:
        values = [item.value for item in tree.items]
        for position, leaf in zip(positions, leaves, strict=True):
            values[position] = leaf
        return _scalar(value_fn(tree.rebuild(values), **keywords), options.has_aux)

    try:
        trace = Trace.of(function, leaves)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UsageError(
            f"watch needs a value_fn that jax.jit can trace ({one_line(error)}). "
            "jaxcheck.check has no such need."
        ) from error
    except Exception as error:
        if "MaskedNode" in str(jax.tree.structure(params)):
            error.add_note(
                "optax.masked and optax.partition hide leaves from watch, and so from value_fn. "
                "Put watch before them, and choose its leaves with wrt."
            )
        elif _is_nnx(params) and "State" in str(error):
            error.add_note(_NNX)
        raise
    if not runs_in_step(trace.function, [*leaves, *received]):
        raise UsageError(
            "watch cannot tell that every device has the same parameters, gradient and loss. "
            "Call update outside pmap or shard_map, or inside a shard_map with check_vma=True, "
            "replicated parameters and a value_fn that ends in pmean."
        )
    return Step(tuple(names[n] for n in positions), leaves, received, trace)


def _names(tree: trees.Tree) -> list[str]:
    names: dict[str, None] = {}
    for item in tree.items:
        name = trees.name_of("params", item.path)
        while name in names:  # As for {"a/b": x, "a": {"b": y}}.
            name += "'"
        names[name] = None
    return list(names)


def _accepted(value_fn: Callable[..., Any], extra_args: Mapping[str, Any]) -> dict[str, Any]:
    """The extra arguments that `value_fn` takes. A chain hands all of them to every member."""
    try:
        parameters = list(inspect.signature(value_fn).parameters.values())
    except (TypeError, ValueError):
        parameters = [inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]
    named = {p.name for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    return {
        name: value
        for name, value in extra_args.items()
        if name in named or (takes_any and name not in _FOR_LINE_SEARCHES)
    }


def _scalar(result: Any, has_aux: bool) -> Value:
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UsageError("With has_aux=True, value_fn must return a pair (loss, aux).")
        result = result[0]
    if isinstance(result, jax.Array | np.ndarray | np.generic | float):
        value = jnp.asarray(result)
        if value.shape == () and jnp.issubdtype(value.dtype, jnp.floating):
            return value
    raise UsageError(
        "value_fn must return the loss as one real scalar, not "
        f"{trees.describe(trees.flatten(result).items)}. "
        "If it returns (loss, aux), pass has_aux=True to watch."
    )
