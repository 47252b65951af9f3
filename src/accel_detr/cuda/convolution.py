"""Channels-last convolutions with the steps around them: in one kernel of ours, or cuDNN's and then one pass of ours.

cuDNN also has a kernel with a ReLU. It is not used, since it may turn the NaN that follows an overflow into 0.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.cuda import images, kernels, launching, products, routes, settings, windows
from accel_detr.cuda.launching import Layer, Program, Window
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.steps import Surroundings, padded


class CudaConv:
    def __init__(self, conv: FoldedConv, around: Surroundings) -> None:
        weight = conv.weight.contiguous(memory_format=torch.channels_last)
        self._conv, self._around = replace(conv, weight=weight), around
        self._dtype, self._device = weight.dtype, weight.device
        self._has_kernels = self._dtype in launching.TYPE_NAMES and weight.numel() > 0
        if not self._has_kernels:
            return

        gain = shift = None
        if around.affine is not None:
            gain, shift = (number.float().repeat(len(weight)) for number in around.affine)
        bias = conv.bias.contiguous() if conv.has_bias else None
        self._epilogue = Layer(None, bias, gain, shift, Window(), conv.activation, around.adds_last)
        geometry = (*weight.shape[2:], *conv.stride, *conv.padding, *conv.dilation, *around.extra_padding)
        self._window = window = Window(*geometry)
        self._reads_rows = conv.groups == 1 and images.suits(weight, window)
        self._layer: Layer | None = None
        if conv.groups == 1:
            taps, window = images.by_rows(weight, window) if self._reads_rows else (weight, window)
            rows, window = products.packed(taps, window)
            self._layer = self._epilogue._replace(weight=rows, window=window)
        elif _is_square_depthwise(conv):
            self._layer = self._epilogue._replace(weight=windows.packed(weight), window=window)
        self._key = (self._dtype, weight.shape, self._window, conv.activation, conv.has_bias, gain is None)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False, out: Tensor | None = None
    ) -> Tensor:
        shape = self._conv.output_shape(x, self._around.extra_padding)
        if not (self._has_kernels and self._reads_rows and x.dtype == torch.float32):  # an image is read as it comes
            x = launching.as_matrix(x.to(self._dtype, memory_format=torch.channels_last))
        if not self._suits_kernels(x, residual, shape):
            return self._around.around(self._conv, x.to(self._dtype), residual)
        if residual is not None:
            residual = launching.as_matrix(residual)
        if not launching.can_hold(out, shape, self._dtype):
            out = None

        route = partial(self._run, x, residual, out, shape)
        if self._layer is None:
            return route(None)
        gathers = not self._reads_rows and products.must_be_gathered(x)
        kind = products.Kind.of_convolution(self._dtype, gathers, settings.convolutions_allow_tf32())
        key = (self._key, kind, x.dtype, x.stride(3) == x.shape[1], residual is None, out is None)
        return routes.by_fastest(route, key, partial(self._candidates, kind, x, shape), x)

    def _suits_kernels(self, x: Tensor, residual: Tensor | None, shape: tuple[int, ...]) -> bool:
        if not (self._has_kernels and x.device == self._device and launching.is_addressable(x)):
            return False
        if residual is not None:
            is_usual = (residual.shape, residual.dtype, residual.device) == (shape, self._dtype, self._device)
            if not (is_usual and launching.is_addressable(residual)):
                return False
        if self._reads_rows and math.prod(images.copy_shape(x, self._window, shape[3])) > launching.MOST_ELEMENTS:
            return False
        is_small = math.prod(shape) <= launching.MOST_ELEMENTS
        return is_small and kernels.is_usable(windows.epilogue_for(self._dtype).kernel, self._device)

    def _candidates(self, kind: products.Kind, x: Tensor, shape: tuple[int, ...]) -> list[Program]:
        if self._reads_rows and not kernels.is_usable(images.program_for(x.dtype, self._dtype).kernel, self._device):
            return []
        if self._conv.groups == 1:
            return products.candidates(kind, math.prod(shape) // shape[1], shape[1], self._device)
        program = windows.program_for(self._dtype, self._conv.weight.shape[2], "Weighted")
        return [program] if kernels.is_usable(program.kernel, self._device) else []

    def _run(
        self, x: Tensor, residual: Tensor | None, out: Tensor | None, shape: tuple[int, ...], program: Program | None
    ) -> Tensor:
        if program is None:
            return self._run_in_cudnn(x, residual, out)
        assert self._layer is not None
        if out is None:
            out = launching.new_map(shape, self._dtype, self._device, aligns_pixels=self._conv.is_private)
        if self._reads_rows:
            x = images.rows_of(x, self._window, shape[3], self._dtype)
        return launching.run(program, self._layer, x, residual, out)

    def _run_in_cudnn(self, x: Tensor, residual: Tensor | None, out: Tensor | None) -> Tensor:
        conv = self._conv
        x = padded(x.to(self._dtype, memory_format=torch.channels_last), self._around.extra_padding)
        sums = launching.as_matrix(
            F.conv2d(x, conv.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
        )
        is_bare = not (conv.has_bias or conv.activation or self._around.affine)
        if is_bare and residual is None and out is None:
            return sums
        return launching.run(
            windows.epilogue_for(self._dtype), self._epilogue, sums, residual, sums if out is None else out
        )


def _is_square_depthwise(conv: FoldedConv) -> bool:
    outputs, inputs, height, width = conv.weight.shape
    is_depthwise = (outputs, inputs) == (conv.groups, 1) and outputs >= products.FEW_CHANNELS
    return is_depthwise and height == width <= windows.LONGEST_SIDE and tuple(conv.dilation) == (1, 1)
