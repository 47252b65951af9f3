"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
#: The files that hold the quota and its period, in cgroups v2 and v1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def cpu_quota() -> float | None:
    """Return how many cores' worth of time the container may use, or None if there is no such limit."""
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # without a limit, v2 has the word "max", and v1 has -1
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return None


def available_cores() -> int:
    """Return the number of cores within the affinity mask and the quota, which is rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, math.ceil(cpu_quota() or cores))


@cache
def limit_torch_threads() -> None:
    """Give torch no more threads than the quota allows, unless a variable sets their number.

    torch counts the host's cores, and a container would be throttled for using them. This acts once in a process, so
    a later `torch.set_num_threads` stands.
    """
    import torch  # not before a command runs

    quota = cpu_quota()
    if quota is None or any(map(os.environ.get, _THREAD_VARIABLES)):
        return
    if torch.get_num_threads() > math.ceil(quota):
        torch.set_num_threads(math.ceil(quota))
