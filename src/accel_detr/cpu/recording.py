"""How the kernels reach the recorder of a graph, if this thread has one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _State(threading.local):
    #: The `graphs.recorder.Recorder` that is told of each launch and allocation.
    recorder: Any = None


current = _State()


@contextmanager
def by(recorder: Any) -> Iterator[None]:
    """Send this thread's work to `recorder` inside the block. None pauses the recording."""
    outer, current.recorder = current.recorder, recorder
    try:
        yield
    finally:
        current.recorder = outer
