"""Small losses, and one jitted check of a gradient."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree_utils import tree_get

import jaxcheck
from jaxcheck._jaxpr.compat import quick_compiler_options

PASSED, FAILED, UNSURE = (1, 0, 0), (0, 1, 0), (0, 0, 1)
RNG = np.random.default_rng(0)
X = RNG.standard_normal((32, 4), dtype=np.float32)
Y = np.sin(X[:, :1])
W = np.array([0.3, -1.2, 0.7], np.float32)
NET = {
    "w": RNG.standard_normal((4, 32), dtype=np.float32) / 2,
    "b": np.zeros(32, np.float32),
    "out": RNG.standard_normal((32, 1), dtype=np.float32) / 6,
}


def jit(function):
    return jax.jit(function, compiler_options=quick_compiler_options())


def net_loss(params, x, y):
    return jnp.mean((jax.nn.relu(x @ params["w"] + params["b"]) @ params["out"] - y) ** 2)


def waves(w):
    return jnp.sum(jnp.sin(w))


@jax.custom_jvp
def hasty_sin(x):
    return jnp.sin(x)


hasty_sin.defjvps(lambda tangent, _, x: 1.01 * tangent * jnp.cos(x))


def counts(state):
    return tuple(
        np.asarray(tree_get(state, f"{name}_checks")).tolist()
        for name in ("passed", "failed", "inconclusive")
    )


@contextlib.contextmanager
def recorded():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught]


def checker(loss, **options):
    """A function that makes one jitted check, and returns the counts, errors and warnings."""
    watcher = jaxcheck.watch(**options)
    update = jit(functools.partial(watcher.update, value_fn=loss))

    def check(gradient, params, **extra):
        with recorded() as messages:
            _, state = jax.block_until_ready(
                update(gradient, watcher.init(params), params, **extra)
            )
        return counts(state), state.errors, "\n".join(messages)

    return check
