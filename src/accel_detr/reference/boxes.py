"""Box maths. Boxes are [...,4] as (centre x, centre y, width, height)."""

import torch
from torch import Tensor


def by_coordinate(boxes: Tensor) -> Tensor:
    """Return the boxes as [4,...], because a last dimension of 2 or 4 defeats vectorisation."""
    return boxes.movedim(-1, 0).contiguous()


def corners(boxes: Tensor) -> Tensor:
    """Return the boxes [...,4] as (left, top, right, bottom)."""
    centre, size = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centre - 0.5 * size, centre + 0.5 * size], -1)


def overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU of two sets of boxes.

    The two must have the same number of dimensions, and broadcast. Two boxes without area give 0, not NaN.
    """
    (low, high), (other_low, other_high) = _extent(first), _extent(second)
    intersection = _area((torch.minimum(high, other_high) - torch.maximum(low, other_low)).clamp(min=0))
    union = _area(high - low) + _area(other_high - other_low) - intersection
    hull = _area(torch.maximum(high, other_high) - torch.minimum(low, other_low))
    least = 1e-18  # its square is still a normal fp32 number, which keeps the gradient finite
    iou = intersection / union.clamp(min=least)
    return iou, iou - (hull - union) / hull.clamp(min=least)


def _extent(boxes: Tensor) -> tuple[Tensor, Tensor]:
    rows = by_coordinate(boxes)
    centre, half = rows[:2], 0.5 * rows[2:]
    return centre - half, centre + half


def _area(size: Tensor) -> Tensor:
    return size[0] * size[1]
