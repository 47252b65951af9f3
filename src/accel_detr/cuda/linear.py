"""A linear layer with its activation and residual: in one kernel of ours, or in cuBLAS's and then torch's.

cuBLAS also has a kernel with a ReLU. It is not used, since it may turn the NaN that follows an overflow into 0.
"""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from accel_detr.common.watchers import is_dispatch_watched
from accel_detr.cuda import driver, launching, products, routes, settings
from accel_detr.cuda.launching import Layer, Program, Window
from accel_detr.reference.linear import FoldedLinear, scaled_sum


def prepare(linear: FoldedLinear) -> "CudaLinear | None":
    """Return the layer for the GPU, or None if our kernel cannot read its weights where they lie."""
    weight, bias = linear.weight, linear.bias
    if weight.dtype not in launching.TYPE_NAMES or weight.ndim != 2 or not weight.is_contiguous():
        return None
    if bias is not None and not (
        bias.shape == weight.shape[:1] and bias.is_contiguous() and bias.dtype == weight.dtype
    ):
        return None
    is_aligned = weight.shape[1] * weight.itemsize % 16 == 0 and driver.is_aligned(weight)
    return CudaLinear(linear) if is_aligned and 0 < weight.numel() <= launching.MOST_ELEMENTS else None


class CudaLinear:
    casts_input = True

    def __init__(self, linear: FoldedLinear) -> None:
        self._linear, self._dtype = linear, linear.weight.dtype
        self._outputs, self._inputs = linear.weight.shape
        window = Window(tap_depth=self._inputs, weight_stride=self._inputs)
        self._layer = Layer(linear.weight, linear.bias, window=window, activation=linear.activation, adds_last=True)
        self._key = (self._dtype, linear.weight.shape, linear.activation)
        #: The latest call on our kernel. Without a graph, finding the route again would take longer than the product.
        self._latest: tuple[Hashable, launching.Repeatable] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x, latest = x.to(self._dtype), self._latest
        if latest is None or is_dispatch_watched() or latest[0] != self._circumstances(x) or not routes.may_choose():
            return self._by_fastest(x, None, None)
        y = x.new_empty((*x.shape[:-1], self._outputs))
        latest[1](driver.aligned(x), y)
        return y

    def _circumstances(self, x: Tensor) -> Hashable:
        return x.shape, x.device, self._splits()

    def _splits(self) -> bool:
        return self._dtype == torch.float32 and not settings.products_allow_tf32()

    def added_to(self, residual: Tensor, x: Tensor, gain: Tensor) -> Tensor:
        """Return `residual + gain * self(x)`, for a gain [outputs]."""
        has_shapes = residual.shape == (*x.shape[:-1], self._outputs) and gain.shape == (self._outputs,)
        if not (has_shapes and residual.dtype == gain.dtype == torch.float32):
            return scaled_sum(residual, self(x), gain)
        return self._by_fastest(x.to(self._dtype), residual, gain)

    def _by_fastest(self, x: Tensor, residual: Tensor | None, gain: Tensor | None) -> Tensor:
        rows = x.numel() // self._inputs
        is_usual = x.shape[-1:] == (self._inputs,) and x.device == self._linear.weight.device
        if not (is_usual and 0 < rows * max(self._inputs, self._outputs) <= launching.MOST_ELEMENTS):
            return self._run(x, residual, gain, None)
        output = self._dtype if residual is None else residual.dtype
        kind = products.Kind(self._dtype, output, splits=self._splits())
        candidates = partial(products.candidates, kind, rows, self._outputs, x.device)
        key = (self._key, kind, residual is None)
        return routes.by_fastest(partial(self._run, x, residual, gain), key, candidates, x)

    def _run(self, x: Tensor, residual: Tensor | None, gain: Tensor | None, program: Program | None) -> Tensor:
        self._latest = None
        if program is None:
            y = self._linear(x)
            return y if residual is None or gain is None else scaled_sum(residual, y, gain)
        y = x.new_empty((*x.shape[:-1], self._outputs), dtype=self._dtype if residual is None else residual.dtype)
        layer = self._layer if gain is None else self._layer._replace(gain=gain.contiguous())
        summand = None if residual is None else _as_map(residual.contiguous())
        pixels, output = _as_map(driver.aligned(x)), _as_map(y)
        launching.run(program, layer, pixels, summand, output)
        if residual is None and not is_dispatch_watched():
            self._latest = self._circumstances(x), launching.Repeatable(program, layer, pixels, output)
        return y


def _as_map(rows: Tensor) -> Tensor:
    """Return contiguous rows as a channels-last map that is one pixel high."""
    size, channels = rows.numel(), rows.shape[-1]
    return rows.as_strided((1, channels, 1, size // channels), (size, 1, size, channels))
