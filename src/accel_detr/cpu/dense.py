"""Binds the dense kernels in csrc/. Callers have checked that the tensors are in fp32, and their shapes and strides.

Each kernel is a private torch operator, so that profilers and dispatch modes see it.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.cpu import buffers, native, table
from accel_detr.cpu.problems import Attention, Convolution

#: Mirrors csrc/activation.h.
ACTIVATION_CODES = {None: 0, "relu": 1, "silu": 2, "gelu": 3}
#: Mirrors csrc/convolution.h.
MAX_TAPS = 49


def _operator(arguments: str) -> Callable[[Callable[..., None]], Any]:
    def register(kernel: Callable[..., None]) -> Any:
        name = f"accel_detr_cpu::{kernel.__name__}"
        torch.library.define(name, f"({arguments}) -> ()")
        torch.library.impl(name, "cpu", kernel)
        return getattr(torch.ops.accel_detr_cpu, kernel.__name__).default

    return register


def _as_c(argument: Any) -> Any:
    if argument is None:
        return None
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(argument.data_ptr()) if isinstance(argument, Tensor) else ctypes.byref(argument)


def _call(function: Any, *arguments: Any) -> None:
    function(*map(_as_c, (*arguments, native.threads())))


def _call_with_workspace(kernels: Any, name: str, problem: ctypes.Structure) -> None:
    measure, threads = getattr(kernels, f"{name}_workspace"), native.threads()
    measure.restype = ctypes.c_int64
    workspace = buffers.empty(measure(*map(_as_c, (problem, threads))), dtype=torch.uint8)
    getattr(kernels, name)(*map(_as_c, (problem, workspace, threads)))


def channels_last(x: Tensor) -> Tensor:
    """[B,C,H,W] -> contiguous [B,H,W,C]."""
    return x.permute(0, 2, 3, 1).contiguous()


def channels_first(output: Tensor) -> Tensor:
    """The reverse, without a copy. Detached, since autograd restricts edits of views."""
    return output.permute(0, 3, 1, 2).detach()


def panel_columns() -> int:
    return table.rows()[0].tile_columns


def pack(matrix: Tensor, allocate: Callable[..., Tensor]) -> Tensor:
    """[columns, depth] -> the panels of csrc/fp32.h."""
    (columns, depth), width = matrix.shape, panel_columns()
    panels = allocate(-(-columns // width), depth, width)
    _call(table.rows()[0].pack, matrix, columns, depth, panels)
    return panels


def pack_for_winograd(matrix: Tensor) -> Tensor:
    panels = pack(matrix, buffers.empty)
    count, depth, width = panels.shape
    spectra = buffers.lasting(36, count, depth // 9, width)
    _call(native.library().winograd_weights, panels, count * width, depth // 9, spectra)
    return spectra


#: x [B,H,W,C]; residual and output [B,h,w,K]; window as in `problems.WINDOW`.
_CONVOLUTION = (
    "Tensor x, Tensor weights, Tensor? bias, Tensor? residual, Tensor(a!) output, int[] window, int activation"
)


def _describe(x: Tensor, weights: Tensor, bias: Any, residual: Any, output: Tensor, *settings: Any) -> Convolution:
    return Convolution(x, output, *settings, weights=weights, bias=bias, residual=residual)


@_operator(_CONVOLUTION)
def convolve(*arguments: Any) -> None:
    _call(table.rows()[0].convolve, _describe(*arguments))


@_operator(_CONVOLUTION)
def convolve_winograd(*arguments: Any) -> None:
    _call_with_workspace(native.library(), "convolve_winograd", _describe(*arguments))


@_operator("Tensor x, Tensor(a!) output, int[] window")
def max_pool(x: Tensor, output: Tensor, window: Sequence[int]) -> None:
    _call(native.library().max_pool, Convolution(x, output, (*window, 1, 1, 0)))


@_operator("Tensor x, Tensor weight, Tensor? bias, Tensor(a!) output, int activation")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor, activation: int) -> None:
    """A 1x1 convolution over one row of pixels."""
    x, output = (tensor.view(1, 1, -1, tensor.shape[-1]) for tensor in (x, output))
    problem = Convolution(x, output, (1, 1, 1, 1, 0, 0, 1, 1, x.shape[-1]), activation, weights=weight, bias=bias)
    _call_with_workspace(table.rows()[0], "linear", problem)


@_operator("Tensor x, Tensor? residual, Tensor gain, Tensor shift, float eps, Tensor(a!) output")
def add_layer_norm(x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float, output: Tensor) -> None:
    _call(native.library().add_layer_norm, x, residual, gain, shift, eps, output, x.numel() // len(gain), len(gain))


@_operator("Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, Tensor(a!) output")
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, output: Tensor) -> None:
    problem = Attention(output, scale, query=query, key=key, value=value, mask=mask)
    _call_with_workspace(table.rows()[0], "attention", problem)


def repeat_multiply_add(steps: int) -> float:
    """Keeps every thread's arithmetic units full, for benchmarks. Returns the number of floating-point operations."""
    flops = ctypes.c_double()
    _call(native.library().repeat_multiply_add, steps, 0.5, flops)
    return flops.value
