"""Time, as ratios to peers in the same run: `python -m benchmarks.speed [--gpt2] [part ...]`."""

import argparse
import functools
import importlib.util
import json
import resource
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import jaxcheck
from benchmarks import gpt2, models, peers
from benchmarks.measure import in_new_process, machine, seconds, without_compiling
from examples import transformer

SMALL_FUNCTIONS = {
    "sum of sines": lambda x: jnp.sum(jnp.sin(x)),
    "tanh layer": lambda x: jnp.mean(jnp.tanh(x.reshape(2, 4) @ x.reshape(4, 2)) ** 2),
    "cross-entropy": lambda x: -jax.nn.log_softmax(x * x)[0],
}
CHECKERS = {"jaxcheck": jaxcheck.assert_grads, "check_grads": lambda f, x: check_grads(f, (x,), 1)}
POINTS, SAMPLED_POINTS = 10_000, 200
FAULTY_NORM = "h.3.ln_2"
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


def scaling():
    small, large = (fresh("one_wrong_element", width) for width in ("512", "1600"))
    for found in small, large:
        work = f"One wrong element named in {found['size'] / 1e6:.1f}M, first call"
        row(work, found["total"], "1,000 jitted gradients", 1000 * found["gradient"])
    growth = {key: large[key] / small[key] for key in small}
    print(
        f"| Growth between those two | {growth['total']:.1f}x; less compiling, "
        f"{growth['running']:.1f}x | the gradient's | {growth['gradient']:.1f}x | |"
    )


def one_wrong_element(width):
    """A fault of 1% in an element of typical size, in the second of four matrices."""
    loss, params = models.mlp((int(width),) * 5)
    gradient = jax.jit(jax.grad(loss))
    sizes = np.abs(gradient(params)[1][0])
    index = np.unravel_index(np.argmin(np.abs(sizes - np.sqrt(np.mean(sizes**2)))), sizes.shape)
    mark = jax.custom_vjp(lambda w: w)
    mark.defvjp(lambda w: (w, None), lambda _, g: (g.at[index].multiply(1.01),))

    def faulty(params):
        return loss([params[0], (mark(params[1][0]), params[1][1]), *params[2:]])

    report, total, running = without_compiling(functools.partial(jaxcheck.check, faulty, params))
    (leaf,) = (leaf for leaf in report.leaves if not leaf.ok)
    assert (leaf.name, leaf.worst[0].index) == ("params/1/0", index), report
    size = sum(leaf.size for leaf in report.leaves)
    once = seconds(lambda: gradient(params), 21)
    return {"size": size, "total": total, "running": running, "gradient": once}


def language_model():
    for fault, work in (("none", "sound"), ("1", "1% fault in a gain"), ("0", "1% fault upstream")):
        found = fresh("distilgpt2", fault)
        print(
            f"| distilgpt2, {work}: less {found['compiling']:.0f} s compiling; "
            f"{found['bytes'] / 1e9:.1f} GB | {found['running']:.0f} s | 400 jitted gradients | "
            f"{400 * found['gradient']:.0f} s | {400 * found['gradient'] / found['running']:.2f} |",
            flush=True,
        )


def distilgpt2(fault):
    """`fault` is the argument of one layer norm whose gradient is wrong, or "none"."""
    weights, ids = gpt2.load()
    gradient = jax.jit(jax.grad(gpt2.loss))
    jax.block_until_ready(gradient(weights, ids))
    once = seconds(lambda: gradient(weights, ids), 11)
    norms = {} if fault == "none" else {FAULTY_NORM: gpt2.faulty_layer_norm(int(fault))}
    check = functools.partial(jaxcheck.check, gpt2.loss, weights, ids, kwargs={"norms": norms})
    report, total, running = without_compiling(check)
    failed = [leaf.name for leaf in report.leaves if leaf.verdict != "pass"]
    if norms:
        assert "faulty_layer_norm_bwd" in report.culprits[0].explanation, report
    expected = {"none": [], "1": [f"weights/{FAULTY_NORM}.weight"]}
    assert failed == expected.get(fault, failed), report
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1024 if sys.platform == "linux" else 1
    )
    return {"gradient": once, "running": running, "compiling": total - running, "bytes": peak}


def small_functions():
    for name in SMALL_FUNCTIONS:
        times = [[fresh("first_check", checker, name) for checker in CHECKERS] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        row(f"First check: {name}", ours, "first `check_grads`", theirs)


def first_check(checker, name):
    x = jnp.asarray(np.linspace(0.1, 1, 8, dtype="float32"))
    return seconds(lambda: CHECKERS[checker](SMALL_FUNCTIONS[name], x))


def diagnosis():
    params, batch = transformer.initial_parameters(), transformer.batch_of_text()
    times = []
    for activation, verdict in ((transformer.hasty_swish, "wrong"), (transformer.swish, "pass")):
        jax.clear_caches()

        def run(activation=activation, verdict=verdict):
            options = {"kwargs": {"activation": activation}}
            assert jaxcheck.check(transformer.loss, params, batch, **options).verdict == verdict

        times.append(seconds(run))
    row("Transformer with a faulty rule, diagnosed", times[0], "a passing check", times[1])


PARTS = {f.__name__: f for f in (every_coordinate, sweep, scaling, small_functions, diagnosis)}
JOBS = first_of_every_coordinate, first_sweep, one_wrong_element, distilgpt2, first_check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--gpt2", action="store_true", help="download distilgpt2, and check it")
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
    if flags.gpt2:
        language_model()


if __name__ == "__main__":
    main()
