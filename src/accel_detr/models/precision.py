"""The parts of a half-precision model that stay in fp32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from accel_detr.models.override import Override
from accel_detr.tensors import first_parameter, map_tensors

HALF_TYPES = (torch.bfloat16, torch.float16)


def is_autocasting(device: torch.device) -> bool:
    return device.type not in ("meta", "lazy") and torch.is_autocast_enabled(device.type)


def compute_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """The type that a convolution or linear layer would run in right now."""
    return torch.get_autocast_dtype(device.type) if is_autocasting(device) and stored != torch.float64 else stored


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))


class Float32Head(Override):
    """Runs in the type of its own weights. bf16 has 8 bits of precision: 2 pixels in an image that is 1,000 wide."""

    summary = "heads kept in fp32"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][0]  # noqa: RUF015
        weight = first_parameter(self)
        dtype = weight.dtype if weight is not None and weight.is_floating_point() else widened(x.dtype)
        args, kwargs = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
        with without_autocast(x.device):
            return super().forward(*args, **kwargs)


def float32_loss(loss_function: Callable[..., Any]) -> Callable[..., Any]:
    def loss_in_float32(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_autocasting(logits.device) and logits.dtype not in HALF_TYPES:
            return loss_function(logits, *args, **kwargs)
        with without_autocast(logits.device):
            return loss_function(widen(logits), *map_tensors(widen, args), **map_tensors(widen, kwargs))

    return loss_in_float32
