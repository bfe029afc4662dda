"""CPU time of `check_grads`, ours over JAX's, on small calls: `python -m benchmarks.drop_in`."""

import argparse
import functools
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, test_util
from jax.scipy import special

import jaxcheck
from benchmarks.measure import in_new_process, machine

# JAX's gets a tolerance that lets it finish every call. Ours gets none.
CHECKERS = {
    "jaxcheck": jaxcheck.check_grads,
    "jax": functools.partial(test_util.check_grads, atol=1, rtol=1),
}
INDICES = np.array([2, 0, 2])


def recurrence(x, w):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h.sum()), x[0], x)


def convolution(x, kernel):
    return lax.conv(x, kernel, (1,), "SAME")


# A function, and the shapes of its arguments. Their entries lie between 0.5 and 1.5.
OPERATIONS = {
    "exp": (lax.exp, (3, 4)),
    "log": (lax.log, (2, 3)),
    "tanh": (lax.tanh, (5,)),
    "erf": (lax.erf, (2, 4)),
    "rsqrt": (lax.rsqrt, ()),
    "mul": (lax.mul, (3, 1), (3, 4)),
    "div": (lax.div, (2, 3), (2, 3)),
    "pow": (lax.pow, (4,), (4,)),
    "atan2": (lax.atan2, (3,), (3,)),
    "max": (lax.max, (2, 2), (2, 2)),
    "dot": (jnp.dot, (3, 4), (4, 2)),
    "einsum": (lambda a, b: jnp.einsum("bij,bjk->bik", a, b), (2, 3, 2), (2, 2, 4)),
    "convolution": (convolution, (1, 2, 5), (3, 2, 2)),
    "transpose": (lambda x: x.transpose(1, 2, 0), (2, 3, 2)),
    "pad": (lambda x, fill: lax.pad(x, fill, [(1, 2, 1)]), (4,), ()),
    "concatenate": (lambda a, b: jnp.concatenate([a, b]), (2, 3), (1, 3)),
    "gather": (lambda x: x[INDICES], (4, 2)),
    "scatter": (lambda x, y: jnp.asarray(x).at[INDICES].add(y), (4, 3), (3, 3)),
    "reduce_max": (lambda x: x.max(0), (3, 5)),
    "prod": (jnp.prod, (5,)),
    "cumsum": (jnp.cumsum, (6,)),
    "sort": (jnp.sort, (7,)),
}
COMPOSITES = {
    "softmax": (jax.nn.softmax, (2, 5)),
    "softplus": (jax.nn.softplus, (6,)),
    "gelu": (jax.nn.gelu, (3, 3)),
    "logsumexp": (special.logsumexp, (4, 3)),
    "norm": (jnp.linalg.norm, (8,)),
    "cholesky": (lambda a: jnp.linalg.cholesky(a @ a.T + jnp.eye(3)), (3, 3)),
    "solve": (lambda a, b: jnp.linalg.solve(a + 3 * jnp.eye(3), b), (3, 3), (3,)),
    "scan": (recurrence, (4, 2), (2, 2)),
}
FUNCTIONS = OPERATIONS | COMPOSITES


def cpu_seconds(checker, names=FUNCTIONS):
    """The CPU time of each call, one after another as in a test suite, on all threads."""
    rng, times = np.random.default_rng(0), {}
    CHECKERS[checker](jnp.sin, (jnp.ones(9),), 1)  # Neither is charged for starting XLA.
    for name in names:
        f, *shapes = FUNCTIONS[name]
        args = tuple(rng.uniform(0.5, 1.5, shape).astype("float32") for shape in shapes)
        start = time.process_time()
        CHECKERS[checker](f, args, 2)
        times[name] = time.process_time() - start
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=CHECKERS, help=argparse.SUPPRESS)
    if job := parser.parse_args().job:  # A new process, with none of the other's compiled code.
        print(json.dumps(cpu_seconds(job)))
        return
    times = [in_new_process("benchmarks.drop_in", "--job", checker) for checker in CHECKERS]
    print(
        f"{machine()}\n\n| Calls | jaxcheck | JAX | Ratio | Median ratio |\n|---|---|---|---|---|"
    )
    groups = {
        "single operations": OPERATIONS,
        "composite functions": COMPOSITES,
        "in all": FUNCTIONS,
    }
    for words, names in groups.items():
        ours, theirs = (np.array([side[name] for name in names]) for side in times)
        ratios = f"{ours.sum() / theirs.sum():.2f} | {np.median(ours / theirs):.2f}"
        print(f"| {len(names)} {words} | {ours.sum():.1f} s | {theirs.sum():.1f} s | {ratios} |")


if __name__ == "__main__":
    main()
