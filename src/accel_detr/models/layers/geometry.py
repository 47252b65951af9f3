"""Grids, anchors and valid areas of feature pyramids: in fp32, made on the device, with nothing uploaded."""

from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import widen, widened
from accel_detr.engine.override import Override
from accel_detr.reference.deformable import Shapes

_ANCHOR_SIZE = 0.05  # on the finest level; it doubles with each coarser one
_MARGIN = 0.01


def level_sizes(shapes: Shapes, device: torch.device) -> Tensor:
    """[L,2]. Filled in, because an upload cannot be captured in a graph."""
    sides = [torch.full((), side, dtype=torch.long, device=device) for shape in shapes for side in shape]
    return torch.stack(sides).view(-1, 2)


def anchor_logits(shapes: Shapes, extents: Any, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A box around each pixel as logits [B,S,4], and whether it is clear of the image's edge [B,S,1].

    `extents` gives each level's unpadded (height, width): numbers, or [B,1,1] tensors.
    """
    levels = []
    for level, ((height, width), (valid_height, valid_width)) in enumerate(zip(shapes, extents, strict=True)):
        y = (torch.arange(height, dtype=dtype, device=device)[None, :, None] + 0.5) / valid_height
        x = (torch.arange(width, dtype=dtype, device=device)[None, None, :] + 0.5) / valid_width
        x, y = torch.broadcast_tensors(x, y)
        side = torch.full_like(x, _ANCHOR_SIZE * 2.0**level)
        levels.append(torch.stack([x, y, side, side], -1).flatten(1, 2))
    boxes = torch.cat(levels, 1)
    return torch.log(boxes / (1 - boxes)), ((boxes > _MARGIN) & (boxes < 1 - _MARGIN)).all(-1, keepdim=True)


class Float32Ratios(Override):
    """Stock works out the unpadded share of each level in the activations' type."""

    def get_valid_ratio(self, mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return super().get_valid_ratio(mask, widened(dtype))  # type: ignore[misc]


class Float32Proposals(Float32Ratios):
    """LW-DETR and RF-DETR."""

    def gen_encoder_output_proposals(self, features: Tensor, *args: Any) -> tuple[Any, ...]:
        queries, *rest = super().gen_encoder_output_proposals(widen(features), *args)  # type: ignore[misc]
        return queries.to(features.dtype), *rest


class Float32Anchors(Override):
    """DEIMv2 and OmDet-Turbo."""

    def generate_anchors(self, *args: Any, dtype: torch.dtype = torch.float32, **kwargs: Any) -> Any:
        return super().generate_anchors(*args, dtype=widened(dtype), **kwargs)  # type: ignore[misc]
