"""A linear layer whose weights are packed once, for int8 or bf16."""

from dataclasses import replace

import torch
from torch import Tensor

from accel_detr.common.precision import Precision
from accel_detr.cpu import bindings, buffers, functional
from accel_detr.cpu.packed_weights import FLOATS, Direct
from accel_detr.reference.linear import FoldedLinear

#: With fewer tokens, a call of the kernel for each image would cost too much. Their median is estimated from 32.
_FEWEST_CENTRED_TOKENS = 64


class NativeLinear:
    """A linear layer in int8 or bf16, on our own kernels.

    A transformer's tokens share a large offset in a few channels, which would use up most of int8's range. So each
    image's median token goes through the float weights, and only the differences from it are quantised. For that, an
    input with three dimensions must have the batch first.
    """

    def __init__(self, linear: FoldedLinear, dtype: torch.dtype | None = None) -> None:
        self._columns, self._depth = linear.weight.shape
        self._pool, self._dtype = buffers.shared_pool(), dtype or linear.precision.dtype
        self._plain = replace(linear, weight=linear.weight.contiguous())
        self._product = Direct(self._plain.weight[:, None], linear.precision)
        self._bias = None if linear.bias is None else linear.bias.float().contiguous()
        self._settings = (1, 1, 1, 1, 0, 0, 1, 1, self._depth), bindings.ACTIVATION_CODES[linear.activation]
        # A layer that narrows this much reads a feed-forward block's hidden units, most of which are exactly zero.
        self._centres = linear.precision is Precision.INT8 and self._depth <= 2 * self._columns

    def __call__(self, x: Tensor) -> Tensor:
        shape = x.shape
        if not (functional.is_plain(x, *FLOATS) and shape[-1:] == (self._depth,) and x.numel()):
            return self._plain(x)  # which also words the errors
        x = self._product.readable(x).contiguous()
        output = self._pool.empty(*shape[:-1], self._columns, dtype=self._dtype)
        if not self._centres or len(shape) != 3 or shape[1] < _FEWEST_CENTRED_TOKENS:
            self._product(x, self._bias, None, output, *self._settings)
            return output
        centre, bias = (torch.empty(n, dtype=torch.float32, device="cpu") for n in (self._depth, self._columns))
        images = [(x, output)] if shape[0] == 1 else zip(x, output, strict=True)
        for tokens, result in images:
            bindings.centre_tokens(tokens, self._plain.weight, self._bias, centre, bias)
            self._product(tokens, bias, None, result, *self._settings, centre=centre)
        return output
