"""Locks that a fork cannot leave locked."""

from __future__ import annotations  # RLock is a function at run time

import os
import threading


class PerProcessLock:
    """A reentrant lock for each process, used as `with lock():`.

    A forked child gets a new one, since the thread that held its parent's does not exist there.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())
