"""Convolutions on our own kernels: Winograd's method where it pays, and a direct product otherwise."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.precision import Precision
from accel_detr.cpu import bindings, buffers, kernel_table
from accel_detr.cpu.bindings import channels_first, channels_last, pixels_of
from accel_detr.cpu.functional import fitting_pixels
from accel_detr.cpu.packed_weights import FLOATS, Depthwise, Direct, Product, Winograd
from accel_detr.cpu.structs import NO_EPILOGUE, Epilogue
from accel_detr.reference.convolution import ACTIVATIONS, FoldedConv
from accel_detr.reference.steps import Surroundings

#: With fewer, one tap reads a whole row of the kernel: an image's three channels would make taps too short.
_FEW_CHANNELS = 8
#: With fewer, Winograd's transforms cost more than they save.
_WINOGRAD_CHANNELS = 16
_NOTHING_AROUND = Surroundings()


def reads_rows(conv: FoldedConv) -> bool:
    return conv.groups == 1 and conv.weight.shape[1] < _FEW_CHANNELS and conv.dilation[1] == 1


def is_depthwise(conv: FoldedConv) -> bool:
    return conv.groups > 1 and conv.weight.shape[:2] == (conv.groups, 1) and tuple(conv.dilation) == (1, 1)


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
    return plain and (is_depthwise(conv) or (conv.groups == 1 and taps <= bindings.MAX_TAPS))


def suits_winograd(conv: FoldedConv) -> bool:
    wide = all(count >= _WINOGRAD_CHANNELS and count % bindings.panel_columns() == 0 for count in conv.weight.shape[:2])
    return wide and (*conv.weight.shape[2:], *conv.stride, *conv.dilation) == (3, 3, 1, 1, 1, 1)


class NativeConv:
    """A convolution on our own kernels, with one packed copy of the weights that serves every input size.

    It multiplies in `number_format`, and its result has the type `dtype`.
    """

    def __init__(
        self,
        conv: FoldedConv,
        number_format: str = "fp32",
        dtype: torch.dtype = torch.float32,
        around: Surroundings = _NOTHING_AROUND,
    ) -> None:
        outputs, channels, height, width = conv.weight.shape
        self._pool, self._dtype, self._around = buffers.shared_pool(), dtype, around
        self._conv = replace(conv, weight=conv.weight.to("meta"), bias=conv.bias.float().contiguous())
        scale, shift = (1.0, 0.0) if around.affine is None else map(float, around.affine)
        self._epilogue = Epilogue(bindings.ACTIVATION_CODES[conv.activation], float(around.adds_last), scale, shift)

        self._reads_rows = number_format != "int8" and reads_rows(conv)
        packs_lines = number_format == "int8" and _shares_scales(conv) and not around.extra_padding[1]
        span = width if self._reads_rows or packs_lines else 1
        weights = channels_last(conv.weight).view(outputs, -1, span * channels)
        if self._reads_rows and number_format == "bf16":
            weights = F.pad(weights, (0, weights.shape[-1] % 2))  # to whole words
        padding = (conv.padding[0], 0) if self._reads_rows else conv.padding
        self._window = (height, width // span, *conv.stride, *padding, *conv.dilation, weights.shape[-1])

        self._product: Product
        if is_depthwise(conv):
            self._product = Depthwise(weights)
        elif number_format == "fp32" and suits_winograd(conv):
            self._product = Winograd(weights.float(), is_compact=conv.precision is Precision.INT8)
        else:
            self._product = Direct(weights, number_format, span)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False, out: Tensor | None = None
    ) -> Tensor:
        batch, channels, height, width = shape = self._conv.output_shape(x, self._around.extra_padding)
        if not x.is_cpu:
            raise RuntimeError(f"A convolution with weights on the CPU cannot take an input on {x.device}.")
        pixels = self._padded_rows(x) if self._reads_rows else pixels_of(self._product.readable(x))
        if residual is not None and (residual.shape != shape or residual.dtype not in FLOATS or not residual.is_cpu):
            return self._with_unusual_residual(pixels, residual, shape)

        summand = None if residual is None else pixels_of(residual)
        output = fitting_pixels(out, shape)
        if output is None and overwrite_residual and summand is not None and summand.dtype == self._dtype:
            output = summand
        if output is None:
            output = self._pool.empty(batch, height, width, channels, dtype=self._dtype)
        self._product(pixels, self._conv.bias, summand, output, self._window, self._epilogue)
        return channels_first(output)

    def _with_unusual_residual(self, pixels: Tensor, residual: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Convolve alone, and leave the steps after that to torch, which broadcasts and words the errors."""
        sums = self._pool.empty(shape[0], *shape[2:], shape[1], dtype=self._dtype)
        self._product(pixels, self._conv.bias, None, sums, self._window, NO_EPILOGUE)

        def finish(y: Tensor, summand: Tensor | None = None) -> Tensor:
            y = y if summand is None else y + summand
            return y if self._conv.activation is None else ACTIVATIONS[self._conv.activation](y)

        return replace(self._around, extra_padding=(0, 0)).around(finish, channels_first(sums), residual)

    def _padded_rows(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        margin = self._conv.padding[1]
        # One more pixel, for a row of the kernel that was padded.
        padded_width = width + 2 * margin + self._around.extra_padding[1] + 1
        padded = self._pool.empty(batch, height, padded_width, channels, dtype=self._product.types[0])
        bindings.interleave_image(x.float(), margin, padded)
        return padded
