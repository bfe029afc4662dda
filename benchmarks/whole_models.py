"""A default check over JAX's own work: `python -m benchmarks.whole_models [--gpt2]`."""

import argparse
import functools
import json

import jax
import numpy as np

import jaxcheck
from benchmarks import gpt2, models
from benchmarks.measure import in_new_process, machine, peak_bytes, seconds, without_compiling
from examples import transformer

FAULTY_NORM = "h.3.ln_2"
FAULTS = {"none": "sound", "1": "1% fault in a gain", "0": "1% fault upstream"}
fresh = functools.partial(in_new_process, "benchmarks.whole_models", "--job")


def row(work, ours, peer, theirs):
    print(f"| {work} | {ours:.1f} s | {peer} | {theirs:.2g} s | {ours / theirs:.1f} |", flush=True)


def first_check(leaves):
    """The times of the first check and of the first jitted gradient, with nothing compiled."""
    is_net = leaves != "transformer"
    loss, params = models.relu_net(int(leaves) // 2, 16, 8) if is_net else models.flax_transformer()
    check, times = jaxcheck.assert_grads, []
    for run in (jax.jit(jax.grad(loss)), lambda params: check(loss, params).ok):
        jax.clear_caches()
        times.append(seconds(functools.partial(run, params)))
    return times[::-1]


def warm_check(share):
    """The same when warm, with one element of typical size off by this share if that is not 0."""
    loss, params = models.relu_net(12, 1024, 64)
    gradient = jax.jit(jax.grad(loss))
    sizes = np.abs(gradient(params)[7][0])
    index = np.unravel_index(np.argmin(np.abs(sizes - np.sqrt(np.mean(sizes**2)))), sizes.shape)
    mark = jax.custom_vjp(lambda w: w)
    mark.defvjp(lambda w: (w, None), lambda _, g: (g.at[index].multiply(1 + float(share)),))

    def faulty(params):
        return loss([*params[:7], (mark(params[7][0]), params[7][1]), *params[8:]])

    checker = jaxcheck.Checker(faulty if float(share) else loss, params)
    failed = [(leaf.name, leaf.worst[0].index) for leaf in checker(params).leaves if not leaf.ok]
    assert failed == [("params/7/0", index)] * bool(float(share))
    return seconds(lambda: checker(params).ok, 3), seconds(lambda: gradient(params), 21)


def diagnosis(activation):
    params, batch = transformer.initial_parameters(), transformer.batch_of_text()
    kwargs = {"activation": getattr(transformer, activation)}
    check = functools.partial(jaxcheck.check, transformer.loss, params, batch, kwargs=kwargs)
    report, total, _ = without_compiling(check)
    assert bool(report.culprits) == (activation == "hasty_swish")
    return total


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
    resolution = max(leaf.resolution for leaf in report.leaves)
    return once, running, total - running, peak_bytes(), resolution


def small_models():
    for name, leaves in ("a 4-layer Flax transformer", "transformer"), ("400 leaves", "400"):
        ours, theirs = fresh("first_check", leaves)
        row(f"First check of {name}", ours, "the first jitted gradient", theirs)
    many, few = (fresh("first_check", leaves)[0] for leaves in ("1000", "100"))
    row("First check of 1,000 leaves", many, "that of 100 leaves", few)
    for name, share in ("12.6M parameters", "0"), ("the same, one element 0.01% off", "1e-4"):
        ours, theirs = fresh("warm_check", share)
        row(f"Warm check of {name}", ours, "a jitted gradient", theirs)
    failing, passing = (fresh("diagnosis", name) for name in ("hasty_swish", "swish"))
    row("A transformer with a faulty rule, diagnosed", failing, "a passing check", passing)


def language_model():
    for fault, work in FAULTS.items():
        once, running, compiling, peak, resolution = fresh("distilgpt2", fault)
        facts = (
            f"less {compiling:.0f} s compiling; {peak / 1e9:.2f} GB; resolution {resolution:.0e}"
        )
        row(f"distilgpt2, {work}: {facts}", running, "a jitted gradient", once)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", action="store_true", help="download distilgpt2, and check it")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.job:  # A new process, for one measurement.
        jobs = {job.__name__: job for job in (first_check, warm_check, diagnosis, distilgpt2)}
        print(json.dumps(jobs[flags.job[0]](flags.job[1])))
        return
    print(f"{machine()}\n\n| Work | jaxcheck | Beside | Its time | Ratio |\n|---|---|---|---|---|")
    small_models()
    if flags.gpt2:
        language_model()


if __name__ == "__main__":
    main()
