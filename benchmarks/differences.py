"""`numerical_grad` beside SciPy and numdifftools: `python -m benchmarks.differences`."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import mpmath
import numdifftools
import numpy as np
import scipy.differentiate

import jaxcheck
from benchmarks.measure import machine, seconds

MPMATH = types.SimpleNamespace(**vars(mpmath), arctan=mpmath.atan)
# Each is a function of a library and a number, and the range of the points drawn for it.
FUNCTIONS = {
    "exp": (lambda m, x: m.exp(x), -3, 3),
    "sine": (lambda m, x: m.sin(x), -3, 3),
    "quartic": (lambda m, x: x**4 - 3 * x**2 + x, -2, 2),
    "Runge": (lambda m, x: 1 / (1 + 25 * x * x), -1, 1),
    "softplus": (lambda m, x: m.log(1 + m.exp(x)), -4, 4),
    "damped wave": (lambda m, x: m.exp(-x * x) * m.cos(5 * x), -2, 2),
    "arctan": (lambda m, x: m.arctan(3 * x), -2, 2),
    "root": (lambda m, x: m.sqrt(x), 0.6, 9),
    "tanh": (lambda m, x: m.tanh(x), -3, 3),
    "log near 1e-8": (lambda m, x: m.log(x), 1e-8, 1e-7),
    "log near 1e9": (lambda m, x: m.log(x), 1e9, 1e10),
    "sine near 1e5": (lambda m, x: m.sin(x), 1e5, 2e5),
    "fast sine": (lambda m, x: m.sin(1e4 * x), -1, 1),
    "exp near 1e-20": (lambda m, x: m.exp(x + 0.3), 1e-20, 1e-19),
    "offset of 1e6": (lambda m, x: 1e6 + m.sin(x), -1, 1),
    "near a pole": (lambda m, x: 1 / (x - 1), 1.0001, 1.001),
}
POINTS = 25
# Errors that are within this factor, or both below this floor, count as equally good.
TIE_FACTOR, TIE_FLOOR = 2, 1e-14


def estimates(function, xs):
    """For each method, its values and its error bars."""

    def in_jax(x):
        return function(jnp, x)

    def in_numpy(x):
        return function(np, x)

    ours = [jaxcheck.numerical_grad(in_jax, jnp.asarray(x)) for x in xs]
    by_scipy = scipy.differentiate.derivative(in_numpy, xs)
    derivative = numdifftools.Derivative(in_numpy, full_output=True)
    third = [derivative(x) for x in xs]
    return {
        "jaxcheck": ([e.value[0] for e in ours], [e.error[0] for e in ours]),
        "scipy": (by_scipy.df, by_scipy.error),
        "numdifftools": ([e[0] for e in third], [error_bar(e) for e in third]),
    }


def error_bar(result):
    return getattr(result, "error_estimate", None) or result[1].error_estimate


def accuracy():
    mpmath.mp.dps = 80
    rng, errors, covered = np.random.default_rng(0), {}, {}
    print("| Median relative error | jaxcheck | scipy | numdifftools |\n|---|---|---|---|")
    for name, (function, low, high) in FUNCTIONS.items():
        xs = rng.uniform(low, high, POINTS)
        truth = [mpmath.diff(lambda x, f=function: f(MPMATH, x), mpmath.mpf(x)) for x in xs]
        truth, cells = np.array(truth, float), []
        for method, (values, bars) in estimates(function, xs).items():
            gaps = np.nan_to_num(np.abs(np.ravel(values) - truth), nan=np.inf)
            errors.setdefault(method, []).extend(gaps / np.abs(truth))
            covered.setdefault(method, []).extend(gaps <= np.ravel(bars))
            cells.append(f"{np.median(errors[method][-POINTS:]):.0e}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    shares = " | ".join(f"{np.mean(flags):.1%}" for flags in covered.values())
    print(f"| **Error bar covers the truth** | {shares} |\n")
    ours, best = np.array(errors["jaxcheck"]), np.minimum(errors["scipy"], errors["numdifftools"])
    tied = ours <= np.maximum(TIE_FACTOR * best, TIE_FLOOR)
    medians = [np.median(e.reshape(-1, POINTS), axis=1) for e in (ours, best)]
    by_function = medians[0] <= np.maximum(TIE_FACTOR * medians[1], TIE_FLOOR)
    print(
        f"As accurate as the better peer: {by_function.sum()} of {by_function.size} functions by "
        f"median; {tied.mean():.1%} of {tied.size} points "
        f"({np.mean(ours <= best):.1%} with no ties).\n"
    )


def chain(m, x):
    return m.sum(m.sin(x[1:] * x[:-1]) + m.exp(-(x[1:] ** 2)), axis=0)


def timings(size):
    """The peers get the same JAX function, jitted, and then a twin of it in NumPy."""
    x = np.random.default_rng(0).standard_normal(size)
    in_jax, in_numpy = functools.partial(chain, jnp), functools.partial(chain, np)
    runs = [functools.partial(jaxcheck.numerical_grad, in_jax, jnp.asarray(x))]
    jitted = jax.jit(in_jax)
    for f in (lambda x: np.asarray(jitted(x)), in_numpy):
        runs.append(functools.partial(scipy.differentiate.jacobian, f, x))
        runs.append(functools.partial(numdifftools.Gradient(f), x))
    first = [seconds(run) for run in runs]
    return first, [seconds(run, 5) for run in runs]


def speed():
    peers = [f"{peer}, {kind}" for kind in ("JAX", "NumPy") for peer in ("scipy", "numdifftools")]
    print(f"| Coordinates | jaxcheck | {' | '.join(peers)} |\n{'|---' * 6}|")
    for size in (100, 300, 1000):
        for call, (ours, *others) in zip(("first call", "warm"), timings(size), strict=True):
            ratios = " | ".join(f"{other / ours:.2f}" for other in others)
            print(f"| {size}, {call} | {1e3 * ours:.0f} ms | {ratios} |", flush=True)


def main():
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")  # The peers step outside the functions' domains.
    print(machine(), "\n")
    accuracy()
    speed()


if __name__ == "__main__":
    main()
