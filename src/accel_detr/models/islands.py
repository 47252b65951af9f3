"""Keeps coordinates out of an autocast that lowers even multiplication, as Gaudi's does.

The forwards that hold a model together do its geometry, so they run with autocast suspended. The blocks that they call
are islands, which turn it on again. A suspension is written into autocast's own state, as "off, without a cache",
because that state belongs to one thread and is restored when gradient checkpointing runs a block a second time.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from accel_detr.autocast import is_autocasting
from accel_detr.models.override import Override

#: Class names, less the family's prefix.
_GEOMETRIC = (
    "Model",
    "Encoder",
    "HybridEncoder",
    "Decoder",
    "PixelLevelModule",
    "PixelDecoder",
    "PixelDecoderEncoderOnly",
)


def suspended_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if not is_autocasting(device):  # others turn the cache off too, and the islands must not take that for our sign
        return (
            nullcontext()
            if torch.is_autocast_cache_enabled()
            else torch.autocast(device.type, enabled=False, cache_enabled=True)
        )
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type), enabled=False, cache_enabled=False)


class Island(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_autocast_cache_enabled():
            return super().__call__(*args, **kwargs)
        device_type = self._runtime.backend.device_type or "cpu"
        with torch.autocast(device_type, torch.get_autocast_dtype(device_type)):
            return super().__call__(*args, **kwargs)


def blocks_of(module: nn.Module, prefix: str) -> Iterator[nn.Module]:
    for child in module.children():
        name = type(child).__name__
        if (
            isinstance(child, nn.ModuleList | nn.ModuleDict)
            or name.removeprefix(prefix) in _GEOMETRIC
            or name == prefix + "ForObjectDetection"
        ):
            yield from blocks_of(child, prefix)
        else:
            yield child
