"""Launches csrc/layers.cu: a layer norm with the sum before it."""

import ctypes
import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.watchers import is_dispatch_watched
from accel_detr.cuda import driver, kernels
from accel_detr.cuda.nvrtc import Variant
from accel_detr.reference.norm import SummedNorm

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_THREADS, _WIDTH, _MOST_CHANNELS = 128, 8, 1024


class Norm(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "residual", "gates", "gain", "shift", "output")),
        ("rows", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("channels", "x_type", "residual_type", "gain_type", "output_type")),
        *((name, ctypes.c_float) for name in ("eps", "limit")),
    )


def fits_norm(norm: SummedNorm, dtype: torch.dtype) -> bool:
    x, residual, gain, shift, _, gates, _ = norm
    if (
        gain.ndim != 1
        or x.shape[-1:] != gain.shape
        or gain.shape[0] % _WIDTH
        or not 0 < gain.shape[0] <= _MOST_CHANNELS
    ):
        return False
    if residual is not None and (residual.shape != x.shape or residual.dtype not in _TYPES):
        return False
    if gates is not None and (residual is None or (gates.dtype, gates.numel()) != (x.dtype, 2 * x.numel())):
        return False
    is_alike = (shift.shape, shift.dtype) == (gain.shape, gain.dtype) and gain.device == shift.device == x.device
    return is_alike and x.dtype in _TYPES and gain.dtype in _TYPES and dtype in _TYPES


def _normalise(module: driver.Module, norm: SummedNorm, dtype: torch.dtype) -> Tensor:
    x, residual, gain, shift, eps, gates, limit = norm
    tensors = [None if tensor is None else driver.aligned(tensor) for tensor in (x, residual, gates, gain, shift)]
    output, channels = x.new_empty(x.shape, dtype=dtype), x.shape[-1]
    rows = x.numel() // channels
    types = _TYPES[x.dtype], 0 if residual is None else _TYPES[residual.dtype], _TYPES[gain.dtype], _TYPES[dtype]
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    argument = Norm(*addresses, output.data_ptr(), rows, channels, *types, eps, limit)
    module.launch("layer_norm", -(-rows * 32 // _THREADS), _THREADS, argument, overlaps=True)
    return output


def _is_right(most_channels: int, module: driver.Module, device: torch.device) -> bool:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    pairs = []
    for dtype in _TYPES:
        for channels, gates, limit in ((24, draw(5, 48).to(dtype), 1.0), (most_channels, None, math.inf)):
            x, residual = draw(5, channels).to(dtype), draw(5, channels) + 3
            norm = SummedNorm(x, residual, draw(channels), draw(channels), 0.1, gates, limit)
            there = SummedNorm(*(value.to(device) if isinstance(value, Tensor) else value for value in norm))  # type: ignore[arg-type]
            pairs.append((_normalise(module, there, dtype), norm()))
    return all(torch.allclose(got.cpu().float(), wanted, torch.finfo(got.dtype).eps, 1e-4) for got, wanted in pairs)


@cache
def kernel_for(channels: int) -> kernels.Kernel:
    """Return the variant for rows of this length. Short rows need fewer registers, so more of them are in flight."""
    rounds = -(-channels // (32 * _WIDTH))
    variant = Variant("layers.cu", (f"ROUNDS={rounds}",))
    return kernels.Kernel(variant, ("layer_norm",), partial(_is_right, rounds * 32 * _WIDTH))


# As an operator, so that profilers, fake tensors and recorders see it.
def _layer_norm(*arguments: Any) -> Tensor:
    norm = SummedNorm(*arguments[:-1])
    return _normalise(kernels.module(kernel_for(norm.x.shape[-1]), norm.x.device), norm, arguments[-1])


_library = torch.library.Library("accel_detr_cuda", "FRAGMENT")
_library.define(
    "layer_norm(Tensor x, Tensor? residual, Tensor gain, Tensor shift, float eps, Tensor? gates, float limit, "
    "ScalarType dtype) -> Tensor"
)
_library.impl("layer_norm", _layer_norm, "CompositeExplicitAutograd")
torch.library.register_fake(
    "accel_detr_cuda::layer_norm", lambda x, *rest: x.new_empty(x.shape, dtype=rest[-1]), lib=_library
)


def layer_norm(norm: SummedNorm, dtype: torch.dtype) -> Tensor:
    if is_dispatch_watched():
        return torch.ops.accel_detr_cuda.layer_norm.default(*norm, dtype)
    return _layer_norm(*norm, dtype)  # the dispatcher takes longer than the kernel
