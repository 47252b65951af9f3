"""A convolution with its norm folded in, followed by an optional residual and activation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.precision import Precision

Activation = Literal["relu", "silu", "gelu"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {"relu": F.relu, "silu": F.silu, "gelu": F.gelu}


@dataclass(frozen=True, eq=False)
class FoldedConv:
    """A convolution's weights and settings. Calling it gives `activation(conv2d(x) + residual)`."""

    weight: Tensor  # [out, in / groups, kh, kw]
    bias: Tensor  # [out]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    activation: Activation | None = None
    precision: Precision = Precision.FP32
    #: Whether only other fused convolutions read the result, so that a backend may keep it in a type of its choice.
    is_private: bool = False
    #: False if the bias is known to be zero.
    has_bias: bool = True

    def __call__(self, x: Tensor, residual: Tensor | None = None, overwrite_residual: bool = False) -> Tensor:
        y = F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
        if residual is not None:
            y = y + residual
        return y if self.activation is None else ACTIVATIONS[self.activation](y)

    def output_shape(self, x: Tensor, extra_padding: tuple[int, int] = (0, 0)) -> tuple[int, ...]:
        """Return the output's shape.

        Also check the input, since the errors of fused kernels do not say what is wrong.
        """
        outputs, inputs, *kernel = self.weight.shape
        sides = [
            (side + extra + 2 * pad - gap * (taps - 1) - 1) // step + 1
            for side, extra, pad, gap, taps, step in zip(
                x.shape[2:], extra_padding, self.padding, self.dilation, kernel, self.stride, strict=True
            )
        ]
        if x.shape[1] != inputs * self.groups or min(sides) < 1:
            raise RuntimeError(
                f"A convolution with {inputs * self.groups} input channels and a {kernel[0]}x{kernel[1]} kernel "
                f"cannot take an input of shape {list(x.shape)}."
            )
        return (x.shape[0], outputs, *sides)

    def is_finite(self) -> bool:
        return bool((self.weight.sum(dtype=torch.float32) + self.bias.sum(dtype=torch.float32)).isfinite())

    def scaled(self, gain: Tensor | None) -> "FoldedConv":
        """Return this convolution with each filter times its gain, and the same bias."""
        return self if gain is None else replace(self, weight=self.weight * gain[:, None, None, None])

    def after(self, scale: Tensor, shift: Tensor) -> "FoldedConv":
        """Return this convolution of `x * scale + shift`, for two single numbers. It must have no padding."""
        bias = self.bias + shift * self.weight.sum((1, 2, 3))
        return replace(self, weight=self.weight * scale, bias=bias, has_bias=True)

    def plus(self, smaller: "FoldedConv") -> "FoldedConv":
        """Return one convolution for the sum of two branches whose kernels are centred on the same input pixels."""
        rows, columns = ((a - b) // 2 for a, b in zip(self.weight.shape[2:], smaller.weight.shape[2:], strict=True))
        padded = F.pad(smaller.weight, (columns, columns, rows, rows))
        return replace(self, weight=self.weight + padded, bias=self.bias + smaller.bias, has_bias=True)

    def to(self, dtype: torch.dtype) -> "FoldedConv":
        return replace(self, weight=self.weight.to(dtype), bias=self.bias.to(dtype))
