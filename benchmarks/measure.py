"""What the benchmarks share: timing, and a line on where they ran."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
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


def peak_bytes():
    """The most memory that this process has held so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1024 if sys.platform == "linux" else 1)


def machine():
    return (
        f"JAX {jax.__version__}, Python {platform.python_version()}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}"
    )


def without_compiling(function):
    """A call's result, its time, and the part of that which XLA did not spend compiling."""
    compiling = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            compiling.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    start = time.perf_counter()
    result = function()
    total = time.perf_counter() - start
    return result, total, total - sum(compiling)


def in_new_process(module, *args):
    """What `python -m module args` prints last, as JSON. Nothing is compiled there beforehand."""
    output = subprocess.check_output([sys.executable, "-m", module, *args], text=True)
    return json.loads(output.splitlines()[-1])
