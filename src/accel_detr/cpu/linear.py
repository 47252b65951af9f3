"""A linear layer whose weights are packed once, for int8 or bf16."""

import torch
from torch import Tensor

from accel_detr.common.precision import Precision
from accel_detr.cpu import buffers, dense, layers
from accel_detr.cpu.products import Direct
from accel_detr.reference.linear import FoldedLinear

#: An image's median token is estimated from at least this many.
_SAMPLED_TOKENS = 32
#: With fewer tokens, a call of the kernel for each image would cost too much.
_FEWEST_CENTRED_TOKENS = 64


class NativeLinear:
    """A transformer's tokens share a large offset in a few channels, which would use up most of int8's range. So each
    image's median token goes through the float weights, and only the differences from it are quantised. For that, an
    input with three dimensions must have the batch first.
    """

    def __init__(self, linear: FoldedLinear) -> None:
        self._columns, self._depth = linear.weight.shape
        self._pool, self._dtype, self._plain = buffers.shared_pool(), linear.precision.dtype, linear
        self._product = Direct(linear.weight.contiguous()[:, None], linear.precision)
        self._bias = None if linear.bias is None else linear.bias.float().contiguous()
        self._settings = [1, 1, 1, 1, 0, 0, 1, 1, self._depth], dense.ACTIVATION_CODES[linear.activation]
        # A layer that narrows this much reads a feed-forward block's hidden units, most of which are exactly zero.
        self._centres = linear.precision is Precision.INT8 and self._depth <= 2 * self._columns

    def __call__(self, x: Tensor) -> Tensor:
        if not (layers.is_plain(x, torch.float32, self._dtype) and x.shape[-1:] == (self._depth,) and x.numel()):
            return self._plain(x)  # which also words the errors
        x = self._product.readable(x).contiguous()
        output = self._pool.empty(*x.shape[:-1], self._columns, dtype=self._dtype)
        if not self._centres or x.ndim != 3 or x.shape[1] < _FEWEST_CENTRED_TOKENS:
            self._product(x, self._bias, None, output, *self._settings)
            return output
        for image in range(x.shape[0]):
            centre = x[image, :: x.shape[1] // _SAMPLED_TOKENS].nanmedian(0).values
            bias = torch.nn.functional.linear(centre, self._plain.weight, self._bias)
            self._product(x[image], bias, None, output[image], *self._settings, centre=centre)
        return output
