"""Channels-last convolutions. Bias, residual and activation take one pass of our own, or run inside cuDNN's kernel.

cuDNN's fused kernel has been much slower than its plain one for some shapes, so it runs only where it has won a timing.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.backend import FusedConv
from accel_detr.cuda import kernels, layers
from accel_detr.reference.convolution import FoldedConv

_IN_PLACE = {None: lambda y: y, "relu": F.relu_, "silu": partial(F.silu, inplace=True), "gelu": F.gelu}
_TIMED_CALLS, _HEAD_START_CYCLES = 4, 2_000_000
_WON, _LOST, _NO_ENGINE = "was faster", "was slower", "had no engine"
#: Kind of convolution and size of input -> how cuDNN's fused kernel did.
_verdicts: dict[Hashable, str] = {}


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


def summary() -> str | None:
    """Summarise how cuDNN's fused convolution did in this process's timings. Return None if there were none."""
    counts = ", ".join(f"{verdict} for {count}" for verdict, count in Counter(_verdicts.values()).items())
    return f"cuDNN's fused convolution {counts} of the shapes timed" if counts else None


class CudaConv:
    def __init__(self, conv: FoldedConv, in_cudnn: bool) -> None:
        self._conv = conv
        self._geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self._in_cudnn = in_cudnn
        weight = conv.weight
        self._kind = (weight.device, weight.dtype, weight.shape, *self._geometry)
        self._has_epilogue = layers.fits_epilogue(weight) and kernels.is_usable(layers.KERNEL, weight.device)

    def __call__(self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        x = x.to(self._conv.weight.dtype, memory_format=torch.channels_last)
        shape = self._conv.output_shape(x)
        if residual is not None and (residual.shape != shape or residual.dtype != x.dtype):
            return self._conv(x, residual)
        if self._in_cudnn and _may_take_any_kernel():
            # Sizes within a factor of two share a verdict, so that photos of every size cause few timings.
            key = (self._kind, residual is None, x.numel().bit_length())
            try:
                if key not in _verdicts and not torch.cuda.is_current_stream_capturing():
                    fused, plain = (partial(route, x, residual) for route in (self.run_in_cudnn, self._run_plainly))
                    _verdicts[key] = _WON if _cudnn_is_faster(fused, plain, x.device) else _LOST
                if _verdicts.get(key) == _WON:
                    return self.run_in_cudnn(x, residual)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                if torch.cuda.is_current_stream_capturing():  # the capture is spoilt, which says nothing of cuDNN
                    raise
                _verdicts[key] = _NO_ENGINE
        return self._run_plainly(x, residual)

    def _run_plainly(self, x: Tensor, residual: Tensor | None) -> Tensor:
        conv = self._conv
        if not self._has_epilogue:
            y = F.conv2d(x, conv.weight, conv.bias, *self._geometry)
            return _IN_PLACE[conv.activation](y if residual is None else y.add_(residual))  # type: ignore[operator]
        y = F.conv2d(x, conv.weight, None, *self._geometry).contiguous(memory_format=torch.channels_last)
        if conv.has_bias or conv.activation or residual is not None:
            layers.finish_convolution(y, conv.bias, residual, conv.activation)
        return y

    def run_in_cudnn(self, x: Tensor, residual: Tensor | None) -> Tensor:
        weight, bias = self._conv.weight, self._conv.bias
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *self._geometry)
        residual = residual.contiguous(memory_format=torch.channels_last)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *self._geometry)


def _may_take_any_kernel() -> bool:
    """Tell whether cuDNN is on and need not be deterministic.

    torch does not ask the fused operators to be deterministic, and a choice by timing is not either.
    """
    cudnn = torch.backends.cudnn
    return cudnn.enabled and not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())


def _cudnn_is_faster(fused: Callable[[], Tensor], plain: Callable[[], Tensor], device: torch.device) -> bool:
    stream, events = torch.cuda.current_stream(device), []
    with torch.cuda.device(device):
        for route in (fused, plain):  # the first call of each makes its plan
            route()
        # Keeps the GPU busy while the calls queue up. Otherwise this would time Python.
        getattr(torch.cuda, "_sleep", lambda cycles: None)(_HEAD_START_CYCLES)
        for route in (fused, plain) * _TIMED_CALLS:
            events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            events[-1][0].record(stream)
            route()
            events[-1][1].record(stream)
    events[-1][1].synchronize()
    times = [start.elapsed_time(end) for start, end in events]
    return min(times[0::2]) < min(times[1::2])


@cache
def _cudnn_is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether cuDNN's two fused convolution operators give right results for this device and type.

    They are undocumented, and what they support depends on the cuDNN release.
    """

    def wave(*shape: int) -> Tensor:
        values = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device=device).sin().view(shape)
        return values.to(dtype, memory_format=torch.channels_last if len(shape) == 4 else torch.contiguous_format)

    x, conv = wave(2, 8, 5, 6), FoldedConv(wave(16, 8, 3, 3) / 4, wave(16), (1, 1), (1, 1), (1, 1), 1, "relu")
    fused = CudaConv(conv, True)
    try:
        for residual in (None, wave(2, 16, 5, 6)):
            expected = conv(x, residual)
            # Without a residual, torch passes the uninitialised output times 0. This leaves NaN where that will be.
            poison = [torch.full_like(expected, math.nan) for _ in range(16)]
            del poison
            if not torch.allclose(fused.run_in_cudnn(x, residual).float(), expected.float(), 0.03, 0.03):
                return False
    except torch.OutOfMemoryError:  # no verdict, and none is cached
        raise
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True
