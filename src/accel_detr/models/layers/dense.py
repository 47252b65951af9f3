"""Which of a model's modules run on a backend's dense kernels."""

import re
from typing import Any

from torch import Tensor, nn

from accel_detr.engine.float32 import Float32Head
from accel_detr.engine.kernel_layers import LayerNorm, Linear, MaxPool, is_plain_linear
from accel_detr.engine.overrides import Override

#: The last two are Mask2Former's. Its decoder has the batch second, where int8 would centre tokens across images.
_ALWAYS_FLOAT = ("sampling_offsets", "class_predictor", "transformer_module")
#: In a decoder: the projections of every pixel, and the feed-forward blocks.
_LARGE = re.compile(r"(encoder|cross)_attn\.(k|v|value)_proj|layers\.\d+\.(mlp\.|fc[12])")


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
    """Return the module's dense-kernel override, or None. Types must match exactly: a subclass may compute anything."""
    kind = getattr(module, "_stock_class", type(module))
    if kind.__name__ in _HEADS and kind.__module__.startswith("transformers.models."):
        return PredictionHead
    return _OVERRIDES.get(kind)


def kept_in_float(detector: nn.Module, prefix: str) -> set[nn.Module]:
    """Return the modules that int8 skips: heads, sampling offsets, and a decoder's attention for its few queries."""
    kept: set[nn.Module] = set()
    for path, module in detector.named_modules():
        if isinstance(module, Float32Head) or path.endswith(_ALWAYS_FLOAT):
            kept.update(module.modules())
        elif type(module).__name__ == f"{prefix}Decoder":
            kept.update(part for name, part in module.named_modules() if not _LARGE.search(name))
    return kept
