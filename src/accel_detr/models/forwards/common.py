"""What the top-level forwards share."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from accel_detr.backend import Backend
from accel_detr.common.autocast import widened
from accel_detr.engine import gate
from accel_detr.engine.gate import FastPath
from accel_detr.engine.layer_runner import LayerRunner, runner_for
from accel_detr.engine.overrides import Override, by_name
from accel_detr.losses.targets import unpad_targets
from accel_detr.models.layers.blocks import records_layers
from accel_detr.models.layers.geometry import anchor_logits, unpadded_extents
from accel_detr.reference.deformable import Shapes

_STOCK_ONLY = ("encoder_outputs", "inputs_embeds")
_IGNORED_BY_STOCK = ("decoder_attention_mask", "decoder_inputs_embeds")


class OwnForward(Override):
    """Sends the usual call to `_run`. Calls that skip a stage go to the stock forward."""

    summary: ClassVar[str | None] = "top-level forwards without host reads or uploads"
    shows_stock_signature = True

    _output_class: ClassVar[Any]

    config: Any

    @classmethod
    def _class_attributes(cls, stock: Any) -> dict[str, Any]:
        return {"_output_class": getattr(sys.modules[stock.__module__], f"{stock.__name__}Output")}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = by_name(self, args, kwargs)
        return_dict = named.pop("return_dict", None)
        wants_tuple = not (self.config.return_dict if return_dict is None else return_dict)
        skips_a_stage = any([named.pop(name, None) is not None for name in _STOCK_ONLY])  # noqa: C419
        if skips_a_stage or named.get("pixel_values") is None:
            if isinstance(kwargs.get("labels"), Mapping):
                kwargs["labels"] = unpad_targets(kwargs["labels"])
            return super().forward(*args, **kwargs)
        outputs = self._run(**{k: v for k, v in named.items() if v is not None and k not in _IGNORED_BY_STOCK})
        return self._as_tuple(outputs) if wants_tuple else outputs

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's outputs, for the arguments that are not None."""
        raise NotImplementedError

    def _as_tuple(self, outputs: Any) -> tuple[Any, ...]:
        return outputs.to_tuple()

    def _runner_for(self, module: Any, x: Tensor, options: Mapping[str, Any]) -> LayerRunner | None:
        """Return the `LayerRunner` for the encoder or decoder, or None if it has to be called.

        It has to be called for gradients, a hook or its layers' outputs.
        """
        if not gate.allows(FastPath.PREPARED, self) or records_layers(self.config, options):
            return None
        return runner_for(self, module, x)


def mask_or_ones(pixel_values: Tensor, pixel_mask: Tensor | None) -> Tensor:
    return torch.ones_like(pixel_values[:, 0], dtype=torch.bool) if pixel_mask is None else pixel_mask


def select(tensor: Tensor, indices: Tensor) -> Tensor:
    """Gather the rows at `indices` for each image: [B,S,C], [B,K] -> [B,K,C]."""
    return tensor.gather(1, indices[..., None].expand(-1, -1, tensor.shape[-1]))


def tokens(maps: list[Tensor]) -> Tensor:
    """Flatten and concatenate levels of [B,C,h,w] into [B,S,C]."""
    return torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)


def moved_in_logits(backend: Backend, boxes: Tensor, steps: Tensor) -> Tensor:
    """Return the boxes or points that result from adding a head's steps to their logits."""
    return backend.function("sigmoid", steps + backend.function("logit", boxes))


class Pyramid(NamedTuple):
    features: Tensor  # [B,S,C]
    positions: Tensor  # [B,S,C]
    mask: Tensor  # [B,S], true on the image
    shapes: Shapes
    valid_ratios: Tensor  # [B,L,2]


class PaddedPyramidForward(OwnForward):
    """Base for forwards that attend over all levels of a padded image: Deformable DETR and the Grounding DINOs."""

    backbone: Any
    position_embedding: nn.Module
    enc_output: nn.Module
    enc_output_norm: nn.Module
    level_embed: Tensor

    def _levels(self, stages: list[Tensor], projections: Any) -> list[Tensor]:
        """Return the backbone's feature maps, projected, and the coarser ones that are made from its last."""
        maps = [projections[level](features) for level, features in enumerate(stages)]
        for level in range(len(stages), self.config.num_feature_levels):
            maps.append(projections[level](stages[-1] if level == len(stages) else maps[-1]))
        return maps

    def _pyramid(self, pixel_values: Tensor, pixel_mask: Tensor | None, projections: Any) -> Pyramid:
        pixel_mask = mask_or_ones(pixel_values, pixel_mask)
        embeds_in_backbone = hasattr(self.backbone, "position_embedding")
        stages = self.backbone(pixel_values, pixel_mask)
        stages, positions = stages if embeds_in_backbone else (stages, [])

        maps = self._levels([features for features, _ in stages], projections)
        masks = [mask for _, mask in stages]
        for coarser in maps[len(stages) :]:
            masks.append(F.interpolate(pixel_mask[None].float(), size=coarser.shape[-2:])[0].bool())
        for level in range(len(positions), len(maps)):
            features, mask = maps[level], masks[level]
            if embeds_in_backbone:
                positions.append(self.backbone.position_embedding(features, mask))
            else:
                where = {"device": features.device, "dtype": features.dtype}
                positions.append(self.position_embedding(shape=features.shape, mask=mask, **where))

        features = tokens(maps)
        # Early 5.x releases return [B,h*w,C].
        positions = [level.flatten(2).transpose(1, 2) if level.ndim == 4 else level for level in positions]
        return Pyramid(
            features,
            torch.cat([level + self.level_embed[i] for i, level in enumerate(positions)], 1).to(features.dtype),
            torch.cat([mask.flatten(1) for mask in masks], 1),
            [(level.shape[2], level.shape[3]) for level in maps],
            torch.stack([self.get_valid_ratio(mask, features.dtype) for mask in masks], 1),
        )

    def get_valid_ratio(self, mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the share of a level's width and height that is not padding, as [B,2]."""
        width, height = mask[:, 0, :].sum(1), mask[:, :, 0].sum(1)
        return torch.stack([width.to(widened(dtype)) / mask.shape[2], height.to(widened(dtype)) / mask.shape[1]], -1)

    def _proposals(self, memory: Tensor, padding: Tensor, shapes: Shapes) -> tuple[Tensor, Tensor]:
        """Return the features to score, and anchor logits that are infinite on padding and at the image's edge."""
        extents = unpadded_extents(~padding, shapes)
        logits, inside = anchor_logits(shapes, extents, memory.device, widened(memory.dtype))
        unusable = padding[..., None] | ~inside
        features = self.enc_output_norm(self.enc_output(memory.masked_fill(unusable, 0)))
        return features, logits.masked_fill(unusable, torch.inf)

    # The stock forwards' names for it.
    gen_encoder_output_proposals = generate_encoder_output_proposals = _proposals
