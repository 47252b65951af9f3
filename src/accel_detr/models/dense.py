"""Linear layers, norms, pooling and the steps around them, which run on a backend's dense kernels in inference."""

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


class LayerNorm(Override):
    def forward(self: Any, input: Tensor) -> Tensor:
        if may_skip_calls() and self.bias is not None:
            return self._runtime.backend.add_layer_norm(input, None, self.weight, self.bias, self.eps)
        return super().forward(input)


class PredictionHead(Override):
    """Linear layers with ReLUs between them. A two-stage model runs one over every pixel."""

    def forward(self: Any, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        if not (may_skip_calls() and all(map(is_plain_linear, hidden))):
            return super().forward(x)
        for layer in hidden:
            x = self._runtime.backend.linear(x, layer.weight, layer.bias, "relu")
        return last(x)


_OVERRIDES: dict[type, type[Override]] = {nn.Linear: Linear, nn.MaxPool2d: MaxPool, nn.LayerNorm: LayerNorm}
_HEADS = {f"{prefix}MLPPredictionHead" for prefix in ("RTDetr", "RTDetrV2", "DeformableDetr", "LwDetr")}


def override_for(module: nn.Module) -> type[Override] | None:
    """Types must match exactly: a subclass may compute anything."""
    kind = getattr(module, "_stock_class", type(module))
    if kind.__name__ in _HEADS and kind.__module__.startswith("transformers.models."):
        return PredictionHead
    return _OVERRIDES.get(kind)


def _has_only(override: type[Override], module: Any) -> bool:
    return vars(type(module)).get("_overrides") == (override,) and not is_intercepted(module)


def may_skip_calls(*modules: nn.Module) -> bool:
    """Whether this is eager inference, in which nobody would miss a call of these modules."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or needs_plain_pytorch():
        return False
    return not (has_global_hooks() or any(map(is_intercepted, modules)))


def is_plain_linear(layer: Any) -> bool:
    """Ours and nothing more, so that its weights may be used in place of calling it."""
    if not (may_skip_calls() and _has_only(Linear, layer)):
        return False
    return is_plain_parameter(layer.weight) and layer.weight.layout == torch.strided


def activated(layer: Any, activation: Any, x: Tensor) -> Tensor:
    """`activation(layer(x))`."""
    if is_plain_linear(layer) and (name := activation_of(activation)) and may_skip_calls(activation):
        return layer._runtime.backend.linear(x, layer.weight, layer.bias, name)
    return activation(layer(x))


def normalised_sum(backend: Backend, norm: Any, x: Tensor, residual: Tensor) -> Tensor:
    """`norm(x + residual)`."""
    if may_skip_calls() and _has_only(LayerNorm, norm) and norm.bias is not None:
        return backend.add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)
    return norm(x + residual)
