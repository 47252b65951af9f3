"""How much memory a piece of work needs at its peak."""

import contextlib
import ctypes
import gc
from collections.abc import Callable
from pathlib import Path

import torch


def resident_megabytes(field: str = "VmRSS") -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def peak_growth(work: Callable[[], object], device: torch.device) -> float | None:
    """Run `work`, and return its peak memory in MB over what was in use before, or None if it cannot be measured."""
    gc.collect()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        work()
        return (module.max_memory_allocated() - before) / 2**20
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would be reused unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    before = resident_megabytes()
    work()
    return resident_megabytes("VmHWM") - before
