"""The process's one copy of the kernel library, and the threads that it runs on."""

import ctypes
from functools import cache
from typing import Any

import torch

from accel_detr.common.locks import PerProcessLock
from accel_detr.cpu.build import load_library
from accel_detr.errors import BackendUnavailableError, KernelError

_lock = PerProcessLock()


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    """Return ctypes struct fields of one type, for names that are separated by spaces."""
    return [(name, kind) for name in names.split()]


class Threads(ctypes.Structure):
    """The fork-join function and the number of threads that a kernel runs on. Mirrors csrc/parallel.h."""

    _fields_ = (("fork_join", ctypes.c_void_p), ("count", ctypes.c_int64), ("team", ctypes.c_void_p))


def threads() -> Threads:
    return Threads(_torch_fork_join(), torch.get_num_threads())


@cache
def _torch_fork_join() -> int | None:
    try:  # a look-up in torch's library also searches those that it links
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


@cache
def _attempt() -> ctypes.CDLL | str:
    try:
        return load_library()
    except KernelError as error:
        return f"the C++ kernels are missing: {error}"


def problem() -> str | None:
    """Load the library, building it if need be. Return why that failed, or None."""
    with _lock():
        outcome = _attempt()
    return outcome if isinstance(outcome, str) else None


def library() -> ctypes.CDLL:
    with _lock():
        outcome = _attempt()
    if isinstance(outcome, str):
        raise BackendUnavailableError(f"Cannot run on the CPU, because {outcome}.")
    return outcome
