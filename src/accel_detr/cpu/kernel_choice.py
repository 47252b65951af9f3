"""Which layers run in int8 or bf16 on our own kernels, and whether this CPU can do that."""

import ctypes
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from accel_detr.backend import FusedConv
from accel_detr.common.autocast import without_autocast
from accel_detr.common.precision import Precision
from accel_detr.cpu import bindings, convolution, functional, kernel_table, native
from accel_detr.cpu.convolution import NativeConv
from accel_detr.cpu.linear import NativeLinear
from accel_detr.reference.attention import attention_with_weights
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.hardware import cpu_flags
from accel_detr.reference.linear import FoldedLinear
from accel_detr.reference.steps import Surroundings

#: With fewer inputs or outputs, int8 costs accuracy and saves no time.
_FEWEST_INT8_CHANNELS = 32
#: Without VNNI, shorter sums than this are no faster in int8, and they round the most.
_FEWEST_7_BIT_PRODUCTS = 128
#: With more pairs of channels, transforming the weights in each call costs what Winograd's method saves.
_MOST_WINOGRAD_PAIRS = 384 * 384
_INSTRUCTIONS = {Precision.INT8: "AVX2", Precision.BF16: "AVX-512 BF16"}


def problem(precision: Precision) -> str | None:
    """Return why our int8 or bf16 kernels cannot run in this precision, or None if they can."""
    if precision not in _INSTRUCTIONS:
        return f"there are no {precision} kernels of ours"
    reason = native.problem() or _check_rows(native.library(), precision)
    has_matrix_units = precision is Precision.BF16 and "amx_bf16" in cpu_flags()
    if reason is None and has_matrix_units and kernel_table.matrix_row(precision) is None:
        return "ours cannot use this CPU's matrix units; they need Linux 5.16, and GCC 11 or Clang 11"
    return reason


@cache
def _check_rows(library: ctypes.CDLL, precision: Precision) -> str | None:
    """Check this precision's kernels against the reference.

    Return what is wrong, or None. This runs once in each process, since the code that runs depends on the user's
    compiler and CPU.
    """
    if not kernel_table.places_of(precision):
        return f"our {precision} kernels need a CPU with {_INSTRUCTIONS[precision]}, and a compiler that knows it"
    if kernel_table.matrix_row(precision) is not None and not _rows_are_right(precision):
        kernel_table.distrust_matrix_row(precision)
    if _rows_are_right(precision):
        return None
    return f"our {precision} kernels gave a wrong result on this CPU; try another compiler in CXX"


def _rows_are_right(precision: Precision) -> bool:
    def wave(*shape: int) -> Tensor:  # not random: the user's generator stays untouched
        values = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu").square().sin()
        return values.view(shape).bfloat16().float()

    x = wave(1, 64, 5, 6)
    pairs: list[tuple[Any, Tensor]] = []
    with torch.no_grad(), without_autocast(x.device):
        for columns in {kernel_table.rows()[place].tile_columns for place in kernel_table.places_of(precision)}:
            conv = FoldedConv(wave(columns, 64, 3, 3), wave(columns), (1, 1), (1, 1), (1, 1), 1)
            pairs.append((NativeConv(conv, precision, torch.bfloat16)(x), conv(x)))
            if precision is Precision.BF16:
                query, key, value = wave(3, 1, 1, 49, columns).bfloat16()
                exact, _ = attention_with_weights(query.float(), key.float(), value.float(), None, 0.1, 0.0)
                pairs.append((functional.attention(query, key, value, None, 0.1), exact))
    return all((actual - exact).norm() < 0.05 * exact.norm() for actual, exact in pairs)


def _takes(weight: Tensor, precision: Precision) -> bool:
    """Tell whether this precision's kernels can and should multiply by these [out, in, ...] weights."""
    if not functional.is_plain(weight, precision.dtype) or weight.ndim < 2 or not weight.numel():
        return False
    outputs, inputs = weight.shape[:2]
    if precision is Precision.FP32:
        return True
    if precision is Precision.BF16:
        return inputs % 2 == 0
    pays = min(inputs, outputs) >= _FEWEST_INT8_CHANNELS and inputs <= bindings.MAX_INT8_DEPTH
    return pays and bool(weight.sum().isfinite())


def _has_vnni() -> bool:
    return kernel_table.rows()[kernel_table.fastest("int8")].input_bits == 8


def _is_better_in_float32(conv: FoldedConv) -> bool:
    """Tell whether the convolution should run in fp32, and not in its lower precision.

    Winograd's method is almost three times as fast as a direct fp32 product. Only VNNI and AMX beat that.
    """
    if conv.precision is Precision.BF16:
        return convolution.suits_winograd(conv) and kernel_table.matrix_row("bf16") is None
    outputs, inputs, height, width = conv.weight.shape
    if _has_vnni():
        return False
    is_thin = inputs * height * width < _FEWEST_7_BIT_PRODUCTS
    return is_thin or (convolution.suits_winograd(conv) and inputs * outputs <= _MOST_WINOGRAD_PAIRS)


def map_type(precision: Precision, is_private: bool, channels: int) -> torch.dtype:
    """Return the type of a feature map. Between our own int8 convolutions, bf16 halves the memory traffic."""
    if not (is_private and precision is Precision.INT8):
        return precision.dtype
    if problem(Precision.BF16) is None:
        return torch.bfloat16
    # A thin map is mostly read by layers that stay in fp32, which would need a copy of it.
    is_thin = channels <= _FEWEST_INT8_CHANNELS if _has_vnni() else channels < _FEWEST_7_BIT_PRODUCTS
    return torch.float32 if is_thin else torch.bfloat16


def fuse(conv: FoldedConv, around: Surroundings) -> NativeConv | None:
    """Return the convolution on our own kernels, or None to leave it to oneDNN.

    Its precision must have no `problem`.
    """
    dtype = map_type(conv.precision, conv.is_private, len(conv.weight))
    is_direct = conv.groups == 1 and conv.weight[0, 0].numel() <= bindings.MAX_TAPS and not convolution.reads_rows(conv)
    if is_direct and _takes(conv.weight, conv.precision) and not _is_better_in_float32(conv):
        return NativeConv(conv, conv.precision, dtype, around)
    fits = conv.weight.dtype == conv.precision.dtype and convolution.fits(conv.to(torch.float32))
    if not fits:
        return None
    # A layer that is too thin for int8 reads a map in bf16, of which fp32 would first need a copy.
    outputs, inputs = conv.weight.shape[:2]
    is_thin = is_direct and min(inputs, outputs) < _FEWEST_INT8_CHANNELS and inputs % 2 == 0
    takes_bf16 = (is_thin or convolution.reads_rows(conv)) and not problem(Precision.BF16)
    return NativeConv(conv, "bf16" if takes_bf16 else "fp32", dtype, around)


def on_float32(conv: FusedConv) -> FusedConv:
    """Wrap a oneDNN convolution so that its inputs are cast to fp32, since our convolutions may hand it bf16."""

    def call(x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        return conv(x.float(), None if residual is None else residual.float(), overwrite_residual)

    return call


def prepare_linear(linear: FoldedLinear) -> NativeLinear | None:
    weight, bias = linear.weight, linear.bias
    is_sound = weight.ndim == 2 and (bias is None or (bias.shape == weight.shape[:1] and bias.is_cpu))
    if not is_sound:
        return None
    has_bf16 = linear.precision is not Precision.FP32 and problem(Precision.BF16) is None
    dtype = torch.bfloat16 if linear.is_private and has_bf16 else linear.precision.dtype
    if linear.stays_float and has_bf16:
        linear = replace(linear.to(torch.bfloat16), bias=bias, precision=Precision.BF16)
    elif linear.precision is Precision.INT8 and (linear.stays_float or not _takes(weight, Precision.INT8)):
        linear, dtype = replace(linear, precision=Precision.FP32), torch.float32
    return NativeLinear(linear, dtype) if _takes(linear.weight, linear.precision) else None
