"""How a first check grows when its job is ten times as large: `python -m benchmarks.growth`."""

import argparse
import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcheck
from benchmarks.measure import in_new_process, machine, peak_bytes, seconds

GROWTH = 10
# A job of the usual size is so short that one time can be off by half.
REPEATS = 3
X = np.linspace(0.1, 1, 8, dtype="float32")


def sine(factor):
    """A new rule at each call, as a model that builds its layers in a loop has."""
    rule = jax.custom_vjp(lambda x: jnp.sin(x))
    rule.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return rule


def leaves(count, factor):
    """A fault puts every leaf off."""
    return lambda xs: sine(factor)(jnp.stack(xs)).sum(), [X[:2] + n / count for n in range(count)]


def rules(count, factor):
    """A fault is in the middle one."""

    def f(x):
        for n in range(count):
            x = x + sine(factor if n == count // 2 else 1)(x) / count
        return x.sum()

    return f, X


def outputs(count, factor):
    def f(x):
        y = sine(factor)(x)
        return [y * (1 + n / 8) for n in range(count)]

    return f, X


@dataclasses.dataclass
class Layer:
    weights: object
    rest: object


def nested_dataclasses(count, factor):
    def f(layer):
        return sine(factor if layer.rest is None else 1)(layer.weights).sum() + (
            f(layer.rest) if layer.rest else 0
        )

    model = None
    for n in range(count):
        model = Layer(X + n / count, model)
    return f, model


USUAL = {leaves: 100, rules: 20, outputs: 50, nested_dataclasses: 5}


def measure(name, count, work):
    """The time of some work, and the memory that it adds to a process that has used JAX."""
    build = next(job for job in USUAL if job.__name__ == name)
    f, argument = build(int(count), 1.01 if work == "wrong" else 1)
    jaxcheck.check(jnp.sin, X)

    def check():
        report = jaxcheck.check(f, argument)
        assert (report.verdict, len(report.culprits)) == (work, work == "wrong"), report

    def gradient():
        jax.tree_util.register_dataclass(Layer)
        return jax.jit(jax.grad(lambda x: sum(y.sum() for y in jax.tree.leaves(f(x)))))(argument)

    before = peak_bytes()
    return seconds(gradient if work == "jax" else check), peak_bytes() - before


def cost(build, count, work, repeats):
    job = "benchmarks.growth", "--job", build.__name__, str(count), work
    return np.median([in_new_process(*job) for _ in range(repeats)], 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    if job := parser.parse_args().job:
        print(json.dumps(measure(*job)))
        return 0
    print(f"{machine()}\n\n| Job | Verdict | Time | Growth | JAX's | Memory | Growth | JAX's |")
    print("|---" * 8 + "|")
    holds = True
    for build, usual in USUAL.items():
        costs = {
            work: np.array(
                [cost(build, usual, work, REPEATS), cost(build, GROWTH * usual, work, 1)]
            )
            for work in ("jax", "pass", "wrong")
        }
        theirs = costs["jax"][1] / np.maximum(costs["jax"][0], [0, 2**20])
        for work in ("pass", "wrong"):
            (time, memory), ours = costs[work][1], costs[work][1] / costs[work][0]
            holds &= bool((ours <= np.maximum(theirs, GROWTH)).all())
            name = build.__name__.replace("_", " ")
            print(
                f"| {GROWTH * usual:,} {name} | {work} | {time:.1f} s | "
                f"{ours[0]:.1f} | {theirs[0]:.1f} | {memory / 1e6:,.0f} MB | {ours[1]:.1f} | "
                f"{theirs[1]:.1f} |",
                flush=True,
            )
    print("\nNothing outgrew both its job and JAX." if holds else "\nSomething outgrew its job.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
