"""Keeps Python's garbage collector out of a command's start.

Importing torch and transformers makes a million objects that live until the exit. The collector would walk them
several times on the way, and again at the end: a fifth of the time that one photo takes.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

#: False in a program that calls `main` with arguments of its own, whose garbage must stay collectable.
owns_process = False


@contextmanager
def frozen_afterwards() -> Iterator[None]:
    """Pause garbage collection inside the block, then freeze all objects so that they are never collected."""
    if not (owns_process and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
