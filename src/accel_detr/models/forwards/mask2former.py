"""Mask2Former's pixel decoder. Stock uploads the sizes of its levels."""

import sys
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.common.autocast import widened
from accel_detr.engine.overrides import by_name
from accel_detr.models.forwards.common import tokens
from accel_detr.models.layers.geometry import Float32Ratios


class PixelDecoderForward(Float32Ratios):
    shows_stock_signature = True

    _output_class: ClassVar[Any]

    num_feature_levels: int
    num_fpn_levels: int
    input_projections: list[nn.Module]
    lateral_convolutions: list[nn.Module]
    output_convolutions: list[nn.Module]
    position_embedding: nn.Module
    encoder: nn.Module
    mask_projection: nn.Module
    level_embed: Tensor

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        return {"_output_class": sys.modules[stock.__module__].Mask2FormerPixelDecoderOutput}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = by_name(self, args, kwargs)
        if named.get("encoder_outputs") is not None:
            return super().forward(*args, **kwargs)
        features, levels = named["features"], self.num_feature_levels
        coarsest_first = features[::-1][:levels]
        maps = [self.input_projections[level](x) for level, x in enumerate(coarsest_first)]
        memory, shapes = tokens(maps), [(level.shape[2], level.shape[3]) for level in maps]
        by_shape = "shape" in getattr(self.position_embedding, "_argument_names", ())
        positions = [
            self.position_embedding(*((x.shape, x.device, x.dtype) if by_shape else (x,))) for x in coarsest_first
        ]
        encoded = self.encoder(
            inputs_embeds=memory,
            attention_mask=None,  # it knows of no padding
            position_embeddings=tokens(
                [level + self.level_embed[i][:, None, None] for i, level in enumerate(positions)]
            ),
            spatial_shapes_list=shapes,
            valid_ratios=memory.new_ones(memory.shape[0], levels, 2, dtype=widened(memory.dtype)),
            output_attentions=named.get("output_attentions"),
            output_hidden_states=named.get("output_hidden_states"),
            return_dict=True,
        )
        parts = encoded.last_hidden_state.split([height * width for height, width in shapes], 1)
        outputs = [part.transpose(1, 2).unflatten(2, shape) for part, shape in zip(parts, shapes, strict=True)]
        for index, finer in enumerate(features[: self.num_fpn_levels][::-1]):
            lateral = self.lateral_convolutions[index](finer)
            enlarged = F.interpolate(outputs[-1], size=lateral.shape[-2:], mode="bilinear", align_corners=False)
            outputs.append(self.output_convolutions[index](lateral + enlarged))
        return self._output_class(
            mask_features=self.mask_projection(outputs[-1]),
            multi_scale_features=tuple(outputs[:levels]),
            attentions=encoded.attentions,
        )
