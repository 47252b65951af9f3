"""In lazy mode the bridge has one pending graph and one capture for the whole process, so threads take turns.

A thread's `mark_step` would otherwise cut another's graph at random, or be recorded in its capture.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accel_detr.common.locks import PerProcessLock

_lock = PerProcessLock()
_postponed: deque[Callable[[], None]] = deque()
BRIDGE_GRAPHS = "habana_frameworks.torch.hpu.graphs"


@contextmanager
def turn() -> Iterator[None]:
    with _lock():
        yield
    _catch_up()


def outside_captures(work: Callable[[], None]) -> None:
    """Run `work` now, or when the current turn is over. This never blocks, since finalisers call it."""
    _postponed.append(work)
    _catch_up()


def _catch_up() -> None:
    if _postponed and _lock().acquire(blocking=False):
        try:
            while _postponed and graph_wrapper_caller() is None:
                _postponed.popleft()()
        finally:
            _lock().release()


def graph_wrapper_caller() -> str | None:
    """Return the name of the module that called the bridge's graph code, or None if this thread is not inside it.

    This reads the call stack, since the bridge cannot be asked.
    """
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != BRIDGE_GRAPHS:
        frame = frame.f_back
    if frame is None:
        return None
    while frame is not None and frame.f_globals.get("__name__", "").startswith((BRIDGE_GRAPHS, "torch.")):
        frame = frame.f_back
    return "" if frame is None else frame.f_globals.get("__name__", "")
