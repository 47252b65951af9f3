"""Grids, anchors and valid areas of feature pyramids: in fp32, made on the device, with nothing uploaded."""

from typing import Any

import torch
from torch import Tensor

from accel_detr.common.autocast import widen, widened
from accel_detr.engine.overrides import Override
from accel_detr.engine.shape_cache import constant
from accel_detr.reference.deformable import Shapes

_ANCHOR_SIZE = 0.05  # on the finest level; it doubles with each coarser one
_MARGIN = 0.01


def level_sizes(shapes: Shapes, device: torch.device) -> Tensor:
    """Return each level's (height, width) as [L,2], filled in on the device: a graph cannot capture an upload."""
    sides = [torch.full((), side, dtype=torch.long, device=device) for shape in shapes for side in shape]
    return torch.stack(sides).view(-1, 2)


def anchor_logits(shapes: Shapes, extents: Any, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the results of `anchor_boxes`, with the boxes as logits."""
    boxes, inside = anchor_boxes(shapes, extents, device, dtype)
    return torch.log(boxes / (1 - boxes)), inside


def unpadded_extents(visible: Tensor, shapes: Shapes) -> list[tuple[Tensor, Tensor]]:
    """Return each level's unpadded height and width, as [B,1,1] tensors, from the mask `visible` [B,S]."""
    levels = visible.split([height * width for height, width in shapes], 1)
    maps = [level.view(-1, *shape) for level, shape in zip(levels, shapes, strict=True)]
    return [(level[:, :, :1].sum(1, keepdim=True), level[:, :1].sum(2, keepdim=True)) for level in maps]


def anchor_boxes(shapes: Shapes, extents: Any, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a box around each pixel [B,S,4], and whether it is clear of the image's edge [B,S,1].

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
    return boxes, ((boxes > _MARGIN) & (boxes < 1 - _MARGIN)).all(-1, keepdim=True)


def widths_and_heights(owner: Any, shapes: Shapes, like: Tensor) -> Tensor:
    """Return each level's (width, height) as [L,2], with the dtype and device of `like`."""
    key, device = ("sizes", *shapes, like.dtype), like.device
    return constant(owner, key, device, lambda: level_sizes(shapes, device).flip(-1).to(like.dtype))


def pixel_centres(owner: Any, shapes: Shapes, like: Tensor) -> list[Tensor]:
    """Return each level's pixel centres, as [h*w,2] of (x, y) in pixels."""

    def make() -> list[Tensor]:
        sides = [[torch.arange(side, dtype=like.dtype, device=like.device) + 0.5 for side in shape] for shape in shapes]
        return [torch.stack(torch.broadcast_tensors(x, y[:, None]), -1).flatten(0, 1) for y, x in sides]

    return constant(owner, ("centres", *shapes, like.dtype), like.device, make)


class Float32Ratios(Override):
    """Computes the unpadded share of each level in at least fp32. Stock uses the activations' dtype."""

    def get_valid_ratio(self, mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return super().get_valid_ratio(mask, widened(dtype))  # type: ignore[misc]


class Float32Proposals(Float32Ratios):
    """Computes the encoder proposals of LW-DETR and RF-DETR in at least fp32."""

    def gen_encoder_output_proposals(self, features: Tensor, *args: Any) -> tuple[Any, ...]:
        queries, *rest = super().gen_encoder_output_proposals(widen(features), *args)  # type: ignore[misc]
        return queries.to(features.dtype), *rest


class Float32Anchors(Override):
    """Generates the anchors of DEIMv2 and OmDet-Turbo in at least fp32."""

    def generate_anchors(self, *args: Any, dtype: torch.dtype = torch.float32, **kwargs: Any) -> Any:
        return super().generate_anchors(*args, dtype=widened(dtype), **kwargs)  # type: ignore[misc]
