"""The entry point `from_torch`."""

import importlib.util
from collections.abc import Callable
from typing import Any

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.foreign import TorchReference


def from_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a torch function or module a reference for `compare`.

    It gets the same arguments as tensors, and runs in float64 on the CPU, even where it casts to a
    narrower dtype or closes over narrower tensors. A module is copied now, with its weights and its
    mode, so call its `eval()` first.

    Returns:
        A function from arrays to NumPy arrays, whose gradient `compare` takes from torch.
    """
    if not callable(function):
        raise UsageError(f"from_torch needs a function or a module, not {type(function).__name__}.")
    if importlib.util.find_spec("torch") is None:
        raise UsageError("from_torch needs torch. Install it with: pip install torch")
    return TorchReference(function)
