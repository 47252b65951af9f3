"""Channels-last convolutions on oneDNN, with packed weights and the residual and activation fused in."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from accel_detr.backend import FusedConv
from accel_detr.errors import one_line
from accel_detr.reference.convolution import ACTIVATIONS, FoldedConv

# oneDNN's name and algorithm for each activation.
_POST_OPS = {None: ("none", ""), "relu": ("relu", ""), "silu": ("swish", ""), "gelu": ("gelu", "none")}


def fuse(conv: FoldedConv) -> FusedConv:
    conv = replace(conv, weight=conv.weight.contiguous(memory_format=torch.channels_last))
    if not conv.weight.is_cpu or onednn_problem(conv.weight.dtype):
        return conv
    # oneDNN's ReLU turns NaN into 0, which would make a diverged model look healthy.
    return PackedConv(conv) if conv.is_finite() else conv


class PackedConv:
    """A fused oneDNN convolution with packed weights.

    It uses the private operators that Inductor uses; `onednn_problem` checks them first.
    """

    def __init__(self, conv: FoldedConv) -> None:
        self._geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        self._output_shape = conv.output_shape
        self._weight = conv.weight
        self._bias = conv.bias
        self._activation = conv.activation
        self._packed: tuple[Hashable, Tensor] | None = None
        self._previous_call: Hashable = None

    def __call__(self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        onednn = torch.ops.mkldnn
        shape = self._output_shape(x)
        operands = (self._weight_for(x), self._bias, *self._geometry)
        x = x.to(self._bias.dtype).contiguous(memory_format=torch.channels_last)
        if residual is None:
            name, algorithm = _POST_OPS[self._activation]
            return onednn._convolution_pointwise(x, *operands, name, [], algorithm)

        # With one channel or one pixel the layout is ambiguous, and torch 2.7's fused sum fails.
        if residual.shape != shape or residual.dtype != x.dtype or shape[1] == 1 or shape[2:] == (1, 1):
            return self._activate(onednn._convolution_pointwise(x, *operands, "none", [], "") + residual)
        residual = residual.contiguous(memory_format=torch.channels_last)
        fused = "relu" if self._activation == "relu" else None  # the only one that oneDNN's in-place sum takes
        epilogue = ("add", 1.0, fused, [], "")  # type: ignore[var-annotated]
        if overwrite_residual:
            y = onednn._convolution_pointwise_.binary(residual, x, *operands, *epilogue)
        else:
            y = onednn._convolution_pointwise.binary(x, residual, *operands, *epilogue)
        return y if fused else self._activate(y)

    def _weight_for(self, x: Tensor) -> Tensor:
        """Return the packed weights if they were packed for this input size, and else the plain ones.

        They are packed for the first size, or the last one that came twice in a row. oneDNN's layout depends on the
        size, and it converts between layouts 30 times as slowly as from plain weights.
        """
        call, packed = (x.shape, torch.get_num_threads()), self._packed
        if packed is None or packed[0] != call == self._previous_call:
            weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._geometry, list(x.shape))
            packed = self._packed = (call, weight)
        self._previous_call = call
        return packed[1] if packed[0] == call else self._weight

    def _activate(self, y: Tensor) -> Tensor:
        return y if self._activation is None else ACTIVATIONS[self._activation](y)


def onednn_problem(dtype: torch.dtype) -> str | None:
    """Return why `PackedConv` cannot be used for this type, or None if it can."""
    if not torch.backends.mkldnn.is_available():
        return "this torch was built without oneDNN"
    if not torch.backends.mkldnn.enabled:
        return "torch.backends.mkldnn.enabled is off"
    return _self_check(dtype)


@cache
def _self_check(dtype: torch.dtype) -> str | None:
    def wave(*shape: int) -> Tensor:  # not random: the user's generator stays untouched
        return torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu").sin().view(shape)

    x, residual = wave(1, 4, 5, 6), wave(1, 8, 5, 6)
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    try:
        with torch.autocast("cpu", enabled=False):
            for activation in (None, *ACTIVATIONS):
                conv = FoldedConv(wave(8, 4, 3, 3) / 4, wave(8), (1, 1), (1, 1), (1, 1), 1, activation)
                packed = PackedConv(conv.to(dtype))
                for other, overwrite in ((None, False), (residual, False), (residual, True)):
                    actual = packed(x, other if other is None else other.to(dtype, copy=True), overwrite)
                    if not torch.allclose(actual.float(), conv(x, other), atol=tolerance, rtol=tolerance):
                        return "torch's fused oneDNN convolution gave a wrong result"
    except Exception as error:  # private operators may change in any way
        return f"torch's fused oneDNN convolution failed ({one_line(error)})"
    return None
