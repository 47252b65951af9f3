"""Lets a caller that reads only some of a model's outputs spare it the rest."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accel_detr.engine import gate

_this_thread = threading.local()


@contextmanager
def only(names: tuple[str, ...] | None) -> Iterator[None]:
    """Make models return a dict of only these outputs inside the block. None asks for everything."""
    outer, _this_thread.names = names_now(), names
    try:
        yield
    finally:
        _this_thread.names = outer


def names_now() -> tuple[str, ...] | None:
    return None if gate.is_being_recorded() else getattr(_this_thread, "names", None)


def is_wanted(name: str) -> bool:
    names = names_now()
    return names is None or name in names


def trimmed(outputs: Any) -> Any:
    names = names_now()
    return outputs if names is None else {name: outputs[name] for name in names}
