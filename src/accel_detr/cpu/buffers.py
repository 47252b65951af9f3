"""Memory for large tensors that is used again and again.

The C allocator hands large blocks back to the system, and every forward then pays a page fault for each 4 KB of them.
"""

import contextlib
import ctypes
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_detr.common.locks import PerProcessLock
from accel_detr.cpu import recording

_LINE = 64  # bytes in a cache line
#: Tensors with fewer elements are left to the C allocator, which reuses small blocks well.
SMALLEST_POOLED = 2**18
#: A block that has served none of this many requests, which is several forwards, goes back to the system.
_PATIENCE = 1024
_this_thread = threading.local()


def _aligned(count: int) -> Any:
    """Allocate `count` bytes that start on a cache line. NumPy asks Linux for huge pages, and torch does not."""
    memory = np.empty(count + _LINE, np.uint8)
    start = -memory.ctypes.data % _LINE
    return memory[start : start + count]


def _as_tensor(memory: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor over `memory`, which stays alive until the last view is gone.

    The tensor is detached, since autograd restricts edits of views.
    """
    return torch.frombuffer(memory, dtype=dtype).view(shape).detach()


def _trim_heap() -> None:
    """Give the free memory of glibc's heap back to the system.

    Folding and packing leave freed copies of the weights all over it, which would stay resident.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def for_one_call() -> Iterator[None]:
    """Make `lasting` allocate from the pool inside this block, for packed weights that serve only one call."""
    _this_thread.is_brief = True
    try:
        yield
    finally:
        _this_thread.is_brief = False


def lasting(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialised tensor outside any pool, for weights."""
    if getattr(_this_thread, "is_brief", False):
        return empty(*shape, dtype=dtype)
    if math.prod(shape) * dtype.itemsize >= SMALLEST_POOLED:
        _trim_heap()
    return _as_tensor(_aligned(math.prod(shape) * dtype.itemsize), shape, dtype)


class _Block:
    """One allocation that leases out parts of itself. Sizes are in bytes."""

    def __init__(self, count: int) -> None:
        self._memory = _aligned(count)
        self._leases: list[tuple[int, int, weakref.ref[Any]]] = []  # start and end, in order
        self.served_lately = False

    def lease(self, count: int) -> Any:
        """Lease `count` bytes from the first gap that is large enough. Return None if there is no such gap."""
        self._leases = [lease for lease in self._leases if lease[2]() is not None]
        start = 0
        for index, (limit, end, _) in enumerate([*self._leases, (self.size(), 0, None)]):
            if start + count <= limit:
                part = self._memory[start : start + count]
                self._leases.insert(index, (start, start + count + -count % _LINE, weakref.ref(part)))
                self.served_lately = True
                return part
            start = end
        return None

    def is_idle(self) -> bool:
        return all(lease[2]() is None for lease in self._leases)

    def size(self) -> int:
        return len(self._memory)


class Pool:
    """Allocates tensors from reusable blocks of memory.

    Memory is reused only when nothing refers to it any more, so tensors may be kept, or passed between threads.
    """

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._requests = 0
        self._lock = PerProcessLock()

    def size(self, dtype: torch.dtype = torch.float32) -> int:
        """Return how many elements of this type the pool has room for, whether in use or not."""
        return sum(block.size() for block in self._blocks) // dtype.itemsize

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if math.prod(shape) < SMALLEST_POOLED:
            return torch.empty(shape, dtype=dtype, device="cpu")
        tensor = _as_tensor(self._lease(math.prod(shape) * dtype.itemsize), shape, dtype)
        if recording.current.recorder is not None:  # which sees only torch's own allocations
            recording.current.recorder.add_buffer(tensor)
        return tensor

    def _lease(self, count: int) -> Any:
        with self._lock():
            self._requests += 1
            if self._requests % _PATIENCE == 0:
                self._drop_unused_blocks()
            for block in self._blocks:  # oldest first, so that results which the user keeps gather in few blocks
                memory = block.lease(count)
                if memory is not None:
                    return memory
            # Idle blocks have just proved too small. Without them, the pool stays near the size that is in use.
            self._blocks = [*(block for block in self._blocks if not block.is_idle()), _Block(count)]
            return self._blocks[-1].lease(count)

    def _drop_unused_blocks(self) -> None:
        self._blocks = [block for block in self._blocks if block.served_lately or not block.is_idle()]
        for block in self._blocks:
            block.served_lately = False


_pools: "weakref.WeakValueDictionary[None, Pool]" = weakref.WeakValueDictionary()


def shared_pool() -> Pool:
    """Return the process's pool, which lives for as long as someone holds it.

    Packed weights hold it, so its memory is given back together with theirs.
    """
    return _pools.get(None) or _pools.setdefault(None, Pool())


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialised tensor, from the pool if there is one."""
    pool = _pools.get(None)
    return torch.empty(shape, dtype=dtype, device="cpu") if pool is None else pool.empty(*shape, dtype=dtype)
