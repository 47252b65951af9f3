"""Binds the dense kernels in csrc/. Callers have checked that the tensors are in fp32, and their shapes and strides.

Each kernel is a private torch operator, so that profilers and dispatch modes see it.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.cpu import buffers, native

#: Mirrors csrc/activation.h.
ACTIVATION_CODES = {None: 0, "relu": 1, "silu": 2, "gelu": 3}
#: Mirrors csrc/convolution.cpp.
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


def _call(name: str, *arguments: Any) -> None:
    getattr(native.library(), name)(*map(_as_c, (*arguments, native.threads())))


def _call_with_workspace(name: str, problem: ctypes.Structure) -> None:
    library, threads, floats = native.library(), native.threads(), ctypes.c_int64()
    getattr(library, f"{name}_workspace")(*map(_as_c, (problem, floats, threads)))
    workspace = buffers.empty(floats.value)
    getattr(library, name)(*map(_as_c, (problem, workspace, threads)))


def channels_last(x: Tensor) -> Tensor:
    """[B,C,H,W] -> contiguous [B,H,W,C]."""
    return x.permute(0, 2, 3, 1).contiguous()


def channels_first(output: Tensor) -> Tensor:
    """The reverse, without a copy. Detached, since autograd restricts edits of views."""
    return output.permute(0, 3, 1, 2).detach()


def panel_columns() -> int:
    return native.library().panel_columns()


def pack(matrix: Tensor, allocate: Callable[..., Tensor]) -> Tensor:
    """[columns, depth] -> the panels of csrc/tile.h."""
    (columns, depth), width = matrix.shape, panel_columns()
    panels = allocate(-(-columns // width), depth, width)
    _call("pack_panels", matrix, columns, depth, panels)
    return panels


def pack_for_winograd(matrix: Tensor) -> Tensor:
    panels = pack(matrix, buffers.empty)
    count, depth, width = panels.shape
    spectra = buffers.lasting(36, count, depth // 9, width)
    _call("winograd_weights", panels, count * width, depth // 9, spectra)
    return spectra


class _Convolution(ctypes.Structure):
    """Mirrors csrc/convolution.h."""

    _fields_ = (("numbers", ctypes.c_int64 * 17), ("tensors", ctypes.c_void_p * 6))


#: x [B,H,W,C]; residual and output [B,h,w,K]; window: taps, stride, padding and dilation, each as y, x; then depth.
_CONVOLUTION = (
    "Tensor x, Tensor weights, Tensor? bias, Tensor? residual, Tensor(a!) output, int[] window, int activation"
)


def _addresses(*tensors: Tensor | None) -> tuple[int | None, ...]:
    return tuple([None if tensor is None else tensor.data_ptr() for tensor in tensors])


_zeros_by_count: dict[int, Any] = {}


def _zeros(count: int) -> Any:
    """Never replaced or freed, since another thread's kernel may be reading them."""
    return _zeros_by_count.get(count) or _zeros_by_count.setdefault(count, (ctypes.c_float * count)())


def _describe(
    x: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    output: Tensor,
    window: Sequence[int],
    activation: int,
) -> _Convolution:
    addresses = (*_addresses(x, weights, bias, residual, output), ctypes.addressof(_zeros(window[-1])))
    return _Convolution((*x.shape, *output.shape[1:], *window, activation), addresses)


@_operator(_CONVOLUTION)
def convolve(*arguments: Any) -> None:
    _call("convolve", _describe(*arguments))


@_operator(_CONVOLUTION)
def convolve_winograd(*arguments: Any) -> None:
    _call_with_workspace("convolve_winograd", _describe(*arguments))


@_operator("Tensor x, Tensor(a!) output, int[] window")
def max_pool(x: Tensor, output: Tensor, window: Sequence[int]) -> None:
    _call("max_pool", _describe(x, None, None, None, output, (*window, 1, 1, 0), 0))


@_operator("Tensor x, Tensor weight, Tensor? bias, Tensor(a!) output, int activation")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor, activation: int) -> None:
    """A 1x1 convolution over one row of pixels."""
    columns, depth = weight.shape
    rows = x.numel() // depth
    numbers = (1, 1, rows, depth, 1, rows, columns, 1, 1, 1, 1, 0, 0, 1, 1, depth, activation)
    _call_with_workspace("linear", _Convolution(numbers, _addresses(x, weight, bias, None, output)))


@_operator("Tensor x, Tensor? residual, Tensor gain, Tensor shift, float eps, Tensor(a!) output")
def add_layer_norm(x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float, output: Tensor) -> None:
    _call("add_layer_norm", x, residual, gain, shift, eps, output, x.numel() // len(gain), len(gain))


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


class _Attention(ctypes.Structure):
    """Mirrors csrc/attention.cpp."""

    _fields_ = (
        ("sizes", ctypes.c_int64 * 6),
        ("inputs", _Heads * 4),
        ("output", ctypes.c_void_p),
        ("scale", ctypes.c_float),
    )


@_operator("Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, Tensor(a!) output")
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, output: Tensor) -> None:
    sizes = (*query.shape[:3], *key.shape[2:], value.shape[3])
    inputs = tuple(_Heads() if t is None else _Heads(t.data_ptr(), t.stride()[:3]) for t in (query, key, value, mask))
    _call_with_workspace("attention", _Attention(sizes, inputs, output.data_ptr(), scale))


def repeat_multiply_add(steps: int) -> float:
    """Keeps every thread's arithmetic units full, for benchmarks. Returns the number of floating-point operations."""
    flops = ctypes.c_double()
    _call("repeat_multiply_add", steps, 0.5, flops)
    return flops.value
