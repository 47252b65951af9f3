"""The steps around a convolution that a backend may fold into it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.autocast import without_autocast


@dataclass(frozen=True, eq=False)
class Surroundings:
    #: The rows of zeros that are added below the input, and the columns on its right.
    extra_padding: tuple[int, int] = (0, 0)
    #: A scale and a shift that follow the activation, each a tensor of one number.
    affine: tuple[Tensor, Tensor] | None = None
    #: Whether the residual is added after those, and not before the activation.
    adds_last: bool = False

    def around(
        self,
        conv: Callable[..., Tensor],
        x: Tensor,
        residual: Tensor | None = None,
        overwrite_residual: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Run a fused convolution, and these as steps of their own. `out` is a place that it need not use."""
        x = padded(x, self.extra_padding)
        if residual is None or self.adds_last:
            y = conv(x)
        elif overwrite_residual:
            y = conv(x, residual, overwrite_residual=True)
        else:
            y = conv(x, residual)
        if self.affine is not None:
            scale, shift = self.affine
            with without_autocast(y.device):  # which would copy `y` to fp32 first
                y = torch.addcmul(shift, y, scale)
        return add_to_first(y, residual) if self.adds_last and residual is not None else y


def padded(x: Tensor, extra_padding: tuple[int, int]) -> Tensor:
    below, right = extra_padding
    return F.pad(x, (0, right, 0, below)) if below or right else x


def add_to_first(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum, in the memory of its first term if it fits there."""
    return first.add_(second) if (first.shape, first.dtype) == (second.shape, second.dtype) else first + second
