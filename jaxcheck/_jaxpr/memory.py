"""How much memory there is, and the refusal of work that needs more."""

import os
from collections.abc import Callable
from typing import Any

from jaxcheck._errors import UsageError
from jaxcheck._jaxpr import hardware
from jaxcheck._jaxpr.precision import FLOAT64

ASSUMED_FREE = 4 * 2**30
# The bytes that the host holds for each coordinate of a model that it has gathered: the leaves,
# their moves, and the gradients of several runs.
GATHERED = 64


class NoRoom(UsageError):
    """Work was refused before it began, since it would not fit. `need` says by how much."""

    def __init__(self, need: str, remedy: str) -> None:
        super().__init__(f"The check {need}. {remedy}")
        self.need = need

    def __reduce__(self) -> Any:
        return UsageError, self.args


def to_spare() -> int:
    """The bytes on the current device that batches may be planned for."""
    # Half of a CPU's memory, since what is "free" leaves out the page cache and varies by run.
    is_host = hardware.current_device().platform == "cpu"
    return _free() or (_of_host() // 2 if is_host else 0) or ASSUMED_FREE


def lack_on_host(size: float) -> str:
    """What is wanted and what there is, if this many bytes would not fit."""
    return _lack("host", size, _of_host())


def require_to_gather(coordinates: int) -> None:
    if need := lack_on_host(GATHERED * coordinates):
        raise NoRoom(need, "Check fewer leaves at a time, with wrt=.")


def remedy() -> str:
    """For a device that cannot hold one evaluation, or one gradient."""
    narrower = ["pass widen='float32' with x64 off"] * (hardware.widest() == FLOAT64)
    remedies = ["give f a smaller batch", *narrower, "shard the arguments over more devices"]
    return (
        f"It holds the intermediate values of f and of its gradient in {hardware.widest()}. "
        f"To need less, {', or '.join(remedies)}."
    )


def fitting(jitted: Any) -> Callable[..., Any]:
    """The function, which first asks the compiler what it needs. A CPU would only be killed."""
    is_checked = False

    def run(*args: Any) -> Any:
        nonlocal is_checked
        if not is_checked and (usage := jitted.lower(*args).compile().memory_analysis()):
            needed = usage.temp_size_in_bytes + usage.output_size_in_bytes
            need = _lack("device", needed, _free())
            if not need and hardware.current_device().platform == "cpu":
                need = lack_on_host(needed + usage.argument_size_in_bytes)
            if need:
                raise NoRoom(need, remedy())
        is_checked = True
        return jitted(*args)

    return run


def _lack(where: str, needed: float, room: float) -> str:
    words = f"needs {_amount(needed)} on the {where}, which has {_amount(room)}"
    return words if 0 < room < needed else ""


def _free() -> int:
    """On the current device, or 0 if it does not say."""
    stats = hardware.current_device().memory_stats() or {}
    limit = stats.get("bytes_limit", 0)
    return max(1, int(limit - stats.get("bytes_in_use", 0))) if limit > 0 else 0


def _of_host() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0


def _amount(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e10 else f"{size / 1e9:.2g} GB"
