"""Prediction heads in inference."""

from torch import Tensor

from accel_detr.engine.layer_runner import runner_for
from accel_detr.engine.overrides import Override
from accel_detr.models.layers import blocks


class PredictionHead(Override):
    """Linear layers with their activations fused in. A two-stage model runs one over every pixel."""

    def forward(self, x: Tensor) -> Tensor:
        runner = runner_for(self, self, x)
        return super().forward(x) if runner is None else blocks.head(runner, self, x)
