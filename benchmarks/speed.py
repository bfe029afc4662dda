"""Time, as ratios to peers in the same run: `python -m benchmarks.speed [part ...]`."""

import argparse
import functools
import importlib.util
import json
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import jaxcheck
from benchmarks import models, peers
from benchmarks.measure import in_new_process, machine, seconds, without_compiling

SMALL_FUNCTIONS = {
    "sum of sines": lambda x: jnp.sum(jnp.sin(x)),
    "tanh layer": lambda x: jnp.mean(jnp.tanh(x.reshape(2, 4) @ x.reshape(4, 2)) ** 2),
    "cross-entropy": lambda x: -jax.nn.log_softmax(x * x)[0],
}
CHECKERS = {"jaxcheck": jaxcheck.assert_grads, "check_grads": lambda f, x: check_grads(f, (x,), 1)}
POINTS, SAMPLED_POINTS = 10_000, 200
fresh = functools.partial(in_new_process, "benchmarks.speed", "--job")


def row(work, ours, peer, theirs):
    print(f"| {work} | {ours:.2f} s | {peer} | {theirs:.2f} s | {theirs / ours:.2f} |", flush=True)


def every_coordinate():
    for name in ("mlp", "transformer", "cnn"):
        with jax.enable_x64(True):
            loss, params = getattr(models, name)()
            checker = jaxcheck.Checker(loss, params, method="coordinates")
            assert checker(params).verdict == "pass"
            ours = seconds(functools.partial(checker, params), 3)
            theirs = seconds(peers.by_hand(loss, params), 3)
        row(f"Every coordinate: {name}, warm", ours, "jit + vmap by hand", theirs)
        first = statistics.median(fresh("first_of_every_coordinate", name) for _ in range(3))
        row(f"Every coordinate: {name}, first call", first, "the same, warm", theirs)
        if name == "mlp" and importlib.util.find_spec("torch"):
            theirs = seconds(peers.torch_gradcheck())
            row("Every coordinate: mlp, warm", ours, "torch `gradcheck`", theirs)
            row("Every coordinate: mlp, first call", first, "torch `gradcheck`", theirs)
        elif name == "mlp":
            print("torch is not installed, so it was not measured.", file=sys.stderr)


def first_of_every_coordinate(name):
    jax.config.update("jax_enable_x64", True)
    loss, params = getattr(models, name)()
    return seconds(lambda: jaxcheck.assert_grads(loss, params, method="coordinates"))


def sweep():
    ours = statistics.median(fresh("first_sweep") for _ in range(3))
    f, x = swept()
    for name, function, modes in (
        ("`check_grads` in a loop", f, ("fwd", "rev")),
        ("the same, `f` jitted, reverse only", jax.jit(f), ("rev",)),
    ):

        def loop(rows, function=function, modes=modes):
            for point in rows:
                check_grads(function, (point,), 1, modes)

        rows = list(x[:SAMPLED_POINTS])
        loop(rows[:2])
        theirs = seconds(functools.partial(loop, rows), 3) * POINTS / SAMPLED_POINTS
        row(f"Sweep of {POINTS:,} points, first call", ours, name, theirs)


def swept():
    x = np.random.default_rng(0).standard_normal((POINTS, 8)).astype("float32")
    return SMALL_FUNCTIONS["tanh layer"], jnp.asarray(x)


def first_sweep():
    f, x = swept()
    result, total, _ = without_compiling(functools.partial(jaxcheck.sweep, f, x))
    assert result.ok
    return total


def small_functions():
    for name in SMALL_FUNCTIONS:
        times = [[fresh("first_check", checker, name) for checker in CHECKERS] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        row(f"First check: {name}", ours, "first `check_grads`", theirs)


def first_check(checker, name):
    x = jnp.asarray(np.linspace(0.1, 1, 8, dtype="float32"))
    return seconds(lambda: CHECKERS[checker](SMALL_FUNCTIONS[name], x))


PARTS = {f.__name__: f for f in (every_coordinate, sweep, small_functions)}
JOBS = first_of_every_coordinate, first_sweep, first_check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.job:  # A new process, for one first call.
        print(json.dumps({job.__name__: job for job in JOBS}[flags.job[0]](*flags.job[1:])))
        return
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()!r}")
    print(f"{machine()}\n\n| Work | jaxcheck | Peer | Peer's time | Peer / jaxcheck |")
    print("|---|---|---|---|---|")
    for part in flags.parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
