"""A layer norm of a sum, as the blocks of a transformer end."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from accel_detr.common.autocast import widen


class SummedNorm(NamedTuple):
    x: Tensor  # [...,C]
    residual: Tensor | None
    gain: Tensor  # [C]
    shift: Tensor
    eps: float
    #: [...,2C]: D-FINE weighs the residual by the sigmoid of the first half, and `x` by that of the second.
    gates: Tensor | None = None
    #: The sum is clamped to this magnitude.
    limit: float = math.inf

    def __call__(self) -> Tensor:
        """Return the layer norm of the sum, in fp32 at least."""
        total = gated_sum(widen(self.x), self.residual, self.gates, self.limit)
        return F.layer_norm(total, self.gain.shape, widen(self.gain), widen(self.shift), self.eps)


def gated_sum(x: Tensor, residual: Tensor | None, gates: Tensor | None, limit: float) -> Tensor:
    if residual is not None and gates is not None:
        for_residual, for_x = gates.to(x.dtype).sigmoid().chunk(2, -1)
        x = for_residual * residual + for_x * x
    elif residual is not None:
        x = x + residual
    return x if limit == math.inf else x.clamp(-limit, limit)
