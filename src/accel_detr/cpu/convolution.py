"""Convolutions on our own kernels: Winograd's method where it pays, and a direct product otherwise."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.precision import Precision
from accel_detr.cpu import bindings, buffers, kernel_table
from accel_detr.cpu.bindings import channels_first, channels_last
from accel_detr.cpu.packed_weights import FLOATS, Direct, Product, Winograd
from accel_detr.reference.convolution import ACTIVATIONS, FoldedConv

#: With fewer, one tap reads a whole row of the kernel: an image's three channels would make taps too short.
_FEW_CHANNELS = 8
#: With fewer, Winograd's transforms cost more than they save.
_WINOGRAD_CHANNELS = 32


def reads_rows(conv: FoldedConv) -> bool:
    return conv.weight.shape[1] < _FEW_CHANNELS and conv.dilation[1] == 1


def _shares_scales(conv: FoldedConv) -> bool:
    """Tell whether each line of pixels can share one int8 scale.

    With 8-bit inputs that is fine enough, and a row of the kernel is then one integer sum.
    """
    outputs, channels, _, width = conv.weight.shape
    suits = (
        conv.dilation[1] == 1 and channels % bindings.INT8_BLOCK == 0 and width * channels <= bindings.MAX_INT8_DEPTH
    )
    return suits and kernel_table.rows()[kernel_table.best("int8", outputs)].input_bits == 8


def fits(conv: FoldedConv) -> bool:
    height, width = conv.weight.shape[2:]
    taps = height if reads_rows(conv) else height * width
    plain = conv.weight.is_cpu and conv.weight.dtype == torch.float32 and conv.weight.numel() > 0
    return plain and conv.groups == 1 and taps <= bindings.MAX_TAPS


def suits_winograd(conv: FoldedConv) -> bool:
    wide = all(count >= _WINOGRAD_CHANNELS and count % bindings.panel_columns() == 0 for count in conv.weight.shape[:2])
    return wide and (*conv.weight.shape[2:], *conv.stride, *conv.dilation) == (3, 3, 1, 1, 1, 1)


class NativeConv:
    """A convolution on our own kernels, with one packed copy of the weights that serves every input size.

    It multiplies in `number_format`, and its result has the type `dtype`.
    """

    def __init__(self, conv: FoldedConv, number_format: str = "fp32", dtype: torch.dtype = torch.float32) -> None:
        outputs, channels, height, width = conv.weight.shape
        self._pool, self._dtype = buffers.shared_pool(), dtype
        self._conv = replace(conv, weight=conv.weight.to("meta"), bias=conv.bias.float().contiguous())
        self._reads_rows = number_format != "int8" and reads_rows(conv)
        span = width if self._reads_rows or (number_format == "int8" and _shares_scales(conv)) else 1
        weights = channels_last(conv.weight).view(outputs, -1, span * channels)
        if self._reads_rows and number_format == "bf16":
            weights = F.pad(weights, (0, weights.shape[-1] % 2))  # to whole words
        padding = (conv.padding[0], 0) if self._reads_rows else conv.padding
        self._window = (height, width // span, *conv.stride, *padding, *conv.dilation, weights.shape[-1])

        if number_format == "fp32" and suits_winograd(conv):
            self._product: Product = Winograd(weights.float(), is_compact=conv.precision is Precision.INT8)
        else:
            self._product = Direct(weights, number_format, span)

    def __call__(self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        conv = self._conv
        batch, channels, height, width = shape = conv.output_shape(x)
        if not x.is_cpu:
            raise RuntimeError(f"A convolution with weights on the CPU cannot take an input on {x.device}.")
        pixels = self._padded_rows(x) if self._reads_rows else channels_last(self._product.readable(x))
        if residual is not None and (residual.shape != shape or residual.dtype not in FLOATS or not residual.is_cpu):
            y = channels_first(self._run(pixels, None, self._empty(batch, height, width, channels), None)) + residual
            return y if conv.activation is None else ACTIVATIONS[conv.activation](y)
        output = residual = None if residual is None else channels_last(residual)
        if output is None or not overwrite_residual or output.dtype != self._dtype:
            output = self._empty(batch, height, width, channels)
        return channels_first(self._run(pixels, residual, output, conv.activation))

    def _empty(self, *shape: int) -> Tensor:
        return self._pool.empty(*shape, dtype=self._dtype)

    def _run(self, pixels: Tensor, residual: Tensor | None, output: Tensor, activation: str | None) -> Tensor:
        code = bindings.ACTIVATION_CODES[activation]
        self._product(pixels, self._conv.bias, residual, output, self._window, code)
        return output

    def _padded_rows(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        margin = self._conv.padding[1]
        # One more pixel, for a row of the kernel that was padded.
        padded = self._pool.empty(batch, height, width + 2 * margin + 1, channels, dtype=self._product.types[0])
        left, middle, right = padded.split([margin, width, margin + 1], 2)
        left.zero_()
        right.zero_()
        for channel in range(channels):  # torch's loop is slow if the channels are innermost
            middle[..., channel] = x[:, channel]
        return padded
