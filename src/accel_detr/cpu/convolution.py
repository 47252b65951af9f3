"""Convolutions on our own kernels: Winograd's method where it pays in fp32, and a direct product otherwise."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accel_detr.cpu import buffers, dense, table
from accel_detr.cpu.dense import channels_first, channels_last
from accel_detr.reference.convolution import ACTIVATIONS, FoldedConv

#: With fewer, one tap reads a whole row of the kernel: an image's three channels would make taps too short.
_FEW_CHANNELS = 8
#: With fewer, Winograd's transforms cost more than they save.
_WINOGRAD_CHANNELS = 32
#: What each number format reads without a conversion. The first is also the type of its unpacked weights.
_INPUT_TYPES = {"fp32": (torch.float32,), "bf16": (torch.bfloat16,), "int8": (torch.float32, torch.bfloat16)}


def _reads_rows(conv: FoldedConv) -> bool:
    return conv.weight.shape[1] < _FEW_CHANNELS and conv.dilation[1] == 1


def fits(conv: FoldedConv) -> bool:
    height, width = conv.weight.shape[2:]
    taps = height if _reads_rows(conv) else height * width
    plain = conv.weight.is_cpu and conv.weight.dtype == torch.float32 and conv.weight.numel() > 0
    return plain and conv.groups == 1 and taps <= dense.MAX_TAPS


def _suits_winograd(conv: FoldedConv) -> bool:
    wide = all(count >= _WINOGRAD_CHANNELS and count % dense.panel_columns() == 0 for count in conv.weight.shape[:2])
    return wide and (*conv.weight.shape[2:], *conv.stride, *conv.dilation) == (3, 3, 1, 1, 1, 1)


def _input_gains(weights: Tensor) -> Tensor:
    """For [out, taps, depth]. Moving half of each input channel's size from the weights to the activations evens both
    out, since channels with large values tend to have small weights. Powers of two add no rounding.
    """
    sizes = torch.linalg.vector_norm(weights, dim=(0, 1))
    relative = (sizes / sizes.median()).nan_to_num(1.0, 1.0)
    return relative.log2().div(2).round().clamp(-8, 8).exp2()


class NativeConv:
    """Holds one packed copy of the weights, which serves every input size.

    It multiplies in `number_format`, and its result has the type `dtype`.
    """

    def __init__(self, conv: FoldedConv, number_format: str = "fp32", dtype: torch.dtype = torch.float32) -> None:
        outputs, channels, height, width = conv.weight.shape
        self._pool = buffers.shared_pool()
        self._conv = replace(conv, weight=conv.weight.to("meta"), bias=conv.bias.float().contiguous())
        self._types, self._dtype = _INPUT_TYPES[number_format], dtype
        self._reads_rows = number_format == "fp32" and _reads_rows(conv)
        if self._reads_rows:
            self._window = [height, 1, *conv.stride, conv.padding[0], 0, *conv.dilation, width * channels]
        else:
            self._window = [height, width, *conv.stride, *conv.padding, *conv.dilation, channels]

        weights = channels_last(conv.weight).view(outputs, -1, self._window[-1]).to(self._types[0])
        self._options: tuple[Any, ...] = ()
        if number_format == "fp32" and dtype == torch.float32 and _suits_winograd(conv):
            self._kernel, self._weights = dense.convolve_winograd, dense.pack_for_winograd(weights.flatten(1))
            return
        gains = _input_gains(weights) if number_format == "int8" else None
        row = table.best(number_format, outputs)
        self._weights = dense.pack_taps(weights if gains is None else weights / gains, row)
        self._kernel, self._options = dense.CONVOLVE[number_format], (gains, row)

    def __call__(self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        conv = self._conv
        batch, channels, height, width = shape = conv.output_shape(x)
        if not x.is_cpu:
            raise RuntimeError(f"A convolution with weights on the CPU cannot take an input on {x.device}.")
        pixels = self._padded_rows(x) if self._reads_rows else channels_last(self._readable(x))
        types = (self._dtype, *self._types)
        if residual is not None and (residual.shape != shape or residual.dtype not in types or not residual.is_cpu):
            y = channels_first(self._run(pixels, None, self._empty(batch, height, width, channels), None)) + residual
            return y if conv.activation is None else ACTIVATIONS[conv.activation](y)
        output = residual = None if residual is None else channels_last(residual)
        if output is None or not overwrite_residual or output.dtype != self._dtype:
            output = self._empty(batch, height, width, channels)
        return channels_first(self._run(pixels, residual, output, conv.activation))

    def on_rows(self, x: Tensor) -> Tensor:
        """A 1x1 convolution as a linear layer."""
        output = self._empty(*x.shape[:-1], *self._conv.bias.shape)
        return self._run(self._readable(x).contiguous(), None, output, self._conv.activation)

    def _readable(self, x: Tensor) -> Tensor:
        return x if x.dtype in self._types else x.to(self._types[0])

    def _empty(self, *shape: int) -> Tensor:
        return self._pool.empty(*shape, dtype=self._dtype)

    def _run(self, pixels: Tensor, residual: Tensor | None, output: Tensor, activation: str | None) -> Tensor:
        code = dense.ACTIVATION_CODES[activation]
        self._kernel(pixels, self._weights, self._conv.bias, residual, output, self._window, code, *self._options)
        return output

    def _padded_rows(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        margin = self._conv.padding[1]
        padded = self._pool.empty(batch, height, width + 2 * margin, channels)
        left, middle, right = padded.split([margin, width, margin], 2)
        left.zero_()
        right.zero_()
        for channel in range(channels):  # torch's loop is slow if the channels are innermost
            middle[..., channel] = x[:, channel]
        return padded
