"""Channels-last convolutions, with bias, residual and ReLU inside cuDNN's kernel where it has one."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.backend import FusedConv
from accel_detr.reference.convolution import FoldedConv

_IN_PLACE = {None: lambda y: y, "relu": F.relu_, "silu": partial(F.silu, inplace=True), "gelu": F.gelu}


def fuse(conv: FoldedConv) -> FusedConv:
    conv = replace(conv, weight=conv.weight.contiguous(memory_format=torch.channels_last))
    # Reading this also waits for the folding, so any stream may use the weights. cuDNN's ReLU may turn NaN into 0.
    healthy = conv.is_finite()
    # Its tensor-core kernels need channels in eights.
    suits = conv.activation == "relu" and conv.groups == 1 and not any(side % 8 for side in conv.weight.shape[:2])
    usable = (
        suits and healthy and torch.backends.cudnn.enabled and _cudnn_is_right(conv.weight.device, conv.weight.dtype)
    )
    return CudaConv(conv, usable)


class CudaConv:
    def __init__(self, conv: FoldedConv, in_cudnn: bool) -> None:
        self._conv = conv
        self._geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self._in_cudnn = in_cudnn

    def __call__(self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        conv = self._conv
        x = x.to(conv.weight.dtype).contiguous(memory_format=torch.channels_last)
        shape = conv.output_shape(x)
        plain_sum = residual is None or (residual.shape == shape and residual.dtype == x.dtype)
        if self._in_cudnn and plain_sum:
            try:
                return self.run_in_cudnn(x, residual)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # cuDNN has no engine for this shape
                self._in_cudnn = False
        y = F.conv2d(x, conv.weight, conv.bias, *self._geometry)
        if residual is not None:
            y = y.add_(residual) if plain_sum else y + residual
        return _IN_PLACE[conv.activation](y)  # type: ignore[operator]

    def run_in_cudnn(self, x: Tensor, residual: Tensor | None) -> Tensor:
        weight, bias = self._conv.weight, self._conv.bias
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *self._geometry)
        residual = residual.contiguous(memory_format=torch.channels_last)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *self._geometry)


@cache
def _cudnn_is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """These two operators are undocumented, and what they support depends on the cuDNN release."""

    def wave(*shape: int) -> Tensor:
        values = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device=device).sin().view(shape)
        return values.to(dtype, memory_format=torch.channels_last if len(shape) == 4 else torch.contiguous_format)

    x, conv = wave(2, 8, 5, 6), FoldedConv(wave(16, 8, 3, 3) / 4, wave(16), (1, 1), (1, 1), (1, 1), 1, "relu")
    try:
        return all(
            torch.allclose(CudaConv(conv, True).run_in_cudnn(x, other).float(), conv(x, other).float(), 0.03, 0.03)
            for other in (None, wave(2, 16, 5, 6))
        )
    except (AttributeError, RuntimeError, TypeError):
        return False
