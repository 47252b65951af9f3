"""Keeps the batch free in `torch.jit.trace`, and so in the older ONNX exporter."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FreeLengths(TorchFunctionMode):
    """Replaces `unflatten` with `reshape`. The older ONNX exporter treats the shape after `unflatten` as a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (Tensor.unflatten, torch.unflatten) or kwargs:
            return func(*args, **(kwargs or {}))
        tensor, axis, lengths = args
        axis %= tensor.ndim
        return tensor.reshape(*tensor.shape[:axis], *lengths, *tensor.shape[axis + 1 :])
