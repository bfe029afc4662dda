import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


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
