"""Linear layers, norms and pooling, which run on a backend's dense kernels in inference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from accel_detr.backend import Backend, FusedConv
from accel_detr.common.autocast import compute_dtype, without_autocast
from accel_detr.common.precision import Precision
from accel_detr.common.tensors import is_plain_parameter
from accel_detr.engine import call_state, gate
from accel_detr.engine.fusion import folding
from accel_detr.engine.gate import FastPath
from accel_detr.engine.overrides import Override
from accel_detr.reference.convolution import Activation
from accel_detr.reference.linear import FoldedLinear


def prepared_linear(
    backend: Backend,
    layers: Sequence[Any],
    precision: Precision,
    dtype: torch.dtype,
    activation: Activation | None = None,
    is_private: bool = False,
    gain: Tensor | None = None,
    reads_outliers: bool = False,
) -> Callable[[Tensor], Tensor]:
    """Return one product for linear layers or 1x1 convolutions that read the same input, with their results joined.

    The weights are read now, multiplied by each output's `gain`, and cast to `dtype`. `is_private` and
    `reads_outliers` are passed to `FoldedLinear`.
    """
    weights = [layer.weight.detach().flatten(1) for layer in layers]
    biases = [
        weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        for layer, weight in zip(layers, weights, strict=True)
    ]
    weight, bias = _joined(weights), _joined(biases)
    if gain is not None:
        weight, bias = weight * gain.detach()[:, None], bias * gain.detach()
    weight, bias = weight.to(dtype), bias.to(dtype)

    stays_float = precision is Precision.INT8 and isinstance(layers[0], FloatLinear)
    reads_in_place = precision is Precision.FP32 and isinstance(layers[0], Float32Linear)
    folded = FoldedLinear(weight, bias, activation, precision, is_private, stays_float, reads_outliers)
    prepared = None if reads_in_place else backend.prepare_linear(folded)
    if prepared is None:
        return lambda x: backend.linear(x.to(dtype), weight, bias, activation)
    if precision is Precision.INT8 or getattr(prepared, "casts_input", False):
        return prepared
    return lambda x: prepared(x.to(dtype))


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class Linear(Override):
    summary = "linear layers, with gradients off"
    _packs_float32: ClassVar[bool] = True

    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        backend = self._runtime.backend
        precision = self._precision(input.device) if gate.allows(FastPath.PREPARED, self) else None
        if precision is None or not self._may_be_prepared(precision, input):
            return backend.linear(input, self.weight, self.bias)
        prepare = partial(prepared_linear, backend, [self], precision, precision.dtype)
        if precision is Precision.FP32 and not self._runtime.keeps_weights:
            return prepare()(input)
        return self._runtime.cache.get(self, precision, prepare)(input)

    def _precision(self, device: torch.device) -> Precision:
        return self._runtime.precision.in_effect(device)

    def _may_be_prepared(self, precision: Precision, x: Tensor) -> bool:
        if precision is Precision.FP32 and not self._packs_float32:
            return False
        if precision is Precision.FP32 and x.dtype != torch.float32:  # torch refuses it, in its own words
            return False
        return is_plain_parameter(self.weight) and self.weight.dtype == torch.float32


class FloatLinear(Linear):
    """A linear layer of an int8 model that runs in the fastest float type: it is sensitive, or too small to gain."""


class Float32Linear(FloatLinear):
    """A linear layer that stays in fp32, as those of the heads do.

    Its weights are read where they lie, since people edit single classes' rows through `.data`.
    """

    _packs_float32 = False

    def _precision(self, device: torch.device) -> Precision:
        return Precision.FP32.in_effect(device)


class PatchEmbedding(Override):
    """A vision transformer's first convolution. Its module reshapes the result, so no fused plan covers it."""

    summary = "patch embeddings"

    weight: Tensor

    @classmethod
    def _fits(cls, module: Any) -> bool:
        return folding.is_conv(module) and module.kernel_size == module.stride != (1, 1) and module.in_channels <= 4

    def forward(self, input: Tensor) -> Tensor:
        is_usual = type(input) is Tensor and input.ndim == 4 and input.numel() > 0 and input.dtype == self.weight.dtype
        if not (is_usual and gate.allows(FastPath.PREPARED, self)) or call_state.current.is_observed:
            return super().forward(input)
        runtime, precision = self._runtime, self._runtime.precision.in_effect(input.device)

        def fuse() -> FusedConv:
            dtype = compute_dtype(input.device, self.weight.dtype)
            with without_autocast(input.device):
                return runtime.backend.fuse_conv(replace(folding.fold(self, None), precision=precision).to(dtype))

        return runtime.cache.get(self, precision, fuse)(input)


class MaxPool(Override):
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: bool
    return_indices: bool

    def forward(self, input: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding)
        is_square = all(isinstance(number, int) for number in window)
        is_usual = is_square and self.dilation == 1 and not (self.ceil_mode or self.return_indices)
        if is_usual and gate.allows_on([input], FastPath.SHORTCUT, self):
            return self._runtime.backend.max_pool(input, *window)
        return super().forward(input)


class AveragePool(Override):
    kernel_size: Any
    stride: Any
    padding: Any
    divisor_override: int | None

    def forward(self, input: Tensor) -> Tensor:
        side = self.kernel_size
        is_usual = isinstance(side, int) and (self.stride, self.padding, self.divisor_override) == (side, 0, None)
        if is_usual and gate.allows(FastPath.SHORTCUT, self) and not any(length % side for length in input.shape[-2:]):
            return self._runtime.backend.average_pool(input, side)
        return super().forward(input)


class LayerNorm(Override):
    weight: Tensor
    bias: Tensor | None
    eps: float

    def forward(self, input: Tensor) -> Tensor:
        if gate.allows(FastPath.SHORTCUT) and self.bias is not None:
            return self._runtime.backend.add_layer_norm(input, None, self.weight, self.bias, self.eps)
        return super().forward(input)


#: The override of each of torch's layers. Types must match exactly, since a subclass may compute anything.
OVERRIDES: dict[type, type[Override]] = {nn.Linear: Linear, nn.MaxPool2d: MaxPool, nn.LayerNorm: LayerNorm}
#: Those for a backend that fuses convolutions, but leaves other layers to torch unless a `LayerRunner` has them.
SMALL_OVERRIDES: dict[type, type[Override]] = {nn.AvgPool2d: AveragePool, nn.LayerNorm: LayerNorm}


def is_plain_linear(layer: Any) -> bool:
    """Tell whether the layer has only our `Linear` override and no hooks, so that its weights can replace a call."""
    if not (isinstance(layer, Linear) and gate.allows(FastPath.SHORTCUT, layer)):
        return False
    return len(vars(type(layer)).get("_overrides", ())) == 1 and is_plain_parameter(layer.weight)
