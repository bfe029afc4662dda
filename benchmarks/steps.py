"""What a train step costs to check and to guard: `python -m benchmarks.steps [--gpt2]`."""

import argparse
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcheck
from benchmarks import gpt2, models, watch
from benchmarks.measure import in_new_process, machine, peak_bytes, seconds
from benchmarks.whole_models import FAULTY_NORM

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
# The widths of an MLP of 1.1M parameters, and its batches.
WIDTHS, BATCHES, ROUNDS = (784, 1024, 256, 10), (256, 1024, 4096), 60
fresh = functools.partial(in_new_process, "benchmarks.steps", "--job")


def step_of(loss, optimiser=ADAMW):
    def step(params, state, *batch):
        value, gradient = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimiser.update(
            gradient, state, params, value_fn=lambda params: loss(params, *batch)
        )
        return optax.apply_updates(params, updates), state, {"loss": value}

    return step


def model(name):
    if name == "transformer":
        return *models.flax_transformer(), ()
    if name == "MLP":
        return *models.relu_net(12, 1024, 64), ()
    weights, ids = gpt2.load()
    norms = {FAULTY_NORM: gpt2.faulty_layer_norm(1)} if name == "faulty distilgpt2" else {}
    return functools.partial(gpt2.loss, norms=norms), weights, (ids,)


def checking(name, side):
    """The time of a first check, and the process's peak memory. Both sides hold Adam's state."""
    loss, params, batch = model(name)
    state, step = ADAMW.init(params), jax.jit(step_of(loss), donate_argnums=(0, 1))
    reports = []
    if side == "step":
        total = seconds(lambda: reports.append(jaxcheck.check_step(step, params, state, *batch)))
    else:
        total = seconds(lambda: reports.append(jaxcheck.check(loss, params, *batch, wrt=0)))
    failed = [leaf.name for leaf in reports[0].leaves if not leaf.ok]
    if name.startswith("faulty"):
        assert [leaf.partition("/")[2] for leaf in failed] == [f"{FAULTY_NORM}.weight"], reports[0]
        assert "faulty_layer_norm_bwd" in reports[0].culprits[0].explanation, reports[0]
    else:
        assert not failed, reports[0]
    return total, peak_bytes()


def compiling(name, side):
    """The time of a step's first call, with and without `watch`."""
    loss, params, batch = model(name)
    optimiser = optax.chain(jaxcheck.watch(), ADAMW) if side == "watch" else ADAMW
    step, state = jax.jit(step_of(loss, optimiser)), optimiser.init(params)
    return seconds(lambda: step.lower(params, state, *batch).compile() and None)


def guarding(batch, donates):
    """A guarded step's time over the plain one's. Both are waited for, as a logged loss is."""
    params, x, y = watch.problem(WIDTHS, 64)
    x, y = (jnp.resize(array, (batch, array.shape[-1])) for array in (x, y))
    plain = jax.jit(step_of(watch.loss), donate_argnums=(0, 1) if donates else ())
    carry = params, ADAMW.init(params)

    def advance(step):
        nonlocal carry
        *carry, metrics = step(*carry, x, y)
        return metrics

    runs = [functools.partial(advance, step) for step in (plain, jaxcheck.catch_nan(plain))]
    times = np.array([[seconds(run) for run in runs] for _ in range(ROUNDS)])[1:]
    return np.median(times[:, 0]), np.median(times[:, 1] / times[:, 0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["check_step", "catch_nan", "watch"])
    parser.add_argument("--gpt2", action="store_true", help="download distilgpt2, and check it")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.job:  # A new process, for one measurement.
        print(
            json.dumps({"checking": checking, "compiling": compiling}[flags.job[0]](*flags.job[1:]))
        )
        return
    print(machine())
    names = ["transformer", "MLP", *["distilgpt2", "faulty distilgpt2"] * flags.gpt2]
    for name in names if "check_step" in flags.parts else ():
        ours, theirs = (np.array(fresh("checking", name, side)) for side in ("step", "loss"))
        time, memory = ours / theirs
        print(
            f"check_step, {name}: {ours[0]:.1f} s and {ours[1] / 1e9:.2f} GB; over check of the "
            f"loss, {time:.2f} and {memory:.2f}",
            flush=True,
        )
    for batch in BATCHES if "catch_nan" in flags.parts else ():
        (step, donating), (_, keeping) = guarding(batch, True), guarding(batch, False)
        print(
            f"catch_nan, batch {batch:,}, a step of {1e3 * step:.0f} ms: {donating:.3f} with "
            f"donation, {keeping:.3f} without",
            flush=True,
        )
    for name in names[:2] if "watch" in flags.parts else ():
        ours, theirs = (fresh("compiling", name, side) for side in ("watch", "plain"))
        print(f"watch, {name}: compiling {theirs:.1f} s, and {ours / theirs - 1:.1f} times more")


if __name__ == "__main__":
    main()
