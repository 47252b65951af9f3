"""Keeps the coordinates, scores and losses of a half-precision model in fp32.

Heads and losses switch autocast off. Gaudi's autocast lowers even multiplication, so there the forwards that hold a
model together, and do its geometry, run with autocast off too. The blocks that they call are islands, which turn it on.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import HALF_TYPES, autocast, is_autocasting, widen, widened, without_autocast
from accel_detr.common.precision import Precision
from accel_detr.common.tensors import first_parameter, map_tensors
from accel_detr.engine import call_state
from accel_detr.engine.overrides import Override
from accel_detr.engine.runtime import Runtime


class Float32Head(Override):
    """A head that runs in the dtype of its own weights, with autocast off.

    bf16 has 8 bits of precision: 2 pixels in an image that is 1,000 wide.
    """

    summary = "heads kept in fp32"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][0]  # noqa: RUF015
        weight = first_parameter(self)
        dtype = weight.dtype if weight is not None and weight.is_floating_point() else widened(x.dtype)
        args, kwargs = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
        with without_autocast(x.device):
            return super().forward(*args, **kwargs)


def float32_loss(loss_function: Callable[..., Any], after_islands: bool = False) -> Callable[..., Any]:
    """Wrap a loss function so that it runs in at least fp32, with autocast off.

    `after_islands` forces the cast, because islands leave tensors in half precision although autocast is off.
    """

    def loss_in_float32(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (after_islands or is_autocasting(logits.device) or logits.dtype in HALF_TYPES):
            return loss_function(logits, *args, **kwargs)
        with without_autocast(logits.device):
            return loss_function(widen(logits), *map_tensors(widen, args), **map_tensors(widen, kwargs))

    return loss_in_float32


def islands_in(precision: Precision, runtime: Runtime) -> AbstractContextManager[None]:
    """Make islands run in this precision inside the block."""
    if torch.is_grad_enabled():
        runtime.training_precision = precision
    return call_state.changed(island_precision=precision)


def precision_now(runtime: Runtime, device: torch.device) -> Precision:
    """Return the precision that a block would run in, even between islands, where autocast is off."""
    return call_state.current.island_precision or runtime.precision.in_effect(device)


class Island(Override):
    """A block that switches autocast on for itself, in the precision of the model's call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        precision = call_state.current.island_precision
        # Gradient checkpointing runs a block again during the backward, when its call is over.
        if precision is None and getattr(torch._C, "_current_graph_task_id", int)() != -1:
            precision = self._runtime.training_precision
        if precision is None or precision.dtype == torch.float32:
            return super().__call__(*args, **kwargs)
        with autocast(self._runtime.backend.device_type or "cpu", precision.dtype, caches=False):
            return super().__call__(*args, **kwargs)
