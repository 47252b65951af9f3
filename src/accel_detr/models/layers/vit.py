"""The vision transformers of RF-DETR and LW-DETR, in inference."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.common.autocast import without_autocast
from accel_detr.engine.layer_runner import runner_for
from accel_detr.engine.overrides import Override, by_name
from accel_detr.engine.shape_cache import constant
from accel_detr.models.layers import blocks
from accel_detr.reference.norm import SummedNorm


def _attention_of(layer: nn.Module) -> Any:
    """Return the layer's attention with `q_proj`, `k_proj`, `v_proj` and `o_proj` in one object, where possible.

    Releases such as 5.17 spread it over two modules, under other names.
    """
    outer: Any = getattr(layer, "attention", None)
    inner, output = getattr(outer, "attention", None), getattr(outer, "output", None)
    if torch.compiler.is_compiling() or inner is None or not (hasattr(inner, "query") and hasattr(output, "dense")):
        return outer
    projections = {"q_proj": inner.query, "k_proj": inner.key, "v_proj": inner.value, "o_proj": outer.output.dense}
    settings = {"head_dim": inner.attention_head_size, "scaling": inner.scaling}
    config = getattr(inner, "_model_config", None)
    return SimpleNamespace(**projections, **settings, _modules=projections, _model_config=config)


class Dinov2Layer(Override):
    """A ViT layer that attends within each window, or over all of an image's windows.

    Its residual stream keeps its dtype.
    """

    shows_stock_signature = True

    num_windows: int
    global_attention: bool
    norm1: nn.Module
    norm2: nn.Module
    mlp: nn.Module
    layer_scale1: Any
    layer_scale2: Any

    @classmethod
    def _fits(cls, module: nn.Module) -> bool:
        return hasattr(_attention_of(module), "q_proj")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = by_name(self, args, kwargs)
        x, attention = named["hidden_states"], _attention_of(self)
        config = getattr(attention, "_model_config", None)
        wants_weights = config is None or named.get("output_attentions", config.output_attentions)
        runner = runner_for(self, self, x)
        if runner is None or wants_weights or named.get("attention_mask") is not None:
            return super().forward(*args, **kwargs)
        windows, (first_norm, first_gain), (second_norm, second_gain), mlp = self._parts()
        together = runner.norm(first_norm, x).reshape(x.shape[0] // windows, -1, x.shape[2])
        x = _add_scaled(x, blocks.self_attention(runner, attention, together).view(x.shape), first_gain)
        return _add_scaled(x, blocks.mlp(runner, mlp, runner.norm(second_norm, x)), second_gain)

    def _parts(self) -> tuple[Any, ...]:
        windows = self.num_windows**2 if self.global_attention else 1
        return windows, (self.norm1, self.layer_scale1.lambda1), (self.norm2, self.layer_scale2.lambda1), self.mlp


class LwViTLayer(Dinov2Layer):
    window: bool
    layernorm_before: nn.Module
    layernorm_after: nn.Module
    intermediate: nn.Module
    gamma_1: Tensor
    gamma_2: Tensor

    def _parts(self) -> tuple[Any, ...]:
        first, second = (self.layernorm_before, self.gamma_1), (self.layernorm_after, self.gamma_2)
        return 1 if self.window else self.num_windows, first, second, self.intermediate


def _add_scaled(x: Tensor, y: Tensor, gain: Tensor) -> Tensor:
    with without_autocast(x.device):  # which would copy `y` to fp32 first
        return torch.addcmul(x, y, gain)


class ChannelNorm(Override):
    """The projector's layer norm over a map's channels, fused. A GPU's autocast would first copy the map to fp32."""

    data_format: str
    weight: Tensor
    bias: Tensor
    eps: float

    def forward(self, features: Tensor) -> Tensor:
        runner = runner_for(self, self, features) if self.data_format == "channels_first" else None
        if runner is not None:
            norm = SummedNorm(features.permute(0, 2, 3, 1), None, self.weight, self.bias, self.eps)
            y = runner.backend.fused_norm(norm, runner.normed_type(features))
            if y is not None:
                return y.permute(0, 3, 1, 2)
        return super().forward(features)


class ResizedPositions(Override):
    """Caches the resized learned positions in inference. Stock resizes them in every call."""

    def interpolate_pos_encoding(self, embeddings: Tensor, height: int, width: int) -> Tensor:
        resize: Any = super().interpolate_pos_encoding  # type: ignore[misc]
        return constant(self, (height, width), embeddings.device, lambda: resize(embeddings, height, width), of=self)

    def get_absolute_positions(self, learned: Tensor, *sizes: Any) -> Tensor:
        resize: Any = super().get_absolute_positions  # type: ignore[misc]
        return constant(self, sizes, learned.device, lambda: resize(learned, *sizes), of=self)


class RotaryPositions(Override):
    """Caches DINOv3's rotary embeddings among the model's own constants.

    Stock takes its grid from a process-wide cache, which may free it while a graph still reads it.
    """

    def forward(self, pixel_values: Tensor) -> Any:
        key, embed = (*pixel_values.shape[2:], pixel_values.dtype), super().forward
        with without_autocast(pixel_values.device):
            return constant(self, key, pixel_values.device, lambda: embed(pixel_values), of=self)
