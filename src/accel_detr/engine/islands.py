"""Keeps coordinates out of an autocast that lowers even multiplication, as Gaudi's does.

The forwards that hold a model together do its geometry, so they run with autocast off. The blocks that they call are
islands, which turn it on again in the precision of the call.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from accel_detr.common.autocast import autocast
from accel_detr.common.precision import Precision
from accel_detr.engine.overrides import Override
from accel_detr.engine.runtime import Runtime

_this_thread = threading.local()


@contextmanager
def in_precision(runtime: Runtime, precision: Precision) -> Iterator[None]:
    if torch.is_grad_enabled():
        runtime.training_precision = precision
    outer, _this_thread.precision = getattr(_this_thread, "precision", None), precision
    try:
        yield
    finally:
        _this_thread.precision = outer


def precision_now(runtime: Runtime, device: torch.device) -> Precision:
    """Return the precision that a block would run in, even between islands, where autocast is off."""
    return getattr(_this_thread, "precision", None) or runtime.precision.in_effect(device)


class Island(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        precision = getattr(_this_thread, "precision", None)
        # Gradient checkpointing runs a block again during the backward, when its call is over.
        if precision is None and getattr(torch._C, "_current_graph_task_id", int)() != -1:
            precision = self._runtime.training_precision
        if precision is None or precision.dtype == torch.float32:
            return super().__call__(*args, **kwargs)
        with autocast(self._runtime.backend.device_type or "cpu", precision.dtype, caches=False):
            return super().__call__(*args, **kwargs)
