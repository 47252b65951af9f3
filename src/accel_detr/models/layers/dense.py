"""Which of a model's modules run on a backend's dense kernels."""

from typing import Any

from torch import Tensor, nn

from accel_detr.engine.dense import LayerNorm, Linear, MaxPool, is_plain_linear
from accel_detr.engine.override import Override


class PredictionHead(Override):
    """Linear layers with ReLUs between them. A two-stage model runs one over every pixel."""

    def forward(self: Any, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        if not all(map(is_plain_linear, hidden)):
            return super().forward(x)
        for layer in hidden:
            x = layer._activated(x, "relu")
        return last(x)


_OVERRIDES: dict[type, type[Override]] = {nn.Linear: Linear, nn.MaxPool2d: MaxPool, nn.LayerNorm: LayerNorm}
_HEADS = {f"{prefix}MLPPredictionHead" for prefix in ("RTDetr", "RTDetrV2", "DeformableDetr", "LwDetr")}


def override_for(module: nn.Module) -> type[Override] | None:
    """Types must match exactly: a subclass may compute anything."""
    kind = getattr(module, "_stock_class", type(module))
    if kind.__name__ in _HEADS and kind.__module__.startswith("transformers.models."):
        return PredictionHead
    return _OVERRIDES.get(kind)
