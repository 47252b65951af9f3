"""Prediction heads in inference."""

from typing import Any

from torch import Tensor

from accel_detr.engine.layer_runner import runner_for
from accel_detr.engine.overrides import Override
from accel_detr.models.layers import blocks


class PredictionHead(Override):
    """Linear layers with their activations fused in. A two-stage model runs one over every pixel."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        runner = runner_for(self, self, args[0]) if len(args) == 1 and not kwargs else None
        return super().forward(*args, **kwargs) if runner is None else blocks.head(runner, self, args[0])
