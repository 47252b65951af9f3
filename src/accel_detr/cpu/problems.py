"""Mirrors csrc/problems.h: what the dense kernels are asked to do."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.cpu.native import fields

#: What the operators' `window` lists.
WINDOW = ("taps_y", "taps_x", "stride_y", "stride_x", "pad_y", "pad_x", "dilation_y", "dilation_x", "depth")
_FEWEST_ZEROS = 16  # in floats: room for a pixel of few channels that was packed for int8

_zeros_by_count: dict[int, Any] = {}


def _zeros(count: int) -> int:
    """Never replaced or freed, since another thread's kernel may be reading them."""
    return ctypes.addressof(_zeros_by_count.get(count) or _zeros_by_count.setdefault(count, (ctypes.c_float * count)()))


class Numbers(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("is_bf16", ctypes.c_int64))

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.data_ptr(), tensor.dtype == torch.bfloat16)


class Convolution(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int64, "batch height width channels out_height out_width out_channels"),
        *fields(ctypes.c_int64, f"{' '.join(WINDOW)} activation"),
        *fields(Numbers, "input residual output"),
        *fields(ctypes.c_void_p, "weights bias gains zeros"),
    )

    def __init__(
        self,
        x: Tensor,
        output: Tensor,
        window: Sequence[int],
        activation: int = 0,
        residual: Tensor | None = None,
        **operands: Tensor | None,
    ) -> None:
        """`x` and `output` are [B,H,W,C]."""
        addresses = {name: tensor.data_ptr() for name, tensor in operands.items() if tensor is not None}
        super().__init__(activation=activation, **dict(zip(WINDOW, window, strict=True)), **addresses)
        self.batch, self.height, self.width, self.channels = x.shape
        _, self.out_height, self.out_width, self.out_channels = output.shape
        self.input, self.output = Numbers(x), Numbers(output)
        self.zeros = _zeros(max(self.depth, _FEWEST_ZEROS))
        if residual is not None:
            self.residual = Numbers(residual)


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *fields(ctypes.c_int64, "batch_stride head_stride row_stride"))


class Attention(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int64, "batch heads queries keys depth width"),
        *fields(Heads, "query key value mask"),
        ("output", ctypes.c_void_p),
        ("scale", ctypes.c_float),
    )

    def __init__(self, output: Tensor, scale: float, **inputs: Any) -> None:
        heads = {name: Heads(t.data_ptr(), *t.stride()[:3]) for name, t in inputs.items() if t is not None}
        super().__init__(output=output.data_ptr(), scale=scale, **heads)
        self.batch, self.queries, self.heads, self.width = output.shape
        self.keys, self.depth = inputs["key"].shape[2:]
