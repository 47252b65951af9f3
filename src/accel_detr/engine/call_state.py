"""What the modules of a model know of the call that they are in. Each thread has its own."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from accel_detr.common.precision import Precision


class _CallState(threading.local):  # not a ContextVar, which torch.compile cannot read
    def __init__(self) -> None:
        #: The outputs that the caller reads. None stands for all.
        self.requested_outputs: tuple[str, ...] | None = None
        #: The precision that islands switch autocast on for.
        self.island_precision: Precision | None = None
        #: While a graph is recorded: the shape cache's tensors that it reads, and must keep alive.
        self.held_constants: dict[Hashable, Any] | None = None
        #: Whether a hook or the caller can see the feature maps.
        self.is_observed = False


current = _CallState()


@contextmanager
def changed(**values: Any) -> Iterator[None]:
    """Give fields of the state these values inside the block."""
    outer = {name: getattr(current, name) for name in values}
    vars(current).update(values)
    try:
        yield
    finally:
        vars(current).update(outer)
