"""What the benchmarks share: timing, and a line on where they ran."""

import os
import platform
import statistics
import time

import jax


def seconds(function, repeats=1):
    """The median time of a call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def machine():
    return (
        f"JAX {jax.__version__}, Python {platform.python_version()}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}"
    )
