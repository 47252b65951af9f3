"""Copies between host and GPU that wait for nothing but themselves. torch's allocator recycles the pinned memory."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor


def upload_stacked(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack the tensors and copy them to the GPU on a separate stream, which overlaps with the batch before."""
    pinned = torch.empty((len(tensors), *tensors[0].shape), dtype=tensors[0].dtype, device="cpu", pin_memory=True)
    torch.stack(list(tensors), out=pinned)
    consumer, copier = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copier):
        uploaded = pinned.to(device, non_blocking=True)
    consumer.wait_stream(copier)
    uploaded.record_stream(consumer)
    return uploaded


def download(tensor: Tensor) -> Callable[[], Tensor]:
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    pinned.copy_(tensor, non_blocking=True)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(tensor.device))

    def wait() -> Tensor:
        copied.synchronize()
        return pinned

    return wait


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # torch hands out its streams in turn. This priority has a pool of its own, so it is never the one being captured.
    return torch.cuda.Stream(device, priority=-1)
