"""A function under each of JAX's transformations.

A report prints these for the user to paste, so each may name only `functools`, `jax` and `jnp`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Function = Callable[..., Any]


def jitted(f: Function) -> Function:
    @functools.wraps(f)
    def g(*args: Any, **kwargs: Any) -> Any:
        return jax.jit(lambda: f(*args, **kwargs))()

    return g


def checkpointed(f: Function) -> Function:
    @functools.wraps(f)
    def g(*args: Any, **kwargs: Any) -> Any:
        return jax.checkpoint(lambda: f(*args, **kwargs))()

    return g


def vmapped(f: Function, in_axes: tuple[int | None, ...]) -> Function:
    @functools.wraps(f)
    def g(*args: Any, **kwargs: Any) -> Any:
        return jax.vmap(lambda *row: f(*row, **kwargs), in_axes)(*args)

    return g


def scanned(f: Function, positions: tuple[int, ...]) -> Function:
    @functools.wraps(f)
    def g(*args: Any, **kwargs: Any) -> Any:
        def step(row: Any) -> Any:
            return f(*(row.get(n, x) for n, x in enumerate(args)), **kwargs)

        return jax.lax.map(step, {n: args[n] for n in positions})

    return g


def one_output(f: Function, position: int) -> Function:
    @functools.wraps(f)
    def g(*args: Any, **kwargs: Any) -> Any:
        return jax.tree.leaves(f(*args, **kwargs))[position]

    return g


def weighted(f: Function, positions: tuple[int, ...]) -> Function:
    @functools.wraps(f)
    def g(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves(f(*args, **kwargs))
        ys = [jnp.ravel(leaves[n]) for n in positions]
        return sum(jnp.vdot(jnp.arange(y.size) % 5 / 4 - 0.625, y).real for y in ys)

    return g


def by_jacrev(g: Function, argnums: tuple[int, ...]) -> Function:
    def grad(*args: Any, **kwargs: Any) -> Any:
        def multiples(*args: Any) -> Any:
            return g(*args, **kwargs) * jnp.array([2, -0.5, 1])

        rows = jax.jacrev(multiples, argnums, allow_int=True)(*args)
        return jax.tree.map(lambda x: x[-1], rows)

    return grad
