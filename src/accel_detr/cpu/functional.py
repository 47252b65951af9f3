"""The layers other than convolutions, on our own kernels.

Nothing is kept between calls, so no edit of a weight can go unseen.
Each function returns None for shapes that torch does better, or should refuse in its own words.
"""

import math

import torch
from torch import Tensor, nn

from accel_detr.cpu import bindings, buffers
from accel_detr.cpu.packed_weights import FLOATS
from accel_detr.cpu.structs import as_rows, pitch_of
from accel_detr.reference.convolution import Activation
from accel_detr.reference.functions import Function
from accel_detr.reference.norm import SummedNorm

_FEWEST_ROWS = 48  # with fewer, packing the right-hand matrix does not pay


def is_plain(tensor: Tensor, *dtypes: torch.dtype) -> bool:
    usual = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return usual and tensor.is_cpu and tensor.dtype in dtypes


def are_plain(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    return all(tensor is None or is_plain(tensor, dtype) for tensor in tensors)


def fit_a_linear_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> Tensor | None:
    if not fit_a_linear_layer(x, weight, bias):
        return None
    columns, depth = weight.shape
    if not (columns and depth and x.numel() >= _FEWEST_ROWS * depth):
        return None
    output = buffers.empty(*x.shape[:-1], columns)
    bias = None if bias is None else bias.contiguous()
    bindings.linear(as_rows(x), weight.contiguous(), bias, output, bindings.ACTIVATION_CODES[activation])
    return output


def fitting_pixels(out: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Return a map [B,C,H,W] that was offered for a result of this shape as [B,H,W,C], or None if it does not fit."""
    if out is None or out.shape != shape or not is_plain(out, *FLOATS):
        return None
    pixels = out.permute(0, 2, 3, 1)
    return None if pitch_of(pixels) is None else pixels


def max_pool(
    x: Tensor, side: int, stride: int, padding: int, extra_padding: tuple[int, int] = (0, 0), out: Tensor | None = None
) -> Tensor | None:
    if x.ndim != 4 or not x.numel() or pitch_of(x.permute(0, 2, 3, 1)) is None:
        return None
    batch, channels, *sizes = x.shape
    if stride < 1 or not 0 <= 2 * padding <= side <= min(sizes) or (padding and any(extra_padding)):
        return None
    height, width = (
        (size + extra + 2 * padding - side) // stride + 1 for size, extra in zip(sizes, extra_padding, strict=True)
    )
    output = fitting_pixels(out, (batch, channels, height, width))
    if output is None:
        output = buffers.empty(batch, height, width, channels, dtype=x.dtype)
    padding_value = 0.0 if any(extra_padding) else -math.inf
    bindings.max_pool(x.permute(0, 2, 3, 1), output, (side, side, stride, stride, padding, padding), padding_value)
    return bindings.channels_first(output)


def layer_norm(norm: SummedNorm, dtype: torch.dtype) -> Tensor | None:
    x, residual, gain, shift, eps, gates, limit = norm
    if not (x.ndim and x.numel() and x.shape[-1:] == gain.shape == shift.shape and len(gain) <= bindings.WIDEST_NORM):
        return None
    if residual is not None and residual.shape != x.shape:
        return None
    if gates is not None and (residual is None or gates.shape != (*x.shape[:-1], 2 * len(gain))):
        return None
    x, residual, gates = (None if tensor is None else as_rows(tensor) for tensor in (x, residual, gates))  # type: ignore[assignment]
    output = buffers.empty(*x.shape, dtype=dtype)
    bindings.add_layer_norm(x, residual, gain.contiguous(), shift.contiguous(), eps, gates, limit, output)
    return output


def function(name: Function, x: Tensor) -> Tensor | None:
    if name == "relu" or not (x.numel() and 0 < x.ndim <= 4):  # torch's ReLU is exact, so a graph has a kernel for it
        return None
    if name == "softmax":
        if x.dtype != torch.float32:
            return None
        x = as_rows(x)
    if x.ndim == 4 and x.stride(1) == 1 and name != "softmax":
        output = bindings.channels_first(buffers.empty(x.shape[0], *x.shape[2:], x.shape[1], dtype=x.dtype))
    else:
        output = buffers.empty(*x.shape, dtype=x.dtype)
    bindings.function(name, x, output)
    return output


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor | None:
    if any(tensor.ndim != 4 or not tensor.numel() for tensor in (query, key, value)):
        return None
    (batch, heads, queries, depth), (*_, keys, width) = query.shape, value.shape
    if key.shape != (batch, heads, keys, depth) or value.shape[:2] != (batch, heads) or queries < _FEWEST_ROWS:
        return None
    if depth * query.itemsize % 4:  # the kernels multiply whole words
        return None
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], keys).contiguous().expand(batch, heads, queries, keys)
    query, key, value = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value))
    output = buffers.empty(batch, queries, heads, width, dtype=query.dtype)
    bindings.attention(query, key, value, mask, scale, output)
    return output.transpose(1, 2)
