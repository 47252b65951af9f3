"""The layers that fusion understands. Types must match exactly: a subclass may compute anything."""

from typing import Any

import torch
from torch import nn

from accel_detr.common.autocast import widen
from accel_detr.common.tensors import is_plain_parameter
from accel_detr.engine.overrides import stock_class
from accel_detr.reference.convolution import Activation, FoldedConv

_FROZEN_NORM_EPS = 1e-5  # fixed in transformers' forward
_ACTIVATIONS: dict[str, Activation] = {
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELU": "gelu",
    "GELUActivation": "gelu",
}


def is_conv(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
        and is_plain_parameter(module.weight)
    )


def is_foldable_norm(module: nn.Module) -> bool:
    """Tell whether the module is a batch norm that can be folded into a convolution in eval mode."""
    kind = type(module)
    if kind in (nn.BatchNorm2d, nn.SyncBatchNorm):
        return module.running_mean is not None
    return kind.__module__.startswith("transformers.") and kind.__name__.endswith("FrozenBatchNorm2d")


def activation_of(module: nn.Module) -> Activation | None:
    kind = type(module)
    known = kind.__module__ in ("torch.nn.modules.activation", "transformers.activations")
    return _ACTIVATIONS.get(kind.__name__) if known and getattr(module, "approximate", "none") == "none" else None


def is_affine(module: Any) -> bool:
    """Tell whether the module is HGNetV2's learnt scale and shift, which are one number each."""
    kind = type(module)
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith("LearnableAffineBlock")):
        return False
    return all(is_plain_parameter(part) and part.shape == (1,) for part in (module.scale, module.bias))


def window_of_pool(module: Any) -> tuple[int, int, int] | None:
    """Return the side, stride and padding of a usual max pooling layer, or None for any other module."""
    if stock_class(module) is not nn.MaxPool2d or module.dilation != 1 or module.return_indices:
        return None
    window = (module.kernel_size, module.stride, module.padding)
    is_square = all(isinstance(number, int) for number in window)
    return window if is_square and (module.stride == 1 or not module.ceil_mode) else None


def fold(conv: Any, norm: Any) -> FoldedConv:
    """Return the convolution with the norm, if any, folded in. It is in at least fp32, whatever the weights' dtype."""
    with torch.no_grad():
        scale, bias = scale_and_shift(conv, norm)
    has_bias = conv.bias is not None or norm is not None
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    return FoldedConv(widen(conv.weight.detach()), bias.detach(), *geometry, has_bias=has_bias).scaled(scale)


def geometry_of(conv: Any) -> FoldedConv:
    """Return a convolution without weights, which can tell the shape of its output."""
    weight = torch.empty(conv.weight.shape, device="meta")
    return FoldedConv(weight, weight, conv.stride, conv.padding, conv.dilation, conv.groups)


def scale_and_shift(conv: Any, norm: Any) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Return the factor by which a frozen norm scales the convolution's weights, and the bias after the norm.

    The factor is None without a norm. Both are in at least fp32, and gradients flow through the bias.
    """
    bias = widen(conv.weight.new_zeros(len(conv.weight)) if conv.bias is None else conv.bias)
    if norm is None:
        return None, bias
    scale = torch.rsqrt(norm.running_var.to(bias.dtype) + getattr(norm, "eps", _FROZEN_NORM_EPS))
    if norm.weight is not None:
        scale = scale * norm.weight.to(bias.dtype)
    bias = (bias - norm.running_mean.to(bias.dtype)) * scale
    return scale, bias if norm.bias is None else bias + norm.bias.to(bias.dtype)
