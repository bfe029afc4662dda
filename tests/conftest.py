import collections
import functools
import gc
import inspect
import os
import shutil
import tempfile

import jax
import numpy as np
import pytest
from jax.interpreters import mlir

jax.config.update("jax_num_cpu_devices", 4)

# XLA's rewrites stay on, but LLVM's are skipped.
QUICK_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]
# JAX loads its dialects into a new context for each program, which takes a tenth of the time.
shared_context = functools.cache(mlir.make_ir_context)


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile with XLA's default options")


def pytest_configure(config):
    """Most of the time goes on compiling small programs, many of them more than once."""
    if not config.getoption("optimise"):
        os.environ["XLA_FLAGS"] = " ".join([*QUICK_FLAGS, os.environ.get("XLA_FLAGS", "")])
    inspect.getmodule(mlir.make_ir_context).make_ir_context = shared_context
    # The workers and the processes that tests start inherit these, and so share one cache.
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxcheck-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache))
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Tracing makes many small objects, which the default threshold would go through too often.
    gc.set_threshold(100_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sampled(n)`, all but n evenly spaced cases are slow."""
    tables = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            tables[item.function].append(item)
    for cases in tables.values():
        (count,) = cases[0].get_closest_marker("sampled").args
        kept = np.linspace(len(cases) - 1, 0, count).round()
        for n in np.setdiff1d(range(len(cases)), kept):
            cases[n].add_marker("slow")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated():
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True, scope="module")
def _compiled_code_released():
    yield
    jax.clear_caches()
    shared_context.cache_clear()
    gc.collect()


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(params=["bfloat16", "float32", "float64"])
def dtype(request):
    jax.config.update("jax_enable_x64", request.param == "float64")
    return request.param
