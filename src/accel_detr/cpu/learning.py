"""A convolution that learns. Its result and its input's gradient come from our kernels, and the rest from torch's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from accel_detr.cpu import buffers, convolution
from accel_detr.cpu.convolution import NativeConv
from accel_detr.reference.convolution import FoldedConv

#: With a smaller input, packing the weights for each call does not pay.
FEWEST_NUMBERS = 2**17


def convolve(conv: FoldedConv, gain: Tensor | None, x: Tensor, residual: Tensor | None) -> Tensor:
    x = x if convolution.reads_rows(conv) else x.contiguous(memory_format=torch.channels_last)
    return _Convolution.apply(x, conv.weight, conv.bias, residual, gain, conv)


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
        if _is_ordinary(upstream):
            upstream = upstream.contiguous(memory_format=torch.channels_last)
            if of_x and (mirror := _mirrored(conv, gain)):
                grad_x, of_x = _run(mirror, upstream), False
        if of_x or of_weight:
            filters = conv.scaled(gain if of_x else None).weight
            geometry = conv.stride, conv.padding, conv.dilation, False, (0, 0), 1
            found = torch.ops.aten.convolution_backward(upstream, x, filters, None, *geometry, (of_x, of_weight, False))
            grad_x = found[0] if of_x else grad_x
            grad_weight = replace(conv, weight=found[1]).scaled(gain).weight if of_weight else None
        return (
            grad_x,
            grad_weight,
            upstream.sum((0, 2, 3)) if of_bias else None,
            upstream if of_residual else None,
            None,
            None,
        )


def _is_ordinary(gradient: Tensor) -> bool:
    """Not one that is differentiated again, or batched for a Jacobian."""
    try:
        return not torch.is_grad_enabled() and type(gradient) is Tensor and bool(gradient.data_ptr())
    except RuntimeError:
        return False


def _mirrored(conv: FoldedConv, gain: Tensor | None) -> FoldedConv | None:
    """The convolution that takes the result's gradient to the input's. None for one that skips pixels."""
    spans = (gap * (taps - 1) for gap, taps in zip(conv.dilation, conv.weight.shape[2:], strict=True))
    padding = tuple(span - pad for span, pad in zip(spans, conv.padding, strict=True))
    if max(conv.stride) > 1 or min(padding) < 0:
        return None
    weight = conv.scaled(gain).weight.transpose(0, 1)
    weight = weight.flip(2, 3) if weight.shape[2:] != (1, 1) else weight
    mirror = FoldedConv(weight, weight.new_zeros(len(weight)), conv.stride, padding, conv.dilation, 1)
    return mirror if convolution.fits(mirror) else None
