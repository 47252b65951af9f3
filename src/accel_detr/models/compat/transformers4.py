"""The overrides that only transformers 4.55 needs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import widened, without_autocast
from accel_detr.engine.overrides import Override
from accel_detr.engine.shape_cache import constant
from accel_detr.models.layers.attention import Attended, DabAttention, DetrAttention
from accel_detr.models.layers.positions import is_free
from accel_detr.models.layers.sines import grid_sines


class ConditionalAttention(DabAttention):
    _heads_attribute = "num_heads"
    _output_attribute = "out_proj"


class DeformableSelfAttention(DetrAttention):
    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: Tensor | None = None,
        output_attentions: bool = False,
    ) -> Attended:
        mask = None if attention_mask is None else self._visible(attention_mask)
        return super().forward(hidden_states, mask, position_embeddings, output_attentions=output_attentions)

    def _visible(self, mask: Tensor) -> Tensor:
        return mask[:, None, None, :].bool()


class RTDetrSelfAttention(DeformableSelfAttention):
    def _visible(self, mask: Tensor) -> Tensor:
        # The denoising mask is true where attention is forbidden. Stock adds it to the scores, which leaks the labels.
        return ~mask if mask.dtype == torch.bool else mask


class HybridEncoderPositions(Override):
    def build_2d_sincos_position_embedding(self, *args: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
        if is_free(*args[:2]):
            return grid_sines(*args, device=device).to(dtype)  # type: ignore[misc]
        build = super().build_2d_sincos_position_embedding  # type: ignore[misc]
        with without_autocast(device):
            embed = partial(build, *args, device=device, dtype=widened(dtype))
            return constant(self, ("grid", *args, dtype), device, lambda: embed().to(dtype))


class SwinWindowMask(Override):
    """Builds Swin's shifted-window mask on the device. Stock fills its regions with host scalars."""

    window_size: int
    shift_size: int

    def get_attn_mask(self, height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        if self.shift_size <= 0:
            return None
        size = self.window_size

        def band(length: int) -> Tensor:  # [windows, size]: true on the pixels that the shift wrapped around
            return (torch.arange(length, device=device) >= length - self.shift_size).view(-1, size)

        region = (2 * band(height)[:, None, :, None] + band(width)[None, :, None, :]).reshape(-1, size * size)
        return (region[:, :, None] != region[:, None, :]).to(dtype) * -100.0


def make_savable(model: Any) -> Any:
    """Declare that Deformable DETR's decoder shares the model's heads, and return the model.

    With box refinement, stock does not declare that, so saving it raises.
    """
    declared = getattr(model, "_tied_weights_keys", None)
    if model.config.model_type == "deformable_detr" and isinstance(declared, list):
        model._tied_weights_keys = [*declared, r"model\.decoder\.(bbox|class)_embed\."]
    return model
