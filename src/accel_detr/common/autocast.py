"""Asks about autocast, and steps in and out of it."""

from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor

HALF_TYPES = (torch.bfloat16, torch.float16)


def is_autocasting(device: torch.device) -> bool:
    return device.type not in ("meta", "lazy") and torch.is_autocast_enabled(device.type)


def compute_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """Return the type that a convolution or linear layer would run in right now."""
    return torch.get_autocast_dtype(device.type) if is_autocasting(device) and stored != torch.float64 else stored


def autocast(device_type: str, dtype: torch.dtype | None, caches: bool | None = None) -> AbstractContextManager[Any]:
    """Return a `torch.autocast` context for `dtype`, or one that turns autocast off if `dtype` is None.

    It copies a cached one, because without a GPU, torch 2.7 searches the disk each time it makes one.
    """
    if torch.compiler.is_compiling():
        return torch.autocast(device_type, dtype, dtype is not None, caches)
    caches = torch.is_autocast_cache_enabled() if caches is None else caches
    return copy(_unused(device_type, dtype or torch.get_autocast_dtype(device_type), dtype is not None, caches))


@cache
def _unused(*settings: Any) -> torch.autocast:
    return torch.autocast(*settings)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return autocast(device.type, None) if is_autocasting(device) else nullcontext()


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(widened(tensor.dtype))
