"""The layers other than convolutions, on our own kernels.

Nothing is kept between calls, so no edit of a weight can go unseen.
Each function returns None for shapes that torch does better, or should refuse in its own words.
"""

import torch
from torch import Tensor, nn

from accel_detr.cpu import bindings, buffers
from accel_detr.reference.convolution import Activation

# With fewer rows, packing the right-hand matrix does not pay. With fewer columns, most of a tile is empty.
_FEWEST_ROWS, _FEWEST_COLUMNS = 48, 16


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
    if columns < _FEWEST_COLUMNS or not x.numel() >= _FEWEST_ROWS * depth > 0:
        return None
    output = buffers.empty(*x.shape[:-1], columns)
    bias = None if bias is None else bias.contiguous()
    bindings.linear(x.contiguous(), weight.contiguous(), bias, output, bindings.ACTIVATION_CODES[activation])
    return output


def max_pool(x: Tensor, side: int, stride: int, padding: int) -> Tensor | None:
    if x.ndim != 4 or not x.numel() or not x.is_contiguous(memory_format=torch.channels_last):
        return None
    batch, channels, *sizes = x.shape
    if channels % bindings.panel_columns() or stride < 1 or not 0 <= 2 * padding <= side <= min(sizes):
        return None
    output = buffers.empty(
        batch, *((size + 2 * padding - side) // stride + 1 for size in sizes), channels, dtype=x.dtype
    )
    bindings.max_pool(bindings.channels_last(x), output, (side, side, stride, stride, padding, padding))
    return bindings.channels_first(output)


def add_layer_norm(x: Tensor, residual: Tensor | None, gain: Tensor, shift: Tensor, eps: float) -> Tensor | None:
    # Without a sum to fuse, what we gain is the pooled output.
    suits = x.numel() >= buffers.SMALLEST_POOLED if residual is None else x.shape == residual.shape
    if not (suits and x.ndim and x.numel() and x.shape[-1:] == gain.shape == shift.shape):
        return None
    if x.shape[-1] % bindings.panel_columns():
        return None
    output = buffers.empty(*x.shape, dtype=x.dtype)
    residual = None if residual is None else residual.contiguous()
    bindings.add_layer_norm(x.contiguous(), residual, gain.contiguous(), shift.contiguous(), eps, output)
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
