"""Linear layers, pooling and the steps around them, which run on a backend's dense kernels in inference."""

from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.backend import Backend
from accel_detr.library import needs_plain_pytorch
from accel_detr.models.fusion.layers import activation_of
from accel_detr.models.override import Override
from accel_detr.tensors import is_plain_parameter
from accel_detr.weight_cache import has_global_hooks, is_intercepted


class Linear(Override):
    summary = "linear layers, with gradients off"

    def forward(self: Any, input: Tensor) -> Tensor:
        return self._runtime.backend.linear(input, self.weight, self.bias)


class MaxPool(Override):
    def forward(self: Any, input: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding)
        usual = self.dilation == 1 and not (self.ceil_mode or self.return_indices)
        if may_skip_calls() and usual and all(isinstance(number, int) for number in window):
            return self._runtime.backend.max_pool(input, *window)
        return super().forward(input)


#: Types must match exactly: a subclass may compute anything.
OVERRIDES: dict[type, type[Override]] = {nn.Linear: Linear, nn.MaxPool2d: MaxPool}


def may_skip_calls(*modules: nn.Module) -> bool:
    """Whether this is eager inference, in which nobody would miss a call of these modules."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or needs_plain_pytorch():
        return False
    return not (has_global_hooks() or any(map(is_intercepted, modules)))


def is_plain_linear(layer: Any) -> bool:
    """Ours and nothing more, so that its weights may be used in place of calling it."""
    if not may_skip_calls() or vars(type(layer)).get("_overrides") != (Linear,) or is_intercepted(layer):
        return False
    return is_plain_parameter(layer.weight) and layer.weight.layout == torch.strided


def activated(layer: Any, activation: Any, x: Tensor) -> Tensor:
    """`activation(layer(x))`."""
    if is_plain_linear(layer) and (name := activation_of(activation)) and may_skip_calls(activation):
        return layer._runtime.backend.linear(x, layer.weight, layer.bias, name)
    return activation(layer(x))


def normalised_sum(backend: Backend, norm: Any, x: Tensor, residual: Tensor) -> Tensor:
    """`norm(x + residual)`."""
    if may_skip_calls(norm) and type(norm) is nn.LayerNorm and norm.bias is not None:
        return backend.add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)
    return norm(x + residual)
