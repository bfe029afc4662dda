"""What `watch` adds to a training step, as a ratio to the same step without it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcheck
from benchmarks.measure import machine, seconds

STEPS = 100  # One period of the default, so each timed run holds exactly one check.
# One round is good to several percent, so they go on for this long.
SECONDS, FEWEST_ROUNDS, MOST_ROUNDS = 45, 5, 100
MODELS = [
    ((16, 32, 32, 1), 32),
    ((64, 256, 256, 10), 128),
    ((784, 256, 256, 10), 256),
    ((784, 512, 512, 10), 512),
    ((784, 1024, 1024, 10), 512),
]


def loss(params, x, y):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return jnp.mean((x @ params[-1]["w"] + params[-1]["b"] - y) ** 2)


def problem(widths, batch):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape), jnp.float32)

    pairs = itertools.pairwise(widths)
    params = [{"w": normal(a, b) / a**0.5, "b": jnp.zeros(b)} for a, b in pairs]
    return params, normal(STEPS, batch, widths[0]), normal(STEPS, batch, widths[-1])


def trainer(optimiser, params, x, y, *, scanned):
    """A function that takes the next `STEPS` steps, and returns the optimiser's state.

    Its attribute `scratch` gives the bytes that each call reserves.
    """

    def step(carry, batch):
        params, state = carry
        gradient = jax.grad(loss)(params, **batch)
        updates, state = optimiser.update(gradient, state, params, value_fn=loss, **batch)
        return optax.apply_updates(params, updates), state

    def many(carry, batches):
        return jax.lax.scan(lambda carry, batch: (step(carry, batch), None), carry, batches)[0]

    advance = jax.jit(many if scanned else step, donate_argnums=0)
    carry = jax.tree.map(jnp.copy, (params, optimiser.init(params)))
    pairs = [(x, y)] if scanned else zip(x, y, strict=True)
    batches = [{"x": inputs, "y": targets} for inputs, targets in pairs]

    def run():
        nonlocal carry
        for batch in batches:
            carry = advance(carry, batch)
        return carry[1]

    def scratch():
        return advance.lower(carry, batches[0]).compile().memory_analysis().temp_size_in_bytes

    run.scratch = scratch
    return run


def main(models=MODELS):
    print(machine())
    print(
        "parameters  batch  loop    step (ms)  warn=False  no check due  warn=True  first run  "
        "scratch (MB)  passed"
    )
    ratios = []
    for (widths, batch), scanned in itertools.product(models, (False, True)):
        params, x, y = problem(widths, batch)
        start = functools.partial(trainer, params=params, x=x, y=y, scanned=scanned)
        watchers = [
            optax.identity(),
            jaxcheck.watch(warn=False),
            jaxcheck.watch(every=10**9, warn=False),
            jaxcheck.watch(),
        ]
        runs = [start(optax.chain(watcher, optax.adam(1e-4))) for watcher in watchers]
        first = [seconds(run) for run in runs]
        # Interleaved, so that a change in the machine's load falls on all alike.
        rounds = np.empty((0, len(runs)))
        while len(rounds) < FEWEST_ROUNDS or (rounds.sum() < SECONDS and len(rounds) < MOST_ROUNDS):
            rounds = np.vstack([rounds, [seconds(run) for run in runs]])
        quiet, idle, warning = np.median(rounds[:, 1:] / rounds[:, :1], axis=0)
        plain = np.median(rounds[:, 0]) / STEPS
        passed = optax.tree_utils.tree_get(runs[1](), "passed_checks")
        print(
            f"{optax.tree_utils.tree_size(params):10,}  {batch:5}  "
            f"{'scan' if scanned else 'Python':6}  {1e3 * plain:9.3f}  {quiet:10.3f}  "
            f"{idle:12.3f}  {warning:9.3f}  {first[1] - first[0]:+7.1f} s  "
            f"{runs[0].scratch() / 1e6:5.1f} {runs[1].scratch() / 1e6:6.1f}  "
            f"{passed} of {len(rounds) + 2}"
        )
        ratios.append(quiet)
    return ratios


if __name__ == "__main__":
    main()
