"""Which device the user's own run takes, and what its arithmetic is like."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

PLATFORMS_WITH_FLOAT64 = "cpu", "cuda", "rocm"

_native: contextvars.ContextVar[Any] = contextvars.ContextVar("jaxcheck_native", default=None)
_widest: contextvars.ContextVar[str] = contextvars.ContextVar("jaxcheck_widest", default="float64")


def chosen_device() -> Any:
    """The device of an enclosing `jax.default_device`, if there is one."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def current_device() -> Any:
    return chosen_device() or jax.local_devices()[0]


def users_device() -> Any:
    """It is not the current one while the host stands in for it."""
    return _native.get() or current_device()


@contextlib.contextmanager
def standing_in_for(device: Any) -> Iterator[None]:
    token = _native.set(device)
    try:
        yield
    finally:
        _native.reset(token)


def is_standing_in() -> bool:
    return _native.get() is not None


def widest() -> np.dtype[Any]:
    """The dtype that a widened replay holds its floats in."""
    return np.dtype(_widest.get())


@contextlib.contextmanager
def widening_to(dtype: Any) -> Iterator[None]:
    token = _widest.set(np.dtype(dtype).name)
    try:
        yield
    finally:
        _widest.reset(token)


def widely() -> contextlib.AbstractContextManager[Any]:
    """The setting for a widened replay. In float32, JAX rounds the host's float64 on its way in."""
    setting: contextlib.AbstractContextManager[Any] = jax.enable_x64(widest() == np.float64)
    return setting


def host() -> Any:
    """The CPU, or None if JAX_PLATFORMS leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def platform(device: Any) -> str:
    """The name that JAX lowers for. A device calls CUDA, ROCm and oneAPI all "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    version = device.client.platform_version.lower()
    return next((name for name in ("rocm", "oneapi") if name in version), "cuda")


def has_float64(device: Any) -> bool:
    return platform(device) in PLATFORMS_WITH_FLOAT64


def default_matmul_dtype() -> np.dtype[Any]:
    """A dtype as precise as a float32 matmul is by default on the user's device."""
    # TF32, on a GPU, has the ten bits of float16.
    return np.dtype({"cpu": "float32", "tpu": "bfloat16"}.get(platform(users_device()), "float16"))
