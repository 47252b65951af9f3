"""Asks about autocast, and steps out of it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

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
