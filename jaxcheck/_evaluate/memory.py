"""How much memory there is, and the refusal of work that needs more."""

import os

from jaxcheck._evaluate.compiling import OutOfMemory
from jaxcheck._jaxpr import hardware

ASSUMED_FREE = 4 * 2**30
# Bytes for each coordinate of a model whose wide leaves and gradients are stored: on its devices,
# and on the host, which also holds the moves and the spreads of several runs.
ON_DEVICE, ON_HOST = 32, 64


class NoRoom(OutOfMemory):
    """Work was refused before it began, since it would not fit."""


def of_device() -> int:
    """The bytes that are free on the current device."""
    device = hardware.current_device()
    stats = device.memory_stats() or {}
    if stats.get("bytes_limit", 0) > 0:
        return int(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
    # The host's memory says nothing of an accelerator's.
    return of_host() if device.platform == "cpu" else ASSUMED_FREE


def of_host() -> int:
    try:
        # Half of all memory, since what is "free" leaves out the page cache and varies by run.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError, OSError):
        return ASSUMED_FREE


def amount(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e10 else f"{size / 1e9:.2g} GB"
