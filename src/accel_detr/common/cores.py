"""How many cores this process may keep busy."""

import os
from functools import cache

import loky

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def available_cores() -> int:
    """Return the number of cores, within the affinity mask and a container's CPU quota, which is rounded up."""
    return loky.cpu_count()


@cache
def limit_torch_threads() -> None:
    """Give torch no more threads than there are available cores, unless a variable sets their number.

    torch counts the host's cores, and a container would be throttled for using them. This acts once in a process, so
    a later `torch.set_num_threads` stands.
    """
    import torch  # not before a command runs

    if not any(map(os.environ.get, _THREAD_VARIABLES)) and torch.get_num_threads() > available_cores():
        torch.set_num_threads(available_cores())
