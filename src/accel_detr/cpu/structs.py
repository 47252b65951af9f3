"""Mirrors csrc/problems.h: what the dense kernels are asked to do."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from accel_detr.cpu.native import fields

#: What the operators' `window` lists.
WINDOW = ("taps_y", "taps_x", "stride_y", "stride_x", "pad_y", "pad_x", "dilation_y", "dilation_x", "depth")
_FEWEST_ZEROS = 16  # in floats: room for a pixel of few channels that was packed for int8

_zeros_by_count: dict[int, Any] = {}


def _zeros(count: int) -> int:
    """Return the address of `count` float zeros.

    They are never replaced or freed, since another thread's kernel may be reading them.
    """
    return ctypes.addressof(_zeros_by_count.get(count) or _zeros_by_count.setdefault(count, (ctypes.c_float * count)()))


class Numbers(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("is_bf16", ctypes.c_int64))

    @classmethod
    def of(cls, tensor: Tensor) -> "Numbers":
        return cls(tensor.data_ptr(), tensor.dtype == torch.bfloat16)


class Convolution(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int64, "batch height width channels out_height out_width out_channels"),
        *fields(ctypes.c_int64, f"{' '.join(WINDOW)} activation"),
        *fields(Numbers, "input residual output"),
        *fields(ctypes.c_void_p, "weights bias gains centre zeros"),
    )

    @classmethod
    def of(
        cls,
        x: Tensor,
        output: Tensor,
        window: Sequence[int],
        activation: int = 0,
        residual: Tensor | None = None,
        **operands: Tensor | None,
    ) -> "Convolution":
        """Describe a convolution of these tensors. `x` and `output` are [B,H,W,C], or for a linear layer [...,C]."""
        problem = cls.from_buffer_copy(_sizes(x.shape, output.shape, tuple(window), activation))
        problem.input, problem.output = Numbers.of(x), Numbers.of(output)
        if residual is not None:
            problem.residual = Numbers.of(residual)
        for name, tensor in operands.items():
            if tensor is not None:
                setattr(problem, name, tensor.data_ptr())
        return problem


@lru_cache(maxsize=1024)
def _sizes(x: Sequence[int], output: Sequence[int], window: Sequence[int], activation: int) -> Convolution:
    problem = Convolution(activation=activation, **dict(zip(WINDOW, window, strict=True)))
    x, output = (shape if len(shape) == 4 else (1, 1, math.prod(shape[:-1]), shape[-1]) for shape in (x, output))
    problem.batch, problem.height, problem.width, problem.channels = x
    _, problem.out_height, problem.out_width, problem.out_channels = output
    problem.zeros = _zeros(max(problem.depth, _FEWEST_ZEROS))
    return problem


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
