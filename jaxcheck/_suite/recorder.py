"""Keeping a bounded sample of the calls of a package's rules while its tests run."""

import contextlib
import dataclasses
import functools
import inspect
import os
import random
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcheck._jaxpr import listen, rules, source
from jaxcheck._jaxpr.precision import is_x64
from jaxcheck._jaxpr.source import Place

# For each rule: the calls that are kept, the traces that get a callback, and the bytes beyond
# which only one call is kept.
MOST_CALLS, MOST_TRACES, MOST_BYTES = 8, 6, 2**26
# Compiled code that has called back this often in vain is worth compiling again.
MOST_IDLE_CALLBACKS = 2000


class Key(NamedTuple):
    """A rule that is made inside a function is one rule, however often that is called."""

    function: Place
    derivative: Place


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    is_x64: bool
    test: str


@dataclasses.dataclass
class Record:
    """Its `count` is of the calls from Python, which a compiled function makes only once."""

    count: int = 0
    traces: int = 0
    offered: int = 0
    sample: list[Call] = dataclasses.field(default_factory=list)


class Recorder:
    """A handler for `intercept`. Nothing that goes wrong in it may reach a test."""

    def __init__(self, files: Collection[str], seed: int) -> None:
        self._files, self._random, self._lock = files, random.Random(seed), threading.Lock()
        self._keys = weakref.WeakKeyDictionary[Any, Key | None]()
        self._callbacks = 0
        self.records: dict[Key, Record] = {}
        self.test = ""

    def __call__(
        self, function: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        if function not in self._keys:
            self._keys[function] = self._key(function)
        if key := self._keys[function]:
            record = self.records.setdefault(key, Record())
            record.count += 1
            with contextlib.suppress(Exception):
                self._listen(record, function, args, kwargs)
        return call(*args, **kwargs)

    def after_test(self) -> None:
        if self._callbacks > MOST_IDLE_CALLBACKS:
            jax.clear_caches()
            self._callbacks = 0

    def _key(self, function: Any) -> Key | None:
        """Where the function and its rule were written, behind what a library wraps them in."""
        derivative = getattr(function, "bwd", None) or getattr(function, "jvp", None)
        key = Key(*(self._written(x) for x in (function.fun, derivative or function.fun)))
        return key if any(place.file for place in key) else None

    def _written(self, function: Any) -> Place:
        own = source.defined(inspect.unwrap(function))
        for place in own, *(rules.outside(function, wrapper) for wrapper in ("equinox", "flax")):
            if place and os.path.realpath(place.file or "") in self._files:
                return place
            if own.package not in ("jax", "equinox", "flax"):
                break
        return Place("")

    def _listen(
        self, record: Record, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if kwargs:
            bound = inspect.signature(function.fun).bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        leaves, tree = jax.tree.flatten(args)
        arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
        static = [None if n in arrays else x for n, x in enumerate(leaves)]
        places, values = list(arrays), list(arrays.values())
        call = Call(function, (), is_x64(), self.test)

        def offer(values: list[Any]) -> None:
            given = dict(enumerate(static)) | dict(zip(places, values, strict=True))
            self._offer(record, call._replace(args=jax.tree.unflatten(tree, given.values())))

        if not any(isinstance(x, jax.core.Tracer) for x in values):
            offer(values)
        elif record.traces < MOST_TRACES and listen.is_harmless():
            record.traces += 1
            listen.to(values, functools.partial(self._called_back, offer), MOST_CALLS)

    def _called_back(self, offer: Callable[[list[Any]], None], lanes: Callable[[], Any]) -> None:
        self._callbacks += 1
        for values in lanes() if self._callbacks <= MOST_IDLE_CALLBACKS else ():
            offer(values)

    def _offer(self, record: Record, call: Call) -> None:
        """Every call has the same chance to be among those that are kept."""
        size = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(call.args))
        with self._lock:
            record.offered += 1
            place = len(record.sample)
            if place >= MOST_CALLS:
                place = self._random.randrange(record.offered)
            if place < MOST_CALLS and not (record.sample and size > MOST_BYTES):
                # The test may donate its arrays, or write into them.
                kept = call._replace(args=jax.tree.map(listen.kept, call.args))
                record.sample[place : place + 1] = [kept]
