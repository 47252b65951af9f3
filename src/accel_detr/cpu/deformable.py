"""Registers csrc/deformable_attention.cpp as the CPU kernel of the deformable attention operator."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from accel_detr.common import torch_ops
from accel_detr.cpu import buffers, native
from accel_detr.errors import InputError
from accel_detr.reference.deformable import check_arguments

VALUE_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
#: Pixel numbers are 32-bit, and the kernel steps two rows past a map before it tests them.
MAX_PIXELS = 2**29
_PACK_FROM_SAMPLES_PER_PIXEL = 8


class _Problem(ctypes.Structure):
    _fields_ = (
        *native.fields(ctypes.c_int64, "batch pixels heads channels queries points value_type discrete"),
        *native.fields(ctypes.c_void_p, "widths heights starts value locations weights"),
    )


class _Gradients(ctypes.Structure):
    _fields_ = native.fields(ctypes.c_void_p, "output value locations weights")


@lru_cache(maxsize=64)
def _level_tables(sizes: tuple[int, ...], points: tuple[int, ...]) -> tuple[ctypes.Array[ctypes.c_int32], ...]:
    """Return three C arrays: the width, height and first pixel of each point's level."""
    columns: tuple[list[int], ...] = ([], [], [])
    start = 0
    for height, width, count in zip(sizes[0::2], sizes[1::2], points, strict=True):
        level = (width, height, start) if height * width else (0, 0, start)
        for column, entry in zip(columns, level, strict=True):
            column += [entry] * count
        start += height * width
    return tuple((ctypes.c_int32 * len(column))(*column) for column in columns)


def _describe(
    value: Tensor, sizes: Sequence[int], locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
) -> _Problem:
    check_arguments(value, list(zip(sizes[0::2], sizes[1::2], strict=True)), locations, weights, points)
    if value.dtype not in VALUE_TYPES or value.shape[1] > MAX_PIXELS:
        raise InputError(
            f"The CPU kernel cannot take a {value.dtype} value of shape {list(value.shape)}. "
            "Call accel_detr.ops.deformable_attention, which can."
        )
    tables = _level_tables(tuple(sizes), tuple(points))
    tensors = (value.contiguous(), _floats(locations), _floats(weights))
    problem = _Problem(
        *value.shape,
        locations.shape[1],
        sum(points),
        VALUE_TYPES[value.dtype],
        discrete,
        *map(ctypes.addressof, tables),
        *(tensor.data_ptr() for tensor in tensors),
    )
    problem.owners = (tables, tensors)  # keeps what the pointers point to alive
    return problem


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def _forward(
    value: Tensor, sizes: Sequence[int], locations: Tensor, weights: Tensor, points: Sequence[int], discrete: bool
) -> Tensor:
    problem = _describe(value, sizes, locations, weights, points, discrete)
    output = buffers.empty(problem.batch, problem.queries, problem.heads * problem.channels)
    rereads = problem.queries * problem.points >= _PACK_FROM_SAMPLES_PER_PIXEL * problem.pixels
    packed = value.new_empty(problem.pixels, problem.channels) if rereads else None
    native.library().deformable_attention_forward(
        ctypes.byref(problem),
        ctypes.byref(native.threads()),
        ctypes.c_void_p(output.data_ptr()),
        ctypes.c_void_p(None if packed is None else packed.data_ptr()),
    )
    return output.to(value.dtype)


def _backward(
    grad_output: Tensor,
    value: Tensor,
    sizes: Sequence[int],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    discrete: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    problem = _describe(value, sizes, locations, weights, points, discrete)
    upstream = _floats(grad_output).view(problem.batch, problem.queries, problem.heads * problem.channels)
    grad_value = value.new_zeros(value.shape, dtype=torch.float32)
    grad_locations, grad_weights = (t.new_empty(t.shape, dtype=torch.float32) for t in (locations, weights))
    gradients = _Gradients(*(t.data_ptr() for t in (upstream, grad_value, grad_locations, grad_weights)))
    native.library().deformable_attention_backward(
        ctypes.byref(problem), ctypes.byref(native.threads()), ctypes.byref(gradients)
    )
    return grad_value.to(value.dtype), grad_locations.to(locations.dtype), grad_weights.to(weights.dtype)


torch_ops.register_deformable_attention("cpu", _forward, _backward)
