"""Binds the dense kernels in csrc/. Callers have checked the tensors' types, shapes and strides.

Each kernel is also a private torch operator, so that profilers and dispatch modes see it.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel_detr.cpu import buffers, kernel_table, native
from accel_detr.cpu.structs import Attention, Convolution, Numbers

#: Mirrors csrc/activation.h.
ACTIVATION_CODES = {None: 0, "relu": 1, "silu": 2, "gelu": 3}
#: Mirrors csrc/convolution.h.
MAX_TAPS = 49
#: Mirrors csrc/int8.h.
INT8_BLOCK = 32
#: Sums of up to this many products fit into 32 bits.
MAX_INT8_DEPTH = 2**31 // (255 * 127)


_count_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_is_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


def _register(name: str, arguments: str, kernel: Callable[..., None]) -> Any:
    torch.library.define(f"accel_detr_cpu::{name}", f"({arguments}) -> ()")
    torch.library.impl(f"accel_detr_cpu::{name}", "cpu", kernel)
    operator = getattr(torch.ops.accel_detr_cpu, name).default

    def call(*args: Any, **kwargs: Any) -> None:
        # Each kernel leaves the caches cold, and the dispatcher would then take up to 0.1 ms.
        (operator if kwargs or _count_modes() or _is_profiling() else kernel)(*args, **kwargs)

    return call


def _operator(arguments: str) -> Callable[[Callable[..., None]], Any]:
    return lambda kernel: _register(kernel.__name__, arguments, kernel)


def _as_c(argument: Any) -> Any:
    if argument is None:
        return None
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(argument.data_ptr()) if isinstance(argument, Tensor) else ctypes.byref(argument)


def _call(function: Any, *arguments: Any) -> Any:
    return function(*map(_as_c, (*arguments, native.threads())))


def _call_with_workspace(kernels: Any, name: str, problem: ctypes.Structure) -> None:
    measure, threads = getattr(kernels, f"{name}_workspace"), ctypes.byref(native.threads())
    measure.restype = ctypes.c_int64
    size = measure(ctypes.byref(problem), threads)
    workspace = buffers.empty(size, dtype=torch.uint8) if size else None
    getattr(kernels, name)(ctypes.byref(problem), _as_c(workspace), threads)


def channels_last(x: Tensor) -> Tensor:
    """Return [B,C,H,W] as a contiguous [B,H,W,C]."""
    return x.permute(0, 2, 3, 1).contiguous()


def channels_first(output: Tensor) -> Tensor:
    """Return [B,H,W,C] as [B,C,H,W], without a copy. It is detached, since autograd restricts edits of views."""
    return output.permute(0, 3, 1, 2).detach()


def panel_columns() -> int:
    return kernel_table.rows()[0].tile_columns


def pack(matrix: Tensor, allocate: Callable[..., Tensor]) -> Tensor:
    """Pack a [columns, depth] matrix into the panels of csrc/floats.h."""
    (columns, depth), width = matrix.shape, panel_columns()
    panels = allocate(-(-columns // width), depth, width)
    _call(kernel_table.rows()[0].pack, matrix, columns, 1, depth, panels)
    return panels


def pack_taps(weights: Tensor, row: int) -> Tensor:
    """Pack contiguous [columns, taps, depth] weights into the panels that a row of the kernel table reads."""
    (columns, taps, depth), kernels = weights.shape, kernel_table.rows()[row]
    count, size = -(-columns // kernels.tile_columns), kernels.panel_bytes(ctypes.c_int64(depth))
    panels = buffers.lasting(count, taps, size, dtype=torch.uint8)
    _call(kernels.pack, weights, columns, taps, depth, panels)
    return panels


def pack_for_winograd(matrix: Tensor) -> Tensor:
    return winograd_spectra(pack(matrix, buffers.empty), buffers.lasting)


def winograd_spectra(panels: Tensor, allocate: Callable[..., Tensor]) -> Tensor:
    """Return the Winograd transform of the panels that `pack` gave. They may be in fp32 or rounded to bf16."""
    count, depth, width = panels.shape
    spectra = allocate(36, count, depth // 9, width)
    _call(native.library().winograd_weights, Numbers.of(panels), count * width, depth // 9, spectra)
    return spectra


#: x [B,H,W,C]; residual and output [B,h,w,K]; window as in `problems.WINDOW`.
_CONVOLUTION = (
    "Tensor x, Tensor weights, Tensor? bias, Tensor? residual, Tensor(a!) output, int[] window, int activation"
)


def _convolve(
    x: Tensor,
    weights: Tensor,
    bias: Any,
    residual: Any,
    output: Tensor,
    window: Sequence[int],
    activation: int,
    row: int = 0,
    gains: Any = None,
    centre: Any = None,
) -> None:
    operands = {"weights": weights, "bias": bias, "gains": gains, "centre": centre}
    problem = Convolution.of(x, output, window, activation, residual, **operands)
    _call_with_workspace(kernel_table.rows()[row], "convolve", problem)


#: One operator for each number format, so that a profile shows which ran. Prepared linear layers use them too.
CONVOLVE = {
    number_format: _register(name, f"{_CONVOLUTION}, int row=0, Tensor? gains=None, Tensor? centre=None", _convolve)
    for number_format, name in (("fp32", "convolve"), ("bf16", "convolve_bf16"), ("int8", "convolve_int8"))
}
convolve = CONVOLVE["fp32"]


@_operator(_CONVOLUTION)
def convolve_winograd(*arguments: Any) -> None:
    x, weights, bias, residual, output, window, activation = arguments
    problem = Convolution.of(x, output, window, activation, residual, weights=weights, bias=bias)
    _call_with_workspace(native.library(), "convolve_winograd", problem)


@_operator("Tensor x, Tensor upstream, int[] window, int first, Tensor(a!) inputs, Tensor(b!) gradients")
def winograd_gradient_patches(
    x: Tensor, upstream: Tensor, window: Any, first: int, inputs: Tensor, gradients: Tensor
) -> None:
    problem = Convolution.of(x, upstream, window)
    _call(native.library().winograd_gradient_patches, problem, first, inputs.shape[1] - 1, inputs, gradients)


def winograd_gradient_taps(spectra: Tensor) -> Tensor:
    """Transform a weight gradient from the Winograd domain, [36,K,C], to the filter's taps, [3,3,K,C]."""
    taps = spectra.new_empty(3, 3, *spectra.shape[1:])
    _call(native.library().winograd_gradient_taps, spectra, *spectra.shape[1:], taps)
    return taps


@_operator("Tensor x, Tensor(a!) output, int[] window")
def max_pool(x: Tensor, output: Tensor, window: Sequence[int]) -> None:
    _call(native.library().max_pool, Convolution.of(x, output, (*window, 1, 1, 0)))


@_operator("Tensor x, Tensor weight, Tensor? bias, Tensor(a!) output, int activation")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor, activation: int) -> None:
    """Write a linear layer's result to `output`, computed as a 1x1 convolution."""
    problem = Convolution.of(x, output, (1, 1, 1, 1, 0, 0, 1, 1, x.shape[-1]), activation, weights=weight, bias=bias)
    _call_with_workspace(kernel_table.rows()[kernel_table.best("fp32", weight.shape[0])], "linear", problem)


@_operator("Tensor x, Tensor? residual, Tensor gain, Tensor shift, float eps, Tensor(a!) output")
def add_layer_norm(x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float, output: Tensor) -> None:
    _call(
        native.library().add_layer_norm,
        Numbers.of(x),
        residual,
        gain,
        shift,
        eps,
        output,
        x.numel() // len(gain),
        len(gain),
    )


def centre_tokens(x: Tensor, weight: Tensor, bias: Tensor | None, centre: Tensor, result: Tensor) -> None:
    """Write an estimate of the median token of `x` to `centre`, and the linear layer's output for it to `result`.

    All tensors must be contiguous, and all but `x` in fp32. `x` needs at least 32 tokens.
    """
    (columns, depth), kernel = weight.shape, native.library().centre_tokens
    _call(kernel, Numbers.of(x), x.numel() // depth, depth, weight, bias, columns, centre, result)


@_operator("Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, Tensor(a!) output")
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, output: Tensor) -> None:
    problem = Attention(output, scale, query=query, key=key, value=value, mask=mask)
    row = kernel_table.best("bf16" if query.dtype == torch.bfloat16 else "fp32", value.shape[-1])
    _call_with_workspace(kernel_table.rows()[row], "attention", problem)


def repeat_multiply_add(steps: int) -> float:
    """Keep every thread's arithmetic units full, for benchmarks. Return the number of floating-point operations."""
    flops = ctypes.c_double()
    _call(native.library().repeat_multiply_add, steps, 0.5, flops)
    return flops.value


def repeat_product(number_format: str, times: int) -> float:
    """Repeat the inner loop of a format's widest kernel, for benchmarks. Return the number of operations."""
    return _call(kernel_table.rows()[kernel_table.places_of(number_format)[-1]].repeat_product, times)
