"""Time, as ratios to peers in the same run: `python -m benchmarks.speed`."""

import itertools
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import jaxcheck
from benchmarks.measure import machine, seconds
from examples import transformer

SMALL_FUNCTIONS = {
    "sum of sines": lambda x: jnp.sum(jnp.sin(x)),
    "tanh layer": lambda x: jnp.mean(jnp.tanh(x.reshape(2, 4) @ x.reshape(4, 2)) ** 2),
    "cross-entropy": lambda x: -jax.nn.log_softmax(x * x)[0],
}
CHECKERS = {"jaxcheck": jaxcheck.assert_grads, "check_grads": lambda f, x: check_grads(f, (x,), 1)}


def mlp():
    rng = np.random.default_rng(0)
    params = [
        (rng.standard_normal((m, n)) / m**0.5, 0.1 * rng.standard_normal(n))
        for m, n in itertools.pairwise([64, 128, 128, 128, 10])
    ]
    x, y = rng.standard_normal((32, 64)), rng.standard_normal((32, 10))

    def loss(params):
        h = x
        for w, b in params[:-1]:
            h = jnp.tanh(h @ w + b)
        return jnp.mean((h @ params[-1][0] + params[-1][1] - y) ** 2)

    return loss, jax.tree.map(jnp.asarray, params)


def by_hand(loss, params, chunk, step=1e-6):
    """Central differences with jit and vmap over the flat vector, without error bars."""
    flat, unravel = ravel_pytree(params)

    @jax.jit
    @jax.vmap
    def slopes(index):
        up, down = (loss(unravel(flat.at[index].add(h))) for h in (step, -step))
        return (up - down) / (2 * step)

    def run(count=flat.size):
        return [np.asarray(slopes(first + np.arange(chunk))) for first in range(0, count, chunk)]

    run(chunk)
    return run


def every_coordinate():
    with jax.enable_x64(True):
        loss, params = mlp()
        peers = [by_hand(loss, params, chunk) for chunk in (4, 8, 16, 32, 128)]
        fastest = min(peers, key=lambda run: seconds(lambda: run(1024)))
        checker = jaxcheck.Checker(loss, params, method="coordinates")
        assert checker(params).verdict == "pass"
        ours, theirs = seconds(lambda: checker(params), 3), seconds(fastest, 3)
    report("Every coordinate of the MLP, warm", ours, "jit + vmap by hand", theirs)


def first_call():
    for name in SMALL_FUNCTIONS:
        times = {checker: [] for checker in CHECKERS}
        for _, checker in itertools.product(range(3), CHECKERS):
            command = [sys.executable, "-m", "benchmarks.speed", checker, name]
            times[checker].append(float(subprocess.check_output(command)))
        ours, theirs = map(statistics.median, times.values())
        report(f"First check: {name}", ours, "first `check_grads`", theirs)


def diagnosis():
    params, batch = transformer.initial_parameters(), transformer.batch_of_text()
    times = []
    for activation, verdict in ((transformer.hasty_swish, "wrong"), (transformer.swish, "pass")):
        jax.clear_caches()

        def run(activation=activation, verdict=verdict):
            options = {"kwargs": {"activation": activation}}
            assert jaxcheck.check(transformer.loss, params, batch, **options).verdict == verdict

        times.append(seconds(run))
    report("Transformer with a faulty rule, diagnosed", times[0], "a passing check", times[1])


def report(work, ours, peer, theirs):
    print(f"| {work} | {ours:.2f} s | {peer} | {theirs:.2f} s | {ours / theirs:.2f} |", flush=True)


def main():
    if sys.argv[1:]:  # A fresh process, for one first call.
        x = jnp.asarray(np.linspace(0.1, 1, 8, dtype="float32"))
        print(seconds(lambda: CHECKERS[sys.argv[1]](SMALL_FUNCTIONS[sys.argv[2]], x)))
        return
    print(f"{machine()}\n\n| Work | jaxcheck | Peer | Peer's time | Ratio |\n|---|---|---|---|---|")
    every_coordinate()
    first_call()
    diagnosis()


if __name__ == "__main__":
    main()
