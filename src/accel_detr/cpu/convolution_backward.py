"""A convolution that learns. Its result and its gradients come from our kernels, or from plain products."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.autocast import without_autocast
from accel_detr.common.precision import Precision
from accel_detr.cpu import bindings, buffers, convolution, kernel_choice
from accel_detr.cpu.convolution import NativeConv
from accel_detr.cpu.onednn_matmul import is_ordinary, multiply
from accel_detr.reference.convolution import FoldedConv
from accel_detr.reference.steps import Surroundings

#: With a smaller input, packing the weights for each call does not pay.
FEWEST_NUMBERS = 2**17
_PATCHES_AT_ONCE = 256


def convolve(conv: FoldedConv, gain: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor:
    x = x if convolution.reads_rows(conv) else x.contiguous(memory_format=torch.channels_last)
    return _Convolution.apply(x, conv.weight, conv.bias, residual, gain, conv)


def convolve_bf16(conv: FoldedConv, gain: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor:
    """Run a convolution during training, under bf16 autocast.

    Our kernels have no bf16 gradients, so where any is needed, oneDNN runs the folded convolution.
    """
    conv = conv.scaled(gain)
    if not any(tensor is not None and tensor.requires_grad for tensor in (conv.weight, conv.bias, x, residual)):
        with buffers.for_one_call(), without_autocast(x.device):
            fused = kernel_choice.fuse(replace(conv, precision=Precision.BF16).to(torch.bfloat16), Surroundings())
            if fused:
                return fused(x, residual)
    return conv(x.contiguous(memory_format=torch.channels_last), residual)


def _run(conv: FoldedConv, x: Tensor, residual: Tensor | None = None) -> Tensor:
    with buffers.for_one_call():
        return NativeConv(conv)(x, residual)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Any, gain: Any, conv: FoldedConv
    ) -> Tensor:
        y = _run(conv.scaled(gain), x, residual)
        ctx.conv = conv
        ctx.save_for_backward(x, weight, gain, y if conv.activation else None)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gain, y = ctx.saved_tensors
        conv, (of_x, of_weight, of_bias, of_residual, *_) = replace(ctx.conv, weight=weight), ctx.needs_input_grad
        upstream = upstream if y is None else torch.ops.aten.threshold_backward(upstream, y, 0)
        grad_x = grad_weight = None
        if is_ordinary(upstream) and not convolution.reads_rows(conv):
            upstream = upstream.contiguous(memory_format=torch.channels_last)
            grad_x = _of_input(conv.scaled(gain), x, upstream) if of_x else None
            grad_weight = _of_weight(conv, x, upstream) if of_weight else None
        elif of_x or of_weight:
            geometry, wanted = (conv.stride, conv.padding, conv.dilation, False, (0, 0), 1), (of_x, of_weight, False)
            filters = conv.scaled(gain).weight
            grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(upstream, x, filters, None, *geometry, wanted)
        grad_weight = grad_weight if grad_weight is None or gain is None else grad_weight * gain[:, None, None, None]
        return (
            grad_x,
            grad_weight,
            upstream.sum((0, 2, 3)) if of_bias else None,
            upstream if of_residual else None,
            None,
            None,
        )


def _of_input(conv: FoldedConv, x: Tensor, upstream: Tensor) -> Tensor:
    """Return the gradient of the input. Without a stride, this is a convolution too, with the weights mirrored."""
    spans = (gap * (taps - 1) for gap, taps in zip(conv.dilation, conv.weight.shape[2:], strict=True))
    padding, weight = (
        tuple(span - pad for span, pad in zip(spans, conv.padding, strict=True)),
        conv.weight.transpose(0, 1),
    )
    if max(conv.stride) == 1 and min(padding) >= 0 and weight[0, 0].numel() <= bindings.MAX_TAPS:
        weight = weight.flip(2, 3) if weight.shape[2:] != (1, 1) else weight
        return _run(FoldedConv(weight, weight.new_zeros(len(weight)), conv.stride, padding, conv.dilation, 1), upstream)
    (batch, channels, height, width), (top, left), rows = x.shape, conv.padding, bindings.channels_last(upstream)
    padded = x.new_zeros(batch, height + 2 * top, width + 2 * left, channels)
    for read, matrix in zip(_taps(conv, padded, rows), conv.weight.flatten(2).permute(2, 0, 1), strict=True):
        read += multiply(rows.flatten(0, 2), matrix.contiguous()).view(*rows.shape[:3], -1)
    return padded[:, top : top + height, left : left + width].permute(0, 3, 1, 2)


def _of_weight(conv: FoldedConv, x: Tensor, upstream: Tensor) -> Tensor:
    """Return the gradient of the weights, by Winograd's method or by a matrix product for each tap.

    With channels last, oneDNN's own gradient reaches a third of the speed of those products.
    """
    pixels, rows, (top, left) = bindings.channels_last(x), bindings.channels_last(upstream), conv.padding
    if convolution.suits_winograd(conv):
        return _by_winograd(conv, pixels, rows)
    padded = F.pad(pixels, (0, 0, left, left, top, top)) if top or left else pixels
    products = [multiply(rows.flatten(0, 2).T, read.flatten(0, 2)) for read in _taps(conv, padded, rows)]
    return (torch.stack(products, -1) if len(products) > 1 else products[0]).view(conv.weight.shape)


def _taps(conv: FoldedConv, padded: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yield, for each tap of the filter, a view of the pixels that it reads."""
    for tap in itertools.product(*map(range, conv.weight.shape[2:])):
        down, across = (
            slice(i * gap, None, step) for i, gap, step in zip(tap, conv.dilation, conv.stride, strict=True)
        )
        yield padded[:, down, across][:, : rows.shape[1], : rows.shape[2]]


def _by_winograd(conv: FoldedConv, pixels: Tensor, rows: Tensor) -> Tensor:
    (batch, height, width, outputs), channels = rows.shape, pixels.shape[3]
    patches, window = batch * -(-height // 4) * -(-width // 4), (3, 3, 1, 1, *conv.padding, 1, 1, channels)
    size = -(-patches // -(-patches // _PATCHES_AT_ONCE))
    spectra, room = (
        rows.new_empty(36, outputs, channels),
        [buffers.empty(36 * (size + 1) * n) for n in (channels, outputs)],
    )
    for first in range(0, patches, size):
        count = min(size, patches - first)
        inputs, gradients = (
            part.view(36 * (size + 1), -1)[: 36 * (count + 1)].view(36, count + 1, -1) for part in room
        )
        bindings.winograd_gradient_patches(pixels, rows, window, first, inputs, gradients)
        spectra.baddbmm_(gradients[:, :count].mT, inputs[:, :count], beta=int(first > 0))
    return bindings.winograd_gradient_taps(spectra).permute(2, 3, 0, 1)
