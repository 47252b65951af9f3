"""Linear layers, norms, pooling and the steps around them, which run on a backend's dense kernels in inference."""

from typing import Any

import torch
from torch import Tensor

from accel_detr.backend import Backend
from accel_detr.common.precision import Precision
from accel_detr.common.tensors import is_plain_parameter
from accel_detr.engine import gate
from accel_detr.engine.fusion.folding import activation_of
from accel_detr.engine.gate import FastPath
from accel_detr.engine.overrides import Override
from accel_detr.reference.convolution import Activation
from accel_detr.reference.linear import FoldedLinear


class Linear(Override):
    summary = "linear layers, with gradients off"

    def forward(self: Any, input: Tensor) -> Tensor:
        return self._activated(input, None)

    def _activated(self: Any, x: Tensor, activation: Activation | None) -> Tensor:
        runtime, precision = self._runtime, self._precision(x.device)
        if precision is not Precision.FP32 and self._may_be_prepared():
            prepared = runtime.cache.get(self, (precision, activation), lambda: self._prepare(precision, activation))
            if prepared is not None:
                return prepared(x)
        return runtime.backend.linear(x, self.weight, self.bias, activation)

    def _precision(self, device: torch.device) -> Precision:
        return self._runtime.precision.in_effect(device)

    def _prepare(self: Any, precision: Precision, activation: Activation | None) -> Any:
        bias = None if self.bias is None else self.bias.detach()
        folded = FoldedLinear(self.weight.detach(), bias, activation, precision)
        return self._runtime.backend.prepare_linear(folded.to(precision.dtype))

    def _may_be_prepared(self: Any) -> bool:
        return (
            gate.allows(FastPath.PREPARED, self)
            and is_plain_parameter(self.weight)
            and self.weight.dtype == torch.float32
        )


class FloatLinear(Linear):
    """A linear layer that stays in float in an int8 model: rounding would move boxes, or it is too small to gain."""

    def _precision(self, device: torch.device) -> Precision:
        return Precision.FP32.in_effect(device)


class MaxPool(Override):
    def forward(self: Any, input: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding)
        usual = self.dilation == 1 and not (self.ceil_mode or self.return_indices)
        if (
            gate.allows_on([input], FastPath.SHORTCUT, self)
            and usual
            and all(isinstance(number, int) for number in window)
        ):
            return self._runtime.backend.max_pool(input, *window)
        return super().forward(input)


class LayerNorm(Override):
    def forward(self: Any, input: Tensor) -> Tensor:
        if gate.allows(FastPath.SHORTCUT) and self.bias is not None:
            return self._runtime.backend.add_layer_norm(input, None, self.weight, self.bias, self.eps)
        return super().forward(input)


def _may_skip(override: type[Override], module: Any) -> bool:
    return (
        isinstance(module, override)
        and gate.allows(FastPath.SHORTCUT, module)
        and len(vars(type(module)).get("_overrides", ())) == 1
    )


def is_plain_linear(layer: Any) -> bool:
    """Tell whether the layer has only our `Linear` override and no hooks, so that its weights can replace a call."""
    return _may_skip(Linear, layer) and is_plain_parameter(layer.weight)


def activated(layer: Any, activation: Any, x: Tensor) -> Tensor:
    """Return `activation(layer(x))`, as one fused step where possible."""
    if is_plain_linear(layer):
        name = activation_of(activation)
        if name and gate.allows(FastPath.SHORTCUT, activation):
            return layer._activated(x, name)
    return activation(layer(x))


def normalised_sum(backend: Backend, norm: Any, x: Tensor, residual: Tensor) -> Tensor:
    """Return `norm(x + residual)`, as one fused step where possible."""
    if _may_skip(LayerNorm, norm) and norm.bias is not None:
        return backend.add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)
    return norm(x + residual)
