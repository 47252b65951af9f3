"""Deformable attention together with the steps before it: the softmax, and where each sample lies."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel_detr.reference.deformable import Shapes, deformable_attention


class Placement(NamedTuple):
    #: [B,Q,L or 1,2 or 4]. Offsets from a point are in pixels of their level, and in a box in units of its size.
    references: Tensor
    offsets: Tensor  # [B,Q,H,P,2]
    scores: Tensor  # [B,Q,H,P], before the softmax
    #: Divides P among the levels.
    points: Sequence[int]
    discrete: bool = False
    #: In a box, offsets are multiplied by this, and by `spread` [P].
    scale: float = 1.0
    spread: Tensor | None = None
    #: [B,S], false on the pixels that count as zero.
    visible: Tensor | None = None


def attend(value: Tensor, shapes: Shapes, placement: Placement) -> tuple[Tensor, Tensor]:
    """Place the samples and attend to `value` [B,S,H,D]. Return the output [B,Q,H*D] and the weights [B,Q,H,P]."""
    exact = torch.promote_types(value.dtype, torch.float32)
    levels = [level for level, count in enumerate(placement.points) for _ in range(count)]
    references = placement.references.to(exact).expand(-1, -1, len(shapes), -1)[:, :, None, levels]  # [B,Q,1,P,2 or 4]
    if references.shape[-1] == 2:
        step = 1 / references.new_tensor([shapes[level][::-1] for level in levels]).view(-1, 2)
    else:
        step = references[..., 2:] * placement.scale * (1 if placement.spread is None else placement.spread[:, None])
    locations, weights = references[..., :2] + placement.offsets * step, placement.scores.to(exact).softmax(-1)
    if placement.visible is not None:
        value = value.masked_fill(~placement.visible[..., None, None], 0)
    return deformable_attention(value, shapes, locations, weights, placement.points, placement.discrete), weights
