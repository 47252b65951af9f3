"""Keeps a broken image visible through a fused backbone."""

from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import widened
from accel_detr.engine.override import Override


class KeepsNaN(Override):
    """Fused ReLUs turn NaN into 0, so a broken image would get plausible boxes where stock gives NaN."""

    def forward(self, pixel_values: Tensor, *args: Any, **kwargs: Any) -> Any:
        stages = super().forward(pixel_values, *args, **kwargs)
        if torch.is_grad_enabled():
            return stages
        features, *rest = stages[-1] if isinstance(stages[-1], tuple) else [stages[-1]]
        zero_or_nan = 0 * pixel_values.sum((1, 2, 3), keepdim=True, dtype=widened(pixel_values.dtype))
        features = features + zero_or_nan.to(features.dtype)
        return [*stages[:-1], (features, *rest) if rest else features]
