"""Describes copies and arithmetic on tensors with any strides, for csrc/elementwise.cpp."""

import ctypes
from enum import IntEnum

import torch
from torch import Tensor

from accel_detr.cpu.launch import Launch
from accel_detr.cpu.structs import Operand, Problem

_RANK = 6
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.bool: 2}
_OTHER_TYPE = 3


class Operation(IntEnum):
    COPY = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4
    #: a + b * c
    MULTIPLY_ADD = 5
    NEGATE = 6
    #: Of a number, and its lower and upper limit.
    CLAMP = 7
    WHERE = 8
    SIGMOID = 9
    #: Of a number, and how near to 0 and 1 it may come.
    LOGIT = 10
    SILU = 11
    GELU = 12


class Strided(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int64),
        ("size", ctypes.c_int64),
        ("strides", ctypes.c_int64 * _RANK),
        ("constant", ctypes.c_float),
    )


class Elementwise(Problem):
    _fields_ = (
        ("operation", ctypes.c_int64),
        ("lengths", ctypes.c_int64 * _RANK),
        ("count", ctypes.c_int64),
        ("tensors", Strided * 4),
    )


def launch_for(operation: Operation, output: Tensor, *inputs: Tensor | float) -> Launch | None:
    """Return the launch that writes the operation's result to `output`, or None if the kernel cannot.

    The inputs are numbers, or tensors that broadcast to the output.
    """
    tensors = [output, *(x.expand(output.shape) for x in inputs if isinstance(x, Tensor))]
    is_plain_copy = operation is Operation.COPY and len(tensors) == 2 and tensors[1].dtype == output.dtype
    if is_plain_copy:
        has_known_types = output.element_size() <= 8
    else:
        has_known_types = output.is_floating_point() and all(tensor.dtype in _TYPES for tensor in tensors)
    axes = _merged_axes(tensors)
    if not has_known_types or len(axes) > _RANK or not output.numel():
        return None

    unused = _RANK - len(axes)
    problem = Elementwise(operation, (*[1] * unused, *(length for length, _ in axes)), 1 + len(inputs))
    strides_of_each = iter(zip(*(strides for _, strides in axes), strict=True))
    for index, operand in enumerate((output, *inputs)):
        if not isinstance(operand, Tensor):
            problem.tensors[index].constant = operand
            continue
        size = operand.element_size()
        strides = (*[0] * unused, *(stride * size for stride in next(strides_of_each)))
        problem.tensors[index] = Strided(operand.data_ptr(), _TYPES.get(operand.dtype, _OTHER_TYPE), size, strides)
        field = Elementwise.tensors.offset + index * ctypes.sizeof(Strided)
        problem.operands.append(Operand(field, operand, is_written=index == 0))
    return Launch.of("elementwise", problem)._replace(name=operation.name.lower())


def _merged_axes(tensors: list[Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    """Return the fewest axes that cover the tensors, in the order of the first one's memory.

    Each has its length, and every tensor's stride along it.
    """
    strides = zip(*(tensor.stride() for tensor in tensors), strict=True)
    axes = [axis for axis in zip(tensors[0].shape, strides, strict=True) if axis[0] > 1]
    merged: list[tuple[int, tuple[int, ...]]] = []
    for length, steps in sorted(axes, key=lambda axis: -axis[1][0]):
        if merged and merged[-1][1] == tuple(length * step for step in steps):
            length *= merged.pop()[0]
        merged.append((length, steps))
    return merged or [(1, (0,) * len(tensors))]
