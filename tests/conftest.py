import os
import shutil
import tempfile

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile with XLA's default options")


def pytest_configure(config):
    """Most of the time goes on compiling. XLA's rewrites stay on, but LLVM's are skipped."""
    if not config.getoption("optimise"):
        flags = [
            "--xla_backend_optimization_level=0",
            "--xla_llvm_disable_expensive_passes=true",
            "--xla_cpu_parallel_codegen_split_count=1",
            *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
        ]
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    cache = tempfile.mkdtemp(prefix="jaxcheck-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache))
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)


@pytest.fixture(autouse=True)
def _isolated():
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True, scope="module")
def _compiled_code_released():
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(params=["bfloat16", "float32", "float64"])
def dtype(request):
    jax.config.update("jax_enable_x64", request.param == "float64")
    return request.param
