"""Learning the values of traced arrays when the user's program runs, without changing them."""

import functools
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.structure import Value

_JAX = os.path.dirname(jax.__file__) + os.sep
# Under these a trace is looked at, transposed or made into a kernel, and a callback would show.
_FUNCTIONS = {
    *("make_jaxpr_f", "eval_shape", "jit_eval_shape", "jit_lower", "jit_trace"),
    *("_flatten_jvp", "custom_linear_solve", "linear_transpose", "transposed_fun"),
}
_FOLDERS = f"{os.sep}pallas{os.sep}", f"{os.sep}export{os.sep}"

Lanes = Callable[[], Iterator[list[Any]]]


def is_harmless() -> bool:
    """Whether a callback can be put into the current trace without anyone seeing it."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return not any(
        code.co_name in _FUNCTIONS or any(x in code.co_filename for x in _FOLDERS)
        for code in codes
        if code.co_filename.startswith(_JAX)
    )


def to(values: Sequence[Value], receive: Callable[[Lanes], None], most: int) -> None:
    """Call `receive` whenever these are computed, with a way to get up to `most` of their lanes."""
    kinds = [jax.random.key_impl(x) if structure.is_key(x) else None for x in values]
    plain = [
        x if kind is None else jax.random.key_data(x) for x, kind in zip(values, kinds, strict=True)
    ]

    def lanes(layers: list[Sequence[bool]], arrays: Sequence[Any]) -> Iterator[list[Any]]:
        rng, arrays = np.random.default_rng(0), list(map(np.asarray, arrays))
        seen = set[tuple[Any, ...]]()
        for _ in range(4 * most if layers else 1):
            lane, index = arrays, []
            for mapped in reversed(layers):
                index.append(rng.integers(len(lane[list(mapped).index(True)])))
                lane = [x[index[-1]] if own else x for x, own in zip(lane, mapped, strict=True)]
            if tuple(index) not in seen and len(seen) < most:
                seen.add(tuple(index))
                yield [
                    x if kind is None else Key(x, kind) for x, kind in zip(lane, kinds, strict=True)
                ]

    def listener(layers: list[Sequence[bool]]) -> Callable[..., Any]:
        """Under `vmap`, JAX would call back for each lane by itself."""

        @jax.custom_batching.custom_vmap
        def listen(*arrays: Value) -> tuple[()]:
            jax.debug.callback(
                lambda *seen: receive(functools.partial(lanes, layers, seen)), *arrays
            )
            return ()

        @listen.def_vmap
        def _(size: int, mapped: Sequence[bool], *arrays: Value) -> tuple[Any, Any]:
            return listener([*layers, mapped])(*arrays) if size else (), ()

        return listen

    listener([])(*jax.lax.stop_gradient(plain))


class Key:
    """A key's data. A callback must not call JAX, so the key is made again only later."""

    def __init__(self, data: Any, kind: Any) -> None:
        self.data, self.kind = np.array(data), kind


def kept(value: Any) -> Any:
    """A copy on the host that stays as it is now."""
    if isinstance(value, jax.Array) and structure.is_key(value):
        return Key(jax.random.key_data(value), jax.random.key_impl(value))
    return np.array(value) if isinstance(value, jax.Array | np.ndarray | np.generic) else value


def restored(value: Any) -> Any:
    if isinstance(value, Key):
        return jax.random.wrap_key_data(jax.numpy.asarray(value.data), impl=value.kind)
    return jax.numpy.asarray(value) if isinstance(value, np.ndarray) else value
